"""Build conditional kernel density estimates."""

import dataclasses
from collections.abc import Hashable, Sequence

from jaxkde._core.axes.categorical import CategoricalAxis
from jaxkde._core.axes.unbounded import UnboundedAxis
from jaxkde._core.backend import device_put, keep_on_host
from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.domain import Domain
from jaxkde._core.entry_points import make_entry_point
from jaxkde._core.multivariate_kernels import KernelLike, read_multivariate_kernel
from jaxkde._core.points import join_columns, make_points
from jaxkde._core.type_aliases import Data, EngineName, NanPolicy, Numbers
from jaxkde._estimators.conditional_density import ConditionalEstimator
from jaxkde._estimators.conditional_kde import ConditionalKDE
from jaxkde._factories.estimator_fields import read_estimator_fields
from jaxkde._factories.selection import apply_bandwidth
from jaxkde._inputs.column_types import CategoricalType
from jaxkde._inputs.dataframes import read_data
from jaxkde._inputs.labels import require_equal_indexes
from jaxkde._inputs.schema import Schema
from jaxkde.engines import Engine


@make_entry_point
def conditional_kde(
    y: Data,
    x: Data,
    bandwidth: Data | Bandwidth = "mlcv",
    *,
    kernel: KernelLike | Sequence[KernelLike] = "gaussian",
    weights: Numbers | None = None,
    groups: Data | None = None,
    nan_policy: NanPolicy = "raise",
    engine: EngineName | Engine = "auto",
) -> ConditionalKDE:
    """Build the estimate f̂(y | x) = Σᵢ wᵢ K_H(x - xᵢ) K_H(y - yᵢ) / Σᵢ wᵢ K_H(x - xᵢ).

    Args:
        y: Shape (n,) or (n, k), one observation per row. A data frame may hold dates and
            durations.
        x: Shape (n,) or (n, d), the columns to condition on. A data frame may also hold categories.
        bandwidth: A number, one number per column with those of y first, a dict keyed by column,
            a diagonal `Bandwidth`, or "mlcv". "mlcv" maximises the leave-one-out likelihood of y
            given x, so a column of x that is irrelevant to y gets a large width and has no effect.
        kernel: "gaussian", "epanechnikov", "biweight", "triweight", "uniform", a `Kernel` or a
            profile function; or a list with one per column, with those of y first. The kernel is
            the product over the columns.
        weights: Importance weights of shape (n,). Only their ratios matter; zero deletes a row.
        groups: One label per row, of any type. Rows with equal labels may depend on each other,
            so "mlcv" and `loo_logpdf` leave them out together.
        nan_policy: "raise", or "omit" to delete rows with a missing value.
        engine: How the kernel sums of densities and of "mlcv" are computed, as for `kde`.

    Returns:
        An immutable `ConditionalKDE`, which is a pytree.

    Example:
        >>> import jaxkde as jk
        >>> model = jk.conditional_kde([1, 2, 8, 9], [0, 0, 5, 5], 0.5)
        >>> round(float(model.quantile(0.5, 5)), 2)
        8.5
    """
    response_rows, response_schema = read_data(y, "y")
    categorical_mask = [isinstance(column, CategoricalType) for column in response_schema.types]
    if any(categorical_mask):
        raise ValueError(
            "y must be continuous, but there are categories in "
            f"{response_schema.describe_columns(categorical_mask)}; for class probabilities, use "
            "jaxkde.sklearn.KernelDensityClassifier"
        )
    require_equal_indexes({"x": x, "y": y, "weights": weights, "groups": groups})
    fields, _ = read_estimator_fields(
        x, response_rows, "gaussian", weights, None, None, nan_policy, engine, groups
    )
    dataset, predictor_schema = fields["dataset"], fields["schema"]
    with keep_on_host(dataset, response_rows):
        responses = make_points(response_rows, size=dataset.points.size)
        points = device_put(join_columns(responses, dataset.points))
    schema = _join_schemas(response_schema, predictor_schema)
    domain = Domain.from_axes([*[UnboundedAxis()] * responses.dimension, *fields["domain"].axes])
    fields |= {
        "dataset": dataclasses.replace(dataset, points=points),
        "domain": domain,
        "kernel": read_multivariate_kernel(
            kernel, schema.column_count, False, domain.get_columns(CategoricalAxis)
        ),
        "schema": schema,
    }
    estimator = ConditionalEstimator(
        **fields, response_schema=response_schema, predictor_schema=predictor_schema
    )
    return ConditionalKDE(apply_bandwidth(estimator, bandwidth))


def _join_schemas(response_schema: Schema, predictor_schema: Schema) -> Schema:
    """Describe the columns of y and x together, for bandwidths and error messages.

    Columns without names, or with the same names in y and x, are named after their argument.
    """

    def make_names(schema: Schema, prefix: str) -> tuple[Hashable, ...]:
        count = schema.column_count
        return (prefix,) if count == 1 else tuple(f"{prefix}{k}" for k in range(count))

    defaults = make_names(response_schema, "y"), make_names(predictor_schema, "x")
    names = (*(response_schema.names or defaults[0]), *(predictor_schema.names or defaults[1]))
    names = names if len(set(names)) == len(names) else defaults[0] + defaults[1]
    types = response_schema.all_types + predictor_schema.all_types
    return Schema(len(names), names=names).with_types(types)
