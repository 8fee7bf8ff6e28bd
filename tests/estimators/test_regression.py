import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxkde as jk
from tests import oracle, reference
from tests.support import (
    FLOAT32,
    Q1,
    Q2,
    SCALE,
    WEIGHTS,
    X1,
    X2,
    N,
    assert_finite,
    make_read_only,
    may_not_converge,
)

NOISE = np.random.default_rng(3).normal(0, 0.3, N)
Y1, Y2 = make_read_only(np.sin(X1) + NOISE), make_read_only(np.sin(X2).sum(axis=1) + NOISE)
VALID_MASK = np.arange(N) % 3 > 0
UNITS = [(1e-25, 0), (1e30, 0), (1, 1e9)]


def find_best_h(x, y, low=0.02, high=5.0, size=600, **options):
    return oracle.minimize_on_grid(
        lambda h: oracle.regression_lscv(x, y, h, **options), low, high, size
    )[0]


@reference.parametrize_cases("regression", holding="-nw-")
def test_predictions_match_reference(case, precision):
    bandwidth = case.params.get("h") or case.params["bandwidths"]
    model = jk.regression(case.data, case.response, bandwidth, kernel=case.kernel)
    case.check("fit", model.predict(case.points), rtol=precision.pick(5e-5, 0.0))


@reference.parametrize_cases("regression_selectors", ending="nw-cv-ls")
@pytest.mark.slow_cases("float64")
def test_selection_matches_reference(case, precision):
    fit = jk.select_bandwidth(jk.regression(case.data, case.response, 1.0))
    assert fit.converged
    case.check("h" if "h" in case else "bandwidths", fit.bandwidth.h, rtol=0.01)
    case.check("criterion", fit.value, rtol=precision.pick(5e-5, 1e-6))


@pytest.mark.parametrize("kernel", ["gaussian", "biweight", ["gaussian", "uniform"]], ids=str)
@pytest.mark.slow_cases("float64")
def test_weighted_full_bandwidth_matches_oracle(kernel, precision):
    model = jk.regression(X2, Y2, jk.Bandwidth.from_scale(SCALE), kernel=kernel, weights=WEIGHTS)
    arguments = SCALE, kernel, WEIGHTS
    precision.assert_close(model.predict(Q2), oracle.predict(X2, Y2, Q2, *arguments))
    precision.assert_close(model.loo_predict(), oracle.loo_predict(X2, Y2, *arguments))
    precision.assert_close(jk.criteria.lscv(model), oracle.regression_lscv(X2, Y2, *arguments))


def test_scan_matches_oracle():
    widths = np.geomspace(0.01, 100, 9)
    actual = jk.scan_bandwidth(jk.regression(X1, Y1, 1.0), widths)
    FLOAT32.assert_close(actual, [oracle.regression_lscv(X1, Y1, h) for h in widths])


def test_limits_are_the_mean_and_the_nearest_neighbour():
    nearest = np.abs(Q1[:, None] - X1).argmin(axis=1)
    FLOAT32.assert_close(jk.regression(X1, Y1, 1e-5).predict(Q1), Y1[nearest])
    FLOAT32.assert_close(jk.regression(X1, Y1, 1e6).predict(Q1), Y1.mean())


def test_distant_queries_give_nearest_response_or_nan_outside_support():
    x, y, queries = [0, 1, 2], [1, 3, 8], [30, 1, np.nan]
    FLOAT32.assert_close(jk.regression(x, y, 0.1).predict(queries), [8, 3, np.nan])
    compact = jk.regression(x, y, 0.1, kernel="epanechnikov")
    FLOAT32.assert_close(compact.predict(queries), [np.nan, 3, np.nan])


def test_a_constant_column_gives_the_mean():
    FLOAT32.assert_close(jk.regression([4, 4, 4], [1, 2, 6], 1.0).predict(5), 3)


@pytest.mark.slow
def test_column_that_is_smoothed_away_has_converged():
    # Each x[:, 0] occurs with both values of x[:, 1] and with the same expected response.
    x = np.column_stack([np.repeat(X1[:30], 2), np.tile([0, 1], 30)])
    fit = jk.select_bandwidth(jk.regression(x, np.sin(x[:, 0]) + NOISE / 10, 1.0))
    assert fit.converged
    assert fit.bandwidth.h[1] > 100


def test_noiseless_data_end_at_a_bound():
    x = np.arange(6)
    with pytest.warns(jk.ConvergenceWarning):
        fit = jk.select_bandwidth(jk.regression(x, x**2, 1.0))
    assert fit.status == jk.Status.AT_BOUND
    assert 0 < fit.bandwidth.h[0] < 1
    _, minimum = oracle.minimize_on_grid(lambda h: oracle.regression_lscv(x, x**2, h), 0.01, 10)
    assert fit.value == pytest.approx(minimum, rel=1e-2)


