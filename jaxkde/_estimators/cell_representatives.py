"""Grouping of rows by grid cell, which gives starting points for searches on a density."""

import dataclasses

import jax
import numpy as np

from jaxkde._core.backend import AnyArray, device_put, get_float_dtype
from jaxkde._core.bandwidth import to_matrix
from jaxkde._core.cell_groups import CellGroups
from jaxkde._estimators.density import DensityEstimator
from jaxkde._inputs.options import read_positive_integer

_DEFAULT_TRACED_SIZE = 8


def compute_kernel_scale(estimator: DensityEstimator) -> np.ndarray:
    """Compute the (d, d) matrix that maps kernel standard deviations to the data's units."""
    deviations = np.sqrt([kernel.variance for kernel in estimator.kernel.column_kernels])
    return to_matrix(np.asarray(estimator.bandwidth.factor, np.float64)) * deviations[None]


def compute_log_kernel_peak(estimator: DensityEstimator) -> AnyArray:
    """Compute log K_H(0)."""
    kernel, zeros = estimator.kernel, np.zeros(estimator.schema.column_count, get_float_dtype())
    return kernel.log_profile(list(zeros)) - kernel.log_area - estimator.bandwidth.log_volume()


def merge_rows_by_cell(
    estimator: DensityEstimator, cell_size: float
) -> tuple[DensityEstimator, np.ndarray]:
    """Replace the rows of each grid cell by their weighted mean, which is independent of order.

    Args:
        estimator: A concrete estimator of up to three columns.
        cell_size: The side of a cell, in standard deviations of the kernel.

    Returns:
        The estimator with one row per occupied cell, and the sorted keys of those cells.
    """
    dataset, domain, log_widths = jax.device_get(
        (estimator.dataset, estimator.domain, estimator.log_widths)
    )
    valid_indices = dataset.get_valid_indices()
    whitening = np.linalg.inv(cell_size * compute_kernel_scale(estimator))
    offsets = dataset.points.get_offsets()[:, valid_indices]
    groups = CellGroups.from_coordinates(valid_indices, np.einsum("kj,jn->kn", whitening, offsets))
    dataset, log_widths = groups.merge(dataset, log_widths)
    merged = dataclasses.replace(
        estimator,
        dataset=device_put(dataset),
        domain=domain.take(np.resize(groups.get_representatives(), dataset.points.size)),
        log_widths=log_widths,
        row_count=len(groups.keys),
    )
    return merged, groups.keys


def read_size(size: int | None, is_traced: bool) -> int | None:
    """Validate the number of results to return. None means all, which a trace cannot do."""
    if size is None:
        return _DEFAULT_TRACED_SIZE if is_traced else None
    return read_positive_integer(size, "size")
