"""The engine that shards its input across devices."""

import dataclasses

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding

from jaxkde._core.compilation import jit_with_cpu_options
from jaxkde._core.points import Points
from jaxkde._core.sharding import get_row_partition, to_auto_axes
from jaxkde.engines._base import Engine, KernelSum, Sum
from jaxkde.engines._exact import Exact


@dataclasses.dataclass(frozen=True)
class Sharded(Engine):
    """Shard the rows and queries across a device mesh, and run `engine` on the shards.

    Input that is already sharded does not need this engine.

    Args:
        mesh: The device mesh, or None for all devices.
        engine: The engine to run on the sharded input.

    Raises:
        ValueError: If `mesh` or `engine` has the wrong type.

    Example:
        >>> import jaxkde as jk
        >>> round(float(jk.kde([1, 2, 4, 7], 1.0, engine=jk.engines.Sharded()).pdf(3)), 5)
        0.13452
    """

    mesh: Mesh | None = None
    engine: Engine = dataclasses.field(default_factory=Exact)

    def __post_init__(self) -> None:
        if not isinstance(self.mesh, Mesh | None) or not isinstance(self.engine, Engine):
            raise ValueError(f"Sharded takes a jax.sharding.Mesh and an Engine; got {self}")

    def __call__(self, problem: Sum) -> KernelSum:
        """Shard the points of `problem` and call `engine`. See `Engine.__call__`."""
        mesh = self.mesh or Mesh(np.array(jax.devices()), ("rows",))
        return _sum_sharded((to_auto_axes(mesh), self.engine), problem)

    def is_approximate(self, problem: Sum) -> bool:
        """Return whether `engine` approximates `problem`. See `Engine`."""
        return self.engine.is_approximate(problem)


@jit_with_cpu_options
def _sum_sharded(static_arguments: tuple[Mesh, Engine], problem: Sum) -> KernelSum:
    mesh, engine = static_arguments

    def shard_points(points: Points) -> Points:
        sharding = NamedSharding(mesh, get_row_partition(mesh, points.high))
        high, low = lax.with_sharding_constraint((points.high, points.low), sharding)
        return dataclasses.replace(points, high=high, low=low)

    dataset = dataclasses.replace(problem.dataset, points=shard_points(problem.dataset.points))
    queries = None if problem.queries is None else shard_points(problem.queries)
    return engine(dataclasses.replace(problem, dataset=dataset, queries=queries))
