"""The two-stage plug-in bandwidth matrix of Duong and Hazelton (2003), with SAMSE pilots."""

import math
from collections.abc import Callable

import numpy as np

from jaxkde._core.backend import AnyArray, get_namespace
from jaxkde._core.loops import repeat_step
from jaxkde._core.numerics import matmul, stop_gradient
from jaxkde._core.statistics import SampleStatistics, factor_correlation
from jaxkde._selection.amise import apply_floor, minimize_amise
from jaxkde.engines._functionals import (
    estimate_fourth_order_functionals,
    estimate_sixth_order_functionals,
)

# In float32, a pair of rows costs d⁴ / 4 operations.
_MAX_COLUMNS = 16
# Beyond this ratio of column scales, the symmetric root's rotation no longer changes.
_MAX_SCALE_RATIO = 1e4
_POLAR_STEPS = 12


def select_plugin_matrix(statistics: SampleStatistics, structure: str, floor: AnyArray) -> AnyArray:
    """Minimize the AMISE with estimated ψ₄, whose pilot comes from estimated ψ₆.

    The data are sphered for a full H, and scaled otherwise. The pilot of ψ₆ assumes N(0, I).
    """
    xp, d = statistics.xp, statistics.dimension
    if d > _MAX_COLUMNS:
        raise ValueError(
            f'bandwidth="plugin" supports at most {_MAX_COLUMNS} columns, but the data have {d}; '
            'use "auto"'
        )
    effective_size, weights, deviations = (
        statistics.effective_size,
        statistics.weights,
        statistics.deviations,
    )
    scales = deviations * statistics.units
    root = factor_correlation(statistics.correlation) if structure == "full" else xp.eye(d)
    relative = xp.maximum(scales / scales.max(), 1 / _MAX_SCALE_RATIO)
    # The pilots depend on the axes, so they take those of the symmetric root, as published.
    rotation = _compute_polar_factor(relative[:, None] * root) if structure == "full" else root
    sphered = matmul(matmul(rotation, xp.linalg.inv(root)) / deviations[None], statistics.values)
    pilot, fourth = estimate_curvature(sphered, weights, effective_size, effective_size)

    def curvature(covariance: AnyArray) -> AnyArray:
        rotated = matmul(rotation, matmul(covariance, rotation.T))
        return matmul(rotation.T, matmul(fourth(rotated), rotation))

    factor = minimize_amise(curvature, effective_size, pilot * scales[:, None] * root, structure)
    return apply_floor(factor, structure, floor)


def estimate_curvature(
    sphered: AnyArray,
    weights: AnyArray,
    effective_size: AnyArray,
    normal_size: AnyArray,
    min_pilot: AnyArray = 0.0,
    coarse: bool = False,
) -> tuple[AnyArray, Callable[[AnyArray], AnyArray]]:
    """Return the final pilot width, and V ↦ Σ ψ_ijkl V_kl for the data divided by that width.

    `sphered` has shape (d, n). The first pilot is optimal for `normal_size` draws from N(0, I).
    """
    xp, d = get_namespace(sphered, weights), len(sphered)
    derivatives, multiplicities = _compute_even_derivatives(d, 3)
    # For N(0, I), Σₖ ψ_(a + 2eₖ) is a multiple of Dᵃφ(0).
    normal = -(d + 6) * 2 ** (-d / 2 - 4) * derivatives
    pilot = xp.maximum(
        _compute_samse_pilot(6, d, normal_size, derivatives, multiplicities, normal), min_pilot
    )
    sixth = estimate_sixth_order_functionals(sphered / pilot, weights, coarse) / pilot ** (d + 6)
    pilot = _compute_samse_pilot(
        4, d, effective_size, *_compute_even_derivatives(d, 2), sixth * (2 * math.pi) ** (d / 2)
    )
    pilot = xp.maximum(pilot, min_pilot)
    fourth = estimate_fourth_order_functionals(sphered / pilot, weights, coarse).reshape(
        d * d, d * d
    )
    return pilot, lambda covariance: matmul(fourth, covariance.ravel()).reshape(d, d)


def _compute_even_derivatives(d: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Compute Dᵃφ(0) / φ(0) for a = 2(eᵢ + eⱼ + ...), and the number of index tuples per a."""
    axes = np.indices((d,) * count)
    # How many of the axes up to each one equal it.
    repeats = np.stack([(axes[: k + 1] == axes[k]).sum(axis=0) for k in range(count)])
    return (1.0 - 2 * repeats).prod(axis=0), math.factorial(count) / repeats.prod(axis=0)


def _compute_samse_pilot(
    order: int,
    d: int,
    effective_size: AnyArray,
    derivatives: np.ndarray,
    multiplicities: np.ndarray,
    higher_functionals: AnyArray,
) -> AnyArray:
    """Compute the g that minimizes Σₐ (Dᵃφ(0) / (n g^(d + order)) + g² Σₖ ψ_(a + 2eₖ) / 2)².

    `derivatives` and `higher_functionals` are the two numerators divided by φ(0).
    """
    xp = get_namespace(effective_size, higher_functionals)
    unit = stop_gradient(abs(higher_functionals).max())
    higher_functionals = higher_functionals / unit
    first = float(2 * (order + d) * (derivatives**2 / multiplicities).sum())
    second = (order + d - 2) * (derivatives * higher_functionals / multiplicities).sum()
    third = (higher_functionals**2 / multiplicities).sum()
    ratio = unit * (xp.sqrt(second**2 + 4 * first * third) - second) / (2 * first)
    return (effective_size * ratio) ** (-1 / (order + d + 2))


def _compute_polar_factor(matrix: AnyArray) -> AnyArray:
    """Compute Q in matrix = symmetric · Q by Newton's iteration: an SVD has no gradient at I."""
    xp = get_namespace(matrix)

    def newton_step(current: AnyArray) -> AnyArray:
        inverse = xp.linalg.inv(current).T
        scaling = stop_gradient(xp.sqrt(abs(inverse).max() / abs(current).max()))
        return (current * scaling + inverse / scaling) / 2

    return repeat_step(xp, newton_step, matrix, _POLAR_STEPS)
