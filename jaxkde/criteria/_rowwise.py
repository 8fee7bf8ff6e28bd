"""Criteria that are weighted means of one loss per row."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.dataset import WeightedDataset
from jaxkde._estimators.local_polynomial import average_squared_errors
from jaxkde.criteria._binned import compute_corrected_aic


@jax.jit
def compute_mean_log_loss(log_densities: Array, dataset: WeightedDataset) -> Array:
    return -dataset.compute_mean(log_densities)


@jax.jit
def compute_conditional_log_loss(
    log_densities: Array, bandwidth: Bandwidth, dataset: WeightedDataset
) -> Array:
    return _average_losses(-log_densities, bandwidth, dataset)


@jax.jit
def compute_mean_squared_error(
    means: Array, responses: Array, unit: Array, bandwidth: Bandwidth, dataset: WeightedDataset
) -> Array:
    return (
        _average_losses(average_squared_errors(means, responses), bandwidth, dataset) * unit * unit
    )


def _average_losses(losses: Array, bandwidth: Bandwidth, dataset: WeightedDataset) -> Array:
    """Average per-row `losses`. A NaN from valid inputs is a row without neighbors in x: inf."""
    has_nan_input = jnp.isnan(bandwidth.factor).any() | jnp.isnan(dataset.get_log_weights()).any()
    return dataset.compute_mean(jnp.where(jnp.isnan(losses) & ~has_nan_input, jnp.inf, losses))


@jax.jit
def compute_aicc(
    means: Array,
    leverages: Array,
    responses: Array,
    unit: Array,
    dataset: WeightedDataset,
    design_effect: Array | float,
) -> Array:
    log_weights = dataset.get_log_weights()
    valid_mask = log_weights != -jnp.inf
    variance = dataset.compute_mean(average_squared_errors(means, responses))
    trace, squared_weight = (
        jnp.where(valid_mask, leverages, 0).sum(),
        design_effect * jnp.exp(2 * log_weights).sum(),
    )
    return compute_corrected_aic(variance, trace, squared_weight) + 2 * jnp.log(unit)
