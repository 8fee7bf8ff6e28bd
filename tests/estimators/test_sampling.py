"""Seeds are fixed, so each goodness-of-fit test either always passes or always fails."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxkde as jk
from tests import oracle
from tests.support import FLOAT32, KERNELS, WEIGHTS, X1, X2, N

KEY, DRAW_COUNT, SIGNIFICANCE_LEVEL = jax.random.key(0), 20_000, 1e-4
# Asymmetric, so that H and its transpose give different samples.
SHEARED = np.array([[1.0, 0.0], [2.0, 0.5]])


def assert_matches_cdf(draws, cdf):
    assert stats.kstest(np.asarray(draws, float), cdf).pvalue > SIGNIFICANCE_LEVEL


def assert_same_distribution(actual, expected):
    """Compare two samples in the plane along four directions and in two norms."""

    def compute_projections(points):
        norms = [np.linalg.norm(points, order, axis=1) for order in (2, np.inf)]
        return np.column_stack([points @ [[1, 0, 1, 1], [0, 1, 1, -1]], *norms])

    assert (
        stats.ks_2samp(
            compute_projections(np.asarray(actual, float)), compute_projections(expected)
        ).pvalue.min()
        > SIGNIFICANCE_LEVEL
    )


@pytest.mark.parametrize("kernel", KERNELS)
def test_univariate_draws_match_the_cdf(kernel):
    # Two distant rows, since many close ones would mask the kernel's shape.
    draws = jk.kde([0, 10], 2.0, kernel=kernel, weights=[1, 3]).sample(KEY, DRAW_COUNT)
    assert_matches_cdf(draws, lambda q: oracle.cdf([0, 10], q, 2.0, kernel, [1, 3]))


@pytest.mark.parametrize(
    "kernel",
    [*KERNELS, ["epanechnikov", "epanechnikov"], ["gaussian", "uniform"]],
    ids=lambda kernel: kernel if isinstance(kernel, str) else "*".join(kernel),
)
def test_whitened_draws_match_the_kernel(kernel):
    draws = jk.kde([[3, -1]], jk.Bandwidth.from_scale(SHEARED), kernel=kernel).sample(
        KEY, DRAW_COUNT
    )
    whitened = np.linalg.solve(SHEARED, (np.asarray(draws) - [3, -1]).T).T
    assert_same_distribution(
        whitened, oracle.draw_from_kernel(np.random.default_rng(0), DRAW_COUNT, 2, kernel)
    )


def test_squared_radii_in_twelve_dimensions_are_beta_distributed():
    draws = jk.kde(np.zeros((1, 12)), 1.0, kernel="biweight").sample(KEY, DRAW_COUNT)
    assert_matches_cdf(np.sum(np.square(draws), axis=1), stats.beta(6, 3).cdf)


@pytest.mark.parametrize("d", [1, 3])
def test_custom_kernel_radii_are_gamma_distributed(d):
    model = jk.kde(np.zeros((1, d)), 2.0, kernel=lambda u: jnp.exp(-u))
    draws = np.asarray(model.sample(KEY, DRAW_COUNT))
    assert_matches_cdf(np.linalg.norm(draws, axis=1), stats.gamma(d, scale=2).cdf)
    assert stats.binomtest(int(np.sum(draws[:, 0] > 0)), DRAW_COUNT).pvalue > SIGNIFICANCE_LEVEL


def test_weighted_draws_with_diagonal_bandwidth_match_numpy(precision):
    rng = np.random.default_rng(0)
    rows = rng.choice(X2, DRAW_COUNT, p=WEIGHTS**3 / np.sum(WEIGHTS**3))
    draws = jk.kde(X2, [0.3, 2.0], weights=WEIGHTS**3).sample(KEY, DRAW_COUNT)
    assert draws.dtype == precision.dtype
    assert_same_distribution(draws, rows + rng.normal(size=(DRAW_COUNT, 2)) * [0.3, 2.0])


def test_adaptive_draws_match_the_cdf():
    x, weights = [0, 30], [6, 1]
    widths = oracle.compute_adaptive_factors(x, 1.0, weights=weights, alpha=1.0)
    draws = jk.adaptive(jk.kde(x, 1.0, weights=weights), alpha=1.0).sample(KEY, DRAW_COUNT)
    assert_matches_cdf(draws, lambda q: oracle.cdf(x, q, 1.0, weights=weights, widths=widths))


@pytest.mark.parametrize("unit", [None, 1.0, 1e-60])
def test_row_frequencies_match_weights_and_exclude_padding(unit):
    weights = np.ones(N) if unit is None else WEIGHTS * unit
    model = jk.kde(np.arange(N) + 1, 0.01, weights=None if unit is None else weights)
    counts = np.bincount(np.rint(model.sample(KEY, DRAW_COUNT)).astype(int), minlength=N + 1)
    assert counts[0] == 0
    assert (
        stats.chisquare(counts[1:], DRAW_COUNT * weights / weights.sum()).pvalue
        > SIGNIFICANCE_LEVEL
    )


def test_deleted_rows_are_never_drawn():
    x, valid_mask = np.arange(N) + 1.0, np.arange(N) % 3 == 1
    with_nan = np.where(valid_mask, x, np.nan)
    for model in (
        jk.kde(x, 0.01, weights=valid_mask),
        jk.kde(with_nan, 0.01, weights=valid_mask),
        jk.kde(with_nan, 0.01, nan_policy="omit"),
    ):
        np.testing.assert_array_equal(
            np.unique(np.rint(model.sample(KEY, DRAW_COUNT))), x[valid_mask]
        )


@pytest.mark.parametrize("gap", [100.0, 3e7])
def test_draws_preserve_timestamp_precision(gap):
    times = 1.7e9 + np.array([0, 0.4, 1.1, gap, gap + 0.4, gap + 1.1])
    assert_matches_cdf(
        jk.kde(times, 0.5).sample(KEY, DRAW_COUNT), lambda q: oracle.cdf(times, q, 0.5)
    )


@pytest.mark.parametrize("unit", [1e-12, 1e30])
def test_is_equivariant_under_scale(unit):
    draws = np.asarray(jk.kde(X1 * unit, 0.8 * unit).sample(KEY, DRAW_COUNT), float)
    assert_matches_cdf(draws / unit, lambda q: oracle.cdf(X1, q, 0.8))


def test_draws_have_the_requested_shape():
    assert jk.kde(X1, 1.0).sample(KEY, ()).shape == ()
    assert jk.kde(X1, 1.0).sample(KEY, 0).shape == (0,)
    assert jk.kde(X1[:, None], 1.0).sample(KEY, 3).shape == (3, 1)
    assert jk.kde(X2, 1.0).sample(KEY, (3, 4)).shape == (3, 4, 2)


@pytest.mark.parametrize("shape", [-1, 2.5, (2, None)])
def test_invalid_shape_raises(shape):
    with pytest.raises(ValueError, match="shape"):
        jk.kde(X1, 1.0).sample(KEY, shape)


def test_draws_are_determined_by_the_key():
    model, keys = jk.kde(X1, 0.8, weights=WEIGHTS), jax.random.split(KEY)
    draws = jax.jit(jax.vmap(lambda m, key: m.sample(key, 6), (None, 0)))(model, keys)
    FLOAT32.assert_close(draws[0], pickle.loads(pickle.dumps(model)).sample(keys[0], 6))
    assert np.isfinite(draws).all()
    assert np.all(draws[0] != draws[1])


def test_gradients_pass_through_the_draws():
    def compute_mean_square(x, h):
        return jnp.mean(jk.kde(x, h).sample(KEY, DRAW_COUNT) ** 2)

    x_gradient, h_gradient = jax.jit(jax.grad(compute_mean_square, (0, 1)))(
        jnp.array([-1.0, 2.0]), 3.0
    )
    np.testing.assert_allclose(x_gradient, [-1, 2], atol=0.15)
    assert h_gradient == pytest.approx(6, rel=0.05)


def test_invalid_traced_input_gives_nan():
    draw = jax.jit(lambda x, h, w: jk.kde(x, h, weights=w).sample(KEY, 6))
    is_first_row = np.arange(N) == 0
    assert np.isnan(draw(X1, -1.0, WEIGHTS)).all()
    assert np.isnan(draw(X1, 1.0, np.where(is_first_row, -1, WEIGHTS))).all()
    assert np.isnan(draw(np.where(is_first_row, np.nan, X1), 1.0, WEIGHTS)).all()
