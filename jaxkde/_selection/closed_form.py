"""Selectors that need no search: rules of thumb, plug-ins and the default."""

import dataclasses

import jax
import numpy as np
from jax import Array

from jaxkde._core.axes.categorical import CategoricalAxis
from jaxkde._core.backend import AnyArray, is_on_host, is_traced, to_device
from jaxkde._core.bandwidth import to_matrix, validate_factor
from jaxkde._core.compilation import is_transforming
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.design_effect import DESIGN_EFFECT_PASSES, estimate_design_effect
from jaxkde._core.loops import repeat_step
from jaxkde._core.multivariate_kernels import MultivariateKernel
from jaxkde._core.numerics import matmul
from jaxkde._core.statistics import SampleStatistics
from jaxkde._core.subsampling import subsample_dataset
from jaxkde._core.ties import merge_repeated_rows
from jaxkde._estimators.base import KernelEstimator
from jaxkde._estimators.local_polynomial import RegressionEstimator
from jaxkde._selection.auto_multivariate import select_auto_matrix
from jaxkde._selection.binned_univariate import select_from_bin_counts
from jaxkde._selection.boundary_extension import extend_with_taper, needs_extension
from jaxkde._selection.floor import Floor, fill_constant_columns
from jaxkde._selection.mixed_columns import (
    compute_pearson_smoothings,
    interleave_columns,
    select_continuous_columns,
)
from jaxkde._selection.plugin_multivariate import select_plugin_matrix
from jaxkde._selection.plugin_regression import select_regression_plugin
from jaxkde._selection.plugin_univariate import PLUGINS
from jaxkde._selection.prepared_sample import check_device_sample, prepare_sample
from jaxkde._selection.rules import RULES, compute_rule_factor, convert_from_gaussian

_MATRIX_PLUGINS = {"auto": select_auto_matrix, "plugin": select_plugin_matrix}
_MERGING_SELECTORS = ("auto", "isj")
CLOSED_FORM_SELECTORS = tuple(sorted({*RULES, *PLUGINS}))
# A larger sample is subsampled before boundary extension, and H is rescaled by n^(-1/(d+4)).
_MAX_EXTENDED_ROWS = 2**16


def select_closed_form(
    estimator: KernelEstimator, name: str, structure: str, min_widths: AnyArray = None
) -> Array:
    """Compute H with the selector `name`. Categorical columns use Pearson's rule.

    `min_widths` is None, or a floor of shape (d,) for `Bandwidth.h`.
    """
    if is_device_resident(estimator):
        check_device_sample(estimator, structure, min_widths)
        return _select_compiled(estimator.strip_static_metadata(), name, structure, min_widths)
    # Without `jit`, `grad` or `vmap` would compile hundreds of operations separately.
    return (_select_compiled if is_traced(estimator.dataset, min_widths) else _select_factor)(
        estimator, name, structure, min_widths
    )


def has_merged_rows(estimator: KernelEstimator, name: str) -> AnyArray:
    """Return whether the selector `name` counts repeated rows of `estimator` once."""
    if name not in _MERGING_SELECTORS or not estimator.continuous_columns:
        return False
    dataset = select_continuous_columns(estimator).dataset
    return (_detect_repeats if is_on_host(dataset) else jax.jit(_detect_repeats))(dataset)


def _detect_repeats(dataset: WeightedDataset) -> AnyArray:
    return merge_repeated_rows(dataset)[1]


