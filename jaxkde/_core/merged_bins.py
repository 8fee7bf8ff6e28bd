"""Half-open bins in which each run of empty bins is merged into one."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._core import control_flow
from jaxkde._core.backend import AnyArray, get_float_dtype, get_namespace, is_readable, pytree
from jaxkde._core.extended_precision import join_float, split_float, subtract_parts
from jaxkde._core.uniform_bins import MAX_EDGE_TOLERANCE, POSITION_ERROR_ULPS, get_epsilon

# Beyond 2 to this power of steps from the origin, cells are widened so that float64 resolves them.
_MAX_INDEX_BITS = 40


@pytree
class MergedBins:
    """Bins between explicit edges, with the interface of `UniformBins`."""

    # Results of `split_float`: the k + 1 edges, and the width of a bin that is not merged.
    edges: Array
    step: Array
    # A bound on the rounding error of the edges.
    edge_error: Array

    @classmethod
    def from_values(
        cls,
        values: np.ndarray,
        weights: AnyArray | None,
        origin: float,
        step: float,
        edge_error: float,
        margin: int,
    ) -> tuple[Self, AnyArray]:
        """Bin the (n,) `values` into the cells [origin + j step, origin + (j + 1) step).

        Returns:
            The bins, with `margin` empty cells on both sides of each occupied one; and the weight
            per step in each bin, without the first and the last `margin` bins.
        """
        positions = _add_tolerance(values.astype(np.float64), get_epsilon(values), step, edge_error)
        indices: AnyArray = np.floor((positions - origin) / step)
        is_far = abs(indices) >= 2.0**_MAX_INDEX_BITS
        indices[is_far] -= indices[is_far] % _get_cell_sizes(indices[is_far])
        if weights is None:
            cells, totals = np.unique(indices, return_counts=True)
        else:
            cells, inverse = np.unique(indices, return_inverse=True)
            totals = get_namespace(weights).bincount(inverse, weights, minlength=len(cells))
        sizes: AnyArray = _get_cell_sizes(cells)
        # One bin remains of the gap between the margins of two occupied cells.
        strides: AnyArray = np.minimum(np.ceil(np.diff(cells) / sizes[:-1]), 2 * margin + 2).astype(
            int
        )
        cell_bins: AnyArray = np.concatenate([[0], np.cumsum(strides)])
        bins: AnyArray = np.arange(-margin, cell_bins[-1] + margin + 2)
        owners: AnyArray = np.searchsorted(cell_bins - margin, bins, side="right") - 1
        edges = origin + step * (cells[owners] + (bins - cell_bins[owners]) * sizes[owners])
        parts = split_float(np.maximum.accumulate(edges)), split_float(np.float64(step))
        return (
            cls(*parts, np.asarray(edge_error, get_float_dtype())),  # type: ignore[arg-type]
            get_namespace(totals).bincount(cell_bins, totals / sizes, minlength=cell_bins[-1] + 1),
        )

    def translate(self, distance: AnyArray) -> Self:
        """Translate concrete bins by `distance`."""
        return type(self)(
            split_float(join_float(self.edges) + distance), self.step, self.edge_error
        )

    def get_widths(self) -> AnyArray:
        """Return the width of each bin, shape (k,)."""
        if is_readable(self):
            return np.diff(join_float(self.edges))
        return subtract_parts(self.edges[1:], self.edges[:-1])

    def to_bin_units_with_tolerance(self, values: AnyArray, bin_count: int) -> AnyArray:
        """Return the bin index of each value as a float: -1 or k outside, and NaN for NaN."""
        index, _ = self._search(values, with_tolerance=True)
        return get_namespace(index).where(values == values, index, np.nan)

    def to_bin_units(self, values: AnyArray, bin_count: int) -> AnyArray:
        """Convert `values` to bin units, which are linear within a bin and have no tolerance."""
        index, distances = self._search(values, with_tolerance=False)
        xp, index = get_namespace(index), index.clip(0, bin_count - 1)
        widths = xp.asarray(self.get_widths())[index]
        return index + xp.clip(distances, -widths, 2 * widths) / widths

    def _search(self, values: AnyArray, with_tolerance: bool) -> tuple[AnyArray, AnyArray]:
        """Return the index of the bin of each value, and the distance from its lower edge."""
        last_bin, epsilon = len(self.edges) - 2, get_epsilon(values)
        if get_namespace(values) is np and is_readable(self):
            edges, values = join_float(self.edges), values.astype(np.float64)
            if with_tolerance:
                step = join_float(self.step)
                values = _add_tolerance(values, epsilon, step, np.asarray(self.edge_error))
            index = np.searchsorted(edges, values, side="right") - 1
            return index, values - edges[index.clip(0, last_bin)]
        parts, edges = jnp.asarray(split_float(values)), jnp.asarray(self.edges)
        tolerance = _compute_tolerance(parts[:, 0], epsilon, self.step[0], self.edge_error)
        index = _bisect(edges, parts, tolerance * with_tolerance)
        return index, subtract_parts(parts, edges[index.clip(0, last_bin)])


def _bisect(edges: Array, parts: Array, tolerance: Array) -> Array:
    """Find the last edge at or below each value. `searchsorted` cannot compare split floats."""
    step_count = len(edges).bit_length()

    def refine(step: Array, index: Array) -> Array:
        candidate = jnp.minimum(index + (1 << (step_count - 1 - step)), len(edges) - 1)
        is_below = subtract_parts(parts, edges[candidate]) >= -tolerance
        return jnp.where(is_below, candidate, index).astype(index.dtype)

    return control_flow.fori_loop(0, step_count, refine, jnp.full(len(parts), -1))


def _compute_tolerance(
    values: AnyArray, epsilon: float, step: AnyArray, edge_error: AnyArray
) -> AnyArray:
    """Compute the distance below an edge within which each value counts as on the edge."""
    errors = POSITION_ERROR_ULPS * (epsilon * abs(values) + edge_error)
    return get_namespace(errors, step).minimum(errors, MAX_EDGE_TOLERANCE * step)


def _add_tolerance(
    values: np.ndarray, epsilon: float, step: AnyArray, edge_error: AnyArray
) -> np.ndarray:
    return values + _compute_tolerance(values, epsilon, step, edge_error)


def _get_cell_sizes(indices: np.ndarray) -> np.ndarray:
    """Return the size in steps of the cell at each index: a power of two, and 1 near the origin."""
    return 2.0 ** np.maximum(np.frexp(indices)[1] - _MAX_INDEX_BITS, 0)
