"""Local linear and quadratic regression, with derivatives, bands and selectors."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkde as jk
from tests import dense, oracle, reference
from tests.support import Q2, SCALE, WEIGHTS, X1, X2, N, assert_finite, may_not_converge

Y = np.sin(X2[:, 0]) + X2[:, 1] / 3 + 0.2 * np.cos(7 * np.arange(N))


def get_bandwidths(source):
    return source["h"] if "h" in source else source["bandwidths"]


@reference.parametrize_cases("regression", holding="-ll-")
def test_local_linear_matches_r(case, x64):
    model = jk.regression(
        case.data, case.response, get_bandwidths(case.params), degree=1, kernel=case.kernel
    )
    case.check("fit", model.predict(case.points))
    case.check("slope", model.derivative(case.points))


@reference.parametrize_cases("regression_selectors", ending=("ll-cv-ls", "aicc"))
@pytest.mark.slow_cases("faithful|wage1|iris")
def test_selection_matches_r(case):
    name = "aicc" if case.record["id"].endswith("aicc") else "lscv"
    model = jk.regression(
        case.data, case.response, 1.0, degree=int(case.params["estimator"] == "ll")
    )
    fit = jk.select_bandwidth(model, name)
    assert_allclose(fit.bandwidth.h, get_bandwidths(case), rtol=0.01)
    case.check("criterion", fit.value, rtol=2e-5)


@reference.parametrize_cases("regression_selectors", ending="dpill")
@pytest.mark.slow_cases("faithful|wage1")
def test_plugin_matches_dpill(case):
    # R's result depends on the order of rows with tied x, so break the ties in that order.
    x = np.ravel(case.data) + np.linspace(0, 1e-8, len(case.response))
    model = jk.regression(x, case.response, "plugin", degree=1)
    assert_allclose(model.bandwidth.h, case.extra["h_exact"], rtol=1e-3)


@pytest.mark.slow
def test_traced_weighted_plugin_matches_concrete():
    def select_h(x, y, w):
        return jk.regression(x, y, "plugin", degree=1, weights=w).bandwidth.h

    padded = np.r_[X2[:, 0], np.nan], np.r_[Y, 0], np.r_[WEIGHTS, 0]
    assert_allclose(
        jax.jit(select_h)(*padded), select_h(X2[:, 0], Y, WEIGHTS), rtol=5e-3, equal_nan=False
    )


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.slow_cases("float64")
def test_is_weighted_least_squares(degree, precision):
    def compute_smoother(queries, mask=1):
        kernel_matrix = (
            np.exp(oracle.compute_log_kernel_matrix(X2, queries, SCALE, "gaussian"))
            * WEIGHTS
            * mask
        )
        return dense.compute_smoother_matrix(kernel_matrix, X2 - queries[:, None], degree)

    model = jk.regression(X2, Y, jk.Bandwidth.from_scale(SCALE), degree=degree, weights=WEIGHTS)
    weights, loo_predictions = compute_smoother(Q2), compute_smoother(X2, 1 - np.eye(N))[:, 0] @ Y
    precision.assert_close(model.predict(Q2), weights[:, 0] @ Y)
    precision.assert_close(model.derivative(Q2), weights[:, 1:3] @ Y)
    precision.assert_close(model.loo_predict(), loo_predictions)
    lower, upper = model.band(Q2)
    half_width = 1.959963984540054 * np.sqrt(weights[:, 0] ** 2 @ (Y - loo_predictions) ** 2)
    precision.assert_close((upper - lower) / 2, half_width)


def test_degree_zero_derivative_matches_finite_differences():
    predictions = [oracle.predict(X1, Y, np.array([0.3, 2]) + step, 0.5) for step in (1e-5, -1e-5)]
    assert_allclose(
        jk.regression(X1, Y, 0.5).derivative([0.3, 2]), np.subtract(*predictions) / 2e-5, 1e-4
    )


@pytest.mark.parametrize("degree", [1, 2])
def test_rank_deficient_fit_drops_terms(degree):
    tied = jk.regression([4, 4, 4], [1, 2, 6], 1, degree=degree)
    assert_allclose(tied.predict([5, 4, 400]), 3, rtol=1e-6)
    assert_finite(jax.grad(lambda h: tied.with_bandwidth(h).predict(5))(1.0))
    assert_allclose(jk.regression([0, 0, 1], [1, 3, 4], 1, degree=degree).predict(2), 6, rtol=1e-5)
    compact = jk.regression([0, 1, 2], [1, 3, 8], 0.1, degree=degree, kernel="biweight")
    assert_allclose(compact.predict([1.01, 30, np.nan]), [3, np.nan, np.nan], rtol=1e-6)


@pytest.mark.parametrize("h", [0.05, 1000])
def test_local_linear_fit_extrapolates_a_line_exactly(h):
    x, queries = 1.7e9 + np.linspace(0, 1, 200), np.array([-0.5, 0.5, 2.5])
    model = jk.regression(x, 2 * (x - 1.7e9) + 1, h, degree=1)
    assert_allclose(model.predict(1.7e9 + queries), 2 * queries + 1, atol=2e-3)


@pytest.mark.parametrize("degree", [0, 1])
@pytest.mark.slow_cases("0")
def test_band_has_nominal_coverage_under_heteroscedastic_noise(degree):
    x, queries, rng = np.linspace(0, 1, 400), np.array([0, 0.3, 0.9]), np.random.default_rng(0)

    def compute_band(y):
        return jk.regression(x, y, 0.05, degree=degree).band(queries, 0.9)

    expected = jk.regression(x, np.sin(4 * x), 0.05, degree=degree).predict(queries)
    ys = np.sin(4 * x) + (0.3 + x) * rng.normal(size=(600, 400))
    lower, upper = jax.jit(lambda ys: jax.lax.map(compute_band, ys))(ys)
    assert_allclose(((lower < expected) & (expected < upper)).mean(axis=0), 0.9, atol=0.04)


@may_not_converge
@pytest.mark.parametrize("name", ["lscv", "plugin"])
@pytest.mark.slow_cases("plugin")
def test_noiseless_parabola_is_fitted_through_nearest_neighbours(name):
    x = np.arange(6)
    model = jk.regression(x, x**2, name, degree=1)
    neighbours = [np.argsort(abs(x - query))[1:3] for query in x]
    expected = [np.polyval(np.polyfit(x[k], x[k] ** 2, 1), x[i]) for i, k in enumerate(neighbours)]
    assert_allclose(model.loo_predict(), expected, atol=0.05)


@may_not_converge
@pytest.mark.slow
def test_aicc_selects_the_global_line_for_six_rows():
    x = np.arange(6)
    model = jk.regression(x, x**2, "aicc", degree=1)
    assert_allclose(model.predict(x), np.polyval(np.polyfit(x, x**2, 1), x), atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"degree": 3}, "0, 1 or 2"),
        ({"bandwidth": "plugin"}, "degree=1"),
        ({"bandwidth": "mlcv"}, "aicc"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        jk.regression(X1, Y, **options)
