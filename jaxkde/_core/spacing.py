"""The rounding error and the rounding step of a column, from the gaps between its sorted values.

A sorted column has shape (p, n): p parts that sum to the values, as in `extended_precision`.
Deleted rows are last, as copies of the maximum.
"""

from typing import NamedTuple, Self

import jax
import numpy as np
from jax import lax

from jaxkde._core.backend import AnyArray, get_namespace
from jaxkde._core.groups import label_runs, sum_by_group
from jaxkde._core.numerics import stop_gradient
from jaxkde._core.sorting import sort_values

# The relative error that a few float64 operations leave, cancellation included.
FLOAT64_ERROR = 2.0**-42
# A value is frequent if its count is within this factor of the second largest.
_MAX_COUNT_RATIO = 16
# Rounding error is at least this factor smaller than the next larger gap.
_MIN_ERROR_SEPARATION = 16
# Ratios of rounding error to a large gap of the column, in float64 and in float32.
_FLOAT64_RATIO, _FLOAT32_RATIO = 2.0**-32, 2.0**-20
# An ulp is a power of two. A gap that is one, and is this small both in itself and relative to the
# largest gap, comes from cancellation.
_ULP_RATIO = 2.0**-10
# Independent gaps have k smallest ones that are a factor r below the rest with probability r^-k.
_LOG_SIGNIFICANCE = 24 * np.log(2)
# Runs of gaps of an ulp are rounding error if they are this many times as frequent as by chance.
_MIN_RUN_EXCESS = 4
# Cancellation leaves multiples of one ulp, so a number takes at most this many values.
_MAX_VALUES_PER_NUMBER = 16
# More runs than this, each too narrow for float32 to resolve, are not clusters.
_MAX_CLUSTER_COUNT = 16
# A gap is on the grid if it is within this many steps of a multiple, up to the largest multiple.
_GRID_TOLERANCE, _MAX_MULTIPLE = 0.1, 16
# The number of quantiles of the gaps that are candidates for the step.
_CANDIDATE_COUNT = 512
# A host column of this length is continuous if less than this fraction of its gaps are ties.
_MIN_SHORTCUT_ROWS, _MAX_SHORTCUT_TIE_FRACTION = 2**15, 1 / 64
_MAX_AVERAGED_GAPS = 4096


class Spacing(NamedTuple):
    """Statistics of the gaps between sorted values, each of shape (d,), in the data's units."""

    # Values that differ by at most this are ties: their difference is rounding error.
    tie_tolerance: AnyArray
    # If only one number has rounding error, the sorted index of a copy of it, else -1.
    error_index: AnyArray
    has_ties: AnyArray
    # The step where ties show rounding, else zero. A minority of values may be off the grid.
    rounding_step: AnyArray
    # The index, in sorted order, of a value on the grid.
    grid_index: AnyArray
    # The rounding step, or else the smallest gap above `tie_tolerance`.
    smallest_gap: AnyArray
    # The geometric mean of the gaps, which far clusters and outliers do not inflate.
    typical_gap: AnyArray

    @classmethod
    def from_sorted_columns(cls, columns: AnyArray, row_count: AnyArray) -> Self:
        """Measure sorted `columns` of shape (d, p, n), which have `row_count` valid rows."""
        if get_namespace(columns) is not np:
            return cls(*_measure_traced_columns(stop_gradient(columns), row_count))
        fields = zip(*(_measure_column(column, row_count) for column in columns), strict=True)
        return cls(*map(np.array, fields))

    def compute_gaps(self, columns: AnyArray, index: int) -> AnyArray:
        """Compute the (n - 1,) gaps in column `index` of the sorted `columns`, zero for ties."""
        xp, column = get_namespace(columns), columns[index]
        gaps = subtract_values(column[:, 1:], column[:, :-1])
        tolerance, error_index = self.tie_tolerance[index], self.error_index[index]
        if xp is np and not tolerance:
            return gaps
        # Dense values away from a point mass may be closer together than its error.
        is_near = abs(subtract_values(column, column[:, error_index, None])) <= tolerance
        is_tie = (gaps <= tolerance) & ((error_index < 0) | (is_near[1:] & is_near[:-1]))
        errors = stop_gradient(xp.where(is_tie, gaps, 0))
        # The gap after a run of ties takes the run's width, or many runs would shrink the column.
        runs = label_runs(~is_tie)[:-1]
        return gaps - errors + xp.where(is_tie, 0, sum_by_group(runs, errors)[runs])

    @property
    def is_on_grid(self) -> AnyArray:
        return self.rounding_step > 0


