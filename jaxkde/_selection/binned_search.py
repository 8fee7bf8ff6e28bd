"""Select and scan on a large sample that is binned once for each range of bandwidths."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxkde import criteria
from jaxkde._core.backend import device_put, get_float_dtype, pad_last_axis
from jaxkde._core.bandwidth import Bandwidth, compute_relative_widths, get_diagonal, to_matrix
from jaxkde._core.compilation import jit_with_cpu_options, use_eager_float64
from jaxkde._core.subsampling import select_row_indices
from jaxkde._estimators.base import KernelEstimator
from jaxkde._estimators.local_polynomial import RegressionEstimator
from jaxkde._selection.objective import EstimatorCriterion, Objective
from jaxkde._selection.result import Status
from jaxkde._selection.rules import convert_from_gaussian
from jaxkde._selection.search import OptimizeResult, SearchSettings, search_bandwidth
from jaxkde._selection.search_space import SearchSpace, scale_factor
from jaxkde.engines import Exact
from jaxkde.engines._binned_sample import SampleBinner
from jaxkde.engines._grid_planner import GridPlanner

# An outer iteration searches within `_TRUST_RATIO` of its start. Its result is accepted if it is
# within `_REBIN_RATIO` of the start, and otherwise the sample is binned again.
_TRUST_RATIO, _REBIN_RATIO = 2.0, 1.2
# In one column few rows are sparse, so a wider range is cheap and avoids rebinning.
_UNIVARIATE_REBIN_RATIO = 1.6
_MAX_OUTER_ITERATIONS = 40
_TOLERANCE = 5e-4
# A scan reuses one binning for bandwidths whose volumes are within this ratio.
_SCAN_RANGE = 3.0
_MAX_OUTLIER_ROWS = 512
# If outliers widen the start by more than this ratio, a second start is tried.
_OUTLIER_WIDENING_THRESHOLD = 1.1
_MIN_PILOT_ROWS = 32
_NEIGHBORHOOD_COUNT, _NEIGHBORHOOD_ROWS = 4, 256
# The scan for a fine signal starts at this multiple of the optimum. A candidate must reduce the
# error to `_FINE_ERROR_RATIO` of the error at both of those, which noise rarely does.
_MAX_FINE_MULTIPLE, _FINE_SCAN_SIZE, _FINE_ERROR_RATIO = 0.5, 10, 0.98


def get_pilot_row_count(estimator: KernelEstimator) -> int:
    """Return the pilot subsample's size. A regression needs more rows to detect its signal."""
    return (
        2048 * min(estimator.schema.column_count, 2)
        if isinstance(estimator, RegressionEstimator)
        else 1024
    )


class _ObjectiveBinner:
    """Bins the sample for an objective. `offset` is the constant that the binned form omits."""

    def __init__(self, objective: Objective, factor: np.ndarray) -> None:
        self.objective, self.sample_binner = (
            objective,
            SampleBinner(objective.estimator.make_sum(None), factor),
        )
        self.offset = 0.0
        if objective.function == EstimatorCriterion(criteria.mlcv):
            self.offset = (
                objective.estimator.kernel.log_area
                + self.sample_binner.row_planner.mean_log_remaining_weight
            )

    def make_operand(self, factor: np.ndarray, max_multiple: float) -> Any:
        """Bin the sample for bandwidths from H to `max_multiple` times H."""
        factor, width_ratio = self.objective.get_kernel_range(factor)
        return self.objective.make_operand(
            self.sample_binner.bin_sample(factor, max_multiple * width_ratio)
        )


def _make_planner(estimator: KernelEstimator, factor: np.ndarray) -> GridPlanner:
    return GridPlanner(dataclasses.replace(estimator.make_sum(None), bandwidth=Bandwidth(factor)))  # type: ignore[arg-type]


