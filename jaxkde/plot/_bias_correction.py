"""The multiplicative bias correction of Jones, Linton and Nielsen (1995), on a regular grid.

f̃(x) = f̂(x) Σᵢ wᵢ K_H(x - xᵢ) / f̂(xᵢ) has a bias of order h⁴, so it can use a wider kernel than f̂,
which removes the noise without flattening the peaks.
"""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np

from jaxkde._core.axes.bounded import BoundedAxis
from jaxkde._core.backend import to_device
from jaxkde._core.domain import Domain
from jaxkde._core.numerics import safe_log
from jaxkde._core.quantiles import compute_quantiles
from jaxkde._core.ties import merge_repeated_rows
from jaxkde._estimators.cell_representatives import compute_log_kernel_peak
from jaxkde._estimators.density import DensityEstimator
from jaxkde._estimators.kde import KDE
from jaxkde._estimators.wrapping import get_estimator
from jaxkde.plot._axes import evaluate_grid, get_weighted_rows

# A row adds 2 K(0) - (K * K)(0) to f̃ at its own position: in two columns, this multiple of K(0).
_SELF_INFLUENCE_RATIO = 1.5


class CorrectedGrid(NamedTuple):
    """f̂ and the factor f̃ / f̂ on the grid that `axes` span."""

    axes: list[np.ndarray]
    pilot: np.ndarray
    factors: np.ndarray

    @property
    def values(self) -> np.ndarray:
        return self.pilot * self.factors


def compute_widening(estimator: DensityEstimator) -> float:
    """Compute the ratio of the optimal rates of h: n^(-1/(d+8)) for f̃, and n^(-1/(d+4)) for f̂."""
    dataset, d = merge_repeated_rows(estimator.dataset)[0], estimator.schema.column_count
    weights = np.exp(np.asarray(dataset.get_log_weights(), np.float64))
    if dataset.has_groups:  # Each group holds at least one independent row.
        weights = np.bincount(np.asarray(dataset.get_groups()), weights)
    return float((weights**2).sum() ** (1 / (d + 8) - 1 / (d + 4)))


def compute_corrected_grid(model: KDE, shape: list[int], limits: np.ndarray) -> CorrectedGrid:
    """Evaluate f̃ for an untyped model, on a grid of `shape` over the (d, 2) `limits`."""
    estimator = get_estimator(model)
    axes = [np.linspace(low, high, size) for (low, high), size in zip(limits, shape, strict=True)]
    pilot = evaluate_grid(model, shape, limits)
    rows, weights = get_weighted_rows(estimator)
    # A row beyond the grid has the density at the nearest edge, or at least that of its own kernel.
    kernel_peak = np.exp(np.float64(compute_log_kernel_peak(estimator)))
    row_densities = np.maximum(_interpolate(axes, pilot, rows), weights * kernel_peak)
    ratios = weights / np.where(row_densities > 0, row_densities, 1)
    log_weights = np.full(estimator.dataset.points.size, -np.inf)
    log_weights[estimator.dataset.get_valid_indices()] = safe_log(ratios / ratios.sum())
    correction = dataclasses.replace(
        estimator,
        dataset=estimator.dataset.with_log_weights(log_weights),
        domain=_remove_boundary_gradients(estimator.domain),
    )
    factors = evaluate_grid(KDE(correction), shape, limits)
    factors *= _integrate(pilot) / _integrate(pilot * factors)
    return CorrectedGrid(axes, pilot, factors)


def compute_corrected_log_levels(model: KDE, grid: CorrectedGrid, masses: np.ndarray) -> np.ndarray:
    """Compute the equivalent of `KDE.log_level` for f̃ in two columns."""
    estimator = get_estimator(model)
    estimator = dataclasses.replace(estimator, dataset=merge_repeated_rows(estimator.dataset)[0])
    rows, weights = get_weighted_rows(estimator)
    log_loo = np.asarray(estimator.compute_padded_loo_logpdf(), np.float64)
    loo = np.exp(log_loo[estimator.dataset.get_valid_indices()])
    pilot, factors = (_interpolate(grid.axes, part, rows) for part in (grid.pilot, grid.factors))
    with np.errstate(divide="ignore", invalid="ignore"):
        remaining_fractions = np.fmin(loo / pilot, 1)
        values = loo * factors * remaining_fractions ** (_SELF_INFLUENCE_RATIO - 1)
        return np.log(compute_quantiles(values, weights, 1 - masses))


def _remove_boundary_gradients(domain: Domain) -> Domain:
    """Reflect at the bounds with a zero gradient, as the reweighted rows are nearly uniform."""
    flat = to_device(np.zeros(1))
    return Domain(
        tuple(
            dataclasses.replace(axis, log_density_gradients=(flat,) * len(axis.get_boundaries()))
            if isinstance(axis, BoundedAxis)
            else axis
            for axis in domain.axes
        )
    )


def _integrate(values: np.ndarray) -> float:
    for _ in range(values.ndim):
        values = np.trapezoid(values)
    return float(values)


def _interpolate(axes: list[np.ndarray], values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Interpolate `values` multilinearly at (n, d) `rows`, which are clipped to the grid."""
    lower_indices, fractions = [], []
    for axis, column in zip(axes, rows.T, strict=True):
        positions = np.clip((column - axis[0]) / (axis[1] - axis[0]), 0, len(axis) - 1)
        lower_indices.append(np.minimum(positions.astype(int), len(axis) - 2))
        fractions.append(positions - lower_indices[-1])
    result = np.zeros(len(rows))
    for corner in itertools.product((0, 1), repeat=len(axes)):
        term = values[
            tuple(index + step for index, step in zip(lower_indices, corner, strict=True))
        ]
        for fraction, step in zip(fractions, corner, strict=True):
            term *= fraction if step else 1 - fraction
        result += term
    return result
