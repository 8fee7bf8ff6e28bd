"""Convert dates and durations of any library to NumPy times and to seconds."""

import datetime
import re
import zoneinfo
from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np

from jaxkde._core.containers import get_zone_name, is_missing, to_table
from jaxkde._inputs.epochs import subtract_epoch

SECONDS_PER_DAY = 86400
_SUBSECOND_UNITS = ("ms", "us", "ns", "ps", "fs", "as")


def get_ticks_per_second(unit: str) -> int:
    return 1000 ** (_SUBSECOND_UNITS.index(unit) + 1) if unit in _SUBSECOND_UNITS else 1


def to_seconds(times: np.ndarray, epoch: int = 0) -> np.ndarray:
    """Convert timedelta64, or datetime64 counted from 1970, to seconds after `epoch` seconds."""
    unit = np.datetime_data(times.dtype)[0]
    unit = unit if unit in _SUBSECOND_UNITS else "s"
    ticks = times.astype(f"{times.dtype.kind}8[{unit}]", copy=False).view(np.int64)
    rate = get_ticks_per_second(unit)
    return np.where(np.isnat(times), np.nan, subtract_epoch(ticks, epoch * rate) / rate)


def read_time(value: Any) -> tuple[Any, str | None]:
    """Convert a scalar to a NumPy time in UTC, or to None if it is no time; and name its zone."""
    if isinstance(value, getattr(nw.dependencies.get_pandas(), "Period", ())):
        value = value.start_time  # type: ignore[union-attr]
    if isinstance(value, np.datetime64 | np.timedelta64):
        return value, None
    if not isinstance(value, datetime.date | datetime.timedelta) or is_missing(value):
        return None, None
    zone = getattr(value, "tzinfo", None)
    if hasattr(value, "asm8"):
        # pandas scalars have nanoseconds, which the conversions below would drop.
        time = value.asm8
    elif isinstance(value, datetime.timedelta):
        time = np.timedelta64(value, "us")
    else:
        naive = value.astimezone(datetime.UTC).replace(tzinfo=None) if zone else value  # type: ignore[attr-defined]
        time = np.datetime64(naive, "us")
    return time, zone and get_zone_name(zone)


def parse_date(text: str) -> tuple[Any, str | None]:
    """Like `read_time` for an ISO string, with up to nine decimals in its seconds."""
    time, zone = read_time(datetime.datetime.fromisoformat(text))
    # `fromisoformat` keeps six decimals.
    if digits := re.search(r"[.,]\d{6}(\d{1,3})", text):
        time += np.timedelta64(int(digits[1].ljust(3, "0")), "ns")
    return time, zone


def read_time_series(series: nw.Series) -> tuple[np.ndarray, str | None]:
    """Like `read_time` for a series of dates or durations."""
    zone = getattr(series.dtype, "time_zone", None)
    if zone:
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    return (series.cast(nw.Datetime("us")) if series.dtype == nw.Date else series).to_numpy(), zone


def parse_zone(name: str) -> datetime.tzinfo:
    """Convert an IANA name, or a fixed offset such as "UTC+01:00" or "+01:00", to a time zone."""
    offset = name.removeprefix("UTC")
    if offset[:1] in ("+", "-"):
        return datetime.datetime.strptime(offset, "%z").tzinfo  # type: ignore[return-value]
    return zoneinfo.ZoneInfo(name)


def convert_durations_to_seconds(values: Any) -> Any:
    """Replace each duration in nested scalars, arrays and series with its length in seconds."""

    def convert(value: Any) -> Any:
        table = to_table(value)
        if isinstance(table, nw.Series) and table.dtype in (nw.Duration, nw.Object):
            value = table.to_numpy()
        if isinstance(value, np.ndarray) and value.dtype == object:
            return convert_durations_to_seconds(value.tolist())
        time = value if isinstance(value, np.ndarray) else read_time(value)[0]
        is_duration = time is not None and time.dtype.kind == "m"
        return to_seconds(np.asarray(time)) if is_duration else value

    return jax.tree.map(convert, values)
