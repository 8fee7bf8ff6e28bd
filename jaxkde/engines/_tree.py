"""A bounding-box tree with static shapes, which finds the sources that matter to each query.

Coordinates are whitened, so lengths are in bandwidths. A traversal visits batches of (query, node)
pairs depth first, and only its trip counts depend on the data. Nothing here is differentiable.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkde._core import control_flow
from jaxkde._core.axes.bounded import MAX_STRETCH, BoundedAxis
from jaxkde._core.backend import pad_last_axis, pytree, static_field
from jaxkde._core.compilation import is_accelerator_backend
from jaxkde._core.multivariate_kernels import MultivariateKernel
from jaxkde._core.numerics import log_sum_exp, matmul
from jaxkde._core.points import Points
from jaxkde.engines._base import Sum
from jaxkde.engines._probes import compute_probe_median, select_probes
from jaxkde.engines._spatial_order import compute_spatial_order

FANOUT = 16
# Pairs of a query and a node per batch, on a CPU and on an accelerator. Beyond 2¹⁴ terms in a
# batch, XLA hands the reductions of a gradient to a CPU library that is ten times slower.
_BATCH_SIZES = (2**9, 2**16)
# A node is pruned if all sources, moved to its distance, would add less than this fraction to a
# query's sum. That bounds the total error. A local polynomial can depend on much smaller terms.
_TOLERANCE, _POLYNOMIAL_TOLERANCE = 2e-4, 1e-11
# Bound on the rounding error of a whitened coordinate, in ulps of its terms.
_WHITENING_ULPS = 4
# Relative margin on distances, for the rounding error of the bounds themselves.
_DISTANCE_MARGIN = 1e-5
# Up to this many queries, visiting every source is faster than sorting the sources.
_MAX_UNSORTED_QUERIES = 32
_ANCHOR_PROBE_COUNT = 255


class WhitenedPoints(NamedTuple):
    """Queries or sources in the tree's frame. The last axis of every field indexes points."""

    coordinates: Array
    rounding_errors: Array
    labels: Array | None
    # Of sources: the log of weight / λᵈ, and 1 / λ if the widths λ vary.
    log_heights: Array | None = None
    inverse_widths: Array | None = None


class _GhostBoundary(NamedTuple):
    """A boundary across which sources have ghost points, as whitened positions along a column."""

    query_boundary: Array
    source_boundary: Array
    # The inward direction of each boundary. At a bound, the second is divided by `MAX_STRETCH`.
    query_direction: Array
    source_direction: Array


@pytree
class Tree:
    """Leaves of consecutive sources in `order`, under inner nodes with `FANOUT` children each.

    Inner nodes are numbered from the root downward, and the leaves follow them.
    """

    order: Array
    # Per inner node: the index of its first child.
    first_children: Array
    # Per child, with shape (..., inner nodes, FANOUT): the lower corner of its box, the negated
    # upper corner, and the least 1 / λ if the widths vary. All are infinite for an empty child.
    minima: Array
    # Per child, if the sum has `labels`: the least label, and the complement (~) of the greatest.
    label_minima: Array | None
    # Per child: one of its sources, whose term is a lower bound on a sum.
    representatives: WhitenedPoints
    ghost_boundaries: tuple[tuple[_GhostBoundary, ...], ...]
    # The log of the tolerance, divided by the total height of the sources.
    log_tolerance: Array
    kernel: MultivariateKernel = static_field()
    depth: int = static_field()


def get_leaf_size(dimension: int) -> int:
    """Return the sources per leaf; more in high dimensions, where boxes prune less."""
    return 16 if dimension <= 3 else 32


