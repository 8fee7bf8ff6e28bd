"""Plots of densities, regressions and probabilities along one axis."""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jaxkde._core.axes.categorical import CategoricalAxis
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.numerics import safe_log
from jaxkde._core.points import make_points
from jaxkde._core.type_aliases import Data, Numbers, Ranges
from jaxkde._estimators.base import KernelEstimator
from jaxkde._estimators.default_limits import compute_default_limits
from jaxkde._estimators.discrete import Discrete
from jaxkde._estimators.histogram import Histogram, get_encoded_edges, get_schema
from jaxkde._estimators.kde import KDE
from jaxkde._estimators.regression import Regression
from jaxkde._estimators.wrapping import get_estimator
from jaxkde._factories.discrete import categorical
from jaxkde._factories.histogram import histogram as make_histogram
from jaxkde._inputs.schema import Schema
from jaxkde._selection.result import Selection
from jaxkde.plot._axes import (
    LITERAL_TEXT,
    describe_density,
    get_axes,
    get_period,
    get_weighted_rows,
    label_axis,
    label_column_axis,
    pop_kde_options,
    reject_kde_options,
    set_category_ticks,
    strip_column_types,
    subsample_for_markers,
    to_axis_coordinates,
    unwrap_selection,
)
from jaxkde.plot._hue import read_hue_levels
from jaxkde.plot._legends import add_legend, choose_colors, require_level_count
from jaxkde.plot._limits import (
    compute_data_limits,
    compute_grid_limits,
    compute_resolutions,
    fill_limits,
    note_outside_weight,
    read_limits,
)

_NODE_COUNTS = (512, 2048, 8192)
_MAX_BARS = 200


def density(
    model: KDE | Histogram | Selection[KDE] | Data,
    ax: Axes | None = None,
    *,
    hue: Any = None,
    common_norm: bool = True,
    adjust: float = 1.0,
    rug: bool = False,
    band: float | bool = False,
    histogram: bool = False,
    limits: Ranges | None = None,
    **style: Any,
) -> Axes:
    """Plot the density f̂(x) of one column. A second, categorical column gives one curve per label.

    A bandwidth that is selected for data is no finer than the axes can show.

    Args:
        model: A `KDE`, a `Selection` of one, a `Histogram`, or data.
        ax: The axes to draw on. The default is the current axes.
        hue: With data, a column name or one label per row. Each group gets its own bandwidth and
            curve.
        common_norm: If true, the area under a group's curve is its fraction of the total weight.
            Otherwise it is 1, which needs `hue`.
        adjust: A multiplier of the bandwidth. Larger values give a smoother curve.
        rug: Mark the observations, or 4,000 of them chosen by weight.
        band: Shade the pointwise confidence band of this level; True means 0.95.
        histogram: Draw a histogram of the data behind the curve.
        limits: (low, high). The default is that of `KDE.grid`, which excludes far outliers. A note
            states how much of the data is outside.
        **style: With data, the arguments of `kde`, such as `bandwidth`, `weights` and
            `nan_policy`. All others are passed to matplotlib's `plot`.

    Returns:
        The axes.

    Example:
        >>> import jaxkde as jk
        >>> jk.plot.density([1, 2, 4, 7], rug=True).get_ylabel()
        'density'
    """
    options = pop_kde_options(style)
    if hue is None and not common_norm:
        raise ValueError("common_norm=False has no effect without hue; pass hue, or omit it")
    if isinstance(model, Histogram):
        reject_kde_options(options)
        if hue is not None or adjust != 1:
            raise ValueError("hue and adjust do not apply to a Histogram; pass the data")
        return _draw_histogram(model, get_axes(ax), limits, style)
    groups = read_hue_levels(model, hue, options, adjust)
    estimator = groups.pooled.estimator
    schema = estimator.schema
    if hue is None and not estimator.continuous_columns and schema.column_count == 1:
        return categories(groups.pooled.make_model(np.zeros(1)), ax, **style)
    column, codes = _get_curve_layout(
        estimator, "take a marginal(), or use plot.contour or plot.corner"
    )
    if hue is not None and schema.column_count > 1:
        raise ValueError("with hue, the data must have one other column; they have 2")
    ax, user_limits = get_axes(ax), _read_curve_limits(schema, column, limits)
    view = fill_limits(user_limits, compute_data_limits(estimator))
    resolutions = compute_resolutions(view, {column: ax.xaxis})
    models = [source.make_model(resolutions) for source in groups.sources]
    view = compute_grid_limits(models, user_limits)
    to_axis = partial(to_axis_coordinates, axis=ax.xaxis, schema=schema, index=column)
    label_column_axis(ax.xaxis, estimator, column)
    styles = iter(_make_curve_styles(ax, len(models) * len(codes), style))
    handles = []
    for group_model, fraction in zip(models, groups.fractions, strict=True):
        numeric_model, area = strip_column_types(group_model), fraction if common_norm else 1.0
        size = choose_node_count(group_model, column, view[column])
        axes, values = numeric_model.grid(size, {column: view[column]})
        nodes = np.asarray(axes[column], np.float64)
        curves = area * np.moveaxis(np.asarray(values), column, -1)
        for code in codes:
            handles += ax.plot(
                to_axis(nodes), curves if code is None else curves[code], **next(styles)
            )
            color = handles[-1].get_color()
            if band:
                queries = _make_queries(nodes, column, code)
                band_limits = numeric_model.band(queries, 0.95 if band is True else band)
                _draw_band(ax, to_axis(nodes), area * np.array(band_limits), color)
            if histogram:
                heights, edges = _compute_histogram(numeric_model, column, code, *view[column])
                bar_style: Any = {"fill": True, "color": color, "alpha": 0.25, "linewidth": 0}
                ax.stairs(area * heights, to_axis(edges), **bar_style)
            if rug:
                rows = np.asarray(subsample_for_markers(group_model).data)
                rows = rows[_mask_visible_rows(rows, column, code, *view[column])]
                _draw_rug(ax, to_axis(rows[:, column]), color)
            handles[-1].sticky_edges.y.append(0)
    ax.update_datalim([(to_axis(view[column])[0], 0)])
    if groups.labels is not None:
        add_legend(ax, handles, groups.labels, groups.title)
    _finish_curves(ax, handles, estimator, column)
    ax.set_ylabel(describe_density(schema))
    note_outside_weight(ax, *groups.get_weighted_rows(), schema, {column: ax.xaxis}, view)
    return ax


