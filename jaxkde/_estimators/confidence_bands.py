"""Pointwise confidence limits for the expected value of an estimate.

The copies of a repeated row are not independent, so they count as one row with their total weight.
With groups, the variance comes from the groups' totals, and the quantile from Student's t.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from jaxkde._core.axes.bounded import BoundedAxis
from jaxkde._core.axes.categorical import CategoricalAxis
from jaxkde._core.backend import to_device, unpad
from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.domain import Domain
from jaxkde._core.numerics import safe_log
from jaxkde._core.points import Points
from jaxkde._core.ties import merge_repeated_rows
from jaxkde._estimators import group_variance
from jaxkde._estimators.density import DensityEstimator
from jaxkde._estimators.local_polynomial import RegressionEstimator
from jaxkde._inputs.options import read_probabilities
from jaxkde.engines import Engine, KernelSum, Sum


def compute_density_band(estimator: DensityEstimator, x: Any, level: Any) -> tuple[Array, Array]:
    """Compute the lower and upper limits of `KDE.band`."""
    estimator.require_two_rows()
    (queries, shape), level = estimator.read_queries(x), _read_level(level)
    dataset = merge_repeated_rows(estimator.dataset)[0]
    estimator = dataclasses.replace(estimator, dataset=dataset).normalize_widths()
    estimator, density = estimator.strip_static_metadata(), estimator.compute_density_sums(queries)
    boundary_error = (
        _compute_boundary_error(estimator, queries)
        if estimator.domain.get_columns(BoundedAxis)
        else 0.0
    )
    if dataset.has_groups:
        limits = _compute_grouped_limits(estimator, queries, density, boundary_error, level)
        return unpad(limits[0], shape), unpad(limits[1], shape)
    problem, cross_sums = estimator.make_sum(queries), density
    if not dataset.has_equal_weights:
        squared_weight_dataset = dataset.with_log_weights(2 * dataset.get_log_weights())
        problem = dataclasses.replace(problem, dataset=squared_weight_dataset)
        cross_sums = estimator.compute_density_sums(queries, dataset=squared_weight_dataset)
    squares = _sum_squared_kernel(estimator.engine, problem)
    limits = _compute_independent_limits(
        estimator, density, cross_sums, squares, boundary_error, level
    )
    return unpad(limits[0], shape), unpad(limits[1], shape)


@jax.jit
def _compute_grouped_limits(
    estimator: DensityEstimator,
    queries: Points,
    density: KernelSum,
    boundary_error: Any,
    level: Array,
) -> tuple[Array, Array]:
    dataset, f = estimator.dataset, density.value[:, 0]
    area = jnp.exp(estimator.compute_mixture_weights()[1])
    dispersion = group_variance.compute_density_dispersion(estimator, queries) / area
    design_effect = group_variance.estimate_density_design_effect(estimator)
    return _compute_score_limits(
        estimator,
        f,
        jnp.where(f == 0, 0, dispersion),
        design_effect * dataset.compute_mean(jnp.exp(dataset.get_log_weights())),
        jnp.sqrt(design_effect) * boundary_error,
        group_variance.compute_t_quantile(
            ndtri((1 + level) / 2), group_variance.count_effective_groups(dataset) - 1
        ),
    )


@jax.jit
def _compute_independent_limits(
    estimator: DensityEstimator,
    density: KernelSum,
    cross_sums: KernelSum,
    squares: KernelSum,
    boundary_error: Any,
    level: Array,
) -> tuple[Array, Array]:
    """Compute the score limits for independent rows.

    `density` is Σ wᵢ Kᵢ, `cross_sums` is Σ wᵢ² Kᵢ and `squares` is Σ wᵢ² Kᵢ². Equal weights are not
    squared.
    """
    dataset, log_area = estimator.dataset, estimator.compute_mixture_weights()[1]
    f, log_f = density.value[:, 0], density.log[:, 0]
    squared_weight = dataset.compute_mean(jnp.exp(dataset.get_log_weights()))
    # Equal weights were not squared.
    scale = squared_weight if dataset.has_equal_weights else 1
    is_empty = log_f == -jnp.inf
    ratio = jnp.exp(jnp.where(is_empty, 0, squares.log[:, 0] - 2 * log_area - log_f))
    dispersion = (scale * (ratio - 2 * cross_sums.value[:, 0]) + squared_weight * f) / (
        1 - squared_weight
    )
    dispersion, quantile = jnp.where(is_empty, 0, dispersion), ndtri((1 + level) / 2)
    return _compute_score_limits(estimator, f, dispersion, squared_weight, boundary_error, quantile)


def _compute_score_limits(
    estimator: DensityEstimator,
    f: Array,
    dispersion: Array,
    inverse_size: Array,
    boundary_error: Any,
    quantile: Array,
) -> tuple[Array, Array]:
    """Compute score limits, which are non-negative since the variance is `dispersion` times f."""
    # With no row near a query the variance is underestimated, so the asymptotic one is a floor.
    upper_dispersion = jnp.maximum(
        dispersion, inverse_size * (_compute_kernel_roughness(estimator) - f)
    )

    def compute_sqrt_upper_limit(dispersion: Array) -> Array:
        # The error of the boundary gradient is correlated with that of the sum, so they add.
        step = quantile * (
            _compute_safe_sqrt(dispersion) + abs(boundary_error) * _compute_safe_sqrt(f)
        )
        return _compute_safe_sqrt(f + step * step / 4) + step / 2

    lower = compute_sqrt_upper_limit(dispersion)
    return (f / jnp.where(lower == 0, 1, lower)) ** 2, compute_sqrt_upper_limit(
        upper_dispersion
    ) ** 2


def _compute_kernel_roughness(estimator: DensityEstimator) -> Array:
    """Approximate ∫ K_H² for the row with the largest bandwidth."""
    continuous_columns = estimator.continuous_columns
    log_roughness = estimator.kernel.select_columns(
        continuous_columns
    ).log_roughness - estimator.domain.log_volume(estimator.bandwidth)
    log_roughness -= len(continuous_columns) * jnp.log(estimator.compute_max_width())
    category_factors = [
        (1 - estimator.bandwidth.factor[k]) ** 2
        for k in estimator.domain.get_columns(CategoricalAxis)
    ]
    return math.prod(category_factors, start=jnp.exp(log_roughness))


@jax.jit
def _compute_boundary_error(estimator: DensityEstimator, queries: Points) -> Array:
    """Compute the change in log f̂ when each boundary gradient moves by its standard error."""

    def log_density(errors: Array) -> Array:
        axes = [
            axis.perturb_gradients(errors) if isinstance(axis, BoundedAxis) else axis
            for axis in estimator.domain.axes
        ]
        return dataclasses.replace(estimator, domain=Domain(tuple(axes))).compute_padded_logpdf(
            queries
        )

    zero = jnp.zeros((), queries.high.dtype)
    return jax.jvp(log_density, (zero,), (zero + 1,))[1]


def compute_regression_band(estimator: RegressionEstimator, x: Any, level: Any) -> tuple[Any, Any]:
    """Compute the lower and upper limits of `Regression.band`."""
    (queries, shape), level = estimator.read_queries(x), _read_level(level)
    dataset = merge_repeated_rows(estimator.dataset, estimator.responses)[0]
    estimator = dataclasses.replace(estimator, dataset=dataset)
    if dataset.has_groups:
        lower, upper = _compute_student_limits(estimator.strip_static_metadata(), queries, level)
        return estimator.to_original_units(lower, shape), estimator.to_original_units(upper, shape)
    log_weights = _compute_log_squared_errors(
        estimator.dataset, estimator.responses, estimator.compute_padded_loo_means()
    )
    lower, upper = _compute_normal_limits(
        *compute_squared_smoother_weights(estimator, queries, log_weights), level
    )
    return estimator.to_original_units(lower, shape), estimator.to_original_units(upper, shape)


def _compute_student_limits(
    estimator: RegressionEstimator, queries: Points, level: Array
) -> tuple[Array, Array]:
    sums = estimator.engine(estimator.make_sum(queries))
    variances, degrees_of_freedom = group_variance.compute_regression_variance(
        estimator, queries, sums, group_variance.compute_loo_residuals(estimator)[0]
    )
    quantiles = group_variance.compute_t_quantile(ndtri((1 + level) / 2), degrees_of_freedom)
    means, half_widths = estimator.compute_means(sums), quantiles * _compute_safe_sqrt(variances)
    return means - half_widths, means + half_widths


def compute_squared_smoother_weights(
    estimator: RegressionEstimator, queries: Points, log_factors: Array
) -> tuple[Array, Array]:
    """Compute m̂ = Σᵢ lᵢ yᵢ at `queries`, and Σᵢ (lᵢ / wᵢ)² exp(`log_factors`ᵢ)."""
    sums = estimator.engine(estimator.make_sum(queries))
    centres = jnp.zeros_like(queries.high.T) if sums.centres is None else sums.centres
    problem = dataclasses.replace(
        estimator.make_sum(queries),
        dataset=estimator.dataset.with_log_weights(log_factors),
        values=None,
        centres=centres if estimator.degree else None,
    )
    return _compute_sandwich_variance(
        estimator.strip_static_metadata(), sums, _sum_squared_kernel(estimator.engine, problem)
    )


@jax.jit
def _compute_log_squared_errors(
    dataset: WeightedDataset, responses: Array, loo_means: Array
) -> Array:
    """Compute log (wᵢ eᵢ)². A row without a leave-one-out prediction gets the mean e²."""
    has_prediction = ~jnp.isnan(loo_means)
    squares = jnp.where(has_prediction, responses[0] - loo_means, 0) ** 2
    squares = jnp.where(
        has_prediction,
        squares,
        dataset.compute_mean(squares) / dataset.compute_mean(1.0 * has_prediction),
    )
    return 2 * dataset.get_log_weights() + safe_log(squares + jnp.finfo(squares.dtype).eps ** 2)


@jax.jit
def _compute_sandwich_variance(
    estimator: RegressionEstimator, sums: KernelSum, squares: KernelSum
) -> tuple[Array, Array]:
    """Compute m̂ and its sandwich variance, from the moments of K and of K²."""
    fit, mass = (
        estimator.fit_polynomial(sums),
        jnp.where(sums.total[:, 0] == 0, 1, sums.total[:, 0]),
    )
    # exp(80) is below the largest float32.
    scale = jnp.exp(jnp.minimum(squares.log_shift - 2 * sums.log_shift, 80)) / mass / mass
    return estimator.compute_means(sums), scale * fit.compute_squared_weights(squares.total.T)


@jax.jit
def _compute_normal_limits(means: Array, variances: Array, level: Array) -> tuple[Array, Array]:
    half_width = ndtri((1 + level) / 2) * _compute_safe_sqrt(variances)
    return means - half_width, means + half_width


def _sum_squared_kernel(engine: Engine, problem: Sum) -> KernelSum:
    """Sum K². A squared Gaussian is a narrower Gaussian, whose sum can be binned."""
    is_plain = problem.basis is None and problem.log_widths is None and not problem.domain.axes
    if not (is_plain and problem.kernel.is_gaussian):
        return engine(dataclasses.replace(problem, operation="square"))
    narrow_bandwidth = Bandwidth(problem.bandwidth.factor * math.sqrt(0.5))
    sums = engine(dataclasses.replace(problem, bandwidth=narrow_bandwidth))
    log_factor = (
        problem.bandwidth.log_volume() + len(narrow_bandwidth.factor) * math.log(4 * math.pi) / 2
    )
    return KernelSum(sums.log_shift - log_factor, sums.total)


def _read_level(level: Any) -> Array:
    level = read_probabilities(level, "level", closed=False)
    if level.shape:
        raise ValueError(f"level must be one number; got shape {level.shape}")
    return to_device(level)


def _compute_safe_sqrt(value: Array) -> Array:
    """Compute √`value`; zero with a finite gradient where rounding made `value` ≤ 0."""
    return jnp.where(value <= 0, 0, jnp.sqrt(jnp.where(value <= 0, 1, value)))
