"""Small subsets of rows from which the engines estimate costs and positions."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._core.backend import pad_last_axis

GOLDEN_RATIO = (1 + 5**0.5) / 2


def select_probes(mask: Array, count: int) -> tuple[Array, Array]:
    """Split the rows into at most `count` blocks, and pick one row in `mask` from each.

    Returns the indices, and the number of masked rows that each stands for, which may be zero.
    The choice depends on the row order, so it may affect the speed of a sum but not its accuracy.
    """
    width = -(-len(mask) // count)
    blocks = pad_last_axis(mask, -(-len(mask) // width) * width, False).reshape(-1, width)
    # Each block starts at another phase, or the probes of a regular grid would lie on one line.
    phases = (np.arange(len(blocks)) * GOLDEN_RATIO % 1 * width).astype(np.int32)
    columns = jnp.arange(width, dtype=jnp.int32)[None]
    ranks = jnp.where(columns >= phases[:, None], columns, columns + width)
    offsets = jnp.where(blocks, ranks, 2 * width).min(axis=1)
    indices = jnp.arange(len(blocks), dtype=jnp.int32) * width + offsets % width
    return indices, blocks.sum(axis=1, dtype=jnp.int32)


def compute_probe_median(values: Array, mask: Array) -> Array:
    """Return a middle value of each row of `values`, among the columns in `mask`."""
    ordered = jnp.sort(jnp.where(mask[None], values, jnp.inf), axis=1)
    return ordered[:, mask.sum(dtype=jnp.int32) // 2]
