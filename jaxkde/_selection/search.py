"""The compiled bandwidth search: a grid scan, then a descent from the best grid point."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxkde._core import control_flow
from jaxkde._core.backend import AnyArray
from jaxkde._core.bandwidth import Bandwidth, get_diagonal
from jaxkde._core.compilation import is_transforming, jit_with_cpu_options, keep_compiled
from jaxkde._selection.bfgs import make_bfgs
from jaxkde._selection.log_cholesky import LogCholesky
from jaxkde._selection.optimize import OptimizerState, minimize, minimize_with_optimizer
from jaxkde._selection.progress import ProgressCallback
from jaxkde._selection.result import Status
from jaxkde._selection.rules import convert_from_gaussian
from jaxkde._selection.search_space import (
    WIDE_CANDIDATE_COUNT,
    SearchSpace,
    compute_covering_multiple,
)

LossFunction = Callable[[Array], Array]

# A compact kernel's criterion has many local minima, so the search scans again within each of these
# radii, in log bandwidth, of its last optimum.
_REFINEMENT_RADII = (0.6, 0.2, 0.06)
# In log bandwidth: a restart differs from the optimum by about a factor of two in some column.
_MIN_RESTART_DISTANCE = 0.7


@dataclasses.dataclass(frozen=True)
class SearchSettings:
    """The static arguments of a compiled search."""

    criterion: Callable[..., Array]
    # These three are unused if the criterion is only evaluated.
    structure: str = "full"
    optimizer: optax.GradientTransformation | None = None
    max_steps: int = 0
    # Compile the criterion only once, for searches whose run time is negligible beside compile
    # time.
    minimize_compile_time: bool = False
    # In log bandwidth; by default as fine as the precision allows.
    tolerance: float | None = None
    # Called after each evaluation. It must be None inside a transform.
    on_progress: ProgressCallback | None = None
    batch_size: int | None = None

    @property
    def is_interpreted(self) -> bool:
        """Whether the loops run in Python around a compiled criterion.

        The compiled code is then independent of `optimizer`, and Ctrl-C stops the search.
        """
        has_python_object = self.optimizer is not None or self.on_progress is not None
        return has_python_object and not is_transforming()

    def make_loss(self, operand: Any) -> LossFunction:
        """Return the criterion of `operand` as a function of H."""
        if self.is_interpreted:
            return _make_precompiled_loss(self, operand)

        def evaluate(factor: Array) -> Array:
            candidate = dataclasses.replace(operand, bandwidth=Bandwidth(factor))
            return jnp.asarray(self.criterion(candidate), factor.dtype)

        return evaluate


@jit_with_cpu_options
def _compute_value(settings: SearchSettings, operand: Any, factor: Array) -> Array:
    return settings.make_loss(operand)(factor)


@jit_with_cpu_options
def _compute_value_and_gradient(settings: SearchSettings, operand: Any, factor: Array) -> Any:
    return jax.value_and_grad(settings.make_loss(operand))(factor)


def _make_precompiled_loss(settings: SearchSettings, operand: Any) -> LossFunction:
    """Make a loss whose value and gradient are one compiled call, even under `disable_jit`."""

    def run(function: Callable[..., Any], factor: Array) -> Any:
        with jax.disable_jit(False):
            result = function(SearchSettings(settings.criterion), operand, factor)
        if settings.on_progress is not None:
            jax.block_until_ready(result)  # A queue of evaluations would outlast an interrupt.
            settings.on_progress(factor, 1)
        return result

    @jax.custom_jvp
    def evaluate(factor: Array) -> Array:
        if settings.minimize_compile_time:
            return run(_compute_value_and_gradient, factor)[0]
        return run(_compute_value, factor)

    @evaluate.defjvp
    def differentiate(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        value, gradient = run(_compute_value_and_gradient, *primals)
        return value, (gradient * tangents[0]).sum()

    return evaluate


def compile_search[Result](search: Callable[..., Result]) -> Callable[..., Result]:
    """Compile `search(settings, *arguments)`, or run it in Python if `settings.is_interpreted`."""
    compiled = jit_with_cpu_options(search)

    @functools.wraps(search)
    def run(settings: SearchSettings, *arguments: Any) -> Result:
        if not settings.is_interpreted:
            return compiled(settings, *arguments)
        with jax.disable_jit():
            return search(settings, *jax.tree.map(jnp.asarray, arguments))

    return run


class OptimizeResult(NamedTuple):
    factor: AnyArray
    value: AnyArray
    status: AnyArray
    steps: AnyArray
    history: Array
    # Masks of shape (d,): the columns whose width is at the lower or the upper bound.
    at_lower_bound: Array
    at_upper_bound: Array


@compile_search
def search_bandwidth(settings: SearchSettings, operand: Any, space: SearchSpace) -> OptimizeResult:
    """Minimize the criterion of `operand` over `space`. The result is not differentiable."""
    operand, space = lax.stop_gradient((operand, space))
    if (
        space.starts_on_ties is None
        or space.use_first_local_minimum
        or len(space.lower_bounds) == 1
    ):
        return _search_once(settings, operand, space)

    # A descent can drive a tied column to its lower bound and miss an optimum of another shape. In
    # that case, scan again with that column fixed at the normal rule.
    def run_attempt(carry: tuple[Array, OptimizeResult]) -> tuple[Array, OptimizeResult]:
        attempt_index, first = carry
        fixed_mask = (attempt_index > 0) & first.at_lower_bound
        fixed_mask = fixed_mask[None, :, None] if settings.structure == "full" else fixed_mask[None]
        candidates = jnp.where(fixed_mask, space.normal_candidate[None], space.candidates)
        result = _search_once(settings, operand, dataclasses.replace(space, candidates=candidates))
        is_kept = (attempt_index == 0) | (result.at_lower_bound.sum() < first.at_lower_bound.sum())
        return attempt_index + 1, optax.tree.where(is_kept, result, first)

    def should_continue(carry: tuple[Array, OptimizeResult]) -> Array:
        return (carry[0] == 0) | ((carry[0] == 1) & carry[1].at_lower_bound.any())

    placeholder = make_result(space.candidates[0], _make_initial_state(settings, space), space)
    return lax.stop_gradient(
        control_flow.while_loop(should_continue, run_attempt, (jnp.int32(0), placeholder))[1]
    )


def _search_once(settings: SearchSettings, operand: Any, space: SearchSpace) -> OptimizeResult:
    objective = settings.make_loss(operand)
    is_single_round = operand.kernel.is_gaussian and space.coordinate_grid is None
    is_compile_bound = settings.minimize_compile_time and not settings.is_interpreted
    if is_single_round and is_compile_bound and not settings.optimizer:
        factor, state = _scan_and_descend_fused(settings, objective, space)
    elif operand.kernel.continuous:
        log_radii = () if operand.kernel.is_gaussian else _REFINEMENT_RADII
        factor, state = _scan_and_descend(settings, objective, space, log_radii)
    else:
        factor, state = _search_piecewise_constant(settings, operand, space)

    return make_result(factor, state, space)


@keep_compiled
def make_result(factor: Array, state: OptimizerState, space: SearchSpace) -> OptimizeResult:
    """Make the result for the final `factor`, with its status and active bounds."""
    at_lower_bound, at_upper_bound = space.get_active_bounds(factor)
    if space.categorical_mask is not None:
        at_lower_bound, at_upper_bound = (
            at_lower_bound & ~space.categorical_mask,
            at_upper_bound & ~space.categorical_mask,
        )
    status = jnp.where(state.converged, Status.CONVERGED, Status.MAX_STEPS)
    status = jnp.where((at_lower_bound | at_upper_bound).any(), Status.AT_BOUND, status)
    is_finite = jnp.isfinite(state.value)
    status = jnp.where(is_finite, status, Status.NOT_FINITE).astype(jnp.int32)
    factor = jnp.where(is_finite, factor, jnp.nan)
    result = OptimizeResult(
        factor, state.value, status, state.steps, state.history, at_lower_bound, at_upper_bound
    )
    return lax.stop_gradient(result)  # The criterion may close over differentiated values.


def _scan_and_descend(
    settings: SearchSettings,
    objective: LossFunction,
    space: SearchSpace,
    log_radii: tuple[float, ...],
) -> tuple[Array, OptimizerState]:
    """Scan the candidates, each column's coordinate grid, then each radius. Descend after each."""

    def run_round(
        carry: tuple[Array, OptimizerState], round_parameters: Any
    ) -> tuple[tuple[Array, OptimizerState], None]:
        (factor, state), (log_radius, column) = carry, round_parameters
        is_first, count = (log_radius == 0) & (column < 0), len(space.candidates)
        candidates = jnp.where(
            is_first, space.candidates, _make_local_candidates(space, factor, log_radius, count)
        )
        if space.coordinate_grid is not None:
            is_moved = (jnp.arange(count) < count - 1)[:, None] & (
                jnp.arange(len(factor)) == column
            )[None]
            candidates = jnp.where(is_moved, space.coordinate_grid, candidates)
        values = _evaluate_candidates(objective, candidates, space)
        best = jnp.where(is_first, _select_start_candidate(values, space), jnp.argmin(values))
        if space.coordinate_grid is not None:
            best = jnp.where(
                column < 0, best, _select_restart_candidate(values, candidates, factor)
            )
        parameterization = LogCholesky(candidates[best], settings.structure)
        start = state._replace(
            params=jnp.zeros_like(state.params), value=values[best], converged=jnp.bool(False)
        )
        final_state = _descend(settings, objective, parameterization, start, space)
        previous = factor, final_state._replace(value=state.value, converged=state.converged)
        current = parameterization.to_factor(final_state.params), final_state
        return optax.tree.where(final_state.value > state.value, previous, current), None

    factor = space.candidates[0]
    start = factor, _make_initial_state(settings, space)
    columns = range(0 if space.coordinate_grid is None else len(factor))
    rounds = [
        (0.0, -1),
        *((0.0, k) for k in columns),
        *((log_radius, -1) for log_radius in log_radii),
    ]
    if len(rounds) == 1:
        return run_round(start, (jnp.zeros((), factor.dtype), -1))[0]
    return control_flow.scan(run_round, start, tuple(jnp.array(rounds, factor.dtype).T))[0]


