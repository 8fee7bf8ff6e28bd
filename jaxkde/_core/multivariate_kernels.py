"""Kernels in d dimensions: radial, or a product with one kernel per column."""

import abc
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._core.kernels import KERNELS_BY_NAME, Kernel, PolynomialKernel, custom, gaussian

type KernelLike = str | Kernel | Callable[[Array], Array]
# Scaled differences: a list of d arrays, which XLA fuses, or for large d one (d, ...) array.
type Offsets = list[Array] | Array

# A Gaussian is below 1e-3 of its peak at this radius, which is invisible in a plot.
_MAX_MARGIN = 4.0


def compute_squared_norm(offsets: Offsets) -> Array:
    if isinstance(offsets, list):
        return functools.reduce(operator.add, [column * column for column in offsets])
    return (offsets * offsets).sum(axis=0)


class MultivariateKernel(abc.ABC):
    """The interface of a kernel in a fixed dimension d, for engines and selectors."""

    @property
    @abc.abstractmethod
    def column_kernels(self) -> tuple[Kernel, ...]:
        """The univariate kernel of each column."""

    @abc.abstractmethod
    def log_profile(self, offsets: Offsets) -> Array:
        """Compute log K(u) + `log_area`."""

    @abc.abstractmethod
    def profile(self, offsets: Offsets) -> Array:
        """Compute the exponential of `log_profile`."""

    @property
    @abc.abstractmethod
    def log_area(self) -> float:
        """The log integral of the profile."""

    @property
    @abc.abstractmethod
    def log_roughness(self) -> float:
        """log ∫ K(u)² du."""

    @property
    @abc.abstractmethod
    def variances(self) -> np.ndarray:
        """The variance of each coordinate, shape (d,)."""

    @abc.abstractmethod
    def draw(self, key: Array, count: int) -> Array:
        """Draw samples from K, shape (count, d)."""

    @abc.abstractmethod
    def select_columns(self, columns: Sequence[int]) -> "MultivariateKernel":
        """Make a kernel of the same type for `columns`. It need not be the marginal kernel."""

    def to_gaussian(self) -> "MultivariateKernel":
        return RadialKernel(gaussian, len(self.column_kernels))

    @property
    def is_gaussian(self) -> bool:
        return all(kernel == gaussian for kernel in self.column_kernels)

    @property
    def is_polynomial(self) -> bool:
        return all(isinstance(kernel, PolynomialKernel) for kernel in self.column_kernels)

    @property
    def continuous(self) -> bool:
        return all(kernel.continuous for kernel in self.column_kernels)

    @property
    def margins(self) -> np.ndarray:
        """The radius by which an evaluation grid extends beyond the data, shape (d,)."""
        return np.array(
            [
                min(kernel.cutoff_radius, _MAX_MARGIN)
                if math.isinf(kernel.support)
                else kernel.support
                for kernel in self.column_kernels
            ]
        )

    @property
    def canonical_factors(self) -> np.ndarray:
        """The ratio of this kernel's AMISE-optimal bandwidth to the Gaussian's, shape (d,)."""
        deviations = np.sqrt(self.variances)
        d = deviations.size
        log_ratio = self.log_roughness + np.log(deviations).sum() + d / 2 * math.log(4 * math.pi)
        return np.exp(log_ratio / (d + 4)) / deviations


@dataclasses.dataclass(frozen=True)
class RadialKernel(MultivariateKernel):
    """K(u) proportional to `kernel.profile(|u|²)`."""

    kernel: Kernel
    dimension: int

    @property
    def column_kernels(self) -> tuple[Kernel, ...]:
        return (self.kernel,) * self.dimension

    def select_columns(self, columns: Sequence[int]) -> MultivariateKernel:
        return RadialKernel(self.kernel, len(columns))

    def log_profile(self, offsets: Offsets) -> Array:
        return self.kernel.log_profile(compute_squared_norm(offsets))

    def profile(self, offsets: Offsets) -> Array:
        return self.kernel.profile(compute_squared_norm(offsets))

    def draw(self, key: Array, count: int) -> Array:
        return self.kernel.draw(key, count, self.dimension)

    @property
    def log_area(self) -> float:
        return self.kernel.log_area(self.dimension)

    @property
    def log_roughness(self) -> float:
        return self.kernel.log_radial_roughness(self.dimension)

    @property
    def variances(self) -> np.ndarray:
        return np.full(self.dimension, self.kernel.radial_variance(self.dimension))