def is_constant_range(
    minimum: AnyArray, maximum: AnyArray, dtype: np.dtype, origin: AnyArray = 0.0
) -> AnyArray:
    """Return whether offsets from `origin`, rounded to `dtype`, differ only by rounding error."""
    xp = get_namespace(minimum, maximum, origin)
    epsilon = float(np.finfo(dtype).eps) if np.issubdtype(dtype, np.floating) else 0.0
    error = xp.maximum(4 * epsilon * abs(maximum), FLOAT64_ERROR * abs(origin + maximum))
    # Integers are exact, whatever their magnitude.
    return (maximum - minimum <= error) & (maximum - minimum < 1)


def subtract_values(left: AnyArray, right: AnyArray) -> AnyArray:
    """Subtract values of shape (p, m) part by part, which keeps the precision of all parts."""
    return left[0] - right[0] if len(left) == 1 else (left - right).sum(axis=0)


def accumulate_maximum(values: AnyArray) -> AnyArray:
    return np.maximum.accumulate(values) if get_namespace(values) is np else lax.cummax(values)


def _measure_column(column: AnyArray, row_count: AnyArray) -> Spacing:
    xp, size = get_namespace(column), column.shape[1]
    if size == 1:
        column, size = xp.concatenate([column, column], axis=1), 2
    gaps = subtract_values(column[:, 1:], column[:, :-1])
    if xp is np and _is_continuous(gaps, column[0, -1] - column[0, 0]):
        return _summarize_gaps(gaps, row_count, 0.0, -1, 0.0, 0)

    # The last copy of each distinct value holds its count. The host drops the other copies.
    is_last = xp.concatenate([gaps > 0, xp.ones(1, bool)])
    indices = np.flatnonzero(is_last) if xp is np else xp.arange(size)
    if xp is np:
        column, is_last, gaps = column[:, indices], is_last[indices], gaps[indices[:-1]]
    ends = accumulate_maximum(xp.where(is_last, xp.minimum(indices + 1, row_count), 0))
    counts = xp.diff(ends, prepend=0)

    # Frequent values show the error around a point mass, and grid candidates that on a grid.
    frequent_mask, grid_candidate_mask = _find_frequent_values(counts)
    large_gap, has_equal_values = _get_kth_largest(gaps, 3), counts.max() > 1

    def analyze_gaps(mask: AnyArray) -> tuple[AnyArray, ...]:
        gaps = _compute_gaps_to_previous(column, mask)
        # The extra gap shows the column's scale if all the values are copies of one number.
        sorted_gaps = sort_values(xp.append(gaps, xp.where(large_gap > 0, large_gap, np.inf)))
        tolerance, run_count = _estimate_tie_tolerance(
            sorted_gaps, gaps, large_gap, has_equal_values
        )
        return gaps, sorted_gaps, tolerance, xp.where(run_count == 1, indices[gaps.argmin()], -1)

    if xp is np:
        masks = [grid_candidate_mask, frequent_mask][
            : 1 + (frequent_mask != grid_candidate_mask).any()
        ]
        results = tuple(zip(*map(analyze_gaps, masks), strict=True))
    else:
        results = jax.vmap(analyze_gaps)(xp.stack([grid_candidate_mask, frequent_mask]))
    (candidate_gaps, *_), (sorted_gaps, *_), tolerances, error_indices = results
    tolerance = xp.max(tolerances)
    error_index = error_indices[xp.argmax(tolerances)]

    first_mask = grid_candidate_mask & (candidate_gaps > tolerance)
    grid_gaps = _compute_gaps_to_previous(column, first_mask)
    has_few_rare_values = xp.where(grid_candidate_mask, 0, counts).sum() < 0.02 * row_count
    step, grid_mask = _estimate_step(sorted_gaps, grid_gaps, tolerance, has_few_rare_values)
    # Prices heap on multiples of several steps, and only the finest step fits them all.
    all_gaps = _compute_gaps_to_previous(column, counts > 0)
    min_gap = xp.where(all_gaps > tolerance, all_gaps, np.inf).min()
    fine_step, fine_mask = _fit_grid(min_gap, all_gaps, tolerance, False)
    is_heaped = (step == 0) & (2 * fine_mask.sum() > (counts > 0).sum())
    step = xp.where(is_heaped, fine_step, step)
    grid_mask = xp.where(is_heaped, fine_mask, grid_mask)
    grid_index = indices[xp.argmax(xp.where(grid_mask, counts, 0))]
    return _summarize_gaps(gaps, row_count, tolerance, error_index, step, grid_index)


