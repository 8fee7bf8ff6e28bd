"""Least-squares, biased and smoothed cross-validation of a density."""

import jax
import numpy as np
import pytest
from scipy import integrate, stats

import jaxkde as jk
from tests import oracle
from tests.reference import parametrize_cases, read_columns
from tests.support import WEIGHTS, X1, X2, assert_same_bandwidth, draw_sample, may_not_converge

CRITERION_NAMES = ("lscv", "bcv", "scv")


def select_h(*args, **kwargs):
    return np.asarray(jk.kde(*args, **kwargs).bandwidth.h)


@parametrize_cases("cv_1d", ending="-lscv")
@pytest.mark.slow_cases("float64")
def test_lscv_optimum_matches_reference(case, precision):
    fit = jk.select_bandwidth(jk.kde(case.data, 1.0), "lscv")
    case.check("h", fit.bandwidth.h[0], rtol=precision.pick(1e-3, 0))
    case.check("criterion", fit.value, rtol=precision.pick(1e-5, 0))


@parametrize_cases("cv_1d", ending="-bcv")
@pytest.mark.slow_cases("wage1|galaxies")
def test_bcv_selects_first_local_minimum(case):
    fit = jk.select_bandwidth(jk.kde(case.data, 1.0), "bcv")
    case.check("h", fit.bandwidth.h[0], rtol=2e-3)
    np.testing.assert_allclose(fit.value, case.extra["criterion_exact"], rtol=1e-4)


def test_bcv_without_local_minimum_returns_oversmoothed_bound():
    data = np.array([0.0, 1.0, 3.0])
    with pytest.warns(
        jk.ConvergenceWarning, match=r'"bcv".*column 0.*oversmoothed.*1\.40.*AT_BOUND'
    ):
        h = select_h(data, "bcv")
    np.testing.assert_allclose(h, 1.144 * data.std(ddof=1) * 3**-0.2, rtol=1e-3)


@parametrize_cases("cv_nd", ending="lscv-criterion")
def test_multivariate_lscv_matches_reference(case, x64):
    bandwidths = [jk.Bandwidth.from_covariance(matrix) for matrix in case.params["H_list"]]
    case.check("criterion", jk.scan_bandwidth(jk.kde(case.data, 1.0), bandwidths, "lscv"))


@parametrize_cases("cv_nd", ending="Hlscv")
@pytest.mark.slow_cases("mcycle")
def test_full_lscv_ignores_minimum_caused_by_ties(case):
    assert_same_bandwidth(
        jk.kde(case.data, "lscv").bandwidth.covariance, case.extra["H_exact"], 2e-3
    )


@parametrize_cases("scv_nd")
@pytest.mark.slow_cases("iris")
def test_full_scv_matches_reference(case):
    fit = jk.select_bandwidth(jk.kde(case.data, 1.0), "scv")
    assert_same_bandwidth(fit.bandwidth.covariance, case.extra["H_exact"], 2e-3)
    np.testing.assert_allclose(jk.criteria.scv(fit.model), case.extra["criterion_exact"], rtol=1e-3)


@pytest.mark.parametrize("kernel", ["gaussian", "uniform", "triweight"])
@pytest.mark.slow_cases("uniform|triweight")
def test_weighted_lscv_matches_quadrature(kernel, x64):
    grid = np.linspace(X1.min() - 6, X1.max() + 6, 100_001)
    roughness = integrate.trapezoid(oracle.pdf(X1, grid, 0.7, kernel, WEIGHTS) ** 2, grid)
    loo_density = np.exp(oracle.loo_logpdf(X1, 0.7, kernel, WEIGHTS)) @ WEIGHTS / WEIGHTS.sum()
    value = jk.criteria.lscv(jk.kde(X1, 0.7, kernel=kernel, weights=WEIGHTS))
    np.testing.assert_allclose(
        value, roughness - 2 * loo_density, rtol=2e-4 if kernel == "uniform" else 1e-7
    )


def test_lscv_of_custom_kernel_matches_builtin(x64):
    custom_model = jk.kde(X1, 0.7, kernel=lambda u: jax.numpy.maximum(1 - u * u, 0))
    expected = jk.criteria.lscv(jk.kde(X1, 0.7, kernel="epanechnikov"))
    np.testing.assert_allclose(jk.criteria.lscv(custom_model), expected, rtol=1e-6)


@pytest.mark.parametrize("name", ["lscv", "scv"])
@pytest.mark.slow_cases("^scv")
def test_selection_scales_with_canonical_factor_and_column_units(name):
    expected = select_h(X2, name) * oracle.compute_canonical_factor("biweight", 2) * [1e30, 1e21]
    actual = select_h(X2 * [1e30, 1e21], name, kernel="biweight")
    np.testing.assert_allclose(actual, expected, rtol=3e-3)