@dataclasses.dataclass(frozen=True)
class ProductKernel(MultivariateKernel):
    """K(u) = Πₖ factors[k](uₖ)."""

    factors: tuple[Kernel, ...]
    # The categorical columns, whose entries in `factors` are placeholders.
    discrete: tuple[int, ...] = ()
    # True if the user passed one kernel, and bounds, periods or categories required a product.
    is_implied: bool = False

    @property
    def canonical_factors(self) -> np.ndarray:
        if not self.discrete:
            return super().canonical_factors
        factors = np.ones(len(self.factors))
        if continuous_columns := [k for k in range(len(factors)) if k not in self.discrete]:
            factors[continuous_columns] = self.select_columns(continuous_columns).canonical_factors
        return factors

    def select_columns(self, columns: Sequence[int]) -> MultivariateKernel:
        discrete = tuple(index for index, k in enumerate(columns) if k in self.discrete)
        return ProductKernel(tuple(self.factors[k] for k in columns), discrete, self.is_implied)

    def to_gaussian(self) -> MultivariateKernel:
        if not self.discrete:
            return super().to_gaussian()
        return dataclasses.replace(self, factors=(gaussian,) * len(self.factors))

    @property
    def column_kernels(self) -> tuple[Kernel, ...]:
        return self.factors

    def log_profile(self, offsets: Offsets) -> Array:
        terms = [kernel.log_profile(offsets[k] ** 2) for k, kernel in enumerate(self.factors)]
        return functools.reduce(operator.add, terms)

    def profile(self, offsets: Offsets) -> Array:
        terms = [kernel.profile(offsets[k] ** 2) for k, kernel in enumerate(self.factors)]
        return functools.reduce(operator.mul, terms)

    def draw(self, key: Array, count: int) -> Array:
        pairs = zip(self.factors, jax.random.split(key, len(self.factors)), strict=True)
        return jnp.concatenate(
            [kernel.draw(column_key, count, 1) for kernel, column_key in pairs], axis=1
        )

    @property
    def log_area(self) -> float:
        return sum(kernel.log_area(1) for kernel in self.factors)

    @property
    def log_roughness(self) -> float:
        return sum(kernel.log_radial_roughness(1) for kernel in self.factors)

    @property
    def variances(self) -> np.ndarray:
        return np.array([kernel.variance for kernel in self.factors])


def read_kernel(kernel: Any) -> Kernel:
    """Convert a kernel name, a profile function or a `Kernel` to a `Kernel`."""
    if isinstance(kernel, Kernel):
        return kernel
    if callable(kernel):
        return custom(kernel)
    if not isinstance(kernel, str) or kernel not in KERNELS_BY_NAME:
        raise ValueError(
            f"unknown kernel {kernel!r}; use one of {', '.join(KERNELS_BY_NAME)}, "
            "or a profile function"
        )
    return KERNELS_BY_NAME[kernel]


def read_multivariate_kernel(
    kernel: KernelLike | Sequence[KernelLike],
    dimension: int,
    allow_radial: bool = True,
    discrete: Sequence[int] = (),
) -> MultivariateKernel:
    """Make a radial kernel from a single `kernel` if `allow_radial`, else a product kernel."""
    is_single = not isinstance(kernel, list | tuple)
    if is_single and allow_radial:
        return RadialKernel(read_kernel(kernel), dimension)
    entries: Any = [kernel] * dimension if is_single else kernel
    if len(entries) != dimension:
        raise ValueError(
            f"a product kernel needs one entry per column: got {len(entries)} kernels for "
            f"{dimension} columns"
        )
    factors = {k: read_kernel(entry) for k, entry in enumerate(entries) if k not in discrete}
    placeholder = next(iter(factors.values()), gaussian)
    column_kernels = tuple(factors.get(k, placeholder) for k in range(dimension))
    return ProductKernel(column_kernels, tuple(discrete), is_single)
