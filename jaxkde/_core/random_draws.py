"""Weighted random sampling of row indices."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkde._core import control_flow


def read_shape(shape: Any) -> tuple[int, ...]:
    """Convert an integer or a sequence of integers to a validated shape tuple."""
    try:
        counts = tuple(map(operator.index, shape if isinstance(shape, tuple | list) else (shape,)))
    except TypeError as error:
        raise ValueError(
            f"shape must be an integer or a tuple of integers; got {shape!r}"
        ) from error
    if min(counts, default=0) < 0:
        raise ValueError(f"shape must not be negative; got {shape!r}")
    return counts


def draw_indices(key: Array, weights: Array, count: int) -> Array:
    """Draw `count` indices in proportion to non-negative `weights`, never one of weight zero.

    One float32 uniform cannot resolve a million weights, so one selects a block and a second an
    index within it.
    """
    width = math.isqrt(len(weights) - 1) + 1
    blocks = jnp.pad(lax.stop_gradient(weights), (0, width**2 - len(weights))).reshape(width, width)
    uniforms = jax.random.uniform(key, (2, count), weights.dtype)
    block = _invert_cdf(blocks.sum(axis=1)[None], jnp.zeros(count, jnp.int32), uniforms[0])
    if count < width:  # Accumulate only the blocks that were drawn.
        rows = jnp.arange(count, dtype=jnp.int32)
        return block * width + _invert_cdf(blocks[block], rows, uniforms[1])
    return block * width + _invert_cdf(blocks, block, uniforms[1])


def _invert_cdf(weights: Array, rows: Array, uniforms: Array) -> Array:
    """Find, per draw, the first index at which the cdf of `weights[rows]` exceeds `uniforms`."""
    # Rounding in a parallel cumulative sum can increase it across a zero weight.
    cumulative = lax.cummax(jnp.where(weights > 0, jnp.cumsum(weights, axis=1), 0), axis=1)
    cdf_values, width = (cumulative / cumulative[:, -1:]).reshape(-1), weights.shape[1]

    def bisect(step: Array, indices: Array) -> Array:
        candidates = jnp.minimum(indices + (max_stride >> step).astype(jnp.int32), width - 1)
        return jnp.where(cdf_values[rows * width + candidates - 1] <= uniforms, candidates, indices)

    step_count = (width - 1).bit_length()
    max_stride = (1 << step_count) >> 1
    return control_flow.fori_loop(0, step_count, bisect, jnp.zeros_like(rows))
