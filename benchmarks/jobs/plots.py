"""Plots of a weighted, bounded posterior, from the samples to a rendered figure."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.harness import Implementation, Job, RunConfig, SpeedRow, Task

MASSES = (0.68, 0.95)
# The standard deviation of the proposal, relative to the posterior's.
PROPOSAL_SCALE = 1.2
BOUNDS = {0: (0, None), 3: (None, 0)}


def _draw_posterior(rng: np.random.Generator, n: int, d: int, scale: float):
    """Draw correlated normals, folded at `BOUNDS`, and importance weights that undo `scale`."""
    z = scale * rng.standard_normal((n, d))
    weights = np.exp(-(1 - scale**-2) * (z**2).sum(axis=1) / 2)
    x = z + 0.6 * np.roll(z, 1, axis=1) * (np.arange(d) % 3 > 0)
    x[:, 0] = abs(z[:, 0])
    x[:, 1] = z[:, 1] + 0.8 * x[:, 0]
    x[:, 3:4] = -abs(x[:, 3:4])
    return x, weights


def _render_regions(figure, ax):
    """Render and close `figure`. Return the paths of the shaded bands of `ax`, outermost first."""
    import matplotlib.pyplot as plt
    from matplotlib.contour import ContourSet

    figure.canvas.draw()
    plt.close(figure)
    return next(item for item in ax.findobj(ContourSet) if item.filled).get_paths()


def _plot_with_jaxkde(x, weights):
    import matplotlib.pyplot as plt

    import jaxkde as jk

    bounds = {k: pair for k, pair in BOUNDS.items() if k < x.shape[1]}
    if x.shape[1] == 2:
        ax = jk.plot.contour(x, plt.subplots()[1], weights=weights, bounds=bounds)
    else:
        ax = jk.plot.corner(x, weights=weights, bounds=bounds)[1, 0]
    return _render_regions(ax.figure, ax)


def _plot_with_getdist(x, weights):
    from getdist import MCSamples, plots

    names = [f"x{k}" for k in range(x.shape[1])]
    ranges = {names[k]: pair for k, pair in BOUNDS.items() if k < len(names)}
    chain = MCSamples(samples=x, weights=weights, names=names, ranges=ranges)
    if len(names) == 2:
        plotter = plots.get_single_plotter()
        plotter.plot_2d(chain, *names, filled=True)
        return _render_regions(plotter.fig, plotter.subplots[0, 0])
    plotter = plots.get_subplot_plotter()
    plotter.triangle_plot(chain, filled=True)
    return _render_regions(plotter.fig, plotter.subplots[1, 0])


def measure_plot(run: RunConfig, *, n: int, d: int) -> Iterator[SpeedRow]:
    """The error is how far the mass of new draws in the first panel's regions is from `MASSES`."""
    import matplotlib

    matplotlib.use("agg")
    rng = np.random.default_rng(run.seed)
    held_out = _draw_posterior(rng, 100_000, d, 1.0)[0][:, :2]

    def compute_error(bands):
        outer, inner = (band.contains_points(held_out) for band in bands)
        return abs(np.array([inner.mean(), (inner | outer).mean()]) - MASSES).max()

    task = Task(_draw_posterior(rng, n, d, PROPOSAL_SCALE), compute_error, 0.015)
    result = task.measure(Implementation("jaxkde", "jaxkde", _plot_with_jaxkde, needs_warmup=True))
    peer = Implementation("getdist", "getdist.plots", _plot_with_getdist, needs_warmup=True)
    detail = f"n = {n:,}, d = {d}, bounded and weighted, rendered"
    yield SpeedRow(detail, result, run.measure_peers(task, [peer]), 1)


JOBS = {
    "contour-plot": Job(partial(measure_plot, n=20_000, d=2), runs_per_kind=False),
    "corner-plot": Job(partial(measure_plot, n=20_000, d=5), runs_per_kind=False),
}
