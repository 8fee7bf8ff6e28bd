"""Plots of densities over two axes."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import QuadMesh
from matplotlib.lines import Line2D
from matplotlib.typing import ColorType

from jaxkde._core.type_aliases import Data, Numbers, Ranges
from jaxkde._estimators.density import DensityEstimator
from jaxkde._estimators.kde import KDE
from jaxkde._estimators.wrapping import get_estimator
from jaxkde._inputs.options import read_probabilities
from jaxkde._selection.result import Selection
from jaxkde.plot._axes import (
    describe_density,
    evaluate_grid,
    get_axes,
    get_period,
    get_weighted_rows,
    label_column_axis,
    pop_kde_options,
    strip_column_types,
    subsample_for_markers,
    to_axis_coordinates,
    to_plane_coordinates,
)
from jaxkde.plot._contour_fields import (
    choose_grid_shape,
    draw_contours,
    make_contour_field,
)
from jaxkde.plot._contour_mesh import ContourField
from jaxkde.plot._hue import read_hue_levels
from jaxkde.plot._legends import add_legend, choose_colors
from jaxkde.plot._limits import (
    compute_data_limits,
    compute_grid_limits,
    compute_resolutions,
    fill_limits,
    note_outside_weight,
    read_limits,
)
from jaxkde.plot._sources import read_source, smooth_to_resolution

FILL_OPACITY = 0.6
# The default view exceeds the outermost contour by this fraction of its extent on each side.
_VIEW_MARGIN = 0.08
# The shading of more groups than this would hide their contours.
_MAX_FILLED_GROUPS = 3
_MAX_HEATMAP_CELLS = 512
# A kernel with this standard deviation, in cells of a heatmap, keeps its mass to within 1%.
_MIN_KERNEL_CELLS = 0.6
# The default lower end of a logarithmic color scale, relative to the peak.
_MIN_LOG_SCALE_FRACTION = 1e-3


def contour(
    model: KDE | Selection[KDE] | Data,
    ax: Axes | None = None,
    *,
    masses: Numbers = (0.68, 0.95),
    hue: Any = None,
    adjust: float = 1.0,
    fill: bool | None = None,
    points: bool = False,
    color: ColorType | None = None,
    limits: Ranges | None = None,
    **style: Any,
) -> Axes:
    """Plot the contours log f̂(x) = `log_level(mass)` of a density of two continuous columns.

    A bandwidth that is selected for data is no finer than the axes can show.

    Args:
        model: A `KDE`, a `Selection` of one, or data.
        ax: The axes to draw on. The default is the current axes.
        masses: The probability that each contour encloses a new observation.
        hue: With data, a column name or one label per row. Each group gets its own bandwidth and
            contours. A group with one distinct row is drawn as a marker.
        adjust: A multiplier of the bandwidth. Larger values give smoother contours.
        fill: Shade the enclosed regions. The default is to shade up to three groups.
        points: Mark the observations, or 4,000 per group chosen by weight.
        color: Any matplotlib color. The default is the next in the color cycle.
        limits: (low, high), or one such pair per column. The default encloses the outermost
            contour. A note states how much of the data is outside.
        **style: With data, the arguments of `kde`. All others are passed to matplotlib's
            `contour`. `cmap` or `colors` replaces `color`, in the shading too.

    Returns:
        The axes.

    Example:
        >>> import jax, jaxkde as jk
        >>> ax = jk.plot.contour(jax.random.normal(jax.random.key(0), (60, 2)), masses=[0.5, 0.9])
    """
    groups = read_hue_levels(model, hue, pop_kde_options(style), adjust)
    estimator, group_count = groups.pooled.estimator, len(groups.sources)
    estimator.require_continuous("a contour")
    _require_two_columns(estimator, "contours need")
    masses, user_limits = read_masses(masses), read_limits(limits, estimator.schema)
    ax = get_axes(ax)
    axes = _label_plane(ax, estimator)
    central_limits = compute_data_limits(estimator, (1 - masses.max()) / 2)
    resolutions = compute_resolutions(fill_limits(user_limits, central_limits), axes)
    models = [source.make_model(resolutions) for source in groups.sources]
    max_view = compute_grid_limits(models, user_limits)
    to_axes = partial(to_plane_coordinates, ax=ax, schema=estimator.schema)
    has_color = color is not None or "cmap" in style or "colors" in style
    colors = [color] * group_count if has_color else choose_colors(ax, group_count)
    fill = group_count <= _MAX_FILLED_GROUPS if fill is None else fill
    fill_opacity = fill * FILL_OPACITY / min(group_count, 2)
    for group_model, group_color in zip(models, colors, strict=True):
        rows = get_weighted_rows(get_estimator(group_model))[0]
        if hue is not None and not np.ptp(rows, axis=0).any():
            ax.plot(*to_axes(rows[:1]), "o", color=group_color)
            continue
        field = make_contour_field(strip_column_types(group_model), masses, max_view)
        view = fill_limits(user_limits, _compute_view_limits(estimator, field, max_view))
        color_style = {} if "cmap" in style else {"colors": [group_color]}
        draw_contours(ax, field, to_axes, view, fill_opacity, color_style | style)
        if points:
            rows = np.asarray(subsample_for_markers(group_model).data, np.float64)
            x, y = to_axes(rows[((rows >= view[:, 0]) & (rows <= view[:, 1])).all(axis=1)])
            marker_color = "black" if hue is None else group_color
            ax.scatter(x, y, s=4, color=marker_color, alpha=0.4, linewidths=0)
    if groups.labels is not None:
        handles = [Line2D([], [], color=group_color) for group_color in colors]
        add_legend(ax, handles, groups.labels, groups.title)
    note_outside_weight(ax, *groups.get_weighted_rows(), estimator.schema, axes, max_view)
    return ax


def heatmap(
    model: KDE | Selection[KDE] | Data,
    ax: Axes | None = None,
    *,
    adjust: float = 1.0,
    colorbar: bool = True,
    limits: Ranges | None = None,
    **style: Any,
) -> Axes:
    """Plot the density f̂(x) of two columns as colors. Either column may be categorical.

    A bandwidth that is selected for data is no finer than the axes can show. Any kernel that is
    narrower than a cell of the 512 × 512 grid is widened to fill one.

    Args:
        model: A `KDE`, a `Selection` of one, or data.
        ax: The axes to draw on. The default is the current axes.
        adjust: A multiplier of the bandwidth. Larger values give a smoother image.
        colorbar: Add a color bar beside the axes.
        limits: (low, high), or one such pair per column. The default is that of `KDE.grid`. A note
            states how much of the data is outside.
        **style: With data, the arguments of `kde`. All others are passed to matplotlib's
            `pcolormesh`, such as `cmap`, or `norm="log"` for the top three decades.

    Returns:
        The axes.

    Example:
        >>> import jax, jaxkde as jk
        >>> ax = jk.plot.heatmap(jax.random.normal(jax.random.key(0), (60, 2)), cmap="magma")
    """
    source = read_source(model, pop_kde_options(style), adjust)
    estimator = source.estimator
    _require_two_columns(estimator, "a heatmap needs")
    ax, user_limits = get_axes(ax), read_limits(limits, estimator.schema)
    view = fill_limits(user_limits, compute_data_limits(estimator))
    axes = _label_plane(ax, estimator)
    model = source.make_model(compute_resolutions(view, axes))
    view = compute_grid_limits([model], user_limits)
    mesh = draw_heatmap(ax, model, view, style)
    if colorbar:
        ax.figure.colorbar(mesh, ax=ax, label=describe_density(estimator.schema))
    note_outside_weight(ax, *get_weighted_rows(estimator), estimator.schema, axes, view)
    return ax


def draw_heatmap(ax: Axes, model: KDE, limits: np.ndarray, style: dict[str, Any]) -> QuadMesh:
    """Draw the density of two columns over the (2, 2) `limits`, with one cell per category."""
    estimator = get_estimator(model)
    is_continuous = np.isin([0, 1], estimator.continuous_columns)
    shape = [min(size, _MAX_HEATMAP_CELLS) for size in choose_grid_shape(model, limits)]
    resolutions = is_continuous * _MIN_KERNEL_CELLS * np.ptp(limits, axis=1) / shape
    numeric_model = strip_column_types(KDE(smooth_to_resolution(estimator, resolutions)))
    edges = [
        np.linspace(low, high, shape[k] + 1) if is_continuous[k] else np.arange(high + 2) - 0.5
        for k, (low, high) in enumerate(limits)
    ]
    centre_ranges = [
        (edge[:2].mean(), edge[-2:].mean()) if is_continuous[k] else None
        for k, edge in enumerate(edges)
    ]
    values = evaluate_grid(numeric_model, shape, centre_ranges)
    if style.get("norm") == "log":
        style = {"vmin": _MIN_LOG_SCALE_FRACTION * values.max()} | style
        values = values.clip(np.finfo(np.float64).tiny)  # matplotlib would leave zeros blank.
    elif "norm" not in style:
        style = {"vmin": 0} | style
    x, y = (
        to_axis_coordinates(edges[k], axis, estimator.schema, k)
        for k, axis in enumerate((ax.xaxis, ax.yaxis))
    )
    style.setdefault("rasterized", True)
    return ax.pcolormesh(x, y, values.T, **style)


def read_masses(masses: Numbers) -> np.ndarray:
    """Convert `masses` to probabilities of shape (k,)."""
    return np.asarray(read_probabilities(masses, "masses", closed=True), np.float64).reshape(-1)


def _require_two_columns(estimator: DensityEstimator, subject: str) -> None:
    if estimator.schema.column_count != 2:
        raise ValueError(
            f"{subject} two columns, and the data have {estimator.schema.column_count}; "
            "take a marginal(), or use plot.density or plot.corner"
        )


def _compute_view_limits(
    estimator: DensityEstimator, field: ContourField, max_view: np.ndarray
) -> np.ndarray:
    """Return (2, 2) limits around the outermost contour, within the (2, 2) `max_view`."""
    low, high = max_view.T
    is_visible = ((field.nodes >= low) & (field.nodes <= high)).all(axis=-1)
    enclosed = field.nodes[is_visible & (field.log_densities >= field.log_levels[0])]
    if len(enclosed) < 2 or not (margins := _VIEW_MARGIN * np.ptp(enclosed, axis=0)).all():
        return max_view
    # A periodic column shows its whole period.
    margins[[get_period(estimator, k) is not None for k in (0, 1)]] = np.inf
    limits = enclosed.min(axis=0) - margins, enclosed.max(axis=0) + margins
    return np.clip(limits, low, high).T


def _label_plane(ax: Axes, estimator: DensityEstimator) -> dict[int, Axis]:
    """Label both axes, and return the axis of each continuous column."""
    axes = ax.xaxis, ax.yaxis
    for k, axis in enumerate(axes):
        label_column_axis(axis, estimator, k)
    return {k: axes[k] for k in estimator.continuous_columns}
