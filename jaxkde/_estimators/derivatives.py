"""Derivatives of an estimate with respect to the query."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._core.kernels import PolynomialKernel
from jaxkde._core.points import Points
from jaxkde._estimators.base import KernelEstimator

# Limits the c ** order entries per query for c continuous columns, and with them the memory.
_MAX_ENTRIES = 4096


def differentiate_in_queries(
    function: Callable[[Any, Points], Array],
    estimator: KernelEstimator,
    queries: Points,
    order: int,
) -> Array:
    """Differentiate `function(estimator, queries)` `order` times with respect to the queries.

    Unless the data are flat, each order adds an axis over the continuous columns.
    """
    if not isinstance(order, int | np.integer) or not 0 <= order <= 8:
        raise ValueError(f"order must be an integer from 0 to 8; got {order!r}")
    require_smooth(estimator, order, f"a derivative of order={order}")
    if len(estimator.continuous_columns) ** order > _MAX_ENTRIES:
        raise ValueError(
            f"order={order} gives over {_MAX_ENTRIES:,} entries per query; use a lower order"
        )
    return _differentiate(
        function, int(order), estimator.schema.is_flat, estimator.strip_static_metadata(), queries
    )


def require_smooth(estimator: KernelEstimator, order: int, feature: str) -> None:
    """Raise `ValueError` unless the kernel has `order` derivatives in a continuous column."""
    if not estimator.continuous_columns:
        raise ValueError(f"{feature} needs a continuous column, and the data have only categories")
    for kernel in estimator.kernel.column_kernels:
        exceeds_smoothness = (
            kernel.exponent < order if isinstance(kernel, PolynomialKernel) else False
        )
        if exceeds_smoothness or (order and not kernel.continuous):
            raise ValueError(
                f'the {kernel.name} kernel is not smooth enough for {feature}; use "gaussian"'
            )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _differentiate(
    function: Callable[[Any, Points], Array],
    order: int,
    is_flat: bool,
    estimator: Any,
    queries: Points,
) -> Array:
    """Differentiate in a shift common to all queries, since each result depends on one query."""
    columns, dtype = np.array(estimator.continuous_columns), queries.high.dtype

    def evaluate_shifted(shift: Array) -> Array:
        offsets = jnp.zeros(queries.dimension, dtype).at[columns].set(shift)
        return function(estimator, queries.add_to_low_part(offsets[:, None]))

    for _ in range(order):
        evaluate_shifted = jax.jacfwd(evaluate_shifted)
    return evaluate_shifted(jnp.zeros(() if is_flat else len(columns), dtype))
