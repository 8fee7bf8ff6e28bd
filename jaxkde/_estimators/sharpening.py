"""Bias reduction by data sharpening (Choi and Hall, 1999).

Smoothing with a kernel of covariance Σ adds the bias ∇·(Σ ∇f) / 2. Moving each row by
Σ ∇log f / 2 subtracts the same term, so the bias falls from O(h²) to O(h⁴), and the estimate is
still a density.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._core.axes.bounded import BoundedAxis
from jaxkde._core.axes.unbounded import SplitCoordinate, divide_scaled
from jaxkde._core.backend import AnyArray, get_namespace, to_device
from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.domain import Domain
from jaxkde._core.numerics import log_sum_exp, matmul
from jaxkde._core.points import Points
from jaxkde._core.subsampling import select_row_indices
from jaxkde._core.ties import merge_repeated_rows
from jaxkde._core.zero_weights import differentiate_zero_weights, scale_zero_weights
from jaxkde._estimators.alignment import wrap_points
from jaxkde._estimators.density import DensityEstimator
from jaxkde._estimators.group_variance import estimate_density_design_effect
from jaxkde._estimators.information import mask_unusable_points

# H grows by the mean number of rows per kernel to this power, up to the maximum. The asymptotic
# exponent is 1 / (d + 8). These were fitted to normal mixtures in 1 to 8 columns; the maximum
# protects densities with a discontinuous derivative, whose bias does not fall to O(h⁴).
_WIDENING_EXPONENT, _MAX_WIDENING = 1 / 12, 2.0
# In standard deviations of the kernel: the distance from a bound over which displacements vanish.
_TAPER_WIDTH = 0.5
# A row moves at most this fraction of its distance to a bound.
_MAX_APPROACH_FRACTION = 0.9
# A level from this many rows has a standard error of at most 0.004 in mass.
_MAX_EVALUATED_ROWS = 2**14


def sharpen_data(pilot: DensityEstimator) -> DensityEstimator:
    """Compute `jaxkde.debias`."""
    if not pilot.continuous_columns:
        raise ValueError("debias needs a continuous column, and the data have only categories")
    if pilot.log_widths is not None:
        raise ValueError(
            "debias needs a pilot with one bandwidth for all rows; omit adaptive() and widths"
        )
    stripped = pilot.strip_static_metadata()
    factor = _compute_wider_factor(stripped)
    gaussian = _to_equal_covariance_gaussian(stripped, factor)
    displacements = _compute_displacements(gaussian, mask_unusable_points(pilot.dataset))
    dataset = _move_rows(pilot.dataset, pilot.domain, gaussian.bandwidth, displacements)
    bandwidth = dataclasses.replace(pilot.bandwidth, factor=factor)
    return dataclasses.replace(pilot, dataset=dataset, bandwidth=bandwidth, is_sharpened=True)


def evaluate_at_original_rows(estimator: DensityEstimator) -> tuple[WeightedDataset, Array]:
    """Compute leave-one-out log densities of a sharpened estimator, with the rows moved back.

    The moved rows are closer to the modes than new data are, so their densities are too high.

    Returns:
        The rows that were evaluated, which are a weighted subsample of a large dataset, and one
        log density for each.
    """
    estimator = estimator.strip_static_metadata()
    dataset, points = estimator.dataset, mask_unusable_points(estimator.dataset)
    rows: AnyArray = np.arange(points.size, dtype=np.int32)
    if points.size > _MAX_EVALUATED_ROWS:
        weights = dataset.get_log_weights()
        xp = get_namespace(weights)
        rows = select_row_indices(xp.asarray(points.high), xp.exp(weights), _MAX_EVALUATED_ROWS)
        points = points.take(rows)
        dataset = WeightedDataset(points, None)
    gaussian = _to_equal_covariance_gaussian(estimator, estimator.bandwidth.factor)
    points = points.translate(-_compute_displacements(gaussian, points))
    queries = wrap_points(estimator.domain, points)
    return dataset, estimator.compute_padded_loo_logpdf(jnp.asarray(rows), queries)


def _to_equal_covariance_gaussian(estimator: DensityEstimator, factor: Array) -> DensityEstimator:
    """Replace the kernel at H = `factor` by a Gaussian, whose gradient exists everywhere."""
    deviations = np.where(estimator.continuous_mask, np.sqrt(estimator.kernel.variances), 1)
    bandwidth = Bandwidth(factor * to_device(np.broadcast_to(deviations, factor.shape)))
    return dataclasses.replace(
        estimator, kernel=estimator.kernel.to_gaussian(), bandwidth=bandwidth
    )


@differentiate_zero_weights
def _compute_wider_factor(pilot: DensityEstimator) -> Array:
    """Widen the pilot's H in the continuous columns."""
    pilot = dataclasses.replace(pilot, dataset=merge_repeated_rows(pilot.dataset)[0])
    gaussian = _to_equal_covariance_gaussian(pilot, pilot.bandwidth.factor)
    log_densities = gaussian.compute_padded_logpdf(mask_unusable_points(pilot.dataset))
    return _widen_factor(pilot, gaussian.bandwidth, log_densities)


