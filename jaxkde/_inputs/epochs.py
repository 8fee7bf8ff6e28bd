"""Exact offsets of 64-bit integers from an epoch.

float64 has a spacing of 256 near 1.7e18, the current time in nanoseconds. A column of such values
is encoded as offsets from an integer epoch, which is subtracted before the conversion to floats.
"""

import jax.numpy as jnp
import numpy as np

from jaxkde._core.backend import AnyArray, get_float_dtype
from jaxkde._core.extended_precision import split_float, subtract_parts

# The epoch only has to be near the data, so a strided subsample of this size determines it.
_SUBSAMPLE_SIZE = 1024
# An epoch is used if its magnitude is this many times the median deviation of the data from it.
_MIN_MAGNITUDE_RATIO = 2**10


def choose_epoch(ticks: np.ndarray, min_magnitude: int) -> int:
    """Return a value near the median of the (n,) `ticks`, or 0 if an epoch would gain no digits."""
    sample = np.sort(ticks[:: len(ticks) // _SUBSAMPLE_SIZE | 1].astype(np.float64))
    median = sample[len(sample) // 2] if len(sample) else 0
    if abs(median) < min_magnitude:
        return 0
    deviation = np.quantile(abs(sample - median), 0.5, method="lower")
    return int(median) if abs(median) > _MIN_MAGNITUDE_RATIO * deviation else 0


def subtract_epoch(values: AnyArray, epoch: int) -> AnyArray:
    """Compute `values - epoch` as floats, rounding integer `values` only after the subtraction."""
    if not epoch:
        return values
    is_host = isinstance(values, np.ndarray)
    if values.dtype.kind in "iu" and values.dtype.itemsize == 8:
        xp, dtype = (np, np.float64) if is_host else (jnp, get_float_dtype())
        approximate = values.astype(dtype) - float(epoch)
        # Modular arithmetic is exact wherever the difference fits in int64.
        exact = xp.subtract(values.view(np.uint64), np.uint64(epoch % 2**64)).view(np.int64)
        return xp.where(abs(approximate) < 2.0**62, exact, approximate)
    if is_host:
        return np.asarray(values.astype(np.float64) - float(epoch))
    parts = split_float(values.astype(get_float_dtype()).reshape(-1))
    return subtract_parts(parts, split_float(np.float64(epoch))).reshape(values.shape)


def add_epoch(offsets: np.ndarray, epoch: int, dtype: type) -> tuple[np.ndarray, np.ndarray]:
    """Round `offsets + epoch` exactly to the 64-bit `dtype`, and flag the results that fit it."""
    limits, approximate = np.iinfo(dtype), offsets + float(epoch)
    is_valid = (approximate > limits.min) & (approximate < limits.max)
    offsets = np.round(np.where(is_valid, offsets, 0))
    magnitudes, base = abs(offsets).astype(np.uint64), np.uint64(epoch % 2**64)
    ticks = np.where(offsets < 0, np.subtract(base, magnitudes), np.add(base, magnitudes))
    return ticks.astype(dtype), is_valid
