"""The state behind a `KDE`, and its kernel sums on padded arrays."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._core.axes.bounded import BoundedAxis
from jaxkde._core.backend import (
    AnyArray,
    get_namespace,
    pad_last_axis,
    pytree,
    static_field,
    to_device,
    to_float64_on_host,
)
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.multivariate_kernels import MultivariateKernel
from jaxkde._core.numerics import log_sum_exp
from jaxkde._core.pairwise_kernel import PairwiseKernel
from jaxkde._core.points import Points
from jaxkde._core.symbolic_shapes import support_symbolic_query_count
from jaxkde._core.zero_weights import (
    differentiate_zero_weights,
    differentiate_zero_weights_in_log,
    scale_zero_weights,
)
from jaxkde._estimators.base import KernelEstimator
from jaxkde.engines import KernelSum, Sum

# The log pilot density of a zero-weight row is at most this far below that of every other row.
_MAX_LOG_PILOT_DEFICIT = 30.0


@pytree
class DensityEstimator(KernelEstimator):
    """f̂(x) = Σᵢ wᵢ K((λᵢ H)⁻¹ (x - xᵢ)) / |λᵢ H|."""

    # log λᵢ, where row i has the bandwidth λᵢ H; None if all have H.
    log_widths: Array | None = None
    # Whether the rows were moved towards the modes by `sharpen_data`.
    is_sharpened: bool = static_field(default=False)

    def list_repr_fields(self) -> list[str]:
        return super().list_repr_fields() + ([] if self.log_widths is None else ["adaptive"])

    def make_sum(self, queries: Points | None) -> Sum:
        return dataclasses.replace(super().make_sum(queries), log_widths=self.log_widths)

    def subsample(self, rows: np.ndarray) -> Self:
        subset = super().subsample(rows)
        if self.log_widths is None:
            return subset
        log_widths = pad_last_axis(np.asarray(self.log_widths)[rows], subset.dataset.points.size)
        return dataclasses.replace(subset, log_widths=to_device(log_widths))

    def compute_typical_width(self) -> AnyArray:
        if self.log_widths is None:
            return super().compute_typical_width()
        log_weights, log_widths = (
            self.dataset.get_log_weights(),
            to_float64_on_host(self.log_widths),
        )
        xp = get_namespace(log_weights, log_widths)
        return xp.exp((xp.exp(log_weights) * log_widths).sum())

    def compute_max_width(self) -> AnyArray:
        if self.log_widths is None:
            return super().compute_max_width()
        log_widths, usable_mask = (
            to_float64_on_host(self.log_widths),
            self.dataset.get_usable_mask(),
        )
        xp = get_namespace(log_widths, usable_mask)
        return xp.exp(xp.where(usable_mask, log_widths, -np.inf).max())

    def normalize_widths(self) -> Self:
        """Return the same density with a typical width of 1, so that H is the kernels' scale."""
        if self.log_widths is None:
            return self
        width, usable_mask = self.compute_typical_width(), self.dataset.get_usable_mask()
        factor, log_widths = map(to_float64_on_host, (self.bandwidth.factor, self.log_widths))
        xp = get_namespace(width, usable_mask, factor, log_widths)
        factor = factor * xp.where(np.broadcast_to(self.continuous_mask, factor.shape), width, 1)
        return dataclasses.replace(
            self,
            bandwidth=dataclasses.replace(self.bandwidth, factor=to_device(factor)),
            log_widths=to_device(xp.where(usable_mask, log_widths - xp.log(width), 0)),
        )

    @property
    def pairwise_kernel(self) -> PairwiseKernel:
        return PairwiseKernel(self.domain, self.bandwidth, self.log_widths)

    def compute_mixture_weights(
        self, columns: Sequence[int] | None = None
    ) -> tuple[WeightedDataset, Any]:
        """Reweight each row by the mass of its kernel within the bounds of `columns`.

        Returns:
            The dataset with the normalized weights, and the log of the total mass.
        """
        bounded_columns = [
            k for k in self.domain.get_columns(BoundedAxis) if columns is None or k in columns
        ]
        if not bounded_columns:
            return self.dataset, 0.0
        log_weights, zero_weights, log_area = _weight_by_mass(
            self.kernel, tuple(bounded_columns), self.pairwise_kernel, self.dataset
        )
        mixture = dataclasses.replace(
            self.dataset, stored_log_weights=log_weights, zero_weights=zero_weights
        )
        return mixture, log_area

    def compute_density_sums(self, queries: Points, **options: Any) -> KernelSum:
        """Compute the kernel sums at `queries`, normalized to area 1 and zero out of bounds.

        `options` replace fields of the `Sum`.
        """
        sums = self.engine(dataclasses.replace(self.make_sum(queries), **options))
        if not self.domain.get_columns(BoundedAxis):
            return sums
        out_of_bounds = self.domain.is_out_of_bounds(queries, self.dataset.points.origin)
        return _apply_bounds(sums, self.compute_mixture_weights()[1], out_of_bounds)

    @support_symbolic_query_count
    @differentiate_zero_weights
    def compute_padded_pdf(self, queries: Points, **options: Any) -> Array:
        return _compute_density(self.compute_density_sums(queries, **options))

    @support_symbolic_query_count
    @differentiate_zero_weights_in_log
    def compute_padded_logpdf(self, queries: Points) -> Array:
        return _compute_log_density(self.compute_density_sums(queries))

    @differentiate_zero_weights_in_log
    def compute_padded_loo_logpdf(
        self, rows: Array | None = None, positions: Points | None = None
    ) -> Array:
        """Compute `loo_logpdf` at the indices `rows`, or with None at every padded row.

        With `positions`, the estimate without each of `rows` is evaluated there instead.
        """
        problem = self.make_loo_sum(rows)
        problem = problem if positions is None else dataclasses.replace(problem, queries=positions)
        return _compute_loo_log_density(self.engine(problem), *self.compute_mixture_weights(), rows)

    def with_adapted_widths(self, alpha: Array, normalize: bool) -> Self:
        """Return a copy with λᵢ ∝ f̂(xᵢ)^(-`alpha`). See `jaxkde.adaptive`."""
        log_pilot = self.compute_padded_logpdf(self.dataset.points)
        log_widths = _compute_adaptive_log_widths(log_pilot, self.dataset, alpha, bool(normalize))
        return dataclasses.replace(self, log_widths=log_widths)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _weight_by_mass(
    kernel: MultivariateKernel,
    columns: tuple[int, ...],
    pairwise_kernel: PairwiseKernel,
    dataset: WeightedDataset,
) -> tuple[Array, Array | None, Array]:
    """Return the new log weights and `zero_weights`, and the log of the total mass."""
    coordinates = pairwise_kernel.domain.get_coordinates(
        dataset.points, dataset.get_usable_mask(), is_source=True
    )
    log_masses = pairwise_kernel.log_mass(kernel, coordinates, columns)
    log_weights = dataset.get_log_weights() + log_masses
    log_area = log_sum_exp(log_weights)
    return log_weights - log_area, scale_zero_weights(dataset, log_masses, log_area), log_area


