"""Leave-group-out likelihood under `jit`, beside the exact engine."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

import jaxkde as jk
from benchmarks import reference
from benchmarks.harness import Job, RunConfig, SpeedRow, Task
from benchmarks.jobs.traced import (
    compute_exact_logpdf,
    compute_robust_widths,
    make_implementation,
    time_exact_engine,
)

CHECKED_ROWS = 16


def compute_loo_logpdf(h, data, groups):
    return jk.kde(data, h, groups=groups).loo_logpdf()


def measure_groups(run: RunConfig, *, n: int, targets: dict[int, float]) -> Iterator[SpeedRow]:
    """`targets` maps rows per group to a speed-up. Groups of a few thousand rows cost the most."""
    data = np.float32(run.draw(n, 2))
    h = np.float32(compute_robust_widths(data))
    exact = time_exact_engine(compute_exact_logpdf, data, h)
    implementation = make_implementation("jaxkde", jax.jit(compute_loo_logpdf))
    rows, scale = np.float64(data), np.diag(np.float64(h))
    for group_size, target in targets.items():
        groups = np.arange(n) % (n // group_size)
        expected = np.concatenate(
            [
                reference.logpdf(rows[groups != groups[k]], rows[k : k + 1], scale)
                for k in range(CHECKED_ROWS)
            ]
        )

        def compute_error(output, expected=expected):
            return reference.compute_scaled_log_error(output[:CHECKED_ROWS], expected)

        result = Task((h, data, groups), compute_error, tolerance=1e-3).measure(implementation)
        yield SpeedRow(f"n = {n:,}, {group_size:,} rows per group", result, [exact], target)


JOBS = {
    "groups-small": Job(partial(measure_groups, n=10**5, targets={20: 5, 1000: 2, 20_000: 5})),
    "groups-million": Job(partial(measure_groups, n=10**6, targets={20: 50, 200_000: 50}), False),
}
