"""Helpers that map a model's columns to matplotlib axes."""

import dataclasses
import datetime
import inspect
import math
from collections.abc import Hashable, Sequence
from typing import Any

import matplotlib.dates as dates
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import Formatter, MaxNLocator

from jaxkde._core.axes.periodic import PeriodicAxis
from jaxkde._core.entry_points import adapt_to_context
from jaxkde._core.subsampling import subsample_dataset
from jaxkde._estimators.base import KernelEstimator
from jaxkde._estimators.evaluation_grid import make_evaluation_grid
from jaxkde._estimators.kde import KDE
from jaxkde._estimators.model import Model
from jaxkde._estimators.wrapping import get_estimator, make_model
from jaxkde._factories.density import kde
from jaxkde._inputs.column_types import CategoricalType, TemporalType
from jaxkde._inputs.schema import Schema
from jaxkde._inputs.times import SECONDS_PER_DAY
from jaxkde._selection.result import Selection

# Disable mathtext and TeX, so that dollar signs in column names and labels render literally.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_MAX_MARKERS = 4000
_MAX_TICKS = 40
# Tick labels on the x axis are rotated when they total more characters than this.
_MAX_HORIZONTAL_CHARACTERS = 50
# The length of an axis, in points, below which it has ticks every six hours and not every three.
_MIN_DENSE_CLOCK_POINTS = 300
_KDE_OPTIONS = tuple(inspect.signature(kde).parameters)[1:]


def get_axes(ax: Axes | None) -> Axes:
    return plt.gca() if ax is None else ax


def unwrap_selection(model: Any) -> Any:
    """Return the model of a `Selection`, and any other argument unchanged."""
    return model.model if isinstance(model, Selection) else model


def pop_kde_options(keywords: dict[str, Any]) -> dict[str, Any]:
    """Remove the arguments of `kde` from `keywords`, and return them."""
    return {name: keywords.pop(name) for name in _KDE_OPTIONS if name in keywords}


def to_density(model: Any, options: dict[str, Any]) -> KDE:
    """Return a `KDE` unchanged, or build one from data with `options`."""
    model = unwrap_selection(model)
    if not isinstance(model, Model):
        return kde(model, **options)
    if not isinstance(model, KDE):
        raise TypeError(
            f"expected a density or data; got {model}. plot.regression draws a Regression"
        )
    reject_kde_options(options)
    return model


def reject_kde_options(
    options: dict[str, Any], remedy: str = "pass it when you build the model"
) -> None:
    """Raise `ValueError` for `options` that accompany a model, to which they cannot apply."""
    if options:
        raise ValueError(f"{', '.join(options)} can only accompany data; {remedy}")


def strip_column_types[M: Model](model: M) -> M:
    """Return the model with an untyped (n, d) schema: dates are seconds, and labels are codes."""
    estimator = get_estimator(model)
    return make_model(dataclasses.replace(estimator, schema=Schema(estimator.schema.column_count)))


def subsample_for_markers[M: Model](model: M) -> M:
    """Return an untyped model of at most `_MAX_MARKERS` rows, chosen by weight."""
    estimator = get_estimator(model)
    indices = subsample_dataset(estimator.dataset, _MAX_MARKERS)[1]
    return strip_column_types(make_model(estimator.subsample(indices)))


@adapt_to_context
def evaluate_grid(model: KDE, shape: Sequence[int], limits: Any) -> np.ndarray:
    """Compute the values of `KDE.grid` in float64, where extreme units do not underflow."""
    estimator = get_estimator(model)
    axes, nodes = make_evaluation_grid(estimator, shape, limits)
    sums = estimator.compute_density_sums(nodes, is_tolerance_relative_to_peak=True)
    values = np.exp(np.asarray(sums.log_shift, np.float64)) * np.asarray(sums.total)[:, 0]
    return values[: math.prod(map(len, axes))].reshape([len(axis) for axis in axes])


