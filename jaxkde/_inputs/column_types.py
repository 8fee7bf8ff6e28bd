"""Encode dates, durations, 64-bit integers and categories as floats, and decode them.

Each type has `encode`; `decode` and `decode_series`, which give values of the column's own type;
and `decode_traced`, which gives the numeric equivalents that `encode` also accepts.
"""

import dataclasses
import datetime
import numbers
from collections.abc import Hashable
from typing import Any, Self

import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np
from jax import Array

from jaxkde._core.backend import (
    AnyArray,
    get_float_dtype,
    get_namespace,
    is_traced,
    to_float64_on_host,
)
from jaxkde._core.containers import is_missing
from jaxkde._core.conversion import MAX_EXACT_INTEGER, read_numbers, to_object_array
from jaxkde._inputs.epochs import add_epoch, choose_epoch, subtract_epoch
from jaxkde._inputs.local_time import get_utc_offsets
from jaxkde._inputs.times import (
    get_ticks_per_second,
    parse_date,
    parse_zone,
    read_time,
    read_time_series,
    to_seconds,
)

# A string column with more distinct numeric labels than this is treated as misparsed numbers.
_MAX_NUMERIC_LABELS = 20
# Below this many ticks, float64 seconds are accurate to 1/32 of a tick without an epoch.
_MIN_EPOCH_TICKS = 2**48


