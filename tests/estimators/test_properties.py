"""Invariances on generated samples. The shapes are fixed, so each test compiles once."""

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jaxkde as jk
from tests import oracle
from tests.support import FLOAT32, FLOAT64, Q2, RULES, SCALE, WEIGHTS, X2, N

seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)

samples = arrays(np.float64, (N, 2), elements=st.floats(-20, 20, width=32, allow_subnormal=False))
weights = arrays(np.float64, N, elements=st.floats(1e-3, 1e3))
widths = st.floats(0.1, 30)
factors = st.floats(-12, 12).map(lambda exponent: 10.0**exponent)


@seeded
@given(samples, weights, widths, st.sampled_from(["gaussian", "epanechnikov"]))
def test_equals_the_dense_sum(x, w, h, kernel):
    with jax.enable_x64(True):
        model = jk.kde(x, h, kernel=kernel, weights=w)
        FLOAT64.assert_close(model.pdf(Q2), oracle.pdf(x, Q2, h, kernel, w))
        FLOAT64.assert_close(np.exp(model.loo_logpdf()), np.exp(oracle.loo_logpdf(x, h, kernel, w)))


@seeded
@given(st.floats(-1e9, 1e9), factors, factors)
def test_is_equivariant_under_shift_and_scale(shift, x_factor, y_factor):
    factor = np.array([x_factor, y_factor])
    model = jk.kde((X2 + shift) * factor, 0.5 * factor)
    FLOAT32.assert_close(
        model.logpdf((Q2 + shift) * factor), oracle.logpdf(X2, Q2, 0.5) - np.log(factor).sum()
    )


@seeded
@given(st.floats(0, 2 * np.pi))
def test_is_equivariant_under_rotation(angle):
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    bandwidth = jk.Bandwidth.from_covariance(rotation @ SCALE @ SCALE.T @ rotation.T)
    FLOAT32.assert_close(
        jk.kde(X2 @ rotation.T, bandwidth).logpdf(Q2 @ rotation.T), oracle.logpdf(X2, Q2, SCALE)
    )


@seeded
@given(st.permutations(range(N)), factors, st.sampled_from(RULES))
def test_is_invariant_to_row_order_and_weight_scale(order, factor, rule):
    scale = np.asarray(jk.kde(X2, rule, weights=WEIGHTS).bandwidth.scale, float)
    FLOAT32.assert_close(
        jk.kde(X2[order], rule, weights=factor * WEIGHTS[order]).logpdf(Q2),
        oracle.logpdf(X2, Q2, scale, weights=WEIGHTS),
    )


@seeded
@given(st.sets(st.integers(0, N - 1), max_size=N - 2), st.sampled_from([np.nan, np.inf, 1e30]))
def test_zero_weight_equals_deletion(dropped, fill_value):
    valid_mask = ~np.isin(np.arange(N), list(dropped))
    model = jk.kde(np.where(valid_mask[:, None], X2, fill_value), 0.8, weights=WEIGHTS * valid_mask)
    x, w = X2[valid_mask], WEIGHTS[valid_mask]
    FLOAT32.assert_close(model.logpdf(Q2), oracle.logpdf(x, Q2, 0.8, weights=w))
    FLOAT32.assert_close(jk.criteria.mlcv(model), oracle.mlcv(x, 0.8, weights=w))
