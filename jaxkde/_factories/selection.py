"""Select or scan the bandwidth of a model."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxkde._core.axes.periodic import PeriodicAxis
from jaxkde._core.backend import (
    AnyArray,
    is_on_host,
    is_readable,
    is_traced,
    keep_on_host,
    move_to_default_device,
    to_device,
    to_float64_on_host,
)
from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.compilation import jit_with_cpu_options
from jaxkde._core.entry_points import make_entry_point
from jaxkde._core.multivariate_kernels import ProductKernel
from jaxkde._core.numerics import nan_unless
from jaxkde._core.type_aliases import Data, Numbers, Structure
from jaxkde._core.zero_weights import differentiate_zero_weights
from jaxkde._estimators.base import KernelEstimator
from jaxkde._estimators.conditional_density import DIAGONAL_MESSAGE, ConditionalEstimator
from jaxkde._estimators.density import DensityEstimator
from jaxkde._estimators.local_polynomial import RegressionEstimator
from jaxkde._estimators.model import Model
from jaxkde._estimators.wrapping import get_estimator, make_model, make_selected_model
from jaxkde._inputs.arrays import read_per_column
from jaxkde._inputs.bandwidths import read_bandwidth_factors
from jaxkde._inputs.options import read_positive_integer
from jaxkde._selection.binned_search import scan_binned
from jaxkde._selection.closed_form import CLOSED_FORM_SELECTORS, has_merged_rows, select_closed_form
from jaxkde._selection.cross_validation import SelectionOptions, optimize_bandwidth
from jaxkde._selection.objective import make_objective
from jaxkde._selection.result import Selection, make_rule_selection
from jaxkde._selection.search import SearchSettings
from jaxkde.criteria._pairwise import to_gaussian_equivalent
from jaxkde.criteria._registry import (
    CRITERIA,
    Criterion,
    list_criterion_names,
    requires_gaussian_equivalent,
)

_STRUCTURES = ("scalar", "diagonal", "full")
_DEFAULT_MAX_STEPS = 500


@make_entry_point
def select_bandwidth[M: Model](
    model: M,
    criterion: str | Criterion | None = None,
    *,
    structure: Structure | None = None,
    min_bandwidth: Data | None = None,
    optimizer: optax.GradientTransformation | optax.MultiSteps | None = None,
    batch_size: int | None = None,
    key: Array | None = None,
    progress: bool = False,
    max_steps: int = _DEFAULT_MAX_STEPS,
) -> Selection[M]:
    """Find the bandwidth that minimises a criterion, regardless of the model's current one.

    Args:
        model: A `KDE`, a `Regression`, or a `ConditionalKDE`, whose criterion is "mlcv".
        criterion: A selector name, or any function from a model to a scalar. For a density, the
            criteria are "mlcv" (the default), "lscv", "bcv" and "scv", and the selectors that
            need no search are "auto", "plugin", "sheather_jones", "isj", "normal", "robust",
            "silverman" and "scott". For a regression, the criteria are "lscv" (the default) and
            "aicc", and "plugin" needs no search.
        structure: The structure of H: "scalar", "diagonal" or "full". The default is "full" for a
            density with a radial kernel and more rows than columns, and "diagonal" otherwise. By
            default, in five or more columns with under 20 rows per parameter, "mlcv" selects only
            the scale of H. "scalar" allows constant columns if another column varies.
        min_bandwidth: A floor for the selected `Bandwidth.h`: a number, one per column, or a dict
            keyed by column. A constant column is allowed if it has a floor, and gets that width.
        optimizer: Any optax optimiser. It updates the log widths and the shear of H. The default
            is a quasi-Newton method that needs about ten steps.
        batch_size: Search on this many random rows, each against all of the data, and finish with
            a few passes over all rows. This is faster for large n in many dimensions. It needs
            the model's default criterion and a continuous kernel.
        key: The PRNG key that draws the batch. It needs `batch_size`, and is fixed by default.
        progress: Show a bar that counts evaluations of the criterion, unless the call is traced.
        max_steps: The maximum number of optimiser steps.

    Returns:
        A `Selection` with the updated `model`, its `bandwidth`, the criterion's `value`, and the
        optimiser's `status`, `steps` and `history`.

    Raises:
        ValueError: If `optimizer`, `batch_size`, `key` or `max_steps` is given with a selector that
            needs no search.

    Example:
        >>> import jaxkde as jk
        >>> fit = jk.select_bandwidth(jk.kde([0, 1, 2, 3, 50]), "mlcv")
        >>> round(float(fit.bandwidth.h[0]), 1), bool(fit.converged)
        (23.2, True)
    """
    estimator = get_estimator(model)
    resolved_structure = resolve_structure(structure, estimator)
    max_steps = read_positive_integer(max_steps, "max_steps")
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(
            "optimizer must be an optax.GradientTransformation, such as optax.adam(0.05); "
            f"got {optimizer!r}"
        )
    min_widths = read_min_widths(min_bandwidth, estimator)
    if isinstance(criterion, str) and criterion in _list_closed_form_selectors(estimator):
        _reject_options(
            f'criterion="{criterion}" needs no search',
            optimizer=optimizer,
            batch_size=batch_size,
            key=key,
            max_steps=None if max_steps == _DEFAULT_MAX_STEPS else max_steps,
        )
        selected = _apply_closed_form(estimator, criterion, resolved_structure, min_widths)
        return make_rule_selection(
            make_selected_model(selected), has_merged_rows(estimator, criterion)
        )
    function = _resolve_criterion(criterion, estimator, allow_closed_form=True)
    if batch_size is None:
        _reject_options("a search without batch_size draws no rows", key=key)
    else:
        _check_batch_size(batch_size, function, estimator)
    options = SelectionOptions(
        function, resolved_structure, optimizer, max_steps, batch_size, structure is None
    )
    return optimize_bandwidth(estimator, options, min_widths, key, progress)


@make_entry_point
def scan_bandwidth(
    model: Model,
    bandwidths: Numbers | Sequence[Bandwidth] | Bandwidth,
    criterion: str | Criterion | None = None,
) -> Array:
    """Evaluate a criterion at k bandwidths, in the memory that one evaluation needs.

    Args:
        model: A `KDE`, a `Regression` or a `ConditionalKDE`. Its current bandwidth is ignored.
        bandwidths: Widths of shape (k,) or (k, d), a list of k `Bandwidth`s, or one `Bandwidth`
            batched by `vmap`.
        criterion: For a density, "mlcv" (the default), "lscv", "bcv" or "scv". For a regression,
            "lscv" (the default) or "aicc". Or any function from a model to a scalar.

    Returns:
        The values of the criterion, of shape (k,).

    Example:
        >>> import jaxkde as jk
        >>> curve = jk.scan_bandwidth(jk.kde([0, 1, 2, 3, 50]), [10, 20, 40], "mlcv")
        >>> int(curve.argmin())
        1
    """
    estimator = get_estimator(model)
    function = _resolve_criterion(criterion, estimator, allow_closed_form=False)
    factors = read_bandwidth_factors(bandwidths, estimator.schema, estimator.kernel)
    if estimator.domain.axes and factors.ndim == 3:
        factors = jnp.stack(
            [estimator.with_bandwidth(Bandwidth(factor)).bandwidth.factor for factor in factors]
        )
    max_factor = (np.asarray(factors) if is_on_host(factors) else factors).max(axis=0)
    estimator.domain.validate_bandwidth(Bandwidth(max_factor), estimator.kernel)
    if requires_gaussian_equivalent(function, estimator):
        ratios = to_device(estimator.kernel.canonical_factors)
        factors = factors / (ratios[None] if factors.ndim == 2 else ratios[None, :, None])
        estimator = to_gaussian_equivalent(estimator)
    reference_factor = (
        np.asarray(factors)[len(factors) // 2]
        if is_on_host(factors)
        else jnp.nan_to_num(factors[0], nan=1)
    )
    objective = make_objective(function, estimator, None, reference_factor)
    if not is_traced(factors) and objective.should_bin(len(factors), max_factor):
        with jax.core.eval_context():
            values = to_device(scan_binned(objective, np.asarray(factors)))
    else:
        values = _scan_exact(SearchSettings(objective.function), objective.make_operand(), factors)
    return objective.to_original_units(values)


@jit_with_cpu_options
def _scan_exact(settings: SearchSettings, model: Any, factors: Array) -> Array:
    """Evaluate the objective at each factor in turn, checkpointed to bound gradient memory."""
    return lax.map(jax.checkpoint(settings.make_loss(model), prevent_cse=False), factors)


def apply_bandwidth[E: KernelEstimator](
    estimator: E, bandwidth: Any, structure: Structure | None = None, min_bandwidth: Any = None
) -> E:
    """Return `estimator` with an explicit bandwidth, or with the one that a selector name gives."""
    options = {"structure": structure, "min_bandwidth": min_bandwidth}
    if not isinstance(bandwidth, str):
        _reject_options("bandwidth is not a selector name", **options)
        return move_to_default_device(estimator.with_bandwidth(bandwidth))
    if bandwidth not in _list_closed_form_selectors(estimator):
        estimator = move_to_default_device(estimator)  # A search belongs on the accelerator.
    selected = _select_by_name(estimator, bandwidth, structure, min_bandwidth)
    return move_to_default_device(dataclasses.replace(estimator, bandwidth=selected))


@differentiate_zero_weights
def _select_by_name(
    estimator: KernelEstimator, name: str, structure: Structure | None, min_bandwidth: Any
) -> Bandwidth:
    if name in _list_closed_form_selectors(estimator):
        min_widths = read_min_widths(min_bandwidth, estimator)
        resolved_structure = resolve_structure(structure, estimator)
        return _apply_closed_form(estimator, name, resolved_structure, min_widths).bandwidth
    return select_bandwidth(
        make_model(estimator), name, structure=structure, min_bandwidth=min_bandwidth
    ).bandwidth


def _reject_options(reason: str, **options: Any) -> None:
    """Raise `ValueError` for the first of `options` that is not None."""
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"{name} has no effect, because {reason}; omit {name}")


def read_min_widths(min_bandwidth: Any, estimator: KernelEstimator) -> AnyArray:
    """Convert `min_bandwidth` to shape (d,), with 0 for a column without a floor, or to None."""
    if min_bandwidth is None:
        return None
    schema, d = estimator.schema, estimator.schema.column_count
    if isinstance(min_bandwidth, Mapping):
        by_index = {schema.get_index(name): width for name, width in min_bandwidth.items()}
        min_bandwidth = [by_index.get(k, 0.0) for k in range(d)]
    widths = read_per_column(min_bandwidth, "min_bandwidth", schema)
    if widths.shape not in ((), (d,)):
        raise ValueError(
            f"min_bandwidth must be a number, or one for each of {d} columns; got shape "
            f"{widths.shape}"
        )
    widths = to_float64_on_host(widths)
    is_continuous = estimator.continuous_mask
    widths = widths if widths.ndim else widths * is_continuous.astype(widths.dtype)
    is_valid = ((widths >= 0) & (widths < np.inf) & (is_continuous | (widths == 0))).all()
    if is_traced(is_valid):
        return nan_unless(is_valid, to_device(widths))
    if not is_valid:
        raise ValueError(
            "min_bandwidth must be finite and non-negative, and 0 for a categorical column; "
            f"got {min_bandwidth!r}"
        )
    estimator.domain.validate_bandwidth(Bandwidth(widths), estimator.kernel)
    return widths


def _apply_closed_form[E: KernelEstimator](
    estimator: E, name: str, structure: str, min_widths: AnyArray
) -> E:
    """Return `estimator` with the bandwidth of the rule or plug-in selector `name`."""
    # Order statistics of float64 input would be rounded on a device.
    should_fetch = estimator.dataset.points.needs_host_precision and is_readable(estimator)
    sample = jax.device_get(estimator) if should_fetch and not is_on_host(estimator) else estimator
    with keep_on_host(sample):
        factor = select_closed_form(sample, name, structure, min_widths)
    factor = move_to_default_device(factor)
    if estimator.domain.get_columns(PeriodicAxis) and not estimator.kernel.is_gaussian:
        max_widths = estimator.domain.get_max_widths(estimator.kernel)
        factor = jnp.minimum(factor, to_device(max_widths / estimator.compute_max_width()))
    return dataclasses.replace(estimator, bandwidth=Bandwidth(factor))


def _list_closed_form_selectors(estimator: KernelEstimator) -> list[str]:
    """List the selectors that need no search.

    Rules of thumb use only the scale of x, so they do not apply to a model of y given x.
    """
    if isinstance(estimator, ConditionalEstimator):
        return []
    return list(CLOSED_FORM_SELECTORS) if isinstance(estimator, DensityEstimator) else ["plugin"]


def _resolve_criterion(
    criterion: Any, estimator: KernelEstimator, allow_closed_form: bool
) -> Criterion:
    """Return the function for a criterion name, a callable, or None for the default.

    `allow_closed_form` only adds the closed-form selectors to the error message.
    """
    if callable(criterion):
        return criterion
    criterion_names = list_criterion_names(estimator)
    name = criterion_names[0] if criterion is None else criterion
    if not isinstance(name, str) or name not in criterion_names:
        names = ", ".join(
            [*_list_closed_form_selectors(estimator), *criterion_names]
            if allow_closed_form
            else criterion_names
        )
        noun = "selector" if allow_closed_form else "criterion"
        raise ValueError(f"unknown {noun} {name!r}; use one of {names}")
    return CRITERIA[name].function


def _check_batch_size(batch_size: Any, criterion: Criterion, estimator: KernelEstimator) -> None:
    read_positive_integer(batch_size, "batch_size")
    name = list_criterion_names(estimator)[0]
    if criterion is not CRITERIA[name].function:
        raise ValueError(f'batch_size needs a criterion that is a mean over rows; use "{name}"')
    if not estimator.kernel.continuous:
        _reject_options("a discontinuous kernel's search uses all rows", batch_size=batch_size)


def resolve_structure(structure: str | None, estimator: KernelEstimator) -> str:
    """Validate `structure` against the kernel and the domain, and fill in the default."""
    is_product = isinstance(estimator.kernel, ProductKernel)
    if structure is None:
        # Without more rows than columns, the columns are always collinear.
        is_wide = estimator.row_count <= estimator.schema.column_count
        is_diagonal = is_product or is_wide or isinstance(estimator, RegressionEstimator)
        structure = "diagonal" if is_diagonal else "full"
    if structure not in _STRUCTURES:
        raise ValueError(f"unknown structure {structure!r}; use one of {', '.join(_STRUCTURES)}")
    if estimator.schema.column_count == 1:
        return "diagonal"
    if structure == "full" and isinstance(estimator, ConditionalEstimator):
        raise ValueError(f'{DIAGONAL_MESSAGE}; use structure="diagonal"')
    if structure == "full" and estimator.domain.axes:
        raise ValueError(
            'bounds, periods and categories need a diagonal H; use structure="diagonal"'
        )
    if structure == "scalar" and len(estimator.continuous_columns) < estimator.schema.column_count:
        raise ValueError('each categorical column has its own smoothing; use structure="diagonal"')
    if structure == "full" and is_product:
        raise ValueError(
            'a product kernel needs structure="scalar" or "diagonal"; for structure="full", pass '
            "a single, radial kernel"
        )
    return structure
