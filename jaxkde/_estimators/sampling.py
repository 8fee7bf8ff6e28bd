"""Sampling from a density estimate."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._core import control_flow
from jaxkde._core.axes.bounded import MAX_STRETCH, BoundedAxis
from jaxkde._core.axes.categorical import CategoricalAxis
from jaxkde._core.axes.unbounded import SplitCoordinate
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.kernels import Kernel
from jaxkde._core.multivariate_kernels import MultivariateKernel
from jaxkde._core.numerics import matmul, nan_unless
from jaxkde._core.pairwise_kernel import PairwiseKernel
from jaxkde._core.random_draws import read_shape
from jaxkde._core.root_finding import find_roots
from jaxkde._estimators.density import DensityEstimator
from jaxkde._inputs.dataframes import decode_output


def draw_samples(estimator: DensityEstimator, key: Array, shape: Any) -> Any:
    """Compute `KDE.sample`."""
    parts = _draw_parts(
        estimator.kernel,
        read_shape(shape),
        key,
        estimator.compute_mixture_weights()[0],
        estimator.pairwise_kernel,
    )
    return decode_output(estimator.to_output_positions(*parts), estimator.schema)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _draw_parts(
    kernel: MultivariateKernel,
    shape: tuple[int, ...],
    key: Array,
    dataset: WeightedDataset,
    pairwise_kernel: PairwiseKernel,
) -> tuple[Array, Array]:
    """Draw rows and the kernel noise to add to them, each of shape (*shape, d)."""
    (row_key, noise_key), bandwidth = jax.random.split(key), pairwise_kernel.bandwidth
    rows = dataset.draw_row_indices(row_key, math.prod(shape))
    centres, noise = dataset.points.take(rows), kernel.draw(noise_key, len(rows))
    factor = bandwidth.factor
    noise = noise * factor[None] if bandwidth.is_diagonal else matmul(noise, factor.T)
    log_widths = None if pairwise_kernel.log_widths is None else pairwise_kernel.log_widths[rows]
    if log_widths is not None:
        noise *= jnp.exp(log_widths)[:, None]

    pairwise_kernel = PairwiseKernel(pairwise_kernel.domain.take(rows), bandwidth, log_widths)
    coordinates = pairwise_kernel.domain.get_coordinates(centres, True, is_source=True)
    for k, axis in enumerate(pairwise_kernel.domain.axes):
        if isinstance(axis, BoundedAxis | CategoricalAxis):
            uniforms = jax.random.uniform(jax.random.fold_in(noise_key, k), rows.shape, noise.dtype)
            invert_cdf: Any = (
                _invert_bounded_cdf if isinstance(axis, BoundedAxis) else _invert_categorical_cdf
            )
            noise = noise.at[:, k].set(
                invert_cdf(
                    axis,
                    kernel.column_kernels[k],
                    pairwise_kernel.get_width(k),
                    coordinates[k],
                    uniforms,
                )
            )
    if dataset.stored_log_weights is not None:
        noise = nan_unless(~jnp.isnan(dataset.stored_log_weights).any(), noise)
    noise += 0 if centres.low is None else centres.low.T
    return centres.high.T.reshape(*shape, centres.dimension), noise.reshape(
        *shape, centres.dimension
    )


def _invert_bounded_cdf(
    axis: BoundedAxis, kernel: Kernel, h: Array, row: SplitCoordinate, uniforms: Array
) -> Array:
    """Find the offset from each row at which its kernel's cdf equals `uniforms`.

    The kernel includes its ghost points, and is normalized to its mass within the bounds.
    """
    target = uniforms * axis.integrate_over_axis(kernel, h, row)
    cutoff_radius = jnp.broadcast_to(MAX_STRETCH * kernel.cutoff_radius * h, uniforms.shape)
    ends = {-1: cutoff_radius, 1: -cutoff_radius}
    for (_, inward), distance in zip(
        axis.get_boundaries(), axis.compute_boundary_distances(row), strict=True
    ):
        ends[inward] = -inward * jnp.minimum(cutoff_radius, distance)

    def residual(step: Array) -> Array:
        return (
            axis.integrate_to_query(kernel, h, SplitCoordinate(row.high, row.low + step), row)
            - target
        )

    return find_roots(residual, ends[1], ends[-1], h)


def _invert_categorical_cdf(
    axis: CategoricalAxis, kernel: Kernel, h: Array, row: SplitCoordinate, uniforms: Array
) -> Array:
    """Bisect for the first category whose cdf exceeds `uniforms`; return its offset from `row`."""

    def bisect(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = jnp.floor((low + high) / 2)
        exceeds_target = (
            axis.integrate_to_query(kernel, h, row._replace(features=(middle,)), row) > uniforms
        )
        return jnp.where(exceeds_target, low, jnp.minimum(middle + 1, high)), jnp.where(
            exceeds_target, middle, high
        )

    bracket = jnp.zeros_like(uniforms), jnp.full_like(uniforms, axis.size - 1)
    return control_flow.fori_loop(0, axis.size.bit_length(), bisect, bracket)[0] - row.features[0]