@dataclasses.dataclass(frozen=True)
class TemporalType:
    """A column of durations or dates, encoded in seconds after `epoch`. Dates count from 1970."""

    is_date: bool
    unit: str = "us"
    zone: str | None = None
    epoch: int = 0
    # Whether the encoding counts on the local clock of `zone`, and not in UTC.
    is_local_time: bool = False

    def __str__(self) -> str:
        return "dates" if self.is_date else "durations"

    @property
    def tzinfo(self) -> datetime.tzinfo | None:
        return parse_zone(self.zone) if self.zone else None

    @classmethod
    def infer(cls, values: Any) -> Self | None:
        """Infer the temporal type of a series or an (n,) array, or return None if it has none."""
        times, zone = values, None
        if isinstance(values, nw.Series):
            if values.dtype in (nw.Datetime, nw.Duration, nw.Date):
                times, zone = read_time_series(values)
            elif values.dtype == nw.Object:
                times = values.to_numpy()
            else:
                return None
        if times.dtype == object:
            first, zone = read_time(next((x for x in times if not is_missing(x)), None))
            if first is None:
                return None
            scalars = (read_time(value)[0] for value in times)
            times = np.array([x for x in scalars if x is not None and type(x) is type(first)])
        if times.dtype.kind not in "mM":
            return None
        unit = np.datetime_data(times.dtype)[0]
        rate, ticks = get_ticks_per_second(unit), times[~np.isnat(times)].view(np.int64)
        epoch = choose_epoch(ticks, _MIN_EPOCH_TICKS) // rate
        # Models with different epochs cannot share compiled code, and whole seconds need none.
        if epoch and unit != "ns" and not (ticks % rate).any():
            epoch = 0
        if isinstance(values, nw.Series) and unit in ("s", "ms"):
            return cls(times.dtype.kind == "M", "ms", zone, epoch)
        return cls(times.dtype.kind == "M", "ns" if unit == "ns" else "us", zone, epoch)

    def encode(self, values: Any, description: str) -> AnyArray:
        """Convert to seconds. Floats are taken as seconds, so that queries can be traced."""
        return self.from_utc(self._encode_utc(values, description))

    def from_utc(self, seconds: AnyArray) -> AnyArray:
        """Convert UTC seconds after `epoch` to the encoding."""
        return seconds + self._get_offsets(seconds, False) if self.is_local_time else seconds

    def to_utc(self, seconds: AnyArray) -> AnyArray:
        """Invert `from_utc`."""
        return seconds - self._get_offsets(seconds, True) if self.is_local_time else seconds

    def _get_offsets(self, seconds: AnyArray, is_local: bool) -> AnyArray:
        assert self.zone is not None
        instants = to_float64_on_host(seconds) + float(self.epoch)
        return get_utc_offsets(instants, self.zone, is_local)

    def _encode_utc(self, values: Any, description: str) -> AnyArray:
        zone = None
        if isinstance(values, nw.Series) and values.dtype in (nw.Datetime, nw.Duration, nw.Date):
            values, zone = read_time_series(values)
        values = to_object_array(values) if isinstance(values, nw.Series) else values
        if values.dtype.kind == "f" or not isinstance(values, np.ndarray):
            return subtract_epoch(read_numbers(values, description), self.epoch)
        if values.dtype.kind in "mM":
            self._require_compatible(values, zone, description)
            return to_seconds(values, self.epoch)
        seconds = [self._encode_scalar(value, description) for value in values.flat]
        return np.array(seconds, np.float64).reshape(values.shape)

    def _encode_scalar(self, value: Any, description: str) -> float:
        """Convert one Python or NumPy scalar to seconds. Missing values become NaN."""
        if is_missing(value):
            return np.nan
        if isinstance(value, float):
            return value - self.epoch
        is_text = isinstance(value, str) and self.is_date
        time, zone = parse_date(value) if is_text else read_time(value)
        self._require_compatible(time, zone, description)
        return float(to_seconds(np.asarray(time), self.epoch))

    def _require_compatible(self, times: Any, zone: str | None, description: str) -> None:
        """Raise unless `times` agree on date versus duration, and on having a time zone."""
        if times is None or (times.dtype.kind == "M") != self.is_date:
            raise ValueError(
                f"{description} must hold {self}, as the data do, or seconds as floats"
            )
        if bool(zone) != bool(self.zone):
            requirement = "must have a time zone" if self.zone else "must have no time zone"
            raise ValueError(f"the dates in {description} {requirement}, to match the data")

    def decode(self, seconds: np.ndarray, backend: Any) -> Any:
        """Convert seconds to datetime64 or timedelta64.

        NumPy has no time zones, so zoned dates become a `backend` series or `datetime` objects;
        or pandas timestamps, if they have nanoseconds and pandas is in use.
        """
        times, zone = self._decode_naive(seconds), self.tzinfo
        if not zone or (backend and times.ndim == 1):
            return self.decode_series(seconds, backend).to_native() if zone else times[()]
        pandas = nw.dependencies.get_pandas() if self.unit == "ns" else None

        def localize(time: np.datetime64) -> Any:
            if np.isnat(time):
                return None
            naive = pandas.Timestamp(time) if pandas else time.astype("M8[us]").item()
            return naive.replace(tzinfo=datetime.UTC).astimezone(zone)

        return np.fromiter(map(localize, times.flat), object).reshape(times.shape)[()]

    def decode_series(self, seconds: np.ndarray, backend: Any) -> nw.Series:
        """Convert seconds of shape (n,) to a series of the data frame library `backend`."""
        series = nw.Series.from_numpy("", self._decode_naive(seconds), backend=backend)
        if self.zone:
            return series.dt.replace_time_zone("UTC").dt.convert_time_zone(self.zone)
        return series

    def decode_traced(self, seconds: Array) -> Array:
        return self.to_utc(seconds) + float(self.epoch)

    def _decode_naive(self, seconds: np.ndarray) -> np.ndarray:
        """Convert seconds to datetime64 in UTC, or timedelta64, with resolution `unit`."""
        rate = get_ticks_per_second(self.unit)
        ticks, is_valid = add_epoch(self.to_utc(seconds) * rate, self.epoch * rate, np.int64)
        times = ticks.view(f"{'M' if self.is_date else 'm'}8[{self.unit}]")
        return np.where(is_valid, times, np.array("NaT", times.dtype))


