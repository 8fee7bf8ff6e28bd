"""The state behind a `Regression`, and its local fits on padded arrays."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._core.axes.unbounded import divide_scaled
from jaxkde._core.backend import (
    AnyArray,
    get_namespace,
    pad_last_axis,
    pytree,
    static_field,
    to_device,
    unpad,
)
from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.numerics import matmul, stop_gradient
from jaxkde._core.pairwise_kernel import PairwiseKernel
from jaxkde._core.points import Points, add_positions
from jaxkde._core.polynomials import LocalFit, PolynomialBasis
from jaxkde._core.symbolic_shapes import support_symbolic_query_count
from jaxkde._core.zero_weights import differentiate_zero_weights
from jaxkde._estimators.base import KernelEstimator
from jaxkde._estimators.derivatives import differentiate_in_queries
from jaxkde.engines import KernelSum, Sum

# The largest response of a zero-weight row, in multiples of `response_unit`.
_MAX_RESPONSE_RATIO = 1e6


@pytree
class RegressionEstimator(KernelEstimator):
    """A polynomial of `degree`, fitted to the responses with the weights wᵢ K_H(x - xᵢ)."""

    # y = Σ response_origin + response_unit · responses, with `responses` of order one or less.
    # `responses` has shape (k, size). The others have shape (k,), or () if y has shape (n,).
    responses: Array
    response_origin: tuple[Array, Array]
    response_unit: Array
    degree: int = static_field(default=0)
    # For several responses, a tuple of names.
    response_name: Hashable = static_field(default=None)
    # Whether y had shape (n,). Otherwise every result has an axis of k responses after the queries.
    is_response_flat: bool = static_field(default=True)

    def list_repr_fields(self) -> list[str]:
        count = self.responses.shape[-2]
        responses = [] if self.is_response_flat else [f"{count} response{'s' * (count > 1)}"]
        return [*super().list_repr_fields(), f"degree={self.degree}", *responses]

    @property
    def basis(self) -> PolynomialBasis:
        return PolynomialBasis(tuple(self.continuous_columns), self.degree)

    def fit_polynomial(self, sums: KernelSum) -> LocalFit:
        return fit_local_polynomial(self.basis, sums)

    def compute_means(self, sums: KernelSum) -> Array:
        """Compute m̂ in the units of `responses`, from the evaluated sums of `make_sum`."""
        return _compute_means(self.basis, self.is_response_flat, sums)

    @differentiate_zero_weights
    def compute_padded_loo_means(self, rows: Array | None = None) -> Array:
        """Compute `loo_predict` in the units of `responses`, at `rows` or every padded row."""
        return self.compute_means(self.engine(self.make_loo_sum(rows)))

    @differentiate_zero_weights
    def compute_padded_fit(self, rows: Array | None = None) -> tuple[Array, Array]:
        """Compute m̂ in the units of `responses`, and the leverages, at `rows` or every row."""
        points = self.dataset.points
        sums = self.engine(self.make_sum(points if rows is None else points.take(rows)))
        return self.compute_means(sums), _compute_leverages(
            self.strip_static_metadata(), sums, rows
        )

    def strip_static_metadata(self) -> Self:
        return dataclasses.replace(super().strip_static_metadata(), response_name=None)

    @property
    def error_unit(self) -> Array:
        """The scalar that converts an error of `with_unit_responses` to a criterion's units."""
        return self.response_unit if self.is_response_flat else to_device(1.0)

    def with_unit_responses(self) -> Self:
        """Return a copy with `response_unit` 1, so that squared responses stay in range.

        Responses of shape (n, k) get variance 1, so that their errors can be averaged.
        """
        responses = self.responses
        if not self.is_response_flat:
            responses = _scale_to_unit_variance(responses, self.dataset)
        unit = to_device(np.ones(self.response_unit.shape))
        return dataclasses.replace(self, responses=responses, response_unit=unit)

    def to_single_response(self, feature: str, advice: str) -> Self:
        """Convert y of shape (n, 1) to shape (n,). Raise `ValueError` for several responses."""
        if self.is_response_flat:
            return self
        if len(self.responses) > 1:
            raise ValueError(
                f"{feature} needs one response, and y has {len(self.responses)} columns; {advice}"
            )
        return self.select_response(0)

    def select_response(self, index: int) -> Self:
        """Restrict y of shape (n, k) to its column `index`, of shape (n,)."""
        parts = self.responses[:, None], self.response_origin, self.response_unit
        responses, origin, unit = jax.tree.map(lambda part: part[index], parts)
        fields = {"responses": responses, "response_origin": origin, "response_unit": unit}
        return dataclasses.replace(self, is_response_flat=True, **fields)

    def make_sum(self, queries: Points | None) -> Sum:
        return dataclasses.replace(
            super().make_sum(queries),
            values=self.responses,
            basis=self.basis if self.degree else None,
        )

    def subsample(self, rows: np.ndarray) -> Self:
        subset = super().subsample(rows)
        responses = pad_last_axis(np.asarray(self.responses)[:, rows], subset.dataset.points.size)
        return dataclasses.replace(subset, responses=to_device(responses))

    def to_original_units(self, means: Array, shape: tuple[int, ...]) -> AnyArray:
        """Convert padded `means` to the units of y, and unpad them to `shape`."""
        offsets, origin = _multiply_by_unit(means, self.response_unit), list(self.response_origin)
        if self.is_response_flat:
            return unpad(add_positions(origin, offsets, self.response_unit), shape)
        origin = [part[None] for part in origin]
        return unpad(add_positions(origin, offsets, self.response_unit[None]), shape)

    @support_symbolic_query_count
    @differentiate_zero_weights
    def compute_padded_means(self, queries: Points) -> Array:
        """Compute m̂ at `queries`, in the units of `responses`."""
        return self.compute_means(self.engine(self.make_sum(queries)))

    @support_symbolic_query_count
    @differentiate_zero_weights
    def compute_padded_derivative(self, queries: Points) -> Array:
        """Compute `Regression.derivative` at `queries`, in the units of y."""
        if self.degree:
            sums = self.engine(self.make_sum(queries))
            is_flat = self.is_response_flat, self.schema.is_flat
            gradients = _compute_gradients(self.basis, *is_flat, sums, self.bandwidth)
        else:
            gradients = differentiate_in_queries(type(self).compute_padded_means, self, queries, 1)
        return _multiply_by_unit(gradients, self.response_unit)


