"""Errors integrated over x and averaged over samples."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import erf

from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.kernels import gaussian
from jaxkde._core.multivariate_kernels import KernelLike, RadialKernel
from jaxkde._core.type_aliases import Numbers
from jaxkde._inputs.bandwidths import read_bandwidth
from jaxkde.theory._closed_forms import compute_gaussian_mise
from jaxkde.theory._inputs import (
    Density,
    Method,
    map_broadcast,
    read_method,
    read_origin,
    read_sample_size,
    read_univariate_density,
    read_widths,
)
from jaxkde.theory._mixture import NormalMixture, UnivariateMixture
from jaxkde.theory._moments import Moments, compute_moments_on_grid
from jaxkde.theory._univariate_density import UnivariateDensity

# Up to this expected count, the binomial's terms are summed; beyond it, it is nearly normal.
_MAX_BINOMIAL_MEAN = 32
# Seven standard deviations above that mean.
_BINOMIAL_TERM_COUNT = 72


def mise(
    h: Numbers | Bandwidth,
    n: Numbers,
    density: Density,
    *,
    kernel: KernelLike = "gaussian",
    origin: Numbers | None = None,
) -> Array:
    """Compute the exact mean integrated squared error, ∫ bias² + ∫ variance.

    In several dimensions the kernel must be Gaussian and the density a `NormalMixture`.

    Args:
        h: Positive bandwidths, or bin widths for the histogram, of any shape. In several
            dimensions, one explicit bandwidth in any form that `kde` accepts.
        n: Sample sizes of at least 1, of any shape.
        density: The true density: a `NormalMixture`, or a JAX function of one scalar.
        kernel: A kernel name such as "gaussian", a `Kernel`, a kernel function, or "histogram".
        origin: A bin edge, 0 by default. Allowed only with `kernel="histogram"`.

    Returns:
        The MISE, with the broadcast shape of `h`, `n` and `origin`; in several dimensions, with
        the shape of `n`.

    Example:
        >>> from jaxkde import theory
        >>> round(float(theory.mise(0.445, 100, theory.marron_wand(1))), 5)
        0.00541
    """
    method, size = read_method(kernel), read_sample_size(n)
    if (
        isinstance(density, NormalMixture)
        and density.schema.column_count > 1
        and method == gaussian
    ):
        if origin is not None:
            raise ValueError(f'origin={origin} requires kernel="histogram"; omit it otherwise')
        radial_kernel = RadialKernel(gaussian, density.schema.column_count)
        return compute_gaussian_mise(
            read_bandwidth(h, density.schema, radial_kernel).scale, size, density
        )
    target = read_univariate_density(density)
    return _compute_mise(method, target, read_widths(h), size, read_origin(origin, method, target))


def miae(
    h: Numbers | Bandwidth,
    n: Numbers,
    density: Density,
    *,
    kernel: KernelLike = "gaussian",
    origin: Numbers | None = None,
) -> Array:
    """Compute the mean integrated absolute error, ∫ E|f̂ - f|.

    f̂(x) is modeled as a scaled binomial with its exact mean and variance. That distribution is
    exact for the histogram and the uniform kernel, and an approximation for other kernels.

    Args:
        h: Positive bandwidths, or bin widths for the histogram, of any shape; or a `Bandwidth`.
        n: Sample sizes of at least 1, of any shape.
        density: The true density: a univariate `NormalMixture`, or a JAX function of one scalar.
        kernel: A kernel name such as "gaussian", a `Kernel`, a kernel function, or "histogram".
        origin: A bin edge, 0 by default. Allowed only with `kernel="histogram"`.

    Returns:
        The MIAE, with the broadcast shape of `h`, `n` and `origin`.

    Example:
        >>> from jaxkde import theory
        >>> round(float(theory.miae(0.445, 100, theory.marron_wand(1))), 2)
        0.14
    """
    method, target = read_method(kernel), read_univariate_density(density)
    return _compute_miae(
        method, target, read_widths(h), read_sample_size(n), read_origin(origin, method, target)
    )


def has_closed_form(method: Method, target: UnivariateDensity) -> bool:
    return method == gaussian and isinstance(target, UnivariateMixture)


def compute_standardized_mise(
    method: Method, target: UnivariateDensity, h: Array, n: Array, origin: Array
) -> Array:
    """Compute the MISE for scalar arguments, with all lengths in the units of `target`."""
    if isinstance(target, UnivariateMixture) and has_closed_form(method, target):
        return compute_gaussian_mise(h.reshape(1, 1), n, target.mixture)
    weights, moments = compute_moments_on_grid(method, target, h, origin)
    return (weights * (moments.bias**2 + moments.variance(n))).sum()


@jax.jit(static_argnums=0)
def _compute_mise(
    method: Method, target: UnivariateDensity, h: Array, n: Array, origin: Array
) -> Array:
    errors = map_broadcast(
        lambda *entry: compute_standardized_mise(method, target, *entry), h / target.unit, n, origin
    )
    return errors / target.unit


@jax.jit(static_argnums=0)
def _compute_miae(
    method: Method, target: UnivariateDensity, h: Array, n: Array, origin: Array
) -> Array:
    def integrate_error(h: Array, n: Array, origin: Array) -> Array:
        weights, moments = compute_moments_on_grid(method, target, h, origin)
        return (weights * _compute_mean_absolute_error(moments, n)).sum()

    return map_broadcast(integrate_error, h / target.unit, n, origin)


def _compute_mean_absolute_error(moments: Moments, n: Array) -> Array:
    """Compute E|f̂ - f| at each point, from a binomial sum or its normal approximation."""
    # The lower bounds keep gradients finite where there is no mass.
    deviation = jnp.sqrt(moments.variance(n) + 1e-20)
    z = moments.bias / deviation
    folded_normal_mean = deviation * math.sqrt(2 / math.pi) * jnp.exp(-z * z / 2)
    folded_normal_mean += moments.bias * erf(z / math.sqrt(2))

    # Match the moments of one observation with binomial_scale · Bernoulli(probability).
    mean = jnp.maximum(moments.density + moments.bias, 1e-12)
    binomial_scale = jnp.maximum(moments.mean_square, 1e-12) / mean
    probability = jnp.clip(mean / binomial_scale, 1e-18, 1 - 1e-6)

    def add_term(carry: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], None]:
        total, log_mass = carry
        negative_part = jnp.maximum(moments.density - k * binomial_scale / n, 0)
        total += jnp.where(k <= n, jnp.exp(log_mass) * negative_part, 0)
        log_ratio = jnp.log(jnp.where(k < n, n - k, 1e-9) / (k + 1)) + jnp.log(probability)
        return (total, log_mass + log_ratio - jnp.log1p(-probability)), None

    start = (jnp.zeros_like(mean), n * jnp.log1p(-probability))
    (negative_part, _), _ = jax.lax.scan(
        add_term, start, jnp.arange(_BINOMIAL_TERM_COUNT, dtype=mean.dtype)
    )
    # |f̂ - f| = (f̂ - f) + 2 max(f - f̂, 0), and the second part needs only the small counts.
    use_binomial = (n * probability < _MAX_BINOMIAL_MEAN) & (
        n * moments.density / binomial_scale < _BINOMIAL_TERM_COUNT
    )
    return jnp.where(use_binomial, moments.bias + 2 * negative_part, folded_normal_mean)
