"""Selecting the bandwidths of a conditional density, against statsmodels' `cv_ml`."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import jaxkde as jk
from benchmarks.harness import Implementation, Job, RunConfig, SpeedRow, Task


def _select_with_jaxkde(y, x):
    return np.asarray(jk.conditional_kde(y, x).bandwidth.h)


def _select_with_statsmodels(y, x):
    from statsmodels.nonparametric.kernel_density import KDEMultivariateConditional

    return KDEMultivariateConditional(y, x, "c", "c", "cv_ml", rng=0).bw


def _compute_newton_step(y: np.ndarray, x: np.ndarray, h: np.ndarray) -> float:
    """Newton's largest step in log `h` for the dense criterion: infinite away from a minimum."""
    from scipy.special import softmax

    squares = np.stack([np.subtract.outer(column, column) ** 2 for column in (y, x)])
    diagonal = np.diag(np.full(len(y), -np.inf))

    def compute_gradient(log_h: np.ndarray) -> np.ndarray:
        u = squares * np.exp(-2 * log_h)[:, None, None]
        joint, marginal = (softmax(diagonal - part / 2, axis=1) for part in (u.sum(axis=0), u[1]))
        sums = [len(y) - (joint * u[0]).sum(), ((marginal - joint) * u[1]).sum()]
        return np.array(sums) / len(y)

    log_h, step = np.log(np.abs(np.asarray(h, np.float64))), 0.01
    gradient = compute_gradient(log_h)
    hessian = np.array([compute_gradient(log_h + shift) - gradient for shift in step * np.eye(2)])
    if not (np.isfinite(hessian).all() and np.linalg.eigvalsh(hessian + hessian.T)[0] > 0):
        return np.inf
    return float(abs(np.linalg.solve(hessian / step, gradient)).max())


def measure_selection(run: RunConfig, *, n: int, target: float) -> Iterator[SpeedRow]:
    """Select both widths for a sine wave with varying noise, to within 1% of an optimum."""
    rng = np.random.default_rng(run.seed)
    x = rng.normal(size=n)
    y = np.sin(2 * x) + rng.normal(0, 0.2 + 0.1 * abs(x))
    task = Task((y, x), partial(_compute_newton_step, y, x), tolerance=0.01)
    peer = Implementation("statsmodels", "statsmodels", _select_with_statsmodels)
    yield SpeedRow(
        f"n = {n:,}, one column in y and one in x",
        task.measure(Implementation("jaxkde", "jaxkde", _select_with_jaxkde, needs_warmup=True)),
        run.measure_peers(task, [peer]),
        target,
    )


JOBS = {"conditional-mlcv": Job(partial(measure_selection, n=2_000, target=20), False)}
