"""The bound-constrained optimization loop, for any optax optimizer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxkde._core import control_flow
from jaxkde._core.compilation import keep_compiled
from jaxkde._selection.bfgs import make_bfgs

# The criterion flattens as n grows, so convergence tests the step in log bandwidth, not the
# gradient.
_TOLERANCE = {"float32": 2e-4, "float64": 1e-6}
# The tolerance is multiplied by this once the gradient is dominated by rounding error.
_STALLED_MULTIPLE = 10
# A user's optimizer stops within the first distance of the optimum, in log bandwidth. After its
# last step it has converged within the second.
_STOP_DISTANCE, _CONVERGED_DISTANCE = 3e-3, 0.01
# The optimum is predicted again after this many steps, in case the optimizer has left its basin.
_PREDICTION_INTERVAL = 100
_MAX_PREDICTION_STEPS = 100


class OptimizerState(NamedTuple):
    """The best point so far, and the progress of the loop."""

    params: Array
    value: Array
    steps: Array
    converged: Array
    # The value at each step, padded with NaN. Its length is the step limit.
    history: Array

    @classmethod
    def from_params(cls, params: Array, max_steps: int) -> "OptimizerState":
        history = jnp.full(max_steps, jnp.nan, params.dtype)
        return cls(params, jnp.array(jnp.inf, params.dtype), jnp.int32(0), jnp.bool(False), history)


class _Carry(NamedTuple):
    best: OptimizerState
    trial: Array
    optimizer_state: Any
    small_step_count: Array
    min_gradient_norm: Array


def _propose_step(
    objective: Callable[[Array], Array],
    bounds: tuple[Array, Array],
    optimizer: optax.GradientTransformation,
    optimizer_state: Any,
    params: Array,
    best_params: Array,
) -> tuple[Array, Array, Array, Array, Any]:
    """Return (value, projected gradient, is_finite, next parameters, next optimizer state)."""
    value, gradient = jax.value_and_grad(objective)(params)
    gradient, is_finite = _project_gradient(value, gradient, params, bounds)
    updates, optimizer_state = optax.with_extra_args_support(optimizer).update(
        gradient, optimizer_state, params, value=value, grad=gradient, value_fn=objective
    )
    trial = _apply_updates(params, updates, bounds, is_finite, best_params)
    return value, gradient, is_finite, trial, optimizer_state


@keep_compiled
def _project_gradient(
    value: Array, gradient: Array, params: Array, bounds: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Zero the components that point out of `bounds`. Also return whether the inputs are finite."""
    lower, upper = bounds
    is_finite = jnp.isfinite(value) & jnp.isfinite(gradient).all()
    free_mask = ~(((params <= lower) & (gradient > 0)) | ((params >= upper) & (gradient < 0)))
    return jnp.where(is_finite & free_mask, gradient, 0), is_finite


@keep_compiled
def _apply_updates(
    params: Array, updates: Array, bounds: tuple[Array, Array], is_finite: Array, best_params: Array
) -> Array:
    """Step within `bounds`, or back towards `best_params` from a point that is not finite."""
    trial = jnp.clip(params + updates, *bounds)
    return jnp.where(is_finite & jnp.isfinite(trial).all(), trial, (params + best_params) / 2)


def minimize(
    objective: Callable[[Array], Array],
    start: OptimizerState,
    bounds: tuple[Array, Array],
    optimizer: optax.GradientTransformation,
    required_small_step_count: int,
    tolerance: float | None,
    apply_last_step: bool = False,
) -> OptimizerState:
    """Minimize `objective` within `bounds`, and return the best point.

    `optimizer` takes quasi-Newton steps, which measure the distance to the optimum.
    The loop converges after `required_small_step_count` consecutive steps below `tolerance`. With
    `apply_last_step`, a converged result includes the last step, which was not evaluated.
    """
    tolerance = tolerance or _TOLERANCE[start.params.dtype.name]

    def take_step(carry: _Carry) -> _Carry:
        *step, optimizer_state = _propose_step(
            objective, bounds, optimizer, carry.optimizer_state, carry.trial, carry.best.params
        )
        carry = _record_step(carry, tuple(step), tolerance, required_small_step_count)
        return carry._replace(optimizer_state=optimizer_state)

    def should_continue(carry: _Carry) -> Array:
        return ~carry.best.converged & (carry.best.steps < len(start.history))

    initial_norm = jnp.full((), jnp.inf, start.params.dtype)
    carry = _Carry(start, start.params, optimizer.init(start.params), jnp.int32(0), initial_norm)
    best, trial, *_ = control_flow.while_loop(should_continue, take_step, carry)
    return best._replace(params=jnp.where(best.converged & apply_last_step, trial, best.params))


