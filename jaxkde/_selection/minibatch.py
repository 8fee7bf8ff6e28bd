"""Select on a batch of queries against all of the data, and finish with a few full passes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkde._core import control_flow
from jaxkde._core.backend import pytree, static_field
from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.multivariate_kernels import MultivariateKernel
from jaxkde._estimators.local_polynomial import RegressionEstimator, average_squared_errors
from jaxkde._selection.bfgs import make_bfgs
from jaxkde._selection.log_cholesky import LogCholesky
from jaxkde._selection.optimize import OptimizerState, minimize
from jaxkde._selection.search import (
    LossFunction,
    OptimizeResult,
    SearchSettings,
    compile_search,
    make_result,
    search_bandwidth,
)
from jaxkde._selection.search_space import SearchSpace

# In log bandwidth. Each step removes most of the error, so the error after a step of this size is
# much smaller than the step.
_FULL_PASS_TOLERANCE = 0.012
_BATCH_TOLERANCE = 0.02
_FINITE_DIFFERENCE_STEP = 0.1
_GROWTH_FACTOR, _MAX_GROWTH_STEPS = 1.3, 60


@pytree
class Batch:
    """Rows drawn by weight, each to be scored against all the other rows of the estimator."""

    bandwidth: Bandwidth
    kernel: MultivariateKernel = static_field()
    estimator: Any
    row_indices: Array


def _compute_batch_loss(batch: Batch) -> Array:
    """Compute an unbiased estimate of `mlcv`, or of a regression's `lscv`."""
    estimator = dataclasses.replace(batch.estimator, bandwidth=batch.bandwidth, kernel=batch.kernel)
    if not isinstance(estimator, RegressionEstimator):
        return -estimator.compute_padded_loo_logpdf(batch.row_indices).mean()
    means = estimator.compute_padded_loo_means(batch.row_indices)
    squared_errors = average_squared_errors(means, estimator.responses[:, batch.row_indices])
    return jnp.where(jnp.isnan(squared_errors), jnp.inf, squared_errors).mean()


@compile_search
def search_in_batches(
    settings: SearchSettings, estimator: Any, space: SearchSpace, key: Array | None
) -> OptimizeResult:
    """Minimize on a batch, then refine on all rows from the batch's optimum and Hessian."""
    estimator, space = lax.stop_gradient((estimator, space))
    batch_settings = dataclasses.replace(
        settings,
        criterion=_compute_batch_loss,
        tolerance=_BATCH_TOLERANCE,
        minimize_compile_time=False,
    )
    key = jax.random.key(0) if key is None else key
    batch = Batch(
        estimator.bandwidth,
        estimator.kernel,
        estimator,
        estimator.dataset.draw_row_indices(key, settings.batch_size),
    )
    full_objective, start = (
        settings.make_loss(estimator),
        search_bandwidth(batch_settings, batch, space).factor,
    )
    if not estimator.kernel.is_gaussian:  # Widen H until every row has a neighbor in its support.
        start, _ = control_flow.while_loop(
            lambda carry: ~jnp.isfinite(full_objective(carry[0])) & (carry[1] < _MAX_GROWTH_STEPS),
            lambda carry: (_GROWTH_FACTOR * carry[0], carry[1] + 1),
            (start, 0),
        )
    parameterization = LogCholesky(start, settings.structure)
    inverse_hessian = _estimate_inverse_hessian(batch_settings.make_loss(batch), parameterization)
    state = minimize(
        lambda params: full_objective(parameterization.to_factor(params)),
        OptimizerState.from_params(
            jnp.zeros(parameterization.size, start.dtype), settings.max_steps
        ),
        parameterization.compute_bounds(space.lower_bounds, space.upper_bounds),
        make_bfgs(inverse_hessian),
        required_small_step_count=1,
        tolerance=_FULL_PASS_TOLERANCE,
        apply_last_step=True,
    )
    return make_result(parameterization.to_factor(state.params), state, space)


def _estimate_inverse_hessian(objective: LossFunction, parameterization: LogCholesky) -> Array:
    """Estimate the inverse Hessian by finite differences of the gradient.

    The model has one curvature per width, one correlation between widths, and one curvature for all
    shears. A batch is too noisy for more, and the true Hessian is close to this form.
    """
    d, dtype = parameterization.width_count, parameterization.base.dtype
    shear_mask = np.arange(parameterization.size) >= d
    directions = np.concatenate(
        [np.eye(d, parameterization.size), shear_mask[None] / max(int(shear_mask.sum()), 1) ** 0.5]
    )
    steps = jnp.asarray(
        _FINITE_DIFFERENCE_STEP * np.concatenate([directions, 0 * directions[:1]]), dtype
    )
    gradients = lax.map(
        jax.grad(lambda params: objective(parameterization.to_factor(params))), steps
    )
    hessian_products = jnp.nan_to_num(gradients[:-1] - gradients[-1:]) / _FINITE_DIFFERENCE_STEP
    curvatures = abs((hessian_products * directions.astype(dtype)).sum(axis=1))
    roots = jnp.sqrt(jnp.maximum(curvatures, 0.02 * curvatures.max() + jnp.finfo(dtype).tiny))
    correlation_sum = (
        hessian_products[:d, :d] / jnp.outer(roots[:d], roots[:d]) * (1 - jnp.eye(d))
    ).sum()
    correlation = jnp.clip(correlation_sum / max(d * (d - 1), 1), 0, 0.7)
    off_diagonal = (
        correlation * np.outer(~shear_mask, ~shear_mask) * (1 - jnp.eye(parameterization.size))
    )
    roots = roots[np.minimum(np.arange(parameterization.size), d)]
    return jnp.linalg.inv(off_diagonal + jnp.eye(parameterization.size)) / jnp.outer(roots, roots)
