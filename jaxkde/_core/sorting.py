"""Faster variants of `sort` and `argsort` for long arrays."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkde._core.backend import AnyArray, get_namespace

_MIN_PACKED_LENGTH = 2**16


def to_ordered_integers(values: Array) -> Array:
    """Convert floats to integers with the same order, NaN last. XLA sorts those much faster."""
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return values
    bits = lax.bitcast_convert_type(values, f"int{8 * values.dtype.itemsize}")
    keys = jnp.where(values == 0, 0, _flip_negatives(bits))
    return jnp.where(jnp.isnan(values), jnp.iinfo(bits.dtype).max, keys)


def from_ordered_integers(keys: Array) -> Array:
    """Invert `to_ordered_integers`."""
    return lax.bitcast_convert_type(_flip_negatives(keys), f"float{8 * keys.dtype.itemsize}")


def _flip_negatives(bits: Array) -> Array:
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def sort_values(values: AnyArray) -> AnyArray:
    """Sort floats along the last axis. The result has no derivative."""
    if get_namespace(values) is np:
        return np.sort(values)
    return from_ordered_integers(lax.sort(to_ordered_integers(values), is_stable=False))


def compute_lexical_order(keys: Sequence[Array]) -> Array:
    """Compute `jnp.lexsort(keys)` by one stable sort per key, which XLA runs faster."""
    order = jnp.argsort(to_ordered_integers(keys[0]))
    for key in keys[1:]:
        permuted = jnp.take_along_axis(to_ordered_integers(key), order, axis=-1)
        order = lax.sort_key_val(permuted, order, is_stable=True)[1]
    return order


def compute_sort_order(keys: AnyArray) -> AnyArray:
    """Compute the indices that sort the (n,) `keys`. Equal keys are in no defined order."""
    if get_namespace(keys) is not np:
        return compute_lexical_order([keys])
    if len(keys) < _MIN_PACKED_LENGTH:
        return np.argsort(keys)
    # `sort` is several times as fast as `argsort`, so the lowest bits of each key carry its index.
    index_mask = (1 << len(keys).bit_length()) - 1
    packed = np.add(keys, 0.0, dtype=np.float64).view(np.int64)  # -0.0 becomes 0.0.
    packed &= ~index_mask
    order = np.arange(len(keys), dtype=np.int64)
    packed |= order
    packed.sort()
    negatives = packed[: np.searchsorted(packed, 0)]
    negatives[:] = negatives[::-1]  # As integers, negative floats sort by magnitude.
    np.bitwise_and(packed, index_mask, out=order)
    # Keys that differ only in the replaced bits are sorted again.
    packed ^= order
    is_tie = packed[1:] == packed[:-1]
    ranks = np.flatnonzero(np.append(is_tie, False) | np.append(False, is_tie))
    rows = order[ranks]
    order[ranks] = rows[np.argsort(keys[rows], kind="stable")]
    return order
