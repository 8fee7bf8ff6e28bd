"""The plug-in bandwidth of Ruppert, Sheather and Wand (1995) for a local linear regression."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._core.backend import (
    AnyArray,
    get_namespace,
    is_on_host,
    pad_last_axis,
    to_device,
    to_float64_on_host,
)
from jaxkde._core.bandwidth import Bandwidth, validate_factor
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.numerics import matmul, safe_log
from jaxkde._core.points import make_points
from jaxkde._core.polynomials import PolynomialBasis
from jaxkde._estimators.confidence_bands import compute_squared_smoother_weights
from jaxkde._estimators.group_variance import estimate_residual_design_effect
from jaxkde._estimators.local_polynomial import RegressionEstimator, fit_local_polynomial
from jaxkde._selection.degeneracy import compute_checked_statistics
from jaxkde.engines import Auto, KernelSum

_MAX_BLOCKS, _MIN_ROWS_PER_BLOCK = 5, 20
# θ₂₂ omits 5% of the range at each end, where second derivatives are unreliable.
_CENTRAL_HALF_WIDTH = 0.45
# Beyond this many rows the fits are binned, and tr LᵀL is taken as R(K) / K(0) times tr L.
_MAX_EXACT_ROWS = 2048
# Means over more rows than this are taken over evenly spaced ones.
_MAX_FIT_ROWS = 2**16
_NOISE_CONSTANT = 4 * (0.5 + 2 * math.sqrt(2) - 4 * math.sqrt(3) / 3) / math.sqrt(2 * math.pi)
_TINY = 1e-30
_GOLDEN_RATIO_MULTIPLIER = np.uint32(0x9E3779B9)


def select_regression_plugin(estimator: RegressionEstimator) -> Array:
    """h = (σ² (b - a) / (2 √π θ₂₂ n))^(1/5), where θ₂₂ is the mean of m''² over [a, b]."""
    if estimator.schema.column_count > 1 or estimator.degree != 1 or estimator.domain.axes:
        raise ValueError(
            'bandwidth="plugin" requires degree=1 and one unbounded continuous column; got '
            f"degree={estimator.degree} and {estimator.schema.column_count} column(s); "
            'use "lscv" or "aicc"'
        )
    estimator = estimator.to_single_response('bandwidth="plugin"', 'use "lscv" or "aicc"')
    statistics = compute_checked_statistics(estimator, "diagonal")
    trimmed, length = _trim_and_rescale(estimator, statistics.spacing.has_ties[0])
    floor = statistics.spacing.smallest_gap[0] / 2 / length

    def select_factor(design_effect: AnyArray) -> Array:
        width = _select_width(trimmed, floor, design_effect)
        return validate_factor(
            width * length * estimator.kernel.canonical_factors,
            length > 0,
            'x is constant after trimming 1% at each end; use "lscv"',
        )

    # The design effect of x is a first estimate of that of the residuals.
    factor = select_factor(statistics.design_effect)
    if not estimator.dataset.has_groups:
        return factor
    pilot = dataclasses.replace(estimator, bandwidth=Bandwidth(factor))
    return select_factor(to_float64_on_host(estimate_residual_design_effect(pilot)))


def _select_width(
    trimmed: RegressionEstimator, floor: AnyArray, design_effect: AnyArray
) -> AnyArray:
    """Select the Gaussian h for a result of `_trim_and_rescale`."""
    dataset = trimmed.dataset
    xp = np if is_on_host(trimmed, design_effect) else jnp
    weights, t = xp.exp(dataset.get_log_weights()), dataset.points.get_positions()[:, 0]
    y, rows = xp.asarray(trimmed.responses[0], float), None
    effective_size = 1 / (weights**2).sum() / design_effect
    if xp is np and (count := int(dataset.points.get_length())) > _MAX_FIT_ROWS:
        rows = np.linspace(0, count - 1, _MAX_FIT_ROWS).astype(np.int32)
        t, y, weights = t[rows], y[rows], weights[rows] / weights[rows].sum()

    def make_pilot(width: AnyArray, degree: int) -> RegressionEstimator:
        width = to_device(xp.clip(width, floor, 10)[None])
        return dataclasses.replace(trimmed, bandwidth=Bandwidth(width), degree=degree)

    noise_variance, theta24 = _fit_blocked_quartics(t, y, weights, design_effect)
    constant = xp.where(theta24 < 0, 3 / 8, 15 / 16) / math.sqrt(math.pi)
    cubic = make_pilot(
        (constant * noise_variance / ((abs(theta24) + _TINY) * effective_size)) ** (1 / 7), 3
    )
    queries = dataset.points if rows is None else dataset.points.select_rows(rows)
    second_derivatives = _compute_second_derivatives(
        cubic.basis, cubic.engine(cubic.make_sum(queries))
    )
    is_central = (weights > 0) & (abs(t - 0.5) <= _CENTRAL_HALF_WIDTH)
    second_derivatives = (
        xp.where(is_central, xp.asarray(second_derivatives), 0) / xp.asarray(cubic.bandwidth.h) ** 2
    )
    theta22 = (weights * second_derivatives**2).sum() + _TINY
    linear = make_pilot(
        _NOISE_CONSTANT ** (1 / 9) * (noise_variance / (theta22 * effective_size)) ** (2 / 9), 1
    )
    width = (
        _estimate_residual_variance(linear, rows, y, weights)
        / (2 * math.sqrt(math.pi) * theta22 * effective_size)
    ) ** 0.2
    return xp.clip(width, floor, 10)


def _trim_and_rescale(
    estimator: RegressionEstimator, has_ties: AnyArray
) -> tuple[RegressionEstimator, AnyArray]:
    """Sort the rows, drop 1% at each end and scale x to [0, 1]. Also return the trimmed range."""
    dataset, xp = (
        estimator.dataset,
        np if is_on_host(estimator.dataset, estimator.responses) else jnp,
    )
    x, log_weights = (
        xp.asarray(part) for part in (dataset.points.get_offsets()[0], dataset.get_log_weights())
    )
    count = (log_weights != -np.inf).sum()
    keys = xp.where(log_weights == -np.inf, np.inf, x)
    if xp is np and not has_ties:
        order = np.argsort(keys)
    else:
        # The order within tied x decides which rows are trimmed and where the blocks are cut. It
        # must follow neither the input nor y, so a low-discrepancy sequence permutes the ranks.
        order = xp.lexsort([log_weights, *xp.asarray(estimator.responses), keys])
        sequence = xp.arange(len(order), dtype=np.uint32) * _GOLDEN_RATIO_MULTIPLIER
        order = order[xp.lexsort([sequence, keys[order]])]
    order, count = xp.roll(order, -(count // 100)), count - 2 * (count // 100)
    order = order[:count] if xp is np else order
    is_kept, low = xp.arange(len(order)) < count, x[order[0]]
    length = x[order[count - 1]] - low
    points = make_points(
        xp.where(is_kept, (x[order] - low) / xp.where(length > 0, length, 1), 0)[:, None]
    )
    trimmed = WeightedDataset(points, None)
    if xp is not np or not dataset.has_equal_weights:
        weights = xp.where(is_kept, xp.exp(log_weights[order]), 0)
        trimmed = trimmed.with_log_weights(
            pad_last_axis(safe_log(weights / weights.sum()), points.size, -np.inf)
        )
    responses = to_device(pad_last_axis(xp.asarray(estimator.responses)[:, order], points.size))
    engine = Auto(_MAX_EXACT_ROWS**2) if estimator.engine == Auto() else estimator.engine
    parts = {"dataset": trimmed, "responses": responses, "kernel": estimator.kernel.to_gaussian()}
    return dataclasses.replace(estimator, engine=engine, **parts), length  # type: ignore[arg-type]


def _fit_blocked_quartics(
    t: AnyArray, y: AnyArray, weights: AnyArray, design_effect: AnyArray
) -> tuple[AnyArray, ...]:
    """Estimate σ² and the mean of m'' m'''' from blockwise quartics, selected by Mallows' Cp."""
    xp, count = get_namespace(t, y, weights), (weights > 0).sum()
    size = count / design_effect
    max_block_count = xp.clip(size // _MIN_ROWS_PER_BLOCK, 1, _MAX_BLOCKS).astype(np.int32)
    block_counts, fits = np.arange(1, _MAX_BLOCKS + 1), []
    for block_count in block_counts:
        edges = [*(k * (count // block_count) for k in range(block_count)), count]
        parts = [_fit_quartic(t, y, weights, *edges[k : k + 2]) for k in range(block_count)]
        fits.append(sum(parts))
    errors, products = xp.stack(fits).T
    variances = errors * size / xp.maximum(size - 5 * block_counts, 1) + _TINY
    cp = errors * size / variances[max_block_count - 1] - (size - 10 * block_counts)
    best = xp.argmin(xp.where(block_counts <= max_block_count, cp, np.inf))
    return variances[best], products[best]


def _fit_quartic(
    t: AnyArray, y: AnyArray, weights: AnyArray, start: AnyArray, end: AnyArray
) -> AnyArray:
    """Fit rows [start, end). Return the weighted sums of squared residuals and of m'' m''''."""
    xp = get_namespace(t, y, weights)
    low, high = t[start], t[xp.maximum(end - 1, start)]
    if xp is np:
        t, y, weights = t[start:end], y[start:end], weights[start:end]
    else:
        weights = jnp.where((jnp.arange(len(t)) >= start) & (jnp.arange(len(t)) < end), weights, 0)
    half_width = xp.where(high > low, (high - low) / 2, 1)
    z = xp.clip((t - (low + high) / 2) / half_width, -1, 1)
    # Chebyshev polynomials keep the normal equations well conditioned.
    basis = [xp.ones_like(z), z]
    for _ in range(3):
        basis.append(2 * z * basis[-1] - basis[-2])
    design = xp.stack(basis)
    gram = matmul(design * weights[None], design.T)
    ridge = (
        (100 * xp.finfo(z.dtype).eps * gram[0, 0] + _TINY) * xp.diag(xp.arange(1.0, 6) ** 2) / 25
    )
    c = xp.linalg.solve(gram + ridge, matmul(design, weights * y))
    second_derivatives = 4 * c[2] + 24 * c[3] * z + c[4] * (96 * z * z - 16)
    errors = (weights * (y - matmul(c, design)) ** 2).sum()
    return xp.stack([errors, (weights * second_derivatives).sum() * 192 * c[4] / half_width**6])


