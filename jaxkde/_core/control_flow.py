"""Variants of `lax` control flow that also work inside a user's `shard_map`.

There the type of an array includes the mesh axes over which it varies, and `lax` requires equal
types of branches and of loop carries. These functions cast each leaf to the union of those axes.
Outside `shard_map` they only call `lax`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

type VaryingAxes = list[frozenset[Any]]


def cond(
    condition: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """Apply `lax.cond`."""
    if not _is_inside_shard_map():
        return lax.cond(condition, if_true, if_false, *operands)
    axes = _unite_axes(_trace_axes(if_true, *operands), _trace_axes(if_false, *operands))
    return lax.cond(
        condition,
        lambda *inputs: _cast_to_varying(if_true(*inputs), axes),
        lambda *inputs: _cast_to_varying(if_false(*inputs), axes),
        *operands,
    )


def while_loop[State](
    should_continue: Callable[[State], Any], step: Callable[[State], State], state: State
) -> State:
    """Apply `lax.while_loop`."""
    state, cast = _unify_carry(step, state)
    return lax.while_loop(should_continue, lambda state: cast(step(state)), state)


def fori_loop[State](
    start: Any, stop: Any, step: Callable[[Any, State], State], state: State
) -> State:
    """Apply `lax.fori_loop`."""
    # The counter takes the axes of `stop` once the loop is traced.
    start = _cast_to_varying(start, _unite_axes(_get_axes(start), _get_axes(stop)))
    state, cast = _unify_carry(lambda state: step(jnp.asarray(start), state), state)
    return lax.fori_loop(start, stop, lambda index, state: cast(step(index, state)), state)


def scan[State](
    step: Callable[[State, Any], tuple[State, Any]],
    state: State,
    items: Any = None,
    length: int | None = None,
) -> tuple[State, Any]:
    """Apply `lax.scan`."""
    state, cast = _unify_carry(
        lambda state: step(state, jax.tree.map(lambda item: item[0], items))[0], state
    )

    def cast_step(state: State, item: Any) -> tuple[State, Any]:
        state, output = step(state, item)
        return cast(state), output

    return lax.scan(cast_step, state, items, length=length)


def unify_varying_axes[Tree](tree: Tree) -> Tree:
    """Cast every leaf to the mesh axes over which any of them varies."""
    if not _is_inside_shard_map():
        return tree
    axes = _get_axes(tree)
    return _cast_to_varying(tree, [frozenset().union(*axes)] * len(axes))


def _is_inside_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def _unify_carry(step: Callable[[Any], Any], state: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Return `state` cast to the axes at which `step` is stationary, and the cast itself."""
    if not _is_inside_shard_map():
        return state, lambda state: state
    axes = _get_axes(state)
    # With every leaf on every axis there is nothing to find, so the step need not be traced.
    all_axes = frozenset(jax.sharding.get_abstract_mesh().manual_axes)
    while any(leaf_axes != all_axes for leaf_axes in axes):
        previous_axes, axes = axes, _unite_axes(axes, _trace_axes(step, state))
        if axes == previous_axes:
            break
        state = _cast_to_varying(state, axes)
    return state, lambda state: _cast_to_varying(state, axes)


def _get_axes(tree: Any) -> VaryingAxes:
    return [jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree)]


def _unite_axes(first: VaryingAxes, second: VaryingAxes) -> VaryingAxes:
    return [left | right for left, right in zip(first, second, strict=True)]


def _trace_axes(function: Callable[..., Any], *inputs: Any) -> VaryingAxes:
    """Return the varying axes of each leaf of `function(*inputs)`, without computing it."""
    axes: VaryingAxes = []
    jax.eval_shape(lambda *inputs: axes.extend(_get_axes(function(*inputs))), *inputs)
    return axes


def _cast_to_varying(tree: Any, axes: VaryingAxes) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    missing_axes = [target - current for target, current in zip(axes, _get_axes(tree), strict=True)]
    cast_leaves = (
        lax.pcast(leaf, tuple(missing), to="varying")
        for leaf, missing in zip(leaves, missing_axes, strict=True)
    )
    return jax.tree.unflatten(structure, cast_leaves)
