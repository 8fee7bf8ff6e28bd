"""Periodic columns."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxkde as jk
from tests import dense
from tests.support import WEIGHTS, X1, N, make_read_only

ANGLES = make_read_only(np.degrees(np.random.default_rng(0).vonmises(0.2, 2, N)))
QUERIES = np.array([0, 5, 179, 200, 359, 360, -725, 36_000_010])


def test_density_wraps_at_the_period():
    assert_allclose(
        jk.kde([350, 10], 10, periods=360).pdf([0, 360]), stats.norm.pdf(10, scale=10), rtol=1e-5
    )


@pytest.mark.parametrize("kernel", ["gaussian", "biweight"])
def test_is_the_wrapped_kernel_at_any_width(kernel, precision):
    for h in (15, 71, 73, 300):
        model = jk.kde(ANGLES, h, periods=360, weights=WEIGHTS, kernel=kernel)
        expected = np.average(
            dense.compute_continuous_kernel(QUERIES, ANGLES, h, kernel, 360), 1, WEIGHTS
        )
        assert_allclose(model.pdf(QUERIES), expected, rtol=precision.pick(1e-4, 1e-10), atol=1e-12)


@pytest.mark.parametrize("h", [20, 100])
def test_mlcv_of_400_rows_matches_dense_sum(h):
    x = np.random.default_rng(1).uniform(0, 360, 400)
    expected = dense.mlcv(dense.compute_continuous_kernel(x, x, h, period=360), np.ones(len(x)))
    assert_allclose(jk.criteria.mlcv(jk.kde(x, h, periods=360)), expected, rtol=1e-6)


@pytest.mark.parametrize(("periods", "start"), [(360, 0), ((-180, 180), -180)])
@pytest.mark.parametrize("h", [20, 500])
def test_positions_are_within_the_period(periods, start, h):
    model = jk.kde(ANGLES, h, periods=periods)
    (axis,), density = model.grid(361)
    assert_allclose(axis, start + np.arange(361), atol=1e-4)
    partial_area = dense.integrate_on_grid(density[:121], [axis[:121]])
    assert_allclose(
        model.cdf(start + np.array([0, 120, 360, 480])),
        [0, partial_area, 1, partial_area],
        atol=1e-5,
    )
    assert_allclose(model.quantile(partial_area), start + 120, atol=0.02)
    draws = np.asarray(model.sample(jax.random.key(0), 4000))
    assert start <= draws.min() <= draws.max() <= start + 360
    assert stats.kstest(draws, lambda x: np.asarray(model.cdf(x))).pvalue > 1e-3
    assert_allclose(model.data, (ANGLES - start) % 360 + start, atol=1e-9)


@pytest.mark.parametrize("name", ["auto", "silverman", "plugin", "scv"])
def test_selectors_are_rotation_invariant(name):
    widths = [
        jk.kde((ANGLES + rotation) % 360, name, periods=360).bandwidth.h for rotation in (0, 170)
    ]
    assert_allclose(*widths, rtol=2e-3)
    assert 10 < widths[0] < 40


def test_mlcv_with_periodic_and_unbounded_columns_matches_scipy_optimizer():
    def compute_kernel_matrix(h):
        return dense.compute_continuous_kernel(
            ANGLES, ANGLES, h[0], period=360
        ) * dense.compute_continuous_kernel(X1, X1, h[1])

    model = jk.kde(np.column_stack([ANGLES, X1]), "mlcv", periods=[360, None], weights=WEIGHTS)
    best = optimize.minimize(
        lambda t: dense.mlcv(compute_kernel_matrix(np.exp(t)), WEIGHTS), np.log([30, 1])
    )
    assert_allclose(model.bandwidth.h, np.exp(best.x), rtol=3e-3)


def test_lscv_matches_quadrature(x64):
    model = jk.kde(ANGLES, 90, periods=360)
    (axis,), density = model.grid(361)
    expected = dense.integrate_on_grid(density**2, [axis]) - 2 * np.exp(model.loo_logpdf()).mean()
    assert_allclose(jk.criteria.lscv(model), expected, rtol=1e-8, equal_nan=False)


@pytest.mark.slow
def test_modes_and_interval_wrap_at_the_period():
    model = jk.kde([350, 355, 5, 10.0], 10, periods=360)
    assert_allclose(np.cos(np.radians(model.modes())), [1], atol=1e-6)
    ends = model.interval(0.9)
    assert_allclose([ends[0, 0], ends[1, 1], ends[0, 1] + ends[1, 0]], [0, 360, 360], atol=1e-3)


@pytest.mark.parametrize("degree", [0, 1])
def test_regression_matches_dense_smoother(degree):
    y = np.sin(np.radians(ANGLES))
    differences = (ANGLES - QUERIES[:, None] + 180) % 360 - 180
    weights = dense.compute_smoother_matrix(
        dense.compute_continuous_kernel(QUERIES, ANGLES, 30, period=360),
        differences[..., None],
        degree,
    )
    model = jk.regression(ANGLES, y, 30, periods=360, degree=degree)
    assert_allclose(model.predict(QUERIES), weights[:, 0] @ y, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"periods": -1}, "positive length"),
        ({"periods": (0, None)}, "both"),
        ({"periods": 10, "kernel": "biweight"}, "gaussian"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        jk.kde(ANGLES, 30, **options)
