import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import jaxkde as jk
from jaxkde._inputs.schema import Schema
from jaxkde._inputs.validation import make_dataset
from jaxkde._selection.scale_estimates import ScaleEstimates
from tests import reference
from tests.support import Q1, WEIGHTS, X1, N, assert_finite

KEY = jax.random.key(0)
TIMES = 1.7e9 + np.array([0, 10, 25, 45.0])


def get_counts(model, n):
    return np.rint(np.asarray(model.heights, float) * float(model.width) * n).tolist()


@reference.parametrize_cases("histogram")
def test_matches_r(case, precision):
    params = case.params
    model = jk.histogram(case.data, params["h"], origin=params["origin"], shifts=params.get("m", 1))
    case.check("pdf", model.pdf(case.points), rtol=precision.pick(3e-6, 0))


def test_pdf_and_cdf_match_closed_form():
    model = jk.histogram([2, 6, 8, 11, 14, 3, 5, 13, 19, 5], 5, origin=0)
    queries = [-np.inf, -1, 0, 7.5, 20, np.inf, np.nan]
    for method, expected in (("pdf", [0, 0, 0.04, 0.08, 0, 0]), ("cdf", [0, 0, 0, 0.4, 1, 1])):
        function = getattr(pickle.loads(pickle.dumps(model)), method)
        assert_allclose(function(queries), [*expected, np.nan], rtol=1e-6)
        assert_allclose(jax.jit(function)(jnp.array(queries)), [*expected, np.nan], rtol=1e-6)
    assert_allclose(jax.grad(model.cdf)(5.0), 0.08, rtol=1e-6)


def test_bin_count_without_width_matches_numpy(precision):
    heights, edges = np.histogram(X1, 7, weights=WEIGHTS, density=True)
    model = jk.histogram(X1, bins=7, weights=WEIGHTS)
    precision.assert_close(model.heights, heights)
    precision.assert_close(model.edges, edges)
    precision.assert_close(model.pdf([X1.min(), X1.max(), 99]), [heights[0], heights[-1], 0])


@pytest.mark.parametrize("factor", [1, 1e-12, 1e30])
def test_rule_widths_match_their_formulas(factor):
    s, q = X1.std(ddof=1), stats.iqr(X1, scale="normal")
    for rule, sigma in {"normal": s, "iqr": q, "robust": min(s, q), "auto": min(s, q)}.items():
        model, width = jk.histogram(factor * X1, rule), 3.49083 * sigma * N ** (-1 / 3)
        assert_allclose(model.width, factor * width, rtol=1e-5)
        assert_allclose(model.edges[0], factor * (X1.min() - width / 2), rtol=1e-5)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("decimals", [1, 9])
