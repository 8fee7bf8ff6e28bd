"""Convert lists, arrays, series and data frames to arrays of real numbers."""

from typing import Any

import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np

from jaxkde._core.backend import AnyArray, get_float_dtype, is_on_host, is_traced
from jaxkde._core.containers import is_missing, to_table

# Row indices are int32, and padding adds up to 2²⁵ rows.
MAX_ROW_COUNT = 2**31 - 2**25
# float64 holds every integer up to this magnitude.
MAX_EXACT_INTEGER = 2**53


def read_numbers(values: Any, label: str) -> AnyArray:
    """Convert `values` to floats, with NaN for missing values. `label` names them in errors.

    The result is a NumPy array for host input and a JAX array otherwise. It may alias `values`.
    """
    table = to_table(values)
    if isinstance(table, nw.Series):
        return _read_series(table, label)
    if isinstance(table, nw.DataFrame):
        columns = [_read_series(column, label) for column in table.iter_columns()]
        return np.stack(columns).T if columns else np.empty((len(table), 0))
    array = to_array(values, label)
    if array.dtype == object:
        array = _read_objects(array, label)
    _require_real_dtype(array.dtype, label)
    if not isinstance(array, np.ndarray):
        return array.astype(get_float_dtype())
    return array if array.dtype == np.float32 else array.astype(np.float64, copy=False)


def to_array(values: Any, label: str) -> AnyArray:
    """Convert `values` to an array without rounding them. Masked entries become missing values.

    The result is a NumPy array for host input and a JAX array otherwise. It may alias `values`.
    """
    is_list = isinstance(values, list | tuple)
    if is_list and is_traced(values):
        values = jnp.asarray(values)
    check_row_count(values, label)
    if isinstance(values, jax.Array) and not is_on_host(values):
        return values
    if np.ma.isMaskedArray(values):
        return _fill_masked(values)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(
            f"the rows of {label} differ in length; pass a rectangular array"
        ) from error
    # NumPy converts a list of mixed types to strings, or rounds its integers to floats.
    if is_list and (
        array.dtype.kind == "U"
        or (array.dtype == np.float64 and (abs(array) > MAX_EXACT_INTEGER).any())
    ):
        return np.array(values, object)
    return array


def to_object_array(series: nw.Series) -> np.ndarray:
    """Convert a series to an object array, with None for nulls."""
    values = np.fromiter(series.to_list(), object, len(series))
    values[series.is_null().to_numpy()] = None
    return values


def check_row_count(values: Any, label: str) -> None:
    """Raise if `values` has more than `MAX_ROW_COUNT` rows, without reading any of them."""
    shape = (len(values),) if isinstance(values, range) else getattr(values, "shape", ())
    if shape and isinstance(shape[0], int) and shape[0] > MAX_ROW_COUNT:
        raise ValueError(
            f"{label} has {shape[0]:,} rows, and the limit is {MAX_ROW_COUNT:,}; pass a subsample, "
            "or distinct rows with their counts as weights"
        )


def _fill_masked(values: np.ma.MaskedArray) -> np.ndarray:
    mask, array = np.ma.getmaskarray(values), np.asarray(values)
    if not mask.any():
        return array
    if array.dtype.kind in "mM":
        return np.where(mask, np.array("NaT", array.dtype), array)
    is_exact_as_float = array.dtype.kind in "bf" or (
        array.dtype.kind in "iu" and abs(array[~mask]).max(initial=0) <= MAX_EXACT_INTEGER
    )
    return np.where(mask, np.nan, array if is_exact_as_float else array.astype(object))


def _read_series(series: Any, label: str) -> np.ndarray:
    column_label = label if series.name in (None, "") else f"column {series.name!r} of {label}"
    check_row_count(series, column_label)
    if series.dtype == nw.Object:
        return _read_objects(series.to_numpy(), column_label)
    if not (series.dtype.is_numeric() or series.dtype == nw.Boolean):
        raise ValueError(f"{column_label} contains {series.dtype} values; convert them to numbers")
    return np.asarray(series.cast(nw.Float64).to_numpy(), np.float64)


def _read_objects(array: np.ndarray, label: str) -> np.ndarray:
    if any(isinstance(entry, str | bytes) for entry in array.flat):
        raise ValueError(
            f"{label} contains strings; convert them to real numbers, or pass categories in a "
            "data frame"
        )
    try:
        entries = [np.nan if is_missing(entry) else entry for entry in array.flat]
        return np.array(entries, np.float64).reshape(array.shape)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{label} must contain numbers: {error}") from error


def _require_real_dtype(dtype: np.dtype, label: str) -> None:
    kinds = {"c": "complex numbers", "M": "dates", "m": "durations", "U": "strings", "S": "strings"}
    if dtype.kind not in "biu" and not jnp.issubdtype(dtype, jnp.floating):
        hint = ", or pass categories in a data frame" if dtype.kind in "US" else ""
        description = kinds.get(dtype.kind, f"{dtype} values")
        raise ValueError(f"{label} contains {description}; convert them to real numbers{hint}")
