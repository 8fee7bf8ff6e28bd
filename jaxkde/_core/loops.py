"""Loops that run in Python for NumPy arrays and compile their body once for JAX arrays."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxkde._core import control_flow
from jaxkde._core.backend import AnyArray


def repeat_step[State](xp: Any, step: Callable[[State], State], state: State, count: int) -> State:
    """Apply `step` to `state` `count` times. Reverse-mode differentiation is supported."""
    if xp is not np:
        return control_flow.scan(lambda state, _: (step(state), None), state, length=count)[0]
    for _ in range(count):
        state = step(state)
    return state


def sum_terms(xp: Any, term: Callable[[AnyArray], AnyArray], items: np.ndarray) -> AnyArray:
    """Compute Σ term(item) with one term's intermediates in memory, also under `grad`."""
    if xp is np:
        return sum(map(term, items))
    return lax.map(jax.checkpoint(term, prevent_cse=False), xp.asarray(items)).sum(axis=0)


def map_items[Item](xp: Any, function: Callable[[Item], AnyArray], items: Item) -> AnyArray:
    """Apply `function` along the first axis of the pytree `items`, and stack the results."""
    if xp is not np:
        return lax.map(function, items)
    leaves, structure = jax.tree.flatten(items)
    return np.stack(
        [function(jax.tree.unflatten(structure, item)) for item in zip(*leaves, strict=True)]
    )
