"""Tiling, padding and precision of the exact engine, tested through the public interface."""

import functools
import re

import jax
import numpy as np
import pytest

import jaxkde as jk
from tests import oracle
from tests.support import (
    FLOAT32,
    Q2,
    SCALE,
    X2,
    assert_finite,
    draw_sample,
    make_read_only,
    measure_temp_bytes,
)
from tests.tolerances import assert_logs_within_tolerance


@pytest.mark.parametrize(("n", "m"), [(1, 1), (129, 257), (9001, 3), (3, 9001)])
def test_partial_tiles_match_dense_sum(n, m):
    x, q = draw_sample(n, 2), draw_sample(m, 2, seed=1)
    FLOAT32.assert_close(jk.kde(x, 0.4, engine="exact").logpdf(q), oracle.logpdf(x, q, 0.4))


def test_leave_one_out_across_tiles_matches_dense_sum(precision):
    x, w = draw_sample(1100, 1), np.linspace(0.1, 1.0, 1100)
    precision.assert_close(
        jk.kde(x, 0.1, weights=w, engine="exact").loo_logpdf(), oracle.loo_logpdf(x, 0.1, weights=w)
    )


def test_gradient_across_tiles_matches_finite_difference():
    x = draw_sample(1100, 2)
    gradient = jax.jit(jax.grad(lambda h: jk.criteria.mlcv(jk.kde(x, h))))(0.5)
    np.testing.assert_allclose(gradient, oracle.gradient(lambda h: oracle.mlcv(x, h), 0.5), 1e-3)


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
def test_zero_weight_tiles_are_ignored(kernel):
    x = np.concatenate([draw_sample(9000, 2, seed=3), X2])
    w = np.concatenate([np.zeros(9000), np.ones(len(X2))])

    def compute_loss(x, w, h):
        return jk.kde(x, h, kernel=kernel, weights=w).logpdf(Q2).sum()

    value, gradients = jax.jit(jax.value_and_grad(compute_loss, argnums=(0, 1, 2)))(x, w, 3.0)
    FLOAT32.assert_close(value, oracle.logpdf(X2, Q2, 3.0, kernel).sum())
    assert_finite(gradients)


def test_close_pairs_far_from_centre_keep_precision():
    x = np.concatenate([X2 - 500, X2 + 500])

    def criterion(h):
        return jk.criteria.mlcv(jk.kde(x, h))

    value, gradient = jax.jit(jax.value_and_grad(criterion))(0.3)
    np.testing.assert_allclose(value, oracle.mlcv(x, 0.3), rtol=1e-4)
    np.testing.assert_allclose(gradient, oracle.gradient(lambda h: oracle.mlcv(x, h), 0.3), 1e-2)


def test_million_terms_accumulate_accurately():
    model = jk.kde(np.tile([-1.0, 1.0], 500_000), 1.0, engine="exact")
    np.testing.assert_allclose(model.pdf(0.0), np.exp(-0.5) / np.sqrt(2 * np.pi), rtol=1e-4)


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
@pytest.mark.slow_cases("epanechnikov")
def test_memory_of_values_and_gradients_is_linear(kernel):
    def compute_loss(x, q, w, h):
        # A GPU's default tile is larger than the limit below.
        model = jk.kde(x, h, kernel=kernel, weights=w, engine=jk.engines.Exact(5 * 2**19, 2**14))
        return model.logpdf(q).sum() + jk.criteria.mlcv(model)

    n = 100_000
    function = jax.value_and_grad(compute_loss, argnums=(0, 1, 2, 3))
    dense_bytes = 4 * n * n
    assert measure_temp_bytes(function, (n, 2), (n, 2), (n,), (2,)) < dense_bytes / 50


