"""Select one H for all the class densities of a Bayes classifier.

With a common H, the posterior probabilities are the Nadaraya-Watson regression of the class
indicators, so that regression's `lscv`, a Brier score, measures how well H classifies.
"""

import dataclasses

import numpy as np

from jaxkde import criteria
from jaxkde._core.axes.categorical import CategoricalAxis
from jaxkde._core.backend import AnyArray, to_device
from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.groups import sum_by_group
from jaxkde._core.points import make_points
from jaxkde._core.subsampling import subsample_dataset
from jaxkde._core.ties import merge_repeated_rows
from jaxkde._estimators.base import KernelEstimator
from jaxkde._estimators.local_polynomial import RegressionEstimator, split_responses
from jaxkde._estimators.regression import Regression
from jaxkde._selection.floor import Floor
from jaxkde._selection.rules import convert_from_gaussian

# A larger sample is subsampled, and H is rescaled by n^(-1/(d+4)).
_MAX_ROWS = 3072
# Multiples of a base H. Wider ones come first, and so take precedence in a tie.
_COARSE_MULTIPLES, _FINE_MULTIPLES = 2.0 ** np.arange(2, -8, -1), 2.0 ** (np.arange(3, -4, -1) / 4)
# The weight of the identity in the correlation of a full H, which allows collinear columns.
_CORRELATION_SHRINKAGE = 0.1
# A floor for a column's deviation within the classes, relative to its deviation in the sample.
_MIN_RELATIVE_DEVIATION = 0.01


def select_class_bandwidth(
    estimator: KernelEstimator, codes: np.ndarray, structures: list[str], min_widths: AnyArray
) -> Bandwidth:
    """Scan the multiples of one base H per structure, and return the best of them all.

    Args:
        estimator: The concrete rows of all classes.
        codes: The class of each row, numbered from 0.
        structures: The structures of H to compare.
        min_widths: A floor of shape (d,) for `Bandwidth.h`, or None.
    """
    sample, codes = _make_indicator_regression(estimator, codes)
    covariance = _compute_class_covariance(sample, codes)

    def compute_loss(base: np.ndarray, multiple: float) -> float:
        bandwidth = Bandwidth(to_device(_scale_base(estimator, base, multiple)))
        loss = criteria.lscv(Regression(dataclasses.replace(sample, bandwidth=bandwidth)))
        return np.nan_to_num(float(loss), nan=np.inf)

    def scan_multiples(structure: str) -> tuple[float, float, str]:
        base, multiple = _make_base(covariance, structure), 1.0
        for ratios in _COARSE_MULTIPLES, _FINE_MULTIPLES:
            losses = [compute_loss(base, multiple * ratio) for ratio in ratios]
            multiple *= ratios[np.argmin(losses)]
        return min(losses), multiple, structure

    _, multiple, structure = min(map(scan_multiples, structures), key=lambda result: result[0])
    row_fraction = sample.row_count / len(estimator.dataset.get_valid_indices())
    multiple *= row_fraction ** (1 / (len(estimator.continuous_columns) + 4))
    factor = _scale_base(estimator, _make_base(covariance, structure), multiple)
    factor = convert_from_gaussian(factor, estimator.kernel, structure)
    if min_widths is not None:
        widths = np.full(len(factor), min_widths.max()) if structure == "scalar" else min_widths
        factor = Floor(widths, np.zeros(len(factor), bool)).apply(factor)
    return Bandwidth(to_device(factor))


def _make_indicator_regression(
    estimator: KernelEstimator, codes: np.ndarray
) -> tuple[RegressionEstimator, np.ndarray]:
    """Make the Gaussian regression of the class indicators on a subsample. Also give its codes."""
    dataset, rows = subsample_dataset(estimator.dataset, _MAX_ROWS)
    sample = estimator.subsample(rows)
    dataset = sample.dataset if dataset is estimator.dataset else dataset
    classes, codes = np.unique(codes[rows], return_inverse=True)
    indicators = make_points(np.eye(len(classes))[codes], size=dataset.points.size)
    response_fields = split_responses(indicators, dataset, is_flat=False)
    fields = {
        field.name: getattr(sample, field.name) for field in dataclasses.fields(KernelEstimator)
    }
    fields["dataset"] = merge_repeated_rows(dataset, response_fields[0])[0]
    fields["kernel"] = sample.kernel.to_gaussian()
    return RegressionEstimator(*fields.values(), *response_fields, is_response_flat=False), codes  # type: ignore[call-arg, misc]


def _compute_class_covariance(sample: KernelEstimator, codes: np.ndarray) -> np.ndarray:
    """Compute the pooled covariance within the classes, with a positive diagonal; shape (d, d)."""
    weights = np.exp(np.asarray(sample.dataset.get_log_weights(), np.float64))[: len(codes)]
    columns = np.asarray(sample.dataset.points.get_positions(), np.float64)[: len(codes)].T
    # Subtracting a row first makes a constant column exactly zero.
    columns = columns - columns[:, :1]
    class_sums = np.stack([sum_by_group(codes, weights * column) for column in columns])
    residuals = columns - (class_sums / sum_by_group(codes, weights))[:, codes]
    covariance = (residuals * weights) @ residuals.T
    total_variances = (columns - (columns @ weights)[:, None]) ** 2 @ weights
    variances = np.maximum(np.diag(covariance), _MIN_RELATIVE_DEVIATION**2 * total_variances)
    # The width of a constant column cancels between the classes.
    np.fill_diagonal(covariance, np.where(variances > 0, variances, variances.mean() or 1))
    return covariance


def _make_base(covariance: np.ndarray, structure: str) -> np.ndarray:
    """Make the H of `structure` that is closest to the square root of `covariance`."""
    variances = np.diag(covariance)
    if structure == "full":
        shrinkage = _CORRELATION_SHRINKAGE * (np.diag(variances) - covariance)
        return np.linalg.cholesky(covariance + shrinkage)
    return np.sqrt(
        np.full_like(variances, variances.mean()) if structure == "scalar" else variances
    )


def _scale_base(estimator: KernelEstimator, base: np.ndarray, multiple: float) -> np.ndarray:
    """Multiply `base`, and treat two categories as rows √2 deviations apart."""
    factor = multiple * base
    for k, axis in enumerate(estimator.domain.axes):
        if isinstance(axis, CategoricalAxis):
            full_smoothing = 1 if axis.ordered else 1 - 1 / axis.size
            factor[k] = full_smoothing * max(np.exp(-(multiple**-2)), 1e-6)
    return factor
