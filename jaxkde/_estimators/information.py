"""Entropy, mutual information and Kullback-Leibler divergence, as means of log densities."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.points import Points
from jaxkde._core.zero_weights import differentiate_zero_weights
from jaxkde._estimators.alignment import align_points
from jaxkde._estimators.conditioning import marginalize, read_column_keys
from jaxkde._estimators.density import DensityEstimator

_compute_mean = jax.jit(WeightedDataset.compute_mean)


@differentiate_zero_weights
def compute_entropy(estimator: DensityEstimator) -> Array:
    """Compute `KDE.entropy`."""
    return -_compute_mean(estimator.dataset, estimator.compute_padded_loo_logpdf())


def compute_mutual_information(estimator: DensityEstimator, keys: Any) -> Array:
    """Compute `KDE.mutual_information`."""
    columns, schema = read_column_keys(estimator, keys)[0], estimator.schema
    other_columns = [k for k in range(schema.column_count) if k not in columns]
    if not other_columns:
        raise ValueError(
            f"mutual_information compares columns with the remaining ones, but columns={keys!r} "
            "leaves none; pass a proper subset"
        )

    @differentiate_zero_weights
    def compute_from_marginals(joint: DensityEstimator) -> Array:
        log_marginals = [
            marginalize(joint, indices).compute_padded_loo_logpdf()
            for indices in (columns, other_columns)
        ]
        return _compute_mean_log_ratio(
            joint.dataset, joint.compute_padded_loo_logpdf(), *log_marginals
        )

    # Integer column names would take precedence over the indices.
    unnamed_schema = dataclasses.replace(schema, names=None)
    return compute_from_marginals(dataclasses.replace(estimator, schema=unnamed_schema))


def compute_kl_divergence(p: DensityEstimator, q: DensityEstimator) -> Array:
    """Compute `jaxkde.kl_divergence`."""
    rows = dataclasses.replace(p.dataset, points=align_points(p, q))
    return compute_cross_entropy(rows, q) - compute_entropy(p)


def compute_cross_entropy(rows: WeightedDataset, estimator: DensityEstimator) -> Array:
    """Compute -Σᵢ wᵢ log f̂(xᵢ) over `rows`, which are encoded as queries of `estimator`."""
    log_densities = estimator.compute_padded_logpdf(mask_unusable_points(rows))
    return -differentiate_zero_weights(_compute_mean)(rows, log_densities)


@jax.jit
def mask_unusable_points(dataset: WeightedDataset) -> Points:
    """Replace deleted rows by the row of largest weight: a NaN query would make gradients NaN."""
    points, usable_mask = dataset.points, dataset.get_usable_mask()[None]
    index = jnp.argmax(dataset.get_log_weights())
    high, low = jax.tree.map(
        lambda part: jnp.where(usable_mask, part, part[:, index, None]), (points.high, points.low)
    )
    return dataclasses.replace(points, high=high, low=low)


@jax.jit
def _compute_mean_log_ratio(
    dataset: WeightedDataset, log_joint: Array, log_first: Array, log_second: Array
) -> Array:
    # Where a marginal density is zero the joint density is too, and -inf + inf would be NaN.
    log_product = jnp.where(log_joint == -jnp.inf, 0, log_first + log_second)
    return dataset.compute_mean(log_joint - log_product)
