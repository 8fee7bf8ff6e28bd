import jax
import numpy as np
import pytest

import jaxkde as jk
from tests import oracle, reference
from tests.support import FLOAT32, Q1, SCALE, WEIGHTS, X1, X2, measure_temp_bytes

BANDWIDTHS = np.array([0.2, 0.5, 1.0, 3.0])


@reference.parametrize_cases("cv_1d", ending="ml-np")
def test_scan_matches_reference_curves(case, precision):
    curve = case.extra["criterion_curve"]
    values = jk.scan_bandwidth(jk.kde(case.data, 1.0), curve["h"], "mlcv")
    precision.assert_close(-values, curve["criterion"])


@pytest.mark.parametrize(
    "grid",
    [BANDWIDTHS, np.column_stack([BANDWIDTHS, BANDWIDTHS[::-1]])],
    ids=["scalar", "diagonal"],
)
def test_scan_accepts_bandwidth_arrays(grid):
    values = jk.scan_bandwidth(jk.kde(X2, "normal", weights=WEIGHTS), grid)
    assert values.shape == (len(grid),)
    FLOAT32.assert_close(values, [oracle.mlcv(X2, h, weights=WEIGHTS) for h in grid])


def test_scan_accepts_bandwidth_list():
    values = jk.scan_bandwidth(
        jk.kde(X2, 1.0), [jk.Bandwidth.from_scale(h * SCALE) for h in BANDWIDTHS]
    )
    FLOAT32.assert_close(values, [oracle.mlcv(X2, h * SCALE) for h in BANDWIDTHS])


def test_compact_kernel_scan_matches_dense_sum():
    grid = np.geomspace(0.01, 10, 101)
    expected = np.array([oracle.mlcv(X1, h, "epanechnikov") for h in grid])
    assert np.isinf(expected[0])
    FLOAT32.assert_close(jk.scan_bandwidth(jk.kde(X1, 1.0, kernel="epanechnikov"), grid), expected)


def test_scan_accepts_user_criterion():
    values = jk.scan_bandwidth(jk.kde(X1, 1.0), BANDWIDTHS, lambda model: -model.logpdf(Q1).mean())
    FLOAT32.assert_close(values, [-oracle.logpdf(X1, Q1, h).mean() for h in BANDWIDTHS])


def test_grid_gradient_matches_finite_differences():
    gradients = jax.jit(
        jax.grad(lambda bandwidths: jk.scan_bandwidth(jk.kde(X1, 1.0), bandwidths).sum())
    )(BANDWIDTHS)
    expected = [oracle.gradient(lambda h: oracle.mlcv(X1, h), h) for h in BANDWIDTHS]
    np.testing.assert_allclose(gradients, expected, rtol=1e-3, atol=1e-4)


def test_memory_does_not_grow_with_the_grid():
    def curve(x, bandwidths):
        return jk.scan_bandwidth(jk.kde(x, 1.0), bandwidths)

    small_grid_bytes, large_grid_bytes = (
        measure_temp_bytes(curve, (20_000, 2), (k,)) for k in (64, 4096)
    )
    assert large_grid_bytes < 2 * small_grid_bytes + 2**20


@pytest.mark.parametrize(
    ("grid", "cause"),
    [([0.5, -1.0], "positive"), ([0.5, np.nan], "finite|NaN"), (np.ones((4, 3)), "column|shape")],
)
def test_invalid_grid_raises(grid, cause):
    with pytest.raises(ValueError, match=cause):
        jk.scan_bandwidth(jk.kde(X2, 1.0), grid)
