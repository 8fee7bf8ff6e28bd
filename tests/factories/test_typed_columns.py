"""Frames with categories, booleans, strings and dates."""

import datetime as dt
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import jaxkde as jk
from tests import dense, reference
from tests.support import WEIGHTS, X1, N

RNG = np.random.default_rng(0)
COLOURS, SIZES = np.array(["blue", "green", "red"]), np.array(["S", "M", "L", "XL"])
COLOUR, SIZE, FLAG = (X1 > 1) * RNG.integers(1, 3, N), RNG.binomial(3, 0.4, N), RNG.random(N) < 0.3
H = [0.5, 0.2, 0.3, 0.1]
START = np.datetime64("2024-03-01T00:00:00", "us")
SECONDS = np.array([0, 10, 25, 45]) * np.timedelta64(1, "s")


@pytest.fixture(params=[pd, pl], ids=["pandas", "polars"])
def library(request):
    return request.param


def make_frame(library):
    size = (
        pl.Series(SIZES[SIZE]).cast(pl.Enum(SIZES))
        if library is pl
        else pd.Categorical(SIZES[SIZE], SIZES, True)
    )
    return library.DataFrame({"x": X1, "colour": COLOURS[COLOUR], "size": size, "flag": FLAG})


def compute_kernel_matrix(h):
    discrete = dense.compute_unordered_kernel(
        COLOUR, COLOUR, h[1], 3
    ) * dense.compute_ordered_kernel(SIZE, SIZE, h[2], 4)
    return (
        dense.compute_continuous_kernel(X1, X1, h[0])
        * discrete
        * dense.compute_unordered_kernel(FLAG, FLAG, h[3], 2)
    )


def test_mixed_type_pdf_matches_dense_product_kernel(library):
    data = make_frame(library)
    model = pickle.loads(pickle.dumps(jk.kde(data, H, weights=WEIGHTS)))
    expected = np.average(compute_kernel_matrix(H), 1, WEIGHTS)
    assert_allclose(model.pdf(data[["flag", "size", "x", "colour"]]), expected, rtol=1e-5)
    row = {"x": X1[0], "colour": COLOURS[COLOUR[0]], "size": SIZES[SIZE[0]], "flag": FLAG[0]}
    assert_allclose([model.pdf(row), model.pdf(list(row.values()))], expected[0], rtol=1e-5)
    codes = np.column_stack([X1, COLOUR, SIZE, FLAG])
    assert_allclose(jax.jit(jk.KDE.pdf)(model, codes), expected, rtol=1e-5)
    assert_allclose(
        jk.kde(data, [0.5, 0, 0, 0]).pdf(data), compute_kernel_matrix([0.5, 0, 0, 0]).mean(1), 1e-5
    )
    assert model.data.equals(data)


def test_joint_selection_matches_dense_mlcv_optimum():
    fit = jk.select_bandwidth(jk.kde(make_frame(pd), weights=WEIGHTS))
    bounds = [(0.01, 9), (1e-9, 2 / 3), (1e-9, 1), (1e-9, 0.5)]
    expected = optimize.minimize(
        lambda h: dense.mlcv(compute_kernel_matrix(h), WEIGHTS), H, bounds=bounds, tol=1e-12
    )
    assert fit.converged
    assert_allclose(fit.bandwidth.h, expected.x, atol=3e-3)
    assert_allclose(fit.value, expected.fun, atol=2e-5)


def test_density_integrates_to_one_and_lscv_matches_quadrature(x64):
    model = jk.kde(make_frame(pd), H)
    axes, density = model.grid(301, {"x": (-7, 10)})
    assert [list(axis) for axis in axes[1:]] == [list(COLOURS), list(SIZES), [False, True]]
    assert_allclose(dense.integrate_on_grid(density, axes[:1]).sum(), 1, rtol=1e-9)
    expected = (
        dense.integrate_on_grid(density**2, axes[:1]).sum() - 2 * np.exp(model.loo_logpdf()).mean()
    )
    assert_allclose(jk.criteria.lscv(model), expected, rtol=1e-8)


@pytest.mark.slow
def test_single_categorical_column_matches_discrete_estimators():
    model = jk.kde(make_frame(pd)["size"], "mlcv")
    expected = jk.ordinal(np.bincount(SIZE, minlength=4)).pmf
    assert_allclose(model.pdf(SIZES), expected, atol=1e-3)
    assert_allclose(model.cdf(SIZES), np.cumsum(expected), atol=1e-3)
    assert list(model.quantile([0.01, 0.5, 1])) == ["S", "M", "XL"]
    pearson = jk.categorical(np.bincount(COLOUR)).pmf
    for labels in (COLOURS, np.array([30, 10, 20])):
        assert_allclose(
            jk.kde(pd.Series(labels[COLOUR], dtype="category")).pdf(labels), pearson, 1e-5
        )


