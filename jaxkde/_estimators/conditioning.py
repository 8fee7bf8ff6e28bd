"""Marginal and conditional densities, which are again kernel estimates."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._core.axes.bounded import BoundedAxis
from jaxkde._core.backend import is_traced
from jaxkde._core.bandwidth import Bandwidth, compute_cholesky_factor
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.multivariate_kernels import ProductKernel
from jaxkde._core.numerics import log_sum_exp, matmul, nan_unless
from jaxkde._core.points import Points
from jaxkde._core.zero_weights import scale_zero_weights
from jaxkde._estimators.density import DensityEstimator


def marginalize(estimator: DensityEstimator, keys: Any) -> DensityEstimator:
    """Integrate out every column except `keys`. See `KDE.marginal`."""
    kept, is_list = read_column_keys(estimator, keys)
    estimator = _require_separable(estimator, "marginal")
    dropped = [k for k in range(estimator.schema.column_count) if k not in kept]
    reweighted = dataclasses.replace(
        estimator, dataset=estimator.compute_mixture_weights(dropped)[0]
    )
    return _replace_factor(
        reweighted.select_columns(kept, not is_list),
        _compute_factor(estimator.bandwidth, tuple(kept)),
    )


def condition_on(estimator: DensityEstimator, given: Mapping[Any, Any]) -> DensityEstimator:
    """Fix the columns in `given` at their values. See `KDE.conditional`."""
    if not isinstance(given, Mapping):
        raise ValueError(f"conditional takes a dict from columns to values; got {given!r}")
    fixed = _read_columns(estimator, list(given))
    free = [k for k in range(estimator.schema.column_count) if k not in fixed]
    if not free:
        raise ValueError(
            f"given={list(given)} fixes every column, so no free column remains; use pdf()"
        )
    estimator = _require_separable(estimator, "conditional")
    factor, fixed_count = _compute_factor(estimator.bandwidth, (*fixed, *free)), len(fixed)
    parts = (slice(fixed_count), slice(fixed_count, None))
    condition, result = (
        _replace_factor(
            estimator.select_columns(indices, len(indices) == 1), factor[(part,) * factor.ndim]
        )
        for indices, part in zip((fixed, free), parts, strict=True)
    )
    names = condition.schema.names or range(fixed_count)
    query, shape = condition.read_queries(dict(zip(names, given.values(), strict=True)))
    if shape:
        raise ValueError(
            f"conditional takes one value per column; got shape {shape}. Use jax.vmap for several"
        )
    cross_factor = None if factor.ndim == 1 else factor[fixed_count:, :fixed_count]
    dataset, has_density = _condition_dataset(
        condition.strip_static_metadata(), query, result.dataset.points, cross_factor
    )
    if not is_traced(has_density) and not has_density:
        raise ValueError(
            f"the density is zero at {given}, so it has no conditional there; choose a value "
            "within the bounds and the support of the kernel"
        )
    return dataclasses.replace(result, dataset=dataset)


@jax.jit
def _condition_dataset(
    condition: DensityEstimator, query: Points, points: Points, cross_factor: Array | None
) -> tuple[WeightedDataset, Array]:
    """Compute the dataset of the conditional, and whether the density at `query` is positive.

    Each weight is multiplied by the row's kernel at `query`. For a full H, `cross_factor` is the
    off-diagonal block of the Cholesky factor, which shifts `points` to their conditional means.
    """
    dataset, domain = condition.dataset, condition.domain
    log_weights, origin = dataset.get_log_weights(), dataset.points.origin
    query = query.take(jnp.zeros(1, jnp.int32))
    pair = (
        domain.get_coordinates(query.with_origin(origin), True, is_source=False),
        domain.get_coordinates(dataset.points, dataset.get_usable_mask(), is_source=True),
    )
    log_kernels = condition.pairwise_kernel.log_kernel(condition.kernel, *pair)
    log_weights += jnp.where(log_weights == -jnp.inf, 0, log_kernels)
    log_total = log_sum_exp(log_weights)
    has_density = jnp.isfinite(log_total)
    if domain.get_columns(BoundedAxis):
        has_density &= ~domain.is_out_of_bounds(query, origin).any()
    if cross_factor is not None:
        unscaled = dataclasses.replace(condition.pairwise_kernel, log_widths=None)
        points = points.translate(matmul(cross_factor, jnp.stack(unscaled.compute_offsets(*pair))))
    zero_weights = scale_zero_weights(dataset, log_kernels, log_total)
    log_weights = nan_unless(has_density, log_weights - log_total)
    return WeightedDataset(points, log_weights, zero_weights, dataset.stored_groups), has_density


def read_column_keys(estimator: DensityEstimator, keys: Any) -> tuple[list[int], bool]:
    """Convert a column key or a list of them to indices, and return whether it was a list."""
    is_list = isinstance(keys, list | range | np.ndarray) or (
        isinstance(keys, tuple) and keys not in (estimator.schema.names or ())
    )
    return _read_columns(estimator, list(keys) if is_list else [keys]), is_list


def _read_columns(estimator: DensityEstimator, keys: list[Any]) -> list[int]:
    """Convert column names or indices to distinct indices."""
    indices = [estimator.schema.get_index(key) for key in keys]
    if not indices or len(set(indices)) < len(indices):
        raise ValueError(f"expected at least one column, without duplicates; got {keys}")
    return indices


def _require_separable(estimator: DensityEstimator, feature: str) -> DensityEstimator:
    """Return the estimator with a kernel whose marginals are known, or raise `ValueError`."""
    if estimator.kernel.is_gaussian or estimator.schema.column_count == 1:
        return estimator
    if not isinstance(estimator.kernel, ProductKernel):
        kernel_names = [kernel.name for kernel in estimator.kernel.column_kernels]
        raise ValueError(
            f"{feature} needs a Gaussian or product kernel; pass kernel={kernel_names}"
        )
    message = f"{feature} needs a diagonal H with this kernel; pass one number per column"
    return dataclasses.replace(estimator, bandwidth=estimator.bandwidth.to_diagonal(message))


def _replace_factor(estimator: DensityEstimator, factor: Array) -> DensityEstimator:
    """Set H to `factor`, and use the radial Gaussian kernel where it is equivalent."""
    kernel = (
        estimator.kernel.to_gaussian()
        if estimator.kernel.is_gaussian and not estimator.domain.axes
        else estimator.kernel
    )
    factor = factor[0] if factor.shape == (1, 1) else factor
    return dataclasses.replace(estimator, bandwidth=Bandwidth(factor), kernel=kernel)


@functools.partial(jax.jit, static_argnums=1)
def _compute_factor(bandwidth: Bandwidth, columns: tuple[int, ...]) -> Array:
    """Compute the diagonal of H, or the lower Cholesky factor of H Hᵀ, for `columns` in order."""
    factor = bandwidth.factor[np.array(columns)]
    return factor if bandwidth.is_diagonal else compute_cholesky_factor(factor)
