"""Decorators that make a public function independent of the JAX context of its caller."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxkde._core.backend import device_put, is_traced
from jaxkde._core.sharding import is_opaque_container, support_explicit_mesh


@functools.singledispatch
def narrow_to_working_precision(value: Any) -> Any:
    """Convert a float64 model if x64 is now off. `_serialization` registers the model types."""
    return value


def adapt_to_context[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Decorate `function` to follow the precision and the device of its caller.

    Strict promotion and `debug_nans` are meant for the caller's code, so they are off inside:
    masks multiply floats, and NaN marks padding and invalid traced input.
    """

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Result:
        device = _get_committed_device((args, list(kwargs.values())))
        with (
            jax.numpy_dtype_promotion("standard"),
            jax.debug_nans(False),
            contextlib.nullcontext() if device is None else jax.default_device(device),
        ):
            result = function(
                *map(narrow_to_working_precision, args),
                **{name: narrow_to_working_precision(value) for name, value in kwargs.items()},
            )
            if device is None:
                return result
            return jax.tree.map(functools.partial(_commit_array, device), result)

    return wrapped


def make_entry_point[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Apply `adapt_to_context` and `support_explicit_mesh` to a public function."""
    return adapt_to_context(support_explicit_mesh(function))


def _get_committed_device(arguments: Any) -> Any:
    """Return the device of the first committed array; None if there is none, or on a mesh."""
    devices = [
        leaf.devices()
        for leaf in jax.tree.leaves(arguments, is_opaque_container)
        if isinstance(leaf, Array) and not is_traced(leaf) and leaf.committed
    ]
    return next(iter(devices[0])) if devices and max(map(len, devices)) == 1 else None


def _commit_array(device: Any, leaf: Any) -> Any:
    """Commit `leaf` to `device`, unless it is already committed or is no concrete JAX array."""
    is_uncommitted = isinstance(leaf, Array) and not is_traced(leaf) and not leaf.committed
    return device_put(leaf, device) if is_uncommitted else leaf
