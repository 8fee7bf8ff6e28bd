"""The bytes that processes exchange in one step of a selection, counted on Linux's loopback."""

import multiprocessing
import socket
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROWS, STEPS = 16_384, 5


def read_loopback_bytes() -> int:
    lines = map(str.split, Path("/proc/net/dev").read_text().replace(":", " ").splitlines())
    return next(int(fields[1]) for fields in lines if fields[0] == "lo")


def measure_bytes_per_step(address: str, process_count: int, process_index: int, d: int) -> float:
    import jax
    import numpy as np

    import jaxkde as jk

    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        address,
        process_count,
        process_index,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    row_sharding = jax.NamedSharding(jax.make_mesh((process_count,), ("rows",)), jax.P("rows"))
    local_rows = (
        np.random.default_rng(process_index)
        .normal(size=(ROWS // process_count, d))
        .astype(np.float32)
    )
    x, scale = (
        jax.make_array_from_process_local_data(row_sharding, local_rows),
        np.eye(d, dtype=np.float32),
    )

    @jax.jit
    @jax.value_and_grad
    def step(scale, x):
        return jk.criteria.mlcv(jk.kde(x, jk.Bandwidth.from_scale(scale)))

    jax.block_until_ready(step(scale, x))
    start = read_loopback_bytes()
    for _ in range(STEPS):
        jax.block_until_ready(step(scale, x))
    sent_bytes = read_loopback_bytes() - start
    jax.distributed.shutdown()
    return sent_bytes / STEPS


def main() -> None:
    print(f"n = {ROWS:,}\n\n| Processes | d | Sent by each, a step | Formula |\n|---|---|---|---|")
    for process_count, d in ((2, 2), (4, 2), (2, 8)):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address = f"127.0.0.1:{listener.getsockname()[1]}"
        with ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn")) as pool:
            runs = [
                pool.submit(measure_bytes_per_step, address, process_count, k, d)
                for k in range(process_count)
            ]
            sent_bytes = runs[0].result() / process_count
        formula = 4 * ROWS * (d + 3 + d * (d + 1) // 2)
        print(
            f"| {process_count} | {d} | {sent_bytes / 1e6:.2f} MB | {formula / 1e6:.2f} MB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