def test_pilot_scale_estimates_match_full_sort(weighted, decimals):
    rng = np.random.default_rng(0)
    x, w = rng.gamma(3, size=50_000).round(decimals), rng.random(50_000) if weighted else None
    by_pilot, by_sorting = (
        ScaleEstimates._from_long_column(x, w),
        ScaleEstimates.from_dataset(make_dataset(x[:, None], w, Schema(1), "raise")),
    )
    assert_allclose(
        list(vars(by_pilot).values()), list(vars(by_sorting).values()), rtol=1e-6, atol=1e-8
    )


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.integers(-3000, 3000),
    st.integers(1, 9),
    st.sampled_from([10, 100, 1000]),
    st.sampled_from([np.float32, np.float64]),
)
def test_edges_follow_decimal_arithmetic(start, width, denominator, dtype):
    integers = np.arange(start, start + 200).repeat(1 + np.arange(200) % 3)
    x, bins = (integers / denominator).astype(dtype), integers // width - start // width
    model = jk.histogram(x, width / denominator, origin=(start // width + 2) * width / denominator)
    assert get_counts(model, len(x)) == np.bincount(bins).tolist()
    assert_allclose(model.pdf(x), np.asarray(model.heights)[bins])


def test_traced_edges_follow_decimal_arithmetic():
    x = np.arange(-20, 40) / 10
    model = jax.jit(lambda x, h: jk.histogram(x, h, origin=-2, bins=60))(x, 0.1)
    assert get_counts(model, 60) == [1] * 60
    assert get_counts(jk.histogram(x, bins=59), 60) == [1] * 58 + [2]


@pytest.mark.parametrize("x", [[1] * 3 + [1 + 1e-12] * 3 + [9], [*X1, 1e9], [2] * 7 + [5, 9]])
def test_rules_limit_the_bin_count(x):
    model = jk.histogram(x)
    assert 2 <= len(model.heights) <= 502
    assert sum(get_counts(model, len(x))) == len(x)


@pytest.mark.parametrize(("n", "steps"), [(5_000, 2), (200_000, 1)])
def test_rounded_data_do_not_cause_aliasing(n, steps):
    model = jk.histogram(np.random.default_rng(0).normal(size=n).round(1))
    assert_allclose(model.width, steps / 10, rtol=1e-6)
    assert_allclose(model.pdf(np.arange(-2, 2, 0.01)), stats.norm.pdf(np.arange(-2, 2, 0.01)), 0.4)


def test_bins_preserve_timestamp_precision():
    model = jk.histogram(TIMES, 10)
    assert_allclose(model.edges - 1.7e9, np.arange(-5, 56, 10), atol=1e-6)
    assert get_counts(model, 4) == [1, 1, 0, 1, 0, 1]
    assert_allclose(model.pdf(model.sample(KEY, 50)), 0.025)
    for make_histogram in (
        lambda t: jk.histogram(TIMES, 10 * t, bins=6),
        lambda t: jk.histogram(TIMES, 10, bins=6, weights=t * jnp.ones(4)),
    ):
        traced = jax.jit(make_histogram)(1.0)
        assert_allclose(traced.heights, model.heights, rtol=1e-6)
        assert_allclose(traced.edges - 1.7e9, model.edges - 1.7e9, atol=1e-5)


def test_zero_weights_and_omitted_rows_are_deleted():
    edges = np.asarray(jk.histogram(X1, weights=WEIGHTS).edges, float)
    expected, _ = np.histogram(X1, edges, weights=WEIGHTS, density=True)
    x = [*X1, np.nan, 1e9]
    assert_allclose(jk.histogram(x, weights=[*WEIGHTS * 1e-200, 0, 0]).heights, expected, 1e-6)
    omitted = jk.histogram(x, weights=[*WEIGHTS, 1, 0], nan_policy="omit")
    assert_allclose(omitted.heights, expected, 1e-6)


@pytest.mark.parametrize("width", ["auto", "robust", 0.7])
def test_traced_agrees_with_concrete(width):
    def make_histogram(x, w):
        return jk.histogram(x, width, bins=16, shifts=3, weights=w)

    def compute_area(x, w):
        model = make_histogram(x, w)
        return model.cdf(Q1).sum(), model

    x, w = np.append(X1, np.nan), np.append(WEIGHTS, 0)
    gradients, traced = jax.jit(jax.grad(compute_area, (0, 1), has_aux=True))(x, w)
    assert_finite((gradients, traced.heights))
    assert_allclose(traced.heights, make_histogram(x, w).heights, rtol=1e-5)
    assert_allclose(traced.edges, make_histogram(x, w).edges, atol=1e-5)


def test_vmap_over_widths_gives_nan_where_bins_do_not_cover_the_data():
    widths = jnp.array([1.0, 0.1, -1.0])
    models = jax.jit(jax.vmap(lambda h: jk.histogram(X1, h, bins=16)))(widths)
    edges = X1.min() - 0.5 + np.arange(17)
    assert_allclose(models.heights[0], np.histogram(X1, edges, density=True)[0], rtol=1e-6)
    assert_allclose(models.edges[0], edges, atol=1e-5)
    assert np.isnan(models.heights[1:]).all()


def test_samples_follow_the_cdf():
    model = jk.histogram(X1, 1.0, shifts=4, weights=WEIGHTS)
    draws = model.sample(KEY, (100, 200))
    assert stats.kstest(np.ravel(draws), model.cdf).pvalue > 0.01
    assert_allclose(jax.jit(lambda m: m.sample(KEY, (100, 200)))(model), draws, atol=1e-5)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([0.1] * 7, {}, "column 0 is constant"),
        ([0.3, 0.1 + 0.2, 0.3], {}, "column 0 is constant"),
        ([1, 2], {"weights": [0, 1]}, "one row"),
        ([1, 2], {"weights": [-1, 1]}, "negative"),
        ([1, np.nan], {}, "1 value in column 0 is NaN"),
        ([1, 2], {"nan_policy": "drop"}, "nan_policy"),
        ([[1, 2]], {}, "one column"),
        ([1, 2], {"width": 0}, "positive"),
        ([1, 2], {"width": "fd"}, "robust"),
        ([1, 2], {"width": 1e-12}, "limit"),
        ([1, 2], {"bins": 2.5}, "integer"),
        ([1, 9], {"width": 1, "bins": 3}, "cover"),
        ([1, 9], {"origin": 2, "bins": 3}, "origin"),
    ],
)
def test_invalid_arguments_raise(data, options, message):
    with pytest.raises(ValueError, match=message):
        jk.histogram(data, **options)


@pytest.mark.slow
def test_grad_without_jit_does_not_require_bins():
    gradients = jax.grad(lambda w: jk.histogram([0, 1], 1, weights=w).pdf(0))(jnp.ones(2))
    assert_allclose(gradients, [0.25, -0.25], rtol=1e-6)
    assert_allclose(jax.grad(lambda h: jk.histogram([0, 9], h).pdf(0))(2.0), -0.125, rtol=1e-6)


def test_traced_input_requires_bins():
    with pytest.raises(ValueError, match="pass bins"):
        jax.jit(lambda h: jk.histogram(X1, h))(1.0)


def test_cancellation_error_moves_no_value_across_an_edge():
    rng = np.random.default_rng(0)
    tenths, baseline = rng.integers(-30, 30, 2000), rng.uniform(100, 200, 2000).round(1)
    model = jk.histogram((baseline + tenths / 10) - baseline, 0.5, origin=-3, bins=12)
    expected = np.bincount((tenths + 30) // 5) / len(tenths) / 0.5
    np.testing.assert_allclose(model.pdf(np.arange(-2.75, 3, 0.5)), expected, rtol=1e-5)
