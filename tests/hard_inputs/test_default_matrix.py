"""The default H on ties, heavy tails, few rows and many columns."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_diabetes

import jaxkde as jk
from benchmarks import study_likelihood
from benchmarks.study_likelihood import compute_gains, draw_rows, split_table
from tests.support import assert_same_bandwidth

# In nats. A width that is selected by the mean likelihood is wider than the median's optimum.
MEDIAN_TOLERANCE = 3


def select_covariance(x, weights=None, structure=None):
    model = jk.kde(x, 1.0, weights=weights)
    return jk.select_bandwidth(model, "auto", structure=structure).bandwidth.covariance


def draw_normal(n, d):
    return np.random.default_rng(d).normal(size=(n, d))


def test_point_mass_does_not_collapse_bandwidth():
    model = jk.kde(np.r_[np.zeros((1000, 2)), draw_normal(1000, 2)])
    expected = np.log(0.5 / (2 * np.pi)) - 1
    assert_allclose(model.logpdf(np.array([1.0, -1.0])), expected, atol=0.5)


@pytest.mark.parametrize("d", [4, 12])
def test_repeated_rows_count_once(d):
    x = draw_normal(300, d)
    assert_same_bandwidth(select_covariance(np.repeat(x, 10, axis=0)), select_covariance(x), 0.01)


def test_large_log_normal_sample_matches_robust_rule_in_any_order():
    x = draw_rows(np.random.default_rng(0), "log-normal", 100_200, 10)
    train, test = x[200:], x[:200]
    assert compute_gains(train, test, ["auto"], has_heavy_tails=True)[0] > -MEDIAN_TOLERANCE
    assert_same_bandwidth(select_covariance(train[::-1]), select_covariance(train), 1e-4)


@pytest.mark.parametrize("name", study_likelihood.HEAVY_TAILS)
def test_heavy_tails_match_robust_rule_in_median(name):
    x = draw_rows(np.random.default_rng(0), name, 1500, 12)
    assert compute_gains(x[:1000], x[1000:], ["auto"], has_heavy_tails=True)[0] > -MEDIAN_TOLERANCE


@pytest.mark.parametrize("name", study_likelihood.TABLES)
def test_real_table_matches_cross_validated_width(name):
    rng = np.random.default_rng(0)
    assert np.mean([compute_gains(*split_table(rng, name), ["auto"]) for _ in range(2)]) > -0.5


@pytest.mark.parametrize(
    ("name", "n", "d"),
    [
        ("normal", 40, 5),
        ("normal", 40, 100),
        ("normal", 105, 100),
        ("clusters", 100, 8),
        ("clusters", 1000, 100),
        ("curve", 1000, 10),
        ("curve", 10_000, 20),
    ],
)
def test_synthetic_sample_matches_cross_validated_width(name, n, d):
    x = draw_rows(np.random.default_rng(n), name, n + 500, d)
    assert compute_gains(x[:n], x[n:], ["auto"])[0] > -0.5


def test_near_collinearity_that_fails_in_new_rows_is_not_trusted():
    x = np.random.default_rng(0).permutation(load_diabetes().data)
    assert compute_gains(x[:200], x[200:], ["auto"])[0] > -0.5


def test_correlated_columns_gain_from_full_matrix():
    x = draw_rows(np.random.default_rng(0), "correlated", 1000, 20)
    assert compute_gains(x[:500], x[500:], ["auto"])[0] > 2


@pytest.mark.parametrize("d", [2, 3, 6, 12])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_order_units_and_rounding_error_do_not_matter(d, is_weighted):
    rng = np.random.default_rng(d)
    x, units = draw_rows(rng, "clusters", 3000, d), 10.0 ** rng.integers(-5, 5, d)
    weights, order = rng.exponential(size=len(x)), np.argsort(x[:, 0])
    expected = select_covariance(x, weights if is_weighted else None)
    changed = (x[order] + 100) * units - 100 * units
    actual = select_covariance(changed, weights[order] if is_weighted else None)
    assert_same_bandwidth(actual / np.outer(units, units), expected, 1e-3)


@pytest.mark.parametrize("d", [6, 12])
@pytest.mark.parametrize("outlier", [8.0, 1e7])
def test_one_row_does_not_widen_tight_clusters(d, outlier):
    x = 0.01 * draw_normal(200, d) + np.tile(draw_normal(4, d), (50, 1))
    changed = np.r_[np.full((1, d), outlier), x[1:]]
    assert_same_bandwidth(select_covariance(changed), select_covariance(x), 0.3)


def test_indicator_columns_do_not_collapse_continuous_width():
    x = np.c_[draw_normal(3000, 4) > 0, draw_normal(3000, 1)]
    widths = np.sqrt(np.diag(select_covariance(x)))
    assert_allclose(np.log(widths[-1]), np.log(1.06 * (3000 / 16) ** -0.2), atol=np.log(3))
    assert widths[:-1].min() > 0.3


@pytest.mark.parametrize("d", [6, 12])
def test_structure_is_applied(d):
    x = draw_rows(np.random.default_rng(0), "correlated", 300, d)
    scalar, diagonal = (select_covariance(x, None, name) for name in ("scalar", "diagonal"))
    assert_allclose(scalar, scalar[0, 0] * np.eye(d))
    assert_allclose(diagonal, np.diag(np.diag(diagonal)))
    assert np.ptp(np.log(np.diag(diagonal))) > 0.1


@pytest.mark.parametrize("d", [6, 12])
@pytest.mark.slow
def test_vmap_of_ragged_samples_matches_eager(d):
    x = draw_rows(np.random.default_rng(0), "clusters", 2500, d).astype(np.float32)
    counts = np.array([100, 700, 2500])
    select = jax.jit(jax.vmap(lambda w: jk.kde(x, weights=w).bandwidth.covariance))
    actual = select(np.float32(np.arange(len(x)) < counts[:, None]))
    for covariance, count in zip(actual, counts, strict=True):
        assert_same_bandwidth(covariance, select_covariance(x[:count]), 0.01)


@pytest.mark.slow
def test_gradient_matches_finite_differences(x64):
    def compute_log_volume(x):
        return jax.numpy.log(jk.kde(x).bandwidth.h).sum()

    x = draw_rows(np.random.default_rng(0), "correlated", 60, 6)
    step = 1e-5 * draw_normal(60, 6)
    gradient = jax.jit(jax.grad(compute_log_volume))(x)
    expected = (compute_log_volume(x + step) - compute_log_volume(x - step)) / 2
    assert_allclose((gradient * step).sum(), expected, rtol=0.01)
