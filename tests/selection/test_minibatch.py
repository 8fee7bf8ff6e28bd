import jax
import numpy as np
import pytest

import jaxkde as jk
from tests.support import X1, assert_same_bandwidth, draw_sample

DATA = draw_sample(3000, 4)


def test_minibatch_search_matches_full_sample_optimum():
    model = jk.kde(DATA, 1.0, weights=np.random.default_rng(0).uniform(0.5, 2, len(DATA)))
    exact = jk.select_bandwidth(model)
    for seed in range(2):
        fit = jk.select_bandwidth(model, batch_size=256, key=jax.random.key(seed))
        assert fit.converged
        assert_same_bandwidth(fit.bandwidth.covariance, exact.bandwidth.covariance, 0.02)
        np.testing.assert_allclose(fit.value, exact.value, rtol=1e-4)


@pytest.mark.slow
def test_minibatch_regression_matches_full_sample_optimum():
    x = DATA[:, 0]
    model = jk.regression(x, np.sin(3 * x) + 0.3 * np.random.default_rng(1).normal(size=len(x)))
    fit = jk.select_bandwidth(model, batch_size=512)
    np.testing.assert_allclose(fit.bandwidth.h, model.bandwidth.h, rtol=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"batch_size": 0}, "positive"), ({"batch_size": 8, "criterion": "scv"}, "mlcv")],
)
def test_invalid_batch_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        jk.select_bandwidth(jk.kde(X1, 1.0), **options)
