"""Kernel-weighted moments of the differences between rows, from a bounded number of pairs."""

import dataclasses
from typing import Self

import numpy as np

from jaxkde._core.backend import AnyArray, cache_arrays, get_namespace
from jaxkde._core.numerics import matmul
from jaxkde._core.row_sampling import RowSampler

# Up to this many rows, all pairs are used.
_MAX_EXACT_ROWS = 256
_PAIR_COUNT = _MAX_EXACT_ROWS * (_MAX_EXACT_ROWS - 1) // 2
# Differences are clipped here: the kernel is negligible, and no power of the distance overflows.
_MAX_DIFFERENCE = 12.0


@dataclasses.dataclass(frozen=True)
class PairwiseDifferences:
    """Differences between distinct rows, of shape (d, pairs), with weights that sum to 1."""

    differences: AnyArray
    weights: AnyArray

    @classmethod
    def from_rows(cls, values: AnyArray, sampler: RowSampler, groups: AnyArray = None) -> Self:
        """Use all pairs of a small sample, or a deterministic weighted subsample of a large one.

        Pairs within one of the (n,) `groups` get no weight.
        """
        xp, n = get_namespace(values, sampler.weights), len(sampler.order)
        ranks = np.stack(np.triu_indices(min(n, _MAX_EXACT_ROWS), 1))
        rows, weights = sampler.order[ranks], sampler.weights[ranks]
        if n > _MAX_EXACT_ROWS:
            drawn_rows, factors = sampler.draw_rows(_get_strata(), _PAIR_COUNT)
            # Padding and zero weights must not turn a small sample into a large one.
            is_exact = sampler.row_count <= _MAX_EXACT_ROWS
            rows, weights = (
                xp.where(is_exact, rows, drawn_rows),
                xp.where(is_exact, weights, factors),
            )
        labels = rows if groups is None else groups[rows]
        pair_weights = xp.where(labels[0] != labels[1], weights[0] * weights[1], 0)
        return cls(
            xp.take(values, rows[0], axis=1) - xp.take(values, rows[1], axis=1),
            pair_weights / xp.maximum(pair_weights.sum(), xp.finfo(pair_weights.dtype).tiny),
        )

    def compute_clipped_correlation(self) -> AnyArray:
        """Compute the (d, d) correlation of standardised differences, with outliers clipped."""
        xp = get_namespace(self.differences)
        clipped = xp.clip(self.differences, -_MAX_DIFFERENCE / 2, _MAX_DIFFERENCE / 2)
        covariance = matmul(clipped * self.weights[None], clipped.T)
        # A sparse column may be constant in the sampled pairs.
        covariance += xp.diag(xp.diag(covariance) == 0).astype(covariance.dtype)
        deviations = xp.sqrt(xp.diag(covariance))
        return covariance / deviations[:, None] / deviations[None]

    def compute_moments(self, whitening: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Return the means of k, k z zᵀ and k |z|⁴, for z = whitening · Δx, k = exp(-|z|²/2)."""
        xp = get_namespace(self.differences, whitening)
        z = xp.clip(matmul(whitening, self.differences), -_MAX_DIFFERENCE, _MAX_DIFFERENCE)
        squares = xp.einsum("ip,ip->p", z, z) if xp is np else (z * z).sum(axis=0)
        kernel = self.weights * xp.exp(-0.5 * squares)
        return kernel.sum(), matmul(z * kernel[None], z.T), matmul(kernel * squares, squares)


@cache_arrays
def _get_strata() -> np.ndarray:
    """Return the strata of both rows of each pair, shape (2, pairs); the second are shuffled."""
    return np.stack([np.arange(_PAIR_COUNT), np.random.default_rng(0).permutation(_PAIR_COUNT)])
