"""Any function of all terms of a kernel sum at each query, in O(n m) time and O(n + m) memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkde._core.pairwise_kernel import PairwiseKernel
from jaxkde.engines._base import Sum

_MAX_BATCH_PAIRS = 2**20


class QueryTerms(NamedTuple):
    """The terms wⱼ K(uⱼ) / |H| = exp(`log_shift`) `terms`ⱼ of one query, each of shape (n,)."""

    log_shift: Array
    terms: Array
    # uⱼ = H⁻¹ (q - xⱼ), one array per column, and 0 where the term is.
    offsets: list[Array]


def map_query_terms(
    function: Callable[[QueryTerms, Any], Any], problem: Sum, query_arguments: Any = None
) -> Any:
    """Call `function` on the terms of each query and its entry of `query_arguments`, and stack."""
    domain, log_weights = problem.domain, jnp.asarray(problem.dataset.get_log_weights())
    targets, valid_mask = problem.get_aligned_targets()[0], log_weights != -jnp.inf
    finite_mask = jnp.isfinite(targets.high).all(axis=0)
    sources = domain.get_coordinates(problem.dataset.points, valid_mask, is_source=True)
    log_widths = (
        None if problem.log_widths is None else jnp.where(valid_mask, problem.log_widths, 0)
    )
    pairwise_kernel = PairwiseKernel(domain, problem.bandwidth, log_widths)

    def evaluate(entry: Any) -> Any:
        query, is_finite, arguments = entry
        exponents = pairwise_kernel.log_kernel(problem.kernel, query, sources) + log_weights
        exponents = jnp.where(is_finite, exponents, -jnp.inf)
        shift = jnp.maximum(lax.stop_gradient(exponents).max(), jnp.finfo(exponents.dtype).min)
        terms, offsets = jnp.exp(exponents - shift), []
        if problem.basis is not None:
            offsets = [
                jnp.where(terms == 0, 0, u) for u in pairwise_kernel.compute_offsets(query, sources)
            ]
        return function(QueryTerms(shift, terms, offsets), arguments)

    queries = domain.get_coordinates(targets, finite_mask, is_source=False)
    return lax.map(
        jax.checkpoint(evaluate, prevent_cse=False),
        (queries, finite_mask, query_arguments),
        batch_size=max(_MAX_BATCH_PAIRS // len(log_weights), 1),
    )
