"""The plug-in selectors for one column: one long sample, and many short ones at once."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import jax
import numpy as np

import jaxkde as jk
from benchmarks import large_reference, r_peers, reference
from benchmarks.harness import Implementation, Job, RunConfig, SpeedRow, Task

GRID_SIZE = 1024
# A loop in R over the columns of `t(x)`, which hold NaN for padding.
R_LOOP = replace(
    r_peers.make_implementation("base", "apply(x, 1, function(row) bw.SJ(row[!is.na(row)]))"),
    name="R stats::bw.SJ",
)


def _evaluate_default_grid(x):
    model = jk.kde(x)
    axes, values = model.grid(GRID_SIZE)
    return model, ([np.asarray(axis) for axis in axes], np.asarray(values))


def _kdepy_grid(x):
    from KDEpy import FFTKDE

    return FFTKDE(bw="ISJ").fit(x).evaluate(GRID_SIZE)


def _kdepy_loop(padded):
    from KDEpy.bw_selection import improved_sheather_jones

    return [improved_sheather_jones(row[~np.isnan(row), None]) for row in padded]


@partial(jax.jit, static_argnums=0)
def _select_batch(name, padded):
    def width(row):
        return jk.kde(row, name, weights=row == row).bandwidth.h[0]

    return jax.vmap(width)(padded)


def _select_batch_to_host(name, padded):
    return np.asarray(_select_batch(name, padded))


def _disable_check(task: Task) -> Task:
    """The peers' selectors have other definitions, so there is no answer to hold them to."""
    return Task(task.args, lambda _: 0.0, 0.0)


def measure_default_grid(run: RunConfig, *, n: int, target: float) -> Iterator[SpeedRow]:
    x = run.draw(n, 1)[:, 0]

    def error(output):
        model, grid = output
        return large_reference.compute_grid_error(
            np.sort(x)[:, None], float(model.bandwidth.h[0]), grid
        )

    task = Task((x,), error, tolerance=1e-3)
    peer_entries = [
        Implementation("KDEpy ISJ", "KDEpy", _kdepy_grid),
        r_peers.make_implementation("stats", "bw.SJ(x)"),
    ]
    yield SpeedRow(
        f"n = {n:,}, {GRID_SIZE:,} points",
        task.measure(Implementation("jaxkde", "jaxkde", _evaluate_default_grid, needs_warmup=True)),
        run.measure_peers(_disable_check(task), peer_entries),
        target,
    )


def measure_batch(run: RunConfig, *, count: int, n: int, target: float) -> Iterator[SpeedRow]:
    """Ragged samples of n / 2 to n rows. The first few are checked against separate calls."""
    lengths = np.random.default_rng(run.seed).integers(n // 2, n + 1, (count, 1))
    padded = np.where(np.arange(n) < lengths, run.draw(count * n, 1).reshape(count, n), np.nan)
    loops = {"auto": Implementation("KDEpy ISJ", "KDEpy", _kdepy_loop), "sheather_jones": R_LOOP}
    for name, loop in loops.items():
        unbatched = np.ravel(
            [jk.kde(row, name, nan_policy="omit").bandwidth.h for row in padded[:20]]
        )
        task = Task(
            (padded,), lambda h, e=unbatched: reference.compute_relative_error(h[:20], e), 0.01
        )
        yield SpeedRow(
            f"{count:,} samples of up to {n}, {name}",
            task.measure(
                Implementation("jaxkde", "jaxkde", partial(_select_batch_to_host, name), True)
            ),
            run.measure_peers(_disable_check(task), [loop]),
            target,
        )


JOBS = {
    "default-grid": Job(partial(measure_default_grid, n=1_000_000, target=2)),
    "many-samples": Job(partial(measure_batch, count=1_000, n=500, target=20)),
}
