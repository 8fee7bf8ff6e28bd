"""Estimates of a density's integrated squared error: sums of a kernel over pairs of rows."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._core.backend import AnyArray, get_namespace, pytree, static_field, to_device
from jaxkde._core.bandwidth import Bandwidth, compute_row_norms, to_matrix
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.domain import Domain
from jaxkde._core.multivariate_kernels import MultivariateKernel, RadialKernel
from jaxkde._core.numerics import log_sum_exp, matmul, stop_gradient
from jaxkde._core.self_convolution import convolve_with_self
from jaxkde._core.statistics import SampleStatistics, factor_correlation
from jaxkde._estimators.density import DensityEstimator
from jaxkde.engines._binned_sample import BinnedSample

# The pilot uses the standard deviation, capped at this multiple of the robust deviation.
_MAX_DEVIATION_RATIO = 2.0


@pytree
class PairSums:
    """Kernel sums over pairs of rows of an exact or binned sample, scaled by exp(log_volume)."""

    bandwidth: Bandwidth
    kernel: MultivariateKernel = static_field()
    source: Any
    # Approximately log |H|, which prevents overflow and underflow at any scale of the data.
    log_volume: Array
    # The scale matrix of the pilot that `scv` smooths with.
    pilot: Array | None

    @classmethod
    def from_estimator(
        cls, estimator: DensityEstimator, log_volume: Any = 0.0, pilot: Array | None = None
    ) -> Self:
        return cls(estimator.bandwidth, estimator.kernel, estimator, to_device(log_volume), pilot)

    def sum_off_diagonal(
        self, factor: Array, kernel: MultivariateKernel | None = None, loo: bool = False
    ) -> Array:
        """Σᵢ aᵢ Σⱼ wⱼ K_H(xᵢ - xⱼ) over j ≠ i, with aᵢ = wᵢ, or wᵢ / (1 - wᵢ) if `loo`.

        With groups, the pairs between groups take the weight of all pairs of distinct rows.
        """
        source = dataclasses.replace(
            self.source, bandwidth=Bandwidth(factor), kernel=kernel or self.kernel
        )
        if isinstance(source, BinnedSample):
            return source.sum_pairs(loo) * jnp.exp(self._compute_log_normalizer(source))
        sums, dataset = source.engine(source.make_sum(None)), source.dataset
        log_shift = sums.log_shift + self.log_volume
        if loo:
            log_shift -= dataset.get_log_complements()
        elif dataset.has_groups:
            log_shift += _compute_log_pair_weight(dataset.with_groups(None))
            log_shift -= _compute_log_pair_weight(dataset)
        return dataset.compute_mean(jnp.exp(log_shift) * sums.total[:, 0])

    def sum_diagonal(self, factor: Array, kernel: MultivariateKernel | None = None) -> Array:
        """Σᵢ wᵢ² K_H(0), the terms that `sum_off_diagonal` omits.

        With groups, it includes the excess of the pairs within groups over independent pairs.
        """
        if self._has_groups:
            return self.sum_all_pairs(factor, kernel) - self.sum_off_diagonal(factor, kernel)
        source = dataclasses.replace(
            self.source, bandwidth=Bandwidth(factor), kernel=kernel or self.kernel
        )
        if isinstance(source, BinnedSample):
            squared_weight = source.squared_weight
        else:
            squared_weight = source.dataset.compute_mean(jnp.exp(source.dataset.get_log_weights()))
        log_peak = source.kernel.log_profile([jnp.zeros((), squared_weight.dtype)] * len(factor))
        return squared_weight * jnp.exp(log_peak + self._compute_log_normalizer(source))

    def sum_all_pairs(self, factor: Array, kernel: MultivariateKernel | None = None) -> Array:
        sums = self
        if self._has_groups:
            source = dataclasses.replace(self.source, dataset=self.source.dataset.with_groups(None))
            sums = dataclasses.replace(self, source=source)
        return sums.sum_off_diagonal(factor, kernel) + sums.sum_diagonal(factor, kernel)

    @property
    def _has_groups(self) -> bool:
        return isinstance(self.source, DensityEstimator) and self.source.dataset.has_groups

    def _compute_log_normalizer(self, source: Any) -> Array:
        return self.log_volume - source.kernel.log_area - source.bandwidth.log_volume()


def _compute_log_pair_weight(dataset: WeightedDataset) -> AnyArray:
    """Compute log Σ wᵢ wⱼ over the pairs that a leave-one-out sum includes."""
    return log_sum_exp(dataset.get_log_weights() + dataset.get_log_complements())


def lscv(sums: PairSums) -> Array:
    """∫ f̂² - 2 Σᵢ wᵢ f̂₋ᵢ(xᵢ)."""
    factor = sums.bandwidth.factor
    source = dataclasses.replace(sums.source, bandwidth=sums.bandwidth, kernel=sums.kernel)
    if isinstance(source, DensityEstimator) and source.domain.axes:
        return _compute_lscv_in_domain(source, sums.log_volume)
    if sums.kernel.is_gaussian:
        roughness = sums.sum_all_pairs(math.sqrt(2) * factor)
    else:
        roughness = sums.sum_all_pairs(
            factor, RadialKernel(convolve_with_self(sums.kernel.column_kernels[0]), 1)
        )
    area = 1.0
    if isinstance(source, BinnedSample) and source.boundary_mass is not None:
        area = source.compute_area()
        roughness += source.boundary_mass.compute_overlap_correction(factor[0]) * jnp.exp(
            sums.log_volume
        )
    return roughness / area**2 - 2 * sums.sum_off_diagonal(factor, loo=True) / area


def _compute_lscv_in_domain(estimator: DensityEstimator, log_volume: Array) -> Array:
    """Compute `lscv` with bounded, periodic or categorical columns, from kernel overlaps."""
    overlaps = estimator.engine(
        dataclasses.replace(estimator.make_sum(None), operation="overlap", labels=None)
    )
    roughness = jnp.exp(
        overlaps.log[:, 0] + log_volume - 2 * estimator.compute_mixture_weights()[1]
    )
    return estimator.dataset.compute_mean(
        roughness - 2 * jnp.exp(estimator.compute_padded_loo_logpdf() + log_volume)
    )


def bcv(sums: PairSums) -> Array:
    """The AMISE, with the roughness of f̂'' over distinct pairs in place of that of f''."""
    factor, one = sums.bandwidth.factor, jnp.ones((), sums.bandwidth.factor.dtype)

    # A Gaussian obeys the heat equation: two derivatives in space are one in its variance.
    def derivative(variance: Array) -> Array:
        return jax.jvp(lambda t: sums.sum_off_diagonal(jnp.sqrt(t) * factor), (variance,), (one,))[
            1
        ]

    return sums.sum_diagonal(math.sqrt(2) * factor) + jax.jvp(derivative, (2 * one,), (one,))[1]


def scv(sums: PairSums) -> Array:
    """The integrated variance, plus the exact squared bias that a pilot estimate would have."""
    factor = sums.bandwidth.factor
    wide, middle, narrow = (
        sums.sum_all_pairs(compute_smoothed_factor(factor, sums.pilot, k)) for k in (2, 1, 0)
    )
    return sums.sum_diagonal(math.sqrt(2) * factor) + (wide - middle) - (middle - narrow)


def compute_smoothed_factor(factor: AnyArray, pilot: AnyArray, multiple: int) -> AnyArray:
    """Compute the Cholesky factor of `multiple` · H Hᵀ + 2 G Gᵀ, where G is `pilot`."""
    if multiple == 0:
        return math.sqrt(2) * pilot
    if pilot.ndim == 1:
        return pilot * (multiple * (factor / pilot) ** 2 + 2) ** 0.5
    xp, row_norms = get_namespace(factor, pilot), stop_gradient(compute_row_norms(pilot))[:, None]
    h, g = to_matrix(factor) * (1 / row_norms), pilot * (1 / row_norms)
    return row_norms * xp.linalg.cholesky(multiple * matmul(h, h.T) + 2 * matmul(g, g.T))


def compute_normal_pilot(statistics: SampleStatistics, domain: Domain) -> Array:
    """Compute G with G Gᵀ = (2 / ((d + 4) n))^(2 / (d + 6)) S, for a robust covariance S."""
    xp, d = statistics.xp, statistics.dimension
    deviations = xp.minimum(
        statistics.deviations, _MAX_DEVIATION_RATIO * statistics.compute_robust_deviations()
    )
    rate = (2 / ((d + 4) * statistics.effective_size)) ** (1 / (d + 6))
    widths = rate * deviations * statistics.units
    if domain.axes:
        return to_device(widths)
    return to_device(widths[:, None] * factor_correlation(statistics.robust_correlation))


def compute_oversmoothed_bound(normal: AnyArray) -> AnyArray:
    """Compute Terrell's upper bound on the optimal H from the normal rule's H."""
    d = len(normal)
    log_ratio = (d + 6) / 2 * math.log(d + 8) - (d + 6) * math.log(2) - math.lgamma(d / 2 + 4)
    return normal * math.exp(log_ratio / (d + 4))


def to_gaussian_equivalent(estimator: Any) -> Any:
    """Replace the estimator's kernel by the Gaussian, with the canonically equivalent bandwidth."""
    factor, ratios = estimator.bandwidth.factor, to_device(estimator.kernel.canonical_factors)
    bandwidth = Bandwidth(factor / (ratios if factor.ndim == 1 else ratios[:, None]))
    return dataclasses.replace(
        estimator, kernel=estimator.kernel.to_gaussian(), bandwidth=bandwidth
    )