def search_binned(
    settings: SearchSettings, objective: Objective, space: SearchSpace, key: Array | None
) -> OptimizeResult:
    """Minimize the binned criterion, starting from the exact optimum of a subsample.

    With `settings.batch_size`, the subsample has that many rows, drawn with `key`.
    """
    estimator = objective.estimator
    if not estimator.kernel.continuous:
        return _search_piecewise_constant(settings, objective, space)
    pilot_estimator, pilot_rows = _draw_pilot(estimator, settings.batch_size, key)

    def search_from(starts: list[np.ndarray], *results: OptimizeResult) -> OptimizeResult:
        return min(
            [*results, *(_run_rebinning_loop(settings, objective, space, base) for base in starts)],
            key=lambda result: np.nan_to_num(result.value.item(), nan=np.inf),
        )

    result = search_from(_compute_start_factors(settings, objective, space, pilot_estimator))
    if isinstance(estimator, RegressionEstimator) and result.status != Status.NOT_FINITE:
        factor = np.asarray(result.factor, np.float64)
        return search_from(_find_fine_starts(estimator, space, factor, pilot_rows), result)
    return result


def _draw_pilot(estimator: Any, batch_size: int | None, key: Array | None) -> tuple[Any, Any]:
    """Draw a subsample by weight, whatever the row order. Return it and its row indices."""
    dataset, rows = estimator.dataset, estimator.dataset.get_valid_indices()
    if batch_size is not None:
        key = jax.random.key(0) if key is None else key
        draws = np.asarray(dataset.draw_row_indices(key, max(batch_size, _MIN_PILOT_ROWS)))
    elif len(rows) > get_pilot_row_count(estimator):
        is_regression, length = isinstance(estimator, RegressionEstimator), rows[-1] + 1
        parts = [dataset.points.high, *([estimator.responses] if is_regression else [])]
        draws = select_row_indices(
            np.concatenate([np.asarray(part)[:, :length] for part in parts]),
            None if dataset.has_equal_weights else np.exp(dataset.get_log_weights()[:length]),
            get_pilot_row_count(estimator),
        )
    else:
        return estimator.subsample(rows), rows
    _, first_indices, counts = np.unique(draws, return_index=True, return_counts=True)
    order = np.argsort(first_indices)
    rows = draws[first_indices[order]]
    pilot = estimator.subsample(rows)
    if dataset.has_equal_weights:
        return pilot, rows
    size = pilot.dataset.points.size
    log_weights = pad_last_axis(np.log(counts[order] / len(draws)), size, -np.inf)
    return dataclasses.replace(pilot, dataset=pilot.dataset.with_log_weights(log_weights)), rows


def _find_fine_starts(
    estimator: Any, space: SearchSpace, factor: np.ndarray, pilot_rows: np.ndarray
) -> list[np.ndarray]:
    """Return a much narrower start if y has a signal that the pilot's rows are too sparse for.

    It scans multiples of `factor` on a few neighborhoods, which keep the sample's full density.
    """
    widths = np.minimum(get_diagonal(factor), get_diagonal(space.widest_robust_candidate))
    min_multiple = (get_diagonal(space.candidates[0]) / widths).min()
    if min_multiple > _MAX_FINE_MULTIPLE:
        return []
    rows = estimator.dataset.get_valid_indices()
    offsets = np.asarray(estimator.dataset.points.high)
    columns = offsets[:, : len(rows)] if rows[-1] < len(rows) else offsets[:, rows]
    scales, count = (1 / widths).astype(offsets.dtype), min(_NEIGHBORHOOD_ROWS, len(rows) - 1)
    neighborhoods = []
    for center in pilot_rows[:_NEIGHBORHOOD_COUNT]:
        distances = (abs(columns - offsets[:, center, None]) * scales[:, None]).max(axis=0)
        neighborhoods.append(rows[np.argpartition(distances, count)[:count]])
    neighbors = estimator.subsample(np.unique(neighborhoods))
    neighbors = dataclasses.replace(neighbors, engine=Exact(), degree=0).strip_static_metadata()

    multiples = np.geomspace(_MAX_FINE_MULTIPLE, min_multiple, _FINE_SCAN_SIZE)
    candidates = scale_factor(factor * (widths / get_diagonal(factor)), multiples)
    candidates = [factor, *(_clip_to_bounds(candidate, space) for candidate in candidates)]
    criterion, dtype = EstimatorCriterion(criteria.lscv), get_float_dtype()
    values = [_evaluate_criterion(criterion, neighbors, c.astype(dtype)) for c in candidates]
    errors = np.nan_to_num(jax.device_get(values), nan=np.inf)
    is_better = errors.min() < _FINE_ERROR_RATIO * errors[:2].min()
    return [candidates[errors.argmin()]] if is_better else []


