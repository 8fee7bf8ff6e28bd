"""Estimators for scikit-learn's pipelines and searches."""

from jaxkde._core.optional_dependencies import require_extra

with require_extra("sklearn"):
    from jaxkde.sklearn._classifier import KernelDensityClassifier
    from jaxkde.sklearn._density import KernelDensity
    from jaxkde.sklearn._regression import KernelRegression

__all__ = ["KernelDensity", "KernelDensityClassifier", "KernelRegression"]

# Pickles store the module of a class, so it must be the public one.
for _name in __all__:
    globals()[_name].__module__ = __name__
