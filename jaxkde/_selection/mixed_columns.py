"""Adapt rules and search spaces to categorical, periodic and bounded columns."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from jaxkde._core.axes.categorical import CategoricalAxis
from jaxkde._core.axes.periodic import PeriodicAxis
from jaxkde._core.backend import AnyArray, get_namespace, is_on_host, to_device
from jaxkde._core.design_effect import CATEGORY_WIDTH, estimate_design_effect
from jaxkde._core.groups import sum_by_group
from jaxkde._estimators.base import KernelEstimator
from jaxkde._estimators.categorical import Categorical
from jaxkde._selection.discrete import compute_pearson_smoothing
from jaxkde._selection.search_space import SearchSpace

# Fractions of full smoothing: the start of a search, and n times its lower bound.
_INITIAL_SMOOTHING, _MIN_SMOOTHING = 0.2, 1e-3
# In multiples of the column's length. A kernel this wide is constant across the column.
_MAX_BOUNDED_WIDTH, _MAX_PERIODIC_WIDTH = 10.0, 1.0
# Binning costs grow with the number of periods that the kernel spans, and for a large sample the
# estimate is nearly uniform at this width.
_MAX_BINNED_PERIODIC_WIDTH = 0.25


def select_continuous_columns(estimator: KernelEstimator) -> KernelEstimator:
    return (
        estimator.select_columns(estimator.continuous_columns)
        if estimator.domain.get_columns(CategoricalAxis)
        else estimator
    )


def interleave_columns(
    estimator: KernelEstimator, continuous: AnyArray, discrete: AnyArray
) -> AnyArray:
    """Merge the entries of continuous and categorical columns along the last axis, in order."""
    categorical_columns = estimator.domain.get_columns(CategoricalAxis)
    if not categorical_columns:
        return continuous
    xp = np if is_on_host(continuous, discrete) else jnp
    discrete = xp.broadcast_to(
        xp.asarray(discrete), (*continuous.shape[:-1], len(categorical_columns))
    )
    joined = xp.concatenate([xp.asarray(continuous), discrete.astype(continuous.dtype)], axis=-1)
    return joined[..., np.argsort(estimator.continuous_columns + categorical_columns)]


def compute_pearson_smoothings(estimator: KernelEstimator) -> AnyArray:
    """Compute Pearson's rule for each categorical column from its marginal counts."""
    dataset, smoothings = estimator.dataset, []
    xp = np if is_on_host(dataset) else jnp
    weights, positions = xp.exp(dataset.get_log_weights()), dataset.points.get_positions()
    for k, axis in enumerate(estimator.domain.axes):
        if isinstance(axis, CategoricalAxis):
            codes = xp.round(xp.where(weights > 0, positions[:, k], 0)).astype(np.int32)
            counts = sum_by_group(codes, weights, axis.size) / (weights**2).sum()
            if dataset.has_groups:
                whitened = (codes.astype(weights.dtype) / CATEGORY_WIDTH)[None]
                counts = counts / estimate_design_effect(whitened, weights, dataset.get_groups())
            counts = to_device(counts)
            smoothings.append(compute_pearson_smoothing(Categorical(counts, counts[0], None)))
    return xp.stack(smoothings)


def adapt_space_to_domain(
    estimator: KernelEstimator, space: SearchSpace | None, is_binned: bool
) -> SearchSpace:
    """Extend `space`, for the continuous columns or None, to all columns, and cap its widths."""
    axes = estimator.domain.axes
    if categorical_axes := [axis for axis in axes if isinstance(axis, CategoricalAxis)]:
        space = _add_categorical_columns(estimator, space, categorical_axes)
    assert space is not None
    if not axes:
        return space
    width_limits = []
    for axis in axes:
        low, high = axis.get_limits()
        multiple = _MAX_BINNED_PERIODIC_WIDTH if is_binned else _MAX_PERIODIC_WIDTH
        multiple = multiple if isinstance(axis, PeriodicAxis) else _MAX_BOUNDED_WIDTH
        width_limits.append(
            np.inf if low is None or high is None else multiple * (high.to_float() - low.to_float())
        )
    xp = get_namespace(space.upper_bounds, space.candidates, *width_limits)
    max_widths = xp.minimum(
        xp.array(width_limits) * estimator.kernel.canonical_factors,
        estimator.domain.get_max_widths(estimator.kernel),
    )
    upper_bounds = xp.minimum(space.upper_bounds, max_widths)
    return dataclasses.replace(
        space,
        candidates=xp.minimum(space.candidates, upper_bounds[None]),
        lower_bounds=xp.minimum(space.lower_bounds, upper_bounds),
        upper_bounds=upper_bounds,
    )


def _add_categorical_columns(
    estimator: KernelEstimator, space: SearchSpace | None, categorical_axes: list[CategoricalAxis]
) -> SearchSpace:
    full_smoothing = np.array(
        [1 if axis.ordered else 1 - 1 / max(axis.size, 2) for axis in categorical_axes], float
    )
    initial_smoothing: AnyArray = _INITIAL_SMOOTHING * full_smoothing
    if space is None:
        space = SearchSpace(np.zeros((8, 0)), np.zeros(0), np.zeros(0), extent=np.zeros(0))
        initial_smoothing = np.geomspace(0.005, 0.8, 8)[:, None] * full_smoothing[None]

    def interleave(continuous: AnyArray, discrete: AnyArray) -> AnyArray:
        return None if continuous is None else interleave_columns(estimator, continuous, discrete)

    return SearchSpace(
        interleave(space.candidates, initial_smoothing),
        interleave(
            space.lower_bounds, _MIN_SMOOTHING / estimator.dataset.points.size * full_smoothing
        ),
        interleave(space.upper_bounds, full_smoothing),
        space.starts_on_ties,
        interleave(space.extent, 0.0),
        interleave(space.coordinate_grid, initial_smoothing),
        interleave(np.zeros(len(space.lower_bounds), bool), True),
    )
