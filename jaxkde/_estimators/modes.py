"""The local maxima of a density estimate."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkde._core import control_flow
from jaxkde._core.axes.bounded import BoundedAxis
from jaxkde._core.backend import AnyArray, get_namespace, is_on_host, is_traced, to_device
from jaxkde._core.cell_groups import KEY_STRIDES
from jaxkde._core.numerics import log_sum_exp, matmul, stop_gradient
from jaxkde._core.points import Points
from jaxkde._core.polynomials import PolynomialBasis
from jaxkde._core.subsampling import select_row_indices
from jaxkde._core.ties import merge_repeated_rows
from jaxkde._estimators.cell_representatives import (
    compute_log_kernel_peak,
    merge_rows_by_cell,
    read_size,
)
from jaxkde._estimators.density import DensityEstimator
from jaxkde._estimators.derivatives import require_smooth
from jaxkde._inputs.dataframes import decode_output
from jaxkde.engines import Exact, KernelSum, Sum

# A search has at least this many starting points, or as many as give this many pairs with the rows.
_MIN_STARTS, _START_PAIRS = 256, 2**21
# With fewer starting points per mode than this, other modes have probably been missed.
_STARTS_PER_MODE = 16
# An outlier's maximum is lower than this fraction of the highest, and than this many rows' peak.
_OUTLIER_HEIGHT, _OUTLIER_ROWS = 0.01, 10
# A bound on log f̂ at a mode minus log f̂ at the highest cell mean beside it.
_MAX_LOG_ASCENT = 0.5
_DUPLICATE_BATCH_SIZE = 2048
_MAX_STEPS = 200
# Each of the d² / 2 moments is compiled separately, which soon costs more than the iteration.
_MAX_MOMENT_COLUMNS = 12
# Above this row count, most iterations run on a merged dataset with one row per cell.
_MAX_UNMERGED_ROWS = 2**15
# In standard deviations of the kernel, in which the curvature of log f̂ is at most about 1.
_MAX_STEP_SIZE, _MIN_CURVATURE, _DUPLICATE_DISTANCE = 0.5, 1e-4, 0.02
_TOLERANCE = {"float32": 1e-3, "float64": 1e-7}


def find_modes(estimator: DensityEstimator, size: int | None, include_outliers: bool) -> Any:
    """Compute `KDE.modes`, by Newton's method on log f̂ from several starting points."""
    estimator.require_continuous("modes")
    require_smooth(estimator, 1, "modes")
    estimator = estimator.normalize_widths()
    size, row_count = read_size(size, is_traced(estimator)), estimator.dataset.points.size
    log_floor = to_device(-np.inf if include_outliers else _compute_log_outlier_peak(estimator))
    start_count = max(_MIN_STARTS, _START_PAIRS // row_count, _STARTS_PER_MODE * (size or 0))
    use_cells = (
        not is_traced(estimator)
        and row_count > _MIN_STARTS
        and estimator.schema.column_count <= len(KEY_STRIDES)
    )
    while True:
        starts = (
            _select_cell_starts(estimator, log_floor, None if size is None else start_count)
            if use_cells
            else _select_row_starts(estimator, start_count)
        )
        coarse, fine, count = _find_distinct_modes(
            estimator.strip_static_metadata(), starts, log_floor
        )
        if use_cells or size or start_count >= min(row_count, _STARTS_PER_MODE * int(count)):
            break
        start_count *= 4
    size = int(count) if size is None else size
    padding = ((0, max(size - len(fine), 0)), (0, 0))
    coarse, fine = (
        jnp.pad(part, padding, constant_values=np.nan)[:size] for part in (coarse, fine)
    )
    return decode_output(estimator.to_output_positions(coarse, fine), estimator.schema)


def _compute_log_outlier_peak(estimator: DensityEstimator) -> AnyArray:
    """Compute the log of the peak of `_OUTLIER_ROWS` coincident rows of average weight."""
    log_weights = merge_repeated_rows(estimator.dataset)[0].get_log_weights()
    log_peak = compute_log_kernel_peak(estimator)
    return stop_gradient(math.log(_OUTLIER_ROWS) + log_sum_exp(2 * log_weights) + log_peak)


def _compute_log_min_height(log_densities: AnyArray, log_floor: AnyArray) -> AnyArray:
    """Compute the log density below which a maximum belongs to outliers."""
    xp = get_namespace(log_densities, log_floor)
    return xp.minimum(log_densities.max() + math.log(_OUTLIER_HEIGHT), log_floor)


def _select_row_starts(estimator: DensityEstimator, count: int) -> Points:
    """Select every row, or if there are more than `count`, a weighted choice of that many."""
    points, is_traced_input = estimator.dataset.points, is_traced(estimator)
    xp = jnp if is_traced_input else np
    log_weights = xp.asarray(stop_gradient(estimator.dataset.get_log_weights()))
    if count >= points.size:
        rows = xp.where(log_weights == -np.inf, log_weights.argmax(), xp.arange(points.size))
    else:
        columns = xp.where(
            log_weights[None] == -np.inf, 0, xp.asarray(points.fetch_if_split().get_offsets())
        )
        rows = select_row_indices(stop_gradient(columns), xp.exp(log_weights), count)
    return points.take(rows) if is_traced_input else points.select_rows(rows)


def _select_cell_starts(
    estimator: DensityEstimator, log_floor: Array, max_count: int | None
) -> Points:
    """Select the cell means with no higher density in an adjacent cell, highest first."""
    d = estimator.schema.column_count
    merged, keys = merge_rows_by_cell(estimator, 0.25 if d == 1 else 0.5)
    log_densities = np.asarray(estimator.compute_padded_logpdf(merged.dataset.points))[: len(keys)]
    log_min_height = _compute_log_min_height(log_densities, np.asarray(log_floor))
    is_peak = log_densities >= log_min_height - _MAX_LOG_ASCENT
    for move in np.array(list(itertools.product((-1, 0, 1), repeat=d))) @ KEY_STRIDES[:d]:
        neighbour = np.minimum(np.searchsorted(keys, keys + move), len(keys) - 1)
        is_peak &= (keys[neighbour] != keys + move) | (log_densities[neighbour] <= log_densities)
    rows = np.flatnonzero(is_peak)[np.argsort(-log_densities[is_peak])[:max_count]]
    starts = merged.dataset.points.select_rows(rows)
    if estimator.row_count <= max(_MAX_UNMERGED_ROWS, 3 * len(keys)) or not is_on_host(estimator):
        return starts
    coarse, fine, count = jax.device_get(
        _find_distinct_modes(merged.strip_static_metadata(), starts, to_device(-np.inf))
    )
    offsets = np.add(coarse, fine, dtype=np.float64)[:count].T
    return starts.with_offsets(offsets) if count else starts


@jax.jit
def _find_distinct_modes(
    estimator: DensityEstimator, starts: Points, log_floor: Array
) -> tuple[Array, Array, Array]:
    """Maximize log f̂ from each of m `starts`, and remove duplicates and the maxima of outliers.

    Returns:
        The `high` and `low` offsets of the modes, each of shape (m, d), in order of decreasing
        density and padded with NaN; and the number of modes.
    """
    deviations = np.sqrt([kernel.variance for kernel in estimator.kernel.column_kernels])
    starts, scale = lax.stop_gradient((starts, estimator.bandwidth.scale * deviations[None]))
    low, high = lax.stop_gradient(_compute_step_bounds(estimator, starts, scale))
    is_plain = (
        estimator.kernel.is_gaussian and estimator.log_widths is None and not estimator.domain.axes
    )
    has_moments = is_plain and estimator.schema.column_count <= _MAX_MOMENT_COLUMNS

    def make_objective(
        estimator: DensityEstimator,
    ) -> Callable[[Array, Array], tuple[Array, Array, Array]]:
        def make_sum(z: Array) -> Sum:
            return estimator.make_sum(starts.add_to_low_part(matmul(scale, z.T)))

        def evaluate(z: Array, active_mask: Array) -> tuple[Array, Array, Array]:
            """Return log f̂, and its gradient and negated Hessian along unconstrained axes."""
            if has_moments:
                log_densities, gradient, hessian = _differentiate_by_moments(
                    make_sum(z), active_mask
                )
            else:
                log_densities, gradient, hessian = _differentiate_twice(
                    lambda z: estimator.engine(make_sum(z)).log[:, 0], z
                )
            eye = jnp.eye(z.shape[1], dtype=z.dtype)
            free = ~(((z <= low) & (gradient < 0)) | ((z >= high) & (gradient > 0)))
            curvature = jnp.where(free[:, :, None] & free[:, None], -hessian, eye[None])
            return log_densities, jnp.where(free, gradient, 0), curvature

        return evaluate

    valid_mask = starts.get_valid_mask()
    z, log_densities, is_mode = _maximize_newton(
        make_objective(lax.stop_gradient(estimator)), low, high, valid_mask
    )
    is_mode &= log_densities >= _compute_log_min_height(log_densities, log_floor)
    z = _attach_implicit_gradient(make_objective(estimator), z, is_mode)

    order = jnp.argsort(jnp.where(is_mode, -log_densities, jnp.inf))
    sorted_parts = jax.tree.map(
        lambda part: part[:, order], (starts.high, starts.add_to_low_part(matmul(scale, z.T)).low)
    )
    is_mode = is_mode[order] & ~_flag_duplicates(
        estimator,
        dataclasses.replace(starts, high=sorted_parts[0], low=sorted_parts[1]),
        deviations,
    )
    order = jnp.argsort(~is_mode, stable=True)
    coarse, fine = (jnp.where(is_mode[:, None], part.T, jnp.nan)[order] for part in sorted_parts)
    return coarse, fine, is_mode.sum()


def _differentiate_by_moments(problem: Sum, active_mask: Array) -> tuple[Array, Array, Array]:
    """Compute a Gaussian log f̂, its gradient -E u and its Hessian Cov u - I, in one pass."""
    targets = problem.targets.high.T
    basis = PolynomialBasis(tuple(range(targets.shape[1])), 1)
    problem = dataclasses.replace(problem, basis=basis, centres=jnp.zeros_like(targets))
    zeros = jnp.zeros((len(targets), len(problem.terms)), targets.dtype)
    sums = Exact().recompute(problem, KernelSum(zeros[:, 0], zeros), active_mask)
    gram = jnp.moveaxis(jnp.array(basis.make_gram_matrix(list(sums.total.T))), -1, 0)
    gram /= jnp.where(gram[:, :1, :1] == 0, 1, gram[:, :1, :1])
    mean, eye = gram[:, 0, 1:], jnp.eye(targets.shape[1], dtype=gram.dtype)
    return sums.log[:, 0], -mean, gram[:, 1:, 1:] - mean[:, :, None] * mean[:, None] - eye[None]


def _differentiate_twice(
    function: Callable[[Array], Array], z: Array
) -> tuple[Array, Array, Array]:
    """Compute the value, gradient and Hessian of `function`, which maps each row of `z`."""
    eye = jnp.eye(z.shape[1], dtype=z.dtype)

    def differentiate_along(pair: Array) -> tuple[Array, Array, Array]:
        direction = jnp.broadcast_to(eye[pair].mean(axis=0), z.shape)
        (value, gradient), (_, second_derivative) = jax.jvp(
            lambda z: jax.jvp(function, (z,), (direction,)), (z,), (direction,)
        )
        return value, gradient, second_derivative

    # One direction at a time is several times as fast as `jax.hessian`, and stores one tile.
    pairs, pair_index = np.stack(np.triu_indices(len(eye)), axis=1), np.zeros(eye.shape, int)
    pair_index[pairs[:, 0], pairs[:, 1]] = pair_index[pairs[:, 1], pairs[:, 0]] = range(len(pairs))
    values, gradients, second_derivatives = lax.map(differentiate_along, pairs)
    diagonal = second_derivatives[np.diag(pair_index)].T
    hessian = (
        2 * second_derivatives.T[:, pair_index] - (diagonal[:, :, None] + diagonal[:, None]) / 2
    )
    return values[0], gradients[np.diag(pair_index)].T, hessian


def _compute_step_bounds(
    estimator: DensityEstimator, starts: Points, scale: Array
) -> tuple[Array, Array]:
    """Compute the lower and upper bounds of each start's displacement, in units of `scale`."""
    ends = {
        direction: jnp.full(starts.high.T.shape, -direction * jnp.inf, scale.dtype)
        for direction in (1, -1)
    }
    for k, coordinate in enumerate(estimator.domain.get_coordinates(starts, True, is_source=False)):
        if isinstance(axis := estimator.domain.get_axis(k), BoundedAxis):
            for edge, inward in axis.get_boundaries():
                ends[inward] = ends[inward].at[:, k].set(edge.subtract(coordinate) / scale[k, k])
    return ends[1], ends[-1]


def _maximize_newton(
    evaluate: Any, low: Array, high: Array, valid_mask: Array
) -> tuple[Array, Array, Array]:
    """Run Newton's method with absolute eigenvalues, halving each step that is rejected.

    Returns:
        The (m, d) displacements, their log densities, and whether each converged to a maximum.
    """
    tolerance = _TOLERANCE[low.dtype.name]

    def step(state: Any) -> Any:
        best, best_log_densities, is_peak, trial, converged, steps = state
        log_densities, gradient, curvature = evaluate(trial, ~converged)
        values, vectors = jnp.linalg.eigh(jnp.nan_to_num(curvature))
        move = (vectors * gradient[:, :, None]).sum(axis=1) / jnp.maximum(
            abs(values), _MIN_CURVATURE
        )
        move = (vectors * move[:, None]).sum(axis=2)
        move *= _MAX_STEP_SIZE / jnp.maximum(abs(move).max(axis=1, keepdims=True), _MAX_STEP_SIZE)
        is_accepted = ~converged & (
            log_densities
            >= best_log_densities
            - 8 * jnp.finfo(log_densities.dtype).eps * (1 + abs(log_densities))
        )
        best = jnp.where(is_accepted[:, None], trial, best)
        trial = jnp.where(
            is_accepted[:, None], jnp.clip(trial + move, low, high), (trial + best) / 2
        )
        is_peak = jnp.where(is_accepted, values[:, 0] > 0, is_peak)
        converged |= ~(abs(trial - best).max(axis=1) > tolerance)
        return (
            best,
            jnp.where(is_accepted, log_densities, best_log_densities),
            is_peak,
            trial,
            converged,
            steps + 1,
        )

    zero, initial_log_densities = jnp.zeros_like(low), jnp.full(len(low), -jnp.inf, low.dtype)
    initial_state = (
        zero,
        initial_log_densities,
        jnp.zeros_like(valid_mask),
        zero,
        ~valid_mask,
        jnp.int32(0),
    )
    best, log_densities, is_peak, _, converged, _ = control_flow.while_loop(
        lambda state: ~state[4].all() & (state[5] < _MAX_STEPS), step, initial_state
    )
    return best, log_densities, is_peak & converged & jnp.isfinite(log_densities)


def _attach_implicit_gradient(evaluate: Any, z: Array, is_mode: Array) -> Array:
    """Take two more Newton steps, which refine each mode and make it differentiable."""

    def refine(z: Array, _: None) -> tuple[Array, None]:
        _, gradient, curvature = evaluate(z, is_mode)
        curvature = jnp.where(
            is_mode[:, None, None], curvature, jnp.eye(z.shape[1], dtype=z.dtype)[None]
        )
        move = jnp.linalg.solve(curvature, jnp.where(is_mode[:, None], gradient, 0)[..., None])[
            ..., 0
        ]
        return z + jnp.where(
            abs(move).max(axis=1, keepdims=True) < _DUPLICATE_DISTANCE, move, 0
        ), None

    return control_flow.scan(refine, z, length=2)[0]


def _flag_duplicates(estimator: DensityEstimator, points: Points, deviations: np.ndarray) -> Array:
    """Flag each point within `_DUPLICATE_DISTANCE` of an earlier one."""
    coordinates = estimator.domain.get_coordinates(points, True, is_source=False)
    pairwise_kernel = dataclasses.replace(estimator.pairwise_kernel, log_widths=None)
    indices = jnp.arange(points.size)

    def flag_point(index: Array) -> Array:
        point = jax.tree.map(lambda part: part[index], coordinates)
        offsets = jnp.stack(pairwise_kernel.compute_offsets(point, coordinates))
        distances = (abs(offsets) / deviations[:, None]).max(axis=0)
        return ((distances < _DUPLICATE_DISTANCE) & (indices < index)).any()

    return lax.map(flag_point, indices, batch_size=_DUPLICATE_BATCH_SIZE)
