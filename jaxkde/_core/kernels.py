"""Univariate kernels, defined by radial profiles, and their constants in any dimension."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxkde._core.backend import get_float_dtype
from jaxkde._core.numerics import safe_log

# The tolerance, in ulps, within which a squared radius counts as on the boundary of the support.
_SUPPORT_TOLERANCE_ULPS = 4

# The profile of a custom kernel is evaluated up to this radius.
_MAX_RADIUS = 1e16
# log(1e-12), rounded down: the relative height that defines `cutoff_radius`.
_LOG_CUTOFF_HEIGHT = -28


class Kernel(abc.ABC):
    """A symmetric, non-negative kernel K, defined by its profile as a function of the radius.

    Use a built-in instance from `jaxkde.kernels`, or construct one with `custom`. Calling a
    kernel evaluates it in one dimension, normalised to integrate to 1.

    Example:
        >>> import jaxkde as jk
        >>> kernel = jk.kernels.epanechnikov
        >>> kernel([0.0, 0.5, 1.0]).tolist()
        [0.75, 0.5625, 0.0]
        >>> kernel.support, round(kernel.variance, 6), round(kernel.roughness, 6)
        (1.0, 0.2, 0.6)
        >>> round(float(jk.kde([0.0], 2.0, kernel=kernel).pdf(0.0)), 4)
        0.375
    """

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """The name of a built-in kernel, or the `__name__` of a custom kernel's profile."""

    @property
    @abc.abstractmethod
    def support(self) -> float:
        """The radius beyond which the kernel is zero; infinite if there is none."""

    @property
    @abc.abstractmethod
    def continuous(self) -> bool:
        """False if the kernel has a jump at the boundary of its support, as `uniform` does."""

    @property
    def cutoff_radius(self) -> float:
        """The radius beyond which the kernel is below about 1e-12 of its peak."""
        return self.support

    @abc.abstractmethod
    def log_profile(self, squared_radius: Array) -> Array:
        """Evaluate the log of the unnormalised kernel.

        Args:
            squared_radius: |u|², a floating-point array of any shape.

        Returns:
            log K(u) + `log_area(d)`, with the shape of `squared_radius`; -inf outside the
            support.

        Example:
            >>> import jax.numpy as jnp, jaxkde as jk
            >>> float(jk.kernels.gaussian.log_profile(jnp.array(4.0)))
            -2.0
        """

    def profile(self, squared_radius: Array) -> Array:
        """Evaluate the unnormalised kernel.

        Args:
            squared_radius: |u|², a floating-point array of any shape.

        Returns:
            The exponential of `log_profile`, with the shape of `squared_radius`.

        Example:
            >>> import jax.numpy as jnp, jaxkde as jk
            >>> float(jk.kernels.epanechnikov.profile(jnp.array(0.25)))
            0.75
        """
        return jnp.exp(self.log_profile(squared_radius))

    @abc.abstractmethod
    def log_moment(self, order: int, power: int = 1) -> float:
        """Compute the log of a radial moment of the profile.

        Args:
            order: The exponent of the radius r.
            power: The exponent of the profile.

        Returns:
            log ∫ r^order profile(r²)^power dr over r ≥ 0.

        Example:
            >>> import math, jaxkde as jk
            >>> round(math.exp(jk.kernels.uniform.log_moment(3)), 6)
            0.25
        """

    @abc.abstractmethod
    def cdf(self, u: Array) -> Array:
        """Evaluate the cumulative distribution function in one dimension.

        Args:
            u: Upper limits of integration, a floating-point array of any shape.

        Returns:
            The integral of K from -inf to `u`, with the shape of `u`.

        Example:
            >>> import jax.numpy as jnp, jaxkde as jk
            >>> jk.kernels.uniform.cdf(jnp.array([0.0, 0.5])).tolist()
            [0.5, 0.75]
        """

    @abc.abstractmethod
    def draw(self, key: Array, count: int, dimension: int) -> Array:
        """Draw random samples from the radial kernel.

        Args:
            key: A JAX random key.
            count: The number of samples.
            dimension: The number of coordinates per sample.

        Returns:
            Samples of shape (count, dimension).

        Example:
            >>> import jax, jaxkde as jk
            >>> jk.kernels.biweight.draw(jax.random.key(0), 5, 2).shape
            (5, 2)
        """

    def __call__(self, u: ArrayLike) -> Array:
        """Evaluate the normalised kernel in one dimension.

        Args:
            u: Offsets in units of the bandwidth, of any shape.

        Returns:
            K(u), with the shape of `u`.

        Example:
            >>> import jaxkde as jk
            >>> round(float(jk.kernels.gaussian(0.0)), 4)
            0.3989
        """
        return self.profile(jnp.asarray(u, get_float_dtype()) ** 2) * math.exp(-self.log_area(1))

    def __repr__(self) -> str:
        return f"<{self.name} kernel>"

    def log_area(self, dimension: int, power: int = 1) -> float:
        """Compute the log of the normalising constant of the radial kernel.

        Args:
            dimension: The dimension d.
            power: The exponent of the profile.

        Returns:
            log ∫ profile(|u|²)^power du over d-dimensional space.

        Example:
            >>> import math, jaxkde as jk
            >>> round(math.exp(jk.kernels.uniform.log_area(2)), 4)
            3.1416
        """
        log_sphere = math.log(2) + dimension / 2 * math.log(math.pi) - math.lgamma(dimension / 2)
        return log_sphere + self.log_moment(dimension - 1, power)

    def radial_variance(self, dimension: int) -> float:
        """Compute the variance of one coordinate of the radial kernel.

        Args:
            dimension: The dimension d.

        Returns:
            ∫ u₁² K(u) du over d-dimensional space, which is `variance` for d = 1.

        Example:
            >>> import jaxkde as jk
            >>> round(jk.kernels.uniform.radial_variance(2), 6)
            0.25
        """
        return math.exp(self.log_moment(dimension + 1) - self.log_moment(dimension - 1)) / dimension

    def log_radial_roughness(self, dimension: int) -> float:
        """Compute the log roughness of the radial kernel.

        Args:
            dimension: The dimension d.

        Returns:
            log ∫ K(u)² du over d-dimensional space, which is log `roughness` for d = 1.

        Example:
            >>> import math, jaxkde as jk
            >>> round(math.exp(jk.kernels.uniform.log_radial_roughness(1)), 6)
            0.5
        """
        return self.log_area(dimension, power=2) - 2 * self.log_area(dimension)

    @property
    def variance(self) -> float:
        """σ² = ∫ u² K(u) du, in one dimension."""
        return self.radial_variance(1)

    @property
    def roughness(self) -> float:
        """R(K) = ∫ K(u)² du, in one dimension."""
        return math.exp(self.log_radial_roughness(1))

    @property
    def inefficiency(self) -> float:
        """σ R(K) divided by its minimum, which the Epanechnikov kernel attains."""
        return math.sqrt(self.variance) * self.roughness / (3 / (5 * math.sqrt(5)))

    @property
    def canonical_factor(self) -> float:
        """The ratio of this kernel's AMISE-optimal h to the Gaussian's, in one dimension."""
        return (2 * math.sqrt(math.pi) * self.roughness / self.variance**2) ** (1 / 5)


