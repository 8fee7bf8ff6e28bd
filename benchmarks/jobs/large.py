"""A million rows with `engine="auto"`, each result checked against that engine's tolerance.

The mixture is timed against the peers, and every other sample against the mixture.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import jax.numpy as jnp
import numpy as np

from benchmarks import jaxkde_calls, large_reference, peers, reference, samples
from benchmarks.harness import Implementation, Job, LimitRow, Result, Row, RunConfig, SpeedRow, Task

ROWS = 1_000_000
HARD_SLOWDOWN = 5
TENFOLD_SLOWDOWN = 12
GRID_SIZES = {1: 1_024, 2: 256}


def make_selection_task(run: RunConfig, n: int, d: int) -> Task:
    """Select a full H to within 1% of an optimum along every direction."""
    data = run.draw(n, d)

    def error(scale):
        distance = large_reference.compute_mlcv_newton_step(data, scale)
        if not np.array_equal(data, data.round()):
            return distance
        # On whole numbers the answer is an optimum above half a unit, or else the default.
        if np.linalg.norm(scale, axis=1).min() < 0.499:
            return np.inf
        ratios = np.linalg.svd(
            np.linalg.solve(jaxkde_calls.select_default_scale(data), scale), compute_uv=False
        )
        return min(distance, abs(np.log(ratios)).max())

    return Task((data,), error, tolerance=0.01)


def make_grid_task(run: RunConfig, n: int, d: int) -> Task:
    """Evaluate on the library's default grid, to within 1e-3 of the peak."""
    data = run.draw(n, d)
    h = _compute_scott_bandwidth(data)
    error = partial(large_reference.compute_grid_error, data[np.argsort(data[:, 0])], h)
    return Task((data, h, GRID_SIZES[d]), error, tolerance=1e-3)


def make_logpdf_task(run: RunConfig, n: int, d: int) -> Task:
    """Evaluate at `n` draws from the estimate, and check the extremes and some others."""
    data = run.draw(n, d)
    h = _compute_scott_bandwidth(data)
    queries = data[::-1] + np.random.default_rng(run.seed).normal(0, h, data.shape)

    def error(values):
        order = np.argsort(values)
        ranks = np.geomspace(1, n, 32).astype(int) - 1
        checked = np.r_[order[ranks], order[-4:], queries.argmin(0), queries.argmax(0), :12]
        expected = reference.logpdf(data, queries[checked], h * np.eye(d))
        return reference.compute_scaled_log_error(values[checked], expected)

    return Task((data, queries, h), error, tolerance=1e-3)


def _compute_scott_bandwidth(data: np.ndarray) -> float:
    """Scott's rule from the quartiles; one number, as KDEpy takes no more."""
    n, d = data.shape
    spread = np.ptp(np.percentile(data, [25, 75], axis=0), axis=0).min() / 1.349
    return float(spread * n ** (-1 / (d + 4)))


@dataclass(frozen=True)
class Case:
    """A jaxkde task, parametrized by row count and sample kind."""

    detail: str
    d: int
    make_task: Callable[[RunConfig, int, int], Task]
    implementation: Implementation

    def task(self, run: RunConfig, n: int = ROWS) -> Task:
        return self.make_task(run, n, self.d)


@functools.cache
def _measure(case: Case, run: RunConfig, n: int) -> Result:
    return case.task(run, n).measure(case.implementation)


def _make_ratio_row(detail: str, result: Result, base: Result, target: float) -> LimitRow:
    detail += f": {1000 * result.value:,.1f} ms against {1000 * base.value:,.1f} ms"
    return LimitRow(detail, replace(result, value=result.value / base.value), "times", target)


def measure_sample_kind(
    run: RunConfig, *, case: Case, measure_mixture: Callable[[RunConfig, Case], Iterator[Row]]
) -> Iterator[Row]:
    if run.kind == "mixture":
        yield from measure_mixture(run, case)
        return
    n = len(samples.load_flights()) if run.kind == "raw-flights" else ROWS
    result, mixture_result = _measure(case, run, n), _measure(case, replace(run, kind="mixture"), n)
    yield _make_ratio_row(f"n = {n:,}, {case.detail}", result, mixture_result, HARD_SLOWDOWN)


