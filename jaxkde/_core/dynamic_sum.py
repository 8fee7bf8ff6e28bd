"""A sum over a data-dependent number of batches, with derivatives of every order in both modes.

Reverse mode cannot pass a `while_loop`. But the derivative of a sum of local terms is the sum of
their derivatives, and its transpose is such a sum too, with gathers and scatters exchanged. So one
primitive is closed under differentiation, and each derivative is one more pass over the batches.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxkde._core.control_flow import fori_loop, unify_varying_axes

# A batch is a tuple of arrays. An operand is gathered, or an output scattered, along its first axis
# by one entry of that tuple. None stands for the whole array.
type Selector = int | None
type Batch = tuple[Array, ...]
# `loop(plan, body, state)` calls `state = body(batch, state)` for each batch.
type Loop = Callable[[Any, Callable[[Batch, Any], Any], Any], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class _Definition:
    """The static part of a sum. Its operands are the leaves of the plan, then the term's inputs."""

    loop: Loop
    plan_structure: Any
    term: Callable[[Batch, list[Array]], Sequence[Array]]
    input_selectors: tuple[Selector, ...]
    output_selectors: tuple[Selector, ...]
    output_types: tuple[Any, ...]

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        count = self.plan_structure.num_leaves
        return list(operands[:count]), list(operands[count:])


def sum_batches(
    loop: Loop,
    plan: Any,
    term: Callable[..., Array],
    inputs: Sequence[tuple[Any, Selector]],
    value: Array | jax.ShapeDtypeStruct,
    output_selector: Selector,
) -> Array:
    """Give `value` the derivatives of Σ term(batch, *inputs) over the batches of `loop`.

    Args:
        loop: Enumerates the batches. Neither it nor `term` may close over traced values.
        plan: The pytree that `loop` takes. It is treated as a constant.
        term: The contribution of one batch, from the gathered inputs.
        inputs: Pairs of a pytree and the selector of its leaves.
        value: The sum itself, which the caller computed while it made the plan; or only its type.
        output_selector: Where the contributions are added.

    Returns:
        `value`. The sum is evaluated again only for derivatives, or if `value` is a type.
    """
    is_type = isinstance(value, jax.ShapeDtypeStruct)
    value = jnp.zeros(value.shape, value.dtype) if is_type else value
    # In a `shard_map`, the transpose of this cast sums the gradient of a shared input.
    plan, trees, value = unify_varying_axes((plan, [tree for tree, _ in inputs], value))
    plan_leaves, plan_structure = jax.tree.flatten(lax.stop_gradient(plan))
    leaves, structure = jax.tree.flatten(trees)
    definition = _Definition(
        loop,
        plan_structure,
        lambda batch, leaves: [term(batch, *jax.tree.unflatten(structure, leaves))],
        tuple(selector for tree, selector in inputs for _ in jax.tree.leaves(tree)),
        (output_selector,),
        (jax.typeof(value),),
    )
    (total,) = _bind(definition, [*plan_leaves, *leaves])
    return total if is_type else _replace_primal(total, value)


def loop_over_range(count: Array, body: Callable[[Batch, Any], Any], state: Any) -> Any:
    """The `Loop` whose batches are (0,) to (`count` - 1,)."""
    return fori_loop(jnp.int32(0), count, lambda k, state: body((k,), state), state)


@jax.custom_jvp
def _replace_primal(differentiable: Array, value: Array) -> Array:
    return value


@_replace_primal.defjvp
def _replace_primal_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _replace_primal(*primals), tangents[0]


def _bind(definition: _Definition, operands: Sequence[Any]) -> list[Array]:
    return _sum_primitive.bind(*map(jnp.asarray, operands), definition=definition)


def _evaluate(*operands: Array, definition: _Definition) -> list[Array]:
    plan, inputs = definition.split(operands)

    def add_batch(batch: Batch, totals: list[Array]) -> list[Array]:
        pairs = zip(inputs, definition.input_selectors, strict=True)
        terms = definition.term(batch, [x if k is None else x[batch[k]] for x, k in pairs])
        return [
            total + term if k is None else total.at[batch[k]].add(term)
            for total, term, k in zip(totals, terms, definition.output_selectors, strict=True)
        ]

    zeros = [ad.zeros_like_aval(output) for output in definition.output_types]
    return definition.loop(jax.tree.unflatten(definition.plan_structure, plan), add_batch, zeros)


def _fix_inputs(
    definition: _Definition, batch: Batch, inputs: Sequence[Any], free: Sequence[int]
) -> Callable[..., list[Array]]:
    """Return the term as a function of the inputs at the indices `free`."""

    def term(*values: Array) -> list[Array]:
        replaced = dict(zip(free, values, strict=True))
        return list(definition.term(batch, [replaced.get(i, x) for i, x in enumerate(inputs)]))

    return term


def _differentiate(primals: Any, tangents: Any, *, definition: _Definition) -> Any:
    tangents, selectors = definition.split(tangents)[1], definition.input_selectors
    free = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def tangent_term(batch: Batch, gathered: list[Array]) -> list[Array]:
        inputs, directions = gathered[: len(selectors)], gathered[len(selectors) :]
        term = _fix_inputs(definition, batch, inputs, free)
        return jax.jvp(term, [inputs[i] for i in free], directions)[1]

    derivative = dataclasses.replace(
        definition, term=tangent_term, input_selectors=(*selectors, *(selectors[i] for i in free))
    )
    return _bind(definition, primals), _bind(derivative, [*primals, *(tangents[i] for i in free)])


def _transpose(cotangents: Any, *operands: Any, definition: _Definition) -> list[Any]:
    (plan, inputs), selectors = definition.split(operands), definition.input_selectors
    linear = [i for i, x in enumerate(inputs) if ad.is_undefined_primal(x)]

    def transposed_term(batch: Batch, gathered: list[Array]) -> Sequence[Array]:
        term = _fix_inputs(definition, batch, gathered[: len(selectors)], linear)
        return jax.vjp(term, *(gathered[i] for i in linear))[1](gathered[len(selectors) :])

    transposed = dataclasses.replace(
        definition,
        term=transposed_term,
        input_selectors=(*selectors, *definition.output_selectors),
        output_selectors=tuple(selectors[i] for i in linear),
        output_types=tuple(inputs[i].aval for i in linear),
    )
    # The term is linear in these inputs, so any value serves as the point of linearisation.
    inputs = [ad.zeros_like_aval(x.aval) if i in linear else x for i, x in enumerate(inputs)]
    results = _bind(transposed, [*plan, *inputs, *map(ad.instantiate_zeros, cotangents)])
    by_index = dict(zip(linear, results, strict=True))
    return [None] * len(plan) + [by_index.get(i) for i in range(len(inputs))]


def _map_over_batch(operands: Any, axes: Any, *, definition: _Definition) -> Any:
    """Run the members of a `vmap` in turn, so that its memory does not multiply."""
    mapped = {i: jnp.moveaxis(operands[i], k, 0) for i, k in enumerate(axes) if k is not None}
    results = lax.map(
        lambda member: _bind(definition, [member.get(i, x) for i, x in enumerate(operands)]), mapped
    )
    return results, [0] * len(results)


_sum_primitive = Primitive("sum_batches")
_sum_primitive.multiple_results = True
_sum_primitive.def_impl(_evaluate)
_sum_primitive.def_abstract_eval(lambda *_, definition: definition.output_types)
mlir.register_lowering(_sum_primitive, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_sum_primitive] = _differentiate
ad.primitive_transposes[_sum_primitive] = _transpose
batching.primitive_batchers[_sum_primitive] = _map_over_batch
