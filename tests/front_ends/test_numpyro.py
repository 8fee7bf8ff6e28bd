import jax
import numpy as np
import numpyro
import pandas as pd
import pytest
from numpyro import distributions
from numpyro.infer import MCMC, NUTS
from scipy import special

import jaxkde as jk
from tests import oracle
from tests.support import Q1, Q2, X1, X2


@pytest.mark.parametrize(("data", "queries"), [(X1, Q1), (X2, Q2)], ids=["flat", "two_columns"])
def test_distribution_matches_the_model_as_a_jit_argument(data, queries):
    prior = jk.kde(data, 0.7).to_numpyro()
    assert (prior.batch_shape, prior.event_shape) == ((), data.shape[1:])
    assert prior.support.event_dim == prior.event_dim
    actual = jax.jit(lambda prior: prior.log_prob(queries))(prior)
    np.testing.assert_allclose(actual, oracle.logpdf(data, queries, 0.7), rtol=1e-5)
    assert prior.sample(jax.random.key(0), (3, 4)).shape == (3, 4, *data.shape[1:])
    np.testing.assert_allclose(prior.mean, data.mean(0), rtol=1e-5)
    np.testing.assert_allclose(prior.variance, data.var(0) + 0.49, rtol=1e-5)


def test_support_follows_bounds_and_periods():
    data = 100 + np.random.default_rng(0).random((20, 4))
    model = jk.kde(data, 0.2, bounds={0: (99, None), 1: (None, 102)}, periods={2: (100, 103)})
    support = model.to_numpyro().support
    rows = [[99.5, 0, 101, -9], [98, 0, 101, 0], [100, 103, 101, 0], [100, 0, 104, 0]]
    assert support(np.array(rows)).tolist() == [True, False, False, False]
    np.testing.assert_allclose(distributions.biject_to(support)(np.zeros(4)), [100, 101, 101.5, 0])


def test_categories_raise():
    with pytest.raises(ValueError, match="in column 'kind'"):
        jk.kde(pd.DataFrame({"x": [0.0, 1], "kind": ["a", "b"]}), 0.2).to_numpyro()


def draw_posterior(prior, observation):
    def model():
        likelihood = distributions.Normal(numpyro.sample("x", prior), 1.0)
        numpyro.sample("y", likelihood, obs=observation)

    mcmc = MCMC(NUTS(model), num_warmup=400, num_samples=6000, progress_bar=False)
    mcmc.run(jax.random.key(0))
    return np.asarray(mcmc.get_samples()["x"])


@pytest.mark.slow
def test_nuts_recovers_the_conjugate_mixture_posterior():
    h, observation = 0.8, np.array([1.0, 2.0])
    weights = special.softmax(-((X2 - observation) ** 2).sum(1) / (2 * (1 + h * h)))
    means = (X2 + h * h * observation) / (1 + h * h)
    covariance = np.cov(means.T, aweights=weights, ddof=0) + h * h / (1 + h * h) * np.eye(2)
    draws = draw_posterior(jk.kde(X2, h).to_numpyro(), observation)
    np.testing.assert_allclose(draws.mean(0), weights @ means, atol=0.06)
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.07)
