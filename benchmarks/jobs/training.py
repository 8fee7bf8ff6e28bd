"""The cost that a kernel density loss adds to one training step of a network."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np
from scipy import special

import jaxkde as jk
from benchmarks.harness import Implementation, Job, LimitRow, Result, RunConfig, Task

BATCH_SIZE = 256
TARGET_MICROSECONDS = 1000


def compute_mutual_information(parameters, outputs, reference_rows):
    return jk.kde(outputs, jk.Bandwidth.from_unconstrained(parameters)).mutual_information(0)


def compute_divergence(parameters, outputs, reference_rows):
    bandwidth = jk.Bandwidth.from_unconstrained(parameters)
    return jk.kl_divergence(jk.kde(outputs, bandwidth), jk.kde(reference_rows, bandwidth))


def compute_dense_loss(name: str, parameters, outputs, reference_rows) -> float:
    """Compute the loss in float64, without the library."""
    scale = np.exp(np.diag(parameters))[:, None] * (
        np.eye(len(parameters)) + np.tril(parameters, -1)
    )

    def compute_cross_entropy(columns, sources=None):
        root = np.linalg.cholesky((scale @ scale.T)[columns, columns])
        differences = (
            outputs[:, None, columns] - (outputs if sources is None else sources)[:, columns]
        )
        exponents = -((differences @ np.linalg.inv(root).T) ** 2).sum(axis=2) / 2
        weights = 1 - np.eye(BATCH_SIZE) * (sources is None)
        log_sums = special.logsumexp(exponents, axis=1, b=weights / weights[0].sum())
        return np.log(np.diag(root) * np.sqrt(2 * np.pi)).sum() - log_sums.mean()

    entropy = compute_cross_entropy(slice(None))
    if name == "kl":
        return compute_cross_entropy(slice(None), reference_rows) - entropy
    return compute_cross_entropy(slice(1)) + compute_cross_entropy(slice(1, None)) - entropy


def measure_step(run: RunConfig, *, name: str, d: int) -> Iterator[LimitRow]:
    """The loss with its gradients in a full H and in the network's outputs."""
    rows = run.draw(2 * BATCH_SIZE, d)
    args = np.diag(np.log(rows.std(axis=0) / 2)) + 0.2 * np.tri(d, k=-1), *np.split(rows, 2)
    direction = np.random.default_rng(run.seed).normal(size=(d + BATCH_SIZE, d))
    direction /= np.linalg.norm(direction)

    def compute_expected(step):
        moved = np.vstack(args[:2]) + step * direction
        return compute_dense_loss(name, moved[:d], moved[d:], args[2])

    def compute_error(output):
        derivative = (compute_expected(1e-5) - compute_expected(-1e-5)) / 2e-5
        derivative_error = abs(np.vdot(np.vstack(output[1]), direction) - derivative)
        return max(abs(output[0] - compute_expected(0)), derivative_error)

    loss = compute_divergence if name == "kl" else compute_mutual_information
    step = jax.jit(jax.value_and_grad(loss, (0, 1)))
    call = Implementation("jaxkde", "jaxkde", lambda *args: jax.device_get(step(*args)), True)
    result = Task(tuple(map(np.float32, args)), compute_error, 1e-4).measure(call)
    result = Result(result.name, 1e6 * result.value, result.error, result.tolerance)
    yield LimitRow(f"batch of {BATCH_SIZE}, d = {d}, full H", result, "µs", TARGET_MICROSECONDS)


JOBS = {
    f"training-{name}-{d}d": Job(partial(measure_step, name=name, d=d), False)
    for name in ("information", "kl")
    for d in (2, 3)
}
