"""Support for arrays that are sharded across several devices."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jaxkde._core.backend import AnyArray, pad_last_axis


def get_mesh(*trees: Any) -> AbstractMesh | None:
    """Return the first multi-device mesh of any leaf; None if it is manual or there is none."""
    for leaf in jax.tree.leaves(trees):
        if isinstance(leaf, Array):
            mesh = jax.typeof(leaf).sharding.mesh
            if mesh.size > 1 and AxisType.Manual not in mesh.axis_types:
                return mesh
    return None


def get_row_partition(mesh: Any, array: AnyArray) -> PartitionSpec:
    """Partition the last axis of `array`, which indexes points, across all devices of `mesh`."""
    return PartitionSpec(*[None] * (array.ndim - 1), mesh.axis_names)


def pad_for_mesh(mesh: Any, array: Array, fill: float = 0) -> Array:
    """Pad the last axis to a multiple of the device count of `mesh`."""
    return pad_last_axis(array, -(-array.shape[-1] // mesh.size) * mesh.size, fill)


def to_auto_axes(mesh: Any) -> Any:
    """Return `mesh` with automatic axes, whose shardings the compiler chooses."""
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def support_explicit_mesh[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Decorate a public function to accept and return arrays on a mesh with explicit axes.

    Explicit axes require an output sharding for every gather and sort, so `function` runs on
    automatic axes. A result is sharded along its first axis with the size of a sharded input
    axis.
    """

    @functools.wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        leaves, structure = jax.tree.flatten((args, list(kwargs.values())), is_opaque_container)
        context = jax.sharding.get_abstract_mesh()
        meshes = [
            context,
            *(_get_sharding(leaf).mesh for leaf in leaves if isinstance(leaf, Array)),
        ]
        mesh = next(
            (candidate for candidate in meshes if AxisType.Explicit in candidate.axis_types), None
        )
        if mesh is None:
            return function(*args, **kwargs)

        auto_mesh = to_auto_axes(mesh)
        axes_by_size: dict[int, Any] = {}
        with (
            contextlib.nullcontext() if context.empty else jax.sharding.use_abstract_mesh(auto_mesh)
        ):
            for k, leaf in enumerate(leaves):
                if isinstance(leaf, Array) and _get_sharding(leaf).mesh == mesh:
                    spec = _get_sharding(leaf).spec
                    axes_by_size |= {
                        size: axes for size, axes in zip(leaf.shape, spec, strict=False) if axes
                    }
                    leaves[k] = _cast_sharding(NamedSharding(auto_mesh, spec), leaf)
            positional_args, values = jax.tree.unflatten(structure, leaves)
            result = function(*positional_args, **dict(zip(kwargs, values, strict=True)))

        def restore_sharding(leaf: Any) -> Any:
            if not isinstance(leaf, Array) or _get_sharding(leaf).mesh != auto_mesh:
                return leaf
            sharded_axis = next(
                (k for k, size in enumerate(leaf.shape) if size in axes_by_size), None
            )
            spec = (
                ()
                if sharded_axis is None
                else (*[None] * sharded_axis, axes_by_size[leaf.shape[sharded_axis]])
            )
            return _cast_sharding(NamedSharding(mesh, PartitionSpec(*spec)), leaf)

        return jax.tree.map(restore_sharding, result)

    return wrapped


def is_opaque_container(node: Any) -> bool:
    """Treat as a leaf any dict, which flattening would sort, and any long list of numbers."""
    return isinstance(node, dict) or (isinstance(node, list | tuple) and len(node) > 16)


def _get_sharding(array: Array) -> Any:
    return jax.typeof(array).sharding


@functools.partial(jax.jit, static_argnums=0)
def _cast_sharding(sharding: NamedSharding, array: Array) -> Array:
    """Move `array` between explicit and automatic axes, differentiably.

    Only `reshard` converts the type of a cotangent back, and it accepts no automatic axes.
    """
    if AxisType.Explicit in sharding.mesh.axis_types:
        return jax.sharding.reshard(array, sharding)
    replicated = jax.sharding.reshard(array, sharding.update(spec=PartitionSpec()))
    return lax.with_sharding_constraint(replicated, sharding)
