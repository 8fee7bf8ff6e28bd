"""Select a bandwidth by minimizing a criterion."""

import contextlib
import dataclasses
import functools
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxkde import criteria
from jaxkde._core import control_flow
from jaxkde._core.axes.categorical import CategoricalAxis
from jaxkde._core.backend import AnyArray, device_put, get_float_dtype, is_traced, to_device
from jaxkde._core.bandwidth import Bandwidth, get_diagonal
from jaxkde._core.compilation import is_transforming, jit_with_cpu_options
from jaxkde._core.formatting import format_numbers
from jaxkde._core.numerics import nan_unless, stop_gradient
from jaxkde._core.spacing import Spacing
from jaxkde._estimators.base import KernelEstimator
from jaxkde._estimators.conditional_density import ConditionalEstimator
from jaxkde._estimators.density import DensityEstimator
from jaxkde._estimators.local_polynomial import RegressionEstimator
from jaxkde._estimators.wrapping import make_selected_model
from jaxkde._inputs.schema import Schema
from jaxkde._selection.binned_search import get_pilot_row_count, scan_binned, search_binned
from jaxkde._selection.closed_form import (
    is_device_resident,
    select_closed_form,
)
from jaxkde._selection.floor import Floor
from jaxkde._selection.implicit import attach_implicit_gradient
from jaxkde._selection.log_cholesky import LogCholesky
from jaxkde._selection.minibatch import search_in_batches
from jaxkde._selection.mixed_columns import (
    adapt_space_to_domain,
    interleave_columns,
)
from jaxkde._selection.objective import Objective, make_objective, wrap_user_criterion
from jaxkde._selection.predictor_bounds import adapt_space_to_predictors
from jaxkde._selection.prepared_sample import PreparedSample, check_device_sample, prepare_sample
from jaxkde._selection.progress import ProgressCallback, ignore_progress, show_progress_bar
from jaxkde._selection.result import ConvergenceWarning, Selection, Status
from jaxkde._selection.rules import convert_from_gaussian
from jaxkde._selection.scale_search import (
    MAX_FREE_COLUMNS,
    compute_base_factors,
    get_required_row_count,
    make_scale_space,
)
from jaxkde._selection.search import OptimizeResult, SearchSettings, search_bandwidth
from jaxkde._selection.search_space import (
    SearchSpace,
    make_first_minimum_space,
    make_search_space,
    restrict_to_floor,
)
from jaxkde.criteria._pairwise import compute_oversmoothed_bound
from jaxkde.criteria._registry import (
    Criterion,
    check_applicable,
    get_registration,
    requires_gaussian_equivalent,
)

# Up to this many rows, compiling a search takes much longer than running it.
_MAX_COMPILE_BOUND_ROWS = 3072
# In log bandwidth. The gradient of an approximate sum cannot resolve a smaller step.
_APPROXIMATE_TOLERANCE = 2e-3
# From this many rows a search takes seconds, so the overhead of Python loops is negligible.
_MIN_INTERRUPTIBLE_ROWS = 2**14


class SelectionOptions(NamedTuple):
    """The static arguments of a selection. See `select_bandwidth` for the first five."""

    criterion: Criterion
    structure: str
    optimizer: optax.GradientTransformation | None
    max_steps: int
    batch_size: int | None
    # Whether `structure` is the default, so that fewer parameters may be selected.
    is_default_structure: bool
    on_progress: ProgressCallback | None = None
    # For device-resident data: whether to omit the fallbacks for a failed search, which dominate
    # compile time. None for all other data.
    skip_fallback: bool | None = None


