"""A ring reduction over a device mesh: queries and partial sums rotate past fixed sources."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from jaxkde._core.sharding import get_row_partition, pad_for_mesh
from jaxkde.engines._base import KernelSum
from jaxkde.engines._tiles import TileOperand, merge_tiles


def ring_reduce(
    mesh: AbstractMesh,
    local_sum: Callable[[TileOperand, TileOperand], KernelSum],
    queries: TileOperand,
    sources: TileOperand,
) -> KernelSum:
    """Apply `local_sum` to every pair of query and source shards, and merge the results.

    After `mesh.size` steps, each query shard is back on its original device.
    """
    assert sources.log_weights is not None
    query_count = queries.high.shape[-1]
    sources = sources._replace(log_weights=pad_for_mesh(mesh, sources.log_weights, -jnp.inf))
    operands = jax.tree.map(lambda part: pad_for_mesh(mesh, part), (queries, sources))
    permutation = [(k, (k + 1) % mesh.size) for k in range(mesh.size)]

    def reduce_shard(queries: TileOperand, sources: TileOperand) -> KernelSum:
        def sum_and_rotate(carry: tuple[TileOperand, KernelSum], _: None) -> tuple[Any, None]:
            query_shard, partial_sums = carry
            stacked = jax.tree.map(
                lambda *parts: jnp.stack(parts), partial_sums, local_sum(query_shard, sources)
            )
            return lax.ppermute(
                (query_shard, merge_tiles(stacked, sources.values)), mesh.axis_names, permutation
            ), None

        shift, total = jax.tree.leaves(jax.eval_shape(local_sum, queries, sources))
        empty_sums = KernelSum(
            jnp.full_like(shift, jnp.finfo(shift.dtype).min), jnp.zeros_like(total)
        )
        step = jax.checkpoint(sum_and_rotate, prevent_cse=False)
        return lax.scan(step, (queries, empty_sums), length=mesh.size)[0][1]

    sums = jax.shard_map(
        reduce_shard,
        mesh=mesh,
        in_specs=jax.tree.map(lambda part: get_row_partition(mesh, part), operands),
        out_specs=PartitionSpec(mesh.axis_names),
        check_vma=False,
    )(*operands)
    return jax.tree.map(lambda part: part[:query_count], sums)
