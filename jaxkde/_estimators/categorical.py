"""Smoothed counts of unordered categories."""

from jax import Array

from jaxkde._core.backend import pytree
from jaxkde._core.discrete_kernels import CategoricalKernel
from jaxkde._estimators.discrete import Discrete, make_kernel


@pytree
class Categorical(Discrete):
    """Smoothed probabilities of k unordered categories. Build one with `jaxkde.categorical`.

    The estimate is p̂ⱼ = (nⱼ + a) / (n + a k) = ε / k + (1 - ε) nⱼ / n.

    Attributes:
        counts: The counts nⱼ, of shape (k,).
        smoothing: The scalar 1 - λ.
        labels: The keys of a dict or the index of a pandas series; otherwise None.

    Example:
        >>> import jaxkde as jk
        >>> jk.categorical({"rain": 20, "sun": 5}, 0.1)
        Categorical(['rain', 'sun'], counts=[20, 5], smoothing=0.1)
    """

    _kernel_type = CategoricalKernel

    @property
    def z(self) -> Array:
        """Pearson's χ² statistic against equal probabilities, divided by k; a scalar.

        Example:
            >>> import jaxkde as jk
            >>> float(jk.categorical([3, 1], 0.25).z)
            0.5
        """
        deviations = self.counts - self.counts.mean(axis=-1, keepdims=True)
        return (deviations**2).sum(axis=-1) / self.counts.sum(axis=-1)

    @property
    def a(self) -> Array:
        """The pseudocount added to each category, a scalar. It is infinite if `epsilon` is 1.

        Example:
            >>> import jaxkde as jk
            >>> float(jk.categorical([3, 1], 0.25).a)
            2.0
        """
        kernel = make_kernel(self)
        if kernel.size == 1:
            return 0 * self.smoothing
        return self.counts.mean(axis=-1) * self.smoothing / (kernel.max_smoothing - self.smoothing)

    @property
    def epsilon(self) -> Array:
        """The mixture weight ε of the uniform distribution, a scalar.

        Example:
            >>> import jaxkde as jk
            >>> float(jk.categorical([3, 1], 0.25).epsilon)
            0.5
        """
        kernel = make_kernel(self)
        return self.smoothing / kernel.max_smoothing if kernel.size > 1 else 0 * self.smoothing
