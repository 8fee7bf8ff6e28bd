import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxkde as jk
from tests import dense, oracle
from tests.support import SCALE, WEIGHTS, X1, X2, N, assert_finite, draw_sample

Y1, Y2 = draw_sample(N, 1, seed=5), draw_sample(N, 2, seed=5)
FULL = jk.Bandwidth.from_scale(SCALE)


def compute_mutual_information(data, scale, weights=None):
    h = np.linalg.norm(scale, axis=1)
    entropies = [oracle.mlcv(data[:, k], h[k], weights=weights) for k in range(2)]
    return sum(entropies) - oracle.mlcv(data, scale, weights=weights)


def compute_kl_divergence(p_rows, q_rows, p_scale, q_scale, weights=None):
    log_ratios = oracle.loo_logpdf(p_rows, p_scale, weights=weights)
    return np.average(log_ratios - oracle.logpdf(q_rows, p_rows, q_scale), weights=weights)


def test_estimates_match_dense_sums():
    model = jk.kde(X2, FULL, weights=WEIGHTS)
    np.testing.assert_allclose(model.entropy(), oracle.mlcv(X2, SCALE, weights=WEIGHTS), rtol=1e-5)
    expected = compute_mutual_information(X2, SCALE, WEIGHTS)
    for columns in (0, [1], -1):
        np.testing.assert_allclose(model.mutual_information(columns), expected, atol=1e-5)
    expected = compute_kl_divergence(X2, Y2, SCALE, 0.7, WEIGHTS)
    np.testing.assert_allclose(jk.kl_divergence(model, jk.kde(Y2, 0.7)), expected, atol=1e-5)


@pytest.mark.slow
def test_groups_are_left_out_of_every_term():
    groups = np.arange(N) // 4
    is_independent = np.not_equal.outer(groups, groups)
    first, second = (dense.compute_continuous_kernel(x, x, 0.8) for x in X2.T)
    joint, first, second = (
        np.log((matrix * is_independent).sum(1) / (N - 4))
        for matrix in (first * second, first, second)
    )
    model = jk.kde(X2, 0.8, groups=groups)
    np.testing.assert_allclose(model.entropy(), -joint.mean(), rtol=1e-5)
    expected = (joint - first - second).mean()
    np.testing.assert_allclose(model.mutual_information(0), expected, atol=1e-5)


@pytest.mark.slow
def test_large_normal_samples_approach_the_closed_forms():
    rng, covariance = np.random.default_rng(0), np.array([[1, 0.8], [0.8, 1]])
    p = jk.kde(rng.multivariate_normal([0, 0], covariance, 30_000))
    q = jk.kde(rng.normal(0, 1.5, (30_000, 2)))
    log_determinant = np.log(np.linalg.det(covariance))
    assert abs(p.entropy() - np.log(2 * np.pi * np.e) - log_determinant / 2) < 0.02
    assert abs(p.mutual_information(0) + log_determinant / 2) < 0.02
    assert abs(jk.kl_divergence(p, q) - (1 / 2.25 - 1 + np.log(2.25) - log_determinant / 2)) < 0.04


@pytest.mark.slow
def test_gradients_match_finite_differences_under_jit_and_vmap(x64):
    def compute_loss(data, scale):
        model = jk.kde(data, jk.Bandwidth.from_scale(scale))
        return model.mutual_information(0) + jk.kl_divergence(model, jk.kde(data / 2 + Y2, 0.7))

    def compute_expected(data, scale):
        divergence = compute_kl_divergence(data, data / 2 + Y2, scale, 0.7)
        return compute_mutual_information(data, scale) + divergence

    compute_gradients = jax.jit(jax.vmap(jax.grad(compute_loss, (0, 1)), (0, None)))
    in_data, in_scale = compute_gradients(np.stack([Y2, X2]), SCALE)
    expected = oracle.gradient(lambda data: compute_expected(data, SCALE), X2)
    np.testing.assert_allclose(in_data[1], expected, atol=1e-7)
    expected = oracle.gradient(lambda scale: compute_expected(X2, scale), SCALE)
    np.testing.assert_allclose(in_scale[1], expected, atol=1e-7)