def split_responses(
    responses: Points, dataset: WeightedDataset, is_flat: bool
) -> tuple[Array, tuple[Array, Array], Array]:
    """Compute the fields `responses`, `response_origin` and `response_unit`."""
    offsets, log_weights = responses.get_offsets(), dataset.get_log_weights()
    xp = get_namespace(offsets, log_weights)
    valid_mask = log_weights[None] != -xp.inf
    minimum = stop_gradient(xp.where(valid_mask, offsets, xp.inf).min(axis=1, keepdims=True))
    maximum = stop_gradient(xp.where(valid_mask, offsets, -xp.inf).max(axis=1, keepdims=True))
    # The value nearest 0: subtracting the mean would cancel the digits of small responses.
    centre = xp.clip(0, minimum, maximum).astype(responses.high.dtype)
    max_offset = xp.maximum(maximum - centre, centre - minimum)
    unit = xp.where(max_offset > 0, max_offset, 1)
    if dataset.zero_weights is not None:  # The derivative in a zero weight needs its response.
        is_in_range = abs(offsets - centre) / _MAX_RESPONSE_RATIO < unit
        valid_mask = valid_mask | (dataset.get_usable_mask()[None] & is_in_range)
    scaled = to_device(xp.where(valid_mask, offsets - centre, 0) / unit)
    shape = () if is_flat else (responses.dimension,)
    origin = responses.origin.reshape(shape), to_device(centre.reshape(shape))
    return scaled, origin, to_device(unit.reshape(shape))


