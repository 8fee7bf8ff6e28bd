"""A kernel sum over a list of pairs."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkde._core.backend import AnyArray, pad_last_axis, pytree, static_field
from jaxkde._core.multivariate_kernels import MultivariateKernel
from jaxkde._core.polynomials import PolynomialBasis, evaluate_monomial
from jaxkde.engines._base import KernelSum


@pytree
class PairList:
    """Per pair: the query index, query minus source, and the source's log weight and values."""

    query_indices: AnyArray
    differences: AnyArray
    log_weights: AnyArray
    values: AnyArray
    query_count: int = static_field()

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        """Concatenate the lists of consecutive batches of queries."""
        starts = np.cumsum([0, *(part.query_count for part in parts)], dtype=np.int32)
        query_indices = [
            part.query_indices + start for part, start in zip(parts, starts[:-1], strict=True)
        ]
        other_fields = [(part.differences, part.log_weights, part.values) for part in parts]
        fields = (
            np.concatenate(field, axis=-1)
            for field in (query_indices, *zip(*other_fields, strict=True))
        )
        return cls(*fields, int(starts[-1]))  # type: ignore[call-arg, arg-type]

    def select(self, mask: np.ndarray) -> Self:
        indices = np.flatnonzero(mask)
        return jax.tree.map(lambda field: field.take(indices, axis=-1), self)

    def pad(self) -> Self:
        """Pad to one of a few sizes, since each new shape is compiled."""
        size = _round_up_size(len(self.query_indices), 2**13)
        return type(self)(
            pad_last_axis(self.query_indices, size),
            pad_last_axis(self.differences, size),
            pad_last_axis(self.log_weights, size, -np.inf),
            pad_last_axis(self.values, size),
            _round_up_size(self.query_count, 2**12)
            if size < 2**17
            else _round_up_size(self.query_count, size // 16),
        )

    def sum(
        self, kernel: MultivariateKernel, whitening: Array, basis: PolynomialBasis | None
    ) -> KernelSum:
        """Sum weight × profile per query; `whitening` converts the differences to bandwidths."""
        offsets = [
            sum(row[j] * difference for j, difference in enumerate(self.differences))
            for row in whitening
        ]
        exponents = kernel.log_profile(offsets) + self.log_weights  # type: ignore[arg-type]
        shift = jax.ops.segment_max(
            lax.stop_gradient(exponents), self.query_indices, self.query_count
        )
        shift = jnp.maximum(shift, np.finfo(np.float32).min)
        terms = jnp.exp(exponents - shift[self.query_indices])

        def sum_per_query(pair_terms: Array) -> Array:
            return jax.ops.segment_sum(pair_terms, self.query_indices, self.query_count)

        centres, values = None, [1, *self.values]
        if basis is not None:
            mass = jnp.maximum(sum_per_query(terms), 1)
            centres = lax.stop_gradient(
                jnp.stack([sum_per_query(terms * u) / mass for u in offsets])
            )
            offsets = [
                u - centre[self.query_indices] for u, centre in zip(offsets, centres, strict=True)
            ]
        totals = [
            sum_per_query(evaluate_monomial(monomial, offsets, terms * values[row]))
            for monomial, row in (basis or PolynomialBasis((), 0)).list_terms(len(self.values))
        ]
        return KernelSum(shift, jnp.stack(totals, axis=1), None if centres is None else centres.T)


def _round_up_size(size: int, min_size: int) -> int:
    return max(min_size, 1 << (size - 1).bit_length())
