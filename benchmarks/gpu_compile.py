"""Compile the main jobs for an H100 without a GPU, and report the memory traffic of the result.

XLA's GPU compiler needs only a description of the device. It shows no run time.
"""

import math
import re
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental import topologies

import jaxkde as jk

# The published limits of an H100 SXM with 80 GB.
DEVICE_INFO = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 2**10,
    "threads_per_core_limit": 2**11,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3350 * 10**9,
    **{f"block_dim_limit_{a}": n for a, n in zip("xyz", (2**31 - 1, 65535, 65535), strict=True)},
    **{f"thread_dim_limit_{a}": n for a, n in zip("xyz", (1024, 1024, 64), strict=True)},
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}
# The result shapes of an instruction that launches a kernel, and so writes to device memory.
KERNEL_RESULT = re.compile(r"= (.*?) (?:fusion|custom-call)\(")


def describe_device() -> Any:
    fields = " ".join(f"{name}: {value}" for name, value in DEVICE_INFO.items())
    config = f'gpu_device_info {{ {fields} }} platform_name: "CUDA" dnn_version_info {{ major: 9 }}'
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=config, topology="1x1x1"
    ).devices[0]


def find_largest_result(program: str) -> tuple[int, ...]:
    """Return the shape of the largest array that a kernel of the HLO `program` writes."""
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(KERNEL_RESULT.findall(program)))
    return max((tuple(map(int, shape.split(","))) for shape in shapes), key=math.prod)


def compute_logpdf(x: jax.Array, h: jax.Array) -> jax.Array:
    return jk.kde(x, h, engine="exact").logpdf(x + 1)


def compute_step(x: jax.Array, h: jax.Array) -> Any:
    return jax.value_and_grad(lambda h: jk.criteria.mlcv(jk.kde(x, h, engine="exact")))(h)


def compute_grid(x: jax.Array, h: jax.Array) -> jax.Array:
    return jk.kde(x, h).grid(1024 if len(h) == 1 else 256)[1]


def select_matrix(x: jax.Array, h: jax.Array) -> jax.Array:
    return jk.kde(x, "mlcv", engine="exact").bandwidth.scale


JOBS: list[tuple[str, Callable[..., Any], int, int]] = [
    ("logpdf, exact", compute_logpdf, 10**6, 2),
    *(("mlcv step, exact", compute_step, 10**5, d) for d in (2, 64)),
    *(("grid", compute_grid, 10**8, d) for d in (1, 2)),
    ("mlcv selection, full H", select_matrix, 10**5, 8),
]


def main() -> None:
    sharding = jax.sharding.make_single_device_sharding(describe_device())
    print("| Job | Data | Temporaries | Largest array written | Compilation, CPU time |")
    print("|---|---|---|---|---|")
    for name, function, n, d in JOBS:
        shapes = [jax.ShapeDtypeStruct(s, jnp.float32, sharding=sharding) for s in ((n, d), (d,))]
        start = time.process_time()
        with mock.patch("jaxkde._core.compilation._get_default_backend", return_value="gpu"):
            compiled = jax.jit(function).lower(*shapes).compile()
        seconds = time.process_time() - start
        temporary_bytes = compiled.memory_analysis().temp_size_in_bytes
        largest = " × ".join(f"{size:,}" for size in find_largest_result(compiled.as_text()))
        print(
            f"| {name}, n = {n:,}, d = {d} | {4 * n * d / 1e6:,.0f} MB "
            f"| {temporary_bytes / 1e6:,.0f} MB | {largest} | {seconds:.0f} s |",
            flush=True,
        )


if __name__ == "__main__":
    main()
