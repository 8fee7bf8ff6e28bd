"""The log-Cholesky parameterization of H relative to a base bandwidth."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._core.backend import pytree, static_field
from jaxkde._core.bandwidth import apply_shear, get_diagonal
from jaxkde._core.numerics import matmul


@pytree
class LogCholesky:
    """H = base · T, with T lower triangular. The parameters are log diag T, then the shears.

    Zero parameters give `base`, and step sizes are independent of the data's units. The diagonal of
    H is each column's width conditional on the earlier columns, so bounding it keeps the kernel
    from collapsing onto rounded values in any direction.
    """

    base: Array
    structure: str = static_field()

    @property
    def width_count(self) -> int:
        """The number of parameters that are log widths."""
        return 1 if self.structure == "scalar" else len(self.base)

    @property
    def size(self) -> int:
        d = len(self.base)
        return d * (d + 1) // 2 if self.structure == "full" else self.width_count

    def get_pinned_parameters(self, pinned_mask: Array, fixed_mask: Array) -> Array:
        """Mask the widths of the columns in either mask, and the shears of `fixed_mask`."""
        width_mask = pinned_mask | fixed_mask
        if self.structure != "full":
            return width_mask.any(keepdims=True) if self.structure == "scalar" else width_mask
        rows, columns = np.tril_indices(len(self.base), -1)
        return jnp.concatenate([width_mask, fixed_mask[rows] | fixed_mask[columns]])

    def to_factor(self, params: Array) -> Array:
        """Convert `params` of shape (size,) to H, with the shape of `base`."""
        scales = jnp.exp(params[: self.width_count])
        if self.structure != "full":
            return self.base * (scales[0] if self.structure == "scalar" else scales)
        d = len(self.base)
        shears = jnp.zeros((d, d), params.dtype).at[np.tril_indices(d, -1)].set(params[d:])
        return matmul(self.base, apply_shear(scales, shears))

    def compute_bounds(self, lower_bounds: Array, upper_bounds: Array) -> tuple[Array, Array]:
        """Convert bounds on the diagonal of H to bounds on the parameters."""
        lower, upper = (
            jnp.log(limit / get_diagonal(self.base)) for limit in (lower_bounds, upper_bounds)
        )
        if self.structure == "scalar":
            lower, upper = lower.max(keepdims=True), upper.max(keepdims=True)
        unbounded = jnp.full(self.size - self.width_count, jnp.inf, lower.dtype)
        return jnp.concatenate([lower, -unbounded]), jnp.concatenate([upper, unbounded])