@jax.jit
def _widen_factor(pilot: DensityEstimator, gaussian: Bandwidth, log_densities: Array) -> Array:
    log_weights, factor = pilot.dataset.get_log_weights(), pilot.bandwidth.factor
    log_kernel_volume = pilot.domain.log_volume(gaussian)
    log_kernel_volume += len(pilot.continuous_columns) / 2 * math.log(2 * math.pi)
    log_effective_size = -log_sum_exp(2 * log_weights)
    if pilot.dataset.has_groups:
        log_effective_size -= jnp.log(estimate_density_design_effect(pilot))
    log_count = log_sum_exp(log_weights + log_densities) + log_kernel_volume + log_effective_size
    widening = jnp.exp(jnp.clip(_WIDENING_EXPONENT * log_count, 0, math.log(_MAX_WIDENING)))
    if not pilot.domain.axes:
        return widening * factor
    wider = jnp.minimum(widening * factor, pilot.domain.get_max_widths(pilot.kernel))
    return jnp.where(pilot.continuous_mask, wider, factor).astype(factor.dtype)


@differentiate_zero_weights
@jax.jit
def _compute_displacements(gaussian: DensityEstimator, queries: Points) -> Array:
    """Compute H Hᵀ ∇log f̂ / 2 at `queries`, of shape (d, size)."""
    factor, continuous_mask = gaussian.bandwidth.factor, gaussian.continuous_mask

    def to_data_units(steps: Array) -> Array:
        offsets = factor[:, None] * steps if factor.ndim == 1 else matmul(factor, steps)
        return jnp.where(continuous_mask[:, None], offsets, 0)

    def sum_log_densities(steps: Array) -> Array:
        problem = gaussian.make_sum(queries.add_to_low_part(to_data_units(steps)))
        return gaussian.engine(problem).log.sum()

    return to_data_units(jax.grad(sum_log_densities)(jnp.zeros_like(queries.high)) / 2)


@jax.jit
def _move_rows(
    dataset: WeightedDataset, domain: Domain, gaussian: Bandwidth, displacements: Array
) -> WeightedDataset:
    """Add `displacements` to the rows, within the bounds and the periods of `domain`."""
    usable_mask = dataset.get_usable_mask()
    displacements = jnp.where(usable_mask[None], displacements, 0)
    if bounded_columns := domain.get_columns(BoundedAxis):
        rows = domain.get_coordinates(dataset.points, usable_mask, False)
        log_factors: Array | float = 0.0
        for k in bounded_columns:
            tapered, log_factor = _taper_at_bounds(
                domain.axes[k],  # type: ignore[arg-type]
                rows[k],
                gaussian.h[k],
                displacements[k],
            )
            displacements, log_factors = displacements.at[k].set(tapered), log_factors + log_factor
        log_weights = dataset.get_log_weights() + log_factors
        log_total = log_sum_exp(log_weights)
        dataset = dataclasses.replace(
            dataset,
            stored_log_weights=log_weights - log_total,
            zero_weights=scale_zero_weights(dataset, log_factors, log_total),  # type: ignore[arg-type]
        )
    points = wrap_points(domain, dataset.points.translate(displacements))
    return dataclasses.replace(dataset, points=points)


def _taper_at_bounds(
    axis: BoundedAxis, rows: SplitCoordinate, h: Array, displacements: Array
) -> tuple[Array, Array]:
    """Multiply the displacements δ by a taper φ that is zero at each bound.

    The taper blocks the mass that would cross a bound, which adds the O(h) bias -f δ φ'. Weighting
    each row by exp(δ φ') cancels it.

    Returns:
        The displacements δ φ, and the log weight factors δ φ'.
    """
    width, limits = _TAPER_WIDTH * h, {}
    taper, gradient = jnp.ones_like(displacements), jnp.zeros_like(displacements)
    for (_, inward), distance in zip(
        axis.get_boundaries(), axis.compute_boundary_distances(rows), strict=True
    ):
        distance = jnp.maximum(distance, 0)
        ramp = jnp.tanh(divide_scaled(distance, width))
        taper, gradient = taper * ramp, gradient * ramp + taper * inward * (1 - ramp * ramp)
        limits[inward] = -inward * _MAX_APPROACH_FRACTION * distance
    tapered = jnp.clip(displacements * taper, limits.get(1), limits.get(-1))
    # The expansion holds only for small δ φ', and an isolated row must not gain much weight.
    return tapered, jnp.clip(divide_scaled(displacements, width) * gradient, -1, 1)
