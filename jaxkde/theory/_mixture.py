"""Mixtures of normal densities."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import ndtr

from jaxkde._core.backend import (
    AnyArray,
    get_float_dtype,
    get_namespace,
    pytree,
    to_device,
)
from jaxkde._core.bandwidth import validate_factor
from jaxkde._core.conversion import read_numbers
from jaxkde._core.extended_precision import subtract_origin
from jaxkde._core.numerics import matmul, require_valid, stop_gradient
from jaxkde._core.points import add_positions
from jaxkde._core.random_draws import draw_indices, read_shape
from jaxkde._core.type_aliases import FloatArray, Numbers, Shape
from jaxkde._inputs.arrays import read_queries
from jaxkde._inputs.schema import Schema
from jaxkde.theory._univariate_density import UnivariateDensity

# Panel edges around each component, in standard deviations.
_KNOT_OFFSETS = (-7.0, -4.5, -3.0, -1.5, 0.0, 1.5, 3.0, 4.5, 7.0)


@jax.tree_util.register_pytree_node_class
class NormalMixture:
    """The density f(x) = Σₖ wₖ N(x; μₖ, Sₖ Sₖᵀ), as a pytree.

    Args:
        weights: Non-negative weights, shape (k,), which are normalised to sum to 1.
        means: Component means, shape (k,) or (k, d).
        scales: Standard deviations, shape (k,) or (k, d); or invertible matrices Sₖ, such as
            Cholesky factors of the covariances, shape (k, d, d).

    Example:
        >>> from jaxkde import theory
        >>> round(float(theory.NormalMixture([1, 1], [-1, 1], [0.5, 0.5]).cdf(0.0)), 4)
        0.5
    """

    weights: Array
    # The means are `origin + offsets`, of shapes (d,) and (k, d); see `extended_precision`.
    origin: Array
    offsets: Array
    factors: Array
    schema: Schema

    def __init__(self, weights: Numbers, means: Numbers, scales: Numbers) -> None:
        self._initialize(
            _read_array(weights, "the weights"),
            _read_array(means, "the means"),
            _read_array(scales, "the scales"),
        )

    def _initialize(self, weights: AnyArray, means: AnyArray, scales: AnyArray) -> None:
        """Validate the parsed arguments and set the fields."""
        count, dimension = len(means), math.prod(means.shape[1:])
        shapes = ((count,), (count, dimension), (count, dimension, dimension))
        if (
            means.ndim > 2
            or not means.size
            or weights.shape != (count,)
            or scales.shape not in shapes
        ):
            raise ValueError(
                "a mixture needs weights (k,), means (k,) or (k, d), and scales (k,), (k, d) or "
                f"(k, d, d); got {weights.shape}, {means.shape} and {scales.shape}"
            )
        self.schema = Schema(dimension, is_flat=means.ndim == 1)
        is_valid = ((weights >= 0) & (weights < np.inf)).all() & (weights.sum() > 0)
        weights = require_valid(
            is_valid, weights, "the weights must be finite, non-negative, and not all 0"
        )
        self.weights = to_device(weights / weights.sum())
        means = require_valid((abs(means) < np.inf).all(), means, "the means must be finite")
        means = means.reshape(count, dimension)
        origin = stop_gradient(means[0]).astype(get_float_dtype())
        self.origin, self.offsets = to_device(origin), subtract_origin(origin[None], means)
        self.factors = _read_factors(scales, dimension)

    def tree_flatten(self) -> tuple[tuple[Array, ...], Schema]:
        """Return the array leaves and the static schema, for JAX's pytree protocol."""
        return (self.weights, self.origin, self.offsets, self.factors), self.schema

    @classmethod
    def tree_unflatten(cls, schema: Schema, leaves: Any) -> Self:
        """Invert `tree_flatten`, without validating `leaves`."""
        mixture = object.__new__(cls)
        mixture.weights, mixture.origin, mixture.offsets, mixture.factors = leaves
        mixture.schema = schema
        return mixture

    def __repr__(self) -> str:
        return f"NormalMixture({len(self.weights)} components, d = {self.schema.column_count})"

    @property
    def means(self) -> Array:
        """The component means, shape (k,) or (k, d) as given."""
        means = self.origin[None] + self.offsets
        return means[:, 0] if self.schema.is_flat else means

    @property
    def scales(self) -> Array:
        """Standard deviations, shape (k,), if `means` has shape (k,); else Sₖ, shape (k, d, d)."""
        return self.factors[:, 0, 0] if self.schema.is_flat else self.factors

    @property
    def covariances(self) -> Array:
        """The component covariances Sₖ Sₖᵀ, shape (k, d, d)."""
        return matmul(self.factors, self.factors.mT)

    def pdf(self, x: Numbers) -> Array:
        """Evaluate the density.

        Args:
            x: Queries, shape (...) if `means` has shape (k,), else (..., d).

        Returns:
            f(x), shape (...).

        Example:
            >>> from jaxkde import theory
            >>> round(float(theory.NormalMixture([1], [0], [1]).pdf(0.0)), 4)
            0.3989
        """
        queries, shape = read_queries(x, self.schema)
        return _compute_pdf(self, subtract_origin(self.origin[None], queries)).reshape(shape)

    def cdf(self, x: Numbers) -> Array:
        """Evaluate the cumulative distribution function.

        Args:
            x: Queries, shape (...) if `means` has shape (k,), else (..., d).

        Returns:
            P(X ≤ x), shape (...).

        Raises:
            ValueError: If any Sₖ is not diagonal. If the scales are traced, the result is NaN.

        Example:
            >>> from jaxkde import theory
            >>> round(float(theory.NormalMixture([1], [0], [1]).cdf(1.0)), 4)
            0.8413
        """
        queries, shape = read_queries(x, self.schema)
        off_diagonal = self.factors * (1 - jnp.eye(self.schema.column_count))[None]
        message = "the cdf of correlated normal components has no closed form; use diagonal scales"
        offsets = require_valid(
            (off_diagonal == 0).all(), subtract_origin(self.origin[None], queries), message
        )
        deviations = abs(jnp.diagonal(self.factors, axis1=1, axis2=2))
        probabilities = ndtr((offsets[:, None] - self.offsets[None]) / deviations[None]).prod(
            axis=2
        )
        return matmul(probabilities, self.weights).reshape(shape)

    def sample(self, key: Array, shape: Shape = ()) -> FloatArray:
        """Draw random samples.

        Args:
            key: A JAX random key.
            shape: The number of samples, or their batch shape.

        Returns:
            Samples of shape `shape` if `means` has shape (k,), else (*shape, d). They are NumPy
            float64 if float32 cannot resolve the scales at the magnitude of the means.

        Example:
            >>> import jax
            >>> from jaxkde import theory
            >>> theory.NormalMixture([1], [[0, 5]], [1]).sample(jax.random.key(0), 3).shape
            (3, 2)
        """
        shape = read_shape(shape)
        centres, noise = _draw_components(self, key, math.prod(shape))
        resolution = abs(self.factors).max(axis=2).min()
        draws = add_positions([self.origin[None], centres], noise, resolution)
        return draws.reshape(shape if self.schema.is_flat else (*shape, self.schema.column_count))


