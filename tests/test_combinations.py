"""Random combinations of features agree with a dense float64 sum, or raise a clear error."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxkde as jk
from jaxkde._estimators.wrapping import get_estimator
from tests import dense, oracle
from tests.support import KERNELS, N, assert_finite, make_read_only

KINDS = ("line", "line", "line", "dates", "bounded", "periodic", "unordered", "ordered")
LEVELS, PERIOD, SMOOTHING, QUERIES = 3, 5.0, 0.2, 12
EPOCH = pd.Timestamp("2024-01-01")


class Case:
    def __init__(self, seed):
        rng = np.random.default_rng(seed)

        def choose(*choices):
            return choices[rng.integers(len(choices))]

        self.kinds = [choose(*KINDS[:-2]), *(choose(*KINDS) for _ in range(choose(0, 1, 1, 2)))]
        d, self.is_unbounded = len(self.kinds), set(self.kinds) <= {"line", "dates"}
        self.kernel = choose("gaussian", choose(*KERNELS), [choose(*KERNELS) for _ in range(d)])
        self.structure = choose("scalar", "diagonal", "full" if d > 1 else "diagonal")
        self.engine = choose("exact", "auto", "grid")
        self.is_regression = choose(False, True) and "bounded" not in self.kinds
        self.transform = choose("eager", "jit", "vmap", "grad")
        weights = make_read_only(rng.lognormal(size=N))
        self.weights = choose(None, weights, weights * (rng.random(N) < 0.8))

        self.is_categorical = np.isin(self.kinds, ["unordered", "ordered"])
        rows = np.where(self.is_categorical, rng.integers(LEVELS, size=(N + QUERIES, d)), 0.0)
        rows += ~self.is_categorical * np.round(1024 * rng.gamma(2, 0.5, rows.shape)) / 1024
        self.x, self.queries, self.y = rows[:N], rows[N:], make_read_only(rng.normal(size=N))
        widths = np.full(d, 0.9) if self.structure == "scalar" else rng.uniform(0.7, 1.4, d)
        self.scale = np.diag(np.where(self.is_categorical, SMOOTHING, widths))
        self.scale += (self.structure == "full") * 0.1 * (1 - np.eye(d))

    def __repr__(self):
        traits = self.kinds, self.kernel, self.structure, self.engine, self.transform
        return f"{traits}, weighted={self.weights is not None}, regression={self.is_regression}"

    def make_frame(self, rows):
        def column(kind, values):
            if kind == "dates":
                return EPOCH + pd.to_timedelta(values, "s")
            if kind in ("unordered", "ordered"):
                return pd.Categorical.from_codes(values.astype(int), list("abc"), kind == "ordered")
            return values

        return pd.DataFrame(
            {f"c{k}": column(kind, rows[:, k]) for k, kind in enumerate(self.kinds)}
        )

    def make_model(self, factor):
        def map_columns_of_kind(kind, value):
            return {
                f"c{k}": value for k, column_kind in enumerate(self.kinds) if column_kind == kind
            } or None

        bandwidth = factor * np.diag(self.scale)
        if self.structure == "full":
            bandwidth = jk.Bandwidth.from_scale(factor * self.scale)
        elif self.structure == "scalar" and not self.is_categorical.any():
            bandwidth = bandwidth[0]
        factory = functools.partial(jk.kde, bounds=map_columns_of_kind("bounded", (0, None)))
        if self.is_regression:
            factory = functools.partial(jk.regression, y=self.y)
        return factory(
            self.make_frame(self.x),
            bandwidth=bandwidth,
            kernel=self.kernel,
            weights=self.weights,
            periods=map_columns_of_kind("periodic", PERIOD),
            engine=self.engine,
        )

    def compute_actual(self, factor):
        """The estimate at the queries, and then at each row without that row."""
        model, queries = self.make_model(factor), self.make_frame(self.queries)
        if self.is_regression:
            return jnp.concatenate([model.predict(queries), model.loo_predict()])
        return jnp.concatenate([model.pdf(queries), jnp.exp(model.loo_logpdf())])

    def compute_kernel_matrix(self, factor):
        """The kernel between each query or row and each row, and each row's mass within bounds."""
        targets, scale = np.concatenate([self.queries, self.x]), factor * self.scale
        if self.is_unbounded:
            return np.exp(
                oracle.compute_log_kernel_matrix(self.x, targets, scale, self.kernel)
            ), np.ones(N)
        pairs, masses = 1.0, np.ones(N)
        for k, kind in enumerate(self.kinds):
            query_column, sources, h = targets[:, k], self.x[:, k], scale[k, k]
            kernel = self.kernel if isinstance(self.kernel, str) else self.kernel[k]
            if self.is_categorical[k]:
                pairs *= getattr(dense, f"compute_{kind}_kernel")(
                    query_column.astype(int), sources.astype(int), h, LEVELS
                )
                continue
            column = dense.compute_continuous_kernel(
                query_column, sources, h, kernel, PERIOD if kind == "periodic" else None
            )
            if kind == "bounded":  # The boundary gradient is tested separately.
                gradient = np.asarray(
                    get_estimator(self.make_model(1.0)).domain.get_axis(k).log_density_gradients[0],
                    float,
                )[:N]
                ghost_points = -sources * np.exp(np.tanh(gradient * sources))
                column += dense.compute_continuous_kernel(query_column, ghost_points, h, kernel)
                masses *= oracle.cdf([0], sources, h, kernel) + oracle.cdf(
                    [0], ghost_points, h, kernel
                )
            pairs *= column
        return pairs, masses

    def compute_expected(self, factor):
        pairs, masses = self.compute_kernel_matrix(factor)
        weights = np.ones(N) if self.weights is None else self.weights
        weights = np.concatenate([np.ones((QUERIES, N)), 1 - np.eye(N)]) * weights
        if not self.is_regression:
            return (pairs * weights).sum(1) / (weights @ masses)
        with np.errstate(invalid="ignore"):
            return (pairs * weights) @ self.y / (pairs * weights).sum(1)


