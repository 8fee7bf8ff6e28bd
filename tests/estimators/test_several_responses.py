"""A regression of y with shape (n, k)."""

import dataclasses
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxkde as jk
from tests import dense, oracle
from tests.support import Q1, Q2, SCALE, WEIGHTS, X1, X2, N, make_read_only

NOISE = np.random.default_rng(3).normal(0, 0.3, (N, 3))
Y = make_read_only(np.stack([np.sin(X1), X1 / 2, np.cos(2 * X1)], axis=1) + NOISE)
UNITS, OFFSETS = np.array([1e-12, 1, 1e12]), np.array([0, 1e9, 0])


def compute_lscv(h, y=Y, weights=WEIGHTS):
    variances = np.diag(np.cov(y.T, aweights=weights, ddof=0))
    errors = [oracle.regression_lscv(X1, column, h, weights=weights) for column in y.T]
    return np.mean(errors / variances)


def compute_smoothers(x, queries, scale, degree, pair_weights=WEIGHTS):
    kernel_matrix = np.exp(oracle.compute_log_kernel_matrix(x, queries, scale, "gaussian"))
    differences = x.reshape(N, -1)[None] - queries.reshape(len(queries), -1)[:, None]
    return dense.compute_smoother_matrix(kernel_matrix * pair_weights, differences, degree)


@pytest.mark.parametrize("degree", [0, 1, 2])
@pytest.mark.slow_cases("1|2")
def test_predictions_match_dense_fit(degree):
    model = jk.regression(X2, Y, jk.Bandwidth.from_scale(SCALE), degree=degree, weights=WEIGHTS)
    smoothers = compute_smoothers(X2, Q2, SCALE, degree)
    assert_allclose(model.predict(Q2), smoothers[:, 0] @ Y, atol=1e-4)
    assert model.predict(Q2.reshape(2, 3, 2)).shape == (2, 3, 3)
    assert_allclose(model.y, Y, atol=1e-6)
    if degree:
        assert_allclose(model.derivative(Q2), (smoothers[:, 1:3] @ Y).swapaxes(1, 2), atol=1e-4)
    loo_smoothers = compute_smoothers(X2, X2, SCALE, degree, WEIGHTS * (1 - np.eye(N)))
    assert_allclose(model.loo_predict(), loo_smoothers[:, 0] @ Y, atol=2e-3)


@pytest.mark.parametrize("degree", [0, 1])
@pytest.mark.slow_cases("1")
def test_each_response_matches_its_own_regression(degree):
    y, options = Y * UNITS + OFFSETS, {"bandwidth": 0.5, "degree": degree, "weights": WEIGHTS}
    model = jk.regression(X1, y, **options)
    results = model.predict(Q1), model.derivative(Q1), *model.band(Q1)
    for index, unit in enumerate(UNITS):
        single = jk.regression(X1, y[:, index], **options)
        expected = single.predict(Q1), single.derivative(Q1), *single.band(Q1)
        actual = [np.asarray(result, float)[:, index] for result in results]
        assert_allclose(actual, expected, rtol=0, atol=1e-5 * unit)


def test_prediction_needs_one_kernel_sum():
    problems = []

    @dataclasses.dataclass(frozen=True)
    class RecordingEngine(jk.engines.Engine):
        def __call__(self, problem):
            problems.append(problem)
            return jk.engines.Exact()(problem)

    jk.regression(X1, Y, 0.5, weights=WEIGHTS, engine=RecordingEngine()).predict(Q1)
    assert [len(problem.values) for problem in problems] == [3]


def test_criteria_average_the_standardized_errors():
    model = jk.regression(X1, Y * UNITS + OFFSETS, 0.5, weights=WEIGHTS)
    assert_allclose(jk.criteria.lscv(model), compute_lscv(0.5), rtol=1e-5)
    smoother = compute_smoothers(X1, X1, 0.5, 0, 1.0)[:, 0]
    trace, variance = np.trace(smoother), np.mean((Y - smoother @ Y) ** 2 / Y.var(axis=0))
    expected = np.log(variance) + (1 + trace / N) / (1 - (trace + 2) / N)
    assert_allclose(jk.criteria.aicc(jk.regression(X1, Y * UNITS, 0.5)), expected, atol=1e-5)


