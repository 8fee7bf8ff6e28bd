"""The binned mass near the bounds of a large sample, which determines the estimate's area."""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._core.axes.bounded import BoundedAxis
from jaxkde._core.axes.unbounded import SplitCoordinate
from jaxkde._core.backend import pad_last_axis, pytree, static_field
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.domain import Domain
from jaxkde._core.kernels import gaussian
from jaxkde._core.multivariate_kernels import MultivariateKernel

# Cells per column, by the number of bounded columns.
_CELL_COUNTS = {1: 512, 2: 192, 3: 64}


@pytree
class BoundaryMass:
    """Each cell's fraction of the total weight, and its centroid's distance inside each bound."""

    masses: Array
    # One array of shape (boundaries, cells) for each of the bounded `columns`.
    distances: tuple[Array, ...]
    boundaries: tuple[Array, ...]
    columns: tuple[int, ...] = static_field()

    @classmethod
    def from_dataset(
        cls, dataset: WeightedDataset, domain: Domain, radii: np.ndarray, total_weight: float
    ) -> Self:
        """Bin a dataset that includes the ghost points within `radii` of the boundaries.

        `total_weight` excludes the ghost points, and is relative to the largest weight.
        """
        points, axes = jax.device_get((dataset.points, domain.axes))
        rows, columns = slice(int(points.get_length())), tuple(domain.get_columns(BoundedAxis))
        cell_count, distances = _CELL_COUNTS[len(columns)], []
        cells, weights = 0, None
        if not dataset.has_equal_weights:
            weights = np.exp(dataset.get_log_weights()[rows] - dataset.get_max_log_weight())
        for k, axis in enumerate(axes):
            coordinate, radius = (
                SplitCoordinate(points.high[k, rows], points.low[k, rows]),
                float(radii[k]),
            )
            signed_distances = [
                inward_sign * coordinate.subtract(boundary)
                for boundary, inward_sign in axis.get_boundaries()
            ]
            if k not in columns:  # On a periodic axis, count only the points in the base period.
                for distance in signed_distances:
                    weights = (distance >= 0) * (1.0 if weights is None else weights)
                continue
            distances.append(
                [np.fmin(np.fmax(distance, -radius), radius) for distance in signed_distances]
            )
            position = (
                distances[-1][0]
                if len(signed_distances) == 1
                else (distances[-1][0] - distances[-1][1]) / 2
            )
            cell = np.minimum(
                (position * (cell_count / 2 / radius) + cell_count / 2).astype(np.intp),
                cell_count - 1,
            )
            cells = cells * cell_count + cell
        masses = np.bincount(cells, weights).astype(float)
        occupied_cells = np.flatnonzero(masses)
        size = max(cell_count, 1 << (len(occupied_cells) - 1).bit_length())

        def compute_centroids(distance: np.ndarray) -> np.ndarray:
            sums = np.bincount(cells, distance if weights is None else distance * weights)
            return pad_last_axis(sums[occupied_cells] / masses[occupied_cells], size)

        stacked = tuple(
            np.stack([compute_centroids(distance) for distance in column_distances])
            for column_distances in distances
        )
        boundaries = tuple(
            np.array([boundary.to_float() for boundary, _ in axes[k].get_boundaries()])
            for k in columns
        )
        return cls(
            pad_last_axis(masses[occupied_cells] / total_weight, size),
            stacked,  # type: ignore[arg-type]
            boundaries,  # type: ignore[arg-type]
            columns,
        )

    def compute_area(self, kernel: MultivariateKernel, widths: Array) -> Array:
        """Return the integral of the density estimate within the bounds."""
        fractions = [
            1 - kernel.column_kernels[k].cdf(-distances / widths[k]).sum(axis=0)
            for k, distances in zip(self.columns, self.distances, strict=True)
        ]
        return math.prod(fractions, start=self.masses).sum()

    def compute_self_term_factor(
        self, kernel: MultivariateKernel, widths: Array, positions: list[Array]
    ) -> Array:
        """Return the factor by which a row's ghost points increase its self term at `positions`."""
        factors = []
        for k, boundaries in zip(self.columns, self.boundaries, strict=True):
            profile = kernel.column_kernels[k].profile
            ghost_terms = sum(
                profile((2 * (positions[k] - boundary) / widths[k]) ** 2) for boundary in boundaries
            )
            factors.append(1 + ghost_terms / profile(jnp.zeros(())))
        return math.prod(factors)  # type: ignore[return-value]

    def compute_overlap_correction(self, h: Array) -> Array:
        """Return ∫ f̂² within the bounds minus its sum over pairs with an original row (d = 1)."""
        overlap_width, correction = math.sqrt(2) * h, jnp.zeros(())
        for distance in self.distances[0]:
            first, second = distance[:, None] / overlap_width, distance[None] / overlap_width
            terms = gaussian(first - second) * ((first < 0) - gaussian.cdf(-first - second))
            correction += (self.masses[:, None] * terms * self.masses[None]).sum() / overlap_width
        return correction
