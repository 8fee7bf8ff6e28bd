"""A sample that is binned once, so that the cost of leave-one-out sums is independent of n."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkde._core.axes.bounded import BoundedAxis
from jaxkde._core.backend import device_put, pad_last_axis, pytree, static_field
from jaxkde._core.bandwidth import Bandwidth, compute_relative_widths
from jaxkde._core.boundary import find_ghost_points
from jaxkde._core.compilation import jit_with_cpu_options
from jaxkde._core.multivariate_kernels import MultivariateKernel
from jaxkde._core.numerics import matmul
from jaxkde._core.polynomials import PolynomialBasis
from jaxkde.engines._base import KernelSum, Sum
from jaxkde.engines._binning import BinningGrid
from jaxkde.engines._boundary_mass import BoundaryMass
from jaxkde.engines._convolution import (
    BinningConfig,
    bin_sources,
    compute_source_masses,
    convolve_terms,
    get_binning_config,
    get_min_kernel_std,
)
from jaxkde.engines._grid_planner import GridPlanner
from jaxkde.engines._grid_sum import MAX_GRID_COUNT
from jaxkde.engines._pair_list import PairList

# A row is dense, and evaluated on the grid, if its neighbours' sum is this many times its own term:
# for (equal, unequal) weights. Below that, subtracting its own term causes cancellation.
_MIN_NEIGHBOUR_RATIOS = (3.0, 12.0)
# A dense row's sum must also be at least this fraction of the largest sum.
_MIN_RELATIVE_SUM = 1e-7
# Quadratic binning. Linear binning shifts the optimum by 1% if most rows share a cell, as with
# heavy tails.
_BINNING_ORDER = 3


@pytree
class _Patch:
    """One grid, with the binned sources and the moments of the dense rows that it covers."""

    grid: BinningGrid
    # FFTs of the binned weights and weighted values of all sources.
    spectra: Array
    # Binned w vᵏ and w² vᵏ of the dense rows, for k = 0, 1, 2 (only k = 0 without values).
    moments: Array
    squared_moments: Array
    mean_weights: Array


class NodeSums(NamedTuple):
    """Sums at the grid nodes, including self terms, and the moments of the rows binned there."""

    sums: Array
    # The self term of a typical row at each node in `sums[0]`, and that row's weight.
    self_terms: Array
    mean_weights: Array
    moments: Array
    squared_moments: Array

    @property
    def mass(self) -> Array:
        """The kernel sum `sums[0]`, clipped from below at the FFT's rounding error."""
        return jnp.maximum(self.sums[0], 1e-13 * lax.stop_gradient(self.sums[0]).max() + 1e-100)


@pytree
class BinnedSample:
    """Dense rows binned on grids, and sparse rows with neighbour lists.

    Valid for bandwidths close to the one used for binning. Weights are relative to the largest,
    and sums are of weight × profile.
    """

    bandwidth: Bandwidth
    kernel: MultivariateKernel = static_field()
    patches: tuple[_Patch, ...]
    pairs: PairList
    # Converts `pairs.differences` to data units.
    pair_scale: Array
    sparse_log_weights: Array
    sparse_values: Array
    total_weight: Array
    # Σw², of weights that sum to 1.
    squared_weight: Array
    basis: PolynomialBasis | None = static_field()
    boundary_mass: BoundaryMass | None

    def compute_area(self) -> Any:
        """Return the integral of the density estimate within its bounds."""
        return (
            1.0
            if self.boundary_mass is None
            else self.boundary_mass.compute_area(self.kernel, self.bandwidth.factor)
        )

    def sum_pairs(self, loo: bool) -> Array:
        """Compute Σᵢ aᵢ Σⱼ wⱼ profile over j ≠ i, with Σw = 1; aᵢ = wᵢ / (1 - wᵢ) if `loo`, else
        wᵢ.
        """
        weights, total = jnp.exp(self.sparse_log_weights), self.total_weight
        remaining_weight = jnp.maximum(total - weights, 1e-300) if loo else total
        result = (weights / remaining_weight * self.sum_at_sparse_rows().value[:, 0]).sum()
        for nodes in self.sum_at_nodes():
            peak = nodes.self_terms / nodes.mean_weights
            remaining_weight = jnp.maximum(total - nodes.mean_weights, total / 2) if loo else total
            result += (
                (nodes.moments[0] * nodes.sums[0] - peak * nodes.squared_moments[0])
                / remaining_weight
            ).sum()
        return result / total

    def sum_at_sparse_rows(self) -> KernelSum:
        """Compute the leave-one-out sums at the sparse rows."""
        whitening = matmul(self.bandwidth.inverse(), self.pair_scale)
        return self.pairs.sum(self.kernel, whitening, self.basis)

    def sum_at_nodes(self) -> list[NodeSums]:
        """Compute the sums at the nodes of each grid."""
        whitening = self.bandwidth.inverse()
        peak = self.kernel.profile([jnp.zeros((), whitening.dtype)] * len(whitening))

        def get_self_profile(grid: BinningGrid) -> Array:
            if self.boundary_mass is None:
                return peak
            return peak * self.boundary_mass.compute_self_term_factor(
                self.kernel, self.bandwidth.factor, grid.get_node_positions()
            )

        return [
            NodeSums(
                _convolve_spectra(self.kernel, patch.grid, patch.spectra, whitening, self.basis),
                get_self_profile(patch.grid) * patch.mean_weights,
                patch.mean_weights,
                patch.moments,
                patch.squared_moments,
            )
            for patch in self.patches
        ]