@pytest.mark.parametrize(("unit", "shift"), UNITS)
def test_is_invariant_to_shift_and_scale_of_x(unit, shift):
    model = jk.regression(X1 * unit + shift, Y1)
    h = float(model.bandwidth.h[0]) / unit
    assert h == pytest.approx(find_best_h(X1, Y1), rel=0.01)
    FLOAT32.assert_close(model.predict(Q1 * unit + shift), oracle.predict(X1, Y1, Q1, h))


@pytest.mark.parametrize(("unit", "shift"), UNITS)
def test_is_equivariant_under_shift_and_scale_of_y(unit, shift):
    model = jk.regression(X1, Y1 * unit + shift)
    h = float(model.bandwidth.h[0])
    assert h == pytest.approx(find_best_h(X1, Y1), rel=0.01)
    actual = (np.asarray(model.predict(Q1), float) - shift) / unit
    FLOAT32.assert_close(actual, oracle.predict(X1, Y1, Q1, h))


@pytest.mark.parametrize(("shift", "dtype"), [(1.7e12, np.float64), (1e6, np.float32)])
def test_lscv_is_invariant_to_a_large_response_offset(shift, dtype):
    y = (Y1 + shift).astype(dtype)
    expected = oracle.regression_lscv(X1, y.astype(float) - shift, 0.4)
    FLOAT32.assert_close(jk.criteria.lscv(jk.regression(X1, y, 0.4)), expected)


def test_responses_of_mixed_magnitude_have_small_relative_error():
    x = np.linspace(0, 30, N)
    actual = jk.regression(x, np.exp(x), 0.3).predict(x[::10])
    np.testing.assert_allclose(actual, oracle.predict(x, np.exp(x), x[::10], 0.3), rtol=1e-4)


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2**16), h=st.floats(0.05, 20), max_exponent=st.integers(0, 300))
def test_weights_of_any_magnitude_match_oracle(seed, h, max_exponent):
    weights = 10 ** -np.random.default_rng(seed).uniform(0, max_exponent, N)
    actual = jk.regression(X1, Y1, h, weights=weights).predict(Q1)
    FLOAT32.assert_close(actual, oracle.predict(X1, Y1, Q1, h, weights=weights))


@pytest.mark.parametrize("fill_value", [np.nan, 1e30])
def test_zero_weights_delete_rows(fill_value):
    x, y = np.where(VALID_MASK, X1, fill_value), np.where(VALID_MASK, Y1, fill_value)
    model, valid_rows = (
        jk.regression(x, y, weights=WEIGHTS * VALID_MASK),
        (X1[VALID_MASK], Y1[VALID_MASK]),
    )
    h = float(model.bandwidth.h[0])
    assert h == pytest.approx(find_best_h(*valid_rows, weights=WEIGHTS[VALID_MASK]), rel=0.01)
    FLOAT32.assert_close(
        model.predict(Q1), oracle.predict(*valid_rows, Q1, h, weights=WEIGHTS[VALID_MASK])
    )


def test_missing_responses_follow_nan_policy():
    y = np.where(VALID_MASK, Y1, np.nan)
    with pytest.raises(ValueError, match=r"\by\b"):
        jk.regression(X1, y, 0.5)
    actual = jk.regression(X1, y, 0.5, nan_policy="omit").predict(Q1)
    FLOAT32.assert_close(actual, oracle.predict(X1[VALID_MASK], Y1[VALID_MASK], Q1, 0.5))


def test_duplicating_rows_preserves_the_selected_bandwidth():
    model = jk.regression(np.tile(X1, 2), np.tile(Y1, 2))
    np.testing.assert_allclose(model.bandwidth.h, find_best_h(X1, Y1), rtol=0.01)


@may_not_converge
def test_selection_treats_bootstrap_duplicates_as_weights():
    rows, counts = np.unique(np.random.default_rng(0).integers(N, size=N), return_counts=True)
    x, y = rows.astype(float), np.sin(rows / 10) + NOISE[rows]
    model = jk.regression(np.repeat(x, counts), np.repeat(y, counts))
    np.testing.assert_allclose(
        model.bandwidth.h, find_best_h(x, y, 0.5, 20, weights=counts), rtol=0.01
    )


def test_selection_resolves_a_high_frequency_signal():
    rng = np.random.default_rng(0)
    x = rng.random(500)
    y = np.sin(2 * np.pi * 40 * x) + rng.normal(0, 0.2, 500)
    h = find_best_h(x, y, 5e-4, 5e-3, size=60)
    np.testing.assert_allclose(jk.regression(x, y).bandwidth.h, h, rtol=0.03)


