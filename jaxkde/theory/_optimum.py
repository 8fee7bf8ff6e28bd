"""The bandwidth that minimizes the AMISE or the MISE."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkde._core.multivariate_kernels import KernelLike
from jaxkde._core.root_finding import Bracket, make_differentiable_root, refine_bracket
from jaxkde._core.type_aliases import Numbers
from jaxkde.theory._asymptotic import compute_amise_terms
from jaxkde.theory._inputs import (
    Density,
    Method,
    map_broadcast,
    read_method,
    read_origin,
    read_sample_size,
    read_univariate_density,
)
from jaxkde.theory._integrated import compute_standardized_mise, has_closed_form
from jaxkde.theory._univariate_density import UnivariateDensity

# The grid search leaves about 0.01 to 0.1 in log h, which this reduces below 1e-6.
_BISECTION_STEPS = 18


def optimal_bandwidth(
    n: Numbers,
    density: Density,
    *,
    exact: bool = False,
    kernel: KernelLike = "gaussian",
    origin: Numbers | None = None,
) -> Array:
    """Compute the bandwidth that minimizes the AMISE or the MISE.

    The AMISE optimum is (R(K) / (n σ_K⁴ R(f'')))^(1/5), or (6 / (n R(f')))^(1/3) for the histogram.

    Args:
        n: Sample sizes of at least 1, of any shape.
        density: The true density: a univariate `NormalMixture`, or a JAX function of one scalar.
        exact: Whether to minimize `mise` by a global search, rather than `amise`.
        kernel: A kernel name such as "gaussian", a `Kernel`, a kernel function, or "histogram".
        origin: A bin edge, 0 by default. Allowed only with `kernel="histogram"`.

    Returns:
        The bandwidths, with the shape of `n`, which is broadcast against `origin` if `exact`.

    Example:
        >>> from jaxkde import theory
        >>> round(float(theory.optimal_bandwidth(100, theory.marron_wand(1), exact=True)), 4)
        0.4455
    """
    method, target, size = (
        read_method(kernel),
        read_univariate_density(density),
        read_sample_size(n),
    )
    origin = read_origin(origin, method, target)
    if exact:
        return _minimize_mise(method, target, size, origin)
    variance_factor, bias_factor, power = compute_amise_terms(method, target)
    return target.unit * (variance_factor / (size * power * bias_factor)) ** (1 / (power + 1))


@jax.jit(static_argnums=0)
def _minimize_mise(method: Method, target: UnivariateDensity, n: Array, origin: Array) -> Array:
    variance_factor = 1.0 if method is None else method.roughness
    # A histogram's MISE oscillates in h as the bin edges cross the density's features.
    grid_size = 512 if method is None else 128 if has_closed_form(method, target) else 24

    def find_log_optimum(n: Array, origin: Array) -> Array:
        def error(log_h: Array) -> Array:
            return compute_standardized_mise(method, target, jnp.exp(log_h), n, origin)

        def solve(gradient: Callable[[Array], Array], max_log_h: Array) -> Array:
            # Below this width the variance alone exceeds R(f), the error of estimating zero.
            low, high = max_log_h - math.log(64) - jnp.log1p(n), max_log_h
            low, high = lax.fori_loop(
                0, 2, lambda _, bounds: _bracket_minimum(error, grid_size, *bounds), (low, high)
            )
            bracket = refine_bracket(
                lambda log_h: -gradient(log_h[0])[None], Bracket(low, high), _BISECTION_STEPS
            )
            return (bracket.low + bracket.high) / 2

        max_log_h = lax.stop_gradient(jnp.log(64 * variance_factor / target.roughness(0)))
        return make_differentiable_root(jax.jacfwd(error), max_log_h, solve)

    return target.unit * jnp.exp(map_broadcast(find_log_optimum, n, origin))


def _bracket_minimum(
    error: Callable[[Array], Array], grid_size: int, low: Array, high: Array
) -> tuple[Array, Array]:
    """Return an interval around the minimum of `error` on a uniform grid over [low, high]."""
    grid, step = jnp.linspace(low, high, grid_size, retstep=True)
    errors = lax.map(error, grid)
    best = grid[errors.argmin()] + 0 * errors.min()
    # On a finer grid, rounding error would determine the argmin.
    step = jnp.maximum(step, 0.005)
    return best - step, best + step
