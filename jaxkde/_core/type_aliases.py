"""Types of the arguments and results of public functions."""

import datetime
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from jax import Array
from jax.typing import ArrayLike
from narwhals.stable.v2.typing import IntoDataFrame, IntoSeries

# A JAX array, or NumPy float64 where float32 cannot resolve the values.
type FloatArray = Array | np.ndarray
# One value of a column: a number, a date, a duration or a category label.
type Scalar = ArrayLike | datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64 | str
# Numbers in any container: a scalar, nested lists, an array, a series or a data frame.
type Numbers = ArrayLike | Sequence[Any] | IntoSeries | IntoDataFrame
# Rows or queries, which may also hold dates and categories, or be a dict of columns.
type Data = Numbers | Scalar | Mapping[Any, Any]
# Points in the data's own types: an array, a series, a data frame or a dict of columns.
type Positions = Any
# (low, high), with None for an open side; or one such pair per column, as a sequence or a dict.
type Ranges = ArrayLike | Sequence[Any] | Mapping[Any, Any]
type ColumnKey = Hashable
type Shape = int | tuple[int, ...]
type NanPolicy = Literal["raise", "omit"]
type Structure = Literal["scalar", "diagonal", "full"]
type EngineName = Literal["auto", "exact", "grid"]
