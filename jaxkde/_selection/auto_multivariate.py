"""The default bandwidth matrix: a normal reference fitted to nearby pairs of rows.

If the density were k separate normal clusters of covariance Σ, the optimal H would be that of n / k
draws from one cluster. Pairwise differences, weighted by a Gaussian kernel, estimate both: their
covariance gives Σ, and the mean kernel value gives k. Outliers, heavy tails and between-cluster
distances get negligible weight. If the sample is large enough to resolve finer detail, a plug-in
estimate on data whitened by Σ refines the result. In many columns, where few pairs are close,
the leave-one-out likelihood limits or replaces it.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxkde._core.backend import AnyArray, get_namespace
from jaxkde._core.loops import repeat_step
from jaxkde._core.numerics import matmul, stop_gradient
from jaxkde._core.row_sampling import RowSampler
from jaxkde._core.statistics import SampleStatistics, factor_correlation
from jaxkde._selection.amise import apply_floor, minimize_amise
from jaxkde._selection.auto_likelihood import select_by_likelihood
from jaxkde._selection.plugin_multivariate import estimate_curvature
from jaxkde._selection.rules import floor_diagonal
from jaxkde.engines._pairwise_differences import PairwiseDifferences

_MAX_REFERENCE_COLUMNS = 10
_MIN_LIKELIHOOD_COLUMNS = 5
_REFIT_STEPS = 7
# By dimension, the effective size above which the plug-in has lower error than the reference.
_MIN_PLUGIN_SIZES = {2: 0, 3: 16384}
# Host data with more than twice this many rows are subsampled to it for the plug-in estimate.
_MAX_PLUGIN_ROWS = 131072


class _Cluster(NamedTuple):
    """A typical cluster: the Cholesky factor of Σ, and 1 / k."""

    root: AnyArray
    inverse_count: AnyArray


def select_auto_matrix(statistics: SampleStatistics, structure: str, floor: AnyArray) -> AnyArray:
    """Compute the "auto" Gaussian H for d > 1: a (d, d) Cholesky factor if full, else (d,).

    `floor` is half the rounding step of each column. The caller merges repeated rows.
    """
    d, sampler = statistics.dimension, RowSampler.from_statistics(statistics)
    if d < _MIN_LIKELIHOOD_COLUMNS:
        factor = _select_by_reference(statistics, sampler, structure, floor)
        return apply_floor(factor, structure, floor)
    reference = None
    if d <= _MAX_REFERENCE_COLUMNS and structure != "scalar":
        reference = _select_by_reference(statistics, sampler, structure, floor)
    return select_by_likelihood(statistics, sampler, reference, structure, floor)


def _select_by_reference(
    statistics: SampleStatistics, sampler: RowSampler, structure: str, floor: AnyArray
) -> AnyArray:
    """Compute the (d, d) Cholesky factor of H from the typical cluster."""
    xp, d, effective_size = statistics.xp, statistics.dimension, statistics.effective_size
    deviations = statistics.compute_robust_deviations()
    units = deviations * statistics.units
    pairs = PairwiseDifferences.from_rows(statistics.values, sampler, statistics.groups)
    pairs = PairwiseDifferences(pairs.differences / deviations[:, None], pairs.weights)
    # Treat a repeated value, such as zero, as the rounding step that gives the same tie fraction.
    tie_fractions = stop_gradient(
        matmul((pairs.differences == 0).astype(deviations.dtype), pairs.weights)
    )
    rounding_steps = xp.where(
        floor > 0, 2 * floor / units, xp.minimum(2 * math.sqrt(math.pi) * tie_fractions, 1)
    )

    start = factor_correlation(pairs.compute_clipped_correlation())
    cluster = _fit_cluster(pairs, start, effective_size, rounding_steps, structure)
    factor = _compute_normal_reference(cluster, effective_size, units, structure)
    if statistics.values.shape[1] > _MIN_PLUGIN_SIZES.get(d, np.inf):
        refined = _refine_with_plugin(statistics, sampler, cluster, rounding_steps, structure)
        factor = xp.where(effective_size > _MIN_PLUGIN_SIZES[d], refined, factor)
    return factor


def _fit_cluster(
    pairs: PairwiseDifferences,
    start: AnyArray,
    effective_size: AnyArray,
    rounding_steps: AnyArray,
    structure: str,
) -> _Cluster:
    """Iterate Σ until the differences, weighted by N(0, `pilot` Σ), have normal moments."""
    xp, d = get_namespace(pairs.differences, pairs.weights), len(start)
    # The pilot grows for small n or large d, so that enough pairs have weight.
    pilot = 0.35 + (1 + d / 4) * effective_size ** (-2 / (d + 4))
    # Expected under N(0, Σ): the differences' variance in kernel units, and the mean kernel value.
    variance = 2 / (2 + pilot)
    normal_mass = (1 - variance) ** (d / 2)
    # The weight of pseudo-pairs with covariance Σ, which regularize the fit when pairs are few.
    prior = normal_mass * d / effective_size

    def compute_moments(root: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
        return pairs.compute_moments(xp.linalg.inv(root) / xp.sqrt(pilot))

    def clip_diagonal(root: AnyArray) -> AnyArray:
        if structure == "full":
            return floor_diagonal(root, rounding_steps)
        # Collinear columns are allowed here, and would drive every width to zero.
        return floor_diagonal(
            root, xp.maximum(rounding_steps, xp.sqrt((root * root).sum(axis=1) / effective_size))
        )

    def refit(root: AnyArray) -> AnyArray:
        mass, second, _ = compute_moments(root)
        ratio = (second / variance + prior * xp.eye(d)) / (mass + prior)
        # Σ changes by (1 - v) r / (1 - v r). This damped form stays positive definite.
        change = (1 - variance) * ratio + variance * matmul(ratio, matmul(ratio, ratio))
        return clip_diagonal(matmul(root, xp.linalg.cholesky(change)))

    root = repeat_step(xp, refit, clip_diagonal(start), _REFIT_STEPS)
    mass, second, fourth = compute_moments(root)
    # Clusters of unequal widths are rougher than their average: compare ∫ (Δf)² with the normal's.
    roughness = (fourth - 2 * (d + 2) * second.trace()) / (d * (d + 2)) + mass
    roughness_ratio = xp.clip((roughness / (1 - variance) ** 2 + prior) / (mass + prior), 0.5, 4)
    return _Cluster(root, xp.minimum((mass + prior) / (normal_mass + prior), 1.5) * roughness_ratio)


def _compute_normal_reference(
    cluster: _Cluster, effective_size: AnyArray, units: AnyArray, structure: str
) -> AnyArray:
    """Compute the cluster's H that minimizes the exact MISE: the AMISE optimum is too small."""
    xp, d = get_namespace(cluster.root), len(units)
    power = d / 2 + 1

    def update_variance(t: AnyArray) -> AnyArray:
        derivative = xp.exp(-power * xp.log1p(t / 2)) - (1 - 1 / effective_size) * xp.exp(
            -power * xp.log1p(t)
        )
        return (effective_size * cluster.inverse_count * derivative / t) ** (-1 / (power + 1))

    t = repeat_step(
        xp,
        update_variance,
        (effective_size * cluster.inverse_count * power / 2) ** (-1 / (power + 1)),
        8,
    )
    base_factor = units[:, None] * cluster.root
    if structure == "full":
        return base_factor * xp.sqrt(t)

    def curvature(covariance: AnyArray) -> AnyArray:
        return (covariance.trace() * xp.eye(d) + 2 * covariance) / 4 * (4 * math.pi) ** (-d / 2)

    return minimize_amise(curvature, 2 / power * t ** -(power + 1), base_factor, structure)


