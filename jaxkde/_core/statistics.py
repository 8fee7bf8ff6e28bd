"""Scale, correlation, quantile and spacing statistics of a weighted dataset.

The same code runs in NumPy float64 for a dataset on the host, which compiles nothing and sorts
fast, and in JAX for one that is traced or on an accelerator.
"""

import copy
import dataclasses
import functools
from typing import Self

import numpy as np

from jaxkde._core.backend import AnyArray, get_namespace
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.design_effect import compute_max_design_effect, estimate_design_effect
from jaxkde._core.loops import repeat_step
from jaxkde._core.numerics import compute_log_complements, matmul, stop_gradient
from jaxkde._core.quantiles import average_tied_weights, interpolate_quantiles
from jaxkde._core.sorting import compute_lexical_order, compute_sort_order
from jaxkde._core.spacing import Spacing, is_constant_range

# The interquartile range of the standard normal distribution.
NORMAL_IQR = 1.3489795003921634
# `robust_correlation` clips values to this many robust standard deviations from the median.
_WINSORISING_RADIUS = 6.0
# Rows per chunk of the host covariance, so that the centred values stay in cache.
_CHUNK_SIZE = 2**13
_DESIGN_EFFECT_STEPS = 3


@dataclasses.dataclass(frozen=True)
class SampleStatistics:
    """Lazily computed statistics of a dataset, in multiples of `units`."""

    # (d, n), centred and divided by `units`, so that no square overflows; 0 in deleted rows, and
    # in a column that varies only by rounding error.
    values: AnyArray
    centre: AnyArray
    # The range of each column, or 1 if it is constant.
    units: AnyArray
    log_weights: AnyArray
    equal_weights: bool
    # (d, p, n): the unscaled offsets as p exact parts, which keep gaps that `values` would round.
    parts: AnyArray
    # The type whose rounding the offsets have.
    input_dtype: np.dtype
    # Shape (n,): group indices, or None for independent rows.
    groups: AnyArray = None

    @classmethod
    def from_dataset(cls, dataset: WeightedDataset) -> "SampleStatistics":
        points, log_weights, groups = (
            dataset.points,
            dataset.get_log_weights(),
            dataset.get_groups(),
        )
        offsets = points.get_offsets()
        origin: AnyArray = points.origin
        xp = get_namespace(offsets, log_weights)
        valid_mask = log_weights != -np.inf
        is_exact = points.low is None or (xp is np and not np.asarray(points.low).any())
        input_dtype = np.dtype(points.high.dtype if is_exact else np.float64)
        if xp is np:
            count = np.count_nonzero(valid_mask)
            index = slice(count) if valid_mask[:count].all() else valid_mask
            offsets, log_weights, origin = offsets[:, index], log_weights[index], np.asarray(origin)
            parts, minima, maxima = offsets[:, None], offsets.min(axis=1), offsets.max(axis=1)
            groups = None if groups is None else groups[index]
        else:
            groups = None if groups is None else xp.asarray(groups)
            parts = xp.stack([points.high] if is_exact else [points.high, points.low], axis=1)
            minima, maxima = (
                stop_gradient(
                    sign * xp.where(valid_mask[None], sign * offsets, -np.inf).max(axis=1)
                )
                for sign in (-1, 1)
            )
        is_constant = is_constant_range(minima, maxima, input_dtype, origin)
        # Subtracting the point of the range that is nearest to zero loses no precision.
        centre = xp.clip(0, minima, maxima)
        units = xp.where(is_constant, 1, maxima - minima)
        if xp is not np or is_constant.any():
            is_varying = ~is_constant[:, None] & (log_weights != -np.inf)[None]
            offsets = xp.where(is_varying, offsets, centre[:, None])
            parts = offsets[:, None] if xp is np else xp.where(is_varying[:, None], parts, 0)
        values = offsets - centre[:, None]
        values /= units[:, None]
        return cls(
            values,
            centre,
            units,
            log_weights,
            dataset.has_equal_weights,
            parts,
            input_dtype,
            groups,
        )

    @property
    def xp(self) -> AnyArray:
        return get_namespace(self.values, self.log_weights)

    @property
    def dimension(self) -> int:
        return len(self.values)

    @functools.cached_property
    def valid_mask(self) -> AnyArray:
        return self.log_weights != -np.inf

    @property
    def row_count(self) -> AnyArray:
        return self.xp.count_nonzero(self.valid_mask)

    @property
    def outlier_inflation(self) -> AnyArray:
        """The maximum over columns of the standard deviation divided by the robust one."""
        return (self.deviations / self.compute_robust_deviations()).max()

    @functools.cached_property
    def weights(self) -> AnyArray:
        if self.equal_weights and self.xp is np:
            return np.broadcast_to(1 / len(self.log_weights), self.log_weights.shape)
        weights = self.xp.exp(self.log_weights - stop_gradient(self.log_weights.max()))
        return weights / weights.sum()

    @functools.cached_property
    def independent_size(self) -> AnyArray:
        """The effective sample size 1 / Σw² that the rows have if they are independent."""
        if self.equal_weights and self.xp is np:
            return np.float64(len(self.log_weights))
        return 1 / (self.weights**2).sum()

    @property
    def effective_size(self) -> AnyArray:
        return self.independent_size / self.design_effect

    @functools.cached_property
    def design_effect(self) -> AnyArray:
        """The design effect of the groups, at the robust rule's bandwidth for `effective_size`."""
        if self.groups is None:
            return 1
        xp, weights, size = self.xp, self.weights, self.independent_size
        deviations = self.compute_robust_deviations()
        standardised = self.values / xp.where(deviations > 0, deviations, 1)[:, None]

        def update(design_effect: AnyArray) -> AnyArray:
            rate = (design_effect / size) ** (1 / (self.dimension + 4))
            return estimate_design_effect(standardised / rate, weights, self.groups)

        start = compute_max_design_effect(weights, self.groups)
        return repeat_step(xp, update, start, _DESIGN_EFFECT_STEPS)

    def with_design_effect(self, design_effect: AnyArray) -> Self:
        """Return a copy with this `design_effect`, which keeps the statistics computed so far."""
        statistics = copy.copy(self)
        vars(statistics)["design_effect"] = design_effect
        return statistics

    def _compute_covariance(self, values: AnyArray) -> AnyArray:
        """Compute the covariance of (d, n) `values`, with divisor n - 1, or 1 - Σw² for weights."""
        xp, weights = self.xp, self.weights
        # `einsum` avoids the start-up latency of the BLAS thread pool.
        if self.equal_weights and xp is np:
            mean, total = values.mean(axis=1, keepdims=True), 0.0
            for start in range(0, len(weights), _CHUNK_SIZE):
                centred = values[:, start : start + _CHUNK_SIZE] - mean
                total += np.einsum("in,jn->ij", centred, centred)
            return total / max(len(weights) - 1, 1)
        centred = values - matmul(values, weights)[:, None]
        if self.equal_weights:
            divisor = 1 - 1 / self.independent_size
        else:
            divisor = (weights * xp.exp(compute_log_complements(self.log_weights))).sum()
        return matmul(centred * weights[None], centred.T) / xp.maximum(
            divisor, xp.finfo(values.dtype).tiny
        )

    @functools.cached_property
    def covariance(self) -> AnyArray:
        return self._compute_covariance(self.values)

    @property
    def deviations(self) -> AnyArray:
        return self.xp.sqrt(self.xp.diag(self.covariance))

    @property
    def correlation(self) -> AnyArray:
        return self.covariance / self.deviations[:, None] / self.deviations[None]

    @functools.cached_property
    def sort_order(self) -> AnyArray:
        """The (d, n) row indices that sort each column, with deleted rows last."""
        xp, parts = self.xp, stop_gradient(self.parts)
        if xp is np:
            return np.stack([compute_sort_order(column) for column in parts[:, 0]])
        high = xp.where(self.valid_mask[None], parts[:, 0], np.inf)
        return compute_lexical_order([parts[:, 1], high] if parts.shape[1] > 1 else [high])

    @functools.cached_property
    def sorted_parts(self) -> AnyArray:
        """The sorted `parts`. Deleted rows are last, as copies of the maximum."""
        xp = self.xp
        if xp is np and self.equal_weights:
            parts = self.parts.astype(self.input_dtype)  # Exact, and float32 sorts twice as fast.
            parts.sort()
            return parts.astype(np.float64, copy=False)
        order = self.sort_order
        if xp is not np:
            order = xp.where(self._sorted_valid_mask, order, order[:, self.row_count - 1, None])
        return xp.take_along_axis(self.parts, order[:, None], axis=2)

    @property
    def _sorted_valid_mask(self) -> AnyArray:
        return (self.xp.arange(len(self.log_weights)) < self.row_count)[None]

    @functools.cached_property
    def sorted_columns(self) -> tuple[AnyArray, AnyArray]:
        """The sorted values and their weights, both (d, n). Deleted rows are last, as +inf."""
        xp = self.xp
        if xp is np and self.equal_weights:
            values = self.sorted_parts[:, 0] - self.centre[:, None]
            values /= self.units[:, None]
            return values, np.broadcast_to(self.weights, self.values.shape)
        values = xp.take_along_axis(self.values, self.sort_order, axis=1)
        return xp.where(self._sorted_valid_mask, values, np.inf), self.weights[self.sort_order]

    @functools.cached_property
    def spacing(self) -> Spacing:
        return Spacing.from_sorted_columns(self.sorted_parts, self.row_count)

    @functools.cached_property
    def quartiles(self) -> AnyArray:
        return self.compute_quantiles(np.array([0.25, 0.5, 0.75]))

    def get_quantile_offsets(self, probabilities: AnyArray) -> AnyArray:
        """Return `compute_quantiles` as offsets from the dataset's origin, in data units."""
        return self.centre[None] + self.units[None] * self.compute_quantiles(probabilities)

    def compute_quantiles(self, probabilities: AnyArray) -> AnyArray:
        """Compute (m, d) quantiles. With equal weights they match NumPy's and R's default."""
        count = self.row_count
        if self.xp is np and self.equal_weights:  # Scale the quantiles instead of every row.
            offsets = [
                interpolate_quantiles(column, None, count, probabilities)
                for column in self.sorted_parts[:, 0]
            ]
            return (np.stack(offsets, axis=1) - self.centre) / self.units
        quantiles = [
            interpolate_quantiles(
                values,
                None if self.equal_weights else average_tied_weights(values, weights),
                count,
                probabilities,
            )
            for values, weights in zip(*self.sorted_columns, strict=True)
        ]
        return self.xp.stack(quantiles, axis=1)

    @property
    def interquartile_ranges(self) -> AnyArray:
        """The IQR of each column, or zero where the quartiles are ties."""
        ranges = self.quartiles[2] - self.quartiles[0]
        return self.xp.where(ranges * self.units > self.spacing.tie_tolerance, ranges, 0)

    def compute_robust_deviations(self, normal_iqr: float = NORMAL_IQR) -> AnyArray:
        """Compute min(s, IQR / `normal_iqr`) per column, or s where the IQR is zero."""
        return choose_scale(self.deviations, self.interquartile_ranges / normal_iqr)

    @functools.cached_property
    def robust_correlation(self) -> AnyArray:
        """The winsorised correlation matrix, which a distant outlier cannot drive to 1."""
        centred = self.values - self.quartiles[1][:, None]
        scaled = centred / self.compute_robust_deviations()[:, None]
        covariance = self._compute_covariance(
            self.xp.clip(scaled, -_WINSORISING_RADIUS, _WINSORISING_RADIUS)
        )
        deviations = self.xp.sqrt(self.xp.diag(covariance))
        return covariance / deviations[:, None] / deviations[None]


def choose_scale(deviation: AnyArray, quartile_deviation: AnyArray) -> AnyArray:
    """Return the smaller of the two scale estimates, or `deviation` where the other is zero."""
    xp = get_namespace(deviation, quartile_deviation)
    return xp.where(quartile_deviation > 0, xp.minimum(quartile_deviation, deviation), deviation)


def factor_correlation(correlation: AnyArray) -> AnyArray:
    """Compute the lower Cholesky factor of a slightly regularised `correlation`."""
    xp, d = get_namespace(correlation), len(correlation)
    # The ridge is far below sampling error, and keeps the matrix definite if an outlier dominates.
    return xp.linalg.cholesky(correlation + 4 * d * xp.finfo(correlation.dtype).eps * xp.eye(d))
