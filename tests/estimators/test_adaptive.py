import pickle

import jax
import numpy as np
import pytest

import jaxkde as jk
from tests import oracle
from tests.support import FLOAT32, Q1, Q2, SCALE, WEIGHTS, X1, X2, N, assert_finite


def compute_expected_logpdf(x=X1, h=0.8, alpha=0.5, weights=None):
    widths = oracle.compute_adaptive_factors(x, h, weights=weights, alpha=alpha)
    return oracle.logpdf(x, Q1, h, weights=weights, widths=widths)


@pytest.mark.parametrize("kernel", ["gaussian", "biweight", ["gaussian", "uniform"]], ids=str)
@pytest.mark.slow_cases("float64")
def test_weighted_full_bandwidth_matches_oracle(kernel, precision):
    pilot = jk.kde(X2, jk.Bandwidth.from_scale(SCALE), kernel=kernel, weights=WEIGHTS)
    model, widths = jk.adaptive(pilot), oracle.compute_adaptive_factors(X2, SCALE, kernel, WEIGHTS)
    precision.assert_close(model.widths, widths)
    precision.assert_close(model.logpdf(Q2), oracle.logpdf(X2, Q2, SCALE, kernel, WEIGHTS, widths))
    precision.assert_close(
        model.loo_logpdf(), oracle.loo_logpdf(X2, SCALE, kernel, WEIGHTS, widths)
    )
    np.testing.assert_array_equal(pilot.widths, np.ones(N))


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("alpha", [0, 0.5, 1])
def test_alpha_and_normalize_match_oracle(alpha, normalize):
    model = jk.adaptive(jk.kde(X1, 0.8), alpha=alpha, normalize=normalize)
    widths = oracle.compute_adaptive_factors(X1, 0.8, alpha=alpha, normalize=normalize)
    FLOAT32.assert_close(model.widths, widths)
    FLOAT32.assert_close(model.pdf(Q1), oracle.pdf(X1, Q1, 0.8, widths=widths))
    FLOAT32.assert_close(model.cdf(Q1), oracle.cdf(X1, Q1, 0.8, widths=widths))


def test_logpdf_matches_oracle_in_far_tails():
    queries, widths = Q1 * 100, oracle.compute_adaptive_factors(X1, 0.8)
    actual = jk.adaptive(jk.kde(X1, 0.8)).logpdf(queries)
    FLOAT32.assert_close(actual, oracle.logpdf(X1, queries, 0.8, widths=widths))


@pytest.mark.parametrize(("unit", "shift"), [(1e-12, 0), (1e30, 0), (1, 1.7e9)])
def test_is_equivariant_under_shift_and_scale(unit, shift):
    model = jk.adaptive(jk.kde(X1 * unit + shift, 0.8 * unit))
    FLOAT32.assert_close(model.logpdf(Q1 * unit + shift) + np.log(unit), compute_expected_logpdf())


def test_weights_spanning_300_orders_of_magnitude_match_oracle():
    weights = np.geomspace(1e-300, 1, N)
    model = jk.adaptive(jk.kde(X1, 0.8, weights=weights))
    FLOAT32.assert_close(model.logpdf(Q1), compute_expected_logpdf(weights=weights))


def test_zero_weights_delete_rows():
    valid_mask = np.arange(N) % 3 > 0
    x, weights = np.where(valid_mask, X1, np.nan), WEIGHTS * valid_mask

    def compute_total(x, h, weights):
        return jk.adaptive(jk.kde(x, h, weights=weights)).logpdf(Q1).sum()

    expected = compute_expected_logpdf(X1[valid_mask], weights=WEIGHTS[valid_mask]).sum()
    value, gradients = jax.jit(jax.value_and_grad(compute_total, (0, 1, 2)))(x, 0.8, weights)
    FLOAT32.assert_close([value, compute_total(x, 0.8, weights)], expected)
    assert_finite(gradients)


def test_gradients_pass_through_the_pilot():
    def compute_total(x, h, alpha):
        return jk.adaptive(jk.kde(x, h), alpha=alpha).logpdf(Q1).sum()

    x_gradient, h_gradient, alpha_gradient = jax.jit(jax.grad(compute_total, (0, 1, 2)))(
        X1, 0.8, 0.5
    )
    FLOAT32.assert_close(
        x_gradient, oracle.gradient(lambda x: compute_expected_logpdf(x).sum(), X1)
    )
    FLOAT32.assert_close(
        h_gradient, oracle.gradient(lambda h: compute_expected_logpdf(h=h).sum(), 0.8)
    )
    FLOAT32.assert_close(
        alpha_gradient, oracle.gradient(lambda a: compute_expected_logpdf(alpha=a).sum(), 0.5)
    )


def test_vmap_over_alpha_gives_nan_for_invalid_alpha():
    pilot = jk.kde(X1, 0.8)
    actual = jax.vmap(lambda alpha: jk.adaptive(pilot, alpha=alpha).logpdf(Q1))(np.array([0.3, 2]))
    FLOAT32.assert_close(actual[0], compute_expected_logpdf(alpha=0.3))
    assert np.isnan(actual[1]).all()


def test_pickle_and_with_bandwidth_preserve_widths():
    model = pickle.loads(pickle.dumps(jk.adaptive(jk.kde(X1, 0.8)))).with_bandwidth(0.5)
    widths = oracle.compute_adaptive_factors(X1, 0.8)
    FLOAT32.assert_close(model.logpdf(Q1), oracle.logpdf(X1, Q1, 0.5, widths=widths))


def test_mlcv_selects_the_global_bandwidth():
    widths = oracle.compute_adaptive_factors(X1, 0.8)
    h, _ = oracle.minimize_on_grid(
        lambda h: -oracle.loo_logpdf(X1, h, widths=widths).mean(), 0.1, 3
    )
    fit = jk.select_bandwidth(jk.adaptive(jk.kde(X1, 0.8)), "mlcv")
    np.testing.assert_allclose(fit.bandwidth.h, h, rtol=0.01)


@pytest.mark.parametrize("alpha", [-0.1, 1.5, np.nan, [0.2, 0.5]], ids=str)
def test_invalid_alpha_raises(alpha):
    with pytest.raises(ValueError, match="alpha"):
        jk.adaptive(jk.kde(X1, 0.8), alpha=alpha)


def test_pilot_must_be_a_kde():
    with pytest.raises(TypeError, match="pilot"):
        jk.adaptive(X1)


def test_repr_lists_the_adaptive_trait():
    assert repr(jk.adaptive(jk.kde(X1, 0.8))) == f"KDE({N} rows × 1, gaussian, h=0.8, adaptive)"