def _select_factor(
    estimator: KernelEstimator, name: str, structure: str, min_widths: AnyArray
) -> Array:
    if isinstance(estimator, RegressionEstimator):
        estimator, floor, _ = fill_constant_columns(estimator, structure, min_widths)
        factor = select_regression_plugin(estimator)
        return factor if floor is None else to_device(floor.apply(factor))
    if estimator.domain.get_columns(CategoricalAxis):
        widths: AnyArray = np.zeros(0)
        if columns := estimator.continuous_columns:
            min_widths = None if min_widths is None else min_widths[np.array(columns)]
            widths = select_closed_form(
                select_continuous_columns(estimator), name, structure, min_widths
            )
        return to_device(
            interleave_columns(estimator, widths, compute_pearson_smoothings(estimator))
        )
    if estimator.schema.column_count > 1 and name not in RULES | _MATRIX_PLUGINS:
        raise ValueError(
            f'bandwidth="{name}" is for one column, but the data have '
            f'{estimator.schema.column_count}; use "plugin" or "auto"'
        )
    d, typical_width = estimator.schema.column_count, estimator.compute_typical_width()
    if (width := select_from_bin_counts(name, estimator.dataset, estimator.domain)) is not None:
        floor = None if min_widths is None else Floor(min_widths, np.zeros(1, bool))
        return _convert_and_validate(
            width / typical_width, estimator.kernel, structure, floor, True
        )

    is_extended, shrink_factor = name not in RULES and needs_extension(estimator.domain), 1.0
    if is_extended and is_on_host(estimator.dataset, estimator.domain):
        row_count = len(estimator.dataset.get_valid_indices())
        # A subsample would have smaller groups, and so another design effect.
        if row_count > _MAX_EXTENDED_ROWS and not estimator.dataset.has_groups:
            dataset, rows = subsample_dataset(estimator.dataset, _MAX_EXTENDED_ROWS)
            estimator = dataclasses.replace(estimator.subsample(rows), dataset=dataset)
            shrink_factor = (len(rows) / row_count) ** (1 / (d + 4))
    # The univariate selectors merge rows themselves, on their sorted values.
    should_merge = name in _MERGING_SELECTORS and d > 1
    sample = prepare_sample(estimator, structure, min_widths, should_merge, should_merge)
    statistics = sample.statistics
    assert statistics is not None
    half_step = statistics.spacing.rounding_step / 2
    is_valid = (statistics.deviations > 0).all()
    if sample.filled_estimator is not sample.estimator:  # Use the rate for the varying columns.
        exponent = 1 / (d + 4) - 1 / (d - sample.filled_count + 4)
        shrink_factor = shrink_factor * statistics.effective_size**exponent
    if is_extended:
        deviations = statistics.compute_robust_deviations() * statistics.units
        statistics = SampleStatistics.from_dataset(
            extend_with_taper(sample.filled_estimator.dataset, estimator.domain, deviations)[0]
        )
    factor = _compute_gaussian_factor(name, statistics, structure, half_step / shrink_factor)
    return _convert_and_validate(
        factor * shrink_factor / typical_width, estimator.kernel, structure, sample.floor, is_valid
    )


_select_compiled = jax.jit(_select_factor, static_argnums=(1, 2))


def is_device_resident(estimator: KernelEstimator) -> bool:
    """Return whether concrete data are on an accelerator or a mesh, outside any transform."""
    rows = dataclasses.replace(estimator, bandwidth=None)  # type: ignore[arg-type]
    return not is_traced(rows) and not is_on_host(rows) and not is_transforming()


def _compute_gaussian_factor(
    name: str, statistics: SampleStatistics, structure: str, floor: AnyArray
) -> AnyArray:
    if name in RULES:
        return compute_rule_factor(name, statistics, structure, floor)
    if statistics.groups is None:
        return _compute_plugin_factor(name, statistics, structure, floor)
    xp, d = statistics.xp, statistics.dimension
    shape = (d, d) if structure == "full" and d > 1 else (d,)

    # The design effect depends on H, and a plug-in's H may be far below the rule's.
    def update(state: tuple[AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray]:
        factor = _compute_plugin_factor(
            name, statistics.with_design_effect(state[1]), structure, floor
        )
        whitening = xp.linalg.inv(to_matrix(factor) / statistics.units[:, None])
        whitened = matmul(whitening, statistics.values)
        return factor, estimate_design_effect(whitened, statistics.weights, statistics.groups)

    start = xp.zeros(shape, statistics.values.dtype), statistics.design_effect
    return repeat_step(xp, update, start, DESIGN_EFFECT_PASSES)[0]


def _compute_plugin_factor(
    name: str, statistics: SampleStatistics, structure: str, floor: AnyArray
) -> AnyArray:
    if statistics.dimension == 1:
        return statistics.xp.maximum(PLUGINS[name](statistics, floor) * statistics.units, floor)
    return _MATRIX_PLUGINS[name](statistics, structure, floor)


def _convert_and_validate(
    factor: AnyArray,
    kernel: MultivariateKernel,
    structure: str,
    floor: Floor | None,
    is_valid: AnyArray,
) -> Array:
    factor = convert_from_gaussian(factor, kernel, structure)
    message = "a column is constant or overflows, and the selected bandwidth must be positive"
    return validate_factor(factor if floor is None else floor.apply(factor), is_valid, message)