def whiten_points(problem: Sum) -> tuple[WhitenedPoints, WhitenedPoints, Callable[[Array], Array]]:
    """Return the queries and sources in the tree's frame, and the map from positions to it."""
    points, log_weights = problem.dataset.points, jnp.asarray(problem.dataset.get_log_weights())
    targets, labels = problem.get_aligned_targets()
    valid_mask, whitening = log_weights != -jnp.inf, problem.bandwidth.inverse()
    probes, counts = select_probes(valid_mask, _ANCHOR_PROBE_COUNT)
    anchor = compute_probe_median(points.high[:, probes], counts > 0)

    def transform(matrix: Array, offsets: Array) -> Array:
        return sum(matrix[:, k, None] * row[None] for k, row in enumerate(offsets))  # type: ignore[return-value]

    def whiten(points: Points, labels: Array | None) -> WhitenedPoints:
        offsets = points.high - anchor[:, None] + (0 if points.low is None else points.low)
        ulp = _WHITENING_ULPS * jnp.finfo(offsets.dtype).eps
        errors = ulp * transform(abs(whitening), abs(offsets)).max(axis=0)
        return WhitenedPoints(transform(whitening, offsets), errors, labels)

    log_heights, inverse_widths = log_weights - log_weights.max(), None
    if problem.log_widths is not None:
        log_widths = jnp.where(valid_mask, problem.log_widths, 0)
        log_heights -= points.dimension * log_widths
        inverse_widths = jnp.exp(-log_widths)
    sources = whiten(points, labels[1])._replace(
        log_heights=log_heights, inverse_widths=inverse_widths
    )
    return whiten(targets, labels[0]), sources, lambda x: matmul(whitening, x - anchor)


def build_tree(problem: Sum, query_count: Array) -> tuple[Tree, WhitenedPoints]:
    """Build the tree of the sources for `query_count` queries, and whiten all queries."""
    queries, sources, whiten = whiten_points(problem)
    assert sources.log_heights is not None
    (dimension, row_count), valid_mask = sources.coordinates.shape, sources.log_heights != -jnp.inf
    is_sorted = query_count > _MAX_UNSORTED_QUERIES
    order = compute_spatial_order(sources.coordinates, valid_mask, is_sorted)
    errors = sources.rounding_errors[None]
    fields = [sources.coordinates - errors, -sources.coordinates - errors]
    fields += [] if sources.inverse_widths is None else [sources.inverse_widths[None]]

    span = get_leaf_size(dimension)
    minima = jnp.where(valid_mask[None], jnp.concatenate(fields), jnp.inf)[:, order]
    levels, label_minima = _reduce_levels(minima, span, jnp.inf), None
    if problem.labels is not None:
        labels, fill = problem.labels[1], np.iinfo(problem.labels[1].dtype).max
        label_fields = jnp.where(valid_mask[None], jnp.stack([labels, ~labels]), fill)[:, order]
        label_minima = jnp.concatenate(_reduce_levels(label_fields, span, fill), axis=1)
    first_rows = [
        span * FANOUT ** (len(levels) - 1 - depth) * np.arange(level[0].size).reshape(-1, FANOUT)
        for depth, level in enumerate(levels)
    ]
    level_ends = np.cumsum([level.shape[1] for level in levels])
    first_children = [
        end + FANOUT * np.arange(level.shape[1])
        for end, level in zip(level_ends, levels, strict=True)
    ]
    rows = order[np.minimum(np.concatenate(first_rows), row_count - 1).astype(np.int32)]
    tolerance = _TOLERANCE if problem.basis is None else _POLYNOMIAL_TOLERANCE
    tree = Tree(
        order,
        jnp.asarray(np.concatenate(first_children), jnp.int32),
        jnp.concatenate(levels, axis=1),
        label_minima,
        jax.tree.map(lambda field: field[..., rows], sources),
        tuple(_list_ghost_boundaries(problem, k, whiten) for k in range(dimension)),
        math.log(tolerance) - log_sum_exp(sources.log_heights),
        problem.kernel,
        len(levels),
    )
    return tree, queries


