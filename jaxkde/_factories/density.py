"""Build kernel density estimates."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxkde._core.backend import get_namespace, keep_on_host, pad_last_axis, to_device
from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.entry_points import make_entry_point
from jaxkde._core.multivariate_kernels import KernelLike
from jaxkde._core.numerics import require_valid
from jaxkde._core.type_aliases import Data, EngineName, NanPolicy, Numbers, Ranges, Structure
from jaxkde._estimators.density import DensityEstimator
from jaxkde._estimators.kde import KDE
from jaxkde._factories.estimator_fields import read_estimator_fields
from jaxkde._factories.selection import apply_bandwidth
from jaxkde._inputs.arrays import read_per_row
from jaxkde._inputs.labels import require_equal_indexes
from jaxkde.engines import Engine


@make_entry_point
def kde(
    data: Data,
    bandwidth: Data | Bandwidth = "auto",
    *,
    structure: Structure | None = None,
    min_bandwidth: Data | None = None,
    kernel: KernelLike | Sequence[KernelLike] = "gaussian",
    weights: Numbers | None = None,
    groups: Data | None = None,
    widths: Numbers | None = None,
    bounds: Ranges | None = None,
    periods: Data | None = None,
    nan_policy: NanPolicy = "raise",
    engine: EngineName | Engine = "auto",
) -> KDE:
    """Build the kernel density estimate f̂(x) = Σᵢ wᵢ K(H⁻¹ (x - xᵢ)) / |H|.

    Args:
        data: Shape (n,) or (n, d), one observation per row. A data frame may hold dates,
            durations and categories.
        bandwidth: A number, one number per column, a `Bandwidth`, or a selector name. The rules
            of thumb are "normal", "robust", "silverman" and "scott". The plug-in selectors are
            "auto" and "plugin", and for one column "sheather_jones" and "isj". The
            cross-validation criteria are "mlcv", "lscv", "bcv" and "scv".
        structure: The structure of the selected H: "scalar", "diagonal" or "full", as for
            `select_bandwidth`. "scalar" allows constant columns if another column varies.
        min_bandwidth: A floor for the selected `Bandwidth.h`: a number, one per column, or a dict
            keyed by column. A constant column is allowed if it has a floor, and gets that width.
        kernel: "gaussian", "epanechnikov", "biweight", "triweight", "uniform", a `Kernel` or a
            profile function. One kernel is radial when d > 1. A list with one kernel per column
            is a product kernel.
        weights: Importance weights of shape (n,). Only their ratios matter; zero deletes a row.
        groups: One label per row, of any type. Rows with equal labels may depend on each other,
            so selectors, leave-one-out results and `band` treat them as one unit. Use cluster
            labels, blocks of a time series, or fold numbers for k-fold cross-validation.
        widths: Positive multipliers λᵢ of shape (n,), so that row i has the bandwidth λᵢ H. "mlcv"
            selects H for them. A selector without a search gives its bandwidth to a row whose λᵢ
            is the geometric mean, and the other criteria raise.
        bounds: (low, high), with None for an open side; or one such pair per column; or a dict
            keyed by column.
        periods: The period of a periodic column, or its (low, high) range; or one entry per
            column, with None for non-periodic columns; or a dict keyed by column.
        nan_policy: "raise", or "omit" to delete rows with a missing value.
        engine: How kernel sums are computed. "exact" evaluates all pairs, "grid" bins the data,
            and "auto" chooses by the problem size. Or an instance of `engines.Exact`,
            `engines.Grid`, `engines.Auto` or another `engines.Engine`.

    Returns:
        An immutable `KDE`, which is a pytree.

    Example:
        >>> import jaxkde as jk
        >>> round(float(jk.kde([1, 2, 4, 7], 1.0).pdf(3)), 5)
        0.13452
    """
    fields, _ = read_estimator_fields(
        data, None, kernel, weights, bounds, periods, nan_policy, engine, groups
    )
    estimator = DensityEstimator(**fields)
    if widths is not None:
        require_equal_indexes({"weights": weights, "groups": groups, "widths": widths})
        log_widths = _read_log_widths(widths, data, estimator)
        estimator = dataclasses.replace(estimator, log_widths=log_widths)
    estimator = apply_bandwidth(estimator, bandwidth, structure, min_bandwidth)
    return KDE(estimator, isinstance(bandwidth, str))


def _read_log_widths(widths: Any, data: Any, estimator: DensityEstimator) -> Array:
    """Validate `widths`, and return their padded logarithms. A deleted row may have any value."""
    if not estimator.continuous_columns:
        raise ValueError("widths has no effect, because every column is categorical; omit widths")
    dataset, row_count = estimator.dataset, estimator.row_count
    widths = read_per_row(widths, "widths", data, row_count)
    xp, is_valid = get_namespace(widths), (widths > 0) & (widths < np.inf)
    is_deleted = dataset.get_log_weights()[:row_count] == -np.inf
    widths = require_valid(
        (is_valid | is_deleted).all(),
        xp.where(is_valid, widths, 1),
        "widths must be positive and finite in every row that has a nonzero weight",
    )
    log_widths = get_namespace(widths).log(widths)
    with keep_on_host(dataset, log_widths):
        return to_device(pad_last_axis(log_widths, dataset.points.size))
