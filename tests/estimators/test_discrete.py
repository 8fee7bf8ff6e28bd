import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

import jaxkde as jk
from jaxkde._core.discrete_kernels import CategoricalKernel, OrdinalKernel
from jaxkde.criteria import _discrete as discrete_criteria
from tests.support import measure_temp_bytes

COUNTS = [20, 18, 7, 5, 0]
for_each_kind = pytest.mark.parametrize("kind", ["categorical", "ordinal"])
for_each_criterion = pytest.mark.parametrize("name", ["mlcv", "lscv"])


def make_dense_kernel(kind, k, s):
    """Dense K(i, j) in extended precision, which resolves the criteria at 10⁹ observations."""
    s, j = np.longdouble(s), np.arange(k)
    d = abs(j[:, None] - j)
    off_diagonal = (
        s / (k - 1) if kind == "categorical" else s * np.longdouble(0.5) ** (d + (d <= j))
    )
    weights = np.where(d == 0, 1 - s, off_diagonal)
    return weights / weights.sum(axis=0)


def compute_criterion(kind, name, counts, s):
    c = np.asarray(counts, np.longdouble)
    kernel, n, held_out = make_dense_kernel(kind, len(c), s), c.sum(), np.minimum(c, 1)
    loo = (kernel * (c - np.diag(held_out))).sum(axis=1) / (n - held_out)
    if name == "lscv":
        return ((kernel @ c / n) ** 2).sum() - 2 * c @ loo / n
    return -special.xlogy(c.astype(float), loo.astype(float)).sum() / n


def find_optimum(kind, name, counts):
    max_smoothing = 1 - 1 / len(counts) if kind == "categorical" else 1
    grid = np.linspace(0, max_smoothing, 101)
    best = np.argmin([compute_criterion(kind, name, counts, s) for s in grid])
    bounds = grid[max(best - 1, 0)], grid[min(best + 1, 100)]
    return optimize.minimize_scalar(
        lambda s: float(compute_criterion(kind, name, counts, s)),
        bounds=bounds,
        options={"xatol": 1e-10},
    ).x


def test_pearson_smoothing_matches_closed_form(precision):
    model = jk.categorical(COUNTS)
    actual = [model.z, model.a, model.epsilon, model.lam, model.smoothing]
    precision.assert_close(actual, [5.96, 25 / 149, 5 / 303, 299 / 303, 4 / 303])
    np.testing.assert_allclose(model.pmf, [0.3967, 0.35736, 0.14099, 0.10165, 0.0033], atol=1e-6)
    precision.assert_close(jk.categorical([3, 3, 3, 3, 4]).a, 1)


@for_each_kind
def test_pmf_matches_dense_formula(kind, precision):
    grid = np.array([0, 0.3, 1])
    models = jax.vmap(lambda s: getattr(jk, kind)(COUNTS, s))(grid)
    precision.assert_close(models.pmf, [make_dense_kernel(kind, 5, s) @ COUNTS / 50 for s in grid])


@for_each_kind
def test_kernel_methods_match_dense_matrix(kind, precision):
    kernel = (CategoricalKernel if kind == "categorical" else OrdinalKernel)(jnp.asarray(0.3), 5)
    matrix, counts = make_dense_kernel(kind, 5, 0.3).astype(float), np.array(COUNTS, float)
    pairs = jnp.arange(5.0)[:, None], jnp.arange(5.0)[None]
    precision.assert_close(kernel.pmf(*pairs), matrix)
    precision.assert_close(kernel.log_pmf(*pairs), np.log(matrix))
    precision.assert_close(kernel.cdf(*pairs), matrix.cumsum(axis=0))
    precision.assert_close(kernel.log_overlap(*pairs), np.log(matrix.T @ matrix))
    precision.assert_close(kernel.diagonal, matrix.diagonal())
    precision.assert_close(kernel.off_diagonal_mass, 1 - matrix.diagonal())
    expected = matrix @ counts - matrix.diagonal() * counts
    precision.assert_close(kernel.sum_off_diagonal(jnp.asarray(counts)), expected)
    precision.assert_close(kernel.log_sum_off_diagonal(jnp.asarray(counts)), np.log(expected))


@for_each_kind
def test_public_attributes_are_the_documented_ones(kind):
    expected = {"counts", "smoothing", "labels", "lam", "pmf", "sample"}
    expected |= {"a", "epsilon", "z"} if kind == "categorical" else set()
    model = getattr(jk, kind)(COUNTS, 0.3)
    assert {name for name in dir(model) if not name.startswith("_")} == expected


@for_each_kind
@for_each_criterion
@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([0, 1, 2, 3, 9, 40, 0.25, 2.5]), min_size=5, max_size=5))
def test_selection_finds_the_optimum(kind, name, counts):
    counts[2] += 2
    model = getattr(jk, kind)(counts, name)
    np.testing.assert_allclose(model.smoothing, find_optimum(kind, name, counts), atol=2e-5)
    expected = float(compute_criterion(kind, name, counts, float(model.smoothing)))
    np.testing.assert_allclose(getattr(discrete_criteria, name)(model), expected, atol=1e-5)


