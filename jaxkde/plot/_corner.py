"""The corner plot: every marginal density of one and of two columns."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.ticker import FixedLocator
from matplotlib.typing import ColorType

from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.containers import is_missing, to_table
from jaxkde._core.type_aliases import Data, Numbers
from jaxkde._estimators.cell_representatives import compute_kernel_scale
from jaxkde._estimators.density import DensityEstimator
from jaxkde._estimators.kde import KDE
from jaxkde._estimators.wrapping import get_estimator, has_selected_bandwidth
from jaxkde._inputs.arrays import encode_column
from jaxkde._inputs.column_options import expand_per_column, is_sequence
from jaxkde._inputs.column_types import TemporalType
from jaxkde._inputs.schema import Schema
from jaxkde._inputs.times import SECONDS_PER_DAY
from jaxkde._selection.result import Selection
from jaxkde.plot._axes import (
    get_domain_limits,
    get_weighted_rows,
    label_column_axis,
    strip_column_types,
    to_axis_coordinates,
    to_plane_coordinates,
    unwrap_selection,
)
from jaxkde.plot._bias_correction import compute_corrected_grid, compute_widening
from jaxkde.plot._contour_fields import draw_contours, make_contour_field
from jaxkde.plot._curves import choose_node_count, draw_categories
from jaxkde.plot._limits import compute_data_limits, compute_resolutions, note_outside_weight
from jaxkde.plot._sources import DensitySource, read_source, with_selector
from jaxkde.plot._surfaces import FILL_OPACITY, draw_heatmap, read_masses

_MAX_COLUMNS = 16
# The limits of a column cover all but this weight on each side, plus a margin.
_MAX_TAIL_WEIGHT = 0.001
# The margin is the larger of this fraction of the span, and this many deviations of the kernel.
_MARGIN_FRACTION, _MARGIN_DEVIATIONS = 0.1, 2.5
_TRUTH_STYLE: dict[str, Any] = {"color": "C3", "linewidth": 1, "zorder": 3}


def corner(
    model: KDE | Selection[KDE] | Data,
    axes: np.ndarray | Sequence[Sequence[Axes]] | None = None,
    *,
    masses: Numbers = (0.68, 0.95),
    bandwidth: Data | Bandwidth | None = None,
    adjust: float = 1.0,
    truths: Data | None = None,
    labels: Sequence[str | None] | Mapping[Any, str] | None = None,
    color: ColorType = "C0",
    **options: Any,
) -> np.ndarray:
    """Plot each column's density on the diagonal, and each pair's contours below it.

    Args:
        model: A `KDE` of up to 16 columns, a `Selection` of one, or data.
        axes: Axes of shape (d, d), as an earlier call returns. The default is a new figure.
        masses: The probability that each contour encloses a new observation.
        bandwidth: As for `kde`. A selector chooses a bandwidth for each panel, and numbers give
            the marginals of one joint density. With "auto" and a Gaussian kernel, the panels use
            a wider kernel and a multiplicative bias correction, which is smoother. The default is
            "auto", except that a model keeps a bandwidth that no selector chose.
        adjust: A multiplier of each panel's bandwidth. Larger values give smoother panels.
        truths: Values to mark with lines: one per column, with None to skip one; or a dict.
        labels: Axis labels in place of the column names: one per column, or a dict. Unlike the
            names, they may hold mathtext.
        color: Any matplotlib color.
        **options: With data, the arguments of `kde`, such as `weights` and `bounds`.

    Returns:
        The axes, of shape (d, d).

    Example:
        >>> import jax, jaxkde as jk
        >>> x = jax.random.normal(jax.random.key(0), (60, 2))
        >>> jk.plot.corner(x, truths=[0, 0], labels=["$m_1$", "$m_2$"]).shape
        (2, 2)
    """
    source = _read_corner_source(unwrap_selection(model), bandwidth, options, adjust)
    estimator, masses = source.estimator, read_masses(masses)
    schema, column_count = estimator.schema, estimator.schema.column_count
    truth_values, axis_labels = _read_truths(truths, estimator), _read_labels(labels, schema)
    is_new_figure, axes = axes is None, _get_corner_axes(axes, column_count)
    _label_panels(axes, estimator, axis_labels)
    diagonal_axes = {k: axes[k, k].xaxis for k in estimator.continuous_columns}
    limits = _compute_central_limits(estimator, min(_MAX_TAIL_WEIGHT, (1 - masses.max()) / 10))
    limits[:, 0] = np.fmin(limits[:, 0], truth_values)
    limits[:, 1] = np.fmax(limits[:, 1], truth_values)
    resolutions = (1 + 2 * _MARGIN_FRACTION) * compute_resolutions(limits, diagonal_axes)

    for k in range(column_count):
        marginal, correct_bias = _make_panel_model(source, [k], resolutions)
        if k in diagonal_axes:
            limits[k] = _add_margins(get_estimator(marginal), limits[k])
            _draw_curve(axes[k, k], marginal, limits[k], correct_bias, color)
        else:
            limits[k] = 0, len(schema.types[k].labels) - 1  # type: ignore[union-attr]
            draw_categories(axes[k, k], marginal, {"color": color})
        axes[k, k].set(yticks=[], ylabel="", xmargin=0)
    for row, column in zip(*np.tril_indices(column_count, -1), strict=True):
        ax, columns = axes[row, column], [int(column), int(row)]
        marginal, correct_bias = _make_panel_model(source, columns, resolutions)
        _draw_pair(ax, marginal, limits[columns], masses, correct_bias, color)
    _draw_truths(axes, truth_values, schema)
    rows, weights = get_weighted_rows(estimator)
    if is_new_figure and source.selector is not None:
        _set_constant_ticks(axes, rows, schema, np.isnan(truth_values))
    for row, column in zip(*np.tril_indices(column_count, -1), strict=True):
        axes[row, column].set(xlim=axes[column, column].get_xlim(), ylim=axes[row, row].get_xlim())
    note_outside_weight(axes[0, -1], rows, weights, schema, diagonal_axes, limits)
    return axes


def _read_corner_source(
    model: Any, bandwidth: Any, options: dict[str, Any], adjust: Any
) -> DensitySource:
    if not isinstance(model, KDE):
        bandwidth_option = {} if bandwidth is None else {"bandwidth": bandwidth}
        return read_source(model, options | bandwidth_option, adjust)
    if bandwidth is None and has_selected_bandwidth(model):
        bandwidth = "auto"
    if isinstance(bandwidth, str):
        structure, floor = (options.pop(name, None) for name in ("structure", "min_bandwidth"))
        return with_selector(read_source(model, options, adjust), bandwidth, structure, floor)
    return read_source(
        model if bandwidth is None else model.with_bandwidth(bandwidth), options, adjust
    )


def _expand_entries(argument: Any, schema: Schema, argument_name: str) -> list[Any]:
    """Return one entry or None per column. A scalar is valid only for one column."""
    if schema.column_count == 1 and not is_sequence(argument) and not isinstance(argument, Mapping):
        argument = argument if to_table(argument) is not None else [argument]
    return expand_per_column(argument, schema, argument_name, lambda _: False)


def _read_truths(truths: Any, estimator: DensityEstimator) -> np.ndarray:
    """Encode `truths` as shape (d,), with NaN for a column that has none."""
    schema, values = estimator.schema, np.full(estimator.schema.column_count, np.nan)
    for k, entry in enumerate(_expand_entries(truths, schema, "truths")):
        if is_sequence(entry):
            raise ValueError(f"truths must have one value per column; got {truths!r}")
        if not is_missing(entry):
            values[k] = encode_column(schema.all_types[k], entry, "truths")
    if np.isinf(values).any():
        raise ValueError(f"truths must be finite, or None to skip a column; got {truths!r}")
    origin = estimator.dataset.points.origin
    return np.asarray(estimator.domain.wrap_positions(values[None], origin, True))[0]


def _read_labels(labels: Any, schema: Schema) -> list[str | None]:
    return [
        None if entry is None else str(entry) for entry in _expand_entries(labels, schema, "labels")
    ]


def _get_corner_axes(axes: Any, column_count: int) -> np.ndarray:
    if column_count > _MAX_COLUMNS:
        raise ValueError(
            f"{column_count} columns exceed the limit of {_MAX_COLUMNS}; take a marginal()"
        )
    if axes is None:
        size = min(2.2 * column_count + 0.8, 14)
        axes = plt.subplots(
            column_count, column_count, figsize=(size, size), squeeze=False, layout="constrained"
        )[1]
    axes = np.asarray(axes)
    if axes.shape != (column_count, column_count):
        raise ValueError(f"axes must have shape {(column_count, column_count)}; got {axes.shape}")
    return axes


def _compute_central_limits(estimator: DensityEstimator, tail_weight: float) -> np.ndarray:
    """Compute (d, 2) limits without the tails, which span a positive length in every column."""
    limits, rows = compute_data_limits(estimator, tail_weight), get_weighted_rows(estimator)[0]
    for k, column_type in enumerate(estimator.schema.all_types):
        if limits[k, 0] == limits[k, 1]:
            limits[k] = rows[:, k].min(), rows[:, k].max()
        if limits[k, 0] == limits[k, 1]:
            is_date = isinstance(column_type, TemporalType) and column_type.is_date
            radius = SECONDS_PER_DAY if is_date else _MARGIN_FRACTION * abs(limits[k, 0]) or 1
            limits[k] += -radius, radius
    return limits


def _add_margins(estimator: DensityEstimator, limits: np.ndarray) -> np.ndarray:
    """Widen the (2,) `limits` of a model of one column, within its bounds or its period."""
    deviation = compute_kernel_scale(estimator).item()
    margin = max(_MARGIN_FRACTION * np.ptp(limits), _MARGIN_DEVIATIONS * deviation)
    return np.clip(limits + np.array([-margin, margin]), *get_domain_limits(estimator)[0])


def _make_panel_model(
    source: DensitySource, columns: list[int], resolutions: np.ndarray
) -> tuple[KDE, bool]:
    """Return the marginal model of `columns`, and whether its bandwidth is for a corrected bias."""
    source = source.select_columns(columns)
    estimator = source.estimator
    correct_bias = (
        source.selector == "auto"
        and estimator.kernel.is_gaussian
        and estimator.log_widths is None
        and len(estimator.continuous_columns) == len(columns)
    )
    widening = compute_widening(estimator) if correct_bias else 1.0
    return source.make_model(resolutions[columns], widening), correct_bias


def _draw_curve(
    ax: Axes, model: KDE, limits: np.ndarray, correct_bias: bool, color: ColorType
) -> None:
    numeric_model, size = strip_column_types(model), choose_node_count(model, 0, limits)
    if correct_bias:
        values = compute_corrected_grid(numeric_model, [size], limits[None]).values
    else:
        values = np.asarray(numeric_model.grid(size, limits[None])[1])
    nodes = to_axis_coordinates(
        np.linspace(limits[0], limits[1], size), ax.xaxis, get_estimator(model).schema, 0
    )
    ax.plot(nodes, values, color=color)[0].sticky_edges.y.append(0)
    ax.update_datalim([(nodes[0], 0)])


def _draw_pair(
    ax: Axes,
    model: KDE,
    limits: np.ndarray,
    masses: np.ndarray,
    correct_bias: bool,
    color: ColorType,
) -> None:
    """Draw contours; a heatmap if a column is categorical, or a marker if both are constant."""
    estimator = get_estimator(model)
    to_axes = partial(to_plane_coordinates, ax=ax, schema=estimator.schema)
    rows = get_weighted_rows(estimator)[0]
    if len(estimator.continuous_columns) < 2:
        colormap = LinearSegmentedColormap.from_list("", [to_rgba(color, 0), to_rgba(color)])
        draw_heatmap(ax, model, limits, {"cmap": colormap})
    elif not np.ptp(rows, axis=0).any():
        ax.plot(*to_axes(rows[:1]), "o", color=color)
    else:
        field = make_contour_field(strip_column_types(model), masses, limits, correct_bias)
        draw_contours(ax, field, to_axes, limits, FILL_OPACITY, {"colors": [color]})


def _draw_truths(axes: np.ndarray, values: np.ndarray, schema: Schema) -> None:
    for k in np.flatnonzero(~np.isnan(values)).tolist():
        for ax in axes[k:, k]:
            ax.axvline(to_axis_coordinates(values[k], ax.xaxis, schema, k).item(), **_TRUTH_STYLE)
        for ax in axes[k, :k]:
            ax.axhline(to_axis_coordinates(values[k], ax.yaxis, schema, k).item(), **_TRUTH_STYLE)


def _set_constant_ticks(
    axes: np.ndarray, rows: np.ndarray, schema: Schema, mask: np.ndarray
) -> None:
    """Give each constant numeric column in `mask` one tick, since its width is only nominal."""
    for k in np.flatnonzero(mask & (np.ptp(rows, axis=0) == 0)).tolist():
        if schema.all_types[k] is None:
            for axis in [ax.xaxis for ax in axes[k:, k]] + [ax.yaxis for ax in axes[k, :k]]:
                axis.set_major_locator(FixedLocator([rows[0, k]]))


def _label_panels(axes: np.ndarray, estimator: DensityEstimator, labels: list[str | None]) -> None:
    """Set the ticks of each panel, label the outer axes, and hide the upper triangle."""
    for row, column in np.ndindex(axes.shape):
        ax, is_bottom, is_left = axes[row, column], row == len(axes) - 1, column == 0
        if column > row:
            ax.set_axis_off()
            continue
        panel_axes = [(ax.xaxis, column, is_bottom)]
        if column < row:
            panel_axes.append((ax.yaxis, row, is_left))
        for axis, k, is_outer in panel_axes:
            # A second plot on the same axes keeps the `labels` of the first.
            has_label = axis.label.get_parse_math() and axis.get_label_text()
            label = axis.get_label_text() if labels[k] is None and has_label else labels[k]
            label_column_axis(axis, estimator, k)
            if label is not None:
                axis.set_label_text(label, parse_math=True, usetex=plt.rcParams["text.usetex"])
            axis.label.set_visible(is_outer)
            axis.offsetText.set_visible(is_outer)
            if not is_outer:  # A fixed position spares the layout from measuring the ticks.
                axis.set_label_coords(0, 0)
        ax.tick_params(labelbottom=is_bottom, labelleft=is_left)
