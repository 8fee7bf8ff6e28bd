"""Smoothed counts of ordered levels."""

from jaxkde._core.backend import pytree
from jaxkde._core.discrete_kernels import OrdinalKernel
from jaxkde._estimators.discrete import Discrete


@pytree
class Ordinal(Discrete):
    """Smoothed probabilities of k ordered levels. Build one with `jaxkde.ordinal`.

    The estimate is p̂ᵢ = Σⱼ nⱼ K(i, j) / n, where K halves with each unit of distance |i - j|.

    Attributes:
        counts: The counts nⱼ, of shape (k,), lowest level first.
        smoothing: The scalar 1 - λ.
        labels: The keys of a dict or the index of a pandas series; otherwise None.

    Example:
        >>> import jaxkde as jk
        >>> jk.ordinal([4, 0, 1], 0.5)
        Ordinal(counts=[4, 0, 1], smoothing=0.5)
    """

    _kernel_type = OrdinalKernel
