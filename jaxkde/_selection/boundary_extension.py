"""Extend a sample smoothly beyond its bounds, so that plug-ins see no discontinuity there."""

import dataclasses

import numpy as np

from jaxkde._core.axes.bounded import BoundedAxis
from jaxkde._core.backend import AnyArray, get_float_dtype, get_namespace, is_on_host
from jaxkde._core.boundary import append_ghost_points, extend_to_ghost_points, find_ghost_points
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.domain import Domain
from jaxkde._core.numerics import log_sum_exp, safe_log

# Ghost weights taper to zero over this many robust deviations, at most the column's length.
_TAPER_DEVIATIONS = 4.0
_MAX_COPIES = 9


def needs_extension(domain: Domain) -> bool:
    """Return whether `domain` has boundaries, and few enough columns to extend the sample.

    In more columns no selector resolves a boundary, and corners would multiply the row count.
    """
    copy_count = domain.count_copies()
    return 1 < copy_count <= _MAX_COPIES and len(domain.axes) <= 3


def extend_with_taper(
    dataset: WeightedDataset, domain: Domain, deviations: AnyArray
) -> tuple[WeightedDataset, AnyArray]:
    """Append tapered ghost points. Also return the ratio of the new total weight to the old.

    The log-density gradient at a bound is applied to the ghost weights, not their positions, so
    that the ghost points of rounded data stay on the rounding grid.
    """
    reflecting_axes, taper_lengths = list(domain.axes), []
    for k, axis in enumerate(domain.axes):
        if isinstance(axis, BoundedAxis):
            zero_gradient: AnyArray = np.zeros(1, get_float_dtype())
            reflecting_axes[k] = dataclasses.replace(
                axis, log_density_gradients=(zero_gradient,) * len(axis.log_density_gradients)
            )
        low, high = axis.get_limits()
        length = np.inf if low is None or high is None else high.to_float() - low.to_float()
        taper_lengths.append(
            get_namespace(deviations, length).minimum(_TAPER_DEVIATIONS * deviations[k], length)
        )
    cutoff_radii = np.array(taper_lengths) if is_on_host(dataset, domain, taper_lengths) else None
    ghost_points = find_ghost_points(dataset, Domain(tuple(reflecting_axes)), cutoff_radii)
    extended = append_ghost_points(dataset, ghost_points)

    log_weights, offsets = extended.get_log_weights(), extended.points.get_offsets()
    log_weights += dataset.get_max_log_weight() - extended.get_max_log_weight()
    xp = get_namespace(log_weights, offsets, *taper_lengths)
    for axis, offset, taper_length in zip(domain.axes, offsets, taper_lengths, strict=True):
        for boundary_index, (boundary, inward) in enumerate(axis.get_boundaries()):
            outside_distance = xp.where(
                log_weights == -np.inf, 0, xp.maximum(inward * (boundary.to_float() - offset), 0)
            )
            log_weights = log_weights + 3 * safe_log(
                1 - xp.minimum(outside_distance / taper_length, 1) ** 2
            )
            if isinstance(axis, BoundedAxis):
                gradient = axis.log_density_gradients[boundary_index]
                gradient = (
                    gradient
                    if len(gradient) == 1
                    else extend_to_ghost_points(gradient, dataset, ghost_points)
                )
                log_weights -= 2 * xp.tanh(xp.asarray(gradient) * outside_distance)
    log_total = log_sum_exp(log_weights)
    if dataset.has_groups:
        groups = extend_to_ghost_points(dataset.get_groups(), dataset, ghost_points)
        extended = extended.with_groups(groups)
    return extended.with_log_weights(log_weights - log_total), xp.exp(log_total)
