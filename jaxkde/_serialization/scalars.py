"""Encode column names, labels and other scalars as JSON.

A value that JSON lacks becomes `{"scalar": [stored type name, *arguments]}`.
"""

import datetime
import decimal
import importlib
import math
import sys
import zoneinfo
from collections.abc import Callable
from typing import Any

import numpy as np


def encode_scalar(value: Any) -> Any:
    """Encode `value` as JSON types. Raise `TypeError` if its type is not supported."""
    is_finite_float = type(value) is float and math.isfinite(value)
    if value is None or type(value) in (bool, int, str) or is_finite_float:
        return value
    return {"scalar": [encode_scalar(part) for part in _decompose_scalar(value)]}


def decode_scalar(encoded: Any) -> Any:
    """Invert `encode_scalar`."""
    if not isinstance(encoded, dict):
        return encoded
    name, *arguments = map(decode_scalar, encoded["scalar"])
    return _DECODERS[name](*arguments)


def _decompose_scalar(value: Any) -> tuple[Any, ...]:
    """Return a key of `_DECODERS`, and the arguments from which it constructs `value`."""
    # Exact types are compared, since a subclass such as an enum would not round-trip.
    cls = type(value)
    if cls in (float, complex, decimal.Decimal):
        return cls.__name__.lower(), str(value)
    if cls is bytes:
        return "bytes", value.hex()
    if cls is datetime.date:
        return "date", value.isoformat()
    if cls in (datetime.datetime, datetime.time):
        return cls.__name__, value.replace(tzinfo=None).isoformat(), value.tzinfo, value.fold
    if cls is datetime.timedelta:
        return "timedelta", value.days, value.seconds, value.microseconds
    if isinstance(value, zoneinfo.ZoneInfo) and value.key:
        return "zone", value.key
    if isinstance(value, datetime.tzinfo) and value.utcoffset(None) is not None:
        return "fixed_zone", value.utcoffset(None)
    if isinstance(value, np.datetime64 | np.timedelta64):
        return "numpy_time", value.dtype.name, int(value.astype(np.int64))
    if isinstance(value, np.inexact):
        return "numpy", value.dtype.name, str(value)
    if isinstance(value, np.bool_ | np.integer | np.character):
        return "numpy", np.dtype(cls).name, value.item()
    if pandas := sys.modules.get("pandas"):
        if value is pandas.NA or value is pandas.NaT:
            return ("pandas_na" if value is pandas.NA else "pandas_nat",)
        if cls is pandas.Timestamp:
            return "pandas_timestamp", value.asm8, value.tzinfo
        if cls is pandas.Timedelta:
            return "pandas_timedelta", value.asm8
        if cls is pandas.Interval:
            return "pandas_interval", value.left, value.right, value.closed
        if cls is pandas.Period:
            return "pandas_period", value.ordinal, value.freqstr
    raise TypeError(
        f"{value!r} has the unsupported type {cls.__qualname__}. Column names and labels must be "
        "strings, numbers, None, dates, times, durations, pandas intervals or tuples of these, "
        "and engines must be built in; pickle can store other types"
    )


def _import_pandas() -> Any:
    return importlib.import_module("pandas")


def _decode_timestamp(time: np.datetime64, zone: datetime.tzinfo | None) -> Any:
    timestamp = _import_pandas().Timestamp(time)
    return timestamp if zone is None else timestamp.tz_localize("UTC").tz_convert(zone)


def _make_time_decoder(cls: Any) -> Callable[..., Any]:
    return lambda text, zone, fold: cls.fromisoformat(text).replace(tzinfo=zone, fold=fold)


_DECODERS: dict[str, Callable[..., Any]] = {
    "float": float,
    "complex": complex,
    "decimal": decimal.Decimal,
    "bytes": bytes.fromhex,
    "date": datetime.date.fromisoformat,
    "datetime": _make_time_decoder(datetime.datetime),
    "time": _make_time_decoder(datetime.time),
    "timedelta": datetime.timedelta,
    "zone": zoneinfo.ZoneInfo,
    "fixed_zone": datetime.timezone,
    "numpy_time": lambda dtype, ticks: np.int64(ticks).view(dtype),
    "numpy": lambda dtype, value: np.dtype(dtype).type(value),
    "pandas_na": lambda: _import_pandas().NA,
    "pandas_nat": lambda: _import_pandas().NaT,
    "pandas_timestamp": _decode_timestamp,
    "pandas_timedelta": lambda duration: _import_pandas().Timedelta(duration),
    "pandas_interval": lambda *arguments: _import_pandas().Interval(*arguments),
    "pandas_period": lambda ordinal, freq: _import_pandas().Period(ordinal=ordinal, freq=freq),
}
