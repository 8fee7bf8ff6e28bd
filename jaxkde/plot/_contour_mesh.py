"""A triangular mesh that resolves the contours of a density, however narrow they are.

A quadtree in whitened coordinates, where the kernel has unit variance, is refined along the
contours. The data rows mark the regions that lie between the corners of a coarse cell.
"""

import math
from typing import NamedTuple

import numpy as np
from matplotlib.tri import Triangulation

from jaxkde._core.axes.periodic import PeriodicAxis
from jaxkde._estimators.cell_representatives import (
    compute_kernel_scale,
    compute_log_kernel_peak,
    merge_rows_by_cell,
)
from jaxkde._estimators.density import DensityEstimator
from jaxkde._estimators.kde import KDE
from jaxkde._estimators.wrapping import get_estimator

# Coarsest cells along the longer side, and the most subdivisions that qhull's precision resolves.
_BASE_CELL_COUNT, _MAX_DEPTH = 32, 16
# Refinement stops before a depth with more cells than this.
_MAX_CELL_COUNT = 2**17
# Cell sizes along a contour and inside it, as fractions of the contour's radius around one row.
_CONTOUR_CELL_SIZE, _INTERIOR_CELL_SIZE = 1 / 4, 1.0
# Cells along a contour are subdivided at least this often, so that it looks smooth.
_MIN_DEPTH = 3
# Rows further than this many standard deviations of the kernel from the view are not meshed.
_MAX_VIEW_DISTANCE = 1000
# Queries are padded to this count times a power of 4, to limit recompilation.
_MIN_QUERY_COUNT = 2048
# A zero density or level is replaced by one this far below the others, in logarithm.
LOG_ZERO_OFFSET = 10.0
# Grid coordinates are complex numbers, x + iy, which NumPy can sort and search.
_CORNERS = np.array([0, 1, 1j, 1 + 1j])
_NEIGHBOURS = np.add.outer([-1, 0, 1], [-1j, 0, 1j]).ravel()


class ContourField(NamedTuple):
    """log f̂ at the nodes of a mesh or a grid, and the increasing log levels of its contours.

    A mesh has (m, 2) `nodes` and (t, 3) `triangles`. A grid has (l, m, 2) `nodes` and no triangles.
    """

    nodes: np.ndarray
    triangles: np.ndarray | None
    log_densities: np.ndarray
    log_levels: np.ndarray


