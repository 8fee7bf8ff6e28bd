"""Kernels on the levels 0, ..., size - 1, with smoothing s = 1 - λ.

K(i, j) is the probability that an observation at the source level j assigns to level i. It sums to
1 over i. The diagonal and off-diagonal parts are separate methods, so that a smoothing far below
the rounding error of 1 is not lost.
"""

import abc
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxkde._core import control_flow
from jaxkde._core.numerics import matmul, safe_log

# A finite substitute for log 0, whose derivative in `logaddexp` would be NaN.
_LOG_ZERO = -1e30


class DiscreteKernel(abc.ABC):
    """K(i, j) for a scalar smoothing. Arguments that are levels broadcast against each other."""

    def __init__(self, smoothing: Array, size: int) -> None:
        # A single level has no other level to assign probability to.
        self.smoothing = smoothing if size > 1 else 0 * smoothing
        self.size = size

    @property
    @abc.abstractmethod
    def max_smoothing(self) -> float:
        """The largest smoothing that a selector considers."""

    @abc.abstractmethod
    def pmf(self, level: Array, source: Array) -> Array:
        """K(level, source)."""

    @abc.abstractmethod
    def log_pmf(self, level: Array, source: Array) -> Array:
        """log K(level, source), with no logarithm or power evaluated per pair."""

    @abc.abstractmethod
    def cdf(self, level: Array, source: Array) -> Array:
        """Σᵢ K(i, source) over i ≤ level, for -1 ≤ level < size."""

    @abc.abstractmethod
    def log_overlap(self, first: Array, second: Array) -> Array:
        """log Σᵢ K(i, first) K(i, second)."""

    @property
    def diagonal(self) -> Array:
        """K(j, j) for each level j, of shape (size,)."""
        levels = jnp.arange(self.size)
        return self.pmf(levels, levels)

    @property
    @abc.abstractmethod
    def off_diagonal_mass(self) -> Array:
        """1 - K(j, j) without the subtraction, of shape (size,)."""

    @abc.abstractmethod
    def sum_off_diagonal(self, counts: Array) -> Array:
        """Compute Σⱼ countsⱼ K(i, j) over j ≠ i for each level i, in O(size) operations."""

    @abc.abstractmethod
    def log_sum_off_diagonal(self, counts: Array) -> Array:
        """Compute the logarithm of `sum_off_diagonal`, finite even where that sum underflows."""


class CategoricalKernel(DiscreteKernel):
    """Aitchison and Aitken's kernel: K(j, j) = λ, and K(i, j) = s / (size - 1) for i ≠ j."""

    @property
    def max_smoothing(self) -> float:
        return (self.size - 1) / self.size

    @property
    def _off_diagonal(self) -> Array:
        return self.smoothing / max(self.size - 1, 1)

    def pmf(self, level: Array, source: Array) -> Array:
        return jnp.where(level == source, 1 - self.smoothing, self._off_diagonal)

    def log_pmf(self, level: Array, source: Array) -> Array:
        log_diagonal = safe_log(1 - self.smoothing)
        return jnp.where(level == source, log_diagonal, safe_log(self._off_diagonal))

    def cdf(self, level: Array, source: Array) -> Array:
        diagonal_excess = 1 - self.smoothing - self._off_diagonal
        return (level + 1) * self._off_diagonal + (level >= source) * diagonal_excess

    def log_overlap(self, first: Array, second: Array) -> Array:
        # The convolution of two such kernels is the same kernel with a larger smoothing.
        smoothing = self.smoothing * (2 - self.size * self._off_diagonal)
        return CategoricalKernel(smoothing, self.size).log_pmf(first, second)

    @property
    def off_diagonal_mass(self) -> Array:
        return jnp.full(self.size, self.smoothing)

    def sum_off_diagonal(self, counts: Array) -> Array:
        return sum_other_counts(counts) * self._off_diagonal

    def log_sum_off_diagonal(self, counts: Array) -> Array:
        return safe_log(sum_other_counts(counts)) + safe_log(self._off_diagonal)


