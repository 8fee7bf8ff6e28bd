"""The axis of a column with a lower bound, an upper bound or both.

A row at distance y inside a boundary has a ghost point at distance y + t y² + O(y³) outside it,
where t is the gradient of the log density at the boundary. The ghost points extend the density
with a continuous derivative, so the bias is O(h²) up to the boundary and no term is negative
(Zhang, Karunamuni and Jones, 1999).
"""

import dataclasses
import functools
import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkde._core.axes.unbounded import (
    Boundary,
    SplitCoordinate,
    UnboundedAxis,
    compute_log_normalizer,
    divide_scaled,
)
from jaxkde._core.backend import AnyArray, get_namespace, pytree
from jaxkde._core.kernels import Kernel
from jaxkde._core.numerics import safe_log

# The maximum ratio, in either direction, of the boundary distances of a ghost point and its row.
MAX_STRETCH = math.e
# Keeps the log finite where rounding leaves no mass inside the bounds.
_MIN_INSIDE_MASS = 1e-12


@pytree
class BoundedAxis(UnboundedAxis):
    """Generalised reflection. A source's `features` are its ghost distances, one per boundary."""

    lower: SplitCoordinate | None
    upper: SplitCoordinate | None
    # Per boundary: t, of shape (n,) or (1,) if shared, and the standard error of a typical t.
    log_density_gradients: tuple[Array, ...]
    gradient_errors: tuple[Array, ...]

    def get_boundaries(self) -> list[Boundary]:
        sides = (self.lower, 1), (self.upper, -1)
        return [Boundary(position, inward) for position, inward in sides if position is not None]

    def get_limits(self) -> tuple[SplitCoordinate | None, SplitCoordinate | None]:
        return self.lower, self.upper

    def compute_boundary_distances(self, coordinates: SplitCoordinate) -> list[AnyArray]:
        """Compute the signed distance to each boundary, which is positive inside the bounds."""
        return [
            inward * coordinates.subtract(position) for position, inward in self.get_boundaries()
        ]

    def prepare_coordinates(self, coordinates: SplitCoordinate, is_source: bool) -> SplitCoordinate:
        if not is_source:
            return coordinates
        return coordinates._replace(
            features=tuple(
                map(
                    _compute_ghost_distance,
                    self.compute_boundary_distances(coordinates),
                    self.log_density_gradients,
                )
            )
        )

    def take(self, row_indices: AnyArray) -> Self:
        return dataclasses.replace(
            self,
            log_density_gradients=tuple(
                _select_rows(t, row_indices) for t in self.log_density_gradients
            ),
        )

    def reflect(self) -> Self:
        lower, upper = (None if end is None else end.negate() for end in (self.upper, self.lower))
        return type(self)(
            lower, upper, self.log_density_gradients[::-1], self.gradient_errors[::-1]
        )

    def perturb_gradients(self, error_count: Array) -> Self:
        """Add `error_count` standard errors to each log-density gradient."""
        pairs = zip(self.log_density_gradients, self.gradient_errors, strict=True)
        return dataclasses.replace(
            self, log_density_gradients=tuple(t + error_count * error for t, error in pairs)
        )

    def log_kernel(
        self, kernel: Kernel, h: Array, query: SplitCoordinate, source: SplitCoordinate
    ) -> Array:
        differences = [query.subtract(source)]
        differences += [
            distance + ghost_distance
            for distance, ghost_distance in zip(
                self.compute_boundary_distances(query), source.features, strict=True
            )
        ]
        terms = [
            kernel.log_profile(divide_scaled(difference, h) ** 2) for difference in differences
        ]
        return _log_sum_exp(terms) + compute_log_normalizer(kernel, h)

    def log_overlap(
        self, kernel: Kernel, h: Array, first: SplitCoordinate, second: SplitCoordinate
    ) -> Array:
        """Integrate within the bounds: two Gaussians multiply to one about their midpoint."""
        pair_width, terms = math.sqrt(2) * h, []
        for a in self._list_with_ghost_points(first):
            for b in self._list_with_ghost_points(second):
                distances = zip(
                    self.compute_boundary_distances(a),
                    self.compute_boundary_distances(b),
                    strict=True,
                )
                outside_mass = sum(
                    kernel.cdf(-divide_scaled(p + q, pair_width)) for p, q in distances
                )
                inside_mass = jnp.maximum(1 - outside_mass, _MIN_INSIDE_MASS)
                terms.append(
                    kernel.log_profile(divide_scaled(a.subtract(b), pair_width) ** 2)
                    + jnp.log(inside_mass)
                )
        return _log_sum_exp(terms) + compute_log_normalizer(kernel, pair_width)

    def integrate_to_query(
        self, kernel: Kernel, h: Array, query: SplitCoordinate, source: SplitCoordinate
    ) -> Array:
        for position, inward in self.get_boundaries():
            is_outside = inward * query.subtract(position) < 0
            high = jnp.where(is_outside, position.high, query.high)
            query = SplitCoordinate(high, jnp.where(is_outside, position.low, query.low))
        return sum(
            self._integrate_kernel(kernel, h, query, part)
            for part in self._list_with_ghost_points(source)
        )  # type: ignore[return-value]

    def integrate_over_axis(self, kernel: Kernel, h: Array, source: SplitCoordinate) -> Any:
        total: Any = 1
        for distance, ghost_distance in zip(
            self.compute_boundary_distances(source), source.features, strict=True
        ):
            total += kernel.cdf(-divide_scaled(ghost_distance, h)) - kernel.cdf(
                -divide_scaled(distance, h)
            )
            if self.lower is not None and self.upper is not None:
                total -= kernel.cdf(
                    -divide_scaled(ghost_distance + self.upper.subtract(self.lower), h)
                )
        return total

    def find_ghost_points(
        self, coordinates: SplitCoordinate, cutoff_radius: Any, row_indices: AnyArray
    ) -> list[tuple[Boundary, Any, AnyArray]]:
        ghost_points: list[tuple[Boundary, Any, AnyArray]] = []
        for boundary, distance, gradient in zip(
            self.get_boundaries(),
            self.compute_boundary_distances(coordinates),
            self.log_density_gradients,
            strict=True,
        ):
            if cutoff_radius is None:
                ghost_points.append(
                    (
                        boundary,
                        slice(None),
                        _compute_ghost_distance(distance, _select_rows(gradient, row_indices)),
                    )
                )
                continue
            candidates = np.flatnonzero(distance < MAX_STRETCH * cutoff_radius)
            outside_distance = _compute_ghost_distance(
                distance[candidates],
                _select_rows(gradient, row_indices[candidates]),
            )
            selected = np.flatnonzero(outside_distance < cutoff_radius)
            ghost_points.append((boundary, candidates[selected], outside_distance[selected]))
        return ghost_points

    def _list_with_ghost_points(self, source: SplitCoordinate) -> list[SplitCoordinate]:
        """List `source` and its ghost point at each boundary."""
        pairs = zip(self.get_boundaries(), source.features, strict=True)
        return [
            source,
            *(
                SplitCoordinate(position.high, position.low - inward * distance)
                for (position, inward), distance in pairs
            ),
        ]

    def _integrate_kernel(
        self, kernel: Kernel, h: Array, query: SplitCoordinate, centre: SplitCoordinate
    ) -> Array:
        """Integrate the kernel at `centre` from the lower bound to `query`."""
        end = divide_scaled(query.subtract(centre), h)
        if self.lower is None:
            return kernel.cdf(end)
        start = divide_scaled(self.lower.subtract(centre), h)
        # Subtracting the smaller tail probabilities avoids cancellation.
        sign = jnp.where(start > 0, -1, 1)
        return sign * (kernel.cdf(sign * end) - kernel.cdf(sign * start))


def _compute_ghost_distance(distance: AnyArray, gradient: AnyArray) -> AnyArray:
    """Compute y exp(tanh(t y)) = y + t y² + O(y³), whose ratio to y is within `MAX_STRETCH`."""
    xp = get_namespace(distance, gradient)
    return distance * xp.exp(xp.tanh(gradient * distance))


def _select_rows(gradient: AnyArray, row_indices: AnyArray) -> AnyArray:
    """Select per-row gradients; a shared gradient of shape (1,) is returned unchanged."""
    return gradient if len(gradient) == 1 else gradient[row_indices]


def _log_sum_exp(terms: list[Array]) -> Array:
    """Compute log Σ exp(term) elementwise, without stacking `terms`."""
    min_shift: Any = jnp.finfo(terms[0].dtype).min
    shift = lax.stop_gradient(functools.reduce(jnp.maximum, terms, min_shift))
    return shift + safe_log(sum(jnp.exp(term - shift) for term in terms))