def get_weighted_rows(estimator: KernelEstimator) -> tuple[np.ndarray, np.ndarray]:
    """Return the encoded (n, d) rows that have a nonzero weight, and their weights, in float64."""
    dataset = estimator.dataset
    indices = dataset.get_valid_indices()
    # Contiguous columns make the reductions over rows several times faster.
    rows = np.asarray(dataset.points.get_positions(), np.float64).T.take(indices, axis=1).T
    if estimator.domain.get_columns(PeriodicAxis):
        rows = estimator.domain.project_to_domain(rows, dataset.points.origin)
    return rows, np.exp(np.asarray(dataset.get_log_weights(), np.float64)[indices])


def get_domain_limits(estimator: KernelEstimator) -> np.ndarray:
    """Return the (d, 2) bounds or periodic ranges of the columns. An open side is infinite."""
    origin = np.asarray(estimator.dataset.points.origin, np.float64)
    limits = np.tile([-np.inf, np.inf], (len(origin), 1))
    for k, axis in enumerate(estimator.domain.axes):
        for side, end in enumerate(axis.get_limits()):
            if end is not None:
                limits[k, side] = origin[k] + float(end.to_float())
    return limits


def get_period(estimator: KernelEstimator, index: int) -> float | None:
    axis = estimator.domain.get_axis(index)
    return float(axis.period.to_float()) if isinstance(axis, PeriodicAxis) else None


def get_length_in_points(axis: Axis) -> float:
    box = axis.axes.bbox
    return float(box.width if axis is axis.axes.xaxis else box.height) * 72 / axis.axes.figure.dpi


def to_plane_coordinates(positions: np.ndarray, ax: Axes, schema: Schema) -> list[np.ndarray]:
    """Convert encoded (..., 2) `positions` to x and y in the units of `ax`."""
    return [
        to_axis_coordinates(positions[..., k], axis, schema, k)
        for k, axis in enumerate((ax.xaxis, ax.yaxis))
    ]


def to_axis_coordinates(values: Any, axis: Axis, schema: Schema, index: int) -> np.ndarray:
    """Convert encoded values of column `index` to the units of `axis`.

    matplotlib counts dates in days, and pandas in periods of the series that it drew.
    """
    values, column_type = np.asarray(values, np.float64), schema.all_types[index]
    if not (isinstance(column_type, TemporalType) and column_type.is_date):
        return values + schema.get_epoch(index)
    values = column_type.to_utc(values) + column_type.epoch
    if frequency := _get_pandas_frequency(axis):
        ordinals = _to_period_ordinals(values.reshape(-1), column_type.tzinfo, frequency)
        return ordinals.reshape(values.shape)
    return values / SECONDS_PER_DAY + dates.date2num(np.datetime64(0, "s"))


def _get_pandas_frequency(axis: Axis) -> Any:
    """Return the frequency of a time series that pandas drew on `axis` or a shared one, or None."""
    if axis is not axis.axes.xaxis:
        return None
    siblings = axis.axes.get_shared_x_axes().get_siblings(axis.axes)
    return next((ax.xaxis.freq for ax in siblings if hasattr(ax.xaxis, "freq")), None)


def _to_period_ordinals(seconds: np.ndarray, zone: Any, frequency: Any) -> np.ndarray:
    """Convert `seconds` since the epoch to fractional pandas period ordinals of local time."""
    import pandas as pd  # Only an axis that pandas drew reaches this import.

    times = pd.to_datetime(seconds, unit="s", utc=True).tz_convert(zone).tz_localize(None)
    if frequency == "B":  # pandas has no periods of business days, and counts weekdays itself.
        days = times.to_numpy().astype("datetime64[D]")
        fractions = (times.to_numpy() - days) / np.timedelta64(1, "D")
        return np.busday_count(np.datetime64(0, "D"), days) + fractions * np.is_busday(days)
    periods = times.to_period(frequency)
    starts = periods.to_timestamp()
    ends = pd.PeriodIndex.from_ordinals(periods.asi8 + 1, freq=periods.freq).to_timestamp()
    return periods.asi8 + np.asarray((times - starts) / (ends - starts))


