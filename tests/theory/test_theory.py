import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import signal, stats

import jaxkde as jk
from jaxkde import theory
from tests.reference import parametrize_cases
from tests.support import KERNELS, SCALE, WEIGHTS, X1, X2

NORMAL = theory.marron_wand(1)
SQRT_PI = np.sqrt(np.pi)


def get_kernel_distribution(kernel):
    if kernel == "gaussian":
        return stats.norm()
    a = ("uniform", "epanechnikov", "biweight", "triweight").index(kernel) + 1
    return stats.beta(a, a, loc=-1, scale=2)


def compute_dense_mise(h, n, distribution, kernel, limits=(-9, 9)):
    """Compute the MISE in float64, on a fine grid that is aligned with the bin edges."""
    step = h / 200
    x = (np.arange(200 * (limits[0] // h), 200 * (limits[1] // h)) + 0.5) * step
    f = distribution.pdf(x)
    if kernel == "histogram":
        mean, roughness = np.repeat(f.reshape(-1, 200).mean(axis=1), 200), 1
    else:
        masses = np.diff(get_kernel_distribution(kernel).cdf((np.arange(-1400, 1402) - 0.5) / 200))
        mean, roughness = (
            signal.fftconvolve(f, masses, "same"),
            getattr(jk.kernels, kernel).roughness,
        )
    return step * ((mean - f) ** 2 - mean**2 / n).sum() + roughness / (n * h)


@parametrize_cases("marron_wand")
def test_marron_wand_mise_matches_reference(case, x64):
    params = case.params
    density = theory.marron_wand(params["number"])
    assert_allclose(density.means, params["means"], atol=1e-14)
    assert_allclose(density.scales, params["sds"])
    assert_allclose(density.weights, params["weights"])
    # Zero-weight components give all densities one shape, and so one compilation.
    padding = (0, 9 - len(params["sds"]))
    padded = [np.pad(params[name], padding, "edge") for name in ("means", "sds")]
    density = theory.NormalMixture(np.pad(params["weights"], padding), *padded)
    optimum = theory.optimal_bandwidth(params["n"], density, exact=True)
    case.check("h_mise", optimum)
    errors = theory.mise([optimum, *params["h"]], params["n"], density)
    case.check("mise", errors[0])
    case.check("mise_at_h", errors[1:])


@pytest.mark.parametrize("kernel", [*KERNELS, "histogram"])
def test_float32_mise_is_accurate_for_large_n(kernel):
    h = float(theory.optimal_bandwidth(10**6, NORMAL, kernel=kernel))
    expected = compute_dense_mise(h, 10**6, stats.norm, kernel)
    assert_allclose(theory.mise(h, 10**6, NORMAL, kernel=kernel), expected, rtol=2e-4)


def test_asymptotic_constants_match_closed_forms():
    assert_allclose(theory.roughness(NORMAL, 1), 1 / (4 * SQRT_PI), rtol=1e-6)
    assert_allclose(theory.roughness(NORMAL, 2), 3 / (8 * SQRT_PI), rtol=1e-6)
    assert_allclose(theory.optimal_bandwidth(1000, NORMAL, kernel="histogram"), 0.349083, rtol=1e-5)
    factors = (1, 2.2138044, 2.6226153, 2.9781059, 1.7400571)
    inefficiencies = (1.0513052, 1, 1.0061360, 1.0134988, 1.0758287)
    for kernel, c, inefficiency in zip(KERNELS, factors, inefficiencies, strict=True):
        h = theory.optimal_bandwidth(10**5, NORMAL, kernel=kernel)
        assert_allclose(h, c * 0.105922, rtol=1e-5)
        assert_allclose(theory.inefficiency(kernel), inefficiency, rtol=1e-7)
        minimum_amise = 1.25e-4 * (inefficiency * 3 / 5**1.5) ** 0.8 * (3 / (8 * SQRT_PI)) ** 0.2
        assert_allclose(theory.amise(h, 10**5, NORMAL, kernel=kernel), minimum_amise, rtol=1e-5)


def test_pointwise_errors_match_closed_forms():
    x, h, f = np.array([-1.3, 0.2, 2.1]), 0.5, stats.norm.pdf
    mean = f(x, 0, np.hypot(1, h))
    variance = (f(x, 0, np.sqrt(1 + h * h / 2)) / (2 * SQRT_PI * h) - mean**2) / 50
    assert_allclose(theory.mse(x, h, 50, NORMAL), (mean - f(x)) ** 2 + variance, rtol=1e-4)
    leading = h * h * (x * x - 1) * f(x) / 2
    assert_allclose(theory.bias(x, h, jax.scipy.stats.norm.pdf, exact=False), leading, rtol=1e-4)
    bins = {"kernel": "histogram", "origin": 0.05}
    left = 0.05 + np.floor((x - 0.05) / h) * h
    p = stats.norm.cdf(left + h) - stats.norm.cdf(left)
    assert_allclose(theory.bias(x, h, NORMAL, **bins), p / h - f(x), rtol=1e-4)
    assert_allclose(theory.variance(x, h, 50, NORMAL, **bins), p * (1 - p) / 50 / h**2, rtol=1e-4)
    leading = -x * f(x) * (h - 2 * (x - left)) / 2
    assert_allclose(theory.bias(x, h, NORMAL, exact=False, **bins), leading, rtol=1e-4)


@pytest.mark.parametrize(("mean", "scale"), [(1e4, 1.0), (3.0, 1e-4), (0.0, 1e8)])
def test_density_function_is_located_at_any_shift_and_scale(mean, scale):
    actual = theory.mise(0.067 * scale, 10**6, lambda x: jax.scipy.stats.norm.pdf(x, mean, scale))
    assert_allclose(
        actual * scale, compute_dense_mise(0.067, 10**6, stats.norm, "gaussian"), rtol=2e-4
    )


@pytest.mark.parametrize("kernel", ["epanechnikov", "histogram"])
@pytest.mark.parametrize("name", ["cauchy", "expon", "uniform"])
@pytest.mark.slow_cases("expon")
def test_mise_is_accurate_with_heavy_tails_and_jumps(name, kernel):
    actual = theory.mise(0.125, 1000, getattr(jax.scipy.stats, name).pdf, kernel=kernel)
    expected = compute_dense_mise(0.125, 1000, getattr(stats, name), kernel, (-60, 60))
    assert_allclose(actual, expected, rtol=2e-4)


def test_function_roughness_matches_closed_forms():
    assert_allclose(theory.roughness(jax.scipy.stats.cauchy.pdf, 2), 3 / (4 * np.pi), rtol=1e-5)
    assert_allclose(theory.roughness("biweight", 2), 22.5, rtol=1e-5)
    assert_allclose(theory.roughness(jax.scipy.stats.laplace.pdf, 1), 0.25, rtol=1e-5)
    assert_allclose(
        theory.roughness(lambda x: jax.scipy.stats.beta.pdf(x, 3, 3), 2), 720, rtol=1e-5
    )


@pytest.mark.parametrize(
    ("density", "message"),
    [
        (lambda x: jnp.exp(-x * x), "area"),
        (lambda x: 0.75 * (1 - x * x), "negative"),
        (lambda x: jnp.exp(-x / 2) / jnp.sqrt(2 * jnp.pi * x), "unbounded"),
        (jax.scipy.stats.laplace.pdf, "corner"),
        (jax.scipy.stats.uniform.pdf, "jump"),
        (lambda x: jax.scipy.stats.gamma.pdf(x, 2.4), "steep"),
        ([1, 2], "NormalMixture"),
    ],
)
def test_invalid_density_raises_value_error(density, message):
    with pytest.raises(ValueError, match=message):
        theory.amise(0.3, 100, density)


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov", "histogram"])
def test_mise_and_miae_match_simulation(kernel):
    n, h, step = 100, 0.5, 0.025
    x = (np.arange(-280, 280) + 0.5) * step
    errors = []
    for draws in np.random.default_rng(0).normal(size=(1000, n)):
        if kernel == "histogram":
            terms = x[:, None] // h == draws // h
        else:
            u = (x[:, None] - draws) / h
            terms = np.maximum(0.75 * (1 - u * u), 0)
            terms = np.exp(-u * u / 2) / np.sqrt(2 * np.pi) if kernel == "gaussian" else terms
        errors.append(terms.mean(axis=1) / h)
    errors = np.array(errors) - stats.norm.pdf(x)
    for measure, losses in ((theory.mise, errors**2), (theory.miae, abs(errors))):
        losses = step * losses.sum(axis=1)
        assert abs(measure(h, n, NORMAL, kernel=kernel) - losses.mean()) < 3 * stats.sem(losses)


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov", "uniform"])
def test_kde_ise_matches_dense_quadrature(kernel):
    x, step = np.linspace(-9, 12, 100_001, retstep=True)
    estimate = (
        get_kernel_distribution(kernel).pdf((x[:, None] - X1) / 0.7) @ WEIGHTS / WEIGHTS.sum() / 0.7
    )
    expected = step * ((estimate - stats.norm.pdf(x)) ** 2).sum()
    model = jk.kde(X1, 0.7, kernel=kernel, weights=WEIGHTS)
    assert_allclose(theory.ise(model, NORMAL), expected, rtol=2e-4)
    batch = jax.jit(jax.vmap(lambda h: theory.ise(model.with_bandwidth(h), NORMAL)))
    assert_allclose(batch(jnp.array([0.7, 1.0]))[0], expected, rtol=2e-4)


@pytest.mark.slow
def test_large_sample_ise_matches_dense_quadrature():
    x, (nodes, step) = (
        np.random.default_rng(0).normal(size=40_000),
        np.linspace(-6, 6, 241, retstep=True),
    )
    errors = stats.norm.pdf(nodes[:, None], x, 0.12).mean(axis=1) - stats.norm.pdf(nodes)
    assert_allclose(theory.ise(jk.kde(x, 0.12), NORMAL), step * (errors**2).sum(), rtol=2e-3)


def test_histogram_ise_matches_closed_form():
    histogram = jk.histogram([0.0], 2.0, origin=-1.0)
    expected = 0.5 - (2 * stats.norm.cdf(1) - 1) + 1 / (2 * SQRT_PI)
    assert_allclose(theory.ise(histogram, NORMAL), expected, rtol=1e-5)


def test_bivariate_mixture_matches_closed_forms():
    means, covariance = np.array([[0.0, 0.0], [2.0, 1.0]]), SCALE @ SCALE.T
    density = pickle.loads(pickle.dumps(theory.NormalMixture([1, 1], means, [SCALE, SCALE])))

    def overlap(left, right, covariance):
        return stats.multivariate_normal(cov=covariance).pdf(left[:, None] - right).mean()

    scale = np.array([[0.15, 0], [0.1, 0.2]])
    kernel_covariance, bandwidth = scale @ scale.T, jk.Bandwidth.from_scale(scale)
    omega0, omega1, omega2 = (
        overlap(means, means, 2 * covariance + a * kernel_covariance) for a in range(3)
    )
    expected = (1 / (4 * np.pi * 0.03) - omega2) / 1e6 + omega2 - 2 * omega1 + omega0
    assert_allclose(theory.mise(bandwidth, 10**6, density), expected, rtol=1e-5)
    expected = (
        overlap(X2, X2, 2 * kernel_covariance)
        - 2 * overlap(X2, means, covariance + kernel_covariance)
        + omega0
    )
    assert_allclose(theory.ise(jk.kde(X2, bandwidth), density), expected, rtol=1e-5)
    assert_allclose(density.pdf(X2).mean(), overlap(X2, means, covariance), rtol=1e-5)
    draws = density.sample(jax.random.key(0), 100_000)
    assert_allclose(np.cov(draws.T), covariance + np.cov(means.T, ddof=0), rtol=0.03)


@pytest.mark.parametrize("kernel", ["gaussian", "uniform", "histogram"])
@pytest.mark.slow_cases("uniform|histogram")
def test_gradients_match_finite_differences_and_optimum_minimizes_mise(kernel, x64):
    for measure in (theory.mise, theory.miae):
        gradient = jax.grad(lambda h, measure=measure: measure(h, 100, NORMAL, kernel=kernel))(0.31)
        below, above = measure(np.array([0.31 - 1e-7, 0.31 + 1e-7]), 100, NORMAL, kernel=kernel)
        assert_allclose(gradient, (above - below) / 2e-7, rtol=1e-4)
    optimum = theory.optimal_bandwidth(100, NORMAL, exact=True, kernel=kernel)
    assert (
        theory.mise(optimum * np.array([0.999, 1, 1.001]), 100, NORMAL, kernel=kernel).argmin() == 1
    )


def test_optimum_is_proportional_to_the_scale():
    def find_optimum(scale):
        return theory.optimal_bandwidth(100, theory.NormalMixture(1, 0, scale), exact=True)

    assert_allclose(jax.jit(jax.grad(find_optimum))(2.0), 0.4454725, rtol=1e-4)


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(st.floats(-1e6, 1e6), st.floats(1e-3, 1e6))
def test_mise_is_equivariant_under_shift_and_scale(shift, scale):
    actual = theory.mise(0.445 * scale, 100, theory.NormalMixture(1, shift, scale))
    assert_allclose(actual * scale, 0.0054097457, rtol=1e-5)
