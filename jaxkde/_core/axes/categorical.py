"""The axis of a categorical column, whose values are the codes 0, ..., size - 1."""

import dataclasses
from typing import Self

import jax.numpy as jnp
from jax import Array, lax

from jaxkde._core.axes.unbounded import SplitCoordinate, UnboundedAxis
from jaxkde._core.backend import pytree, static_field
from jaxkde._core.discrete_kernels import CategoricalKernel, DiscreteKernel, OrdinalKernel
from jaxkde._core.kernels import Kernel


@pytree
class CategoricalAxis(UnboundedAxis):
    """An axis that uses a discrete kernel with smoothing `h`, and ignores the continuous kernel."""

    # The coordinate of code 0.
    first: SplitCoordinate
    size: int = static_field()
    ordered: bool = static_field()
    # Whether the codes are negated, for `cumulative` only. The ordinal kernel is asymmetric, so it
    # is still evaluated at the original codes.
    is_reflected: bool = static_field(default=False)

    def reflect(self) -> Self:
        return dataclasses.replace(
            self, first=self.first.negate(), is_reflected=not self.is_reflected
        )

    def prepare_coordinates(self, coordinates: SplitCoordinate, is_source: bool) -> SplitCoordinate:
        level = lax.stop_gradient(coordinates.subtract(self.first))
        return coordinates._replace(features=(jnp.round(level),))

    def log_kernel(
        self, kernel: Kernel, h: Array, query: SplitCoordinate, source: SplitCoordinate
    ) -> Array:
        return self._make_kernel(h).log_pmf(query.features[0], source.features[0])

    def log_overlap(
        self, kernel: Kernel, h: Array, first: SplitCoordinate, second: SplitCoordinate
    ) -> Array:
        return self._make_kernel(h).log_overlap(first.features[0], second.features[0])

    def integrate_to_query(
        self, kernel: Kernel, h: Array, query: SplitCoordinate, source: SplitCoordinate
    ) -> Array:
        if self.is_reflected:
            level = jnp.clip(-query.features[0], -1, self.size - 1)
            return OrdinalKernel(h, self.size).sf(level, -source.features[0])
        level = jnp.clip(query.features[0], -1, self.size - 1)
        return self._make_kernel(h).cdf(level, source.features[0])

    def _make_kernel(self, smoothing: Array) -> DiscreteKernel:
        return (OrdinalKernel if self.ordered else CategoricalKernel)(smoothing, self.size)