def _run_rebinning_loop(
    settings: SearchSettings, objective: Objective, space: SearchSpace, base: np.ndarray
) -> OptimizeResult:
    """Bin at `base` and minimize. Rebin while H changes by more than the rebin ratio."""
    lower_bounds, upper_bounds = (
        np.asarray(bound, np.float64) for bound in (space.lower_bounds, space.upper_bounds)
    )
    binner, history = _ObjectiveBinner(objective, base), []
    assert objective.binned is not None
    inner_settings = dataclasses.replace(
        settings,
        criterion=objective.binned,
        minimize_compile_time=True,
        tolerance=_TOLERANCE,
        on_progress=None,
        batch_size=None,
    )
    rebin_ratio = (
        _UNIVARIATE_REBIN_RATIO
        if len(base) == 1 and objective.estimator.kernel.is_gaussian
        else _REBIN_RATIO
    )
    for _ in range(_MAX_OUTER_ITERATIONS):
        widths = get_diagonal(base)
        bounds = (
            np.maximum(lower_bounds, widths / _TRUST_RATIO),
            np.minimum(upper_bounds, widths * _TRUST_RATIO),
        )
        with use_eager_float64():
            operand = binner.make_operand(
                base * (_REBIN_RATIO / rebin_ratio), rebin_ratio**2 / _REBIN_RATIO
            )
            inner_space = SearchSpace(
                scale_factor(base, _get_scan_multiples(objective.estimator, widths, *bounds)),
                *bounds,
            )
            result = jax.device_get(search_bandwidth(inner_settings, operand, inner_space))
        history.extend(result.history[: result.steps] + binner.offset)
        if settings.on_progress is not None:
            settings.on_progress(base, int(result.steps))
        if result.status == Status.NOT_FINITE:
            base = base * _TRUST_RATIO
            continue
        relative_widths = compute_relative_widths(base, result.factor)
        is_accurate = (
            max(
                relative_widths.max(),
                1 / relative_widths.min(),
                relative_widths.max() / relative_widths.min(),
            )
            <= rebin_ratio
        )
        if is_accurate or len(history) >= settings.max_steps:
            break
        base = result.factor
    return _finalize_result(
        settings,
        result,
        history,
        binner.offset,
        is_accurate=result.status != Status.NOT_FINITE and is_accurate,
    )


def _get_scan_multiples(
    estimator: KernelEstimator,
    widths: np.ndarray,
    lower_bounds: np.ndarray,
    upper_bounds: np.ndarray,
) -> np.ndarray:
    """Return the multiples of H to scan within the bounds. A Gaussian criterion needs no scan."""
    multiples = np.ones(1) if estimator.kernel.is_gaussian else np.geomspace(0.6, 1 / 0.6, 7)
    return multiples.clip(
        min(1, (lower_bounds / widths).max()), max(1, (upper_bounds / widths).min())
    )


