"""The registry of built-in criteria: their names, estimator types and binned implementations."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jax import Array

from jaxkde._core.axes.bounded import BoundedAxis
from jaxkde._core.axes.categorical import CategoricalAxis
from jaxkde._core.entry_points import make_entry_point
from jaxkde._core.zero_weights import differentiate_zero_weights
from jaxkde._estimators.base import KernelEstimator
from jaxkde._estimators.conditional_density import ConditionalEstimator
from jaxkde._estimators.density import DensityEstimator

type Criterion = Callable[[Any], Array]


@dataclasses.dataclass(frozen=True)
class Registration:
    """What selection needs to know about one criterion."""

    function: Criterion
    # The classes of estimator that it scores.
    estimator_types: tuple[type, ...]
    # By class of estimator: the same criterion as a function of a `BinnedSample`.
    binned: Mapping[type, Criterion] = dataclasses.field(default_factory=dict)
    # For a density: the same criterion as a function of `PairSums`, exact or binned.
    pairwise: Criterion | None = None
    # Its formula holds only for the Gaussian kernel on unbounded or periodic columns.
    is_gaussian_only: bool = False


CRITERIA: dict[str, Registration] = {}


def register_criterion[F: Criterion](*estimator_types: type, **options: Any) -> Callable[[F], F]:
    """Make the decorated function a selector under its own name. `options` are `Registration`'s."""

    def register(function: F) -> Any:
        wrapped = make_entry_point(differentiate_zero_weights(function))
        CRITERIA[function.__name__] = Registration(wrapped, estimator_types, **options)
        return wrapped

    return register


def get_registration(criterion: Criterion) -> Registration | None:
    """Return the registration of a built-in criterion, or None for a user's function."""
    return next(
        (registration for registration in CRITERIA.values() if registration.function is criterion),
        None,
    )


def list_criterion_names(estimator: KernelEstimator) -> list[str]:
    """List the criteria that score `estimator`. The first is its default."""
    return [
        name
        for name, registration in CRITERIA.items()
        if isinstance(estimator, registration.estimator_types)
    ]


def check_applicable(name: str, estimator: KernelEstimator) -> None:
    """Raise unless the criterion `name` is defined for `estimator`."""
    registration, is_density = CRITERIA[name], isinstance(estimator, DensityEstimator)
    if not isinstance(estimator, registration.estimator_types):
        expected, actual = ("regression", "density") if is_density else ("density", "regression")
        if isinstance(estimator, ConditionalEstimator):
            is_for_density = DensityEstimator in registration.estimator_types
            expected, actual = "density" if is_for_density else "regression", "conditional density"
        default = list_criterion_names(estimator)[0]
        raise TypeError(f'criterion="{name}" scores a {expected}; for a {actual}, use "{default}"')
    if not isinstance(estimator, DensityEstimator):
        return
    if registration.pairwise is not None and estimator.log_widths is not None:
        raise ValueError(f'criterion="{name}" does not support adaptive widths; use "mlcv"')
    domain = estimator.domain
    if registration.is_gaussian_only and domain.get_columns(BoundedAxis) + domain.get_columns(
        CategoricalAxis
    ):
        raise ValueError(
            f'criterion="{name}" does not support bounds or categories; use "lscv" or "mlcv"'
        )
    estimator.require_two_rows()


def requires_gaussian_equivalent(criterion: Criterion, estimator: KernelEstimator) -> bool:
    """Whether `criterion` scores the Gaussian equivalent of the estimator's non-Gaussian kernel."""
    registration = get_registration(criterion)
    if (
        registration is None
        or registration.pairwise is None
        or not isinstance(estimator, DensityEstimator)
    ):
        return False
    is_univariate = estimator.schema.column_count == 1 and not estimator.domain.axes
    return (registration.is_gaussian_only or not is_univariate) and not estimator.kernel.is_gaussian
