"""Estimate the log-density gradient at each bound, which positions the ghost points."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from jaxkde._core.axes.bounded import BoundedAxis
from jaxkde._core.axes.unbounded import SplitCoordinate, UnboundedAxis
from jaxkde._core.backend import AnyArray, get_namespace, is_on_host, to_device, to_namespace
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.domain import Domain
from jaxkde._core.numerics import matmul
from jaxkde._core.quantiles import compute_quantiles

# The interdecile range of the standard normal distribution.
_NORMAL_INTERDECILE_RANGE = 2.5631
# Under the window (1 - u²)² on [0, 1], a flat density gives u this mean and variance, and the
# mean's sampling variance is the last number times Σw².
_MEAN, _VARIANCE, _SAMPLING_VARIANCE = 5 / 16, 1 / 7 - (5 / 16) ** 2, 0.0348
_MAX_STANDARD_SCORE = 6.0


def fit_boundary_gradients(dataset: WeightedDataset, domain: Domain) -> Domain:
    """Fit each boundary's gradient to the nearest fraction 3 n^(-1/5) of the rows.

    The fit is independent of the bandwidth. Along a boundary the gradient is linear in the other
    columns, as it is for a normal density.
    """
    xp = np if is_on_host(dataset, domain) else jnp
    points, axes = to_namespace(xp, (dataset.points, domain.axes))
    weights = None if dataset.has_equal_weights and xp is np else xp.exp(dataset.get_log_weights())
    # Without weights, only padding follows the valid rows.
    rows = slice(int(points.get_length()) if weights is None else None)
    valid_mask = xp.arange(points.size) < rows.stop if weights is None else weights > 0
    high = points.high if weights is None else xp.where(valid_mask[None], points.high, 0)
    effective_size = rows.stop if weights is None else 1 / (weights * weights).sum()
    window_fraction = xp.minimum(3 * effective_size**-0.2, 0.7)
    nonperiodic_columns = [
        k for k, axis in enumerate(axes) if type(axis) in (UnboundedAxis, BoundedAxis)
    ]

    fitted = list(domain.axes)
    for k in domain.get_columns(BoundedAxis):
        covariates = _standardize_columns(
            high, rows, weights, [j for j in nonperiodic_columns if j != k]
        )
        coordinates = SplitCoordinate(
            high[k], 0 if points.low is None else xp.where(valid_mask, points.low[k], 0)
        )
        fits = []
        for distances in axes[k].compute_boundary_distances(coordinates):
            window = compute_quantiles(distances[rows], weights, window_fraction[None])[0]
            fits.append(_fit_gradient(distances, window, valid_mask, weights, covariates))
        gradients, errors = (tuple(map(to_device, part)) for part in zip(*fits, strict=True))
        fitted[k] = dataclasses.replace(
            fitted[k], log_density_gradients=gradients, gradient_errors=errors
        )  # type: ignore[call-arg]
    return Domain(tuple(fitted))


def _standardize_columns(
    high: AnyArray, rows: slice, weights: AnyArray | None, columns: list[int]
) -> AnyArray:
    """Compute clipped robust z-scores of `columns`, of shape (len(columns), n)."""
    if not columns:
        return high[:0]
    xp, scores = get_namespace(high, weights), []
    for column in high[np.array(columns)]:
        lower, upper = compute_quantiles(column[rows], weights, np.array([0.1, 0.9])).astype(
            high.dtype
        )
        deviation = xp.where(upper > lower, (upper - lower) / _NORMAL_INTERDECILE_RANGE, np.inf)
        scores.append((column - (lower + upper) / 2) / deviation)
    return xp.clip(xp.stack(scores), -_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)


def _fit_gradient(
    distances: AnyArray,
    window: AnyArray,
    valid_mask: AnyArray,
    weights: AnyArray,
    covariates: AnyArray,
) -> tuple[AnyArray, AnyArray]:
    """Fit the gradient per row and its standard error. Insignificant effects shrink to zero."""
    xp = get_namespace(distances, window)
    inverse_window = xp.where(window > 0, 1 / xp.where(window > 0, window, 1), 0)
    window_rows = (
        np.flatnonzero((distances < float(window)) & valid_mask) if xp is np else slice(None)
    )
    u = xp.clip(distances[window_rows] * inverse_window, 0, 1)
    window_weights = (1 - u * u) ** 2 * (1 if weights is None else weights[window_rows])
    is_empty = ~(window_weights.sum() > 0)
    window_weights = window_weights / xp.where(is_empty, 1, window_weights.sum())
    noise_variance = (
        _SAMPLING_VARIANCE / _VARIANCE**2 * ((window_weights * window_weights).sum() + is_empty)
    )

    def shrink(effects: AnyArray, square: AnyArray, count: int) -> AnyArray:
        return effects * square / (square + count * noise_variance) * inverse_window

    intercept = (window_weights * (u - _MEAN)).sum() / _VARIANCE
    gradients = shrink(intercept, intercept**2, 1)[None]
    if count := len(covariates):
        center = (covariates[:, window_rows] * window_weights[None]).sum(axis=1)
        centered = covariates[:, window_rows] - center[:, None]
        weighted = centered * window_weights[None]
        moments = matmul(weighted, u) / _VARIANCE
        coefficients = xp.linalg.solve(matmul(weighted, centered.T) + 1e-4 * xp.eye(count), moments)
        coefficients = shrink(coefficients, (coefficients * moments).sum(), count)
        gradients = (covariates * coefficients.astype(covariates.dtype)[:, None]).sum(axis=0) + (
            gradients - (coefficients * center).sum()
        ).astype(covariates.dtype)
    return gradients, xp.sqrt(noise_variance * (1 + count)) * inverse_window
