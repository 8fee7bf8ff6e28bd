"""`conditional_kde`, against dense float64 sums, R's np and statsmodels."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from scipy.optimize import elementwise

import jaxkde as jk
from tests import dense, oracle, reference
from tests.support import FLOAT32, Q1, Q2, WEIGHTS, X1, X2, N, make_read_only
from tests.tolerances import assert_logs_within_tolerance

NOISE = np.random.default_rng(3).normal(0, 0.3, N)
Y = make_read_only(np.sin(X2[:, 0]) + NOISE)
QY, H = make_read_only(np.sin(Q2[:, 0]) + 0.2), np.array([0.25, 0.5, 1.5])
KEY = jax.random.key(0)


def compute_log_weights(queries, x=X2, h=H[1:], weights=WEIGHTS, kernel="gaussian"):
    """Compute the (m, n) conditional log weights of a product kernel."""
    offsets = (queries.reshape(len(queries), 1, -1) - x.reshape(1, len(x), -1)) / h
    with np.errstate(divide="ignore", invalid="ignore"):
        terms = oracle.log_kernel(offsets[..., None], kernel).sum(axis=2) + np.log(weights)
        return terms - special.logsumexp(terms, axis=1, keepdims=True)


def compute_logpdf(queries, log_weights, y=Y, h=H[0], kernel="gaussian"):
    log_kernels = oracle.log_kernel((queries[:, None] - y)[..., None] / h, kernel) - np.log(h)
    return special.logsumexp(log_weights + log_kernels, axis=1)


def compute_cdf(queries, log_weights, y=Y, h=H[0]):
    return (np.exp(log_weights) * special.ndtr((queries[:, None] - y) / h)).sum(axis=1)


def compute_mlcv(h, kernel="gaussian"):
    log_weights = compute_log_weights(X2, X2, h[1:], WEIGHTS * (1 - np.eye(N)), kernel)
    return -np.average(compute_logpdf(Y, log_weights, Y, h[0], kernel), weights=WEIGHTS)


def make_model(y=Y, x=X2, bandwidth=H, **options):
    return jk.conditional_kde(y, x, bandwidth, weights=WEIGHTS, **options)


@reference.parametrize_cases("conditional")
@pytest.mark.slow
def test_density_and_cdf_match_reference(case, x64):
    model = jk.conditional_kde(case.response, case.data, [case.params["h_y"], case.params["h_x"]])
    x, y = case.points.T
    case.check("pdf", model.pdf(y, x))
    case.check("cdf", model.cdf(y, x))


@reference.parametrize_cases("conditional_cv")
@pytest.mark.slow
def test_selection_matches_statsmodels(case):
    model = jk.conditional_kde(case.response, case.data)
    case.check("h", model.bandwidth.h)
    case.check("criterion", -jk.criteria.mlcv(model), rtol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_results_match_dense_sums(seed):
    h = H * np.random.default_rng(seed).uniform(0.3, 3, 3)
    model, log_weights = make_model().with_bandwidth(h), compute_log_weights(Q2, h=h[1:])
    FLOAT32.assert_close(model.logpdf(QY, Q2), compute_logpdf(QY, log_weights, h=h[0]))
    FLOAT32.assert_close(model.pdf(QY, Q2), np.exp(compute_logpdf(QY, log_weights, h=h[0])))
    FLOAT32.assert_close(model.cdf(QY, Q2), compute_cdf(QY, log_weights, h=h[0]))
    FLOAT32.assert_close(jk.criteria.mlcv(model), compute_mlcv(h))


@pytest.mark.parametrize("groups", [None, np.arange(N) % 5], ids=["rows", "groups"])
@pytest.mark.slow_cases("groups")
def test_leave_one_out_matches_dense_sum_with_a_far_row(groups):
    x, labels = X2 + np.eye(N, 2) * [1e4, 0], np.arange(N) if groups is None else groups
    log_weights = compute_log_weights(x, x, weights=WEIGHTS * (labels[:, None] != labels))
    FLOAT32.assert_close(
        make_model(x=x, groups=groups).loo_logpdf(), compute_logpdf(Y, log_weights)
    )


def test_far_queries_are_accurate():
    # Column 0 is tied, so column 1 decides the weights however far the query is in column 0.
    x = np.column_stack([X2[:, 0] > 1, X2[:, 1]])
    queries, y = Q2 + np.array([0, 30, 1e2, 1e3, 1e4, -1e4])[:, None] * [1, 0], QY + [0, 0, 50] * 2
    model, log_weights = make_model(x=x), compute_log_weights(queries, x)
    FLOAT32.assert_close(model.logpdf(y, queries), compute_logpdf(y, log_weights))
    FLOAT32.assert_close(model.cdf(y, queries), compute_cdf(y, log_weights))


def test_quantile_inverts_the_cdf_in_both_tails():
    model, log_weights = make_model(), compute_log_weights(Q2)
    p = np.array([1e-12, 0.01, 0.4, 0.6, 0.99, 1 - 1e-12])
    y = np.asarray(model.quantile(p, Q2), float)
    assert_allclose(compute_cdf(y, log_weights), p, rtol=1e-4)
    assert_allclose(compute_cdf(-y, log_weights, -Y), 1 - p, rtol=1e-4)
    assert_allclose(model.quantile([0, 1, np.nan], Q2[0]), [-np.inf, np.inf, np.nan])


def test_non_finite_queries():
    model, y = make_model(), [-np.inf, np.inf, np.nan, 0, 0]
    x = np.array([[0, 0], [0, 0], [0, 0], [np.nan, 0], [np.inf, 0]])
    np.testing.assert_array_equal(model.pdf(y, x), [0, 0, np.nan, np.nan, np.nan])
    np.testing.assert_array_equal(model.cdf(y, x), [0, 1, np.nan, np.nan, np.nan])
    assert np.isnan(model.quantile(0.5, x)).tolist() == [False] * 3 + [True] * 2


def test_arguments_broadcast_against_the_rows_of_x():
    model, y = make_model(), QY[:4, None]
    expected = [compute_logpdf(np.full(6, value), compute_log_weights(Q2)) for value in y[:, 0]]
    FLOAT32.assert_close(model.logpdf(y, Q2), expected)
    quantiles = model.quantile([[0.1], [0.9]], Q2)
    FLOAT32.assert_close(model.cdf(quantiles, Q2), [[0.1] * 6, [0.9] * 6])
    assert model.logpdf(0, [1, 2]).shape == model.quantile(0.5, [1, 2]).shape == ()
    assert model.cdf(0, Q2[:0]).shape == model.quantile(0.5, Q2[:0]).shape == (0,)


def test_samples_follow_the_conditional_distribution():
    x = np.repeat(Q2, 500, axis=0)
    draws = np.asarray(make_model().sample(KEY, x.reshape(6, 500, 2)), float)
    assert draws.shape == (6, 500)
    uniforms = compute_cdf(draws.ravel(), compute_log_weights(x))
    assert stats.kstest(uniforms, "uniform").pvalue > 0.01


@pytest.mark.slow
def test_two_columns_in_y():
    model, log_weights = make_model(X2, X1), compute_log_weights(Q1, X1, H[2])
    offsets = (Q2[:, None] - X2) / H[:2]
    for method, factors in ("pdf", stats.norm.pdf(offsets) / H[:2]), ("cdf", special.ndtr(offsets)):
        expected = (np.exp(log_weights) * factors.prod(axis=2)).sum(axis=1)
        FLOAT32.assert_close(getattr(model, method)(Q2, Q1), expected)
    assert model.sample(KEY, Q1).shape == (6, 2)
    with pytest.raises(ValueError, match="quantile needs one column in y"):
        model.quantile(0.5, Q1)


@pytest.mark.slow
def test_compact_kernel_is_undefined_without_neighbors():
    model, queries = (
        make_model(bandwidth=2 * H, kernel="epanechnikov"),
        np.vstack([X2[:5], [50, 0]]),
    )
    log_weights = compute_log_weights(queries, h=2 * H[1:], kernel="epanechnikov")
    expected = compute_logpdf(Y[:6], log_weights, h=2 * H[0], kernel="epanechnikov")
    FLOAT32.assert_close(model.logpdf(Y[:6], queries), expected)
    quantiles = model.quantile(0.3, queries)
    FLOAT32.assert_close(model.cdf(quantiles, queries), [0.3] * 5 + [np.nan])
    FLOAT32.assert_close(model.quantile(1, X2[0]), Y[np.isfinite(log_weights[0])].max() + 2 * H[0])
    assert jk.criteria.mlcv(model.with_bandwidth([9, 1e-3, 1e-3])) == np.inf


def test_selection_finds_the_dense_optimum_in_any_units():
    fit = jk.select_bandwidth(make_model())
    h = np.asarray(fit.bandwidth.h, float)
    assert_allclose(oracle.gradient(lambda s: compute_mlcv(np.exp(s)), np.log(h)), 0, atol=1e-3)
    FLOAT32.assert_close(fit.value, compute_mlcv(h))
    rescaled = make_model(1e9 * Y, X2 * [1e-9, 1] + [0, 1e9], "mlcv")
    assert_allclose(rescaled.bandwidth.h, h * [1e9, 1e-9, 1], rtol=0.01)


def test_irrelevant_column_is_smoothed_away_and_converges():
    # Each x[:, 0] occurs with both values of x[:, 1], so a row's best neighbor differs in it.
    x = np.column_stack([np.repeat(X1[:30], 2), np.tile([0, 1], 30)])
    fit = jk.select_bandwidth(make_model(np.sin(x[:, 0]) + NOISE / 3, x))
    assert fit.converged
    assert_allclose(fit.model.logpdf(0.5, [1, 0]), fit.model.logpdf(0.5, [1, 1]), atol=0.01)


@pytest.mark.slow
def test_uniform_kernel_widens_beside_a_column_at_its_upper_bound():
    fit = jk.select_bandwidth(make_model(kernel="uniform"))
    assert fit.converged
    FLOAT32.assert_close(fit.value, compute_mlcv(np.asarray(fit.bandwidth.h, float), "uniform"))


def test_binary_column_separates_its_values_and_converges():
    x = np.column_stack([X2[:, 0], np.arange(N) % 2])
    fit = jk.select_bandwidth(make_model(Y + 100 * x[:, 1], x))
    assert fit.converged
    assert fit.model.cdf(50, [1, 1]) < 1e-4


@pytest.mark.slow
def test_gradients_match_finite_differences(x64):
    queries = Q2 + np.eye(6, 2) * [400, 0]  # One of them is far from the data.

    def compute_loss(y, x, h, weights):
        model = jk.conditional_kde(y, x, h, weights=weights)
        results = model.logpdf(QY, queries), model.cdf(QY, queries), model.quantile(0.7, queries)
        return sum(results).sum()

    def compute_dense_loss(y, x, h, weights):
        log_weights = compute_log_weights(queries, x, h[1:], weights)
        quantiles = elementwise.find_root(
            lambda q, rows: compute_cdf(q, log_weights[rows], y, h[0]) - 0.7,
            (-9, 9),
            args=(np.arange(6),),
        ).x
        results = (compute(QY, log_weights, y, h[0]) for compute in (compute_logpdf, compute_cdf))
        return sum(results, quantiles).sum()

    arguments = Y, X2, H, WEIGHTS
    gradients = jax.jit(jax.grad(compute_loss, range(4)))(*arguments)
    for index, (argument, gradient) in enumerate(zip(arguments, gradients, strict=True)):
        direction = np.random.default_rng(index).normal(size=argument.shape)
        expected = oracle.compute_directional_derivative(
            lambda value, k=index: compute_dense_loss(*arguments[:k], value, *arguments[k + 1 :]),
            argument,
            direction,
        )
        assert_allclose((gradient * direction).sum(), expected, rtol=1e-5)


@pytest.mark.slow
def test_selection_works_under_jit_and_vmap():
    responses = np.stack([Y, Y + X2[:, 1]])
    actual = jax.jit(jax.vmap(lambda y: make_model(y, bandwidth="mlcv").logpdf(QY, Q2)))(responses)
    expected = [make_model(y, bandwidth="mlcv").logpdf(QY, Q2) for y in responses]
    assert_allclose(actual, expected, rtol=5e-3, atol=5e-3)


@pytest.mark.slow
def test_fast_engine_meets_its_tolerance():
    rng = np.random.default_rng(0)
    x = rng.standard_t(2, 3000)
    y = np.tanh(x) + rng.normal(0, 0.3, 3000)
    fast, exact = (
        jk.conditional_kde(y, x, [0.1, 0.15], engine=engine)
        for engine in (jk.engines.Auto(0), "exact")
    )
    assert not np.array_equal(fast.loo_logpdf(), exact.loo_logpdf())
    assert_logs_within_tolerance(fast.loo_logpdf(), exact.loo_logpdf())


@pytest.mark.slow
def test_frames_with_dates_and_categories():
    start, day = pd.Timestamp("2030-01-01"), pd.Timedelta(days=1)
    dates, codes = pd.Series(start + Y * day, name="arrival"), (X2[:, 1] > 1).astype(int)
    frame = pd.DataFrame({"departure": start + X2[:, 0] * day, "kind": np.array(["a", "b"])[codes]})
    model = make_model(dates, frame, {"kind": 0.1, "arrival": day / 4, "departure": day / 2})
    weights = WEIGHTS * dense.compute_unordered_kernel(codes, codes, 0.1, 2)
    log_weights = compute_log_weights(X2[:, 0], X2[:, 0], 0.5, weights)
    queries = frame[["kind", "departure"]]
    FLOAT32.assert_close(
        model.logpdf(dates, queries) + np.log(86400), compute_logpdf(Y, log_weights)
    )
    medians = (pd.Series(model.quantile(0.5, queries)) - start) / day
    FLOAT32.assert_close(compute_cdf(medians.to_numpy(), log_weights), 0.5)
    assert model.sample(KEY, queries).dtype.kind == "M"
    assert (abs(model.y - dates) < pd.Timedelta("1ms")).all()
    assert model.data.kind.tolist() == frame.kind.tolist()


def test_missing_values_follow_nan_policy():
    y, x = Y.copy(), X2.copy()
    y[0] = x[1, 1] = np.nan
    with pytest.raises(ValueError, match="1 value in column 1 and 1 value in y are NaN"):
        make_model(y, x)
    model = make_model(y, x, nan_policy="omit")
    log_weights = compute_log_weights(Q2, weights=WEIGHTS * (np.arange(N) > 1))
    FLOAT32.assert_close(model.logpdf(QY, Q2), compute_logpdf(QY, log_weights))
    FLOAT32.assert_close(compute_cdf(np.asarray(model.quantile(0.2, Q2)), log_weights), 0.2)
    assert np.flatnonzero(np.isnan(model.loo_logpdf())).tolist() == [0, 1]


def test_stored_model_gives_the_same_density(tmp_path):
    with jax.enable_x64(True):
        jk.save(tmp_path / "model.npz", make_model(Y + 1e9))
    model = jk.load(tmp_path / "model.npz")
    for copy in model, pickle.loads(pickle.dumps(model)):
        FLOAT32.assert_close(copy.logpdf(QY + 1e9, Q2), compute_logpdf(QY, compute_log_weights(Q2)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_model(Y[1:]), "the lengths differ"),
        (lambda: make_model(pd.Series(Y > 0)), "y must be continuous"),
        (lambda: make_model(pd.Series(Y)[::-1], pd.DataFrame(X2)), "different pandas indexes"),
        (lambda: make_model().pdf(pd.Series(Y)[::-1], pd.DataFrame(X2)), "different pandas"),
        (lambda: make_model(bandwidth="normal"), "use one of mlcv"),
        (lambda: make_model(bandwidth=jk.Bandwidth.from_scale(np.tri(3))), "diagonal H"),
        (lambda: jk.select_bandwidth(make_model(), structure="full"), "diagonal H"),
        (lambda: make_model(x=X2 * [1, 0], bandwidth="mlcv"), "column 'x1' is constant"),
        (lambda: make_model().logpdf(QY[:4], Q2), r"\(4,\) for y and \(6,\) for x"),
        (lambda: make_model().quantile(1.5, Q2), "p must lie between 0 and 1"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_other_criteria_raise():
    with pytest.raises(TypeError, match='for a conditional density, use "mlcv"'):
        jk.criteria.lscv(make_model())
