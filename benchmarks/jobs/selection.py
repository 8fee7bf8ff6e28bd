"""Choosing a bandwidth by likelihood cross-validation."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from benchmarks import jaxkde_calls, peers, reference
from benchmarks.harness import (
    Implementation,
    Job,
    RunConfig,
    SpeedRow,
    Task,
    Timer,
    time_cold,
    time_warm,
)


def measure_diagonal_selection(
    run: RunConfig,
    *,
    n: int,
    d: int,
    target: float,
    peer_entries: Sequence[Implementation] = (peers.KERNELJAX_SELECT, peers.KERNELSMOOTH_SELECT),
    timer: Timer = time_warm,
) -> Iterator[SpeedRow]:
    """Select one bandwidth per column, each to within 1% of the optimum."""
    data = run.draw(n, d)
    task = Task((data,), partial(reference.compute_mlcv_newton_step, data), tolerance=0.01)
    yield SpeedRow(
        f"n = {n:,}, d = {d}, diagonal",
        task.measure(jaxkde_calls.SELECT_DIAGONAL, timer),
        run.measure_peers(task, peer_entries, timer),
        target,
    )


def measure_scan(
    run: RunConfig, *, n: int, count: int, exact: float, auto: float
) -> Iterator[SpeedRow]:
    """Evaluate the criterion from a quarter to four times Silverman's bandwidth."""
    data = run.draw(n, 1)
    spread = min(data.std(), np.ptp(np.percentile(data, [25, 75])) / 1.349)
    bandwidths = 0.9 * spread * n**-0.2 * np.geomspace(0.25, 4, count)
    checked = [0, count // 2, count - 1]
    expected = np.array([reference.mlcv(data, h * np.eye(1)) for h in bandwidths[checked]])
    task = Task(
        (data[:, 0], bandwidths),
        lambda values: reference.compute_relative_error(values[checked], expected),
        tolerance=1e-4,
    )
    detail, peer_entries = (
        f"n = {n:,}, {count} bandwidths",
        run.measure_peers(task, [peers.KERN_SCAN]),
    )
    yield SpeedRow(f"{detail}, exact", task.measure(jaxkde_calls.SCAN), peer_entries, exact)
    binned_task = Task(
        task.args,
        lambda values: reference.compute_scaled_log_error(values[checked], expected),
        tolerance=1e-3,
    )
    yield SpeedRow(
        f"{detail}, auto", binned_task.measure(jaxkde_calls.SCAN_AUTO), peer_entries, auto
    )


JOBS = {
    "mlcv-2d": Job(partial(measure_diagonal_selection, n=5_000, d=2, target=15)),
    "mlcv-8d": Job(partial(measure_diagonal_selection, n=4_000, d=8, target=15)),
    "scan": Job(partial(measure_scan, n=10_000, count=64, exact=15, auto=600)),
    "first-call": Job(
        partial(
            measure_diagonal_selection,
            n=2_000,
            d=2,
            target=2,
            peer_entries=[peers.KERNELJAX_SELECT],
            timer=time_cold,
        ),
        runs_per_kind=False,
    ),
}
