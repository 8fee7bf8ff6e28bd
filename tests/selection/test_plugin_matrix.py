"""The plug-in and the default bandwidth for several columns."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkde as jk
from benchmarks import study_matrix
from jaxkde.engines import _functionals
from jaxkde.engines._pair_moments import sum_pair_moments
from tests import reference
from tests.support import WEIGHTS, X2, assert_same_bandwidth, draw_sample, record_compilations

parametrize_selectors = pytest.mark.parametrize("name", ["auto", "plugin"])
NORMAL = np.random.default_rng(0).normal(size=(1000, 2))


def select_covariance(x, name="auto", weights=None, structure=None):
    fit = jk.select_bandwidth(jk.kde(x, 1.0, weights=weights), name, structure=structure)
    return fit.bandwidth.covariance


@reference.parametrize_cases("selectors_nd", ending="Hpi-default")
def test_plugin_matches_hpi_reference(case):
    assert_allclose(
        select_covariance(case.data, "plugin"), case.extra["H_correct_indexing"], rtol=2e-3
    )


@pytest.mark.parametrize("d", [2, 3])
def test_binned_curvature_agrees_with_all_pairs(d, monkeypatch):
    x = draw_sample(2500, d)
    binned = select_covariance(x, "plugin")
    monkeypatch.setattr(_functionals, "_GRID_CONFIGS", {})
    assert_same_bandwidth(binned, select_covariance(x, "plugin"), 0.01)


def test_compiled_pair_sums_match_numpy(monkeypatch):
    x = draw_sample(200, 4)
    expected = select_covariance(x, "plugin")
    monkeypatch.setattr(_functionals, "_MIN_JIT_SIZE", 0)
    assert_allclose(select_covariance(x, "plugin"), expected, rtol=1e-5)


@pytest.mark.parametrize("d", [2, 4, 8])
@pytest.mark.slow_cases("8")
def test_auto_has_lower_mean_ise_than_plugin(d):
    ratios = study_matrix.compute_ise_ratios(
        np.random.default_rng(d), d, 200, 8, 3, ("plugin", "auto")
    )
    assert np.log(ratios[:, 1]).mean() < 0


@parametrize_selectors
@pytest.mark.parametrize("structure", ["scalar", "diagonal", "full"])
def test_normal_sample_approximates_normal_rule(name, structure):
    assert_same_bandwidth(select_covariance(NORMAL, name, None, structure), np.eye(2) / 10, 0.2)


@parametrize_selectors
def test_zero_weight_equals_deletion(name):
    x, weights = np.r_[X2, [[np.nan, 1e9]]], np.r_[WEIGHTS, 0]
    assert_allclose(
        select_covariance(x, name, weights), select_covariance(X2, name, WEIGHTS), rtol=1e-5
    )


def test_auto_ignores_outliers_repeats_and_rounding():
    expected = select_covariance(NORMAL)
    for x in (np.r_[NORMAL, [[1e6, 3e5]]], np.repeat(NORMAL, 3, axis=0), NORMAL.round(1)):
        assert_same_bandwidth(select_covariance(x), expected, 0.2)


@parametrize_selectors
def test_host_data_compile_nothing(name):
    with record_compilations() as names:
        jk.kde(draw_sample(77, 3), name)
    assert not names


@parametrize_selectors
@pytest.mark.slow_cases("auto")
def test_traced_value_and_gradient_match_finite_differences(name, x64):
    def compute_volume(x):
        return jk.kde(x, name, weights=WEIGHTS).bandwidth.h.prod()

    step = 1e-4 * draw_sample(len(X2), 2, seed=5)
    value, gradient = jax.jit(jax.value_and_grad(compute_volume))(X2)
    assert_allclose(value, compute_volume(X2), rtol=1e-6)
    assert_allclose(
        (gradient * step).sum(),
        (compute_volume(X2 + step) - compute_volume(X2 - step)) / 2,
        rtol=0.01,
    )


def test_expanded_pair_moments_match_dense_sum():
    rng = np.random.default_rng(0)
    points, weights = 2 * rng.standard_t(3, (4, 600)), rng.dirichlet(np.ones(600))
    z = (points[:, :, None] - points[:, None]).reshape(4, -1)
    left, right = np.triu_indices(4)
    products, squared_distances = np.r_[z[left] * z[right], np.ones_like(z[:1])], (z * z).sum(0)
    masses = np.outer(weights, weights).ravel() * np.exp(-squared_distances / 2)
    expected = [products * masses * squared_distances**k @ products.T for k in (0, 1)]
    actual = sum_pair_moments(points, weights, (left, right), 2)
    assert_allclose(actual, expected, rtol=1e-6, atol=1e-9)