_measure_traced_columns = jax.jit(jax.vmap(_measure_column, (0, None)))


def _is_continuous(gaps: np.ndarray, span: float) -> bool:
    """Return whether too few `gaps` can be ties to show rounding error or a step."""
    tie_count = np.count_nonzero(gaps <= _FLOAT64_RATIO * span)
    is_long = len(gaps) >= _MIN_SHORTCUT_ROWS
    return bool(tie_count <= is_long * _MAX_SHORTCUT_TIE_FRACTION * len(gaps))


def _summarize_gaps(
    gaps: AnyArray,
    row_count: AnyArray,
    tolerance: AnyArray,
    error_index: AnyArray,
    step: AnyArray,
    grid_index: AnyArray,
) -> Spacing:
    xp = get_namespace(gaps)
    is_distinct = gaps > tolerance
    has_ties = xp.count_nonzero(is_distinct) < row_count - 1
    step = xp.where(has_ties, step, 0)
    smallest = xp.where(step > 0, step, xp.min(gaps, initial=np.inf, where=is_distinct))
    stride = len(gaps) // _MAX_AVERAGED_GAPS + 1 if xp is np else 1
    logs = xp.log(xp.where(is_distinct[::stride], gaps[::stride], 1))
    typical = xp.exp(logs.sum() / xp.maximum(is_distinct[::stride].sum(dtype=logs.dtype), 1))
    return Spacing(tolerance, error_index, has_ties, step, grid_index, smallest, typical)


def _get_kth_largest(values: AnyArray, k: int) -> AnyArray:
    """Return the k-th largest of the non-negative `values`, or zero if there are fewer."""
    xp = get_namespace(values)
    values = xp.concatenate([values, xp.zeros(k, values.dtype)])
    return np.partition(values, -k)[-k] if xp is np else lax.top_k(values, k)[0][-1]


