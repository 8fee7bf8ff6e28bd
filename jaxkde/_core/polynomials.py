"""Local polynomial fits: the moments to sum over pairs, and their least-squares solution."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

Monomial = tuple[int, ...]
# A term is dropped if the spread of the weighted rows is below this fraction of their distance.
_MIN_RELATIVE_SPREAD = 1e-5
# A pivot below this many ulps of its diagonal entry is rounding error.
_PIVOT_TOLERANCE_ULPS = 64


@dataclasses.dataclass(frozen=True)
class PolynomialBasis:
    """The monomials in `columns` up to `degree`, as tuples of columns: (0, 0, 1) is u₀² u₁."""

    columns: tuple[int, ...]
    degree: int

    def _list_monomials(self, degree: int) -> list[Monomial]:
        by_degree = (
            itertools.combinations_with_replacement(self.columns, k) for k in range(degree + 1)
        )
        return list(itertools.chain.from_iterable(by_degree))

    @functools.cached_property
    def monomials(self) -> list[Monomial]:
        return self._list_monomials(self.degree)

    def list_terms(self, value_count: int) -> list[tuple[Monomial, int]]:
        """List the sums that a fit needs, as pairs of a monomial and a value index.

        The products of two basis monomials come first, with index 0 for no value. Each basis
        monomial times each value follows, with indices from 1 to `value_count`.
        """
        gram_terms = [(monomial, 0) for monomial in self._list_monomials(2 * self.degree)]
        return gram_terms + [
            (factor, row + 1) for row in range(value_count) for factor in self.monomials
        ]

    def make_gram_matrix(self, moment_sums: Sequence[Array]) -> list[list[Array]]:
        """Arrange `moment_sums`, in the order of `list_terms`, into the Gram matrix."""
        term_indices = {
            monomial: k for k, monomial in enumerate(self._list_monomials(2 * self.degree))
        }
        return [
            [moment_sums[term_indices[tuple(sorted(a + b))]] for b in self.monomials]
            for a in self.monomials
        ]


def evaluate_monomial(monomial: Monomial, offsets: Any, start: Array | float = 1.0) -> Array:
    """Compute `start` times the product of `offsets[k]` over the columns k of `monomial`."""
    return math.prod([offsets[k] for k in monomial], start=start)  # type: ignore[return-value]


class LocalFit(NamedTuple):
    """A weighted least-squares fit per query. Queries run along the last axis of each array."""

    basis: PolynomialBasis
    # The expansion point of the monomials, relative to the query.
    centres: Array
    # Shape (monomials, k, ...), for k values per row.
    coefficients: Array
    # The equivalent kernel: a row's weight is its normalised kernel weight times the dot product of
    # `equivalent` with its monomials.
    equivalent: Array
    # The smallest pivot, relative to its value for well-conditioned rows.
    conditioning: Array

    @classmethod
    def from_moments(
        cls, basis: PolynomialBasis, moment_sums: Array, centres: Array | None
    ) -> "LocalFit":
        """Solve from the sums of `basis.list_terms(k)`, shape (terms, ...).

        Terms in which the fit is rank-deficient are dropped smoothly.
        """
        size, dtype = len(basis.monomials), moment_sums.dtype
        means = moment_sums / jnp.where(moment_sums[:1] == 0, 1, moment_sums[:1])
        if size == 1:
            return cls(basis, means[:0], means[None, 1:], jnp.ones_like(means[:1]), means[0])
        if centres is None:
            centres = jnp.zeros((max(basis.columns, default=0) + 1, *moment_sums.shape[1:]), dtype)
        gram = jnp.array(basis.make_gram_matrix(list(means)))
        squares = {
            k: gram[i, i] + centres[k] ** 2 for i, k in enumerate(basis.columns[: size - 1], 1)
        }
        query_monomials = jnp.stack(
            [
                evaluate_monomial(monomial, -centres, jnp.ones_like(means[0]))
                for monomial in basis.monomials
            ]
        )

        # Gaussian elimination in order of degree, so that high-degree terms are dropped first.
        eye = np.eye(size, dtype=dtype).reshape(size, size, *[1] * (moment_sums.ndim - 1))
        augmented = jnp.concatenate([gram, jnp.broadcast_to(eye, gram.shape)], axis=1)
        value_means = means[len(basis.list_terms(0)) :]
        value_means = value_means.reshape(len(value_means) // size, size, *means.shape[1:])
        coefficients = jnp.zeros_like(value_means.swapaxes(0, 1))
        equivalent = jnp.zeros_like(query_monomials)
        conditioning = jnp.ones_like(means[0])
        for k, monomial in enumerate(basis.monomials):
            row = augmented[k]
            scale = abs(evaluate_monomial(monomial, squares, jnp.ones_like(means[0])))
            min_pivot = (
                _MIN_RELATIVE_SPREAD**2 * scale
                + _PIVOT_TOLERANCE_ULPS * jnp.finfo(dtype).eps * gram[k, k]
            )
            inverse = _compute_damped_inverse(row[k], abs(min_pivot))
            augmented -= (augmented[:, k] * inverse[None])[:, None] * row[None]
            direction = row[size:] * inverse[None]
            coefficients += direction[:, None] * (row[None, size:] * value_means).sum(axis=1)[None]
            equivalent += direction * (row[size:] * query_monomials).sum(axis=0, keepdims=True)
            conditioning = jnp.minimum(conditioning, row[k] / scale)
        return cls(basis, centres, coefficients, equivalent, conditioning)

    def evaluate(self, derivative: Monomial = ()) -> Array:
        """Evaluate the k fits at the query, differentiated in u along `derivative`; (k, ...)."""
        return self._evaluate_at_query(self.coefficients, derivative)

    def compute_self_weight(self) -> Array:
        """Compute the weight of a row at the query, divided by its normalised kernel weight."""
        return self._evaluate_at_query(self.equivalent[:, None], ())[0]

    def compute_squared_weights(self, moment_sums: Array) -> Array:
        """Compute Σ (equivalent · monomials)² from sums of `list_terms(0)` about `centres`."""
        gram = jnp.array(self.basis.make_gram_matrix(list(moment_sums)))
        return (self.equivalent[:, None] * gram * self.equivalent[None]).sum(axis=(0, 1))

    def _evaluate_at_query(self, coefficients: Array, derivative: Monomial) -> Array:
        total = jnp.zeros_like(coefficients[0])
        for coefficient, monomial in zip(coefficients, self.basis.monomials, strict=True):
            remaining, factor = list(monomial), 1
            for column in derivative:
                factor *= remaining.count(column)
                if factor:
                    remaining.remove(column)
            if factor:
                offsets = -self.centres[:, None]
                total += evaluate_monomial(tuple(remaining), offsets, factor * coefficient)
        return total


def _compute_damped_inverse(pivot: Array, min_pivot: Array) -> Array:
    """Compute 1 / pivot, damped smoothly to zero below `min_pivot`."""
    # The second limit keeps 1 / pivot² finite in the gradient.
    is_usable = pivot > jnp.maximum(min_pivot / 100, float(jnp.finfo(pivot.dtype).tiny) ** 0.45)
    pivot = jnp.where(is_usable, pivot, 1)
    return jnp.where(
        is_usable, 1 / (pivot * (1 + jnp.where(is_usable, min_pivot / pivot, 0) ** 4)), 0
    )
