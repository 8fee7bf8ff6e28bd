"""Read the arguments that the error measures share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._core.backend import is_traced, to_device
from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.conversion import read_numbers
from jaxkde._core.extended_precision import subtract_origin
from jaxkde._core.kernels import Kernel, gaussian
from jaxkde._core.multivariate_kernels import KernelLike, RadialKernel, read_kernel
from jaxkde._core.numerics import require_valid
from jaxkde._core.type_aliases import Numbers
from jaxkde._inputs.bandwidths import read_bandwidth
from jaxkde._inputs.schema import Schema
from jaxkde.theory._chebyshev_density import fit_chebyshev_density
from jaxkde.theory._mixture import NormalMixture, to_univariate_mixture
from jaxkde.theory._univariate_density import UnivariateDensity, check_resolution

type Density = NormalMixture | Callable[[Array], Any]
# The estimator: a kernel, or None for the histogram.
type Method = Kernel | None


def read_method(kernel: KernelLike) -> Method:
    return None if isinstance(kernel, str) and kernel == "histogram" else read_kernel(kernel)


def read_univariate_density(density: Density) -> UnivariateDensity:
    """Validate a density of one variable and convert it to its standardized, piecewise form."""
    if not isinstance(density, NormalMixture):
        if not callable(density):
            raise ValueError(
                "density must be a NormalMixture or a JAX function of one scalar; got "
                f"{type(density).__name__}"
            )
        return fit_chebyshev_density(density)
    if density.schema.column_count > 1:
        raise ValueError(
            f"density must have one variable; got {density.schema.column_count}. In several "
            "dimensions, use mise or ise with the Gaussian kernel and a fixed bandwidth"
        )
    if not is_traced(density):
        check_resolution(
            np.asarray(density.offsets)[:, 0], abs(np.asarray(density.factors)).ravel()
        )
    return to_univariate_mixture(density)


def read_sample_size(n: Numbers) -> Array:
    size = read_numbers(float(n) if isinstance(n, int) else n, "n")
    return to_device(
        require_valid(((size >= 1) & (size < np.inf)).all(), size, "n must be at least 1")
    )


def read_widths(h: Numbers | Bandwidth) -> Array:
    """Validate univariate bandwidths of any shape."""
    if isinstance(h, Bandwidth):
        return read_bandwidth(h, Schema(1), RadialKernel(gaussian, 1)).h[0]
    widths = read_numbers(h, "the bandwidth")
    valid = ((widths > 0) & (widths < np.inf)).all()
    return to_device(require_valid(valid, widths, "the bandwidth must be positive and finite"))


def read_positions(x: Numbers, target: UnivariateDensity, name: str = "the query") -> Array:
    """Convert positions to the standardized coordinates of `target`."""
    return subtract_origin(target.origin, read_numbers(x, name)) / target.unit


def read_origin(origin: Numbers | None, method: Method, target: UnivariateDensity) -> Array:
    """Validate the histogram's bin origin and convert it to standardized coordinates."""
    if method is not None and origin is not None:
        raise ValueError(f'origin={origin} requires kernel="histogram"; omit it for other kernels')
    edge = read_numbers(0.0 if origin is None else origin, "the origin")
    edge = require_valid((abs(edge) < np.inf).all(), edge, "the origin must be finite")
    return read_positions(edge, target)


def map_broadcast(function: Callable[..., Array], *arrays: Array) -> Array:
    """Apply a function of scalars to broadcast arrays, one element at a time to bound memory."""
    arrays = tuple(jnp.broadcast_arrays(*arrays))
    if not arrays[0].ndim:
        return function(*arrays)
    flat = [array.ravel() for array in arrays]
    return jax.lax.map(lambda entry: function(*entry), flat).reshape(arrays[0].shape)