def _scan_and_descend_fused(
    settings: SearchSettings, objective: LossFunction, space: SearchSpace
) -> tuple[Array, OptimizerState]:
    """Scan and descend with one compiled criterion: each scan point is a one-step descent."""
    count = len(space.candidates) if len(space.candidates) > 1 else 0

    def run_attempt(
        index: Array, carry: tuple[Array, Array, OptimizerState]
    ) -> tuple[Array, Array, OptimizerState]:
        values, is_final = carry[0], index == count
        base = space.candidates[jnp.where(is_final, _select_start_candidate(values, space), index)]
        parameterization = LogCholesky(base, settings.structure)
        start = initial_state._replace(steps=jnp.int32(~is_final) * (settings.max_steps - 1))
        state = _descend(settings, objective, parameterization, start, space)
        return (
            values.at[index].set(state.value, mode="drop"),
            parameterization.to_factor(state.params),
            state,
        )

    initial_state = _make_initial_state(settings, space)
    values = jnp.zeros(len(space.candidates), initial_state.value.dtype)
    return control_flow.fori_loop(
        0, count + 1, run_attempt, (values, space.candidates[0], initial_state)
    )[1:]


def _make_initial_state(settings: SearchSettings, space: SearchSpace) -> OptimizerState:
    size = LogCholesky(space.candidates[0], settings.structure).size
    return OptimizerState.from_params(jnp.zeros(size, space.candidates.dtype), settings.max_steps)


