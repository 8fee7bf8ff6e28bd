"""Host-side planning: inspect concrete data, and place grids where they reduce the cost."""

import dataclasses
import functools
import math

import numpy as np

from jaxkde._core.bandwidth import Bandwidth, to_matrix
from jaxkde._core.points import Points
from jaxkde.engines._base import Sum
from jaxkde.engines._binning import BinningGrid
from jaxkde.engines._convolution import BinningConfig
from jaxkde.engines._grid import MAX_CELLS
from jaxkde.engines._host_tree import Tree, supports_host_tree
from jaxkde.engines._probes import GOLDEN_RATIO

# Costs in nanoseconds on two x86 cores. Only their ratios matter.
_EXACT_PAIR_COST = 0.25
_TREE_QUERY_COST, _TREE_PAIR_COST, _TREE_SOURCE_COST = 6000, 30, 100
_CELL_COST, _STENCIL_NODE_COST = 70, 1.2
# Up to this many cells, using a grid is cheaper than estimating its benefit.
_SMALL_GRID_CELLS = 5 * 2**17
_SHARED_GRID_SIZES = (8192, 256, 48)
_QUERY_PROBES, _SOURCE_PROBES = 384, 1024


class GridPlanner:
    """A sum's points, whitened in float64, and a cost model for grids, the tree and exact sums."""

    def __init__(self, problem: Sum, ghost_source_indices: np.ndarray | None = None) -> None:
        """If the dataset ends with ghost points, `ghost_source_indices` has the row of each."""
        self.problem, self.ghost_source_indices = problem, ghost_source_indices
        factor = np.asarray(problem.bandwidth.factor, np.float64)
        self.scale = to_matrix(factor)
        widths = abs(self.scale).max(axis=1)
        self.whitening = np.linalg.inv(self.scale / widths[:, None]) / widths[None]
        self.points = problem.dataset.points
        self.targets = problem.targets

    def with_bandwidth(self, factor: np.ndarray) -> "GridPlanner":
        """Return a planner for the bandwidth `factor`, sharing the cached weights."""
        problem = dataclasses.replace(self.problem, bandwidth=Bandwidth(factor))  # type: ignore[arg-type]
        other = GridPlanner(problem, self.ghost_source_indices)
        other.log_weights, other.valid_indices = self.log_weights, self.valid_indices
        return other

    def whiten(self, points: Points, indices: np.ndarray | slice) -> np.ndarray:
        """Return H⁻¹ x for the selected points in the sources' frame, of shape (d, count)."""
        origins = [np.asarray(p.origin, np.float64) for p in (points, self.points)]
        offsets = np.asarray(points.high)[:, indices].astype(np.float64)
        if points is not self.points:
            offsets += (origins[0] - origins[1])[:, None]
        if points.low is not None:
            offsets += np.asarray(points.low)[:, indices]
        return np.einsum("kj,jn->kn", self.whitening, offsets)

    @functools.cached_property
    def log_weights(self) -> np.ndarray:
        """The log weights, relative to the largest."""
        log_weights = self.problem.dataset.get_log_weights()
        return log_weights - log_weights.max()

    @functools.cached_property
    def valid_indices(self) -> np.ndarray:
        return self.problem.dataset.get_valid_indices()

    @property
    def total_weight(self) -> np.float64:
        return (
            np.float64(len(self.valid_indices))
            if self.problem.dataset.has_equal_weights
            else np.exp(self.log_weights).sum()
        )

    @property
    def squared_weight(self) -> np.float64:
        if self.problem.dataset.has_equal_weights:
            return 1 / self.total_weight
        return np.exp(2 * self.log_weights).sum() / self.total_weight**2

    @property
    def mean_log_remaining_weight(self) -> float:
        """The weighted mean, over rows, of the log total weight of all other rows."""
        dataset = self.problem.dataset
        if dataset.has_equal_weights:
            return math.log(len(self.valid_indices) - 1)
        log_complements = dataset.get_log_complements() - dataset.get_max_log_weight()
        return float((np.exp(dataset.get_log_weights()) * log_complements).sum())

    def find_outlier_differences(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the nearest-neighbour differences and weights of the outermost rows.

        These are the outermost `count // 4` rows, with neighbours among the outermost `count`.
        """
        coordinates = self.whiten(self.points, self._valid_selector)
        centre = np.median(coordinates[:, :: coordinates.shape[1] // _SOURCE_PROBES + 1], axis=1)
        radii = functools.reduce(
            np.maximum, [abs(row - middle) for row, middle in zip(coordinates, centre, strict=True)]
        )
        outer = np.argpartition(radii, -min(count, len(radii)))[-count:]
        outer = outer[np.argsort(-radii[outer])]
        distances = _compute_chebyshev_distances(
            coordinates[:, outer[: count // 4]], coordinates[:, outer]
        )
        np.fill_diagonal(distances, np.inf)
        differences = (
            coordinates[:, outer[: count // 4]] - coordinates[:, outer[distances.argmin(axis=1)]]
        )
        return differences, np.exp(
            self.log_weights[self.valid_indices[outer[: count // 4]]]
        ) / self.total_weight

    @property
    def _valid_selector(self) -> np.ndarray | slice:
        """`valid_indices`, as a slice if they are contiguous, which avoids a copy."""
        return (
            slice(len(self.valid_indices))
            if self.valid_indices[-1] == len(self.valid_indices) - 1
            else self.valid_indices
        )

    @functools.cached_property
    def tree(self) -> Tree:
        valid_indices, source_values = self._valid_selector, self.problem.values
        values = (
            None
            if source_values is None
            else np.asarray(source_values, np.float64)[:, valid_indices]
        )
        return Tree(
            self.whiten(self.points, valid_indices), self.log_weights[valid_indices], values
        )

    def get_self_indices(self, rows: np.ndarray) -> np.ndarray:
        """Return the tree indices of `rows` and of their ghost points.

        The shape is (copies, len(rows)), with the rows first and -1 for a missing entry.
        """
        self_indices = rows[None]
        if self.ghost_source_indices is not None:
            query_index_of = np.full(self.points.size, -1, np.int32)
            query_index_of[rows] = np.arange(len(rows))
            ghost_indices = np.flatnonzero(query_index_of[self.ghost_source_indices] >= 0)
            query_indices = query_index_of[self.ghost_source_indices[ghost_indices]]
            ghost_indices += int(self.points.get_length()) - len(self.ghost_source_indices)
            while len(ghost_indices):
                first = np.unique(query_indices, return_index=True)[1]
                self_indices = np.concatenate([self_indices, np.full((1, len(rows)), -1)])
                self_indices[-1, query_indices[first]] = ghost_indices[first]
                ghost_indices, query_indices = (
                    np.delete(ghost_indices, first),
                    np.delete(query_indices, first),
                )
        is_missing = (self_indices < 0) | (self.log_weights[self_indices] == -np.inf)
        return np.where(is_missing, -1, np.searchsorted(self.valid_indices, self_indices))

    def prefers_tree(self, query_count: int) -> bool:
        """Return whether the tree is cheaper than all pairs for `query_count` queries."""
        n = self.points.size
        is_cheaper = (
            _TREE_SOURCE_COST * n + _TREE_QUERY_COST * query_count
            < _EXACT_PAIR_COST * n * query_count
        )
        return is_cheaper and supports_host_tree(self.problem.kernel)

    def choose_grid(
        self, config: BinningConfig, pending_indices: np.ndarray, is_reused: bool = False
    ) -> BinningGrid | None:
        """Return the grid that most reduces the cost of the pending queries, or None if none does.

        If `is_reused`, binning is amortized and the only alternative is a neighbour list.
        """
        spacing, cutoff_radius = config.spacing, config.cutoff_radius
        probes = self._sample_queries(pending_indices)
        bounding_box, get_shape = (
            self._get_bounding_box(pending_indices, probes),
            functools.partial(_get_grid_shape, config),
        )
        box = bounding_box
        if math.prod(get_shape(bounding_box)) > (
            _SMALL_GRID_CELLS // 8 if is_reused else _SMALL_GRID_CELLS
        ):
            costs = (
                self._estimate_costs(probes, cutoff_radius, is_reused)
                * len(pending_indices)
                / probes.shape[1]
            )
            binning_cost = (
                0
                if is_reused
                else _STENCIL_NODE_COST * config.binning_order ** len(probes) * self.points.size
            )

            def estimate_saving(box: np.ndarray) -> float:
                inside = ((probes >= box[0][:, None]) & (probes <= box[1][:, None])).all(axis=0)
                cells = math.prod(get_shape(box))
                return (
                    costs[inside].sum() - _CELL_COST * cells - binning_cost
                    if cells <= MAX_CELLS
                    else -1
                )

            box = max(
                [bounding_box, *_list_candidate_boxes(probes, costs, cutoff_radius)],
                key=estimate_saving,
            )
            if estimate_saving(box) <= 0:
                return None
        basis, inverse = self.scale * spacing, self.whitening / spacing
        shape = get_shape(box) if is_reused else _round_up_to_shared_shape(get_shape(box))
        return BinningGrid(self.scale @ box.mean(axis=0), basis, inverse, shape)

    def fits_small_grid(self, config: BinningConfig, pending_indices: np.ndarray) -> bool:
        probes = self._sample_queries(pending_indices)
        box = np.array([probes.min(axis=1), probes.max(axis=1)])
        return math.prod(_get_grid_shape(config, box)) <= 3 * _SMALL_GRID_CELLS

    def _sample_queries(self, pending_indices: np.ndarray) -> np.ndarray:
        """Subsample the queries at a golden-ratio stride, to avoid aliasing with their order."""
        count = min(len(pending_indices), _QUERY_PROBES)
        indices = (np.arange(count) * GOLDEN_RATIO % 1 * len(pending_indices)).astype(int)
        return self.whiten(
            self.targets,
            pending_indices if count == len(pending_indices) else pending_indices[indices],
        )

    def _get_bounding_box(self, pending_indices: np.ndarray, probes: np.ndarray) -> np.ndarray:
        """Return the pending queries' bounding box; for very many, a widened box of `probes`."""
        if len(pending_indices) > 2**17:
            lower, upper = probes.min(axis=1), probes.max(axis=1)
            return np.array([lower - (upper - lower) / 4, upper + (upper - lower) / 4])
        coordinates = self.whiten(self.targets, pending_indices)
        return np.array([coordinates.min(axis=1), coordinates.max(axis=1)])

    def _estimate_costs(
        self, probes: np.ndarray, cutoff_radius: float, is_reused: bool
    ) -> np.ndarray:
        """Estimate the cost of each probe query without a grid."""
        indices = self.valid_indices[:: len(self.valid_indices) // _SOURCE_PROBES + 1]
        distances = _compute_chebyshev_distances(probes, self.whiten(self.points, indices))
        neighbour_fraction = ((distances > 0) & (distances < 0.8 * cutoff_radius)).mean(axis=1)
        tree_cost = _TREE_PAIR_COST * neighbour_fraction * len(
            self.valid_indices
        ) + _TREE_QUERY_COST / (4 if is_reused else 1)
        if is_reused:
            return tree_cost
        exact_cost = np.full_like(tree_cost, _EXACT_PAIR_COST * self.points.size)
        return (
            np.minimum(tree_cost, exact_cost)
            if supports_host_tree(self.problem.kernel)
            else exact_cost
        )


def _compute_chebyshev_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compute the pairwise Chebyshev distances between points of shapes (d, m) and (d, n)."""
    return functools.reduce(
        np.maximum, [abs(a[:, None] - b) for a, b in zip(first, second, strict=True)]
    )


def _list_candidate_boxes(
    probes: np.ndarray, costs: np.ndarray, cutoff_radius: float
) -> list[np.ndarray]:
    """List boxes: trimmed quantile ranges, and the most expensive cluster at increasing radii."""
    boxes = [np.quantile(probes, [trim, 1 - trim], axis=1) for trim in (0, 0.003, 0.01, 0.03, 0.1)]
    distances = _compute_chebyshev_distances(probes, probes)
    for radius in cutoff_radius * 2.0 ** np.arange(0, 24 // len(probes), 1.5):
        is_near = distances <= radius
        cluster = probes[:, is_near[(is_near @ costs).argmax()]]
        boxes.append(
            np.array(
                [cluster.min(axis=1) - cutoff_radius / 2, cluster.max(axis=1) + cutoff_radius / 2]
            )
        )
    return boxes


def _get_grid_shape(config: BinningConfig, box: np.ndarray) -> tuple[int, ...]:
    """Return the shape of a grid that covers `box` plus the kernel margin."""
    margin = config.cutoff_radius / config.spacing + config.interpolation_order // 2 + 3
    cells = np.minimum((box[1] - box[0]) / config.spacing + 2 * margin, 2.0 * MAX_CELLS)
    return tuple(_round_up_fft_size(size) for size in cells)


def _round_up_to_shared_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Enlarge a small grid to a cube: it costs milliseconds, and each shape a second to compile."""
    size = _SHARED_GRID_SIZES[len(shape) - 1]
    return (size,) * len(shape) if max(shape) <= size else shape


def _round_up_fft_size(cells: float) -> int:
    """Round up to 2ᵏ or 3 · 2ᵏ: fast FFT sizes, and few of them, since each one compiles."""
    power = 1 << (max(math.ceil(cells), 32) - 1).bit_length()
    return 3 * power // 4 if cells <= 3 * power // 4 else power
