"""Point sets in extended precision, and their conversion from and to plain arrays."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P

from jaxkde._core.backend import (
    AnyArray,
    allocate_aligned,
    device_put,
    get_float_dtype,
    get_padded_size,
    is_on_host,
    is_readable,
    is_traced,
    pad_last_axis,
    pytree,
    to_device,
)
from jaxkde._core.extended_precision import join_pair, split_into, split_pair, two_sum
from jaxkde._core.sharding import get_mesh

# Up to this ratio of magnitude to resolution, float32 is accurate to 1e-3 of the resolution.
_MAX_MAGNITUDE_RATIO = 2.0**13
# The base of the two digits of `Points.count`; each is exact in float32.
_COUNT_RADIX = 2**16
# Values per chunk of the host split, so that its temporaries stay in cache.
_SPLIT_CHUNK_SIZE = 2**15
_MIN_CHUNK_ROWS = 64
# Rows that `compute_column_extremes` reshapes into one wide row.
_RESHAPE_ROW_COUNT = 512


@pytree
class Points:
    """Positions `origin + high + low`; see `extended_precision` for the representation.

    `origin` has shape (d,), and `high` and `low` have shape (d, size). `low` is None if nothing
    was rounded. Concrete input is padded to `size` with copies of the origin.
    """

    origin: Array
    high: Array
    low: Array | None
    # The number of points without padding, as two floating-point digits: `grad` rejects integer
    # leaves. It is not a leaf of a public model; see `Model._flatten`.
    count: Array

    def get_length(self) -> AnyArray:
        """Return the number of points without padding, as an int32 scalar."""
        digits = np.asarray(self.count) if is_on_host(self.count) else self.count
        digits = digits.astype(np.int32)
        return digits[0] * _COUNT_RADIX + digits[1]

    def get_valid_mask(self) -> Array:
        """Return the mask of the points that are not padding, shape (size,)."""
        return jnp.arange(self.size, dtype=jnp.int32) < self.get_length()

    def get_concrete_length(self) -> int:
        """Return `get_length` as a Python integer, with a device transfer if necessary."""
        high, low = np.asarray(self.count) if is_on_host(self.count) else jax.device_get(self.count)
        return int(high) * _COUNT_RADIX + int(low)

    @property
    def dimension(self) -> int:
        return self.high.shape[0]

    @property
    def size(self) -> int:
        return self.high.shape[1]

    def with_origin(self, origin: Array) -> Self:
        """Express the same positions relative to `origin`."""
        shift, shift_error = two_sum(self.origin[:, None], -origin[:, None])
        high, error = two_sum(self.high, shift)
        low = error + shift_error + (0 if self.low is None else self.low)
        return type(self)(origin, high, jnp.where(jnp.isfinite(high), low, 0), self.count)

    def take(self, indices: Array) -> Self:
        low = None if self.low is None else self.low[:, indices]
        return type(self)(self.origin, self.high[:, indices], low, encode_count(len(indices)))

    def select_columns(self, columns: Sequence[int]) -> Self:
        column_indices, is_host = np.array(columns, int), is_on_host(self)
        parts = jax.tree.map(
            lambda part: (np.asarray(part) if is_host else part)[column_indices],
            [self.origin, self.high, self.low],
        )
        return type(self)(*(device_put(parts) if is_host else parts), self.count)  # type: ignore[call-arg]

    def add_to_low_part(self, offsets: Array) -> Self:
        """Translate by `offsets`, which must be of the order of the bandwidth to stay accurate."""
        low = jnp.zeros_like(self.high) if self.low is None else self.low
        return type(self)(self.origin, self.high, low + offsets, self.count)

    def translate(self, offsets: Array) -> Self:
        """Translate by `offsets` of any magnitude."""
        high, error = two_sum(self.high, offsets)
        return dataclasses.replace(self, high=high).add_to_low_part(
            jnp.where(jnp.isfinite(high), error, 0)
        )

    def select_rows(self, rows: np.ndarray | slice) -> Self:
        """Select `rows` of concrete points, and pad the result."""
        high, low = (None if p is None else np.asarray(p)[:, rows] for p in (self.high, self.low))
        assert high is not None
        size = get_padded_size(high.shape[1])
        parts = [None if part is None else pad_last_axis(part, size) for part in (high, low)]
        return type(self)(self.origin, *device_put([*parts, encode_count(high.shape[1])]))

    def with_offsets(self, offsets: np.ndarray) -> Self:
        """Make concrete points from (d, m) float64 `offsets` relative to the same origin."""
        padded = pad_last_axis(offsets, get_padded_size(offsets.shape[1]))
        parts = [*split_pair(padded, self.high.dtype), encode_count(offsets.shape[1])]
        return type(self)(self.origin, *device_put(parts))

    @property
    def needs_host_precision(self) -> bool:
        """Whether the points are readable, and have digits that their device cannot add."""
        return self.low is not None and self.high.dtype == np.float32 and is_readable(self)

    def fetch_if_split(self) -> Self:
        """Fetch the points to the host if `needs_host_precision`. Device input stays in place."""
        return jax.device_get(self) if self.needs_host_precision else self

    def get_offsets(self) -> AnyArray:
        """Return the (d, size) offsets from the origin, in NumPy float64 if on the host."""
        return join_pair(self.high, self.low, is_on_host(self))

    def get_positions(self) -> AnyArray:
        """Return the (size, d) positions, in NumPy float64 if on the host or split."""
        points = self.fetch_if_split()
        origin = np.asarray(points.origin) if is_on_host(points) else points.origin
        return points.get_offsets().T + origin[None]


def make_points(
    rows: AnyArray, extremes: tuple[np.ndarray, np.ndarray] | None = None, size: int | None = None
) -> Points:
    """Convert (n, d) `rows` to device points; `extremes` are the column minima and maxima."""
    points = make_host_points(rows, extremes, size)
    return device_put(points) if isinstance(rows, np.ndarray) else points


def make_host_points(
    rows: AnyArray, extremes: tuple[np.ndarray, np.ndarray] | None = None, size: int | None = None
) -> Points:
    """Like `make_points`, but keep NumPy leaves, which `jit` transfers faster, for one use."""
    dtype, (count, dimension) = get_float_dtype(), rows.shape
    size = size or (count if is_traced(rows) or get_mesh(rows) else get_padded_size(count))
    origin: AnyArray = np.zeros(dimension, dtype)
    if not isinstance(rows, np.ndarray):
        # For concrete rows on a mesh, the origin and count must be replicated on its devices.
        replicated = (
            None if is_traced(rows) or not get_mesh(rows) else rows.sharding.update(spec=P())
        )
        origin, length = device_put((origin, encode_count(count)), replicated)
        return Points(origin, _transpose_and_pad(rows, size), None, length)
    high = allocate_aligned((dimension, size), dtype, count)
    if rows.dtype.itemsize <= dtype.itemsize:
        high[:, :count] = rows.T
        return Points(origin, high, None, encode_count(count))  # type: ignore[arg-type]

    low = allocate_aligned(high.shape, dtype, count)
    with np.errstate(over="ignore", invalid="ignore"):
        minima, maxima = extremes or compute_column_extremes(rows)
        # An origin can be subtracted exactly only if all values are within a factor of 2 of it.
        has_common_offset = maxima - minima < np.minimum(np.abs(minima), np.abs(maxima))
        origin[:] = np.where(has_common_offset & (np.abs(maxima) < np.finfo(dtype).max), minima, 0)
        chunk_size = max(_SPLIT_CHUNK_SIZE // dimension, _MIN_CHUNK_ROWS)
        for start in range(0, count, chunk_size):
            part = slice(start, min(start + chunk_size, count))
            offsets = np.subtract(rows[part].T, origin[:, None], order="C")
            split_into(offsets, high[:, part], low[:, part])
    return Points(origin, high, low, encode_count(count))  # type: ignore[arg-type]


def join_columns(first: Points, second: Points) -> Points:
    """Concatenate the columns of two point sets of equal size; in NumPy if they are on the host."""
    xp = np if is_on_host(first, second) else jnp
    origin = xp.concatenate([first.origin, second.origin])
    high, low = xp.concatenate([first.high, second.high]), None
    if first.low is not None or second.low is not None:
        low = xp.concatenate(
            [xp.zeros_like(part.high) if part.low is None else part.low for part in (first, second)]
        )
    return Points(origin, high, low, second.count)


@functools.partial(jax.jit, static_argnums=1)
def _transpose_and_pad(rows: Array, size: int) -> Array:
    return pad_last_axis(rows.T, size)


def encode_count(count: int) -> AnyArray:
    """Encode `count` as the two floating-point digits of `Points.count`."""
    if jax.export.is_symbolic_dim(count):
        return jnp.array(divmod(count, _COUNT_RADIX), get_float_dtype())
    return np.array(divmod(count, _COUNT_RADIX), get_float_dtype())


def compute_column_extremes(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute the float64 minimum and maximum of each column of (n, d) `rows`; NaN propagates."""
    # NumPy reduces the long axis of a narrow array slowly, so reshape it to wide rows first.
    count, d = rows.shape
    if d > 1 and count > _RESHAPE_ROW_COUNT and rows.flags.c_contiguous:
        reshaped = rows[: count - count % _RESHAPE_ROW_COUNT].reshape(-1, _RESHAPE_ROW_COUNT * d)
        partial_extremes = [
            extreme.reshape(-1, d) for extreme in (reshaped.min(axis=0), reshaped.max(axis=0))
        ]
        rows = np.concatenate([*partial_extremes, rows[-_RESHAPE_ROW_COUNT:]])
    columns = np.ascontiguousarray(rows.T)
    minima, maxima = columns.min(axis=1, initial=np.inf), columns.max(axis=1, initial=-np.inf)
    return minima.astype(np.float64), maxima.astype(np.float64)


