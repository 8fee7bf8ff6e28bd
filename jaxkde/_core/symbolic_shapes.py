"""Support for a query count that `jax.export` leaves symbolic."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkde._core.points import Points

_BLOCK_SIZE = 256


def support_symbolic_query_count(function: Callable[..., Array]) -> Callable[..., Array]:
    """Decorate `function(estimator, queries)` to run on blocks if the query count is symbolic.

    Engines choose their algorithm and their tiles from a static number of queries.
    """

    @functools.wraps(function)
    def wrapped(estimator: Any, queries: Points, **options: Any) -> Array:
        if not jax.export.is_symbolic_dim(queries.size):
            return function(estimator, queries, **options)
        block_starts = _BLOCK_SIZE * jnp.arange((queries.size - 1) // _BLOCK_SIZE + 1)
        blocks = jnp.minimum(
            block_starts[:, None] + jnp.arange(_BLOCK_SIZE)[None], queries.size - 1
        )
        results = lax.map(lambda rows: function(estimator, queries.take(rows), **options), blocks)
        return results[jnp.divmod(jnp.arange(queries.size), _BLOCK_SIZE)]

    return wrapped
