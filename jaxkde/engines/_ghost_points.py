"""Sums on bounded or periodic columns, as unbounded sums over the sources and ghost points."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._core.axes.periodic import PeriodicAxis
from jaxkde._core.axes.unbounded import SplitCoordinate, divide_scaled
from jaxkde._core.backend import AnyArray
from jaxkde._core.boundary import extend_to_ghost_points, find_ghost_points
from jaxkde.engines._base import KernelSum, Sum

# Maximum number of periodic copies of the dataset.
_MAX_COPIES = 30
# The log of the omitted ghost points' contribution must be this far below the log sum.
_LOG_MARGIN = 11.0
# Above this fraction of a sum, subtracting a row's own ghost points causes cancellation.
_MAX_SELF_FRACTION = 0.1


def compute_ghost_radii(problem: Sum) -> np.ndarray | None:
    """Return each column's ghost point radius, or None if it spans too many periods."""
    radii = np.asarray(problem.bandwidth.factor) * [
        k.cutoff_radius for k in problem.kernel.column_kernels
    ]
    copy_count = math.prod(
        1 + 2 * radius / axis.period.to_float()
        for radius, axis in zip(radii, problem.domain.axes, strict=True)
        if isinstance(axis, PeriodicAxis)
    )
    return radii if copy_count <= _MAX_COPIES else None


def sum_with_ghost_points(
    problem: Sum,
    sum_unbounded: Callable[[Sum], tuple[KernelSum, AnyArray]],
    radii: np.ndarray | None,
) -> tuple[KernelSum, Array]:
    """Compute `problem` by calling `sum_unbounded` on the sources and their ghost points.

    With `radii` of shape (d,), the ghost points within that distance of a boundary are selected
    on the host. With None, there is one per row and boundary, which works under tracing.
    Both functions return sums, and the mask of the queries whose sums are still to be computed.
    """
    dataset = problem.dataset
    ghost_points = find_ghost_points(dataset, problem.domain, radii)
    unbounded_problem, source_indices = problem.with_ghost_points(ghost_points), None
    if problem.queries is None:
        source_indices = extend_to_ghost_points(
            np.arange(dataset.points.size, dtype=np.int32), dataset, ghost_points
        )
    first_ghost_index = dataset.points.size if radii is None else dataset.points.get_length()
    sums, pending_mask = sum_unbounded(unbounded_problem)
    return _correct_sums(
        problem, unbounded_problem, sums, pending_mask, source_indices, first_ghost_index, radii
    )


@jax.jit
def _correct_sums(
    problem: Sum,
    unbounded_problem: Sum,
    sums: KernelSum,
    pending_mask: Array,
    source_indices: Array | None,
    first_ghost_index: Array,
    radii: Array | None,
) -> tuple[KernelSum, Array]:
    """Rescale the sums, and subtract each row's own ghost points from a leave-one-out sum.

    Also returns the mask of the sums to recompute exactly, because omitted ghost points could
    contribute or the subtraction cancels.
    """
    sums = jax.tree.map(lambda part: part[: problem.targets.size], sums)
    log_shift = (
        sums.log_shift
        + problem.dataset.get_max_log_weight()
        - unbounded_problem.dataset.get_max_log_weight()
    )
    log_peak = -problem.kernel.log_area - problem.bandwidth.log_volume()
    total, exceeds_tolerance = sums.total, pending_mask[: len(log_shift)]
    if source_indices is not None:
        self_terms = _sum_self_ghost_profiles(
            problem, unbounded_problem, source_indices, first_ghost_index
        )
        log_self_scale = problem.dataset.get_log_weights() + log_peak - log_shift
        self_terms *= jnp.exp(jnp.minimum(log_self_scale, 60))
        exceeds_tolerance |= (self_terms > _MAX_SELF_FRACTION * total[:, 0]) | (log_self_scale > 60)
        values = [1, *([] if problem.values is None else problem.values)]
        total -= jnp.stack(
            [self_terms * (0 if monomial else values[row]) for monomial, row in problem.terms],
            axis=1,
        )
    sums = dataclasses.replace(sums, log_shift=log_shift, total=total)
    if not (problem.is_tolerance_relative_to_peak and radii is not None):
        log_sums = sums.log[:, 0]
        reference = jnp.nanmax(log_sums) if problem.is_tolerance_relative_to_peak else log_sums
        log_omitted = _bound_omitted_log_profile(problem, radii) + log_peak
        exceeds_tolerance |= log_omitted + _LOG_MARGIN > reference
    return sums, exceeds_tolerance & (problem.targets.get_valid_mask())


def _sum_self_ghost_profiles(
    problem: Sum, unbounded_problem: Sum, source_indices: Array, first_ghost_index: Array
) -> Array:
    """Sum the kernel profile between each row and its own ghost points."""
    points, index = unbounded_problem.dataset.points, jnp.arange(len(source_indices))
    is_ghost = (index >= first_ghost_index) & (index < points.get_length())
    originals = points.take(source_indices)
    differences = SplitCoordinate(points.high, points.low).subtract(
        SplitCoordinate(originals.high, originals.low)
    )
    differences = jnp.where(is_ghost[None] & jnp.isfinite(differences), differences, 0)
    profiles = problem.kernel.profile(
        list(divide_scaled(differences, problem.bandwidth.factor[:, None]))
    )
    return jax.ops.segment_sum(
        jnp.where(is_ghost, profiles, 0), source_indices, problem.dataset.points.size
    )


def _bound_omitted_log_profile(problem: Sum, radii: Array | None) -> Array:
    """Bound the log profile of any omitted ghost point, at each query inside the domain."""
    targets = problem.get_aligned_targets()[0]
    coordinates = problem.domain.get_coordinates(targets, True, is_source=False)
    max_log_profile, inside = jnp.full(targets.size, -jnp.inf), jnp.ones(targets.size, bool)
    for k, (axis, coordinate) in enumerate(zip(problem.domain.axes, coordinates, strict=True)):
        if radii is None and not isinstance(axis, PeriodicAxis):
            continue
        radius, h = axis.period.high if radii is None else radii[k], problem.bandwidth.factor[k]  # type: ignore[attr-defined]
        for boundary, inward_sign in axis.get_boundaries():
            distance = inward_sign * coordinate.subtract(boundary)
            inside &= distance > -h
            log_profile = problem.kernel.column_kernels[k].log_profile(
                divide_scaled(distance + radius, h) ** 2
            )
            max_log_profile = jnp.maximum(max_log_profile, log_profile)
    return jnp.where(inside, max_log_profile, -jnp.inf)
