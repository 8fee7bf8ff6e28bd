"""Time every feature, first call and warm, and print a Markdown table.

A first call includes whatever earlier rows have not compiled.
"""

import argparse
import secrets
import statistics
import time
import warnings
from collections.abc import Callable, Iterator

import jax
import numpy as np
import pandas as pd

from benchmarks import samples
from benchmarks.harness import RunConfig, Task
from benchmarks.wide.features import FEATURES, Feature

DIMENSIONS, QUERIES, WARM_SECONDS = (1, 2, 8), 100, 0.15
GROWTH_ROWS = (50_000, 500_000, 5_000_000)


def make_arguments(run: RunConfig, n: int, d: int) -> tuple:
    x, q = np.split(run.draw(n + QUERIES, d).clip(-39), [n])
    y = np.sin(x[:, 0]) + np.random.default_rng(run.seed).normal(0, 0.3, n)
    return x, y, q, float(n ** (-1 / (d + 4)))


def time_cold_and_warm(call: Callable, args: tuple) -> tuple[float, float]:
    times: list[float] = []
    while len(times) < 2 or (sum(times[1:]) < WARM_SECONDS and len(times) < 30):
        start = time.perf_counter()
        jax.block_until_ready(call(*args))
        times.append(time.perf_counter() - start)
    return times[0], statistics.median(times[1:])


def format_milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.3g}" if seconds < 1 else f"{1000 * seconds:,.0f}"


def measure_feature(
    feature: Feature, run: RunConfig, sizes: list[int], traces: bool
) -> Iterator[list[str]]:
    for k, d in enumerate(DIMENSIONS):
        for n in (n for n in sizes if n <= feature.max_rows[k]):
            x, y, q, h = args = make_arguments(run, n, d)
            first, warm = time_cold_and_warm(feature.call, args)
            cells = [f"{n:,}", str(d), format_milliseconds(first), format_milliseconds(warm)]
            cells.append(
                format_milliseconds(
                    time_cold_and_warm(feature.call, (pd.DataFrame(x), y, pd.DataFrame(q), h))[1]
                )
            )
            is_traced = traces and n <= feature.max_traced_rows
            cells += (
                map(format_milliseconds, time_cold_and_warm(jax.jit(feature.call), args))
                if is_traced
                else ["", ""]
            )
            peers = [peer for peer, row_limits in feature.peers if 10**4 <= n <= row_limits[k]]
            results = run.measure_peers(Task(args, lambda _: 0.0, 0.0), peers)
            best = min(
                results, key=lambda item: np.nan_to_num(item.value, nan=np.inf), default=None
            )
            if best is not None:
                cells.append(
                    f"{best.name} {best.failure_reason or format_milliseconds(best.value)}"
                )
                cells.append("" if best.failure_reason else f"{best.value / warm:.1f}×")
            yield cells


def measure_growth(feature: Feature, run: RunConfig) -> Iterator[list[str]]:
    if feature.max_rows[0] >= GROWTH_ROWS[-1]:
        times = [
            time_cold_and_warm(feature.call, make_arguments(run, n, 1))[1] for n in GROWTH_ROWS
        ]
        yield [
            *map(format_milliseconds, times),
            *(f"{ratio:.1f}" for ratio in np.divide(times[1:], times[:-1])),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wide", description=__doc__)
    parser.add_argument("features", nargs="*", help="the starts of names; default: all")
    parser.add_argument("--rows", type=int, nargs="*", default=[100, 10**4, 10**6])
    parser.add_argument("--sample", choices=samples.DEFAULT_KINDS, default="mixture")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    for part in ("peers", "jit", "growth"):
        parser.add_argument(f"--no-{part}", action="store_true")
    options = parser.parse_args()
    run = RunConfig(options.sample, options.seed, not options.no_peers)
    selected = [item for item in FEATURES if item.name.startswith(tuple(options.features) or "")]
    warnings.simplefilter("ignore")

    def print_table(
        columns: list[str], measure_rows: Callable[[Feature], Iterator[list[str]]]
    ) -> None:
        print(f"\n| Feature | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
        for feature in selected:
            for cells in measure_rows(feature):
                print(f"| {feature.name} | {' | '.join(cells)} |", flush=True)

    print(f"Seed {run.seed}; times in ms.")
    columns = ["n", "d", "First", "Warm", "Frame", "jit, first", "jit", "Fastest peer", "Ratio"]
    print_table(columns, lambda item: measure_feature(item, run, options.rows, not options.no_jit))
    if not options.no_growth:
        columns = [*(f"n = {n:,}" for n in GROWTH_ROWS), "Growth", "Growth"]
        print_table(columns, lambda item: measure_growth(item, run))


if __name__ == "__main__":
    main()
