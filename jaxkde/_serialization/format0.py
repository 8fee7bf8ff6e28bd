"""Migrate format 0, the pickles of version 0.1.0, which name that version's classes and fields."""

from typing import Any

_ESTIMATOR_RENAMES = {
    "observations": "dataset",
    "form": "kernel",
    "columns": "schema",
    "rows": "row_count",
}

# Per class: the stored type name of format 1, and the fields whose stored names differ. An integer
# is the index of a constructor argument.
FORMAT0_CLASSES: dict[str, tuple[str, dict[Any, str]]] = {
    "jaxkde._estimators.categorical.Categorical": ("categorical", {}),
    "jaxkde._estimators.histogram.Histogram": ("histogram", {"cells": "bins", "columns": "schema"}),
    "jaxkde._estimators.kde.KDE": ("density_estimator", _ESTIMATOR_RENAMES),
    "jaxkde._estimators.ordinal.Ordinal": ("ordinal", {}),
    "jaxkde._estimators.regression.Regression": ("regression_estimator", _ESTIMATOR_RENAMES),
    "jaxkde._foundations.axes.bounded.Bounded": (
        "bounded_axis",
        {"tilts": "gradients", "tilt_errors": "gradient_errors"},
    ),
    "jaxkde._foundations.axes.levels.Levels": ("categorical_axis", {}),
    "jaxkde._foundations.axes.line.Line": ("unbounded_axis", {}),
    "jaxkde._foundations.axes.line.Place": ("coordinate", {0: "high", 1: "low", 2: "features"}),
    "jaxkde._foundations.axes.periodic.Periodic": ("periodic_axis", {}),
    "jaxkde._foundations.bandwidth.Bandwidth": ("bandwidth", {}),
    "jaxkde._foundations.cells.Cells": ("bins", {}),
    "jaxkde._foundations.column_types.Categories": ("categorical_column", {}),
    "jaxkde._foundations.column_types.Times": ("temporal_column", {}),
    "jaxkde._foundations.domain.Domain": ("domain", {}),
    "jaxkde._foundations.forms.Product": ("product_kernel", {}),
    "jaxkde._foundations.forms.Radial": ("radial_kernel", {}),
    "jaxkde._foundations.kernels.Custom": ("custom_kernel", {}),
    "jaxkde._foundations.kernels.Gaussian": ("gaussian_kernel", {}),
    "jaxkde._foundations.kernels.Polynomial": ("polynomial_kernel", {}),
    "jaxkde._foundations.points.Points": ("points", {}),
    "jaxkde._foundations.sample.Sample": ("dataset", {"stored_log_weights": "log_weights"}),
    "jaxkde._foundations.tables.Columns": ("schema", {"count": "column_count", "flat": "is_flat"}),
    "jaxkde._selection.result.Selection": ("selection", {}),
    "jaxkde._selection.result.Status": ("status", {0: "value"}),
    "jaxkde.engines._auto.Auto": ("auto_engine", {}),
    "jaxkde.engines._exact.Exact": ("exact_engine", {}),
    "jaxkde.engines._grid.Grid": ("grid_engine", {}),
    "jaxkde.engines._sharded.Sharded": ("sharded_engine", {}),
    "jaxkde.theory._mixture.NormalMixture": ("normal_mixture", {"columns": "schema"}),
    "narwhals._utils.Implementation": ("dataframe_library", {0: "value"}),
}
_MODEL_NAMES = {"density_estimator": "kde", "regression_estimator": "regression"}


def migrate_object(class_name: str, fields: dict[Any, Any]) -> dict[str, Any]:
    """Return the format 1 state of one format 0 object, without migrating its field values."""
    name, renames = FORMAT0_CLASSES[class_name]
    state = {"type": name} | {renames.get(key, key): field for key, field in fields.items()}
    return {"type": _MODEL_NAMES[name], "estimator": state} if name in _MODEL_NAMES else state