@pytest.mark.parametrize("seed", range(12))
def test_random_combination_matches_dense_sum(seed):
    case = Case(seed)
    print(case)
    if case.structure == "full" and not case.is_unbounded:
        with pytest.raises(ValueError, match="diagonal"):
            case.make_model(1.0)
        return
    factors, expected = jnp.array([1.0, 1.25]), case.compute_expected(1.0)
    valid_mask = np.r_[np.ones(QUERIES), np.ones(N) if case.weights is None else case.weights] > 0
    tolerance = 2e-3 if case.engine == "grid" else 1e-4
    absolute_tolerance = tolerance if case.is_regression else 1e-7

    if case.transform == "grad":
        loss_weights = np.where(valid_mask & np.isfinite(expected), 1 / N, 0)

        def total(values):
            return loss_weights @ jnp.where(loss_weights > 0, values, 0)

        value, gradient = jax.jit(jax.value_and_grad(lambda t: total(case.compute_actual(t))))(1.0)
        assert_finite(gradient)
        assert_allclose(value, total(expected), rtol=tolerance, atol=absolute_tolerance)
        if "uniform" not in case.kernel:
            expected_gradient = oracle.compute_directional_derivative(
                lambda t: loss_weights @ np.nan_to_num(case.compute_expected(t)), 1.0, 1.0
            )
            assert_allclose(gradient, expected_gradient, rtol=20 * tolerance, atol=tolerance)
        return
    if case.transform == "vmap":
        actual, expected = (
            jax.jit(jax.vmap(case.compute_actual))(factors)[1],
            case.compute_expected(1.25),
        )
    else:
        actual = (jax.jit(case.compute_actual) if case.transform == "jit" else case.compute_actual)(
            1.0
        )
    assert_allclose(
        np.asarray(actual)[valid_mask],
        expected[valid_mask],
        rtol=tolerance,
        atol=absolute_tolerance,
    )