def _finalize_result(
    settings: SearchSettings,
    result: OptimizeResult,
    history: list,
    offset: float,
    is_accurate: bool,
) -> OptimizeResult:
    """Convert the last outer iteration's result to the search's result, in working precision."""
    dtype, steps = get_float_dtype(), min(len(history), settings.max_steps)
    is_unfinished = result.status != Status.NOT_FINITE and not is_accurate
    return device_put(
        result._replace(
            factor=np.asarray(result.factor, dtype),
            value=np.asarray(result.value + offset, dtype),
            status=np.int32(Status.MAX_STEPS if is_unfinished else result.status),
            steps=np.int32(steps),
            history=pad_last_axis(np.array(history[:steps], dtype), settings.max_steps, np.nan),
            at_lower_bound=result.at_lower_bound & is_accurate,
        )
    )


def _compute_start_factors(
    settings: SearchSettings, objective: Objective, space: SearchSpace, pilot_estimator: Any
) -> list[np.ndarray]:
    """Compute start values: a subsample's optimum, scaled by n^(-1/(d+4)), widened for outliers."""
    estimator = objective.estimator
    row_fraction = pilot_estimator.row_count / len(estimator.dataset.get_valid_indices())
    shrink_factor = row_fraction ** (1 / (estimator.schema.column_count + 4))
    pilot_space = dataclasses.replace(
        space,
        candidates=np.minimum(space.candidates / shrink_factor, space.upper_bounds).astype(
            get_float_dtype()
        ),
    )
    pilot_settings = dataclasses.replace(
        settings,
        optimizer=None,
        max_steps=100,
        minimize_compile_time=True,
        tolerance=0.01,
        on_progress=None,
    )
    pilot_estimator = dataclasses.replace(pilot_estimator.strip_static_metadata(), engine=Exact())
    if isinstance(
        pilot_estimator, RegressionEstimator
    ):  # Degree 0 with lscv is fastest, and has the same scale.
        pilot_estimator, pilot_settings = (
            dataclasses.replace(pilot_estimator, degree=0),
            dataclasses.replace(
                pilot_settings,
                criterion=EstimatorCriterion(criteria.lscv),
                minimize_compile_time=False,
            ),
        )
    pilot_result = search_bandwidth(
        pilot_settings, objective.make_operand(pilot_estimator), pilot_space
    )
    factor = np.asarray(pilot_result.factor, np.float64) * shrink_factor
    if (
        space.use_first_local_minimum and pilot_result.at_upper_bound.any()
    ):  # The full sample may still have a local minimum.
        factor = np.asarray(space.candidates[len(space.candidates) // 2], np.float64)
    if not np.isfinite(factor).all():
        factor = np.asarray(space.normal_candidate, np.float64)
    if isinstance(estimator, RegressionEstimator):
        # Limit the start: from a very wide kernel, the search cannot find a signal that the
        # subsample missed.
        factor = factor * min(
            1, (get_diagonal(space.normal_candidate) / get_diagonal(factor)).max()
        )
    starts = [_widen_for_outliers(objective, factor, settings.structure)]
    if (
        len(factor) > 1
        and compute_relative_widths(factor, starts[0]).max() > _OUTLIER_WIDENING_THRESHOLD
    ):
        # Each assignment of outliers to nearest rows has its own local optimum, so also start from
        # the rule's shape.
        rule = np.asarray(space.widest_robust_candidate, np.float64)
        starts.append(rule * compute_relative_widths(rule, starts[0]).max())
    return [_clip_to_bounds(start, space) for start in starts]


def _clip_to_bounds(factor: np.ndarray, space: SearchSpace) -> np.ndarray:
    widths = get_diagonal(factor)
    ratios = widths.clip(space.lower_bounds, space.upper_bounds) / widths
    return factor * (ratios if factor.ndim == 1 else ratios[None])


def _widen_for_outliers(objective: Objective, factor: np.ndarray, structure: str) -> np.ndarray:
    """Widen H to cover the distances from outliers to their nearest rows.

    At the optimum of `mlcv`, H Hᵀ is at least the mean square of those differences. A compact
    kernel's support must contain the largest.
    """
    estimator = objective.estimator
    is_compact = math.isfinite(estimator.kernel.column_kernels[0].support)
    if objective.sums is not None or (
        isinstance(estimator, RegressionEstimator) and not is_compact
    ):
        return factor
    planner = _make_planner(estimator, factor)
    gaps, weights = planner.find_outlier_differences(_MAX_OUTLIER_ROWS)
    if is_compact:
        return factor * max(
            1, 1.1 * np.linalg.norm(gaps, axis=0).max() / estimator.kernel.column_kernels[0].support
        )
    moments = np.eye(len(factor)) + (gaps * weights) @ gaps.T
    if structure == "full":
        return factor @ np.linalg.cholesky(moments)
    return factor * np.sqrt(
        np.diag(moments) if structure == "diagonal" else np.diag(moments).mean()
    )


def _search_piecewise_constant(
    settings: SearchSettings, objective: Objective, space: SearchSpace
) -> OptimizeResult:
    """Search for a discontinuous kernel: take the Gaussian optimum's shape, and scan its scale."""
    estimator = objective.estimator
    ratios = convert_from_gaussian(
        np.ones_like(space.candidates[0]), estimator.kernel, settings.structure
    )
    gaussian_space = dataclasses.replace(
        space,
        candidates=(space.candidates / ratios).astype(get_float_dtype()),
        lower_bounds=(space.lower_bounds / get_diagonal(ratios)).astype(get_float_dtype()),
    )
    gaussian_estimator = dataclasses.replace(estimator, kernel=estimator.kernel.to_gaussian())
    result = search_binned(
        settings, dataclasses.replace(objective, estimator=gaussian_estimator), gaussian_space, None
    )
    factor = _widen_for_outliers(objective, np.asarray(result.factor) * ratios, settings.structure)
    for log_radius in (0.7, 0.1):
        multiples = np.exp(np.linspace(-log_radius, log_radius, 15)).clip(
            (space.lower_bounds / get_diagonal(factor)).max()
        )
        candidates = scale_factor(factor, multiples)
        values = scan_binned(objective, candidates)
        factor = candidates[values.argmin()]
    status = result.status if np.isfinite(values.min()) else np.int32(Status.NOT_FINITE)
    dtype = get_float_dtype()
    return device_put(
        result._replace(
            factor=factor.astype(dtype), value=values.min().astype(dtype), status=status
        )
    )


def scan_binned(objective: Objective, factors: np.ndarray) -> np.ndarray:
    """Evaluate the binned criterion at k factors. Return shape (k,), in the objective's units."""
    factors = np.asarray(factors, np.float64)
    log_volumes = np.array([np.linalg.slogdet(to_matrix(factor))[1] for factor in factors])
    values, pending_indices = np.empty(len(factors)), np.argsort(log_volumes)
    binner = _ObjectiveBinner(objective, factors[pending_indices[0]])
    max_multiple = _SCAN_RANGE ** (1 / factors.shape[1])
    while len(pending_indices):
        base = factors[pending_indices[0]]
        relative_widths = np.array(
            [compute_relative_widths(base, factor) for factor in factors[pending_indices]]
        )
        batch_mask = (relative_widths.min(axis=1) > 0.9) & (
            relative_widths.max(axis=1)
            <= np.minimum(max_multiple, 1.2 * relative_widths.min(axis=1))
        )
        batch_indices, pending_indices = pending_indices[batch_mask], pending_indices[~batch_mask]
        with use_eager_float64():
            operand = binner.make_operand(base, relative_widths[batch_mask].max())
            batch_values = [
                _evaluate_criterion(objective.binned, operand, factor)
                for factor in factors[batch_indices]
            ]
        values[batch_indices] = jax.device_get(batch_values)
    return values + binner.offset


@jit_with_cpu_options
def _evaluate_criterion(criterion: Any, operand: Any, factor: Array) -> Array:
    return criterion(dataclasses.replace(operand, bandwidth=Bandwidth(factor)))
