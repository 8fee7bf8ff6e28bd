"""The asymptotic MISE, and the kernel and density constants in it."""

import operator

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.kernels import Kernel
from jaxkde._core.multivariate_kernels import KernelLike, read_kernel
from jaxkde._core.numerics import require_valid
from jaxkde._core.type_aliases import Numbers
from jaxkde.theory._closed_forms import compute_mixture_roughness
from jaxkde.theory._inputs import (
    Density,
    Method,
    read_method,
    read_origin,
    read_sample_size,
    read_univariate_density,
    read_widths,
)
from jaxkde.theory._mixture import NormalMixture
from jaxkde.theory._univariate_density import UnivariateDensity


def amise(
    h: Numbers | Bandwidth,
    n: Numbers,
    density: Density,
    *,
    kernel: KernelLike = "gaussian",
    origin: Numbers | None = None,
) -> Array:
    """Compute the asymptotic mean integrated squared error.

    It is R(K) / (n h) + h⁴ σ_K⁴ R(f'') / 4, or 1 / (n h) + h² R(f') / 12 for the histogram.

    Args:
        h: Positive bandwidths, or bin widths for the histogram, of any shape; or a `Bandwidth`.
        n: Sample sizes of at least 1, of any shape.
        density: The true density: a univariate `NormalMixture`, or a JAX function of one scalar.
        kernel: A kernel name such as "gaussian", a `Kernel`, a kernel function, or "histogram".
        origin: A bin edge, 0 by default. Allowed only with `kernel="histogram"`.

    Returns:
        The AMISE, with the broadcast shape of `h` and `n`.

    Example:
        >>> from jaxkde import theory
        >>> round(float(theory.amise(0.4, 100, theory.marron_wand(1))), 5)
        0.00841
    """
    method, target = read_method(kernel), read_univariate_density(density)
    read_origin(origin, method, target)
    variance_factor, bias_factor, power = compute_amise_terms(method, target)
    width, size = jnp.broadcast_arrays(read_widths(h) / target.unit, read_sample_size(n))
    return (variance_factor / (size * width) + bias_factor * width**power) / target.unit


def roughness(density: Density | Kernel | str, order: int = 0) -> Array:
    """Compute the roughness R(g) = ∫ g² of a density, a kernel, or one of their derivatives.

    Args:
        density: A `NormalMixture`, a JAX function of one scalar, a `Kernel` or a kernel name.
        order: The order of the derivative g. At most 2 for a function or a kernel, and 0 for a
            multivariate mixture.

    Returns:
        A scalar.

    Example:
        >>> from jaxkde import theory
        >>> round(float(theory.roughness(theory.marron_wand(1), 2)), 5)
        0.21157
    """
    if operator.index(order) < 0:
        raise ValueError(f"order must not be negative; got {order}")
    if isinstance(density, str | Kernel):
        density = read_kernel(density)
        if order == 0:
            return jnp.asarray(density.roughness)
    if isinstance(density, NormalMixture) and density.schema.column_count > 1 and order == 0:
        return compute_mixture_roughness(density)
    target = read_univariate_density(density)
    return _compute_finite_roughness(target, order) / target.unit ** (2 * order + 1)


def inefficiency(kernel: KernelLike) -> float:
    """Compute the sample size at which a kernel has the AMISE of one Epanechnikov observation.

    Args:
        kernel: A kernel name such as "gaussian", a `Kernel` or a kernel function.

    Returns:
        The ratio σ_K R(K) / (3 / (5√5)), which is at least 1.

    Example:
        >>> from jaxkde import theory
        >>> round(theory.inefficiency("gaussian"), 4)
        1.0513
    """
    return read_kernel(kernel).inefficiency


def compute_amise_terms(method: Method, target: UnivariateDensity) -> tuple[float, Array, int]:
    """Return the a, b and p of AMISE = a / (n h) + b hᵖ, in the units of `target`."""
    if method is None:
        return 1.0, _compute_finite_roughness(target, 1) / 12, 2
    return method.roughness, method.variance**2 * _compute_finite_roughness(target, 2) / 4, 4


def _compute_finite_roughness(target: UnivariateDensity, order: int) -> Array:
    """Return `target.roughness(order)`. If it is infinite, raise, or return NaN when traced."""
    message = (
        f"the density's derivative of order {order} has no finite roughness: the density has a "
        "jump, a corner or too steep an edge; use mise or optimal_bandwidth(exact=True) instead"
    )
    # Under the caller's `jit` a Chebyshev fit is still concrete, so the check can raise.
    with jax.ensure_compile_time_eval():
        value = target.roughness(order)
        return require_valid(value != jnp.inf, value, message)
