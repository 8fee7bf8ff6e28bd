"""Labelled input, column types, 64-bit precision, far values in histograms, and the row limit."""

import datetime as dt

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from dateutil import tz
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxkde as jk

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(30, 3)) @ [[1, 3, 0], [0, 5, 20], [0, 0, 40]]
FRAME = pd.DataFrame(ROWS, columns=["a", "b", "c"])
PERMUTED = FRAME[["b", "c", "a"]]
WIDTHS = {"a": 0.5, "b": 2.0, "c": 9.0}
OFFSETS = np.array([0, 30, 70, 120])
BASE = 1_700_000_000_123_456_789
DATES = np.datetime64("2024-03-01", "us") + OFFSETS * np.timedelta64(1, "s")
NORMALS = RNG.normal(size=1000)


def compute_pdf(queries, data=OFFSETS, h=40):
    return stats.norm.pdf(np.asarray(queries)[..., None], data, h).mean(axis=-1)


@pytest.mark.parametrize(
    "make_covariance",
    [
        PERMUTED.cov,
        lambda: PERMUTED.cov().iloc[::-1],
        lambda: pl.from_pandas(PERMUTED.cov()),
    ],
)
def test_labelled_covariance_is_matched_by_name(make_covariance):
    model = jk.kde(FRAME, jk.Bandwidth.from_covariance(make_covariance()))
    assert_allclose(model.bandwidth.scale, np.linalg.cholesky(FRAME.cov()), rtol=1e-5, atol=1e-6)


def test_labelled_bandwidth_is_matched_under_jit_and_after_saving(tmp_path):
    jk.save(tmp_path / "h.npz", jk.Bandwidth.from_covariance(PERMUTED.cov()))
    model = jax.jit(jk.KDE.with_bandwidth)(jk.kde(FRAME, 1.0), jk.load(tmp_path / "h.npz"))
    assert_allclose(model.bandwidth.covariance, FRAME.cov(), rtol=1e-4)


def test_labelled_scales_are_matched_by_name():
    scale = pd.DataFrame(
        np.tril(np.arange(1.0, 10).reshape(3, 3)), PERMUTED.columns, PERMUTED.columns
    )
    model = jk.kde(FRAME, jk.Bandwidth.from_scale(scale))
    assert_array_equal(model.bandwidth.scale, scale.loc[FRAME.columns, FRAME.columns])
    deviations = PERMUTED.std()
    for bandwidth in (
        deviations,
        jk.Bandwidth.from_scale(deviations),
        jk.Bandwidth.from_covariance(PERMUTED.var()),
    ):
        assert_allclose(jk.kde(FRAME, bandwidth).bandwidth.h, FRAME.std(), rtol=1e-6)


def test_scanned_bandwidths_are_matched_by_name():
    model, widths = jk.kde(FRAME, 1.0), pd.DataFrame([WIDTHS, FRAME.std().to_dict()])
    expected, permuted = jk.scan_bandwidth(model, widths.to_numpy()), widths[["c", "a", "b"]]
    for bandwidths in (
        permuted,
        pl.from_pandas(permuted),
        permuted.to_dict("list"),
        permuted.to_dict("records"),
        [row for _, row in permuted.iterrows()],
    ):
        assert_allclose(jk.scan_bandwidth(model, bandwidths), expected, rtol=1e-6)


def test_series_query_is_matched_by_name():
    model = jk.kde(FRAME, WIDTHS)
    expected = stats.norm.pdf(ROWS[0], ROWS, list(WIDTHS.values())).prod(axis=1).mean()
    for query in (PERMUTED.iloc[0], PERMUTED.assign(id="x").iloc[0], pd.Series(ROWS[0])):
        assert_allclose(model.pdf(query), expected, rtol=1e-5)


def test_records_are_matched_by_name():
    model, rows = jk.kde(FRAME, WIDTHS), PERMUTED[:3]
    for records in (rows.to_dict("records"), list(rows.itertuples()), list(rows.iloc)):
        assert_allclose(model.pdf(records), model.pdf(ROWS[:3]), rtol=1e-6)
        assert_allclose(model.pdf(records[0]), model.pdf(ROWS[0]), rtol=1e-6)


def test_integer_column_names_are_matched_by_name():
    frame = pd.DataFrame(ROWS)
    model = jk.kde(frame[[2, 0]], [9, 0.5])
    assert_allclose(model.pdf(frame), model.pdf(ROWS[:, [2, 0]]), rtol=1e-6)
    with pytest.raises(ValueError, match=r"lacks the columns \[2\]"):
        model.pdf(frame[[0, 1]])


