"""cdf, quantile, derivative, marginal, conditional, level, interval, modes and band."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, signal, stats

import jaxkde as jk
from tests import dense, oracle, reference
from tests.support import Q1, Q2, SCALE, WEIGHTS, X1, X2, assert_finite, draw_sample

FULL = jk.Bandwidth.from_scale(SCALE)
X3 = draw_sample(60, 3)


@pytest.mark.parametrize("rho", [0, 0.6, -0.95, 0.9999])
@pytest.mark.slow
def test_cdf_with_full_bandwidth_matches_scipy(rho, precision):
    covariance = np.array([[1, 2 * rho], [2 * rho, 4]])
    model = jk.kde(X2[:8], jk.Bandwidth.from_covariance(covariance))
    normal = stats.multivariate_normal(cov=covariance)
    expected = normal.cdf(Q2[:, None] - X2[:8]).mean(axis=1)
    assert_allclose(model.cdf(Q2), expected, atol=precision.pick(1e-5, 1e-8))
    assert_allclose(
        model.cdf([[0.5, np.inf], [-np.inf, 0]]), [model.marginal(0).cdf(0.5), 0], atol=1e-6
    )


def test_cdf_with_product_kernel_matches_scipy():
    h, names = np.array([1, 2, 3]), ["gaussian", "epanechnikov", "uniform"]
    u = (X3[:5, None] - X3) / h
    terms = (
        stats.norm.cdf(u[..., 0])
        * stats.beta.cdf(u[..., 1], 2, 2, -1, 2)
        * ((u[..., 2] + 1) / 2).clip(0, 1)
    )
    model = jk.kde(X3, h, kernel=names, weights=WEIGHTS)
    assert_allclose(model.cdf(X3[:5]), np.average(terms, 1, WEIGHTS), atol=1e-6)


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov", "uniform"])
def test_quantile_inverts_the_cdf(kernel, precision):
    model, p = jk.kde(X1, 0.5, kernel=kernel, weights=WEIGHTS), np.array([1e-6, 0.1, 0.5, 0.999])
    probabilities = oracle.cdf(X1, model.quantile(p), 0.5, kernel, WEIGHTS)
    assert_allclose(probabilities, p, rtol=precision.pick(1e-4, 1e-8), atol=precision.pick(1e-8, 0))
    support_radius = np.inf if kernel == "gaussian" else 0.5
    ends = model.quantile(np.array([0, 1, np.nan, np.nan]))
    assert_allclose(
        ends, [X1.min() - support_radius, X1.max() + support_radius, np.nan, np.nan], rtol=1e-6
    )


def test_positions_preserve_timestamp_precision():
    near, shifts = np.array([0, 0.4, 1.1]), 1.7e9 + np.array([0, 3e7])
    far, model = jk.kde(np.add.outer(shifts, near).ravel(), 0.5), jk.kde(near, 0.5)
    assert_allclose(far.quantile([0.25, 0.75]) - shifts, [model.quantile(0.5)] * 2, atol=1e-4)
    assert_allclose(np.sort(far.modes()) - shifts, np.tile(model.modes(), 2), atol=1e-4)
    widths = np.diff(far.interval(0.9))
    assert_allclose(widths[0], widths[1], atol=1e-4, equal_nan=False)


@reference.parametrize_cases("derivative")
@pytest.mark.slow_cases("iris")
def test_derivative_matches_r(case, x64):
    if "H" in case.params:
        model = jk.kde(case.data, jk.Bandwidth.from_covariance(case.params["H"]))
        case.check("gradient", model.derivative(case.points))
        case.check("hessian", model.derivative(case.points, 2))
    else:
        model = jk.kde(case.data, case.scale, kernel=case.kernel)
        case.check("derivative", model.derivative(case.points, case.params["order"]))


@reference.parametrize_cases("conditional")
def test_conditional_matches_r(case, x64):
    model = jk.kde(
        np.column_stack([case.data, case.response]), [case.params[k] for k in ("h_x", "h_y")]
    )

    def compute_quantities(point):
        conditional = model.conditional({0: point[0]})
        return conditional.pdf(point[1]), conditional.cdf(point[1])

    pdf, cdf = jax.jit(jax.vmap(compute_quantities))(case.points)
    case.check("pdf", pdf)
    case.check("cdf", cdf)


def test_marginal_and_conditional_of_full_adaptive_bandwidth_match_oracle():
    scale = np.array([[1, 0.3, 0.2], [0.3, 1.5, -0.6], [0.2, -0.6, 2]])
    model = jk.adaptive(jk.kde(X3, jk.Bandwidth.from_scale(scale), weights=WEIGHTS))
    widths, columns = np.asarray(model.widths), [2, 0]
    cholesky_factor = np.linalg.cholesky((scale @ scale.T)[np.ix_(columns, columns)])
    marginal = oracle.pdf(X3[:, columns], Q2, cholesky_factor, weights=WEIGHTS, widths=widths)
    assert_allclose(model.marginal(columns).pdf(Q2), marginal, rtol=1e-4)
    queries = np.column_stack([np.full(6, Q2[0, 1]), Q1, np.full(6, Q2[0, 0])])
    joint = oracle.pdf(X3, queries, scale, weights=WEIGHTS, widths=widths)
    conditional = model.conditional({2: Q2[0, 0], 0: Q2[0, 1]})
    assert_allclose(conditional.pdf(Q1), joint / marginal[0], rtol=1e-4)


def test_level_is_a_quantile_of_the_loo_densities():
    loo_densities = np.exp(oracle.loo_logpdf(X2, SCALE))
    expected = np.quantile(loo_densities, [0.32, 0.05])
    assert_allclose(jk.kde(X2, FULL).level([0.68, 0.95]), expected, rtol=1e-4)
    assert_allclose(jax.jit(lambda x: jk.kde(x, FULL).level(0.68))(X2), expected[0], rtol=1e-4)


def test_levels_of_bounded_weighted_density_have_nominal_coverage():
    def draw_truncated_normal(seed, variance_factor):
        x = stats.multivariate_normal([0.3, 0], variance_factor * covariance).rvs(32_000, seed)
        return x[x[:, 0] > 0][:20_000]

    covariance = np.array([[1, 0.6], [0.6, 1]])
    x, test_points = draw_truncated_normal(0, 1.5), draw_truncated_normal(1, 1)
    weights = stats.multivariate_normal([0.3, 0], 3 * covariance).pdf(x)
    model = jk.kde(x, weights=weights, bounds=[(0, None), None], engine="grid")
    coverage = (model.pdf(test_points)[:, None] >= model.level([0.68, 0.95])).mean(axis=0)
    assert_allclose(coverage, [0.68, 0.95], atol=0.01)


@pytest.mark.parametrize("options", [{}, {"kernel": "biweight"}, {"bounds": (X1.min(), None)}])
@pytest.mark.slow_cases("options[12]")
def test_interval_and_modes_match_a_fine_grid(options):
    model, grid = jk.kde(X1, 0.25, weights=WEIGHTS, **options), np.linspace(-4, 7, 11_001)
    density = np.asarray(model.pdf(grid), float)
    ends = grid[np.flatnonzero(np.diff(density > model.level(0.6)))]
    assert_allclose(model.interval(0.6), ends.reshape(-1, 2), atol=2e-3)
    peaks = signal.find_peaks(density, prominence=1e-5)[0]
    assert_allclose(model.modes(), grid[peaks[np.argsort(-density[peaks])]], atol=2e-3)


@pytest.mark.parametrize("n", [60, 40_000])
@pytest.mark.slow_cases("40000")
def test_modes_in_two_columns_match_scipy_optimizer(n):
    x = draw_sample(n, 2) + 6.0 * (np.arange(n) % 3 == 0)[:, None] * [1, -1]
    modes = jk.kde(x, jk.Bandwidth.from_scale(SCALE / 2)).modes()
    log_densities = oracle.logpdf(x, modes, SCALE / 2)
    assert len(modes) >= 2
    assert (np.diff(log_densities) < 0).all()
    for mode in np.asarray(modes, float):
        best = optimize.minimize(lambda q: -oracle.logpdf(x, q[None], SCALE / 2)[0], mode + 0.02)
        assert_allclose(mode, best.x, atol=2e-3)


def test_modes_in_five_columns_match_scipy_optimizer():
    x = np.random.default_rng(0).normal(size=(60, 5)) + 1e3 * (np.arange(60) % 3 == 0)[:, None]
    modes = np.asarray(jk.kde(x, 1.5).modes(), float)
    assert len(modes) == 2
    for mode in modes:
        best = optimize.minimize(lambda q: -oracle.logpdf(x, q[None], 1.5)[0], mode + 0.02)
        assert_allclose(mode, best.x, atol=2e-3)


@pytest.mark.slow
def test_jvp_of_quantile_interval_and_modes_matches_finite_differences(x64):
    def compute_quantities(x):
        model = jk.kde(x, 0.6)
        return jax.numpy.r_[model.quantile(0.3), model.interval(0.9, 1)[0], model.modes(1)]

    direction = np.cos(np.arange(len(X1)))
    values, tangents = jax.jit(lambda x: jax.jvp(compute_quantities, (x,), (direction,)))(X1)
    assert_finite((values, tangents))
    assert_allclose(values, compute_quantities(X1), rtol=1e-7)
    assert_allclose(
        tangents,
        (compute_quantities(X1 + 1e-4 * direction) - compute_quantities(X1 - 1e-4 * direction))
        / 2e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("kind", ["plain", "weighted", "bounded"])
@pytest.mark.slow_cases("bounded")
def test_band_covers_the_expected_estimate(kind):
    def compute_band(x, w):
        bounds = (0, None) if kind == "bounded" else None
        model = jk.kde(x, 0.2, weights=w if kind == "weighted" else None, bounds=bounds)
        return model.pdf(queries), *model.band(queries, 0.9)

    queries, rng = np.array([0, 0.2, 1, 3]), np.random.default_rng(0)
    density, lower, upper = jax.jit(jax.vmap(compute_band))(*rng.exponential(size=(2, 1000, 400)))
    coverage = ((lower < density.mean(axis=0)) & (density.mean(axis=0) < upper)).mean(axis=0)
    assert_allclose(coverage, 0.9, atol=0.04)
    assert lower.min() >= 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jk.kde(X2, 1, kernel="biweight").cdf(Q2), "product kernel"),
        (lambda: jk.kde(X2, 1, kernel="biweight").marginal(0), "product kernel"),
        (lambda: jk.kde(X3).cdf(X3), "diagonal"),
        (lambda: jk.kde(X2, 1).quantile(0.5), "marginal"),
        (lambda: jk.kde(X2, 1).interval(0.5), "marginal"),
        (lambda: jk.kde(X2, 1).marginal("age"), "no column 'age'"),
        (lambda: jk.kde(X2, 1).conditional({0: 1, 1: 1}), "no free column"),
        (lambda: jk.kde(X2, 1, kernel=["biweight"] * 2).conditional({0: 99}), "density is zero"),
        (lambda: jk.kde(X1, 1).quantile(1.5), "between 0 and 1"),
        (lambda: jk.kde(X1, 1).band(0, 95), "between 0 and 1"),
        (lambda: jk.kde(X1, 1, kernel="epanechnikov").derivative(0, 2), "not smooth enough"),
        (lambda: jk.kde(X1, 1, kernel="uniform").modes(), "not smooth enough"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_conditional_far_from_the_data_has_area_one():
    (axis,), density = jk.kde(X2, FULL).conditional({0: 300}).grid(801, (0, 400))
    assert_allclose(dense.integrate_on_grid(density, [axis]), 1, atol=1e-3)
