"""Choosing a regression's bandwidth."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import jaxkde as jk
from benchmarks import jaxkde_calls, peers, r_peers, reference
from benchmarks.harness import Implementation, Job, RunConfig, SpeedRow, Task


def measure_selection(run: RunConfig, *, n: int, target: float) -> Iterator[SpeedRow]:
    """Select the bandwidth for a noisy sine wave, to within 1% of an optimum."""
    x = run.draw(n, 1)
    noise = np.random.default_rng(run.seed).normal(0, 0.5, n)
    y = np.sin(3 * x[:, 0] / np.ptp(np.percentile(x, [25, 75]))) + noise
    task = Task((x, y), partial(reference.compute_lscv_newton_step, x, y), tolerance=0.01)
    yield SpeedRow(
        f"n = {n:,}, d = 1",
        task.measure(jaxkde_calls.SELECT_REGRESSION),
        run.measure_peers(task, peers.SELECT_REGRESSION),
        target,
    )


def _select_local_linear(name, x, y):
    return float(jk.regression(x, y, name, degree=1).bandwidth.h[0])


def measure_local_linear(run: RunConfig, *, n: int, name: str, target: float) -> Iterator[SpeedRow]:
    """Both selectors estimate the asymptotic optimum, cross-validation with more noise."""
    rng = np.random.default_rng(run.seed)
    x = rng.uniform(0, 1, n)
    y = np.sin(4 * np.pi * x) + rng.normal(0, 0.5, n)
    best = (0.5**2 / (2 * np.sqrt(np.pi) * n * (4 * np.pi) ** 4 / 2)) ** 0.2
    task = Task((x, y), lambda h: abs(np.log(np.ravel(h)[0] / best)), tolerance=0.4)
    yield SpeedRow(
        f"n = {n:,}, d = 1, degree 1",
        task.measure(
            Implementation(
                "jaxkde", "jaxkde", partial(_select_local_linear, name), needs_warmup=True
            )
        ),
        run.measure_peers(
            task, [r_peers.make_implementation("KernSmooth", "dpill(x, y)", ("x", "y"))]
        ),
        target,
    )


def _predict_local_linear(x, y, h):
    import jaxkde as jk

    return np.asarray(jk.regression(x, y, h, degree=1).predict(np.linspace(x.min(), x.max(), 401)))


def measure_prediction(run: RunConfig, *, n: int) -> Iterator[SpeedRow]:
    """Predict on R's grid of 401 points, and check some of them by weighted least squares."""
    rng, h = np.random.default_rng(run.seed), 0.01
    x = rng.uniform(0, 1, n)
    y = np.sin(4 * np.pi * x) + rng.normal(0, 0.5, n)
    expected = [
        np.polyfit(x - query, y, 1, w=np.exp(-(((x - query) / h) ** 2) / 4))[1]
        for query in np.linspace(x.min(), x.max(), 401)[::80]
    ]
    task = Task((x, y, h), lambda m: abs(np.ravel(m)[::80] - expected).max() / y.std(), 1e-3)
    call = Implementation("jaxkde", "jaxkde", _predict_local_linear, needs_warmup=True)
    peer = r_peers.make_implementation(
        "KernSmooth", "locpoly(x, y, bandwidth = h)$y", ("x", "y", "h")
    )
    yield SpeedRow(f"n = {n:,}, 401 points", task.measure(call), run.measure_peers(task, [peer]), 1)


JOBS = {
    "local-linear-predict": Job(partial(measure_prediction, n=10**6), False),
    "regression-lscv": Job(partial(measure_selection, n=5_000, target=15)),
    "local-linear-lscv": Job(partial(measure_local_linear, n=10**6, name="lscv", target=10), False),
    "local-linear-plugin": Job(
        partial(measure_local_linear, n=10**6, name="plugin", target=1), False
    ),
}
