import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import jaxkde as jk
from tests import oracle, reference
from tests.support import FLOAT32, KERNELS, Q1, WEIGHTS, X1, N, assert_finite


@reference.parametrize_cases("density_1d")
def test_cdf_matches_reference(case, precision):
    model = jk.kde(case.data, case.params["h"], kernel=case.kernel, weights=case.weights)
    case.check("cdf", model.cdf(case.points), atol=precision.pick(2e-6, 0.0))


@pytest.mark.parametrize("kernel", KERNELS)
def test_infinite_and_nan_queries_give_zero_one_and_nan(kernel):
    model = jk.kde(X1, 0.8, kernel=kernel, weights=WEIGHTS)
    actual = model.cdf([-np.inf, -1e30, 1e3, 1e30, np.inf, np.nan])
    np.testing.assert_allclose(actual, [0, 0, 1, 1, 1, np.nan], rtol=1e-6)
    assert np.nanmax(actual) <= 1


def test_left_tail_has_small_relative_error():
    queries = X1.min() - np.arange(1.0, 7.0)
    np.testing.assert_allclose(jk.kde(X1, 0.6).cdf(queries), oracle.cdf(X1, queries, 0.6), 1e-4)


def test_custom_kernel_matches_laplace_cdf():
    model = jk.kde(X1, 0.8, kernel=lambda u: jnp.exp(-u))
    FLOAT32.assert_close(model.cdf(Q1), stats.laplace.cdf(Q1[:, None], X1, 0.8).mean(axis=1))


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
def test_derivative_equals_pdf(kernel):
    model = jk.kde(X1, 0.8, kernel=kernel, weights=WEIGHTS)
    derivatives = jax.jit(jax.vmap(jax.grad(model.cdf)))(Q1)
    FLOAT32.assert_close(derivatives, oracle.pdf(X1, Q1, 0.8, kernel, WEIGHTS))


def test_gradients_match_finite_differences():
    def compute_total(x, h, w):
        return jk.kde(x, h, weights=w).cdf(Q1).sum()

    def compute_expected(x=X1, h=0.8, w=WEIGHTS):
        return oracle.cdf(x, Q1, h, weights=w).sum()

    compute_gradients = jax.jit(jax.grad(compute_total, (0, 1, 2)))
    x_gradient, h_gradient, weight_gradient = compute_gradients(X1, 0.8, WEIGHTS)
    FLOAT32.assert_close(x_gradient, oracle.gradient(compute_expected, X1))
    FLOAT32.assert_close(h_gradient, oracle.gradient(lambda h: compute_expected(h=h), 0.8))
    FLOAT32.assert_close(weight_gradient, oracle.gradient(lambda w: compute_expected(w=w), WEIGHTS))
    valid_mask = np.arange(N) % 3 > 0
    assert_finite(compute_gradients(np.where(valid_mask, X1, np.nan), 0.8, WEIGHTS * valid_mask))


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(power=st.integers(-30, 30), shift=st.sampled_from([0.0, -50.0, 1e6]))
def test_is_equivariant_under_shift_and_scale(power, shift):
    unit = 10.0**power
    model = jk.kde((X1 + shift) * unit, 0.8 * unit)
    FLOAT32.assert_close(model.cdf((Q1 + shift) * unit), oracle.cdf(X1, Q1, 0.8))


def test_cdf_preserves_timestamp_precision():
    times = 1.7e9 + np.array([0, 0.4, 1.1, 3e7, 3e7 + 0.4, 3e7 + 1.1])
    actual = jk.kde(times, 0.5).cdf(times + 0.3)
    FLOAT32.assert_close(actual, oracle.cdf(times, times + 0.3, 0.5))


def test_result_has_the_query_shape():
    model = jk.kde(X1, 0.8)
    assert model.cdf(0.5).shape == ()
    assert model.cdf(Q1.reshape(2, 3)).shape == (2, 3)
