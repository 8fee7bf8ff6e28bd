"""Convert rows, per-row values and queries to arrays of real numbers."""

from collections.abc import Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxkde._core.backend import AnyArray, get_namespace
from jaxkde._core.containers import get_column_names, get_index, get_labels, to_table
from jaxkde._core.conversion import read_numbers, to_array, to_object_array
from jaxkde._inputs.column_types import ColumnType
from jaxkde._inputs.labels import list_entries, require_equal_indexes, select_by_label, sort_records
from jaxkde._inputs.schema import Schema
from jaxkde._inputs.times import convert_durations_to_seconds


def read_rows(values: Any, argument_name: str) -> tuple[AnyArray, Schema]:
    """Convert observations to an (n, d) array and its schema. Errors cite `argument_name`."""
    array = read_numbers(values, argument_name)
    if array.ndim not in (1, 2):
        raise ValueError(
            f"{argument_name} must have shape (n,) or (n, d), one observation per row; "
            f"got shape {array.shape}"
        )
    if array.size == 0:
        raise ValueError(
            f"{argument_name} is empty: it has no {'columns' if len(array) else 'rows'}"
        )
    rows = array.reshape(len(array), -1)
    return rows, Schema(rows.shape[1], array.ndim == 1, get_column_names(to_table(values)))


def read_per_row(values: Any, argument_name: str, data: Any, row_count: int) -> AnyArray:
    """Convert `values` to shape (row_count,), checking its pandas index against that of `data`."""
    array = read_numbers(values, argument_name)
    if array.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(
            f"the lengths differ: the data have {row_count} rows, but {argument_name} has shape "
            f"{array.shape}; pass one value per row"
        )
    require_equal_indexes({"the data": data, argument_name: values})
    return array.reshape(row_count)


def read_responses(values: Any, data: Any, row_count: int) -> AnyArray:
    """Convert `y` to shape (row_count,) or (row_count, k), checking its pandas index."""
    array = read_numbers(values, "y")
    if array.ndim != 2 or len(array) != row_count:
        return read_per_row(values, "y", data, row_count)
    require_equal_indexes({"the data": data, "y": values})
    return read_rows(array, "y")[0]


def read_queries(values: Any, schema: Schema) -> tuple[AnyArray, tuple[int, ...]]:
    """Convert queries to an (m, d) array, and return the batch shape of their results."""
    values = sort_records(values, schema, "the query")
    if not (schema.types or schema.wrapping_types) and not _is_labelled_query(values, schema):
        array = _add_column_axis(read_numbers(values, "the query"), schema)
    else:
        entries = _split_query_columns(values, schema)
        columns = [_encode_query_column(entry, schema, k) for k, entry in enumerate(entries)]
        xp = get_namespace(*columns)
        array = xp.moveaxis(xp.stack(xp.broadcast_arrays(*columns)), 0, -1)
    return array.reshape(-1, schema.column_count), array.shape[:-1]


def read_per_column(values: Any, argument_name: str, schema: Schema) -> AnyArray:
    """Convert numbers or durations to an array. Labelled ones go on its last axis, by name."""
    if isinstance(values, Mapping):
        names = schema.names or range(schema.column_count)
        values = {names[schema.get_index(key)]: entry for key, entry in values.items()}
    if get_labels(values) is None:
        return read_numbers(convert_durations_to_seconds(values), argument_name)
    columns = [
        read_numbers(convert_durations_to_seconds(entry), argument_name)
        for entry in select_by_label(values, schema, argument_name)
    ]
    xp = get_namespace(*columns)
    return xp.stack(xp.broadcast_arrays(*columns), axis=-1)


def encode_column(column_type: ColumnType, values: Any, description: str) -> AnyArray:
    """Encode values of one column as numbers. `column_type` is None for a numeric column."""
    if column_type is None:
        return read_numbers(values, description)
    return column_type.encode(to_column(values, description), description)


def to_column(values: Any, description: str) -> Any:
    """Convert the values of one column to a Narwhals series, or else to an array."""
    table = to_table(values)
    return to_array(values, description) if table is None else table


def _is_labelled_query(values: Any, schema: Schema) -> bool:
    """Return whether `values` is a dict, a frame, or a pandas series that holds one row."""
    if isinstance(values, Mapping) or isinstance(to_table(values), nw.DataFrame):
        return True
    index = get_index(values)
    return index is not None and (
        schema.column_count > 1 or (not schema.is_flat and len(index) == 1)
    )


def _split_query_columns(values: Any, schema: Schema) -> list[Any]:
    """Split queries into one entry per column, in the order of `schema`."""
    if _is_labelled_query(values, schema):
        entries = list_entries(values)
        # A flat model takes a frame of one column, and a series of one row, whatever its label.
        is_series = isinstance(to_table(values), nw.Series)
        is_flat_frame = schema.is_flat and not isinstance(values, Mapping)
        if len(entries) == schema.column_count == 1 and (is_flat_frame or is_series):
            return entries
        entries = select_by_label(values, schema, "the query")
        if len(entries) != schema.column_count:
            raise _make_shape_error(np.shape(values), schema)
        return entries
    column = to_column(values, "the query")
    if isinstance(column, nw.Series):
        if schema.column_count == 1:
            return [column]
        column = to_object_array(column)
    array = _add_column_axis(column, schema)
    return [array[..., k] for k in range(schema.column_count)]


def _encode_query_column(values: Any, schema: Schema, index: int) -> AnyArray:
    description = f"{schema.describe_column(index)} of the query"
    encoded = encode_column(schema.all_types[index], values, description)
    if not schema.wrapping_types or schema.wrapping_types[index] is None:
        return encoded
    # The two encodings differ by whole periods, and the smaller one has less rounding error.
    wrapped = encode_column(schema.wrapping_types[index], values, description)
    return get_namespace(encoded).where(abs(wrapped) < abs(encoded), wrapped, encoded)


def _add_column_axis(array: AnyArray, schema: Schema) -> AnyArray:
    """Return queries with shape (..., d). With one column, they may lack the last axis."""
    if not schema.is_flat and array.shape[-1:] == (schema.column_count,):
        return array
    if schema.column_count != 1:
        raise _make_shape_error(array.shape, schema)
    return array[..., None]


def _make_shape_error(shape: tuple[int, ...], schema: Schema) -> ValueError:
    return ValueError(
        f"the query must have shape (..., {schema.column_count}), one entry for each column of "
        f"the data; got {shape}"
    )