def test_samples_match_marginals_and_conditional_matches_dense_sum(library):
    data = make_frame(library)
    model = jk.kde(data, H)
    draws = model.sample(jax.random.key(0), 5000)
    assert list(draws.dtypes)[1:] == list(data.dtypes)[1:]
    for name, labels in (("colour", COLOURS), ("size", SIZES)):
        counts = [(np.asarray(draws[name]) == label).sum() for label in labels]
        probabilities = np.asarray(model.marginal(name).pdf(labels), float)
        assert stats.chisquare(counts, probabilities / probabilities.sum() * 5000).pvalue > 1e-3
    weights = dense.compute_unordered_kernel([2], COLOUR, 0.2, 3)[0]
    expected = np.average(dense.compute_continuous_kernel(X1, X1, 0.5), 1, weights)
    assert_allclose(model.conditional({"colour": "red"}).marginal("x").pdf(X1), expected, 1e-5)


@pytest.mark.parametrize("degree", [0, 1])
def test_mixed_type_regression_matches_dense_smoother(degree):
    y, data = np.sin(X1) + COLOUR + FLAG, make_frame(pl)
    weights = dense.compute_smoother_matrix(
        compute_kernel_matrix(H), (X1 - X1[:, None])[..., None], degree
    )
    assert_allclose(
        jk.regression(data, y, H, degree=degree).predict(data), weights[:, 0] @ y, atol=1e-4
    )


@pytest.mark.slow
def test_regression_smooths_out_irrelevant_category():
    wage, experience, female = reference.read_columns("wage1.csv", "lwage", "exper", "female").T
    noise = np.random.default_rng(1).choice(COLOURS, len(wage))
    data = pd.DataFrame({"experience": experience, "female": female > 0, "noise": noise})
    _, relevant, irrelevant = jk.regression(data, wage).bandwidth.h
    assert relevant < 0.05 < 0.3 < irrelevant


def test_missing_label_raises_or_is_omitted(library):
    data = library.DataFrame({"x": [0.0, 1, 2], "colour": ["red", None, "blue"]})
    with pytest.raises(ValueError, match="1 value in column 'colour' is NaN or missing"):
        jk.kde(data, 0.3)
    assert_array_equal(np.isnan(jk.kde(data, 0.3, nan_policy="omit").pdf(data)), [0, 1, 0])


@pytest.mark.parametrize(
    "make_container",
    [
        np.asarray,
        pd.Series,
        pl.Series,
        pd.DatetimeIndex,
        np.ndarray.tolist,
        lambda x: pd.Series(x.astype("M8[ns]")),
    ],
)
def test_dates_match_equivalent_seconds(make_container):
    model = jk.kde(make_container(START + SECONDS), dt.timedelta(seconds=15))
    timestamp = dt.datetime(2024, 3, 1, 0, 0, 20)
    for query in (
        timestamp,
        np.datetime64(timestamp),
        pd.Timestamp(timestamp),
        str(timestamp),
        make_container(START + 2 * SECONDS[1:2]),
    ):
        assert_allclose(model.pdf(query), stats.norm.pdf(20, [0, 10, 25, 45], 15).mean(), rtol=1e-5)
    numeric_model = jk.kde([0, 10, 25, 45], 15)
    for compute_positions in (lambda m: m.quantile(0.5), jk.KDE.modes, lambda m: m.grid(3)[0][0]):
        assert_allclose(
            (compute_positions(model) - START) / np.timedelta64(1, "s"),
            compute_positions(numeric_model),
            atol=1e-3,
        )


def test_time_zone_is_preserved_in_bounds_and_outputs(library):
    dates = library.Series(START + SECONDS)
    if library is pl:
        dates = dates.dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo")
    else:
        dates = dates.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    lower_bound = dt.datetime(2024, 3, 1, tzinfo=dt.UTC)
    model = jk.kde(dates, 15, bounds=(lower_bound, None))
    assert model.quantile(0) == lower_bound
    assert model.quantile(0).hour == 9
    assert model.sample(jax.random.key(0), 3).dtype == dates.dtype
    (axis,), density = model.grid(5)
    assert_allclose(model.pdf(axis), density, rtol=1e-4)
    with pytest.raises(ValueError, match="time zone"):
        model.pdf(START)


def test_periodic_dates_and_durations_match_equivalent_seconds():
    days = np.arange(4) * np.timedelta64(1, "D")
    expected = stats.norm.pdf(-5, [0, 10, 25, 45], 15).mean()
    model = jk.kde(START + SECONDS + days, 15, periods=dt.timedelta(days=1))
    assert_allclose(model.pdf("2030-01-01T23:59:55"), expected, rtol=1e-4)
    assert_allclose(
        jk.kde(pd.Series(SECONDS), 15).pdf(dt.timedelta(seconds=-5)), expected, rtol=1e-5
    )
    assert (
        jk.kde(pl.Series([dt.date(2024, 1, k) for k in (1, 2, 3)])).quantile(0.5).dtype.kind == "M"
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.marginal("colour").pdf(["red", "pink"]), "'pink' in column 'colour'"),
        (lambda m: m.with_bandwidth([1, 1.5, 0, 0]), "0 to 1"),
        (lambda m: m.cdf(m.data), "'colour' and column 'flag' have none"),
        (lambda m: m.modes(), "conditional"),
        (lambda m: jk.kde(m.data, bounds={"size": (0, 1)}), "categories"),
        (lambda m: jk.kde(pd.Series(X1.astype(str))), "numbers as strings"),
        (lambda m: jk.kde(START + SECONDS).pdf(17 * 10**17), "must hold dates"),
    ],
)
def test_invalid_typed_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call(jk.kde(make_frame(pd), H))
