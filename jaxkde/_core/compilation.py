"""Variants of `jit` and `vmap` for compute-intensive functions."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

# XLA defaults to 256 bits even where the CPU has 512, which are 1.6 times as fast on a tile.
_COMPILER_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
# An alias that tests replace to run the accelerator paths on a CPU.
_get_default_backend = jax.default_backend


def jit_with_cpu_options[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Compile `function`, whose first argument is static, with 512-bit vectors if possible.

    JAX accepts compiler options only on the outermost `jit`.
    """
    nested = jax.jit(function, static_argnums=0)
    outermost = jax.jit(function, static_argnums=0, compiler_options=_COMPILER_OPTIONS)

    @functools.wraps(function)
    def compiled(static: Any, *args: Any) -> Result:
        return (nested if is_transforming() else outermost)(static, *args)

    return compiled


def keep_compiled[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Run `function` as one compiled call where `disable_jit` turns loops into Python loops."""
    compiled = jax.jit(function)

    @functools.wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not jax.config.jax_disable_jit:
            return function(*args, **kwargs)
        with jax.disable_jit(False):
            return compiled(*args, **kwargs)

    return wrapped


def is_accelerator_backend() -> bool:
    """Return whether the default backend is an accelerator, which favours few, large steps."""
    return _get_default_backend() != "cpu"


def is_transforming() -> bool:
    """Return whether the caller is inside a JAX transform such as `jit`, `grad` or `vmap`."""
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return current != get_opaque_trace_state()


@contextlib.contextmanager
def use_eager_float64() -> Iterator[None]:
    """Run eagerly, even inside `jit`, and in float64 so that sums and FFTs are accurate."""
    with jax.core.eval_context(), jax.enable_x64(True):
        yield


def limit_vmap_batch[Result](
    function: Callable[..., Result], max_batch_size: int
) -> Callable[..., Result]:
    """Make `vmap` run `function` on at most `max_batch_size` elements at once. It has no VJP."""
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def apply_in_batches(axis_size: int, is_batched: Any, *args: Any) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(args)
        flags = jax.tree.leaves(is_batched)

        def call_element(batched: list[Any], inner: Callable[..., Result]) -> Result:
            remaining = iter(batched)
            pairs = zip(leaves, flags, strict=True)
            element_leaves = [next(remaining) if flag else leaf for leaf, flag in pairs]
            return inner(*jax.tree.unflatten(structure, element_leaves))

        batched = [leaf for leaf, flag in zip(leaves, flags, strict=True) if flag]
        if max_batch_size <= 1:
            result = jax.lax.map(functools.partial(call_element, inner=wrapped), batched)
        else:
            result = jax.lax.map(
                functools.partial(call_element, inner=function), batched, batch_size=max_batch_size
            )
        return result, jax.tree.map(lambda _: True, result)

    return wrapped
