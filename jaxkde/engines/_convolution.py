"""A kernel sum by binning and FFT, with a bound on its error at every query."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkde._core.axes.categorical import CategoricalAxis
from jaxkde._core.multivariate_kernels import MultivariateKernel, ProductKernel
from jaxkde._core.polynomials import LocalFit, Monomial, PolynomialBasis, evaluate_monomial
from jaxkde.engines._base import Sum
from jaxkde.engines._binning import BinningGrid

MAX_DIMENSION = 3
# The documented tolerance is 1e-3. The remainder covers float32 rounding and the error of the bound
# itself.
TOLERANCE = 8e-4
# Below this, a local polynomial fit amplifies the binning error too much.
_MIN_CONDITIONING = 0.03


@dataclasses.dataclass(frozen=True)
class BinningConfig:
    """Binning parameters. Lengths are in bandwidths, and orders are stencil sizes per axis."""

    spacing: float
    # The kernel is treated as zero beyond this radius, so a grid needs a margin of this size.
    cutoff_radius: float
    binning_order: int = 4
    interpolation_order: int = 4


def supports_binning(problem: Sum) -> bool:
    """Return whether `problem` is a convolution with a kernel that a grid can represent."""
    kernel, d = problem.kernel, problem.dataset.points.dimension
    extras = problem.labels, problem.log_widths, problem.centres
    is_convolution = all(extra is None for extra in extras) and problem.operation == "density"
    is_convolution &= not problem.domain.get_columns(CategoricalAxis)
    # Along an axis-aligned discontinuity, the binning errors of all cells have the same sign.
    has_aligned_discontinuity = (
        isinstance(kernel, ProductKernel) and d > 1 and not kernel.continuous
    )
    return (
        is_convolution
        and d <= MAX_DIMENSION
        and not has_aligned_discontinuity
        and _get_cutoff_radius(kernel) < 100
    )


def get_binning_config(
    kernel: MultivariateKernel, coarse: bool = False, wide: bool = False
) -> BinningConfig:
    """Return the cheapest configuration that usually meets `TOLERANCE`.

    The tolerance is relative to the peak if `coarse`, else to each sum. `wide` selects fewer
    nodes at the cost of slower binning, for a grid that covers a large range.
    """
    d, cutoff_radius = len(kernel.column_kernels), _get_cutoff_radius(kernel)
    if kernel.is_gaussian and d == 1:
        return BinningConfig(1 / 48, cutoff_radius, 2, 4)
    if kernel.is_gaussian and coarse:
        return (
            BinningConfig(1 / 5, 6.0, 2, 4)
            if d == 2 and not wide
            else BinningConfig(1 / 1.8, 6.0, 4, 4)
        )
    if kernel.is_gaussian:
        return BinningConfig(1 / 3.3, cutoff_radius, 4, 4)
    cells_per_std = (128, 18, 7) if kernel.continuous else (2400, 90, 24)
    return BinningConfig(get_min_kernel_std(kernel) / cells_per_std[d - 1], cutoff_radius, 2, 3)


def get_min_kernel_std(kernel: MultivariateKernel) -> float:
    """Return the smallest standard deviation among the column kernels."""
    return math.sqrt(min(column.variance for column in kernel.column_kernels))


def _get_cutoff_radius(kernel: MultivariateKernel) -> float:
    return max(column.cutoff_radius for column in kernel.column_kernels)


class BinnedSum(NamedTuple):
    """Sums of relative weight × profile, of shape (m, terms), and an error bound for column 0."""

    total: Array
    error: Array


def compute_source_masses(problem: Sum, dtype: np.dtype) -> Array:
    """Stack the weights, relative to the largest, and their products with each row of values."""
    weights = problem.dataset.get_relative_weights(dtype)[None]
    if problem.values is None:
        return weights
    return jnp.concatenate([weights, weights * jnp.where(weights == 0, 0, problem.values)])


def bin_sources(problem: Sum, grid: BinningGrid, masses: Array, order: int) -> Array:
    weights = None if problem.dataset.has_equal_weights else masses[0]
    return grid.bin_points(problem.dataset.points, [weights, *masses[1:]], order)


def convolve(config: BinningConfig, problem: Sum, grid: BinningGrid, whitening: Array) -> BinnedSum:
    """Compute `problem` on `grid`. The error is infinite in the grid's margin and outside it."""
    kernel, points, dtype = problem.kernel, problem.dataset.points, grid.centre.dtype
    masses = compute_source_masses(problem, dtype)
    binned = bin_sources(problem, grid, masses, config.binning_order)
    kernel_values = grid.sample_kernel(kernel, whitening)
    spectra = grid.rfft(binned)
    if kernel.is_gaussian:  # For other kernels, deconvolution causes ringing at the support's edge.
        spectra *= grid.get_deconvolution_filter(config.binning_order + config.interpolation_order)[
            None
        ]
    fields = convolve_terms(problem.terms, grid, spectra, kernel_values, whitening)

    error = _bound_error(
        config, problem, grid, *lax.stop_gradient((binned[0], kernel_values, fields[0]))
    )
    squared_cutoff = jnp.full((), config.cutoff_radius * 1.0001, dtype) ** 2
    error += jnp.exp(-problem.dataset.get_max_log_weight()) * _get_max_profile(
        kernel, squared_cutoff
    )

    targets = points if problem.queries is None else problem.queries.with_origin(points.origin)
    coordinates = grid.to_cell_coordinates(targets.high, targets.low)
    total = jnp.stack(
        [grid.interpolate(field, coordinates, config.interpolation_order) for field in fields],
        axis=1,
    )
    if problem.queries is None:
        self_terms = [masses[row] * (not monomial) for monomial, row in problem.terms]
        total -= jnp.stack(self_terms, axis=1) * kernel_values.reshape(-1)[0]
    errors = grid.interpolate(error, coordinates, 2)
    if problem.basis is not None:
        errors += jnp.where(is_well_conditioned(problem.basis, total.T), 0, abs(total[:, 0]))
    spacings = abs(jnp.diag(jnp.matmul(whitening, grid.basis, precision="highest")))
    inside = grid.contains(
        coordinates, config.cutoff_radius / spacings + config.interpolation_order // 2 + 1
    )
    return BinnedSum(total, lax.stop_gradient(jnp.where(inside, errors, jnp.inf)))