@may_not_converge
@pytest.mark.parametrize("name", CRITERION_NAMES)
@pytest.mark.slow_cases("bcv|^scv")
def test_selection_is_robust_to_rounding_and_duplicates(name):
    rng = np.random.default_rng(3)
    normals = rng.normal(size=1000)
    rounded = select_h(normals.round(1), name)
    assert min(abs(np.log(rounded / h)) for h in (select_h(normals, name), 0.272)) < np.log(1.5)
    assert select_h(rng.poisson(4, 1000), name) >= 0.5 * (1 - 1e-6)
    counts = rng.integers(1, 7, 250)
    weighted = select_h(normals[:250], name, weights=counts)
    np.testing.assert_allclose(
        select_h(np.repeat(normals[:250], counts), name), weighted, rtol=5e-3
    )


def compute_dense_criterion(name, x, h):
    n, differences = len(x), np.subtract.outer(x, x)
    off_diagonal = differences[~np.eye(n, dtype=bool)]
    variance = 1 / (2 * np.sqrt(np.pi) * n * h)
    if name == "lscv":
        roughness = stats.norm.pdf(differences, scale=np.sqrt(2) * h).mean()
        return roughness - 2 * stats.norm.pdf(off_diagonal, scale=h).mean()
    if name == "bcv":
        z = off_diagonal / (np.sqrt(2) * h)
        fourth_derivatives = (z**4 - 6 * z**2 + 3) * stats.norm.pdf(z) / (np.sqrt(2) * h) ** 5
        return variance + h**4 / 4 * fourth_derivatives.sum() / n**2
    pilot = (2 / (5 * n)) ** (1 / 7) * x.std(ddof=1)
    sums = [stats.norm.pdf(differences, scale=np.sqrt(k * h**2 + 2 * pilot**2)) for k in range(3)]
    return variance + (sums[2] - 2 * sums[1] + sums[0]).mean()


@may_not_converge
@pytest.mark.parametrize("name", CRITERION_NAMES)
@pytest.mark.slow_cases("bcv|^scv")
def test_five_row_selection_matches_dense_scan(name):
    x, grid = np.array([10.0, 20, 40, 70, 110]), np.geomspace(5, 150, 1000)
    values = np.array([compute_dense_criterion(name, x, h) for h in grid])
    expected = grid[values.argmin()]
    if name == "bcv":
        increases = np.diff(values) > 0
        oversmoothed = 1.144 * x.std(ddof=1) * len(x) ** -0.2
        expected = grid[increases.argmax()] if increases.any() else oversmoothed
    np.testing.assert_allclose(select_h(x, name), expected, rtol=5e-3)


def test_lscv_falls_back_to_auto_on_heavily_tied_data():
    wages = read_columns("wage1.csv", "wage")
    with pytest.warns(jk.ConvergenceWarning, match="rounding step"):
        h = select_h(wages, "lscv")
    np.testing.assert_allclose(h, select_h(wages), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "data", "kernel"),
    [
        ("lscv", draw_sample(6000, 2), "gaussian"),
        ("lscv", np.random.default_rng(0).standard_cauchy(6000), "gaussian"),
        ("lscv", draw_sample(6000, 1), "biweight"),
        ("bcv", draw_sample(6000, 1), "gaussian"),
        ("scv", draw_sample(6000, 2), "gaussian"),
    ],
    ids=["lscv", "lscv-cauchy", "lscv-biweight", "bcv", "scv"],
)
@pytest.mark.slow_cases("^lscv$|biweight|bcv|scv$")
def test_binned_selection_is_an_optimum_of_the_exact_criterion(name, data, kernel):
    fit = jk.select_bandwidth(jk.kde(data, 1.0, kernel=kernel), name)
    scale = np.asarray(fit.bandwidth.scale, np.float64)
    with jax.enable_x64(True):
        exact = jk.kde(data, 1.0, kernel=kernel, engine="exact")
        nearby = [jk.Bandwidth.from_scale(scale * multiple) for multiple in (0.98, 1, 1.02)]
        values = np.asarray(jk.scan_bandwidth(exact, nearby, name))
    assert fit.converged
    assert values.argmin() == 1
    np.testing.assert_allclose(fit.value, values[1], rtol=3e-3)


@pytest.mark.slow
def test_reverse_mode_through_lscv_is_equivariant(x64):
    gradient = jax.grad(lambda c: jk.kde(c * X1, "lscv").bandwidth.h[0])(1.0)
    np.testing.assert_allclose(gradient, select_h(X1, "lscv")[0], rtol=1e-5)


def test_inapplicable_criterion_error_suggests_alternative():
    with pytest.raises(ValueError, match="mlcv"):
        jk.criteria.lscv(jk.adaptive(jk.kde(X1, 1.0)))
    with pytest.raises(TypeError, match="lscv"):
        jk.criteria.bcv(jk.regression(X1, X1, 1.0))
