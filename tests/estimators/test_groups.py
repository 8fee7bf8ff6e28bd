"""Dependent rows (`groups`) and per-row bandwidths (`widths`)."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import signal, stats

import jaxkde as jk
from tests import dense, oracle
from tests.support import Q1, WEIGHTS, X1, X2, N, draw_sample, make_read_only

GROUPS = np.random.default_rng(3).integers(0, 9, N)
WIDTHS = make_read_only(np.random.default_rng(4).uniform(0.5, 3, N))
Y = make_read_only(np.sin(X1) + np.random.default_rng(5).normal(0, 0.3, N))
H = 0.7


def compute_outside_weights(groups, weights=None):
    """Return the (n, n) weights of the rows outside each row's group; each row sums to 1."""
    outside = np.not_equal.outer(groups, groups) * (1.0 if weights is None else weights)
    return outside / outside.sum(axis=1, keepdims=True)


def compute_loo_logpdf(x, h, groups, weights=None, kernel="gaussian", widths=None):
    kernels = np.exp(oracle.compute_log_kernel_matrix(x, x, h, kernel, widths))
    return np.log((kernels * compute_outside_weights(groups, weights)).sum(axis=1))


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_loo_logpdf_and_mlcv_exclude_the_group(weights):
    model = jk.kde(X1, H, groups=GROUPS, weights=weights)
    expected = compute_loo_logpdf(X1, H, GROUPS, weights)
    assert_close(model.loo_logpdf(), expected)
    assert_close(jk.criteria.mlcv(model), -np.average(expected, weights=weights))
    assert_close(model.logpdf(Q1), oracle.logpdf(X1, Q1, H, weights=weights))


def test_loo_logpdf_beside_a_dominant_group():
    weights = np.where(GROUPS == 0, 1e60, WEIGHTS)
    actual = jk.kde(X1, H, groups=GROUPS, weights=weights).loo_logpdf()
    assert_close(actual, compute_loo_logpdf(X1, H, GROUPS, weights))


@pytest.mark.parametrize("degree", [0, 1])
def test_loo_predict_excludes_the_group(degree):
    kernels = dense.compute_continuous_kernel(X1, X1, H) * compute_outside_weights(GROUPS)
    differences = (X1[None] - X1[:, None])[..., None]
    expected = dense.compute_smoother_matrix(kernels, differences, degree)[:, 0] @ Y
    model = jk.regression(X1, Y, H, degree=degree, groups=GROUPS)
    assert_close(model.loo_predict(), expected)
    assert_close(jk.criteria.lscv(model), np.mean((Y - expected) ** 2))


