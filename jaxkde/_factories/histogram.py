"""Build histograms."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkde._core.backend import (
    AnyArray,
    get_float_dtype,
    get_namespace,
    is_traced,
    keep_on_host,
    to_device,
)
from jaxkde._core.conversion import read_numbers
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.entry_points import make_entry_point
from jaxkde._core.merged_bins import MergedBins
from jaxkde._core.numerics import nan_unless, stop_gradient
from jaxkde._core.spacing import is_constant_range
from jaxkde._core.statistics import SampleStatistics
from jaxkde._core.type_aliases import Data, NanPolicy, Numbers, Scalar
from jaxkde._core.uniform_bins import UniformBins, get_epsilon
from jaxkde._estimators.histogram import Histogram, compute_heights
from jaxkde._inputs.arrays import encode_column, read_per_row
from jaxkde._inputs.dataframes import read_data
from jaxkde._inputs.options import read_positive_integer
from jaxkde._inputs.schema import Schema
from jaxkde._inputs.times import convert_durations_to_seconds
from jaxkde._inputs.validation import is_representable, make_dataset
from jaxkde._selection.bin_widths import (
    BIN_RULES,
    BIN_SELECTORS,
    compute_rule_width,
    select_bin_width,
)
from jaxkde._selection.scale_estimates import ScaleEstimates, make_host_dataset

# A cell is a bin divided by `shifts`. float32 represents cell indices exactly up to this limit.
_MAX_CELLS = 2**24
_MAX_SHIFTS = 256
# An origin more than this many bins below the data only aligns the edges; it adds no empty bins.
_MAX_LEADING_BINS = 2**12
# A selector's empty bins are merged if the data span more bins than this, and than they have rows.
_MAX_UNMERGED_BINS = 500


@make_entry_point
def histogram(
    data: Data,
    width: Scalar = "auto",
    *,
    origin: Scalar | None = None,
    bins: int | None = None,
    shifts: int = 1,
    weights: Numbers | None = None,
    nan_policy: NanPolicy = "raise",
) -> Histogram:
    """Build the histogram f̂(x) = nⱼ / (n h) for x in the bin [origin + j h, origin + (j + 1) h).

    Args:
        data: One column of observations, of shape (n,) or (n, 1): numbers, dates or durations.
        width: The bin width h, or a selector name. The rules are h = 3.49 σ n^(-1/3) with σ = s
            ("normal"), IQR / 1.349 ("iqr") or the smaller of the two ("robust", "auto"). "plugin"
            estimates R(f') in h = (6 / (n R(f')))^(1/3). "lscv" is least-squares cross-validation.
            Where a selector would give more bins than rows, runs of empty bins are merged.
        origin: The first edge; by default half a bin below the smallest value. Without `bins`,
            bins are added below it where the data need them.
        bins: The number of bins, which traced input needs. With the width "auto" they divide
            the range of the data, and the last includes its upper edge. With any other width
            they must cover the data: otherwise this raises, or gives NaN when traced.
        shifts: Average this many histograms whose origins are h / shifts apart. At most 256.
        weights: Importance weights of shape (n,). Only their ratios matter; zero deletes a row.
        nan_policy: "raise", or "omit" to delete rows with a missing value.

    Returns:
        An immutable `Histogram`, which is a pytree.

    Example:
        >>> import jaxkde as jk
        >>> model = jk.histogram([2, 6, 8, 11, 14, 3, 5, 13, 19, 5], 5, origin=0)
        >>> print(model.edges, model.heights)
        [ 0.  5. 10. 15. 20.] [0.04 0.08 0.06 0.02]
    """
    shifts = read_positive_integer(shifts, "shifts", _MAX_SHIFTS)
    bins = None if bins is None else read_positive_integer(bins, "bins", _MAX_CELLS // shifts)
    if not isinstance(width, str):
        width = _read_scalar(convert_durations_to_seconds(width), "the width", positive=True)
    elif width not in (names := [*BIN_RULES, *BIN_SELECTORS]):
        raise ValueError(f"the width must be a number or one of {names}; got {width!r}")
    column = _read_column(data, weights, nan_policy)
    if origin is not None:
        origin = encode_column(column.schema.all_types[0], origin, "the origin")
        origin = _read_scalar(origin, "the origin", positive=False)
        origin = origin - column.base if column.base else origin

    spans_data = bins is not None and isinstance(width, str) and width == "auto"
    if isinstance(width, str):
        _check_not_constant(column)
    if bins is not None and spans_data:
        layout = _make_spanning_layout(column, origin, bins)
    else:
        with keep_on_host(column.values, column.weights):
            layout = _make_layout(column, width, origin, shifts)
    if bins is None and isinstance(width, str) and _is_sparse(column, layout, shifts):
        return _make_merged_histogram(column, layout, shifts, origin is not None)
    if bins is None:
        layout, bins = _extend_layout(column, layout, shifts)

    cells, cell_count = layout.make_cells(shifts), bins * shifts
    valid = _check_layout(column, layout, bins, shifts, spans_data)
    totals, width = cells.sum_weights(column.values, column.weights, cell_count), layout.width
    if is_traced(valid, totals, cells):
        valid &= ~jnp.isnan(totals.sum())
        totals, width = nan_unless(valid, totals), nan_unless(valid, to_device(width))
        cells = dataclasses.replace(cells, step=nan_unless(valid, cells.step))
    if column.base:
        cells = cells.translate(column.base)
    heights = compute_heights(totals, totals.sum(), width, shifts)
    heights, cells = jax.tree.map(to_device, (heights, cells))
    return Histogram(heights, cells, shifts, spans_data and shifts == 1, column.schema)


@dataclasses.dataclass(frozen=True)
class _ValidatedColumn:
    """Validated (n,) values and weights. Deleted rows are removed, or repeat a valid value."""

    values: AnyArray
    weights: AnyArray | None
    extremes: AnyArray
    schema: Schema
    # Set only for input that is traced or on an accelerator.
    dataset: WeightedDataset | None = None
    # The float64 offset that has been subtracted from `values`.
    base: AnyArray = 0.0

    def compute_scale_estimates(self) -> ScaleEstimates:
        if self.dataset is None:
            return ScaleEstimates.from_host_values(self.values, self.weights)
        return ScaleEstimates.from_dataset(self.dataset)

    def compute_statistics(self) -> SampleStatistics:
        return SampleStatistics.from_dataset(
            self.dataset or make_host_dataset(self.values, self.weights)
        )

    @property
    def limits(self) -> tuple[AnyArray, AnyArray]:
        extremes = _promote_host_to_float64(self.extremes)
        return extremes[0], extremes[1]


@dataclasses.dataclass(frozen=True)
class _BinLayout:
    """Bins that start at `anchor + offset`, with the relative rounding errors of the inputs."""

    anchor: AnyArray
    offset: AnyArray
    width: AnyArray
    anchor_error: float
    width_error: AnyArray

    def make_cells(self, shifts: int) -> UniformBins:
        """Divide each bin into `shifts` cells, and propagate the rounding errors to their edges."""
        error = self.anchor_error * abs(self.anchor) + 2 * self.width_error * abs(self.offset)
        return UniformBins.from_origin(
            [self.anchor, self.offset], self.width / shifts, (error, self.width_error)
        )


def _promote_host_to_float64(values: AnyArray) -> AnyArray:
    return np.asarray(values, np.float64) if get_namespace(values) is np else values


def _read_scalar(value: Any, argument_name: str, positive: bool) -> AnyArray:
    array = read_numbers(value, argument_name)
    if array.size != 1:
        raise ValueError(f"{argument_name} must be one number; got shape {array.shape}")
    array = array.reshape(())
    if is_traced(array):
        return array
    array = np.asarray(array)
    if not abs(float(array)) <= float(np.finfo(get_float_dtype()).max) or (positive and array <= 0):
        requirement = "positive and finite" if positive else "finite"
        raise ValueError(
            f"{argument_name} must be {requirement} in {get_float_dtype()}; got {array}"
        )
    return array


def _read_column(data: Any, weights: Any, nan_policy: str) -> _ValidatedColumn:
    """Validate the data and weights. Device input keeps its shape, so that it can be traced."""
    rows, schema = read_data(data, "the data", allow_categories=False)
    if schema.column_count != 1:
        raise ValueError(
            f"a histogram takes one column, with one observation per row; the data have shape "
            f"{rows.shape}, so pick a column or try transposing them"
        )
    if weights is not None:
        weights = read_per_row(weights, "weights", data, len(rows))
    values = rows[:, 0]
    if get_namespace(values, weights) is np:
        return _read_host_column(values, weights, schema, nan_policy)
    dataset = make_dataset(rows, weights, schema, nan_policy)
    log_weights = to_device(dataset.get_log_weights()[: len(rows)])
    valid_mask, weights = (
        log_weights != -np.inf,
        jnp.exp(log_weights - stop_gradient(log_weights.max())),
    )
    base = np.zeros(())
    if get_namespace(values) is np:
        # Offsets from the dataset's origin keep the resolution of float64 host values.
        centre, offsets = dataset.points.origin, dataset.points.get_offsets()
        base = np.asarray(centre, np.float64)[0]
        values = to_device(offsets[0, : len(rows)])
    values = jnp.where(valid_mask, values, values[jnp.argmax(valid_mask)])
    extremes = jnp.stack([values.min(), values.max()])
    return _ValidatedColumn(values, weights, extremes, schema, dataset, base)


def _read_host_column(
    values: np.ndarray, weights: np.ndarray | None, schema: Schema, nan_policy: str
) -> _ValidatedColumn:
    """Validate NumPy values and weights, and remove the deleted rows."""
    extremes = np.array([values.min(), values.max()])
    min_weight, max_weight = (1, 1) if weights is None else (weights.min(), weights.max())
    in_range = is_representable(extremes).all()
    is_valid = in_range and min_weight >= 0 and 0 < max_weight < np.inf
    valid_mask = None
    # Full validation costs more than the bin counts, so it runs only if the extremes are invalid.
    if not (is_valid and nan_policy in ("raise", "omit")):
        dataset = make_dataset(values[:, None], weights, schema, nan_policy)
        valid_mask = dataset.get_log_weights()[: len(values)] != -np.inf
    elif weights is not None and min_weight == 0:
        valid_mask = weights > 0
    if valid_mask is not None:
        return _read_host_column(
            values[valid_mask], None if weights is None else weights[valid_mask], schema, nan_policy
        )
    if weights is not None:
        # Rescale extreme weights, so that their sum of squares neither overflows nor underflows.
        weights = weights.astype(np.float64, copy=False)
        weights = weights if 1e-30 < max_weight < 1e30 else weights / max_weight
    return _ValidatedColumn(values, weights, extremes, schema)


def _check_not_constant(column: _ValidatedColumn) -> None:
    if is_traced(column.extremes) or not is_constant_range(*column.limits, column.values.dtype):
        return
    problem = "has only one row with positive weight" if len(column.values) == 1 else "is constant"
    raise ValueError(
        f"{column.schema.describe_column(0)} {problem}, so no bin width can be chosen; pass a width"
    )


def _make_spanning_layout(
    column: _ValidatedColumn, origin: AnyArray | None, bins: int
) -> _BinLayout:
    """Divide the range from `origin`, or the minimum, to the maximum into `bins` equal bins."""
    minimum, maximum = column.limits
    start = minimum if origin is None else _promote_host_to_float64(origin)
    if not is_traced(maximum, start) and start >= maximum:
        raise ValueError(f"the data end at {maximum}, and the origin {start} must be below them")
    width = (maximum - start) / bins
    error = get_epsilon(column.values if origin is None else origin)
    # The subtraction keeps the rounding errors of both ends.
    xp = get_namespace(width)
    range_error = error * abs(start) + get_epsilon(column.values) * abs(maximum)
    width_error = xp.maximum(
        get_epsilon(width), range_error / xp.where(width > 0, 4 * width * bins, 1)
    )
    return _BinLayout(start, np.zeros(()), width, error, width_error)


def _make_layout(
    column: _ValidatedColumn, width: Any, origin: AnyArray | None, shifts: int
) -> _BinLayout:
    """Lay out bins from a width or a selector name, and an optional origin."""
    minimum, _ = column.limits
    if isinstance(width, str):
        if width in BIN_RULES:
            width, left_margin = compute_rule_width(width, column.compute_scale_estimates())
        else:
            left_margin = None if origin is None else minimum - _promote_host_to_float64(origin)
            width, left_margin = select_bin_width(width, column.compute_statistics(), left_margin)
        width_error = max(get_epsilon(width), get_epsilon(column.values))
    else:
        width, width_error = _promote_host_to_float64(width), get_epsilon(width)
        left_margin = width / 2
    if origin is None:
        return _BinLayout(minimum, -left_margin, width, get_epsilon(column.values), width_error)
    return _BinLayout(
        _promote_host_to_float64(origin), np.zeros(()), width, get_epsilon(origin), width_error
    )


def _is_sparse(column: _ValidatedColumn, layout: _BinLayout, shifts: int) -> bool:
    """Return whether concrete data span so many bins that most are empty."""
    minimum, maximum = column.limits
    bin_count = stop_gradient((maximum - minimum) / layout.width)
    max_bins = min(max(len(column.values), _MAX_UNMERGED_BINS), _MAX_CELLS // (2 * shifts))
    return not is_traced(bin_count) and bool(bin_count > max_bins)


def _make_merged_histogram(
    column: _ValidatedColumn, layout: _BinLayout, shifts: int, has_origin: bool
) -> Histogram:
    """Build the histogram of concrete data from its occupied bins alone."""
    _check_width(layout.width)
    values, weights = np.asarray(stop_gradient(column.values)), column.weights
    anchor, offset, width = (
        float(stop_gradient(part)) for part in (layout.anchor, layout.offset, layout.width)
    )
    # Edges are counted from near the median, since a far minimum may not resolve the bin width.
    median = float(np.quantile(values, 0.5, method="lower"))
    origin = median - (median - anchor) % width if has_origin else median + offset
    edge_error = layout.anchor_error * max(abs(origin), abs(anchor) * has_origin, width)
    bins, totals = MergedBins.from_values(
        values, weights, origin, width / shifts, edge_error, shifts - 1
    )
    total_weight = len(values) if weights is None else weights.sum()
    heights = compute_heights(totals, total_weight, layout.width, shifts)
    heights, bins = jax.tree.map(to_device, (heights, bins.translate(column.base)))
    return Histogram(heights, bins, shifts, False, column.schema)


def _extend_layout(
    column: _ValidatedColumn, layout: _BinLayout, shifts: int
) -> tuple[_BinLayout, int]:
    """Extend the layout on both sides until it covers the data, and return its bin count."""
    _check_width(layout.width)
    first_bin = _locate_extremes(column, layout, 1, shifts)[0]
    if is_traced(first_bin):
        raise ValueError(
            "the number of bins cannot depend on traced values; pass bins= with enough of them"
        )
    # A distant origin locates the first bin only approximately, so a second shift may be needed.
    for _ in range(2):
        if not 0 <= first_bin <= _MAX_LEADING_BINS:
            layout = dataclasses.replace(layout, offset=layout.offset + first_bin * layout.width)
            first_bin = _locate_extremes(column, layout, _MAX_CELLS, shifts)[0]
    bins = _locate_extremes(column, layout, _MAX_CELLS, shifts)[1] + 1
    if not bins * shifts <= _MAX_CELLS:
        raise ValueError(
            f"a width of {stop_gradient(layout.width):g} needs {bins:.3g} bins, and the limit is "
            f"{_MAX_CELLS // shifts:,}; pass a larger width or a rule"
        )
    # The rounding tolerance at an edge depends on the number of bins, so locate the maximum again.
    return layout, int(_locate_extremes(column, layout, int(bins), shifts)[1]) + 1


def _locate_extremes(
    column: _ValidatedColumn, layout: _BinLayout, bins: int, shifts: int
) -> AnyArray:
    """Return the bin indices of the minimum and the maximum, as floats of shape (2,)."""
    positions = stop_gradient(
        layout.make_cells(shifts).to_bin_units_with_tolerance(column.extremes, bins * shifts)
    )
    return get_namespace(positions).floor(positions) // shifts


def _is_representable_width(width: AnyArray) -> AnyArray:
    info = np.finfo(get_float_dtype())
    return (width >= float(info.tiny)) & (width <= float(info.max))


def _check_width(width: AnyArray) -> None:
    if not is_traced(width) and not _is_representable_width(width):
        raise ValueError(
            f"a width of {width:g} is outside the range of {get_float_dtype()}; rescale the data"
        )


def _check_layout(
    column: _ValidatedColumn, layout: _BinLayout, bins: int, shifts: int, spans_data: bool
) -> AnyArray:
    """Return whether the bins cover the data. Raise if they are concrete and do not."""
    _check_width(layout.width)
    first_bin, last_bin = _locate_extremes(column, layout, bins, shifts)
    valid = (
        (first_bin >= 0) & (spans_data | (last_bin < bins)) & _is_representable_width(layout.width)
    )
    if not is_traced(valid, layout.anchor, layout.width, column.extremes) and not valid:
        start = column.base + layout.anchor + layout.offset
        minimum, maximum = (column.base + limit for limit in column.limits)
        raise ValueError(
            f"{bins} bins of width {layout.width:g} cover [{start}, {start + bins * layout.width}),"
            f" but the data run from {minimum} to {maximum}; change bins, the width or the origin"
        )
    return valid
