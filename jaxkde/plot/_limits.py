"""The limits of a plot, the resolution that they allow, and a note on the data beyond them."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backend_bases import RendererBase
from matplotlib.text import Text

from jaxkde._core.quantiles import compute_quantiles
from jaxkde._core.type_aliases import Ranges
from jaxkde._estimators.base import KernelEstimator
from jaxkde._estimators.default_limits import compute_default_limits
from jaxkde._estimators.evaluation_grid import make_evaluation_grid
from jaxkde._estimators.kde import KDE
from jaxkde._estimators.wrapping import get_estimator
from jaxkde._inputs.column_options import read_ranges
from jaxkde._inputs.schema import Schema
from jaxkde.plot._axes import (
    get_domain_limits,
    get_length_in_points,
    get_period,
    get_weighted_rows,
    strip_column_types,
    to_axis_coordinates,
)

# The finest standard deviation of a kernel that a plot selects: the default width of a line.
_RESOLUTION_POINTS = 1.5
# A row this close to a limit, relative to the span, is inside it but for rounding error.
_EDGE_TOLERANCE = 1e-5
_MIN_REPORTED_PERCENT = 0.01


def read_limits(limits: Ranges | None, schema: Schema) -> np.ndarray:
    """Convert the user's `limits` to shape (d, 2), with NaN for a default side."""
    user_limits = np.array(read_ranges(limits, schema, "limits"), np.float64)
    if np.isinf(user_limits).any() or (np.diff(user_limits) <= 0).any():
        raise ValueError(f"limits must be finite, with low below high; got {limits!r}")
    return user_limits


def fill_limits(user_limits: np.ndarray, defaults: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(user_limits), defaults, user_limits)


def compute_data_limits(estimator: KernelEstimator, tail_weight: float = 0.0) -> np.ndarray:
    """Compute (d, 2) limits that need no bandwidth: the period, or else the range of the rows.

    The range excludes far outliers, and `tail_weight` on each side.
    """
    column_count = estimator.schema.column_count
    limits = np.array(compute_default_limits(estimator.dataset, np.zeros(column_count)), np.float64)
    if tail_weight:
        rows, weights = get_weighted_rows(estimator)
        probabilities = np.array([tail_weight, 1 - tail_weight])
        for k in estimator.continuous_columns:
            limits[k] = compute_quantiles(rows[:, k], weights, probabilities).clip(*limits[k])
    is_periodic = [get_period(estimator, k) is not None for k in range(column_count)]
    return np.where(np.array(is_periodic)[:, None], get_domain_limits(estimator), limits)


def compute_grid_limits(models: list[KDE], user_limits: np.ndarray) -> np.ndarray:
    """Fill the (d, 2) `user_limits` with the union of the default grid limits of `models`."""
    estimators = [get_estimator(strip_column_types(model)) for model in models]
    ends = np.array(
        [
            [np.asarray(axis)[[0, -1]] for axis in make_evaluation_grid(e, 2, None)[0]]
            for e in estimators
        ],
        np.float64,
    )
    limits = fill_limits(user_limits, np.stack([ends[..., 0].min(0), ends[..., 1].max(0)], axis=1))
    for k in estimators[0].continuous_columns:
        if not limits[k, 0] < limits[k, 1]:
            raise ValueError(
                f"limits must have low below high; with the default side, they are {limits[k]}"
            )
    return limits


def compute_resolutions(limits: np.ndarray, axes: Mapping[int, Axis]) -> np.ndarray:
    """Compute the (d,) finest detail that `axes`, keyed by column, show across (d, 2) `limits`."""
    resolutions = np.zeros(len(limits))
    for k, axis in axes.items():
        span = max(limits[k, 1] - limits[k, 0], 0)
        resolutions[k] = span * _RESOLUTION_POINTS / max(get_length_in_points(axis), 10)
    return resolutions


class _Layer(NamedTuple):
    """The rows of one call to a plot function."""

    # Per axis, the (n,) coordinates of the rows.
    coordinates: list[tuple[Axis, np.ndarray]]
    weights: np.ndarray
    # Whether each row is beyond the range that the call drew, which no view can show.
    undrawn_mask: np.ndarray

    def compute_outside_fraction(self) -> float:
        outside_mask = self.undrawn_mask
        for axis, values in self.coordinates:
            outside_mask = outside_mask | _mask_outside(values, axis.get_view_interval())
        return float(self.weights[outside_mask].sum() / self.weights.sum())


class _OutsideNote(Text):
    """A text with each layer's weight outside the limits, which follows changes of the view."""

    def __init__(self, ax: Axes) -> None:
        super().__init__(0.99, 0.99, transform=ax.transAxes, ha="right", va="top")
        self.set(fontsize="x-small", alpha=0.8, parse_math=False, usetex=False, in_layout=False)
        self.set_bbox({"color": ax.get_facecolor(), "alpha": 0.7, "linewidth": 0, "pad": 1})
        self.layers: list[_Layer] = []

    def update_text(self) -> None:
        fractions = [layer.compute_outside_fraction() for layer in self.layers]
        percentages = ", ".join(map(_format_percentage, fractions))
        self.set_text(f"{percentages} of the data outside the limits" if any(fractions) else "")

    def draw(self, renderer: RendererBase) -> None:
        self.update_text()
        super().draw(renderer)


def note_outside_weight(
    ax: Axes,
    rows: np.ndarray,
    weights: np.ndarray,
    schema: Schema,
    axes: Mapping[int, Axis],
    drawn_limits: np.ndarray,
) -> None:
    """Write on `ax` how much weight the plot leaves out, if it leaves out any.

    Args:
        ax: The axes that hold the note.
        rows: The encoded observations, of shape (n, d).
        weights: Their weights, of shape (n,).
        schema: The types of the columns.
        axes: The axis that shows each continuous column.
        drawn_limits: The (d, 2) range that the plot covers.
    """
    undrawn_mask = np.zeros(len(rows), bool)
    for k in axes:
        undrawn_mask |= _mask_outside(rows[:, k], drawn_limits[k])
    coordinates = [(axes[k], to_axis_coordinates(rows[:, k], axes[k], schema, k)) for k in axes]
    layer = _Layer(coordinates, weights, undrawn_mask)
    if not layer.compute_outside_fraction():
        return
    note = next((text for text in ax.texts if isinstance(text, _OutsideNote)), None)
    if note is None:
        ax.add_artist(note := _OutsideNote(ax))
        note.set_clip_on(False)
    note.layers.append(layer)
    note.update_text()


def _mask_outside(values: np.ndarray, limits: Iterable[float]) -> np.ndarray:
    low, high = sorted(limits)
    tolerance = _EDGE_TOLERANCE * (high - low)
    return (values < low - tolerance) | (values > high + tolerance)


def _format_percentage(fraction: float) -> str:
    if 0 < 100 * fraction < _MIN_REPORTED_PERCENT:
        return f"<{_MIN_REPORTED_PERCENT}%"
    return np.format_float_positional(100 * fraction, 2, fractional=False, trim="-") + "%"