_to_factor = keep_compiled(LogCholesky.to_factor)


def _descend(
    settings: SearchSettings,
    objective: LossFunction,
    parameterization: LogCholesky,
    start: OptimizerState,
    space: SearchSpace,
) -> OptimizerState:
    """Run the optimizer from `start`."""

    def loss(params: Array) -> Array:
        return objective(_to_factor(parameterization, params))

    bounds = parameterization.compute_bounds(space.lower_bounds, space.upper_bounds)
    if settings.optimizer is None:
        return minimize(loss, start, bounds, make_bfgs(), 2, settings.tolerance)
    return minimize_with_optimizer(loss, start, bounds, settings.optimizer, settings.tolerance)


def _search_piecewise_constant(
    settings: SearchSettings, operand: Any, space: SearchSpace
) -> tuple[Array, OptimizerState]:
    """Scan scales of the Gaussian optimum: a discontinuous kernel has no useful gradient."""

    def convert(factor: Array) -> Array:
        return convert_from_gaussian(factor, operand.kernel, settings.structure).astype(
            factor.dtype
        )

    gaussian_operand = dataclasses.replace(operand, kernel=operand.kernel.to_gaussian())
    gaussian_objective = settings.make_loss(gaussian_operand)
    ratios = convert(jnp.ones_like(space.lower_bounds))
    ratios = ratios[:, None] if space.candidates.ndim == 3 else ratios
    factor, state = _scan_and_descend(
        settings, lambda trial_factor: gaussian_objective(trial_factor / ratios), space, ()
    )

    objective, count = settings.make_loss(operand), 2 * len(space.candidates)
    multiples = compute_covering_multiple(factor, space.extent) ** jnp.linspace(
        0, 1, count, dtype=factor.dtype
    )

    def run_round(factor: Array, log_radius: Array) -> tuple[Array, Array]:
        candidates = jnp.where(
            log_radius == 0,
            space.scale_widths(factor, multiples),
            _make_local_candidates(space, factor, log_radius, count),
        )
        if settings.structure == "diagonal":  # A column at its bound must not block the others.
            candidates = jnp.minimum(candidates, space.upper_bounds[None])
        values = _evaluate_candidates(objective, candidates, space)
        return candidates[jnp.argmin(values)], values.min()

    factor, values = control_flow.scan(
        run_round, factor, jnp.array([0, *_REFINEMENT_RADII, 0.005], factor.dtype)
    )
    return factor, state._replace(value=values[-1])


