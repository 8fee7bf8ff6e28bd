"""A density function, evaluated once in float64 and approximated by one polynomial per panel."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import chebyshev

from jaxkde._core.backend import get_float_dtype, is_traced, pad_last_axis, pytree, to_device
from jaxkde.theory._univariate_density import (
    UnivariateDensity,
    check_resolution,
    make_gauss_legendre_rule,
)

_Function = Callable[[np.ndarray], np.ndarray]

_TERM_COUNT = 10
_FIT_NODES = chebyshev.chebpts1(_TERM_COUNT)
_CHECK_NODES = chebyshev.chebpts2(_TERM_COUNT + 1)
_FIT_MATRIX = np.linalg.inv(chebyshev.chebvander(_FIT_NODES, _TERM_COUNT - 1))
# The probability that is truncated from each tail.
_TAIL_MASS = 1e-7
_MAX_PANELS = 256
_BLOCK_SIZE = 2**14


@pytree
class PiecewiseChebyshevDensity(UnivariateDensity):
    """A density stored as one Chebyshev series per panel."""

    # Chebyshev coefficients, of shape (terms, panels).
    coefficients: Array
    # The roughness of the derivatives of orders 0, 1 and 2.
    roughnesses: Array

    def evaluate_on_panels(self, anchor: Array, steps: Array) -> Array:
        middle = anchor + steps.mean(axis=-1, keepdims=True)
        panel = jnp.searchsorted(self.knots, middle, side="right", method="scan_unrolled") - 1
        inside = (middle >= self.knots[0]) & (middle < self.knots[-1])
        panel = jnp.clip(panel, 0, len(self.knots) - 2)
        left, width = self.knots[panel], jnp.where(inside, jnp.diff(self.knots)[panel], 1)
        t = jnp.clip(2 * ((anchor - left) + steps) / width - 1, -1.001, 1.001)
        # Clenshaw's recurrence.
        current = previous = jnp.zeros_like(t)
        for row in self.coefficients[:0:-1]:
            current, previous = row[panel] + 2 * t * current - previous, current
        return inside * jnp.maximum(self.coefficients[0][panel] + t * current - previous, 0)

    def roughness(self, order: int) -> Array:
        if order >= len(self.roughnesses):
            raise ValueError(f"order must be at most 2 for a density function; got {order}")
        return self.roughnesses[order]


def make_derivative(function: Callable[[Array], Any], order: int) -> Callable[[Array], Array]:
    """Build the derivative of a scalar function, vectorized over an array of shape (m,)."""

    def scalar(x: Array) -> Array:
        return jnp.asarray(function(x), x.dtype).reshape(())

    return jax.vmap(functools.reduce(lambda f, _: jax.jacfwd(f), range(order), scalar))


def fit_chebyshev_density(function: Callable[[Array], Any]) -> PiecewiseChebyshevDensity:
    """Locate the mass of a density function, check that its area is 1, and fit it by panels."""
    dtype = get_float_dtype()
    with jax.core.eval_context(), jax.enable_x64(True), np.errstate(all="ignore"):
        pdf, first_derivative, second_derivative = (
            _wrap_for_numpy(make_derivative(function, order)) for order in range(3)
        )
        probes, values = _probe_density(pdf)
        edges, unit = _find_panel_edges(pdf, probes, values)
        origin = dtype.type(probes[values.argmax()])
        roughnesses = _compute_roughnesses(
            [pdf, first_derivative, second_derivative], edges
        ) * unit ** np.array([1, 3, 5])
        knots = ((edges - origin) / unit).astype(dtype)
        coefficients = np.stack(
            [_fit_panel(pdf, *edges[k : k + 2]) for k in range(len(edges) - 1)], 1
        )
    masses = np.diff(edges) * (chebyshev.chebval(1, chebyshev.chebint(coefficients, lbnd=-1)) / 2)
    if abs(masses.sum() - 1) > 1e-4:
        raise _make_area_error(masses.sum())
    check_resolution((edges[1:] - origin)[masses > 1e-3], np.diff(edges)[masses > 1e-3])
    # Pad to a multiple of 16 panels, so that similar densities share a compilation.
    size = -(-len(masses) // 16) * 16
    arrays = (
        pad_last_axis(knots, size + 1, knots[-1]),
        pad_last_axis(coefficients * unit, size),
        roughnesses,
    )
    return PiecewiseChebyshevDensity(*(to_device(array) for array in (origin, unit, *arrays)))


def _wrap_for_numpy(function: Callable[[Array], Array]) -> _Function:
    """Wrap a function for NumPy arrays. NaN becomes 0: many formulas are NaN off their support."""
    compiled = jax.jit(function)

    def evaluate(x: np.ndarray) -> np.ndarray:
        block_size = 32 if x.size <= 32 else _BLOCK_SIZE
        padded = pad_last_axis(x.ravel(), -(-x.size // block_size) * block_size)
        arrays = [compiled(array) for array in padded.reshape(-1, block_size)]
        if is_traced(arrays):
            raise ValueError(
                "the density function closes over a traced value, so its range cannot be found; "
                "use a NormalMixture to transform with respect to the density"
            )
        values = np.concatenate([np.asarray(array) for array in arrays])[: x.size].reshape(x.shape)
        return np.where(np.isnan(values), 0, values)

    return evaluate


def _make_area_error(area: float) -> ValueError:
    return ValueError(
        f"the density's area is {area:.6g} over the probed range, not 1; normalize it, or if a "
        "peak is very narrow relative to its distance from zero, shift that peak toward zero"
    )


def _probe_density(pdf: _Function) -> tuple[np.ndarray, np.ndarray]:
    """Return sorted points and densities at every order of magnitude, refined around the peaks."""
    magnitudes = np.geomspace(1e-18, 1e18, 2**18)
    probes = np.concatenate([-magnitudes[::-1], magnitudes])
    values = pdf(probes)
    for _ in range(3):
        differences = np.diff(values)
        peaks = np.flatnonzero((differences[:-1] > 0) & (differences[1:] <= 0)) + 1
        # Near zero the probes are so close that rounding creates peaks; rank by probe spacing.
        peaks = peaks[np.argsort(probes[peaks - 1] - probes[peaks + 1])[:32]]
        added = np.linspace(probes[peaks - 1], probes[peaks + 1], 512).ravel()
        if added.size:
            probes, unique_indices = np.unique(np.append(probes, added), return_index=True)
            values = np.append(values, pdf(added))[unique_indices]
    if values.min() < -1e-12 * values.max():
        raise ValueError(f"the density is negative at {probes[values.argmin()]:.6g}")
    return probes, values


def _fit_panel(pdf: _Function, left: float, right: float) -> np.ndarray:
    """Compute the Chebyshev coefficients that interpolate `pdf` on [left, right]."""
    return _FIT_MATRIX @ pdf(left + (right - left) * (_FIT_NODES + 1) / 2)


def _find_panel_edges(
    pdf: _Function, probes: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the edges of the widest panels within tolerance, and the length scale 1 / R(f)."""
    masses = values * np.gradient(probes)
    area = masses.sum()
    if np.isfinite(area) and not 0.2 < area < 5:
        raise _make_area_error(area)
    cumulative_masses = np.cumsum(masses) / area
    quantile_indices = np.searchsorted(cumulative_masses, [_TAIL_MASS, 0.25, 0.75, 1 - _TAIL_MASS])
    low, lower, upper, high = probes[
        np.clip(quantile_indices + np.array([-1, -1, 1, 1]), 0, len(probes) - 1)
    ]
    if not values.max() * (upper - lower) < 1e5:
        raise ValueError("the density is unbounded, or too sharply peaked to integrate its square")
    roughness = (masses * values).sum()
    # The margins include any jump at the end of the support.
    low, high = low - 0.1 / roughness, high + 0.1 / roughness
    # Thin out the probes near zero, which are too dense to add to the accuracy check.
    _, unique_indices = np.unique(np.round(probes * values.max() * 256), return_index=True)
    probes, values = probes[unique_indices], values[unique_indices]

    def is_accurate(left: float, right: float) -> bool:
        width = right - left
        results = pdf(left + width * (np.append(_FIT_NODES, _CHECK_NODES) + 1) / 2)
        series = _FIT_MATRIX @ results[:_TERM_COUNT]
        tolerance = min(1e-7 / width, 2e-7 * np.sqrt(roughness / width))
        if (
            not abs(chebyshev.chebval(_CHECK_NODES, series) - results[_TERM_COUNT:]).max()
            <= tolerance
        ):
            return False
        between = slice(*np.searchsorted(probes, [left, right]))
        fitted = chebyshev.chebval(2 * (probes[between] - left) / width - 1, series)
        return abs(fitted - values[between]).max(initial=0) <= 2 * tolerance

    edges = [low]
    while edges[-1] < high:
        if len(edges) > _MAX_PANELS:
            raise ValueError(
                f"the density needs more than {_MAX_PANELS} polynomial pieces: it has too many "
                "jumps or peaks, is unbounded, or is computed with too much rounding noise"
            )
        edges.append(_find_right_edge(is_accurate, edges[-1], high))
    return np.array(edges), float(np.float32(1 / roughness))


