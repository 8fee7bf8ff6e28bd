"""The default engine under `jit`, beside the exact engine and beside the eager call."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import jax
import numpy as np

import jaxkde as jk
from benchmarks import large_reference, reference
from benchmarks.harness import Implementation, Job, Result, RunConfig, SpeedRow, Task

KINDS = ("mixture", "heavy", "cauchy", "flights")
# The exact engine is timed on this many queries, and its time is scaled to all of them.
EXACT_QUERIES = 4096
CHECKED_QUERIES = 32


def make_implementation(name: str, function: Callable) -> Implementation:
    return Implementation(name, "jaxkde", lambda *args: jax.device_get(function(*args)), True)


def compute_robust_widths(data: np.ndarray) -> np.ndarray:
    n, d = data.shape
    return np.ptp(np.percentile(data, [25, 75], axis=0), axis=0) / 1.349 * n ** (-1 / (d + 4))


def time_exact_engine(function: Callable, data: np.ndarray, h: np.ndarray) -> Result:
    """Time `function(h, data, queries)` on some of the rows, and scale the time to all."""
    task = Task((h, data, data[:EXACT_QUERIES]), lambda _: 0.0, tolerance=0.0)
    result = task.measure(make_implementation("exact engine, extrapolated", jax.jit(function)))
    return replace(result, value=result.value * len(data) / EXACT_QUERIES)


def compute_exact_logpdf(h, data, queries):
    return jk.kde(data, h, engine="exact").logpdf(queries)


def measure_step(run: RunConfig, *, n: int, target: float) -> Iterator[SpeedRow]:
    """One value and gradient of `mlcv`, with the data as an argument."""
    data = np.float32(run.draw(n, 2))
    h = np.float32(compute_robust_widths(data))
    expected = large_reference.compute_mlcv_gradient(np.float64(data), np.float64(h))

    def compute_error(output):
        """In multiples of the tolerance: 2% in norm, or 1e-3 per unit of log h."""
        return np.linalg.norm(output[1] * h - expected) / max(0.02 * np.linalg.norm(expected), 1e-3)

    step = jax.jit(jax.value_and_grad(lambda h, data: jk.criteria.mlcv(jk.kde(data, h))))
    result = Task((h, data), compute_error, 1.0).measure(make_implementation("jaxkde", step))
    exact_step = jax.value_and_grad(lambda *args: compute_exact_logpdf(*args).mean())
    yield SpeedRow(f"n = {n:,}, d = 2", result, [time_exact_engine(exact_step, data, h)], target)


def measure_many_columns(run: RunConfig, *, n: int, d: int) -> Iterator[SpeedRow]:
    """`logpdf` at every row, where no grid applies."""
    data = np.float32(run.draw(n, d))
    h = np.float32(compute_robust_widths(data) / 2)
    checked = np.float64(data[:CHECKED_QUERIES])
    expected = reference.logpdf(np.float64(data), checked, np.diag(np.float64(h)))
    task = Task(
        (h, data),
        lambda output: reference.compute_scaled_log_error(output[:CHECKED_QUERIES], expected),
        tolerance=1e-3,
    )
    # A call takes far longer than its compilation, so the first one is timed.
    call = make_implementation("jaxkde", lambda h, data: jk.kde(data, h).logpdf(data))
    result = task.measure(replace(call, needs_warmup=False))
    exact = time_exact_engine(compute_exact_logpdf, data, h)
    yield SpeedRow(f"n = {n:,}, d = {d}", result, [exact], target=2)


def select_widths(data):
    return jk.kde(data, "mlcv").bandwidth.h


def evaluate_grid(data, h):
    return jk.kde(data, h).grid(1024 if data.shape[1] == 1 else 256)[1]


def select_local_linear(x, y):
    return jk.regression(x, y, "lscv", degree=1).bandwidth.h


def measure_against_eager(run: RunConfig, *, name: str, n: int, d: int) -> Iterator[SpeedRow]:
    """The same call with and without `jit`. The eager call's own job checks its answer."""
    data = np.float32(run.draw(n, d))
    noise = np.random.default_rng(run.seed).normal(0, 0.5, n)
    widths = compute_robust_widths(data)
    function, args, tolerance = {
        "mlcv": (select_widths, (data,), 0.02),
        "grid": (evaluate_grid, (data, np.float32(widths)), 2e-3),
        "local-linear": (
            select_local_linear,
            (data, np.float32(np.sin(data[:, 0] / (5 * widths[0])) + noise)),
            0.02,
        ),
    }[name]
    expected = np.asarray(function(*args))
    task = Task(args, lambda output: abs(output - expected).max() / expected.max(), tolerance)
    eager = task.measure(make_implementation("eager", function))
    result = task.measure(make_implementation("jaxkde", jax.jit(function)))
    yield SpeedRow(f"n = {n:,}, d = {d}", result, [eager], target=0.5)


SIZES = {"small": 60_000, "million": 10**6}
JOBS = {
    "jit-step-small": Job(partial(measure_step, n=10**5, target=20), kinds=KINDS),
    "jit-step-million": Job(partial(measure_step, n=10**6, target=500), kinds=KINDS),
    **{
        f"jit-{name}-{d}d-{size}": Job(
            partial(measure_against_eager, name=name, n=n, d=d), kinds=KINDS
        )
        for name, d in [("mlcv", 1), ("mlcv", 2), ("grid", 1), ("grid", 2), ("local-linear", 1)]
        for size, n in SIZES.items()
    },
    **{f"tree-{d}d": Job(partial(measure_many_columns, n=10**6, d=d), False) for d in (4, 6)},
}
