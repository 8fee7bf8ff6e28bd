"""The histogram, and the average of histograms with shifted origins."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._core.backend import (
    AnyArray,
    get_namespace,
    is_on_host,
    is_traced,
    pytree,
    static_field,
    to_device,
)
from jaxkde._core.entry_points import adapt_to_context, make_entry_point
from jaxkde._core.extended_precision import join_float
from jaxkde._core.formatting import format_numbers, get_concrete_values
from jaxkde._core.merged_bins import MergedBins
from jaxkde._core.points import add_positions
from jaxkde._core.random_draws import draw_indices, read_shape
from jaxkde._core.type_aliases import Data, Positions, Shape
from jaxkde._core.uniform_bins import UniformBins
from jaxkde._inputs.arrays import read_queries
from jaxkde._inputs.dataframes import decode_column
from jaxkde._inputs.schema import Schema


@pytree
class Histogram:
    """A histogram density, f̂(x) = Σᵢ wᵢ 1[xᵢ in the bin of x] / h.

    Create one with `jaxkde.histogram`. An average of m shifted histograms has steps of h / m, and
    extends m - 1 steps beyond the bins on either side.

    Attributes:
        heights: The density from `edges[j]` up to `edges[j + 1]`, of shape (k,).
        edges: The k + 1 edges of the steps. A run of empty bins may be one wide step.
        width: The bin width h; in seconds for dates and durations.
        shifts: The number m of averaged histograms; 1 for a plain histogram.

    Example:
        >>> import jaxkde as jk
        >>> jk.histogram([1, 2, 3, 7], 5, origin=0)
        Histogram(2 heights, width=5)
    """

    heights: Array
    _bins: UniformBins | MergedBins
    shifts: int = static_field()
    _includes_top: bool = static_field()
    _schema: Schema = static_field()

    def __repr__(self) -> str:
        if get_concrete_values(self.heights) is None:
            return f"Histogram(heights={format_numbers(self.heights)})"
        shifts = f", shifts={self.shifts}" * (self.shifts > 1)
        return (
            f"Histogram({self._height_count:,} heights, width={format_numbers(self.width)}{shifts})"
        )

    @property
    @adapt_to_context
    def width(self) -> Array:
        """The bin width h, a scalar."""
        return to_device(join_float(self._bins.step) * self.shifts)

    @property
    @adapt_to_context
    def edges(self) -> Positions:
        """The step edges, of shape (k + 1,), in the type of the column.

        Numbers are NumPy float64 where float32 cannot resolve them.
        """
        return decode_column(get_encoded_edges(self), self._schema, 0)

    @make_entry_point
    def pdf(self, x: Data) -> Array:
        """Evaluate the density.

        Args:
            x: Queries of shape (...).

        Returns:
            The height of the bin of each query, of shape (...); zero outside the bins.

        Example:
            >>> import jaxkde as jk
            >>> round(float(jk.histogram([1, 2, 3, 7], 5, origin=0).pdf(4)), 4)
            0.15
        """
        queries, shape = self._read_queries(x)
        positions = self._bins.to_bin_units_with_tolerance(queries, self._height_count)
        xp = get_namespace(positions) if is_on_host(self.heights) else jnp
        in_range = (positions >= -self._margin) & (positions < self._height_count - self._margin)
        if self._includes_top and isinstance(self._bins, UniformBins):
            in_range |= (positions >= 0) & (
                positions <= self._bins.get_max_position(queries, self._height_count)
            )
        density = xp.asarray(self.heights)[self._get_index(positions)] * in_range
        return to_device(xp.where(xp.isnan(positions), np.nan, density).reshape(shape))

    @make_entry_point
    def cdf(self, x: Data) -> Array:
        """Evaluate the cumulative distribution function, which is linear within a bin.

        Args:
            x: Queries of shape (...).

        Returns:
            The area to the left of each query, of shape (...).

        Example:
            >>> import jaxkde as jk
            >>> round(float(jk.histogram([1, 2, 3, 7], 5, origin=0).cdf(5)), 4)
            0.75
        """
        queries, shape = self._read_queries(x)
        positions = self._bins.to_bin_units(queries, self._height_count)
        index = self._get_index(positions)
        xp = get_namespace(positions) if is_on_host(self.heights) else jnp
        masses = xp.asarray(self.heights) * self._bins.get_widths()
        cumulative_masses = xp.cumsum(masses)
        fraction_below = positions + self._margin - index
        fraction_above = xp.where(
            fraction_below < 0, 1, xp.where(fraction_below > 1, 0, 1 - fraction_below)
        )
        areas = (cumulative_masses[index] - fraction_above * masses[index]) / cumulative_masses[-1]
        return to_device(areas.reshape(shape))

    @make_entry_point
    def sample(self, key: Array, shape: Shape = ()) -> Positions:
        """Draw samples: a bin in proportion to its mass, then a uniform position in it.

        Args:
            key: A JAX random key.
            shape: The shape of the result.

        Returns:
            Samples of shape `shape`, in the type of the column. Numbers are NumPy float64 where
            float32 cannot resolve them.

        Example:
            >>> import jax, jaxkde as jk
            >>> jk.histogram([1, 2, 3, 7], 5).sample(jax.random.key(0), 3).shape
            (3,)
        """
        sample_shape = read_shape(shape)
        widths = to_device(self._bins.get_widths())
        index, fractions = _draw_bins(key, self.heights, widths, math.prod(sample_shape))
        positions = self._compute_positions(index, fractions).reshape(sample_shape)
        return decode_column(positions, self._schema, 0)

    @property
    def _height_count(self) -> int:
        return self.heights.shape[-1]

    @property
    def _margin(self) -> int:
        """The number of steps by which shifting extends the support beyond `_bins`."""
        return self.shifts - 1 if isinstance(self._bins, UniformBins) else 0

    def _read_queries(self, x: Data) -> tuple[AnyArray, tuple[int, ...]]:
        queries, shape = read_queries(x, self._schema)
        return queries[:, 0], shape

    def _get_index(self, positions: AnyArray) -> AnyArray:
        """Return the index of the entry of `heights` nearest to `positions`, given in steps."""
        xp = get_namespace(positions)
        index = xp.floor(xp.nan_to_num(positions)) + self._margin
        return xp.clip(index, 0, self._height_count - 1).astype(np.int32)

    def _compute_positions(self, index: AnyArray, fractions: Array) -> AnyArray:
        """Compute the encoded values at `fractions` in [0, 1) of the steps at `index`."""
        is_concrete = not is_traced(self._bins, index)
        bins, index = jax.device_get((self._bins, index)) if is_concrete else (self._bins, index)
        xp, step = np if is_concrete else jnp, join_float(bins.step)[..., None]
        if isinstance(bins, MergedBins):
            parts = xp.asarray(bins.edges)[index]
            widths = xp.asarray(bins.get_widths())[xp.minimum(index, self._height_count - 1)]
            starts = [join_float(parts)] if is_concrete else [parts[..., 0], parts[..., 1]]
        elif is_concrete:
            starts, widths = (
                [join_float(bins.origin)[..., None] + (index - self._margin) * step],
                step,
            )
        else:
            starts, widths = [bins.origin[..., :1], bins.origin[..., 1:2]], step
            fractions = index - self._margin + fractions
        offsets = (np.asarray(fractions) if is_on_host(fractions) else fractions) * widths
        if self._schema.types and is_concrete:
            return starts[0] + np.asarray(offsets)
        return add_positions(starts, to_device(offsets), step)


def get_encoded_edges(histogram: Histogram) -> AnyArray:
    """Return the edges as numbers, in the encoding of the histogram's schema."""
    edge_count = histogram._height_count + 1
    return histogram._compute_positions(np.arange(edge_count), to_device(np.zeros(edge_count)))


