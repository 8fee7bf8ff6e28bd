"""Convert between a public model and the internal estimator that it holds."""

from typing import Any, overload

from jaxkde._core.entry_points import narrow_to_working_precision
from jaxkde._estimators.base import KernelEstimator
from jaxkde._estimators.conditional_density import ConditionalEstimator
from jaxkde._estimators.conditional_kde import ConditionalKDE
from jaxkde._estimators.density import DensityEstimator
from jaxkde._estimators.kde import KDE
from jaxkde._estimators.local_polynomial import RegressionEstimator
from jaxkde._estimators.model import Model
from jaxkde._estimators.regression import Regression

_MODEL_TYPES: dict[type, type[Model]] = {
    DensityEstimator: KDE,
    RegressionEstimator: Regression,
    ConditionalEstimator: ConditionalKDE,
}


@overload
def get_estimator(model: KDE) -> DensityEstimator: ...
@overload
def get_estimator(model: Regression) -> RegressionEstimator: ...
@overload
def get_estimator(model: ConditionalKDE) -> ConditionalEstimator: ...
@overload
def get_estimator(model: Model) -> KernelEstimator: ...
def get_estimator(model: Model) -> KernelEstimator:
    """Return the estimator that `model` holds. Raise `TypeError` if it is not a model."""
    if not isinstance(model, Model):
        raise TypeError(f"expected a model, such as kde(data); got {type(model).__name__}")
    return narrow_to_working_precision(model)._estimator


def make_model(estimator: KernelEstimator) -> Any:
    """Wrap `estimator` in the public class of its type."""
    return _MODEL_TYPES[type(estimator)](estimator)


def make_selected_model(estimator: KernelEstimator) -> Any:
    """Like `make_model`, for an estimator whose bandwidth a selector chose."""
    model = make_model(estimator)
    return KDE(model._estimator, True) if isinstance(model, KDE) else model


def has_selected_bandwidth(model: KDE) -> bool:
    return model._is_selected
