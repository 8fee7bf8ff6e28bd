"""Leave-group-out sums on grids, in O(n^1.5) time for any sizes of the groups.

The queries of a large group get a grid sum without its sources. All other queries share one grid
sum over every source, from which the pairs within their groups are subtracted.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkde._core import control_flow
from jaxkde._core.dynamic_sum import Batch, loop_over_range, sum_batches
from jaxkde.engines._base import KernelSum, Sum
from jaxkde.engines._convolution import is_well_conditioned, supports_binning
from jaxkde.engines._general_tiles import GeneralTile, sum_with_reducer
from jaxkde.engines._leaves import PackedLeaves
from jaxkde.engines._tiles import TileOperand
from jaxkde.engines._tree import fold_batches

# Maps a sum without labels and a query mask to the sums, and the mask of the queries that remain.
type GridSum = Callable[[Sum, Array], tuple[KernelSum, Array]]

# Subtracting more than this fraction of a grid sum could exceed the tolerance. Such a query has few
# neighbours outside its group, so the tree is fast for it.
_MAX_SUBTRACTED_FRACTION = 0.15
_LEAF_SIZE = 16


class _GroupRanges(NamedTuple):
    """The queries in the order of their labels, and the leaves that hold each one's group."""

    query_order: Array
    first_leaves: Array
    # Zero for a query whose group is large.
    leaf_counts: Array


def supports_grids(problem: Sum) -> bool:
    """Return whether `problem` is a convolution, apart from labels on a leave-one-out sum."""
    return supports_binning(
        dataclasses.replace(problem, labels=None) if problem.queries is None else problem
    )


