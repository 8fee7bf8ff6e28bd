"""Convert between UTC and the local clock of a time zone, in seconds since 1970."""

import bisect
import datetime
import functools

import numpy as np

from jaxkde._core.backend import AnyArray, get_namespace
from jaxkde._inputs.times import SECONDS_PER_DAY, parse_zone

# The Gregorian calendar, and with it every recurring rule of a zone, repeats after 400 years.
_CALENDAR_CYCLE = 146097 * SECONDS_PER_DAY
# The years 1800 to 2500: no zone changes its offset earlier, and all rules recur from 2100 on.
_TABLE_START, _TABLE_END = -5364662400, 16725225600
# No zone has two transitions within this many seconds that cancel each other.
_SEARCH_STEP = 3 * SECONDS_PER_DAY


def get_utc_offsets(seconds: AnyArray, zone: str, is_local: bool = False) -> AnyArray:
    """Return local time minus UTC at `seconds`, which may be traced.

    With `is_local`, `seconds` are readings of the local clock. A reading that a transition skips
    or repeats has the offset from before that transition, as in `datetime`.
    """
    xp = get_namespace(seconds)
    transitions, offsets = _find_transitions(zone)
    if not len(transitions):
        return xp.full_like(seconds, offsets[0])
    if is_local:
        larger_offsets: AnyArray = np.maximum(offsets[:-1], offsets[1:])
        transitions = transitions + larger_offsets
    with np.errstate(invalid="ignore"):
        cycle_count = xp.maximum(xp.ceil((seconds - float(_TABLE_END)) / float(_CALENDAR_CYCLE)), 0)
        seconds = seconds - cycle_count * float(_CALENDAR_CYCLE)
    return xp.asarray(offsets)[xp.searchsorted(xp.asarray(transitions), seconds, side="right")]


@functools.cache
def _find_transitions(zone: str) -> tuple[AnyArray, AnyArray]:
    """Return the k instants at which the UTC offset changes, and the k + 1 offsets around them."""
    tzinfo = parse_zone(zone)
    if (fixed_offset := tzinfo.utcoffset(None)) is not None:
        return np.zeros(0), np.array([fixed_offset.total_seconds()])
    unix_epoch = datetime.datetime(1970, 1, 1, tzinfo=tzinfo)

    def get_offset(seconds: int) -> float:
        local_time = tzinfo.fromutc(unix_epoch + datetime.timedelta(0, seconds))
        return local_time.utcoffset().total_seconds()  # type: ignore[union-attr]

    transitions: list[int] = []
    offsets = [get_offset(_TABLE_START)]
    for end in range(_TABLE_START, _TABLE_END + _SEARCH_STEP, _SEARCH_STEP):
        while get_offset(end) != offsets[-1]:
            candidates = range(max([end - _SEARCH_STEP, *transitions[-1:]]), end)
            index = bisect.bisect(candidates, False, key=lambda t: get_offset(t) != offsets[-1])
            transitions.append(candidates.start + index)
            offsets.append(get_offset(transitions[-1]))
    return np.array(transitions, np.float64), np.array(offsets)
