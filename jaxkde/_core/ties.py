"""Tell repeated rows and point masses from rounded values, so that ties do not drive h to zero."""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from jaxkde._core.backend import AnyArray, get_namespace, is_on_host
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.groups import label_runs, sum_by_group
from jaxkde._core.numerics import safe_log, stop_gradient
from jaxkde._core.sorting import compute_lexical_order
from jaxkde._core.spacing import Spacing, accumulate_maximum, subtract_values
from jaxkde._core.statistics import SampleStatistics
from jaxkde._core.subsampling import hash_rows, mix_bits

# Rounded real samples have up to about 35 times the tied pairs that their step predicts for a
# normal density; resampled ones have hundreds of times. The second ratio is for unrounded data.
_ROUNDED_REPEAT_EXCESS, _UNROUNDED_REPEAT_EXCESS = 100.0, 2.0
# Rounding error can tie this many pairs of close rows even where less than one tie is expected.
_CHANCE_PAIR_MARGIN = 2
# If at least this many counts are multiples of the smallest, the whole sample was replicated.
_MIN_REPLICATED_VALUES = 10
# Rows with equal x are repeats if y agrees in the first fraction of their pairs, and in at most
# the second fraction of the other pairs.
_MIN_RESPONSE_AGREEMENT, _MAX_CHANCE_AGREEMENT = 0.9, 0.25
# A count is a point mass if it exceeds its neighbors' by this multiple of the typical count, or by
# this many standard errors.
_MAX_TYPICAL_MULTIPLE, _MAX_STANDARD_SCORE = 8, 4
# For rounded data, relative to the noise of independent rows: an excess below the first multiple is
# sampling error, and one above the second comes from the shape of the density.
_EXCESS_NOISE_RANGE = (1.5, 16)