def test_labelled_ranges_are_matched_by_name():
    model, extremes = jk.kde(FRAME, WIDTHS), PERMUTED.agg(["min", "max"])
    expected = np.stack([ROWS.min(axis=0), ROWS.max(axis=0)], axis=1)
    pairs = pd.Series({name: tuple(extremes[name]) for name in extremes})
    for limits in (extremes, extremes.T, pairs, pl.from_pandas(extremes)):
        assert_allclose(model.grid(2, limits)[0], expected, rtol=1e-6)
    (axis,), _ = jk.kde(FRAME["a"], 1.0).grid(2, FRAME["a"].agg(["min", "max"]))
    assert_allclose(axis, expected[0], rtol=1e-6)
    periodic = jk.kde(FRAME[["a", "b"]], 1.0, periods=pd.Series({"b": 7, "a": None}))
    assert_allclose(periodic.data, np.column_stack([ROWS[:, 0], ROWS[:, 1] % 7]), atol=1e-5)


MISSPELT = pd.Series({"a": 1.0, "B": 2.0, "c": 3.0})


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.pdf(MISSPELT),
        lambda model: model.with_bandwidth(MISSPELT),
        lambda model: model.with_bandwidth(jk.Bandwidth.from_scale(MISSPELT)),
        lambda model: jk.scan_bandwidth(model, MISSPELT.to_frame().T),
        lambda model: model.grid(2, MISSPELT.map(lambda end: (0, end))),
        lambda model: jk.kde(FRAME, 1.0, bounds=MISSPELT.map(lambda end: (-999, None))),
        lambda model: jk.kde(FRAME, 1.0, periods=MISSPELT),
        lambda model: jk.kernel_sum(MISSPELT, FRAME, 1.0),
        lambda model: jk.Bandwidth.from_covariance(FRAME.cov().rename(index={"b": "B"})),
    ],
)
def test_misspelt_label_raises(call):
    with pytest.raises(ValueError, match="'B'"):
        call(jk.kde(FRAME, WIDTHS))


COLUMN = FRAME["a"]
REVERSED, LABELS = COLUMN.abs()[::-1], pd.Series(np.arange(30))


@pytest.mark.parametrize(
    "call",
    [
        lambda: jk.kde({"a": COLUMN, "b": REVERSED}, 1.0),
        lambda: jk.kde({"a": COLUMN}, 1.0, weights=REVERSED),
        lambda: jk.kde(FRAME, 1.0).pdf({"a": COLUMN, "b": REVERSED, "c": 0}),
        lambda: jk.regression(ROWS, COLUMN, 1.0, weights=REVERSED),
        lambda: jk.histogram(COLUMN, weights=REVERSED),
        lambda: jk.kernel_sum(0, COLUMN, 1.0, values=REVERSED),
        lambda: jk.kernel_sum(0, ROWS[:, 0], 1.0, values=FRAME, weights=REVERSED),
        lambda: jk.kernel_sum(COLUMN, COLUMN, 1.0, labels=(LABELS, LABELS[::-1])),
        lambda: jk.kernel_sum(COLUMN, COLUMN, 1.0, labels=(LABELS[::-1], LABELS)),
        lambda: jk.kernel_sum(None, COLUMN, 1.0, labels=(LABELS[::-1], LABELS)),
    ],
)
def test_different_indexes_raise(call):
    with pytest.raises(ValueError, match="different pandas indexes"):
        call()


@pytest.mark.parametrize("values", [DATES, DATES - DATES[0], OFFSETS, BASE + OFFSETS])
def test_mask_is_applied(values):
    masked = np.ma.array(values, mask=[0, 0, 1, 0])
    with pytest.raises(ValueError, match="missing"):
        jk.kde(masked, 40)
    expected = np.where(masked.mask, np.nan, compute_pdf(OFFSETS, OFFSETS[[0, 1, 3]]))
    assert_allclose(jk.kde(masked, 40, nan_policy="omit").pdf(masked), expected, rtol=1e-5)


def test_arrow_dictionary_keeps_its_order():
    levels, codes = ["S", "M", "L", "XL"], [2, 0, 0, 1, 0]
    array = pa.DictionaryArray.from_arrays(codes, levels, ordered=True)
    expected = jk.ordinal(np.bincount(codes, minlength=4), 0.3).pmf
    for data in (array, pd.Series(array, dtype=pd.ArrowDtype(array.type))):
        assert_allclose(jk.kde(data, 0.3).pdf(levels), expected, rtol=1e-5)
    table = pa.table({"size": array, "x": np.arange(5.0)})
    assert jk.kde(table, 0.3).data["size"].to_pylist() == array.to_pylist()
    assert jk.kde(table, 0.3).data["size"].type.ordered


