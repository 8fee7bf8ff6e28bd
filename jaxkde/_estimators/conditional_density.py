"""The state behind a `ConditionalKDE`, and its log density on padded arrays."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._core.backend import (
    AnyArray,
    get_namespace,
    get_padded_size,
    is_traced,
    pytree,
    static_field,
)
from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.points import Points, join_columns, make_host_points
from jaxkde._core.symbolic_shapes import support_symbolic_query_count
from jaxkde._core.zero_weights import differentiate_zero_weights_in_log
from jaxkde._estimators.base import KernelEstimator
from jaxkde._inputs.arrays import read_queries
from jaxkde._inputs.labels import require_equal_indexes
from jaxkde._inputs.schema import Schema
from jaxkde.engines import Grid, KernelSum, Sum
from jaxkde.engines._conditional import compute_conditional_log_sums

DIAGONAL_MESSAGE = "a conditional density needs a diagonal H"
# Where log Σᵢ wᵢ K(uᵢ) of x is below this, a difference of two log sums loses too many digits.
_MIN_LOG_MARGINAL = {"float32": -(2.0**8), "float64": -(2.0**16)}


@pytree
class ConditionalEstimator(KernelEstimator):
    """f̂(y | x) = f̂(y, x) / f̂(x). The dataset holds the columns of y, then those of x."""

    response_schema: Schema = static_field()
    predictor_schema: Schema = static_field()

    def list_repr_fields(self) -> list[str]:
        given = self.predictor_schema.column_count
        return [*super().list_repr_fields(), f"given {given} column{'s' * (given > 1)}"]

    @property
    def predictor_mask(self) -> np.ndarray:
        """The mask of the columns of x, of shape (d,)."""
        return np.arange(self.schema.column_count) >= self.response_schema.column_count

    def select_responses(self) -> Self:
        """Restrict the estimator to the columns of y."""
        return self._select_marginal(~self.predictor_mask, self.response_schema)

    def select_predictors(self) -> Self:
        """Restrict the estimator to the columns of x."""
        return self._select_marginal(self.predictor_mask, self.predictor_schema)

    def _select_marginal(self, column_mask: np.ndarray, schema: Schema) -> Self:
        columns, engine = np.flatnonzero(column_mask), self.engine
        bandwidth = Bandwidth(self.bandwidth.to_diagonal(DIAGONAL_MESSAGE).factor[columns])
        if isinstance(engine, Grid) and np.array(engine.size).shape == column_mask.shape:
            engine = Grid(tuple(np.array(engine.size)[columns].tolist()))
        marginal = self.select_columns(columns.tolist())
        return dataclasses.replace(marginal, bandwidth=bandwidth, engine=engine, schema=schema)

    def split_points(self, points: Points) -> tuple[Points, Points]:
        """Split joint points into their y and their x."""
        k = self.response_schema.column_count
        return points.select_columns(range(k)), points.select_columns(range(k, points.dimension))

    def with_bandwidth(self, bandwidth: Any) -> Self:
        estimator = super().with_bandwidth(bandwidth)
        message = f"{DIAGONAL_MESSAGE}; pass one number per column, with those of y first"
        return dataclasses.replace(estimator, bandwidth=estimator.bandwidth.to_diagonal(message))

    def strip_static_metadata(self) -> Self:
        return dataclasses.replace(
            super().strip_static_metadata(),
            response_schema=Schema(self.response_schema.column_count),
            predictor_schema=Schema(self.predictor_schema.column_count),
        )

    def read_joint_queries(self, y: Any, x: Any) -> tuple[Points, tuple[int, ...]]:
        """Broadcast y against the rows of x. Return padded points and the shape of the result."""
        rows, shape = read_queries(y, self.response_schema)
        rows = rows.reshape(*shape, self.response_schema.column_count)
        rows, predictors, shape = self.broadcast_queries("y", y, rows, x)
        return join_columns(make_host_points(rows, size=predictors.size), predictors), shape

    def broadcast_queries(
        self, name: str, argument: Any, rows: AnyArray, x: Any
    ) -> tuple[AnyArray, Points, tuple[int, ...]]:
        """Broadcast the (..., k) `rows`, which encode the argument `name`, against the rows of x.

        Returns:
            `rows` with shape (m, k), the padded points of x, and the common batch shape.
        """
        x_rows, x_shape = read_queries(x, self.predictor_schema)
        if len(x_shape) == 1 and rows.shape[:-1] == x_shape:
            require_equal_indexes({name: argument, "x": x})
        try:
            shape = jnp.broadcast_shapes(rows.shape[:-1], x_shape)
        except ValueError:
            raise ValueError(
                f"{name} must broadcast against the rows of x; got the batch shapes "
                f"{rows.shape[:-1]} for {name} and {x_shape} for x"
            ) from None
        count = math.prod(shape)
        rows, x_rows = (
            get_namespace(part)
            .broadcast_to(part, (*shape, part.shape[-1]))
            .reshape(count, part.shape[-1])
            for part in (rows, x_rows.reshape(*x_shape, x_rows.shape[-1]))
        )
        size = count if is_traced(rows, x_rows) else get_padded_size(count)
        return rows, make_host_points(x_rows, size=size), shape

    @support_symbolic_query_count
    @differentiate_zero_weights_in_log
    def compute_padded_logpdf(self, queries: Points) -> Array:
        responses, predictors = self.split_points(queries)
        return self._compute_log_ratio(
            self.make_sum(queries),
            self.select_responses().make_sum(responses),
            self.select_predictors().make_sum(predictors),
        )

    @differentiate_zero_weights_in_log
    def compute_padded_loo_logpdf(self, rows: Array | None = None) -> Array:
        """Compute `loo_logpdf` at the indices `rows`, or with None at every padded row."""
        estimators = self, self.select_responses(), self.select_predictors()
        return self._compute_log_ratio(*(estimator.make_loo_sum(rows) for estimator in estimators))

    def _compute_log_ratio(self, joint: Sum, response: Sum, predictor: Sum) -> Array:
        """Compute log f̂(y, x) - log f̂(x), and again without cancellation where x is far."""
        predictor_engine = self.select_predictors().engine
        log_ratios, far_mask = _subtract_log_sums(
            self.engine(joint), predictor_engine(predictor), predictor
        )
        if not is_traced(far_mask) and not jax.device_get(far_mask).any():
            return log_ratios
        return _recompute_far_queries(log_ratios, response, predictor, far_mask)


@jax.jit
def _subtract_log_sums(joint: KernelSum, marginal: KernelSum, problem: Sum) -> tuple[Array, Array]:
    """Return the log ratios, NaN where `marginal` is zero, and the mask of the inaccurate ones."""
    log_marginals = marginal.log[:, 0]
    is_undefined = log_marginals == -jnp.inf
    log_profiles = log_marginals + problem.domain.log_volume(problem.bandwidth)
    far_mask = (log_profiles < _MIN_LOG_MARGINAL[log_profiles.dtype.name]) & ~is_undefined
    log_ratios = joint.log[:, 0] - jnp.where(is_undefined, jnp.nan, log_marginals)
    return log_ratios, far_mask & problem.targets.get_valid_mask()


@jax.jit
def _recompute_far_queries(
    log_ratios: Array, response: Sum, predictor: Sum, far_mask: Array
) -> Array:
    return jnp.where(
        far_mask, compute_conditional_log_sums(response, predictor, far_mask), log_ratios
    )
