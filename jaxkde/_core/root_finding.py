"""Roots of functions of one variable: bracket refinement and implicit derivatives."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkde._core import control_flow
from jaxkde._core.backend import AnyArray, get_namespace

type _Function = Callable[[Array], Array]

# More bisections than float64 has bits, so only a pathological function reaches this limit.
_MAX_NEWTON_STEPS = 80


class Bracket(NamedTuple):
    """A scalar interval over which a function decreases through zero."""

    low: AnyArray
    high: AnyArray
    # The function values at the endpoints, or NaN if unknown. Only `interpolate_root` needs them.
    low_value: AnyArray = np.nan
    high_value: AnyArray = np.nan

    def interpolate_root(self) -> AnyArray:
        """Compute the secant estimate of the root, clipped to the interval."""
        xp, decrease = get_namespace(self.low), self.low_value - self.high_value
        fraction = xp.clip(self.low_value / xp.where(decrease > 0, decrease, 1), 0, 1)
        return self.low + (self.high - self.low) * fraction


class _NewtonState(NamedTuple):
    root: Array
    low: Array
    high: Array
    previous_step_size: Array
    converged: Array
    step_count: Array


def refine_bracket(
    function: Callable[[AnyArray], AnyArray],
    bracket: Bracket,
    step_count: int,
    point_count: int = 1,
) -> Bracket:
    """Shrink a bracket around the first sign change of `function`, without derivatives.

    Each step calls `function` once on `point_count` equally spaced interior points, of shape
    (point_count,), and keeps one subinterval. The default is bisection. A NumPy bracket is refined
    in NumPy and compiles nothing.
    """
    xp, dtype = get_namespace(bracket.low, bracket.high), bracket.low.dtype
    fractions = np.arange(1, point_count + 1, dtype=dtype) / (point_count + 1)

    def shrink(_: object, bracket: Bracket) -> Bracket:
        low, high, low_value, high_value = bracket
        points = low + (high - low) * fractions
        values = function(points)
        index = xp.argmin(xp.concatenate([values > 0, xp.zeros(1, bool)]))
        points = xp.concatenate([low[None], points, high[None]])
        values = xp.concatenate([low_value[None], values, high_value[None]])
        return Bracket(points[index], points[index + 1], values[index], values[index + 1])

    bracket = Bracket(*(xp.asarray(field, dtype) for field in bracket))
    if xp is not np:
        return control_flow.fori_loop(0, step_count, shrink, bracket)
    for step in range(step_count):
        bracket = shrink(step, bracket)
    return bracket


def make_differentiable_root(
    function: _Function,
    start: Array,
    solve: Callable[[_Function, Array], Array] = lambda _, root: root,
) -> Array:
    """Return `solve(function, start)`, differentiated by the implicit function theorem.

    `function` is elementwise. The result has derivatives of every order with respect to the values
    that `function` closes over; they are zero where its own derivative is zero. `solve` is never
    differentiated. Omit it if `start` is already the root.
    """

    def solve_tangent(linearized: _Function, right_hand_side: Array) -> Array:
        derivative = linearized(jnp.ones_like(right_hand_side))
        return right_hand_side / jnp.where(derivative == 0, jnp.inf, derivative)

    return lax.custom_root(function, start, solve, solve_tangent)


def find_roots(function: _Function, low: Array, high: Array, scale: Array) -> Array:
    """Find where an elementwise function increases through zero in each interval [low, high].

    The error is about one ulp of `scale`. A Newton step is replaced by bisection if it leaves the
    interval or exceeds half of the previous step. The roots are differentiable.
    """
    low, high, scale = lax.stop_gradient((low, high, scale))
    # Convergence is quadratic, so the error after a step of this relative size is below eps.
    tolerance = float(jnp.finfo(low.dtype).eps) ** 0.7

    def solve(function: _Function, start: Array) -> Array:
        def take_step(state: _NewtonState) -> _NewtonState:
            x = state.root
            value, scaled_derivative = jax.jvp(function, (x,), (jnp.broadcast_to(scale, x.shape),))
            low, high = jnp.where(value <= 0, x, state.low), jnp.where(value >= 0, x, state.high)
            newton = x - value / scaled_derivative * scale
            is_contracting = abs(newton - x) <= state.previous_step_size / 2
            use_newton = (newton >= low) & (newton <= high) & is_contracting
            proposal = jnp.where(use_newton, newton, (low + high) / 2)
            step = jnp.where(state.converged, 0, proposal - x)
            converged = state.converged | ~(abs(step) > tolerance * scale) | jnp.isnan(value)
            root = jnp.where(jnp.isnan(value), value, x + step)
            return _NewtonState(root, low, high, abs(step), converged, state.step_count + 1)

        def should_continue(state: _NewtonState) -> Array:
            return ~state.converged.all() & (state.step_count < _MAX_NEWTON_STEPS)

        converged = jnp.zeros(start.shape, bool)
        initial = _NewtonState(start, low, high, 2 * (high - low), converged, jnp.int32(0))
        return control_flow.while_loop(should_continue, take_step, initial).root

    return make_differentiable_root(function, (low + high) / 2, solve)
