"""Ill-conditioned bandwidth matrices, and derivatives with respect to zero weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxkde as jk
from tests import oracle
from tests.support import assert_finite, make_read_only
from tests.tolerances import assert_logs_within_tolerance


def draw_collinear_sample(row_count, noise, column_count=2, seed=0):
    z = np.random.default_rng(seed).normal(size=(row_count, column_count))
    z[:, -1] = z[:, :-1].sum(axis=1) + noise * z[:, -1]
    return z


def assert_matches_float64(model, x, queries, compute_loo_logpdf=jk.KDE.loo_logpdf):
    scale = model.bandwidth.scale
    assert_logs_within_tolerance(compute_loo_logpdf(model), oracle.loo_logpdf(x, scale))
    assert_logs_within_tolerance(model.logpdf(queries), oracle.logpdf(x, queries, scale))


@pytest.mark.parametrize("noise", [1e-4, 1e-5])
@pytest.mark.parametrize(("unit", "offset"), [(1.0, 0.0), (3e-12, 0.0), (7.0, 1e6)])
def test_selected_bandwidth_of_collinear_columns_matches_float64(noise, unit, offset):
    x, queries = np.split(offset + unit * draw_collinear_sample(1000, noise), 2)
    model = jk.kde(x)
    assert not model.bandwidth.is_diagonal
    assert_matches_float64(model, x, queries)


def test_collinear_columns_match_float64_under_jit():
    x, queries = np.split(draw_collinear_sample(120, 1e-5, column_count=4), 2)
    model = jk.kde(x, jk.Bandwidth.from_scale(0.4 * np.linalg.cholesky(np.cov(x.T))))
    assert_matches_float64(model, x, queries, jax.jit(jk.KDE.loo_logpdf))


def test_ill_conditioned_symmetric_bandwidth_matches_float64():
    x, queries = np.split(draw_collinear_sample(1000, 1e-5), 2)
    scale = np.array([[0.2, 0.2], [0.2, 0.2 + 3e-6]])
    model = jk.kde(x, jk.Bandwidth(jnp.asarray(scale, jnp.float32)))
    assert_matches_float64(model, x, queries)
    np.testing.assert_array_equal(model.logpdf([[np.inf, 0], [np.nan, 0]]), [-np.inf, np.nan])


def test_gradient_in_ill_conditioned_bandwidth_matches_float64():
    x = make_read_only(draw_collinear_sample(60, 1e-4))
    scale = make_read_only(0.4 * np.linalg.cholesky(np.cov(x.T)))
    gradient = jax.jit(jax.grad(lambda s: jk.kde(x, jk.Bandwidth(s)).logpdf(x).mean()))(scale)
    inverse = np.linalg.inv(scale)
    offsets = (x[:, None] - x[None]) @ inverse.T
    shares = special.softmax(
        oracle.compute_log_kernel_matrix(x, x, scale, "gaussian"), axis=1
    ) / len(x)
    moments = np.einsum("ij,ijk,ijl->kl", shares, offsets, offsets)
    np.testing.assert_allclose(gradient, inverse.T @ (moments - np.eye(2)), rtol=2e-3)


X = make_read_only([0.1, 0.5, 0.9, 1.4, 2.0, 2.2, 3.1, 3.5])
Y = make_read_only([1.0, 9.0, -1.0, 0.5, 2.0, 1.5, -4.0, 0.0])
# The zero weights are at interior rows, because a weighted quantile jumps at a new extreme.
WEIGHTS = make_read_only([2, 0, 1, 3, 1, 2, 0, 1])
QUERIES = make_read_only([0.3, 1.7, 3.0])


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
def test_zero_weight_has_one_sided_derivative(differentiate):
    def compute_logpdf(weights, x):
        return jk.kde(x, 1.0, weights=weights).logpdf(0.0)

    compute_gradients = jax.jit(differentiate(compute_logpdf, argnums=(0, 1)))
    weights = np.array([0.0, 1, 1])
    for distance in (1.0, 7.0, 11.0):
        x = np.array([0, distance, distance + 1])
        kernels = stats.norm.pdf(x)
        gradients = compute_gradients(weights, x)
        np.testing.assert_allclose(gradients[0], kernels / (kernels @ weights) - 0.5, rtol=1e-4)
        assert gradients[1][0] == 0

    saturated = compute_gradients(weights, np.array([0.0, 100, 101]))
    assert_finite(saturated)
    assert saturated[0][0] > 1e30

    for unusable in (np.nan, np.inf):
        gradients = compute_gradients(weights, np.array([unusable, 1, 2]))
        assert_finite(gradients)
        assert gradients[0][0] == 0

    distant = compute_gradients(weights, np.array([1e30, 1, 2]))
    assert_finite(distant)
    np.testing.assert_allclose(distant[0][0], -0.5, rtol=1e-5)


def make_density(weights, bandwidth=0.6, **options):
    return jk.kde(X, bandwidth, weights=weights, **options)


def make_regression(weights, **options):
    return jk.regression(X, Y, 0.6, weights=weights, **options)


WEIGHTED_FUNCTIONS = {
    "pdf": lambda w: make_density(w).pdf(QUERIES),
    "loo_logpdf": lambda w: make_density(w).loo_logpdf(),
    "cdf": lambda w: make_density(w).cdf(QUERIES),
    "mlcv": lambda w: jk.criteria.mlcv(make_density(w)),
    "predict": lambda w: make_regression(w).predict(QUERIES),
    "weights": lambda w: make_density(w).weights,
    "kernel_sum": lambda w: jk.kernel_sum(QUERIES, X, 0.6, weights=w, values=Y).value,
    "lscv": lambda w: jk.criteria.lscv(make_density(w)),
    "grid_engine": lambda w: make_density(w, engine="grid").logpdf(QUERIES),
    "compact_kernel": lambda w: make_density(w, 1.5, kernel="epanechnikov").logpdf(QUERIES),
    "periods": lambda w: make_density(w, periods=4.0).logpdf(QUERIES),
    "bounds": lambda w: make_density(w, bounds=(0, None)).cdf(QUERIES),
    "adaptive": lambda w: jk.adaptive(make_density(w)).logpdf(QUERIES),
    "conditional": lambda w: (
        jk.kde(np.stack([X, Y / 5], 1), 0.6, weights=w).conditional({1: 0.5}).logpdf(QUERIES)
    ),
    "default_bandwidth": lambda w: make_density(w, "auto").logpdf(QUERIES),
    "local_linear": lambda w: make_regression(w, degree=1).predict(QUERIES),
    "regression_lscv": lambda w: jk.criteria.lscv(make_regression(w)),
    "aicc": lambda w: jk.criteria.aicc(make_regression(w)),
}


@pytest.mark.parametrize("name", WEIGHTED_FUNCTIONS)
@pytest.mark.slow_cases(*list(WEIGHTED_FUNCTIONS)[5:])
def test_weight_derivatives_match_one_sided_differences(name):
    function, step = WEIGHTED_FUNCTIONS[name], 1e-7
    jacobian = jax.jit(jax.jacrev(function))(WEIGHTS)
    with jax.enable_x64(True):
        value = np.asarray(function(WEIGHTS))
        differences = [np.asarray(function(WEIGHTS + step * row)) - value for row in np.eye(len(X))]
    np.testing.assert_allclose(jacobian, np.stack(differences, -1) / step, rtol=2e-3, atol=1e-4)


def test_zero_weight_derivative_passes_between_compiled_functions():
    make_model, evaluate = jax.jit(make_density), jax.jit(lambda model: model.pdf(QUERIES[0]))
    gradient = jax.grad(lambda weights: evaluate(make_model(weights)))(WEIGHTS)
    kernels = stats.norm.pdf(QUERIES[0], X, 0.6)
    expected = (kernels - np.average(kernels, weights=WEIGHTS)) / WEIGHTS.sum()
    np.testing.assert_allclose(gradient, expected, rtol=1e-4)


DISTANT_ROW_LOSSES = {
    "mlcv": lambda x, w, h: jk.criteria.mlcv(jk.kde(x, h, weights=w)),
    "adaptive": lambda x, w, h: jk.adaptive(jk.kde(x, h, weights=w)).logpdf(QUERIES).sum(),
    "regression": lambda x, w, h: jk.criteria.lscv(jk.regression(x, x, h, weights=w, degree=1)),
}


@pytest.mark.slow
@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("name", DISTANT_ROW_LOSSES)
def test_distant_zero_weight_rows_keep_gradients_finite(name, differentiate):
    compute_gradients = jax.jit(differentiate(DISTANT_ROW_LOSSES[name], argnums=(0, 1, 2)))
    for position in (np.nan, 40.0, 1e6, 1e15, 1e30):
        assert_finite(compute_gradients(np.where(WEIGHTS == 0, position, X), WEIGHTS, 0.6))


def test_zero_weights_do_not_change_other_derivatives():
    def compute_loss(weights, h):
        return jk.criteria.mlcv(make_density(weights, h))

    batch = np.stack([WEIGHTS, WEIGHTS + 1])
    gradients = jax.jit(jax.vmap(jax.grad(compute_loss, (0, 1)), (0, None)))(batch, 0.6)
    assert_finite(gradients)
    x, weights = X[WEIGHTS > 0], WEIGHTS[WEIGHTS > 0]
    expected = oracle.gradient(lambda h: oracle.mlcv(x, h, weights=weights), 0.6)
    np.testing.assert_allclose(gradients[1][0], expected, rtol=1e-3)
