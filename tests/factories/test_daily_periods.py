"""A period of whole days on zoned dates follows the local clock."""

import datetime as dt
import pickle
import zoneinfo

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxkde as jk
from jaxkde._inputs.local_time import get_utc_offsets
from jaxkde._serialization.state import get_state, restore_state
from tests.support import N

ZONE, DAY, WIDTH = "America/New_York", dt.timedelta(days=1), 1800.0


def draw_times(count, seed, zone=ZONE, unit="us"):
    """Draw instants from one year, with fractions of a second."""
    seconds = np.random.default_rng(seed).uniform(0, 365 * 86400, count)
    times = pd.Timestamp("2013-01-01", tz="UTC") + pd.to_timedelta(seconds, "s")
    return pd.Series(times.tz_convert(zone).as_unit(unit))


def to_clock_seconds(times):
    return (times.dt.tz_localize(None) - pd.Timestamp(0)).dt.total_seconds().to_numpy()


def compute_wrapped_pdf(rows, queries, period):
    differences = (queries[:, None] - rows + period / 2) % period - period / 2
    return stats.norm.pdf(differences, scale=WIDTH).mean(axis=1)


@pytest.mark.parametrize("zone", [ZONE, "Australia/Lord_Howe", "Africa/Casablanca", "Etc/GMT+3"])
def test_offsets_match_zoneinfo(zone):
    rng, tzinfo = np.random.default_rng(0), zoneinfo.ZoneInfo(zone)
    # Every half hour of one year includes both sides of its transitions.
    seconds = np.append(rng.integers(-(10**10), 10**11, 2000), 1356998400 + 1800 * np.arange(17520))
    readings = [dt.datetime(1970, 1, 1) + dt.timedelta(0, int(value)) for value in seconds]
    for is_local, source_zone in ((False, dt.UTC), (True, tzinfo)):
        times = [reading.replace(tzinfo=source_zone).astimezone(tzinfo) for reading in readings]
        expected = [time.utcoffset().total_seconds() for time in times]
        assert get_utc_offsets(seconds.astype(float), zone, is_local).tolist() == expected


@pytest.mark.parametrize("day_count", [1, 7])
@pytest.mark.parametrize(("zone", "unit"), [(ZONE, "us"), (ZONE, "ns"), ("Asia/Kolkata", "s")])
def test_density_follows_the_local_clock(zone, unit, day_count):
    times, queries = draw_times(N, 0, zone, unit), draw_times(6, 1, zone, unit)
    expected = compute_wrapped_pdf(*map(to_clock_seconds, (times, queries)), day_count * 86400)
    model = jk.kde(times, WIDTH, periods=day_count * 86400)
    timestamps = np.array([query.timestamp() for query in queries])
    for query in (queries, queries.dt.tz_convert("Asia/Tokyo"), list(queries), timestamps):
        assert_allclose(model.pdf(query), expected, rtol=2e-4, atol=1e-12)


def test_positions_run_from_local_midnight_to_midnight():
    times = pd.Series(pd.date_range("2013-01-01 09:00", periods=N, freq="6D", tz=ZONE))
    for data in (times, pl.from_pandas(times)):
        model = jk.kde(data, WIDTH, periods=DAY)
        (axis,), values = model.grid(25)
        assert [time.hour for time in axis] == [*range(24), 0]
        assert values.argmax() == 9
        assert {time.hour for time in model.data} == {9}
    assert_allclose(model.cdf("2020-07-01T09:00-04:00"), 0.5, atol=1e-5)


def test_range_of_dates_is_measured_on_the_local_clock():
    times, queries = draw_times(N, 0), draw_times(6, 1)
    # Only 23 hours elapse on this day.
    start, end = (pd.Timestamp(date, tz=ZONE) for date in ("2013-03-10", "2013-03-11"))
    model = jk.kde(times, WIDTH, periods=(start, end))
    expected = compute_wrapped_pdf(*map(to_clock_seconds, (times, queries)), 86400)
    assert_allclose(model.pdf(queries), expected, rtol=2e-4)
    assert model.grid(25)[0][0].iloc[[0, -1]].tolist() == [start, end]


def test_other_periods_follow_elapsed_time():
    times, queries, tidal_period = draw_times(N, 0), draw_times(6, 1), 44714
    seconds = (to_clock_seconds(series.dt.tz_convert("UTC")) for series in (times, queries))
    actual = jk.kde(times, WIDTH, periods=tidal_period).pdf(queries)
    assert_allclose(actual, compute_wrapped_pdf(*seconds, tidal_period), rtol=2e-4)


@pytest.mark.slow
def test_traced_seconds_are_instants(x64):
    times, queries = draw_times(N, 0), draw_times(6, 1)
    model = jk.kde(times, WIDTH, periods=DAY)
    actual = jax.jit(jk.KDE.pdf)(model, np.array([query.timestamp() for query in queries]))
    expected = compute_wrapped_pdf(*map(to_clock_seconds, (times, queries)), 86400)
    assert_allclose(actual, expected, rtol=1e-6)
    traced_rows = jax.jit(lambda model: model.data)(model)
    assert_allclose(traced_rows, [time.timestamp() for time in model.data], atol=1e-5)


@pytest.mark.slow
def test_regression_follows_the_local_clock():
    times = draw_times(N, 0)
    hours = times.dt.hour.to_numpy(float)
    naive = times.dt.tz_localize(None)
    expected = jk.regression(naive, hours, WIDTH, periods=DAY).predict(naive)
    assert_allclose(jk.regression(times, hours, WIDTH, periods=DAY).predict(times), expected, 1e-4)


def test_stored_models_keep_their_clock(tmp_path):
    times, queries = draw_times(N, 0, unit="s"), draw_times(6, 1)
    model = jk.kde(times, WIDTH, periods=DAY)
    jk.save(tmp_path / "model.npz", model)
    for restored in (jk.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        assert_allclose(restored.pdf(queries), model.pdf(queries))

    # A state without the field `is_local_time` holds seconds in UTC, whatever its zone.
    utc_times = times.dt.tz_convert("UTC")
    state = get_state(jk.kde(utc_times, WIDTH, periods=DAY))
    (column_type,) = state["estimator"]["schema"]["types"]
    del column_type["is_local_time"]
    column_type["zone"] = ZONE
    seconds = map(to_clock_seconds, (utc_times, queries.dt.tz_convert("UTC")))
    assert_allclose(restore_state(state).pdf(queries), compute_wrapped_pdf(*seconds, 86400), 2e-4)