def test_matrix_products_use_highest_precision():
    """A GPU's default matmul is less precise than float32; on a CPU only the jaxpr shows this."""

    def compute_loss(x, q, covariance):
        model = jk.kde(x, jk.Bandwidth.from_covariance(covariance))
        return model.logpdf(q).sum() + jk.criteria.mlcv(model) + jk.kde(x).bandwidth.h.sum()

    jaxpr = jax.make_jaxpr(jax.value_and_grad(compute_loss, argnums=(0, 1, 2)))(X2, Q2, SCALE)
    products = re.findall(r"dot_general\[(.*?)\n\s*\]", str(jaxpr), flags=re.DOTALL)
    assert products
    for parameters in products:
        assert "HIGHEST" in parameters


COLUMN_COUNT = 30
WIDE_DATA, WIDE_QUERIES = np.split(
    make_read_only(np.random.default_rng(4).normal(size=(300, COLUMN_COUNT))), [200]
)
WIDE_SCALE = make_read_only(0.6 * np.eye(COLUMN_COUNT) + 0.05 * np.tri(COLUMN_COUNT))
SMALL_TILES = jk.engines.Exact(tile_pairs=2**13, tile_sources=128)


@pytest.mark.parametrize("separation", [0.0, 40.0, 1e4, 1e17])
def test_many_columns_match_dense_sum(separation):
    """Every other row is shifted, so that close pairs are far from the centre."""
    x, q = (
        part + separation * (np.arange(len(part)) % 2)[:, None] * (separation < 1e9 or part > 2)
        for part in (WIDE_DATA, WIDE_QUERIES)
    )
    weights = np.linspace(0, 1, len(x))
    for h in (0.01, 0.6):
        model = jk.kde(x, h, weights=weights, engine=SMALL_TILES)
        with np.errstate(over="ignore"):
            expected = oracle.logpdf(x, q, h, weights=weights).astype(np.float32)
        is_in_range = expected > -1e37
        assert_logs_within_tolerance(model.logpdf(q)[is_in_range], expected[is_in_range])


def test_many_columns_support_labels_widths_and_values(precision):
    model = jk.adaptive(jk.kde(WIDE_DATA, 1.5), alpha=0.1)
    precision.assert_close(
        model.loo_logpdf(), oracle.loo_logpdf(WIDE_DATA, 1.5, widths=model.widths)
    )
    y = WIDE_DATA[:, 0]
    precision.assert_close(
        jk.regression(WIDE_DATA, y, 1.5).predict(WIDE_QUERIES),
        oracle.predict(WIDE_DATA, y, WIDE_QUERIES, 1.5),
    )


@pytest.mark.parametrize("separation", [0.0, 512.0])
def test_gradients_in_many_columns_match_finite_differences(separation):
    x, q = (
        make_read_only(part + separation * (np.arange(len(part)) % 2)[:, None])
        for part in (WIDE_DATA, WIDE_QUERIES)
    )
    args = [x, q, WIDE_SCALE, np.linspace(0.5, 1, len(x))]
    for index, gradient in enumerate(compute_wide_gradients(*args)):
        direction = np.asarray(gradient, float) / np.linalg.norm(gradient)

        def compute_expected(value, index=index):
            x, q, scale, weights = [*args[:index], value, *args[index + 1 :]]
            return oracle.logpdf(x, q, scale, weights=weights).sum()

        expected = oracle.compute_directional_derivative(compute_expected, args[index], direction)
        np.testing.assert_allclose(np.linalg.norm(gradient), expected, rtol=1e-4)


@jax.jit
@functools.partial(jax.grad, argnums=(0, 1, 2, 3))
def compute_wide_gradients(x, q, scale, weights):
    return jk.kde(x, jk.Bandwidth(scale), weights=weights).logpdf(q).sum()


@pytest.mark.slow
def test_memory_in_many_columns_is_linear():
    n, d = 100_000, 64
    temp_bytes = measure_temp_bytes(compute_wide_gradients, (n, d), (n, d), (d, d), (n,))
    assert temp_bytes < 4 * n * n / 20
