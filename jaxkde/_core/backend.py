"""Array placement (host, device or trace), and transfers and padding that compile nothing."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

# A NumPy or JAX array, for code that runs in NumPy float64 on host input and in JAX otherwise.
type AnyArray = Any

# XLA's CPU client copies a NumPy buffer that has a smaller alignment.
_ALIGNMENT_BYTES = 64


def static_field(default: Any = dataclasses.MISSING) -> Any:
    """Declare a field of a `pytree` class as static metadata rather than a leaf."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static_field,))
def pytree[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and register it as a pytree node.

    The children are its non-static fields, unless it defines `_flatten` and `_unflatten`.
    """
    needs_repr = cls.__repr__ is object.__repr__
    frozen = dataclasses.dataclass(frozen=True, eq=False, repr=needs_repr)(cls)
    if not hasattr(frozen, "_flatten"):
        return jax.tree_util.register_dataclass(frozen)
    jax.tree_util.register_pytree_with_keys(frozen, frozen._flatten, frozen._unflatten)  # type: ignore[attr-defined]
    return frozen


def get_float_dtype() -> np.dtype:
    """Return the working precision, which follows `jax_enable_x64`."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_on_host(*trees: Any) -> bool:
    """Return whether NumPy can read every leaf without a device transfer."""
    return not is_traced(*trees) and all(
        isinstance(leaf.device, jax.Device) and _is_host_device(leaf.device)
        for leaf in jax.tree.leaves(trees)
        if isinstance(leaf, jax.Array)
    )


def is_readable(*trees: Any) -> bool:
    """Return whether this process can fetch every leaf, from any device.

    Precision depends on this: origins and bounds are small, and are added in NumPy float64.
    `is_on_host` decides only whether a large array is cheap to read.
    """
    return not is_traced(*trees) and all(
        leaf.is_fully_addressable or leaf.is_fully_replicated
        for leaf in jax.tree.leaves(trees)
        if isinstance(leaf, jax.Array)
    )


def _is_host_device(device: Any) -> bool:
    return device.platform == "cpu"


def _has_host_default_device() -> bool:
    default = jax.config.jax_default_device or jax.default_backend()
    return default == "cpu" if isinstance(default, str) else _is_host_device(default)


def keep_on_host(*trees: Any) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which new arrays stay on the CPU, provided that `trees` are there.

    Host input is thereby summarised in float64 also if the default device is an accelerator.
    """
    if _has_host_default_device() or not is_on_host(*trees):
        return contextlib.nullcontext()
    try:
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    except RuntimeError:  # `jax_platforms` excludes the CPU.
        return contextlib.nullcontext()


def move_to_default_device[Tree](tree: Tree) -> Tree:
    """Transfer the arrays that were made under `keep_on_host`."""
    if _has_host_default_device():
        return tree
    return jax.tree.map(
        lambda leaf: device_put(np.asarray(leaf)) if is_on_host(leaf) else leaf, tree
    )


def get_namespace(*arrays: AnyArray) -> Any:
    """Return `jax.numpy` if any of `arrays` is a JAX array, else `numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def to_float64_on_host(array: AnyArray) -> AnyArray:
    """Convert a host array to NumPy float64, and return any other array unchanged."""
    return np.asarray(array, np.float64) if is_on_host(array) else array


def fetch_float64(array: AnyArray) -> AnyArray:
    """Convert a small array on any device to NumPy float64, unless it is not `is_readable`."""
    if not is_readable(array):
        return array
    return np.asarray(array if is_on_host(array) else jax.device_get(array), np.float64)


def to_namespace(xp: Any, tree: Any) -> Any:
    """Convert the leaves of `tree` to NumPy arrays if `xp` is NumPy."""
    return jax.device_get(tree) if xp is np else tree


def to_device(array: AnyArray) -> jax.Array:
    """Convert to a JAX array in the working precision that stays concrete inside `jit`."""
    if isinstance(array, jax.Array):
        return array.astype(get_float_dtype())
    return device_put(np.array(array, get_float_dtype()))


def device_put(tree: Any, sharding: Any = None) -> Any:
    """Transfer NumPy arrays to JAX. The result may alias them, so they must not be shared."""
    if is_traced(tree):
        return tree
    with jax.ensure_compile_time_eval():
        return jax.device_put(tree, sharding)


def cache_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    """Cache NumPy results and return new views, since JAX ties an array to its first dtype."""
    cached = functools.cache(function)
    return functools.wraps(function)(lambda *args: jax.tree.map(np.ndarray.view, cached(*args)))


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype, filled_count: int) -> np.ndarray:
    """Allocate an array that `device_put` need not copy, with `[..., filled_count:]` zeroed."""
    size = math.prod(shape) * dtype.itemsize
    buffer = np.empty(size + _ALIGNMENT_BYTES, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT_BYTES
    array = buffer[start : start + size].view(dtype).reshape(shape)
    array[..., filled_count:] = 0
    return array


def get_padded_size(size: int) -> int:
    """Round `size` up to one of a few sizes per octave, so similar sizes share a compilation."""
    if size <= 256:
        return max(32, 1 << (size - 1).bit_length())
    if 512 < size <= 1024:
        return next(step for step in (640, 800, 1024) if step >= size)
    per_octave = 2 if size <= 512 else 4 if size <= 2048 else 8 if size <= 16384 else 32
    step = (1 << ((size - 1).bit_length() - 1)) // per_octave
    return -(-size // step) * step


def pad_last_axis(array: AnyArray, size: int, fill: float = 0) -> AnyArray:
    """Pad the last axis to `size` with `fill`."""
    padding = size - array.shape[-1]
    if not padding:
        return array
    xp = get_namespace(array)
    return xp.concatenate([array, xp.full((*array.shape[:-1], padding), fill, array.dtype)], -1)


def unpad(array: AnyArray, shape: tuple[int, ...]) -> AnyArray:
    """Remove the padding from the first axis and reshape that axis to `shape`."""
    size, full_shape = math.prod(shape), shape + array.shape[1:]
    if array.shape == full_shape:
        return array
    # JAX would compile a slice for every new size.
    if isinstance(array, jax.Array) and is_on_host(array):
        return device_put(np.asarray(array)[:size].reshape(full_shape))
    return array[:size].reshape(full_shape)
