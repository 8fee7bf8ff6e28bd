"""The default bandwidth matrix in many columns, from the leave-one-out likelihood.

Only two parameters are selected: the shrinkage of the sample's covariance towards its diagonal,
and a scale. A left-out row is also removed from that covariance, so a shape that the rows do not
support scores badly. The cost is bounded by scoring a fixed number of query rows.
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxkde._core.backend import AnyArray, get_float_dtype, get_namespace, pad_last_axis
from jaxkde._core.loops import map_items, repeat_step
from jaxkde._core.numerics import matmul, stop_gradient
from jaxkde._core.row_sampling import RowSampler
from jaxkde._core.statistics import SampleStatistics, factor_correlation
from jaxkde._selection.amise import apply_floor

_MAX_QUERY_COUNT = 256
# Shapes are compared on one block of source rows. The scale uses up to `_MAX_SOURCE_COUNT` rows.
_BLOCK_SIZE = 1024
_MAX_SOURCE_COUNT = 65536
# The weights of the diagonal in the candidate shapes. The first gives one width on standardised
# columns, which is the baseline.
_SHRINKAGES = (1.0, 0.5, 0.15, 0.02, 0.0)
# The nats by which the likelihood may fall below the baseline's in favour of the reference H.
# Half of it applies at `_HALF_TOLERANCE_SIZE` rows, since few rows estimate the likelihood poorly.
_LIKELIHOOD_TOLERANCE = 0.4
_HALF_TOLERANCE_SIZE = 100
# A squared distance above this, per standardised column, marks an outlier. Normal pairs average 2.
_OUTLIER_DISTANCE = 20.0
# The largest floor, in standard deviations. Half the step of a sparse indicator column is many
# times its standard deviation, and each such column would cost several nats.
_MAX_FLOOR = 0.75
# Standardised values are clipped here, so that no power of a distance overflows.
_MAX_STANDARD_SCORE = 1e6
# The squared distance of an excluded pair.
_EXCLUDED_DISTANCE = 1e30
_NEWTON_STEPS = 3
# Quantile levels, offset so that rounding error in a sum of equal weights cannot change the rank.
_MEDIAN_LEVEL, _WINSORISING_LEVEL, _OUTLIER_LEVEL = 0.50001, 0.90001, 0.98999


class _Rows(NamedTuple):
    """Standardised values of shape (d, count), with their indices and weights."""

    values: AnyArray
    # Of the rows, or of their groups. A query and a source with equal indices are excluded.
    indices: AnyArray
    weights: AnyArray


class _Candidate(NamedTuple):
    """A shape of H: a (d, d) matrix that contains `covariance_weight` times the covariance."""

    matrix: AnyArray
    covariance_weight: AnyArray


def select_by_likelihood(
    statistics: SampleStatistics,
    sampler: RowSampler,
    reference: AnyArray | None,
    structure: str,
    floor: AnyArray,
) -> AnyArray:
    """Select a Gaussian H in the data's units, as a factor of the shape that `structure` has.

    `reference` is a factor that aims at a low ISE. The result keeps its shape and its size as far
    as `_LIKELIHOOD_TOLERANCE` allows.
    """
    xp, d, effective_size = statistics.xp, statistics.dimension, statistics.effective_size
    sample = _LikelihoodSample.from_statistics(statistics, sampler, floor)
    candidates = _list_candidates(sample, effective_size, structure)
    tolerance = _LIKELIHOOD_TOLERANCE * effective_size / (effective_size + _HALF_TOLERANCE_SIZE)
    penalties = bonuses = xp.zeros(len(candidates))
    if reference is not None:
        reference = reference / sample.units[:, None]
        matrix = matmul(reference, reference.T)
        candidates.append(_Candidate(matrix * d / matrix.trace(), xp.zeros(())))
        # The reference was fitted to the rows that score it, which Akaike's penalty corrects.
        parameter_count = d * (d + 1) / 2 if structure == "full" else d
        penalties = xp.append(penalties, parameter_count / effective_size)
        bonuses = xp.append(bonuses, tolerance)
    stacked = _Candidate(*(xp.stack(field) for field in zip(*candidates, strict=True)))
    scores = map_items(xp, lambda shape: sample.fit_scale(shape, sample.block)[1], stacked)
    scores = scores - penalties
    # Averaging by posterior probability keeps H continuous where the best candidate changes.
    query_count = 1 / (sample.queries.weights**2).sum()
    if statistics.groups is not None:
        query_count = xp.minimum(query_count, effective_size)
    logits = (scores + bonuses) * query_count
    posterior = xp.exp(logits - stop_gradient(logits.max()))
    posterior = posterior / posterior.sum()
    shape = _Candidate(*(matmul(field.T, posterior) for field in stacked))
    if structure == "full":
        # A near-collinearity in n rows may fail in one new row of n, which no score can show.
        shape = shape._replace(matrix=shape.matrix + d / (2 * effective_size) * xp.eye(d))

    root = factor_correlation(shape.matrix)
    log_scale = sample.fit_scale(shape, sample.sources)[0]
    source_count = sampler.row_count / statistics.design_effect
    log_scale -= xp.log(xp.maximum(source_count / _MAX_SOURCE_COUNT, 1)) / (d + 4)
    if reference is not None:
        # A change of the log scale by t costs about d t² nats.
        slack = tolerance + matmul(posterior, scores) - scores[0]
        max_change = xp.sqrt(xp.clip(slack, tolerance / 20, 2 * tolerance) / d)
        change = xp.log(xp.diag(reference) / xp.diag(root)).mean() - log_scale
        log_scale += xp.clip(change, -max_change, max_change)
    factor = sample.units[:, None] * root * xp.exp(log_scale)
    return apply_floor(factor, structure, sample.floor * sample.units)


@dataclasses.dataclass(frozen=True)
class _LikelihoodSample:
    """Query and source rows for the leave-one-out likelihood, standardised by `units`."""

    units: AnyArray
    floor: AnyArray
    covariance: AnyArray
    queries: _Rows
    # The weight of each query in `covariance`.
    covariance_weights: AnyArray
    block: _Rows
    sources: _Rows

    @classmethod
    def from_statistics(
        cls, statistics: SampleStatistics, sampler: RowSampler, floor: AnyArray
    ) -> Self:
        xp, d = statistics.xp, statistics.dimension

        def select_rows(max_count: int) -> _Rows:
            indices, weights = sampler.select_rows(max_count, min(max_count, _BLOCK_SIZE))
            values = xp.take(statistics.values, indices, axis=1) - statistics.quartiles[1][:, None]
            return _Rows(values, indices, weights)

        queries, block, sources = map(
            select_rows, (_MAX_QUERY_COUNT, _BLOCK_SIZE, _MAX_SOURCE_COUNT)
        )
        deviations = _compute_winsorised_deviations(sources, block)
        units = deviations * statistics.units

        def standardise(values: AnyArray) -> AnyArray:
            return xp.clip(values / deviations[:, None], -_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)

        def compute_huber_weights(values: AnyArray) -> AnyArray:
            return 1 / xp.maximum((values * values).sum(axis=0) / (_OUTLIER_DISTANCE * d), 1)

        values = standardise(sources.values)
        weights = sources.weights * compute_huber_weights(values)
        mean = matmul(values, weights)[:, None] / weights.sum()
        query_weights = xp.asarray(statistics.weights)[queries.indices]
        # A row is left out with its group, which acts like this many copies of it.
        query_weights *= statistics.design_effect
        covariance_weights = query_weights * compute_huber_weights(standardise(queries.values))
        sources = sources._replace(values=values - mean)
        queries, block = (
            rows._replace(values=standardise(rows.values) - mean) for rows in (queries, block)
        )
        if (groups := statistics.groups) is not None:
            queries, block, sources = (
                rows._replace(indices=groups[rows.indices]) for rows in (queries, block, sources)
            )
        return cls(
            units,
            xp.minimum(floor / units, _MAX_FLOOR),
            matmul(sources.values * weights[None], sources.values.T),
            _exclude_outliers(queries, block),
            # Removing a row also moves the mean, which the divisor accounts for.
            covariance_weights / xp.maximum(1 - covariance_weights, 0.5),
            block,
            sources,
        )

    def fit_scale(self, shape: _Candidate, sources: _Rows) -> tuple[AnyArray, AnyArray]:
        """Return the log h that maximizes the likelihood of H = h² `shape`, and that maximum."""
        xp = get_namespace(self.covariance)
        root = factor_correlation(shape.matrix)
        whitening = xp.linalg.inv(root)
        queries, sources = (
            rows._replace(values=matmul(whitening, rows.values)) for rows in (self.queries, sources)
        )
        # The Sherman-Morrison formula removes each query from the covariance.
        removed = shape.covariance_weight * self.covariance_weights
        determinant_ratios = xp.maximum(1 - removed * (queries.values**2).sum(axis=0), 1e-6)
        distances = _compute_neighbour_distances(queries, sources, removed / determinant_ratios)
        log_scale, score = _maximize_likelihood(
            distances, queries.weights, sources.weights[:_BLOCK_SIZE], self.floor / xp.diag(root)
        )
        log_determinant = matmul(xp.log(determinant_ratios), queries.weights) / 2
        return log_scale, score - log_determinant - xp.log(xp.diag(root)).sum()


def _list_candidates(
    sample: _LikelihoodSample, effective_size: AnyArray, structure: str
) -> list[_Candidate]:
    """List the shapes that `structure` allows, starting with the baseline."""
    xp, d = get_namespace(sample.units), len(sample.units)
    if structure == "scalar":
        return [_Candidate(xp.diag((sample.units.max() / sample.units) ** 2), xp.zeros(()))]
    # The lower bound keeps the shape well conditioned if there are few rows per column.
    shrinkages = xp.maximum(
        xp.asarray(_SHRINKAGES if structure == "full" else _SHRINKAGES[:1]),
        xp.minimum(d / effective_size, 0.5) ** 4,
    )
    return [
        _Candidate((1 - shrinkage) * sample.covariance + shrinkage * xp.eye(d), 1 - shrinkage)
        for shrinkage in shrinkages
    ]


def _compute_weighted_quantile(values: AnyArray, weights: AnyArray, level: float) -> AnyArray:
    """Compute the `level` quantile along the last axis. `weights` has the shape of `values`."""
    xp = get_namespace(values, weights)
    order = xp.argsort(values, axis=-1)
    totals = xp.cumsum(xp.take_along_axis(weights, order, axis=-1), axis=-1)
    ranks = xp.argmax(totals >= level * totals[..., -1:], axis=-1, keepdims=True)
    return xp.take_along_axis(values, xp.take_along_axis(order, ranks, axis=-1), axis=-1)


def _compute_winsorised_deviations(sources: _Rows, block: _Rows) -> AnyArray:
    """Compute standard deviations, shape (d,), of rows that are centred on their median.

    Values are clipped at three times the 90% quantile of the nonzero magnitudes, which leaves
    normal, clustered and sparse columns unchanged. A constant column gets 1.
    """
    xp, magnitudes = get_namespace(sources.values), abs(block.values)
    weights = xp.where(magnitudes > 0, block.weights[None], 0)
    radii = 3 * _compute_weighted_quantile(magnitudes, weights, _WINSORISING_LEVEL)
    radii = xp.where(weights.any(axis=1, keepdims=True), radii, 2)
    # Dividing by the radius keeps the squares from underflowing next to a distant outlier.
    clipped = xp.clip(sources.values / radii, -1, 1)
    variances = matmul((clipped - matmul(clipped, sources.weights)[:, None]) ** 2, sources.weights)
    return xp.sqrt(xp.where(variances > 0, variances * radii[:, 0] ** 2, 1))


def _exclude_outliers(queries: _Rows, block: _Rows) -> _Rows:
    """Set the weight of isolated queries to zero, since they would dominate a mean likelihood."""
    xp, d = get_namespace(queries.values), len(queries.values)
    distances = _compute_neighbour_distances(queries, block, xp.zeros_like(queries.weights))
    nearest = stop_gradient(distances).min(axis=1)
    median, upper = (
        _compute_weighted_quantile(nearest, queries.weights, level)
        for level in (_MEDIAN_LEVEL, _OUTLIER_LEVEL)
    )
    threshold = xp.maximum(xp.minimum(10 * upper, _OUTLIER_DISTANCE * d), median)
    weights = xp.where(nearest <= threshold, queries.weights, 0)
    return queries._replace(weights=weights / weights.sum())


def _compute_neighbour_distances(queries: _Rows, sources: _Rows, gains: AnyArray) -> AnyArray:
    """Compute |Δ|² + gain (query · Δ)² for Δ = query - source, with one gain per query.

    Of the sources with equal index modulo `_BLOCK_SIZE`, only the nearest is kept, so the result
    has at most `_BLOCK_SIZE` columns. A query's own row and zero weights are excluded.
    """
    xp, size = get_namespace(queries.values), min(len(sources.indices), _BLOCK_SIZE)
    block_count = -(-len(sources.indices) // size)
    blocks = [
        pad_last_axis(field, block_count * size).reshape(*field.shape[:-1], block_count, size)
        for field in sources
    ]
    query_norms = (queries.values**2).sum(axis=0)[:, None]

    def compute_block(index: AnyArray) -> AnyArray:
        values, indices, weights = (field[..., index, :] for field in blocks)
        norms = (values * values).sum(axis=0)[None]
        if xp is not np:  # In float32, an expanded square loses pairs that are far from the mean.
            is_excluded = (queries.indices[:, None] == indices[None]) | (weights == 0)[None]
            distances = ((queries.values[:, :, None] - values[:, None]) ** 2).sum(axis=0)
            distances += gains[:, None] * ((distances + query_norms - norms) / 2) ** 2
            return xp.where(is_excluded, _EXCLUDED_DISTANCE, distances)
        # Both query · Δ and |Δ|² are linear in (source, 1, |source|²).
        norms[:, weights == 0] = _EXCLUDED_DISTANCE
        values = np.vstack([values, np.ones_like(norms), norms])
        distances = np.sqrt(gains)[:, None] * np.c_[-queries.values.T, query_norms] @ values[:-1]
        distances *= distances
        distances += np.c_[-2 * queries.values.T, query_norms, np.ones_like(gains)] @ values
        is_own_row = queries.indices.astype(np.int32)[:, None] == indices.astype(np.int32)
        distances.flat[np.flatnonzero(is_own_row)] = _EXCLUDED_DISTANCE
        return distances

    compute = compute_block if xp is np else jax.checkpoint(compute_block)

    def merge_block(state: tuple[AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray]:
        return state[0] + 1, xp.minimum(state[1], compute(state[0]))

    if block_count == 1:
        return compute(0)
    initial = xp.full((len(gains), size), _EXCLUDED_DISTANCE, gains.dtype)
    return repeat_step(xp, merge_block, (np.int32(0), initial), block_count)[1]


def _maximize_likelihood(
    distances: AnyArray, query_weights: AnyArray, source_weights: AnyArray, floor: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Solve d h² = the kernel-weighted mean of `distances` by Newton's method in log h².

    A column whose `floor` exceeds h hardly counts in d, so its ties do not drive h to zero.

    Returns:
        log h, and the mean log likelihood up to a constant.
    """
    xp, d = get_namespace(distances), len(floor)
    nearest = distances.min(axis=1)
    excess = xp.minimum(distances - nearest[:, None], _MAX_STANDARD_SCORE**2)
    if xp is np:  # The working precision suffices for the kernel values.
        dtype = get_float_dtype()
        excess, source_weights = excess.astype(dtype), source_weights.astype(dtype)
    mean_nearest = xp.maximum(matmul(nearest, query_weights), _MAX_STANDARD_SCORE**-2)

    def newton_step(state: tuple[AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray]:
        variance = xp.exp(state[0])
        # NumPy's exponential is slow where it underflows.
        exponents = xp.maximum(excess * (-0.5 / variance).astype(excess.dtype), -60)
        kernel = xp.exp(exponents)
        totals = matmul(kernel, source_weights)
        kernel *= exponents
        first = matmul(kernel, source_weights) / totals
        kernel *= exponents
        second = matmul(kernel, source_weights) / totals
        mean_square = mean_nearest / variance - 2 * matmul(first, query_weights)
        floored_variances = xp.maximum(floor**2, variance)
        fractions = (variance / floored_variances) ** 2
        residual = xp.log(mean_square / fractions.sum())
        derivative = 1 - 2 * matmul(second - first**2, query_weights) / mean_square
        derivative += 2 * xp.where(floor**2 > variance, fractions, 0).sum() / fractions.sum()
        step = xp.clip(residual / xp.maximum(derivative, 0.25), -3, 3)
        score = matmul(xp.log(totals), query_weights) - mean_nearest / (2 * variance)
        return state[0] + step, score - xp.log(floored_variances).sum() / 2

    start = xp.log(mean_nearest / d + (floor**2).mean() / 16)
    log_variance, score = repeat_step(xp, newton_step, (start, start), _NEWTON_STEPS)
    return log_variance / 2, score
