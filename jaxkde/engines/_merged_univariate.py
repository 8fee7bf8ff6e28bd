"""Univariate Gaussian sums that are not convolutions: adaptive bandwidths, and the cdf.

Nearly coincident rows are merged, which changes a term z bandwidths away by a relative error of
up to (z · `_CELL_SIZE`)² / 8. Cubic interpolation between nodes adds an error of up to (z ·
`_NODE_SPACING`)⁴ / 20 to the log sum.
"""

import dataclasses

import numpy as np

from jaxkde._core.axes.categorical import CategoricalAxis
from jaxkde._core.backend import device_put
from jaxkde._core.cell_groups import CellGroups
from jaxkde._core.points import Points
from jaxkde.engines._base import KernelSum, Sum
from jaxkde.engines._exact import Exact

# The first two are in bandwidths, and the third in log bandwidth.
_CELL_SIZE, _NODE_SPACING, _LOG_WIDTH_CELL_SIZE = 1 / 160, 1 / 28, 7e-4
# A log sum this far below the highest log kernel peak may be dominated by terms more than 7
# bandwidths away, so it is recomputed exactly.
_MAX_LOG_RANGE = 23.0
# Above this fraction of a sum, subtracting a row's self term amplifies the error.
_MAX_SELF_FRACTION = 0.2
# float64 resolves a query's position within its cell up to this many cells from the origin.
_MAX_CELLS = 2.0**36
_STENCIL = np.arange(-1, 3)


def supports_merging(problem: Sum) -> bool:
    """Return whether `sum_merged_univariate` can compute `problem`."""
    is_univariate = problem.dataset.points.dimension == 1 and not problem.domain.get_columns(
        CategoricalAxis
    )
    has_no_extras = all(extra is None for extra in (problem.labels, problem.values, problem.basis))
    if not (is_univariate and has_no_extras and problem.kernel.is_gaussian):
        return False
    if problem.domain.axes:
        return problem.operation == "density" and problem.queries is not None
    return problem.operation in ("density", "cumulative")


def sum_merged_univariate(problem: Sum) -> KernelSum:
    """Interpolate the sum over merged rows, and recompute inaccurate sums exactly."""
    dataset, h = problem.dataset, abs(np.asarray(problem.bandwidth.factor, np.float64).item())
    valid_indices, log_widths = dataset.get_valid_indices(), np.zeros(dataset.points.size)
    if problem.log_widths is not None:
        log_widths = np.asarray(problem.log_widths, np.float64)
    width_bins = np.floor(log_widths[valid_indices] / _LOG_WIDTH_CELL_SIZE)
    cell_sizes = _CELL_SIZE * h * np.exp(_LOG_WIDTH_CELL_SIZE * width_bins)
    groups = CellGroups.from_coordinates(
        valid_indices,
        np.stack([dataset.points.get_offsets()[0, valid_indices] / cell_sizes, width_bins]),
    )
    merged, widths = groups.merge(dataset, None if problem.log_widths is None else log_widths)
    merged_problem = dataclasses.replace(problem, dataset=merged, log_widths=widths)
    log_sums = _interpolate_log_sums(
        merged_problem, problem.targets, cell_sizes.min() * _NODE_SPACING / _CELL_SIZE
    )

    log_peaks = -problem.kernel.log_area - np.log(h) - log_widths
    within_tolerance = (
        log_sums
        > (log_peaks[valid_indices].max() if problem.operation == "density" else 0) - _MAX_LOG_RANGE
    )
    log_sums, total = np.where(within_tolerance, log_sums, 0), np.ones(len(log_sums))
    if problem.queries is None:
        total -= np.exp(np.minimum(dataset.get_log_weights() + log_peaks - log_sums, 0))
        within_tolerance &= total > 1 - _MAX_SELF_FRACTION
    dtype = dataset.points.high.dtype
    sums = device_put(KernelSum(log_sums.astype(dtype), total.astype(dtype)[:, None]))  # type: ignore[arg-type]
    return Exact().recompute(problem, sums, device_put(~within_tolerance))


def _interpolate_log_sums(problem: Sum, targets: Points, step: float) -> np.ndarray:
    """Interpolate the log sums at `targets` from nodes `step` apart; NaN if out of range."""
    points = problem.dataset.points
    shift = np.asarray(targets.origin, np.float64) - np.asarray(points.origin, np.float64)
    coordinates = (targets.get_offsets()[0] + shift) / step
    valid_mask = abs(coordinates) < _MAX_CELLS
    coordinates = np.where(valid_mask, coordinates, 0)
    groups = CellGroups.from_coordinates(np.arange(len(coordinates)), coordinates[None])
    nodes, stencils = np.unique(groups.keys + _STENCIL[:, None], return_inverse=True)
    sums = Exact()(dataclasses.replace(problem, queries=points.with_offsets(step * nodes[None])))
    log_sums = np.maximum(np.asarray(sums.log, np.float64)[:, 0], -1e30)
    coefficients = np.einsum("kj,jn->kn", np.linalg.inv(np.vander(_STENCIL)), log_sums[stencils])
    interpolated = np.polyval(coefficients[:, groups.cells], coordinates - np.floor(coordinates))
    return np.where(valid_mask, interpolated, np.nan)
