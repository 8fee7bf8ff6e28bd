"""Plain JAX transforms and pickle, on and through the public objects."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkde as jk
from tests import oracle
from tests.support import (
    FLOAT32,
    Q1,
    Q2,
    SCALE,
    WEIGHTS,
    X1,
    X2,
    N,
    assert_finite,
    assert_same_bandwidth,
    draw_sample,
    record_compilations,
)

# Data, queries, weights and bandwidth, and a direction in which to move each.
ARGUMENTS = (X2, Q2, WEIGHTS, np.array([2.5, 3.5]))
DIRECTIONS = tuple(np.random.default_rng(4).normal(size=a.shape) for a in ARGUMENTS)


def loss(x, q, w, h, kernel="gaussian"):
    model = jk.kde(x, h, kernel=kernel, weights=w)
    return model.logpdf(q).mean() + model.pdf(q).sum() + jk.criteria.mlcv(model)


def dense_loss(x, q, w, h, kernel="gaussian"):
    log_density = oracle.logpdf(x, q, h, kernel, w)
    return log_density.mean() + np.exp(log_density).sum() + oracle.mlcv(x, h, kernel, w)


def perturb_arguments(t):
    return [a + t[k] * v for k, (a, v) in enumerate(zip(ARGUMENTS, DIRECTIONS, strict=True))]


def select_h(x, w=None):
    return jk.select_bandwidth(jk.kde(x, weights=w)).bandwidth.h[0]


def log_laplace(u):
    return -u


class TestDerivatives:
    @pytest.mark.parametrize("kernel", ["gaussian", "biweight", ["gaussian", "triweight"]], ids=str)
    @pytest.mark.slow_cases("float32")
    def test_grad(self, kernel, precision):
        gradient = jax.jit(jax.grad(lambda t: loss(*perturb_arguments(t), kernel)))(np.zeros(4))
        expected = oracle.gradient(lambda t: dense_loss(*perturb_arguments(t), kernel), np.zeros(4))
        np.testing.assert_allclose(gradient, expected, rtol=precision.pick(1e-3, 1e-6))

    @pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
    @pytest.mark.slow_cases("float32")
    def test_jvp(self, kernel, precision):
        jacobian = jax.jit(jax.jacfwd(lambda t: loss(*perturb_arguments(t), kernel)))(np.zeros(4))
        expected = oracle.gradient(
            lambda t: dense_loss(*perturb_arguments(t), kernel), np.zeros(4), 1e-6
        )
        np.testing.assert_allclose(jacobian, expected, rtol=precision.pick(1e-3, 1e-6))

    @pytest.mark.parametrize("kernel", ["gaussian", "triweight"])
    @pytest.mark.slow_cases("triweight")
    def test_hessian(self, kernel, x64):
        hessian = jax.jit(jax.hessian(lambda t: loss(*perturb_arguments(t), kernel)))(np.zeros(4))
        expected = oracle.hessian(lambda t: dense_loss(*perturb_arguments(t), kernel), np.zeros(4))
        np.testing.assert_allclose(hessian, expected, rtol=1e-4, atol=1e-6)

    def test_reverse_over_reverse(self):
        curvature = jax.jit(jax.grad(jax.grad(lambda h: jk.criteria.mlcv(jk.kde(X1, h)))))(0.3)
        expected = oracle.hessian(lambda h: oracle.mlcv(X1, h), 0.3)
        np.testing.assert_allclose(curvature, expected, rtol=1e-3)

    def test_grad_without_jit(self):
        derivative = jax.grad(lambda h: jk.criteria.mlcv(jk.kde(X1, h)))(0.3)
        np.testing.assert_allclose(
            derivative, oracle.gradient(lambda h: oracle.mlcv(X1, h), 0.3), 1e-3
        )

    def test_query_gradient_and_hessian_at_an_observation(self):
        def expected(q):
            return oracle.logpdf(X2, q[None], 0.7)[0]

        logpdf, q = jk.kde(X2, 0.7).logpdf, X2[0]
        FLOAT32.assert_close(jax.jit(jax.grad(logpdf))(q), oracle.gradient(expected, q))
        FLOAT32.assert_close(jax.jit(jax.hessian(logpdf))(q), oracle.hessian(expected, q))

    def test_grad_through_a_rule(self, x64):
        def expected(x):
            return oracle.logpdf(x, Q1, (4 / (3 * N)) ** 0.2 * x.std(ddof=1)).sum()

        gradient = jax.jit(jax.grad(lambda x: jk.kde(x, "normal").logpdf(Q1).sum()))(X1)
        np.testing.assert_allclose(gradient, oracle.gradient(expected, X1), rtol=1e-5, atol=1e-8)

    def test_grad_with_respect_to_a_model(self):
        model = jk.kde(X2, 0.7, weights=WEIGHTS)
        gradient = jax.jit(jax.grad(jk.criteria.mlcv))(model)
        assert jax.tree.structure(gradient) == jax.tree.structure(model)
        assert_finite(gradient)
        # Scaling H by t has the derivative sum(H * dL/dH) at t = 1.
        actual = np.vdot(gradient.bandwidth.factor, model.bandwidth.factor)
        expected = oracle.gradient(lambda t: oracle.mlcv(X2, 0.7 * t, weights=WEIGHTS), 1.0)
        np.testing.assert_allclose(actual, expected, rtol=1e-3)


class TestJitAndVmap:
    def test_jit_through_the_factory(self, precision):
        precision.assert_close(jax.jit(loss)(*ARGUMENTS), dense_loss(*ARGUMENTS))

    def test_strict_promotion(self):
        arguments = [jnp.asarray(a, jnp.float32) for a in ARGUMENTS]
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            jax.eval_shape(jax.grad(loss, argnums=(0, 1, 2, 3)), *arguments)

    def test_model_in_and_out_of_jit(self):
        model = jax.jit(lambda x: jk.kde(x, jk.Bandwidth.from_scale(SCALE)))(X2)
        result = jax.jit(lambda model, q: model.logpdf(q))(model, Q2)
        FLOAT32.assert_close(result, oracle.logpdf(X2, Q2, SCALE))

    @pytest.mark.parametrize("axis", range(4), ids=["data", "queries", "weights", "bandwidth"])
    def test_vmap(self, axis):
        batch = [perturb_arguments(t * np.eye(4)[axis]) for t in (0.0, 0.02, 0.04)]
        arguments = list(ARGUMENTS)
        arguments[axis] = np.stack([row[axis] for row in batch])
        in_axes = [0 if k == axis else None for k in range(4)]
        result = jax.jit(jax.vmap(loss, in_axes))(*arguments)
        np.testing.assert_allclose(result, [dense_loss(*row) for row in batch], atol=1e-5)

    def test_ragged_batch_of_models(self):
        sizes = np.array([N, 25, 10])
        valid_mask = np.arange(N) < sizes[:, None]
        build = jax.vmap(lambda x, w: jk.kde(x, "normal", weights=w))
        models = jax.jit(build)(np.where(valid_mask, X1, np.nan), valid_mask.astype(float))
        hs = [(4 / (3 * n)) ** 0.2 * X1[:n].std(ddof=1) for n in sizes]
        FLOAT32.assert_close(
            jax.jit(jax.vmap(lambda model: model.logpdf(Q1)))(models),
            [oracle.logpdf(X1[:n], Q1, h) for n, h in zip(sizes, hs, strict=True)],
        )

    def test_omit_under_jit(self):
        result = jax.jit(lambda x: jk.kde(x, 0.5, nan_policy="omit").logpdf(Q1))
        FLOAT32.assert_close(result(np.append(np.nan, X1[1:])), oracle.logpdf(X1[1:], Q1, 0.5))


class TestThroughSelection:
    def test_jit(self):
        fit = jax.jit(lambda x, w: jk.select_bandwidth(jk.kde(x, weights=w)))(X2, WEIGHTS)
        assert fit.converged
        expected = oracle.select_mlcv_covariance(X2, weights=WEIGHTS)
        assert_same_bandwidth(fit.bandwidth.covariance, expected, rtol=2e-3)

    def test_vmap_isolates_invalid_samples(self):
        batch = np.stack([X1, 100 * draw_sample(N, 1, seed=5), np.full(N, np.nan), np.ones(N)])
        fits = jax.jit(jax.vmap(lambda x: jk.select_bandwidth(jk.kde(x))))(batch)
        np.testing.assert_array_equal(fits.converged, [True, True, False, False])
        hs = jax.vmap(lambda fit: fit.bandwidth.h[0])(fits)
        np.testing.assert_allclose(
            hs[:2], [oracle.select_mlcv_bandwidth(x) for x in batch[:2]], rtol=2e-3
        )

    @pytest.mark.parametrize("mode", [jax.jacfwd, jax.grad], ids=["forward", "reverse"])
    @pytest.mark.slow_cases("forward")
    def test_derivative_of_the_optimum(self, mode, x64):
        def arguments(t):
            return X1 + t[0] * DIRECTIONS[0][:, 0], WEIGHTS + t[1] * DIRECTIONS[2]

        derivatives = jax.jit(mode(lambda t: select_h(*arguments(t))))(np.zeros(2))
        expected = oracle.gradient(
            lambda t: oracle.select_mlcv_bandwidth(*arguments(t)), np.zeros(2), 1e-4
        )
        np.testing.assert_allclose(derivatives, expected, rtol=1e-3)

    @pytest.mark.slow
    def test_hessian_of_the_optimum(self, x64):
        direction = DIRECTIONS[0][:, 0]
        curvature = jax.jit(jax.hessian(lambda t: select_h(X1 + t * direction)))(0.0)
        expected = oracle.hessian(
            lambda t: oracle.select_mlcv_bandwidth(X1 + t * direction), 0.0, 1e-3
        )
        np.testing.assert_allclose(curvature, expected, rtol=1e-2)


class TestTracedBadValues:
    """A zero gradient would read as convergence, so the gradient is NaN as well."""

    evaluate = staticmethod(jax.jit(jax.value_and_grad(loss, argnums=(0, 3))))

    @pytest.mark.parametrize(
        ("argument_index", "invalid_value"),
        [(0, np.nan), (0, np.inf), (2, -1.0), (2, np.nan), (3, 0.0), (3, -1.0)],
        ids=["nan data", "infinite data", "negative weight", "nan weight", "zero h", "negative h"],
    )
    def test_one_bad_entry(self, argument_index, invalid_value):
        arguments = [a.copy() for a in ARGUMENTS]
        arguments[argument_index].flat[0] = invalid_value
        value, (data_gradient, bandwidth_gradient) = self.evaluate(*arguments)
        assert np.isnan(value)
        assert np.isnan(data_gradient).any()
        assert np.isnan(bandwidth_gradient).any()

    def test_all_weights_zero(self):
        value, (_, bandwidth_gradient) = self.evaluate(X2, Q2, np.zeros(N), ARGUMENTS[3])
        assert np.isnan(value)
        assert np.isnan(bandwidth_gradient).any()

    @pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
    def test_covariance_that_is_not_positive_definite(self, kernel):
        def total(matrix):
            return jk.kde(X2, jk.Bandwidth.from_covariance(matrix), kernel=kernel).pdf(Q2).sum()

        value, gradient = jax.jit(jax.value_and_grad(total))(np.array([[1.0, 2.0], [2.0, 1.0]]))
        assert np.isnan(value)
        assert np.isnan(gradient).any()

    def test_shapes_still_raise(self):
        with pytest.raises(ValueError, match="weight"):
            jax.jit(loss)(X2, Q2, WEIGHTS[1:], 1.0)


class TestPickle:
    @pytest.mark.parametrize("kernel", ["gaussian", ["gaussian", "uniform"]], ids=str)
    def test_model(self, kernel):
        model = jk.kde(X2, jk.Bandwidth.from_scale(SCALE), kernel=kernel, weights=WEIGHTS)
        copy = pickle.loads(pickle.dumps(model))
        assert jax.tree.structure(copy) == jax.tree.structure(model)
        np.testing.assert_array_equal(copy.logpdf(Q2), model.logpdf(Q2))

    def test_model_with_a_user_kernel(self):
        model = jk.kde(X1, 0.5, kernel=jk.kernels.custom(log_profile=log_laplace))
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).pdf(Q1), model.pdf(Q1))

    def test_timestamps_keep_their_resolution(self):
        model = pickle.loads(pickle.dumps(jk.kde(1.7e9 + X1, 0.5)))
        FLOAT32.assert_close(model.logpdf(1.7e9 + Q1), oracle.logpdf(X1, Q1, 0.5))

    def test_selection(self):
        fit = jk.select_bandwidth(jk.kde(X2))
        jax.tree.map(np.testing.assert_array_equal, pickle.loads(pickle.dumps(fit)), fit)


class TestCompilations:
    def test_new_values_compile_nothing(self):
        def run_workload(x, w, h):
            model = jk.kde(x, h, weights=w)
            model.pdf(x[:6]), model.logpdf(x[:6]), model.loo_logpdf(), jk.criteria.mlcv(model)
            jk.scan_bandwidth(model, [h, 2 * h])
            jk.kde(x, "mlcv", weights=w)

        run_workload(X2, WEIGHTS, 0.5)
        with record_compilations() as compiled:
            run_workload(3 * draw_sample(N, 2, seed=6) + 10, WEIGHTS[::-1], 0.9)
        assert compiled == []

    def test_models_share_one_trace(self):
        traces = []

        @jax.jit
        def density(model):
            traces.append(None)
            return model.pdf(Q1)

        for seed in range(3):
            density(jk.kde(draw_sample(N, 1, seed) + seed, 0.5 + seed, kernel="biweight"))
        assert len(traces) == 1

    def test_groups_of_many_sizes_share_compilations(self):
        with record_compilations() as compiled:
            for n in range(200, 240):
                jk.kde(draw_sample(n, 1)).logpdf(Q1)
        assert len(compiled) < 20
