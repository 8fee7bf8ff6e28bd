"""Memory and compilation as the work grows, each measured in a process of its own."""

import re
import resource
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import jax
import numpy as np

import jaxkde as jk
from benchmarks import reference
from benchmarks.harness import Job, LimitRow, Result, RunConfig, run_in_subprocess

MEMORY_LIMIT_MB = 1_000
CHECKED_QUERIES = 64
COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


def measure_gradient_memory(run: RunConfig, *, n: int, variable: str) -> Iterator[LimitRow]:
    """Differentiate a weighted total of `n` log densities by the bandwidth or by the data.

    Only a few queries have any weight, so that NumPy can check the gradient. The compiler cannot
    see that, and does the whole sum.
    """
    data, queries = np.split(run.draw(2 * n, 2), 2)
    h = data.std(axis=0) * n ** (-1 / 6)
    weights = np.zeros(n)
    weights[:: n // CHECKED_QUERIES] = 1
    expected = reference.compute_logpdf_gradients(data, queries[weights > 0], h)[variable]
    peak, gradient = run_in_subprocess(
        _measure_peak_memory, _compute_gradient, variable, h, data, queries, weights
    )
    error = np.abs(gradient - expected).max() / np.abs(expected).max()
    result = Result("jaxkde", peak, error, tolerance=1e-3)
    yield LimitRow(f"n = m = {n:,}, d = 2", result, "MB", MEMORY_LIMIT_MB)


def measure_scan_memory(run: RunConfig, *, side: int, rows: int, count: int) -> Iterator[LimitRow]:
    """Scan the likelihood criterion of `side`² distant copies of one sample.

    The copies do not overlap, so the criterion follows from that of one copy.
    """
    sample = run.draw(rows, 2)
    bandwidths = np.geomspace(0.2, 1, count)
    spacing = 2 * np.ptp(sample) + 10 * bandwidths.max()
    shifts = spacing * np.indices((side, side)).reshape(2, -1).T
    data = (shifts[:, None] + sample).reshape(-1, 2)
    expected = np.array([reference.mlcv(sample, h * np.eye(2)) for h in bandwidths])
    expected += np.log((len(data) - 1) / (rows - 1))
    peak, values = run_in_subprocess(_measure_peak_memory, _scan_bandwidths, data, bandwidths)
    result = Result(
        "jaxkde", peak, reference.compute_relative_error(values, expected), tolerance=1e-4
    )
    yield LimitRow(f"n = {len(data):,}, d = 2, {count} bandwidths", result, "MB", MEMORY_LIMIT_MB)


def count_compiled_sizes(
    run: RunConfig, *, count: int, low: int, high: int, target: int
) -> Iterator[LimitRow]:
    """Select and evaluate on many small samples, counting those that compile anything."""
    sizes = np.random.default_rng(run.seed).integers(low, high, count, endpoint=True)
    groups = [run.draw(size, 2) for size in sizes]
    compiled, fits = run_in_subprocess(_fit_each, groups)
    checked = slice(CHECKED_QUERIES)
    errors = [
        reference.compute_relative_error(
            values[checked], reference.logpdf(data, data[checked], scale)
        )
        for data, (scale, values) in zip(groups, fits, strict=True)
    ]
    result = Result("jaxkde", compiled, np.max(errors), tolerance=1e-4)
    yield LimitRow(f"{count} samples of {low:,} to {high:,} rows", result, "sizes", target)


def _compute_gradient(variable, h, data, queries, weights):
    def total(h, data, queries, weights):
        return (weights * jk.kde(data, h, engine="exact").logpdf(queries)).sum()

    gradient = jax.jit(jax.grad(total, argnums=["bandwidth", "data"].index(variable)))
    return gradient(h, data, queries, weights)


def _scan_bandwidths(data, bandwidths):
    return jk.scan_bandwidth(jk.kde(data, engine="exact"), bandwidths, "mlcv")


def _measure_peak_memory(function: Callable[..., jax.Array], *args) -> tuple[float, np.ndarray]:
    """Return the process's peak resident memory in MB after a call, and the call's answer."""
    output = np.asarray(function(*args))
    # On Linux getrusage's peak starts at the parent's. On macOS it is the child's own, in bytes.
    status = Path("/proc/self/status")
    if status.exists():
        return int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) * 1024 / 1e6, output
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, output


def _fit_each(groups):
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, _, **__: events.append(name))
    compiled, fits = 0, []
    for data in groups:
        events.clear()
        model = jk.kde(data, "mlcv")
        fits.append((np.asarray(model.bandwidth.scale, np.float64), np.asarray(model.logpdf(data))))
        compiled += COMPILE_EVENT in events
    if not compiled:
        raise RuntimeError(f"JAX no longer reports {COMPILE_EVENT}, so nothing was counted")
    return compiled, fits


JOBS = {
    name: Job(run, runs_per_kind=False)
    for name, run in {
        "memory-bandwidth-gradient": partial(
            measure_gradient_memory, n=100_000, variable="bandwidth"
        ),
        "memory-data-gradient": partial(measure_gradient_memory, n=100_000, variable="data"),
        "memory-scan": partial(measure_scan_memory, side=10, rows=1_000, count=8),
        "compiled-sizes": partial(count_compiled_sizes, count=100, low=500, high=1_000, target=4),
    }.items()
}
