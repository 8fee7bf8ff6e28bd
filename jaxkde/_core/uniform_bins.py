"""Equal-width half-open bins on the real line: bin lookup and weight totals."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._core.backend import (
    AnyArray,
    get_float_dtype,
    get_namespace,
    is_readable,
    pytree,
    to_device,
)
from jaxkde._core.extended_precision import join_float, split_float, subtract_parts
from jaxkde._core.numerics import stop_gradient
from jaxkde._core.spacing import FLOAT64_ERROR

# Rounding steps between a decimal value and its position in bin units.
POSITION_ERROR_ULPS = 3
# The largest distance below an edge, in bin widths, that counts as on the edge.
MAX_EDGE_TOLERANCE = 2.0**-6
# Values per chunk: on the host to stay in cache, on a device to limit float32 accumulation error.
_HOST_CHUNK_SIZE = 2**15
_DEVICE_CHUNK_SIZE = 2**10
# Limits the memory of the (chunk, bin) array of partial sums.
_MAX_PARTIAL_TOTALS = 2**22


@pytree
class UniformBins:
    """The bins [origin + j step, origin + (j + 1) step).

    0.3 / 0.1 is below 3 in floating point, so a value within rounding error of an edge is
    treated as on the edge.
    """

    # Results of `split_float`, shape (3,).
    origin: Array
    step: Array
    # Rounding error bounds: absolute for the origin, relative for the step.
    origin_error: Array
    step_error: Array

    @classmethod
    def from_origin(cls, origin: list[Any], step: AnyArray, errors: tuple[Any, ...]) -> Self:
        """Construct from the summands of the `origin`, largest first. Host values stay in NumPy.

        `errors` is `(origin_error, step_error)`.
        """
        if get_namespace(*origin) is np:
            parts = split_float(sum(origin))
        else:
            parts = split_float(origin[0]) + jnp.array([0, 1, 0], get_float_dtype()) * sum(
                origin[1:]
            )
        errors = tuple(
            get_namespace(error).asarray(stop_gradient(error), get_float_dtype())
            for error in errors
        )
        return cls(parts, split_float(step), *errors)

    def translate(self, distance: AnyArray) -> Self:
        """Translate the bins by `distance`."""
        terms = [distance, join_float(self.origin)]
        return self.from_origin(terms, join_float(self.step), (self.origin_error, self.step_error))

    def to_bin_units_with_tolerance(self, values: AnyArray, bin_count: int) -> AnyArray:
        """Convert `values` to bin units, whose floor is the bin index.

        `bin_count` is the approximate largest position, and limits the relative tolerance.
        """
        distances = self.compute_offsets(values)
        xp = get_namespace(distances)
        absolute_tolerance, relative_tolerance = self._get_tolerances(xp, values, bin_count)
        signed_tolerance = xp.where(distances < 0, -relative_tolerance, relative_tolerance)
        scale = (1 + signed_tolerance) / join_float(self.step)
        return distances * scale + absolute_tolerance

    def to_bin_units(self, values: AnyArray, bin_count: int) -> AnyArray:
        """Convert `values` to bin units without a tolerance, clipped to just beyond the bins."""
        distances, step = self.compute_offsets(values), join_float(self.step)
        # Infinite values would make the gradient NaN, so they are clipped before dividing.
        max_distance = (bin_count + 1) * step
        return get_namespace(distances).clip(distances, -max_distance, max_distance) / step

    def get_widths(self) -> AnyArray:
        """Return the width of the bins, a scalar."""
        return join_float(self.step)

    def compute_offsets(self, values: AnyArray) -> AnyArray:
        """Compute `values - origin`, in NumPy float64 for NumPy values and concrete bins."""
        if get_namespace(values) is np and is_readable(self):
            return values - join_float(self.origin)
        return subtract_parts(split_float(values), self.origin)

    def get_max_position(self, values: AnyArray, bin_count: int) -> AnyArray:
        """Return the largest position, in bin units, of a value of this dtype on the last edge."""
        absolute_tolerance, relative_tolerance = self._get_tolerances(
            get_namespace(self.compute_offsets(values[:0])), values, bin_count
        )
        return bin_count + 2 * (absolute_tolerance + bin_count * relative_tolerance)

    def sum_weights(self, values: AnyArray, weights: AnyArray | None, bin_count: int) -> AnyArray:
        """Sum the weights per bin, shape (bin_count,). The last bin includes its upper edge."""
        if get_namespace(values, weights) is np and is_readable(self):
            return self._sum_weights_on_host(values, weights, bin_count)
        bin_indices = jnp.clip(
            self.to_bin_units_with_tolerance(values, bin_count), 0, bin_count - 1
        ).astype(jnp.int32)
        weights = jnp.ones(len(bin_indices)) if weights is None else to_device(weights)
        # A long sequential sum accumulates float32 error, so each chunk has its own totals.
        chunk_count = max(
            1, min(len(bin_indices) // _DEVICE_CHUNK_SIZE, _MAX_PARTIAL_TOTALS // bin_count)
        )
        chunk_indices = jnp.arange(len(bin_indices)) // -(-len(bin_indices) // chunk_count)
        chunk_totals = jnp.zeros((chunk_count, bin_count), weights.dtype)
        return chunk_totals.at[chunk_indices, bin_indices].add(weights).sum(axis=0)

    def _sum_weights_on_host(
        self, values: np.ndarray, weights: np.ndarray | None, bin_count: int
    ) -> np.ndarray:
        """Compute `sum_weights` in place, on chunks that stay in cache."""
        absolute_tolerance, relative_tolerance = self._get_tolerances(np, values, bin_count)
        scale = (1 + relative_tolerance) / join_float(self.step)
        origin, chunk_size = join_float(self.origin), max(_HOST_CHUNK_SIZE, 4 * bin_count)
        totals = np.zeros(bin_count)
        for start in range(0, len(values), chunk_size):
            rows = slice(start, start + chunk_size)
            positions = values[rows] - origin
            positions *= scale
            positions += absolute_tolerance
            bin_indices = positions.astype(np.intp)
            chunk_totals = np.bincount(
                bin_indices, None if weights is None else weights[rows], bin_count
            )
            totals += chunk_totals[:bin_count]
            totals[-1] += chunk_totals[bin_count:].sum()
        return totals

    def _get_tolerances(
        self, xp: Any, values: AnyArray, bin_count: int
    ) -> tuple[AnyArray, AnyArray]:
        """Return the absolute and relative rounding error bounds of a position in bin units."""
        origin, step = abs(join_float(self.origin)), join_float(self.step)
        errors: list[AnyArray] = [self.origin_error, self.step_error]
        if xp is np:
            errors = [np.asarray(error, np.float64) for error in errors]
        arithmetic_epsilon = get_epsilon(
            np.zeros((), np.float64 if xp is np else get_float_dtype())
        )
        relative_tolerance = POSITION_ERROR_ULPS * xp.maximum(
            max(get_epsilon(values), arithmetic_epsilon), errors[1]
        )
        absolute_tolerance = stop_gradient((errors[0] + get_epsilon(values) * origin) / step)
        absolute_tolerance += FLOAT64_ERROR * bin_count
        return (
            xp.minimum(absolute_tolerance, MAX_EDGE_TOLERANCE),
            xp.minimum(relative_tolerance, MAX_EDGE_TOLERANCE / bin_count),
        )


def get_epsilon(values: AnyArray) -> float:
    """Return the machine epsilon of the dtype of `values`."""
    return float(np.finfo(values.dtype).eps)