@pytest.mark.parametrize(
    "labels",
    [
        pd.interval_range(0, 3),
        pd.CategoricalIndex(pd.interval_range(0, 3), ordered=False),
        pd.CategoricalIndex(["S", "M", "L"], ["S", "M", "L"], ordered=True),
        pd.period_range("2024-01", periods=3, freq="M"),
        pd.date_range("2024-01-01", periods=3),
    ],
)
def test_ordinal_rejects_unsorted_levels(labels):
    counts = pd.Series([1, 5, 2], labels)
    assert_allclose(jk.ordinal(counts, 0).pmf, counts / 8)
    with pytest.raises(ValueError, match="increasing order"):
        jk.ordinal(counts.sort_values())


@pytest.mark.slow_cases("labels[12]")
@pytest.mark.parametrize("labels", [[1, 2, 3], [0.3, 0.1, -7.5], [20240101, 20240102, 20240103]])
def test_numeric_labels_round_trip_under_jit(labels):
    column = pd.Categorical(np.repeat(labels, [5, 10, 15]), labels)
    model = jk.kde(pd.DataFrame({"x": ROWS[:, 0], "label": column}), [0.5, 0.1])
    expected = model.logpdf(model.sample(KEY, 6))
    draws, actual = jax.jit(lambda m: (x := m.sample(KEY, 6), m.logpdf(x)))(model)
    assert_allclose(actual, expected, rtol=1e-4)
    assert_allclose(model.logpdf(draws), expected, rtol=1e-4)


@pytest.mark.parametrize(
    "zone",
    [
        dt.timezone(dt.timedelta(hours=-3, minutes=-30)),
        tz.gettz("Europe/Berlin"),
        tz.tzoffset(None, 7200),
        tz.tzutc(),
    ],
    ids=str,
)
def test_any_time_zone_is_preserved(zone, tmp_path):
    dates = pd.Series(DATES).dt.tz_localize("UTC").dt.tz_convert(zone)
    for data in (dates, pd.DatetimeIndex(dates), list(dates.dt.to_pydatetime())):
        jk.save(tmp_path / "model.npz", jk.kde(data, 40))
        model = jk.load(tmp_path / "model.npz")
        assert_allclose(model.pdf(dates), compute_pdf(OFFSETS), rtol=1e-5)
        assert [date.isoformat() for date in model.data] == [date.isoformat() for date in dates]
    assert jk.kde(dates, 40).sample(KEY).utcoffset() == dates[0].utcoffset()


def test_period_and_sparse_columns_match_dense_ones():
    periods = pd.Series(DATES).dt.to_period("s")
    for data in (periods, pd.PeriodIndex(periods), pd.Series(OFFSETS, dtype="Sparse[int]")):
        assert_allclose(jk.kde(data, 40).pdf(data), compute_pdf(OFFSETS), rtol=1e-5)
    assert_allclose(jk.kde(periods, 40).pdf(periods[1]), compute_pdf(30), rtol=1e-5)
    frame = pd.DataFrame({"t": periods, "x": pd.arrays.SparseArray(np.zeros(4), fill_value=0)})
    dtypes = list(frame.dtypes)
    assert_allclose(
        jk.kde(frame, [40, 1]).pdf(frame), compute_pdf(OFFSETS) * stats.norm.pdf(0), 1e-5
    )
    assert list(frame.dtypes) == dtypes


def test_dict_of_columns_matches_frame():
    columns = {"t": DATES, "colour": ["red", "blue", "red", "red"], "x": pl.Series(OFFSETS)}
    frame, h = pd.DataFrame(columns | {"x": OFFSETS}), [40, 0.1, 30]
    model = jk.kde(columns, h)
    assert_allclose(model.pdf(frame), jk.kde(frame, h).pdf(frame), rtol=1e-6)
    for name, column in columns.items():
        assert_array_equal(model.data[name], column)
    traced = jax.jit(lambda x: jk.kde({"x": x}, 40).pdf({"x": 30}))(OFFSETS)
    assert_allclose(traced, compute_pdf(30), rtol=1e-5)
    with pytest.raises(ValueError, match="shape"):
        jk.kde({"a": [1, 2], "b": [1, 2, 3]}, 1.0)


