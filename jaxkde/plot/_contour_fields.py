"""Evaluate a density where its contours need it, and draw them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.tri import Triangulation

from jaxkde._core.numerics import safe_log
from jaxkde._estimators.cell_representatives import compute_kernel_scale
from jaxkde._estimators.kde import KDE
from jaxkde._estimators.wrapping import get_estimator
from jaxkde.engines._convolution import TOLERANCE
from jaxkde.plot._axes import evaluate_grid
from jaxkde.plot._bias_correction import compute_corrected_grid, compute_corrected_log_levels
from jaxkde.plot._contour_mesh import (
    LOG_ZERO_OFFSET,
    ContourField,
    evaluate_logpdf,
    make_contour_mesh,
)

_NODES_PER_DEVIATION = 2
_MIN_AXIS_NODES, _MAX_GRID_NODES = 128, 2**18
# Below this fraction of the peak, the error of `KDE.grid` could move a contour visibly.
_MIN_ACCURATE_FRACTION = 20 * TOLERANCE


def choose_grid_shape(model: KDE, limits: np.ndarray) -> list[int]:
    """Return the nodes per axis, as powers of two, that resolve the kernel within `limits`."""
    estimator, spans = get_estimator(model), np.zeros(len(limits))
    if columns := estimator.continuous_columns:
        whitening = np.linalg.inv(compute_kernel_scale(estimator)[np.ix_(columns, columns)])
        spans[columns] = np.ptp(limits[columns], axis=1) * np.linalg.norm(whitening, axis=0)
    if estimator.log_widths is not None:
        spans /= np.asarray(model.widths)[estimator.dataset.get_valid_indices()].min()
    counts = np.maximum(_NODES_PER_DEVIATION * spans, _MIN_AXIS_NODES)
    return [2 ** math.ceil(math.log2(count)) for count in counts]


def make_contour_field(
    model: KDE, masses: np.ndarray, limits: np.ndarray, correct_bias: bool = False
) -> ContourField:
    """Evaluate an untyped model over (2, 2) `limits`: on a grid if one resolves it, or on a mesh.

    `correct_bias` applies only on a grid.
    """
    shape = choose_grid_shape(model, limits)
    fits_grid = get_estimator(model).kernel.is_gaussian and math.prod(shape) <= _MAX_GRID_NODES
    if fits_grid and correct_bias:
        grid = compute_corrected_grid(model, shape, limits)
        log_levels = compute_corrected_log_levels(model, grid, masses)
        return _make_grid_field(_make_nodes(shape, limits), grid.values, log_levels)
    log_levels = np.asarray(model.log_level(masses), np.float64)
    if fits_grid:
        nodes = _make_nodes(shape, limits)
        values = evaluate_grid(model, shape, limits)
        min_level, peak = np.exp(log_levels.min()), values.max()
        if 2 * TOLERANCE * peak < min_level and peak > 0:
            if min_level < _MIN_ACCURATE_FRACTION * peak:
                mask = (values > min_level - TOLERANCE * peak) & (
                    values < _MIN_ACCURATE_FRACTION * peak
                )
                values[mask] = np.exp(evaluate_logpdf(model, nodes[mask]))
            return _make_grid_field(nodes, values, log_levels)
    return make_contour_mesh(model, log_levels, limits)


def _make_nodes(shape: list[int], limits: np.ndarray) -> np.ndarray:
    axes = [np.linspace(low, high, size) for (low, high), size in zip(limits, shape, strict=True)]
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)


def _make_grid_field(nodes: np.ndarray, values: np.ndarray, log_levels: np.ndarray) -> ContourField:
    """Take the logarithm of `values`, with finite substitutes for zero densities and levels."""
    log_zero = np.log(values[values > 0].min()) - LOG_ZERO_OFFSET
    log_densities = np.maximum(safe_log(values), log_zero - LOG_ZERO_OFFSET)
    return ContourField(nodes, None, log_densities, np.unique(np.maximum(log_levels, log_zero)))


def draw_contours(
    ax: Axes,
    field: ContourField,
    to_axes: Callable[[np.ndarray], list[np.ndarray]],
    view: np.ndarray,
    fill_opacity: float,
    style: dict[str, Any],
) -> None:
    """Draw `field`, and scale the axes to the (2, 2) `view`. `to_axes` converts to axis units."""
    levels, is_grid = field.log_levels, field.triangles is None
    arguments: tuple[Any, ...]
    if is_grid:  # A date axis would take the numbers of a 2-D array for dates.
        x, y = to_axes(field.nodes[:, 0])[0], to_axes(field.nodes[0])[1]
        arguments = x, y, field.log_densities.T
    else:
        x, y = to_axes(field.nodes)
        arguments = Triangulation(x, y, field.triangles), field.log_densities
    draw_lines: Any = ax.contour if is_grid else ax.tricontour
    draw_regions: Any = ax.contourf if is_grid else ax.tricontourf
    data_limits = ax.dataLim.frozen()
    # matplotlib would dash the contours at negative levels.
    style = {"linewidths": 1, "linestyles": "solid", "zorder": 2} | style
    contour_sets = [draw_lines(*arguments, levels, **style)]
    if fill_opacity:
        line_colors = np.resize(contour_sets[0].get_edgecolor(), (len(levels), 4))
        opacities = fill_opacity * np.arange(1, len(levels) + 1) / len(levels)
        edges = [*levels, max(levels[-1], field.log_densities.max()) + 1]
        colors = to_rgba_array(line_colors, opacities)
        contour_sets.append(draw_regions(*arguments, edges, colors=colors))
    # The field extends beyond the view, so autoscaling must ignore it.
    ax.dataLim.set(data_limits)
    axis_limits = to_axes(view.T)
    ax.update_datalim(np.transpose(axis_limits))
    for contour_set in contour_sets:
        contour_set.sticky_edges.x[:], contour_set.sticky_edges.y[:] = axis_limits
    ax.autoscale_view()
