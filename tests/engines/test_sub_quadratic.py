"""The traceable grids and tree agree with dense float64 sums, under every transformation."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxkde as jk
from jaxkde.engines._convolution import get_binning_config
from jaxkde.engines._grid_sum import GridLayout, sum_on_grids
from jaxkde.engines._probes import select_probes
from jaxkde.engines._tree_sum import sum_with_tree
from tests import oracle
from tests.support import make_read_only, measure_temp_bytes
from tests.tolerances import (
    SAMPLE_KINDS,
    assert_logs_within_tolerance,
    draw_hard_sample,
    draw_queries,
    draw_responses,
    draw_weights,
)

# The least size at which a tree takes the queries that the grids leave.
N = 2048
APPROXIMATE = jk.engines.Auto(exact_pairs=0)
X, W = make_read_only(draw_hard_sample("cauchy", N, 2)), make_read_only(draw_weights(N))
SCALE = make_read_only([[0.4, 0.0], [0.2, 0.3]])
property_settings = settings(max_examples=10, derandomize=True, deadline=None, database=None)


@dataclasses.dataclass(frozen=True)
class TreeOnly(jk.engines.Engine):
    def __call__(self, problem):
        return sum_with_tree(problem, jnp.ones(problem.targets.size, bool))


@functools.partial(jax.jit, static_argnums=(0, 1))
def evaluate_traced(engine, kernel, x, weights, scale, queries):
    bandwidth = jk.Bandwidth.from_scale(scale)
    return jk.kde(x, bandwidth, kernel=kernel, weights=weights, engine=engine).logpdf(queries)


CASES = {
    "grids-1": (APPROXIMATE, "gaussian", 1),
    "grids-2": (APPROXIMATE, "gaussian", 2),
    "grids-3": (jk.engines.Grid(48), "gaussian", 3),
    "grids-biweight": (APPROXIMATE, "biweight", 2),
    "tree-epanechnikov": (TreeOnly(), "epanechnikov", 2),
    "tree-5": (TreeOnly(), "gaussian", 5),
}


@pytest.mark.parametrize(("engine", "kernel", "d"), CASES.values(), ids=CASES)
@pytest.mark.slow_cases("grids-[13b]")
@property_settings
@given(st.sampled_from(SAMPLE_KINDS), st.integers(0, 999), st.floats(0.03, 3), st.integers(-9, 9))
def test_logpdf_under_jit_is_within_tolerance(engine, kernel, d, kind, seed, h, exponent):
    rng, unit = np.random.default_rng(seed), 10.0**exponent
    x = make_read_only(unit * draw_hard_sample(kind, N, d, seed))
    weights = draw_weights(N, seed, spread=seed % 4 + 0.1) * (rng.random(N) < 0.9)
    scale = make_read_only(unit * h * (np.eye(d) + np.tril(rng.uniform(-1, 1, (d, d)), -1)))
    queries = make_read_only(draw_queries(x, unit * h, seed))
    actual = evaluate_traced(engine, kernel, x, weights, scale, queries)[::4]
    expected = oracle.logpdf(x, queries[::4], scale, kernel, weights)
    assert_logs_within_tolerance(actual, expected)


def test_many_small_terms_are_not_pruned_one_leaf_at_a_time():
    """Each distant source adds 1e-6 of the one near source's term, and all add 0.4%."""
    x = np.r_[0.0, np.full(4095, 5.26)] + 1e-4 * np.random.default_rng(0).normal(size=4096)
    actual = jk.kde(x, 1.0, engine=TreeOnly()).logpdf(np.zeros(64))
    np.testing.assert_allclose(actual, oracle.logpdf(x, np.zeros(64), 1.0), atol=3e-4)


def test_distant_clusters_get_a_grid_each():
    x = np.float32(draw_hard_sample("clusters", 30_000, 1))
    unserved = []

    @dataclasses.dataclass(frozen=True)
    class GridsOnly(jk.engines.Engine):
        def __call__(self, problem):
            layout = GridLayout((4096,), get_binning_config(problem.kernel))
            sums, pending_mask = sum_on_grids(layout, problem, jnp.ones(problem.targets.size, bool))
            unserved.append(np.asarray(pending_mask[: len(x)]))
            return sums

    actual = np.asarray(jk.kde(x, 0.2, engine=GridsOnly()).logpdf(x))
    assert unserved[0].mean() < 0.01
    rows = np.flatnonzero(~unserved[0])[::301]
    assert_logs_within_tolerance(actual[rows], oracle.logpdf(x, x[rows], 0.2))


DOMAINS = {
    "bounded": {"bounds": [(0, None), (0, 6)]},
    "periodic": {"periods": [6, None]},
}


@pytest.mark.parametrize("engine", [TreeOnly(), jk.engines.Grid(256)], ids=["tree", "grids"])
@pytest.mark.parametrize("options", DOMAINS.values(), ids=DOMAINS)
@pytest.mark.slow_cases("grids")
def test_ghost_points_count_at_boundaries(options, engine):
    x = make_read_only(np.random.default_rng(0).exponential(1.5, (N, 2)) % 6)
    model = functools.partial(jk.kde, bandwidth=0.1, **options)
    actual = jax.jit(lambda x: model(x, engine=engine).loo_logpdf())(x)
    assert_logs_within_tolerance(actual, model(x, engine="exact").loo_logpdf())