@dataclasses.dataclass(frozen=True, repr=False)
class GaussianKernel(Kernel):
    """exp(-u² / 2), so that h is the standard deviation."""

    name = "gaussian"
    support = math.inf
    cutoff_radius = 7.5
    continuous = True

    def log_profile(self, squared_radius: Array) -> Array:
        return -0.5 * squared_radius

    def log_moment(self, order: int, power: int = 1) -> float:
        half = (order + 1) / 2
        return half * math.log(2 / power) + math.lgamma(half) - math.log(2)

    def cdf(self, u: Array) -> Array:
        return jax.lax.erfc(-u * math.sqrt(0.5)) / 2

    def draw(self, key: Array, count: int, dimension: int) -> Array:
        return jax.random.normal(key, (count, dimension), get_float_dtype())


@dataclasses.dataclass(frozen=True, repr=False)
class PolynomialKernel(Kernel):
    """(1 - u²)^exponent on the closed unit ball, so that h is the half-width."""

    exponent: int
    support = 1.0

    @property
    def name(self) -> str:
        return ("uniform", "epanechnikov", "biweight", "triweight")[self.exponent]

    @property
    def continuous(self) -> bool:
        return self.exponent > 0

    def profile(self, squared_radius: Array) -> Array:
        tolerance = _SUPPORT_TOLERANCE_ULPS * float(jnp.finfo(squared_radius.dtype).eps)
        if self.exponent == 0:
            return jnp.where(squared_radius > 1 + tolerance, 0, 1 + 0 * squared_radius)
        return jnp.where(squared_radius > 1 - tolerance, 0, 1 - squared_radius) ** self.exponent

    def log_profile(self, squared_radius: Array) -> Array:
        if self.exponent <= 1:
            return safe_log(self.profile(squared_radius))
        return self.exponent * epanechnikov.log_profile(squared_radius)

    def log_moment(self, order: int, power: int = 1) -> float:
        a, b = (order + 1) / 2, power * self.exponent + 1
        return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b) - math.log(2)

    def cdf(self, u: Array) -> Array:
        # A symmetric beta distribution, whose cdf is a binomial tail with no cancellation.
        t, trials = jnp.clip((1 + u) / 2, 0, 1), 2 * self.exponent + 1
        terms = [
            math.comb(trials, k) * t**k * (1 - t) ** (trials - k)
            for k in range(self.exponent + 1, trials + 1)
        ]
        return sum(terms[1:], terms[0])

    def draw(self, key: Array, count: int, dimension: int) -> Array:
        # Take the first `dimension` coordinates of a uniform point on a sphere that has 2 exponent
        # + 2 more. The squared norm of those is chi-squared: twice a sum of exponentials.
        normal_key, exponential_key = jax.random.split(key)
        normals = gaussian.draw(normal_key, count, dimension)
        exponentials = jax.random.exponential(
            exponential_key, (self.exponent + 1, count), normals.dtype
        )
        chi_squared = 2 * exponentials.sum(0)
        return normals * jax.lax.rsqrt((normals**2).sum(axis=1) + chi_squared)[:, None]