@pytest.mark.slow
def test_omitted_row_equals_deletion_in_value_and_gradient():
    def compute_loss(h):
        rows = np.append(X1[:-1], np.nan)
        return jk.kl_divergence(jk.kde(rows, h, nan_policy="omit"), jk.kde(Y1, h))

    def compute_expected(h):
        return compute_kl_divergence(X1[:-1], Y1, h, h)

    expected = compute_expected(0.6), oracle.gradient(compute_expected, 0.6)
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(compute_loss))(0.6), expected, atol=1e-5)


@pytest.mark.slow
def test_divergence_aligns_names_categories_and_periods():
    rng = np.random.default_rng(1)
    p_codes, q_codes = rng.integers(1, 3, N), rng.integers(0, 3, N)
    labels = np.array(["a", "b", "c"])
    p_frame = pd.DataFrame({"angle": X1, "kind": labels[p_codes]})
    q_frame = pd.DataFrame({"kind": labels[q_codes], "angle": Y1 + 3})
    p = jk.kde(p_frame, [0.5, 0.1], periods={"angle": 7})
    q = jk.kde(q_frame, [0.2, 0.6], periods={"angle": 7})
    p_matrix = dense.compute_continuous_kernel(X1, X1, 0.5, period=7)
    p_matrix *= dense.compute_unordered_kernel(p_codes, p_codes, 0.1, 2)
    q_matrix = dense.compute_continuous_kernel(X1, Y1 + 3, 0.6, period=7)
    q_matrix *= dense.compute_unordered_kernel(p_codes, q_codes, 0.2, 3)
    expected = -dense.mlcv(p_matrix, np.ones(N)) - np.log(q_matrix.mean(1)).mean()
    np.testing.assert_allclose(jax.jit(jk.kl_divergence)(p, q), expected, atol=1e-5)
    with pytest.raises(ValueError, match=r"q lacks the categories \['a'\] of column 'kind'"):
        jk.kl_divergence(q, p)


def test_divergence_aligns_epochs():
    p_offsets, q_offsets = (np.rint(1e3 * x).astype(np.int64) for x in (X1, Y1 + 1))
    p, q = (jk.kde(2**60 + offsets, 600.0) for offsets in (p_offsets, q_offsets))
    expected = compute_kl_divergence(p_offsets, q_offsets, 600, 600)
    np.testing.assert_allclose(jk.kl_divergence(p, q), expected, atol=1e-5)


@pytest.mark.slow
def test_isolated_row_gives_an_infinite_estimate():
    model = jk.kde(X2, 0.01, kernel=["epanechnikov"] * 2)
    assert model.entropy() == -model.mutual_information(0) == np.inf


@pytest.mark.slow
def test_constant_output_with_a_floor_has_finite_loss_and_gradient():
    def compute_loss(outputs):
        model = jk.kde(jnp.stack([outputs, X1], 1), "normal", min_bandwidth=0.05)
        return model.mutual_information(0), model.bandwidth.h

    (loss, h), gradient = jax.jit(jax.value_and_grad(compute_loss, has_aux=True))(jnp.ones(N))
    assert_finite(gradient)
    np.testing.assert_allclose(h[0], 0.05, rtol=1e-5)
    np.testing.assert_allclose(loss, 0, atol=1e-5)


def test_invalid_arguments_raise():
    model = jk.kde(X2, 1.0)
    with pytest.raises(ValueError, match="leaves none"):
        model.mutual_information([0, 1])
    with pytest.raises(ValueError, match="Gaussian or product kernel"):
        jk.kde(X2, 1.0, kernel="biweight").mutual_information(0)
    with pytest.raises(ValueError, match="got 2 and 1 columns"):
        jk.kl_divergence(model, jk.kde(X1, 1.0))
    with pytest.raises(ValueError, match=r"got \['a', 'b'\] and \['a', 'c'\]"):
        jk.kl_divergence(*(jk.kde({"a": X1, name: Y1}, 1.0) for name in "bc"))
    with pytest.raises(ValueError, match="numbers in p, but durations in q"):
        jk.kl_divergence(jk.kde(X1, 1.0), jk.kde(np.arange(3).astype("m8[s]"), 1.0))
    with pytest.raises(TypeError, match="q must be a model made by kde"):
        jk.kl_divergence(model, X2)
    with pytest.raises(ValueError, match="at least two rows"):
        jk.kde([1.0], 1.0).entropy()
