import jax
import numpy as np
import pytest
from scipy import stats

import jaxkde as jk
from tests import oracle, reference
from tests.support import KERNELS, RULES, WEIGHTS, X1, X2, N, assert_same_bandwidth

HEAVY_TAILED = np.sinh(X1 - 1)


@reference.parametrize_cases("selectors_1d", ending="nrd0")
def test_silverman_matches_nrd0(case, precision):
    case.check("h", jk.kde(case.data, "silverman").bandwidth.h, rtol=precision.pick(1e-5, 0))


@reference.parametrize_cases("selectors_1d", ending="normal-reference")
def test_normal_rule_matches_reference(case, precision):
    case.check("h", jk.kde(case.data, "normal").bandwidth.h, rtol=precision.pick(1e-5, 0))


@reference.parametrize_cases("selectors_nd", ending="Hns")
def test_normal_rule_matches_hns(case, precision):
    case.check("H", jk.kde(case.data, "normal").bandwidth.covariance, rtol=precision.pick(1e-4, 0))


@pytest.mark.parametrize("x", [np.linspace(0, 1, N), HEAVY_TAILED], ids=["light", "heavy"])
def test_robust_rule_uses_smaller_scale_estimate(x, precision):
    deviation = min(x.std(ddof=1), stats.iqr(x) / 1.3489795)
    expected = (4 / (3 * N)) ** 0.2 * deviation
    np.testing.assert_allclose(
        jk.kde(x, "robust").bandwidth.h, expected, precision.pick(1e-5, 1e-8)
    )


def test_robust_resists_an_outlier_in_two_dimensions():
    x = X2.copy()
    x[np.argmax(x[:, 0]), 0] = 1e4
    ratio = jk.kde(x, "robust").bandwidth.h / jk.kde(X2, "robust").bandwidth.h
    assert np.all((ratio > 0.5) & (ratio < 2))


@pytest.mark.parametrize("x", [HEAVY_TAILED, X2], ids=["1d", "2d"])
def test_default_is_auto(x):
    np.testing.assert_array_equal(jk.kde(x).bandwidth.scale, jk.kde(x, "auto").bandwidth.scale)


@pytest.mark.parametrize("x", [X1, X2], ids=["1d", "2d"])
@pytest.mark.parametrize("w", [None, np.array(WEIGHTS)], ids=["plain", "weighted"])
def test_scott_matches_scipy(x, w, precision):
    expected = stats.gaussian_kde(x.T, "scott", weights=w).covariance
    precision.assert_close(jk.kde(x, "scott", weights=w).bandwidth.covariance, expected)


def test_normal_uses_the_effective_sample_size(precision):
    effective_size = WEIGHTS.sum() ** 2 / np.sum(WEIGHTS**2)
    expected = effective_size ** (-1 / 3) * np.cov(X2.T, aweights=WEIGHTS)
    precision.assert_close(jk.kde(X2, "normal", weights=WEIGHTS).bandwidth.covariance, expected)


@pytest.mark.parametrize("rule", RULES)
def test_equal_weights_equal_none(rule):
    np.testing.assert_allclose(
        jk.kde(HEAVY_TAILED, rule, weights=np.full(N, 3.0)).bandwidth.h,
        jk.kde(HEAVY_TAILED, rule).bandwidth.h,
        rtol=1e-5,
    )


@pytest.mark.parametrize("rule", RULES)
def test_zero_weight_equals_deletion(rule):
    valid_mask = np.arange(N) % 4 > 0
    padded = jk.kde(np.where(valid_mask, HEAVY_TAILED, np.nan), rule, weights=WEIGHTS * valid_mask)
    deleted = jk.kde(HEAVY_TAILED[valid_mask], rule, weights=WEIGHTS[valid_mask])
    np.testing.assert_allclose(padded.bandwidth.h, deleted.bandwidth.h, rtol=1e-5)


@pytest.mark.parametrize("kernel", KERNELS[1:])
@pytest.mark.parametrize("x", [X1, X2], ids=["1d", "2d"])
def test_rules_scale_by_canonical_factor(x, kernel):
    factor = oracle.compute_canonical_factor(kernel, x.ndim)
    for rule in RULES:
        assert_same_bandwidth(
            jk.kde(x, rule, kernel=kernel).bandwidth.covariance,
            factor**2 * np.asarray(jk.kde(x, rule).bandwidth.covariance),
            rtol=1e-5,
        )


def test_normal_rule_for_product_kernel_matches_formula():
    h = (
        oracle.compute_canonical_factor("biweight", 2, product=True)
        * N ** (-1 / 6)
        * X2.std(0, ddof=1)
    )
    model = jk.kde(X2, "normal", kernel=["biweight", "biweight"])
    np.testing.assert_allclose(model.bandwidth.scale, np.diag(h), rtol=1e-5)


@pytest.mark.parametrize("rule", RULES)
def test_radial_kernels_get_a_full_matrix_and_products_a_diagonal(rule):
    assert jk.kde(X2, rule).bandwidth.covariance[0, 1] > 0
    assert jk.kde(X2, rule, kernel=["gaussian", "biweight"]).bandwidth.covariance[0, 1] == 0


@pytest.mark.parametrize("rule", ["normal", "silverman"])
@pytest.mark.parametrize("w", [None, WEIGHTS], ids=["plain", "weighted"])
def test_traced_equals_concrete(rule, w):
    def select_covariance(x, w):
        return jk.kde(x, rule, weights=w).bandwidth.covariance

    x = np.sinh(X2 - 1)
    assert_same_bandwidth(jax.jit(select_covariance)(x, w), select_covariance(x, w), rtol=1e-4)
