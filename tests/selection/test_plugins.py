"""The plug-in selectors for one column, for densities and histograms."""

import math

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxkde as jk
from benchmarks import study
from jaxkde._selection import binned_univariate
from tests import reference, tolerances
from tests.support import KERNELS, WEIGHTS, X1, X2, N, assert_finite, record_compilations

SELECTOR_NAMES = ("auto", "isj", "sheather_jones", "plugin")
parametrize_plugins = pytest.mark.parametrize("name", SELECTOR_NAMES)
parametrize_spectral_selectors = pytest.mark.parametrize("name", ["auto", "isj"])
NORMAL = np.random.default_rng(0).normal(size=1000)


def select_h(x, name, weights=None):
    return jk.kde(x, name, weights=weights).bandwidth.h[0]


def compute_dense_roughness(x, w, order, g):
    z, w = np.subtract.outer(x, x) / g, w / w.sum()
    derivatives = special.eval_hermitenorm(2 * order, z) * stats.norm.pdf(z)
    return abs(w @ derivatives @ w) / g ** (2 * order + 1)


@reference.parametrize_cases("selectors_1d", ending="sj-ste")
def test_sheather_jones_matches_r(case, precision):
    case.check("h", select_h(case.data, "sheather_jones"))


@reference.parametrize_cases("selectors_1d", ending=tuple(f"dpik-{kernel}" for kernel in KERNELS))
def test_plugin_matches_dpik(case):
    case.check("h", jk.kde(case.data, "plugin", kernel=case.kernel).bandwidth.h)


@reference.parametrize_cases("selectors_1d", ending="dpih")
def test_histogram_plugin_matches_dpih(case):
    case.check("h", jk.histogram(case.data, "plugin").width)


@pytest.mark.parametrize("w", [np.ones(N), WEIGHTS], ids=["plain", "weighted"])
def test_isj_is_the_fixed_point_of_dense_sums(w):
    x, n = X1 + 4 * (np.arange(N) % 2), w.sum() ** 2 / np.sum(w**2)

    def compute_residual(h):
        estimate = compute_dense_roughness(x, w, 7, 2**0.5 * h)
        for s in range(6, 1, -1):
            factor = (1 + 2 ** (-s - 0.5)) / 3 * math.prod(range(1, 2 * s, 2))
            variance = (factor / (n * (np.pi / 2) ** 0.5 * estimate)) ** (2 / (3 + 2 * s))
            estimate = compute_dense_roughness(x, w, s, (2 * variance) ** 0.5)
        return (2 * n * np.pi**0.5 * estimate) ** -0.2 - h

    assert_allclose(select_h(x, "isj", w), optimize.brentq(compute_residual, 0.1, 2.5), rtol=3e-3)


@pytest.mark.parametrize(("n", "max_ratio"), [(100, 1.25), (1000, 1.15)])
@pytest.mark.slow_cases("1000")
def test_auto_ise_is_near_optimal(n, max_ratio):
    rng = np.random.default_rng(11)
    ratios = [
        study.compute_ise_ratios(study.marron_wand(k), n, 30, rng, ["auto"]) for k in range(1, 16)
    ]
    assert np.mean(ratios) < max_ratio


@parametrize_plugins
@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.sampled_from(tolerances.SAMPLE_KINDS),
    st.integers(3, 200),
    st.sampled_from([(1e-12, 0), (1e25, 0), (-3, 7)]),
)
def test_selection_is_affine_equivariant(name, kind, n, transform):
    x, (factor, shift) = tolerances.draw_hard_sample(kind, n, 1, seed=n), transform
    assert_allclose(select_h(factor * x + shift, name) / abs(factor), select_h(x, name), rtol=5e-3)


@parametrize_plugins
@pytest.mark.parametrize(
    "x",
    [[2] * 7 + [5, 9], [10, 20, 40, 70, 110], [0, 1], [0, 0, 0, 1], [0, 1, 2, 3, 50]],
    ids=str,
)
def test_tiny_sample_bandwidth_is_bounded_and_equivariant(name, x):
    assert 0.01 < select_h(x, name) < np.ptp(x) * 2
    assert_allclose(select_h(3.0 * np.array(x) + 7, name), 3 * select_h(x, name), rtol=5e-3)


@parametrize_plugins
def test_constant_data_raise(name):
    for x in ([0.1] * 7, np.full(40_000, 0.1)):
        with pytest.raises(ValueError, match="constant"):
            jk.kde(x, name)


@parametrize_plugins
def test_selection_is_stable_under_extreme_weights_and_offsets(name):
    assert_allclose(
        select_h(1.7e9 + X1, name, 1e-60 * WEIGHTS), select_h(X1, name, WEIGHTS), rtol=1e-4
    )
    for w in (np.logspace(-300, 0, N), np.append(np.full(N - 1, 1e-12), 1)):
        h = select_h(X1, name, w)
        assert 0 < h < 2 * np.ptp(X1)
        assert_allclose(select_h(3 * X1 + 7, name, 1e3 * w), 3 * h, rtol=5e-3)


@parametrize_plugins
def test_selection_is_robust_to_outlier(name):
    assert_allclose(select_h(np.append(NORMAL, 1e9), name), select_h(NORMAL, name), rtol=0.1)


