"""The validation and the defaults that the scikit-learn estimators share."""

import math
from collections.abc import Callable
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxkde._core.containers import to_table
from jaxkde._core.type_aliases import Data, Structure
from jaxkde._estimators.base import KernelEstimator
from jaxkde._factories.density import kde
from jaxkde._factories.estimator_fields import read_estimator_fields
from jaxkde._inputs.arrays import read_per_row
from jaxkde._selection.degeneracy import MIN_WIDE_ROWS
from jaxkde._selection.floor import find_constant_columns
from jaxkde.sklearn._kernels import resolve_kernel_names


class Wrapper(BaseEstimator):
    """A scikit-learn estimator whose parameters all have defaults."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickle, with the default of any parameter that the pickle lacks."""
        super().__setstate__(vars(type(self)()) | state)


def validate_input(estimator: Any, X: Data, reset: bool, **options: Any) -> Any:
    """Run scikit-learn's validation. Data frames skip the array conversion, to keep their types.

    `options` are `y` and the arguments of `check_X_y`.
    """
    if not reset:
        check_is_fitted(estimator)
    if isinstance(to_table(X), nw.DataFrame):
        return validate_data(estimator, X, reset=reset, skip_check_array=True, **options)
    min_samples = 2 if reset and isinstance(estimator.bandwidth, str) else 1
    return validate_data(estimator, X, reset=reset, ensure_min_samples=min_samples, **options)


def is_wide_selection(rows: Any, bandwidth: Any) -> bool:
    """Return whether `bandwidth` is a selector, for an array with no more rows than columns."""
    is_wide = isinstance(rows, np.ndarray) and len(rows) <= rows.shape[1]
    return is_wide and isinstance(bandwidth, str)


def merge_duplicates(rows: np.ndarray, y: np.ndarray, weights: Any) -> tuple[Any, Any, np.ndarray]:
    """Sort the distinct rows and sum their weights.

    scikit-learn requires integer weights to equal repeated rows to 1e-7, which in float32 needs
    the same order of summation.
    """
    weights = (
        np.ones(len(rows)) if weights is None else read_per_row(weights, "weights", rows, len(rows))
    )
    valid_mask = weights != 0
    rows, y, table = rows[valid_mask], y[valid_mask], np.column_stack([rows, y])[valid_mask]
    _, first_indices, indices = np.unique(table, axis=0, return_index=True, return_inverse=True)
    return rows[first_indices], y[first_indices], np.bincount(indices, weights[valid_mask])


def fit_model(
    factory: Callable[..., Any], arrays: list[Any], weights: Any, options: dict[str, Any]
) -> Any:
    """Call `factory` on `arrays`, which are [X] or [X, y]."""
    options = options | {"kernel": resolve_kernel_names(options["kernel"])}
    if isinstance(options["bandwidth"], str) and options["structure"] is None:
        fields, _ = read_estimator_fields(
            arrays[0], None, "gaussian", weights, None, None, "raise", "auto"
        )
        # A regression would overfit one width per column of a wide table.
        min_wide_rows = MIN_WIDE_ROWS if factory is kde else math.inf
        options["structure"] = choose_structure(
            KernelEstimator(**fields), options["min_bandwidth"], min_wide_rows
        )
    return factory(*arrays, weights=weights, **options)


def choose_structure(
    estimator: KernelEstimator, min_bandwidth: Any, min_wide_rows: float = MIN_WIDE_ROWS
) -> Structure | None:
    """Return "scalar" for a constant column, or for a wide table of under `min_wide_rows` rows."""
    column_count = estimator.schema.column_count
    if len(estimator.continuous_columns) < column_count:
        return None
    is_wide = estimator.row_count < min(min_wide_rows, column_count + 1)
    needs_scalar = is_wide or (min_bandwidth is None and find_constant_columns(estimator).any())
    return "scalar" if needs_scalar else None
