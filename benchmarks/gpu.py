"""The GPU jobs beside their peers, checked against float64, and a sweep of tile sizes.

Without a GPU the same code runs at small sizes, and its times mean nothing for one.
"""

import functools
import importlib.util
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkde as jk
from benchmarks import reference, samples
from benchmarks.harness import Implementation, time_warm

HAS_GPU = jax.default_backend() == "gpu"
LOGPDF_ROWS, PEER_ROWS, SELECTION_ROWS, GRID_ROWS, SWEEP_ROWS = (
    (10**6, 2**15, 10**5, 10**8, 2**18) if HAS_GPU else (2**14, 2**12, 2000, 10**6, 2**13)
)
TILE_PAIRS = (2**23, 2**25, 2**27, 2**29) if HAS_GPU else (2**19, 2**21)
TILE_SOURCES = (2**13, 2**15, 2**17, 2**18) if HAS_GPU else (2**11, 2**13)
STEP_ROWS = 10**7 if HAS_GPU else 30_000
CHECKED_QUERIES, CHECKED_STEP_QUERIES = 64, 8
TORCH_PAIRS = 2**28

# The job, the case, what was measured, the target, the error and its tolerance.
Row = tuple[str, str, str, str, float, float]


def time_on_device(call: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    """Time warm calls, with input and result on the device."""
    return time_warm(
        Implementation("", "jax", lambda *args: jax.block_until_ready(call(*args)), True), args
    )


def draw_sample(n: int, d: int, seed: int = 0) -> jax.Array:
    return jnp.asarray(samples.draw_mixture(np.random.default_rng([seed, d]), n, d), jnp.float32)


def compute_scott_scale(x: jax.Array) -> np.ndarray:
    n, d = x.shape
    return n ** (-1 / (d + 4)) * np.linalg.cholesky(np.atleast_2d(np.cov(np.float64(x).T)))


def exact_logpdf(x, queries, scale, engine="exact"):
    return jk.kde(x, jk.Bandwidth.from_scale(scale), engine=engine).logpdf(queries)


@jax.jit
def jax_logpdf(x, queries, scale):
    return jax.scipy.stats.gaussian_kde(x.T, "scott").logpdf(queries.T)


@functools.cache
def compile_torch_block():
    import torch

    return torch.compile(lambda q, x: (-0.5 * ((q[:, None] - x[None]) ** 2).sum(-1)).logsumexp(1))


def torch_logpdf(x, queries, scale):
    import torch

    whiten = torch.tensor(np.linalg.inv(scale).T, dtype=torch.float32)
    x, queries = (torch.from_dlpack(part) for part in (x, queries))
    x, queries = (part @ whiten.to(part.device) for part in (x, queries))
    sums = [
        compile_torch_block()(block, x) for block in queries.split(max(1, TORCH_PAIRS // len(x)))
    ]
    log_area = np.linalg.slogdet(math.sqrt(2 * math.pi) * scale)[1]
    return torch.cat(sums).cpu().numpy() - math.log(len(x)) - log_area


def measure_logpdf(d: int) -> Iterator[Row]:
    peers = {"jax.scipy": jax_logpdf}
    if importlib.util.find_spec("torch"):
        peers["PyTorch"] = torch_logpdf
    for n in (LOGPDF_ROWS, PEER_ROWS):
        x, queries = jnp.split(draw_sample(2 * n, d), 2)
        scale = compute_scott_scale(x)
        expected = reference.logpdf(np.float64(x), np.float64(queries[:CHECKED_QUERIES]), scale)

        def error(values, expected=expected):
            return reference.compute_relative_error(np.asarray(values[:CHECKED_QUERIES]), expected)

        (seconds, values), case = (
            time_on_device(exact_logpdf, x, queries, scale),
            f"{n:,}², d = {d}",
        )
        yield "logpdf", case, f"{n * n / seconds:.2g} pairs/s", "2e12", error(values), 1e-4
        for name, peer in peers.items():
            if n == PEER_ROWS or name == "PyTorch":
                peer_seconds, output = time_on_device(peer, x, queries, scale)
                ratio = f"{peer_seconds / seconds:.1f}× {name} (its error {error(output):.0e})"
                yield "logpdf", case, ratio, "2×", error(values), 1e-4


def measure_selection() -> Iterator[Row]:
    x = draw_sample(SELECTION_ROWS, 8)
    seconds, model = time_on_device(lambda: jk.kde(x, "mlcv", engine="exact"))
    scale = np.float64(model.bandwidth.scale)
    with jax.enable_x64(True):
        precise = jk.kde(jnp.asarray(np.float64(x)), "mlcv", engine="exact").bandwidth.scale
    error = abs(np.log(np.linalg.svd(np.linalg.solve(precise, scale), compute_uv=False))).max()
    yield "mlcv, full H", f"n = {len(x):,}, d = 8", f"{seconds:.2f} s", "1 s", error, 0.01


def measure_grid(d: int, size: int) -> Iterator[Row]:
    """The sample repeats a smaller one, whose density is the same and cheap to check."""
    base = draw_sample(10**5, d)
    x, h = jnp.tile(base, (GRID_ROWS // len(base), 1)), 0.1
    seconds, (axes, values) = time_on_device(lambda: jk.kde(x, h).grid(size))
    nodes = np.stack(np.meshgrid(*map(np.float64, axes), indexing="ij"), -1).reshape(-1, d)
    values = np.asarray(values).ravel()
    selected = np.r_[values.argmax(), np.random.default_rng(0).choice(len(values), CHECKED_QUERIES)]
    expected = np.exp(reference.logpdf(np.float64(base), nodes[selected], h * np.eye(d)))
    error = abs(values[selected] - expected).max() / expected.max()
    yield "grid", f"n = {len(x):,}, d = {d}", f"{1000 * seconds:.1f} ms", "20 ms", error, 1e-3


def measure_step(n: int, d: int, engine: str) -> Iterator[Row]:
    """One value and gradient of `mlcv` under `jit`, with the data as an argument."""
    x = draw_sample(n, d)
    h = jnp.asarray(np.diag(compute_scott_scale(x)), jnp.float32)

    def compute_loss(h, x):
        return jk.criteria.mlcv(jk.kde(x, h, engine=engine))

    seconds, _ = time_on_device(jax.jit(jax.value_and_grad(compute_loss)), h, x)
    # The loss is a mean of these sums, some of which are cheap to check.
    values = jax.jit(lambda h, x: jk.kde(x, h, engine=engine).logpdf(x))(h, x)[
        :CHECKED_STEP_QUERIES
    ]
    data = np.float64(x)
    expected = reference.logpdf(data, data[:CHECKED_STEP_QUERIES], np.diag(np.float64(h)))
    error = reference.compute_scaled_log_error(np.asarray(values), expected)
    yield f"mlcv step, {engine}", f"n = {n:,}, d = {d}", f"{1000 * seconds:.1f} ms", "", error, 1e-3


def measure_tile_sizes() -> Iterator[Row]:
    x = draw_sample(SWEEP_ROWS, 3)
    scale = compute_scott_scale(x)
    expected = reference.logpdf(np.float64(x), np.float64(x[:CHECKED_QUERIES]), scale)
    for pairs in TILE_PAIRS:
        for sources in TILE_SOURCES:
            seconds, values = time_on_device(
                exact_logpdf, x, x, scale, jk.engines.Exact(pairs, sources)
            )
            error = reference.compute_relative_error(np.asarray(values[:CHECKED_QUERIES]), expected)
            speed = f"{len(x) ** 2 / seconds:.2g} pairs/s"
            yield "tiles", f"Exact({pairs}, {sources})", speed, "", error, 1e-4


def main() -> int:
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}.", end=" ")
    print("" if HAS_GPU else "No GPU: the sizes are small, and the targets do not apply.", end=" ")
    print("" if importlib.util.find_spec("torch") else "PyTorch is missing.")
    print("\n| Job | Case | Measured | GPU target | Error |\n|---|---|---|---|---|")
    jobs = [
        *map(measure_logpdf, (1, 2, 3)),
        measure_selection(),
        *(measure_step(SELECTION_ROWS, d, "exact") for d in (2, 8, 64)),
        measure_step(STEP_ROWS, 2, "auto"),
        measure_grid(1, 1024),
        measure_grid(2, 256),
    ]
    is_correct = True
    for job in [*jobs, measure_tile_sizes()]:
        for *cells, error, tolerance in job:
            is_correct &= bool(error <= tolerance)
            verdict = f"{error:.0e}" + ("" if error <= tolerance else " **WRONG**")
            print(f"| {' | '.join(cells)} | {verdict} |", flush=True)
    return 0 if is_correct else 1


if __name__ == "__main__":
    sys.exit(main())
