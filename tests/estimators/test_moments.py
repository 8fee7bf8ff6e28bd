import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxkde as jk
from tests import dense, oracle
from tests.support import KERNELS, SCALE, WEIGHTS, X1, X2, N

WIDTHS = np.random.default_rng(3).uniform(0.5, 2, N)
POSITIVE = abs(X2) / abs(X2).max()


def compute_expected_covariance(data, kernel_covariance, weights=WEIGHTS, widths=1.0):
    mean_square = np.average(np.broadcast_to(widths, N) ** 2, weights=weights)
    return np.cov(data.T, aweights=weights, ddof=0) + mean_square * kernel_covariance


def integrate_moments(model, axes):
    nodes = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    density = np.asarray(model.pdf(nodes if len(axes) > 1 else axes[0]))[..., None]
    mean = dense.integrate_on_grid(density * nodes, axes)
    products = (nodes - mean)[..., None] * (nodes - mean)[..., None, :]
    return mean, dense.integrate_on_grid(density[..., None] * products, axes)


@pytest.mark.parametrize("kernel", KERNELS)
def test_radial_kernel_with_weights_and_widths(kernel):
    model = jk.kde(
        X2, jk.Bandwidth.from_scale(SCALE), kernel=kernel, weights=WEIGHTS, widths=WIDTHS
    )
    variance = 1 if kernel == "gaussian" else 1 / (4 + 2 * oracle.POWERS[kernel])
    expected = compute_expected_covariance(X2, variance * SCALE @ SCALE.T, widths=WIDTHS)
    np.testing.assert_allclose(model.covariance(), expected, rtol=1e-5)
    np.testing.assert_allclose(model.mean(), np.average(X2, 0, WEIGHTS), rtol=1e-5)


def test_product_kernel_with_a_full_matrix():
    model = jk.kde(X2, jk.Bandwidth.from_scale(SCALE), kernel=["uniform", "gaussian"])
    expected = compute_expected_covariance(X2, SCALE @ np.diag([1 / 3, 1]) @ SCALE.T, None)
    np.testing.assert_allclose(model.covariance(), expected, rtol=1e-5)


@pytest.mark.slow_cases("biweight|lambda")
@pytest.mark.parametrize(
    ("kernel", "bounds"),
    [("gaussian", (0, 1)), ("biweight", (None, 1)), (lambda u: jnp.exp(-u), (0, 1))],
)
def test_bounded_column_matches_quadrature(x64, kernel, bounds):
    for h in (0.03, 0.3, 30 if bounds[0] == 0 else 0.6):
        options = {"kernel": kernel, "bounds": bounds, "weights": WEIGHTS, "widths": WIDTHS}
        model = jk.kde(POSITIVE[:, 0], h, **options)
        mean, covariance = integrate_moments(model, [np.linspace(-2 * (bounds[0] != 0), 1, 20001)])
        assert model.mean().shape == model.covariance().shape == ()
        np.testing.assert_allclose(model.mean(), mean[0], rtol=1e-6)
        np.testing.assert_allclose(model.covariance(), covariance[0, 0], rtol=1e-6)


@pytest.mark.slow
def test_bounded_and_unbounded_columns_match_quadrature():
    model = jk.kde(POSITIVE, [0.2, 0.1], bounds={0: (0, None)})
    mean, covariance = integrate_moments(model, [np.linspace(0, 2.5, 201), np.linspace(-1, 2, 201)])
    np.testing.assert_allclose(model.mean(), mean, rtol=1e-4)
    np.testing.assert_allclose(model.covariance(), covariance, rtol=1e-4)


@pytest.mark.slow
def test_bounded_gradient_matches_finite_differences(x64):
    @jax.jit
    def compute_variance(h):
        return jk.kde(POSITIVE[:, 0], h, bounds=(0, None)).covariance()

    expected = oracle.gradient(compute_variance, 0.2)
    np.testing.assert_allclose(jax.grad(compute_variance)(0.2), expected, rtol=1e-6)


def test_gradient_in_weights_includes_zero_weights():
    weights = np.where(np.arange(N) == 3, 0, WEIGHTS)
    compute_gradient = jax.grad(lambda w: jk.kde(X1, 0.5, weights=w).mean())
    expected = (X1 - np.average(X1, weights=weights)) / weights.sum()
    actual = jax.jit(jax.vmap(compute_gradient))(weights[None])[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-7)


def test_dates_keep_their_precision_and_omit_missing_rows():
    start = np.datetime64("2026-03-01T00:00:00", "ms")
    times = np.append(start + np.array([0, 1000, 5000], "m8[ms]"), np.datetime64("NaT", "ms"))
    model = jk.kde(times, 2.0, nan_policy="omit")
    assert abs(model.mean() - start - np.timedelta64(2, "s")) < np.timedelta64(1, "ms")
    np.testing.assert_allclose(model.covariance(), np.var([0, 1, 5]) + 4, rtol=1e-5)


@pytest.mark.parametrize("method", ["mean", "covariance"])
def test_periods_and_categories_raise(method):
    with pytest.raises(ValueError, match=f"{method} is undefined on a circle.*column 1"):
        getattr(jk.kde(X2, 1.0, periods=[None, 7]), method)()
    with pytest.raises(ValueError, match="categories in column 'kind'"):
        getattr(jk.kde(pd.DataFrame({"x": [0.0, 1], "kind": ["a", "b"]}), 0.2), method)()