def optimize_bandwidth(
    estimator: KernelEstimator,
    options: SelectionOptions,
    min_widths: AnyArray,
    key: Array | None,
    progress: bool,
) -> Selection:
    """Minimize the criterion, and warn if the search does not converge on concrete data."""
    criterion = options.criterion
    if not get_registration(criterion):
        options = options._replace(criterion=wrap_user_criterion(criterion))
    with contextlib.ExitStack() as stack:
        if progress and not is_transforming():
            options = options._replace(on_progress=stack.enter_context(show_progress_bar()))
        elif not is_transforming() and _is_long_running(estimator, criterion):
            options = options._replace(on_progress=ignore_progress)
        method = _optimize_compiled if is_traced(estimator.dataset, min_widths) else _optimize
        if is_device_resident(estimator) and options.on_progress is None:
            method = _optimize_on_devices
        fields, diagnostics = method(options, estimator, min_widths, key)
    if not is_traced(diagnostics):
        _warn_unless_converged(criterion, jax.device_get(diagnostics), fields[0], estimator.schema)
    return Selection(
        make_selected_model(dataclasses.replace(estimator, bandwidth=Bandwidth(fields[0]))),
        *fields[1:],
    )


def _is_long_running(estimator: KernelEstimator, criterion: Criterion) -> bool:
    """Return whether the search uses exact sums over enough host rows to need interruption."""
    if estimator.row_count < _MIN_INTERRUPTIBLE_ROWS or is_device_resident(estimator):
        return False
    is_built_in = get_registration(criterion) is not None
    return not (
        is_built_in and estimator.engine.should_bin_criteria(estimator.make_sum(None), None)
    )


def _optimize_on_devices(
    options: SelectionOptions, estimator: KernelEstimator, min_widths: AnyArray, key: Array | None
) -> Any:
    """Run the selection as one compiled program, and again with the fallbacks if it fails."""
    check_device_sample(estimator, options.structure, min_widths)
    if get_registration(options.criterion):
        estimator = estimator.strip_static_metadata()
    fields, diagnostics = _optimize_compiled(
        options._replace(skip_fallback=True), estimator, min_widths, key
    )
    if jax.device_get(diagnostics[0].status) == Status.CONVERGED:
        return fields, diagnostics
    return _optimize_compiled(options._replace(skip_fallback=False), estimator, min_widths, key)


