"""Derivatives of an optimum, by the implicit function theorem."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkde._selection.log_cholesky import LogCholesky


def attach_implicit_gradient(
    objective: Callable[[Array], Array], parameterization: LogCholesky, pinned_mask: Array
) -> Array:
    """Return the optimum `parameterization.base`, differentiable in what `objective` closes over.

    The parameters in `pinned_mask` have zero derivative.
    """

    def compute_residual(params: Array) -> Array:
        gradient = jax.grad(lambda params: objective(parameterization.to_factor(params)))(params)
        return jnp.where(pinned_mask, params, gradient)

    def solve_tangent(linear: Callable[[Array], Array], target: Array) -> Array:
        # One Hessian column at a time, to bound the memory of the tiles.
        hessian = lax.map(linear, jnp.eye(parameterization.size, dtype=target.dtype)).T
        return jnp.linalg.solve(hessian, target)

    optimal_params = jnp.zeros(parameterization.size, parameterization.base.dtype)
    return parameterization.to_factor(
        lax.custom_root(compute_residual, optimal_params, lambda _, x: x, solve_tangent)
    )
