"""A base-2 exponential that XLA fuses with the surrounding arithmetic."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# The lowest degrees whose error on [-1/2, 1/2] is about one ulp.
_POLYNOMIAL_DEGREES = {"float32": 5, "float64": 11}


@jax.custom_jvp
def exp2(x: Array) -> Array:
    """Compute 2^x for x ≤ 0. On a CPU, `x` is clamped below at `get_min_exponent`.

    On a CPU, XLA's own exponential is a library call, which costs a pass over memory before and
    after it. This one more than doubles the speed of a Gaussian sum.
    """
    return lax.platform_dependent(x, cpu=_approximate_exp2, default=jnp.exp2)


@exp2.defjvp
def _exp2_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    value = exp2(*primals)
    return value, value * (math.log(2) * tangents[0])


def get_min_exponent(dtype: Any) -> int:
    """Return the exponent at which `exp2` clamps its argument, just above underflow."""
    return np.finfo(dtype).minexp + 6


def _approximate_exp2(x: Array) -> Array:
    """Evaluate a polynomial on the fractional part, and add the integer part to the exponent."""
    info, integer_dtype = np.finfo(x.dtype), jnp.dtype(f"int{8 * x.dtype.itemsize}")
    x = jnp.maximum(x, get_min_exponent(x.dtype))
    integer_part = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    fraction = x - integer_part
    value = functools.reduce(lambda acc, c: acc * fraction + c, _get_coefficients(x.dtype.name))
    exponent_bits = integer_part.astype(jnp.int32).astype(integer_dtype) << info.nmant
    return lax.bitcast_convert_type(
        lax.bitcast_convert_type(value, integer_dtype) + exponent_bits, x.dtype
    )


@functools.cache
def _get_coefficients(dtype: str) -> list[Any]:
    """Return the coefficients of the Chebyshev interpolant of 2^x, highest degree first."""
    series = np.polynomial.Chebyshev.interpolate(
        np.exp2, _POLYNOMIAL_DEGREES[dtype], domain=[-0.5, 0.5]
    )
    return [float(c) for c in series.convert(kind=np.polynomial.Polynomial).coef[::-1]]
