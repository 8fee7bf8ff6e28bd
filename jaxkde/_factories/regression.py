"""Build kernel regressions."""

import math
from collections.abc import Sequence

import numpy as np

from jaxkde._core.backend import get_namespace, keep_on_host
from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.containers import get_column_names, to_table
from jaxkde._core.entry_points import make_entry_point
from jaxkde._core.multivariate_kernels import KernelLike
from jaxkde._core.points import make_points
from jaxkde._core.type_aliases import Data, EngineName, NanPolicy, Numbers, Structure
from jaxkde._estimators.local_polynomial import RegressionEstimator, split_responses
from jaxkde._estimators.regression import Regression
from jaxkde._factories.estimator_fields import read_estimator_fields
from jaxkde._factories.selection import apply_bandwidth
from jaxkde.engines import Engine

# The size of a quadratic in 6 columns. Each query solves a linear system of this order.
_MAX_COEFFICIENTS = 28


@make_entry_point
def regression(
    x: Data,
    y: Numbers,
    bandwidth: Data | Bandwidth = "lscv",
    *,
    degree: int = 0,
    structure: Structure | None = None,
    min_bandwidth: Data | None = None,
    kernel: KernelLike | Sequence[KernelLike] = "gaussian",
    weights: Numbers | None = None,
    groups: Data | None = None,
    periods: Data | None = None,
    nan_policy: NanPolicy = "raise",
    engine: EngineName | Engine = "auto",
) -> Regression:
    """Build a local polynomial regression of y on x.

    The estimate m̂(x) is p(x), for the polynomial p that minimises Σᵢ wᵢ K_H(x - xᵢ) (yᵢ - p(xᵢ))².

    Args:
        x: Shape (n,) or (n, d), one observation per row. A data frame may hold dates, durations
            and categories.
        y: Responses of shape (n,), or an array or a data frame of shape (n, k). The k responses
            share one H and one kernel sum. A selector averages their squared errors, each divided
            by the variance of its response, so their units have no effect.
        bandwidth: A number, one number per column, a `Bandwidth`, or a selector name. "lscv"
            minimises the leave-one-out mean squared error and "aicc" the corrected AIC, with one
            width per column. "plugin" is the Ruppert-Sheather-Wand selector, for degree 1 in one
            column.
        degree: 0 for the Nadaraya-Watson estimate, 1 for local linear, 2 for local quadratic.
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
        periods: The period of a periodic column, or its (low, high) range; or one entry per
            column, with None for non-periodic columns; or a dict keyed by column.
        nan_policy: "raise", or "omit" to delete rows with a missing value.
        engine: How kernel sums are computed. "exact" evaluates all pairs, "grid" bins the data,
            and "auto" chooses by the problem size. Or an instance of `engines.Exact`,
            `engines.Grid`, `engines.Auto` or another `engines.Engine`.

    Returns:
        An immutable `Regression`, which is a pytree.

    Example:
        >>> import jaxkde as jk
        >>> round(float(jk.regression([0, 1, 2], [1, 3, 8], 0.1).predict(30)), 4)
        8.0
    """
    if not isinstance(degree, int | np.integer) or degree not in (0, 1, 2):
        raise ValueError(f"degree must be 0, 1 or 2; got {degree!r}")
    if y is None:
        raise ValueError("y must hold one response per row; got None")
    fields, responses = read_estimator_fields(
        x, y, kernel, weights, None, periods, nan_policy, engine, groups
    )
    dataset = fields["dataset"]
    continuous_columns = fields["domain"].get_continuous_columns(fields["schema"].column_count)
    if math.comb(len(continuous_columns) + degree, degree) > _MAX_COEFFICIENTS:
        raise ValueError(
            f"a polynomial of degree {degree} in {len(continuous_columns)} columns exceeds "
            f"the limit of {_MAX_COEFFICIENTS} coefficients; lower the degree"
        )
    log_weights, is_flat = dataset.get_log_weights(), responses.ndim == 1
    responses = responses.reshape(len(responses), -1)
    if get_namespace(responses, log_weights) is np and not dataset.has_equal_weights:
        # A zero-weight row must not affect the origin that is subtracted from the responses.
        valid_mask = log_weights[: len(responses)] != -np.inf
        responses = np.where(valid_mask[:, None], responses, responses[valid_mask.argmax()])
    with keep_on_host(responses):
        response_points = make_points(responses, size=dataset.points.size)
    with keep_on_host(dataset, response_points):
        response_fields = split_responses(response_points, dataset, is_flat)
    degree = int(degree) if continuous_columns else 0
    names = get_column_names(to_table(y))
    response_name = (names[0] if len(names) == 1 else tuple(names)) if names else None
    estimator = RegressionEstimator(
        *fields.values(), *response_fields, degree, response_name, is_flat
    )  # type: ignore[call-arg]
    return Regression(apply_bandwidth(estimator, bandwidth, structure, min_bandwidth))
