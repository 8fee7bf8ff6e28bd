"""The convolution of a kernel with itself, used to integrate a squared density estimate."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._core.kernels import Kernel, PolynomialKernel, custom

_TABLE_SIZE = 2**13


@functools.lru_cache(maxsize=32)
def convolve_with_self(kernel: Kernel) -> Kernel:
    """Compute the kernel K ∗ K in one dimension."""
    return custom(
        _make_polynomial_convolution(kernel.exponent)
        if isinstance(kernel, PolynomialKernel)
        else _make_tabulated_convolution(kernel)
    )


def _make_polynomial_convolution(exponent: int) -> Callable[[Array], Array]:
    """Make the profile of K ∗ K by Gauss-Legendre quadrature, which is exact for a polynomial."""
    nodes, weights = (part.tolist() for part in np.polynomial.legendre.leggauss(2 * exponent + 1))

    def overlap(u: Array) -> Array:
        half_width = jnp.maximum(1 - u / 2, 0)
        terms = [
            weight * ((1 - z * z) * ((1 + u / 2) ** 2 - (half_width * z) ** 2)) ** exponent
            for z, weight in zip(nodes, weights, strict=True)
        ]
        return half_width ** (2 * exponent + 1) * sum(terms)

    return overlap


def _make_tabulated_convolution(kernel: Kernel) -> Callable[[Array], Array]:
    """Make the profile of K ∗ K by linear interpolation of a discrete convolution."""
    step = 2 * kernel.cutoff_radius / _TABLE_SIZE
    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        heights = np.asarray(kernel((np.arange(_TABLE_SIZE) + 0.5) * step - kernel.cutoff_radius))
    table = np.append(np.convolve(heights, heights)[_TABLE_SIZE - 1 :], [0, 0])

    def overlap(u: Array) -> Array:
        position = jnp.minimum(u / step, _TABLE_SIZE)
        index, values = position.astype(jnp.int32), jnp.asarray(table, u.dtype)
        return values[index] + (position - index) * (values[index + 1] - values[index])

    return overlap
