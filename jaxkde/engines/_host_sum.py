"""The approximate sum of concrete host data, on float64 grids that are sized to the data."""

import dataclasses

import jax
import numpy as np
from jax import Array

from jaxkde._core.backend import device_put, pad_last_axis
from jaxkde._core.compilation import jit_with_cpu_options, use_eager_float64
from jaxkde._core.multivariate_kernels import MultivariateKernel
from jaxkde._core.polynomials import PolynomialBasis
from jaxkde.engines._base import KernelSum, Sum
from jaxkde.engines._convolution import TOLERANCE, convolve, get_binning_config
from jaxkde.engines._exact import Exact
from jaxkde.engines._grid_planner import GridPlanner
from jaxkde.engines._grid_sum import MAX_GRID_COUNT
from jaxkde.engines._pair_list import PairList

_convolve = jit_with_cpu_options(convolve)


@jit_with_cpu_options
def _sum_pairs(
    static_arguments: tuple[MultivariateKernel, PolynomialBasis | None],
    pairs: PairList,
    whitening: Array,
) -> KernelSum:
    return pairs.sum(static_arguments[0], whitening, static_arguments[1])


def sum_binned_on_host(problem: Sum) -> KernelSum:
    """Sum on grids where they are cheaper and within tolerance, and directly elsewhere."""
    planner = GridPlanner(problem)
    high = np.asarray(planner.targets.high)
    log_shift = np.where(np.isnan(high).any(axis=0), np.nan, problem.compute_log_scale()).astype(
        high.dtype
    )
    total = np.zeros((high.shape[1], len(problem.terms)), high.dtype)
    pending_indices, peak = (
        np.flatnonzero(np.isfinite(high[:, : int(planner.targets.get_length())]).all(axis=0)),
        0.0,
    )

    configs = [get_binning_config(problem.kernel)]
    if problem.is_tolerance_relative_to_peak and len(pending_indices):
        is_wide = not planner.fits_small_grid(
            get_binning_config(problem.kernel, coarse=True), pending_indices
        )
        configs.insert(0, get_binning_config(problem.kernel, coarse=True, wide=is_wide))
    for config in dict.fromkeys(configs):
        rejected_indices: list[np.ndarray] = []
        for _ in range(MAX_GRID_COUNT):
            if not len(pending_indices) or (rejected_indices and len(pending_indices) < 64):
                break
            grid = planner.choose_grid(config, pending_indices)
            if grid is None:
                break
            with use_eager_float64():
                estimate = _convolve(config, problem, grid, planner.whitening)
            sums, error = (
                np.asarray(estimate.total)[pending_indices],
                np.asarray(estimate.error)[pending_indices],
            )
            peak = max(peak, (sums[:, 0] - error).max())
            within_tolerance = error <= TOLERANCE * (
                peak if problem.is_tolerance_relative_to_peak else sums[:, 0]
            )
            valid_mask = within_tolerance & (sums[:, 0] > 0)
            total[pending_indices] = np.where(valid_mask[:, None], sums, 0)
            rejected_indices.append(pending_indices[~within_tolerance & (error != np.inf)])
            pending_indices = pending_indices[error == np.inf]
        pending_indices = np.concatenate([pending_indices, *rejected_indices])

    result = KernelSum(log_shift, total)  # type: ignore[arg-type]
    if len(pending_indices):
        exact = (_sum_with_tree if planner.prefers_tree(len(pending_indices)) else _sum_all_pairs)(
            planner, pending_indices
        )
        if exact.centres is not None:
            result = dataclasses.replace(result, centres=np.zeros(high.shape[::-1], high.dtype))  # type: ignore[arg-type]
        for destination, part in zip(*map(jax.tree.leaves, (result, exact)), strict=True):
            destination[pending_indices] = np.asarray(part)[: len(pending_indices)]
    return device_put(result)


def _sum_with_tree(planner: GridPlanner, rows: np.ndarray) -> KernelSum:
    """Sum at the queries with indices `rows`, over neighbour lists from the tree."""
    problem = planner.problem
    self_indices = planner.get_self_indices(rows) if problem.queries is None else None
    parts = []
    for pairs in planner.tree.find_pairs(
        problem.kernel, planner.whiten(planner.targets, rows), self_indices
    ):
        with use_eager_float64():
            sums = _sum_pairs(
                (problem.kernel, problem.basis), pairs.pad(), np.eye(len(planner.scale))
            )
        parts.append(
            jax.tree.map(lambda part, count=pairs.query_count: np.asarray(part)[:count], sums)
        )
    sums = jax.tree.map(lambda *batches: np.concatenate(batches), *parts)
    return dataclasses.replace(sums, log_shift=sums.log_shift + problem.compute_log_scale())


def _sum_all_pairs(planner: GridPlanner, rows: np.ndarray) -> KernelSum:
    """Sum at the queries with indices `rows`, over all sources."""
    problem, targets = planner.problem, planner.targets
    queries, labels = targets.select_rows(rows), None
    if problem.queries is None:
        labels = (
            pad_last_axis(rows.astype(np.int32), queries.size),
            np.arange(targets.size, dtype=np.int32),
        )
    return Exact()(dataclasses.replace(problem, queries=queries, labels=labels))  # type: ignore[arg-type]