def measure_selection(
    run: RunConfig, case: Case, *, peer: Implementation, target: float
) -> Iterator[SpeedRow]:
    # Neither peer looks for this optimum, so any positive answer of theirs passes.
    unchecked = replace(case.task(run), error=lambda h: 0.0 if np.ravel(h)[0] > 0 else np.inf)
    result = _measure(case, run, ROWS)
    yield SpeedRow(
        f"n = {ROWS:,}, {case.detail}", result, run.measure_peers(unchecked, [peer]), target
    )


def measure_grid(
    run: RunConfig, case: Case, *, from_numpy: float, from_jax: float
) -> Iterator[SpeedRow]:
    """KDEpy always starts from NumPy, and KDExpress from a JAX array and ready-made axes."""
    task, detail = case.task(run), f"n = {ROWS:,}, {case.detail}"
    data, h, size = task.args
    kdepy = run.measure_peers(task, [peers.KDEPY_GRID])
    yield SpeedRow(f"{detail}, from NumPy", _measure(case, run, ROWS), kdepy, from_numpy)

    on_device = jnp.asarray(data[:, 0] if case.d == 1 else data)
    result = replace(task, args=(on_device, h, size)).measure(case.implementation)
    yield SpeedRow(f"{detail}, from JAX", result, kdepy, from_jax)
    axes = [jnp.linspace(column.min() - 4 * h, column.max() + 4 * h, size) for column in data.T]
    express = run.measure_peers(replace(task, args=(on_device, h, axes)), [peers.KDEXPRESS_GRID])
    yield SpeedRow(f"{detail}, from JAX", result, express, target=1)


def measure_logpdf(run: RunConfig, case: Case) -> Iterator[SpeedRow]:
    """No peer keeps an accuracy in the tails at this size."""
    yield SpeedRow(f"n = {ROWS:,}, {case.detail}", _measure(case, run, ROWS), [], target=1)


def measure_growth(run: RunConfig, *, case: Case) -> Iterator[LimitRow]:
    large, small = _measure(case, run, 10 * ROWS), _measure(case, run, ROWS)
    yield _make_ratio_row(f"n = {10 * ROWS:,}, {case.detail}", large, small, TENFOLD_SLOWDOWN)


CASES = {
    "mlcv-1d": (
        Case("d = 1", 1, make_selection_task, jaxkde_calls.SELECT_AUTO),
        partial(measure_selection, peer=peers.FASTLPR_SELECT, target=100),
    ),
    "mlcv-2d": (
        Case("d = 2, full H", 2, make_selection_task, jaxkde_calls.SELECT_AUTO),
        partial(measure_selection, peer=peers.KS_HLSCV, target=20),
    ),
    "grid-1d": (
        Case("1,024 nodes", 1, make_grid_task, jaxkde_calls.GRID),
        partial(measure_grid, from_numpy=1.5, from_jax=2),
    ),
    "grid-2d": (
        Case("256² nodes", 2, make_grid_task, jaxkde_calls.GRID),
        partial(measure_grid, from_numpy=8, from_jax=8),
    ),
    "logpdf-1d": (
        Case("as many queries, d = 1", 1, make_logpdf_task, jaxkde_calls.LOGPDF_AUTO),
        measure_logpdf,
    ),
    "logpdf-2d": (
        Case("as many queries, d = 2", 2, make_logpdf_task, jaxkde_calls.LOGPDF_AUTO),
        measure_logpdf,
    ),
}

JOBS = {
    f"million-{name}": Job(
        partial(measure_sample_kind, case=case, measure_mixture=rows), kinds=samples.LARGE_KINDS
    )
    for name, (case, rows) in CASES.items()
} | {
    f"tenfold-{name}": Job(partial(measure_growth, case=CASES[name][0]), runs_per_kind=False)
    for name in ("grid-1d", "grid-2d", "mlcv-1d")
}