def _refine_with_plugin(
    statistics: SampleStatistics,
    sampler: RowSampler,
    cluster: _Cluster,
    rounding_steps: AnyArray,
    structure: str,
) -> AnyArray:
    """Compute the two-stage plug-in H on data whitened by the cluster's covariance."""
    xp, values, weights = statistics.xp, statistics.values, statistics.weights
    subsample_size = statistics.effective_size
    if xp is np and len(weights) > 2 * _MAX_PLUGIN_ROWS:
        rows, weights = sampler.select_rows(_MAX_PLUGIN_ROWS, 0)
        values, subsample_size = values.take(rows, axis=1), min(subsample_size, len(rows))
    deviations, whitening = statistics.compute_robust_deviations(), xp.linalg.inv(cluster.root)
    sphered = matmul(whitening / deviations[None], values)
    # A narrower pilot would resolve the rounding step.
    min_pilot = 0.8 * (rounding_steps / xp.diag(cluster.root)).max()
    pilot, curvature = estimate_curvature(
        sphered,
        weights,
        subsample_size,
        subsample_size * cluster.inverse_count,
        min_pilot,
        coarse=True,
    )
    base_factor = pilot * (deviations * statistics.units)[:, None] * cluster.root
    return minimize_amise(curvature, statistics.effective_size, base_factor, structure)
