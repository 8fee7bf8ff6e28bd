"""The mean and the covariance of a density estimate, which is a mixture of one kernel per row."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkde._core.axes.bounded import BoundedAxis
from jaxkde._core.axes.periodic import PeriodicAxis
from jaxkde._core.axes.unbounded import SplitCoordinate, divide_scaled
from jaxkde._core.bandwidth import to_matrix
from jaxkde._core.kernels import Kernel
from jaxkde._core.numerics import matmul
from jaxkde._core.zero_weights import differentiate_zero_weights
from jaxkde._estimators.density import DensityEstimator
from jaxkde._inputs.dataframes import decode_output

# Gauss-Legendre nodes for a truncated kernel. They integrate the built-in kernels to 1e-12.
_NODE_COUNT = 28


def compute_mean(estimator: DensityEstimator) -> Any:
    """Compute `KDE.mean`."""
    _require_linear_columns(estimator, "mean")
    high, low, _ = _compute_moments(estimator.strip_static_metadata(), with_covariance=False)
    return decode_output(estimator.to_output_positions(high, low), estimator.schema)


def compute_covariance(estimator: DensityEstimator) -> Array:
    """Compute `KDE.covariance`."""
    _require_linear_columns(estimator, "covariance")
    covariance = _compute_moments(estimator.strip_static_metadata(), with_covariance=True)[2]
    return covariance.reshape(()) if estimator.schema.is_flat else covariance


def _require_linear_columns(estimator: DensityEstimator, feature: str) -> None:
    estimator.require_continuous(feature)
    periodic_mask = [isinstance(axis, PeriodicAxis) for axis in estimator.domain.axes]
    if any(periodic_mask):
        raise ValueError(
            f"{feature} is undefined on a circle, and there is a period in "
            f"{estimator.schema.describe_columns(periodic_mask)}; use modes(), or take a "
            "marginal() of the other columns"
        )


@functools.partial(jax.jit, static_argnames="with_covariance")
def _compute_moments(estimator: DensityEstimator, with_covariance: bool) -> Any:
    """Return the `high` and `low` offsets of the mean, each (d,), and the covariance or None."""
    function = functools.partial(_sum_component_moments, with_covariance=with_covariance)
    return differentiate_zero_weights(function)(estimator)


def _sum_component_moments(estimator: DensityEstimator, with_covariance: bool) -> Any:
    """Apply the laws of total expectation and total covariance."""
    log_weights = estimator.compute_mixture_weights()[0].get_log_weights()
    weights, kernel = jnp.exp(log_weights), estimator.kernel
    rows = estimator.domain.get_coordinates(
        estimator.dataset.points, log_weights != -jnp.inf, is_source=True
    )
    high, low = jnp.stack([row.high for row in rows]), jnp.stack([row.low for row in rows])
    bounded_variances = {}
    for k in estimator.domain.get_columns(BoundedAxis):
        offsets, variances = _compute_bounded_moments(
            estimator.domain.axes[k],  # type: ignore[arg-type]
            kernel.column_kernels[k],
            estimator.pairwise_kernel.get_width(k),
            rows[k],
        )
        low, bounded_variances[k] = low.at[k].add(offsets), (weights * variances).sum()

    # The second pass corrects the rounding error of the first.
    mean_high = lax.stop_gradient((high * weights[None]).sum(axis=1))
    deviations = (high - mean_high[:, None]) + low
    mean_low = (deviations * weights[None]).sum(axis=1)
    if not with_covariance:
        return mean_high, mean_low, None

    scale = to_matrix(estimator.bandwidth.factor)
    within = matmul(scale * jnp.asarray(kernel.variances, scale.dtype)[None], scale.T)
    if estimator.log_widths is not None:
        within *= jnp.exp(log_weights + 2 * estimator.log_widths).sum()
    for k, variance in bounded_variances.items():
        within = within.at[k, k].set(variance)
    deviations -= mean_low[:, None]
    covariance = matmul(deviations * weights[None], deviations.T) + within
    return mean_high, mean_low, (covariance + covariance.T) / 2


def _compute_bounded_moments(
    axis: BoundedAxis, kernel: Kernel, h: Array, row: SplitCoordinate
) -> tuple[Array, Array]:
    """Compute the mean, as an offset from `row`, and the variance of each row's kernel.

    The kernel includes its ghost points, and is normalized to its mass within the bounds.
    """
    limits = {inward: jnp.full_like(row.high, -inward * jnp.inf) for inward in (1, -1)}
    centres = [jnp.zeros_like(row.high)]
    for (_, inward), distance, ghost_distance in zip(
        axis.get_boundaries(), axis.compute_boundary_distances(row), row.features, strict=True
    ):
        limits[inward] = -inward * divide_scaled(distance, h)
        centres.append(-inward * divide_scaled(distance + ghost_distance, h))
    centre = jnp.stack(centres)
    lower, upper = (_integrate_powers(kernel, limits[inward][None] - centre) for inward in (1, -1))
    mass, first, second = (end - start for start, end in zip(lower, upper, strict=True))
    # A ghost point without mass may be so distant that its square overflows.
    centre = jnp.where(mass == 0, 0, centre)
    total_mass = mass.sum(axis=0)
    mean = (centre * mass + first).sum(axis=0) / total_mass
    centre -= mean[None]
    variance = (centre * (centre * mass + 2 * first) + second).sum(axis=0) / total_mass
    return h * mean, h * h * variance


def _integrate_powers(kernel: Kernel, limits: Array) -> list[Array]:
    """Integrate uᵏ profile(u²) from 0 to `limits`, for k = 0, 1, 2.

    The substitution u = σ sinh(s) resolves both the peak and the tail of any kernel.
    """
    deviation, radius = math.sqrt(kernel.variance), float(kernel.cutoff_radius)
    ends = jnp.arcsinh(jnp.clip(limits, -radius, radius) / deviation)[..., None]
    nodes, weights = (
        part.astype(limits.dtype)[None, None]
        for part in np.polynomial.legendre.leggauss(_NODE_COUNT)
    )
    sinh = jnp.sinh(ends * (nodes + 1) / 2)
    u = deviation * sinh
    masses = kernel.profile(u * u) * jnp.sqrt(1 + sinh * sinh) * ends * weights * (deviation / 2)
    return [terms.sum(axis=-1) for terms in (masses, masses * u, masses * u * u)]
