"""`KDE.grid`: its axes, and its values within 1e-3 of the peak."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxkde as jk
from tests import oracle
from tests.support import SCALE, X1, X2
from tests.tolerances import (
    SAMPLE_KINDS,
    assert_grid_within_tolerance,
    draw_hard_sample,
    draw_weights,
)

N = 32_000
parametrize_engine = pytest.mark.parametrize("engine", ["auto", "grid"])


def make_nodes(axes):
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).squeeze()


def assert_grid_matches_exact(x, bandwidth, size, limits=None, **options):
    axes, values = jk.kde(x, bandwidth, **options).grid(size, limits)
    exact = jk.kde(x, bandwidth, **options, engine="exact").pdf(make_nodes(axes))
    assert_grid_within_tolerance(values, exact)


@pytest.mark.parametrize("kind", SAMPLE_KINDS)
@pytest.mark.parametrize(("d", "size"), [(1, 2048), (2, 64)])
def test_grid_is_within_tolerance_on_hard_samples(kind, d, size):
    assert_grid_matches_exact(draw_hard_sample(kind, N, d), 0.3, size)


def test_grid_is_within_tolerance_with_full_bandwidth_and_weights():
    bandwidth = jk.Bandwidth.from_scale(0.2 * SCALE)
    assert_grid_matches_exact(
        draw_hard_sample("normal", N, 2), bandwidth, 64, weights=draw_weights(N)
    )


@pytest.mark.slow
def test_grid_is_within_tolerance_in_three_columns():
    assert_grid_matches_exact(draw_hard_sample("normal", N, 3), 0.5, 16)


@pytest.mark.parametrize("kernel", ["epanechnikov", "uniform"])
def test_grid_is_within_tolerance_for_compact_kernels_on_ties(kernel):
    assert_grid_matches_exact(draw_hard_sample("ties", N, 1), 0.37, 2048, kernel=kernel)


@pytest.mark.parametrize(("h", "limits"), [(1e-5, None), (0.3, (6, 7)), (0.3, (0, 1e-3))])
def test_grid_is_within_tolerance_at_any_ratio_of_step_to_bandwidth(h, limits):
    assert_grid_matches_exact(draw_hard_sample("normal", N, 1), h, 2048, limits)


def test_values_use_ij_indexing():
    axes, values = jk.kde(X2, 0.5).grid((5, 3), [(-1, 3), (0, 4)])
    np.testing.assert_allclose(axes[0], [-1, 0, 1, 2, 3])
    np.testing.assert_allclose(axes[1], [0, 2, 4])
    expected = oracle.pdf(X2, make_nodes(axes).reshape(-1, 2), 0.5).reshape(5, 3)
    assert_grid_within_tolerance(values, expected)


@parametrize_engine
@pytest.mark.parametrize(
    ("x", "h", "limits", "node"),
    [
        pytest.param([0, 1, 3], 1, (-3, 6), 0, id="no FFT wraparound"),
        pytest.param([0, 1, 10], 1, (-1, 2), 3, id="rows outside the limits"),
        pytest.param([0, 1e4, 3e4], 5000, (0, 3e4), 2, id="large units"),
    ],
)
def test_node_value_matches_oracle(x, h, limits, node, engine):
    _, values = jk.kde(x, h, engine=engine).grid(7, limits)
    expected = oracle.pdf(x, np.linspace(*limits, 7), h)[node]
    np.testing.assert_allclose(values[node], expected, rtol=1e-3)


@parametrize_engine
def test_no_value_is_negative(engine):
    x = [0, 0.1, 0.2, 50]
    (axis,), values = jk.kde(x, 0.1, engine=engine).grid(2048, (-1, 51))
    assert values.min() >= 0
    assert_grid_within_tolerance(values, oracle.pdf(x, axis, 0.1))


@parametrize_engine
def test_default_limits_exclude_an_outlier(engine):
    x = np.append(stats.norm.ppf((np.arange(99) + 0.5) / 99), 1e5)
    (axis,), values = jk.kde(x, 0.4, engine=engine).grid(2048)
    np.testing.assert_allclose(values.max(), oracle.pdf(x, [0.0], 0.4)[0], rtol=1e-3)
    np.testing.assert_allclose(np.trapezoid(values, axis), 0.99, rtol=2e-3)


def test_default_limits_ignore_deleted_rows():
    weights = np.append(np.ones(len(X1)), [0, 0])
    (axis,), _ = jk.kde(np.append(X1, [np.nan, 12]), 0.4, weights=weights).grid(7)
    assert axis[0] < X1.min() < X1.max() < axis[-1] < 12
    np.testing.assert_allclose(axis, jk.kde(X1, 0.4).grid(7)[0][0], atol=1e-5)


def test_grid_axes_preserve_timestamp_precision():
    x = 1.7e9 + np.array([0, 10, 25, 45])
    (axis,), values = jk.kde(x, 15).grid(7, (1.7e9, 1.7e9 + 60))
    np.testing.assert_array_equal(axis - 1.7e9, np.arange(0, 70, 10))
    np.testing.assert_allclose(values[2], oracle.pdf(x - 1.7e9, [20.0], 15)[0], rtol=1e-3)


@parametrize_engine
@pytest.mark.slow_cases("grid")
def test_traced_grid_matches_oracle(engine):
    (axis,), values = jax.jit(lambda x, h: jk.kde(x, h, engine=engine).grid(64))(X1, 0.4)
    assert axis[0] < X1.min() < X1.max() < axis[-1]
    assert_grid_within_tolerance(values, oracle.pdf(X1, axis, 0.4))


def test_too_many_points_raise():
    with pytest.raises(ValueError, match="limit of 16,777,216"):
        jk.kde(np.eye(6), 1.0).grid(128)


@pytest.mark.parametrize("size", [1, 2.5, (4, 4)])
def test_invalid_size_raises(size):
    with pytest.raises(ValueError, match="size must"):
        jk.kde(X1, 0.4).grid(size)


@pytest.mark.parametrize("limits", [(1, 0), (0, np.inf), (0, 1, 2)])
def test_invalid_limits_raise(limits):
    with pytest.raises(ValueError, match="limits must"):
        jk.kde(X1, 0.4).grid(8, limits)
