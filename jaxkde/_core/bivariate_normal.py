"""The standard bivariate normal cdf."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._core import control_flow
from jaxkde._core.kernels import gaussian

# Gauss-Legendre nodes per dtype.
_NODE_COUNTS = {"float32": 16, "float64": 40}
# The normal tail underflows beyond this in float64; clipping keeps infinite limits out of products.
_MAX_ABS_LIMIT = 40.0


def compute_bivariate_normal_cdf(
    a: Array, b: Array, correlation: Array, complement: Array
) -> Array:
    """Compute P(X ≤ a, Y ≤ b) for correlation ρ, where `complement` is √(1 - ρ²).

    Plackett's identity gives the derivative with respect to φ = acos |ρ|. It is integrated over
    log φ, in which it stays smooth as |ρ| approaches 1.
    """
    a, b = (
        jnp.clip(a, -_MAX_ABS_LIMIT, _MAX_ABS_LIMIT),
        jnp.clip(b, -_MAX_ABS_LIMIT, _MAX_ABS_LIMIT),
    )
    sign = jnp.where(correlation < 0, -1, 1)
    log_range = math.log(math.pi / 2) - jnp.log(jnp.arctan2(complement, sign * correlation))

    def add_node(total: Array, node: Array) -> tuple[Array, None]:
        angle = math.pi / 2 * jnp.exp(-log_range * (1 + node[0]) / 2)
        exponent = ((a - sign * b) / jnp.sin(angle)) ** 2 / 2 + sign * a * b / (1 + jnp.cos(angle))
        return total + node[1] * angle * jnp.exp(-exponent), None

    nodes = jnp.asarray(
        np.transpose(np.polynomial.legendre.leggauss(_NODE_COUNTS[a.dtype.name])), a.dtype
    )
    total = control_flow.scan(
        jax.checkpoint(add_node, prevent_cse=False), jnp.zeros_like(a * b), nodes
    )[0]
    return jnp.maximum(
        gaussian.cdf(a) * gaussian.cdf(b) + sign * log_range * total / (4 * math.pi), 0
    )