def compute_normal_logpdf(offsets: Array, covariance: Array) -> Array:
    """Compute log N(offset; 0, covariance), shape (m,), for (m, d) `offsets`."""
    if len(covariance) == 1:
        return (
            -(offsets[:, 0] ** 2 / covariance[0, 0] + jnp.log(2 * math.pi * covariance[0, 0])) / 2
        )
    cholesky_factor = jnp.linalg.cholesky(covariance)
    squares = (solve_triangular(cholesky_factor, offsets.T, lower=True) ** 2).sum(axis=0)
    return (
        -(squares + len(cholesky_factor) * math.log(2 * math.pi)) / 2
        - jnp.log(jnp.diag(cholesky_factor)).sum()
    )


def compute_convolved_pdf(mixture: NormalMixture, offsets: Array, added_covariance: Array) -> Array:
    """Compute the density of X + N(0, added_covariance) at (m, d) `offsets` from the origin."""
    log_densities = jax.vmap(
        lambda mean, covariance: compute_normal_logpdf(
            offsets - mean[None], covariance + added_covariance
        )
    )(mixture.offsets, mixture.covariances)
    return matmul(mixture.weights, jnp.exp(log_densities))


@jax.jit
def _compute_pdf(mixture: NormalMixture, offsets: Array) -> Array:
    return compute_convolved_pdf(mixture, offsets, jnp.zeros_like(mixture.factors[0]))


