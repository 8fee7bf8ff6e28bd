"""Exact evaluation with weights that depend on the query, in O(n m) time and O(n + m) memory.

At the query x, row j has the conditional weight Wⱼ ∝ wⱼ K(x - xⱼ), with Σⱼ Wⱼ = 1.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkde._core.compilation import is_accelerator_backend
from jaxkde._core.numerics import log_sum_exp, sum_arrays
from jaxkde._core.pairwise_kernel import PairwiseKernel
from jaxkde.engines._base import Sum
from jaxkde.engines._general_tiles import sum_general
from jaxkde.engines._tiling import RECOMPUTE_BLOCK_SIZES, Tiling, update_masked

# Pairs that are evaluated at once, on a CPU and on an accelerator.
_MAX_BATCH_PAIRS = (2**17, 2**25)


def compute_conditional_log_sums(
    response_problem: Sum, predictor_problem: Sum, query_mask: Array
) -> Array:
    """Compute the log of `response_problem` with the conditional weights of `predictor_problem`.

    Both have the same rows and the same number of queries. See `map_conditional_weights`.
    """
    dataset, targets = response_problem.dataset, response_problem.targets
    tiling = Tiling(dataset.points.size * 2**10, dataset.points.size)

    def sum_at_query(log_weights: Array, index: Array) -> Array:
        problem = dataclasses.replace(
            response_problem,
            dataset=dataset.with_log_weights(log_weights),
            queries=targets.take(index[None]),
            labels=None,
        )
        return sum_general(tiling, problem, None).log[0, 0]

    return map_conditional_weights(sum_at_query, predictor_problem, query_mask)


def map_conditional_weights(
    function: Callable[[Array, Array], Any], problem: Sum, query_mask: Array
) -> Any:
    """Evaluate `function(log_weights, query_index)` at each query in `query_mask`.

    Args:
        function: Maps the (n,) conditional log weights of one query to floating-point arrays.
        problem: The sum that defines the weights, with a product kernel and a diagonal H.
        query_mask: Booleans of shape (m,).

    Returns:
        The results, stacked on a new first axis. They are NaN outside `query_mask`, and at a query
        whose sum is zero.
    """
    dataset, domain = problem.dataset, problem.domain
    log_weights = jnp.asarray(dataset.get_log_weights())
    targets, (query_labels, source_labels) = problem.get_aligned_targets()
    finite_mask = jnp.isfinite(targets.high).all(axis=0)
    queries = domain.get_coordinates(targets, finite_mask, is_source=False)
    sources = domain.get_coordinates(dataset.points, log_weights != -jnp.inf, is_source=True)
    pairwise_kernel = PairwiseKernel(domain, problem.bandwidth, None)

    def evaluate_query(index: Array) -> Any:
        query = jax.tree.map(lambda part: part[index], queries)
        log_kernels = pairwise_kernel.list_log_kernels(problem.kernel, query, sources)
        is_excluded = query_labels is not None and query_labels[index] == source_labels
        conditional_log_weights, is_defined = _normalize_log_weights(
            jnp.where(is_excluded, -jnp.inf, log_weights), log_kernels
        )
        # Adding the NaN keeps it out of the gradient of a loss that masks this query.
        flag = jnp.where(is_defined, 0, jnp.nan)
        return jax.tree.map(lambda part: part + flag, function(conditional_log_weights, index))

    is_accelerator = is_accelerator_backend()
    block_size = min(RECOMPUTE_BLOCK_SIZES[is_accelerator], targets.size)
    batch_size = max(_MAX_BATCH_PAIRS[is_accelerator] // dataset.points.size, 1)
    # With whole batches, `lax.map` compiles no second copy for a remainder.
    batch_size = min(1 << (batch_size.bit_length() - 1), block_size)
    block_size -= block_size % batch_size

    def evaluate_block(indices: Array) -> Any:
        # Filling the block with a selected query keeps the NaN of any other out of the gradient.
        indices = jnp.where(indices < targets.size, indices, indices[0] % targets.size)
        return lax.map(jax.checkpoint(evaluate_query), indices, batch_size=batch_size)

    results = jax.tree.map(
        lambda part: jnp.full((targets.size, *part.shape), jnp.nan, part.dtype),
        jax.eval_shape(evaluate_query, jnp.int32(0)),
    )
    return update_masked(evaluate_block, results, query_mask & finite_mask, block_size)


def _normalize_log_weights(log_weights: Array, log_kernels: list[Array]) -> tuple[Array, Array]:
    """Compute log Wⱼ from one log kernel per column, and whether any term is positive."""
    terms = log_weights + sum_arrays(log_kernels)
    max_term = terms.max()
    is_defined, nearest_mask = max_term != -jnp.inf, terms == max_term
    # Far from the data in one column, a sum of unshifted terms would round away all the others.
    shifted = [
        column - lax.stop_gradient(jnp.where(nearest_mask, column, -jnp.inf)).max()
        for column in log_kernels
    ]
    terms = log_weights + jnp.where(is_defined, sum_arrays(shifted), 0)
    return terms - log_sum_exp(terms), is_defined
