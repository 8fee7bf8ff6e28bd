"""The base class of smoothed counts, for unordered categories and ordered levels."""

import functools
import math
from collections.abc import Hashable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._core.backend import pytree, static_field
from jaxkde._core.discrete_kernels import DiscreteKernel
from jaxkde._core.formatting import format_list, format_numbers
from jaxkde._core.random_draws import draw_indices, read_shape
from jaxkde._core.type_aliases import Shape


@pytree
class Discrete:
    """The estimate p̂ᵢ = Σⱼ nⱼ K(i, j) / n on k levels. Subclasses set the kernel K."""

    counts: Array
    smoothing: Array
    labels: tuple[Hashable, ...] | None = static_field()

    _kernel_type: ClassVar[type[DiscreteKernel]]

    def __repr__(self) -> str:
        labels = "" if self.labels is None else f"{format_list(self.labels)}, "
        counts, smoothing = format_numbers(self.counts), format_numbers(self.smoothing)
        return f"{type(self).__name__}({labels}counts={counts}, smoothing={smoothing})"

    @property
    def lam(self) -> Array:
        """The weight λ = 1 - smoothing of an observation's own level, a scalar.

        Example:
            >>> import jaxkde as jk
            >>> float(jk.categorical([3, 1], 0.25).lam)
            0.75
        """
        return 1 - self.smoothing

    @property
    def pmf(self) -> Array:
        """The probability of each level, of shape (k,), in the order of `counts`.

        Example:
            >>> import jaxkde as jk
            >>> jk.categorical([3, 1], 0.25).pmf.tolist()
            [0.625, 0.375]
        """
        return _compute_pmf(self._kernel_type, self.counts, self.smoothing)

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        """Draw random levels with the probabilities `pmf`.

        Args:
            key: A JAX random key.
            shape: The shape of the result.

        Returns:
            Integer indices into `pmf`, of shape `shape`. An invalid traced model gives -1.

        Example:
            >>> import jax, jaxkde as jk
            >>> jk.categorical([0, 5], 0).sample(jax.random.key(0), 3).tolist()
            [1, 1, 1]
        """
        return _draw_levels(key, self.pmf, read_shape(shape))


def make_kernel(model: Discrete) -> DiscreteKernel:
    """Build the model's kernel. This is a function so that it is no public attribute."""
    return model._kernel_type(model.smoothing, model.counts.shape[-1])


@functools.partial(jax.jit, static_argnums=0)
def _compute_pmf(kernel_type: type[DiscreteKernel], counts: Array, smoothing: Array) -> Array:
    @functools.partial(jnp.vectorize, signature="(k),()->(k)")
    def pmf(counts: Array, smoothing: Array) -> Array:
        kernel = kernel_type(smoothing, len(counts))
        return (counts * kernel.diagonal + kernel.sum_off_diagonal(counts)) / counts.sum()

    # A model returned by `vmap` has leading batch axes.
    with jax.numpy_rank_promotion("allow"):
        return pmf(counts, smoothing)


@functools.partial(jax.jit, static_argnums=2)
def _draw_levels(key: Array, pmf: Array, shape: tuple[int, ...]) -> Array:
    if pmf.ndim != 1:
        raise ValueError(
            f"this is a batch of models with pmf of shape {pmf.shape}; call sample under vmap"
        )
    indices = draw_indices(key, pmf, math.prod(shape)).reshape(shape)
    return jnp.where(jnp.isfinite(pmf).all(), indices, -1)
