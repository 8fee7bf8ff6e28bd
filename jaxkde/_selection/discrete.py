"""Select the smoothing of a `Categorical` or `Ordinal` model."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkde._core.numerics import nan_unless
from jaxkde._core.root_finding import Bracket, make_differentiable_root, refine_bracket
from jaxkde._estimators.categorical import Categorical
from jaxkde._estimators.discrete import Discrete, make_kernel
from jaxkde.criteria._discrete import (
    MIN_OBSERVATIONS,
    compute_lscv_objective,
    compute_mlcv_objective,
)

OBJECTIVES = {"mlcv": compute_mlcv_objective, "lscv": compute_lscv_objective}
# Fractions of the maximum smoothing. The first replaces zero, where `mlcv` may be infinite.
_GRID = np.concatenate([[1e-32], np.geomspace(1e-16, 0.02, 23), np.linspace(0.04, 1, 25)])


@jax.jit
def compute_pearson_smoothing(model: Categorical) -> Array:
    """Compute the smoothing that adds the pseudocount a = 1 / max(z, 1) to each count."""
    a = 1 / jnp.maximum(model.z, 1)
    return make_kernel(model).max_smoothing * a / (model.counts.mean() + a)


@functools.partial(jax.jit, static_argnums=0)
def cross_validate_smoothing(name: str, model: Discrete) -> Array:
    """Minimize the criterion `name` over [0, max_smoothing], differentiably in the counts."""
    kernel, total = make_kernel(model), model.counts.sum()
    if kernel.size == 1:
        return 0 * total

    def evaluate_objective(model: Discrete, smoothing: Array) -> tuple[Array, Array]:
        """Return the objective and its derivative with respect to log(smoothing)."""

        def loss(smoothing: Array) -> Array:
            return OBJECTIVES[name](dataclasses.replace(model, smoothing=smoothing))

        return jax.jvp(loss, (smoothing,), (smoothing,))

    grid = jnp.asarray(_GRID * kernel.max_smoothing, total.dtype)
    optimum, is_interior = _find_minimum(
        functools.partial(evaluate_objective, lax.stop_gradient(model)), grid
    )
    # An optimum at a bound has zero derivative, and the objective may not be differentiable there.
    safe_optimum = jnp.where(is_interior, optimum, kernel.max_smoothing / 2)

    def residual(factor: Array) -> Array:
        gradient = evaluate_objective(model, safe_optimum * factor)[1]
        return jnp.where(is_interior, gradient, factor - 1)

    factor = make_differentiable_root(residual, jnp.ones_like(total))
    return nan_unless(total >= MIN_OBSERVATIONS, optimum * factor + 0 * total)


def _find_minimum(
    value_and_gradient: Callable[[Array], tuple[Array, Array]], grid: Array
) -> tuple[Array, Array]:
    """Return the lowest local minimizer over the range of `grid`, and whether it is interior.

    Gradients locate the minima, since their signs are accurate where the values round to equal.
    """
    losses, gradients = jax.vmap(value_and_gradient)(grid)
    decreasing = gradients < 0
    # Interval i is between grid points i - 1 and i; the first and last are the bounds themselves.
    has_minimum = jnp.pad(decreasing, (1, 0), constant_values=True) & ~jnp.pad(decreasing, (0, 1))
    losses, edges = jnp.pad(losses, 1, mode="edge"), jnp.pad(grid, 1, mode="edge")
    best = jnp.argmin(jnp.where(has_minimum, jnp.fmin(losses[:-1], losses[1:]), jnp.inf))
    low, high = edges[best], edges[best + 1]

    # Bisect log(smoothing / high). Its range is below 2⁶, hence the 6 extra steps.
    bracket = refine_bracket(
        lambda log_ratios: -value_and_gradient(high * jnp.exp(log_ratios[0]))[1][None],
        Bracket(jnp.log(low / high), 0.0),
        step_count=jnp.finfo(grid.dtype).nmant + 6,
    )
    bound = jnp.where(best == 0, 0, grid[-1])
    is_interior = (best > 0) & (best < len(grid))
    return jnp.where(is_interior, high * jnp.exp(bracket.low), bound), is_interior