@pytest.mark.parametrize("batch_size", [None, pytest.param(40, marks=pytest.mark.slow)])
def test_selection_ignores_units_and_constant_responses(batch_size):
    for y, varying in (Y, Y), (Y * UNITS + OFFSETS, Y), (Y * [1, 0, 1] + 7, Y[:, ::2]):
        expected = oracle.minimize_on_grid(lambda h, y=varying: compute_lscv(h, y), 0.1, 0.5)[0]
        model = jk.regression(X1, y, 1.0, weights=WEIGHTS)
        fit = jk.select_bandwidth(model, batch_size=batch_size)
        assert_allclose(fit.bandwidth.h, expected, rtol=0.01)
        assert_allclose(fit.value, jk.criteria.lscv(fit.model), rtol=1e-3)


@pytest.mark.slow
def test_criterion_gradient_matches_finite_differences(x64):
    def compute_loss(y):
        return jk.criteria.lscv(jk.regression(X1, y, 0.5, weights=WEIGHTS))

    expected = oracle.compute_directional_derivative(lambda y: compute_lscv(0.5, y), Y, NOISE)
    assert_allclose((jax.jit(jax.grad(compute_loss))(Y) * NOISE).sum(), expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "degree"), [("lscv", 0), ("aicc", 1)])
def test_binned_sums_match_exact(name, degree):
    rng = np.random.default_rng(0)
    x = rng.normal(size=3000)
    y = (np.stack([np.sin(3 * x), x], axis=1) + rng.normal(0, 0.5, (3000, 2))) * [1, 1e3]
    binned, exact = (
        jk.regression(x, y, 0.1, degree=degree, engine=engine)
        for engine in (jk.engines.Auto(0, 0), "exact")
    )
    assert (abs(binned.predict(x) - exact.predict(x)) < 1e-3 * y.std(axis=0)[None]).all()
    curves = (jk.scan_bandwidth(model, [0.08, 0.15], name) for model in (binned, exact))
    assert_allclose(*curves, rtol=1e-3)


def test_frame_with_missing_value_follows_nan_policy():
    frame = pd.DataFrame(Y, columns=["a", "b", "c"])
    frame.loc[5, "b"] = np.nan
    with pytest.raises(ValueError, match="1 value in column 1 of y is NaN"):
        jk.regression(X1, frame, 0.5)
    model = jk.regression(X1, frame, 0.5, weights=WEIGHTS, nan_policy="omit")
    smoother = compute_smoothers(X1, Q1, 0.5, 0, WEIGHTS * (np.arange(N) != 5))[:, 0]
    assert_allclose(model.predict(Q1), smoother @ Y, atol=1e-5)
    with pytest.raises(ValueError, match="different pandas indexes"):
        jk.regression(pd.Series(X1), frame[::-1], 0.5)


@pytest.mark.parametrize("y", [Y.T, Y[..., None], Y[:, :0]])
def test_invalid_shape_raises(y):
    with pytest.raises(ValueError, match=r"y has shape|y is empty"):
        jk.regression(X1, y, 0.5)


@pytest.mark.slow
def test_one_column_keeps_its_axis_and_allows_the_plugin():
    column, flat = (jk.regression(X1, y, "plugin", degree=1) for y in (Y[:, :1], Y[:, 0]))
    assert_allclose(column.predict(Q1), np.asarray(flat.predict(Q1))[:, None], atol=1e-6)
    with pytest.raises(ValueError, match="needs one response, and y has 3 columns"):
        jk.regression(X1, Y, "plugin", degree=1)


def test_stored_model_predicts_the_same(tmp_path):
    with jax.enable_x64(True):
        jk.save(tmp_path / "model.npz", jk.regression(X1, Y + OFFSETS, 0.5, weights=WEIGHTS))
    model = jk.load(tmp_path / "model.npz")
    expected = compute_smoothers(X1, Q1, 0.5, 0)[:, 0] @ Y
    for copy in model, pickle.loads(pickle.dumps(model)):
        assert_allclose(copy.predict(Q1) - OFFSETS, expected, atol=1e-5)
        assert repr(copy).endswith("degree=0, 3 responses)")
