"""Order points along a Morton curve, so that consecutive points are close in space."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxkde._core import control_flow
from jaxkde.engines._probes import compute_probe_median, select_probes

_PROBE_COUNT = 512
# A float32 resolves this many bits of a coordinate in [0, 1].
_COORDINATE_BITS = 24
# With more equal keys than this among the probes, a cell holds many leaves of a tree.
_MAX_EQUAL_KEYS = 16


def compute_spatial_order(coordinates: Array, valid_mask: Array, is_needed: Array) -> Array:
    """Return a permutation of the (d, n) `coordinates`; the identity unless `is_needed`.

    One sort on 32-bit keys usually suffices. If its cells are too coarse, as for distant clusters,
    a sort on the next bits precedes it.
    """
    dimension, row_count = coordinates.shape
    identity = jnp.arange(row_count, dtype=jnp.int32)
    probes, counts = select_probes(valid_mask, _PROBE_COUNT)
    radius = compute_probe_median(abs(coordinates[:, probes]).max(0, keepdims=True), counts > 0)
    cells = _quantize(jnp.where(valid_mask[None], coordinates, 0) / (2 * radius[0] + 1))
    bit_count = min(32 // dimension, _COORDINATE_BITS)
    coarse_shift = _COORDINATE_BITS - bit_count
    shifts = jnp.array([max(coarse_shift - bit_count, 0), coarse_shift], jnp.uint32)

    def make_keys(cells: Array, shift: Array) -> Array:
        keys = jnp.zeros(cells.shape[1], jnp.uint32)
        for axis in range(dimension):
            for bit in range(bit_count):
                keys |= ((cells[axis] >> shift >> bit) & 1) << (bit * dimension + axis)
        return keys

    def sort_pass(index: Array, order: Array) -> Array:
        keys = make_keys(cells, shifts[index])[order]
        return lax.sort_key_val(keys, order, is_stable=True)[1]

    is_equal = functools.reduce(
        jnp.logical_and, [row[:, None] == row[None] for row in cells[:, probes] >> coarse_shift]
    )
    is_too_coarse = (jnp.tril(is_equal, -1) & (counts > 0)[None]).sum() > _MAX_EQUAL_KEYS
    first_pass = jnp.where(is_needed, jnp.where(is_too_coarse & (dimension > 1), 0, 1), 2)
    return control_flow.fori_loop(first_pass, 2, sort_pass, identity)


def _quantize(scaled: Array) -> Array:
    """Map coordinates to integers, on a scale that is logarithmic far from zero."""
    warped = jnp.sign(scaled) * jnp.log1p(abs(scaled))
    lower, upper = warped.min(), warped.max()
    return ((warped - lower) * ((2**_COORDINATE_BITS - 4) / (upper - lower + 1e-9))).astype(
        jnp.uint32
    )