@dataclasses.dataclass(frozen=True, repr=False)
class CustomKernel(Kernel):
    """A kernel with a user-defined profile, whose support and constants are found numerically."""

    function: Callable[[Array], Array]
    is_log: bool

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "custom")

    def log_profile(self, squared_radius: Array) -> Array:
        # The offset keeps the square root differentiable at zero distance.
        radius = jnp.sqrt(squared_radius + float(jnp.finfo(squared_radius.dtype).eps) ** 2)
        if math.isinf(self.support):
            return self._evaluate_log_profile(radius)
        # A formula such as sqrt(1 - u²) has no finite gradient outside its support.
        is_outside = radius > self.support if not self.continuous else radius >= self.support
        return jnp.where(
            is_outside, -jnp.inf, self._evaluate_log_profile(jnp.where(is_outside, 0, radius))
        )

    def _evaluate_log_profile(self, radius: Array) -> Array:
        value = jnp.asarray(self.function(radius), radius.dtype)
        return value if self.is_log else safe_log(value)

    def _tabulate_log_profile(self, radii: np.ndarray) -> np.ndarray:
        """Evaluate the log profile eagerly in float64, even inside `jit`."""
        with jax.ensure_compile_time_eval(), jax.enable_x64(True):
            return np.asarray(self._evaluate_log_profile(jnp.asarray(radii)))

    @functools.cached_property
    def _extent(self) -> tuple[float, float]:
        """The largest radius with a positive profile, and its log profile relative to the peak."""
        radii = np.geomspace(1e-8, _MAX_RADIUS, 4096)
        values = self._tabulate_log_profile(radii)
        positive_indices = np.flatnonzero(values > -np.inf)
        if not positive_indices.size or not (values[: positive_indices[-1] + 1] < np.inf).all():
            raise ValueError(
                f"the profile of kernel {self.name!r} must be finite and non-negative for "
                "u >= 0, and positive somewhere"
            )
        peak = values[positive_indices].max()
        # Each pass narrows the interval 4096-fold, so five reach float64 resolution.
        for _ in range(5):
            last_index = np.flatnonzero(values > -np.inf)[-1]
            if last_index < radii.size - 1:
                radii = np.linspace(radii[last_index], radii[last_index + 1], radii.size)
                values = self._tabulate_log_profile(radii)
        last_index = np.flatnonzero(values > -np.inf)[-1]
        return float(radii[last_index]), float(values[last_index] - peak)

    @property
    def support(self) -> float:
        radius, log_height = self._extent
        # A smooth decay to float64 underflow indicates an infinite tail, not a boundary.
        underflows = (
            log_height < -600 and self._tabulate_log_profile(np.array([radius / 2]))[0] < -30
        )
        return math.inf if radius >= _MAX_RADIUS or underflows else float(f"{radius:.14g}")

    @property
    def continuous(self) -> bool:
        return self._extent[1] < math.log(1e-3)

    @property
    def cutoff_radius(self) -> float:
        radii, _, log_profile = self.quadrature
        return min(
            self.support, 1.001 * radii[log_profile > log_profile.max() + _LOG_CUTOFF_HEIGHT][-1]
        )

    @functools.cached_property
    def quadrature(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Radii, log weights and log profile of a midpoint rule, uniform in the logit of r."""
        extent = self._extent[0]
        steps, step = np.linspace(-70, 25, 400_000, retstep=True)
        radii = extent / (1 + np.exp(-steps))
        return radii, np.log(step * radii / (1 + np.exp(steps))), self._tabulate_log_profile(radii)

    def log_moment(self, order: int, power: int = 1) -> float:
        radii, log_widths, log_profile = self.quadrature
        terms = order * np.log(radii) + power * log_profile + log_widths
        contributions = np.exp(terms - terms.max())
        if contributions[radii > 1e15].sum() > 1e-6 * contributions.sum():
            raise ValueError(
                f"the tails of kernel {self.name!r} are too heavy: the integral of u^{order} K(u) "
                "diverges, so its area or variance is infinite in this dimension; use a profile "
                "that decays faster"
            )
        return float(terms.max() + np.log(contributions.sum()))

    def _make_radial_cdf_table(self, dimension: int) -> tuple[Array, Array]:
        """Tabulate radii and the cdf of |u| at each, for the radial kernel in `dimension`."""
        radii, log_widths, log_profile = self.quadrature
        terms = (dimension - 1) * np.log(radii) + log_profile + log_widths
        masses = np.exp(terms - self.log_moment(dimension - 1))
        probabilities = np.cumsum(masses) - masses / 2
        # Trim the flat ends, and thin the table to about 20,000 entries.
        indices = np.flatnonzero((probabilities > 1e-7) & (probabilities < 1 - 1e-10))
        indices = indices[:: max(1, len(indices) // 20_000)]
        table = np.array(
            [[0, *radii[indices]], [0, *probabilities[indices[:-1]], 1]], get_float_dtype()
        )
        return jnp.asarray(table[0]), jnp.asarray(table[1])

    def cdf(self, u: Array) -> Array:
        radii, probabilities = self._make_radial_cdf_table(1)
        sign = jnp.where(u < 0, -1, 1)
        return (1 + sign * jnp.interp(sign * u, radii, probabilities)) / 2

    def draw(self, key: Array, count: int, dimension: int) -> Array:
        direction_key, radius_key = jax.random.split(key)
        radii, probabilities = self._make_radial_cdf_table(dimension)
        radius = jnp.interp(
            jax.random.uniform(radius_key, (count,), radii.dtype), probabilities, radii
        )
        normals = gaussian.draw(direction_key, count, dimension)
        return normals * (radius / jnp.linalg.norm(normals, axis=1))[:, None]


gaussian = GaussianKernel()
uniform, epanechnikov, biweight, triweight = (PolynomialKernel(exponent) for exponent in range(4))
KERNELS_BY_NAME = {k.name: k for k in (gaussian, epanechnikov, biweight, triweight, uniform)}


def custom(
    profile: Callable[[Array], Array] | None = None,
    *,
    log_profile: Callable[[Array], Array] | None = None,
) -> Kernel:
    """Construct a kernel from a profile function. Pass exactly one of the two arguments.

    Args:
        profile: An elementwise JAX function that is proportional to K(u) for u ≥ 0.
        log_profile: The log of such a function, which avoids underflow in the tails.

    Returns:
        A kernel whose normalisation, support and moments are computed numerically.

    Example:
        >>> import jax.numpy as jnp, jaxkde as jk
        >>> triangle = jk.kernels.custom(lambda u: jnp.maximum(1 - u, 0))
        >>> round(triangle.variance, 6)
        0.166667
    """
    function = profile or log_profile
    if function is None or (profile and log_profile):
        raise ValueError("pass exactly one of profile and log_profile")
    return CustomKernel(function, is_log=profile is None)
