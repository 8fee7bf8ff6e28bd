"""Densities with bounds."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxkde as jk
from jaxkde._estimators.wrapping import get_estimator
from tests import dense
from tests.support import (
    WEIGHTS,
    N,
    assert_finite,
    make_read_only,
    may_not_converge,
    replace_fields,
)

RNG = np.random.default_rng(0)
X = make_read_only(RNG.beta(1, 2, N))
XY = make_read_only(np.column_stack([X, X + RNG.normal(0, 0.3, N)]))
GRID = np.linspace(0, 1, 401)
MODELS = {
    "gaussian": lambda: jk.kde(X, 0.15, bounds=(0, 1), weights=WEIGHTS),
    "wide": lambda: jk.kde(X, 2.0, bounds=(0, 1), weights=WEIGHTS),
    "biweight": lambda: jk.kde(X, 0.4, bounds=(0, 1), kernel="biweight"),
    "adaptive": lambda: jk.adaptive(jk.kde(X, 0.15, bounds=(0, 1))),
}


def test_evenly_spaced_rows_give_uniform_density():
    model = jk.kde((np.arange(100) + 0.5) / 100, 0.1, bounds=(0, 1))
    assert_allclose(model.pdf([0, 0.3, 1, -0.01, 1.01]), [1, 1, 1, 0, 0], atol=1e-5)
    assert model.logpdf(-0.01) == -np.inf


def test_default_is_unbiased_at_a_bound_with_nonzero_gradient():
    samples = np.random.default_rng(1).exponential(size=(20, 20_000))
    at_zero = [jk.kde(x, bounds=(0, None)).pdf(0) for x in samples]
    assert abs(np.mean(at_zero) - 1) < 0.03
    assert np.std(at_zero) < 0.04


def test_gradient_correction_varies_along_the_boundary():
    normal = stats.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]])
    x = normal.rvs(400_000, random_state=0)
    model = jk.kde(x[x[:, 0] > 0], [0.1, 0.05], bounds=[(0, None), None])
    boundary_points = np.array([[0, -0.8], [0, 0], [0, 0.8]])
    assert_allclose(model.pdf(boundary_points), 2 * normal.pdf(boundary_points), rtol=0.05)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow_cases("biweight|adaptive")
def test_pdf_cdf_quantile_and_sample_agree(name):
    model = MODELS[name]()
    density = model.pdf(GRID)
    assert density.min() >= 0
    integrals = [dense.integrate_on_grid(density[:k], [GRID[:k]]) for k in (101, 401)]
    assert_allclose(model.cdf([-1, 0.25, 1, 2]), [0, integrals[0], 1, 1], atol=2e-5)
    assert_allclose(integrals[1], 1, atol=2e-5)
    assert_allclose(model.quantile([0, integrals[0], 1]), [0, 0.25, 1], atol=2e-5)
    draws = np.asarray(model.sample(jax.random.key(0), 4000))
    assert 0 <= draws.min() <= draws.max() <= 1
    assert stats.kstest(draws, lambda x: np.asarray(model.cdf(x))).pvalue > 1e-3


def test_an_upper_bound_mirrors_a_lower_one_at_any_offset():
    expected = jk.kde(X, 0.15, bounds=(0, None)).pdf(GRID)
    assert_finite(expected)
    assert_allclose(jk.kde(-X, 0.15, bounds=(-np.inf, 0)).pdf(-GRID), expected, rtol=1e-4)
    assert_allclose(jk.kde(X + 1.7e9, 0.15, bounds=(1.7e9, None)).pdf(GRID + 1.7e9), expected, 1e-4)


def test_bound_rounded_to_float32_is_in_the_domain():
    model = jk.kde(np.float32([0.1, 0.2, 0.3]), 0.1, bounds=(0.1, 0.3))
    assert (model.pdf([0.1, 0.3]) > 1).all()
    assert (model.grid(5)[1] > 1).all()


def test_criteria_use_the_corrected_density(x64):
    model = MODELS["gaussian"]()
    # Deleting a row from the fitted model keeps its boundary gradients.
    log_weights, loo_densities = np.asarray(get_estimator(model).dataset.get_log_weights()), []
    for i in range(N):
        dataset = get_estimator(model).dataset.with_log_weights(
            np.where(np.arange(len(log_weights)) == i, -np.inf, log_weights)
        )
        loo_densities.append(replace_fields(model, dataset=dataset).pdf(X[i]))
    assert_finite(loo_densities)
    assert_allclose(np.exp(model.loo_logpdf()), loo_densities, rtol=1e-9)
    roughness = dense.integrate_on_grid(model.pdf(GRID) ** 2, [GRID])
    expected = roughness - 2 * np.average(loo_densities, weights=WEIGHTS)
    assert_allclose(jk.criteria.lscv(model), expected, rtol=1e-7)


@may_not_converge
def test_selected_bandwidth_is_a_local_minimum():
    model, factors = jk.kde(XY, 1.0, bounds=[(0, 1), None]), np.exp([-0.05, 0, 0.05])
    fit = jk.select_bandwidth(model)
    candidates = np.stack(np.meshgrid(factors, factors), -1).reshape(-1, 2) * np.asarray(
        fit.bandwidth.h
    )
    assert jk.scan_bandwidth(model, candidates).argmin() == 4


@pytest.mark.slow
def test_bivariate_area_marginal_conditional_and_cdf_match_quadrature():
    model = jk.kde(XY, [0.15, 0.2], bounds=[(0, 1), (-0.7, None)], weights=WEIGHTS)
    axes, density = model.grid((101, 201), [None, (None, 3)])
    assert_allclose([axes[0][0], axes[0][-1], axes[1][0]], [0, 1, -0.7], atol=1e-6)
    assert_allclose(dense.integrate_on_grid(density, axes), 1, atol=1e-4)
    marginal = dense.integrate_on_grid(density, axes[:1])
    assert_allclose(model.marginal(1).pdf(axes[1]), marginal, atol=1e-4)
    assert_allclose(
        model.conditional({1: axes[1][40]}).pdf(axes[0]), density[:, 40] / marginal[40], 1e-3
    )
    corner = dense.integrate_on_grid(density[:51, :61], [axes[0][:51], axes[1][:61]])
    assert_allclose(model.cdf([axes[0][50], axes[1][60]]), corner, atol=1e-4)


def test_jit_grad_and_pickle_preserve_results(x64):
    def compute_loss(x, w, h):
        return jk.kde(x, h, bounds=(-0.01, 1), weights=w).logpdf(np.array([0, 0.1, 0.9])).sum()

    value, gradients = jax.jit(jax.value_and_grad(compute_loss, (0, 1, 2)))(X, WEIGHTS, 0.15)
    assert_finite((value, gradients))
    assert_allclose(value, compute_loss(X, WEIGHTS, 0.15), rtol=1e-9)
    perturbations = 1e-7 * np.cos(np.arange(N)), 1e-7 * np.sin(np.arange(N)), 1e-7
    perturbed_losses = [
        compute_loss(*(a + s * b for a, b in zip((X, WEIGHTS, 0.15), perturbations, strict=True)))
        for s in (1, -1)
    ]
    change = sum(np.sum(a * b) for a, b in zip(gradients, perturbations, strict=True))
    assert_allclose(change, (perturbed_losses[0] - perturbed_losses[1]) / 2, rtol=1e-4)
    model = MODELS["gaussian"]()
    assert pickle.loads(pickle.dumps(model)).pdf(0) == model.pdf(0)


def test_traced_conditional_is_joint_over_marginal():
    model = jk.kde(XY[:, ::-1], 0.2, bounds=[(None, None), (0, 1)])
    traced = jax.jit(lambda value: model.conditional({0: value}).pdf([-0.1, 0.3]))(0.5)
    assert_finite(traced)
    assert_allclose(traced, [0, model.pdf([0.5, 0.3]) / model.marginal(0).pdf(0.5)], rtol=1e-4)


@pytest.mark.slow
def test_a_zero_weight_deletes_a_row_even_out_of_bounds():
    def compute_density(x, w):
        return jk.kde(x, bounds=(0, 1), weights=w).pdf(GRID[::40])

    x, w = np.r_[X, np.nan, -5], np.r_[WEIGHTS, 0, 0]
    assert_finite(compute_density(x, w))
    assert_allclose(compute_density(x, w), compute_density(X, WEIGHTS), rtol=1e-5)
    assert_allclose(jax.jit(compute_density)(x, w), compute_density(X, WEIGHTS), rtol=5e-3)
    assert_finite(jax.jit(jax.grad(lambda x: jk.kde(x, 0.2, bounds=(0, 1), weights=w).pdf(0)))(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jk.kde([-1, -2, 0.5], 1, bounds=(0, 1)), "2 values in column 0 lie outside"),
        (lambda: jk.kde(X, 1, bounds=(1, 0)), "positive length"),
        (lambda: jk.kde(X, 1, bounds=(np.nan, 1)), "finite"),
        (lambda: jk.kde(XY, 1, bounds=[(0, 1)] * 3), "one entry for each"),
        (lambda: jk.kde(X, 1, bounds=(0, 1), periods=1), "both bounds and a period"),
        (lambda: jk.kde(X, "bcv", bounds=(0, 1)), "lscv"),
        (lambda: jk.select_bandwidth(jk.kde(XY, 1, bounds=(-5, 5)), structure="full"), "diagonal"),
        (lambda: jk.kde(XY, jk.Bandwidth.from_scale([[1, 0], [1, 1]]), bounds=(-5, 5)), "diagonal"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_traced_data_outside_the_bounds_give_nan():
    assert np.isnan(jax.jit(lambda x: jk.kde(x, 0.2, bounds=(0.5, 1)).pdf(0.6))(X))
