"""The sources of a tree, packed so that one gather fetches all fields of a leaf."""

import itertools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkde._core.backend import pad_last_axis, pytree, static_field
from jaxkde.engines._tiles import TileOperand


@pytree
class PackedLeaves:
    """The first axis indexes leaves. One wide gather is twice as fast as one per field."""

    # Shape (leaves, rows × leaf size): every floating-point field, one row after another.
    packed: Array
    labels: Array | None
    structure: Any = static_field()
    # The shape of each field of `structure`, without the axis of points.
    field_shapes: tuple[tuple[int, ...], ...] = static_field()
    leaf_size: int = static_field()

    @classmethod
    def from_sources(cls, sources: TileOperand, order: Array, leaf_size: int) -> Self:
        """Sort `sources` by `order`, and fill the last leaf with sources of zero weight."""
        size = -(-len(order) // leaf_size) * leaf_size
        order, valid_mask = pad_last_axis(order, size), jnp.arange(size) < len(order)
        labels = None if sources.labels is None else sources.labels[order].reshape(-1, leaf_size)
        # The general tile reads the positions from `extras`.
        operand = sources._replace(high=None, labels=None)  # type: ignore[arg-type]
        operand = jax.tree.map(lambda field: field[..., order], operand)
        operand = operand._replace(log_weights=jnp.where(valid_mask, operand.log_weights, -jnp.inf))
        fields, structure = jax.tree.flatten(operand)
        rows = [row.reshape(-1, leaf_size) for field in fields for row in field.reshape(-1, size)]
        shapes = tuple(field.shape[:-1] for field in fields)
        return cls(jnp.concatenate(rows, axis=1), labels, structure, shapes, leaf_size)

    def unpack(self) -> TileOperand:
        """Return the sources, with a first axis of leaves before the axes of each field."""
        shapes = [(len(self.packed), *shape, self.leaf_size) for shape in self.field_shapes]
        ends = list(itertools.accumulate(math.prod(shape[1:]) for shape in shapes))
        # Otherwise XLA fuses the gather into the tile, which it then does not vectorize.
        parts = jnp.split(lax.optimization_barrier(self.packed), ends[:-1], axis=1)
        fields = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
        return jax.tree.unflatten(self.structure, fields)._replace(labels=self.labels)