def _find_right_edge(
    is_accurate: Callable[[float, float], bool], left: float, limit: float
) -> float:
    """Find the largest accurate right edge, bisecting to one ulp so that it locates any jump."""
    if is_accurate(left, limit):
        return limit
    accepted, rejected = left, limit
    for _ in range(100):
        middle = (accepted + rejected) / 2
        if not accepted < middle < rejected or rejected - accepted < 1e-15 * (accepted - left):
            break
        accepted, rejected = (middle, rejected) if is_accurate(left, middle) else (accepted, middle)
    return accepted if accepted > left else rejected


def _compute_roughnesses(derivatives: list[_Function], edges: np.ndarray) -> np.ndarray:
    """Compute ∫ g² for each derivative g. After an infinite value, all later ones are infinite."""
    antiderivatives = [None, *derivatives[:-1]]
    results = [
        _integrate_square(*pair, edges) for pair in zip(derivatives, antiderivatives, strict=True)
    ]
    return np.where(np.isfinite(np.cumsum(results)), results, np.inf)


def _integrate_square(g: _Function, antiderivative: _Function | None, edges: np.ndarray) -> float:
    """Compute ∫ g² by adaptive bisection of the panels, or infinity if that does not converge."""
    for _ in range(40):
        rules = [make_gauss_legendre_rule(edges, count) for count in (11, 24)]
        coarse, fine = ((w * g(x) ** 2).sum(axis=1) for x, w in rules)
        converged = abs(coarse - fine) <= 1e-7 * fine.sum()
        if antiderivative is not None:
            # Autodiff misses a jump, but then the integral of g differs from the antiderivative.
            nodes, weights = rules[1]
            discrepancy = np.diff(antiderivative(edges)) - (weights * g(nodes)).sum(axis=1)
            converged &= abs(discrepancy) <= 1e-6 * abs(antiderivative(nodes)).max()
        if converged.all():
            return fine.sum()
        if len(edges) > 16 * _MAX_PANELS:
            break
        edges = np.union1d(edges, (edges[:-1] + edges[1:])[~converged] / 2)
    return np.inf
