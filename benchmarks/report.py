"""The Markdown table."""

import os
import platform
from collections.abc import Sequence

from benchmarks.harness import PEER_TOLERANCE_FACTOR, LimitRow, Result, Row, SpeedRow

COLUMNS = (
    "Job",
    "Case",
    "Sample",
    "jaxkde",
    "Error",
    "Fastest peer",
    "Ratio",
    "Target",
    "Verdict",
    "Other peers",
)

FOOTER = f"""
Times are medians, from NumPy input to a result on the host; a call of a second or more is timed
once. Errors are against float64 NumPy. A peer is wrong at {PEER_TOLERANCE_FACTOR} times jaxkde's
tolerance, and then sets the ratio only if no peer is right. Slower peers that are left out to save
time are named in benchmarks/peers.py."""


def format_header(seed: int, missing_samples: Sequence[str]) -> str:
    import jax

    lines = [
        f"Seed {seed}. Python {platform.python_version()}, jax {jax.__version__} on "
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores.",
        *(f"The {kind} sample is missing: install its package." for kind in missing_samples),
        "",
        _format_cells(COLUMNS),
        _format_cells(["---"] * len(COLUMNS)),
    ]
    return "\n".join(lines)


def format_row(job: str, kind: str, row: Row) -> str:
    result = row.result
    baseline = ratio = others = ""
    meets_target = None
    match row:
        case LimitRow(unit=unit):
            value, target = f"{round(result.value, 1):,g} {unit}", f"≤ {row.target:,g} {unit}"
            meets_target = result.value <= row.target
        case SpeedRow(baseline=best):
            value, target = _format_seconds(result.value), f"{row.target:g}×"
            others = "; ".join(_format_peer(peer) for peer in row.peers if peer is not best)
            if best is not None:
                baseline, ratio = _format_peer(best), f"{best.value / result.value:.1f}×"
                meets_target = best.value / result.value >= row.target
    verdict = (
        {True: "met", False: "missed", None: "no peer"}[meets_target]
        if result.is_correct
        else "**WRONG**"
    )
    error = f"{result.error:.0e}"
    return _format_cells(
        [job, row.detail, kind, value, error, baseline, ratio, target, verdict, others]
    )


def _format_cells(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def _format_peer(peer: Result) -> str:
    if peer.failure_reason is not None:
        return f"{peer.name} {peer.failure_reason}"
    verdict = "" if peer.is_correct else "wrong: "
    remark = f" ({verdict}error {peer.error:.0e})" if peer.error else ""
    return f"{peer.name} {_format_seconds(peer.value)}{remark}"
