"""A host-side bounding-box tree that finds the significant sources of queries in sparse regions."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np

from jaxkde._core.multivariate_kernels import MultivariateKernel, RadialKernel
from jaxkde.engines._pair_list import PairList

_FANOUT = 8
# A node is pruned if it adds less than this fraction to a query's sum. A criterion averages over
# queries, so it uses the larger threshold, unless weights are unequal: many light rows add up.
_LOG_PRUNE_THRESHOLD, _LOG_CRITERION_PRUNE_THRESHOLD = math.log(1e-6), math.log(3e-5)
# Factor by which the kernel's axis ratio may change while a neighbour list is reused.
_MAX_SHAPE_CHANGE = 1.25
# A node is replaced by its centroid if radius × distance is below this tolerance ε. The relative
# error is then ε² / 2 for a sum, and ε for a mean of values.
_SUM_TOLERANCE, _VALUE_TOLERANCE = 0.02, 5e-4
_PAIRS_PER_BATCH = 2**20


def supports_host_tree(kernel: MultivariateKernel) -> bool:
    """Return whether the kernel profile has a cheap upper bound at any distance."""
    return kernel.is_gaussian or all(
        math.isfinite(column.support) for column in kernel.column_kernels
    )


@dataclasses.dataclass(frozen=True)
class _Level:
    """One tree level. A node groups `_FANOUT` nodes of the level below; level 0 is the points."""

    # Centroids in the first d rows, and the means of any values in the rest.
    means: np.ndarray
    log_masses: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    def make_parent_level(self) -> "_Level":
        max_log_mass = _reduce_groups(np.maximum, self.log_masses)
        relative_masses = (
            self.log_masses.reshape(-1, _FANOUT) - np.maximum(max_log_mass, -1e300)[:, None]
        )
        total = np.maximum(
            _reduce_groups(np.add, np.exp(relative_masses, out=relative_masses).reshape(-1)), 1
        )
        means = np.einsum(
            "kgf,gf->kg", self.means.reshape(len(self.means), -1, _FANOUT), relative_masses
        )
        return _Level(
            _pad_to_groups(means / total),
            _pad_to_groups(max_log_mass + np.log(total), -np.inf),
            _pad_to_groups(_reduce_groups(np.minimum, self.lower)),
            _pad_to_groups(_reduce_groups(np.maximum, self.upper)),
        )


def _reduce_groups(operation: np.ufunc, array: np.ndarray) -> np.ndarray:
    """Reduce each group of `_FANOUT` by halving, since NumPy is slow on a short last axis."""
    for _ in range(_FANOUT.bit_length() - 1):
        array = operation(array[..., ::2], array[..., 1::2])
    return array


def _pad_to_groups(array: np.ndarray, fill: float | None = None) -> np.ndarray:
    """Pad to a multiple of `_FANOUT` with `fill`, or by repeating the last entry if it is None."""
    widths = [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % _FANOUT)]
    if not widths[-1][1]:
        return array
    return (
        np.pad(array, widths, "edge")
        if fill is None
        else np.pad(array, widths, constant_values=fill)
    )


class Tree:
    """Whitened sources in Morton order, with a hierarchy of bounding boxes over index ranges."""

    def __init__(
        self, points: np.ndarray, log_weights: np.ndarray, values: np.ndarray | None
    ) -> None:
        self.get_ranks: Callable[[np.ndarray], np.ndarray]
        self.has_equal_weights = not log_weights.any()
        if len(points) == 1 and values is None and self.has_equal_weights:
            # Tied rows are then interchangeable, and sorting values is four times as fast.
            means = np.sort(points)
            self.get_ranks = lambda rows, sorted_points=means[0]: np.searchsorted(
                sorted_points, points[0, rows]
            )  # type: ignore[misc]
        else:
            order = np.argsort(_compute_morton_codes(points))
            ranks = np.empty_like(order)
            ranks[order] = np.arange(len(order))
            self.get_ranks, log_weights = ranks.take, log_weights[order]
            means = (points if values is None else np.concatenate([points, values])).take(order, 1)
        means = _pad_to_groups(means)
        ordered = means[: len(points)]
        self.levels = [_Level(means, _pad_to_groups(log_weights, -np.inf), ordered, ordered)]
        while len(self.levels) < 2 or len(self.levels[-1].log_masses) > _FANOUT:
            self.levels.append(self.levels[-1].make_parent_level())
        # For each node, the largest radius among its children.
        self.max_child_radii = [np.zeros(0), np.zeros(len(self.levels[1].log_masses))] + [
            _pad_to_groups(
                _reduce_groups(np.maximum, np.linalg.norm(level.upper - level.lower, axis=0) / 2)
            )
            for level in self.levels[1:-1]
        ]

    def find_pairs(
        self,
        kernel: MultivariateKernel,
        queries: np.ndarray,
        self_indices: np.ndarray | None,
        width: float = 1.0,
        axis_ratio: float | None = None,
    ) -> Iterator[PairList]:
        """Yield a pair list per batch of `queries`, for a kernel up to `width` units wide.

        Each row of `self_indices` has one source to exclude per query, or -1. Pass `axis_ratio`,
        the ratio of the kernel's longest to shortest axis, for a compact list that stays valid
        for a criterion while the kernel's shape changes.
        """
        start, size = 0, 64
        while start < queries.shape[1]:
            batch = slice(start, min(start + size, queries.shape[1]))
            ranks = (
                np.full((1, batch.stop - start), -1)
                if self_indices is None
                else np.where(
                    self_indices[:, batch] < 0, -1, self.get_ranks(self_indices[:, batch])
                )
            )
            for k in range(1, len(ranks)):  # A row on a boundary coincides with its ghost point.
                ranks[k] += (ranks[k] == ranks[0]) & (ranks[k] >= 0)
            pairs = self._traverse(kernel, queries[:, batch], ranks, width, axis_ratio)
            yield pairs
            start = batch.stop
            size = int(
                np.clip(size * _PAIRS_PER_BATCH / (len(pairs.query_indices) + 1), 1, 16 * size)
            )

    def _traverse(
        self,
        kernel: MultivariateKernel,
        queries: np.ndarray,
        ranks: np.ndarray,
        width: float,
        axis_ratio: float | None,
    ) -> PairList:
        """Traverse breadth-first: prune negligible nodes, and replace small ones by centroids."""
        d, query_count = queries.shape
        leaves, children = self.levels[0], np.arange(_FANOUT)
        query_indices, nodes = (
            np.repeat(np.arange(query_count), _FANOUT),
            np.tile(children, query_count),
        )
        log_lower_bounds, pair_parts = np.full(query_count, -np.inf), []
        tolerance = _SUM_TOLERANCE if len(leaves.means) == d else _VALUE_TOLERANCE
        is_coarse = axis_ratio is not None and self.has_equal_weights
        log_threshold = _LOG_CRITERION_PRUNE_THRESHOLD if is_coarse else _LOG_PRUNE_THRESHOLD
        supports = [column.support for column in kernel.column_kernels]

        def squared_norm(differences: list[np.ndarray]) -> np.ndarray:
            if kernel.is_gaussian:
                return sum(difference * difference for difference in differences) / width**2  # type: ignore[return-value]
            scaled = [
                (difference / (width * support)) ** 2
                for difference, support in zip(differences, supports, strict=True)
            ]
            return sum(scaled) if isinstance(kernel, RadialKernel) else np.maximum.reduce(scaled)  # type: ignore[return-value]

        for depth in range(len(self.levels) - 1, 0, -1):
            level, query_points = self.levels[depth], [row[query_indices] for row in queries]
            below = [level.lower[k][nodes] - query_points[k] for k in range(d)]
            above = [query_points[k] - level.upper[k][nodes] for k in range(d)]
            min_squared_distance = squared_norm(
                [np.maximum(np.maximum(a, b), 0) for a, b in zip(below, above, strict=True)]
            )
            log_masses = level.log_masses[nodes]
            if kernel.is_gaussian:
                # The term of any single point in a node is a lower bound on the query's sum.
                first = np.minimum(nodes * _FANOUT**depth, len(leaves.log_masses) - 1)
                term = (
                    leaves.log_masses[first]
                    - squared_norm([query_points[k] - leaves.means[k][first] for k in range(d)]) / 2
                )
                np.maximum.at(
                    log_lower_bounds,
                    query_indices,
                    np.where((first == ranks[:, query_indices]).any(axis=0), -np.inf, term),
                )
                # At large distances, rounding can exceed the margin between a node's upper and
                # lower bounds.
                keep = (
                    log_masses - min_squared_distance * (0.5 - 1e-12)
                    > log_lower_bounds[query_indices] + log_threshold
                )
                if axis_ratio is not None:
                    # With another kernel shape, another row may be the nearest. Keep such
                    # candidates, and represent a node that subtends a small angle by one point.
                    candidate_mask = ~keep & (
                        log_masses
                        - min_squared_distance / (2 * (_MAX_SHAPE_CHANGE * axis_ratio) ** 2)
                        > log_lower_bounds[query_indices]
                    )
                    is_small = (
                        squared_norm([a + b for a, b in zip(below, above, strict=True)])
                        < min_squared_distance / 400
                    )
                    keep |= candidate_mask & ~is_small
                    candidate_indices = first[candidate_mask & is_small]
                    pair_parts.append(
                        (
                            query_indices[candidate_mask & is_small],
                            leaves.means[:, candidate_indices],
                            leaves.log_masses[candidate_indices],
                        )
                    )
            else:
                keep = (min_squared_distance <= 1 + 1e-5) & (log_masses > -np.inf)
            kept = np.flatnonzero(keep)
            query_indices, nodes = query_indices[kept], nodes[kept]

            if depth > 1:
                max_distance = np.sqrt(
                    squared_norm(
                        [np.minimum(a[kept], b[kept]) for a, b in zip(below, above, strict=True)]
                    )
                )
                radius = self.max_child_radii[depth][nodes] / width
                if kernel.is_gaussian:
                    accept_mask = radius * (max_distance + 1) <= tolerance
                else:
                    accept_mask = (radius == 0) | (
                        2 * radius / min(supports) <= tolerance * (1 - max_distance)
                    )
                accept_mask &= (ranks[:, query_indices] // _FANOUT**depth != nodes).all(axis=0)
            else:
                accept_mask = np.ones(len(nodes), bool)
            members = (nodes[accept_mask, None] * _FANOUT + children).reshape(-1)
            member_queries, child_level = (
                np.repeat(query_indices[accept_mask], _FANOUT),
                self.levels[depth - 1],
            )
            log_weights = child_level.log_masses[members]
            if depth == 1:
                log_weights[(members == ranks[:, member_queries]).any(axis=0)] = -np.inf
            pair_parts.append(
                (member_queries, np.stack([row[members] for row in child_level.means]), log_weights)
            )
            query_indices = np.repeat(query_indices[~accept_mask], _FANOUT)
            nodes = (nodes[~accept_mask, None] * _FANOUT + children).reshape(-1)

        query_indices, means, log_weights = (
            np.concatenate(parts, axis=-1) for parts in zip(*pair_parts, strict=True)
        )
        differences = np.stack([queries[k][query_indices] - means[k] for k in range(d)])
        pairs = PairList(
            query_indices.astype(np.int32), differences, log_weights, means[d:], query_count
        )
        if axis_ratio is None:
            return pairs
        squares = squared_norm(list(differences))
        if not kernel.is_gaussian:
            return pairs.select((squares <= 1 + 1e-5) & (log_weights > -np.inf))
        np.maximum.at(log_lower_bounds, query_indices, log_weights - squares / 2)
        is_candidate = (
            log_weights - squares / (2 * (_MAX_SHAPE_CHANGE * axis_ratio) ** 2)
            > log_lower_bounds[query_indices]
        )
        return pairs.select(
            is_candidate
            | (log_weights - squares / 2 > log_lower_bounds[query_indices] + log_threshold)
        )


def _compute_morton_codes(points: np.ndarray) -> np.ndarray:
    """Compute Morton codes, on a scale that is logarithmic far from the median."""
    d = len(points)
    if d == 1:
        return points[0]
    bits, codes = 63 // d, np.zeros(points.shape[1], np.int64)
    # Lookup table that interleaves 11 bits at a time, with a stride of d bits.
    interleave_table = sum(((np.arange(2**11) >> bit) & 1) << (d * bit) for bit in range(11))
    for axis, row in enumerate(points):
        centred = (row - np.median(row[:: len(row) // 255 + 1])) / 64
        warped = np.copysign(np.log1p(abs(centred)), centred)
        cells = ((warped - warped.min()) * ((2**bits - 1) / max(np.ptp(warped), 1))).astype(
            np.int64
        )
        for shift in range(0, bits, 11):
            codes |= interleave_table[(cells >> shift) & (2**11 - 1)] << (d * shift + axis)  # type: ignore[index]
    return codes
