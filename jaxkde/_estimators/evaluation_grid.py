"""The axes and the points on which `KDE.grid` evaluates a density."""

import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxkde._core.axes.categorical import CategoricalAxis
from jaxkde._core.axes.periodic import PeriodicAxis
from jaxkde._core.backend import (
    AnyArray,
    fetch_float64,
    get_namespace,
    is_on_host,
    is_readable,
    is_traced,
)
from jaxkde._core.points import Points, make_host_points, to_output_precision
from jaxkde._estimators.default_limits import compute_default_limits
from jaxkde._estimators.density import DensityEstimator
from jaxkde._inputs.column_options import expand_per_column, is_sequence, read_ranges
from jaxkde._inputs.dataframes import decode_column

MAX_NODES = 2**24


def make_evaluation_grid(
    estimator: DensityEstimator, size: Any, limits: Any
) -> tuple[tuple[Any, ...], Points]:
    """Return one axis per column in the data's types, and the grid points in `ij` order."""
    schema, h = estimator.schema, estimator.bandwidth.h
    widths, sizes = np.asarray(h) if is_readable(h) else h, _read_sizes(size, estimator)
    axes = []
    for k, (low, high) in enumerate(_read_limits(limits, estimator, widths)):
        if k not in estimator.continuous_columns:
            axes.append(np.arange(float(sizes[k])))
            continue
        axis = get_namespace(low, high).linspace(low, high, sizes[k])
        resolution = axis[1] - axis[0]
        resolution = resolution if is_traced(resolution, widths) else min(resolution, widths[k])
        axes.append(axis if schema.all_types[k] else to_output_precision(axis, resolution))
    has_float64_axis = any(isinstance(axis, np.ndarray) for axis in axes)
    xp = np if (is_readable if has_float64_axis else is_on_host)(axes) else jnp
    nodes = xp.stack(xp.meshgrid(*map(xp.asarray, axes), indexing="ij")).reshape(len(sizes), -1).T
    points = make_host_points(
        estimator.domain.wrap_positions(nodes, estimator.dataset.points.origin)
    )
    return tuple(decode_column(axis, schema, k) for k, axis in enumerate(axes)), points


def _read_sizes(size: Any, estimator: DensityEstimator) -> tuple[int, ...]:
    """Validate `size`, and return the number of grid points per column."""
    column_count = estimator.schema.column_count
    requested = expand_per_column(size, estimator.schema, "size", lambda s: not is_sequence(s))
    category_counts = {
        k: a.size for k, a in enumerate(estimator.domain.axes) if isinstance(a, CategoricalAxis)
    }
    try:
        sizes = tuple(
            category_counts.get(k) or operator.index(axis_size)
            for k, axis_size in enumerate(requested)
        )
    except TypeError as error:
        raise ValueError(f"size must be an integer, or one per column; got {size!r}") from error
    if len(sizes) != column_count or any(sizes[k] < 2 for k in estimator.continuous_columns):
        raise ValueError(
            f"size must be at least 2 for each of {column_count} columns; got {size!r}"
        )
    if math.prod(sizes) > MAX_NODES:
        raise ValueError(
            f"a grid of {' × '.join(map(str, sizes))} exceeds the limit of {MAX_NODES:,} points; "
            "use a smaller size, or pdf() at the points that you need"
        )
    return sizes


def _read_limits(limits: Any, estimator: DensityEstimator, widths: AnyArray) -> list[list[Any]]:
    """Return (low, high) for each column, with the default limit in place of None."""
    ranges = [list(pair) for pair in read_ranges(limits, estimator.schema, "limits")]
    if any(end is None for k in estimator.continuous_columns for end in ranges[k]):
        defaults = compute_default_limits(
            estimator.dataset, widths * estimator.kernel.margins, estimator.log_widths
        )
    for k in estimator.continuous_columns:
        axis, origin = estimator.domain.get_axis(k), estimator.dataset.points.origin
        for side, edge in enumerate(axis.get_limits()):
            if ranges[k][side] is not None:
                continue
            end = defaults[k, side]
            if edge is not None:
                bound = fetch_float64(origin)[k] + edge.to_float()
                clip = (
                    get_namespace(end, bound).minimum if side else get_namespace(end, bound).maximum
                )
                end = bound if isinstance(axis, PeriodicAxis) else clip(end, bound)
            ranges[k][side] = end
        low, high = ranges[k]
        valid = (abs(low) < np.inf) & (abs(high) < np.inf) & (low < high)
        if is_traced(valid):
            ranges[k] = [end * jnp.where(valid, 1, np.nan) for end in (low, high)]
        elif not valid:
            raise ValueError(f"limits must be finite, with low below high; got {limits!r}")
    return ranges
