"""A regressor for scikit-learn."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin

from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.multivariate_kernels import KernelLike
from jaxkde._core.type_aliases import Data, EngineName, Numbers, Structure
from jaxkde._factories.regression import regression
from jaxkde.engines import Engine
from jaxkde.sklearn._base import (
    Wrapper,
    fit_model,
    is_wide_selection,
    merge_duplicates,
    validate_input,
)


class KernelRegression(MultiOutputMixin, RegressorMixin, Wrapper):
    """A scikit-learn estimator that wraps `jaxkde.regression`.

    Args:
        bandwidth: A number, one per column, a `Bandwidth`, or "lscv", "aicc" or "plugin".
        degree: The degree of the local polynomial: 0, 1 or 2.
        structure: "scalar", "diagonal" or "full", for a selector. By default it is as for
            `jaxkde.regression`, or "scalar" if a column is constant and `min_bandwidth` is None.
        min_bandwidth: A floor for a selector: a number, one per column, or a dict keyed by column.
        kernel: A kernel, its name, or a list with one per column, as for `KernelDensity`.
        periods: The periods of periodic columns, as for `jaxkde.regression`.
        engine: "auto", "exact", "grid" or an `Engine`.

    Attributes:
        model_: The fitted `Regression`.
        bandwidth_: The `Bandwidth` of `model_`.

    Example:
        >>> from jaxkde.sklearn import KernelRegression
        >>> fitted = KernelRegression(1.0, degree=1).fit([[0], [1], [2]], [1, 3, 5])
        >>> round(float(fitted.predict([[3]])[0]), 3)
        7.0
    """

    def __init__(
        self,
        bandwidth: Data | Bandwidth = "lscv",
        *,
        degree: int = 0,
        structure: Structure | None = None,
        min_bandwidth: Data | None = None,
        kernel: KernelLike | Sequence[KernelLike] = "gaussian",
        periods: Data | None = None,
        engine: EngineName | Engine = "auto",
    ) -> None:
        self.bandwidth = bandwidth
        self.degree = degree
        self.structure = structure
        self.min_bandwidth = min_bandwidth
        self.kernel = kernel
        self.periods = periods
        self.engine = engine

    def fit(self, X: Data, y: Numbers, sample_weight: Numbers | None = None) -> Self:
        """Fit the regression.

        Args:
            X: An array or data frame of shape (n, d).
            y: Responses of shape (n,), or (n, k) for k > 1 responses that share a bandwidth.
            sample_weight: Importance weights of shape (n,).

        Returns:
            This estimator.
        """
        rows, y = validate_input(self, X, reset=True, y=y, y_numeric=True, multi_output=True)
        y = np.asarray(y)[:, 0] if getattr(y, "shape", ())[1:] == (1,) else y
        if is_wide_selection(rows, self.bandwidth):
            rows, y, sample_weight = merge_duplicates(rows, y, sample_weight)
        self.model_ = fit_model(regression, [rows, y], sample_weight, self.get_params(deep=False))
        self.bandwidth_ = self.model_.bandwidth
        return self

    def predict(self, X: Data) -> np.ndarray:
        """Evaluate the regression m̂ at each row.

        Args:
            X: Queries of shape (m, d).

        Returns:
            A float64 array of shape (m,), or (m, k).
        """
        rows = validate_input(self, X, reset=False)
        return np.array(self.model_.predict(rows), np.float64)
