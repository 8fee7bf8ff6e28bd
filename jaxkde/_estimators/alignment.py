"""Express points as queries of an estimator, without rounding them to a single float."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkde._core.axes.periodic import PeriodicAxis
from jaxkde._core.axes.unbounded import SplitCoordinate
from jaxkde._core.backend import is_traced
from jaxkde._core.domain import Domain
from jaxkde._core.extended_precision import split_float
from jaxkde._core.points import Points
from jaxkde._estimators.base import KernelEstimator
from jaxkde._inputs.column_types import CategoricalType, ColumnType, TemporalType
from jaxkde._inputs.schema import Schema


def align_points(p: KernelEstimator, q: KernelEstimator) -> Points:
    """Encode the rows of `p` in the column order, epochs, category codes and periods of `q`."""
    order = _match_columns(p.schema, q.schema)
    points, schema = p.dataset.points, p.schema.select_columns(order, False)
    points = points if order == sorted(order) else points.select_columns(order)
    for k, (p_type, q_type) in enumerate(zip(schema.all_types, q.schema.all_types, strict=True)):
        if _describe_type(p_type) != _describe_type(q_type):
            raise ValueError(
                f"{schema.describe_column(k)} holds {_describe_type(p_type)} in p, but "
                f"{_describe_type(q_type)} in q; convert one of them"
            )
        _require_equal_periods(p.domain.get_axis(order[k]), q.domain.get_axis(k), schema, k)
        if isinstance(p_type, CategoricalType) and isinstance(q_type, CategoricalType):
            points = _recode_categories(points, schema, k, p_type, q_type)
    epoch_shifts = [schema.get_epoch(k) - q.schema.get_epoch(k) for k in range(len(order))]
    if any(epoch_shifts):
        for part in split_float(np.array(epoch_shifts, np.float64)).T:
            points = points.translate(jnp.asarray(part)[:, None])
    if not q.domain.get_columns(PeriodicAxis):
        return points
    return wrap_points(q.domain, points.with_origin(q.dataset.points.origin))


def _require_equal_periods(p_axis: Any, q_axis: Any, schema: Schema, column: int) -> None:
    """Raise if `column` is periodic in p and q has another period, or none."""
    if not isinstance(p_axis, PeriodicAxis):
        return
    p_period = p_axis.period.to_float()
    q_period = q_axis.period.to_float() if isinstance(q_axis, PeriodicAxis) else None
    if q_period is None or not (
        is_traced(p_period, q_period) or np.isclose(p_period / q_period, 1)
    ):
        raise ValueError(
            f"{schema.describe_column(column)} has the period {p_period} in p, but {q_period} in "
            "q; pass the same periods to both"
        )


@jax.jit
def wrap_points(domain: Domain, points: Points) -> Points:
    """Wrap each periodic column into its axis's range. `points` have the dataset's origin."""
    for k, axis in enumerate(domain.axes):
        if isinstance(axis, PeriodicAxis):
            offsets = SplitCoordinate(points.high[k], 0 if points.low is None else points.low[k])
            wrap_counts = jnp.floor(
                lax.stop_gradient(offsets.subtract(axis.lower) / axis.period.high)
            )
            for period_part in (axis.period.high, axis.period.low):
                points = _translate_column(points, k, -wrap_counts * period_part)
    return points


def _translate_column(points: Points, column: int, offsets: Array) -> Points:
    return points.translate(jnp.zeros_like(points.high).at[column].set(offsets))


def _match_columns(p: Schema, q: Schema) -> list[int]:
    """Return the index in `p` of each column of `q`: by name if both have names."""
    if p.column_count != q.column_count:
        raise ValueError(
            f"p and q must have the same columns; got {p.column_count} and {q.column_count} columns"
        )
    if not (p.names and q.names) or p.names == q.names or p.is_flat or q.is_flat:
        return list(range(p.column_count))
    if set(p.names) != set(q.names):
        raise ValueError(
            f"p and q must have the same columns; got {list(p.names)} and {list(q.names)}"
        )
    return [p.names.index(name) for name in q.names]


def _describe_type(column_type: ColumnType) -> str:
    """Name the type of a column. Types with the same name differ only in their encoding."""
    if isinstance(column_type, TemporalType) and column_type.is_local_time:
        return f"dates with a daily period in the time zone {column_type.zone}"
    if isinstance(column_type, TemporalType):
        return f"{column_type} with a time zone" if column_type.zone else str(column_type)
    return "categories" if isinstance(column_type, CategoricalType) else "numbers"


def _recode_categories(
    points: Points, schema: Schema, column: int, p_type: CategoricalType, q_type: CategoricalType
) -> Points:
    """Convert `column` from the codes of `p_type` to those of `q_type`."""
    if p_type.labels == q_type.labels:
        return points
    q_codes = {label: code for code, label in enumerate(q_type.labels)}
    if missing_labels := [label for label in p_type.labels if label not in q_codes]:
        raise ValueError(
            f"q lacks the categories {missing_labels} of {schema.describe_column(column)} in p; "
            "declare the same categories in both"
        )
    shifts = [q_codes[label] - code for code, label in enumerate(p_type.labels)]
    codes = jnp.round(points.origin[column] + points.high[column]).astype(jnp.int32)
    return _translate_column(points, column, jnp.asarray(shifts, points.high.dtype)[codes])
