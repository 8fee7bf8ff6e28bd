"""Weighted subsamples that are stable under reordering, rounding error and changes of units."""

import dataclasses
import functools
from typing import Self

import numpy as np

from jaxkde._core.backend import AnyArray, get_namespace
from jaxkde._core.numerics import matmul, stop_gradient
from jaxkde._core.sorting import compute_sort_order
from jaxkde._core.statistics import SampleStatistics

# The offset of a systematic sample within its strata. An irrational one never falls on a boundary.
_STRATUM_OFFSET = 0.381966


@dataclasses.dataclass(frozen=True)
class RowSampler:
    """Systematic sampling from rows sorted by a fixed projection.

    Unlike a hash, a projection is continuous in the values, so float32 and float64 input select
    nearly the same rows.
    """

    # Shape (n,): the row indices and their weights in sorted order, with zero weights last.
    order: AnyArray
    weights: AnyArray
    # Whether the rows are on the host and have equal weights, so that ranks need no search.
    is_uniform: bool

    @classmethod
    def from_statistics(cls, statistics: SampleStatistics) -> Self:
        """Sort the rows of `statistics`, with each column divided by its robust deviation."""
        xp, values, weights = statistics.xp, statistics.values, statistics.weights
        scales = statistics.compute_robust_deviations()
        direction = xp.asarray(np.random.default_rng(0).uniform(1, 2, len(values)), values.dtype)
        keys = stop_gradient(matmul(direction / scales, values))
        if xp is np and statistics.equal_weights:
            return cls(compute_sort_order(keys), weights, True)
        order = compute_sort_order(xp.where(weights > 0, keys, np.inf))
        return cls(order, xp.asarray(weights)[order], False)

    @functools.cached_property
    def row_count(self) -> AnyArray:
        return get_namespace(self.weights).count_nonzero(self.weights).astype(self.weights.dtype)

    @functools.cached_property
    def _totals(self) -> AnyArray:
        # Equal weights become exactly 1, so that their cumulative sum has no rounding error.
        return stop_gradient(self.weights / self.weights.max()).cumsum()

    def draw_rows(self, strata: np.ndarray, stratum_count: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Draw one row from each of `strata`, out of `stratum_count` strata of equal weight.

        Returns:
            Row indices, and factors that equal 1 but carry the derivative with respect to the
            weights. Both have the shape of `strata`.
        """
        if self.is_uniform:
            row_count = len(self.order)
            targets = np.minimum(
                (strata + _STRATUM_OFFSET) * (row_count / stratum_count), row_count
            )
            return self.order[np.ceil(targets).astype(np.intp) - 1], np.ones(strata.shape)
        xp, weights, totals = get_namespace(self.weights), self.weights, self._totals
        targets = (xp.asarray(strata, totals.dtype) + _STRATUM_OFFSET) * (
            totals[-1] / stratum_count
        )
        ranks = xp.searchsorted(totals, xp.minimum(targets, totals[-1]))
        drawn = xp.where(weights[ranks] > 0, weights[ranks], 1)
        return self.order[ranks], drawn / stop_gradient(drawn)

    def select_rows(self, max_count: int, max_exact_count: int) -> tuple[AnyArray, AnyArray]:
        """Select at most `max_count` rows, and return their indices and weights that sum to 1.

        Up to `max_exact_count` rows keep their weights. More are resampled to equal weights.
        """
        if len(self.order) <= max_exact_count:
            return self.order, self.weights
        xp, row_count = get_namespace(self.weights), self.row_count
        strata = np.arange(min(max_count, len(self.order)))
        rows, factors = self.draw_rows(strata, xp.minimum(row_count, max_count))
        # Padding and zero weights must not turn a small sample into a large one.
        is_exact = row_count <= max_exact_count
        is_drawn = xp.asarray(strata, factors.dtype) < row_count
        weights = xp.where(is_exact, self.weights[: len(strata)], xp.where(is_drawn, factors, 0))
        return xp.where(is_exact, self.order[: len(strata)], rows), weights / weights.sum()