def get_schema(histogram: Histogram) -> Schema:
    """Return the name and the type of the column that `histogram` was fitted to."""
    return histogram._schema


def compute_heights(
    totals: AnyArray, total_weight: AnyArray, width: AnyArray, shifts: int
) -> AnyArray:
    """Average m = `shifts` histograms, given the `totals` in cells of size `width` / m.

    Two cells at distance k are in the same bin in m - |k| of the histograms.
    """
    probabilities = totals / total_weight
    if shifts > 1:
        triangle = 1 - np.abs(np.arange(1 - shifts, shifts)) / shifts
        options: dict[str, Any] = (
            {"precision": "highest"} if get_namespace(probabilities) is jnp else {}
        )
        probabilities = get_namespace(probabilities).convolve(probabilities, triangle, **options)
    return probabilities / width


@functools.partial(jax.jit, static_argnums=3)
def _draw_bins(key: Array, heights: Array, widths: Array, count: int) -> tuple[Array, Array]:
    """Draw `count` bin indices in proportion to their mass, and a fraction in [0, 1) for each."""
    masses = heights * widths
    bin_key, offset_key = jax.random.split(key)
    index = draw_indices(bin_key, masses / masses.max(), count)
    return index, jax.random.uniform(offset_key, (count,), heights.dtype)
