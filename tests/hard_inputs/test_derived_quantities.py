"""Levels, intervals, modes, default limits, tail probabilities and plots on hard inputs."""

import jax
import matplotlib.path
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.contour import ContourSet
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxkde as jk
from tests import oracle
from tests.support import WEIGHTS, X1, X2


def draw_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def permute_rows(*arrays):
    order = np.random.default_rng(1).permutation(len(arrays[0]))
    return [array[order] for array in arrays]


def compute_grid_limits(x, weights=None):
    return np.array(jk.kde(x, 0.3, weights=weights).grid(2)[0])


def compute_enclosed_fraction(path, points):
    """Count `points` inside an odd number of the polygons of `path`, which excludes holes."""
    polygons = map(matplotlib.path.Path, path.to_polygons())
    return (sum(polygon.contains_points(points) for polygon in polygons) % 2).mean()


def test_level_counts_repeated_rows_once():
    x = draw_normal(300, 4)
    model = jk.kde(np.repeat(x, 5, axis=0), 0.53)
    assert_allclose(model.level(0.9), np.quantile(np.exp(oracle.loo_logpdf(x, 0.53)), 0.1), 1e-3)
    coverage = (model.pdf(draw_normal(1500, 4, seed=1)) > model.level(0.9)).mean()
    assert_allclose(coverage, 0.9, atol=0.05)


@pytest.mark.slow
def test_traced_level_counts_repeated_rows_once():
    level = jax.jit(lambda x: jk.kde(x, 0.5).level(0.9))(np.tile(X1, 3))
    assert_allclose(level, np.quantile(np.exp(oracle.loo_logpdf(X1, 0.5)), 0.1), rtol=1e-3)


def test_bands_count_repeated_rows_once():
    queries, x, y = np.array([0.0, 1, 2]), np.tile(X1, 4), np.tile(WEIGHTS, 4)
    assert_allclose(jk.kde(x, 0.5).band(queries), jk.kde(X1, 0.5).band(queries), rtol=1e-3)
    expected = jk.regression(X1, WEIGHTS, 0.5).band(queries)
    assert_allclose(jk.regression(x, y, 0.5).band(queries), expected, rtol=1e-3)


def test_log_level_covers_new_data_where_level_underflows():
    x, held_out = np.exp(2 * draw_normal(2, 2000, 2))
    model = jk.kde(x, 0.05)
    assert model.level(0.95) == 0
    assert_allclose((model.logpdf(held_out) > model.log_level(0.95)).mean(), 0.95, atol=0.015)


def test_log_level_interpolates_densities_that_underflow():
    x = np.array([0, 60, 200, 500])
    first, second, third, _ = np.sort(oracle.loo_logpdf(x, 1.0))
    expected = [first, special.logsumexp([second, third], b=0.5)]
    assert_allclose(jk.kde(x, 1.0).log_level([1, 0.5]), expected, rtol=1e-5)


@pytest.mark.slow
def test_gradient_of_log_level_matches_finite_differences(x64):
    def compute_log_level(h, mass):
        return np.log(np.quantile(np.exp(oracle.loo_logpdf(X1, h)), 1 - mass))

    gradient = jax.grad(lambda p: jk.kde(X1, p[0]).log_level(p[1]))(point := np.array([0.5, 0.9]))
    expected = [
        (compute_log_level(*(point + step)) - compute_log_level(*(point - step))) / 2e-6
        for step in 1e-6 * np.eye(2)
    ]
    assert_allclose(gradient, expected, rtol=1e-5)


def test_interval_ends_are_at_a_level_that_underflows():
    x = np.array([0, 100, 1000, 1100])
    assert_allclose(jk.kde(x, 1.0).interval(0.5), [[-100, 200], [900, 1200]], atol=0.05)


@pytest.mark.parametrize("transform", [lambda f: f, pytest.param(jax.jit, marks=pytest.mark.slow)])
def test_fixed_size_interval_merges_the_narrowest_gaps(transform):
    centres = np.cumsum([0, 30, 12, 40, 35, 14, 45, 50, 16, 55, 18, 60])
    x = np.add.outer(centres, stats.norm.ppf((np.arange(20) + 0.5) / 20)).ravel()
    all_ends = np.asarray(jk.kde(x, 0.5).interval(0.9))
    assert len(all_ends) == 12
    narrowest = np.argsort(all_ends[1:, 0] - all_ends[:-1, 1])[:4]
    expected = np.delete(all_ends.ravel(), [2 * narrowest + 1, 2 * narrowest + 2]).reshape(8, 2)
    assert_allclose(transform(lambda x: jk.kde(x, 0.5).interval(0.9, 8))(x), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("transform", "row_count"),
    [(lambda f: f, 1000), pytest.param(jax.jit, 6000, marks=pytest.mark.slow)],
)
def test_first_mode_is_independent_of_row_order_and_follows_weights(transform, row_count):
    x, weights = draw_normal(row_count, 4), np.ones(row_count)
    x[1::2] = 0.3 * x[1::2] + 10
    find_first_mode = transform(lambda x, w: jk.kde(x, 0.7, weights=w).modes(1)[0])
    assert_allclose(find_first_mode(x, weights), 10, atol=0.1)
    assert_allclose(find_first_mode(*permute_rows(x, weights)), find_first_mode(x, weights), 1e-4)
    weights[1::2] = 1e-3
    assert_allclose(find_first_mode(x, weights), 0, atol=0.4)


