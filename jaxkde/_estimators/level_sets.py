"""Highest-density regions."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._core.axes.periodic import PeriodicAxis, wrap_periodic
from jaxkde._core.axes.unbounded import SplitCoordinate
from jaxkde._core.backend import (
    AnyArray,
    get_namespace,
    is_on_host,
    is_traced,
    pad_last_axis,
    to_device,
)
from jaxkde._core.numerics import safe_log, stop_gradient
from jaxkde._core.points import Points, encode_count, make_points
from jaxkde._core.quantiles import interpolate_quantiles
from jaxkde._core.root_finding import find_roots
from jaxkde._core.ties import merge_repeated_rows
from jaxkde._estimators.cell_representatives import merge_rows_by_cell, read_size
from jaxkde._estimators.density import DensityEstimator
from jaxkde._estimators.sharpening import evaluate_at_original_rows
from jaxkde._inputs.dataframes import decode_column
from jaxkde._inputs.options import read_probabilities

# Evaluation offsets around each row, in standard deviations of the kernel.
_PROBE_OFFSETS = np.array([-40, -3.2, -1.6, -0.7, 0, 0.7, 1.6, 3.2, 40])
# Finite substitutes for the log of a zero density, and for the log of a zero level above it.
_MIN_LOG_DENSITY, _MIN_LOG_LEVEL = -1e30, -1e29
# exp(80) is below the largest float32.
_MAX_EXPONENT = 80.0


def compute_level(estimator: DensityEstimator, mass: Any) -> Array:
    """Compute `KDE.level`."""
    log_level = _compute_log_quantiles(estimator, read_probabilities(mass, "mass", closed=True))
    return to_device(get_namespace(log_level).exp(log_level))


def compute_log_level(estimator: DensityEstimator, mass: Any) -> Array:
    """Compute `KDE.log_level`."""
    return to_device(
        _compute_log_quantiles(estimator, read_probabilities(mass, "mass", closed=True))
    )


def _compute_log_quantiles(estimator: DensityEstimator, mass: AnyArray) -> AnyArray:
    """Compute the log of the (1 - `mass`) quantile of the leave-one-out densities.

    The copies of a repeated row are left out together.
    """
    estimator.require_two_rows()
    dataset = merge_repeated_rows(estimator.dataset)[0]
    estimator = dataclasses.replace(estimator, dataset=dataset)
    if estimator.is_sharpened:
        dataset, log_densities = evaluate_at_original_rows(estimator)
    else:
        log_densities = estimator.compute_padded_loo_logpdf()
    xp = np if is_on_host(log_densities, dataset, mass) else jnp
    log_weights = dataset.get_log_weights()
    valid_mask = log_weights != -np.inf
    values = xp.where(valid_mask, xp.asarray(log_densities, float), np.inf)
    if dataset.has_equal_weights:
        values, weights = xp.sort(values), None
    else:
        order = xp.argsort(values)
        values, weights = values[order], xp.exp(log_weights)[order]
    count = valid_mask.sum()
    rank = interpolate_quantiles(xp.arange(len(values), dtype=float), weights, count, 1 - mass)
    index = xp.floor(xp.nan_to_num(stop_gradient(rank))).astype(np.int32)
    fraction = rank - index
    lower, upper = (
        xp.maximum(values[xp.minimum(index + k, count - 1)], _MIN_LOG_DENSITY) for k in (0, 1)
    )
    # The densities are interpolated relative to the larger one that has a nonzero coefficient.
    shift = stop_gradient(xp.where(fraction > 0, upper, lower))
    log_level = shift + safe_log(
        (1 - fraction) * xp.exp(lower - shift)
        + fraction * xp.exp(xp.minimum(upper - shift, _MAX_EXPONENT))
    )
    # NaN sorts last, where it would not affect the quantile.
    log_level = xp.where(xp.isnan(values[-1]), np.nan, log_level)
    return xp.where(log_level < _MIN_LOG_LEVEL, -np.inf, log_level)


def find_interval(estimator: DensityEstimator, mass: Any, size: int | None) -> Any:
    """Compute `KDE.interval`: bracket each crossing of the level, then find it as a root."""
    estimator.require_one_column("interval")
    estimator.require_continuous("interval")
    estimator = estimator.normalize_widths()
    mass = read_probabilities(mass, "mass", closed=False)
    if mass.shape:
        raise ValueError(f"interval takes one mass; got shape {mass.shape}")
    log_level = _compute_log_quantiles(estimator, mass)
    is_traced_input = is_traced(estimator, log_level)
    log_level = get_namespace(log_level).maximum(log_level, _MIN_LOG_LEVEL)
    size, probes = read_size(size, is_traced_input), _make_probes(estimator, is_traced_input)
    xp = get_namespace(probes)
    origin = estimator.dataset.points.origin
    nodes = estimator.domain.wrap_positions((probes + xp.asarray(origin))[:, None], origin)
    log_densities = xp.asarray(estimator.compute_padded_logpdf(make_points(nodes)))[: len(probes)]
    excess = stop_gradient(xp.maximum(log_densities, _MIN_LOG_DENSITY) - xp.asarray(log_level))
    if size is None:
        size = int(np.diff(np.pad(excess > 0, 1)).sum()) // 2
    index = _select_crossings(probes, excess, max(size, 1))
    if not is_traced_input:
        index = pad_last_axis(index, 2 << max(size - 1, 0).bit_length(), -1)
    before, after = (probes[xp.clip(index + k, 0, len(probes) - 1)] for k in (-1, 0))
    widths = to_device(xp.where(index < 0, np.nan, after - before))
    coarse, fine = _find_crossings(
        estimator.strip_static_metadata(),
        SplitCoordinate.from_offset(before),
        widths,
        to_device(log_level),
    )
    ends = estimator.to_output_positions(coarse, fine, wrap_periods=False)[: 2 * size]
    return decode_column(ends.reshape(-1, 2), estimator.schema, 0)


def _select_crossings(probes: AnyArray, excess: AnyArray, size: int) -> AnyArray:
    """Select the ends of `size` intervals that cover `excess` > 0 and omit its widest gaps.

    Returns:
        The index of the probe after each end, of shape (2 `size`,) and padded with -1.
    """
    xp = get_namespace(probes, excess)
    crossing_mask = xp.diff(xp.pad(excess > 0, 1))
    count = crossing_mask.sum()
    if xp is np:
        index = pad_last_axis(np.flatnonzero(crossing_mask), max(count, 2 * size), -1)
    else:
        index = xp.flatnonzero(crossing_mask, size=2 * max(len(probes), size), fill_value=-1)
    before, after = (xp.clip(index + k, 0, len(probes) - 1) for k in (-1, 0))
    fraction = excess[before] / xp.where(before == after, 1, excess[before] - excess[after])
    positions = probes[before] + fraction * (probes[after] - probes[before])
    gaps = xp.where(index[2::2] < 0, -np.inf, positions[2::2] - positions[1:-1:2])
    widest = xp.sort(xp.argsort(-gaps, stable=True)[: size - 1])
    inner_ends = index[1:-1].reshape(-1, 2)[widest].reshape(-1)
    return xp.concatenate([index[:1], inner_ends, index[xp.maximum(count, 2 * size) - 1][None]])


def _make_probes(estimator: DensityEstimator, is_traced_input: bool) -> AnyArray:
    """Return sorted offsets such that f̂ crosses a level at most once between adjacent ones."""
    xp: Any = jnp if is_traced_input else np
    if not is_traced_input:
        estimator = merge_rows_by_cell(estimator, 0.25)[0]
    dataset, axis = estimator.dataset, estimator.domain.get_axis(0)
    log_weights = xp.asarray(dataset.get_log_weights())
    rows = xp.where(log_weights == -np.inf, log_weights.argmax(), xp.arange(len(log_weights)))
    h = (
        xp.asarray(estimator.bandwidth.h, float)
        * estimator.kernel.column_kernels[0].variance ** 0.5
    )
    if estimator.log_widths is not None:
        h = h * xp.exp(xp.asarray(estimator.log_widths)[rows])
    coordinates = stop_gradient(xp.asarray(dataset.points.fetch_if_split().get_offsets())[0, rows])
    probes = (coordinates[None] + _PROBE_OFFSETS[:, None] * h[None]).reshape(-1)
    # A low level is crossed far from every row: in the gaps, or within one span of the data.
    centres, span = xp.sort(coordinates), xp.ptp(probes)
    probes = xp.concatenate(
        [probes, centres[:-1] / 2 + centres[1:] / 2, centres[:1] - span, centres[-1:] + span]
    )
    lower, upper = (
        None if end is None else xp.asarray(end.to_float()) for end in axis.get_limits()
    )
    if isinstance(axis, PeriodicAxis):
        probes = wrap_periodic(probes, lower, axis.period.to_float())
    for end, clip in ((lower, xp.maximum), (upper, xp.minimum)):
        probes = probes if end is None else xp.append(clip(probes, end), end)
    return stop_gradient(xp.sort(probes))


@jax.jit
def _find_crossings(
    estimator: DensityEstimator, start: SplitCoordinate, widths: Array, log_level: Array
) -> tuple[Array, Array]:
    """Solve log f̂ = `log_level` in each bracket from `start` to `start + widths`.

    Crossings alternate between rising and falling. A bracket of zero width is a bound of the
    domain, and one of NaN width is padding. Returns the `high` and `low` offsets, each (m, 1).
    """
    sign = jnp.where(jnp.arange(len(widths)) % 2, -1, 1)
    count, origin = jnp.asarray(encode_count(len(widths))), estimator.dataset.points.origin
    log_level, has_width = log_level + estimator.compute_mixture_weights()[1], widths > 0

    def residual(step: Array) -> Array:
        queries = Points(origin, start.high[None], (start.low + step)[None], count)
        log_sums = estimator.engine(estimator.make_sum(queries)).log[:, 0]
        log_densities = jnp.maximum(log_sums, _MIN_LOG_DENSITY)
        return jnp.where(has_width, sign * (log_densities - log_level), step)

    high = jnp.where(has_width, widths, 0)
    step = find_roots(residual, 0 * high, high, estimator.bandwidth.h[0]) + 0 * widths
    return start.high[:, None], (start.low + step)[:, None]
