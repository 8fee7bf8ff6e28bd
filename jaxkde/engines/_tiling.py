"""Run a tile function over all pairs in bounded memory."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkde._core import control_flow
from jaxkde._core.backend import pad_last_axis
from jaxkde._core.compilation import is_accelerator_backend
from jaxkde._core.numerics import reduce_all_over_batch
from jaxkde._core.sharding import get_mesh
from jaxkde.engines._base import KernelSum
from jaxkde.engines._ring import ring_reduce
from jaxkde.engines._tiles import MAX_UNROLLED_COLUMNS, TileOperand, merge_tiles

TileFunction = Callable[[TileOperand, TileOperand], KernelSum]
# Queries per recomputed block, on a CPU and on an accelerator.
RECOMPUTE_BLOCK_SIZES = (64, 1024)
# Tile sizes are rounded up to a multiple of the SIMD width.
_VECTOR_WIDTH = 16


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The maximum numbers of pairs and of sources per tile."""

    max_pair_count: int
    max_source_count: int
    # Matrix products are bound by memory traffic unless a tile has this many queries per column.
    # It takes precedence over `pairs`.
    matmul_queries_per_column: int = 0
    # Whether the tile function is a matrix product, and so forms no array of pairs per column.
    is_matmul: bool = False

    def get_max_query_count(self, source_tiles: TileOperand) -> int:
        """Return the maximum queries per tile, reduced if the columns are not unrolled."""
        _, d, source_count = source_tiles.high.shape
        if self.is_matmul:
            return max(1, self.max_pair_count // source_count, self.matmul_queries_per_column * d)
        array_count = 1 if d <= MAX_UNROLLED_COLUMNS else d // 2
        return max(1, self.max_pair_count // (source_count * array_count))


def sum_tiles(
    tile: TileFunction, tiling: Tiling, queries: TileOperand, sources: TileOperand
) -> KernelSum:
    """Sum `tile` over all pairs. Queries outside `queries.recompute_mask`, if set, get zero."""
    if mesh := get_mesh(queries, sources):
        return ring_reduce(mesh, functools.partial(sum_tiles, tile, tiling), queries, sources)
    if queries.recompute_mask is not None:
        recompute_mask, queries = queries.recompute_mask, queries._replace(recompute_mask=None)
        shapes = jax.eval_shape(functools.partial(sum_tiles, tile, tiling), queries, sources)
        zeros = jax.tree.map(lambda part: jnp.zeros(part.shape, part.dtype), shapes)
        return recompute_masked(tile, tiling, queries, sources, zeros, recompute_mask)
    source_tiles = _split_tiles(sources, tiling.max_source_count)
    query_tiles = _split_tiles(queries, tiling.get_max_query_count(source_tiles))
    tile_sums = _map_tiles(lambda block: _sum_query_tile(tile, block, source_tiles), query_tiles)
    query_count = queries.high.shape[1]
    return jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:])[:query_count], tile_sums)


def recompute_masked(
    tile: TileFunction,
    tiling: Tiling,
    queries: TileOperand,
    sources: TileOperand,
    sums: KernelSum,
    recompute_mask: Array,
) -> KernelSum:
    """Recompute `sums` where `recompute_mask` is true, at a cost proportional to that count."""
    if get_mesh(queries, sources):
        return _recompute_on_mesh(
            tile, tiling, queries._replace(recompute_mask=recompute_mask), sources, sums
        )
    query_count, source_tiles = len(recompute_mask), _split_tiles(sources, tiling.max_source_count)
    block_size = min(
        tiling.get_max_query_count(source_tiles),
        query_count,
        RECOMPUTE_BLOCK_SIZES[is_accelerator_backend()],
    )

    def sum_block(indices: Array) -> KernelSum:
        block_queries = jax.tree.map(lambda part: jnp.take(part, indices, -1, mode="clip"), queries)
        return _sum_query_tile(tile, block_queries, source_tiles)

    return update_masked(sum_block, sums, recompute_mask, block_size)


