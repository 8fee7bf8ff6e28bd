"""Log densities and their gradients in many columns, against a bare matrix product."""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import jaxkde as jk
from benchmarks import reference
from benchmarks.harness import Implementation, Job, RunConfig, SpeedRow, Task

ROW_COUNT = 8_192
# The index of the differentiated argument, of (data, queries, H).
GRADIENT_ARGUMENTS = {"gradient in H": 2, "gradient in the data": 0}


def _evaluate_jaxkde(data, queries, scale):
    return jk.kde(data, jk.Bandwidth.from_scale(scale), engine="exact").logpdf(queries)


def _evaluate_bare(data, queries, scale):
    """Expand |q - x|² over all pairs at once, with no bound on memory or on rounding errors."""
    matmul = partial(jnp.matmul, precision="highest")
    if scale.ndim == 1:
        x, q, log_volume = data / scale, queries / scale, jnp.log(scale).sum()
    else:
        whitening = jnp.linalg.inv(scale).T
        x, q = matmul(data, whitening), matmul(queries, whitening)
        log_volume = jnp.linalg.slogdet(scale)[1]
    log_sums = jax.nn.logsumexp(matmul(q, x.T) - (x * x).sum(1) / 2, axis=1) - (q * q).sum(1) / 2
    return log_sums - log_volume - np.log(len(x)) - len(scale) / 2 * np.log(2 * np.pi)


def _compute_expected(data, queries, scale) -> dict[str, np.ndarray]:
    """Compute the log densities and the gradients of their sum in float64."""
    matrix = np.diag(scale) if scale.ndim == 1 else scale
    whitening, d = np.linalg.inv(matrix), len(scale)
    x, q = data @ whitening.T, queries @ whitening.T
    exponents = q @ x.T - (x * x).sum(1) / 2 - (q * q).sum(1)[:, None] / 2
    log_normalizer = np.linalg.slogdet(matrix)[1] + np.log(len(x)) + d / 2 * np.log(2 * np.pi)
    shares = special.softmax(exponents, axis=1)
    x_gradient, q_gradient = shares.T @ q - shares.sum(0)[:, None] * x, shares @ x - q
    scale_gradient = -whitening.T @ (x_gradient.T @ x + q_gradient.T @ q + len(q) * np.eye(d))
    return {
        "logpdf": special.logsumexp(exponents, axis=1) - log_normalizer,
        "gradient in H": np.diag(scale_gradient) if scale.ndim == 1 else scale_gradient,
        "gradient in the data": x_gradient @ whitening,
    }


def _make_implementation(name: str, module: str, function: Callable, output: str) -> Implementation:
    call = function
    if output in GRADIENT_ARGUMENTS:
        call = jax.jit(jax.grad(lambda *args: function(*args).sum(), GRADIENT_ARGUMENTS[output]))
    return Implementation(name, module, lambda *args: np.asarray(call(*args)), needs_warmup=True)


def _compute_norm_error(output: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(output - expected) / np.linalg.norm(expected))


def measure_many_columns(run: RunConfig, *, d: int) -> Iterator[SpeedRow]:
    """Score new points with Scott's bandwidth, diagonal and full."""
    data, queries = np.split(run.draw(2 * ROW_COUNT, d), 2)
    factor = ROW_COUNT ** (-1 / (d + 4))
    scales = {"diagonal": data.std(axis=0), "full": np.linalg.cholesky(np.cov(data.T))}
    for structure, scale in scales.items():
        args = data, queries, factor * scale
        for output, expected in _compute_expected(*args).items():
            error = (
                reference.compute_scaled_log_error if output == "logpdf" else _compute_norm_error
            )
            task = Task(args, partial(error, expected=expected), tolerance=1e-3)
            bare = _make_implementation("bare JAX", "jax", jax.jit(_evaluate_bare), output)
            yield SpeedRow(
                f"{ROW_COUNT:,}², {structure} H, {output}",
                task.measure(_make_implementation("jaxkde", "jaxkde", _evaluate_jaxkde, output)),
                run.measure_peers(task, [bare]),
                target=0.7,
            )


JOBS = {
    f"columns-{d}": Job(partial(measure_many_columns, d=d), runs_per_kind=False)
    for d in (32, 256, 1000)
}
