"""A full H by `plugin`, `lscv` and `scv`, and selection in minibatches."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

import jaxkde as jk
from benchmarks import r_peers
from benchmarks.harness import Implementation, Job, RunConfig, SpeedRow, Task

BATCH_SIZE = 2048


def _select_covariance(name, data):
    return np.asarray(jk.kde(data, name).bandwidth.covariance)


def _compute_dense_criterion(name: str, data: np.ndarray, covariance: np.ndarray) -> float:
    n, d = data.shape
    differences = (data[:, None] - data[None]).reshape(-1, d)

    def mean_normal(matrix):
        squares = ((differences @ np.linalg.inv(np.linalg.cholesky(matrix)).T) ** 2).sum(axis=1)
        return np.exp(-squares / 2).mean() * peak(matrix)

    def peak(matrix):
        return np.linalg.det(2 * np.pi * matrix) ** -0.5

    if name == "lscv":
        left_out = (n * mean_normal(covariance) - peak(covariance)) / (n - 1)
        return mean_normal(2 * covariance) - 2 * left_out
    pilot = 2 * (2 / ((d + 4) * n)) ** (2 / (d + 6)) * np.cov(data.T)
    bias = mean_normal(2 * covariance + pilot) - 2 * mean_normal(covariance + pilot)
    return peak(2 * covariance) / n + bias


def _compute_newton_step(name: str, data: np.ndarray, covariance: np.ndarray) -> float:
    """The largest Newton step in the log width of one column, by dense float64 sums."""
    step, errors = 0.02, []
    middle = _compute_dense_criterion(name, data, covariance)
    for axis in np.eye(len(covariance)):
        stretches = (np.exp(sign * step * axis) for sign in (-1, 1))
        low, high = (
            _compute_dense_criterion(name, data, covariance * np.outer(s, s)) for s in stretches
        )
        errors.append(abs(step * (high - low) / (2 * (high - 2 * middle + low))))
    return max(errors)


def measure_full_matrix(run: RunConfig, *, name: str, n: int, target: float) -> Iterator[SpeedRow]:
    """ks smooths `Hscv` with another pilot, so its answer is only checked to be a covariance."""
    data = run.draw(n, 2)
    jaxkde_entry = Implementation(
        "jaxkde", "jaxkde", partial(_select_covariance, name), needs_warmup=True
    )
    task = Task((data,), partial(_compute_newton_step, name, data), tolerance=0.01)
    peer_task = Task((data,), lambda matrix: float(np.linalg.eigvalsh(matrix).min() <= 0), 0.01)
    peers = run.measure_peers(peer_task, [r_peers.make_implementation("ks", f"H{name}(x)")])
    yield SpeedRow(f"n = {n:,}, d = 2, full H", task.measure(jaxkde_entry), peers, target)


def measure_plugin_matrix(run: RunConfig, *, n: int, target: float) -> Iterator[SpeedRow]:
    """ks mixes up two functionals in its pilot, which moves its H by up to a fifth."""
    data = run.draw(n, 2)
    jaxkde_entry = Implementation(
        "jaxkde", "jaxkde", partial(_select_covariance, "plugin"), needs_warmup=True
    )
    outputs = []

    def error(matrix):
        outputs.append(matrix)
        return abs(np.log(np.linalg.eigvals(np.linalg.solve(outputs[0], matrix)))).max() / 2

    task = Task((data,), error, tolerance=0.2)
    peers = run.measure_peers(task, [r_peers.make_implementation("ks", "Hpi(x)")])
    yield SpeedRow(f"n = {n:,}, d = 2, full H", task.measure(jaxkde_entry), peers, target)


def _select_scale(batch_size, data):
    model = jk.kde(data, 1.0, engine="exact")
    fit = jk.select_bandwidth(model, batch_size=batch_size, key=jax.random.key(0))
    return np.asarray(fit.bandwidth.scale, np.float64)


def measure_minibatch(run: RunConfig, *, n: int, d: int, target: float) -> Iterator[SpeedRow]:
    """Against jaxkde's own exact search. Each is timed once, compilation included."""
    outputs = []

    def error(scale):
        outputs.append(scale)
        ratios = np.linalg.svd(np.linalg.solve(outputs[0], scale), compute_uv=False)
        return abs(np.log(ratios)).max()

    task = Task((run.draw(n, d),), error, tolerance=0.02)
    exact = task.measure(
        Implementation("all rows at every step", "jaxkde", partial(_select_scale, None))
    )
    jaxkde_entry = task.measure(
        Implementation("jaxkde", "jaxkde", partial(_select_scale, BATCH_SIZE))
    )
    yield SpeedRow(
        f"n = {n:,}, d = {d}, full H, batches of {BATCH_SIZE:,}", jaxkde_entry, [exact], target
    )


JOBS = {
    "matrix-plugin": Job(partial(measure_plugin_matrix, n=2_000, target=100), runs_per_kind=False),
    "matrix-plugin-million": Job(
        partial(measure_plugin_matrix, n=10**6, target=10), runs_per_kind=False
    ),
    "matrix-lscv": Job(
        partial(measure_full_matrix, name="lscv", n=2_000, target=60), runs_per_kind=False
    ),
    "matrix-scv": Job(
        partial(measure_full_matrix, name="scv", n=2_000, target=60), runs_per_kind=False
    ),
    "minibatch": Job(partial(measure_minibatch, n=100_000, d=8, target=5), runs_per_kind=False),
}
