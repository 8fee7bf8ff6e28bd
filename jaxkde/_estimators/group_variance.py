"""The variance of an estimate from its groups' totals, for rows that depend on each other."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._core.axes.categorical import CategoricalAxis
from jaxkde._core.bandwidth import to_matrix
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.design_effect import (
    CATEGORY_WIDTH,
    compute_max_design_effect,
    estimate_design_effect,
)
from jaxkde._core.groups import sum_by_group
from jaxkde._core.numerics import matmul
from jaxkde._core.pairwise_kernel import PairwiseKernel
from jaxkde._core.points import Points
from jaxkde._core.polynomials import evaluate_monomial
from jaxkde._estimators.density import DensityEstimator
from jaxkde._estimators.local_polynomial import RegressionEstimator
from jaxkde.engines import KernelSum
from jaxkde.engines._query_terms import QueryTerms, map_query_terms

# In mean absolute residuals.
_MAX_RESIDUAL_MULTIPLE = 3.0


def compute_t_quantile(normal_quantile: Array, degrees_of_freedom: Array) -> Array:
    """Approximate Student's quantile by Wallace's formula, which errs only on the large side."""
    dof = jnp.maximum(degrees_of_freedom, 1)
    score = normal_quantile * (8 * dof + 3) / (8 * dof + 1)
    return jnp.sqrt(dof * jnp.expm1(score * score / dof))


def count_effective_groups(dataset: WeightedDataset) -> Array:
    """Compute 1 / Σ W², for the total weights W of the groups."""
    return 1 / (sum_by_group(dataset.get_groups(), jnp.exp(dataset.get_log_weights())) ** 2).sum()


def compute_density_dispersion(estimator: DensityEstimator, queries: Points) -> Array:
    """Compute Σ (T - W Σ T)² / (1 - W) / Σ T at `queries`, for each group's sum T and weight W."""
    dataset = estimator.dataset
    groups = jnp.asarray(dataset.get_groups())
    group_weights = sum_by_group(groups, jnp.exp(dataset.get_log_weights()))
    remaining_weights = jnp.maximum(1 - group_weights, jnp.finfo(group_weights.dtype).eps)

    def compute_dispersion(query: QueryTerms, _: None) -> Array:
        totals, mass = sum_by_group(groups, query.terms), query.terms.sum()
        variance = ((totals - group_weights * mass) ** 2 / remaining_weights).sum()
        return jnp.exp(query.log_shift) * variance / jnp.where(mass == 0, 1, mass)

    return map_query_terms(compute_dispersion, estimator.make_sum(queries))


def estimate_density_design_effect(estimator: DensityEstimator) -> Array:
    """Estimate the design effect of the groups at the estimator's bandwidth."""
    dataset, log_weights = estimator.dataset, estimator.dataset.get_log_weights()
    offsets = jnp.where((log_weights == -jnp.inf)[None], 0, dataset.points.get_offsets())
    factor = to_matrix(estimator.bandwidth.factor) * estimator.compute_typical_width()
    factor /= jnp.asarray(estimator.kernel.canonical_factors, factor.dtype)[:, None]
    for k in estimator.domain.get_columns(CategoricalAxis):
        factor = factor.at[k, k].set(CATEGORY_WIDTH)
    whitened = matmul(jnp.linalg.inv(factor), offsets)
    return estimate_design_effect(whitened, jnp.exp(log_weights), dataset.get_groups())


def compute_loo_residuals(estimator: RegressionEstimator) -> Array:
    """Compute the (k, size) residuals without each row's group.

    A row without a prediction gets its deviation from the mean response.
    """
    responses, dataset = estimator.responses, estimator.dataset
    means = estimator.compute_padded_loo_means().reshape(responses.shape[::-1]).T
    overall_means = jax.vmap(dataset.compute_mean)(responses)[:, None]
    residuals = responses - jnp.where(jnp.isnan(means), overall_means, means)
    return jnp.where((dataset.get_log_weights() == -jnp.inf)[None], 0, residuals)