@pytest.mark.parametrize(
    "data", [OFFSETS, BASE + OFFSETS, DATES, pd.Series(list("abab"))], ids=lambda x: str(x.dtype)
)
def test_pandas_na_in_a_query_gives_nan(data):
    model = jk.kde(data, 0.3)
    assert np.isnan(model.pdf(pd.NA))
    for query in ([data[0], pd.NA], [data[0], pd.NaT], pd.Series([data[0], pd.NA], dtype=object)):
        assert_allclose(model.pdf(query), [model.pdf(data[0]), np.nan], rtol=1e-6)


def test_histogram_of_dates_matches_seconds():
    model = jk.histogram(pd.Series(DATES), dt.timedelta(minutes=1), origin="2024-03-01")
    assert_array_equal(model.edges, DATES[0] + np.arange(4) * np.timedelta64(1, "m"))
    assert_allclose(model.pdf(DATES), np.array([2, 2, 1, 1]) / 240, rtol=1e-6)
    assert_allclose(model.cdf(model.edges), [0, 0.5, 0.75, 1], atol=1e-6)
    assert (model.pdf(model.sample(KEY, 9)) > 0).all()
    assert_allclose(jk.histogram(DATES).heights, jk.histogram(OFFSETS).heights, rtol=1e-5)


# Each function converts integer nanoseconds to a container, and is paired with its unit.
NANOSECOND_CONTAINERS = {
    "int64": (np.asarray, 1),
    "uint64": (lambda x: x.astype(np.uint64), 1),
    "list": (np.ndarray.tolist, 1),
    "nullable": (lambda x: pd.Series(x, dtype="Int64"), 1),
    "polars": (pl.Series, 1),
    "datetime64": (lambda x: x.view("M8[ns]"), 1e-9),
    "timedelta64": (lambda x: x.view("m8[ns]"), 1e-9),
    "timestamps": (lambda x: list(pd.to_datetime(x)), 1e-9),
    "zoned": (lambda x: pd.Series(pd.to_datetime(x, utc=True)), 1e-9),
}


@pytest.mark.parametrize("name", NANOSECOND_CONTAINERS)
def test_nanoseconds_keep_their_differences(name):
    convert, unit = NANOSECOND_CONTAINERS[name]
    data, queries = convert(BASE + OFFSETS), np.array([-11, 30, 99])
    model = jk.kde(data, 40 * unit)
    assert_allclose(model.pdf(convert(BASE + queries)) * unit, compute_pdf(queries), rtol=1e-5)
    assert_allclose(model.pdf(data[1]) * unit, compute_pdf(30), rtol=1e-5)
    assert list(model.data) == list(data)
    (axis,), _ = model.grid(4, (data[0], data[3]))
    assert list(axis) == list(convert(BASE + np.array([0, 40, 80, 120])))
    assert_allclose(model.cdf(model.quantile(0.3)), 0.3, atol=0.004)
    assert_allclose(jk.kde(data).bandwidth.h, jk.kde(OFFSETS).bandwidth.h * unit, rtol=1e-4)
    histogram = jk.histogram(data, 50 * unit, origin=data[0])
    assert list(histogram.edges) == list(convert(BASE + np.array([0, 50, 100, 150])))
    assert_allclose(histogram.heights * unit, np.array([2, 1, 1]) / 200, rtol=1e-6)
    sums = jk.kernel_sum(data[1], data, 40 * unit)
    assert_allclose(sums.value * unit, [compute_pdf(30)], rtol=1e-5)


def test_nanosecond_bounds_strings_and_saved_models(tmp_path):
    dates = (BASE + OFFSETS).view("M8[ns]")
    jk.save(tmp_path / "model.npz", jk.kde(dates, 40e-9, bounds=(str(dates[0]), None)))
    model = jk.load(tmp_path / "model.npz")
    expected = jk.kde(OFFSETS, 40, bounds=(0, None)).pdf([-1, 0, 1])
    queries = [str(dates[0] + np.timedelta64(k, "ns")) for k in (-1, 0, 1)]
    assert_allclose(model.pdf(queries) * 1e-9, expected, rtol=1e-4)
    assert_allclose(jax.jit(lambda m: m.pdf(queries))(model) * 1e-9, expected, rtol=1e-4)


@pytest.mark.parametrize("name", ["int64", "datetime64"])
def test_periodic_nanoseconds_keep_their_phase(name):
    convert, unit = NANOSECOND_CONTAINERS[name]
    ticks = BASE + OFFSETS + 1000 * np.array([0, 7, 10**6, 10**9])
    model = jk.kde(convert(ticks), 40 * unit, periods=1000 if unit == 1 else 1e-6)
    for queries in (ticks, ticks % 1000):
        assert_allclose(model.pdf(convert(queries)) * unit, compute_pdf(OFFSETS), rtol=1e-4)
    assert_allclose(np.asarray(model.data).astype(float), ticks % 1000, atol=1e-3)


