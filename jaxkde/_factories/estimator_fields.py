"""Read the arguments that `kde` and `regression` share: data, weights, domain, kernel, engine."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkde._core.axes.bounded import BoundedAxis
from jaxkde._core.axes.categorical import CategoricalAxis
from jaxkde._core.axes.periodic import PeriodicAxis, wrap_periodic
from jaxkde._core.axes.unbounded import SplitCoordinate, UnboundedAxis
from jaxkde._core.backend import (
    AnyArray,
    fetch_float64,
    get_namespace,
    is_on_host,
    is_traced,
    keep_on_host,
)
from jaxkde._core.conversion import read_numbers
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.domain import Domain
from jaxkde._core.multivariate_kernels import read_multivariate_kernel
from jaxkde._core.numerics import nan_unless, stop_gradient
from jaxkde._core.points import make_points
from jaxkde._core.subsampling import subsample_dataset
from jaxkde._core.zero_weights import differentiate_zero_weights
from jaxkde._estimators.base import KernelEstimator
from jaxkde._inputs.arrays import read_per_row, read_responses
from jaxkde._inputs.column_options import expand_per_column, is_pair, is_sequence, read_ranges
from jaxkde._inputs.column_types import CategoricalType
from jaxkde._inputs.dataframes import read_data
from jaxkde._inputs.groups import read_groups, require_two_groups
from jaxkde._inputs.labels import require_equal_indexes
from jaxkde._inputs.periodic_epochs import read_period_ranges, rebase_periodic_columns
from jaxkde._inputs.schema import Schema
from jaxkde._inputs.times import convert_durations_to_seconds
from jaxkde._inputs.validation import make_dataset
from jaxkde._selection.boundary_gradients import fit_boundary_gradients
from jaxkde.engines._registry import read_engine

Range = tuple[Any, Any]
# The branch cut only needs an approximate circular mean, so a subsample of this size suffices.
_CIRCULAR_MEAN_ROWS = 2**12


def read_estimator_fields(
    data: Any,
    y: Any,
    kernel: Any,
    weights: Any,
    bounds: Any,
    periods: Any,
    nan_policy: Any,
    engine: Any,
    groups: Any = None,
) -> tuple[dict[str, Any], AnyArray]:
    """Return the fields of a `KernelEstimator` with no bandwidth, and the responses or None.

    Host input stays on the host until `apply_bandwidth`.
    """
    rows, schema = read_data(data, "the data" if y is None else "x")
    if periods is not None:
        periods = _expand_periods(periods, schema)
        rows, schema = rebase_periodic_columns(rows, schema, periods)
    require_equal_indexes({"y": y, "weights": weights, "groups": groups})
    responses = None if y is None else read_responses(y, data, len(rows))
    if weights is not None:
        weights = read_per_row(weights, "weights", data, len(rows))
    if groups is not None:
        groups, weights = read_groups(groups, data, len(rows), weights, nan_policy)
    with keep_on_host(rows, weights, responses, groups):
        dataset, domain = make_dataset(rows, weights, schema, nan_policy, responses), Domain()
        if bounds is not None or periods is not None or schema.types:
            ranges = _read_bounds(bounds, schema), _read_periods(periods, schema)
            dataset, domain = _make_domain(rows, dataset, schema, *ranges)
        dataset = dataset.with_groups(groups)
        require_two_groups(dataset)
    multivariate_kernel = read_multivariate_kernel(
        kernel, schema.column_count, not domain.axes, domain.get_columns(CategoricalAxis)
    )
    engine, row_count = read_engine(engine), len(rows)
    fields = dataset, domain, None, multivariate_kernel, engine, schema, row_count
    estimator = KernelEstimator(*fields)  # type: ignore[arg-type]
    names = [field.name for field in dataclasses.fields(estimator)]
    return {name: getattr(estimator, name) for name in names}, responses


def _read_bounds(bounds: Any, schema: Schema) -> list[Range]:
    """Return one validated (low, high) pair per column, with None for an open or infinite side."""

    def drop_infinite(end: Any, infinity: float) -> Any:
        return None if end is None or (not is_traced(end) and end == infinity) else end

    ranges = read_ranges(bounds, schema, "bounds")
    ranges = [(drop_infinite(low, -np.inf), drop_infinite(high, np.inf)) for low, high in ranges]
    return [
        _validate_range(pair, f"the bounds of {schema.describe_column(k)}")
        for k, pair in enumerate(ranges)
    ]


def _expand_periods(periods: Any, schema: Schema) -> list[Any]:
    """Return one (low, high) pair or None per column. A scalar period p means (0, p)."""

    def is_single(entry: Any) -> bool:
        return not is_sequence(entry) or (is_pair(entry) and schema.column_count != 2)

    def to_range(entry: Any) -> Any:
        if entry is None or is_sequence(entry):
            return entry
        return 0.0, read_numbers(convert_durations_to_seconds(entry), "periods")

    return list(map(to_range, expand_per_column(periods, schema, "periods", is_single)))


def _read_periods(entries: Any, schema: Schema) -> list[Range]:
    """Validate a result of `_expand_periods`, and return one numeric pair per column."""
    ranges = read_period_ranges(entries, schema)
    for k, (low, high) in enumerate(ranges):
        if (low is None) != (high is None):
            raise ValueError(
                f"the period of {schema.describe_column(k)} needs both of its ends; "
                f"got ({low}, {high})"
            )
    return [
        _validate_range(pair, f"the period of {schema.describe_column(k)}")
        for k, pair in enumerate(ranges)
    ]


def _validate_range(pair: Range, description: str) -> Range:
    """Check that the limits are finite and increasing. Invalid traced limits become NaN."""
    ends = [end for end in pair if end is not None]
    valid = math.prod([abs(end) < np.inf for end in ends]) * (len(ends) < 2 or pair[0] < pair[1])
    if is_traced(valid):
        return jax.tree.map(lambda end: nan_unless(valid, jnp.asarray(end)), pair)
    if not valid:
        raise ValueError(
            f"{description} must be finite, and span a positive length; got {pair[0]} to {pair[1]}"
        )
    return pair


def _make_domain(
    rows: AnyArray,
    dataset: WeightedDataset,
    schema: Schema,
    bounds: list[Range],
    periods: list[Range],
) -> tuple[WeightedDataset, Domain]:
    """Build one axis per column, and return the dataset with its periodic columns wrapped."""
    branch_cuts = {
        k: _choose_branch_cut(dataset, k, high - low)
        for k, (low, high) in enumerate(periods)
        if low is not None
    }
    if branch_cuts:
        xp = get_namespace(rows, *branch_cuts.values())
        columns = list(rows.T if xp is not np else rows.T.astype(np.float64, copy=False))
        for k, branch_cut in branch_cuts.items():
            columns[k] = wrap_periodic(columns[k], branch_cut, periods[k][1] - periods[k][0])
        points = make_points(xp.stack(columns).T, size=dataset.points.size)
        dataset = dataclasses.replace(dataset, points=points)
    origin = fetch_float64(dataset.points.origin)

    def to_coordinate(position: Any, column: int) -> Any:
        return None if position is None else SplitCoordinate.from_offset(position - origin[column])

    axes: list[UnboundedAxis] = []
    for k, column_type in enumerate(schema.all_types):
        is_bounded, (start, end) = any(end is not None for end in bounds[k]), periods[k]
        if is_bounded and k in branch_cuts:
            raise ValueError(
                f"{schema.describe_column(k)} has both bounds and a period; give only one"
            )
        if isinstance(column_type, CategoricalType):
            axes.append(
                CategoricalAxis(to_coordinate(0.0, k), len(column_type.labels), column_type.ordered)
            )
        elif k in branch_cuts:
            ends = branch_cuts[k], branch_cuts[k] + (end - start), start, end
            axes.append(
                PeriodicAxis(
                    SplitCoordinate.from_offset(end - start),
                    *(to_coordinate(position, k) for position in ends),
                )
            )
        elif is_bounded:
            axes.append(
                BoundedAxis(to_coordinate(bounds[k][0], k), to_coordinate(bounds[k][1], k), (), ())
            )
        else:
            axes.append(UnboundedAxis())
    domain = Domain.from_axes(axes)
    if not domain.get_columns(BoundedAxis):
        return dataset, domain
    dataset = _check_rows_in_bounds(dataset, domain, schema)
    return dataset, differentiate_zero_weights(fit_boundary_gradients)(dataset, domain)


def _choose_branch_cut(dataset: WeightedDataset, column: int, period: AnyArray) -> AnyArray:
    """Return the circular mean minus half a period, so that wrapping keeps the data contiguous.

    Bandwidth selectors would overestimate the spread of a cluster that the cut splits.
    """
    dataset = subsample_dataset(dataset, _CIRCULAR_MEAN_ROWS)[0] if is_on_host(dataset) else dataset
    positions, log_weights = dataset.points.get_positions()[:, column], dataset.get_log_weights()
    xp = get_namespace(positions, log_weights, period)
    angles = 2 * np.pi * stop_gradient(xp.where(log_weights == -np.inf, 0, positions) / period)
    sine, cosine = ((xp.exp(log_weights) * function(angles)).sum() for function in (xp.sin, xp.cos))
    return period * (stop_gradient(xp.arctan2(sine, cosine)) / (2 * np.pi) - 0.5)


def _check_rows_in_bounds(
    dataset: WeightedDataset, domain: Domain, schema: Schema
) -> WeightedDataset:
    """Raise if a row with positive weight is out of bounds. When traced, make the weights NaN."""
    out_of_bounds = domain.is_out_of_bounds(dataset.points, dataset.points.origin)
    if get_namespace(out_of_bounds) is np and dataset.has_equal_weights:
        counts = np.count_nonzero(out_of_bounds[:, : dataset.points.get_length()], axis=1)
    else:
        counts = (out_of_bounds & (dataset.get_log_weights() != -np.inf)[None]).sum(axis=1)
    if is_traced(counts):
        return dataclasses.replace(
            dataset.exclude_zero_weight_rows(out_of_bounds.any(axis=0)),
            stored_log_weights=nan_unless(~counts.any(), jnp.asarray(dataset.get_log_weights())),
        )
    for count, k in zip(jax.device_get(counts), domain.get_columns(BoundedAxis), strict=True):
        if count:
            raise ValueError(
                f"{count} value{'s' * int(count > 1)} in {schema.describe_column(k)} "
                f"{'lie' if count > 1 else 'lies'} outside its bounds; widen bounds or drop rows"
            )
    return dataset