class ValueCounts(NamedTuple):
    """The m distinct values of a column in increasing order. Traced counts end with zeros."""

    # Shape (m - 1,): the gaps in rounding steps, or in ulps if the column is not rounded. Only
    # gaps of 1 and 2 are exact.
    steps: AnyArray
    counts: AnyArray

    @classmethod
    def from_statistics(cls, statistics: SampleStatistics, index: int) -> tuple[Self, AnyArray]:
        """Count column `index`. Also return, for each row in sorted order, its value's index.

        A value that is off the rounding grid counts as the nearest value on it.
        """
        xp, column = statistics.xp, stop_gradient(statistics.sorted_parts[index])
        spacing = statistics.spacing
        step = spacing.rounding_step[index]
        gaps = stop_gradient(spacing.compute_gaps(statistics.sorted_parts, index))
        grid_value = column[:, spacing.grid_index[index], None]
        if xp is np:  # One copy of each value represents the others.
            starts = np.flatnonzero(np.append(True, column[0, 1:] != column[0, :-1]))
            copy_counts = np.diff(starts, append=column.shape[1])
            column, gaps = column.take(starts, axis=1), gaps[starts[1:] - 1]
        else:
            copy_counts = xp.arange(column.shape[1]) < statistics.row_count
        if xp is not np or step:
            offsets = subtract_values(column, grid_value)
            cells = xp.floor(offsets / xp.where(step > 0, step, 1) + 0.5)
            gaps = xp.where(step > 0, xp.diff(cells) * step, gaps)
        groups = label_runs(gaps > 0)
        _, exponents = xp.frexp(xp.maximum(abs(column[0, 1:]), abs(column[0, :-1])))
        ulps = xp.ldexp(float(np.finfo(statistics.input_dtype).epsneg), exponents)
        resolutions = xp.maximum(xp.maximum(ulps, xp.finfo(gaps.dtype).tiny), step)
        steps = xp.round(xp.minimum(gaps, 4 * resolutions) / resolutions)
        counts = sum_by_group(groups, copy_counts.astype(gaps.dtype))
        value_counts = cls(sum_by_group(groups[:-1], steps, len(counts))[:-1], counts)
        return value_counts, np.repeat(groups, copy_counts) if xp is np else groups

    def compute_excess_counts(self) -> AnyArray:
        """Compute the part of each count that is a point mass, shape (m,)."""
        xp, counts = get_namespace(self.counts), self.counts
        is_adjacent, zero = self.steps == 1, xp.zeros(1, counts.dtype)
        neighbor_counts = xp.maximum(
            xp.concatenate([zero, xp.where(is_adjacent, counts[:-1], 0)]),
            xp.concatenate([xp.where(is_adjacent, counts[1:], 0), zero]),
        )
        replicas = count_replicas(counts)
        noise = _MAX_STANDARD_SCORE * xp.sqrt(neighbor_counts * replicas)
        noise = xp.where(neighbor_counts > 0, noise + _MAX_TYPICAL_MULTIPLE * replicas, np.inf)
        margins = xp.minimum(_compute_count_limit(counts), noise)
        return xp.maximum(counts - neighbor_counts - margins, 0)

    def discount_ties(
        self, masses: AnyArray, size: AnyArray, is_rounded: AnyArray
    ) -> tuple[AnyArray, AnyArray]:
        """Compute (m,) factors that remove point masses, and the number of independent rows.

        On a rounding grid, the squared noise of the `masses` sums to 1 / `size` for independent
        rows, and to more for repeated rows. Second differences estimate it. For unrounded data they
        reduce to the sum of the squared masses.
        """
        xp, is_adjacent = get_namespace(self.steps, masses), self.steps == 1
        discounts = 1 - self.compute_excess_counts() / xp.maximum(self.counts, 1)
        discounts = discounts / (discounts * masses).sum()

        masses = discounts * masses
        products = masses[:-1] * masses[1:]
        one_apart = xp.where(is_adjacent, products, 0).sum()
        two_apart = xp.where(self.steps == 2, products, 0).sum()
        two_apart += xp.where(is_adjacent[:-1] & is_adjacent[1:], masses[:-2] * masses[2:], 0).sum()
        excess = size * ((masses * masses).sum() - (4 * one_apart - two_apart) / 3)
        # The range applies to one replica, so that replicating a sample does not change the result.
        replicas = count_replicas(self.counts)
        min_excess, max_excess = (replicas * limit for limit in _EXCESS_NOISE_RANGE)
        repeat_factor = xp.where(excess < min_excess, replicas, xp.minimum(excess, max_excess))
        return discounts, size / xp.where(is_rounded, repeat_factor, xp.maximum(excess, 1))