def test_tree_applies_adaptive_widths():
    widths = oracle.compute_adaptive_factors(X, SCALE)
    model = jk.adaptive(jk.kde(X, jk.Bandwidth.from_scale(SCALE), engine=TreeOnly()))
    assert_logs_within_tolerance(model.loo_logpdf(), oracle.loo_logpdf(X, SCALE, widths=widths))


def test_tree_excludes_equal_labels():
    groups = np.floor(X[:, 0]).clip(-9, 9).astype(int)
    sums = jk.kernel_sum(X, X, 0.3, labels=(groups, groups), engine=TreeOnly())
    terms = oracle.compute_log_kernel_matrix(X, X, 0.3, "gaussian") - np.log(N)
    expected = np.logaddexp.reduce(np.where(groups[:, None] == groups, -np.inf, terms), axis=1)
    assert_logs_within_tolerance(sums.log[:, 0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("degree", [0, 1])
def test_local_polynomials_under_jit(degree):
    x = make_read_only(np.random.default_rng(0).standard_t(5, N))
    model = functools.partial(jk.regression, y=draw_responses(x), bandwidth=0.2, degree=degree)
    actual = jax.jit(lambda x: model(x, engine=APPROXIMATE).loo_predict())(x)
    np.testing.assert_allclose(actual, model(x, engine="exact").loo_predict(), rtol=1e-3, atol=1e-3)


def compute_loss(x, weights, scale, engine=APPROXIMATE):
    bandwidth = jk.Bandwidth.from_scale(scale)
    return jk.criteria.mlcv(jk.kde(x, bandwidth, weights=weights, engine=engine))


STUDENT = make_read_only(np.random.default_rng(1).standard_t(4, (N, 2)))


def test_gradients_in_every_argument():
    arguments = STUDENT, W, SCALE
    gradients = jax.jit(jax.grad(compute_loss, (0, 1, 2)))(*arguments)
    directions = [STUDENT, W * STUDENT[:, 0] ** 2, np.tril(SCALE + 0.1)]
    for k, direction in enumerate(directions):

        def compute_dense_loss(argument, k=k):
            x, weights, scale = *arguments[:k], argument, *arguments[k + 1 :]
            return oracle.mlcv(x, scale, weights=weights)

        expected = oracle.compute_directional_derivative(
            compute_dense_loss, arguments[k], direction
        )
        np.testing.assert_allclose(np.sum(gradients[k] * direction), expected, rtol=5e-3)


@pytest.mark.slow
def test_second_derivative_in_the_bandwidth():
    actual = jax.jit(jax.hessian(lambda t: compute_loss(STUDENT, W, t * SCALE)))(1.0)
    expected = oracle.hessian(lambda t: oracle.mlcv(STUDENT, t * SCALE, weights=W), 1.0, 1e-3)
    np.testing.assert_allclose(actual, expected, rtol=1e-2)


@pytest.mark.slow
def test_vmap_of_value_and_gradient_over_bandwidths():
    multiples = np.array([0.2, 1.0, 20.0])
    step = jax.value_and_grad(lambda t: compute_loss(STUDENT, W, t * SCALE))
    values, gradients = jax.jit(jax.vmap(step))(multiples)

    def compute_dense_loss(t):
        return oracle.mlcv(STUDENT, t * SCALE, weights=W)

    assert_logs_within_tolerance(values, [compute_dense_loss(t) for t in multiples])
    expected = [oracle.gradient(compute_dense_loss, t) for t in multiples]
    np.testing.assert_allclose(gradients, expected, rtol=2e-2)


@pytest.mark.slow
def test_invalid_traced_bandwidth_gives_nan():
    actual = evaluate_traced(APPROXIMATE, "gaussian", X, W, -SCALE, X)
    assert np.isnan(actual).all()


@pytest.mark.parametrize(("row_count", "is_binned"), [(3000, False), (60_000, True)])
def test_the_default_engine_bins_large_traced_samples(row_count, is_binned):
    x = jax.ShapeDtypeStruct((row_count, 2), np.float32)
    assert ("fft" in str(jax.make_jaxpr(lambda x: jk.kde(x, 0.3).loo_logpdf())(x))) == is_binned


@pytest.mark.slow
def test_vmap_over_bandwidths_does_not_multiply_the_grids():
    def scan(x, bandwidths):
        return jax.vmap(lambda h: jk.criteria.mlcv(jk.kde(x, h)))(bandwidths)

    # A grid of 512² nodes with its spectra takes about 10 MB.
    assert measure_temp_bytes(scan, (20_000, 2), (64,)) < 64 * 3e6


def test_probes_of_a_regular_grid_cover_both_axes():
    indices, _ = select_probes(np.ones(256 * 256, bool), 256)
    counts, *_ = np.histogram2d(*np.divmod(indices, 256), bins=4, range=[(0, 256)] * 2)
    assert counts.min() >= 12
