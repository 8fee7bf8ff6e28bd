"""Drawing from a density estimate."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks import jaxkde_calls, peers, reference
from benchmarks.harness import Job, RunConfig, SpeedRow, Task


def measure_sampling(run: RunConfig, *, n: int, target: float) -> Iterator[SpeedRow]:
    """Fit n rows and draw n points, with a kernel wide enough for the check to see it."""
    for d in (1, 2):
        data = run.draw(n, d)
        covariance = np.atleast_2d(np.cov(data.T)) / 4
        # Weights that ignore the data would leave the density as it is.
        for weights in (None, 1.1 + np.tanh(data[:, 0] - np.median(data[:, 0]))):
            error = partial(
                reference.compute_cdf_distance, data=data, weights=weights, covariance=covariance
            )
            task = Task((data, weights, covariance, n), error, tolerance=2.5 / np.sqrt(n))
            yield SpeedRow(
                f"n = {n:,}, d = {d}" + ("" if weights is None else ", weighted"),
                task.measure(jaxkde_calls.SAMPLE),
                run.measure_peers(task, [peers.SCIPY_SAMPLE]),
                target,
            )


JOBS = {"sample": Job(partial(measure_sampling, n=1_000_000, target=2), runs_per_kind=False)}