def to_output_precision(values: AnyArray, resolution: AnyArray) -> AnyArray:
    """Convert positions to the working precision, unless float32 would lose `resolution`."""
    needs_float64 = (
        get_float_dtype() == np.float32
        and not is_traced(values)
        and abs(values).max() > _MAX_MAGNITUDE_RATIO * resolution
    )
    return values if needs_float64 else to_device(values)


def add_positions(
    base_parts: list[AnyArray], displacements: Array, resolution: AnyArray
) -> AnyArray:
    """Add `base_parts` and `displacements`, which broadcast together, to give output positions.

    The result is NumPy float64 if float32 would lose `resolution` and nothing is traced.
    """
    if displacements.dtype == np.float32 and not is_traced(base_parts, displacements, resolution):
        parts = [
            np.asarray(part) if is_on_host(part) else part for part in (*base_parts, resolution)
        ]
        needs_float64 = [
            (abs(part) > _MAX_MAGNITUDE_RATIO * parts[-1]).any() for part in parts[:-1]
        ]
        if any(jax.device_get(needs_float64)):
            return sum(np.asarray(part, np.float64) for part in (*base_parts, displacements))
    return _sum_smallest_first(base_parts, displacements)


@jax.jit
def _sum_smallest_first(base_parts: list[Array], displacements: Array) -> Array:
    return sum(reversed(base_parts), displacements)