def update_masked[Results](
    compute_block: Callable[[Array], Results], results: Results, mask: Array, block_size: int
) -> Results:
    """Replace the rows of `results` in the (m,) `mask`, at a cost proportional to their count.

    `compute_block` maps `block_size` indices to their rows. It must tolerate the index m.
    """
    count = len(mask)

    def update_block(block: Array) -> Results:
        def skip() -> Results:
            return jax.tree.map(lambda s: jnp.zeros((block_size, *s.shape[1:]), s.dtype), results)

        is_empty = reduce_all_over_batch(block[0] == count)
        return control_flow.cond(is_empty, skip, lambda: compute_block(block))

    def update_selected() -> Results:
        # Unselected rows get an out-of-range index: it sorts last, and the scatter drops it.
        indices = jnp.where(mask, jnp.arange(count, dtype=jnp.int32), count)
        indices = pad_last_axis(
            lax.sort(indices, is_stable=False), -(-count // block_size) * block_size, count
        )
        return jax.tree.map(
            lambda old, new: old.at[indices].set(new.reshape(-1, *old.shape[1:]), mode="drop"),
            results,
            _map_tiles(update_block, indices.reshape(-1, block_size)),
        )

    return control_flow.cond(reduce_all_over_batch(~mask.any()), lambda: results, update_selected)


def _recompute_on_mesh(
    tile: TileFunction, tiling: Tiling, queries: TileOperand, sources: TileOperand, sums: KernelSum
) -> KernelSum:
    recompute_mask = queries.recompute_mask
    assert recompute_mask is not None

    def recompute_selected() -> KernelSum:
        return sum_tiles(tile, tiling, queries, sources).where(recompute_mask, sums)

    return control_flow.cond(
        reduce_all_over_batch(~recompute_mask.any()), lambda: sums, recompute_selected
    )


def _sum_query_tile(
    tile: TileFunction, queries: TileOperand, source_tiles: TileOperand
) -> KernelSum:
    """Sum one tile of queries over all source tiles."""
    parts = _map_tiles(lambda sources: tile(queries, sources), source_tiles, prefetch=True)
    if len(parts.total) == 1:
        return KernelSum(parts.log_shift[0], parts.total[0])
    return merge_tiles(parts, source_tiles.values)


def _split_tiles(operand: TileOperand, limit: int) -> TileOperand:
    """Split into equal tiles of about `limit` points or fewer, stacked on a new first axis."""
    point_count = operand.high.shape[-1]
    tile_count = max(1, -(-point_count // limit))
    tile_size = max(1, -(-point_count // tile_count))
    if tile_count > 1 and tile_size > 4 * _VECTOR_WIDTH:
        tile_size = -(-tile_size // _VECTOR_WIDTH) * _VECTOR_WIDTH
        tile_count = -(-point_count // tile_size)
    if operand.log_weights is not None:
        operand = operand._replace(
            log_weights=pad_last_axis(operand.log_weights, tile_count * tile_size, -jnp.inf)
        )

    def split(array: Array) -> Array:
        padded = pad_last_axis(array, tile_count * tile_size)
        return jnp.moveaxis(padded.reshape(*array.shape[:-1], tile_count, tile_size), -2, 0)

    return jax.tree.map(split, operand)


def _map_tiles[Results](
    function: Callable[[Any], Results], tiles: Any, prefetch: bool = False
) -> Results:
    """Map `function` over the first axis of `tiles`, rematerializing each tile in reverse mode.

    `prefetch` slices each tile one step ahead. Otherwise XLA fuses the slicing into the loop
    over sources and does not vectorize it, which is 10 times slower.
    """
    first = jax.tree.map(lambda t: t[0], tiles)
    if len(jax.tree.leaves(tiles)[0]) == 1:
        return jax.tree.map(lambda part: part[None], function(first))
    step = jax.checkpoint(function, prevent_cse=False)
    if not prefetch:
        return lax.map(step, tiles)
    next_tiles = jax.tree.map(lambda t: jnp.roll(t, -1, axis=0), tiles)
    return control_flow.scan(lambda tile, next_tile: (next_tile, step(tile)), first, next_tiles)[1]
