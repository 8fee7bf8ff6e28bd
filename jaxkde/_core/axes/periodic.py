"""The axis of a periodic column, such as an angle or a time of day, with a wrapped kernel."""

import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkde._core import control_flow
from jaxkde._core.axes.unbounded import (
    Boundary,
    SplitCoordinate,
    UnboundedAxis,
    compute_log_normalizer,
    divide_scaled,
)
from jaxkde._core.backend import AnyArray, get_namespace, pytree
from jaxkde._core.kernels import Kernel, gaussian
from jaxkde._core.numerics import safe_log, stop_gradient

# The maximum cutoff radius of a non-Gaussian kernel, in periods.
MAX_WRAPS = 2.5
# Gaussian widths, in periods, above which the kernel is summed as a Fourier series, and above
# which it is uniform.
_FOURIER_WIDTH, _UNIFORM_WIDTH = 0.2, 1.0
# Fourier terms that reach the working precision at `_FOURIER_WIDTH`.
_HARMONIC_COUNTS = {"float32": 4, "float64": 6}


def wrap_periodic(values: AnyArray, start: AnyArray, period: AnyArray) -> AnyArray:
    """Shift `values` into [start, start + period) by an integer number of periods."""
    xp = get_namespace(values, start, period)
    with np.errstate(invalid="ignore"):
        return values - period * stop_gradient(xp.floor((values - start) / period))


@pytree
class PeriodicAxis(UnboundedAxis):
    """A circle, cut where the rows are sparsest. Coordinates lie in [`lower`, `upper`].

    The `features` of a coordinate are the cosine and sine of its angle.
    """

    period: SplitCoordinate
    lower: SplitCoordinate
    upper: SplitCoordinate
    # The user's range, one period long. Output positions lie in it, and `cdf` rises over it.
    start: SplitCoordinate
    end: SplitCoordinate

    def get_boundaries(self) -> list[Boundary]:
        return [Boundary(self.lower, 1), Boundary(self.upper, -1)]

    def get_limits(self) -> tuple[SplitCoordinate | None, SplitCoordinate | None]:
        return self.start, self.end

    def reflect(self) -> Self:
        ends = self.upper, self.lower, self.end, self.start
        return type(self)(self.period, *(end.negate() for end in ends))

    def prepare_coordinates(self, coordinates: SplitCoordinate, is_source: bool) -> SplitCoordinate:
        angle = 2 * math.pi * divide_scaled(coordinates.subtract(self.lower), self.period.high)
        return coordinates._replace(features=(jnp.cos(angle), jnp.sin(angle)))

    def compute_difference(self, query: SplitCoordinate, source: SplitCoordinate) -> Array:
        """Compute `query - source`, wrapped to at most half a period in magnitude."""
        high = query.high - source.high
        wrap_count = lax.round(
            lax.stop_gradient(high + (query.low - source.low)) / self.period.high
        )
        return (high - wrap_count * self.period.high) + (
            query.low - source.low - wrap_count * self.period.low
        )

    def log_kernel(
        self, kernel: Kernel, h: Array, query: SplitCoordinate, source: SplitCoordinate
    ) -> Array:
        u = divide_scaled(self.compute_difference(query, source), h)
        scaled_period = divide_scaled(self.period.high, h)
        if kernel != gaussian:
            total = sum(kernel.profile((u + k * scaled_period) ** 2) for k in range(-2, 3))
            return safe_log(total) + compute_log_normalizer(kernel, h)
        direct_sum = 1 + sum(
            jnp.exp(scaled_period * (sign * u - scaled_period / 2)) for sign in (-1, 1)
        )
        cosine = query.features[0] * source.features[0] + query.features[1] * source.features[1]
        relative_width = jnp.maximum(divide_scaled(h, self.period.high), _FOURIER_WIDTH)
        decay = -2 * (math.pi * relative_width) ** 2
        # The Chebyshev recurrence gives cos(k θ) from the two previous harmonics.
        fourier_sum, harmonics = 1, (1, cosine)
        for k in range(1, 1 + _HARMONIC_COUNTS[u.dtype.name]):
            fourier_sum += 2 * jnp.exp(k * k * decay) * harmonics[1]
            harmonics = harmonics[1], 2 * cosine * harmonics[1] - harmonics[0]
        use_fourier = scaled_period < 1 / _FOURIER_WIDTH
        log_scale = jnp.where(
            use_fourier, -jnp.log(self.period.high), compute_log_normalizer(kernel, h) - u * u / 2
        )
        return log_scale + jnp.log(jnp.where(use_fourier, fourier_sum, direct_sum))

    def integrate_to_query(
        self, kernel: Kernel, h: Array, query: SplitCoordinate, source: SplitCoordinate
    ) -> Array:
        wrap_count = 3
        if kernel == gaussian:
            h, wrap_count = jnp.minimum(h, _UNIFORM_WIDTH * self.period.high), 7
        start = self.compute_difference(self.start, source)
        arc_length = jnp.clip(query.subtract(self.start), 0, self.period.high)
        # Equal to start + arc_length modulo the period, but without the rounding error of that sum.
        difference = self.compute_difference(query, source)
        period_shift = lax.round(
            lax.stop_gradient(start + arc_length - difference) / self.period.high
        )

        def add_period(total: Array, k: Array) -> tuple[Array, None]:
            high = kernel.cdf(divide_scaled(difference + (period_shift + k) * self.period.high, h))
            return total + high - kernel.cdf(divide_scaled(start + k * self.period.high, h)), None

        steps = jnp.arange(-wrap_count - 1, wrap_count + 1, dtype=difference.dtype)
        return control_flow.scan(add_period, jnp.zeros_like(difference * h), steps)[0]

    def find_ghost_points(
        self, coordinates: SplitCoordinate, cutoff_radius: Any, row_indices: AnyArray
    ) -> list[tuple[Boundary, Any, AnyArray]]:
        ghost_points: list[tuple[Boundary, Any, AnyArray]] = []
        for boundary, (opposite, inward) in zip(
            self.get_boundaries(), self.get_boundaries()[::-1], strict=True
        ):
            distance = inward * coordinates.subtract(opposite)
            if cutoff_radius is None:
                ghost_points.append((boundary, slice(None), distance))
                continue
            for wrap_index in range(math.ceil(cutoff_radius / self.period.high)):
                selected = np.flatnonzero(distance < cutoff_radius - wrap_index * self.period.high)
                ghost_points.append(
                    (boundary, selected, distance[selected] + wrap_index * self.period.high)
                )
        return ghost_points