@for_each_kind
@for_each_criterion
def test_optimum_scales_inversely_with_large_counts(kind, name):
    """The optimum decreases as 1 / n, so the reference optimum at n = 10⁴ predicts n = 10⁹."""
    probabilities = np.array([0.4, 0.3, 0.15, 0.1, 0.05])
    expected = find_optimum(kind, name, 1e4 * probabilities) * 1e-5
    np.testing.assert_allclose(
        getattr(jk, kind)(1e9 * probabilities, name).smoothing, expected, rtol=5e-3
    )


def test_selection_resolves_smoothing_below_epsilon():
    counts = [1e9, 1, 0, 0, 0]
    np.testing.assert_allclose(jk.categorical(counts, "mlcv").smoothing, 1e-9, rtol=1e-5)
    np.testing.assert_allclose(jk.categorical(counts, "lscv").smoothing, 2e-18, rtol=1e-5)


@for_each_criterion
def test_optimum_at_bound_is_exact(name):
    assert jk.categorical([9, 0, 0, 0, 0], name).smoothing == 0
    assert jk.ordinal([0, 0, 9, 0, 0], name).smoothing == 0
    assert jk.ordinal([1, 1, 1, 1, 1], name).smoothing == 1
    uniform = jk.categorical([4, 4, 4, 4, 4], name)
    assert (uniform.smoothing, uniform.a) == (np.float32(0.8), np.inf)


@for_each_kind
def test_single_level_has_probability_one(kind):
    for smoothing in ("mlcv", 0.3, 1):
        assert getattr(jk, kind)([1], smoothing).pmf.tolist() == [1]


def test_mlcv_does_not_underflow_for_isolated_observation():
    counts = np.zeros(300)
    counts[[0, 1, 2, 299]] = 9, 4, 2, 1
    model = jk.ordinal(counts)
    actual = float(model.smoothing)
    losses = [
        float(compute_criterion("ordinal", "mlcv", counts, actual + e)) for e in (-1e-4, 0, 1e-4)
    ]
    assert np.argmin(losses) == 1
    np.testing.assert_allclose(discrete_criteria.mlcv(model), losses[1], rtol=1e-5)


@pytest.mark.parametrize(("kind", "name"), [("categorical", "lscv"), ("ordinal", "mlcv")])
@pytest.mark.slow_cases("ordinal")
def test_selection_gradient_matches_finite_differences(kind, name):
    counts = np.array([[20, 9, 1, 3, 0], [9, 0, 0, 0, 0], [9, -1, 0, 0, 0]], float)
    gradients = jax.jit(jax.vmap(jax.grad(lambda c: getattr(jk, kind)(c, name).smoothing)))(counts)
    base = find_optimum(kind, name, counts[0])
    expected = [(find_optimum(kind, name, counts[0] + 1e-3 * e) - base) / 1e-3 for e in np.eye(5)]
    np.testing.assert_allclose(gradients[0], expected, rtol=0.01, atol=1e-4)
    assert not gradients[1].any()
    assert np.isnan(gradients[2]).all()


def test_samples_follow_the_pmf():
    model = pickle.loads(pickle.dumps(jk.ordinal(COUNTS, 0.3)))
    draws = np.asarray(model.sample(jax.random.key(0), (100, 200)))
    pmf = np.asarray(model.pmf, float)
    assert draws.shape == (100, 200)
    assert stats.chisquare(np.bincount(draws.ravel()), 20_000 * pmf / pmf.sum()).pvalue > 0.01


def test_memory_is_linear_in_the_levels():
    assert measure_temp_bytes(lambda counts: jk.ordinal(counts).pmf, (10_000,)) < 60e6


def test_series_and_dict_counts_match_list():
    labeled = dict(zip("edcba", COUNTS, strict=True))
    for counts in (labeled, pd.Series(labeled, dtype="Int64"), pl.Series(COUNTS)):
        np.testing.assert_array_equal(jk.ordinal(counts, 0.3).pmf, jk.ordinal(COUNTS, 0.3).pmf)
    assert jk.categorical(labeled).labels == tuple("edcba")


@pytest.mark.parametrize(
    ("counts", "smoothing", "message"),
    [
        ([], 0.1, "shape"),
        ([0, 0], 0.1, "all counts are zero"),
        ({"a": 1, "b": -1}, 0.1, "negative.*'b'"),
        (pl.Series([1, None]), 0.1, "missing.*position 1"),
        ([1, np.inf], 0.1, "finite"),
        ([0, 1], "mlcv", "two observations"),
        (COUNTS, "pearson", "one of"),
        (COUNTS, 1.5, "from 0 to 1"),
        (COUNTS, [0.1, 0.2], "one number"),
        (pd.Series([1, 2, 2]).value_counts(), 0.1, "increasing order"),
        ({1: 3, 2: 4, 5: 1}, 0.1, "skip levels"),
    ],
)
def test_invalid_input_raises_value_error(counts, smoothing, message):
    with pytest.raises(ValueError, match=message):
        jk.ordinal(counts, smoothing)
