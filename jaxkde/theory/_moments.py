"""The exact mean and variance of an estimate, by quadrature in the units of a `UnivariateDensity`.

The bias is integrated as a difference from f(x), and only then squared. Expanding the square
instead would cancel all the digits of float32 at large n.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkde._core.kernels import CustomKernel, Kernel, uniform
from jaxkde.theory._inputs import Method
from jaxkde.theory._univariate_density import (
    NODE_COUNT,
    UnivariateDensity,
    make_gauss_legendre_rule,
)

# A run of more bins than this within one panel is summed as an integral over the bin's index.
_MAX_SUMMED_BINS = 32


class Moments(NamedTuple):
    """The true density, and the bias and mean square of the estimate from one observation."""

    density: Array
    bias: Array
    mean_square: Array

    def variance(self, n: Array) -> Array:
        return jnp.maximum(self.mean_square - (self.density + self.bias) ** 2, 0) / n


def get_kernel_knots(kernel: Kernel) -> np.ndarray:
    """Return the edges of panels on which the kernel is smooth, covering all of its mass."""
    if isinstance(kernel, CustomKernel):
        radii, log_widths, log_profile = kernel.quadrature
        masses = np.cumsum(np.exp(log_widths + log_profile - log_profile.max()))
        tails = np.array([0.5, 0.2, 0.05, *np.logspace(-2, -8, 7)])
        radii = radii[np.searchsorted(masses / masses[-1], 1 - tails)]
        if kernel.support < np.inf:
            radii = np.append(radii[:3], kernel.support)
    elif kernel.support < np.inf:
        return np.array([-1.0, 1.0])
    else:
        # The Gaussian mass beyond 6 standard deviations is 2e-9.
        radii = np.array([2.5, 6.0])
    return np.concatenate([-radii[::-1], [0], radii])


def compute_bin_center(x: Array, h: Array, origin: Array) -> Array:
    # A point that is within rounding error of an edge belongs to the bin that starts there.
    tolerance = 2 * jnp.finfo(x.dtype).eps * (abs(x) + abs(origin))
    return origin + (jnp.floor((x - origin + tolerance) / h) + 0.5) * h


def compute_moments(
    method: Method, target: UnivariateDensity, h: Array, origin: Array, x: Array
) -> Moments:
    """Compute the moments of the estimate at the scalar `x`."""
    density = target.pdf(x)
    if method is None:
        _, weights, values = _evaluate_window(
            uniform, target, h / 2, compute_bin_center(x, h, origin)
        )
        bias = (weights * (values - density)).sum() / 2
        return Moments(density, bias, (density + bias) / h)
    u, weights, values = _evaluate_window(method, target, h, x)
    kernel_values = method(u)
    bias = (weights * kernel_values * (values - density)).sum()
    return Moments(density, bias, (weights * kernel_values**2 * values).sum() / h)


def compute_moments_on_grid(
    method: Method, target: UnivariateDensity, h: Array, origin: Array
) -> tuple[Array, Moments]:
    """Return the weights of a quadrature rule over all x, and the moments at its nodes."""
    if method is None:
        return _compute_histogram_moments(target, h, origin)
    shifts = jnp.asarray(np.union1d(get_kernel_knots(method), [0]), h.dtype)
    nodes, weights = make_gauss_legendre_rule(
        jnp.sort((target.knots[:, None] + h * shifts[None]).ravel())
    )
    compute_at_nodes = jax.checkpoint(
        jax.vmap(lambda x: compute_moments(method, target, h, origin, x))
    )
    return weights, lax.map(compute_at_nodes, nodes)


def _evaluate_window(
    kernel: Kernel, target: UnivariateDensity, h: Array, x: Array
) -> tuple[Array, Array, Array]:
    """Return quadrature nodes u and weights over the kernel's support, and f(x + h u)."""
    kernel_knots = get_kernel_knots(kernel).tolist()
    edges = jnp.clip((target.knots - x) / h, kernel_knots[0], kernel_knots[-1])
    # Inserting into a sorted list needs no sort, which is slow on a CPU.
    edges = jnp.concatenate([jnp.full(1, kernel_knots[0]), edges, jnp.full(1, kernel_knots[-1])])
    for knot in kernel_knots[1:-1]:
        before, after = jnp.append(kernel_knots[0], edges), jnp.append(edges, kernel_knots[-1])
        edges = jnp.where(after < knot, after, jnp.where(before > knot, before, knot))
    u, weights = make_gauss_legendre_rule(edges)
    return u, weights, target.evaluate_on_panels(x, h * u)


def _compute_histogram_moments(
    target: UnivariateDensity, h: Array, origin: Array
) -> tuple[Array, Moments]:
    """Integrate each bin that contains a knot piecewise, and the bins between knots whole."""
    origin = origin - lax.stop_gradient(jnp.round(origin / h)) * h
    knot_bins = jnp.floor((target.knots - origin) / h)
    _, weights, values = jax.vmap(lambda x: _evaluate_window(uniform, target, h / 2, x))(
        origin + (knot_bins + 0.5) * h
    )
    is_first_in_bin = jnp.append(True, knot_bins[1:] > knot_bins[:-1]).astype(h.dtype)
    knot_bin_terms = _compute_bin_moments(
        is_first_in_bin, weights.reshape(len(knot_bins), -1), values.reshape(len(knot_bins), -1), h
    )

    run_lengths = jnp.maximum(jnp.diff(knot_bins) - 1, 0)[:, None]
    unit_interval = jnp.array([-1.0, 1.0], h.dtype)
    bin_coordinates, run_weights = make_gauss_legendre_rule(
        (unit_interval + 1) / 2, _MAX_SUMMED_BINS
    )
    bin_indices = jnp.arange(_MAX_SUMMED_BINS, dtype=h.dtype)[None]
    bin_coordinates = (
        knot_bins[:-1, None]
        + 1
        + jnp.where(
            run_lengths > _MAX_SUMMED_BINS, run_lengths * bin_coordinates, bin_indices + 0.5
        )
    )
    multiplicities = jnp.where(
        run_lengths > _MAX_SUMMED_BINS,
        run_lengths * run_weights,
        (bin_indices < run_lengths).astype(h.dtype),
    ).ravel()
    u, weights = make_gauss_legendre_rule(unit_interval)
    offsets = jnp.broadcast_to(h / 2 * u, (len(multiplicities), NODE_COUNT))
    run_terms = _compute_bin_moments(
        multiplicities,
        weights,
        target.evaluate_on_panels(origin + h * bin_coordinates.reshape(-1, 1), offsets),
        h,
    )
    return jax.tree.map(jnp.append, knot_bin_terms, run_terms)


def _compute_bin_moments(
    multiplicities: Array, weights: Array, values: Array, h: Array
) -> tuple[Array, Moments]:
    """Compute quadrature weights and moments from `values` of shape (bins, nodes).

    `weights` is a rule over [-1, 1], and row i represents `multiplicities[i]` bins.
    """
    approximate_mean = (weights * values).sum(axis=1, keepdims=True) / 2
    # The second term corrects the rounding error of the bin mean.
    bias = (approximate_mean - values) + (weights * (values - approximate_mean)).sum(
        axis=1, keepdims=True
    ) / 2
    return multiplicities[:, None] * weights * h / 2, Moments(values, bias, (values + bias) / h)
