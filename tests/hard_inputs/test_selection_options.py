"""Floors, structures, many columns, optimizers and the report of a selection."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from sklearn import datasets

import jaxkde as jk
from jaxkde.engines import Auto
from jaxkde.sklearn import KernelDensity
from tests import oracle
from tests.support import X1, X2, N, assert_same_bandwidth

WITH_CONSTANT = np.column_stack([X1, np.full(N, 3.0)])
BINNING_ENGINE = Auto(exact_pairs=0, exact_rows=0)


def draw_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


@pytest.mark.parametrize("selector", ["auto", "scott", "plugin", "mlcv", "lscv", "scv"])
@pytest.mark.slow_cases("lscv|scv")
def test_floor_widens_only_the_columns_below_it(selector):
    free = jk.kde(X2, selector).bandwidth.h
    floored = jk.kde(X2, selector, min_bandwidth=[0.9 * free[0], 2 * free[1]]).bandwidth.h
    assert_allclose(floored, [free[0], 2 * free[1]], rtol=2e-3)


def test_floor_gives_the_constrained_optimum_without_a_warning():
    floor = 2 * oracle.select_mlcv_bandwidth(X1)
    fit = jk.select_bandwidth(jk.kde(X1), min_bandwidth=floor)
    assert fit.converged
    assert_allclose(fit.bandwidth.h, floor, rtol=1e-6)
    assert_allclose(fit.value, oracle.mlcv(X1, floor), rtol=1e-5)


def test_floor_is_matched_by_name():
    frame = pd.DataFrame(WITH_CONSTANT, columns=["a", "b"])
    for floor in ({"b": 0.25}, pd.Series({"b": 0.25, "a": 0.0})):
        h = jk.kde(frame, "normal", min_bandwidth=floor).bandwidth.h
        assert_allclose(h, [(4 / 3 / N) ** 0.2 * X1.std(ddof=1), 0.25], rtol=0.06)
    with pytest.raises(ValueError, match="'b' is constant"):
        jk.kde(frame, min_bandwidth={"a": 0.25})


@pytest.mark.parametrize("structure", ["diagonal", "full"])
def test_constant_column_does_not_change_the_mlcv_optimum(structure):
    model = jk.kde(WITH_CONSTANT, "mlcv", structure=structure, min_bandwidth=0.01)
    expected = np.diag([oracle.select_mlcv_bandwidth(X1), 0.01]) ** 2
    assert_same_bandwidth(model.bandwidth.covariance, expected, 2e-3)


@pytest.mark.parametrize("selector", ["scott", "auto", "mlcv"])
@pytest.mark.slow_cases("auto|mlcv")
def test_constant_column_gives_one_result_traced_and_in_any_order(selector):
    def select_h(x):
        return jk.kde(x, selector, min_bandwidth=0.01).bandwidth.h

    expected = select_h(WITH_CONSTANT)
    assert_allclose(select_h(WITH_CONSTANT[::-1]), expected, rtol=2e-3)
    assert_allclose(jax.jit(select_h)(WITH_CONSTANT), expected, rtol=1e-2)


@pytest.mark.parametrize(
    ("selector", "d"), [("scott", 2), ("auto", 1), ("auto", 2), ("mlcv", 1), ("mlcv", 2)]
)
@pytest.mark.slow_cases("auto|mlcv")
def test_constant_sample_has_the_loss_and_gradient_of_one_kernel(selector, d):
    def compute_loss(x, floor):
        return jk.kde(x, selector, min_bandwidth=floor).logpdf(jnp.ones((1, d))).sum()

    value, gradients = jax.jit(jax.value_and_grad(compute_loss, (0, 1)))(jnp.zeros((8, d)), 0.5)
    assert_allclose(value, -d * (2 + np.log(0.5 * np.sqrt(2 * np.pi))), rtol=1e-5)
    assert_allclose(gradients[0], 4 / 8, rtol=1e-4)
    assert_allclose(gradients[1], d * (8 - 2), rtol=1e-4)


def test_scalar_structure_admits_constant_columns():
    digits = datasets.load_digits().data[:200]
    for model in (jk.kde(digits, structure="scalar"), KernelDensity().fit(digits).model_):
        h = np.asarray(model.bandwidth.h)
        assert np.ptp(h) == 0
        assert 1 < h[0] < 6
    with pytest.raises(ValueError, match="constant"):
        jk.kde(np.ones((N, 2)), structure="scalar")


def test_wrapper_keeps_the_default_structure_without_constant_columns():
    assert_allclose(KernelDensity().fit(X2).bandwidth_.scale, jk.kde(X2).bandwidth.scale)


@pytest.mark.parametrize("selector", ["auto", "scott"])
def test_wide_data_are_accepted_from_ten_rows(selector):
    x = draw_normal(10, 30)
    assert np.isfinite(jk.kde(x, selector).logpdf(x + 1)).all()
    assert np.ptp(KernelDensity(selector).fit(x[:5]).bandwidth_.h) == 0


def test_regression_takes_a_structure():
    h = jk.regression(X2, np.sin(X2.sum(axis=1)), structure="scalar").bandwidth.h
    assert h[0] == h[1]


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: jk.kde(X2, 1.0, structure="full"), "structure"),
        (lambda: jk.kde(X2, 1.0, min_bandwidth=0.1), "min_bandwidth"),
        (lambda: jk.regression(X1, X1, 1.0, structure="scalar"), "structure"),
        (lambda: jk.kde(X2, min_bandwidth=-1), "min_bandwidth"),
        (lambda: jk.kde(X2, min_bandwidth=[1, 2, 3]), "min_bandwidth"),
        (lambda: jk.select_bandwidth(jk.kde(X1), "scott", optimizer=optax.sgd(1)), "optimizer"),
        (lambda: jk.select_bandwidth(jk.kde(X1), "auto", batch_size=8), "batch_size"),
        (lambda: jk.select_bandwidth(jk.kde(X1), "auto", max_steps=8), "max_steps"),
        (lambda: jk.select_bandwidth(jk.kde(X1), key=jax.random.key(0)), "key"),
        (lambda: jk.select_bandwidth(jk.kde(X1, kernel="uniform"), batch_size=8), "batch_size"),
    ],
)
def test_unusable_option_is_named_in_the_error(call, name):
    with pytest.raises(ValueError, match=f"^{name} "):
        call()


def compute_log_densities(squared_distances, h, d):
    row_count = np.isfinite(squared_distances[0]).sum()
    log_sums = logsumexp(-squared_distances / (2 * h * h), axis=1)
    return log_sums - np.log(row_count) - d * np.log(h * np.sqrt(2 * np.pi))


def score_one_width(train, test):
    """Compute the mean held-out log density of one cross-validated width."""
    d, distances = train.shape[1], cdist(train, train, "sqeuclidean")
    np.fill_diagonal(distances, np.inf)
    h = max(np.geomspace(0.03, 3, 60), key=lambda h: compute_log_densities(distances, h, d).mean())
    return compute_log_densities(cdist(test, train, "sqeuclidean"), h, d).mean()


def load_table(name):
    generator = np.random.default_rng(0)
    if name == "wine":
        wine = datasets.load_wine()
        return generator.permutation(wine.data[wine.target == 1]), 40
    if name == "diabetes":
        return generator.permutation(datasets.load_diabetes().data), 200
    if name == "cancer":
        return generator.permutation(datasets.load_breast_cancer().data), 200
    if name == "normal":
        return draw_normal(540, 100), 40
    centers = 5 * generator.normal(size=(6, 30))
    return centers[generator.integers(6, size=700)] + draw_normal(700, 30, seed=1), 200


@pytest.mark.parametrize("name", ["wine", "clusters", "cancer", "diabetes", "normal"])
@pytest.mark.slow_cases("diabetes|normal")
def test_mlcv_in_many_columns_is_as_good_as_one_width(name):
    table, row_count = load_table(name)
    table = (table - table[:row_count].mean(axis=0)) / table[:row_count].std(axis=0)
    train, test = table[:row_count], table[row_count:]
    assert jk.kde(train, "mlcv").logpdf(test).mean() > score_one_width(train, test) - 0.5


@pytest.mark.slow
def test_mlcv_is_the_free_optimum_if_requested_or_supported():
    x = draw_normal(300, 5)
    for rows, structure in ((x, None), (x[:260], "full")):
        fit = jk.select_bandwidth(jk.kde(rows, 1.0), structure=structure)
        expected = oracle.select_mlcv_covariance(rows)
        assert_same_bandwidth(fit.bandwidth.covariance, expected, 5e-3)


@pytest.mark.slow
def test_traced_mlcv_counts_only_weighted_rows():
    x, weights = draw_normal(300, 5), np.arange(300) < 100
    covariance = jax.jit(lambda x, w: jk.kde(x, "mlcv", weights=w).bandwidth.covariance)(x, weights)
    assert_same_bandwidth(covariance, jk.kde(x[:100], "mlcv").bandwidth.covariance, 0.02)


@pytest.mark.parametrize("selector", ["mlcv", "auto"])
def test_selection_reports_merged_rows(selector):
    fit = jk.select_bandwidth(jk.kde(np.repeat(X1[: N // 2], 2), 1.0), selector)
    assert fit.merged_rows
    assert not fit.used_fallback
    assert "repeated rows merged" in repr(fit)
    assert not jk.select_bandwidth(jk.kde(X1, 1.0), selector).merged_rows


def test_selection_reports_a_fallback():
    counts = np.random.default_rng(0).poisson(1, 250)
    with pytest.warns(jk.ConvergenceWarning, match='"auto"'):
        fit = jk.select_bandwidth(jk.kde(counts, 1.0))
    assert fit.used_fallback
    assert "fallback bandwidth" in repr(fit)


OPTIMIZERS = {
    "warm-up": optax.adam(optax.linear_schedule(0, 0.05, 50, transition_begin=30)),
    "prodigy": optax.contrib.prodigy(),
    "adafactor": optax.adafactor(0.05),
    "multi-steps": optax.MultiSteps(optax.adam(0.05), 12),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_with_small_first_steps_reaches_the_optimum(name):
    fit = jk.select_bandwidth(jk.kde(X1), optimizer=OPTIMIZERS[name], max_steps=2000)
    assert fit.converged
    assert_allclose(fit.bandwidth.h, oracle.select_mlcv_bandwidth(X1), rtol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["prodigy", "multi-steps"])
def test_traced_optimizer_reaches_the_optimum(name):
    def select_h(model):
        return jk.select_bandwidth(model, optimizer=OPTIMIZERS[name], max_steps=2000).bandwidth.h

    assert_allclose(jax.jit(select_h)(jk.kde(X1)), oracle.select_mlcv_bandwidth(X1), rtol=5e-3)


def test_new_optimizer_object_compiles_nothing(caplog):
    model = jk.kde(X1)
    jk.select_bandwidth(model, optimizer=optax.adam(0.05))
    with jax.log_compiles():
        assert jk.select_bandwidth(model, optimizer=optax.adam(0.03)).converged
    assert "Compiling" not in caplog.text


@pytest.mark.slow
def test_traced_mlcv_resolves_distant_clusters():
    x, offsets = draw_normal(200), np.arange(200) % 2
    fit = jax.jit(jk.select_bandwidth)(jk.kde(x + 1e9 * offsets, 1.0))
    assert fit.converged
    near = x + 100 * offsets
    expected, _ = oracle.minimize_on_grid(lambda h: oracle.mlcv(near, h), 0.05, 3)
    assert_allclose(fit.bandwidth.h, expected, rtol=0.02)


def test_binned_regression_finds_a_signal_finer_than_its_pilot():
    x = np.random.default_rng(0).uniform(size=20_000)
    y = 5 * x + 0.5 * np.sin(800 * np.pi * x) + draw_normal(len(x), seed=1)
    # The AMISE optimum is (σ² R(K) / (n ∫ m''²))^(1/5).
    expected = (1 / (2 * np.sqrt(np.pi)) / len(x) / (0.125 * (800 * np.pi) ** 4)) ** 0.2
    assert_allclose(jk.regression(x, y).bandwidth.h, expected, rtol=0.25)


def test_binned_search_is_independent_of_row_order():
    x = draw_normal(3000)
    first, second = (
        jk.select_bandwidth(jk.kde(rows, 1.0, engine=BINNING_ENGINE)) for rows in (x, np.sort(x))
    )
    assert_allclose(first.history, second.history, rtol=1e-5)
    batched = jk.select_bandwidth(first.model, batch_size=200)
    assert batched.history[0] != first.history[0]
    assert_allclose(batched.bandwidth.h, first.bandwidth.h, rtol=0.01)
