import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import jaxkde as jk
from benchmarks import study_matrix
from tests import dense, oracle
from tests.support import SCALE, WEIGHTS, X1, X2, N


def sharpen_rows(data, scale, weights, variance=1.0):
    """Return the rows, moved half way to their local means, and the multiplier of H."""
    w, root = weights / weights.sum(), np.sqrt(variance) * scale
    log_kernels = oracle.compute_log_kernel_matrix(data, data, root, "gaussian")
    widening = min((w @ np.exp(log_kernels - log_kernels[0, 0]) @ w / (w @ w)) ** (1 / 12), 2)
    log_kernels = oracle.compute_log_kernel_matrix(data, data, widening * root, "gaussian")
    return (data + special.softmax(log_kernels + np.log(w), axis=1) @ data) / 2, widening


@pytest.mark.slow_cases("uniform")
@pytest.mark.parametrize(("kernel", "variance"), [("gaussian", 1), ("uniform", 1 / 4)])
def test_rows_and_bandwidth_match_dense_sums(kernel, variance):
    model = jk.debias(jk.kde(X2, jk.Bandwidth.from_scale(SCALE), kernel=kernel, weights=WEIGHTS))
    rows, widening = sharpen_rows(X2, SCALE, WEIGHTS, variance)
    np.testing.assert_allclose(model.data, rows, atol=1e-5)
    np.testing.assert_allclose(model.bandwidth.scale, widening * SCALE, rtol=1e-5)
    expected = oracle.pdf(rows, X2, widening * SCALE, kernel, WEIGHTS)
    np.testing.assert_allclose(model.pdf(X2), expected, rtol=1e-4)


@pytest.mark.slow
def test_offset_units_order_and_omitted_rows_have_no_effect():
    rows, widening = sharpen_rows(X1[:-1], 0.5, np.ones(N - 1))
    data = np.append(np.nan, 1.7e9 + 1e-2 * X1[-2::-1])
    model = jk.debias(jk.kde(data, 5e-3, nan_policy="omit"))
    np.testing.assert_allclose((model.data[:0:-1] - 1.7e9) / 1e-2, rows, atol=1e-4)
    np.testing.assert_allclose(model.bandwidth.h, widening * 5e-3, rtol=1e-5)


@pytest.mark.slow
def test_gradients_match_finite_differences_under_jit_and_vmap(x64):
    def compute_loss(data, h):
        return jk.debias(jk.kde(data, h)).logpdf(1.0)

    def compute_expected(data, h):
        rows, widening = sharpen_rows(data, h, np.ones(N))
        return oracle.logpdf(rows, [1.0], widening * h)[0]

    in_data, in_h = jax.jit(jax.vmap(jax.grad(compute_loss, (0, 1)), (0, None)))(X1[None], 0.5)
    expected = oracle.gradient(lambda data: compute_expected(data, 0.5), X1)
    np.testing.assert_allclose(in_data[0], expected, atol=1e-7)
    expected = oracle.gradient(lambda h: compute_expected(X1, h), 0.5)
    np.testing.assert_allclose(in_h[0], expected, atol=1e-7)


@pytest.mark.slow
def test_periodic_rows_move_across_the_cut_and_categories_stay():
    rng = np.random.default_rng(0)
    angles, codes = rng.uniform(0, 6, N), rng.integers(0, 2, N)
    frame = pd.DataFrame({"angle": angles, "kind": np.array(["a", "b"])[codes]})
    model = jk.debias(jk.kde(frame, [0.4, 0.1], periods={"angle": 6}))
    h, smoothing = np.float64(model.bandwidth.h)

    def compute_log_density(shift):
        matrix = dense.compute_continuous_kernel(angles + shift, angles, h, period=6)
        return np.log((matrix * dense.compute_unordered_kernel(codes, codes, 0.1, 2)).sum(1))

    expected = angles + h * h / 2 * oracle.gradient(compute_log_density, 0.0)
    np.testing.assert_allclose((model.data["angle"] - expected + 3) % 6, 3, atol=1e-5)
    assert model.data["kind"].tolist() == frame["kind"].tolist()
    assert h > 0.4
    assert smoothing == np.float32(0.1)


@pytest.mark.slow
def test_bounds_hold_and_the_bias_at_a_bound_falls():
    """Quantiles stand for a sample without noise, so the error is all bias."""
    truth, nodes = stats.beta(1, 3), np.linspace(0, 1, 401)
    pilot = jk.kde(truth.ppf((np.arange(2000) + 0.5) / 2000), 0.04, bounds=(0, 1))
    model = jk.debias(pilot)
    assert 0 < model.data.min() < model.data.max() < 1
    assert model.pdf(-1e-3) == 0
    np.testing.assert_allclose(dense.integrate_on_grid(model.pdf(nodes), [nodes]), 1, rtol=1e-4)
    error, plain_error = (
        np.mean((estimate.pdf(nodes) - truth.pdf(nodes)) ** 2)
        for estimate in (model, pilot.with_bandwidth(model.bandwidth))
    )
    assert error < 0.5 * plain_error


@pytest.mark.slow
@pytest.mark.parametrize("d", [2, 8])
def test_integrated_error_is_below_the_pilots(d):
    rng, log_ratios = np.random.default_rng(11), []
    for mixture in [study_matrix.draw_mixture(rng, d) for _ in range(6)]:
        pilot = jk.kde(study_matrix.draw_sample(rng, mixture, 600))
        debiased_error, pilot_error = (
            study_matrix.compute_ise(
                np.float64(model.data), np.float64(model.bandwidth.covariance), mixture
            )
            for model in (jk.debias(pilot), pilot)
        )
        log_ratios.append(np.log(debiased_error / pilot_error))
    assert np.mean(log_ratios) < np.log(0.95)


def test_invalid_pilots_raise():
    with pytest.raises(TypeError, match="pilot must be a model made by kde"):
        jk.debias(X1)
    with pytest.raises(ValueError, match="one bandwidth for all rows"):
        jk.debias(jk.kde(X1, 1.0, widths=WEIGHTS))
    with pytest.raises(ValueError, match="only categories"):
        jk.debias(jk.kde(pd.DataFrame({"kind": ["a", "b"]}), 0.2))
