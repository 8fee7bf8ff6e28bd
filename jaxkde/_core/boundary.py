"""Ghost points, which turn a bounded or periodic dataset into an unbounded one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkde._core.axes.unbounded import SplitCoordinate
from jaxkde._core.backend import (
    AnyArray,
    allocate_aligned,
    device_put,
    get_padded_size,
    pad_last_axis,
)
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.domain import Domain
from jaxkde._core.points import Points, encode_count

# Binning this many more rows takes about a millisecond.
_CHEAP_PADDING_ROWS = 2**15


class GhostPoints(NamedTuple):
    """Copies of rows beyond the boundaries: (d, count) offsets, and (count,) source indices."""

    high: AnyArray
    low: AnyArray
    rows: AnyArray

    def subset(self, index: AnyArray) -> "GhostPoints":
        return GhostPoints(*(part[..., index] for part in self))


def find_ghost_points(
    dataset: WeightedDataset, domain: Domain, cutoff_radii: np.ndarray | None
) -> GhostPoints:
    """Find the ghost points within `cutoff_radii`, shape (d,), of the boundaries, on the host.

    With None, create one per row and boundary in JAX, so that shapes are static. Ghost points
    are themselves copied along later columns, which fills the corners.
    """
    xp, points = jnp if cutoff_radii is None else np, dataset.points
    axes, count = domain.axes, points.size
    if xp is np:
        axes, count = jax.device_get(axes), int(points.get_length())
    high = xp.asarray(points.high)[:, :count]
    low = xp.zeros(high.shape, high.dtype) if points.low is None else xp.asarray(points.low)
    # A NaN in a zero-weight row would propagate to the derivative with respect to the axis
    # gradients.
    if xp is jnp:
        high, low = (
            jnp.where(dataset.get_log_weights() == -np.inf, 0, part) for part in (high, low)
        )
    parts = [GhostPoints(high, low[:, :count], xp.arange(count, dtype=np.int32))]
    for k, axis in enumerate(axes):
        cutoff_radius = None if cutoff_radii is None else float(cutoff_radii[k])
        for part in parts[:]:
            coordinates = SplitCoordinate(part.high[k], part.low[k])
            for (position, inward), index, distance in axis.find_ghost_points(
                coordinates, cutoff_radius, part.rows
            ):
                selected = part.subset(index)
                high = _set_row(selected.high, k, position.high)
                parts.append(
                    GhostPoints(
                        high,
                        _set_row(selected.low, k, position.low - inward * distance),
                        selected.rows,
                    )
                )
    parts[0] = parts[0].subset(slice(0))  # Drop the original rows.
    return GhostPoints(*(xp.concatenate(field, axis=-1) for field in zip(*parts, strict=True)))


def _set_row(array: AnyArray, column: int, row: AnyArray) -> AnyArray:
    if isinstance(array, jax.Array):
        return array.at[column].set(row)
    # `array` is a copy made by advanced indexing, so it is safe to modify.
    array[column] = row
    return array


def extend_to_ghost_points(
    row_values: AnyArray, dataset: WeightedDataset, ghost_points: GhostPoints, fill: float = 0
) -> AnyArray:
    """Append each ghost point's source value to `row_values`, along the last axis."""
    if isinstance(ghost_points.rows, jax.Array):
        return jnp.concatenate(
            [row_values, jnp.asarray(row_values)[..., ghost_points.rows]], axis=-1
        )
    row_values = np.asarray(row_values)[..., : int(dataset.points.get_length())]
    joined = np.concatenate([row_values, row_values[..., ghost_points.rows]], axis=-1)
    return device_put(pad_last_axis(joined, _get_extended_size(joined.shape[-1], dataset), fill))


def append_ghost_points(dataset: WeightedDataset, ghost_points: GhostPoints) -> WeightedDataset:
    """Append `ghost_points` to the rows. Each has its row's weight, so the sum exceeds 1."""
    points = dataset.points
    if isinstance(ghost_points.rows, jax.Array):
        low = jnp.zeros_like(points.high) if points.low is None else points.low
        high, low = (
            jnp.concatenate(p, 1)
            for p in ((points.high, ghost_points.high), (low, ghost_points.low))
        )
        extended = Points(points.origin, high, low, jnp.asarray(encode_count(high.shape[1])))
        return WeightedDataset(
            extended,
            extend_to_ghost_points(jnp.asarray(dataset.get_log_weights()), dataset, ghost_points),
        )
    count = int(points.get_length())
    total, parts = count + len(ghost_points.rows), []
    for original, added in ((points.high, ghost_points.high), (points.low, ghost_points.low)):
        parts.append(
            allocate_aligned((len(added), _get_extended_size(total, dataset)), added.dtype, total)
        )
        parts[-1][:, :count] = 0 if original is None else np.asarray(original)[:, :count]
        parts[-1][:, count:total] = added
    log_weights = dataset.stored_log_weights
    if log_weights is not None:
        log_weights = extend_to_ghost_points(log_weights, dataset, ghost_points, -np.inf)
    return WeightedDataset(
        Points(points.origin, *device_put([*parts, encode_count(total)])), log_weights
    )


def _get_extended_size(count: int, dataset: WeightedDataset) -> int:
    """Pad more coarsely than `get_padded_size`: `count` varies with h, and each size compiles."""
    size = dataset.points.size
    step = get_padded_size(max(size // 4, min(size, _CHEAP_PADDING_ROWS)))
    return dataset.points.size + max(-(-(count - dataset.points.size) // step), 1) * step
