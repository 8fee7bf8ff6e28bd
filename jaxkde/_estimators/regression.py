"""Kernel regression."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._core.backend import pytree, unpad
from jaxkde._core.entry_points import adapt_to_context, make_entry_point
from jaxkde._core.type_aliases import Data, FloatArray, Numbers
from jaxkde._estimators import confidence_bands
from jaxkde._estimators.local_polynomial import RegressionEstimator
from jaxkde._estimators.model import Model


@pytree
class Regression(Model):
    """A local polynomial regression.

    m̂(x) is the value at x of a polynomial fitted to y with the weights wᵢ K_H(x - xᵢ). Degree 0 is
    Nadaraya-Watson: m̂(x) = Σᵢ wᵢ K_H(x - xᵢ) yᵢ / Σᵢ wᵢ K_H(x - xᵢ). Create one with
    `jaxkde.regression`.

    Attributes:
        data: The n observations, in the shape and the types of the input.
        y: The responses, of shape (n,) or (n, k).
        weights: The normalized weights, of shape (n,).
        degree: The degree of the polynomial: 0, 1 or 2.
        bandwidth: The `Bandwidth` H.

    Example:
        >>> import jaxkde as jk
        >>> jk.regression([0, 1, 2], [1, 3, 5], 0.5, degree=1)
        Regression(3 rows × 1, gaussian, h=0.5, degree=1)
    """

    _estimator: RegressionEstimator

    @property
    def degree(self) -> int:
        """The degree of the local polynomial."""
        return self._estimator.degree

    @property
    @adapt_to_context
    def y(self) -> FloatArray:
        """The responses, of shape (n,) or (n, k)."""
        estimator = self._estimator
        responses = estimator.responses[0] if estimator.is_response_flat else estimator.responses.T
        return estimator.to_original_units(responses, (estimator.row_count,))

    @make_entry_point
    def predict(self, x: Data) -> FloatArray:
        """Evaluate the regression function m̂(x).

        Args:
            x: Queries of shape (...) for flat data, or (..., d); or a data frame or a dict of
                columns.

        Returns:
            The predictions, of shape (...), or (..., k) for k responses; NaN where no row is within
            the support of the kernel.

        Example:
            >>> import jaxkde as jk
            >>> round(float(jk.regression([0, 1, 2], [1, 3, 5], 1.0, degree=1).predict(3)), 3)
            7.0
        """
        queries, shape = self._estimator.read_queries(x)
        return self._estimator.to_original_units(
            self._estimator.compute_padded_means(queries), shape
        )

    @make_entry_point
    def loo_predict(self) -> FloatArray:
        """Predict the response of each row from the other rows.

        With `groups`, each row is left out together with its whole group.

        Returns:
            The leave-one-out predictions m̂₋ᵢ(xᵢ), with the shape of `y`.

        Example:
            >>> import jaxkde as jk
            >>> jk.regression([0, 1], [1, 4], 1.0).loo_predict().round(3).tolist()
            [4.0, 1.0]
        """
        return self._estimator.to_original_units(
            self._estimator.compute_padded_loo_means(), (self._estimator.row_count,)
        )

    @make_entry_point
    def derivative(self, x: Data) -> Array:
        """Evaluate the gradient of the local polynomial, or for degree 0 that of `predict`.

        Args:
            x: Queries of shape (...) for flat data, or (..., d); or a data frame or a dict of
                columns.

        Returns:
            An array with the shape of `predict(x)` for flat data. Otherwise one more, last axis
            indexes the continuous columns.

        Example:
            >>> import jaxkde as jk
            >>> round(float(jk.regression([0, 1, 2], [1, 3, 5], 1.0, degree=1).derivative(1)), 3)
            2.0
        """
        queries, shape = self._estimator.read_queries(x)
        return unpad(self._estimator.compute_padded_derivative(queries), shape)

    @make_entry_point
    def band(self, x: Data, level: Numbers = 0.95) -> tuple[FloatArray, FloatArray]:
        """Compute pointwise confidence limits for E m̂(x), the smoothed regression function.

        With m̂(x) = Σᵢ lᵢ yᵢ the limits are m̂ ± z √(Σᵢ lᵢ² eᵢ²), where eᵢ are the leave-one-out
        residuals, so the noise variance may depend on x. They do not account for the smoothing
        bias.

        With `groups`, the variance comes from the groups' totals, and z from Student's t.

        Args:
            x: Queries of shape (...) for flat data, or (..., d); or a data frame or a dict of
                columns.
            level: The confidence level, one number in (0, 1).

        Returns:
            The lower and the upper limits, each with the shape of `predict(x)`.

        Example:
            >>> import jaxkde as jk
            >>> model = jk.regression([0, 1, 2, 3], [1, 3, 2, 5], 1.0)
            >>> lower, upper = model.band(1.5)
            >>> bool(lower < model.predict(1.5) < upper)
            True
        """
        estimator = self._estimator
        if estimator.is_response_flat:
            return confidence_bands.compute_regression_band(estimator, x, level)
        bands = [
            confidence_bands.compute_regression_band(estimator.select_response(index), x, level)
            for index in range(len(estimator.responses))
        ]
        return jax.tree.map(_stack_responses, *bands)


def _stack_responses(*columns: FloatArray) -> FloatArray:
    """Stack along a new last axis, in NumPy float64 if any of `columns` needs that precision."""
    xp = np if any(isinstance(column, np.ndarray | np.generic) for column in columns) else jnp
    return xp.stack(columns, axis=-1)
