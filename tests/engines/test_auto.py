"""The automatic engine meets its error tolerance on samples that are hard to bin."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxkde as jk
from jaxkde.engines import Auto, Grid
from tests import oracle
from tests.support import SCALE, replace_fields
from tests.tolerances import (
    SAMPLE_KINDS,
    assert_logs_within_tolerance,
    draw_hard_sample,
    draw_queries,
    draw_responses,
    draw_weights,
)

# Enough rows that grids, neighbour lists and exact sums are each the cheapest for some queries.
N = 32_000
ALWAYS_BINNED = Auto(exact_pairs=0, exact_rows=0)
NORMAL, WEIGHTS = draw_hard_sample("normal", N, 1), draw_weights(N)


def make_binned_and_exact(factory, *arguments, **options):
    return (factory(*arguments, **options, engine=engine) for engine in (ALWAYS_BINNED, "exact"))


def assert_density_within_tolerance(x, bandwidth, **options):
    binned, exact = make_binned_and_exact(jk.kde, x, bandwidth, **options)
    queries = draw_queries(x[::8], np.asarray(exact.bandwidth.h))
    assert_logs_within_tolerance(binned.logpdf(queries), exact.logpdf(queries))
    assert_logs_within_tolerance(binned.loo_logpdf(), exact.loo_logpdf())


def test_bins_only_above_exact_pairs():
    default, binned, exact = (
        jk.kde(NORMAL, 0.2, engine=engine).logpdf(NORMAL[::8])
        for engine in ("auto", ALWAYS_BINNED, "exact")
    )
    np.testing.assert_array_equal(default, exact)
    assert (binned != exact).any()


@pytest.mark.parametrize("kind", SAMPLE_KINDS)
@pytest.mark.slow_cases("normal|lognormal")
def test_univariate_density_matches_exact(kind):
    assert_density_within_tolerance(draw_hard_sample(kind, N, 1), 0.1)


@pytest.mark.parametrize("kind", ["cauchy", "clusters"])
@pytest.mark.slow_cases("clusters")
def test_full_bandwidth_matrix_matches_exact(kind):
    bandwidth = jk.Bandwidth.from_scale(0.2 * SCALE)
    assert_density_within_tolerance(draw_hard_sample(kind, N, 2), bandwidth, weights=WEIGHTS)


@pytest.mark.parametrize(("kernel", "kind"), [("epanechnikov", "ties"), ("biweight", "cauchy")])
@pytest.mark.slow_cases("biweight")
def test_compact_kernels_match_exact(kernel, kind):
    assert_density_within_tolerance(draw_hard_sample(kind, N, 1), 0.37, kernel=kernel)


@pytest.mark.slow
def test_tiny_bandwidth_matches_exact():
    assert_density_within_tolerance(NORMAL, 1e-6)


@pytest.mark.slow
def test_wide_weight_range_matches_exact():
    assert_density_within_tolerance(NORMAL, 0.1, weights=draw_weights(N, spread=20))


def test_zero_weight_nan_rows_are_ignored():
    x, valid_mask = draw_hard_sample("cauchy", N, 1), np.arange(N) % 100 > 0
    binned = jk.kde(
        np.where(valid_mask, x, np.nan), 0.1, weights=WEIGHTS * valid_mask, engine=ALWAYS_BINNED
    )
    exact = jk.kde(x[valid_mask], 0.1, weights=WEIGHTS[valid_mask], engine="exact")
    log_densities = np.asarray(binned.loo_logpdf())
    assert_logs_within_tolerance(log_densities[valid_mask], exact.loo_logpdf())
    assert np.isnan(log_densities[~valid_mask]).all()


def test_non_finite_queries_match_exact():
    queries = np.concatenate([[np.nan, np.inf, -np.inf], NORMAL[:3997]])
    binned, exact = make_binned_and_exact(jk.kde, NORMAL, 0.1)
    assert_logs_within_tolerance(binned.logpdf(queries), exact.logpdf(queries))


@pytest.mark.slow
def test_adaptive_pilot_widths_match_exact():
    binned, exact = map(
        jk.adaptive, make_binned_and_exact(jk.kde, draw_hard_sample("lognormal", N, 1), 0.1)
    )
    np.testing.assert_allclose(binned.widths, exact.widths, rtol=1e-3)


@pytest.mark.parametrize("kind", ["cauchy", "ties"])
@pytest.mark.slow_cases("ties")
def test_regression_matches_exact(kind):
    x = draw_hard_sample(kind, N, 1)
    binned, exact = make_binned_and_exact(jk.regression, x, draw_responses(x), 0.1, weights=WEIGHTS)
    queries = draw_queries(x[::8], 0.1)
    np.testing.assert_allclose(binned.predict(queries), exact.predict(queries), atol=2e-3)
    np.testing.assert_allclose(binned.loo_predict(), exact.loo_predict(), atol=2e-3)


def test_concrete_input_inside_jit_matches_exact():
    (binned, exact), queries = make_binned_and_exact(jk.kde, NORMAL, 0.1), NORMAL[::8]
    assert_logs_within_tolerance(jax.jit(lambda: binned.logpdf(queries))(), exact.logpdf(queries))


@pytest.mark.parametrize("engine", ["auto", "grid", Grid(1024)])
def test_distant_outlier_does_not_reduce_accuracy(engine):
    x = np.append(stats.norm.ppf((np.arange(99) + 0.5) / 99), 1e5)
    expected = stats.norm.pdf(x, scale=0.4).mean()
    np.testing.assert_allclose(jk.kde(x, 0.4, engine=engine).pdf(0.0), expected, rtol=1e-3)


@pytest.mark.parametrize("kind", ["cauchy", "lognormal"])
def test_million_heavy_tailed_rows_match_dense_sum(kind):
    x = draw_hard_sample(kind, 10**6, 1)
    rows = np.argsort(x)[[0, 100, 10_000, 500_000, -10_000, -1000, -100, -2, -1]]
    expected = [oracle.logpdf(np.delete(x, row), x[[row]], 0.05)[0] for row in rows]
    assert_logs_within_tolerance(np.asarray(jk.kde(x, 0.05).loo_logpdf())[rows], expected)


@pytest.mark.parametrize("kind", ["cauchy", "ties", "clusters"])
@pytest.mark.slow_cases("ties|clusters")
def test_adaptive_density_and_cdf_match_exact(kind):
    x, weights = draw_hard_sample(kind, N, 1)[:8000], WEIGHTS[:8000]
    binned = jk.adaptive(jk.kde(x, 0.37, weights=weights, engine=ALWAYS_BINNED))
    exact = replace_fields(binned, engine=jk.engines.Exact())
    queries = draw_queries(x[::2], np.asarray(exact.bandwidth.h))
    assert_logs_within_tolerance(binned.logpdf(queries), exact.logpdf(queries))
    assert_logs_within_tolerance(binned.loo_logpdf(), exact.loo_logpdf())
    np.testing.assert_allclose(binned.cdf(queries), exact.cdf(queries), rtol=1e-3, atol=1e-30)


@pytest.mark.parametrize("options", [{"bounds": (0, None)}, {"periods": 3}])
@pytest.mark.slow_cases("options1")
def test_adaptive_density_with_boundaries_matches_exact(options):
    binned = jk.adaptive(jk.kde(abs(NORMAL[:4000]), 0.2, engine=ALWAYS_BINNED, **options))
    exact, queries = (
        replace_fields(binned, engine=jk.engines.Exact()),
        3 * NORMAL[:4000],
    )
    assert_logs_within_tolerance(binned.logpdf(queries), exact.logpdf(queries))
