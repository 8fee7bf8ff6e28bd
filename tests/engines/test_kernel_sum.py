"""`kernel_sum`, on inputs large enough to use the fast path and its log-domain recomputation."""

import jax
import numpy as np
import pytest

import jaxkde as jk
from tests import oracle
from tests.support import draw_sample, make_read_only

SMALL_TILES = jk.engines.Exact(tile_pairs=20_000, tile_sources=200)
X = draw_sample(500, 2)
QUERIES = draw_sample(400, 2, seed=1)
SCALE = make_read_only([[0.5, 0.1], [0.1, 0.8]])
BANDWIDTH = jk.Bandwidth.from_scale(SCALE)


def compute_dense_terms(queries, data, kernel):
    return np.stack([oracle.pdf(row[None], queries, SCALE, kernel) for row in data], axis=1)


@pytest.mark.parametrize("kernel", ["gaussian", "biweight"])
def test_signed_values_weights_and_labels_match_dense_sum(kernel):
    rng = np.random.default_rng(0)
    values, weights = rng.normal(size=(len(X), 2)), rng.random(len(X))
    labels = rng.integers(5, size=len(QUERIES)), rng.integers(5, size=len(X))
    sums = jk.kernel_sum(
        QUERIES, X, BANDWIDTH, kernel=kernel, weights=weights, values=values, labels=labels,
        engine=SMALL_TILES,
    )  # fmt: skip
    terms = compute_dense_terms(QUERIES, X, kernel) * (labels[0][:, None] != labels[1])
    np.testing.assert_allclose(sums.value, terms * weights / weights.sum() @ values, atol=2e-7)


def test_merged_partial_sums_match_dense_sum():
    queries = np.concatenate([QUERIES[:5], [[300.0, 0.0]]])
    first, second = (jk.kernel_sum(queries, half, BANDWIDTH) for half in (X[:250], X[250:]))
    expected = oracle.logpdf(X, queries, SCALE) + np.log(2)
    np.testing.assert_allclose(first.merge(second).log[:, 0], expected, rtol=1e-5)


def make_ill_conditioned_data(kind):
    data = X.copy()
    if kind == "outliers":
        data[::50] *= 40
    elif kind == "clusters":
        data[::2] += 3e7
    return data


@pytest.mark.parametrize("kind", ["plain", "outliers", "clusters"])
@pytest.mark.parametrize("engine", ["exact", SMALL_TILES], ids=["one tile", "many tiles"])
def test_criterion_and_gradient_are_accurate_after_recomputation(kind, engine):
    data = make_ill_conditioned_data(kind)
    model = jk.kde(data, 1.0, engine=engine)

    def criterion(scale):
        return jk.criteria.mlcv(model.with_bandwidth(jk.Bandwidth.from_scale(scale)))

    value, gradient = jax.value_and_grad(criterion)(SCALE.astype(np.float32))
    np.testing.assert_allclose(value, oracle.mlcv(data, SCALE), rtol=1e-5)
    expected = oracle.gradient(lambda scale: oracle.mlcv(data, scale), SCALE)
    np.testing.assert_allclose(gradient, expected, atol=3e-4 * abs(expected).max())


@pytest.mark.slow
def test_hessian_is_accurate_after_recomputation(x64):
    data = make_ill_conditioned_data("outliers")
    direction = np.random.default_rng(0).normal(size=data.shape)

    def tiled_criterion(step, h):
        return jk.criteria.mlcv(jk.kde(data + step * direction, h, engine=SMALL_TILES))

    def dense_criterion(point):
        return oracle.mlcv(data + point[0] * direction, point[1] * np.eye(2))

    hessian = jax.jit(jax.hessian(lambda point: tiled_criterion(*point)))(np.array([0.0, 0.7]))
    np.testing.assert_allclose(
        hessian, oracle.hessian(dense_criterion, np.array([0.0, 0.7])), rtol=1e-3
    )


def test_compact_kernel_does_not_underflow_tiny_weights():
    weights = np.where(X[:, 0] > 2, 1e-200, 1.0)
    model = jk.kde(X, BANDWIDTH, kernel="epanechnikov", weights=weights)
    expected = oracle.logpdf(X, QUERIES, SCALE, "epanechnikov", weights)
    np.testing.assert_allclose(model.logpdf(QUERIES), expected, rtol=1e-4)


def test_gradient_through_vmap_over_large_sums():
    model, widths = jk.kde(X, 1.0), np.array([0.3, 0.6], np.float32)
    curve = jax.vmap(lambda h: jk.criteria.mlcv(model.with_bandwidth(h)))
    gradients = jax.grad(lambda hs: curve(hs).sum())(widths)
    expected = [
        oracle.compute_directional_derivative(
            lambda h: oracle.mlcv(X, h * np.eye(2)), float(h), 1.0
        )
        for h in widths
    ]
    np.testing.assert_allclose(gradients, expected, atol=1e-4)


def test_invalid_labels_and_values_raise():
    with pytest.raises(ValueError, match="labels must be integers"):
        jk.kernel_sum([0.0], [0.0, 1.0], 1.0, labels=([0.5], [0, 1]))
    with pytest.raises(ValueError, match="values need one row"):
        jk.kernel_sum([0.0], [0.0, 1.0], 1.0, values=[1, 2, 3])
