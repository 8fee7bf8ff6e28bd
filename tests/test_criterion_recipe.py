"""The recipe in CONTRIBUTING.md: one `register_criterion` call makes a criterion a selector."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxkde as jk
from jaxkde._estimators.density import DensityEstimator
from jaxkde._estimators.local_polynomial import RegressionEstimator
from jaxkde._estimators.wrapping import get_estimator
from jaxkde.criteria._registry import CRITERIA, register_criterion
from tests import oracle
from tests.support import WEIGHTS, X1
from tests.tolerances import draw_responses

Y = draw_responses(X1 / 3)


def penalized_mlcv(model):
    estimator = get_estimator(model)
    log_likelihood = estimator.dataset.compute_mean(estimator.compute_padded_loo_logpdf())
    return -log_likelihood - 0.1 * jnp.log(model.bandwidth.h).sum()


def quartic_cv(model):
    estimator = get_estimator(model)
    residuals = estimator.responses - estimator.compute_padded_loo_means()
    return estimator.dataset.compute_mean(residuals.reshape(-1) ** 4)


@pytest.fixture(autouse=True)
def _register_criteria():
    register_criterion(DensityEstimator)(penalized_mlcv)
    register_criterion(RegressionEstimator)(quartic_cv)
    yield
    del CRITERIA["penalized_mlcv"], CRITERIA["quartic_cv"]


def test_density_criterion_selects_dense_optimum():
    def compute_loss(h):
        return oracle.mlcv(X1, h, weights=WEIGHTS) - 0.1 * np.log(h)

    expected, _ = oracle.minimize_on_grid(compute_loss, 0.1, 3)
    actual = jk.kde(X1, "penalized_mlcv", weights=WEIGHTS).bandwidth.h
    np.testing.assert_allclose(actual, expected, rtol=1e-2)


def test_regression_criterion_selects_dense_optimum():
    def compute_loss(h):
        return np.average((Y - oracle.loo_predict(X1, Y, h, weights=WEIGHTS)) ** 4, weights=WEIGHTS)

    expected, _ = oracle.minimize_on_grid(compute_loss, 0.1, 3)
    actual = jk.regression(X1, Y, "quartic_cv", weights=WEIGHTS).bandwidth.h
    np.testing.assert_allclose(actual, expected, rtol=1e-2)