def choose_node_count(model: KDE, column: int, limits: np.ndarray) -> int:
    """Return three nodes per bandwidth, rounded up to one of three sizes to limit recompilation."""
    span_in_bandwidths = np.ptp(limits) / np.asarray(model.bandwidth.h)[column]
    return next((size for size in _NODE_COUNTS if size >= 3 * span_in_bandwidths), _NODE_COUNTS[-1])


def regression(
    model: Regression | Selection[Regression],
    ax: Axes | None = None,
    *,
    band: float | bool = 0.95,
    points: bool = True,
    limits: Ranges | None = None,
    **style: Any,
) -> Axes:
    """Plot the regression m̂(x) on one column, with a curve per response and per category.

    Args:
        model: A `Regression`, or a `Selection` of one.
        ax: The axes to draw on. The default is the current axes.
        band: Shade the pointwise confidence band of this level; True means 0.95, and False none.
        points: Mark the observations, or 4,000 of them chosen by weight.
        limits: (low, high). The default is the range of the data without far outliers, or the
            period of a periodic column. A note states how much of the data is outside.
        **style: Passed to matplotlib's `plot`.

    Returns:
        The axes.

    Example:
        >>> import jaxkde as jk
        >>> ax = jk.plot.regression(jk.regression([0, 1, 2, 3], [1, 3, 2, 5], 1.0))
    """
    model = unwrap_selection(model)
    if not isinstance(model, Regression):
        raise TypeError(f"expected a model made by regression(); got {type(model).__name__}")
    estimator = get_estimator(model)
    column, codes = _get_curve_layout(estimator, "plot predict() along a line instead")
    ax, numeric_model = get_axes(ax), strip_column_types(model)
    marker_model = subsample_for_markers(model)
    user_limits = _read_curve_limits(estimator.schema, column, limits)
    view = fill_limits(user_limits, compute_data_limits(estimator))
    low, high = view[column]
    nodes = np.linspace(low, high, _NODE_COUNTS[0])
    to_axis = partial(to_axis_coordinates, axis=ax.xaxis, schema=estimator.schema, index=column)
    label_column_axis(ax.xaxis, estimator, column)
    responses = np.asarray(marker_model.y).reshape(get_estimator(marker_model).row_count, -1).T
    styles = iter(_make_curve_styles(ax, len(codes) * len(responses), style))
    rows, margin = np.asarray(marker_model.data), (high - low) / len(nodes)
    alpha = float(np.clip(150 / len(rows), 0.12, 0.5))
    handles = []
    for code in codes:
        queries = _make_queries(nodes, column, code)
        curves = [numeric_model.predict(queries)]
        if band:
            curves += numeric_model.band(queries, 0.95 if band is True else band)
        visible_mask = _mask_visible_rows(rows, column, code, low - margin, high + margin)
        for index, response in enumerate(responses):
            means, *band_limits = (
                np.asarray(part).reshape(len(nodes), -1)[:, index] for part in curves
            )
            handles += ax.plot(to_axis(nodes), means, **next(styles))
            color = handles[-1].get_color()
            if band:
                _draw_band(ax, to_axis(nodes), band_limits, color)
            if points:
                scatter_style: Any = {"s": 10, "color": color, "alpha": alpha, "linewidths": 0}
                ax.scatter(
                    to_axis(rows[visible_mask, column]), response[visible_mask], **scatter_style
                )
    _finish_curves(ax, handles, estimator, column, len(responses))
    rows, weights = get_weighted_rows(estimator)
    note_outside_weight(ax, rows, weights, estimator.schema, {column: ax.xaxis}, view)
    if estimator.response_name is not None and len(estimator.responses) == 1:
        ax.set_ylabel(str(estimator.response_name), **LITERAL_TEXT)
    return ax