@jax.jit
def _apply_bounds(sums: KernelSum, log_area: Array, out_of_bounds: Array) -> KernelSum:
    """Divide `sums` by the area, and zero the queries flagged in the (d, m) `out_of_bounds`."""
    total = jnp.where(out_of_bounds.any(axis=0)[:, None], 0, sums.total)
    return KernelSum(sums.log_shift - log_area, total)


@functools.partial(jax.jit, static_argnums=3)
def _compute_adaptive_log_widths(
    log_pilot: Array, dataset: WeightedDataset, alpha: Array, normalize: bool
) -> Array:
    # The width of a zero-weight row matters only to the derivative in its weight, and stays finite.
    valid_mask = dataset.get_log_weights() != -jnp.inf
    min_log_pilot = jnp.where(valid_mask, log_pilot, jnp.inf).min() - _MAX_LOG_PILOT_DEFICIT
    log_pilot = jnp.where(log_pilot < min_log_pilot, min_log_pilot, log_pilot)
    log_pilot = jnp.where(dataset.get_usable_mask(), log_pilot, 0)
    compute_mean = differentiate_zero_weights(WeightedDataset.compute_mean)
    return alpha * ((compute_mean(dataset, log_pilot) if normalize else 0) - log_pilot)


@jax.jit
def _compute_density(sums: KernelSum) -> Array:
    return sums.value[:, 0]


@jax.jit
def _compute_log_density(sums: KernelSum) -> Array:
    return sums.log[:, 0]


@jax.jit
def _compute_loo_log_density(
    sums: KernelSum, mixture: WeightedDataset, log_area: Any, rows: Array | None
) -> Array:
    """Divide each leave-one-out sum by the mass of the other rows; NaN if that is zero."""
    log_remaining_mass = mixture.get_log_complements() + log_area
    log_remaining_mass = log_remaining_mass if rows is None else log_remaining_mass[rows]
    return sums.log[:, 0] - jnp.where(log_remaining_mass == -jnp.inf, jnp.nan, log_remaining_mass)