def _convolve_spectra(
    kernel: MultivariateKernel,
    grid: BinningGrid,
    spectra: Array,
    whitening: Array,
    basis: PolynomialBasis | None = None,
) -> Array:
    """Convolve binned masses, given as `spectra`, with the kernel or with each term of `basis`."""
    if basis is not None:
        kernel_values = grid.sample_kernel(kernel, whitening)
        return convolve_terms(
            basis.list_terms(len(spectra) - 1), grid, spectra, kernel_values, whitening
        )
    steps = matmul(whitening, grid.basis)
    if kernel.is_gaussian:
        frequency_basis, axes = (
            2 * math.pi * jnp.linalg.inv(steps).T,
            grid.get_frequencies(),
        )
        response = kernel.profile(
            [sum(row[j] * a for j, a in enumerate(axes)) for row in frequency_basis]  # type: ignore[misc]
        )
    else:
        kernel_values = grid.sample_kernel(kernel, whitening)
        response = grid.rfft(kernel_values).real / kernel_values.sum()
    # Normalize to the exact area: the discretization error of a sampled kernel's area exceeds the
    # variation of a large sample's criterion.
    area = math.exp(kernel.log_area) / abs(jnp.linalg.det(steps))
    return grid.irfft(spectra * (area * response)[None])


class SampleBinner:
    """Bins a concrete sum at any bandwidth, reusing the tree and ghost points while valid."""

    def __init__(self, problem: Sum, factor: np.ndarray) -> None:
        self.problem = dataclasses.replace(problem, bandwidth=Bandwidth(factor))  # type: ignore[arg-type]
        # `row_planner` covers the rows only, and `planner` covers the rows and their ghost points.
        self.row_planner = self.planner = GridPlanner(self.problem)
        self.ghost_radii, self.boundary_mass = np.zeros(len(factor)), None

    def bin_sample(self, factor: np.ndarray, max_ratio: float) -> BinnedSample:
        """Bin for bandwidths from about H to `max_ratio` × H. Requires `use_eager_float64`."""
        kernel, d = self.problem.kernel, len(factor)
        cells_per_std = ((16, 3, 2.4) if kernel.is_gaussian else (96, 7, 4))[d - 1]
        cutoff_radius = 6.0 if kernel.is_gaussian else get_binning_config(kernel).cutoff_radius
        if self.problem.domain.axes:
            required_radii = cutoff_radius * max_ratio * factor
            if (
                (required_radii > self.ghost_radii) | (required_radii < self.ghost_radii / 2)
            ).any():
                self._update_ghost_points(factor, 1.2 * required_radii)
        width_ratios = compute_relative_widths(self.planner.scale, factor)
        if width_ratios.max() > 1.5 * width_ratios.min():
            self.planner = self.planner.with_bandwidth(factor)
        config = BinningConfig(
            get_min_kernel_std(kernel) / cells_per_std, cutoff_radius * max_ratio
        )
        return _bin_sample(
            self.planner, self.row_planner, self.boundary_mass, config, factor, max_ratio
        )

    def _update_ghost_points(self, factor: np.ndarray, radii: np.ndarray) -> None:
        """Rebuild the planner and the boundary mass with the ghost points within `radii`."""
        problem, self.ghost_radii = self.problem, radii
        ghost_points = find_ghost_points(problem.dataset, problem.domain, radii)
        unbounded_problem = dataclasses.replace(
            problem.with_ghost_points(ghost_points),
            bandwidth=Bandwidth(factor),  # type: ignore[arg-type]
        )
        self.planner = GridPlanner(unbounded_problem, ghost_points.rows)
        if problem.domain.get_columns(BoundedAxis):
            self.boundary_mass = BoundaryMass.from_dataset(
                unbounded_problem.dataset, problem.domain, radii, self.row_planner.total_weight
            )  # type: ignore[assignment]