def categories(
    model: Discrete | KDE | Selection[KDE] | Numbers | Mapping[Any, Any],
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Plot smoothed probabilities as bars, with a marker at each observed proportion.

    Args:
        model: A `Categorical`, an `Ordinal`, a `KDE` of one categorical column, or counts.
        ax: The axes to draw on. The default is the current axes.
        **style: Passed to matplotlib's `bar`.

    Returns:
        The axes.

    Example:
        >>> import jaxkde as jk
        >>> len(jk.plot.categories({"rain": 20, "sun": 5, "snow": 0}).patches)
        3
    """
    ax, model = get_axes(ax), unwrap_selection(model)
    if isinstance(model, KDE):
        estimator = get_estimator(model)
        if estimator.continuous_columns or estimator.schema.column_count > 1:
            raise ValueError("plot.categories needs one column of categories; take a marginal()")
        label_axis(ax.xaxis, estimator.schema, 0)
    else:
        model = model if isinstance(model, Discrete) else categorical(model)
        set_category_ticks(ax.xaxis, model.labels)
    draw_categories(ax, model, style)
    ax.set_ylabel("probability")
    return ax


def draw_categories(ax: Axes, model: Discrete | KDE, style: dict[str, Any]) -> None:
    if isinstance(model, KDE):
        heights = np.asarray(model.grid(2)[1])
        rows, weights = get_weighted_rows(get_estimator(model))
        proportions = np.bincount(rows[:, 0].round().astype(int), weights, len(heights))
    else:
        heights, proportions = np.asarray(model.pmf), np.asarray(model.counts / model.counts.sum())
    ax.bar(np.arange(len(heights)), heights, **({"alpha": 0.7} | style))  # type: ignore[arg-type]
    ax.plot(proportions, "k.", label="observed proportion")


def _get_curve_layout(estimator: KernelEstimator, hint: str) -> tuple[int, list[int | None]]:
    """Return the index of the continuous column, and the category code of each curve or [None]."""
    if len(estimator.continuous_columns) != 1 or estimator.schema.column_count > 2:
        continuous_count = len(estimator.continuous_columns)
        raise ValueError(
            f"a curve needs one continuous column and at most one categorical, but the data have "
            f"{continuous_count} and {estimator.schema.column_count - continuous_count}; {hint}"
        )
    sizes = [axis.size for axis in estimator.domain.axes if isinstance(axis, CategoricalAxis)]
    require_level_count(sum(sizes))
    return estimator.continuous_columns[0], [*range(sum(sizes))] or [None]


def _read_curve_limits(schema: Schema, column: int, limits: Ranges | None) -> np.ndarray:
    """Convert the `limits` of one column to shape (d, 2), with NaN for a default side."""
    user_limits = np.full((schema.column_count, 2), np.nan)
    user_limits[column] = read_limits(limits, schema.select_columns([column], True))[0]
    return user_limits


def _make_queries(nodes: np.ndarray, column: int, code: int | None) -> np.ndarray:
    """Build (m, d) queries from (m,) nodes, with the categorical column fixed at `code`."""
    return nodes[:, None] if code is None else np.insert(nodes[:, None], 1 - column, code, axis=1)


def _mask_visible_rows(
    rows: np.ndarray, column: int, code: int | None, low: float, high: float
) -> np.ndarray:
    """Return an (n,) mask of the rows in [low, high] that belong to the category `code`."""
    in_range = (rows[:, column] >= low) & (rows[:, column] <= high)
    return in_range if code is None else in_range & (rows[:, 1 - column].round() == code)


def _draw_band(ax: Axes, positions: np.ndarray, limits: Any, color: Any) -> None:
    lower, upper = map(np.asarray, limits)
    ax.fill_between(positions, lower, upper, color=color, alpha=0.2, linewidth=0)


def _draw_rug(ax: Axes, positions: np.ndarray, color: Any) -> None:
    style: Any = {"marker": 2, "linestyle": "", "color": color, "alpha": 0.4}
    ax.plot(positions, np.zeros_like(positions), transform=ax.get_xaxis_transform(), **style)


def _draw_histogram(
    model: Histogram, ax: Axes, limits: Ranges | None, style: dict[str, Any]
) -> Axes:
    """Draw every bin, and restrict the view to `limits`, or to the bins without far outliers."""
    schema, heights = get_schema(model), np.asarray(model.heights)
    edges = np.asarray(get_encoded_edges(model), np.float64)
    to_axis = partial(to_axis_coordinates, axis=ax.xaxis, schema=schema, index=0)
    label_axis(ax.xaxis, schema, 0)
    ax.stairs(heights, to_axis(edges), **style)
    centres, masses = (edges[:-1] + edges[1:]) / 2, heights * np.diff(edges)
    dataset = WeightedDataset(make_points(centres[:, None], size=len(centres)), None)
    dataset = dataset.with_log_weights(safe_log(masses / masses.sum()))
    view = compute_default_limits(dataset, np.diff(edges).min(keepdims=True))[0]
    if limits is not None or masses[(centres < view[0]) | (centres > view[1])].any():
        ax.set_xlim(*to_axis(fill_limits(read_limits(limits, schema)[0], view)))
    ax.set_ylabel(describe_density(schema))
    note_outside_weight(ax, centres[:, None], masses, schema, {0: ax.xaxis}, edges[None, [0, -1]])
    return ax


def _compute_histogram(
    model: KDE, column: int, code: int | None, low: float, high: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the heights and edges of a histogram of the visible rows, scaled like the density."""
    rows, weights = np.asarray(model.data), np.asarray(model.weights, np.float64)
    visible_mask = _mask_visible_rows(rows, column, code, low, high) & (weights > 0)
    values, weights = rows[visible_mask, column], weights[visible_mask]
    if not len(values):
        return np.zeros(1), np.array([low, high])
    width, origin = (high - low) / _MAX_BARS, None
    if np.ptp(values):
        width = max(width, float(make_histogram(values, weights=weights).width))
        step = np.diff(np.unique(values)).min()
        if step > width / 8:  # On rounded data, make the width a multiple of the rounding step.
            width, origin = max(round(width / step), 1) * step, values.min() - step / 2
    has_lower, has_upper = (
        limit is not None for limit in get_estimator(model).domain.get_axis(column).get_limits()
    )
    if has_lower and has_upper and np.ptp(values):
        bins = max(round((high - low) / width), 1)
        bars = make_histogram(values, bins=bins, origin=low, weights=weights)
    else:
        origin = low if has_lower else high if has_upper else origin
        bars = make_histogram(values, width, origin=origin, weights=weights)
    return np.asarray(bars.heights) * weights.sum(), np.asarray(bars.edges)


def _make_curve_styles(ax: Axes, count: int, style: dict[str, Any]) -> list[dict[str, Any]]:
    """Return `style` for each of `count` curves, with distinct colors unless it sets one."""
    if count == 1 or "color" in style or "c" in style:
        return [style] * count
    return [style | {"color": color} for color in choose_colors(ax, count)]


def _finish_curves(
    ax: Axes,
    handles: Sequence[Line2D],
    estimator: KernelEstimator,
    column: int,
    response_count: int = 1,
) -> None:
    """End the x axis at a period, and add a legend for a categorical column or for responses."""
    if get_period(estimator, column) is not None:
        handles[0].sticky_edges.x.extend(np.asarray(handles[0].get_xdata())[[0, -1]])
    schema, label_parts, title = estimator.schema, [], None
    if schema.column_count > 1:
        label_parts.append(list(map(str, schema.types[1 - column].labels)))  # type: ignore[union-attr]
        title = schema.names[1 - column] if schema.names else None
    if response_count > 1:
        default_names = [f"response {index}" for index in range(response_count)]
        label_parts.append(list(map(str, getattr(estimator, "response_name", ()) or default_names)))
    if label_parts:
        add_legend(ax, handles, list(map(", ".join, itertools.product(*label_parts))), title)
