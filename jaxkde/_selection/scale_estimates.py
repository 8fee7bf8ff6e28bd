"""Scale estimates of one column, computed without a full sort for large host arrays."""

import dataclasses

import numpy as np

from jaxkde._core.backend import AnyArray, get_namespace
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.quantiles import compute_quantiles, draw_subsample_indices, sum_products
from jaxkde._core.spacing import Spacing
from jaxkde._core.statistics import NORMAL_IQR, SampleStatistics
from jaxkde._inputs.schema import Schema
from jaxkde._inputs.validation import make_dataset

# From this many rows, a host column skips the dataset and its full sort.
_MIN_UNSORTED_ROWS = 2**15
# A column whose subsample has a smaller fraction of ties has no rounding step near a bin's width.
_MIN_TIE_FRACTION = 0.1


@dataclasses.dataclass(frozen=True)
class ScaleEstimates:
    """The scalar statistics that histogram rules use, in the data's units."""

    deviation: AnyArray
    interquartile_range: AnyArray
    effective_size: AnyArray
    rounding_step: AnyArray

    @property
    def quartile_deviation(self) -> AnyArray:
        """IQR / 1.349, or s where the IQR is zero."""
        iqr = self.interquartile_range
        return get_namespace(iqr).where(iqr > 0, iqr / NORMAL_IQR, self.deviation)

    @classmethod
    def from_dataset(cls, dataset: WeightedDataset) -> "ScaleEstimates":
        return cls.from_statistics(SampleStatistics.from_dataset(dataset))

    @classmethod
    def from_statistics(cls, statistics: SampleStatistics) -> "ScaleEstimates":
        units = statistics.units[0]
        return cls(
            statistics.deviations[0] * units,
            statistics.interquartile_ranges[0] * units,
            statistics.effective_size,
            statistics.spacing.rounding_step[0],
        )

    @classmethod
    def from_host_values(cls, values: np.ndarray, weights: np.ndarray | None) -> "ScaleEstimates":
        """Estimate from finite `values`, with `weights` that are positive and of moderate size."""
        if len(values) > _MIN_UNSORTED_ROWS and (
            estimates := cls._from_long_column(values, weights)
        ):
            return estimates
        return cls.from_dataset(make_host_dataset(values, weights))

    @classmethod
    def _from_long_column(
        cls, values: np.ndarray, weights: np.ndarray | None
    ) -> "ScaleEstimates | None":
        """Estimate with few passes over `values`. Return None if the variance is out of range."""
        total = len(values) if weights is None else weights.sum()
        effective_size = total if weights is None else total**2 / sum_products(weights, weights)
        low, high = compute_quantiles(values, weights, np.array([0.25, 0.75]))
        with np.errstate(over="ignore"):
            centered = np.subtract(values, low)
            weighted = centered if weights is None else centered * weights
            variance = sum_products(weighted, centered) / total - (weighted.sum() / total) ** 2
        if effective_size < 2 or not np.finfo(np.float64).tiny < variance < np.inf:
            return None

        iqr, step = high - low, np.float64(0)
        # A row drawn twice would look like a tie.
        subsample = np.sort(centered[np.unique(draw_subsample_indices(len(values)))])
        tolerance = Spacing.from_sorted_columns(
            subsample[None, None], len(subsample)
        ).tie_tolerance[0]
        if np.mean(np.diff(subsample) <= tolerance) > _MIN_TIE_FRACTION:
            centered.sort()
            spacing = Spacing.from_sorted_columns(centered[None, None], len(values))
            iqr, step = iqr * (iqr > spacing.tie_tolerance[0]), spacing.rounding_step[0]
        return cls(np.sqrt(variance / (1 - 1 / effective_size)), iqr, effective_size, step)


def make_host_dataset(values: np.ndarray, weights: np.ndarray | None) -> WeightedDataset:
    return make_dataset(values[:, None], weights, Schema(1), "raise")
