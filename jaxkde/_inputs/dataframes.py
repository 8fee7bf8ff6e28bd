"""Encode data and per-column options that may hold dates or categories, and decode positions."""

from collections.abc import Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxkde._core.backend import AnyArray, get_namespace, is_traced
from jaxkde._core.containers import (
    get_column_names,
    to_table,
)
from jaxkde._core.conversion import check_row_count, to_array
from jaxkde._inputs.arrays import encode_column, read_rows, to_column
from jaxkde._inputs.column_types import CategoricalType, ColumnType, IntegerType, TemporalType
from jaxkde._inputs.labels import require_equal_indexes
from jaxkde._inputs.schema import Schema


def read_data(
    values: Any, argument_name: str, allow_categories: bool = True
) -> tuple[AnyArray, Schema]:
    """Encode observations as an (n, d) numeric array, and return the schema that decodes it."""
    check_row_count(values, argument_name)
    table = to_table(values)
    if isinstance(values, Mapping):
        columns, schema = _split_dict(values, argument_name)
    elif table is not None:
        columns = [table] if isinstance(table, nw.Series) else list(table.iter_columns())
        schema = Schema(len(columns), isinstance(table, nw.Series), get_column_names(table))
    else:
        values, allow_categories = to_array(values, argument_name), False
        may_have_types = isinstance(values, np.ndarray) and values.dtype.kind in "iumMO"
        if not may_have_types or values.ndim not in (1, 2):
            return read_rows(values, argument_name)
        columns = [values] if values.ndim == 1 else list(values.T)
        schema = Schema(len(columns), values.ndim == 1)
    if not columns or not len(columns[0]):
        raise ValueError(f"{argument_name} is empty: it has no {'rows' if columns else 'columns'}")
    descriptions = [
        schema.describe_column(k) if schema.names else argument_name for k in range(len(columns))
    ]
    types = [
        TemporalType.infer(column)
        or IntegerType.infer(column)
        or (CategoricalType.infer(column, description) if allow_categories else None)
        for column, description in zip(columns, descriptions, strict=True)
    ]
    if not any(types) and not isinstance(values, Mapping):
        return read_rows(values, argument_name)
    encoded = list(map(encode_column, types, columns, descriptions))
    backend = None if table is None else table.implementation
    return get_namespace(*encoded).stack(encoded).T, schema.with_types(tuple(types), backend)


def _split_dict(values: Mapping[Any, Any], argument_name: str) -> tuple[list[Any], Schema]:
    """Validate a dict of columns, and return them with their untyped schema."""
    described = {f"column {name!r}": column for name, column in values.items()}
    require_equal_indexes(described)
    columns = list(map(to_column, described.values(), described))
    shapes = dict(zip(values, (column.shape for column in columns), strict=True))
    if len(set(shapes.values())) > 1 or any(len(shape) != 1 for shape in shapes.values()):
        raise ValueError(
            f"the columns of {argument_name} must have one shape (n,); got the shapes {shapes}"
        )
    return columns, Schema(len(columns), False, tuple(values))


def decode_output(positions: AnyArray, schema: Schema) -> Any:
    """Convert (..., d) positions to the data's types and container. Traced ones stay numeric."""
    if schema.is_flat:
        return decode_column(positions[..., 0], schema, 0)
    if not schema.types:
        return positions
    positions = positions if is_traced(positions) else np.asarray(positions, np.float64)
    columns = [positions[..., k] for k in range(schema.column_count)]
    if schema.names and schema.backend and positions.ndim == 2 and not is_traced(positions):
        columns_by_name = {
            name: column
            if column_type is None
            else column_type.decode_series(column, schema.backend).to_native()
            for name, column_type, column in zip(schema.names, schema.types, columns, strict=True)
        }
        return nw.from_dict(columns_by_name, backend=schema.backend).to_native()  # type: ignore[arg-type]
    columns = [decode_column(column, schema, k) for k, column in enumerate(columns)]
    if schema.names and not is_traced(positions):
        return dict(zip(schema.names, columns, strict=True))
    return _stack_columns(columns)


def _stack_columns(columns: list[Any]) -> AnyArray:
    """Stack along a new last axis, as objects if the dtypes differ: promotion would round them."""
    xp = get_namespace(*columns)
    columns = list(map(xp.asarray, columns))
    if xp is np and len({column.dtype for column in columns}) > 1:
        columns = [np.fromiter(column.flat, object).reshape(column.shape) for column in columns]
    return xp.stack(columns, axis=-1)


def decode_column(values: AnyArray, schema: Schema, index: int) -> Any:
    """Convert numbers to the type of column `index`. Traced values stay numeric."""
    column_type: ColumnType = schema.all_types[index]
    if column_type is None:
        return values
    if is_traced(values):
        return column_type.decode_traced(values)
    return column_type.decode(np.asarray(values, np.float64), schema.backend)
