"""Weighted quantiles of one column. With equal weights they match NumPy's and R's default."""

import numpy as np

from jaxkde._core.backend import AnyArray, get_namespace
from jaxkde._core.groups import label_runs, sum_by_group
from jaxkde._core.sorting import compute_sort_order

_SUBSAMPLE_SIZE = 2**13
# Four standard errors of a subsample's quantile, as a fraction of the sample.
_BRACKET_HALF_WIDTH = 0.02


def compute_quantiles(
    values: AnyArray, weights: AnyArray | None, probabilities: AnyArray
) -> AnyArray:
    """Compute quantiles of unsorted (n,) `values`. Rows with zero weight are ignored."""
    xp = get_namespace(values, weights, probabilities)
    if xp is np and weights is not None and not weights.all():
        values, weights = values[weights > 0], weights[weights > 0]
    if xp is np and len(values) > 4 * _SUBSAMPLE_SIZE:
        quantiles = _select_quantiles(values, weights, probabilities)
        if not np.isnan(quantiles).any():
            return quantiles
    if weights is None:
        return interpolate_quantiles(xp.sort(values), None, len(values), probabilities)
    values = xp.where(weights > 0, values, np.inf)
    order = compute_sort_order(values)
    values, weights = values[order], xp.asarray(weights)[order]
    return interpolate_quantiles(
        values, average_tied_weights(values, weights), (weights > 0).sum(), probabilities
    )


def interpolate_quantiles(
    values: AnyArray, weights: AnyArray | None, count: AnyArray, probabilities: AnyArray
) -> AnyArray:
    """Interpolate quantiles of sorted `values`, whose entries after `count` are +inf padding."""
    xp = get_namespace(values, weights, count, probabilities)
    values = xp.asarray(values)
    if weights is None:
        ranks = probabilities * xp.asarray(count - 1, float if xp is np else values.dtype)
        indices = xp.clip(xp.nan_to_num(ranks).astype(int), 0, count - 1)
        lower, upper = values[indices], values[xp.minimum(indices + 1, count - 1)]
        return lower + (ranks - indices.astype(ranks.dtype)) * (upper - lower)
    values = xp.where(values == np.inf, values[count - 1], values)
    ranks = xp.cumsum(weights) - weights / 2
    return xp.interp(ranks[0] + probabilities * (ranks[count - 1] - ranks[0]), ranks, values)


def average_tied_weights(values: AnyArray, weights: AnyArray) -> AnyArray:
    """Average the weights of equal sorted `values`, so that their order has no effect."""
    xp = get_namespace(values, weights)
    is_new = values[1:] != values[:-1]
    if xp is np and is_new.all():
        return weights
    groups = label_runs(is_new)
    counts = sum_by_group(groups, xp.ones_like(weights))
    return sum_by_group(groups, weights)[groups] / counts[groups]


def draw_subsample_indices(row_count: int) -> np.ndarray:
    """Draw the indices of a subsample. It depends on the row order, so use it only for speed."""
    return np.random.default_rng(0).integers(row_count, size=_SUBSAMPLE_SIZE)


def sum_products(left: np.ndarray, right: np.ndarray) -> np.float64:
    # BLAS would start its thread pool, which takes longer than the sum.
    return np.einsum("i,i->", left, right)


def _select_quantiles(
    values: np.ndarray, weights: np.ndarray | None, probabilities: np.ndarray
) -> np.ndarray:
    """Sort only the rows in a bracket around each quantile. Return NaN where a bracket misses."""
    rows = draw_subsample_indices(len(values))
    rows = rows[np.argsort(values[rows])]
    subsample_weights = np.ones(_SUBSAMPLE_SIZE) if weights is None else weights[rows]
    subsample_ranks = np.cumsum(subsample_weights) / subsample_weights.sum()
    half_width = _BRACKET_HALF_WIDTH * np.sqrt(
        _SUBSAMPLE_SIZE * (np.diff(subsample_ranks) ** 2).sum()
    )
    # A row's rank is the total weight of smaller rows plus half its own weight.
    first, last = 0.5, len(values) - 0.5
    if weights is not None:
        first = weights[values.argmin()] / 2
        last = weights.sum() - weights[values.argmax()] / 2
    quantiles = []
    for probability in probabilities:
        ends = np.searchsorted(
            subsample_ranks[:-1], probability + np.array([-half_width, half_width])
        )
        rank = first + probability * (last - first)
        quantiles.append(_interpolate_at_rank(values, weights, rank, values[rows[ends]]))
    return np.array(quantiles)


def _interpolate_at_rank(
    values: np.ndarray, weights: np.ndarray | None, rank: float, bracket: np.ndarray
) -> np.float64:
    """Interpolate the value at `rank` among those in `bracket`. Return NaN if it lies outside."""
    below_mask = values < bracket[0]
    rows = np.flatnonzero((values <= bracket[1]) ^ below_mask)
    if weights is None:
        ordered = np.sort(values[rows])
        ranks = np.count_nonzero(below_mask) + np.arange(0.5, len(rows))
    else:
        rows = rows[np.argsort(values[rows])]
        ordered = values[rows]
        row_weights = average_tied_weights(ordered, weights[rows])
        ranks = sum_products(weights, below_mask) + np.cumsum(row_weights) - row_weights / 2
    return np.interp(rank, ranks, ordered, left=np.nan, right=np.nan)