@functools.partial(jax.jit, static_argnums=0)
def _compute_second_derivatives(basis: PolynomialBasis, sums: KernelSum) -> Array:
    return fit_local_polynomial(basis, sums).evaluate((0, 0))[0]


def _estimate_residual_variance(
    estimator: RegressionEstimator, rows: AnyArray, y: AnyArray, weights: AnyArray
) -> AnyArray:
    """Compute RSS / (n - 2 tr L + tr LᵀL), where L is the smoother matrix."""
    xp, dataset = get_namespace(y, weights), estimator.dataset

    def weighted_mean(per_row: AnyArray) -> AnyArray:
        return (weights * xp.where(weights > 0, xp.asarray(per_row), 0)).sum()

    means, leverages = estimator.compute_padded_fit(rows)
    squares = weighted_mean(leverages) / math.sqrt(2)
    if dataset.points.size <= _MAX_EXACT_ROWS:
        squares = weighted_mean(
            compute_squared_smoother_weights(
                estimator, dataset.points, 2 * dataset.get_log_weights()
            )[1]
        )
    residual_dof_fraction = xp.maximum(1 - 2 * weighted_mean(leverages) + squares, 1e-3)
    return (
        weighted_mean((y - xp.where(weights > 0, xp.asarray(means), 0)) ** 2)
        / residual_dof_fraction
        + _TINY
    )
