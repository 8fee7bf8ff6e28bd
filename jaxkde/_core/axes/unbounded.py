"""The axis of an unbounded real column, which is the base class of all other axes."""

import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxkde._core.backend import AnyArray, device_put, get_float_dtype, is_readable, pytree
from jaxkde._core.extended_precision import join_pair, split_pair, subtract_pairs
from jaxkde._core.kernels import Kernel
from jaxkde._core.numerics import floor_power_of_two


class SplitCoordinate(NamedTuple):
    """Offsets `high + low` from the dataset's origin along one column.

    See `extended_precision` for the representation.
    """

    high: AnyArray
    low: AnyArray
    # Per-coordinate values that `prepare_coordinates` precomputes for the axis.
    features: tuple[AnyArray, ...] = ()

    @classmethod
    def from_offset(cls, offset: AnyArray) -> "SplitCoordinate":
        """Split an offset from the dataset's origin into device arrays."""
        if isinstance(offset, Array):
            return cls(offset, jnp.zeros_like(offset))
        return cls(*device_put(split_pair(offset, get_float_dtype())))

    def subtract(self, other: "SplitCoordinate") -> AnyArray:
        """Compute `self - other` as a single float."""
        return subtract_pairs((self.high, self.low), (other.high, other.low))

    def negate(self) -> "SplitCoordinate":
        return SplitCoordinate(-self.high, -self.low)

    def to_float(self) -> AnyArray:
        """Compute `high + low`, in NumPy float64 if both are concrete."""
        return join_pair(self.high, self.low, is_readable(self.high, self.low))


class Boundary(NamedTuple):
    """An end of an axis. `inward` is 1 for the lower boundary and -1 for the upper one."""

    position: SplitCoordinate
    inward: int


def divide_scaled(difference: Array, h: Array) -> Array:
    """Compute `difference / h`, with a derivative in `h` that overflows at no scale."""
    scale = floor_power_of_two(1 / h)
    return (difference * scale) * (1 / (h * scale))


def compute_log_normalizer(kernel: Kernel, h: Array) -> Array:
    """Compute the log of the factor that makes `profile((x / h)²)` integrate to 1."""
    return -jnp.log(h) - kernel.log_area(1)


@pytree
class UnboundedAxis:
    """Kernel operations on the real line. Arguments broadcast, to a tile or a list of pairs."""

    def prepare_coordinates(self, coordinates: SplitCoordinate, is_source: bool) -> SplitCoordinate:
        """Attach the `features` that the other methods need, once per coordinate."""
        return coordinates

    def take(self, row_indices: AnyArray) -> Self:
        """Select `row_indices` from the per-row state of the axis."""
        return self

    def reflect(self) -> Self:
        """Return the axis of the negated coordinates."""
        return self

    def compute_difference(self, query: SplitCoordinate, source: SplitCoordinate) -> Array:
        return query.subtract(source)

    def log_kernel(
        self, kernel: Kernel, h: Array, query: SplitCoordinate, source: SplitCoordinate
    ) -> Array:
        """Compute the log of the normalised kernel of `source` at `query`."""
        u = divide_scaled(self.compute_difference(query, source), h)
        return kernel.log_profile(u * u) + compute_log_normalizer(kernel, h)

    def log_overlap(
        self, kernel: Kernel, h: Array, first: SplitCoordinate, second: SplitCoordinate
    ) -> Array:
        """Compute the log integral of the product of the Gaussian kernels of two sources."""
        return self.log_kernel(kernel, math.sqrt(2) * h, first, second)

    def integrate_to_query(
        self, kernel: Kernel, h: Array, query: SplitCoordinate, source: SplitCoordinate
    ) -> Array:
        """Integrate the kernel of `source` up to `query`."""
        return kernel.cdf(divide_scaled(query.subtract(source), h))

    def integrate_over_axis(self, kernel: Kernel, h: Array, source: SplitCoordinate) -> Any:
        """Integrate the kernel of `source` over the axis."""
        return 1.0

    def get_boundaries(self) -> list[Boundary]:
        return []

    def find_ghost_points(
        self, coordinates: SplitCoordinate, cutoff_radius: Any, row_indices: AnyArray
    ) -> list[tuple[Boundary, Any, AnyArray]]:
        """Find the ghost points that `coordinates` have beyond each boundary.

        Args:
            coordinates: Source coordinates, shape (m,).
            cutoff_radius: The maximum distance beyond a boundary, for NumPy coordinates. None
                gives one ghost point per coordinate and boundary, so that shapes are static.
            row_indices: The dataset row of each coordinate, shape (m,).

        Returns:
            Tuples of a boundary, an index into `coordinates`, and the distances beyond it.
        """
        return []

    def get_limits(self) -> tuple[SplitCoordinate | None, SplitCoordinate | None]:
        """Return the range of output positions, with None for an open side."""
        return None, None
