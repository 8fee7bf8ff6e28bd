"""The kernel between queries and sources in a domain."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxkde._core.axes.categorical import CategoricalAxis
from jaxkde._core.axes.unbounded import SplitCoordinate, divide_scaled
from jaxkde._core.backend import (
    pytree,
)
from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.bivariate_normal import compute_bivariate_normal_cdf
from jaxkde._core.domain import Domain
from jaxkde._core.multivariate_kernels import MultivariateKernel
from jaxkde._core.numerics import sum_arrays


@pytree
class PairwiseKernel:
    """The scaled kernel between query and source coordinates, which broadcast together."""

    domain: Domain
    bandwidth: Bandwidth
    # The log of each source's adaptive bandwidth factor λ, or None for a fixed bandwidth.
    log_widths: Array | None

    def get_width(self, column: int) -> Array:
        """Return λ h for `column`. Categorical columns are not scaled by λ."""
        h = self.bandwidth.h[column]
        is_fixed = self.log_widths is None or isinstance(
            self.domain.get_axis(column), CategoricalAxis
        )
        return h if is_fixed else h * jnp.exp(self.log_widths)  # type: ignore[arg-type]

    def compute_offsets(
        self, queries: list[SplitCoordinate], sources: list[SplitCoordinate]
    ) -> list[Array]:
        """Compute u = (λ H)⁻¹ (query - source), as one array per column."""
        scaled = [
            divide_scaled(self.domain.get_axis(k).compute_difference(*pair), self.get_width(k))
            for k, pair in enumerate(zip(queries, sources, strict=True))
        ]
        if self.bandwidth.is_diagonal:
            return scaled
        decorrelation = jnp.linalg.inv(
            divide_scaled(self.bandwidth.factor, self.bandwidth.h[:, None])
        )
        return [
            sum_arrays([row[j] * offset for j, offset in enumerate(scaled)])
            for row in decorrelation
        ]

    def log_kernel(
        self,
        kernel: MultivariateKernel,
        queries: list[SplitCoordinate],
        sources: list[SplitCoordinate],
    ) -> Array:
        """Compute the log of each source's normalised kernel at each query."""
        if self.domain.axes:
            return sum_arrays(self.list_log_kernels(kernel, queries, sources))
        log_volume = self.bandwidth.log_volume() + kernel.log_area
        log_volume += 0 if self.log_widths is None else len(queries) * self.log_widths
        return kernel.log_profile(self.compute_offsets(queries, sources)) - log_volume

    def list_log_kernels(
        self,
        kernel: MultivariateKernel,
        queries: list[SplitCoordinate],
        sources: list[SplitCoordinate],
    ) -> list[Array]:
        """Compute each column's term of `log_kernel`, for a product kernel with diagonal H."""
        return self._map_axes("log_kernel", kernel, queries, sources)

    def log_overlap(
        self,
        kernel: MultivariateKernel,
        first: list[SplitCoordinate],
        second: list[SplitCoordinate],
    ) -> Array:
        """Compute the log integral of the product of two sources' Gaussian kernels."""
        return sum_arrays(self._map_axes("log_overlap", kernel, first, second))

    def integrate_to_query(
        self,
        kernel: MultivariateKernel,
        queries: list[SplitCoordinate],
        sources: list[SplitCoordinate],
    ) -> Array:
        """Compute the cdf of a product kernel with diagonal H, or of a bivariate Gaussian."""
        if self.bandwidth.is_diagonal or len(queries) == 1:
            return math.prod(self._map_axes("integrate_to_query", kernel, queries, sources))  # type: ignore[return-value]
        unit_rows = divide_scaled(self.bandwidth.factor, self.bandwidth.h[:, None])
        first, second = (
            divide_scaled(queries[k].subtract(sources[k]), self.get_width(k)) for k in range(2)
        )
        sine = unit_rows[0, 0] * unit_rows[1, 1] - unit_rows[0, 1] * unit_rows[1, 0]
        return compute_bivariate_normal_cdf(
            first, second, (unit_rows[0] * unit_rows[1]).sum(), abs(sine)
        )

    def log_mass(
        self, kernel: MultivariateKernel, sources: list[SplitCoordinate], columns: Sequence[int]
    ) -> Array:
        """Compute the log integral of each source's kernel over `columns`."""
        masses = [
            self.domain.get_axis(k).integrate_over_axis(
                kernel.column_kernels[k], self.get_width(k), sources[k]
            )
            for k in columns
        ]
        return jnp.log(math.prod(masses, start=jnp.ones_like(sources[0].high)))

    def _map_axes(
        self, method: str, kernel: MultivariateKernel, *operands: list[SplitCoordinate]
    ) -> list[Array]:
        """Call the axis method named `method` for each column."""
        return [
            getattr(self.domain.get_axis(k), method)(column_kernel, self.get_width(k), *coordinates)
            for k, (column_kernel, *coordinates) in enumerate(
                zip(kernel.column_kernels, *operands, strict=True)
            )
        ]
