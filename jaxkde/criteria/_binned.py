"""Criteria of a large sample, computed from its `BinnedSample` in float64."""

import jax.numpy as jnp
from jax import Array

from jaxkde._core.polynomials import LocalFit, PolynomialBasis
from jaxkde._estimators.local_polynomial import average_squared_errors, fit_local_polynomial
from jaxkde.engines._binned_sample import BinnedSample, NodeSums

# A floor on the fraction of a kernel sum that remains without the row itself. Far from the
# bandwidth that a grid was built for, binning error can make that fraction non-positive.
_MIN_LOO_FRACTION = 0.02


def mlcv(sample: BinnedSample) -> Array:
    """Compute `criteria.mlcv` without the terms that do not depend on the bandwidth."""
    weights, log_sums = jnp.exp(sample.sparse_log_weights), sample.sum_at_sparse_rows().log[:, 0]
    total = _sum_weighted_losses(sample, weights, -log_sums)
    for nodes in sample.sum_at_nodes():
        mass = nodes.mass
        # log(f - w K(0)) = log f + log(1 - w K(0) / f), and the second term is nearly linear in w.
        loo_fraction = jnp.maximum(1 - nodes.self_terms / mass, _MIN_LOO_FRACTION)
        total -= (
            nodes.moments[0] * jnp.log(mass)
            + nodes.squared_moments[0] / nodes.mean_weights * jnp.log(loo_fraction)
        ).sum()
    return (
        total / sample.total_weight + sample.bandwidth.log_volume() + jnp.log(sample.compute_area())
    )


def regression_lscv(sample: BinnedSample) -> Array:
    """Compute a regression's `lscv`. A leave-one-out residual is residual / (1 - leverage)."""
    squared_errors, _ = _fit_sparse_rows(sample)
    losses = jnp.where(jnp.isnan(squared_errors), jnp.inf, squared_errors)
    total = _sum_weighted_losses(sample, jnp.exp(sample.sparse_log_weights), losses)
    for nodes in sample.sum_at_nodes():
        squared_errors, weighted_squared_errors, leverages = _fit_grid_nodes(sample, nodes)
        loo_fraction = jnp.maximum(1 - leverages, _MIN_LOO_FRACTION)
        total += (
            squared_errors + weighted_squared_errors / nodes.mean_weights * (loo_fraction**-2 - 1)
        ).sum()
    return total / sample.total_weight


def regression_aicc(sample: BinnedSample) -> Array:
    squared_errors, leverages = _fit_sparse_rows(sample)
    losses = jnp.nan_to_num(squared_errors) * (1 - leverages) ** 2
    total = _sum_weighted_losses(sample, jnp.exp(sample.sparse_log_weights), losses)
    trace = jnp.where(sample.sparse_log_weights == -jnp.inf, 0, leverages).sum()
    for nodes in sample.sum_at_nodes():
        squared_errors, _, leverages = _fit_grid_nodes(sample, nodes)
        total += squared_errors.sum()
        trace += (nodes.moments[0] / nodes.mean_weights * leverages).sum()
    return compute_corrected_aic(total / sample.total_weight, trace, sample.squared_weight)


def compute_corrected_aic(variance: Array, trace: Array, squared_weight: Array) -> Array:
    """Compute the corrected AIC, with `squared_weight` = Σw² in place of 1 / n."""
    denominator = 1 - (trace + 2) * squared_weight
    penalty = (1 + trace * squared_weight) / jnp.where(denominator <= 0, 1, denominator)
    value = jnp.log(variance + jnp.finfo(variance.dtype).eps ** 2) + penalty
    return jnp.where(denominator <= 0, jnp.inf, value)


def _fit_sparse_rows(sample: BinnedSample) -> tuple[Array, Array]:
    """Compute each sparse row's squared leave-one-out error (NaN if isolated) and its leverage."""
    sums = sample.sum_at_sparse_rows()
    fit, is_isolated = (
        fit_local_polynomial(sample.basis or PolynomialBasis((), 0), sums),
        sums.total[:, 0] == 0,
    )
    log_peak = sample.kernel.log_profile([jnp.zeros(())] * len(sample.bandwidth.factor))
    log_self_term = sample.sparse_log_weights + log_peak - jnp.where(is_isolated, 0, sums.log[:, 0])
    odds = jnp.exp(jnp.minimum(log_self_term, 200)) * fit.compute_self_weight()
    squared_errors = average_squared_errors(fit.evaluate().T, sample.sparse_values)
    return squared_errors + jnp.where(is_isolated, jnp.nan, 0), jnp.where(
        is_isolated, 1, odds / (1 + odds)
    )


def _fit_grid_nodes(sample: BinnedSample, nodes: NodeSums) -> tuple[Array, Array, Array]:
    """Compute per grid node Σ w r² and Σ w² r² of its rows' residuals r, and the mean leverage."""
    local_fit = LocalFit.from_moments(
        sample.basis or PolynomialBasis((), 0), nodes.sums.at[0].set(nodes.mass), None
    )
    fit = local_fit.evaluate()
    k = len(fit)
    squared_errors, weighted_squared_errors = (
        (m[1 + k :] - 2 * fit * m[1 : 1 + k] + fit**2 * m[:1]).mean(axis=0)
        for m in (nodes.moments, nodes.squared_moments)
    )
    return (
        squared_errors,
        weighted_squared_errors,
        nodes.self_terms / nodes.mass * local_fit.compute_self_weight(),
    )


def _sum_weighted_losses(sample: BinnedSample, weights: Array, losses: Array) -> Array:
    """Sum `weights * losses` over the valid sparse rows. An infinite loss gives inf, not NaN."""
    losses = jnp.where(sample.sparse_log_weights == -jnp.inf, 0, losses)
    is_infinite = jnp.isinf(losses)
    return jnp.where(is_infinite, jnp.inf, weights * jnp.where(is_infinite, 0, losses)).sum()
