"""Multi-float arithmetic, which preserves float64 resolution in float32 arrays.

A float32 timestamp near 1.7e9 has a spacing of 128, so rounding the input would corrupt the
differences that a kernel depends on. A value is therefore stored as an unevaluated sum of parts in
the working precision. Each part is the rounding error left by the parts before it.

| Representation        | Used by                                | Significand in float32   |
|-----------------------|----------------------------------------|--------------------------|
| `high + low`          | `SplitCoordinate`                      | 48 bits                  |
| `origin + high + low` | `Points`, with one origin per column   | 48 bits, from the origin |
| `origin + offset`     | `NormalMixture`                        | 24 bits, from the origin |
| shape (..., 3)        | the exact bin edges of a histogram     | all 53 bits of a float64 |

Host values are split in NumPy before they are rounded. A JAX array is already in the working
precision, so its lower parts are zero. Differences are taken part by part: the leading parts of
nearby values cancel exactly, and the lower parts supply the remaining digits.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkde._core.backend import (
    AnyArray,
    fetch_float64,
    get_float_dtype,
    get_namespace,
    is_traced,
    pad_last_axis,
    to_device,
)

# Three 24-bit significands cover the 53 bits of a float64.
_EXACT_PART_COUNT = 3


def split_into(values: np.ndarray, high: np.ndarray, low: np.ndarray) -> None:
    """Write the rounded `values` to `high` and the rounding error to `low`, in place."""
    high[...] = values
    np.subtract(values, high, out=low, casting="same_kind")


def split_pair(values: AnyArray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Split host `values` into new `(high, low)` arrays of `dtype`."""
    values = np.asarray(values, np.float64)
    high, low = np.empty_like(values, dtype), np.empty_like(values, dtype)
    split_into(values, high, low)
    return high, low


def join_pair(high: AnyArray, low: AnyArray | None, on_host: bool) -> AnyArray:
    """Compute `high + low`, in NumPy float64 if `on_host`. A `low` of None means zero."""
    if on_host and low is not None:
        return np.add(np.asarray(high), np.asarray(low), dtype=np.float64)
    if on_host:
        return np.asarray(high, np.float64)
    return high if low is None else high + low


def subtract_pairs(left: tuple[AnyArray, AnyArray], right: tuple[AnyArray, AnyArray]) -> AnyArray:
    """Compute `left - right` for `(high, low)` pairs, as a single float."""
    return (left[0] - right[0]) + (left[1] - right[1])


def split_float(values: AnyArray) -> AnyArray:
    """Split `values` exactly into parts of shape (..., 3) in the working precision."""
    if get_namespace(values) is jnp:
        return pad_last_axis(values[..., None], _EXACT_PART_COUNT)
    remainder = np.array(values, np.float64)
    parts = np.empty((*remainder.shape, _EXACT_PART_COUNT), get_float_dtype())
    with np.errstate(over="ignore", invalid="ignore"):
        for k in range(_EXACT_PART_COUNT):
            split_into(remainder, parts[..., k], remainder)
            remainder[~np.isfinite(parts[..., k])] = 0
    return parts


def join_float(parts: Array) -> AnyArray:
    """Invert `split_float`, in NumPy float64 if `parts` is concrete."""
    return fetch_float64(parts).sum(axis=-1)


def subtract_parts(parts: AnyArray, origin: AnyArray) -> Array:
    """Subtract results of `split_float`: `origin`, shape (3,) or (m, 3), from (m, 3) `parts`."""
    # Without the barrier XLA adds the constant parts first, and loses the lower ones.
    high = lax.optimization_barrier(jnp.subtract(parts[..., 0], origin[..., 0]))
    return high + (parts[..., 1:] - origin[..., 1:].reshape(-1, 2)).sum(axis=-1)


def subtract_origin(origin: AnyArray, positions: AnyArray) -> Array:
    """Compute `positions - origin`. Host positions are rounded only after the subtraction."""
    if isinstance(positions, np.ndarray) and not is_traced(origin):
        return to_device(positions - np.asarray(origin, np.float64))
    return to_device(positions) - origin


def two_sum(left: Array, right: Array) -> tuple[Array, Array]:
    """Compute the rounded sum and its exact rounding error (Knuth's TwoSum)."""
    total = left + right
    # Without the barriers XLA reassociates constant operands, and the error becomes zero.
    a, b, rounded = lax.optimization_barrier(lax.stop_gradient((left, right, total)))
    b_part = lax.optimization_barrier(rounded - a)
    a_part = lax.optimization_barrier(rounded - b_part)
    return total, (a - a_part) + (b - b_part)
