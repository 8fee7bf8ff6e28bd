"""Binned sums and selection meet their tolerances with bounds, periods and local polynomials."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkde as jk
from tests.support import replace_fields

RNG = np.random.default_rng(0)
ROW_COUNT = 4000
EXPONENTIAL, ANGLES = RNG.exponential(size=ROW_COUNT), RNG.vonmises(3, 1, ROW_COUNT) % (2 * np.pi)
WEIGHTS = RNG.uniform(0.5, 2, ROW_COUNT)
DENSITIES = {
    "bounded": (EXPONENTIAL, 0.1, {"bounds": (0, None), "weights": WEIGHTS}),
    "periodic": (ANGLES, 0.2, {"periods": 2 * np.pi}),
    "isolated boundary row": (np.r_[0, EXPONENTIAL[1:] + 3], 0.1, {"bounds": (0, None)}),
    "bounded and periodic": (
        np.column_stack([EXPONENTIAL, ANGLES]),
        [0.2, 0.3],
        {"bounds": {0: (0, None)}, "periods": {1: 2 * np.pi}},
    ),
}


def assert_within_tolerance(actual, exact):
    assert_allclose(actual, exact, atol=1e-3, rtol=1e-4)


def assert_near_exact_optimum(model, name):
    """Assert that a parabola through three exact criterion values per column has its vertex within
    1% of the selected bandwidth.
    """
    fit = jk.select_bandwidth(model, name)
    h, exact = (
        np.asarray(fit.bandwidth.h, float),
        replace_fields(model, engine=jk.engines.Exact()),
    )
    for direction in np.eye(len(h)):
        bandwidths = h * np.exp(np.outer([-0.05, 0, 0.05], direction))
        low, middle, high = np.asarray(jk.scan_bandwidth(exact, bandwidths, name), float)
        assert abs(0.05 * (high - low) / (2 * (high - 2 * middle + low))) < 0.01
    assert_allclose(fit.value, middle, atol=2 / ROW_COUNT)


@pytest.mark.parametrize("name", DENSITIES)
@pytest.mark.slow_cases("bounded and periodic|isolated")
def test_log_densities_match_exact(name):
    x, h, options = DENSITIES[name]
    exact, binned = (jk.kde(x, h, engine=engine, **options) for engine in ("exact", "grid"))
    queries = np.concatenate([x[:3000], x[:500] / 100, 3 * x[:500] - 1])
    assert_within_tolerance(binned.logpdf(queries), exact.logpdf(queries))
    assert_within_tolerance(binned.loo_logpdf(), exact.loo_logpdf())


@pytest.mark.slow
def test_traced_grid_matches_exact():
    x, h, options = DENSITIES["bounded and periodic"]
    traced = jax.jit(lambda h: jk.kde(x, h, engine=jk.engines.Grid(256), **options).loo_logpdf())
    assert_within_tolerance(traced(np.array(h)), jk.kde(x, h, **options).loo_logpdf())


@pytest.mark.parametrize(
    ("name", "criterion"),
    [
        ("periodic", "mlcv"),
        ("bounded and periodic", "mlcv"),
        ("isolated boundary row", "mlcv"),
        ("truncated", "lscv"),
    ],
)
@pytest.mark.slow_cases("bounded and periodic|truncated")
def test_binned_selection_finds_exact_optimum(name, criterion):
    x, h, options = DENSITIES.get(name) or (ANGLES[ANGLES > 3], 0.1, {"bounds": (3, None)})
    assert_near_exact_optimum(jk.kde(x, h, engine="grid", **options), criterion)


@pytest.mark.parametrize(("degree", "name"), [(1, "aicc")])
@pytest.mark.slow
def test_local_polynomial_matches_exact(degree, name):
    y = np.sin(3 * EXPONENTIAL) + np.random.default_rng(1).normal(0, 0.3, ROW_COUNT)
    exact, binned = (
        jk.regression(EXPONENTIAL, y, 0.15, degree=degree, engine=engine)
        for engine in ("exact", "grid")
    )
    queries = np.r_[EXPONENTIAL[EXPONENTIAL < 5], -0.3, -0.1]
    assert_allclose(binned.predict(queries), exact.predict(queries), atol=2e-3)
    assert_allclose(binned.derivative(queries), exact.derivative(queries), atol=2e-2)
    assert_near_exact_optimum(binned, name)
