"""A univariate density, divided into panels on which one Gauss-Legendre rule is accurate."""

import abc

import numpy as np
from jax import Array

from jaxkde._core.backend import AnyArray, get_float_dtype, pytree

NODE_COUNT = 8


@pytree
class UnivariateDensity(abc.ABC):
    """The density of (X - origin) / unit, so that precision is independent of shift and scale."""

    origin: Array
    unit: Array
    # The sorted edges of the panels. The density is negligible outside them.
    knots: Array

    @abc.abstractmethod
    def evaluate_on_panels(self, anchor: Array, steps: Array) -> Array:
        """Evaluate the density at anchor + steps; the last axis of `steps` is within one panel.

        They are separate arguments, since adding a small step to a large anchor would round it.
        """

    @abc.abstractmethod
    def roughness(self, order: int) -> Array:
        """∫ f⁽ᵒʳᵈᵉʳ⁾², which is infinite if a lower derivative jumps."""

    def pdf(self, x: Array) -> Array:
        return self.evaluate_on_panels(x[..., None], 0 * x[..., None])[..., 0]


def make_gauss_legendre_rule(
    edges: AnyArray, node_count: int = NODE_COUNT
) -> tuple[AnyArray, AnyArray]:
    """Return nodes and weights of shape (..., panels, node_count) for sorted `edges`."""
    nodes, weights = np.polynomial.legendre.leggauss(node_count)
    shape = (1,) * edges.ndim + (node_count,)
    nodes, weights = (array.astype(edges.dtype).reshape(shape) for array in (nodes + 1, weights))
    half_widths = (edges[..., 1:, None] - edges[..., :-1, None]) / 2
    return edges[..., :-1, None] + half_widths * nodes, half_widths * weights


def check_resolution(distances: AnyArray, widths: AnyArray) -> None:
    """Raise `ValueError` if one ulp of a distance from the origin exceeds 0.4% of its width."""
    if (abs(distances) * np.finfo(get_float_dtype()).eps > 4e-3 * widths).any():
        raise ValueError(
            f"the density's peaks are too narrow for their distance to be resolved in "
            f"{get_float_dtype()}; move them closer or set jax_enable_x64"
        )
