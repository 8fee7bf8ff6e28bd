"""The default limits of grids and plots: the range of the data without far outliers."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkde._core import control_flow
from jaxkde._core.backend import AnyArray, fetch_float64, get_namespace, is_on_host, is_readable
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.numerics import stop_gradient
from jaxkde._core.sorting import from_ordered_integers, to_ordered_integers

# Bounds on the excluded weight, per side of a column and in total. The first keeps every cluster of
# 2%. Neither is a round number, so no common row count puts a quantile exactly between two rows.
_MAX_SIDE_WEIGHT, _MAX_TOTAL_WEIGHT = 0.019137, 0.047311
# The fences lie this many interquantile ranges beyond the two tail quantiles, or this many kernel
# margins if that is larger.
_FENCE_RANGES, _FENCE_MARGINS = 1.5, 8.0
_SUBSAMPLE_SIZE = 2048
# Up to this ratio of magnitude to range, float32 limits are accurate to 1e-4 of the range.
_MAX_OFFSET_RATIO = 2.0**10


def compute_default_limits(
    dataset: WeightedDataset, margins: AnyArray, log_widths: AnyArray | None = None
) -> AnyArray:
    """Compute (d, 2) limits: the range of the rows within the fences, widened by `margins`.

    Rows beyond the fences are excluded since they would leave too few grid points on the central
    mass. `margins` has shape (d,), and is scaled per row by exp(`log_widths`).
    """
    points, arguments = dataset.points, (dataset, margins, log_widths)
    if is_on_host(arguments):
        offsets = _compute_limits_on_host(np.asarray(points.high), *arguments)
    else:
        offsets = fetch_float64(_compute_limits_on_device(*arguments))
    # The high parts do not resolve a cluster that is far from the origin.
    if (
        points.needs_host_precision
        and is_readable(arguments)
        and (abs(offsets).max(axis=1) > _MAX_OFFSET_RATIO * np.ptp(offsets, axis=1)).any()
    ):
        dataset, margins, log_widths = jax.device_get(arguments)
        columns = dataset.points.get_offsets()
        offsets = _compute_limits_on_host(columns, dataset, margins, log_widths)
    return fetch_float64(stop_gradient(points.origin))[:, None] + offsets


def _compute_limits_on_host(
    columns: np.ndarray, dataset: WeightedDataset, margins: AnyArray, log_widths: AnyArray | None
) -> np.ndarray:
    """Compute the limits of the (d, size) offsets `columns` of `dataset`."""
    points = dataset.points
    rows = slice(points.get_length()) if dataset.has_equal_weights else dataset.get_valid_indices()
    weights = None if dataset.has_equal_weights else np.exp(dataset.get_log_weights()[rows])
    log_widths = None if log_widths is None else np.asarray(log_widths)[rows]
    return _compute_offset_limits(columns[:, rows], weights, True, np.asarray(margins), log_widths)


@jax.jit
def _compute_limits_on_device(
    dataset: WeightedDataset, margins: Array, log_widths: Array | None
) -> Array:
    dataset, margins, log_widths = lax.stop_gradient((dataset, margins, log_widths))
    columns, log_weights = dataset.points.high, dataset.get_log_weights()
    valid_mask = jnp.broadcast_to(log_weights != -np.inf, columns.shape)
    return _compute_offset_limits(columns, jnp.exp(log_weights), valid_mask, margins, log_widths)


def _compute_offset_limits(
    columns: AnyArray,
    weights: AnyArray | None,
    valid_mask: AnyArray,
    margins: AnyArray,
    log_widths: AnyArray | None,
) -> AnyArray:
    """Compute the (d, 2) limits of (d, n) `columns`. `weights` is None if they are equal."""
    lower = upper = columns
    xp = get_namespace(columns)
    mask = _evaluate_conditional(
        _has_short_tails(columns, weights, valid_mask),
        lambda: valid_mask,
        lambda: valid_mask & _mask_inliers(columns, weights, margins),
    )
    if log_widths is not None:
        row_margins = margins[:, None] * xp.exp(log_widths)[None]
        lower, upper, margins = columns - row_margins, columns + row_margins, 0 * margins
    minima = lower.min(axis=1, where=mask, initial=np.inf)
    maxima = upper.max(axis=1, where=mask, initial=-np.inf)
    return xp.stack([minima - margins, maxima + margins], axis=1)


def _evaluate_conditional(
    condition: AnyArray, if_true: Callable[[], AnyArray], if_false: Callable[[], AnyArray]
) -> AnyArray:
    """Apply `lax.cond` to a JAX `condition`, and a Python conditional to a NumPy one."""
    if isinstance(condition, Array):
        return control_flow.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


def _sum_weights(mask: AnyArray, weights: AnyArray | None) -> AnyArray:
    if weights is None:
        return np.count_nonzero(mask) / len(mask)
    return get_namespace(mask).where(mask, weights, 0).sum()


def _has_short_tails(columns: AnyArray, weights: AnyArray | None, valid_mask: AnyArray) -> AnyArray:
    """Test by counting whether the tail quantiles are so far apart that no row is an outlier."""
    minima = columns.min(axis=1, where=valid_mask, initial=np.inf)
    maxima = columns.max(axis=1, where=valid_mask, initial=-np.inf)
    # If both quantiles lie within this distance of the extremes, the fences enclose the extremes.
    distances = (maxima - minima) * (_FENCE_RANGES / (1 + 2 * _FENCE_RANGES))
    tails = [*(columns < (minima + distances)[:, None]), *(columns > (maxima - distances)[:, None])]
    tail_weights = get_namespace(columns).stack([_sum_weights(tail, weights) for tail in tails])
    return tail_weights.min() >= _MAX_SIDE_WEIGHT


def _mask_inliers(columns: AnyArray, weights: AnyArray | None, margins: AnyArray) -> AnyArray:
    """Flag the values of (d, n) `columns` that lie within the fences."""
    xp = get_namespace(columns)
    find_quantile = _select_quantile if xp is np else _bisect_quantile

    def apply_fences(side_weight: float) -> AnyArray:
        masks = []
        for column, margin in zip(columns, margins, strict=True):
            low = find_quantile(column, weights, side_weight)
            high = -find_quantile(-column, weights, side_weight)
            distance = xp.maximum(_FENCE_RANGES * (high - low), _FENCE_MARGINS * margin)
            fences = xp.stack([low - distance, high + distance]).astype(column.dtype)
            masks.append((column >= fences[0]) & (column <= fences[1]))
        return xp.stack(masks)

    mask, side_weight = apply_fences(_MAX_SIDE_WEIGHT), _MAX_TOTAL_WEIGHT / (2 * len(columns))
    if side_weight >= _MAX_SIDE_WEIGHT:
        return mask
    exceeds_total = _sum_weights(~mask.all(axis=0), weights) > _MAX_TOTAL_WEIGHT
    return _evaluate_conditional(exceeds_total, lambda: apply_fences(side_weight), lambda: mask)


def _select_quantile(values: np.ndarray, weights: np.ndarray | None, probability: float) -> float:
    """Find the smallest of `values` whose cumulative weight reaches a small `probability`."""
    # The strided subsample only limits how many rows are sorted; the result does not depend on it.
    subsample = np.sort(values[:: len(values) // _SUBSAMPLE_SIZE + 1])
    for threshold in (subsample[int(1.6 * probability * len(subsample))], np.inf):
        rows = np.flatnonzero(values <= threshold)
        tail_weight = len(rows) / len(values) if weights is None else weights[rows].sum()
        if tail_weight >= probability:
            break
    if weights is None:
        rank = math.ceil(probability * len(values)) - 1
        return np.partition(values[rows], rank)[rank]
    return np.quantile(
        values[rows], probability / tail_weight, weights=weights[rows], method="inverted_cdf"
    )


def _bisect_quantile(values: Array, weights: Array | None, probability: float) -> Array:
    """Compute `_select_quantile` by bisection on the bits of a float, since XLA sorts slowly."""
    bit_count = jnp.finfo(values.dtype).bits
    info = jnp.iinfo(f"int{bit_count}")

    keys = to_ordered_integers(values)

    def halve_bracket(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        is_reached = _sum_weights(keys <= middle, weights) >= probability
        return jnp.where(is_reached, low, middle + 1), jnp.where(is_reached, middle, high)

    bracket = jnp.array(info.min, info.dtype), jnp.array(info.max, info.dtype)
    key = control_flow.fori_loop(0, bit_count, halve_bracket, bracket)[1]
    return from_ordered_integers(key)
