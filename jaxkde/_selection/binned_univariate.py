"""Select h for one large host column from its counts on a fine grid."""

import math

import numpy as np

from jaxkde._core.axes.unbounded import SplitCoordinate
from jaxkde._core.backend import is_on_host
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.domain import Domain
from jaxkde._core.points import Points, encode_count
from jaxkde._core.spacing import Spacing
from jaxkde._core.statistics import NORMAL_IQR, SampleStatistics
from jaxkde._core.ties import ValueCounts, count_replicas
from jaxkde._selection.boundary_extension import extend_with_taper
from jaxkde._selection.plugin_univariate import SPECTRAL_SELECTORS
from jaxkde._selection.sorted_sample import SortedSample

_MIN_ROWS = 2**15
_CHUNK_SIZE = 2**16
# Cells per expected h, which is the normal reference at first and then the previous cell width.
_CELLS_PER_BANDWIDTH = 32
# Per attempt, the number of cells on each side of the median. Rows outside are grouped by value.
_WINDOW_RADII = (2**13, 2**16, 2**16)
_MIN_RESOLVED_CELLS = 5
# The working precision must resolve a row's position to this fraction of a cell.
_MAX_POSITION_ERROR = 2.0**-6


def select_from_bin_counts(
    name: str, dataset: WeightedDataset, domain: Domain
) -> np.ndarray | None:
    """Select the Gaussian h, of shape (1,). Return None if binning does not apply or resolve it."""
    points = dataset.points
    if name not in SPECTRAL_SELECTORS or points.dimension > 1 or points.size < _MIN_ROWS:
        return None
    has_per_row_gradients = any(
        len(gradient) > 1
        for axis in domain.axes
        for gradient in getattr(axis, "log_density_gradients", ())
    )
    if not is_on_host(dataset, domain) or has_per_row_gradients or dataset.has_groups:
        return None
    rows = (
        slice(int(points.get_length()))
        if dataset.has_equal_weights
        else dataset.get_valid_indices()
    )
    values, weights = np.asarray(points.high)[0, rows], None
    total = size = float(len(values))
    if not dataset.has_equal_weights:
        weights = np.exp(np.asarray(dataset.stored_log_weights)[rows], dtype=np.float64)
        total = weights.sum()
        size = total**2 / np.square(weights).sum()
    if len(values) < _MIN_ROWS or size < len(values) / 16:
        return None

    sorted_values = np.sort(values)
    spacing = Spacing.from_sorted_columns(sorted_values[None, None], len(values))
    step = float(spacing.rounding_step[0])
    # The cell width only has to be fine enough, so the weights need not enter it.
    low, center, high = sorted_values[np.arange(1, 4) * len(values) // 4].astype(np.float64)
    scale = (high - low) / NORMAL_IQR
    if high - low <= spacing.tie_tolerance[0]:
        scale = sorted_values.std(dtype=np.float64)
    if step:  # Rounded values must lie at the cell centers.
        center -= math.remainder(center - sorted_values[spacing.grid_index[0]], step)
    cell_width = scale * (size / _count_sample_replicas(sorted_values)) ** -0.2
    for radius in _WINDOW_RADII:
        cell_width = cell_width / _CELLS_PER_BANDWIDTH
        # An odd number of steps, so that no value lies on an edge.
        cell_width = step * (2 * (cell_width / step // 2) + 1) if step else cell_width
        limits = np.finfo(values.dtype)
        if (
            not max((abs(center) + radius * cell_width) * limits.eps, limits.tiny)
            < _MAX_POSITION_ERROR * cell_width
        ):
            return None
        if weights is None:
            cells, counts = _count_sorted_cells(sorted_values, center, cell_width, radius)
            masses = counts
        else:
            cells, counts, masses = _sum_weighted_cells(values, weights, center, cell_width, radius)
        gaps, masses, one = np.diff(cells), masses / total, np.ones(())
        discounts, independent_size = ValueCounts(gaps, counts).discount_ties(masses, size, True)
        sample = SortedSample.from_masses(gaps, discounts * masses, independent_size, one)
        if domain.axes:
            sample = _extend_at_boundaries(
                sample, center + cell_width * cells, cell_width, dataset, domain
            )
        width = SPECTRAL_SELECTORS[name](sample)
        if width >= _MIN_RESOLVED_CELLS or cell_width == step:
            return np.array([max(width * cell_width, step / 2)])
    return None


def _count_sample_replicas(sorted_values: np.ndarray) -> float:
    """Return k if every value occurs k times. A unique maximum saves the pass over the values."""
    if sorted_values[-1] != sorted_values[-2]:
        return 1.0
    run_starts = np.flatnonzero(np.diff(sorted_values, prepend=-np.inf))
    return float(count_replicas(np.diff(run_starts, append=len(sorted_values))))


def _extend_at_boundaries(
    sample: SortedSample,
    offsets: np.ndarray,
    cell_width: float,
    dataset: WeightedDataset,
    domain: Domain,
) -> SortedSample:
    """Append tapered ghost points beyond the boundaries to the binned sample."""
    points = Points(
        dataset.points.origin,
        *SplitCoordinate.from_offset(offsets[None])[:2],
        encode_count(len(offsets)),
    )
    cells = WeightedDataset(points, None).with_log_weights(np.log(sample.weights))
    extended, weight_ratio = extend_with_taper(cells, domain, [sample.scale * cell_width])
    statistics = SampleStatistics.from_dataset(extended)
    gaps = np.diff(statistics.sorted_columns[0][0]) * statistics.units / cell_width
    return SortedSample.from_masses(
        gaps, statistics.sorted_columns[1][0], sample.size * weight_ratio, sample.step
    )


def _count_sorted_cells(
    values: np.ndarray, center: float, cell_width: float, radius: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted occupied cells, indexed from `center`, with their counts."""
    inside = np.arange(-radius, radius + 1)
    edges = center + cell_width * np.append(inside - 0.5, radius + 0.5)
    bounds = np.searchsorted(values, edges.astype(values.dtype))
    below, above = (
        np.round((part.astype(np.float64) - center) / cell_width)
        for part in (values[: bounds[0]], values[bounds[-1] :])
    )
    cells = np.r_[np.minimum(below, -radius), inside, np.maximum(above, radius)]
    starts = np.flatnonzero(np.diff(cells, prepend=-np.inf))
    counts = np.add.reduceat(
        np.r_[np.ones(len(below)), np.diff(bounds), np.ones(len(above))], starts
    )
    return cells[starts[counts > 0]], counts[counts > 0]


def _sum_weighted_cells(
    values: np.ndarray, weights: np.ndarray, center: float, cell_width: float, radius: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Like `_count_sorted_cells` for unsorted `values`. Also return each cell's total weight."""
    size, chunk_size = 2 * radius + 1, max(_CHUNK_SIZE, 4 * radius)
    counts: np.ndarray = np.zeros(size)
    masses, outside = np.zeros(size), [np.zeros(0, np.intp)]
    for start in range(0, len(values), chunk_size):
        rows = slice(start, start + chunk_size)
        with np.errstate(over="ignore"):
            coordinates = values[rows] - float(center)
            coordinates *= float(1 / cell_width)
        coordinates += radius + 0.5
        # The cell at either end collects the rows outside the window.
        indices = coordinates.clip(0, size - 1, out=coordinates).astype(np.intp)
        chunk_counts = np.bincount(indices, minlength=size)
        counts += chunk_counts
        masses += np.bincount(indices, weights[rows], size)
        if chunk_counts[0] or chunk_counts[-1]:
            outside.append(start + np.flatnonzero((coordinates < 1) | (coordinates == size - 1)))

    inside, outside_indices = 1 + np.flatnonzero(counts[1:-1]), np.concatenate(outside)
    outside_cells = np.round((values[outside_indices].astype(np.float64) - center) / cell_width)
    cells, groups = np.unique(np.r_[inside - radius, outside_cells], return_inverse=True)
    counts = np.bincount(groups, np.r_[counts[inside], np.ones(len(outside_indices))])
    return cells, counts, np.bincount(groups, np.r_[masses[inside], weights[outside_indices]])