@pytest.mark.parametrize("column_count", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_every_cluster_has_a_mode(column_count):
    centres = 10.0 * np.arange(300)
    x = np.repeat(centres, 6)[:, None] + 0.05 * draw_normal(1800, column_count)
    assert_allclose(np.sort(jk.kde(x, 1.0).modes()[:, 0]), centres, atol=0.15)


def test_modes_exclude_outliers_but_not_a_small_cluster():
    central = stats.norm.ppf((np.arange(3570) + 0.5) / 3570)
    x = np.concatenate([central, [-9, 8, 8.1], 20 + draw_normal(27) / 100])[:, None]
    assert_allclose(jk.kde(x, 0.5).modes()[:, 0], [0, 20], atol=0.01)
    all_modes = jk.kde(x, 0.5).modes(include_outliers=True)
    assert_allclose(all_modes[:, 0], [0, 20, 8.05, -9], atol=0.01)


@pytest.mark.parametrize(
    ("rows", "shift"), [(slice(0, None, 2), 100), (slice(270), 20), (slice(60), -80)]
)
def test_default_grid_includes_every_cluster(rows, shift):
    x = draw_normal(3000)
    x[rows] += shift
    (axis,), density = jk.kde(x, 0.3).grid(1024)
    assert_allclose(np.trapezoid(density, axis), 1, atol=1e-3)


def test_default_grid_includes_the_wide_kernels_of_an_adaptive_estimate():
    x = np.append(draw_normal(58), [20, 40])
    (axis,), density = jk.adaptive(jk.kde(x, 0.3), alpha=1).grid(1024)
    assert_allclose(np.trapezoid(density, axis), 1, atol=1e-3)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_default_limits_are_the_same_in_any_order_and_when_traced(is_weighted):
    x = np.random.default_rng(0).standard_cauchy((5000, 2)).astype(np.float32)
    weights = np.exp(draw_normal(5000)) if is_weighted else np.ones(5000)

    def compute_limits(x, weights):
        return jk.kde(x, 0.3, weights=weights if is_weighted else None).grid(2)[0]

    expected = np.array(compute_limits(x, weights))
    assert abs(expected).max() < 200 < abs(x).max()
    order = np.argsort(x[:, 0])
    assert_array_equal(compute_limits(x[order], weights[order]), expected)
    assert_allclose(jax.jit(compute_limits)(x, weights), expected, rtol=1e-6)


def test_default_limits_exclude_at_most_five_percent_over_all_columns():
    x = draw_normal(1000, 3)
    x[0] = 1e5
    assert compute_grid_limits(x[:100]).max() < 10
    for k in range(6):
        x[15 * k : 15 * (k + 1), k // 2] = 1e3 * (-1) ** k
    low, high = compute_grid_limits(x).T
    assert ((x >= low) & (x <= high)).all(axis=1).mean() >= 0.95


@pytest.mark.parametrize("position", [4, 7.5, 9, 15])
def test_default_limits_include_a_row_within_the_fence(position):
    x = np.append(draw_normal(999), position)
    low, high = np.quantile(x, [0.019, 0.981])
    (limits,), _ = jk.kde(x, 0.01).grid(2)
    assert (limits[1] > position) == (position < high + 1.5 * (high - low))


def test_default_limits_follow_weights():
    x, weights = np.append(X1, 500), np.ones(len(X1) + 1)
    assert compute_grid_limits(x, weights).max() < 20
    weights[-1] = 2
    assert compute_grid_limits(x, weights).max() > 500


def test_quantile_is_accurate_in_the_upper_tail():
    p = np.array([1e-8, 0.5, 1 - 1e-8, 1 - 1e-14])
    assert_allclose(jk.kde([0], 1.0).quantile(p), stats.norm.ppf(p), atol=1e-4)


@pytest.mark.slow
def test_upper_quantile_of_bounded_density_inverts_sf():
    model = jk.kde(X1, 0.5, bounds=(X1.min(), None))
    assert_allclose(model.sf(model.quantile(1 - np.array([1e-3, 1e-10]))), [1e-3, 1e-10], 1e-3)


def test_sf_is_accurate_in_the_upper_tail():
    queries = np.array([-np.inf, 0, X1.max() + 4, np.inf])
    expected = np.average(stats.norm.sf(queries[:, None], X1, 0.5), 1, WEIGHTS)
    assert_allclose(jk.kde(1.7e9 + X1, 0.5, weights=WEIGHTS).sf(1.7e9 + queries), expected, 1e-4)


def test_sf_in_two_columns_matches_scipy():
    covariance, queries = np.array([[1, 1.2], [1.2, 4]]), X2[:4] + 0.5
    model = jk.kde(X2[:8], jk.Bandwidth.from_covariance(covariance))
    expected = stats.multivariate_normal(cov=covariance).cdf(X2[:8] - queries[:, None])
    assert_allclose(model.sf(queries), expected.mean(axis=1), atol=1e-5)


@pytest.mark.parametrize("options", [{"bounds": (X1.min(), 9)}, {"periods": (-1, 3)}])
@pytest.mark.slow
def test_sf_complements_cdf_on_a_restricted_domain(options):
    model, queries = jk.kde(X1, 0.5, **options), np.array([-1, 0.3, 2.5, 3])
    assert_allclose(model.sf(queries) + model.cdf(queries), 1, atol=1e-5)


def test_sf_of_ordered_categories_excludes_the_query():
    labels = ["low", "medium", "high"]
    model = jk.kde(pd.Series(pd.Categorical(labels + labels[:2], labels, ordered=True)), 0.3)
    _, medium, high = model.pdf(labels)
    assert_allclose(model.sf(labels), [medium + high, high, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("transform", "bandwidth", "mass"),
    [
        pytest.param(lambda z: z[..., :1] + [0, 0.05] * z[..., :1] ** 2, 0.002, 0.68, id="curve"),
        pytest.param(lambda z: np.exp(2 * z), 0.05, 0.95, id="skewed"),
    ],
)
def test_contour_finer_than_the_view_holds_its_mass(transform, bandwidth, mass):
    x, held_out = transform(draw_normal(2, 2000, 2))
    model = jk.kde(x, bandwidth)
    (path,) = jk.plot.contour(model, masses=mass, fill=False).findobj(ContourSet)[0].get_paths()
    enclosed_fraction = compute_enclosed_fraction(path, held_out)
    expected = (model.logpdf(held_out) > model.log_level(mass)).mean()
    assert_allclose(enclosed_fraction, expected, atol=0.005)
    # The level and the coverage are each estimated from one sample.
    standard_error = np.sqrt(2 * mass * (1 - mass) / len(x))
    assert_allclose(enclosed_fraction, mass, atol=3 * standard_error)


def test_histogram_plot_shows_the_central_mass_beside_an_outlier():
    x = draw_normal(1000)
    low, high = jk.plot.density(jk.histogram(np.append(x, 1e6))).get_xlim()
    assert -6 < low < x.min() < x.max() < high < 6


def test_plots_of_data_accept_kde_options():
    ax = jk.plot.density(np.append(X1, np.nan), nan_policy="omit", bandwidth=0.5, color="red")
    nodes, heights = ax.lines[0].get_data()
    assert_allclose(heights, oracle.pdf(X1, nodes, 0.5), atol=1e-5)
    with pytest.raises(ValueError, match="nan_policy can only accompany data"):
        jk.plot.density(jk.kde(X1, 0.5), nan_policy="omit")


def test_contour_uses_a_colormap_for_lines_and_shading():
    lines, shading = jk.plot.contour(jk.kde(X2, 0.5), cmap="plasma").findobj(ContourSet)
    expected = plt.get_cmap("plasma")([0.0, 1.0])[:, :3]
    assert_allclose(lines.get_edgecolor()[:, :3], expected)
    assert_allclose(shading.get_facecolor()[:, :3], expected)


@pytest.mark.parametrize("frequency", ["D", "B", "15min", "W", "MS"])
@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_dates_align_with_a_series_that_pandas_drew(frequency, zone):
    times = pd.date_range("2024-03-01", periods=60, freq=frequency, tz=zone)
    ax = pd.Series(0.0, times).plot()
    jk.plot.density(pd.Series(times), ax, limits=(times[0], times[-1]))
    series_x, curve_x = (line.get_xydata()[:, 0] for line in ax.lines)
    # pandas draws a weekly value at the start of its week.
    assert_allclose(
        curve_x[[0, -1]], series_x[[0, -1]], atol=0.9 if frequency == "W" else 1e-3, rtol=0
    )
    assert (np.diff(curve_x) >= 0).all()
    ax.figure.canvas.draw()
