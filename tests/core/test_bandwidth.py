import jax
import numpy as np
import pytest

import jaxkde as jk
from tests import oracle
from tests.support import FLOAT32, SCALE, X1, X2, assert_finite

COVARIANCE = SCALE @ SCALE.T


def test_from_scale_preserves_matrix(precision):
    bandwidth = jk.Bandwidth.from_scale(SCALE)
    precision.assert_close(bandwidth.scale, SCALE)
    precision.assert_close(bandwidth.covariance, COVARIANCE)
    precision.assert_close(bandwidth.h, np.sqrt(np.diag(COVARIANCE)))


def test_from_covariance_uses_lower_cholesky_factor(precision):
    bandwidth = jk.Bandwidth.from_covariance(COVARIANCE)
    precision.assert_close(bandwidth.scale, np.linalg.cholesky(COVARIANCE))
    precision.assert_close(bandwidth.covariance, COVARIANCE)
    precision.assert_close(bandwidth.h, np.sqrt(np.diag(COVARIANCE)))


def test_scale_round_trips():
    scale = jk.Bandwidth.from_covariance(COVARIANCE).scale
    FLOAT32.assert_close(jk.Bandwidth.from_scale(scale).covariance, COVARIANCE)


@pytest.mark.parametrize(
    ("data", "widths", "h"),
    [(X1, 0.5, [0.5]), (X2, 0.5, [0.5, 0.5]), (X2, [0.5, 2], [0.5, 2.0])],
    ids=["one column", "scalar", "diagonal"],
)
def test_numeric_bandwidth_is_broadcast_to_diagonal(data, widths, h):
    bandwidth = jk.kde(data, widths).bandwidth
    assert isinstance(bandwidth, jk.Bandwidth)
    assert bandwidth.h.shape == (len(h),)
    assert bandwidth.scale.shape == bandwidth.covariance.shape == (len(h), len(h))
    FLOAT32.assert_close(bandwidth.h, h)
    FLOAT32.assert_close(bandwidth.scale, np.diag(h))
    FLOAT32.assert_close(bandwidth.covariance, np.diag(h) ** 2)


@pytest.mark.parametrize("factor", [1e-25, 1e30])
def test_h_is_accurate_when_covariance_exceeds_float32_range(factor):
    expected = factor * np.sqrt(np.diag(COVARIANCE))
    np.testing.assert_allclose(jk.Bandwidth.from_scale(factor * SCALE).h, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[1.0, 2.0], [2.0, 1.0]], "positive definite"),
        ([[1.0, 1.0], [1.0, 1.0]], "positive definite"),
        ([[1.0, 0.5], [0.0, 1.0]], "symmetric"),
        ([[1.0, 0.0], [0.0, np.nan]], "finite|NaN"),
        (np.ones((2, 3)), "square"),
    ],
)
def test_invalid_covariance_raises(matrix, message):
    with pytest.raises(ValueError, match=message):
        jk.Bandwidth.from_covariance(matrix)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[1.0, 2.0], [2.0, 1.0]], "positive definite"),
        ([[1.0, 1.0], [1.0, 1.0]], "positive definite|singular"),
        ([[1.0, 0.0], [0.0, np.inf]], "finite"),
        (np.ones((2, 3)), "square"),
    ],
)
def test_invalid_scale_raises(matrix, message):
    with pytest.raises(ValueError, match=message):
        jk.Bandwidth.from_scale(matrix)


@pytest.mark.parametrize("constructor", ["from_scale", "from_covariance"])
def test_gradient_at_identity_matches_finite_differences(constructor):
    def criterion(matrix):
        return jk.criteria.mlcv(jk.kde(X2, getattr(jk.Bandwidth, constructor)(matrix)))

    to_scale = np.linalg.cholesky if constructor == "from_covariance" else np.asarray
    gradient = jax.jit(jax.grad(criterion))(np.eye(2))
    expected = oracle.compute_directional_derivative(
        lambda matrix: oracle.mlcv(X2, to_scale(matrix)), np.eye(2), SCALE
    )
    assert_finite(gradient)
    np.testing.assert_allclose(np.sum(gradient * SCALE), expected, rtol=1e-3)


def test_vmap_builds_a_batch_of_bandwidths():
    stack = np.stack([COVARIANCE, 4 * COVARIANCE])
    batch = jax.jit(jax.vmap(jk.Bandwidth.from_covariance))(stack)
    FLOAT32.assert_close(jax.vmap(lambda b: b.covariance)(batch), stack)
