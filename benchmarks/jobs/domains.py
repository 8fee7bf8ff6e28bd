"""Mixed columns, bounds and periods."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy import interpolate, stats

import jaxkde as jk
from benchmarks import peers
from benchmarks.harness import (
    Implementation,
    Job,
    LimitRow,
    Result,
    RunConfig,
    SpeedRow,
    Task,
    time_warm,
)

WAGES = Path(__file__).parents[2] / "tests" / "data" / "wage1.csv"
MASSES = (0.68, 0.95)


def _select_mixed(frame):
    return np.asarray(jk.kde(frame, "mlcv").bandwidth.h)


def measure_mixed(run: RunConfig, *, target: float) -> Iterator[SpeedRow]:
    """The libraries' ordinal kernels differ, so the wage's width is compared with R's np to 15%."""
    import pandas as pd

    frame = pd.read_csv(WAGES)[["lwage", "region", "numdep"]]
    frame = frame.astype({"region": "category", "numdep": pd.CategoricalDtype(ordered=True)})
    task = Task((frame,), lambda h: abs(np.log(h[0] / 0.21484)), tolerance=0.15)
    jaxkde_result = task.measure(
        Implementation("jaxkde", "jaxkde", _select_mixed, needs_warmup=True)
    )
    codes = replace(task, args=(frame.astype(float).to_numpy(),))
    peer_result = run.measure_peers(codes, peers.SELECT_MIXED)
    yield SpeedRow("wage1: a number and two categories", jaxkde_result, peer_result, target)


def _fit_grid(selector, options, x):
    axes, values = jk.kde(x, selector, **options).grid(1024)
    return np.asarray(axes[0]), np.asarray(values)


def measure_overhead(run: RunConfig, *, n: int, target: float) -> Iterator[LimitRow]:
    """A selection and a grid, over the same without the bounds or the period."""
    rng = np.random.default_rng(run.seed)
    cases = {
        "bounded": (stats.truncnorm(-1, np.inf), {"bounds": (-1, None)}),
        "periodic": (stats.vonmises(1.5), {"periods": (-np.pi, np.pi)}),
    }
    for name, (truth, options) in cases.items():
        x = truth.rvs(n, random_state=rng)
        for selector in ("auto", "mlcv"):
            (unbounded_seconds, _), (seconds, (axis, values)) = (
                time_warm(
                    Implementation("jaxkde", "jaxkde", partial(_fit_grid, selector, given), True),
                    (x,),
                )
                for given in ({}, options)
            )
            result = Result(
                "jaxkde", seconds / unbounded_seconds, abs(values - truth.pdf(axis)).max(), 0.02
            )
            yield LimitRow(
                f"n = {n:,}, {name}, {selector}: {1000 * seconds:.0f} ms", result, "× plain", target
            )


def _compute_contours(x, weights):
    model = jk.kde(x, weights=weights, bounds=[(0, None), None])
    axes, values = model.grid(256)
    return [np.asarray(axis) for axis in axes], np.asarray(values), np.asarray(model.level(MASSES))


def _getdist_contours(x, weights):
    from getdist import MCSamples

    chain = MCSamples(samples=x, weights=weights, names=["a", "b"], ranges={"a": (0, None)})
    density = chain.get2DDensity("a", "b")
    return [density.x, density.y], density.P.T, density.getContourLevels(MASSES)


def measure_contours(run: RunConfig, *, n: int) -> Iterator[SpeedRow]:
    """The error is how far the mass that new draws put inside a contour is from 68% or 95%."""
    rng, covariance = np.random.default_rng(run.seed), np.array([[1, 0.6], [0.6, 1]])

    def draw(count, covariance_factor):
        x = rng.multivariate_normal([0.3, 0], covariance_factor * covariance, 2 * count)
        return x[x[:, 0] > 0][:count]

    def error(output):
        axes, values, levels = output
        heights = interpolate.interpn(axes, values, held_out, bounds_error=False, fill_value=0)
        return abs((heights[:, None] >= levels).mean(axis=0) - MASSES).max()

    x, held_out = draw(n, 1.5), draw(400_000, 1)
    task = Task((x, stats.multivariate_normal([0.3, 0], 3 * covariance).pdf(x)), error, 0.01)
    jaxkde_result = task.measure(
        Implementation("jaxkde", "jaxkde", _compute_contours, needs_warmup=True)
    )
    peer_entries = run.measure_peers(
        task, [Implementation("getdist", "getdist", _getdist_contours)]
    )
    yield SpeedRow(f"n = {n:,}, d = 2, bounded and weighted", jaxkde_result, peer_entries, 1)


JOBS = {
    "mixed-mlcv": Job(partial(measure_mixed, target=10), runs_per_kind=False),
    "domain-overhead": Job(partial(measure_overhead, n=10**6, target=3), runs_per_kind=False),
    "contours": Job(partial(measure_contours, n=20_000), runs_per_kind=False),
}