def sum_between_groups(
    sum_on_grids: GridSum, grid_pair_count: float, problem: Sum
) -> tuple[KernelSum, Array]:
    """Compute a labelled leave-one-out sum, and the mask of the queries that remain.

    One call of `sum_on_grids` takes as long as `grid_pair_count` pairs within groups.
    """
    assert problem.labels is not None
    query_labels, source_labels = problem.labels
    max_size, valid_mask = math.isqrt(int(grid_pair_count)), problem.targets.get_valid_mask()
    source_order = jnp.argsort(source_labels).astype(jnp.int32)
    sorted_labels = source_labels[source_order]
    starts, ends = (
        jnp.searchsorted(sorted_labels, query_labels, side) for side in ("left", "right")
    )
    small_mask = valid_mask & (ends - starts <= max_size)

    large_labels, large_count = _find_large_groups(sorted_labels, max_size)
    log_shift = lax.stop_gradient(problem.compute_log_scale())
    total = sum_batches(
        loop_over_range,
        large_count + small_mask.any(),
        functools.partial(_sum_one_pass, sum_on_grids),
        [((problem, log_shift, large_labels, large_count, small_mask), None)],
        jax.ShapeDtypeStruct((len(valid_mask), len(problem.terms)), problem.targets.high.dtype),
        None,
    )

    first_leaves = starts // _LEAF_SIZE
    leaf_counts = jnp.where(small_mask, -(-ends // _LEAF_SIZE) - first_leaves, 0)
    ranges = _GroupRanges(jnp.argsort(query_labels).astype(jnp.int32), first_leaves, leaf_counts)
    log_normalizer = log_shift - problem.dataset.get_max_log_weight()
    centres = None if problem.basis is None else jnp.zeros_like(problem.targets.high.T)
    within = sum_with_reducer(
        functools.partial(_reduce_within_groups, ranges, source_order, log_normalizer),
        dataclasses.replace(problem, centres=centres),
    ).total
    is_accurate = within[:, 0] < _MAX_SUBTRACTED_FRACTION * total[:, 0]
    total -= within
    if problem.basis is not None:
        is_accurate &= is_well_conditioned(problem.basis, total.T)
    sums = KernelSum(jnp.broadcast_to(log_shift, valid_mask.shape), total)
    return sums, valid_mask & ~is_accurate


def _find_large_groups(sorted_labels: Array, max_size: int) -> tuple[Array, Array]:
    """Return the labels that occur more than `max_size` times, padded, and their count."""
    indices = jnp.arange(len(sorted_labels))
    is_first = (indices == 0) | (sorted_labels != jnp.roll(sorted_labels, 1))
    is_large = is_first & (sorted_labels == jnp.roll(sorted_labels, -max_size))
    is_large &= indices + max_size < len(indices)
    first_indices = jnp.flatnonzero(is_large, size=len(indices) // max_size + 1)
    return sorted_labels[first_indices], is_large.sum(dtype=jnp.int32)


def _sum_one_pass(sum_on_grids: GridSum, batch: Batch, inputs: Any) -> Array:
    """Sum at the queries of one large group, or after those of all small ones; else return 0."""
    (index,), (problem, log_shift, large_labels, large_count, small_mask) = batch, inputs
    dataset, is_large = problem.dataset, index < large_count
    query_mask, source_mask = (labels == large_labels[index] for labels in problem.labels)
    query_mask = jnp.where(is_large, query_mask & dataset.points.get_valid_mask(), small_mask)
    dataset = dataset.with_log_weights(
        jnp.where(is_large & source_mask, -jnp.inf, dataset.get_log_weights())
    )
    sums, pending_mask = sum_on_grids(
        dataclasses.replace(problem, dataset=dataset, queries=dataset.points, labels=None),
        query_mask,
    )
    total = sums.total * jnp.exp(sums.log_shift - log_shift)[:, None]
    return jnp.where((query_mask & ~pending_mask)[:, None], total, 0)


def _reduce_within_groups(
    ranges: _GroupRanges,
    source_order: Array,
    log_shift: Array,
    tile: GeneralTile,
    queries: TileOperand,
    sources: TileOperand,
) -> KernelSum:
    """Sum `tile` over the pairs within each small group, relative to the scalar `log_shift`."""
    leaves = PackedLeaves.from_sources(sources, source_order, _LEAF_SIZE)
    queries = jax.tree.map(lambda field: jnp.moveaxis(field, -1, 0)[..., None], queries)
    shape = len(ranges.query_order), len(tile.terms)
    inputs = [((tile, log_shift), None), (queries, 0), (leaves, 1)]
    output = jax.ShapeDtypeStruct(shape, leaves.packed.dtype)
    total = sum_batches(_loop_over_leaves, ranges, _sum_leaf_pairs, inputs, output, 0)
    return KernelSum(jnp.broadcast_to(log_shift, shape[:1]), total)


def _loop_over_leaves(ranges: _GroupRanges, body: Any, state: Any) -> Any:
    """Call `body` on batches of (query indices, leaf indices, valid mask)."""

    def visit_batch(ranks: Array, valid_mask: Array, state: Any) -> Any:
        rows = ranges.query_order[ranks]
        first, counts = (
            ranges.first_leaves[rows],
            jnp.where(valid_mask, ranges.leaf_counts[rows], 0),
        )

        def visit_leaves(k: Array, state: Any) -> Any:
            return body((rows, jnp.where(k < counts, first + k, 0), k < counts), state)

        return control_flow.fori_loop(jnp.int32(0), counts.max(), visit_leaves, state)

    return fold_batches(ranges.leaf_counts[ranges.query_order] > 0, visit_batch, state)


def _sum_leaf_pairs(batch: Batch, constants: Any, queries: Any, leaves: PackedLeaves) -> Array:
    """Sum the terms of each query with the sources of its leaf that have its label."""
    (tile, log_shift), sources = constants, leaves.unpack()
    assert sources.log_weights is not None
    is_member = batch[2][:, None] & (sources.labels == queries.labels)
    log_weights = jnp.where(is_member, sources.log_weights, -jnp.inf)
    sums = jax.vmap(tile)(
        queries._replace(labels=None), sources._replace(log_weights=log_weights, labels=None)
    )
    return sums.total[:, 0] * jnp.exp(sums.log_shift - log_shift)
