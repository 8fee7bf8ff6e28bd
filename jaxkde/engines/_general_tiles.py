"""The general exact sum: any axis types, kernel integrals, and monomial terms."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxkde._core.axes.unbounded import SplitCoordinate
from jaxkde._core.backend import pytree, static_field
from jaxkde._core.exponential import exp2, get_min_exponent
from jaxkde._core.pairwise_kernel import PairwiseKernel
from jaxkde._core.polynomials import Monomial, evaluate_monomial
from jaxkde.engines._base import KernelSum, Sum
from jaxkde.engines._tiles import TileOperand, mask_excluded_pairs
from jaxkde.engines._tiling import Tiling, sum_tiles

# Divisor of the tile size, so that the several intermediate arrays of a tile fit in cache.
_TILE_SIZE_DIVISOR = 24
# An infinite integration limit is replaced by this many bandwidths.
_INFINITE_LIMIT = 1e17


class _TileExtras(NamedTuple):
    axis_coordinates: list[SplitCoordinate]
    # The values of the sources, or the centres of the queries.
    values_or_centres: Array | None
    log_widths: Array | None = None


@pytree
class GeneralTile:
    """The sum of `terms` over one tile of pairs, as a pytree that holds no per-row data."""

    # A `Sum` without its points.
    problem: Sum
    terms: tuple[tuple[Monomial, int], ...] = static_field()

    @classmethod
    def from_problem(cls, problem: Sum, terms: list[tuple[Monomial, int]]) -> Self:
        domain = problem.domain.take(jnp.zeros(1, jnp.int32))
        options = {"domain": domain, "operation": problem.operation, "basis": problem.basis}
        return cls(Sum(problem.kernel, problem.bandwidth, None, **options), tuple(terms))  # type: ignore[arg-type]

    def __call__(self, queries: TileOperand, sources: TileOperand) -> KernelSum:
        return _sum_tile(self.problem, self.terms, queries, sources)


# Adds up a tile function over all the pairs of queries and sources that matter.
type Reducer = Callable[[GeneralTile, TileOperand, TileOperand], KernelSum]


def sum_general(tiling: Tiling, problem: Sum, recompute_mask: Array | None) -> KernelSum:
    """Compute any `Sum` exactly, at all queries or at those in `recompute_mask`."""
    tiling = Tiling(max(tiling.max_pair_count // _TILE_SIZE_DIVISOR, 1), tiling.max_source_count)

    def reduce_all(tile: GeneralTile, queries: TileOperand, sources: TileOperand) -> KernelSum:
        return sum_tiles(tile, tiling, queries._replace(recompute_mask=recompute_mask), sources)

    return sum_with_reducer(reduce_all, problem)


def sum_with_reducer(reducer: Reducer, problem: Sum) -> KernelSum:
    """Compute any `Sum`, centring monomials on the mean offset to avoid cancellation."""
    centres = problem.centres
    if problem.basis is not None and centres is None:
        first_order_terms: list[Any] = [((), 0), *(((k,), 0) for k in problem.basis.columns)]
        totals = _sum_terms(reducer, lax.stop_gradient(problem), first_order_terms).total
        means = totals[:, 1:] / jnp.where(totals[:, :1] == 0, 1, totals[:, :1])
        centres = jnp.zeros_like(problem.targets.high.T).at[:, problem.basis.columns].set(means)
    problem = dataclasses.replace(problem, centres=centres)
    return dataclasses.replace(_sum_terms(reducer, problem, problem.terms), centres=centres)


def _sum_terms(reducer: Reducer, problem: Sum, terms: list[tuple[Monomial, int]]) -> KernelSum:
    """Build the tile operands and sum `terms` over all pairs."""
    points, domain, log_weights = (
        problem.dataset.points,
        problem.domain,
        problem.dataset.get_log_weights(),
    )
    targets, labels = problem.get_aligned_targets()
    is_nan = jnp.isnan(targets.high).any(axis=0)
    if problem.operation == "cumulative":
        h = lax.stop_gradient(jnp.maximum(problem.bandwidth.h, 1 / _INFINITE_LIMIT))[:, None]
        finite_limit = jnp.sign(targets.high) * jnp.minimum(
            _INFINITE_LIMIT * h, jnp.finfo(h.dtype).max / 4
        )
        high = jnp.where(jnp.isinf(targets.high), finite_limit, targets.high)
        targets = dataclasses.replace(targets, high=high)
    finite_mask, valid_mask = jnp.isfinite(targets.high).all(axis=0), log_weights != -jnp.inf

    def mask_invalid(per_row: Array | None) -> Array | None:
        return None if per_row is None else jnp.where(valid_mask, per_row, 0)

    centres = None if problem.centres is None else problem.centres.T
    query_extras = _TileExtras(
        domain.get_coordinates(targets, finite_mask, problem.operation == "overlap"), centres
    )
    source_extras = _TileExtras(
        domain.get_coordinates(points, valid_mask, True),
        mask_invalid(problem.values),
        mask_invalid(problem.log_widths),
    )
    max_log_weight = lax.stop_gradient(log_weights.max())
    queries = TileOperand(targets.high, None, labels[0], extras=query_extras)
    sources = TileOperand(
        points.high, None, labels[1], log_weights - max_log_weight, extras=source_extras
    )
    sums = reducer(GeneralTile.from_problem(problem, terms), queries, sources)
    log_shift = jnp.where(is_nan, jnp.nan, sums.log_shift) + max_log_weight
    return KernelSum(log_shift, jnp.where(finite_mask[:, None], sums.total, 0))


def _sum_tile(
    problem: Sum, terms: Sequence[tuple[Monomial, int]], queries: TileOperand, sources: TileOperand
) -> KernelSum:
    """Sum `terms` over one tile of pairs."""
    assert sources.log_weights is not None
    query_extras, source_extras = queries.extras, sources.extras
    coordinates = (
        [_expand_dims(coordinate, 1) for coordinate in query_extras.axis_coordinates],
        [_expand_dims(p, 0) for p in source_extras.axis_coordinates],
    )
    log_widths = None if source_extras.log_widths is None else source_extras.log_widths[None]
    pairwise_kernel = PairwiseKernel(problem.domain, problem.bandwidth, log_widths)
    if problem.operation == "cumulative":
        contributions = (
            pairwise_kernel.integrate_to_query(problem.kernel, *coordinates)
            * jnp.exp(sources.log_weights)[None]
        )
        return KernelSum(
            jnp.zeros_like(contributions[:, 0]), contributions.sum(axis=1, keepdims=True)
        )

    method = (
        pairwise_kernel.log_overlap
        if problem.operation == "overlap"
        else pairwise_kernel.log_kernel
    )
    exponents = method(problem.kernel, *coordinates) * (2 if problem.operation == "square" else 1)
    exponents = mask_excluded_pairs(
        exponents + sources.log_weights[None], queries, sources, -jnp.inf
    )
    shift = jnp.maximum(lax.stop_gradient(exponents).max(axis=1), jnp.finfo(exponents.dtype).min)
    contributions, offsets = _exponentiate(exponents - shift[:, None]), []
    if problem.basis is not None:
        offsets = pairwise_kernel.compute_offsets(*coordinates)
        for k in problem.basis.columns:
            centred = (
                offsets[k]
                if query_extras.values_or_centres is None
                else offsets[k] - query_extras.values_or_centres[k, :, None]
            )
            # A power of a distant source's offset could overflow, although its term is zero.
            offsets[k] = jnp.where(contributions == 0, 0, centred)
    totals = [
        evaluate_monomial(
            monomial,
            offsets,
            contributions * source_extras.values_or_centres[row - 1, None]
            if row
            else contributions,
        ).sum(1)
        for monomial, row in terms
    ]
    return KernelSum(shift, jnp.stack(totals, axis=1))


def _exponentiate(exponents: Array) -> Array:
    """exp of values up to 0, without the subnormal results that are ten times slower on a CPU."""
    powers = exponents * math.log2(math.e)
    return jnp.where(powers < get_min_exponent(powers.dtype), 0, exp2(powers))


def _expand_dims(coordinate: SplitCoordinate, axis: int) -> SplitCoordinate:
    high, low, *extra = (
        jnp.expand_dims(part, axis) for part in (*coordinate[:2], *coordinate.features)
    )
    return SplitCoordinate(high, low, tuple(extra))
