"""Evaluating a density at a given bandwidth."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks import jaxkde_calls, peers, reference
from benchmarks.harness import Job, RunConfig, SpeedRow, Task, time_warm_float64

CHECKED_QUERIES = 1_024


def measure_logpdf(run: RunConfig, *, n: int, d: int) -> Iterator[SpeedRow]:
    """Evaluate exactly at `n` new points with Scott's bandwidth, in both precisions."""
    data, queries = np.split(run.draw(2 * n, d), 2)
    factor = n ** (-1 / (d + 4))
    checked = slice(CHECKED_QUERIES)
    expected = reference.logpdf(data, queries[checked], peers.compute_kernel_scale(data, factor))
    single = Task(
        (data, queries, factor),
        lambda values: reference.compute_relative_error(values[checked], expected),
        tolerance=1e-4,
    )
    double = replace(single, tolerance=1e-9)

    result = single.measure(jaxkde_calls.LOGPDF)
    double_peers = run.measure_peers(double, peers.FLOAT64_LOGPDF)
    single_peers = run.measure_peers(single, [peers.KERNELJAX_LOGPDF] if d > 1 else [])
    yield SpeedRow(f"{n:,}², float32", result, single_peers + double_peers, target=8)
    result = double.measure(jaxkde_calls.LOGPDF, time_warm_float64)
    yield SpeedRow(f"{n:,}², float64", result, double_peers, target=4)


JOBS = {f"logpdf-{d}d": Job(partial(measure_logpdf, n=16_384, d=d)) for d in (1, 2, 8)}