def _make_local_candidates(
    space: SearchSpace, factor: Array, log_radius: Array, count: int
) -> Array:
    """Make `count` multiples of H within `log_radius`, including H itself."""
    offsets = (jnp.arange(count, dtype=factor.dtype) - count // 2) / (count // 2)
    return space.scale_widths(factor, jnp.exp(log_radius * offsets))


def _evaluate_candidates(objective: LossFunction, candidates: Array, space: SearchSpace) -> Array:
    """Evaluate `objective` at each candidate. NaN values and out-of-bounds candidates give inf."""
    values = lax.map(objective, candidates)
    widths = jax.vmap(get_diagonal)(candidates)
    is_within_bounds = (
        (widths >= 0.999 * space.lower_bounds[None]) & (widths <= 1.001 * space.upper_bounds[None])
    ).all(1)
    return jnp.where(is_within_bounds & ~jnp.isnan(values), values, jnp.inf)


def _select_restart_candidate(values: Array, candidates: Array, factor: Array) -> Array:
    """Return the index of the best candidate far from H, which may lead to a lower minimum."""
    is_far = abs(jnp.log(candidates / factor[None])).max(axis=1) > _MIN_RESTART_DISTANCE
    return jnp.argmin(jnp.where(is_far, values, jnp.inf))


@keep_compiled
def _select_start_candidate(values: Array, space: SearchSpace) -> Array:
    """Return the index of the best candidate, preferring a local minimum to one caused by ties."""
    if space.use_first_local_minimum:
        rises = values[1:] > values[:-1]
        is_local_minimum = rises & jnp.concatenate([~space.starts_on_ties[None], ~rises[:-1]])
        return jnp.where(is_local_minimum.any(), is_local_minimum.argmax(), values.argmin())
    if space.starts_on_ties is None:
        return jnp.argmin(values)
    robust_values = values[:-WIDE_CANDIDATE_COUNT]
    is_local_minimum = jnp.concatenate([jnp.zeros(1, bool), robust_values[1:] < robust_values[:-1]])
    local_minima = jnp.where(is_local_minimum, robust_values, jnp.inf)
    is_tie_minimum = space.starts_on_ties & (jnp.argmin(values) == 0)
    # A descent from the middle can still find a local minimum that the scan did not resolve.
    second_best = jnp.where(
        is_local_minimum.any(), jnp.argmin(local_minima), 2 * len(robust_values) // 3
    )
    return jnp.where(
        is_tie_minimum & jnp.isfinite(values[second_best]), second_best, jnp.argmin(values)
    )