@dataclasses.dataclass(frozen=True)
class IntegerType:
    """A column of integers that float64 would round, encoded as offsets from `epoch`."""

    epoch: int

    @classmethod
    def infer(cls, values: Any) -> Self | None:
        """Infer the type of a series or an (n,) array, or return None if it needs no epoch."""
        if isinstance(values, nw.Series):
            if values.dtype not in (nw.Int64, nw.UInt64, nw.Object):
                return None
            values = (values.drop_nulls() if values.null_count() else values).to_numpy()
        if values.dtype == object:
            entries = (value for value in values if not is_missing(value))
            values = np.array([x if isinstance(x, numbers.Integral) else np.nan for x in entries])
        if not isinstance(values, np.ndarray) or values.dtype.kind not in "iu":
            return None
        epoch = choose_epoch(values, MAX_EXACT_INTEGER)
        return cls(epoch) if epoch else None

    def encode(self, values: Any, description: str) -> AnyArray:
        """Convert numbers to offsets from the epoch, with NaN for missing values."""
        if isinstance(values, nw.Series):
            is_dense = values.dtype.is_numeric() and not values.null_count()
            values = values.to_numpy() if is_dense else to_object_array(values)
        if values.dtype.kind in "iu":
            return subtract_epoch(values, self.epoch)
        offsets = subtract_epoch(read_numbers(values, description), self.epoch)
        if values.dtype == object:
            for index, value in np.ndenumerate(values):
                if isinstance(value, numbers.Integral):
                    offsets[index] = int(value) - self.epoch
        return offsets

    def decode(self, offsets: np.ndarray, backend: Any = None) -> Any:
        """Round to 64-bit integers. If any value is NaN or out of range, give an object array."""
        dtype = np.int64 if self.epoch < 2**63 else np.uint64
        integers, is_valid = add_epoch(offsets, self.epoch, dtype)
        if is_valid.all():
            return integers[()]
        return np.where(is_valid, integers.astype(object), offsets + float(self.epoch))[()]

    def decode_series(self, offsets: np.ndarray, backend: Any) -> nw.Series:
        """Convert offsets of shape (n,) to a series of the data frame library `backend`."""
        integers = self.decode(offsets)
        if integers.dtype == object and not backend.is_pandas_like():
            integers = [value if isinstance(value, int) else None for value in integers]
        return nw.new_series("", integers, backend=backend)

    def decode_traced(self, offsets: Array) -> Array:
        return offsets + float(self.epoch)


