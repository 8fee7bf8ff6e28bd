"""A Bayes classifier for scikit-learn."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, column_or_1d

from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.conversion import read_numbers
from jaxkde._core.multivariate_kernels import KernelLike, ProductKernel
from jaxkde._core.numerics import safe_log
from jaxkde._core.type_aliases import Data, EngineName, Numbers, Structure
from jaxkde._estimators.density import DensityEstimator
from jaxkde._estimators.kde import KDE
from jaxkde._estimators.wrapping import get_estimator
from jaxkde._factories.density import kde
from jaxkde._factories.selection import apply_bandwidth, read_min_widths, resolve_structure
from jaxkde._selection.class_bandwidth import select_class_bandwidth
from jaxkde.engines import Engine
from jaxkde.sklearn._base import (
    Wrapper,
    choose_structure,
    is_wide_selection,
    merge_duplicates,
    validate_input,
)
from jaxkde.sklearn._kernels import resolve_kernel_names


class KernelDensityClassifier(ClassifierMixin, Wrapper):
    """A Bayes classifier with one kernel density per class: P(c | x) ∝ priors[c] f̂_c(x).

    Where every density is zero, the probabilities are the priors.

    Args:
        bandwidth: "shared" selects one H for all classes, by the leave-one-out squared error of
            the class probabilities, and allows constant and collinear columns. A selector name of
            `jaxkde.kde` selects an H for each class from its own rows. Or a number, one per
            column, or a `Bandwidth`.
        priors: Non-negative weights, in the order of `classes_`. The default is the weighted class
            frequencies.
        structure: "scalar", "diagonal" or "full". By default "shared" compares all that the data
            allow, as multiples of the spread within the classes. For another selector the default
            is that of `KernelDensity`.
        min_bandwidth: A floor for a selector: a number, one per column, or a dict keyed by column.
        kernel: A kernel, its name, or a list with one per column, as for `KernelDensity`.
        engine: "auto", "exact", "grid" or an `Engine`.

    Attributes:
        classes_: The sorted labels that have a positive weight, of shape (k,).
        priors_: The prior probabilities, of shape (k,).
        models_: The k fitted `KDE`s.

    Example:
        >>> from jaxkde.sklearn import KernelDensityClassifier
        >>> fitted = KernelDensityClassifier().fit([[0], [1], [8], [9]], ["a", "a", "b", "b"])
        >>> fitted.predict([[2], [60]]).tolist()
        ['a', 'b']
    """

    def __init__(
        self,
        bandwidth: Data | Bandwidth = "shared",
        *,
        priors: Numbers | None = None,
        structure: Structure | None = None,
        min_bandwidth: Data | None = None,
        kernel: KernelLike | Sequence[KernelLike] = "gaussian",
        engine: EngineName | Engine = "auto",
    ) -> None:
        self.bandwidth = bandwidth
        self.priors = priors
        self.structure = structure
        self.min_bandwidth = min_bandwidth
        self.kernel = kernel
        self.engine = engine

    def fit(self, X: Data, y: Data, sample_weight: Numbers | None = None) -> Self:
        """Fit the density of each class.

        Args:
            X: An array or data frame of shape (n, d).
            y: Class labels of shape (n,).
            sample_weight: Importance weights of shape (n,). Zero deletes a row.

        Returns:
            This estimator.
        """
        rows, y = validate_input(self, X, reset=True, y=y)
        labels = column_or_1d(y, warn=True)
        check_consistent_length(rows, labels)
        check_classification_targets(labels)
        classes, codes = np.unique(labels, return_inverse=True)
        kernel = resolve_kernel_names(self.kernel)
        pooled = kde(rows, 1.0, kernel=kernel, weights=sample_weight, engine=self.engine)
        if is_wide_selection(rows, self.bandwidth):
            rows, codes, sample_weight = merge_duplicates(rows, codes, sample_weight)
            pooled = kde(rows, 1.0, kernel=kernel, weights=sample_weight, engine=self.engine)
        estimator = get_estimator(pooled)
        indices = estimator.dataset.get_valid_indices()
        valid_codes = np.unique(codes[indices])
        self.classes_ = classes[valid_codes]
        frequencies = np.bincount(codes, np.exp(estimator.dataset.get_log_weights())[: len(codes)])
        self.priors_ = _read_priors(self.priors, frequencies[valid_codes])
        samples = [estimator.subsample(indices[codes[indices] == code]) for code in valid_codes]
        if isinstance(self.bandwidth, str) and self.bandwidth == "shared":
            bandwidth = self._select_shared_bandwidth(estimator, codes)
            self.models_ = [KDE(sample.with_bandwidth(bandwidth)) for sample in samples]
        else:
            self.models_ = list(map(self._fit_class, samples, self.classes_.tolist()))
        return self

    def _select_shared_bandwidth(self, estimator: DensityEstimator, codes: np.ndarray) -> Bandwidth:
        column_count = estimator.schema.column_count
        if self.structure is not None:
            structures = [resolve_structure(self.structure, estimator)]
        elif column_count == 1 or estimator.domain.axes:
            structures = ["diagonal"]
        else:
            is_product = isinstance(estimator.kernel, ProductKernel)
            structures = ["diagonal", "scalar", *([] if is_product else ["full"])]
        min_widths = read_min_widths(self.min_bandwidth, estimator)
        return select_class_bandwidth(estimator, codes, structures, min_widths)

    def _fit_class(self, sample: DensityEstimator, label: object) -> KDE:
        structure = self.structure
        if isinstance(self.bandwidth, str) and structure is None:
            structure = choose_structure(sample, self.min_bandwidth)
        try:
            return KDE(apply_bandwidth(sample, self.bandwidth, structure, self.min_bandwidth))
        except ValueError as error:
            raise ValueError(f"cannot fit the density of class {label!r}: {error}") from error

    def predict_proba(self, X: Data) -> np.ndarray:
        """Compute the posterior probability of each class.

        Args:
            X: Queries of shape (m, d).

        Returns:
            A float64 array of shape (m, k), in the order of `classes_`.
        """
        rows = validate_input(self, X, reset=False)
        log_densities = np.array([model.logpdf(rows) for model in self.models_], np.float64).T
        if missing_count := np.isnan(log_densities).any(axis=1).sum():
            raise ValueError(f"X has NaN or missing values in {missing_count} row(s); drop them")
        log_priors = safe_log(self.priors_)
        scores = log_densities + log_priors
        scores = np.where((scores == -np.inf).all(axis=1, keepdims=True), log_priors, scores)
        relative_probabilities = np.exp(scores - scores.max(axis=1, keepdims=True))
        return relative_probabilities / relative_probabilities.sum(axis=1, keepdims=True)

    def predict_log_proba(self, X: Data) -> np.ndarray:
        """Compute the log of `predict_proba`, which is -inf where that underflows.

        Args:
            X: Queries of shape (m, d).

        Returns:
            A float64 array of shape (m, k), in the order of `classes_`.
        """
        # scikit-learn's checks require this to equal the log of the rounded probabilities.
        return safe_log(self.predict_proba(X))

    def predict(self, X: Data) -> np.ndarray:
        """Find the most probable class of each row.

        Args:
            X: Queries of shape (m, d).

        Returns:
            Labels of shape (m,).
        """
        indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[indices]


def _read_priors(priors: Numbers | None, frequencies: np.ndarray) -> np.ndarray:
    """Validate and normalize `priors`, which default to the (k,) `frequencies`."""
    values = np.array(frequencies if priors is None else read_numbers(priors, "priors"), np.float64)
    if values.shape != frequencies.shape or not ((values >= 0).all() and 0 < values.sum() < np.inf):
        raise ValueError(
            f"priors must hold one finite, non-negative number for each of the {len(frequencies)} "
            f"classes, with a positive sum; got {priors!r}"
        )
    return values / values.sum()
