"""A density estimator for scikit-learn."""

from collections.abc import Sequence
from typing import Self

import jax
import numpy as np
from sklearn.base import DensityMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.multivariate_kernels import KernelLike
from jaxkde._core.type_aliases import Data, EngineName, Numbers, Positions, Ranges, Structure
from jaxkde._factories.density import kde
from jaxkde.engines import Engine
from jaxkde.sklearn._base import (
    Wrapper,
    fit_model,
    validate_input,
)


class KernelDensity(DensityMixin, Wrapper):
    """A scikit-learn estimator that wraps `jaxkde.kde`.

    Args:
        bandwidth: A number, one per column, a `Bandwidth` or a selector name, as for `jaxkde.kde`.
        structure: "scalar", "diagonal" or "full", for a selector. By default it is as for
            `jaxkde.kde`, or "scalar" if a column is constant and `min_bandwidth` is None.
        min_bandwidth: A floor for a selector: a number, one per column, or a dict keyed by column.
        kernel: A kernel, its name, or a list with one per column, as for `jaxkde.kde`.
            scikit-learn's "tophat", "exponential", "linear" and "cosine" are also names, and a
            numeric `bandwidth` means the same as there.
        bounds: The (low, high) limits of bounded columns, as for `jaxkde.kde`.
        periods: The periods of periodic columns, as for `jaxkde.kde`.
        engine: "auto", "exact", "grid" or an `Engine`.

    Attributes:
        model_: The fitted `KDE`.
        bandwidth_: The `Bandwidth` of `model_`.

    Example:
        >>> from jaxkde.sklearn import KernelDensity
        >>> fitted = KernelDensity(1.0).fit([[0], [1]])
        >>> round(float(fitted.score_samples([[60]])[0]), 1)
        -1742.1
    """

    def __init__(
        self,
        bandwidth: Data | Bandwidth = "auto",
        *,
        structure: Structure | None = None,
        min_bandwidth: Data | None = None,
        kernel: KernelLike | Sequence[KernelLike] = "gaussian",
        bounds: Ranges | None = None,
        periods: Data | None = None,
        engine: EngineName | Engine = "auto",
    ) -> None:
        self.bandwidth = bandwidth
        self.structure = structure
        self.min_bandwidth = min_bandwidth
        self.kernel = kernel
        self.bounds = bounds
        self.periods = periods
        self.engine = engine

    def fit(self, X: Data, y: object = None, sample_weight: Numbers | None = None) -> Self:
        """Fit the density.

        Args:
            X: An array or data frame of shape (n, d).
            y: Ignored.
            sample_weight: Importance weights of shape (n,).

        Returns:
            This estimator.
        """
        rows = validate_input(self, X, reset=True)
        self.model_ = fit_model(kde, [rows], sample_weight, self.get_params(deep=False))
        self.bandwidth_ = self.model_.bandwidth
        return self

    def score_samples(self, X: Data) -> np.ndarray:
        """Compute the log density at each row.

        Args:
            X: Queries of shape (m, d).

        Returns:
            A float64 array of shape (m,).
        """
        rows = validate_input(self, X, reset=False)
        return np.array(self.model_.logpdf(rows), np.float64)

    def score(self, X: Data, y: object = None) -> float:
        """Compute the log-likelihood of the rows.

        Args:
            X: Queries of shape (m, d).
            y: Ignored.

        Returns:
            The sum of `score_samples(X)`.
        """
        return float(self.score_samples(X).sum())

    def sample(
        self, n_samples: int = 1, random_state: int | np.random.RandomState | None = None
    ) -> Positions:
        """Draw random rows from the density.

        Args:
            n_samples: The number of rows.
            random_state: A seed, a `RandomState`, or None for NumPy's global state.

        Returns:
            An array of shape (n_samples, d), or a data frame if the data held dates or categories.
        """
        check_is_fitted(self)
        key = jax.random.key(check_random_state(random_state).randint(2**31))
        draws = self.model_.sample(key, n_samples)
        return np.array(draws, np.float64) if isinstance(draws, jax.Array) else draws