def _optimize(
    options: SelectionOptions, estimator: Any, min_widths: AnyArray, key: Array | None
) -> tuple[tuple[Array, ...], Any]:
    """Return H followed by the other fields of `Selection`, and the diagnostics (result, tie mask).

    The tie mask marks tied columns at their lower bound, which get the "auto" bandwidth.
    """
    criterion, structure = options.criterion, options.structure
    is_built_in = get_registration(criterion) is not None
    if is_built_in and estimator.row_count > 1:
        check_applicable(criterion.__name__, estimator)
    if requires_gaussian_equivalent(criterion, estimator):
        return _optimize_gaussian_equivalent(options, estimator, min_widths, key)

    problem = estimator.make_sum(None)
    estimator = dataclasses.replace(estimator, engine=estimator.engine.get_search_engine(problem))
    is_approximate = estimator.engine.is_approximate(problem)
    is_small = estimator.dataset.points.size <= _MAX_COMPILE_BOUND_ROWS
    sample = prepare_sample(estimator, structure, min_widths, is_built_in)
    spacing = None if sample.statistics is None else sample.statistics.spacing
    make_space = functools.partial(_make_space, sample, criterion, structure, spacing)
    space = make_space(is_binned=False)
    typical_factor = device_put(space.widest_robust_candidate)
    objective = make_objective(criterion, sample.estimator, sample.statistics, typical_factor)
    settings = SearchSettings(
        objective.function,
        structure,
        options.optimizer,
        options.max_steps,
        minimize_compile_time=is_small and not estimator.domain.get_columns(CategoricalAxis),
        tolerance=_APPROXIMATE_TOLERANCE if is_approximate else None,
        on_progress=options.on_progress,
        batch_size=options.batch_size,
    )
    is_binned = objective.should_bin()
    traced = is_transforming() and not is_binned
    if is_binned:
        with jax.core.eval_context():
            result = search_binned(settings, objective, make_space(is_binned=True), key)
        factor = result.factor
    else:
        is_differentiable = traced and options.skip_fallback is None and estimator.kernel.continuous
        search = functools.partial(_search_exact, key, is_differentiable)
        result, factor = _search_supported_parameters(
            search, options, settings, objective, sample, space
        )
    if sample.floor is not None:
        result = _accept_floor(result, sample.floor, options.max_steps)
    if isinstance(estimator, ConditionalEstimator) and structure == "diagonal":
        response_mask = ~estimator.predictor_mask
        result = _accept_bounds(result, response_mask, response_mask, options.max_steps)
    elif isinstance(estimator, RegressionEstimator) and is_built_in:
        # At its upper bound, a column is smoothed away.
        result = _accept_bounds(result, True, False, options.max_steps)

    value, tie_mask, fallback_mask = result.value, None, np.zeros(1, bool)
    may_have_failed = not options.skip_fallback and (
        traced or jax.device_get(result.status) != Status.CONVERGED
    )
    if may_have_failed:
        has_ties = np.zeros(0, bool) if spacing is None else spacing.has_ties
        fallback_mask = tie_mask = (
            result.at_lower_bound
            & interleave_columns(estimator, has_ties, False)
            & isinstance(estimator, DensityEstimator)
        )
        if isinstance(estimator, DensityEstimator) and (is_traced(tie_mask) or tie_mask.any()):
            default = select_closed_form(sample.filled_estimator, "auto", structure)
            factor = _replace_columns(factor, tie_mask, default, structure)
        if space.use_first_local_minimum:
            bound = compute_oversmoothed_bound(
                select_closed_form(sample.filled_estimator, "normal", structure)
            )
            factor = _replace_columns(factor, result.at_upper_bound, bound, structure)
            fallback_mask = fallback_mask | result.at_upper_bound
    if may_have_failed or sample.floor is not None:
        factor = factor if sample.floor is None else to_device(sample.floor.apply(factor))
        factor = nan_unless(result.status != Status.NOT_FINITE, factor)
        if is_binned and not is_traced(factor) and np.isfinite(factor).all():
            value = to_device(scan_binned(objective, np.asarray(factor)[None])[0])
        elif not is_binned:
            loss = SearchSettings(objective.function).make_loss
            value = loss(objective.make_operand())(factor)
    value, history = objective.to_original_units(value), objective.to_original_units(result.history)
    flags = device_put(sample.is_merged), device_put(fallback_mask.any())
    return (factor, value, result.status, result.steps, history, *flags), (result, tie_mask)


_optimize_compiled = jit_with_cpu_options(_optimize)


def _optimize_gaussian_equivalent(
    options: SelectionOptions, estimator: Any, min_widths: AnyArray, key: Array | None
) -> tuple[tuple[Array, ...], Any]:
    """Run `_optimize` with the Gaussian kernel, and convert H to the estimator's kernel."""
    kernel, d = estimator.kernel, estimator.schema.column_count
    if min_widths is not None:
        min_widths = min_widths / convert_from_gaussian(np.ones(d), kernel, options.structure)
    gaussian_estimator = dataclasses.replace(estimator, kernel=kernel.to_gaussian())
    (factor, *rest), diagnostics = _optimize(options, gaussian_estimator, min_widths, key)
    factor = to_device(convert_from_gaussian(factor, kernel, options.structure))
    return (factor, *rest), diagnostics


