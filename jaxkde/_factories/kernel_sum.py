"""The kernel sum as a public building block."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxkde._core.backend import AnyArray, get_namespace, pad_last_axis, to_device, unpad
from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.conversion import read_numbers
from jaxkde._core.entry_points import make_entry_point
from jaxkde._core.multivariate_kernels import KernelLike, read_multivariate_kernel
from jaxkde._core.points import make_points
from jaxkde._core.type_aliases import Data, EngineName, Numbers
from jaxkde._core.zero_weights import compute_capped_ratio, differentiate_zero_weights
from jaxkde._inputs.arrays import read_per_row, read_queries
from jaxkde._inputs.bandwidths import read_bandwidth
from jaxkde._inputs.dataframes import read_data
from jaxkde._inputs.labels import require_equal_indexes
from jaxkde._inputs.validation import make_dataset
from jaxkde.engines import Engine, KernelSum, Sum
from jaxkde.engines._registry import read_engine


@make_entry_point
def kernel_sum(
    queries: Data | None,
    data: Data,
    bandwidth: Data | Bandwidth,
    *,
    kernel: KernelLike | Sequence[KernelLike] = "gaussian",
    weights: Numbers | None = None,
    values: Numbers | None = None,
    labels: tuple[Numbers, Numbers] | None = None,
    engine: EngineName | Engine = "auto",
) -> KernelSum:
    """Compute Σⱼ wⱼ vⱼ K(H⁻¹ (q - xⱼ)) / |H| for each query q, with weights that sum to 1.

    Args:
        queries: Shape (...) or (..., d); or None for leave-one-out sums at the data.
        data: Shape (n,) or (n, d), one observation per row.
        bandwidth: A number, one number per column, or a `Bandwidth`. Selector names are not
            accepted.
        kernel: "gaussian", "epanechnikov", "biweight", "triweight", "uniform", a `Kernel` or a
            profile function. One kernel is radial when d > 1. A list with one kernel per column
            is a product kernel.
        weights: Importance weights of shape (n,). Only their ratios matter; zero deletes a row.
        values: Signed factors vⱼ of shape (n,) or (n, k). The default is 1, with k = 1.
        labels: Integer labels of the queries, shape (...), and of the data, shape (n,). A pair
            with equal labels is skipped.
        engine: How kernel sums are computed. "exact" evaluates all pairs, "grid" bins the data,
            and "auto" chooses by the problem size. Or an instance of `engines.Exact`,
            `engines.Grid`, `engines.Auto` or another `engines.Engine`.

    Returns:
        A `KernelSum` whose `value` and `log` have shape (..., k).

    Example:
        >>> import jaxkde as jk
        >>> sums = jk.kernel_sum(1.0, [0, 2], 1.0, values=[[1, 3], [1, -5]])
        >>> float(sums.total[1] / sums.total[0])
        -1.0
    """
    rows, schema = read_data(data, "the data", allow_categories=False)
    query_labels, data_labels = (None, None) if labels is None else labels
    per_row = {"the data": data, "weights": weights, "values": values, "labels[1]": data_labels}
    require_equal_indexes(per_row | ({"labels[0]": query_labels} if queries is None else {}))
    require_equal_indexes({"the query": queries, "labels[0]": query_labels})
    multivariate_kernel = read_multivariate_kernel(kernel, schema.column_count)
    if weights is not None:
        weights = read_per_row(weights, "weights", data, len(rows))
    dataset = make_dataset(rows, weights, schema, "raise")
    points, shape = None, rows.shape[:1]
    if queries is not None:
        query_rows, shape = read_queries(queries, schema)
        points = make_points(query_rows)
    padded_size = dataset.points.size
    padded_values = None if values is None else _read_values(values, len(rows), padded_size)
    padded_labels: tuple[AnyArray, AnyArray] | None = None
    if labels is not None:
        padded_query_size = padded_size if points is None else points.size
        padded_labels = (
            _read_labels(labels[0], shape, padded_query_size),
            _read_labels(labels[1], rows.shape[:1], padded_size),
        )
    bandwidth = read_bandwidth(bandwidth, schema, multivariate_kernel)
    problem = Sum(multivariate_kernel, bandwidth, dataset, points, padded_values, padded_labels)
    sums = differentiate_zero_weights(read_engine(engine).__call__, _rescale_tangent)(problem)
    # With values, column 0 of the total is the sum of the kernel weights alone.
    total = sums.total if values is None else sums.total[:, 1:]
    return KernelSum(unpad(sums.log_shift, shape), unpad(total, shape))


def _rescale_tangent(tangent: KernelSum, perturbed: KernelSum, sums: KernelSum) -> KernelSum:
    """Express the tangent of `perturbed` relative to the `log_shift` of `sums`."""
    total = tangent.total + perturbed.total * tangent.log_shift[:, None]
    ratio = compute_capped_ratio(perturbed.log_shift, sums.log_shift)
    return KernelSum(jnp.zeros_like(ratio), total * ratio[:, None])


def _read_values(values: Numbers, row_count: int, padded_size: int) -> AnyArray:
    """Convert (n,) or (n, k) values to a device array of shape (k, padded_size)."""
    array = read_numbers(values, "values")
    if array.ndim not in (1, 2) or len(array) != row_count:
        raise ValueError(
            f"values need one row for each of {row_count} rows; got shape {array.shape}"
        )
    return to_device(pad_last_axis(array.reshape(row_count, -1).T, padded_size))


def _read_labels(labels: Any, shape: tuple[int, ...], padded_size: int) -> AnyArray:
    """Validate integer labels of `shape`, and flatten them to int32 of shape (padded_size,)."""
    labels = get_namespace(labels).asarray(labels)
    if labels.shape != shape or labels.dtype.kind not in "iu":
        raise ValueError(
            f"labels must be integers of shape {shape}; got {labels.dtype} {labels.shape}"
        )
    if isinstance(labels, np.ndarray) and (labels != labels.astype(np.int32)).any():
        raise ValueError("labels must fit in 32 bits; number the groups from 0")
    return pad_last_axis(labels.reshape(-1).astype(np.int32), padded_size)