def make_contour_mesh(model: KDE, log_levels: np.ndarray, view: np.ndarray) -> ContourField:
    """Mesh the contours at `log_levels` of an untyped model, in and around the (2, 2) `view`."""
    estimator = get_estimator(model)
    scale, merged = compute_kernel_scale(estimator), merge_rows_by_cell(estimator, 0.5)[0]
    rows = merged.dataset.points.get_positions()[: merged.row_count]
    rows = estimator.domain.project_to_domain(rows, estimator.dataset.points.origin)
    distances = abs(rows - rows.clip(view[:, 0], view[:, 1])) / np.linalg.norm(scale, axis=1)
    rows = rows[distances.max(axis=1) <= max(_MAX_VIEW_DISTANCE, distances.max(axis=1).min())]
    row_values = evaluate_logpdf(model, rows)
    # A level of zero, which a compact kernel can give, means the edge of the support.
    log_zero = np.append(row_values, log_levels)
    log_zero = log_zero[np.isfinite(log_zero)].min() - LOG_ZERO_OFFSET
    log_levels = np.unique(np.maximum(log_levels, log_zero))

    log_peak = float(compute_log_kernel_peak(estimator))
    radii = _compute_radii(estimator, log_peak - math.log(estimator.row_count) - log_levels)
    margin = _compute_radii(estimator, log_peak - log_levels[0]) + 1
    margin *= float(np.max(np.asarray(model.widths)))
    whitened_rows = np.linalg.solve(scale, rows.T).T
    enclosed = whitened_rows[row_values >= min(log_levels[0], row_values.max())]
    box = np.stack([enclosed.min(axis=0) - margin, enclosed.max(axis=0) + margin], axis=1)
    box = _clip_to_domain(estimator, box, np.diag(scale))
    extents = box[:, 1] - box[:, 0]
    counts = np.ceil(_BASE_CELL_COUNT * extents / extents.max())
    steps = extents / counts

    def to_positions(points: np.ndarray) -> np.ndarray:
        positions = (box[:, 0] + steps * np.stack([points.real, points.imag], axis=1)) @ scale.T
        return estimator.domain.project_to_domain(positions, estimator.dataset.points.origin, False)

    row_points = (whitened_rows - box[:, 0]) / steps
    cells = np.add.outer(np.arange(counts[0]), 1j * np.arange(counts[1])).ravel()
    points, values = [], []
    for depth in range(_MAX_DEPTH + 1):
        corners, corner_indices = np.unique(cells[:, None] + _CORNERS, return_inverse=True)
        points.append(corners / 2**depth)
        values.append(evaluate_logpdf(model, to_positions(points[-1])))
        corner_values = values[-1][corner_indices]
        minima, maxima = corner_values.min(axis=1), corner_values.max(axis=1)
        row_cells = np.floor(row_points * 2**depth) @ [1, 1j]
        indices = np.searchsorted(cells[:-1], row_cells)
        is_in_cell = cells[indices] == row_cells
        np.maximum.at(maxima, indices[is_in_cell], row_values[is_in_cell])
        is_crossed = minima[:, None] < log_levels
        max_sizes = np.where(is_crossed, _CONTOUR_CELL_SIZE, _INTERIOR_CELL_SIZE) * radii
        is_coarse = (steps.max() / 2**depth > max_sizes) | (is_crossed & (depth < _MIN_DEPTH))
        is_coarse &= maxima[:, None] >= log_levels
        cells = _subdivide_cells(cells[is_coarse.any(axis=1)], counts * 2**depth)
        if not 0 < len(cells) <= _MAX_CELL_COUNT:
            break

    nodes, indices = np.unique(np.concatenate(points), return_index=True)
    log_densities = np.nan_to_num(np.concatenate(values)[indices], neginf=2 * log_zero - log_peak)
    triangles = Triangulation(nodes.real, nodes.imag).triangles
    return ContourField(to_positions(nodes), triangles, log_densities, log_levels)


def _compute_radii(estimator: DensityEstimator, log_ratios: np.ndarray) -> np.ndarray:
    """Estimate the whitened distances at which the kernel falls by `log_ratios`; at least 1."""
    kernel = estimator.kernel.column_kernels[0]
    # The corner of a product kernel's support is √2 times as far as its side.
    support_radius = kernel.support * math.sqrt(2 / kernel.variance)
    return np.sqrt((2 * log_ratios).clip(min=1)).clip(max=support_radius)


def _clip_to_domain(estimator: DensityEstimator, box: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Clip a whitened (2, 2) `box` to the bounds, and set it to the range of a periodic column."""
    origin, box = np.asarray(estimator.dataset.points.origin, np.float64), box.copy()
    for k, axis in enumerate(estimator.domain.axes):
        for side, (end, clip) in enumerate(zip(axis.get_limits(), (max, min), strict=True)):
            if end is not None:
                bound = (origin[k] + float(end.to_float())) / scales[k]
                box[k, side] = (
                    bound if isinstance(axis, PeriodicAxis) else clip(box[k, side], bound)
                )
    return box


def _subdivide_cells(cells: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the sorted children of `cells` and of their neighbours, which a contour may enter."""
    cells = np.unique(cells[:, None] + _NEIGHBOURS)
    coordinates = np.stack([cells.real, cells.imag], axis=1)
    cells = cells[((coordinates >= 0) & (coordinates < counts)).all(axis=1)]
    return np.sort(2 * cells[:, None] + _CORNERS, axis=None)


def evaluate_logpdf(model: KDE, positions: np.ndarray) -> np.ndarray:
    """Evaluate an untyped model at (m, 2) `positions`, in one of a few padded sizes."""
    size = _MIN_QUERY_COUNT
    while size < len(positions):
        size *= 4
    return np.asarray(model.logpdf(np.resize(positions, (size, 2))), np.float64)[: len(positions)]