def label_column_axis(axis: Axis, estimator: KernelEstimator, index: int) -> None:
    """Call `label_axis` with the period of column `index`."""
    label_axis(axis, estimator.schema, index, get_period(estimator, index))


def label_axis(axis: Axis, schema: Schema, index: int, period: float | None = None) -> None:
    """Set the label and the ticks of `axis` from the name, type and `period` of column `index`.

    Call it before drawing: setting date units discards the data limits of collections.
    """
    column_type = schema.all_types[index]
    name = f"column {index}" if schema.column_count > 1 else ""
    name = str(schema.names[index]) if schema.names else name
    if isinstance(column_type, CategoricalType):
        set_category_ticks(axis, column_type.labels)
    elif isinstance(column_type, TemporalType) and column_type.is_date:
        # pandas has set ticks for its own units.
        cycle = None if _get_pandas_frequency(axis) else _set_date_ticks(axis, column_type, period)
        name = f"{name} ({cycle})" if name and cycle else name or cycle or ""
    elif isinstance(column_type, TemporalType):
        name = f"{name} (seconds)".lstrip()
    if name:
        axis.set_label_text(name, **LITERAL_TEXT)


def _set_date_ticks(axis: Axis, column_type: TemporalType, period: float | None) -> str | None:
    """Put date ticks on `axis`. For a `period` of one day or week, return the name of the cycle."""
    is_utc_cycle = period is not None and column_type.zone and not column_type.is_local_time
    zone = datetime.UTC if is_utc_cycle else column_type.tzinfo
    axis.axis_date(zone)
    locator: dates.DateLocator = dates.AutoDateLocator(zone, minticks=3, maxticks=7)
    formatter: Formatter
    cycle, day_count = None, (period or 0) / SECONDS_PER_DAY
    if math.isclose(day_count, 1):
        max_tick_count = 9 if get_length_in_points(axis) >= _MIN_DENSE_CLOCK_POINTS else 5
        locator = dates.AutoDateLocator(zone, minticks=2, maxticks=max_tick_count)
        formatter, cycle = dates.DateFormatter("%H:%M", zone), "time of day"
    elif math.isclose(day_count, 7):
        locator = dates.DayLocator(tz=zone)
        formatter, cycle = dates.DateFormatter("%a", zone), "day of week"
    elif period:  # The year of a periodic range has no meaning.
        formats = ["%b", "%b", "%d", "%H:%M", "%H:%M", "%S.%f"]
        zero_formats = ["", "%b", "%b", "%H:%M", "%H:%M", "%H:%M"]
        formatter = dates.ConciseDateFormatter(locator, zone, formats, None, zero_formats, False)
    else:
        formatter = dates.ConciseDateFormatter(locator, zone)
    axis.set_major_locator(locator)
    axis.set_major_formatter(formatter)
    return f"{cycle}, UTC" if cycle and is_utc_cycle else cycle


def describe_density(schema: Schema) -> str:
    """Return the label of an axis or a color bar that shows the density."""
    time_count = sum(isinstance(column_type, TemporalType) for column_type in schema.types)
    return ("density", "density per second", "density per second²")[time_count]


def set_category_ticks(axis: Axis, labels: Sequence[Hashable] | None) -> None:
    """Put at most `_MAX_TICKS` category labels on `axis`, or integer ticks without labels."""
    if labels is None:
        axis.set_major_locator(MaxNLocator(integer=True))
        return
    positions = range(0, len(labels), -(-len(labels) // _MAX_TICKS))
    texts = [str(labels[k]) for k in positions]
    character_count = len(texts) * max(map(len, texts))
    is_crowded = axis.axis_name == "x" and character_count > _MAX_HORIZONTAL_CHARACTERS  # type: ignore[attr-defined]
    axis.set_ticks(positions, texts, rotation=90 * is_crowded, **LITERAL_TEXT)
