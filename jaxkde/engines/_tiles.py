"""Kernel sums over one tile of query-source pairs, in the linear or the log domain.

Column 0 of a tile's totals is the kernel sum, followed by one column per row of values. If
`with_moments` is true, these columns repeat for each product uₖ uₗ of `get_moment_indices`. In
the repeats the values are centred on their mean at the query, because a large u² would otherwise
cause cancellation in their differences.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkde._core.exponential import exp2
from jaxkde._core.multivariate_kernels import MultivariateKernel, Offsets, compute_squared_norm
from jaxkde._core.numerics import matmul, sum_arrays
from jaxkde.engines._base import KernelSum

# Up to this many columns are unrolled, so that XLA fuses them into one pass over the tile.
MAX_UNROLLED_COLUMNS = 24
# exp(-u² / 2) = 2^-(c u)²
TO_BASE_TWO = math.sqrt(0.5 / math.log(2))


class TileOperand(NamedTuple):
    """The queries or the sources of a tile. The last axis of every field indexes points."""

    high: Array
    low: Array | None
    labels: Array | None
    log_weights: Array | None = None
    values: Array | None = None
    inverse_widths: Array | None = None
    # Queries only: if given, sums are computed only where it is true.
    recompute_mask: Array | None = None
    # A pytree of additional per-point arrays for the tile function.
    extras: Any = None


def get_moment_indices(whitening: Array) -> tuple[np.ndarray, ...]:
    """Return the indices (k, l) of the moments uₖ uₗ in the derivative with respect to H."""
    d = len(whitening)
    return (np.arange(d), np.arange(d)) if whitening.ndim == 1 else np.tril_indices(d)


def sum_tile_log_domain(
    kernel: MultivariateKernel,
    whitening: Array,
    with_moments: bool,
    queries: TileOperand,
    sources: TileOperand,
) -> KernelSum:
    """Sum accurately at any distance: subtract before whitening, and shift by the largest term."""
    offsets = _compute_offsets(whitening, queries, sources)
    exponents = mask_excluded_pairs(
        kernel.log_profile(offsets) + _as_row(sources.log_weights), queries, sources, -jnp.inf
    )
    shift = jnp.maximum(lax.stop_gradient(exponents).max(axis=1), jnp.finfo(exponents.dtype).min)
    terms = jnp.exp(exponents - shift[:, None])
    if not with_moments:
        return KernelSum(shift, _contract(terms, sources.values))
    rows, columns = get_moment_indices(whitening)
    products = [terms * offsets[k] * offsets[j] for k, j in zip(rows, columns, strict=True)]
    totals = [_contract(terms, sources.values)]
    values: Any = [] if sources.values is None else sources.values
    deviations = [
        row[None] - mean[:, None]
        for row, mean in zip(values, normalize_totals(totals[0]).T[1:], strict=True)
    ]
    for part in products:
        totals += [_contract(tile, None) for tile in (part, *(part * d for d in deviations))]
    return KernelSum(shift, jnp.concatenate(totals, axis=1))


def sum_tile_linear(
    profile: Callable[[Offsets], Array],
    whitening: Array,
    queries: TileOperand,
    sources: TileOperand,
) -> KernelSum:
    """Sum a polynomial kernel without logarithms. Accurate unless a weight underflows."""
    terms = profile(_compute_offsets(whitening, queries, sources)) * jnp.exp(
        _as_row(sources.log_weights)
    )
    return _make_unshifted_sum(
        _contract(mask_excluded_pairs(terms, queries, sources, 0), sources.values)
    )


def sum_tile_gaussian(
    whitening: Array, with_moments: bool, queries: TileOperand, sources: TileOperand
) -> KernelSum:
    """Sum a Gaussian in one fused pass, over points whitened and multiplied by `TO_BASE_TWO`.

    The result is accurate for queries near the centre whose sum does not underflow.
    """
    terms = _compute_gaussian_terms(queries, sources)
    if not with_moments:
        return _make_unshifted_sum(_contract(terms, sources.values))

    # Expanding (q - x)ₖ (q - x)ₗ lets one matrix product give every moment.
    rows, columns = get_moment_indices(whitening)
    q, x = queries.high.T[:, :, None] / TO_BASE_TWO, sources.high / TO_BASE_TWO
    features = jnp.concatenate([jnp.ones_like(x[:1]), x, _take(x, rows) * _take(x, columns)])[
        :, None
    ]
    if sources.values is not None:
        features = features * _prepend_ones(sources.values)[None]
    sums = matmul(terms, features.reshape(-1, x.shape[1]).T).reshape(len(terms), len(features), -1)
    total, first, second = sums[:, :1], sums[:, 1 : len(x) + 1], sums[:, len(x) + 1 :]
    q_row, q_column = _take(q, rows, 1), _take(q, columns, 1)
    centred = q_row * (q_column * total - _take(first, columns, 1)) - q_column * _take(
        first, rows, 1
    )
    products = centred + second
    if sources.values is not None:
        products -= products[..., :1] * normalize_totals(total).at[..., 0].set(0)
    return _make_unshifted_sum(jnp.concatenate([total, products], axis=1).reshape(len(terms), -1))


def sum_tile_gaussian_matmul(queries: TileOperand, sources: TileOperand) -> KernelSum:
    """Sum a Gaussian by a matrix product, over points whitened and multiplied by `TO_BASE_TWO`.

    `extras` holds the squared norms. The error of an exponent is proportional to them.
    """
    exponents = matmul(2 * queries.high.T, sources.high) - _as_row(sources.extras)
    exponents -= queries.extras[:, None]
    if sources.inverse_widths is not None:
        exponents *= _as_row(sources.inverse_widths) ** 2
    exponents += _as_row(sources.log_weights) / math.log(2)
    exponents = mask_excluded_pairs(exponents, queries, sources, -jnp.inf)
    shift = jnp.maximum(lax.stop_gradient(exponents).max(axis=1), jnp.finfo(exponents.dtype).min)
    return KernelSum(
        shift * math.log(2), _contract(exp2(exponents - shift[:, None]), sources.values)
    )


def normalize_totals(totals: Array) -> Array:
    """Divide `totals` by the kernel sum at index 0 of the last axis, unless that is zero."""
    return totals / jnp.where(totals[..., :1] == 0, 1, totals[..., :1])


def merge_tiles(parts: KernelSum, values: Array | None) -> KernelSum:
    """Add the sums of source tiles stacked on axis 0, and recentre the moments of `values`."""
    shift = parts.log_shift.max(axis=0)
    scaled = jnp.exp(parts.log_shift - shift[None])[..., None] * parts.total
    total, width = scaled.sum(axis=0), 1 if values is None else 1 + values.shape[-2]
    if values is None or total.shape[1] == width:
        return KernelSum(shift, total)
    mean_shifts = (
        normalize_totals(parts.total[..., :width]) - normalize_totals(total[:, :width])[None]
    )
    corrections = (
        (scaled[..., width::width, None] * mean_shifts[:, :, None]).at[..., 0].set(0).sum(axis=0)
    )
    return KernelSum(shift, total.at[:, width:].add(corrections.reshape(len(total), -1)))


def _compute_gaussian_terms(queries: TileOperand, sources: TileOperand) -> Array:
    exponents = _as_row(sources.log_weights) / math.log(2)
    exponents -= compute_squared_norm(_compute_differences(queries.high, sources.high))
    if queries.labels is not None:  # With `jnp.where`, XLA would materialize a constant tile.
        exponents -= 1e4 * _get_exclusion_mask(queries, sources).astype(exponents.dtype)
    return exp2(exponents)


def _take(array: Array, indices: np.ndarray, axis: int = 0) -> Array:
    """Gather along `axis`. Indices as long as the axis are the identity, and skip the gather."""
    return (
        array if len(indices) == array.shape[axis] else jnp.take(array, indices, axis, mode="clip")
    )


def _as_row(per_source: Array | None) -> Array:
    assert per_source is not None
    return per_source[None, :]


def _make_unshifted_sum(total: Array) -> KernelSum:
    return KernelSum(jnp.zeros(len(total), total.dtype), total)


def mask_excluded_pairs(
    tile: Array, queries: TileOperand, sources: TileOperand, fill_value: float
) -> Array:
    """Replace the entries of `tile` whose query and source labels are equal by `fill_value`."""
    if queries.labels is None:
        return tile
    return jnp.where(_get_exclusion_mask(queries, sources), fill_value, tile)


def _get_exclusion_mask(queries: TileOperand, sources: TileOperand) -> Array:
    return _as_row(sources.labels) == _as_row(queries.labels).T


def _compute_differences(queries: Array, sources: Array) -> Offsets:
    if len(queries) > MAX_UNROLLED_COLUMNS:
        return queries[:, :, None] - sources[:, None, :]
    return [queries[k, :, None] - sources[k, None, :] for k in range(len(queries))]


def _compute_offsets(whitening: Array, queries: TileOperand, sources: TileOperand) -> Offsets:
    """Compute u = (λ H)⁻¹ (q - x) for every pair, as d arrays of shape (queries, sources)."""
    offsets = _compute_whitened_differences(whitening, queries, sources)
    if sources.inverse_widths is None:
        return offsets
    if isinstance(offsets, list):
        return [column * _as_row(sources.inverse_widths) for column in offsets]
    return offsets * sources.inverse_widths[None, None]


def _compute_whitened_differences(
    whitening: Array, queries: TileOperand, sources: TileOperand
) -> Offsets:
    """Compute H⁻¹ (q - x), subtracting the high and low parts separately."""
    parts: list[Any] = [_compute_differences(queries.high, sources.high)]
    if queries.low is not None and sources.low is not None:
        parts.append(_compute_differences(queries.low, sources.low))
    if not isinstance(parts[0], list):
        stacked = sum_arrays(parts)
        if whitening.ndim == 1:
            return whitening[:, None, None] * stacked
        return matmul(whitening, stacked.reshape(len(stacked), -1)).reshape(stacked.shape)
    differences = [sum_arrays(list(column)) for column in zip(*parts, strict=True)]
    if whitening.ndim == 1:
        return [whitening[k] * difference for k, difference in enumerate(differences)]
    return [
        sum_arrays([row[j] * difference for j, difference in enumerate(differences)])
        for row in whitening
    ]


def _prepend_ones(values: Array) -> Array:
    return jnp.concatenate([jnp.ones_like(values[:1]), values])


def _contract(terms: Array, values: Array | None) -> Array:
    """Sum `terms` over the sources: unweighted, then weighted by each row of `values`."""
    return sum_rows(terms) if values is None else matmul(terms, _prepend_ones(values).T)


@jax.custom_jvp
def sum_rows(tile: Array) -> Array:
    return tile.sum(axis=1, keepdims=True)


@sum_rows.defjvp
def _sum_rows_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Use a matrix product, because XLA's CPU library for a sum of products is 10 times slower."""
    (tangent,) = tangents
    return sum_rows(*primals), matmul(tangent, jnp.ones((tangent.shape[1], 1), tangent.dtype))
