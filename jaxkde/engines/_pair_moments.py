"""Even moments of the pairwise differences z = xᵢ - xⱼ under the weights wᵢ wⱼ exp(-|z|² / 2)."""

import numpy as np

from jaxkde._core.backend import AnyArray, get_namespace, pad_last_axis
from jaxkde._core.loops import map_items, sum_terms
from jaxkde._core.numerics import matmul

# Array elements per block of differences, and rows per block of kernel values. Both fit in cache.
_BLOCK_SIZE, _BLOCK_ROWS = 32768, 32
# Differences are clipped here: the kernel is zero, and no power of the distance overflows.
_MAX_DIFFERENCE = 40.0
# NumPy's exponential is slow where it underflows.
_MAX_SQUARED_DISTANCE = _MAX_DIFFERENCE**2 / 2
_MIN_EXPANDED_ROWS = 512


def sum_pair_moments(
    points: AnyArray, weights: AnyArray, index_pairs: tuple[np.ndarray, ...], power_count: int
) -> AnyArray:
    """Sum |z|²ᵏ q qᵀ for k < `power_count`, where q is zₐ z_b for each of `index_pairs`, then 1.

    `points` has shape (d, n) and must be standardized if it is large. The result has shape
    (power_count, p + 1, p + 1) for p index pairs.
    """
    can_expand = points.dtype == np.float64 and points.shape[1] >= _MIN_EXPANDED_ROWS
    function = _sum_expanded if can_expand else _sum_differences
    return function(points, weights, index_pairs, power_count)


def _sum_differences(
    points: AnyArray, weights: AnyArray, index_pairs: tuple[np.ndarray, ...], power_count: int
) -> AnyArray:
    """Pair row i with rows i to i + n/2. It has no cancellation, and costs p² per pair."""
    xp, (d, n), (left, right) = get_namespace(points, weights), points.shape, index_pairs
    count = n // 2 + 1
    step = min(count, max(1, _BLOCK_SIZE // (d * n)))
    shifts = np.arange(-(-count // step) * step, dtype=np.int32).reshape(-1, step, 1)
    rows, points, weights = xp.arange(n, dtype=np.int32), xp.asarray(points), xp.asarray(weights)

    def sum_block(shift: AnyArray) -> AnyArray:
        others = rows[None] + shift
        differences = xp.take(points, others, axis=1, mode="wrap") - points[:, None]
        differences = xp.clip(differences.reshape(d, -1), -_MAX_DIFFERENCE, _MAX_DIFFERENCE)
        multiplicity = xp.where(2 * shift > n, 0, xp.where(2 * shift % n == 0, 1, 2))
        masses = weights[None] * xp.take(weights, others, mode="wrap")
        masses = (multiplicity.astype(weights.dtype) * masses).reshape(-1)
        products = xp.concatenate(
            [differences[left] * differences[right], xp.ones_like(differences[:1])]
        )
        kernels = _evaluate_kernels((differences * differences).sum(axis=0), power_count)
        return xp.stack([matmul(products * (masses * k)[None], products.T) for k in kernels])

    return sum_terms(xp, sum_block, shifts)


def _sum_expanded(
    points: AnyArray, weights: AnyArray, index_pairs: tuple[np.ndarray, ...], power_count: int
) -> AnyArray:
    """Expand z = x - y binomially, which costs d² / 2 per pair but cancels in float32."""
    xp, (d, n), (left, right) = get_namespace(points, weights), points.shape, index_pairs
    x = points - matmul(points, weights)[:, None]
    x = xp.where(weights[None] > 0, x, 0)
    first, second = np.triu_indices(d)
    norms, ones = (x * x).sum(axis=0, keepdims=True), xp.ones_like(x[:1])
    features = (xp.concatenate([ones, x, x[first] * x[second]]) * weights[None]).T
    sources = xp.concatenate([-2 * x, ones, norms])

    def sum_block(queries: AnyArray) -> AnyArray:
        kernels = _evaluate_kernels(matmul(queries, sources), power_count)
        return xp.stack([matmul(kernel, features) for kernel in kernels], axis=1)

    queries = pad_last_axis(xp.concatenate([x, norms, ones]), -(-n // _BLOCK_ROWS) * _BLOCK_ROWS)
    sums = map_items(xp, sum_block, queries.T.reshape(-1, _BLOCK_ROWS, d + 2))
    sums = sums.reshape(-1, power_count, features.shape[1])[:n] * weights[:, None, None]
    feature_indices = np.zeros((d, d), np.int32)
    feature_indices[first, second] = feature_indices[second, first] = np.arange(len(first)) + d + 1
    squares = (x[:, None] * x[None]).reshape(d * d, n)

    def expand_row_sums(row_sums: AnyArray) -> AnyArray:
        # By symmetry, the terms of degree 3 and 4 in y equal those of degree 1 and 0.
        masses, means, quadratic = row_sums[:1], row_sums[1 : d + 1], row_sums[feature_indices]
        mixed = x[:, None] * means[None]
        mixed = (mixed + mixed.transpose(1, 0, 2)).reshape(d * d, n)
        odd = matmul(squares, (squares * masses - 2 * mixed).T)
        even = matmul(squares, quadratic.reshape(d * d, n).T).reshape((d,) * 4)
        pairings = even + even.transpose(0, 2, 1, 3) + even.transpose(0, 3, 2, 1)
        fourth = (odd + odd.T).reshape((d,) * 4) + 2 * pairings
        lower = (2 * squares * masses - mixed).sum(axis=1).reshape(d, d)[left, right]
        upper_rows = xp.concatenate([fourth[left, right][:, left, right], lower[:, None]], axis=1)
        return xp.concatenate([upper_rows, xp.append(lower, masses.sum())[None]])

    return xp.stack([expand_row_sums(sums[:, k].T) for k in range(power_count)])


def _evaluate_kernels(squared_distances: AnyArray, power_count: int) -> list[AnyArray]:
    xp = get_namespace(squared_distances)
    squared_distances = xp.minimum(squared_distances, _MAX_SQUARED_DISTANCE)
    kernels = [xp.exp(-0.5 * squared_distances)]
    while len(kernels) < power_count:
        kernels.append(kernels[-1] * squared_distances)
    return kernels