def merge_repeated_rows(
    dataset: WeightedDataset,
    responses: AnyArray | None = None,
    statistics: SampleStatistics | None = None,
) -> tuple[WeightedDataset, AnyArray]:
    """If ties exceed what rounding explains, move the weight of a row's copies onto one of them.

    Leaving that row out then leaves out all of its copies. If every row of a rounded sample occurs
    k times, one in k is kept. Copies within one of the dataset's groups are left out together
    anyway, so only ties between groups count.

    Args:
        dataset: The rows.
        responses: Shape (k, size). Copies must also agree in these.
        statistics: Of the dataset's continuous columns, if already computed.

    Returns:
        A dataset of the same shape, and whether rows were merged. A host dataset in which nothing
        is merged is returned as is.
    """
    statistics = statistics or SampleStatistics.from_dataset(dataset)
    if statistics.xp is np and not statistics.spacing.has_ties.all():
        return dataset, np.False_
    is_single_column = dataset.points.dimension == 1 and responses is None
    if statistics.xp is np and is_single_column and _has_only_precision_ties(statistics):
        return dataset, np.False_
    xp = statistics.xp if is_on_host(responses) else jnp
    log_weights = xp.asarray(dataset.get_log_weights())
    valid_mask = log_weights != -np.inf
    keys = row_keys = xp.asarray(_make_row_keys(dataset, statistics))
    if responses is not None:
        responses = _label_ties(stop_gradient(xp.asarray(responses)), valid_mask)
        row_keys = [*keys, *responses]
    counts = _count_copies(row_keys, valid_mask, log_weights.dtype)
    if xp is np and counts.max() == 1:
        return dataset, np.False_

    replicas, dataset_groups = count_replicas(counts), dataset.get_groups()
    tied_pairs = _count_pairs(counts / replicas)
    if dataset_groups is not None:
        within_counts = _count_copies([*row_keys, dataset_groups], valid_mask, counts.dtype)
        replicas, tied_pairs = 1, _count_pairs(counts) - _count_pairs(within_counts)
    tie_probability = _estimate_tie_probability(statistics)
    chance_pairs = tie_probability * _count_pairs(counts.sum() / replicas)
    is_repeated = tied_pairs > chance_pairs + _CHANCE_PAIR_MARGIN
    if responses is not None:
        x_pairs, y_pairs = (
            _count_pairs(_count_copies(part, valid_mask, counts.dtype))
            for part in (keys, responses)
        )
        pairs, all_pairs = _count_pairs(counts), _count_pairs(counts.sum())
        is_repeated |= (pairs > _MIN_RESPONSE_AGREEMENT * x_pairs) & (
            y_pairs - pairs < _MAX_CHANCE_AGREEMENT * (all_pairs - x_pairs)
        )
    is_repeated &= ((counts > 0).sum() > 2) & (tied_pairs > 0)
    is_merged = is_repeated | (replicas > 1)
    if xp is np and not is_merged:
        return dataset, is_merged

    order, groups = _group_equal_rows(row_keys, valid_mask)
    if dataset_groups is not None:
        labels = xp.asarray(dataset_groups)  # They only order groups of equal content.
        priorities = _hash_rows_with_groups(dataset, labels, valid_mask)
        order = order[xp.lexsort([labels[order], priorities[order], groups])]
    indices = xp.arange(len(order))
    ranks = indices - accumulate_maximum(xp.where(xp.diff(groups, prepend=-1) > 0, indices, 0))
    copy_counts = sum_by_group(groups, xp.ones_like(log_weights))[groups]
    kept_counts = xp.where(is_repeated, 1, copy_counts / replicas)
    totals = sum_by_group(groups, xp.exp(log_weights[order]))[groups]
    merged = xp.where(ranks.astype(totals.dtype) < kept_counts, totals / kept_counts, 0)
    # A log weight may be too small for its exponential.
    merged = xp.where(copy_counts == 1, log_weights[order], safe_log(merged))
    merged = xp.where(is_merged, sum_by_group(order, merged), log_weights)
    return dataset.with_log_weights(merged), is_merged


def _hash_rows_with_groups(
    dataset: WeightedDataset, groups: AnyArray, valid_mask: AnyArray
) -> AnyArray:
    """Hash each row with the content of its group, and not with the label or the row order.

    Keeping the copy with the smallest hash spreads merged rows evenly over the groups.
    """
    xp, multiplier = get_namespace(groups, valid_mask), np.uint32(0x9E3779B1)
    columns = stop_gradient(xp.asarray(dataset.points.high)).astype(np.float32)
    hashes = mix_bits(xp.where(columns == 0, 0, columns).view(np.uint32), multiplier)
    # Sums of these small integers are exact in either backend.
    amounts = xp.where(valid_mask, hashes >> 24, 0).astype(np.int32)
    signatures = sum_by_group(groups, amounts).astype(np.uint32)[groups]
    return mix_bits([hashes, signatures], multiplier)


def discount_point_masses(
    dataset: WeightedDataset, statistics: SampleStatistics | None = None
) -> WeightedDataset:
    """Reduce the weight of rows that recur far more often than the others, in every column.

    A host dataset without a point mass is returned as is. Call this before `merge_repeated_rows`.
    """
    statistics = statistics or SampleStatistics.from_dataset(dataset)
    xp, sorted_excesses = statistics.xp, []
    if xp is np and not _may_have_point_mass(statistics):
        return dataset
    for index in range(statistics.dimension):
        value_counts, groups = ValueCounts.from_statistics(statistics, index)
        excess_counts = value_counts.compute_excess_counts()
        if xp is np and not excess_counts.any():
            return dataset
        sorted_excesses.append(excess_counts[groups])

    log_weights = dataset.get_log_weights()
    valid_mask = log_weights != -np.inf
    excesses = _restore_row_order(statistics, sorted_excesses, valid_mask).min(axis=0)
    order, groups = _group_equal_rows(_make_row_keys(dataset, statistics), valid_mask)
    counts = sum_by_group(groups, valid_mask[order].astype(log_weights.dtype))
    row_counts = sum_by_group(order, xp.maximum(counts, 1)[groups])
    discounts = xp.clip(
        xp.maximum(row_counts - excesses, _compute_count_limit(counts)) / row_counts, 0, 1
    )
    if xp is np and discounts.min() == 1:
        return dataset
    total = (xp.exp(log_weights) * discounts).sum()
    return dataset.with_log_weights(log_weights + xp.log(discounts / total))


