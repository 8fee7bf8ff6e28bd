"""Re-encode periodic columns that have a time zone or an epoch.

Zoned dates with a period of whole days are encoded on the local clock.

The output range of a periodic column, [0, period) by default, is far from its epoch. It is thus
encoded without one, and values near the data are reduced exactly by a whole number of periods.
"""

import dataclasses
import fractions
import math
from typing import Any

import numpy as np

from jaxkde._core.backend import AnyArray, get_namespace, is_traced, to_float64_on_host
from jaxkde._inputs.arrays import encode_column
from jaxkde._inputs.column_options import read_ranges
from jaxkde._inputs.column_types import ColumnType, TemporalType
from jaxkde._inputs.schema import Schema
from jaxkde._inputs.times import SECONDS_PER_DAY


def rebase_periodic_columns(
    rows: AnyArray, schema: Schema, periods: list[Any]
) -> tuple[AnyArray, Schema]:
    """Re-encode (n, d) `rows` and their `schema`; `periods` has a range or None per column."""
    rows, schema = _localize_daily_columns(rows, schema, periods)
    indices = [k for k, entry in enumerate(periods) if entry is not None and schema.get_epoch(k)]
    if not indices:
        return rows, schema
    types = tuple(
        _remove_epoch(column_type) if k in indices else column_type
        for k, column_type in enumerate(schema.types)
    )
    ranges = read_period_ranges(periods, dataclasses.replace(schema, types=types))
    output_types = list(schema.types)
    wrapping_types: list[ColumnType] = [None] * schema.column_count
    shifts = np.zeros(schema.column_count)
    for k in indices:
        (low, high), epoch = ranges[k], schema.get_epoch(k)
        is_known = not is_traced(low, high) and low is not None and high is not None
        if is_known and abs(low - float(epoch)) < abs(low):
            continue
        multiple = _round_to_whole_periods(epoch, float(high - low)) if is_known else 0
        output_types[k], shifts[k] = types[k], epoch - multiple
        wrapping_types[k] = dataclasses.replace(schema.types[k], epoch=multiple)  # type: ignore[type-var]
    return rows + shifts[None], dataclasses.replace(
        schema,
        types=tuple(output_types) if any(output_types) else (),
        wrapping_types=tuple(wrapping_types) if any(wrapping_types) else (),
    )


def read_period_ranges(periods: list[Any] | None, schema: Schema) -> list[tuple[Any, Any]]:
    """Encode a range or None per column. For local time, a number is a reading of the clock."""
    ranges = read_ranges(periods, schema, "periods")
    for k, column_type in enumerate(schema.types):
        if periods and isinstance(column_type, TemporalType) and column_type.is_local_time:
            utc_type = dataclasses.replace(column_type, is_local_time=False)
            low, high = (
                encode_column(utc_type, end, "periods") if _is_number(end) else encoded
                for end, encoded in zip(periods[k], ranges[k], strict=True)
            )
            ranges[k] = to_float64_on_host(low), to_float64_on_host(high)
    return ranges


def _is_number(value: Any) -> bool:
    return is_traced(value) or np.asarray(value).dtype.kind == "f"


def _localize_daily_columns(
    rows: AnyArray, schema: Schema, periods: list[Any]
) -> tuple[AnyArray, Schema]:
    """Encode each zoned column whose period is a whole number of days on its local clock."""
    for k, column_type in enumerate(schema.types):
        if periods[k] is None or not isinstance(column_type, TemporalType) or not column_type.zone:
            continue
        local_type = dataclasses.replace(column_type, is_local_time=True)
        types = (*schema.types[:k], local_type, *schema.types[k + 1 :])
        local_schema = dataclasses.replace(schema, types=types)
        low, high = read_period_ranges(periods, local_schema)[k]
        if low is None or high is None or is_traced(low, high):
            continue
        if is_whole_days(float(high - low)):
            columns = list(rows.T)
            columns[k] = local_type.from_utc(columns[k])
            rows, schema = get_namespace(rows).stack(columns).T, local_schema
    return rows, schema


def is_whole_days(seconds: float) -> bool:
    """Return whether `seconds` is a positive multiple of one day, to within a millisecond."""
    return 1 < seconds < np.inf and abs(math.remainder(seconds, SECONDS_PER_DAY)) < 1e-3


def _remove_epoch(column_type: ColumnType) -> ColumnType:
    is_temporal = isinstance(column_type, TemporalType)
    return dataclasses.replace(column_type, epoch=0) if is_temporal else None  # type: ignore[type-var]


def _round_to_whole_periods(epoch: int, period: float) -> int:
    """Round `epoch` down to an integer that is a multiple of `period`, read as a decimal."""
    if not 0 < period < np.inf:
        return 0
    return epoch - epoch % fractions.Fraction(repr(period)).numerator
