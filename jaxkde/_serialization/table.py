"""The stored name of every class and field.

Stored names (the first argument and the keywords) are part of format 1 and never change. After a
refactoring, update only the classes and the attribute names in quotes. A new field needs one
keyword here and a default in its class, which applies to files that lack the field.
"""

from collections.abc import Callable
from typing import Any

import narwhals.stable.v2 as nw

from jaxkde._core.axes.bounded import BoundedAxis
from jaxkde._core.axes.categorical import CategoricalAxis
from jaxkde._core.axes.periodic import PeriodicAxis
from jaxkde._core.axes.unbounded import SplitCoordinate, UnboundedAxis
from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.domain import Domain
from jaxkde._core.kernels import CustomKernel, GaussianKernel, PolynomialKernel
from jaxkde._core.merged_bins import MergedBins
from jaxkde._core.multivariate_kernels import ProductKernel, RadialKernel
from jaxkde._core.points import Points
from jaxkde._core.uniform_bins import UniformBins
from jaxkde._estimators.categorical import Categorical
from jaxkde._estimators.conditional_density import ConditionalEstimator
from jaxkde._estimators.conditional_kde import ConditionalKDE
from jaxkde._estimators.density import DensityEstimator
from jaxkde._estimators.histogram import Histogram
from jaxkde._estimators.kde import KDE
from jaxkde._estimators.local_polynomial import RegressionEstimator
from jaxkde._estimators.ordinal import Ordinal
from jaxkde._estimators.regression import Regression
from jaxkde._inputs.column_types import CategoricalType, IntegerType, TemporalType
from jaxkde._inputs.schema import Schema
from jaxkde._selection.result import Selection, Status
from jaxkde.engines import Auto, Exact, Grid, Sharded
from jaxkde.theory import NormalMixture


class StoredType:
    """A class with its stored `name`. `fields` maps stored field names to attribute names.

    `construct` takes the attributes as keyword arguments, and defaults to the class itself.
    """

    def __init__(
        self, name: str, cls: type, construct: Callable[..., Any] | None = None, /, **fields: str
    ) -> None:
        self.name, self.cls, self.construct, self.fields = name, cls, construct or cls, fields


def _construct_mixture(**attributes: Any) -> NormalMixture:
    """Bypass `__init__`, whose parameters differ from the attributes."""
    mixture = object.__new__(NormalMixture)
    vars(mixture).update(attributes)
    return mixture


_ESTIMATOR_FIELDS = dict(  # noqa: C408
    dataset="dataset",
    domain="domain",
    bandwidth="bandwidth",
    kernel="kernel",
    engine="engine",
    schema="schema",
    row_count="row_count",
)

# The types that `save` accepts.
MODEL_TYPES = (
    StoredType("kde", KDE, estimator="_estimator", is_selected="_is_selected"),
    StoredType("regression", Regression, estimator="_estimator"),
    StoredType("conditional_kde", ConditionalKDE, estimator="_estimator"),
    StoredType(
        "histogram",
        Histogram,
        heights="heights",
        bins="_bins",
        shifts="shifts",
        includes_top="_includes_top",
        schema="_schema",
    ),
    StoredType("categorical", Categorical, counts="counts", smoothing="smoothing", labels="labels"),
    StoredType("ordinal", Ordinal, counts="counts", smoothing="smoothing", labels="labels"),
    StoredType(
        "normal_mixture",
        NormalMixture,
        _construct_mixture,
        weights="weights",
        origin="origin",
        offsets="offsets",
        factors="factors",
        schema="schema",
    ),
    StoredType(
        "bandwidth", Bandwidth, factor="factor", rotation_known="rotation_known", names="names"
    ),
    StoredType(
        "selection",
        Selection,
        model="model",
        value="value",
        status="status",
        steps="steps",
        history="history",
        merged_rows="merged_rows",
        used_fallback="used_fallback",
    ),
)

