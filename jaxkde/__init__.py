"""Kernel density estimation and kernel regression for JAX."""

import importlib
from types import ModuleType

from jaxkde import criteria, engines, kernels, theory
from jaxkde._core.bandwidth import Bandwidth
from jaxkde._estimators.categorical import Categorical
from jaxkde._estimators.conditional_kde import ConditionalKDE
from jaxkde._estimators.histogram import Histogram
from jaxkde._estimators.kde import KDE
from jaxkde._estimators.ordinal import Ordinal
from jaxkde._estimators.regression import Regression
from jaxkde._factories.conditional import conditional_kde
from jaxkde._factories.density import kde
from jaxkde._factories.density_operations import adaptive, debias, kl_divergence
from jaxkde._factories.discrete import categorical, ordinal
from jaxkde._factories.histogram import histogram
from jaxkde._factories.kernel_sum import kernel_sum
from jaxkde._factories.regression import regression
from jaxkde._factories.selection import scan_bandwidth, select_bandwidth
from jaxkde._selection.result import ConvergenceWarning, Selection, Status
from jaxkde._serialization.files import load, save
from jaxkde._serialization.pickling import register_reducers as _register_reducers
from jaxkde._serialization.state import register_narrowing as _register_narrowing

__all__ = [
    "KDE",
    "Bandwidth",
    "Categorical",
    "ConditionalKDE",
    "ConvergenceWarning",
    "Histogram",
    "Ordinal",
    "Regression",
    "Selection",
    "Status",
    "adaptive",
    "categorical",
    "conditional_kde",
    "criteria",
    "debias",
    "engines",
    "histogram",
    "kde",
    "kernel_sum",
    "kernels",
    "kl_divergence",
    "load",
    "ordinal",
    "regression",
    "save",
    "scan_bandwidth",
    "select_bandwidth",
    "theory",
]

_register_reducers()
_register_narrowing()


def __getattr__(name: str) -> ModuleType:
    """The front ends load on first use, since they need extras that are slow to import."""
    if name not in ("plot", "sklearn"):
        raise AttributeError(f"module 'jaxkde' has no attribute {name!r}")
    return importlib.import_module(f"jaxkde.{name}")
