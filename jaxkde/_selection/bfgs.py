"""The default optimizer: BFGS with one evaluation of the value and gradient per step."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxkde._core.compilation import keep_compiled
from jaxkde._core.numerics import matmul

# Step sizes are in log bandwidth. The maximum keeps a step from crossing a local maximum into the
# region where ties make the criterion unbounded below.
_FIRST_STEP = 0.15
_MAX_STEP = 0.6
# Below this step size, rounding error can hide a decrease in value, so the gradients decide.
_MAX_GRADIENT_TEST_STEP = 0.02


class _BFGSState(NamedTuple):
    """The last accepted point and the current inverse Hessian estimate."""

    params: Array
    value: Array
    gradient: Array
    inverse_hessian: Array
    update_count: Array


def make_bfgs(
    initial_inverse_hessian: Array | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Make a BFGS optimizer that backtracks across steps: a rejected step is retried shorter.

    It is invariant to the scale of the criterion, and backtracks from non-finite values.
    `initial_inverse_hessian` defaults to a scaled identity.
    """

    def init(params: Any) -> _BFGSState:
        size, infinite = len(params), jnp.full((), jnp.inf, params.dtype)
        eye = jnp.eye(size, dtype=params.dtype)
        return _BFGSState(
            params, infinite, 0 * params, eye, jnp.int32(initial_inverse_hessian is not None)
        )

    def update(
        gradient: Any, state: Any, params: Any = None, *, value: Array, **_: Any
    ) -> tuple[Array, _BFGSState]:
        return _compute_update(gradient, state, params, value, initial_inverse_hessian)

    return optax.GradientTransformationExtraArgs(init, update)


@keep_compiled
def _compute_update(
    gradient: Array,
    state: _BFGSState,
    params: Array,
    value: Array,
    initial_inverse_hessian: Array | None,
) -> tuple[Array, _BFGSState]:
    step, is_first = params - state.params, state.value == jnp.inf
    directional_derivatives = jnp.sum(state.gradient * step), jnp.sum(gradient * step)
    is_finite = jnp.isfinite(value) & jnp.isfinite(gradient).all()
    is_descent = (abs(step).max() < _MAX_GRADIENT_TEST_STEP) & (
        directional_derivatives[0] + directional_derivatives[1] < 0
    )
    is_accepted = is_finite & ((value <= state.value) | is_descent)

    gradient_change = jnp.where(step == 0, 0, gradient - state.gradient)
    inverse_hessian, is_updated = _update_inverse_hessian(state, step, gradient_change)
    gradient_norm = jnp.maximum(abs(gradient).max(), jnp.finfo(value.dtype).tiny)
    scaled_identity = jnp.eye(len(params), dtype=params.dtype) * (_FIRST_STEP / gradient_norm)
    inverse_hessian = jnp.where(
        is_first,
        scaled_identity if initial_inverse_hessian is None else initial_inverse_hessian,
        inverse_hessian,
    )
    next_step = -matmul(_restrict_to_free(inverse_hessian, gradient != 0), gradient)
    next_step *= _MAX_STEP / jnp.maximum(abs(next_step).max(), _MAX_STEP)

    # Backtrack to the minimum of the parabola through both values and the initial derivative.
    fraction = -directional_derivatives[0] / (
        2 * (value - state.value - directional_derivatives[0])
    )
    fraction = jnp.where(is_finite & (fraction > 0), jnp.clip(fraction, 0.1, 0.5), 0.5)
    next_state = _BFGSState(
        params, value, gradient, inverse_hessian, state.update_count + is_updated
    )
    return (
        jnp.where(is_accepted, next_step, (fraction - 1) * step),
        optax.tree.where(is_accepted, next_state, state),
    )


def _update_inverse_hessian(
    state: _BFGSState, step: Array, gradient_change: Array
) -> tuple[Array, Array]:
    """Apply the BFGS update, or triple the estimate if the curvature is not positive.

    Also return whether the BFGS update was applied.
    """
    curvature = jnp.sum(step * gradient_change)
    predicted_step = matmul(state.inverse_hessian, gradient_change)
    ratio = curvature / jnp.sum(gradient_change * predicted_step)
    # BFGS is slow to grow an estimate that is too small, so that is done by scaling.
    scaling = jnp.where(state.update_count == 0, ratio, jnp.clip(ratio, 1, 4))
    projection = jnp.eye(len(step), dtype=step.dtype) - jnp.outer(step, gradient_change / curvature)
    updated = scaling * matmul(matmul(projection, state.inverse_hessian), projection.T)
    updated += jnp.outer(step, step / curvature)
    is_valid = (curvature > 0) & jnp.isfinite(updated).all()
    return jnp.where(is_valid, updated, 3 * state.inverse_hessian), is_valid


def _restrict_to_free(matrix: Array, free_mask: Array) -> Array:
    """Zero the rows and columns of parameters at an active bound, so that they stay fixed."""
    return jnp.where(free_mask[:, None] & free_mask[None], matrix, 0)
