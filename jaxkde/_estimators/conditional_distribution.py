"""The cdf, quantiles and samples of y given x, which is a mixture with the conditional weights."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkde._core.axes.unbounded import SplitCoordinate, divide_scaled
from jaxkde._core.backend import get_namespace, pad_last_axis, to_device, unpad
from jaxkde._core.numerics import nan_unless
from jaxkde._core.points import Points
from jaxkde._core.random_draws import draw_indices
from jaxkde._core.root_finding import find_roots
from jaxkde._core.symbolic_shapes import support_symbolic_query_count
from jaxkde._core.zero_weights import differentiate_zero_weights
from jaxkde._estimators.conditional_density import ConditionalEstimator
from jaxkde._inputs.dataframes import decode_column, decode_output
from jaxkde._inputs.options import read_probabilities
from jaxkde.engines._conditional import compute_conditional_log_sums, map_conditional_weights

# A bound on the relative rounding error of a cumulative sum of weights.
_CUMULATIVE_TOLERANCE = 1e-4


def compute_conditional_cdf(estimator: ConditionalEstimator, y: Any, x: Any) -> Array:
    """Compute `ConditionalKDE.cdf`."""
    queries, shape = estimator.read_joint_queries(y, x)
    return unpad(_compute_padded_cdf(estimator.strip_static_metadata(), queries), shape)


@support_symbolic_query_count
@differentiate_zero_weights
@jax.jit
def _compute_padded_cdf(estimator: ConditionalEstimator, queries: Points) -> Array:
    responses, predictors = estimator.split_points(queries)
    log_probabilities = compute_conditional_log_sums(
        dataclasses.replace(
            estimator.select_responses().make_sum(responses), operation="cumulative"
        ),
        estimator.select_predictors().make_sum(predictors),
        queries.get_valid_mask(),
    )
    is_certain = (responses.high == jnp.inf).all(axis=0) & ~jnp.isnan(log_probabilities)
    return jnp.exp(jnp.where(is_certain | (log_probabilities > 0), 0, log_probabilities))


def compute_conditional_quantile(estimator: ConditionalEstimator, p: Any, x: Any) -> Any:
    """Compute `ConditionalKDE.quantile`."""
    if (column_count := estimator.response_schema.column_count) != 1:
        raise ValueError(
            f"quantile needs one column in y, which has {column_count}; fit one model per column"
        )
    probabilities = read_probabilities(p, "p", closed=True)[..., None]
    probabilities, queries, shape = estimator.broadcast_queries("p", p, probabilities, x)
    probabilities = pad_last_axis(probabilities[:, 0].astype(float), queries.size)
    # Above the median, solve for the upper tail of 1 - p, since the cdf rounds towards 1.
    xp, is_upper = get_namespace(probabilities), probabilities > 0.5
    tails = to_device(xp.where(is_upper, 1 - probabilities, probabilities))
    parts = _find_quantiles(estimator.strip_static_metadata(), queries, tails, is_upper)
    positions = _to_positions(estimator, parts, shape)
    return decode_column(positions[..., 0], estimator.response_schema, 0)


@differentiate_zero_weights
@jax.jit
def _find_quantiles(
    estimator: ConditionalEstimator, queries: Points, tails: Array, is_upper: Array
) -> tuple[Array, Array]:
    """Find the y below which, or above which if `is_upper`, the probability is `tails`.

    Smoothing moves mass by at most the kernel's cutoff radius, so the quantiles of the weighted
    rows, widened by that radius, bracket each root. Return `high` and `low` offsets, each (m, 1).
    """
    kernel, h = estimator.kernel.column_kernels[0], estimator.bandwidth.h[0]
    (rows,) = _get_response_coordinates(estimator)
    ascending = jnp.lexsort(lax.stop_gradient((rows.low, rows.high)))
    radius = min(kernel.support, 2 * kernel.cutoff_radius) * h

    def find_quantile(log_weights: Array, index: Array) -> tuple[Array, Array]:
        weights, tail, sign = jnp.exp(log_weights), tails[index], jnp.where(is_upper[index], -1, 1)
        order = jnp.where(is_upper[index], ascending[::-1], ascending)
        cumulative = jnp.cumsum(lax.stop_gradient(weights)[order])
        first, last = (
            order[jnp.argmax(cumulative > tail * (1 + tolerance))]
            for tolerance in (-_CUMULATIVE_TOLERANCE, _CUMULATIVE_TOLERANCE)
        )
        start = SplitCoordinate(rows.high[first], rows.low[first])
        offsets = sign * rows.subtract(start)

        def compute_residual(step: Array) -> Array:
            return (weights * kernel.cdf(divide_scaled(step - offsets, h))).sum() - tail

        step = find_roots(compute_residual, -radius, offsets[last] + radius, h)
        step = jnp.where(tail == 0, -radius if np.isfinite(kernel.support) else -jnp.inf, step)
        return start.high[None], (start.low + sign * step)[None]

    problem = estimator.select_predictors().make_sum(queries)
    return map_conditional_weights(find_quantile, problem, queries.get_valid_mask())


def draw_conditional_samples(estimator: ConditionalEstimator, key: Array, x: Any) -> Any:
    """Compute `ConditionalKDE.sample`."""
    _, queries, shape = estimator.broadcast_queries("key", None, np.zeros(0), x)
    parts = _draw_parts(estimator.strip_static_metadata(), key, queries)
    return decode_output(_to_positions(estimator, parts, shape), estimator.response_schema)


@jax.jit
def _draw_parts(
    estimator: ConditionalEstimator, key: Array, queries: Points
) -> tuple[Array, Array]:
    """Draw a row per query and the kernel noise to add to its y, each of shape (m, k)."""
    responses, columns = estimator.select_responses(), _get_response_coordinates(estimator)

    def draw_sample(log_weights: Array, index: Array) -> tuple[Array, Array]:
        row_key, noise_key = jax.random.split(jax.random.fold_in(key, index))
        row = draw_indices(row_key, jnp.exp(log_weights), 1)[0]
        high, low = (jnp.stack([column[part][row] for column in columns]) for part in range(2))
        noise = responses.kernel.draw(noise_key, 1)[0] * responses.bandwidth.factor
        return high, low + nan_unless(~jnp.isnan(log_weights).any(), noise)

    problem = estimator.select_predictors().make_sum(queries)
    return map_conditional_weights(draw_sample, problem, queries.get_valid_mask())


def _get_response_coordinates(estimator: ConditionalEstimator) -> list[SplitCoordinate]:
    responses = estimator.select_responses()
    dataset = responses.dataset
    valid_mask = dataset.get_log_weights() != -jnp.inf
    return responses.domain.get_coordinates(dataset.points, valid_mask, is_source=True)


def _to_positions(
    estimator: ConditionalEstimator, parts: tuple[Array, Array], shape: tuple[int, ...]
) -> Any:
    """Convert the padded `high` and `low` offsets of y to positions of shape (*shape, k)."""
    responses = estimator.select_responses()
    positions = responses.to_output_positions(*(unpad(part, (math.prod(shape),)) for part in parts))
    return unpad(positions, shape)
