"""The conditional kernel density estimator."""

import jax.numpy as jnp
from jax import Array

from jaxkde._core.backend import pytree, unpad
from jaxkde._core.entry_points import adapt_to_context, make_entry_point
from jaxkde._core.type_aliases import Data, Numbers, Positions
from jaxkde._estimators import conditional_distribution
from jaxkde._estimators.conditional_density import ConditionalEstimator
from jaxkde._estimators.model import Model


@pytree
class ConditionalKDE(Model):
    """An estimate of the density of y given x, f̂(y | x) = Σᵢ Wᵢ(x) K_H(y - yᵢ).

    The conditional weights Wᵢ(x) ∝ wᵢ K_H(x - xᵢ) sum to 1. Every result is NaN at an x that has
    no row within the support of the kernel. Create one with `jaxkde.conditional_kde`.

    Attributes:
        data: The n rows of x, in the shape and the types of the input.
        y: The n rows of y, in the shape and the types of the input.
        weights: The normalized weights, of shape (n,).
        bandwidth: The diagonal `Bandwidth` H, with the columns of y before those of x.

    Example:
        >>> import jaxkde as jk
        >>> jk.conditional_kde([0, 1, 5], [0, 0, 9], [1, 2])
        ConditionalKDE(3 rows of ['y', 'x'], gaussian, h=[1, 2], given 1 column)
    """

    _estimator: ConditionalEstimator

    @property
    @adapt_to_context
    def data(self) -> Positions:
        """The rows of x, in the shape and the types of the input."""
        return self._estimator.select_predictors().data

    @property
    @adapt_to_context
    def y(self) -> Positions:
        """The rows of y, in the shape and the types of the input."""
        return self._estimator.select_responses().data

    @make_entry_point
    def pdf(self, y: Data, x: Data) -> Array:
        """Evaluate the conditional density f̂(y | x).

        Args:
            y: Queries of shape (...) for a flat y, or (..., k); or a data frame or a dict of
                columns.
            x: Likewise for x. The batch shapes (...) of y and x broadcast together.

        Returns:
            The densities, with the common batch shape.

        Example:
            >>> import jaxkde as jk
            >>> round(float(jk.conditional_kde([0, 5], [0, 9], 1.0).pdf(5, 9)), 4)
            0.3989
        """
        queries, shape = self._estimator.read_joint_queries(y, x)
        return unpad(jnp.exp(self._estimator.compute_padded_logpdf(queries)), shape)

    @make_entry_point
    def logpdf(self, y: Data, x: Data) -> Array:
        """Evaluate log f̂(y | x), which stays accurate far from the data in y and in x.

        Args:
            y: Queries of shape (...) for a flat y, or (..., k); or a data frame or a dict of
                columns.
            x: Likewise for x. The batch shapes (...) of y and x broadcast together.

        Returns:
            The log densities, with the common batch shape.

        Example:
            >>> import jaxkde as jk
            >>> round(float(jk.conditional_kde([0, 5], [0, 9], 1.0).logpdf(5, 10_000)), 4)
            -0.9189
        """
        queries, shape = self._estimator.read_joint_queries(y, x)
        return unpad(self._estimator.compute_padded_logpdf(queries), shape)

    @make_entry_point
    def loo_logpdf(self) -> Array:
        """Evaluate the leave-one-out conditional log density at each row.

        Returns:
            log f̂₋ᵢ(yᵢ | xᵢ), of shape (n,), where the estimate omits row i and its group. A row
            with a missing value gives NaN.

        Example:
            >>> import jaxkde as jk
            >>> round(float(jk.conditional_kde([0, 1], [0, 9], 1.0).loo_logpdf()[0]), 4)
            -1.4189
        """
        return unpad(self._estimator.compute_padded_loo_logpdf(), (self._estimator.row_count,))

    @make_entry_point
    def cdf(self, y: Data, x: Data) -> Array:
        """Evaluate P(Y ≤ y in every column | x). Each query is an exact sum over all rows.

        Args:
            y: Queries of shape (...) for a flat y, or (..., k); or a data frame or a dict of
                columns.
            x: Likewise for x. The batch shapes (...) of y and x broadcast together.

        Returns:
            The probabilities, with the common batch shape.

        Example:
            >>> import jaxkde as jk
            >>> round(float(jk.conditional_kde([0, 5], [0, 9], 1.0).cdf(5, 9)), 4)
            0.5
        """
        return conditional_distribution.compute_conditional_cdf(self._estimator, y, x)

    @make_entry_point
    def quantile(self, p: Numbers, x: Data) -> Positions:
        """Compute quantiles of one column y given x. Each needs a few exact sums over all rows.

        Args:
            p: Probabilities in [0, 1], whose shape broadcasts against the batch shape (...) of x.
            x: Queries of shape (...) for a flat x, or (..., d); or a data frame or a dict of
                columns.

        Returns:
            The y with `cdf(y, x)` = p, with the common batch shape and the type of y.

        Example:
            >>> import jaxkde as jk
            >>> model = jk.conditional_kde([0, 5], [0, 9], 1.0)
            >>> [round(float(y), 2) for y in model.quantile(0.975, [0, 9])]
            [1.96, 6.96]
        """
        return conditional_distribution.compute_conditional_quantile(self._estimator, p, x)

    @make_entry_point
    def sample(self, key: Array, x: Data) -> Positions:
        """Draw one y for each row of x. Repeat a row of x for several draws.

        Args:
            key: A JAX random key.
            x: Queries of shape (...) for a flat x, or (..., d); or a data frame or a dict of
                columns.

        Returns:
            Independent draws of shape (...) for a flat y, or (..., k), in the types of y.

        Example:
            >>> import jax, jaxkde as jk
            >>> jk.conditional_kde([0, 5], [0, 9], 1.0).sample(jax.random.key(0), [0, 9, 9]).shape
            (3,)
        """
        return conditional_distribution.draw_conditional_samples(self._estimator, key, x)