@keep_compiled
def _record_step(
    carry: _Carry, step: tuple[Array, ...], tolerance: float, required_small_step_count: int
) -> _Carry:
    """Update the best point and the convergence test with a `step` from `_propose_step`."""
    best, params, (value, gradient, is_finite, trial) = carry.best, carry.trial, step
    value_tolerance, gradient_norm = (
        16 * jnp.finfo(value.dtype).eps * abs(value),
        abs(gradient).max(),
    )
    # With one parameter, a gradient that stops shrinking at a constant value is rounding error.
    is_stalled = (gradient_norm >= carry.min_gradient_norm) & (
        abs(value - best.value) <= value_tolerance
    )
    tolerance_multiple = jnp.where(is_stalled & (len(params) == 1), _STALLED_MULTIPLE, 1)
    is_small_step = abs(trial - params).max() < tolerance_multiple * tolerance
    small_step_count = jnp.where(is_small_step, carry.small_step_count + 1, 0)

    # Near the optimum, values differ only by rounding error, so prefer the later point.
    is_refinement = is_small_step & (abs(params - best.params).max() < 0.01)
    is_improved = is_finite & ((value <= best.value + value_tolerance) | is_refinement)
    best = OptimizerState(
        jnp.where(is_improved, params, best.params),
        jnp.where(is_improved, value, best.value),
        best.steps + 1,
        small_step_count >= required_small_step_count,
        best.history.at[best.steps].set(value),
    )
    min_gradient_norm = jnp.minimum(
        carry.min_gradient_norm, jnp.where(is_finite, gradient_norm, jnp.inf)
    )
    return _Carry(best, trial, None, small_step_count, min_gradient_norm)


def minimize_with_optimizer(
    objective: Callable[[Array], Array],
    start: OptimizerState,
    bounds: tuple[Array, Array],
    optimizer: optax.GradientTransformation,
    tolerance: float | None,
) -> OptimizerState:
    """Minimize with any optimizer, until the Newton step that BFGS predicts is negligible.

    The optimizer's own steps do not show convergence: they are tiny or zero during a warm-up.
    """
    max_steps = len(start.history)
    stop_distance = max(_STOP_DISTANCE, tolerance or 0)

    def predict_optimum(params: Array) -> Array:
        initial_state = OptimizerState.from_params(params, _MAX_PREDICTION_STEPS)
        return minimize(objective, initial_state, bounds, make_bfgs(), 2, tolerance).params

    def take_step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        best, params, optimizer_state, optimum = carry
        value, _, is_finite, trial, optimizer_state = _propose_step(
            objective, bounds, optimizer, optimizer_state, params, best.params
        )
        should_predict, best_params = _schedule_prediction(best, params, value, is_finite)
        optimum = control_flow.cond(should_predict, predict_optimum, lambda _: optimum, best_params)
        best = _compare_with_optimum(best, params, value, is_finite, optimum, stop_distance)
        return best, trial, optimizer_state, optimum

    return control_flow.while_loop(
        lambda carry: ~carry[0].converged & (carry[0].steps < max_steps),
        take_step,
        (start, start.params, optimizer.init(start.params), start.params),
    )[0]


@keep_compiled
def _schedule_prediction(
    best: OptimizerState, params: Array, value: Array, is_finite: Array
) -> tuple[Array, Array]:
    """Return whether to predict the optimum at this step, and the point to start from."""
    is_due = (best.steps % _PREDICTION_INTERVAL == 0) | (best.steps == len(best.history) - 1)
    return is_due, jnp.where(is_finite & (value <= best.value), params, best.params)


@keep_compiled
def _compare_with_optimum(
    best: OptimizerState,
    params: Array,
    value: Array,
    is_finite: Array,
    optimum: Array,
    stop_distance: float,
) -> OptimizerState:
    """Record an evaluation, and test convergence by the distance to the predicted `optimum`."""
    has_arrived = is_finite & (abs(optimum - params).max() < stop_distance)
    is_kept = has_arrived | (is_finite & (value <= best.value))
    best_params = jnp.where(is_kept, params, best.params)
    is_near = abs(optimum - best_params).max() < _CONVERGED_DISTANCE
    return OptimizerState(
        best_params,
        jnp.where(is_kept, value, best.value),
        best.steps + 1,
        has_arrived | ((best.steps == len(best.history) - 1) & is_near),
        lax.dynamic_update_index_in_dim(best.history, value, best.steps, 0),
    )