class OrdinalKernel(DiscreteKernel):
    """The weight is λ at the source and s / 2^(d+1) at distance d, normalized to sum to 1.

    A level whose reflection about the source is below 0 also takes the weight of that reflection.
    """

    @property
    def max_smoothing(self) -> float:
        return 1.0

    def pmf(self, level: Array, source: Array) -> Array:
        off_diagonal = self.smoothing * self._compute_power_of_half(
            _compute_decay_exponent(level, source)
        )
        weight = jnp.where(level == source, 1 - self.smoothing, off_diagonal)
        return weight / self._compute_normalizer(source)

    def log_pmf(self, level: Array, source: Array) -> Array:
        off_diagonal = safe_log(self.smoothing) - math.log(2) * _compute_decay_exponent(
            level, source
        )
        log_weight = jnp.where(level == source, safe_log(1 - self.smoothing), off_diagonal)
        return log_weight - jnp.log(self._compute_normalizer(source))

    def cdf(self, level: Array, source: Array) -> Array:
        lower_tail = self._compute_power_of_half(abs(level - source)) - self._compute_power_of_half(
            source + 1
        )
        below = self.smoothing * lower_tail
        above = 1 - self.smoothing * self._compute_upper_tail(level, source)
        return jnp.where(level < source, below, above) / self._compute_normalizer(source)

    def sf(self, level: Array, source: Array) -> Array:
        """Σᵢ K(i, source) over i > level, without cancellation, for -1 ≤ level < size."""
        upper_tail = self._compute_upper_tail(level, source) - self._compute_upper_tail(
            self.size - 1, source
        )
        above = self.smoothing * upper_tail / self._compute_normalizer(source)
        return jnp.where(level < source, 1 - self.cdf(level, source), above)

    def log_overlap(self, first: Array, second: Array) -> Array:
        levels = jnp.arange(self.size)
        matrix = self.pmf(levels[None], levels[:, None])
        return safe_log(matmul(matrix, matrix.T))[first.astype(jnp.int32), second.astype(jnp.int32)]

    @property
    def off_diagonal_mass(self) -> Array:
        levels = jnp.arange(self.size)
        in_range = 1 - self._compute_upper_tail(self.size - 1, levels)
        return self.smoothing * in_range / self._compute_normalizer(levels)

    def sum_off_diagonal(self, counts: Array) -> Array:
        masses = counts / self._compute_normalizer(jnp.arange(self.size))
        return self.smoothing * _sum_geometric(masses, jnp.add, lambda x, k: x * 0.5**k, 0)

    def log_sum_off_diagonal(self, counts: Array) -> Array:
        masses = counts / self._compute_normalizer(jnp.arange(self.size))
        log_masses = jnp.maximum(safe_log(masses), _LOG_ZERO)
        sums = _sum_geometric(
            log_masses, jnp.logaddexp, lambda x, k: x - math.log(2) * k, _LOG_ZERO
        )
        return safe_log(self.smoothing) + sums

    def _compute_normalizer(self, source: Array) -> Array:
        """The sum of the unnormalized weights over the levels 0, ..., size - 1."""
        return 1 - self.smoothing * self._compute_upper_tail(self.size - 1, source)

    def _compute_upper_tail(self, level: Array | int, source: Array) -> Array:
        """The unnormalized weight of all integers above `level` ≥ `source`, divided by s."""
        distance = abs(level - source)
        reflected = self._compute_power_of_half(jnp.maximum(distance, source))
        return (self._compute_power_of_half(distance) + reflected) / 2

    def _compute_power_of_half(self, exponent: Array) -> Array:
        return 0.5 ** jnp.asarray(exponent, jnp.result_type(self.smoothing, float))


def sum_other_counts(counts: Array) -> Array:
    """Compute n - nⱼ for each level j, without cancellation when one count is nearly n."""
    is_largest = jnp.arange(len(counts)) == jnp.argmax(counts)
    without_largest = jnp.where(is_largest, 0, counts).sum()
    return jnp.where(is_largest, without_largest, counts.sum() - counts)


def _compute_decay_exponent(level: Array, source: Array) -> Array:
    """The e of the off-diagonal ordinal weight s / 2^e."""
    distance = abs(level - source)
    return jnp.where(distance > source, distance, distance + 1)


def _sum_geometric(
    masses: Array,
    add: Callable[[Array, Array], Array],
    halve: Callable[[Array, Array | int], Array],
    zero: float,
) -> Array:
    """Compute Σⱼ mⱼ / 2^(|i-j|+1) over j ≠ i by prefix sums; each j < i / 2 counts twice.

    `add`, `halve` (divide by 2^k) and `zero` define the arithmetic: linear or log-domain.
    """

    def accumulate(prefix: Array, mass: Array) -> tuple[Array, Array]:
        return halve(add(prefix, mass), 1), prefix

    both_directions = jnp.stack([masses, masses[::-1]], axis=1)
    _, prefixes = control_flow.scan(accumulate, jnp.full(2, zero, masses.dtype), both_directions)
    from_below, from_above = prefixes[:, 0], prefixes[::-1, 1]
    levels = jnp.arange(len(masses))
    reflected = halve(from_below[(levels + 1) // 2], (levels // 2).astype(masses.dtype))
    return halve(add(add(from_below, from_above), reflected), 1)
