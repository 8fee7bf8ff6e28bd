"""Wrap series and data frames of any library in Narwhals, and read their labels."""

import datetime
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np


def to_table(values: Any) -> Any:
    """Wrap a series or data frame in Narwhals; return None for any other container."""
    if isinstance(values, nw.Series | nw.DataFrame):
        return values
    if isinstance(values, np.ndarray | jax.Array | list | tuple | float | int | Mapping):
        return None
    table = nw.from_native(_normalize_dtypes(values), allow_series=True, pass_through=True)
    if isinstance(table, nw.LazyFrame):
        raise ValueError("a LazyFrame cannot be read; call .collect() on it first")
    return table if isinstance(table, nw.Series | nw.DataFrame) else None


def get_column_names(table: Any) -> tuple[Hashable, ...] | None:
    """Return the column names of a result of `to_table`, or None if it has none."""
    if isinstance(table, nw.DataFrame):
        return tuple(table.columns)
    return (table.name,) if table is not None and table.name not in (None, "") else None


def get_index(values: Any) -> Any:
    """Return the index of a pandas series or frame, or None for any other container."""
    table = to_table(values)
    return None if table is None else nw.maybe_get_index(table)


def get_labels(values: Any) -> tuple[Hashable, ...] | None:
    """Return the keys of a dict, the column names of a frame or the index of a pandas series."""
    if isinstance(values, Mapping):
        return tuple(values)
    table = to_table(values)
    if isinstance(table, nw.DataFrame):
        return tuple(table.columns)
    index = get_index(table)
    return None if index is None else tuple(index)


def has_default_labels(labels: tuple[Hashable, ...]) -> bool:
    """Return whether `labels` are 0, 1, ..., which pandas assigns to unlabelled values."""
    return labels == tuple(range(len(labels)))


def is_missing(value: Any) -> bool:
    """Return whether the scalar `value` is None, NaN, NaT, `pandas.NA` or masked."""
    pandas_na = getattr(nw.dependencies.get_pandas(), "NA", None)
    return value is None or value is pandas_na or value is np.ma.masked or value != value


def get_zone_name(zone: datetime.tzinfo) -> str:
    """Return the IANA name of `zone`, else its fixed offset as "UTC+01:00", else "UTC"."""
    offset = zone.utcoffset(None) or datetime.timedelta()
    return getattr(zone, "key", None) or str(datetime.timezone(offset))


def _normalize_dtypes(values: Any) -> Any:
    """Convert the columns that Narwhals cannot read to equivalent ones that it can."""
    pyarrow = nw.dependencies.get_pyarrow()
    if pyarrow and isinstance(values, pyarrow.Array):
        return pyarrow.chunked_array([values])
    if nw.dependencies.is_pandas_series(values):
        return _normalize_pandas_column(values)
    if nw.dependencies.is_pandas_dataframe(values):
        values = values.copy(deep=False)
        for k, dtype in enumerate(values.dtypes):
            if not isinstance(dtype, np.dtype):
                values.isetitem(k, _normalize_pandas_column(values.iloc[:, k]))
    return values


def _normalize_pandas_column(column: Any) -> Any:
    pandas, dtype = nw.dependencies.get_pandas(), column.dtype
    if isinstance(dtype, pandas.SparseDtype):
        return column.sparse.to_dense()
    if isinstance(dtype, pandas.PeriodDtype):
        return column.dt.start_time
    if isinstance(dtype, pandas.DatetimeTZDtype):
        return column.dt.tz_convert(get_zone_name(dtype.tz))
    if isinstance(dtype, pandas.ArrowDtype) and hasattr(dtype.pyarrow_dtype, "ordered"):
        categories = column.array.__arrow_array__().to_pandas().array
        return pandas.Series(categories, column.index, name=column.name)
    return column
