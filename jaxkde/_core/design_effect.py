"""The factor by which dependence within groups multiplies the variance of a kernel sum.

Rows of one group count as one if they are much closer than a bandwidth, and as independent if they
are spread like the whole sample. The variance is compared in the frequency domain, where it needs
only the total of each group: the cost is linear in the rows, for any size of group.
"""

from statistics import NormalDist

import numpy as np

from jaxkde._core.backend import AnyArray, cache_arrays, get_namespace
from jaxkde._core.groups import sum_by_group
from jaxkde._core.loops import sum_terms
from jaxkde._core.numerics import matmul

# A bandwidth for category codes, at which different categories are unrelated.
CATEGORY_WIDTH = 0.25
# Passes of a plug-in selector, each with the design effect at the bandwidth of the previous one.
DESIGN_EFFECT_PASSES = 2
_FREQUENCY_COUNT = 24
# Limits the correction for a group that has nearly all of the weight.
_MIN_REMAINING_WEIGHT = 1e-3


def compute_max_design_effect(weights: AnyArray, groups: AnyArray) -> AnyArray:
    """Compute the design effect if the rows of each group were identical."""
    return (sum_by_group(groups, weights) ** 2).sum() / (weights**2).sum()


def estimate_design_effect(whitened: AnyArray, weights: AnyArray, groups: AnyArray) -> AnyArray:
    """Estimate the variance of Σᵢ wᵢ φ(z - zᵢ), relative to that for independent rows.

    Args:
        whitened: The rows zᵢ in Gaussian bandwidths, of shape (d, n), finite in every row.
        weights: Weights of shape (n,) that sum to 1.
        groups: Group indices of shape (n,); below n if in JAX.

    Returns:
        A scalar from 1 to `compute_max_design_effect`.
    """
    xp = get_namespace(whitened, weights, groups)
    # Subtracting the mean removes this fraction of the variance of a group, or of a row.
    group_factors, row_factors = (
        1 / xp.maximum(1 - totals, _MIN_REMAINING_WEIGHT)
        for totals in (sum_by_group(groups, weights), weights)
    )

    def compute_variances(frequency: AnyArray) -> AnyArray:
        phases = matmul(frequency.astype(whitened.dtype), whitened)
        grouped = independent = 0.0
        for features in (xp.cos(phases), xp.sin(phases)):
            deviations = weights * (features - (weights * features).sum())
            grouped += (group_factors * sum_by_group(groups, deviations) ** 2).sum()
            independent += (row_factors * deviations**2).sum()
        return xp.stack([grouped, independent])

    grouped, independent = sum_terms(xp, compute_variances, _get_frequencies(len(whitened)))
    ratio = grouped / xp.where(independent > 0, independent, 1)
    return xp.minimum(xp.maximum(ratio, 1), compute_max_design_effect(weights, groups))


@cache_arrays
def _get_frequencies(dimension: int) -> np.ndarray:
    """Return a stratified sample of the density |ω|² exp(-|ω|²), of shape (count, `dimension`).

    That density weights the derivative of the variance in log h, which sets the optimal h.
    """
    levels = (np.arange(_FREQUENCY_COUNT) + 0.5) / _FREQUENCY_COUNT
    scores, shape = np.array([NormalDist().inv_cdf(level) for level in levels]), dimension / 2 + 1
    # |ω|² has a gamma distribution; these are Wilson and Hilferty's approximate quantiles.
    radii = np.sqrt(shape * (1 - 1 / (9 * shape) + scores / np.sqrt(9 * shape)) ** 3)
    directions = np.random.default_rng(0).normal(size=(_FREQUENCY_COUNT, dimension))
    return directions * (radii / np.linalg.norm(directions, axis=1))[:, None]
