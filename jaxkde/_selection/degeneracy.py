"""Raise `ValueError` for samples from which no bandwidth can be selected."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxkde._core.backend import AnyArray, get_float_dtype, is_traced
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.statistics import SampleStatistics
from jaxkde._estimators.base import KernelEstimator
from jaxkde._inputs.schema import Schema

# From this many rows, data with more columns than rows are not taken for transposed.
MIN_WIDE_ROWS = 10


def compute_checked_statistics(estimator: KernelEstimator, structure: str) -> SampleStatistics:
    """Compute the sample's statistics, and raise `ValueError` if concrete data are degenerate."""
    check_shape(estimator.row_count, estimator.schema, structure)
    statistics = SampleStatistics.from_dataset(estimator.dataset)
    if not is_traced(
        statistics.values, statistics.log_weights
    ):  # Traced data give a NaN bandwidth.
        check_spread(statistics, estimator.schema, is_full=structure == "full")
    return statistics


def check_on_device(estimator: KernelEstimator, structure: str) -> None:
    """Run the same checks on device-resident data, transferring only a few statistics."""
    check_shape(estimator.row_count, estimator.schema, structure)
    check_spread(
        _CheckedStatistics(*jax.device_get(_compute_check_inputs(estimator.dataset))),
        estimator.schema,
        structure == "full",
    )


class _CheckedStatistics(NamedTuple):
    """The attributes of `SampleStatistics` that `check_spread` reads."""

    row_count: Any
    deviations: Any
    correlation: Any
    robust_correlation: Any
    outlier_inflation: Any


@jax.jit
def _compute_check_inputs(dataset: WeightedDataset) -> list[Any]:
    statistics = SampleStatistics.from_dataset(dataset)
    return [getattr(statistics, name) for name in _CheckedStatistics._fields]


def check_shape(row_count: int, schema: Schema, structure: str) -> None:
    """Raise `ValueError` if there is one row, or if the data look transposed."""
    if row_count < 2 and schema.column_count == 1:
        raise ValueError(
            f"the data have one row, so {schema.describe_column(0)} has no spread and no "
            "bandwidth can be chosen; pass a bandwidth"
        )
    min_row_count = 2 if structure == "scalar" else min(schema.column_count, MIN_WIDE_ROWS)
    if row_count < min_row_count:
        raise ValueError(
            f"the data have {'one row' if row_count == 1 else f'{row_count} rows'} and "
            f"{schema.column_count} columns, too few rows to choose a bandwidth; each "
            "observation must be a row, so try transposing the data (data.T), or pass a bandwidth"
        )


def check_spread(statistics: Any, schema: Schema, is_full: bool) -> None:
    """Raise `ValueError` for one weighted row, a constant column, or collinearity if `is_full`."""
    row_count, deviations = jax.device_get((statistics.row_count, statistics.deviations))
    if row_count < 2:
        raise ValueError(
            f"only one row has a non-zero weight, so {schema.describe_column(0)} has no spread "
            "and no bandwidth can be chosen; pass a bandwidth"
        )
    constant_mask = deviations == 0
    if constant_mask.any():
        verb = "is" if constant_mask.sum() == 1 else "are"
        raise ValueError(
            f"{schema.describe_columns(constant_mask)} {verb} constant, "
            "so no bandwidth can be chosen; drop it or pass a bandwidth"
        )
    if not is_full or schema.column_count == 1:
        return
    collinear_mask = _find_collinear_columns(statistics.correlation)
    # One far outlier also makes the plain correlation singular.
    if collinear_mask.any() and (
        _find_collinear_columns(statistics.robust_correlation).any()
        or _is_collinear_without_outliers(statistics)
    ):
        raise ValueError(
            f"{schema.describe_columns(collinear_mask)} are collinear, so no full bandwidth "
            'matrix can be chosen; drop one, use structure="diagonal", or pass a bandwidth'
        )


def _find_collinear_columns(correlation: AnyArray) -> AnyArray:
    """Return a mask of shape (d,) of the columns in the null space of `correlation`."""
    eigenvalues, eigenvectors = np.linalg.eigh(jax.device_get(correlation))
    # Columns rounded to the working precision are collinear only up to that precision.
    tolerance = max(
        100 * float(np.finfo(get_float_dtype()).eps) ** 2, 50 * np.finfo(eigenvalues.dtype).eps
    )
    null_vectors = eigenvectors[:, eigenvalues < tolerance * len(eigenvalues)]
    return (abs(null_vectors) > 1e-4).any(axis=1)


def _is_collinear_without_outliers(statistics: Any) -> bool:
    """Return whether collinearity holds at the scale of the central mass, not just an outlier's."""
    eigenvalues, _ = np.linalg.eigh(jax.device_get(statistics.correlation))
    inflation = jax.device_get(statistics.outlier_inflation)
    return bool(max(eigenvalues[0], np.finfo(eigenvalues.dtype).eps) * inflation**2 < 1e-6)
