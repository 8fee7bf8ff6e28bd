"""Shared samples, tolerances and instrumentation.

Each new shape costs a compilation, so tests use the samples here unless the shape is the point.
"""

import contextlib
import dataclasses
from dataclasses import dataclass

import jax
import numpy as np
import pytest

from jaxkde._estimators.wrapping import get_estimator, make_model

KERNELS = ("gaussian", "epanechnikov", "biweight", "triweight", "uniform")
RULES = ("normal", "robust", "silverman", "scott")
SELECTORS = ("auto", *RULES, "plugin", "mlcv")
SELECTORS += tuple(pytest.param(name, marks=pytest.mark.slow) for name in ("lscv", "scv"))

may_not_converge = pytest.mark.filterwarnings("ignore::jaxkde.ConvergenceWarning")


@dataclass(frozen=True)
class Precision:
    x64: bool
    dtype: type

    def pick(self, float32, float64):
        """Return whichever of two tolerances applies."""
        return float64 if self.x64 else float32

    def assert_close(self, actual, desired):
        """Compare log densities, or other numbers of order one, to rounding error."""
        tolerance = self.pick(5e-5, 1e-10)
        np.testing.assert_allclose(actual, desired, rtol=tolerance, atol=tolerance)


FLOAT32 = Precision(x64=False, dtype=np.float32)
FLOAT64 = Precision(x64=True, dtype=np.float64)


def make_read_only(values):
    """Return a read-only float64 array that float32 holds exactly."""
    array = np.asarray(values, np.float32).astype(np.float64)
    array.flags.writeable = False
    return array


def draw_sample(n, d, seed=0):
    """Draw two overlapping clusters with correlated columns; the shape is (n,) when d is 1."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, d)) @ np.triu(np.ones((d, d))) + 3.0 * (rng.random((n, 1)) < 0.4)
    return make_read_only(x[:, 0] if d == 1 else x)


N = 60
X1, X2 = draw_sample(N, 1), draw_sample(N, 2)
Q1, Q2 = draw_sample(6, 1, seed=1), draw_sample(6, 2, seed=1)
WEIGHTS = make_read_only(np.random.default_rng(2).uniform(0.2, 2.0, N))
SCALE = make_read_only([[1.5, 0.5], [0.5, 2.0]])


def assert_same_bandwidth(actual, desired, rtol):
    """Assert that two kernel covariances give the same width along every direction."""
    inverse = np.linalg.inv(np.linalg.cholesky(np.atleast_2d(np.asarray(desired, float))))
    ratios = np.sqrt(np.linalg.eigvalsh(inverse @ np.asarray(actual, float) @ inverse.T))
    np.testing.assert_allclose(ratios, 1.0, rtol=rtol)


def replace_fields(model, **fields):
    """Return the model with other values for fields of its internal estimator, such as `engine`."""
    return make_model(dataclasses.replace(get_estimator(model), **fields))


def assert_finite(tree):
    for leaf in jax.tree.leaves(tree):
        assert np.isfinite(leaf).all(), leaf


@contextlib.contextmanager
def record_compilations():
    """Yield a list that gains the name of each function that XLA compiles inside the block."""
    names = []

    def record(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record)


def measure_temp_bytes(function, *shapes):
    """Compile a function of float32 arrays, without running it, and return its temporary bytes."""
    arguments = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes
