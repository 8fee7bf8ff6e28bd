"""A criterion prepared for a search: rescaled to avoid overflow, in exact and binned forms."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde import criteria
from jaxkde._core.axes.bounded import BoundedAxis
from jaxkde._core.backend import AnyArray, get_namespace, to_device
from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.numerics import stop_gradient
from jaxkde._core.statistics import SampleStatistics
from jaxkde._estimators.base import KernelEstimator
from jaxkde._estimators.local_polynomial import RegressionEstimator
from jaxkde._estimators.model import Model
from jaxkde._estimators.wrapping import make_model
from jaxkde.criteria import _pairwise
from jaxkde.criteria._holdout import Holdout, HoldoutOperand
from jaxkde.criteria._pairwise import PairSums
from jaxkde.criteria._registry import Criterion, check_applicable, get_registration
from jaxkde.engines._binned_sample import BinnedSample


@dataclasses.dataclass(frozen=True)
class EstimatorCriterion:
    """A criterion of a public model, applied to an estimator. Equal ones share compiled code."""

    criterion: Criterion

    def __call__(self, estimator: KernelEstimator) -> Array:
        return self.criterion(make_model(estimator))


@dataclasses.dataclass(frozen=True)
class Objective:
    """A rescaled criterion: its value is `to_original_units(function(make_operand()))`."""

    estimator: Any
    function: Criterion
    # The same function of a binned operand, or None if the criterion cannot be binned.
    binned: Criterion | None = None
    root_unit: AnyArray = None
    sums: PairSums | None = None
    holdout: HoldoutOperand | None = None

    def make_operand(self, source: KernelEstimator | BinnedSample | None = None) -> Any:
        """Return the operand of `function` or `binned` for `source`, by default the estimator."""
        if self.holdout is not None:
            return self.holdout
        source = self.estimator if source is None else source
        if self.sums is None:
            return source
        return dataclasses.replace(self.sums, source=source, kernel=source.kernel)

    def to_original_units(self, values: AnyArray) -> AnyArray:
        """Undo the rescaling by `root_unit`."""
        if self.function == EstimatorCriterion(criteria.aicc):
            return values + 2 * jnp.log(self.root_unit)
        return values if self.root_unit is None else values * self.root_unit * self.root_unit

    def should_bin(self, evaluation_count: int | None = None, max_factor: AnyArray = None) -> bool:
        """Return whether to bin for `evaluation_count` evaluations, or for a search if None."""
        kernel_sum = self.estimator.make_sum(None)
        if max_factor is not None:
            kernel_sum = dataclasses.replace(kernel_sum, bandwidth=Bandwidth(max_factor))
        return self.binned is not None and self.estimator.engine.should_bin_criteria(
            kernel_sum, evaluation_count
        )

    def get_kernel_range(self, factor: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the criterion's narrowest kernel at H, and the widest kernel's ratio to it."""
        if self.sums is None:
            return factor, 1.0
        if self.sums.pilot is not None:
            pilot = np.asarray(self.sums.pilot, np.float64)
            return _pairwise.compute_smoothed_factor(factor, pilot, 1) / 1.2, 1.7
        return factor, np.sqrt(2) if self.estimator.kernel.is_gaussian else 2.0


def make_objective(
    criterion: Criterion,
    estimator: Any,
    statistics: SampleStatistics | None,
    typical_factor: AnyArray,
) -> Objective:
    """Make the objective of `criterion`, rescaled for bandwidths near `typical_factor`.

    The caller converts the kernel first if `requires_gaussian_equivalent` is true.
    """
    estimator = dataclasses.replace(estimator, bandwidth=Bandwidth(typical_factor))
    if isinstance(criterion, Holdout):
        holdout = criterion.make_operand(estimator)
        return Objective(estimator, HoldoutOperand.compute_loss, holdout=holdout)
    registration = get_registration(criterion)
    if registration is None:
        return Objective(estimator, EstimatorCriterion(wrap_user_criterion(criterion)))
    estimator = estimator.strip_static_metadata()
    check_applicable(criterion.__name__, estimator)
    function: Criterion = EstimatorCriterion(criterion)
    binned = registration.binned.get(type(estimator))
    if isinstance(estimator, RegressionEstimator) and binned is not None:
        return Objective(estimator.with_unit_responses(), function, binned, estimator.error_unit)
    if registration.pairwise is None or isinstance(estimator, RegressionEstimator):
        return Objective(estimator, function, binned)
    pilot = None
    if criterion is criteria.scv:
        pilot = _pairwise.compute_normal_pilot(
            statistics or SampleStatistics.from_dataset(estimator.dataset), estimator.domain
        )
    log_volume = stop_gradient(estimator.domain.log_volume(estimator.bandwidth))
    root_unit = to_device(get_namespace(log_volume).exp(-log_volume / 2))
    function = registration.pairwise
    can_bin = estimator.schema.column_count == 1 or not estimator.domain.get_columns(BoundedAxis)
    return Objective(
        estimator,
        function,
        function if can_bin else None,
        root_unit,
        PairSums.from_estimator(estimator, log_volume, pilot),
    )


def wrap_user_criterion(criterion: Criterion) -> Criterion:
    """Wrap `criterion` in a new function, so that `jit` retraces it: its globals may change."""
    if isinstance(criterion, Holdout):  # Immutable, and its rows are an operand of the search.
        return criterion

    def evaluate_scalar(model: Model) -> Array:
        value = jnp.asarray(criterion(model))
        if value.shape != ():
            raise ValueError(f"criterion must return a scalar; got shape {value.shape}")
        return value

    return evaluate_scalar
