"""A regular grid: binning, interpolation, kernel sampling and FFTs."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxkde._core import control_flow
from jaxkde._core.backend import AnyArray, pad_last_axis, pytree, static_field
from jaxkde._core.compilation import is_accelerator_backend
from jaxkde._core.multivariate_kernels import MultivariateKernel
from jaxkde._core.numerics import matmul
from jaxkde._core.points import Points, encode_count
from jaxkde._core.sharding import get_mesh, get_row_partition, pad_for_mesh

# Points per binning chunk, chosen so that their stencil weights fit in cache.
_SMALL_CHUNK_SIZE = 16384
# In float32 each chunk zeroes and adds a whole grid, so a GPU or a large grid takes few chunks.
_LARGE_CHUNK_SIZE = 2**19
_MAX_CACHED_NODES = 2**20


@pytree
class BinningGrid:
    """A grid with node k at `centre + basis @ (k - shape // 2)`, relative to the points' origin.

    `inverse` is the inverse of `basis`. All operations on the grid use the dtype of `centre`.
    """

    centre: Array
    basis: Array
    inverse: Array
    shape: tuple[int, ...] = static_field()

    def to_cell_coordinates(self, high: Any, low: Any) -> list[Array]:
        """Convert d rows of positions to fractional node indices. `low` may be None."""
        dtype, d = self.centre.dtype, len(self.shape)
        offsets = [high[k].astype(dtype) - self.centre[k] for k in range(d)]
        if low is not None:
            offsets = [offset + low[k].astype(dtype) for k, offset in enumerate(offsets)]
        return [
            sum((self.inverse[k, j] * offsets[j] for j in range(d)), jnp.asarray(size // 2, dtype))
            for k, size in enumerate(self.shape)
        ]

    def contains(self, coordinates: list[Array], margin: AnyArray) -> Array:
        """Return whether each point is at least `margin` cells inside the grid. False for NaN."""
        margins = jnp.broadcast_to(margin, (len(self.shape),))
        inside = [
            (coordinate >= margins[k]) & (coordinate < size - 1 - margins[k])
            for k, (coordinate, size) in enumerate(zip(coordinates, self.shape, strict=True))
        ]
        return functools.reduce(jnp.logical_and, inside)

    def bin_points(self, points: Points, masses: list[Array | None], order: int) -> Array:
        """Bin each array of `masses` (None for ones), dropping points outside the grid.

        Returns an array of shape (len(masses), *shape). `order` is the stencil size per axis.
        """
        mesh = get_mesh(points, masses)
        if mesh is None:
            return self._bin_local_points(points, masses, order)
        valid_mask = points.get_valid_mask()
        high = pad_for_mesh(mesh, jnp.where(valid_mask[None], points.high, jnp.nan), jnp.nan)
        parts = jax.tree.map(lambda part: pad_for_mesh(mesh, part), (high, points.low, masses))

        def bin_shard(high: Array, low: Array | None, masses: list[Array | None]) -> Array:
            local_points = Points(
                points.origin, high, low, jnp.asarray(encode_count(high.shape[1]))
            )
            return lax.psum(self._bin_local_points(local_points, masses, order), mesh.axis_names)

        specs = jax.tree.map(lambda part: get_row_partition(mesh, part), parts)
        return jax.shard_map(
            bin_shard, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False
        )(*parts)

    def _bin_local_points(self, points: Points, masses: list[Array | None], order: int) -> Array:
        """Bin the points of one device, in chunks."""
        dtype, d = self.centre.dtype, len(self.shape)
        chunk_size = self._get_chunk_size(points.size)
        size = -(-points.size // chunk_size) * chunk_size

        def split_chunks(row: Array) -> Array:
            return pad_last_axis(row, size).reshape(-1, chunk_size)

        # Points outside the grid are scattered to extra nodes past the end of the first axis.
        overflow_node = (self.shape[0] + order, *[order] * (d - 1))
        dimension_numbers = lax.ScatterDimensionNumbers(tuple(range(1, d + 1)), (), tuple(range(d)))

        def add_chunk(grids: list[Array], part: Any) -> tuple[list[Array], None]:
            start, high, low, chunk_masses = part
            coordinates = self.to_cell_coordinates(high, low)
            is_valid = jnp.arange(chunk_size, dtype=jnp.int32) < points.get_length() - start
            inside = self.contains(coordinates, order // 2) & is_valid
            coordinates = [
                jnp.where(inside, c, overflow_node[k]) for k, c in enumerate(coordinates)
            ]
            first_nodes, weights = _compute_stencil(coordinates, order)

            def add_masses(grid: Array, mass: Array | None) -> Array:
                updates = jnp.ones(chunk_size, dtype) if mass is None else mass.astype(dtype)
                for axis in range(d):
                    updates = updates[..., None] * jnp.stack(weights[axis], axis=-1).reshape(
                        chunk_size, *[1] * axis, order
                    )

                def scatter(start: Array, increments: Array) -> Array:
                    nodes = jnp.stack(first_nodes, -1)
                    return lax.scatter_add(
                        start, nodes, increments, dimension_numbers, mode="promise_in_bounds"
                    )

                if dtype == np.float64:
                    return scatter(grid, updates)
                # A float32 cell accumulates 1% error over a million additions, so each chunk starts
                # from zero. In a large chunk, the multiple of 1/32 in each update is added
                # separately, which is exact.
                parts = [updates]
                if chunk_size > _SMALL_CHUNK_SIZE:
                    coarse = lax.stop_gradient(jnp.round(32 * updates) / 32)
                    parts = [coarse, updates - coarse]
                added = [scatter(jnp.zeros_like(grid), part) for part in parts]
                return grid + sum(lax.optimization_barrier(added) if len(added) > 1 else added)

            return [add_masses(*pair) for pair in zip(grids, chunk_masses, strict=True)], None

        empty = jnp.zeros((self.shape[0] + 2 * order, *self.shape[1:]), dtype)
        rows = list(points.high), None if points.low is None else list(points.low), masses
        parts = jnp.arange(0, size, chunk_size, jnp.int32), *jax.tree.map(split_chunks, rows)
        return jnp.stack(control_flow.scan(add_chunk, [empty] * len(masses), parts)[0])[
            :, : self.shape[0]
        ]

    def interpolate(self, field: Array, coordinates: list[Array], order: int) -> Array:
        """Interpolate `field` at cell coordinates. The result is undefined outside the grid."""
        d, count = len(self.shape), len(coordinates[0])
        dimension_numbers = lax.GatherDimensionNumbers(tuple(range(1, d + 1)), (), tuple(range(d)))

        def interpolate_chunk(coordinates: list[Array]) -> Array:
            inside = self.contains(coordinates, order // 2)
            first_nodes, weights = _compute_stencil(
                [jnp.where(inside, coordinate, order) for coordinate in coordinates], order
            )
            nodes, window = jnp.stack(first_nodes, -1), (order,) * d
            values = lax.gather(field, nodes, dimension_numbers, window, mode="promise_in_bounds")
            for axis in reversed(range(d)):
                terms = [
                    values[..., i] * w.reshape(-1, *[1] * axis) for i, w in enumerate(weights[axis])
                ]
                values = sum(terms[1:], terms[0])
            return values

        chunk_size = self._get_chunk_size(count)
        if chunk_size == count or get_mesh(coordinates):
            return interpolate_chunk(coordinates)
        size = -(-count // chunk_size) * chunk_size
        chunks = [pad_last_axis(row, size).reshape(-1, chunk_size) for row in coordinates]
        return lax.map(jax.checkpoint(interpolate_chunk, prevent_cse=False), chunks).ravel()[:count]

    def _get_chunk_size(self, count: int) -> int:
        """Return the points per chunk, as a divisor of `count` where a large one exists."""
        is_large_grid = (
            self.centre.dtype == np.float32 and math.prod(self.shape) > _MAX_CACHED_NODES
        )
        is_large = is_accelerator_backend() or is_large_grid
        limit = _LARGE_CHUNK_SIZE if is_large else _SMALL_CHUNK_SIZE
        min_chunk_count = -(-count // limit)
        chunk_counts = range(min_chunk_count, (2 if is_large else 4) * min_chunk_count)
        return next((count // k for k in chunk_counts if count % k == 0), limit)

    def compute_node_offsets(self, whitening: Array) -> list[Array]:
        """Compute the whitened node offsets, in the FFT order of a circular convolution."""
        axes = self._make_sparse_axes([np.fft.fftfreq(size) * size for size in self.shape])
        steps = matmul(whitening, self.basis)
        return [sum(row[j] * axis for j, axis in enumerate(axes)) for row in steps]  # type: ignore[misc]

    def get_node_positions(self) -> list[Array]:
        """Return the node positions per axis. Requires a diagonal `basis`."""
        axes = self._make_sparse_axes([np.arange(size) - size // 2 for size in self.shape])
        return [self.centre[k] + self.basis[k, k] * axis for k, axis in enumerate(axes)]

    def sample_kernel(self, kernel: MultivariateKernel, whitening: Array) -> Array:
        """Evaluate the kernel profile at the node offsets."""
        return kernel.profile(self.compute_node_offsets(whitening))

    def get_frequencies(self) -> list[Array]:
        """Return the frequencies per axis in cycles per cell, in the layout of `rfft`."""
        *others, last = self.shape
        return self._make_sparse_axes(
            [*(np.fft.fftfreq(size) for size in others), np.fft.rfftfreq(last)]
        )

    def get_deconvolution_filter(self, order: int) -> Array:
        """Return the filter that inverts the mean smoothing by B-splines of total order `order`."""
        return math.prod([jnp.sinc(axis) ** -order for axis in self.get_frequencies()])  # type: ignore[return-value]

    def rfft(self, fields: Array) -> Array:
        return jnp.fft.rfftn(fields, axes=range(-len(self.shape), 0))

    def irfft(self, spectra: Array) -> Array:
        return jnp.fft.irfftn(spectra, self.shape, axes=range(-len(self.shape), 0))

    def _make_sparse_axes(self, values: list[np.ndarray]) -> list[Array]:
        axes = np.meshgrid(*values, indexing="ij", sparse=True)
        return [jnp.asarray(axis, self.centre.dtype) for axis in axes]


def _compute_stencil(coordinates: list[Array], order: int) -> tuple[list[Array], list[list[Array]]]:
    """Return, per axis, the first node index of each point's stencil and the stencil weights."""
    anchors = [jnp.floor(coordinate + order % 2 / 2) for coordinate in coordinates]
    weights = [
        _compute_stencil_weights(coordinate - node, order)
        for coordinate, node in zip(coordinates, anchors, strict=True)
    ]
    return [node.astype(jnp.int32) - (order - 1) // 2 for node in anchors], weights


def _compute_stencil_weights(t: Array, order: int) -> list[Array]:
    """Return the stencil weights at the fractional offset `t`.

    Order 2 is linear, 3 is quadratic interpolation (no smoothing), and 4 is the cubic B-spline.
    """
    s = 1 - t
    if order == 3:
        return [-t * s / 2, s * (1 + t), t * (1 + t) / 2]
    if order == 2:
        return [s, t]
    return [s**3 / 6, 2 / 3 - t * t * (1 - t / 2), 2 / 3 - s * s * (1 - s / 2), t**3 / 6]
