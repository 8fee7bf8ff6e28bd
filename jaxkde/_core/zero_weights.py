"""One-sided derivatives with respect to weights that are zero.

A zero weight is stored as the log weight -inf, through which no derivative passes. Its derivative
is therefore taken in a second evaluation, in which the zero weights are tiny but positive. That
evaluation contributes only a tangent, so values and all other derivatives still equal those of the
dataset without the rows.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxkde._core import control_flow
from jaxkde._core.backend import is_traced
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.numerics import log_sum_exp, reduce_all_over_batch

# Maps (tangent, value) of the second evaluation and the true value to the true tangent.
type TangentMap = Callable[[Any, Any, Any], Any]


def differentiate_zero_weights[F: Callable[..., Any]](
    function: F, map_tangent: TangentMap = lambda tangent, *_: tangent
) -> F:
    """Give `function` its derivative with respect to the zero weights of its dataset.

    The arguments must be pytrees that hold at most one `WeightedDataset`, and the result a pytree
    of floating-point arrays. Nothing is added unless the weights are differentiated.
    """

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        nodes = jax.tree.leaves((args, kwargs), _is_dataset)
        zero_weights = next((node.zero_weights for node in nodes if _is_dataset(node)), None)
        if not is_traced(zero_weights):
            return function(*args, **kwargs)
        # Without `zero_weights`, a nested wrapper does not add the derivative again.
        args, kwargs = _map_datasets(
            lambda dataset: dataclasses.replace(dataset, zero_weights=None),
            (args, kwargs),
        )
        leaves, structure = jax.tree.flatten((args, kwargs))
        # A custom JVP must not close over tracers.
        tracers = {i: leaf for i, leaf in enumerate(leaves) if is_traced(leaf)}
        constants = [None if i in tracers else leaf for i, leaf in enumerate(leaves)]

        def evaluate(tracers: dict[int, Array], map_dataset: Callable[..., Any]) -> Any:
            arguments = jax.tree.unflatten(
                structure, [tracers.get(i, x) for i, x in enumerate(constants)]
            )
            args, kwargs = _map_datasets(map_dataset, arguments)
            return function(*args, **kwargs)

        value = function(*args, **kwargs)
        zeros = _make_zeros(
            evaluate, map_tangent, zero_weights, *lax.stop_gradient((tracers, value))
        )
        return jax.tree.map(jnp.add, value, zeros)

    return wrapped  # type: ignore[return-value]


def differentiate_zero_weights_in_log[F: Callable[..., Any]](function: F) -> F:
    """Like `differentiate_zero_weights`, for a log density, which a tiny weight can dominate."""
    return differentiate_zero_weights(
        function, lambda tangent, perturbed, value: tangent * compute_capped_ratio(perturbed, value)
    )


def scale_zero_weights(
    dataset: WeightedDataset, log_factors: Array, log_total: Array
) -> Array | None:
    """Return `zero_weights` after weighting by exp(`log_factors` - `log_total`)."""
    if dataset.zero_weights is None:
        return None
    ratios = compute_capped_ratio(*lax.stop_gradient((log_factors, log_total)))
    return jnp.where(dataset.zero_weights == 0, dataset.zero_weights * ratios, 1)


def compute_capped_ratio(log_numerator: Array, log_denominator: Array) -> Array:
    """Compute a ratio from logarithms, capped so that derivatives saturate and stay finite."""
    max_log_ratio = -0.6 * _get_log_perturbation(log_numerator.dtype)
    return jnp.exp(jnp.minimum(jnp.nan_to_num(log_numerator - log_denominator), max_log_ratio))


def _get_log_perturbation(dtype: Any) -> float:
    """Return the log of the weight that replaces zero, midway between 1 and underflow."""
    return math.log(jnp.finfo(dtype).tiny) / 2


def _is_dataset(node: Any) -> bool:
    return isinstance(node, WeightedDataset)


def _map_datasets(function: Callable[..., WeightedDataset], tree: Any) -> Any:
    return jax.tree.map(
        lambda node: function(node) if _is_dataset(node) else node, tree, is_leaf=_is_dataset
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _make_zeros(
    evaluate: Any, map_tangent: TangentMap, zero_weights: Array, tracers: Any, value: Any
) -> Any:
    """Return zeros like `value`, whose tangent is that of `evaluate` in `zero_weights`."""
    return jax.tree.map(jnp.zeros_like, value)


def _make_zeros_jvp(evaluate: Any, map_tangent: TangentMap, primals: Any, tangents: Any) -> Any:
    zero_weights, tracers, value = primals
    zeros = jax.tree.map(jnp.zeros_like, value)
    if isinstance(tangents[0], SymbolicZero):
        return zeros, zeros
    zero_mask, log_perturbation = zero_weights == 0, _get_log_perturbation(zero_weights.dtype)
    # d log w = dw / w. Half of 1 / w scales the input and half the output, so that forward and
    # reverse mode both stay far from underflow.
    scale = math.exp(-log_perturbation / 2)

    def evaluate_perturbed(zero_log_weights: Array) -> Any:
        def perturb_dataset(dataset: WeightedDataset) -> WeightedDataset:
            log_weights = jnp.where(zero_mask, zero_log_weights, dataset.get_log_weights())
            return dataset.with_log_weights(log_weights - log_sum_exp(log_weights))

        return evaluate(tracers, perturb_dataset)

    def compute_tangent() -> Any:
        perturbed, tangent = jax.jvp(
            evaluate_perturbed,
            (jnp.full_like(zero_weights, log_perturbation),),
            (scale * tangents[0],),
        )
        return map_tangent(jax.tree.map(lambda part: scale * part, tangent), perturbed, value)

    return zeros, control_flow.cond(
        reduce_all_over_batch(~zero_mask.any()), lambda: zeros, compute_tangent
    )


_make_zeros.defjvp(_make_zeros_jvp, symbolic_zeros=True)