def _may_have_point_mass(statistics: SampleStatistics) -> bool:
    """Return whether every host column may have a value with more copies than the lowest limit."""
    spacing, lag = statistics.spacing, _MAX_TYPICAL_MULTIPLE
    return spacing.has_ties.all() and all(
        spacing.tie_tolerance[index]
        or spacing.is_on_grid[index]
        or _count_equal_values(column, lag)
        for index, column in enumerate(statistics.sorted_parts[:, 0])
    )


def _has_only_precision_ties(statistics: SampleStatistics) -> bool:
    """Return whether a single host column has fewer tied pairs than gaps of one ulp.

    Long float32 columns have such ties. This bound implies that `merge_repeated_rows` merges none.
    """
    spacing, column = statistics.spacing, statistics.sorted_parts[0, 0]
    if spacing.tie_tolerance[0] or spacing.is_on_grid[0]:
        return False
    tie_counts = [_count_equal_values(column, 1)]
    while tie_counts[-1] and len(tie_counts) < _MAX_TYPICAL_MULTIPLE:
        tie_counts.append(_count_equal_values(column, len(tie_counts) + 1))
    if tie_counts[-1] or 2 * tie_counts[0] >= len(column):
        return False
    ulp_bounds = abs(column[1:])
    ulp_bounds *= np.finfo(statistics.input_dtype).eps
    adjacent_count = np.count_nonzero(np.diff(column) < ulp_bounds) - tie_counts[0]
    return bool(sum(tie_counts) < adjacent_count)


def _count_equal_values(sorted_values: np.ndarray, lag: int) -> int:
    """Count the values that equal the one `lag` indices earlier."""
    return int(np.count_nonzero(sorted_values[lag:] == sorted_values[:-lag]))


def _compute_count_limit(counts: AnyArray) -> AnyArray:
    """Compute the largest count of an isolated value that is not a point mass."""
    xp = get_namespace(counts)
    mean_log = xp.log(xp.maximum(counts, 1)).sum() / (counts > 0).sum(dtype=counts.dtype)
    # The typical count is rounded, so that ties from rounding error do not change it.
    replicas = count_replicas(counts)
    return _MAX_TYPICAL_MULTIPLE * replicas * xp.round(xp.exp(mean_log) / replicas)


def count_replicas(counts: AnyArray) -> AnyArray:
    """Return k if the `counts` show that every row occurs k times, else 1."""
    xp = get_namespace(counts)
    min_count = xp.where(counts > 0, counts, np.inf).min()
    if xp is np and min_count == 1:
        return min_count
    is_replicated = ((counts > 0).sum() >= _MIN_REPLICATED_VALUES) & (counts % min_count == 0).all()
    return xp.where(is_replicated, min_count, 1)


def _estimate_tie_probability(statistics: SampleStatistics) -> AnyArray:
    """Estimate the largest fraction of tied pairs that rounding explains."""
    xp, spacing = statistics.xp, statistics.spacing
    deviations = stop_gradient(statistics.compute_robust_deviations()) * statistics.units
    # A constant column has an infinite gap, so it has no effect.
    normal = spacing.smallest_gap / xp.where(deviations > 0, deviations, 1) / math.sqrt(4 * math.pi)
    is_rounded = (spacing.is_on_grid | (deviations == 0)).all()
    probability = xp.where(is_rounded, _ROUNDED_REPEAT_EXCESS * normal.min(), normal.min())
    if statistics.dimension == 1:
        # Ties are about as frequent as pairs at adjacent values, whatever the density's shape.
        (steps, counts), _ = ValueCounts.from_statistics(statistics, 0)
        adjacent_pairs = xp.where(steps == 1, counts[:-1] * counts[1:], 0).sum()
        probability = xp.maximum(probability, adjacent_pairs / counts.sum() ** 2)
    return xp.where(is_rounded, 1, _UNROUNDED_REPEAT_EXCESS) * probability