@dataclasses.dataclass(frozen=True)
class CategoricalType:
    """A column of labels, each encoded as its index in `labels`."""

    labels: tuple[Hashable, ...]
    ordered: bool = False
    # Whether the column had a categorical dtype, as opposed to strings or booleans.
    declared: bool = False

    @classmethod
    def infer(cls, series: Any, description: str) -> Self | None:
        """Infer the categorical type of a series or an array, or return None if it has none."""
        if not isinstance(series, nw.Series):
            if series.dtype.kind not in "bUO":
                return None
            labels = [label for label in series.tolist() if not is_missing(label)]
            return cls._from_labels(list(dict.fromkeys(labels)), False, description)
        if series.dtype == nw.Boolean:
            return cls((False, True))
        declared = series.dtype in (nw.Categorical, nw.Enum)
        if not declared and series.dtype not in (nw.String, nw.Object):
            return None
        # polars shares the labels of unordered categories between columns.
        if series.dtype == nw.Enum or (declared and not series.implementation.is_polars()):
            labels = series.cat.get_categories().to_list()
            return cls(tuple(labels) or (None,), nw.is_ordered_categorical(series), True)
        return cls._from_labels(series.drop_nulls().unique().to_list(), declared, description)

    @classmethod
    def _from_labels(
        cls, unique_labels: list[Any], declared: bool, description: str
    ) -> Self | None:
        if unique_labels and all(isinstance(label, bool | np.bool_) for label in unique_labels):
            return cls((False, True))
        if not declared and not any(isinstance(label, str) for label in unique_labels):
            return None
        if not declared:
            _reject_numeric_strings(unique_labels, description)
        return cls(tuple(sorted(unique_labels, key=str)) or (None,), False, declared)

    def encode(self, values: Any, description: str) -> AnyArray:
        """Convert labels to float codes, with NaN for missing values."""
        if not isinstance(values, nw.Series) and values.dtype.kind in "biuf":
            return self._encode_numbers(values, description)
        values = to_object_array(values) if isinstance(values, nw.Series) else values
        codes = {label: k for k, label in enumerate(self.labels) if label is not None}
        try:
            encoded = [
                codes[x] if x in codes or not is_missing(x) else np.nan
                for x in values.reshape(-1).tolist()
            ]
        except KeyError as error:
            raise self._make_unknown_label_error(error.args[0], description) from None
        return np.array(encoded, np.float64).reshape(values.shape)

    def _get_numbers(self, dtype: np.dtype) -> np.ndarray:
        """Return the number of `dtype` that stands for each label.

        That is the label itself, if the labels are numbers that stay distinct in `dtype`.
        Otherwise it is the label's index.
        """
        if all(isinstance(label, numbers.Real) for label in self.labels):
            with np.errstate(over="ignore"):
                labels = np.array(self.labels)
                labels = labels.astype(dtype) if dtype.kind == "f" else labels
            if len(np.unique(labels)) == len(labels):
                return labels
        return np.arange(len(self.labels), dtype=dtype)

    def _encode_numbers(self, values: AnyArray, description: str) -> AnyArray:
        """Invert `_get_numbers`. Unknown values raise, or become NaN when traced."""
        values = values if is_traced(values) else np.asarray(values)
        xp = get_namespace(values)
        values = values.astype(np.int32) if values.dtype == bool else values
        valid_values = self._get_numbers(values.dtype)
        valid_values = valid_values.astype(np.int32) if valid_values.dtype == bool else valid_values
        order = np.argsort(valid_values)
        sorted_index = xp.minimum(
            xp.searchsorted(valid_values[order], values), len(valid_values) - 1
        )
        is_valid = xp.asarray(valid_values[order])[sorted_index] == values
        if xp is np and (~is_valid & (values == values)).any():
            unknown = values[~is_valid & (values == values)].flat[0].item()
            raise self._make_unknown_label_error(
                int(unknown) if float(unknown).is_integer() else unknown, description
            )
        return xp.where(is_valid, xp.asarray(order, get_float_dtype())[sorted_index], np.nan)

    def _make_unknown_label_error(self, label: Any, description: str) -> ValueError:
        preview = ", ".join(map(repr, self.labels[:8])) + (", ..." if len(self.labels) > 8 else "")
        return ValueError(
            f"{label!r} in {description} is not a category of the data, which has {preview}"
        )

    def decode(self, codes: np.ndarray, backend: Any = None) -> Any:
        """Convert float codes to an array of labels, with None for NaN."""
        is_text = any(not isinstance(label, numbers.Real) for label in self.labels)
        table = np.fromiter(self.labels, object) if is_text else np.array(self.labels)
        if np.isnan(codes).any():
            table = np.fromiter([*self.labels, None], object)
        return table[np.nan_to_num(np.round(codes), nan=-1).astype(int)]

    def decode_series(self, codes: np.ndarray, backend: Any) -> nw.Series:
        """Convert codes of shape (n,) to a series of the data frame library `backend`."""
        if self.declared and backend.is_pyarrow():
            pyarrow, is_null = backend.to_native_namespace(), np.isnan(codes)
            indices = pyarrow.array(np.round(np.nan_to_num(codes)).astype(np.int32), mask=is_null)
            array = pyarrow.DictionaryArray.from_arrays(indices, self.labels, ordered=self.ordered)
            return nw.from_native(pyarrow.chunked_array([array]), series_only=True)
        series = nw.new_series("", self.decode(codes).tolist(), backend=backend)
        if not self.declared:
            return series
        if not series.implementation.is_pandas_like():
            return series.cast(nw.Enum(self.labels) if self.ordered else nw.Categorical)  # type: ignore[arg-type]
        native = series.to_native().astype("category").cat.set_categories(self.labels, self.ordered)
        return nw.from_native(native, series_only=True)

    def decode_traced(self, codes: Array) -> Array:
        indices = jnp.round(jnp.nan_to_num(codes)).astype(jnp.int32)
        labels = jnp.asarray(self._get_numbers(codes.dtype))[indices]
        return jnp.where(jnp.isnan(codes), codes, labels)


type ColumnType = TemporalType | IntegerType | CategoricalType | None


def _reject_numeric_strings(labels: list[Any], description: str) -> None:
    """Raise if most labels parse as numbers, and those are fractional or numerous."""

    def is_numeric(label: Any) -> bool:
        try:
            return bool(np.isfinite(float(str(label).replace(",", ""))))
        except ValueError:
            return False

    numeric_labels = [str(label) for label in labels if is_numeric(label)]
    has_fractions = any("." in text for text in numeric_labels)
    if 2 * len(numeric_labels) > len(labels) and (
        has_fractions or len(numeric_labels) > _MAX_NUMERIC_LABELS
    ):
        raise ValueError(
            f"{description} holds numbers as strings, such as {numeric_labels[0]!r}; "
            "convert it to numbers, or to a categorical type if they are labels"
        )
