"""Histograms, from a NumPy array to heights on the host."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import jaxkde as jk
from benchmarks.harness import Implementation, Job, RunConfig, SpeedRow, Task


def _compute_jaxkde_heights(options, data, weights):
    return np.asarray(jk.histogram(data, weights=weights, **options).heights)


def _compute_numpy_heights(options, data, weights):
    # NumPy's rules take no weights, and a count with a range is its fast path.
    if options["bins"] == "fd" and weights is not None:
        options = {"bins": len(np.histogram_bin_edges(data, "fd")) - 1}
    return np.histogram(data, weights=weights, density=True, **options)[0]


def _compute_error(expected, heights):
    return np.abs(heights - expected).max() / expected.max()


def measure_histogram(run: RunConfig, *, n: int) -> Iterator[SpeedRow]:
    data = run.draw(n, 1)[:, 0]
    width = np.ptp(data) / 200.25
    start = data.min() - width / 2
    cases = {
        "100 bins": ({"bins": 100}, {"bins": 100}),
        "by width": ({"width": width}, {"bins": 201, "range": (start, start + 201 * width)}),
        "by rule": ({"width": "iqr"}, {"bins": "fd"}),
    }
    for weights in (None, np.random.default_rng(run.seed).uniform(0.5, 2, n)):
        for name, (jaxkde_options, numpy_options) in cases.items():
            model = jk.histogram(data, weights=weights, **jaxkde_options)
            size = len(model.heights)
            cells = model._bins
            origin, step = (np.asarray(p, float).sum() for p in (cells.origin, cells.step))
            # The 1e-9 offset puts a value on an edge in the upper bin, as decimal arithmetic does.
            index = np.minimum((data - origin) / step + 1e-9, size - 1).astype(int)
            expected = np.bincount(index, weights, size)
            expected = expected / expected.sum() / step
            task = Task((data, weights), partial(_compute_error, expected), tolerance=1e-4)
            result = task.measure(
                Implementation(
                    "jaxkde", "jaxkde", partial(_compute_jaxkde_heights, jaxkde_options), True
                )
            )
            # NumPy is the reference here, and its rule gives different edges.
            peer = Implementation("NumPy", "numpy", partial(_compute_numpy_heights, numpy_options))
            peers = run.measure_peers(Task((data, weights), lambda _: 0.0, 0.0), [peer])
            detail = f"{n:,}, {name}{'' if weights is None else ', weighted'}"
            yield SpeedRow(detail, result, peers, target=1)


JOBS = {"histogram": Job(partial(measure_histogram, n=1_000_000))}