def _make_row_keys(dataset: WeightedDataset, statistics: SampleStatistics) -> AnyArray:
    """Make keys of shape (d, size) that are equal where the values are ties."""
    if statistics.dimension != dataset.points.dimension:
        statistics = SampleStatistics.from_dataset(dataset)
    spacing, columns = statistics.spacing, statistics.sorted_parts
    if statistics.xp is np and not spacing.tie_tolerance.any():
        return dataset.points.get_offsets()
    labels = [label_runs(spacing.compute_gaps(columns, index) > 0) for index in range(len(columns))]
    return _restore_row_order(statistics, labels, dataset.get_log_weights() != -np.inf)


def _label_ties(columns: AnyArray, valid_mask: AnyArray) -> AnyArray:
    """Make keys of the shape of `columns`, (k, size), that are equal where the values are ties."""
    xp = get_namespace(columns, valid_mask)
    maxima = xp.where(valid_mask[None], columns, -np.inf).max(axis=1, keepdims=True)
    columns = xp.where(valid_mask[None], columns, maxima)
    orders = xp.argsort(columns)
    sorted_parts = xp.take_along_axis(columns, orders, axis=1)[:, None]
    spacing = Spacing.from_sorted_columns(sorted_parts, valid_mask.sum())
    return xp.stack(
        [
            sum_by_group(order, label_runs(spacing.compute_gaps(sorted_parts, index) > 0))
            for index, order in enumerate(orders)
        ]
    )


def _restore_row_order(
    statistics: SampleStatistics, sorted_columns: list[AnyArray], valid_mask: AnyArray
) -> AnyArray:
    """Move one array per column from sorted order to the dataset's order. Return (d, size)."""
    # Host statistics omit the deleted rows.
    orders = statistics.sort_order
    orders = np.flatnonzero(valid_mask)[orders] if statistics.xp is np else orders
    return statistics.xp.stack(
        [
            sum_by_group(order, column, len(valid_mask))
            for order, column in zip(orders, sorted_columns, strict=True)
        ]
    )


def _count_pairs(copy_counts: AnyArray) -> AnyArray:
    return (copy_counts * (copy_counts - 1)).sum() / 2


def _count_copies(keys: AnyArray, valid_mask: AnyArray, dtype: np.dtype) -> AnyArray:
    """Count the occurrences of each distinct row. Traced counts are padded with zeros."""
    if get_namespace(*keys) is np:
        hashes = hash_rows(np.asarray(keys))[valid_mask]
        hashes.sort()
        is_new = hashes[1:] != hashes[:-1]
        if is_new.all():
            return np.ones(len(hashes), dtype)
        return np.diff(np.flatnonzero(np.r_[True, is_new, True])).astype(dtype)
    order, groups = _group_equal_rows(keys, valid_mask)
    return sum_by_group(groups, valid_mask[order].astype(dtype))


def _group_equal_rows(keys: AnyArray, valid_mask: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return a permutation that makes equal rows adjacent, and the group of each row in it."""
    xp = get_namespace(*keys)
    # A hash sorts ten times as fast as the rows do.
    keys = [hash_rows(np.asarray(keys))] if xp is np else keys
    keys = [xp.where(valid_mask, key, 0) for key in keys]
    order = np.argsort(keys[0]) if xp is np else compute_lexical_order([*keys, valid_mask])
    changes = [key[order][1:] != key[order][:-1] for key in (*keys, valid_mask)]
    return order, label_runs(xp.stack(changes).any(axis=0))