@jax.jit(static_argnums=2)
def _draw_components(mixture: NormalMixture, key: Array, count: int) -> tuple[Array, Array]:
    """Draw the offsets of random components and the noise to add to them, both (count, d)."""
    choice_key, noise_key = jax.random.split(key)
    component_indices = draw_indices(choice_key, mixture.weights, count)
    noise = jax.random.normal(
        noise_key, (count, 1, mixture.schema.column_count), mixture.factors.dtype
    )
    return mixture.offsets[component_indices], (mixture.factors[component_indices] * noise).sum(
        axis=2
    )


def _read_array(values: Any, label: str) -> AnyArray:
    array = read_numbers(values, label)
    return array.reshape(1) if array.ndim == 0 else array


def _read_factors(scales: AnyArray, dimension: int) -> Array:
    """Validate `scales` and expand it to matrices of shape (k, d, d)."""
    xp = get_namespace(scales)
    if scales.ndim == 3:
        with np.errstate(invalid="ignore"):
            is_invertible = (xp.linalg.slogdet(stop_gradient(scales))[0] != 0).all()
        return validate_factor(scales, is_invertible, "the scale matrices must be invertible")
    is_positive = (scales > 0).all()
    diagonal = xp.where(np.eye(dimension, dtype=bool)[None], scales.reshape(len(scales), -1, 1), 0)
    return validate_factor(diagonal, is_positive, "the scales must be positive")


@pytree
class UnivariateMixture(UnivariateDensity):
    """A univariate normal mixture, with `means` and `scales` in multiples of `unit`."""

    weights: Array
    means: Array
    scales: Array

    @property
    def mixture(self) -> NormalMixture:
        leaves = (self.weights, jnp.zeros(1), self.means[:, None], self.scales[:, None, None])
        return NormalMixture.tree_unflatten(Schema(1, is_flat=True), leaves)

    def evaluate_on_panels(self, anchor: Array, steps: Array) -> Array:
        peak_densities = self.weights / (self.scales * math.sqrt(2 * math.pi))
        total = jnp.zeros_like(steps)
        for k in range(len(peak_densities)):
            z = ((anchor - self.means[k]) + steps) / self.scales[k]
            total += peak_densities[k] * jnp.exp(-z * z / 2)
        return total

    def roughness(self, order: int) -> Array:
        # The derivative of order 2r of N(x; 0, s²) is a Hermite polynomial times the density.
        pair_scales = jnp.hypot(self.scales[:, None], self.scales[None])
        z = (self.means[:, None] - self.means[None]) / pair_scales
        previous, hermite = jnp.zeros_like(z), jnp.exp(-z * z / 2) / math.sqrt(2 * math.pi)
        for degree in range(2 * order):
            previous, hermite = hermite, z * hermite - degree * previous
        pairs = jnp.outer(self.weights, self.weights) * hermite / pair_scales ** (2 * order + 1)
        return (-1) ** order * pairs.sum()


@jax.jit
def to_univariate_mixture(mixture: NormalMixture) -> UnivariateMixture:
    """Convert a one-dimensional `mixture` to units of its largest standard deviation."""
    mixture = jax.tree.map(to_device, mixture)
    scales = abs(mixture.factors[:, 0, 0])
    unit = stop_gradient(scales.max())
    means, scales = mixture.offsets[:, 0] / unit, scales / unit
    knots = jnp.sort(
        stop_gradient(means[:, None] + jnp.outer(scales, jnp.array(_KNOT_OFFSETS))).ravel()
    )
    return UnivariateMixture(mixture.origin[0], unit, knots, mixture.weights, means, scales)