@may_not_converge
def test_irrelevant_column_gets_a_large_bandwidth():
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, (150, 2))
    y = np.sin(2 * x[:, 0]) + rng.normal(0, 0.3, 150)
    h = np.asarray(jk.regression(x, y).bandwidth.h, float)
    assert h[1] > 10 * h[0]
    best = oracle.minimize_locally(
        lambda log_h: oracle.regression_lscv(x, y, np.exp(log_h)), [-2, 1]
    )
    assert oracle.regression_lscv(x, y, h) == pytest.approx(best, rel=1e-3)


@may_not_converge
@pytest.mark.slow
def test_selection_resolves_a_high_frequency_signal_with_an_irrelevant_column():
    rng = np.random.default_rng(0)
    x = rng.random((500, 2))
    y = np.sin(2 * np.pi * 15 * x[:, 0]) + rng.normal(0, 0.2, 500)
    fit = jk.select_bandwidth(jk.regression(x, y, 1.0))
    assert fit.value <= 1.01 * oracle.regression_lscv(x, y, [0.002, 10])


def test_selection_with_compact_kernel_reaches_the_scan_minimum():
    fit = jk.select_bandwidth(jk.regression(X1, Y1, 1.0, kernel="biweight"))
    _, best = oracle.minimize_on_grid(
        lambda h: oracle.regression_lscv(X1, Y1, h, "biweight"), 0.1, 10
    )
    assert fit.value <= best * 1.001


def test_lscv_gradients_match_finite_differences():
    def compute_criterion(x, y, h, w):
        return jk.criteria.lscv(jk.regression(x, y, h, weights=w))

    def compute_expected(x=X1, y=Y1, h=0.5, w=WEIGHTS):
        return oracle.regression_lscv(x, y, h, weights=w)

    compute_gradients = jax.jit(jax.grad(compute_criterion, (0, 1, 2, 3)))
    x_gradient, y_gradient, h_gradient, weight_gradient = compute_gradients(X1, Y1, 0.5, WEIGHTS)
    FLOAT32.assert_close(x_gradient, oracle.gradient(compute_expected, X1))
    FLOAT32.assert_close(y_gradient, oracle.gradient(lambda y: compute_expected(y=y), Y1))
    FLOAT32.assert_close(h_gradient, oracle.gradient(lambda h: compute_expected(h=h), 0.5))
    FLOAT32.assert_close(weight_gradient, oracle.gradient(lambda w: compute_expected(w=w), WEIGHTS))
    x, y = np.where(VALID_MASK, X1, np.nan), np.where(VALID_MASK, Y1, np.nan)
    assert_finite(compute_gradients(x, y, 0.5, WEIGHTS * VALID_MASK))


def test_jvp_of_unpickled_model_matches_finite_differences():
    model = pickle.loads(pickle.dumps(jk.regression(X1, Y1, 0.5)))
    _, derivatives = jax.jvp(model.predict, (np.float32(Q1),), (np.ones(6, np.float32),))
    FLOAT32.assert_close(
        derivatives,
        oracle.compute_directional_derivative(lambda q: oracle.predict(X1, Y1, q, 0.5), Q1, 1),
    )


@pytest.mark.slow
def test_selection_under_vmap_matches_oracle():
    responses = np.stack([Y1, Y1 + X1])
    actual = jax.jit(jax.vmap(lambda y: jk.regression(X1, y).bandwidth.h[0]))(responses)
    np.testing.assert_allclose(actual, [find_best_h(X1, y) for y in responses], rtol=0.01)


def test_a_missing_traced_response_gives_nan():
    predict = jax.jit(lambda y: jk.regression(X1, y, 0.5).predict(Q1))
    assert np.isnan(predict(np.where(VALID_MASK, Y1, np.nan))).all()


def test_frames_are_matched_by_name_and_index():
    x, queries = pd.DataFrame(X2, columns=["a", "b"]), pd.DataFrame(Q2, columns=["a", "b"])
    actual = jk.regression(x, pd.Series(Y2), 1.0).predict(queries[["b", "a"]])
    FLOAT32.assert_close(actual, oracle.predict(X2, Y2, Q2, 1.0))
    with pytest.raises(ValueError, match="index"):
        jk.regression(x, pd.Series(Y2)[::-1], 1.0)


@pytest.mark.parametrize(
    ("y", "bandwidth", "message"),
    [(Y1[1:], 1.0, r"\by\b"), (X2.T, 1.0, r"\by\b"), (Y1, "mlcv", "lscv"), (Y1, 0, "positive")],
    ids=["short y", "transposed y", "density selector", "zero bandwidth"],
)
def test_invalid_arguments_raise(y, bandwidth, message):
    with pytest.raises(ValueError, match=message):
        jk.regression(X1, y, bandwidth)
