"""The fixed-size grid engine: accuracy, and compatibility with JAX transformations."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxkde as jk
from jaxkde._estimators.wrapping import get_estimator
from jaxkde.engines import Grid
from tests import oracle
from tests.support import KERNELS, assert_finite, make_read_only
from tests.tolerances import (
    SAMPLE_KINDS,
    assert_logs_within_tolerance,
    draw_hard_sample,
    draw_queries,
    draw_responses,
    draw_weights,
)

N = 2000
X, W = make_read_only(draw_hard_sample("normal", N, 1)), make_read_only(draw_weights(N))
Q = make_read_only(np.linspace(-6, 6, 25))
GRID = Grid(2048)

KERNEL_CASES = {
    **{f"{name}-1": (name, 1, 16384) for name in KERNELS},
    "triangle-1": (jk.kernels.custom(lambda u: jnp.maximum(1 - u, 0)), 1, 16384),
    "laplace-1": (jk.kernels.custom(log_profile=lambda u: -u), 1, 16384),
    "gaussian-2": ("gaussian", 2, (128, 96)),
    "biweight-2": ("biweight", 2, 256),
    "product-2": (["epanechnikov", "triweight"], 2, 256),
    "gaussian-3": ("gaussian", 3, 72),
}


@pytest.mark.parametrize(("kernel", "d", "size"), KERNEL_CASES.values(), ids=KERNEL_CASES)
@pytest.mark.slow_cases("weight|triangle|gaussian-3|product")
@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(SAMPLE_KINDS), st.integers(0, 999), st.floats(0.1, 3), st.integers(-9, 9))
def test_density_matches_exact(kernel, d, size, kind, seed, h, exponent):
    unit, weights = 10.0**exponent, draw_weights(N, seed, spread=seed % 4 + 0.1)
    x = unit * draw_hard_sample(kind, N, d, seed)
    shear = np.tril(np.random.default_rng(seed).uniform(-1, 1, (d, d)), -1)
    bandwidth = jk.Bandwidth.from_scale(unit * h * (np.eye(d) + shear))
    queries = draw_queries(x, unit * h, seed)
    binned, exact = (
        jk.kde(x, bandwidth, kernel=kernel, weights=weights, engine=engine)
        for engine in (Grid(size), "exact")
    )
    assert_logs_within_tolerance(binned.logpdf(queries), exact.logpdf(queries))


@pytest.mark.parametrize("size", [16, 2048])
@pytest.mark.parametrize("kind", SAMPLE_KINDS)
def test_leave_one_out_matches_exact_at_any_size(kind, size):
    x = draw_hard_sample(kind, N, 1)
    binned, exact = (jk.kde(x, 0.3, weights=W, engine=e) for e in (Grid(size), "exact"))
    assert_logs_within_tolerance(binned.loo_logpdf(), exact.loo_logpdf())


def logpdf(x, weights, h, queries):
    return jk.kde(x, h, weights=weights, engine=GRID).logpdf(queries)


def dense_logpdf(x, weights, h, queries):
    return oracle.logpdf(x, queries, h, weights=weights)


@pytest.mark.slow_cases("float64")
def test_jit_preserves_dtype_and_accuracy(precision):
    actual = jax.jit(logpdf)(X, W, 0.3, Q)
    assert actual.dtype == precision.dtype
    assert_logs_within_tolerance(actual, dense_logpdf(X, W, 0.3, Q))


@pytest.mark.parametrize(
    ("engine", "expects_binning"), [("grid", True), (GRID, True), ("auto", False)]
)
def test_small_traced_input_is_binned_only_on_request(engine, expects_binning):
    jaxpr = jax.make_jaxpr(lambda x: jk.kde(x, 0.3, engine=engine).pdf(Q))(X)
    assert ("fft" in str(jaxpr)) == expects_binning


def test_forward_and_reverse_derivatives_match_finite_differences():
    arguments = X, W, np.array(0.3), Q
    gradients = jax.jit(jax.grad(lambda *a: logpdf(*a).sum(), argnums=(0, 1, 2, 3)))(*arguments)
    forward = jax.jit(lambda *t: jax.jvp(logpdf, arguments, t)[1].sum())
    for k, direction in enumerate([X, W * X**2, np.array(1.0), Q]):
        expected = oracle.compute_directional_derivative(
            lambda a, k=k: dense_logpdf(*arguments[:k], a, *arguments[k + 1 :]).sum(),
            arguments[k],
            direction,
        )
        tangents = [direction if j == k else 0 * a for j, a in enumerate(arguments)]
        np.testing.assert_allclose(np.sum(gradients[k] * direction), expected, rtol=1e-2)
        np.testing.assert_allclose(forward(*map(np.asarray, tangents)), expected, rtol=1e-2)


def test_query_hessian_matches_finite_difference():
    actual = jax.jit(jax.hessian(lambda q: logpdf(X, W, 0.3, q)))(0.5)
    expected = oracle.hessian(lambda q: dense_logpdf(X, W, 0.3, q[None])[0], 0.5)
    np.testing.assert_allclose(actual, expected, rtol=0.05)


def test_vmap_over_ragged_samples_and_bandwidths():
    lengths, hs = [N, 700, 3], np.array([0.3, 0.01, 2.0])
    valid_mask = np.arange(N) < np.array(lengths)[:, None]
    batched = jax.jit(jax.vmap(logpdf, in_axes=(0, 0, 0, None)))
    actual = batched(np.where(valid_mask, X, np.nan), W * valid_mask, hs, Q)
    expected = [dense_logpdf(X[:n], W[:n], h, Q) for n, h in zip(lengths, hs, strict=True)]
    assert_logs_within_tolerance(actual, expected)


def test_zero_weight_nan_rows_have_finite_gradients():
    valid_mask = np.arange(N) % 3 > 0
    gradient = jax.jit(jax.grad(lambda *a: logpdf(*a).sum(), argnums=(0, 1, 2, 3)))
    assert_finite(gradient(np.where(valid_mask, X, np.nan), W * valid_mask, 0.3, Q))


def test_negative_traced_bandwidth_returns_nan():
    assert np.isnan(jax.jit(logpdf)(X, W, -0.3, Q)).all()


def test_non_finite_queries_return_nan_or_zero_density():
    queries = np.concatenate([[np.nan, np.inf, -np.inf], Q[3:]])
    expected = np.concatenate([[np.nan, -np.inf, -np.inf], dense_logpdf(X, W, 0.3, Q[3:])])
    assert_logs_within_tolerance(jax.jit(logpdf)(X, W, 0.3, queries), expected)


def test_regression_matches_dense_sum():
    y = draw_responses(X)
    actual = jk.regression(X, y, 0.3, weights=W, engine=GRID).predict(Q)
    np.testing.assert_allclose(actual, oracle.predict(X, y, Q, 0.3, weights=W), atol=2e-3)


def test_pickle_preserves_engine():
    model = jk.kde(X, 0.3, weights=W, engine=GRID)
    assert get_estimator(pickle.loads(pickle.dumps(model))).engine == GRID


@pytest.mark.parametrize("size", [8, (64, 64), 2**26])
def test_invalid_size_raises(size):
    with pytest.raises(ValueError, match="one entry per column"):
        jk.kde(X, 0.3, engine=Grid(size)).pdf(Q)


@pytest.mark.parametrize("engine", ["grid", GRID])
def test_four_columns_raise(engine):
    with pytest.raises(ValueError, match="at most 3 columns"):
        jk.kde(np.eye(4), 1.0, engine=engine).pdf(np.zeros(4))
