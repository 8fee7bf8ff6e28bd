"""Timing, checking and process isolation, shared by every job."""

import contextlib
import importlib
import importlib.util
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks import legacy_environment, samples

TIMING_SECONDS = 1.0
MAX_REPEATS = 15
COLD_REPEATS = 3
# Peers stop their searches early or round differently, which should not rule them out.
PEER_TOLERANCE_FACTOR = 10


@dataclass(frozen=True)
class Implementation:
    """One library's implementation of a job: `call` takes NumPy input and returns a NumPy answer.

    `call` must be picklable, and imports `module` itself. If `needs_warmup`, it gets an
    untimed call first. A peer is left out on the kinds of sample in `skipped_kinds`. If
    `is_self_timed`, `call` returns its duration in seconds and its output.
    """

    name: str
    module: str
    call: Callable[..., Any]
    needs_warmup: bool = False
    skipped_kinds: tuple[str, ...] = ()
    is_self_timed: bool = False


class MissingPeerError(Exception):
    """A peer outside Python is not installed."""


@dataclass(frozen=True)
class Result:
    """A measurement, and the error of its output against the reference."""

    name: str
    value: float = np.nan
    error: float = np.nan
    tolerance: float = 0.0
    failure_reason: str | None = None

    @property
    def is_correct(self) -> bool:
        return bool(self.error <= self.tolerance)


@dataclass(frozen=True)
class SpeedRow:
    """A row of times in seconds, whose `target` is the minimum speed-up over the fastest peer."""

    detail: str
    result: Result
    peers: Sequence[Result]
    target: float

    @property
    def baseline(self) -> Result | None:
        """The fastest peer with the right answer, or failing that the fastest with any answer."""
        finished = [peer for peer in self.peers if peer.failure_reason is None]
        return min(finished, key=lambda peer: (not peer.is_correct, peer.value), default=None)


@dataclass(frozen=True)
class LimitRow:
    """A row whose `target` is an upper limit for jaxkde, in `unit`."""

    detail: str
    result: Result
    unit: str
    target: float


Row = SpeedRow | LimitRow
Timer = Callable[[Implementation, tuple], tuple[float, Any]]


def run_in_subprocess(function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)`, computed in a new process."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def time_warm(implementation: Implementation, args: tuple) -> tuple[float, Any]:
    """Return the median time of repeated calls, and the answer. A slow call is timed once."""
    importlib.import_module(implementation.module)
    if implementation.needs_warmup:
        implementation.call(*args)
    times = []
    while True:
        seconds, output = _time_call(implementation, args)
        times.append(seconds)
        if (
            implementation.is_self_timed
            or sum(times) >= TIMING_SECONDS
            or len(times) == MAX_REPEATS
        ):
            return statistics.median(times), output


def time_warm_float64(implementation: Implementation, args: tuple) -> tuple[float, Any]:
    """Like `time_warm`, in a new process where JAX computes in float64."""
    return run_in_subprocess(_time_warm_float64, implementation, args)


def time_cold(implementation: Implementation, args: tuple) -> tuple[float, Any]:
    """Return the median time of the first call in new processes, imports aside, and the answer."""
    runs = [run_in_subprocess(_time_first_call, implementation, args) for _ in range(COLD_REPEATS)]
    return statistics.median(seconds for seconds, _ in runs), runs[0][1]


def _time_call(implementation: Implementation, args: tuple) -> tuple[float, Any]:
    if implementation.is_self_timed:
        return implementation.call(*args)
    start = time.perf_counter()
    output = implementation.call(*args)
    return time.perf_counter() - start, output


def _time_warm_float64(implementation: Implementation, args: tuple) -> tuple[float, Any]:
    import jax

    jax.config.update("jax_enable_x64", True)
    return time_warm(implementation, args)


def _time_first_call(implementation: Implementation, args: tuple) -> tuple[float, Any]:
    import jax

    jax.config.update("jax_enable_compilation_cache", False)
    importlib.import_module(implementation.module)
    return _time_call(implementation, args)


@dataclass(frozen=True)
class Task:
    """The input of a job, and a function from an answer to its error."""

    args: tuple
    error: Callable[[Any], float]
    tolerance: float

    def measure(self, implementation: Implementation, timer: Timer = time_warm) -> Result:
        seconds, output = timer(implementation, self.args)
        return Result(implementation.name, seconds, self.error(output), self.tolerance)


@dataclass(frozen=True)
class RunConfig:
    """The command-line options for one run of one job."""

    kind: str
    seed: int
    with_peers: bool

    def draw(self, n: int, d: int) -> np.ndarray:
        """Return an `(n, d)` float64 sample that depends on the seed, not on the other jobs."""
        return samples.KINDS[self.kind](np.random.default_rng([self.seed, n, d]), n, d)

    def measure_peers(
        self, task: Task, peers: Iterable[Implementation], timer: Timer = time_warm
    ) -> list[Result]:
        peer_task = replace(task, tolerance=PEER_TOLERANCE_FACTOR * task.tolerance)
        return [self._measure_peer(peer_task, peer, timer) for peer in peers if self.with_peers]

    def _measure_peer(self, task: Task, peer: Implementation, timer: Timer) -> Result:
        if self.kind in peer.skipped_kinds:
            return Result(peer.name, failure_reason="left out as too slow")
        if peer.module in legacy_environment.MODULES and legacy_environment.PYTHON.exists():
            timer = partial(legacy_environment.run_function, timer)
        elif importlib.util.find_spec(peer.module.partition(".")[0]) is None:
            return Result(peer.name, failure_reason="missing")
        try:
            # What a peer prints must stay out of the table.
            with np.errstate(all="ignore"), contextlib.redirect_stdout(sys.stderr):
                return task.measure(peer, timer)
        except MissingPeerError:
            return Result(peer.name, failure_reason="missing")
        except Exception as error:  # One peer's failure must not end the run.
            return Result(peer.name, failure_reason=f"failed with {type(error).__name__}")


@dataclass(frozen=True)
class Job:
    """A function from a `RunConfig` to rows, run for each of `kinds` if `runs_per_kind`."""

    run: Callable[[RunConfig], Iterable[Row]]
    runs_per_kind: bool = True
    kinds: tuple[str, ...] = samples.DEFAULT_KINDS