def average_squared_errors(means: Array, responses: Array) -> Array:
    """Average the squared errors of (m,) or (m, k) `means` over the (k, m) `responses`.

    A NaN prediction gives NaN, which stays out of the gradient of a loss that masks it.
    """
    means = means.reshape(responses.shape[::-1]).T
    errors = jnp.where(jnp.isnan(means), 0, responses - means)
    return (errors**2 + jnp.where(jnp.isnan(means), jnp.nan, 0)).mean(axis=0)


@jax.jit
def _scale_to_unit_variance(responses: Array, dataset: WeightedDataset) -> Array:
    """Divide each response by its weighted standard deviation, unless it is constant."""
    compute_means = jax.vmap(dataset.compute_mean)
    variances = compute_means((responses - compute_means(responses)[:, None]) ** 2)
    is_constant = variances < jnp.finfo(variances.dtype).tiny ** 0.5
    return responses / jnp.sqrt(jnp.where(is_constant, 1, variances))[:, None]


def fit_local_polynomial(basis: PolynomialBasis, sums: KernelSum) -> LocalFit:
    """Solve the weighted least-squares problem at each query, from its moments in `sums`."""
    return LocalFit.from_moments(
        basis, sums.total.T, None if sums.centres is None else sums.centres.T
    )


def _flag_undefined(sums: KernelSum) -> Array:
    """Return NaN for a query whose kernel sum is zero or NaN, and 0 for the others.

    Adding this term keeps the NaN out of the gradient of a loss that masks such queries.
    """
    return jnp.where((sums.total[:, 0] == 0) | jnp.isnan(sums.log_shift), jnp.nan, 0)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compute_means(basis: PolynomialBasis, is_response_flat: bool, sums: KernelSum) -> Array:
    means = fit_local_polynomial(basis, sums).evaluate().T + _flag_undefined(sums)[:, None]
    return means[:, 0] if is_response_flat else means


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _compute_gradients(
    basis: PolynomialBasis,
    is_response_flat: bool,
    is_flat: bool,
    sums: KernelSum,
    bandwidth: Bandwidth,
) -> Array:
    """Compute the gradient in x: -H⁻ᵀ times that of the polynomial in u = H⁻¹ (q - x)."""
    fit = fit_local_polynomial(basis, sums)
    gradients = -jnp.stack(
        [fit.evaluate((k,)).T + _flag_undefined(sums)[:, None] for k in basis.columns], axis=2
    )
    if bandwidth.is_diagonal:
        gradients = divide_scaled(gradients, bandwidth.factor[None, None, basis.columns])
    else:
        gradients = matmul(gradients, bandwidth.inverse())
    gradients = gradients[:, 0] if is_response_flat else gradients
    return gradients[..., 0] if is_flat else gradients


@jax.jit
def _compute_leverages(
    estimator: RegressionEstimator, sums: KernelSum, rows: Array | None
) -> Array:
    """Compute the weight of yᵢ in m̂(xᵢ), the diagonal of the smoother matrix."""
    log_weights = estimator.dataset.get_log_weights()
    valid_mask = log_weights != -jnp.inf
    coordinates = estimator.domain.get_coordinates(
        estimator.dataset.points, valid_mask, is_source=True
    )
    log_self_term = PairwiseKernel(estimator.domain, estimator.bandwidth, None).log_kernel(
        estimator.kernel, coordinates, coordinates
    )
    log_self_term = (log_weights + log_self_term)[slice(None) if rows is None else rows]
    log_fractions = jnp.where(log_self_term == -jnp.inf, -jnp.inf, log_self_term - sums.log[:, 0])
    return jnp.exp(log_fractions) * estimator.fit_polynomial(sums).compute_self_weight()


@jax.jit
def _multiply_by_unit(values: Array, unit: Array) -> Array:
    """Multiply by a scalar `unit`, or by one of shape (k,) along axis 1."""
    return values * unit.reshape(1, *unit.shape, *[1] * (values.ndim - 1 - unit.ndim))
