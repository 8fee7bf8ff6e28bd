"""The same answer under JAX's global settings, and when exported."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkde as jk
from tests import oracle
from tests.support import Q1, Q2, X1, X2, draw_sample

TIMES = 1.7e9 + 30 * np.random.default_rng(0).normal(size=200)
Y = np.sin(X1)
SETTINGS = {
    "strict_promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "debug_nans": lambda: jax.debug_nans(True),
}


def test_float64_density_is_used_with_x64_off():
    with jax.enable_x64(True):
        model, histogram = jk.kde(TIMES, 10.0), jk.histogram(TIMES, 10.0)
        expected_heights = np.asarray(histogram.pdf(TIMES))
    with jax.enable_x64(False):
        assert_allclose(model.logpdf(TIMES), oracle.logpdf(TIMES, TIMES, 10.0), rtol=1e-5)
        assert_allclose(jk.criteria.mlcv(model), oracle.mlcv(TIMES, 10.0), rtol=1e-5)
        assert_allclose(model.data, TIMES, rtol=0, atol=1e-5)
        assert_allclose(model.cdf(model.quantile(0.3)), 0.3, rtol=1e-4)
        assert_allclose(histogram.pdf(TIMES), expected_heights, rtol=1e-5)


def test_float64_regression_is_used_with_x64_off():
    with jax.enable_x64(True):
        model = jk.regression(TIMES, TIMES + 5, 10.0)
    with jax.enable_x64(False):
        actual = model.predict(TIMES)
    assert_allclose(actual, oracle.predict(TIMES, TIMES + 5, TIMES, 10.0), rtol=0, atol=1e-3)


def test_default_grid_resolves_timestamps_beside_an_outlier():
    (axis,), _ = jk.kde(np.append(TIMES, 0.0), 1.0).grid(31)
    assert TIMES.min() - 10 < axis[0] < TIMES.min()
    assert TIMES.max() < axis[-1] < TIMES.max() + 10


def test_float32_density_is_used_with_x64_on():
    with jax.enable_x64(False):
        model = jk.kde(TIMES, 10.0)
    with jax.enable_x64(True):
        assert_allclose(model.logpdf(TIMES), oracle.logpdf(TIMES, TIMES, 10.0), rtol=1e-5)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("bandwidth", ["auto", "mlcv", 0.7])
def test_density_ignores_setting(setting, bandwidth):
    with SETTINGS[setting]():
        model = jk.kde(X1, bandwidth)
        actual = model.logpdf(Q1), model.pdf(Q1), model.loo_logpdf(), jk.criteria.mlcv(model)
    h = float(model.bandwidth.h[0])
    assert_allclose(actual[0], oracle.logpdf(X1, Q1, h), rtol=1e-4)
    assert_allclose(actual[1], oracle.pdf(X1, Q1, h), rtol=1e-4)
    assert_allclose(actual[2], oracle.loo_logpdf(X1, h), rtol=1e-4)
    assert_allclose(actual[3], oracle.mlcv(X1, h), rtol=1e-4)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("bandwidth", ["lscv", 0.7])
def test_regression_ignores_setting(setting, bandwidth):
    with SETTINGS[setting]():
        model = jk.regression(X1, Y, bandwidth)
        actual = model.predict(Q1)
    assert_allclose(actual, oracle.predict(X1, Y, Q1, float(model.bandwidth.h[0])), atol=1e-4)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_gradient_ignores_setting(setting, transform):
    with SETTINGS[setting]():
        actual = transform(jax.grad(lambda h: jk.criteria.mlcv(jk.kde(X1, h))))(np.float32(0.7))
    expected = oracle.compute_directional_derivative(lambda h: oracle.mlcv(X1, h), 0.7, 1.0)
    assert_allclose(actual, expected, rtol=1e-3)


def test_settings_are_restored_after_a_call():
    with SETTINGS["debug_nans"](), SETTINGS["strict_promotion"]():
        jk.kde(X1, 0.7)
        assert jax.config.jax_numpy_dtype_promotion == "strict"
        assert jax.config.jax_debug_nans


EXPORTS = {
    "logpdf": (lambda q: jk.kde(X1, 0.7).logpdf(q), lambda q: oracle.logpdf(X1, q, 0.7)),
    "pdf": (lambda q: jk.kde(X1).pdf(q), lambda q: oracle.pdf(X1, q, jk.kde(X1).bandwidth.h[0])),
    "cdf": (lambda q: jk.kde(X1, 0.7).cdf(q), lambda q: oracle.cdf(X1, q, 0.7)),
    "predict": (
        lambda q: jk.regression(X1, Y, 0.7).predict(q),
        lambda q: oracle.predict(X1, Y, q, 0.7),
    ),
}


def export_with_symbolic_shape(function, shape):
    queries = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
    return jax.export.export(jax.jit(function))(queries).call


@pytest.mark.parametrize("name", EXPORTS)
def test_export_accepts_any_query_count(name):
    function, compute_expected = EXPORTS[name]
    exported = export_with_symbolic_shape(function, "m")
    for queries in map(np.float32, (Q1, draw_sample(300, 1, seed=3))):
        assert_allclose(exported(queries), compute_expected(queries), rtol=1e-4, atol=1e-5)


def test_export_accepts_batches_of_multivariate_queries():
    exported = export_with_symbolic_shape(jk.kde(X2, 0.7).logpdf, "k, m, 2")
    actual = exported(np.float32(Q2).reshape(2, 3, 2))
    assert_allclose(actual, oracle.logpdf(X2, Q2, 0.7).reshape(2, 3), rtol=1e-4)
