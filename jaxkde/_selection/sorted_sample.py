"""One sorted, weighted column: the input of the univariate plug-in selectors."""

import dataclasses

import numpy as np

from jaxkde._core.backend import AnyArray, get_namespace, pytree
from jaxkde._core.groups import sum_by_group
from jaxkde._core.numerics import stop_gradient
from jaxkde._core.statistics import SampleStatistics, choose_scale
from jaxkde._core.ties import ValueCounts
from jaxkde.engines._spectrum import Spectrum

# R's value of the standard normal distribution's interquartile range.
_NORMAL_IQR = 1.349


@pytree
class SortedSample:
    """Weighted points in increasing order, with every length in one arbitrary unit."""

    gaps: AnyArray
    weights: AnyArray
    # 1 / Σw², reduced where rows are repeated.
    size: AnyArray
    deviation: AnyArray
    # min(s, IQR / 1.349), with R's constant.
    scale: AnyArray
    # The rounding step, or zero.
    step: AnyArray

    @classmethod
    def from_statistics(cls, statistics: SampleStatistics, step: AnyArray) -> "SortedSample":
        """Make the sample in `statistics.units`. The rounding `step` is in the data's units."""
        return cls(
            statistics.spacing.compute_gaps(statistics.sorted_parts, 0) / statistics.units[0],
            statistics.sorted_columns[1][0],
            statistics.effective_size,
            statistics.deviations[0],
            statistics.compute_robust_deviations(_NORMAL_IQR)[0],
            stop_gradient(step / statistics.units[0]),
        )

    @classmethod
    def from_discounted_statistics(
        cls, statistics: SampleStatistics, step: AnyArray
    ) -> "SortedSample":
        """Like `from_statistics`, but duplicates of a row do not increase the effective size."""
        xp, sample = statistics.xp, cls.from_statistics(statistics, step)
        if xp is np and not statistics.spacing.has_ties[0]:
            return sample
        value_counts, groups = ValueCounts.from_statistics(statistics, 0)
        discounts, size = value_counts.discount_ties(
            sum_by_group(groups, sample.weights),
            statistics.independent_size,
            statistics.spacing.is_on_grid[0],
        )
        if statistics.groups is not None:  # The design effect already counts copies in a group.
            size = xp.minimum(size, sample.size)
        discounted = cls.from_masses(
            sample.gaps, sample.weights * discounts[groups], size, sample.step
        )
        # A point mass would also reduce the scale estimates.
        has_point_mass = discounts.min() < discounts.max()
        return dataclasses.replace(
            discounted,
            deviation=xp.where(has_point_mass, discounted.deviation, sample.deviation),
            scale=xp.where(has_point_mass, discounted.scale, sample.scale),
        )

    @classmethod
    def from_masses(
        cls, gaps: AnyArray, masses: AnyArray, size: AnyArray, step: AnyArray
    ) -> "SortedSample":
        """Make the sample from `masses` that sum to 1, each of which may represent many rows."""
        xp = get_namespace(gaps, masses)
        positions = xp.cumsum(xp.concatenate([xp.zeros(1, gaps.dtype), gaps]))
        deviation = xp.sqrt((masses * (positions - (masses * positions).sum()) ** 2).sum())
        low, high = xp.interp(np.array([0.25, 0.75]), xp.cumsum(masses) - masses / 2, positions)
        scale = choose_scale(deviation, (high - low) / _NORMAL_IQR)
        return cls(gaps, masses, size, deviation, scale, step)

    def compute_spectrum(self, cutoff_radius: AnyArray, max_cell_width: AnyArray) -> Spectrum:
        """Compute the power spectrum of the pairwise differences up to `cutoff_radius`."""
        return Spectrum.from_gaps(
            self.gaps, self.weights, stop_gradient(cutoff_radius), stop_gradient(max_cell_width)
        )