@parametrize_spectral_selectors
@pytest.mark.parametrize("distance", [1e2, 1e8])
def test_far_clusters_are_resolved(name, distance):
    expected = 1.06 * 500**-0.2
    assert_allclose(select_h(NORMAL + distance * (np.arange(1000) % 2), name), expected, rtol=0.25)


@parametrize_plugins
def test_selection_is_robust_to_rounding(name):
    assert_allclose(select_h(NORMAL.round(1), name), select_h(NORMAL, name), rtol=0.15)
    assert select_h(np.random.default_rng(0).poisson(4, 2000), name) >= 0.5


@parametrize_spectral_selectors
def test_repeated_rows_count_once(name):
    for x in (NORMAL, reference.read_columns("faithful.csv", "waiting")):
        assert_allclose(select_h(np.tile(x, 2), name), select_h(x, name), rtol=5e-3)
    counts = np.random.default_rng(1).integers(1, 7, 1000)
    assert_allclose(
        select_h(np.repeat(NORMAL, counts), name), select_h(NORMAL, name, counts), rtol=5e-3
    )


@parametrize_spectral_selectors
def test_selection_is_robust_to_point_mass(name):
    assert 0.5 < select_h(np.append(NORMAL, np.zeros(500)), name) / select_h(NORMAL, name) < 2


@pytest.mark.parametrize("kind", [*tolerances.SAMPLE_KINDS, "repeats", "weights"])
def test_binned_selection_matches_sorted_selection(kind, monkeypatch):
    x = tolerances.draw_hard_sample(
        kind if kind in tolerances.SAMPLE_KINDS else "normal", 40_000, 1
    )
    x = np.tile(x[:20_000], 2) if kind == "repeats" else x
    w = tolerances.draw_weights(len(x)) if kind == "weights" else None
    with record_compilations() as compiled:
        binned = jk.kde(x, weights=w).bandwidth
    assert not compiled
    monkeypatch.setattr(binned_univariate, "_MIN_ROWS", np.inf)
    assert_allclose(binned.h, select_h(x, "auto", w), rtol=0.03)


def test_univariate_selector_raises_on_multivariate_data():
    with pytest.raises(ValueError, match="isj"):
        jk.kde(X2, "isj")


@parametrize_plugins
@pytest.mark.slow_cases("isj|sheather|plugin")
def test_vmap_over_masked_rows_matches_loop_and_finite_differences(name):
    kinds = ("normal", "cauchy", "clusters", "ties", "spike")
    x = np.stack([X1, *(tolerances.draw_hard_sample(kind, N, 1) for kind in kinds), np.ones(N)])
    w = WEIGHTS * (np.arange(N) < N - 3 * np.arange(len(x))[:, None])
    value_and_gradient = jax.value_and_grad(lambda x, w: select_h(x, name, w), argnums=(0, 1))
    with jax.numpy_rank_promotion("raise"):
        h, (x_gradient, w_gradient) = jax.jit(jax.vmap(value_and_gradient))(
            np.where(w > 0, x, np.nan), w
        )
    expected = [select_h(row[v > 0], name, v[v > 0]) for row, v in zip(x[:-1], w, strict=False)]
    assert_allclose(h[:-1], expected, rtol=5e-3)
    assert np.isnan(h[-1])
    assert_finite((x_gradient[:-1], w_gradient[:-1]))

    dx, dw = np.random.default_rng(3).normal(size=(2, N))
    with jax.enable_x64(True):
        up, down = (float(select_h(X1 + e * dx, name, WEIGHTS + e * dw)) for e in (1e-3, -1e-3))
    assert_allclose(
        x_gradient[0] @ dx + w_gradient[0] @ dw, (up - down) / 2e-3, rtol=0.02, atol=2e-4
    )


@pytest.mark.parametrize("origin", [None, -20.0])
def test_histogram_lscv_minimizes_criterion(origin):
    x = tolerances.draw_hard_sample("spike", 400, 1)

    def compute_lscv(model):
        h, n = float(model.width), len(x)
        loo_density = (n * np.asarray(model.pdf(x), float) - 1 / h) / (n - 1)
        return h * np.sum(np.square(model.heights)) - 2 * loo_density.mean()

    other_scores = [
        compute_lscv(jk.histogram(x, h, origin=origin)) for h in np.geomspace(0.015, 0.3, 20)
    ]
    assert compute_lscv(jk.histogram(x, "lscv", origin=origin)) <= np.sort(other_scores)[1]


@pytest.mark.parametrize("name", ["plugin", "lscv"])
@pytest.mark.slow_cases("lscv")
def test_histogram_selectors_handle_scaling_ties_and_tracing(name):
    def select_width(x, w=None, bins=None):
        return jk.histogram(x, name, weights=w, bins=bins).width

    assert_allclose(select_width(1e30 * X1), 1e30 * select_width(X1), rtol=1e-5)
    assert_allclose(select_width(np.random.default_rng(0).poisson(4, 2000)), 1)
    assert len(jk.histogram([1] * 3 + [1 + 1e-12] * 3 + [9], name).heights) <= 502
    assert select_width(np.tile(NORMAL, 4)) > select_width(NORMAL) / 2
    w = WEIGHTS * (np.arange(N) % 5 > 0)
    h, gradient = jax.jit(jax.value_and_grad(lambda x: select_width(x, w, 200)))(X1)
    assert_allclose(h, select_width(X1[w > 0], w[w > 0]), rtol=1e-3)
    assert_allclose(gradient @ X1, h, rtol=1e-2)
