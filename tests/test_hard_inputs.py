"""Ordinary data on which density estimators often fail, with default settings in float32."""

import jax
import numpy as np
import pytest

import jaxkde as jk
from tests import oracle, reference
from tests.support import (
    FLOAT32,
    Q1,
    Q2,
    SELECTORS,
    WEIGHTS,
    X1,
    X2,
    N,
    assert_finite,
    may_not_converge,
)

EPOCH = 1.7e9
OUTLIER = [0, 1, 2, 3, 50]
COLLINEAR = [(0, 0), (1, 2), (2, 4), (3, 6)]
MOSTLY_TIED = [2] * 7 + [5, 9]

every_selector = pytest.mark.parametrize("selector", SELECTORS)


def assert_close(actual, desired, rtol=1e-5):
    np.testing.assert_allclose(actual, desired, rtol=rtol)


class TestNumbers:
    def test_timestamps(self):
        assert_close(jk.kde(EPOCH + np.array([0, 10, 25, 45]), 15).pdf(EPOCH + 20), 0.01600531)

    def test_timestamps_a_year_apart(self):
        starts = EPOCH + np.array([0, 3e7])
        x = np.add.outer(starts, [0, 0.4, 1.1]).ravel()
        model = jk.kde(x, 0.5)
        assert_close(model.pdf(starts + 0.3), 0.2783961)
        assert_close(model.loo_logpdf(), oracle.loo_logpdf(x, 0.5))
        assert_close(jk.criteria.mlcv(model), oracle.mlcv(x, 0.5))

    def test_narrowing_the_bandwidth_keeps_the_resolution(self):
        starts = EPOCH + np.array([0, 3e7])
        wide = jk.kde(np.add.outer(starts, [0, 0.4, 1.1]).ravel())
        assert_close(wide.with_bandwidth(0.5).pdf(starts + 0.3), 0.2783961)

    @every_selector
    def test_selectors_ignore_a_large_offset(self, selector):
        expected = jk.kde(X1, selector).bandwidth.h
        assert_close(jk.kde(EPOCH + X1, selector).bandwidth.h, expected, rtol=2e-3)

    @every_selector
    @pytest.mark.parametrize(
        ("x", "q", "factor"),
        [(X1, Q1, 1e-12), (X1, Q1, 1e30), (X2, Q2, [1e30, 1e30]), (X2, Q2, [1e-4, 1e5])],
        ids=["tiny", "huge", "huge in 2d", "unequal columns"],
    )
    def test_selectors_scale_with_the_data(self, selector, x, q, factor):
        baseline, scaled = jk.kde(x, selector), jk.kde(x * factor, selector)
        assert_close(
            np.asarray(scaled.bandwidth.h, float) / factor, baseline.bandwidth.h, rtol=2e-3
        )
        shifted = scaled.logpdf(q * factor) + np.log(factor).sum()
        np.testing.assert_allclose(shifted, baseline.logpdf(q), atol=5e-3)

    def test_far_tail(self):
        assert_close(jk.kde([0, 1], 1).logpdf(60), -1742.1121)

    def test_800_dimensions(self):
        assert_close(jk.kde(np.zeros((1, 800)), 1).logpdf(np.zeros(800)), -735.1508)

    def test_criterion_with_an_outlier(self):
        value, gradient = jax.value_and_grad(lambda h: jk.criteria.mlcv(jk.kde(OUTLIER, h)))(1.0)
        assert_close(value, 223.19916)
        assert_close(gradient, oracle.gradient(lambda h: oracle.mlcv(OUTLIER, h), 1.0), rtol=1e-4)

    def test_optimum_with_an_outlier(self):
        assert_close(jk.kde(OUTLIER, "mlcv").bandwidth.h, 23.230, rtol=1e-3)

    def test_compact_optimum_with_an_outlier(self):
        fit = jk.select_bandwidth(jk.kde(OUTLIER, kernel="epanechnikov"))
        _, best = oracle.minimize_on_grid(
            lambda h: oracle.mlcv(OUTLIER, h, "epanechnikov"), 40, 200
        )
        assert fit.converged
        assert 47 < fit.bandwidth.h[0] < np.inf
        assert fit.value == pytest.approx(best, abs=1e-3)

    def test_integers(self):
        x, w = np.array([1, 2, 4, 7]), np.array([1, 2, 3, 4])
        assert_close(jk.kde(x, 1).pdf(3), 0.1345166)
        assert_close(jk.kde(x, 1, weights=w).pdf(3), 0.1264380)
        assert (x.tolist(), w.tolist()) == ([1, 2, 4, 7], [1, 2, 3, 4])

    def test_query_outside_a_compact_kernel(self):
        def density(x, q, w, h):
            return jk.kde(x, h, kernel="epanechnikov", weights=w).pdf(q)

        arguments = (np.array([0.0, 1.0, 2.0]), np.array([0.5, 9.0]), np.ones(3), 1.0)
        assert_close(density(*arguments), [0.375, 0])
        assert_finite(jax.jit(jax.jacrev(density, argnums=(0, 1, 2, 3)))(*arguments))

    @every_selector
    def test_tiny_weights(self, selector):
        tiny, baseline = (jk.kde(X1, selector, weights=w) for w in (1e-60 * WEIGHTS, WEIGHTS))
        assert_close(tiny.logpdf(Q1), baseline.logpdf(Q1), rtol=1e-3)

    def test_weights_over_300_orders_of_magnitude(self):
        x, w = 50.0 * np.arange(N), np.logspace(-300, 0, N)
        model = jk.kde(x, 1.0, weights=w)
        FLOAT32.assert_close(model.logpdf(x), oracle.logpdf(x, x, 1.0, weights=w))
        FLOAT32.assert_close(model.loo_logpdf(), oracle.loo_logpdf(x, 1.0, weights=w))

    def test_one_dominant_weight(self):
        w = np.append(np.full(N - 1, 1e-12), 1.0)
        model = jk.kde(X1, 0.5, weights=w)
        FLOAT32.assert_close(model.loo_logpdf(), oracle.loo_logpdf(X1, 0.5, weights=w))
        FLOAT32.assert_close(jk.criteria.mlcv(model), oracle.mlcv(X1, 0.5, weights=w))

    def test_zero_weight_on_nan_has_finite_gradients(self):
        def total(x, w, h):
            model = jk.kde(x, h, weights=w)
            return model.logpdf(Q1).sum() + jk.criteria.mlcv(model)

        def expected(h):
            x, w = X1[1:], WEIGHTS[1:]
            return oracle.logpdf(x, Q1, h, weights=w).sum() + oracle.mlcv(x, h, weights=w)

        x, w = np.append(np.nan, X1[1:]), np.append(0.0, WEIGHTS[1:])
        value, gradients = jax.jit(jax.value_and_grad(total, argnums=(0, 1, 2)))(x, w, 0.5)
        assert_finite(gradients)
        assert_close(value, expected(0.5))
        assert_close(gradients[2], oracle.gradient(expected, 0.5), rtol=1e-3)


