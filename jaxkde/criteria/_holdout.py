"""The log loss on validation rows."""

import copy
import dataclasses
from typing import Any

import jax
from jax import Array

from jaxkde._core.axes.bounded import BoundedAxis
from jaxkde._core.backend import is_traced, pytree, static_field
from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.entry_points import make_entry_point
from jaxkde._core.multivariate_kernels import MultivariateKernel
from jaxkde._core.type_aliases import Data, NanPolicy, Numbers
from jaxkde._estimators.base import KernelEstimator
from jaxkde._estimators.density import DensityEstimator
from jaxkde._estimators.information import compute_cross_entropy
from jaxkde._estimators.kde import KDE
from jaxkde._estimators.wrapping import get_estimator
from jaxkde._inputs.arrays import read_per_row, read_queries
from jaxkde._inputs.validation import make_dataset
from jaxkde.criteria._registry import Criterion


def make_holdout(
    data: Data, *, weights: Numbers | None = None, nan_policy: NanPolicy = "raise"
) -> Criterion:
    """Make the criterion -Σᵢ wᵢ log f̂(vᵢ), the mean log loss of validation rows vᵢ.

    `select_bandwidth` and `scan_bandwidth` reuse their compiled code for other validation rows of
    a similar count.

    Args:
        data: The validation rows, in any form that `KDE.logpdf` accepts.
        weights: One importance weight per validation row. Only their ratios matter.
        nan_policy: "raise", or "omit" to delete validation rows with a missing value.

    Returns:
        A function from a `KDE` to its loss, of shape (). It raises `ValueError` if a validation
        row is outside the model's bounds, where the loss is infinite at every bandwidth.

    Example:
        >>> import jaxkde as jk
        >>> holdout = jk.criteria.make_holdout([-2, 3])
        >>> round(float(holdout(jk.kde([0], 1.0))), 4)
        4.1689
        >>> round(float(jk.select_bandwidth(jk.kde([0, 1], 1.0), holdout).bandwidth.h[0]), 1)
        2.4
    """
    # Compiled code may be cached under this criterion, so later changes must not reach it.
    data = data if is_traced(data) else copy.deepcopy(data)
    return Holdout(data, weights if is_traced(weights) else copy.deepcopy(weights), nan_policy)


@pytree
class HoldoutOperand:
    """An estimator and validation rows, which a compiled search takes as an argument."""

    bandwidth: Bandwidth
    kernel: MultivariateKernel = static_field()
    source: DensityEstimator
    rows: WeightedDataset

    def compute_loss(self) -> Array:
        estimator = dataclasses.replace(self.source, bandwidth=self.bandwidth)
        return compute_cross_entropy(self.rows, estimator)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Holdout:
    """The result of `make_holdout`. The rows are encoded per model, by its columns' types."""

    data: Any
    weights: Any
    nan_policy: Any
    # Plots and warnings name a criterion by this.
    __name__ = "holdout"

    def __call__(self, model: KDE) -> Array:
        return _compute_loss(model, self.data, self.weights, self.nan_policy)

    def make_operand(self, estimator: KernelEstimator) -> HoldoutOperand:
        """Validate the rows, and encode them as queries of `estimator`."""
        if not isinstance(estimator, DensityEstimator):
            raise TypeError(
                "make_holdout scores a model made by kde(), and not a model of y given x"
            )
        schema, domain, origin = estimator.schema, estimator.domain, estimator.dataset.points.origin
        rows = domain.wrap_positions(read_queries(self.data, schema)[0], origin)
        if not len(rows):
            raise ValueError("the validation data are empty: they have no rows")
        try:
            weights = self.weights
            if weights is not None:
                weights = read_per_row(weights, "weights", self.data, len(rows))
            dataset = make_dataset(rows, weights, schema, self.nan_policy)
        except ValueError as error:
            raise ValueError(f"in make_holdout: {error}") from None
        if domain.get_columns(BoundedAxis) and not is_traced(dataset, domain, origin):
            outside_mask = domain.is_out_of_bounds(dataset.points, origin).any(axis=0)
            outside_count = jax.device_get((outside_mask & dataset.get_usable_mask()).sum())
            if not is_traced(outside_count) and outside_count:
                raise ValueError(
                    f"in make_holdout: {outside_count} of {len(rows)} rows are outside the model's "
                    "bounds; widen the bounds or drop the rows"
                )
        stripped = estimator.strip_static_metadata()
        return HoldoutOperand(estimator.bandwidth, estimator.kernel, stripped, dataset)


@make_entry_point
def _compute_loss(model: KDE, data: Any, weights: Any, nan_policy: Any) -> Array:
    return Holdout(data, weights, nan_policy).make_operand(get_estimator(model)).compute_loss()
