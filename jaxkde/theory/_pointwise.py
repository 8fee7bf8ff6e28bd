"""The error of an estimate at given points. All arguments but the density broadcast."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._core.backend import to_device
from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.conversion import read_numbers
from jaxkde._core.multivariate_kernels import KernelLike
from jaxkde._core.type_aliases import Numbers
from jaxkde.theory._chebyshev_density import make_derivative
from jaxkde.theory._inputs import (
    Density,
    Method,
    read_method,
    read_origin,
    read_positions,
    read_sample_size,
    read_univariate_density,
    read_widths,
)
from jaxkde.theory._mixture import NormalMixture
from jaxkde.theory._moments import compute_bin_center, compute_moments
from jaxkde.theory._univariate_density import UnivariateDensity


def bias(
    x: Numbers,
    h: Numbers | Bandwidth,
    density: Density,
    *,
    exact: bool = True,
    kernel: KernelLike = "gaussian",
    origin: Numbers | None = None,
) -> Array:
    """Compute the pointwise bias E f̂(x) - f(x).

    Its leading term is h² σ_K² f''(x) / 2, or f'(x) (bin center - x) for the histogram.

    Args:
        x: Query points, of any shape.
        h: Positive bandwidths, or bin widths for the histogram, of any shape; or a `Bandwidth`.
        density: The true density: a univariate `NormalMixture`, or a JAX function of one scalar.
        exact: Whether to compute the exact value rather than the leading asymptotic term.
        kernel: A kernel name such as "gaussian", a `Kernel`, a kernel function, or "histogram".
        origin: A bin edge, 0 by default. Allowed only with `kernel="histogram"`.

    Returns:
        The bias, with the broadcast shape of `x`, `h` and `origin`.

    Example:
        >>> from jaxkde import theory
        >>> round(float(theory.bias(0.0, 0.75, theory.marron_wand(1))), 4)
        -0.0798
    """
    return _compute_bias_and_variance(x, h, 1, density, exact, kernel, origin)[0]


def variance(
    x: Numbers,
    h: Numbers | Bandwidth,
    n: Numbers,
    density: Density,
    *,
    exact: bool = True,
    kernel: KernelLike = "gaussian",
    origin: Numbers | None = None,
) -> Array:
    """Compute the pointwise variance Var f̂(x).

    Its leading term is f(x) R(K) / (n h), with R(K) = 1 for the histogram.

    Args:
        x: Query points, of any shape.
        h: Positive bandwidths, or bin widths for the histogram, of any shape; or a `Bandwidth`.
        n: Sample sizes of at least 1, of any shape.
        density: The true density: a univariate `NormalMixture`, or a JAX function of one scalar.
        exact: Whether to compute the exact value rather than the leading asymptotic term.
        kernel: A kernel name such as "gaussian", a `Kernel`, a kernel function, or "histogram".
        origin: A bin edge, 0 by default. Allowed only with `kernel="histogram"`.

    Returns:
        The variance, with the broadcast shape of `x`, `h`, `n` and `origin`.

    Example:
        >>> from jaxkde import theory
        >>> round(float(theory.variance(0.0, 0.5, 100, theory.marron_wand(1), exact=False)), 5)
        0.00225
    """
    return _compute_bias_and_variance(x, h, n, density, exact, kernel, origin)[1]


def mse(
    x: Numbers,
    h: Numbers | Bandwidth,
    n: Numbers,
    density: Density,
    *,
    exact: bool = True,
    kernel: KernelLike = "gaussian",
    origin: Numbers | None = None,
) -> Array:
    """Compute the pointwise mean squared error, bias² + variance.

    Args:
        x: Query points, of any shape.
        h: Positive bandwidths, or bin widths for the histogram, of any shape; or a `Bandwidth`.
        n: Sample sizes of at least 1, of any shape.
        density: The true density: a univariate `NormalMixture`, or a JAX function of one scalar.
        exact: Whether to compute the exact value rather than the leading asymptotic term.
        kernel: A kernel name such as "gaussian", a `Kernel`, a kernel function, or "histogram".
        origin: A bin edge, 0 by default. Allowed only with `kernel="histogram"`.

    Returns:
        The MSE, with the broadcast shape of `x`, `h`, `n` and `origin`.

    Example:
        >>> from jaxkde import theory
        >>> round(float(theory.mse(0.0, 0.5, 100, theory.marron_wand(1), exact=False)), 5)
        0.00474
    """
    biases, variances = _compute_bias_and_variance(x, h, n, density, exact, kernel, origin)
    return biases**2 + variances


def _compute_bias_and_variance(
    x: Numbers,
    h: Numbers | Bandwidth,
    n: Numbers,
    density: Density,
    exact: bool,
    kernel: KernelLike,
    origin: Numbers | None,
) -> tuple[Array, Array]:
    method, target = read_method(kernel), read_univariate_density(density)
    arguments = (read_positions(x, target), read_widths(h) / target.unit, read_sample_size(n))
    arrays = jnp.broadcast_arrays(*arguments, read_origin(origin, method, target))
    shape = arrays[0].shape
    positions, widths, sizes, origins = (array.ravel() for array in arrays)
    if exact:
        biases, variances = _compute_exact_bias_and_variance(
            method, target, positions, widths, sizes, origins
        )
    else:
        order = 1 if method is None else 2
        if isinstance(density, NormalMixture):
            densities, derivatives = (make_derivative(target.pdf, k)(positions) for k in (0, order))
        else:
            queries = jnp.broadcast_to(to_device(read_numbers(x, "the query")), shape).ravel()
            densities, derivatives = (
                make_derivative(density, k)(queries) * target.unit ** (k + 1) for k in (0, order)
            )
            is_undefined = jnp.isnan(densities) & ~jnp.isnan(queries)
            densities, derivatives = (
                jnp.where(is_undefined, 0, densities),
                jnp.where(is_undefined, 0, derivatives),
            )
        if method is None:
            biases = derivatives * (compute_bin_center(positions, widths, origins) - positions)
        else:
            biases = derivatives * widths**2 * method.variance / 2
        variances = densities * (1 if method is None else method.roughness) / (sizes * widths)
    return (biases / target.unit).reshape(shape), (variances / target.unit**2).reshape(shape)


@jax.jit(static_argnums=0)
def _compute_exact_bias_and_variance(
    method: Method, target: UnivariateDensity, x: Array, h: Array, n: Array, origin: Array
) -> tuple[Array, Array]:
    moments = jax.lax.map(
        lambda arguments: compute_moments(method, target, *arguments),
        (h, origin, x),
        batch_size=256,
    )
    return moments.bias, moments.variance(n)
