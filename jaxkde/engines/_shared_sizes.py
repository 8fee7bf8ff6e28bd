"""Pad the sources of a small eager sum to a few sizes, so that many samples share compiled code."""

import dataclasses

import jax
import numpy as np

from jaxkde._core.backend import is_on_host, pad_last_axis
from jaxkde.engines._base import Sum

# The padding adds at most this many pairs: about a millisecond, against a second to compile.
_MAX_EXTRA_PAIRS = 2**22
# Below the last of these, the sizes are powers of four. Above it they are powers of two.
_SMALL_SIZES = (32, 128, 512, 2048)
# Copying more sources would cost as much as summing over them for a few queries.
_MAX_COPIED_SOURCES = 2**15


def pad_to_shared_size(problem: Sum) -> Sum:
    """Append sources of zero weight to a sum at queries, if it is on the host and unbounded."""
    if problem.queries is None or problem.labels or problem.domain.axes or not is_on_host(problem):
        return problem
    dataset, source_count = problem.dataset, problem.dataset.points.size
    size = next((size for size in _SMALL_SIZES if size >= source_count), None)
    size = size or 1 << (source_count - 1).bit_length()
    max_extra_sources = _MAX_EXTRA_PAIRS // max(problem.queries.size * dataset.points.dimension, 1)
    step = 1 << max(max_extra_sources.bit_length() - 1, 0)
    size = min(size, -(-source_count // step) * step)
    if size == source_count or source_count > _MAX_COPIED_SOURCES:
        return problem

    def pad(part: np.ndarray, fill: float = 0) -> np.ndarray:
        return pad_last_axis(np.asarray(part), size, fill)

    points, parts = dataset.points, (problem.values, problem.log_widths)
    high, low, values, log_widths = jax.tree.map(pad, (points.high, points.low, *parts))
    dataset = dataclasses.replace(
        dataset,
        points=dataclasses.replace(points, high=high, low=low),
        stored_log_weights=jax.tree.map(
            lambda part: pad(part, -np.inf), dataset.stored_log_weights
        ),
    )
    return dataclasses.replace(problem, dataset=dataset, values=values, log_widths=log_widths)