STORED_TYPES = (
    *MODEL_TYPES,
    StoredType(
        "density_estimator",
        DensityEstimator,
        **_ESTIMATOR_FIELDS,
        log_widths="log_widths",
        is_sharpened="is_sharpened",
    ),
    StoredType(
        "regression_estimator",
        RegressionEstimator,
        **_ESTIMATOR_FIELDS,
        responses="responses",
        response_origin="response_origin",
        response_unit="response_unit",
        degree="degree",
        response_name="response_name",
        is_response_flat="is_response_flat",
    ),
    StoredType(
        "conditional_estimator",
        ConditionalEstimator,
        **_ESTIMATOR_FIELDS,
        response_schema="response_schema",
        predictor_schema="predictor_schema",
    ),
    StoredType(
        "dataset",
        WeightedDataset,
        points="points",
        log_weights="stored_log_weights",
        zero_weights="zero_weights",
        groups="stored_groups",
    ),
    StoredType("points", Points, origin="origin", high="high", low="low", count="count"),
    StoredType("coordinate", SplitCoordinate, high="high", low="low", features="features"),
    StoredType("domain", Domain, axes="axes"),
    StoredType("unbounded_axis", UnboundedAxis),
    StoredType(
        "bounded_axis",
        BoundedAxis,
        lower="lower",
        upper="upper",
        gradients="log_density_gradients",
        gradient_errors="gradient_errors",
    ),
    StoredType(
        "periodic_axis",
        PeriodicAxis,
        period="period",
        lower="lower",
        upper="upper",
        start="start",
        end="end",
    ),
    StoredType(
        "categorical_axis",
        CategoricalAxis,
        first="first",
        size="size",
        ordered="ordered",
        is_reflected="is_reflected",
    ),
    StoredType(
        "bins",
        UniformBins,
        origin="origin",
        step="step",
        origin_error="origin_error",
        step_error="step_error",
    ),
    StoredType("merged_bins", MergedBins, edges="edges", step="step", edge_error="edge_error"),
    StoredType(
        "schema",
        Schema,
        column_count="column_count",
        is_flat="is_flat",
        names="names",
        types="types",
        backend="backend",
        wrapping_types="wrapping_types",
        is_stripped="is_stripped",
    ),
    StoredType(
        "temporal_column",
        TemporalType,
        is_date="is_date",
        unit="unit",
        zone="zone",
        epoch="epoch",
        is_local_time="is_local_time",
    ),
    StoredType("integer_column", IntegerType, epoch="epoch"),
    StoredType(
        "categorical_column",
        CategoricalType,
        labels="labels",
        ordered="ordered",
        declared="declared",
    ),
    StoredType("dataframe_library", nw.Implementation, value="value"),
    StoredType("status", Status, value="value"),
    StoredType("gaussian_kernel", GaussianKernel),
    StoredType("polynomial_kernel", PolynomialKernel, exponent="exponent"),
    StoredType("custom_kernel", CustomKernel, function="function", is_log="is_log"),
    StoredType("radial_kernel", RadialKernel, kernel="kernel", dimension="dimension"),
    StoredType(
        "product_kernel",
        ProductKernel,
        factors="factors",
        discrete="discrete",
        is_implied="is_implied",
    ),
    StoredType(
        "auto_engine",
        Auto,
        exact_pairs="exact_pairs",
        exact_rows="exact_rows",
        traced="traced",
    ),
    StoredType("exact_engine", Exact, tile_pairs="tile_pairs", tile_sources="tile_sources"),
    StoredType("grid_engine", Grid, size="size"),
    StoredType("sharded_engine", Sharded, mesh="mesh", engine="engine"),
)

TYPES_BY_NAME = {stored_type.name: stored_type for stored_type in STORED_TYPES}
TYPES_BY_CLASS = {stored_type.cls: stored_type for stored_type in STORED_TYPES}