def _find_frequent_values(counts: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return a mask of the values with a comparatively large count, and one of the grid candidates.

    The grid candidates are the frequent values if those hold most rows, and otherwise all values.
    """
    xp = get_namespace(counts)
    # The largest count may be a point mass.
    reference = _get_kth_largest(counts, 2)
    counts = xp.minimum(counts, xp.maximum(reference, 1))
    frequent_mask = counts > reference // _MAX_COUNT_RATIO
    is_majority = xp.where(frequent_mask, counts, 0).sum() > 2 * (counts.sum() // 3)
    return frequent_mask, xp.where(is_majority, frequent_mask, counts > 0)


def _compute_gaps_to_previous(column: AnyArray, mask: AnyArray) -> AnyArray:
    """Compute the gap from each value in `mask` to the previous one, and +inf for the others."""
    xp = get_namespace(column)
    previous = accumulate_maximum(xp.where(mask, xp.arange(len(mask)), -1))
    previous = xp.concatenate([xp.full(1, -1), previous[:-1]])
    return xp.where(mask & (previous >= 0), subtract_values(column, column[:, previous]), np.inf)


def _estimate_tie_tolerance(
    sorted_gaps: AnyArray, gaps: AnyArray, large_gap: AnyArray, has_equal_values: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Return the threshold below which gaps are rounding error, or zero, and their run count.

    A run of error gaps joins the copies of one number. Distant clusters also give two sizes of
    gaps, but they are few, and each has many distinct values.
    """
    xp, dtype = get_namespace(gaps), gaps.dtype
    is_finite = sorted_gaps != np.inf
    logs = xp.log(xp.where(is_finite, sorted_gaps, 1))
    jumps = xp.where(is_finite[1:], xp.diff(logs), 0)
    ranks = xp.arange(1, len(sorted_gaps))
    supports = xp.minimum(ranks, is_finite.sum() - ranks).astype(dtype)
    is_separated = jumps >= np.log(_MIN_ERROR_SEPARATION)
    index = xp.argmax(xp.where(is_separated, jumps * supports, -1))
    max_error = xp.where(is_separated[index], sorted_gaps[index], 0)

    previous = accumulate_maximum(xp.where(gaps != np.inf, xp.arange(len(gaps)), 0))

    def count_runs(mask: AnyArray) -> AnyArray:
        return (mask[1:] & ~mask[previous[:-1]]).sum(dtype=dtype)

    error_mask = gaps <= max_error
    run_count = count_runs(error_mask)
    run_width = xp.where(error_mask, gaps, 0).sum() / xp.maximum(run_count, 1)
    largest_gap = xp.where(is_finite, sorted_gaps, 0).max()
    # Integers are exact, whatever their magnitude.
    has_few_values = (error_mask.sum(dtype=dtype) <= _MAX_VALUES_PER_NUMBER * run_count) & (
        sorted_gaps[0] != 1
    )
    is_negligible = (
        run_width <= _FLOAT64_RATIO * xp.where(has_few_values, largest_gap, large_gap)
    ) | ((run_count > _MAX_CLUSTER_COUNT) & (run_width <= _FLOAT32_RATIO * sorted_gaps[index + 1]))
    is_significant = (run_count > 1) & (jumps[index] * run_count >= _LOG_SIGNIFICANCE)
    is_power_of_two = xp.frexp(sorted_gaps[0])[0] == 0.5
    is_ulp = is_power_of_two & (max_error <= _ULP_RATIO)
    is_small = max_error <= xp.where(is_ulp, _ULP_RATIO * largest_gap, _FLOAT32_RATIO * large_gap)
    is_cancellation = has_few_values & has_equal_values & (is_significant | is_small)
    # The margin covers whole runs, and the errors of values that are not grid candidates.
    tolerance = xp.minimum(4 * xp.maximum(max_error, run_width), sorted_gaps[index + 1] / 4)
    tolerance = xp.where(is_negligible | is_cancellation, tolerance, 0)

    # Among many distinct numbers, some are an ulp apart, so no jump separates the error. But
    # independent values have as many gaps of 3 or 4 ulps as they have runs of shorter gaps.
    ulp_error = 2.5 * sorted_gaps[0]
    ulp_run_count = count_runs(gaps < ulp_error)
    chance_count = ((gaps > ulp_error) & (gaps < 2 * ulp_error)).sum(dtype=dtype)
    has_ulp_error = (
        is_power_of_two
        & (tolerance < ulp_error)
        & (ulp_error <= _ULP_RATIO * xp.minimum(largest_gap, 1))
        & (ulp_run_count > _MIN_RUN_EXCESS * (chance_count + 2))
    )
    return (
        xp.where(has_ulp_error, ulp_error, tolerance),
        xp.where(has_ulp_error, ulp_run_count, run_count),
    )


def _estimate_step(
    sorted_gaps: AnyArray, gaps: AnyArray, tolerance: AnyArray, has_few_rare_values: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Apply `_fit_grid` to the smallest frequent gap."""
    xp = get_namespace(gaps)
    start, end = (sorted_gaps <= tolerance).sum(), (sorted_gaps != np.inf).sum()
    fractions = np.linspace(0, 1, _CANDIDATE_COUNT, endpoint=False, dtype=np.float32)
    indices = start + ((end - start).astype(np.float32) * fractions).astype(start.dtype)
    candidates = sorted_gaps[xp.minimum(indices, len(sorted_gaps) - 1)]
    recurrences = xp.searchsorted(sorted_gaps, 1.01 * candidates + tolerance) - indices
    step = candidates[xp.argmax(2 * recurrences > recurrences.max())]
    return _fit_grid(step, gaps, tolerance, has_few_rare_values)


def _fit_grid(
    step: AnyArray, gaps: AnyArray, tolerance: AnyArray, has_few_rare_values: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Refine `step`, and return it with a mask of the `gaps` that are its multiples.

    The result is zero unless `step` recurs and most gaps are its multiples.
    """
    xp, dtype = get_namespace(gaps), gaps.dtype
    step = xp.where(step == np.inf, 1, step)
    ratios = xp.minimum(gaps, _MAX_MULTIPLE * step) / step
    multiples, is_short = xp.round(ratios), ratios < _MAX_MULTIPLE - 0.5
    grid_mask = is_short & (multiples > 0) & (abs(ratios - multiples) < _GRID_TOLERANCE)
    recurs = (grid_mask & (abs(ratios - 1) <= 0.01 + tolerance / step)).sum() > 1
    is_binary = has_few_rare_values & ((gaps != np.inf).sum() == 1)
    is_on_grid = (recurs | is_binary) & (3 * grid_mask.sum() >= 2 * is_short.sum())
    # The errors of consecutive gaps cancel in their sum.
    step_count = xp.maximum(xp.where(grid_mask, multiples, 0).sum(dtype=dtype), 1)
    return xp.where(is_on_grid, xp.where(grid_mask, gaps, 0).sum() / step_count, 0), grid_mask