class TestDegenerateSamples:
    def test_constant_sample_with_a_bandwidth(self):
        assert_close(jk.kde([3, 3, 3, 3], 0.5).pdf(3), 0.7978846)

    @every_selector
    @pytest.mark.parametrize(
        ("x", "w", "cause"),
        [
            ([0.1] * 7, None, "constant"),
            (X2 * [1, 0] + 0.1, None, "column 1 is constant"),
            ([1.0, 1.0, 1.0, 5.0], [1, 2, 3, 0], "constant"),
            ([4.0], None, "row|observation"),
            ([1.0, 2.0, 3.0], [0, 1, 0], "weight"),
        ],
        ids=["constant", "constant column", "constant where weighted", "one row", "one weight"],
    )
    def test_degenerate_sample_raises(self, selector, x, w, cause):
        with pytest.raises(ValueError, match=cause):
            jk.kde(x, selector, weights=w)

    def test_select_bandwidth_raises_on_constant_sample(self):
        with pytest.raises(ValueError, match="constant"):
            jk.select_bandwidth(jk.kde([0.1] * 7, 1.0))

    def test_collinear_columns_with_a_bandwidth(self):
        assert_close(jk.kde(COLLINEAR, 1).pdf((1, 2)), 0.0463227)

    @pytest.mark.parametrize("selector", ["normal", "scott", "mlcv"])
    def test_collinear_columns_with_a_full_selector(self, selector):
        with pytest.raises(ValueError, match="collinear") as error:
            jk.kde(COLLINEAR, selector)
        error.match(r"\b0\b.*\b1\b")

    def test_collinear_columns_allow_a_diagonal(self):
        x = np.column_stack([X1, 2 * X1])
        fit = jk.select_bandwidth(jk.kde(x, 1.0), structure="diagonal")
        assert_close(
            fit.bandwidth.covariance, oracle.select_mlcv_covariance(x, "diagonal"), rtol=5e-3
        )

    def test_zero_interquartile_range(self):
        assert_close(jk.kde(MOSTLY_TIED, "silverman").bandwidth.h, 1.404055)
        expected = jk.kde(MOSTLY_TIED, "normal").bandwidth.h
        assert_close(jk.kde(MOSTLY_TIED, "robust").bandwidth.h, expected)

    @may_not_converge
    @every_selector
    @pytest.mark.parametrize("x", [MOSTLY_TIED, [10, 20, 40, 70, 110], [0, 1]], ids=len)
    def test_small_samples(self, selector, x):
        """The bandwidth is of the order of the standard deviation, and affine equivariant."""
        h = float(jk.kde(x, selector).bandwidth.h[0])
        assert 0.05 < h / np.std(x, ddof=1) < 2
        assert_close(jk.kde(100 - 8 * np.array(x), selector).bandwidth.h, 8 * h, rtol=5e-3)

    @pytest.mark.parametrize("x", [[10, 20, 40, 70, 110], [0, 1]], ids=len)
    def test_small_samples_match_reference_bandwidths(self, x):
        expected = (4 / (3 * len(x))) ** 0.2 * np.std(x, ddof=1)
        assert_close(jk.kde(x, "normal").bandwidth.h, expected)
        assert_close(jk.kde(x, "mlcv").bandwidth.h, oracle.select_mlcv_bandwidth(x), rtol=2e-3)

    @pytest.mark.parametrize("bad", [np.nan, np.inf, None])
    def test_missing_values_raise(self, bad):
        with pytest.raises(ValueError, match=r"\b2\b"):
            jk.kde([0, 1, bad, bad, 3], 1)

    def test_missing_values_omitted(self):
        model = jk.kde([0, 1, np.nan, 3], 1, weights=[1, 2, 3, 4], nan_policy="omit")
        assert_close(model.pdf(1), 0.1794027)

    @pytest.mark.parametrize("bandwidth", [1.0, "auto"])
    def test_no_rows(self, bandwidth):
        with pytest.raises(ValueError, match=r"no rows|empty"):
            jk.kde([], bandwidth)

    @every_selector
    def test_transposed_data(self, selector):
        with pytest.raises(ValueError, match="transpos"):
            jk.kde(np.random.default_rng(0).normal(size=(2, 500)), selector)


class TestRoundedValues:
    @pytest.mark.parametrize("start", ["auto", 0.227, 20.0])
    def test_old_faithful_waiting_times(self, start):
        """The likelihood has a higher peak at 0.227, which only reflects whole minutes."""
        fit = jk.select_bandwidth(jk.kde(reference.read_columns("faithful.csv", "waiting"), start))
        assert fit.converged
        assert_close(fit.bandwidth.h, 2.255, rtol=1e-3)
