"""scikit-learn's kernel names, with its meaning of the bandwidth.

Pickles refer to the profiles by module and name, so neither may change.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxkde._core.kernels import KERNELS_BY_NAME, custom, uniform


def exponential(radius: Array) -> Array:
    """The log profile of exp(-u)."""
    return -radius


def linear(radius: Array) -> Array:
    return jnp.maximum(1 - radius, 0)


def cosine(radius: Array) -> Array:
    """cos(π u / 2) for u ≤ 1, as a sine so that it is exactly zero at u = 1."""
    return jnp.sin(jnp.pi / 2 * linear(radius))


_KERNELS_BY_NAME = KERNELS_BY_NAME | {
    "tophat": uniform,
    "exponential": custom(log_profile=exponential),
    "linear": custom(linear),
    "cosine": custom(cosine),
}


def resolve_kernel_names(kernel: Any) -> Any:
    """Replace a kernel name, or each name in a list, by its `Kernel`."""
    if isinstance(kernel, list | tuple):
        return [resolve_kernel_names(entry) for entry in kernel]
    if isinstance(kernel, str) and kernel not in _KERNELS_BY_NAME:
        raise ValueError(
            f"unknown kernel {kernel!r}; use one of {', '.join(_KERNELS_BY_NAME)}, "
            "or a profile function"
        )
    return _KERNELS_BY_NAME[kernel] if isinstance(kernel, str) else kernel