def _search_supported_parameters(
    search: Callable[..., tuple[OptimizeResult, Array]],
    options: SelectionOptions,
    settings: SearchSettings,
    objective: Objective,
    sample: PreparedSample,
    space: SearchSpace,
) -> tuple[OptimizeResult, Array]:
    """Search all parameters of H, or only its scale if "mlcv" has too few rows for them."""
    estimator, statistics = sample.filled_estimator, sample.statistics
    d = estimator.schema.column_count
    fixed_mask = np.zeros(d, bool) if sample.floor is None else sample.floor.fixed_mask

    def search_all() -> tuple[OptimizeResult, Array]:
        return search(settings, objective.make_operand(), space, fixed_mask)

    def search_scale() -> tuple[OptimizeResult, Array]:
        assert statistics is not None
        first, second = (
            search(
                dataclasses.replace(settings, structure="scalar"),
                dataclasses.replace(objective.estimator, dataset=estimator.dataset),
                jax.tree.map(_to_working_precision, make_scale_space(space, base_factor)),
                np.zeros(d, bool),
                base_factor,
            )
            for base_factor in compute_base_factors(estimator, statistics, settings.structure)
        )
        is_first = first[0].value <= second[0].value
        if is_traced(is_first):
            return optax.tree.where(is_first, first, second)
        return first if is_first else second

    if (
        statistics is None
        or options.criterion is not criteria.mlcv
        or not isinstance(estimator, DensityEstimator)
        or not options.is_default_structure
        or d <= MAX_FREE_COLUMNS
        or len(estimator.continuous_columns) < d
    ):
        return search_all()
    required_row_count = get_required_row_count(d, settings.structure)
    if estimator.dataset.points.size < required_row_count:
        return search_scale()
    is_supported = statistics.row_count >= required_row_count
    if is_traced(is_supported):
        return control_flow.cond(is_supported, search_all, search_scale)
    return search_all() if is_supported else search_scale()


def _search_exact(
    key: Array | None,
    is_differentiable: bool,
    settings: SearchSettings,
    operand: Any,
    space: SearchSpace,
    fixed_mask: AnyArray,
    base_factor: AnyArray = None,
) -> tuple[OptimizeResult, Array]:
    """Search with exact sums. Return the result, and H with its gradient if `is_differentiable`.

    If the candidates are multiples of `base_factor`, the gradient also flows through it.
    """
    if settings.batch_size is not None and settings.batch_size < operand.row_count:
        result = search_in_batches(settings, operand, device_put(space), key)
    else:
        result = search_bandwidth(settings, operand, device_put(space))
    factor = result.factor
    if not is_differentiable:
        return result, factor
    if base_factor is not None:
        multiple = stop_gradient(get_diagonal(factor)[0] / get_diagonal(base_factor)[0])
        factor = to_device(multiple * base_factor)
    settings = dataclasses.replace(settings, optimizer=None)
    return result, _attach_gradient(settings, operand, factor, space, fixed_mask)


def _accept_floor(result: OptimizeResult, floor: Floor, max_steps: int) -> OptimizeResult:
    """Clear the active bounds of columns at the floor: a constrained optimum has converged."""
    is_free = ~floor.fixed_mask & (Bandwidth(result.factor).h > 1.001 * floor.widths)
    return _accept_bounds(result, is_free, is_free, max_steps)


def _accept_bounds(
    result: OptimizeResult, lower_mask: AnyArray, upper_mask: AnyArray, max_steps: int
) -> OptimizeResult:
    """Count an active bound as converged, except in the columns of the mask for that bound."""
    at_lower_bound = result.at_lower_bound & lower_mask
    at_upper_bound = result.at_upper_bound & upper_mask
    is_cleared = (result.status == Status.AT_BOUND) & ~(at_lower_bound | at_upper_bound).any()
    status = jnp.where(result.steps < max_steps, Status.CONVERGED, Status.MAX_STEPS)
    return result._replace(
        status=jnp.where(is_cleared, status, result.status).astype(jnp.int32),
        at_lower_bound=at_lower_bound,
        at_upper_bound=at_upper_bound,
    )