@jax.jit
def compute_regression_variance(
    estimator: RegressionEstimator, queries: Points, sums: KernelSum, residuals: Array
) -> tuple[Array, Array]:
    """Compute the variance of m̂ = Σᵢ lᵢ yᵢ at `queries`, and its degrees of freedom.

    The variance is the sum over the groups of (Σᵢ lᵢ rᵢ)², for the (size,) `residuals` rᵢ.
    """
    groups, fit = jnp.asarray(estimator.dataset.get_groups()), estimator.fit_polynomial(sums)

    def compute_variance(query: QueryTerms, local_fit: tuple[Array, Array]) -> tuple[Array, Array]:
        mass, (equivalent, centres) = query.terms.sum(), local_fit
        offsets = {k: query.offsets[k] - centres[k] for k in fit.basis.columns if query.offsets}
        weights = query.terms / jnp.where(mass == 0, 1, mass)
        smoother = sum(
            evaluate_monomial(monomial, offsets, coefficient * weights)
            for monomial, coefficient in zip(fit.basis.monomials, equivalent, strict=True)
        )
        variance = (sum_by_group(groups, smoother * residuals) ** 2).sum()
        # Satterthwaite's approximation, for groups whose variance is proportional to Σᵢ lᵢ².
        squares = sum_by_group(groups, smoother**2)
        fractions = squares / jnp.where(mass == 0, 1, squares.sum())
        return variance, 1 / jnp.where(mass == 0, 1, (fractions**2).sum())

    local_fits = fit.equivalent.T, fit.centres.T
    return map_query_terms(compute_variance, estimator.make_sum(queries), local_fits)


def estimate_residual_design_effect(estimator: RegressionEstimator) -> Array:
    """Estimate the factor by which residuals that are correlated in groups multiply var m̂.

    It compares Σ wᵢ wⱼ rᵢ rⱼ K(xᵢ - xⱼ) over all pairs with that over the pairs between groups.
    Unlike `estimate_design_effect` it is smooth in H, which a search needs.
    """
    residuals = _limit_outliers(compute_loo_residuals(estimator), estimator.dataset)
    estimator = dataclasses.replace(estimator, responses=residuals, degree=0)
    ungrouped = dataclasses.replace(estimator, dataset=estimator.dataset.with_groups(None))
    sums = [model.engine(model.make_sum(None)) for model in (ungrouped, estimator)]
    return _compare_pair_sums(estimator.strip_static_metadata(), *sums)


@jax.jit
def _limit_outliers(residuals: Array, dataset: WeightedDataset) -> Array:
    """Saturate `residuals`: a fit that extrapolates to a group's outermost rows would dominate."""
    limits = _MAX_RESIDUAL_MULTIPLE * jax.vmap(dataset.compute_mean)(abs(residuals))[:, None]
    return jnp.tanh(residuals / jnp.where(limits > 0, limits, 1))


@jax.jit
def _compare_pair_sums(
    estimator: RegressionEstimator, distinct_sums: KernelSum, between_sums: KernelSum
) -> Array:
    dataset, residuals = estimator.dataset, estimator.responses
    log_weights = dataset.get_log_weights()
    weights, origin = jnp.exp(log_weights), dataset.points.take(log_weights.argmax()[None])
    coordinates = estimator.domain.get_coordinates(origin, True, is_source=True)
    log_peak = PairwiseKernel(estimator.domain, estimator.bandwidth, None).log_kernel(
        estimator.kernel, coordinates, coordinates
    )

    def sum_products(sums: KernelSum) -> Array:
        products = (sums.total[:, 1:] * residuals.T).sum(axis=1)
        return dataset.compute_mean(jnp.exp(sums.log_shift - log_peak) * products)

    pair_ratio = (1 - (weights**2).sum()) / dataset.compute_mean(
        jnp.exp(dataset.get_log_complements())
    )
    excess = sum_products(distinct_sums) - pair_ratio * sum_products(between_sums)
    diagonal = ((weights[None] * residuals) ** 2).sum()
    ratio = 1 + excess / jnp.where(diagonal > 0, diagonal, 1)
    return jnp.clip(ratio, 1, compute_max_design_effect(weights, dataset.get_groups()))