def _reduce_levels(fields: Array, leaf_size: int, fill: float) -> list[Array]:
    """Compute the minima of the (k, n) sorted `fields` per child, for each level from the root."""
    groups = _split_groups(fields, leaf_size, fill)
    levels: list[Array] = []
    while not levels or groups.shape[1] > 1:
        groups = _split_groups(groups.min(axis=-1), FANOUT, fill)
        levels.insert(0, groups)
    return levels


def _split_groups(minima: Array, size: int, fill: float) -> Array:
    padded = pad_last_axis(minima, -(-minima.shape[1] // size) * size, fill)
    return padded.reshape(len(minima), -1, size)


def _list_ghost_boundaries(
    problem: Sum, column: int, whiten: Callable[[Array], Array]
) -> tuple[_GhostBoundary, ...]:
    """A ghost point is reflected at a bound, or enters from the opposite end of a period."""
    axis, dimension = problem.domain.get_axis(column), problem.dataset.points.dimension
    boundaries = [
        (whiten(jnp.full(dimension, position.high + position.low))[column], jnp.asarray(1.0 * sign))
        for position, sign in axis.get_boundaries()
    ]
    is_bounded = isinstance(axis, BoundedAxis)
    return tuple(
        _GhostBoundary(near, far, near_sign, far_sign / MAX_STRETCH if is_bounded else far_sign)
        for (near, near_sign), (far, far_sign) in zip(
            boundaries, boundaries if is_bounded else boundaries[::-1], strict=True
        )
    )


def get_batch_size() -> int:
    return _BATCH_SIZES[is_accelerator_backend()]


def _compact_indices(mask: Array, capacity: int) -> tuple[Array, Array]:
    """Return the indices in `mask`, padded with zeros to `capacity`, and their count."""
    ranks = jnp.cumsum(mask, dtype=jnp.int32)
    slots, indices = jnp.where(mask, ranks - 1, capacity), jnp.arange(len(mask), dtype=jnp.int32)
    return jnp.zeros(capacity, jnp.int32).at[slots].set(indices, mode="drop"), ranks[-1]


def _fold_range[State](
    entries: Array, start: Any, end: Array, function: Callable[..., State], state: State
) -> State:
    """Call `state = function(batch, valid_mask, state)` on batches of `entries[start:end]`."""
    size = get_batch_size()

    def fold_batch(index: Array, state: State) -> State:
        first = start + index * size
        valid_mask = first + jnp.arange(size, dtype=jnp.int32) < end
        return function(lax.dynamic_slice_in_dim(entries, first, size), valid_mask, state)

    return control_flow.fori_loop(jnp.int32(0), -((start - end) // size), fold_batch, state)


def fold_batches[State](
    mask: Array, function: Callable[[Array, Array, State], State], state: State
) -> State:
    """Call `state = function(indices, valid_mask, state)` on batches of the indices in `mask`."""
    indices, count = _compact_indices(mask, len(mask) + get_batch_size())
    return _fold_range(indices, 0, count, function, state)


def visit_leaves(
    tree: Tree,
    queries: WhitenedPoints,
    query_count: Array,
    log_floors: Array,
    visit: Callable[[Array, Array, Array, Array, Any], tuple[Array, Any]],
    state: Any,
) -> Any:
    """Visit each leaf that can contribute to the sums at the first `query_count` of one batch.

    `log_floors` are lower bounds on the log sums of height × profile. Each batch of pairs goes to
    `log_floors, state = visit(query_indices, leaf_indices, valid_mask, log_floors, state)`.
    """
    size, inner_count = len(log_floors), len(tree.first_children)
    slots = jnp.arange(size, dtype=jnp.int32)

    def visit_pairs(pairs: Array, valid_mask: Array, carry: Any) -> Any:
        leaves = jnp.where(valid_mask, pairs[:, 1] - inner_count, 0)
        return visit(pairs[:, 0], leaves, valid_mask, *carry)

    def expand_nodes(carry: Any) -> Any:
        stack, top, log_floors, state = carry
        bottom = jnp.maximum(top - size, 0)
        query_indices, nodes = lax.dynamic_slice_in_dim(stack, bottom, size).T
        valid_mask = bottom + slots < top
        points = jax.tree.map(lambda field: field[..., query_indices, None], queries)
        sources = jax.tree.map(lambda field: field[..., nodes, :], tree.representatives)
        log_terms = _bound_term_below(tree.kernel, points, sources).max(axis=1)
        log_floors = log_floors.at[query_indices].max(jnp.where(valid_mask, log_terms, -jnp.inf))
        thresholds = jnp.where(valid_mask, log_floors[query_indices] + tree.log_tolerance, jnp.inf)
        log_bounds = _bound_profile_above(tree, points, tree.minima[:, nodes])
        kept_mask = (log_bounds >= thresholds[:, None]) & (log_bounds > -jnp.inf)
        if tree.label_minima is not None:  # Skip a node that holds only the query's own group.
            least, complement = tree.label_minima[:, nodes]
            kept_mask &= (least != points.labels) | (~complement != points.labels)

        indices, count = _compact_indices(kept_mask.ravel(), size * FANOUT)
        parents, children = jnp.divmod(indices, FANOUT)
        first_children = tree.first_children[nodes]
        pairs = jnp.stack([query_indices[parents], first_children[parents] + children], axis=1)
        stack = lax.dynamic_update_slice_in_dim(stack, pairs, bottom, axis=0)
        # The stack is ordered by depth, so any leaves are on top.
        top = bottom + (kept_mask & (first_children < inner_count)[:, None]).sum(dtype=jnp.int32)
        return (
            stack,
            top,
            *_fold_range(stack, top, bottom + count, visit_pairs, (log_floors, state)),
        )

    # Pairs of a query and a node. Each level adds at most the children of one batch.
    stack = jnp.zeros(((tree.depth * FANOUT + 2) * size, 2), jnp.int32).at[:size, 0].set(slots)
    first = stack, query_count, log_floors, state
    return control_flow.while_loop(lambda carry: carry[1] > 0, expand_nodes, first)[3]


def _bound_term_below(
    kernel: MultivariateKernel, queries: WhitenedPoints, sources: WhitenedPoints
) -> Array:
    scale = (1 + _DISTANCE_MARGIN) * (
        1 if sources.inverse_widths is None else sources.inverse_widths
    )
    errors = queries.rounding_errors + sources.rounding_errors
    pairs = zip(queries.coordinates, sources.coordinates, strict=True)
    log_terms = kernel.log_profile([(abs(q - x) + errors) * scale for q, x in pairs])
    assert sources.log_heights is not None
    is_excluded = sources.log_heights == -jnp.inf
    if queries.labels is not None:
        is_excluded |= queries.labels == sources.labels
    return jnp.where(is_excluded, -jnp.inf, log_terms + sources.log_heights)


def _bound_profile_above(tree: Tree, queries: WhitenedPoints, minima: Array) -> Array:
    """Bound the log profile between each query and any source, or ghost point, of a node."""
    dimension, distances = len(tree.ghost_boundaries), []
    scale = (1 - _DISTANCE_MARGIN) * (minima[-1] if len(minima) > 2 * dimension else 1)
    for k, (q, ghost_boundaries) in enumerate(
        zip(queries.coordinates, tree.ghost_boundaries, strict=True)
    ):
        lower, upper = minima[k], -minima[dimension + k]
        distance = jnp.maximum(lower - q, q - upper)
        for boundary in ghost_boundaries:
            depths = [
                (x - boundary.source_boundary) * boundary.source_direction for x in (lower, upper)
            ]
            query_depth = (q - boundary.query_boundary) * boundary.query_direction
            distance = jnp.minimum(distance, query_depth + jnp.minimum(*depths))
        distances.append(jnp.maximum(distance - queries.rounding_errors, 0) * scale)
    return jnp.where(minima[0] == jnp.inf, -jnp.inf, tree.kernel.log_profile(distances))