def _make_space(
    sample: PreparedSample,
    criterion: Criterion,
    structure: str,
    spacing: Spacing | None,
    is_binned: bool,
) -> SearchSpace:
    """Make the search space for all columns, in working precision."""
    space, estimator, statistics = None, sample.estimator, sample.statistics
    if statistics is not None and spacing is not None:
        row_count = get_pilot_row_count(estimator) if is_binned else estimator.dataset.points.size
        row_count = (
            max(row_count, _MAX_COMPILE_BOUND_ROWS)
            if estimator.domain.get_columns(CategoricalAxis)
            else row_count
        )
        kernel, scan_to_row_spacing = (
            estimator.kernel.select_columns(estimator.continuous_columns),
            isinstance(estimator, RegressionEstimator | ConditionalEstimator),
        )
        space = make_search_space(
            statistics, spacing, kernel, structure, row_count, scan_to_row_spacing
        )
        space = make_first_minimum_space(space) if criterion is criteria.bcv else space
        space = space.divide_lengths(stop_gradient(estimator.compute_typical_width()))
    space = adapt_space_to_domain(estimator, space, is_binned)
    if isinstance(estimator, ConditionalEstimator) and structure == "diagonal":
        space = adapt_space_to_predictors(estimator, space)
    space = space if sample.floor is None else restrict_to_floor(space, sample.floor)
    return jax.tree.map(_to_working_precision, space)


def _replace_columns(
    factor: Array, column_mask: Array, replacement: Array, structure: str
) -> Array:
    column_mask = column_mask.any() if structure == "scalar" else column_mask
    return jnp.where(
        column_mask[:, None] if structure == "full" else column_mask, replacement, factor
    )


@functools.partial(jax.jit, static_argnums=0)
def _attach_gradient(
    settings: SearchSettings, operand: Any, factor: Array, space: SearchSpace, fixed_mask: Array
) -> Array:
    """Make the optimum `factor` differentiable with respect to `operand`."""
    parameterization = LogCholesky(factor, settings.structure)
    pinned_mask = parameterization.get_pinned_parameters(
        jnp.logical_or(*space.get_active_bounds(factor)), fixed_mask
    )
    return attach_implicit_gradient(settings.make_loss(operand), parameterization, pinned_mask)


def _to_working_precision(leaf: AnyArray) -> AnyArray:
    if leaf.dtype == bool:
        return leaf
    max_value = float(np.finfo(get_float_dtype()).max)
    return leaf.clip(-max_value, max_value).astype(get_float_dtype())


def _warn_unless_converged(
    criterion: Criterion,
    diagnostics: tuple[OptimizeResult, np.ndarray],
    factor: Array,
    schema: Schema,
) -> None:
    """Issue a `ConvergenceWarning` with the cause. `factor` is the H that the selection returns."""
    result, tie_mask = diagnostics
    status = Status(int(result.status))
    if status == Status.CONVERGED:
        return

    def format_widths(column_mask: AnyArray) -> str:
        return format_numbers(get_diagonal(stop_gradient(factor))[column_mask].squeeze())

    if status == Status.NOT_FINITE:
        cause = "its value is not finite at any evaluated bandwidth"
    elif status == Status.MAX_STEPS:
        cause = (
            f"the optimizer stopped after {result.steps} steps; increase max_steps or use the "
            "default optimizer"
        )
    elif tie_mask.any():
        cause = (
            f"the bandwidth of {schema.describe_columns(tie_mask)} reached its lower bound, half "
            f'the rounding step, so the "auto" bandwidth {format_widths(tie_mask)} is used'
        )
    elif criterion is criteria.bcv and not result.at_lower_bound.any():
        cause = (
            f"the bandwidth of {schema.describe_columns(result.at_upper_bound)} reached its upper "
            f"bound, so the oversmoothed bandwidth {format_widths(result.at_upper_bound)} is used"
        )
    else:
        side = "lower" if result.at_lower_bound.any() else "upper"
        column_mask = result.at_lower_bound if side == "lower" else result.at_upper_bound
        cause = (
            f"the bandwidth of {schema.describe_columns(column_mask)} reached its {side} bound "
            f"{format_widths(column_mask)}"
        )
    name = getattr(criterion, "__name__", type(criterion).__name__)
    message = f'criterion="{name}" did not converge: {cause} (status={status.name})'
    warnings.warn(message, ConvergenceWarning, stacklevel=_get_caller_stack_level())


def _get_caller_stack_level() -> int:
    """Return the stack level of the first frame outside this package."""
    package = str(Path(__file__).parents[1])
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    return 1 + sum(frame.f_code.co_filename.startswith(package) for frame in frames)
