"""Scans and selections on a binned sample agree with those from exact sums."""

import numpy as np
import pytest

import jaxkde as jk
from jaxkde.engines import Auto
from tests.support import assert_same_bandwidth
from tests.tolerances import SAMPLE_KINDS, draw_hard_sample, draw_responses, draw_weights

N = 3000
BINNING_ENGINE = Auto(exact_pairs=0, exact_rows=0)
WEIGHTS = draw_weights(N)
BANDWIDTHS = [1e-4, 0.1, 0.15, 1.0]


def make_binned_and_exact(factory, *arguments, **options):
    return (
        factory(*arguments, 1.0, **options, engine=engine) for engine in (BINNING_ENGINE, "exact")
    )


def assert_same_selection(binned, exact):
    actual, expected = jk.select_bandwidth(binned), jk.select_bandwidth(exact)
    assert actual.converged
    assert_same_bandwidth(actual.bandwidth.covariance, expected.bandwidth.covariance, rtol=0.01)
    np.testing.assert_allclose(actual.value, expected.value, rtol=1e-3)


@pytest.mark.parametrize("kind", SAMPLE_KINDS)
@pytest.mark.slow_cases("normal|outliers")
def test_binned_mlcv_matches_exact(kind):
    assert_same_selection(*make_binned_and_exact(jk.kde, draw_hard_sample(kind, N, 1)))


@pytest.mark.parametrize("kind", ["normal", "outliers"])
@pytest.mark.slow_cases("normal")
def test_binned_mlcv_matches_exact_with_full_matrix(kind):
    assert_same_selection(
        *make_binned_and_exact(jk.kde, draw_hard_sample(kind, N, 2) @ [[1, 0.8], [0, 0.6]])
    )


@pytest.mark.slow
def test_binned_mlcv_matches_exact_with_compact_kernel():
    assert_same_selection(
        *make_binned_and_exact(jk.kde, draw_hard_sample("normal", N, 1), kernel="biweight")
    )


@pytest.mark.slow
def test_binned_mlcv_matches_exact_with_skewed_weights():
    x = draw_hard_sample("normal", 2 * N, 1)
    assert_same_selection(*make_binned_and_exact(jk.kde, x, weights=draw_weights(2 * N, spread=2)))


@pytest.mark.slow
def test_binned_mlcv_matches_exact_with_zero_weights():
    valid_mask = np.arange(N) % 100 > 0
    x = np.where(valid_mask, draw_hard_sample("normal", N, 1), np.nan)
    assert_same_selection(*make_binned_and_exact(jk.kde, x, weights=WEIGHTS * valid_mask))


@pytest.mark.parametrize("kind", ["normal", "cauchy", "clusters"])
@pytest.mark.slow_cases("normal|clusters")
def test_binned_regression_lscv_matches_exact(kind):
    x = draw_hard_sample(kind, N, 1)
    assert_same_selection(
        *make_binned_and_exact(jk.regression, x, draw_responses(x), weights=WEIGHTS)
    )


@pytest.mark.parametrize("kind", ["normal", "cauchy", "ties"])
def test_binned_mlcv_scan_matches_exact(kind):
    binned, exact = (
        jk.scan_bandwidth(m, BANDWIDTHS)
        for m in make_binned_and_exact(jk.kde, draw_hard_sample(kind, N, 1))
    )
    np.testing.assert_allclose(binned, exact, rtol=1e-4, atol=1e-3)


@pytest.mark.slow
def test_binned_regression_lscv_scan_matches_exact():
    x = draw_hard_sample("normal", N, 1)
    models = make_binned_and_exact(jk.regression, x, 1e3 * draw_responses(x), weights=WEIGHTS)
    np.testing.assert_allclose(*(jk.scan_bandwidth(m, BANDWIDTHS) for m in models), rtol=1e-3)