def convolve_terms(
    terms: list[tuple[Monomial, int]],
    grid: BinningGrid,
    spectra: Array,
    kernel_values: Array,
    whitening: Array,
) -> Array:
    """Convolve each term's row of binned masses with the kernel times the term's monomial."""
    offsets = grid.compute_node_offsets(whitening)
    responses = {
        monomial: grid.rfft(evaluate_monomial(monomial, offsets, kernel_values))
        for monomial in dict(terms)
    }
    return grid.irfft(jnp.stack([spectra[row] * responses[monomial] for monomial, row in terms]))


def is_well_conditioned(basis: PolynomialBasis, totals: Array) -> Array:
    """Return whether the local polynomial fit at each query does not amplify binning errors."""
    return (
        LocalFit.from_moments(basis, lax.stop_gradient(totals), None).conditioning
        > _MIN_CONDITIONING
    )


def _get_max_profile(kernel: MultivariateKernel, squared_radius: Array) -> Array:
    """Return the largest profile of any column kernel at `squared_radius`."""
    return jnp.stack(
        [column.profile(squared_radius) for column in set(kernel.column_kernels)]
    ).max()


def _bound_error(
    config: BinningConfig,
    problem: Sum,
    grid: BinningGrid,
    binned: Array,
    kernel_values: Array,
    field: Array,
) -> Array:
    """Bound the error at each node from finite differences on the grid.

    The interpolation error scales with the differences of `field`. The binning error scales with
    those of the kernel; it is independent between cells, but fully correlated within a cell, as
    for tied rows.
    """
    kernel = problem.kernel
    if kernel.is_gaussian:
        interpolation_factor, order = 1 / 400, 4
        binning_factor = {2: 1 / 6, 4: 1 / 200}[config.binning_order]
    else:
        order = 2
        interpolation_factor, binning_factor = (0.3, 0.5) if kernel.continuous else (0.5, 1.2)
    axes = range(field.ndim)
    if kernel.is_gaussian and problem.is_tolerance_relative_to_peak:
        # A multiple of the Gaussian approximates its squared differences, which saves 3 FFTs.
        roughness_factor = (
            0.55
            * field.ndim
            * ((config.binning_order - 1) * config.spacing**config.binning_order) ** 2
        )
        variance = roughness_factor * binned.max() * field
    else:
        roughness = sum(
            _compute_finite_difference(kernel_values, axis, config.binning_order) ** 2
            for axis in axes
        )
        variance = grid.irfft(grid.rfft(binned**2) * grid.rfft(roughness).real)  # type: ignore[arg-type]
    curvature = sum(abs(_compute_finite_difference(field, axis, order)) for axis in axes)
    rounding_error = 4 * jnp.finfo(field.dtype).eps * field.max()
    return (
        interpolation_factor * curvature + binning_factor * jnp.sqrt(abs(variance)) + rounding_error
    )


def _compute_finite_difference(field: Array, axis: int, order: int) -> Array:
    """Compute the periodic central finite difference of the given order along `axis`."""
    terms = [
        (-1) ** k * math.comb(order, k) * jnp.roll(field, k - order // 2, axis)
        for k in range(order + 1)
    ]
    return sum(terms[1:], terms[0])