def _bin_sample(
    planner: GridPlanner,
    row_planner: GridPlanner,
    boundary_mass: BoundaryMass | None,
    config: BinningConfig,
    factor: np.ndarray,
    max_ratio: float,
) -> BinnedSample:
    """Build a `BinnedSample`. `factor` must be about proportional to the planner's bandwidth."""
    rescaled_planner = planner.with_bandwidth(factor)
    problem, kernel = rescaled_planner.problem, rescaled_planner.problem.kernel
    patches: list[_Patch] = []
    sparse_indices = []
    pending_mask, pending_indices = (
        pad_last_axis(row_planner.log_weights != -np.inf, planner.points.size),
        row_planner.valid_indices,
    )
    while len(patches) < MAX_GRID_COUNT and len(pending_indices) > (16 if patches else 0):
        grid = rescaled_planner.choose_grid(config, pending_indices, is_reused=True)
        if grid is None:
            break
        patch, inside, sparse_mask = _make_patch(
            config, problem, grid, rescaled_planner.whitening, pending_mask
        )
        patches.append(patch)
        sparse_indices.append(np.flatnonzero(np.asarray(sparse_mask)))
        pending_mask = pending_mask & ~np.asarray(inside)
        pending_indices = np.flatnonzero(pending_mask)

    rows = np.concatenate([pending_indices, *sparse_indices])
    pairs = _find_neighbours(planner, rescaled_planner, rows, max_ratio).pad()
    values = (
        np.zeros((0, len(rows))) if problem.values is None else np.asarray(problem.values)[:, rows]
    )
    return device_put(
        BinnedSample(
            problem.bandwidth,
            kernel,
            tuple(patches),
            pairs,
            planner.scale,
            pad_last_axis(planner.log_weights[rows], pairs.query_count, -np.inf),
            pad_last_axis(values.astype(np.float64), pairs.query_count),
            row_planner.total_weight,  # type: ignore[arg-type]
            row_planner.squared_weight,  # type: ignore[arg-type]
            problem.basis,
            boundary_mass,
        )
    )


def _find_neighbours(
    planner: GridPlanner, rescaled_planner: GridPlanner, rows: np.ndarray, max_ratio: float
) -> PairList:
    """Build the neighbour lists of the sparse `rows` from the planner's tree."""
    d = len(planner.scale)
    if not len(rows):
        values = np.zeros((0 if planner.problem.values is None else len(planner.problem.values), 0))
        return PairList(np.zeros(0, np.int32), np.zeros((d, 0)), np.zeros(0), values, 0)
    # The tree uses the planner's whitened units, in which this bandwidth is an ellipsoid.
    semi_axes = np.linalg.svd(planner.whitening @ rescaled_planner.scale, compute_uv=False)
    coordinates, self_indices = planner.whiten(planner.points, rows), planner.get_self_indices(rows)
    batches = planner.tree.find_pairs(
        planner.problem.kernel,
        coordinates,
        self_indices,
        max_ratio * semi_axes[0],
        semi_axes[0] / semi_axes[-1],
    )
    return PairList.concatenate(list(batches))


@jit_with_cpu_options
def _make_patch(
    config: BinningConfig, problem: Sum, grid: BinningGrid, whitening: Array, pending_mask: Array
) -> tuple[_Patch, Array, Array]:
    """Return a patch, and the masks of the pending rows inside it: all, and the sparse ones."""
    kernel, points = problem.kernel, problem.dataset.points
    masses = compute_source_masses(problem, grid.centre.dtype)
    spectra = grid.rfft(bin_sources(problem, grid, masses, _BINNING_ORDER))
    sums = _convolve_spectra(kernel, grid, spectra[:1], whitening)[0]

    coordinates, weights = grid.to_cell_coordinates(points.high, points.low), masses[0]
    inside = pending_mask & grid.contains(coordinates, config.cutoff_radius / config.spacing + 2)
    peak = kernel.profile([jnp.zeros((), sums.dtype)] * len(coordinates))
    min_sum = jnp.maximum(
        (1 + _MIN_NEIGHBOUR_RATIOS[not problem.dataset.has_equal_weights]) * peak * weights,
        _MIN_RELATIVE_SUM * sums.max(),
    )
    dense_mask = inside & (grid.interpolate(sums, coordinates, 2) >= min_sum)

    if problem.values is not None:
        masses = jnp.concatenate([masses, masses[1:] * jnp.where(weights == 0, 0, problem.values)])
    masses = jnp.where(dense_mask[None], masses, 0)
    moments = squared = grid.bin_points(points, list(masses), _BINNING_ORDER)
    mean_weights = jnp.ones((), sums.dtype)
    if not problem.dataset.has_equal_weights:
        squared = grid.bin_points(points, list(masses * weights[None]), _BINNING_ORDER)
        # Σw³ / Σw² makes the leave-one-out correction accurate to second order in the row's weight.
        # The cubic B-spline has no negative weights, and its stencil covers the quadratic one.
        sum_w2, sum_w3 = grid.bin_points(points, [masses[0] * weights, masses[0] * weights**2], 4)
        mean_weights = jnp.where(sum_w3 > 0, sum_w3 / sum_w2, 1e-200)
    return _Patch(grid, spectra, moments, squared, mean_weights), inside, inside & ~dense_mask
