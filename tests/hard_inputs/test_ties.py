"""Bandwidths under rounding error, off_grid values, point masses and repeated rows."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkde as jk
from jaxkde._core.quantiles import compute_quantiles
from jaxkde._core.statistics import SampleStatistics
from jaxkde._core.subsampling import select_row_indices
from jaxkde._core.ties import discount_point_masses, merge_repeated_rows
from jaxkde._estimators.wrapping import get_estimator
from tests.support import RULES, may_not_converge

CLOSED_FORMS = ("auto", "isj", "sheather_jones", "plugin", *RULES)
NEAR_ZEROS = np.array([0, 1e-17, -1e-17, 2e-17, 0, -2e-17, 1e-17, -3, 2, 5])


def draw_normal(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def draw_ages(row_count):
    return np.round(40 + 10 * draw_normal(row_count))


def add_cancellation_error(x, dtype, magnitude=100):
    baseline = np.random.default_rng(1).uniform(magnitude, 2 * magnitude, x.shape).round(1)
    return (baseline.astype(dtype) + x.astype(dtype)) - baseline.astype(dtype)


def select_h(x, name="auto", **options):
    return jk.kde(x, name, **options).bandwidth.h[0]


def make_dataset(x, weights=None):
    return get_estimator(jk.kde(x, 1.0, weights=weights)).dataset


def get_spacing(x):
    return SampleStatistics.from_dataset(make_dataset(x)).spacing


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
class TestCancellationError:
    @pytest.mark.parametrize("name", CLOSED_FORMS)
    @pytest.mark.parametrize("row_count", [100, 2000, 50_000])
    @pytest.mark.parametrize("magnitude", [1, 100, 3000])
    def test_closed_forms_ignore_it(self, dtype, name, row_count, magnitude):
        x = draw_normal(row_count).round(1)
        noisy = add_cancellation_error(x, dtype, magnitude)
        assert_allclose(select_h(noisy, name), select_h(x, name), rtol=0.01)

    @may_not_converge
    @pytest.mark.parametrize("name", ["mlcv", pytest.param("lscv", marks=pytest.mark.slow)])
    def test_cross_validation_ignores_it(self, dtype, name):
        x = draw_normal(2000).round(1)
        assert_allclose(select_h(add_cancellation_error(x, dtype), name), select_h(x, name), 0.01)

    @pytest.mark.parametrize("name", ["auto", "plugin", "lscv"])
    @pytest.mark.parametrize("row_count", [2000, 50_000])
    def test_histogram_ignores_it(self, dtype, name, row_count):
        x = draw_normal(row_count).round(1)
        noisy = add_cancellation_error(x, dtype)
        assert_allclose(jk.histogram(noisy, name).width, jk.histogram(x, name).width, rtol=0.01)

    @pytest.mark.parametrize("level_count", [2, 3, 5])
    def test_few_levels_keep_their_step(self, dtype, level_count):
        x = 0.3 + 0.7 * np.random.default_rng(0).integers(level_count, size=500)
        assert_allclose(get_spacing(add_cancellation_error(x, dtype)).rounding_step, 0.7, 1e-3)


@pytest.mark.parametrize("name", CLOSED_FORMS)
@pytest.mark.parametrize("noise_factor", [1, 1e9])
def test_near_zeros_are_zeros(name, noise_factor):
    x = np.where(abs(NEAR_ZEROS) < 1, noise_factor * NEAR_ZEROS, NEAR_ZEROS)
    assert_allclose(select_h(x, name), select_h(x.round(), name), rtol=1e-3)


@pytest.mark.parametrize("name", ["auto", "silverman"])
@pytest.mark.parametrize("row_count", [1000, 50_000])
@pytest.mark.parametrize("decimals", [0, 9], ids=["few values", "distinct values"])
def test_noisy_point_mass_equals_exact_one(name, row_count, decimals):
    x = draw_normal(row_count) * (np.arange(row_count) % 5 == 0)
    noisy = x + 1e-17 * draw_normal(row_count, 1).round(decimals)
    assert_allclose(select_h(noisy, name), select_h(x, name), rtol=0.01)
    assert_allclose(jk.histogram(noisy).width, jk.histogram(x).width, rtol=0.01)


@pytest.mark.parametrize("name", ["auto", "silverman"])
@pytest.mark.parametrize("row_count", [20, 3000, 30_000, 40_000])
def test_point_mass_with_float32_cancellation_error_equals_exact_one(name, row_count):
    x = abs(draw_normal(row_count)) * (np.arange(row_count) % 5 == 0)
    baseline = np.random.default_rng(1).uniform(100, 200, row_count)
    noisy = np.float32(baseline + x) - np.float32(3 * baseline) / 3
    assert_allclose(select_h(noisy, name), select_h(x, name), rtol=0.1)


@pytest.mark.parametrize("name", ["auto", "silverman", "mlcv"])
def test_rounding_error_alone_is_constant(name):
    for x in ([0.3, 0.1 + 0.2, 0.3], np.resize([0.3, 0.1 + 0.2], 40_000)):
        with pytest.raises(ValueError, match="constant"):
            jk.kde(x, name)


@pytest.mark.parametrize(
    "x",
    [
        np.append(draw_normal(999), 1e30),
        draw_normal(1000) + 1e9 * (np.arange(1000) % 2),
        draw_normal(1000) + 1e6 * (np.arange(1000) % 12),
        np.exp(5 * draw_normal(1000)),
        np.append(1.7e9 + np.array([0, 10.5, 25, 45]), 1.73e9 + np.array([0, 10.5, 25, 45])),
        np.random.default_rng(0).poisson(3, 1000) + 1e5 * (np.arange(1000) % 4),
        np.append(draw_normal(900).round(1), np.full(100, 1e20)),
    ],
    ids=[
        "outlier",
        "two clusters",
        "twelve clusters",
        "skewed",
        "few rows",
        "counts",
        "fill value",
    ],
)
def test_real_differences_are_not_rounding_error(x):
    assert get_spacing(x).tie_tolerance == 0


@pytest.mark.parametrize("name", ["auto", "isj", "sheather_jones", "plugin"])
@pytest.mark.parametrize(
    ("row_count", "off_grid_count"), [(1000, 1), (20_000, 200), (100_000, 1000)]
)
@pytest.mark.parametrize("off_grid", [40.0137, 40.5, 40, "distinct"])
def test_off_grid_values_keep_the_bandwidth(name, row_count, off_grid_count, off_grid):
    ages = draw_ages(row_count)
    x = ages.copy()
    x[:off_grid_count] = (
        40 + 5 * draw_normal(off_grid_count, 1) if off_grid == "distinct" else off_grid
    )
    assert_allclose(get_spacing(x).rounding_step, 1, rtol=2e-3)
    assert 1 / 1.5 < select_h(x, name) / select_h(ages, name) < 1.5
    assert_allclose(select_h(np.sort(x), name), select_h(x, name), rtol=1e-6)


@may_not_converge
def test_off_grid_value_keeps_the_cross_validated_bandwidth():
    ages = draw_ages(2000)
    assert_allclose(select_h(np.append(ages[1:], 40.0137), "mlcv"), select_h(ages, "mlcv"), 0.05)


@pytest.mark.parametrize("row_count", [500, 40_000])
@pytest.mark.parametrize("decimals", [1, 12])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_row_order_has_no_effect(row_count, decimals, is_weighted):
    rng = np.random.default_rng(0)
    x, weights = rng.gamma(2, size=row_count).round(decimals), rng.uniform(0.1, 2, row_count)

    def select_widths(order):
        options = {"weights": weights[order] if is_weighted else None}
        bounded = jk.kde(x[order], bounds=(0, None), **options)
        return [
            *(select_h(x[order], name, **options) for name in CLOSED_FORMS),
            *(jk.histogram(x[order], name, **options).width for name in ("auto", "plugin", "lscv")),
            bounded.bandwidth.h[0],
            *jax.tree.leaves(get_estimator(bounded).domain.axes[0].log_density_gradients)[0],
        ]

    assert_allclose(select_widths(np.argsort(x)), select_widths(slice(None)), rtol=1e-5)


@pytest.mark.slow
def test_row_order_has_no_effect_on_the_regression_plugin():
    x = draw_ages(500)
    y = np.sin(x / 5) + 0.3 * draw_normal(500, 1)
    order = np.argsort(y)
    h, sorted_h, untied_h = (
        jk.regression(*data, "plugin", degree=1).bandwidth.h
        for data in ((x, y), (x[order], y[order]), (x + np.linspace(0, 1e-3, 500), y))
    )
    assert_allclose(sorted_h, h, rtol=1e-5)
    assert_allclose(h, untied_h, rtol=0.2)


@pytest.mark.slow_cases("100000")
@pytest.mark.parametrize("row_count", [2000, 100_000])
def test_traced_auto_equals_eager(row_count):
    normal, ages = draw_normal(row_count), draw_ages(row_count)
    samples = [
        add_cancellation_error(normal.round(1), np.float32),
        np.where(np.arange(row_count) % 100, ages, 40.0137),
        normal + 1e4 * (np.arange(row_count) % 10 < 3),
        np.append(1e9, normal[1:]),
        np.resize(normal[: row_count // 4], row_count),
    ]
    select_traced_h = jax.jit(select_h)
    for x in np.float32(samples):
        assert_allclose(select_traced_h(x), select_h(x), rtol=0.03)


def test_traced_statistics_resolve_distant_clusters():
    dataset = make_dataset(draw_normal(200) + 1e9 * (np.arange(200) % 2))
    traced = jax.jit(lambda dataset: SampleStatistics.from_dataset(dataset).spacing)(dataset)
    assert not traced.has_ties
    expected = SampleStatistics.from_dataset(dataset).spacing.smallest_gap
    assert_allclose(traced.smallest_gap, expected, rtol=1e-3)


class TestRepeatedRows:
    @pytest.mark.parametrize("rate", [0.024, 0.5])
    def test_equal_binary_responses_are_not_repeats(self, rate):
        ages = draw_ages(3000)
        y = np.random.default_rng(1).random(3000) < rate * np.exp((ages - 40) / 10)
        estimator = get_estimator(jk.regression(ages, 1.0 * y, 3.0))
        assert not merge_repeated_rows(estimator.dataset, estimator.responses)[1]

    @pytest.mark.slow
    def test_rare_binary_response_gets_the_leave_one_out_optimum(self):
        ages = draw_ages(3000)
        y = 1.0 * (np.random.default_rng(1).random(3000) < 0.015 * np.exp((ages - 40) / 10))
        levels, indices, counts = np.unique(ages, return_inverse=True, return_counts=True)

        def compute_loss(h):
            kernel = np.exp(-((np.subtract.outer(levels, levels) / h) ** 2) / 2)
            totals, masses = kernel @ np.bincount(indices, y), kernel @ counts
            return np.mean((y - (totals[indices] - y) / (masses[indices] - 1)) ** 2)

        widths = np.geomspace(1, 20, 300)
        expected = widths[np.argmin([compute_loss(h) for h in widths])]
        assert_allclose(jk.regression(ages, y, "lscv", degree=0).bandwidth.h, expected, rtol=0.03)

    def test_equal_continuous_responses_are_repeats(self):
        x = np.repeat(np.arange(50.0), np.arange(50) % 4 + 1)
        estimator = get_estimator(jk.regression(x, np.sin(x), 3.0))
        merged, _ = merge_repeated_rows(estimator.dataset, estimator.responses)
        assert len(merged.get_valid_indices()) == 50

    @pytest.mark.parametrize("is_traced", [False, pytest.param(True, marks=pytest.mark.slow)])
    def test_copies_with_rounding_error_are_merged(self, is_traced):
        counts = np.arange(60) % 5 + 1
        x = np.repeat(draw_normal((60, 2)), counts, axis=0)
        dataset = make_dataset(np.c_[add_cancellation_error(x, np.float64), np.ones(len(x))])
        merge = jax.jit(merge_repeated_rows) if is_traced else merge_repeated_rows
        merged, is_merged = merge(dataset)
        assert is_merged
        weights = np.exp(merged.get_log_weights())[merged.get_valid_indices()]
        assert_allclose(weights, counts / counts.sum(), rtol=1e-5)

    def test_replicated_rounded_sample_keeps_one_replica(self):
        ages = draw_ages(500)
        merged, _ = merge_repeated_rows(make_dataset(np.tile(ages, 3)))
        kept = merged.points.get_positions()[merged.get_valid_indices(), 0]
        assert_allclose(np.sort(kept), np.sort(ages))

    def test_float32_rounding_is_not_repetition(self):
        x = np.float32(draw_normal(20_000) + 1e4 * (np.arange(20_000) % 10 < 3))
        assert not merge_repeated_rows(make_dataset(x))[1]

    @pytest.mark.parametrize("is_traced", [False, pytest.param(True, marks=pytest.mark.slow)])
    @pytest.mark.parametrize("decimals", [1, 12])
    def test_point_mass_is_discounted(self, is_traced, decimals):
        x = np.r_[draw_normal((1000, 2)).round(decimals), np.zeros((1000, 2))]
        discount = jax.jit(discount_point_masses) if is_traced else discount_point_masses
        weights = np.exp(discount(make_dataset(x)).get_log_weights())
        assert weights[1000:].sum() < 0.06
        assert_allclose(weights.sum(), 1, rtol=1e-5)


@pytest.mark.parametrize("decimals", [0, 12])
def test_subsample_follows_the_weights_in_any_order(decimals):
    x = draw_normal((1, 20_000)).round(decimals)
    weights, order = np.exp(x[0]) * (x[0] > -1), np.argsort(x[0])
    selected = x[0, select_row_indices(x, weights, 2000)]
    assert selected.min() > -1
    assert_allclose(selected.mean(), np.average(x[0], weights=weights), atol=0.06)
    assert_allclose(x[0, order][select_row_indices(x[:, order], weights[order], 2000)], selected)


@pytest.mark.parametrize("row_count", [100, 50_000])
def test_quantiles_match_numpy(row_count):
    x, probabilities = draw_normal(row_count), np.array([0.1, 0.5, 0.75])
    valid_mask = np.arange(row_count) % 7 > 0
    assert_allclose(compute_quantiles(x, None, probabilities), np.quantile(x, probabilities))
    assert_allclose(
        compute_quantiles(x, 3.0 * valid_mask, probabilities),
        np.quantile(x[valid_mask], probabilities),
    )


def test_wide_data_are_accepted_from_ten_rows():
    x = draw_normal((10, 12))
    assert np.all(jk.kde(x, "normal", kernel=["gaussian"] * 12).bandwidth.h > 0)
    with pytest.raises(ValueError, match="transpos"):
        jk.kde(x[:9], "normal")
