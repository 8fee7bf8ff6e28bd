"""Floating-point primitives that preserve accuracy and keep gradients finite."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkde._core.backend import AnyArray, get_namespace, is_traced, to_device


def matmul(left: AnyArray, right: AnyArray) -> AnyArray:
    """Multiply matrices in full precision, which is not the default on a GPU."""
    if get_namespace(left, right) is np:
        return left @ right
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)


def safe_log(value: AnyArray) -> AnyArray:
    """Compute the logarithm, with value -inf and gradient 0 at zero."""
    xp = get_namespace(value)
    is_zero = value == 0
    return xp.where(is_zero, -xp.inf, xp.log(xp.where(is_zero, 1, value)))


def nan_unless(is_valid: AnyArray, value: AnyArray) -> AnyArray:
    """Multiply by NaN where invalid; selecting NaN instead would leave a zero gradient."""
    return value * jnp.where(is_valid, 1, jnp.nan).astype(value.dtype)


def floor_power_of_two(value: Array) -> Array:
    """Round a positive `value` down to a power of two, an exact scale factor with no gradient."""
    info = jnp.finfo(value.dtype)
    bits = lax.bitcast_convert_type(lax.stop_gradient(value), jnp.dtype(f"int{info.bits}"))
    return lax.bitcast_convert_type((bits >> info.nmant) << info.nmant, value.dtype)


def compute_log_complements(log_weights: AnyArray) -> AnyArray:
    """Compute log(1 - w) for weights that sum to 1, accurately even if one is close to 1."""
    xp = get_namespace(log_weights)
    is_largest = xp.arange(log_weights.shape[0]) == xp.argmax(log_weights)
    others = xp.where(is_largest, -xp.inf, log_weights)
    return xp.where(is_largest, log_sum_exp(others), xp.log1p(-xp.exp(others)))


def log_sum_exp(terms: AnyArray) -> AnyArray:
    """Compute log Σ exp(terms) over all elements, in NumPy or JAX."""
    xp = get_namespace(terms)
    shift = stop_gradient(xp.maximum(terms.max(), xp.finfo(terms.dtype).min))
    return shift + safe_log(xp.exp(terms - shift).sum())


def stop_gradient(value: AnyArray) -> AnyArray:
    """Apply `lax.stop_gradient` to a JAX array, and return a NumPy array unchanged."""
    return lax.stop_gradient(value) if isinstance(value, jax.Array) else value


@jax.custom_batching.custom_vmap
def reduce_all_over_batch(condition: Array) -> Array:
    """Reduce `condition` with `all` over `vmap` axes, so that `lax.cond` runs only one branch."""
    return condition


@reduce_all_over_batch.def_vmap
def _reduce_over_batch(axis_size: int, batched: Any, condition: Array) -> tuple[Array, bool]:
    return reduce_all_over_batch(condition.all(axis=0)), False


def require_valid(is_valid: AnyArray, value: AnyArray, message: str) -> AnyArray:
    """Return `value` if `is_valid`. Otherwise raise `ValueError`, or return NaN if traced."""
    if is_traced(is_valid):
        return nan_unless(is_valid, to_device(value))
    if not is_valid:
        raise ValueError(message)
    return value


def sum_arrays(arrays: list[Array]) -> Array:
    """Add arrays without the initial zero of `sum`, which would add an operation."""
    return sum(arrays[1:], arrays[0])
