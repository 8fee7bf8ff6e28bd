"""The state and the operations that density and regression estimators share."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._core.axes.bounded import BoundedAxis
from jaxkde._core.axes.categorical import CategoricalAxis
from jaxkde._core.axes.periodic import PeriodicAxis
from jaxkde._core.backend import (
    AnyArray,
    get_namespace,
    is_traced,
    pytree,
    static_field,
    to_device,
)
from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.domain import Domain
from jaxkde._core.formatting import format_list
from jaxkde._core.multivariate_kernels import MultivariateKernel
from jaxkde._core.points import Points, add_positions, make_host_points
from jaxkde._core.zero_weights import differentiate_zero_weights
from jaxkde._inputs.arrays import read_queries
from jaxkde._inputs.bandwidths import read_bandwidth
from jaxkde._inputs.dataframes import decode_output
from jaxkde._inputs.schema import Schema
from jaxkde.engines import Engine, Sum

_AXIS_LABELS = {BoundedAxis: "bounded", PeriodicAxis: "periodic", CategoricalAxis: "categorical"}


@pytree
class KernelEstimator:
    """A dataset with a kernel and a bandwidth. `row_count` excludes the padding."""

    dataset: WeightedDataset
    domain: Domain
    bandwidth: Bandwidth
    kernel: MultivariateKernel = static_field()
    engine: Engine = static_field()
    schema: Schema = static_field()
    row_count: int = static_field()

    def list_repr_fields(self) -> list[str]:
        """List the fields of the model's repr."""
        schema, size = self.schema, f"{self.row_count:,} rows"
        return [
            f"{size} of {format_list(schema.names)}"
            if schema.names
            else f"{size} × {schema.column_count}",
            *([] if self.dataset.has_equal_weights else ["weighted"]),
            *(["grouped"] if self.dataset.has_groups else []),
            *(
                label
                for axis_type, label in _AXIS_LABELS.items()
                if self.domain.get_columns(axis_type)
            ),
            " × ".join(dict.fromkeys(kernel.name for kernel in self.kernel.column_kernels)),
            self.bandwidth.describe(),
        ]

    @property
    def data(self) -> Any:
        """The observations, in the shape and the types of the input."""
        points = self.dataset.points
        positions = self.domain.project_to_domain(
            points.get_positions()[: self.row_count], points.origin
        )
        return decode_output(positions, self.schema)

    @property
    @differentiate_zero_weights
    def weights(self) -> Array:
        """One weight per row, of shape (n,). They sum to 1, and an omitted row has 0."""
        log_weights = self.dataset.get_log_weights()[: self.row_count]
        return to_device(get_namespace(log_weights).exp(log_weights))

    @property
    def continuous_columns(self) -> list[int]:
        """The indices of the columns that are not categorical."""
        return self.domain.get_continuous_columns(self.schema.column_count)

    @property
    def continuous_mask(self) -> np.ndarray:
        """The (d,) mask of the columns that are not categorical."""
        return np.isin(range(self.schema.column_count), self.continuous_columns)

    def compute_max_width(self) -> AnyArray:
        """Compute the largest of the rows' multipliers of H."""
        return 1.0

    def compute_typical_width(self) -> AnyArray:
        """Compute the weighted geometric mean of the rows' multipliers of H."""
        return 1.0

    def with_bandwidth(self, bandwidth: Any) -> Self:
        """Return a copy with `bandwidth`, after validating it."""
        bandwidth = read_bandwidth(bandwidth, self.schema, self.kernel)
        max_width = self.compute_max_width() if self.domain.axes else 1.0
        bandwidth = self.domain.validate_bandwidth(bandwidth, self.kernel, max_width)
        return dataclasses.replace(self, bandwidth=bandwidth)

    def read_queries(
        self, x: Any, use_output_range: bool = False
    ) -> tuple[Points, tuple[int, ...]]:
        """Convert `x` to padded points, and return them with the shape of the result.

        See `Domain.wrap_positions` for `use_output_range`.
        """
        rows, shape = read_queries(x, self.schema)
        origin = self.dataset.points.origin
        return make_host_points(self.domain.wrap_positions(rows, origin, use_output_range)), shape

    def to_output_positions(self, high: Array, low: Array, wrap_periods: bool = True) -> AnyArray:
        """Compute origin + `high` + `low`, of shape (..., d), projected onto the domain."""
        origin = self.dataset.points.origin
        if self.schema.types and not is_traced(high, low, origin):
            positions = sum(np.asarray(part, np.float64) for part in (origin, high, low))
        else:
            positions = add_positions([origin, high], low, self.bandwidth.h)
        return self.domain.project_to_domain(positions, origin, wrap_periods)

    def make_sum(self, queries: Points | None) -> Sum:
        """Build the kernel sum at `queries`; with None, the leave-one-out sum at every row.

        A row's whole group is left out with it.
        """
        groups = self.dataset.stored_groups if queries is None else None
        return Sum(
            self.kernel,
            self.bandwidth,
            self.dataset.with_groups(None),
            queries,
            labels=None if groups is None else (groups, groups),
            domain=self.domain,
        )

    def make_loo_sum(self, rows: Array | None) -> Sum:
        """Build the leave-one-out kernel sum at the indices `rows`, or with None at every row."""
        self.require_two_rows()
        if rows is None:
            return self.make_sum(None)
        points, groups = self.dataset.points, self.dataset.get_groups()
        groups = jnp.arange(points.size, dtype=np.int32) if groups is None else jnp.asarray(groups)
        labels = groups[rows], groups
        return dataclasses.replace(self.make_sum(points.take(rows)), labels=labels)

    def subsample(self, rows: np.ndarray) -> Self:
        """Restrict a concrete estimator to the indices `rows`."""
        dataset = self.dataset.subsample(rows)
        domain = self.domain.take(np.resize(rows, dataset.points.size))
        return dataclasses.replace(self, dataset=dataset, domain=domain, row_count=len(rows))

    def select_columns(self, columns: Sequence[int], flat: bool = False) -> Self:
        """Restrict the estimator to `columns`. The caller must set the bandwidth."""
        dataset = self.dataset
        return dataclasses.replace(
            self,
            dataset=dataclasses.replace(dataset, points=dataset.points.select_columns(columns)),
            domain=Domain.from_axes([self.domain.get_axis(k) for k in columns]),
            bandwidth=None,  # type: ignore[arg-type]
            kernel=self.kernel.select_columns(columns),
            schema=self.schema.select_columns(columns, flat),
        )

    def strip_static_metadata(self) -> Self:
        """Drop the names and the unpadded row count, so that estimators share compiled code."""
        row_count = self.dataset.points.size if self.row_count > 1 else 1
        schema = Schema(self.schema.column_count, is_stripped=True)
        return dataclasses.replace(self, row_count=row_count, schema=schema)

    def require_two_rows(self) -> None:
        if self.row_count < 2:
            raise ValueError("leaving one out needs at least two rows; the data have one row")

    def require_continuous(self, feature: str) -> None:
        if len(self.continuous_columns) < self.schema.column_count:
            categorical_columns = self.schema.describe_columns(~self.continuous_mask)
            raise ValueError(
                f"{feature} needs continuous columns, but there are categories in "
                f"{categorical_columns}; take a marginal() or a conditional() without them"
            )

    def require_one_column(self, feature: str) -> None:
        if self.schema.column_count != 1:
            raise ValueError(
                f"{feature} needs one column, and the data have {self.schema.column_count}; "
                "take a marginal() or a conditional() first"
            )