NAMES = np.array(list("qwertyuio"))[GROUPS]
LABELS = {
    "list": GROUPS.tolist(),
    "large integers": 2**62 + GROUPS,
    "floats": GROUPS / 7 - 1,
    "strings": NAMES,
    "mixed types": [str(k // 2) if k % 2 else k // 2 for k in GROUPS.tolist()],
    "dates": GROUPS.astype("datetime64[D]"),
    "jax": jnp.asarray(1000 - 77 * GROUPS, jnp.int32),
    "pandas": pd.Series(NAMES),
    "pandas categories": pd.Series(NAMES, dtype="category"),
    "pandas frame": pd.DataFrame({"site": NAMES}),
    "polars": pl.Series(NAMES),
}


@pytest.mark.parametrize("name", LABELS)
def test_labels_of_any_type(name):
    actual = jk.kde(X1, H, groups=LABELS[name]).loo_logpdf()
    assert_close(actual, compute_loo_logpdf(X1, H, GROUPS))


@pytest.mark.parametrize(
    "labels",
    [
        np.r_[np.nan, GROUPS[1:]],
        [None, *NAMES[1:]],
        pd.Series([None, *(2**62 + GROUPS[1:]).tolist()], dtype="Int64"),
        pl.Series([np.nan, *GROUPS[1:].astype(float)]),
        np.ma.masked_array(GROUPS, np.arange(N) == 0),
    ],
)
def test_missing_labels_follow_nan_policy(labels):
    with pytest.raises(ValueError, match="groups has NaN or missing labels"):
        jk.kde(X1, H, groups=labels)
    expected = compute_loo_logpdf(X1[1:], H, GROUPS[1:])
    for options in ({"nan_policy": "omit"}, {"weights": np.arange(N) > 0}):
        assert_close(jk.kde(X1, H, groups=labels, **options).loo_logpdf()[1:], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": GROUPS[1:]}, "one label per row"),
        ({"groups": "site"}, "one label per row"),
        ({"groups": np.zeros(N)}, "one distinct label"),
        ({"groups": pd.Series(GROUPS)[::-1]}, "different pandas indexes"),
        ({"widths": WIDTHS[1:]}, "one value per row"),
        ({"widths": WIDTHS - 1}, "widths must be positive"),
        ({"widths": np.r_[np.nan, WIDTHS[1:]]}, "widths must be positive"),
        ({"widths": WIDTHS, "bandwidth": "lscv"}, "does not support adaptive widths"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        jk.kde(pd.Series(X1), **{"bandwidth": H, **options})


def test_traced_labels_under_vmap_and_grad():
    def compute_loss(h, groups):
        return jk.criteria.mlcv(jk.kde(X1, h, groups=groups))

    batch = np.stack([1000 * GROUPS - 5, np.arange(N) % 2])
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(compute_loss), (None, 0)))(H, batch)
    for value, gradient, groups in zip(values, gradients, batch, strict=True):
        low, middle, high = (
            -compute_loo_logpdf(X1, H + k, groups).mean() for k in (-1e-5, 0, 1e-5)
        )
        assert_close([value, gradient], [middle, (high - low) / 2e-5])


def test_groups_survive_derived_models():
    model, weights = jk.kde(X2, H, groups=GROUPS), np.exp(-(((X2[:, 1] - 1) / H) ** 2) / 2)
    assert_close(model.marginal(0).loo_logpdf(), compute_loo_logpdf(X2[:, 0], H, GROUPS))
    assert_close(
        model.conditional({1: 1.0}).loo_logpdf(), compute_loo_logpdf(X2[:, 0], H, GROUPS, weights)
    )
    model = jk.kde(X1, 5.0, groups=GROUPS).with_bandwidth(H)
    adapted = jk.adaptive(model)
    assert_close(
        adapted.loo_logpdf(), compute_loo_logpdf(X1, H, GROUPS, widths=np.asarray(adapted.widths))
    )


def test_groups_survive_storage(tmp_path):
    model = jk.kde(X1, H, groups=NAMES, widths=WIDTHS)
    jk.save(tmp_path / "model.npz", model)
    for restored in (jk.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        assert_close(restored.loo_logpdf(), compute_loo_logpdf(X1, H, GROUPS, widths=WIDTHS))
        assert "grouped" in repr(restored)


def test_widths_multiply_the_bandwidth_and_are_differentiable():
    def compute_total(widths):
        return jk.kde(X1, H, widths=widths).logpdf(Q1).sum()

    model = jk.kde(X1, H, widths=WIDTHS)
    assert_close(model.widths, WIDTHS)
    assert_close(model.logpdf(Q1), oracle.logpdf(X1, Q1, H, widths=WIDTHS))
    compute_gradient = jax.jit(jax.grad(compute_total))
    expected = oracle.gradient(lambda w: oracle.logpdf(X1, Q1, H, widths=w).sum(), WIDTHS)
    assert_close(compute_gradient(WIDTHS), expected)
    assert np.isnan(compute_gradient(WIDTHS - 1)).any()


@pytest.mark.parametrize("selector", ["auto", "silverman", "mlcv"])
def test_selectors_compensate_a_common_factor_in_widths(selector):
    widths = WIDTHS if selector == "mlcv" else WIDTHS / stats.gmean(WIDTHS)
    if selector == "mlcv":
        expected = oracle.minimize_on_grid(
            lambda h: -oracle.loo_logpdf(X1, h, widths=widths).mean(), 0.05, 3
        )[0]
    else:
        expected = jk.kde(X1, selector).bandwidth.h
    actual = jk.kde(X1, selector, widths=1e6 * widths).bandwidth.h
    np.testing.assert_allclose(1e6 * actual, expected, rtol=0.01)


def test_density_lscv_keeps_all_pairs_in_the_roughness():
    weights = WEIGHTS / WEIGHTS.sum()
    roughness = weights @ dense.compute_continuous_kernel(X1, X1, np.sqrt(2) * H) @ weights
    expected = roughness - 2 * weights @ np.exp(compute_loo_logpdf(X1, H, GROUPS, weights))
    for options in ({}, {"periods": (-50, 50)}):
        model = jk.kde(X1, H, weights=WEIGHTS, groups=GROUPS, **options)
        assert_close(jk.criteria.lscv(model), expected, 1e-5)


def test_scan_bandwidth_and_level_exclude_the_group():
    model, widths = jk.kde(X1, H, groups=GROUPS), [0.3, 1.5]
    expected = [-compute_loo_logpdf(X1, h, GROUPS).mean() for h in widths]
    assert_close(jk.scan_bandwidth(model, widths), expected)
    densities = np.exp(compute_loo_logpdf(X1, H, GROUPS))
    assert_close(model.level([0.5, 0.9]), np.quantile(densities, [0.5, 0.1]), 1e-5)


def draw_clusters(rng, group_count, group_size, spread, dimension=1):
    """Return standard normal rows that lie within about `spread` of their group's centre."""
    groups = np.repeat(np.arange(group_count), group_size)
    centres = rng.normal(size=(group_count, dimension))
    rows = np.sqrt(1 - spread**2) * centres[groups]
    rows += spread * rng.normal(size=rows.shape)
    return rows.squeeze(), groups, centres.squeeze()


SLOW = pytest.mark.slow
CLOSED_FORM_SELECTORS = ["auto", "isj", "plugin", "sheather_jones", "silverman", "normal"]


@pytest.mark.parametrize(
    ("selector", "dimension", "options"),
    [
        *((name, 1, {}) for name in CLOSED_FORM_SELECTORS),
        *(("auto", dimension, {}) for dimension in (2, 3, 6, 12)),
        ("plugin", 2, {}),
        ("auto", 1, {"bounds": (-4, 4)}),
        pytest.param("mlcv", 1, {}, marks=SLOW),
    ],
)
def test_tight_clusters_get_the_bandwidth_of_their_centres(selector, dimension, options):
    rows, groups, centres = draw_clusters(np.random.default_rng(0), 100, 5, 0.003, dimension)
    actual = jk.kde(rows, selector, groups=groups, **options).bandwidth.h
    expected = jk.kde(centres, selector, **options).bandwidth.h
    np.testing.assert_allclose(actual, expected, rtol=0.08)


@pytest.mark.parametrize("selector", CLOSED_FORM_SELECTORS)
def test_groups_of_independent_rows_hardly_change_the_bandwidth(selector):
    rows = draw_sample(500, 1)
    expected = jk.kde(rows, selector).bandwidth.h
    for groups, tolerance in ((np.arange(500), 1e-5), (np.arange(500) % 10, 0.1)):
        actual = jk.kde(rows, selector, groups=groups).bandwidth.h
        np.testing.assert_allclose(actual, expected, rtol=tolerance)


def test_auto_is_invariant_under_row_order_and_relabelling():
    rng = np.random.default_rng(1)
    rows, groups, _ = draw_clusters(rng, 100, 5, 0.2, 2)
    order, labels = rng.permutation(500), rng.permutation(100)[groups]
    actual = jk.kde(rows[order], groups=labels[order]).bandwidth.factor
    assert_close(actual, jk.kde(rows, groups=groups).bandwidth.factor)


def test_copies_of_rounded_rows_are_discounted_once():
    values = np.round(np.random.default_rng(2).normal(size=100), 1)
    actual = jk.kde(np.repeat(values, 5), groups=np.repeat(np.arange(100), 5)).bandwidth.h
    np.testing.assert_allclose(actual, jk.kde(values).bandwidth.h, rtol=0.05)


def test_copies_in_different_folds_are_left_out_together():
    model = jk.kde(np.tile(X1[:30], 2), H, groups=np.arange(N) // 15)
    expected = np.median(np.exp(compute_loo_logpdf(X1[:30], H, np.arange(30) // 15)))
    assert_close(model.level(0.5), expected)


def test_category_smoothing_counts_a_group_once():
    frame = pd.DataFrame({"x": X1[:20], "kind": list("aaaaaaaaaaaabbbbbbcc")})
    groups = np.repeat(np.arange(20), 3)
    actual = jk.kde(frame.iloc[groups], "silverman", groups=groups).bandwidth.h
    np.testing.assert_allclose(actual[1], jk.kde(frame, "silverman").bandwidth.h[1], rtol=0.02)


@SLOW
def test_auto_with_traced_labels_equals_the_eager_result():
    def select_width(rows, groups):
        return jk.kde(rows, groups=groups).bandwidth.h[0]

    rows, groups, _ = draw_clusters(np.random.default_rng(3), 12, 5, 0.2)
    width, gradient = jax.jit(jax.value_and_grad(select_width))(rows, groups)
    np.testing.assert_allclose(width, select_width(rows, groups), rtol=0.01)
    # h is homogeneous of degree 1 in the rows.
    np.testing.assert_allclose(gradient @ rows, width, rtol=0.02)


@SLOW
def test_regression_plugin_on_tight_clusters_gets_the_bandwidth_of_their_centres():
    rng = np.random.default_rng(4)
    rows, groups, centres = draw_clusters(rng, 100, 5, 0.003)
    y = np.sin(2 * centres) + rng.normal(0, 0.4, 100)
    actual = jk.regression(rows, y[groups], "plugin", degree=1, groups=groups).bandwidth.h
    expected = jk.regression(centres, y, "plugin", degree=1).bandwidth.h
    np.testing.assert_allclose(actual, expected, rtol=0.1)


@pytest.mark.parametrize("name", ["bcv", "scv", "aicc"])
def test_criteria_count_a_group_of_copies_once(name):
    def compute_criterion(rows, **options):
        if name == "aicc":
            return jk.criteria.aicc(jk.regression(X1[rows], Y[rows], H, **options))
        return getattr(jk.criteria, name)(jk.kde(X1[rows], H, **options))

    groups = np.arange(N) // 2
    # The first 30 rows, in a sample of the shared size.
    expected = compute_criterion(np.arange(N), weights=np.arange(N) < 30)
    if name != "aicc":  # The published variance omits -R(f) / n, for n = 30 here and 60 there.
        kernels = dense.compute_continuous_kernel(X1[:30], X1[:30], np.sqrt(2) * H)
        expected -= (1 / 30 - 1 / 60) * kernels[np.triu_indices(30, 1)].mean()
    np.testing.assert_allclose(compute_criterion(groups, groups=groups), expected, rtol=0.03)


def test_density_band_uses_the_variance_of_group_totals():
    weights, membership = WEIGHTS / WEIGHTS.sum(), np.equal.outer(GROUPS, np.arange(9))
    totals = dense.compute_continuous_kernel(Q1, X1, H) * weights @ membership
    f, group_weights = totals.sum(axis=1), weights @ membership
    variances = ((totals - np.outer(f, group_weights)) ** 2 / (1 - group_weights)).sum(axis=1)
    lower = np.asarray(jk.kde(X1, H, weights=WEIGHTS, groups=GROUPS).band(Q1)[0])
    # The score limit solves (f - lower)² = t² · variance · lower / f.
    quantile = stats.t.ppf(0.975, 1 / (group_weights**2).sum() - 1)
    np.testing.assert_allclose((f - lower) / np.sqrt(variances * lower / f), quantile, rtol=0.005)


@pytest.mark.parametrize("degree", [0, 1])
def test_regression_band_uses_the_variance_of_group_totals(degree):
    model = jk.regression(X1, Y, H, degree=degree, groups=GROUPS)
    kernels, differences = dense.compute_continuous_kernel(Q1, X1, H), X1[None] - Q1[:, None]
    smoother = dense.compute_smoother_matrix(kernels, differences[..., None], degree)[:, 0]
    membership = np.equal.outer(GROUPS, np.arange(9))
    totals = smoother * (Y - np.asarray(model.loo_predict())) @ membership
    squares = smoother**2 @ membership
    quantiles = stats.t.ppf(0.975, squares.sum(axis=1) ** 2 / (squares**2).sum(axis=1))
    lower, upper = model.band(Q1)
    assert_close((lower + upper) / 2, smoother @ Y)
    np.testing.assert_allclose(
        (upper - lower) / 2, quantiles * np.linalg.norm(totals, axis=1), rtol=0.04
    )


def draw_dependent_rows(rng, design, count):
    """Return `count` samples of 600 standard normal rows, and their groups."""
    if design == "clusters":
        rows = draw_clusters(rng, 30 * count, 20, 0.3)[0]
        return rows.reshape(count, 600), np.arange(600) // 20
    chains = signal.lfilter([np.sqrt(1 - 0.8**2)], [1, -0.8], rng.normal(size=(count, 700)))
    return chains[:, 100:], np.arange(600) // 50


@jax.jit
def compute_bands(x, y, groups, queries):
    """Return the density's band and the regression's band, for each sample."""

    def compute_one(sample):
        return (
            jk.kde(sample[0], 0.3, groups=groups).band(queries),
            jk.regression(*sample, 0.4, degree=1, groups=groups).band(queries),
        )

    return jax.lax.map(compute_one, (x, y))


@SLOW
@pytest.mark.parametrize("design", ["clusters", "chain"])
def test_bands_cover_as_stated(design):
    rng, queries = np.random.default_rng(5), np.array([-1.5, -0.5, 0.3, 1.0])
    (x, groups), (noise, _) = (draw_dependent_rows(rng, design, 300) for _ in range(2))
    expectations = stats.norm.pdf(queries, 0, np.hypot(1, 0.3)), queries / 2
    bands = compute_bands(x, x / 2 + noise, groups, queries)
    for (lower, upper), expected in zip(bands, expectations, strict=True):
        assert 0.92 < np.mean((lower <= expected) & (expected <= upper)) < 0.98


@SLOW
@pytest.mark.parametrize("is_regression", [False, True])
def test_grids_equal_exact_sums_for_small_and_large_groups(is_regression):
    rng = np.random.default_rng(6)
    groups = rng.permutation(np.r_[np.arange(1200) // 600, 2 + np.arange(800) // 4])
    x = (rng.random(202)[groups] + np.where(groups < 2, 1, 0.01) * rng.random(2000)) % 1
    if not is_regression:  # The tree skips a region that holds only the query's own group.
        x = 0.5 * x + 0.5 * (groups == 1)
    y, weights = np.sin(6 * x) + rng.normal(size=2000), rng.uniform(0.5, 2, 2000)

    def compute_loo(h, engine):
        options = {"groups": groups, "weights": weights, "engine": engine}
        if is_regression:
            values = jk.regression(x, y, h, degree=1, **options).loo_predict()
        else:
            values = jk.kde(x, h, periods=1.0, **options).loo_logpdf()
        return values.mean(), values

    ((_, actual), gradient), ((_, expected), expected_gradient) = (
        jax.jit(jax.value_and_grad(compute_loo, has_aux=True), static_argnums=1)(0.01, engine)
        for engine in (jk.engines.Grid(8192), "exact")
    )
    assert_close(actual, expected, 1e-3)
    np.testing.assert_allclose(gradient, expected_gradient, rtol=0.02)