def test_large_integers_beside_floats_keep_their_differences():
    rows = [[BASE + int(offset), 0.5] for offset in OFFSETS]
    expected = compute_pdf(OFFSETS) * stats.norm.pdf(0)
    for data in (rows, pd.DataFrame(rows, columns=["t", "x"])):
        model = jk.kde(data, [40, 1])
        assert_allclose(model.pdf(rows), expected, rtol=1e-5)
        assert_allclose(model.pdf(model.data), expected, rtol=1e-5)


@pytest.mark.slow
def test_ise_accounts_for_the_epoch():
    dates = np.datetime64(1_700_000_000, "s") + OFFSETS * np.timedelta64(10**9, "ns")
    mixtures = [jk.theory.NormalMixture([1], [mean], [50]) for mean in (1.7e9 + 50, 50)]
    for fit in (jk.kde, jk.histogram):
        actual = jk.theory.ise(fit(dates, 40), mixtures[0])
        assert_allclose(actual, jk.theory.ise(fit(OFFSETS, 40), mixtures[1]), rtol=1e-3)


def test_numbers_stay_absolute_with_an_epoch(x64):
    model = jk.kde(np.datetime64(1_700_000_000, "s") + OFFSETS * np.timedelta64(10**9, "ns"), 40)
    assert_allclose(jax.jit(model.pdf)(1.7e9 + 30), compute_pdf(30))
    assert_allclose(jax.jit(lambda m: m.data)(model), 1.7e9 + OFFSETS, rtol=1e-15)
    assert_allclose(jax.jit(jk.kde(BASE + OFFSETS, 40).pdf)(BASE + 30), compute_pdf(30))


@pytest.mark.parametrize("h", [np.timedelta64(1500, "ns"), pd.Timedelta(1500, "ns")])
def test_bandwidth_keeps_its_nanoseconds(h):
    for bandwidth in (h, [h], {"t": h}, pd.Series({"t": h})):
        assert_allclose(jk.kde({"t": DATES}, bandwidth).bandwidth.h, [1.5e-6], rtol=1e-6)


@pytest.mark.parametrize("far_value", [1e4, 1e6, -1e12, 1e30, -1e30])
@pytest.mark.parametrize("rule", ["auto", "plugin", "lscv"])
def test_far_value_does_not_widen_the_bins(rule, far_value):
    x = np.append(NORMALS, far_value)
    model = jk.histogram(x, rule)
    assert len(model.heights) <= len(x)
    assert_allclose(model.pdf(0), stats.norm.pdf(0), rtol=0.2)
    counts, edges = np.histogram(x, np.asarray(model.edges, float))
    assert_allclose(model.heights * np.diff(edges), counts / len(x), rtol=1e-3)


@pytest.mark.parametrize("shifts", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_merged_bins_match_unmerged_ones(shifts, tmp_path):
    x, weights = np.append(NORMALS, [-900, 2000, 2000.8]), RNG.random(1003) ** 9
    weights[-3:] = 2
    options = {"origin": 0.1, "shifts": shifts, "weights": weights}
    jk.save(tmp_path / "model.npz", jk.histogram(x, **options))
    model = jk.load(tmp_path / "model.npz")
    expected = jk.histogram(x, np.float64(model.width), **options)
    assert len(model.heights) < len(expected.heights) / 20
    queries = np.concatenate([x[-40:], x[-3:] + 0.3, [50, -np.inf, np.inf, np.nan]])
    for method in (jk.Histogram.pdf, jk.Histogram.cdf):
        for actual in (method(model, queries), jax.jit(method)(model, queries)):
            assert_allclose(actual, method(expected, queries), atol=1e-4)
    draws = model.sample(KEY, 2000)
    assert stats.kstest(draws, expected.cdf).pvalue > 0.01
    assert_allclose(jax.jit(lambda m: m.sample(KEY, 2000))(model), draws, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, "M8[ns]"])
def test_row_limit_is_stated(dtype):
    rows = np.broadcast_to(np.zeros((), dtype), 2**31)
    for call in (jk.kde, jk.histogram, jk.kde([0.0], 1.0).pdf, lambda x: jk.regression(x, x)):
        with pytest.raises(ValueError, match="the limit is 2,113,929,216"):
            call(rows)
