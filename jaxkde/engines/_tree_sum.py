"""A kernel sum over the leaves that a tree finds for each query."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkde._core.axes.categorical import CategoricalAxis
from jaxkde._core.backend import AnyArray
from jaxkde._core.compilation import jit_with_cpu_options, limit_vmap_batch
from jaxkde._core.dynamic_sum import Batch, sum_batches
from jaxkde._core.numerics import safe_log
from jaxkde._core.sharding import get_mesh
from jaxkde.engines._base import KernelSum, Sum
from jaxkde.engines._general_tiles import GeneralTile, sum_with_reducer
from jaxkde.engines._leaves import PackedLeaves
from jaxkde.engines._probes import select_probes
from jaxkde.engines._tiles import TileOperand
from jaxkde.engines._tree import (
    Tree,
    WhitenedPoints,
    build_tree,
    fold_batches,
    get_leaf_size,
    visit_leaves,
    whiten_points,
)

# Beyond this, boxes prune too little.
MAX_TREE_DIMENSION = 6
_QUERY_PROBE_COUNT, _SOURCE_PROBE_COUNT = 128, 2048
# The tree visits about the sources above this log profile, in a radius that boxes inflate by the
# second factor beyond three columns.
_LOG_VISITED_PROFILE, _BOX_INFLATION = -16.0, (1.1, 1.3)
# Costs of a query and of a pair in the tree, and of a pair in a general exact tile, in pairs of the
# exact engine's fused tile.
_QUERY_COST, _PAIR_COST, _UNFUSED_PAIR_COST = 20_000, 40, 3


class _Traversal(NamedTuple):
    tree: Tree
    queries: WhitenedPoints
    query_mask: Array
    # The log of the kernel's normalizing factor, which a tile includes and the tree omits.
    log_normalizer: AnyArray


def supports_tree(problem: Sum) -> bool:
    """Return whether the kernel decreases with distance, and the sources lie on one device."""
    kernel = problem.kernel
    return (
        (kernel.is_gaussian or kernel.is_polynomial)
        and problem.operation == "density"
        and problem.dataset.points.dimension <= MAX_TREE_DIMENSION
        and not problem.domain.get_columns(CategoricalAxis)
        and get_mesh(problem) is None
    )


@jax.jit
def is_tree_faster(problem: Sum) -> Array:
    """Estimate from a few probes whether the tree prunes enough to beat the exact engine."""
    queries, sources, _ = whiten_points(problem)
    assert sources.log_heights is not None
    dimension = len(queries.coordinates)
    is_query = problem.targets.get_valid_mask()
    query_indices, query_counts = select_probes(is_query, _QUERY_PROBE_COUNT)
    indices, counts = select_probes(sources.log_heights != -jnp.inf, _SOURCE_PROBE_COUNT)
    scale = 1 if sources.inverse_widths is None else sources.inverse_widths[indices][None]
    pairs = zip(queries.coordinates[:, query_indices], sources.coordinates[:, indices], strict=True)
    offsets = [(q[:, None] - x[None]) * scale / _BOX_INFLATION[dimension > 3] for q, x in pairs]
    is_visited = problem.kernel.log_profile(offsets) > _LOG_VISITED_PROFILE
    visited_counts = jnp.where(is_visited, counts[None], 0).sum(axis=1).astype(offsets[0].dtype)
    costs = _QUERY_COST + _PAIR_COST * visited_counts
    exact_cost = counts.sum().astype(costs.dtype)
    if problem.log_widths is not None or problem.basis is not None or problem.domain.axes:
        exact_cost *= _UNFUSED_PAIR_COST
    return ((costs - exact_cost) * query_counts.astype(costs.dtype)).sum() < 0


def sum_with_tree(problem: Sum, query_mask: Array) -> KernelSum:
    """Compute the sums at the queries in `query_mask`. The other sums are zero."""
    return _sum_with_tree(None, problem, query_mask)


@jit_with_cpu_options
def _sum_with_tree(_: None, problem: Sum, query_mask: Array) -> KernelSum:
    constants = lax.stop_gradient(problem)
    tree, queries = limit_vmap_batch(build_tree, 1)(constants, query_mask.sum())
    query_mask &= jnp.isfinite(queries.coordinates).all(axis=0)
    log_normalizer = -constants.kernel.log_area - constants.bandwidth.log_volume()
    traversal = _Traversal(tree, queries, query_mask, log_normalizer)
    sums = sum_with_reducer(functools.partial(_reduce_leaves, traversal), problem)
    # A NaN bandwidth or weight prunes every node, and must still reach the sums and gradients.
    return dataclasses.replace(sums, log_shift=sums.log_shift + 0 * problem.compute_log_scale())


def _reduce_leaves(
    traversal: _Traversal, tile: GeneralTile, queries: TileOperand, sources: TileOperand
) -> KernelSum:
    """Sum `tile` over the pairs of one query and one leaf that the traversal visits."""
    leaves = PackedLeaves.from_sources(
        sources, traversal.tree.order, get_leaf_size(len(sources.high))
    )
    queries = jax.tree.map(lambda field: jnp.moveaxis(field, -1, 0)[..., None], queries)
    sums = limit_vmap_batch(_sum_leaves, 1)(*lax.stop_gradient((traversal, tile, queries, leaves)))
    log_sums = sums.log_shift + safe_log(sums.total[:, 0])
    inputs = [(tile, None), ((queries, sums.log_shift), 0), (leaves, 1)]
    total = sum_batches(_loop_over_pairs, (traversal, log_sums), _scale_term, inputs, sums.total, 0)
    return dataclasses.replace(sums, total=total)


def _sum_pairs(tile: GeneralTile, queries: Any, leaves: Any, valid_mask: Array) -> KernelSum:
    """Evaluate `tile` on one query and one leaf per entry of the first axis."""
    sources = leaves.unpack()
    log_weights = jnp.where(valid_mask[:, None], sources.log_weights, -jnp.inf)
    sums = jax.vmap(tile)(queries, sources._replace(log_weights=log_weights))
    return KernelSum(sums.log_shift[:, 0], sums.total[:, 0])


def _sum_leaves(traversal: _Traversal, tile: GeneralTile, queries: Any, leaves: Any) -> KernelSum:
    """Compute the sums in one pass, rescaling each total when its largest term changes."""
    dtype, query_count = leaves.packed.dtype, len(traversal.query_mask)

    def make_zeros(count: int) -> KernelSum:
        log_shift = jnp.full(count, jnp.finfo(dtype).min, dtype)
        return KernelSum(log_shift, jnp.zeros((count, len(tile.terms)), dtype))

    def sum_batch(rows: Array, valid_mask: Array, results: KernelSum) -> KernelSum:
        batch_queries = jax.tree.map(lambda field: field[rows], queries)

        def add_leaves(
            query_indices: Array, indices: Array, mask: Array, floors: Array, sums: Any
        ) -> Any:
            operands = (
                jax.tree.map(lambda field, chosen=chosen: field[chosen], operand)
                for operand, chosen in ((batch_queries, query_indices), (leaves, indices))
            )
            parts = _sum_pairs(tile, next(operands), next(operands), mask)
            shift = sums.log_shift.at[query_indices].max(parts.log_shift)
            total = sums.total * jnp.exp(sums.log_shift - shift)[:, None]
            added = parts.total * jnp.exp(parts.log_shift - shift[query_indices])[:, None]
            sums = KernelSum(shift, total.at[query_indices].add(added))
            return jnp.maximum(floors, sums.log[:, 0] - traversal.log_normalizer), sums

        points = jax.tree.map(lambda field: field[..., rows], traversal.queries)
        floors = jnp.full(len(rows), -jnp.inf, dtype)
        sums = visit_leaves(
            traversal.tree,
            points,
            valid_mask.sum(dtype=jnp.int32),
            floors,
            add_leaves,
            make_zeros(len(rows)),
        )
        rows = jnp.where(valid_mask, rows, query_count)
        return jax.tree.map(lambda old, new: old.at[rows].set(new, mode="drop"), results, sums)

    return fold_batches(traversal.query_mask, sum_batch, make_zeros(query_count))


def _loop_over_pairs(plan: tuple[_Traversal, Array], body: Any, state: Any) -> Any:
    """Call `body` on batches of (query indices, leaf indices, valid mask), given the log sums."""
    traversal, log_sums = plan

    def visit_batch(rows: Array, valid_mask: Array, state: Any) -> Any:
        def visit(
            query_indices: Array, indices: Array, mask: Array, floors: Array, state: Any
        ) -> Any:
            return floors, body((rows[query_indices], indices, mask), state)

        points = jax.tree.map(lambda field: field[..., rows], traversal.queries)
        floors = log_sums[rows] - traversal.log_normalizer
        return visit_leaves(
            traversal.tree, points, valid_mask.sum(dtype=jnp.int32), floors, visit, state
        )

    return fold_batches(traversal.query_mask, visit_batch, state)


def _scale_term(batch: Batch, tile: GeneralTile, query_fields: Any, leaves: Any) -> Array:
    """Return each pair's contribution to its query's total, at that query's final shift."""
    queries, log_shift = query_fields
    sums = _sum_pairs(tile, queries, leaves, batch[2])
    return sums.total * jnp.exp(jnp.minimum(sums.log_shift - log_shift, 1))[:, None]
