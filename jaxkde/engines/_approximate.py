"""The sub-quadratic sum, as one traceable program: grids for dense queries, a tree for the rest."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkde._core import control_flow
from jaxkde._core.backend import is_traced, pad_last_axis
from jaxkde._core.compilation import jit_with_cpu_options
from jaxkde._core.numerics import reduce_all_over_batch
from jaxkde.engines._base import KernelSum, Sum
from jaxkde.engines._convolution import get_binning_config
from jaxkde.engines._exact import Exact
from jaxkde.engines._ghost_points import sum_with_ghost_points
from jaxkde.engines._grid_sum import TREE_PAIR_COST, GridLayout, sum_on_grids
from jaxkde.engines._grouped_sum import sum_between_groups, supports_grids
from jaxkde.engines._preconditioning import may_need_preconditioning, precondition
from jaxkde.engines._tree_sum import is_tree_faster, sum_with_tree, supports_tree

# With fewer queries or sources than this, exact sums are faster than building a tree.
_MIN_TREE_POINTS = 2048
# In three columns the default Gaussian spacing needs too many nodes. The error bound still applies.
_MIN_GAUSSIAN_SPACING_3D = 1 / 2.2


def can_approximate(problem: Sum) -> bool:
    """Return whether a grid or a tree applies to `problem`."""
    return supports_grids(problem) or _can_use_tree(problem)


def sum_approximately(problem: Sum, shape: tuple[int, ...] | None) -> KernelSum:
    """Compute `problem` within the tolerance, on grids of `shape` if it is a convolution."""
    if shape is not None and supports_grids(problem):
        return _sum_accurately(functools.partial(_sum_on_grids_and_tree, shape), problem)
    if not _can_use_tree(problem):
        return Exact()(problem)
    sum_on_tree = functools.partial(_sum_accurately, _sum_on_tree)
    return _run_selected_branch(
        is_tree_faster(lax.stop_gradient(problem)), sum_on_tree, Exact(), problem
    )


def _sum_accurately(function: Callable[[Sum], KernelSum], problem: Sum) -> KernelSum:
    if not may_need_preconditioning(problem):
        return function(problem)
    problem, log_determinant = jax.jit(precondition)(problem)
    sums = function(problem)
    return dataclasses.replace(sums, log_shift=sums.log_shift + log_determinant)


@jit_with_cpu_options
def _sum_on_grids_and_tree(shape: tuple[int, ...], problem: Sum) -> KernelSum:
    config = get_binning_config(problem.kernel, problem.is_tolerance_relative_to_peak, wide=True)
    if len(shape) == 3 and problem.kernel.is_gaussian:
        config = dataclasses.replace(config, spacing=max(config.spacing, _MIN_GAUSSIAN_SPACING_3D))
    layout = GridLayout(shape, config)
    if problem.labels is None:
        sums, pending_mask = _sum_in_domain(layout, problem, problem.targets.get_valid_mask())
    else:
        sums, pending_mask = sum_between_groups(
            functools.partial(_sum_in_domain, layout),
            layout.estimate_cost(problem) / TREE_PAIR_COST,
            problem,
        )
    if not _can_use_tree(problem):
        return Exact().recompute(problem, sums, pending_mask)
    if problem.basis is not None:
        sums = dataclasses.replace(sums, centres=jnp.zeros_like(problem.targets.high.T))

    def complete(sums: KernelSum) -> KernelSum:
        return sum_with_tree(problem, pending_mask).where(pending_mask, sums)

    return _run_selected_branch(~pending_mask.any(), lambda sums: sums, complete, sums)


def _sum_in_domain(layout: GridLayout, problem: Sum, query_mask: Array) -> tuple[KernelSum, Array]:
    """Like `sum_on_grids`, with ghost points for bounded and periodic columns."""

    def sum_unbounded(unbounded: Sum) -> tuple[KernelSum, Array]:
        padded_mask = pad_last_axis(query_mask, unbounded.targets.size, False)
        return sum_on_grids(layout, unbounded, padded_mask)

    if problem.domain.axes:
        return sum_with_ghost_points(problem, sum_unbounded, None)
    return sum_unbounded(problem)


def _sum_on_tree(problem: Sum) -> KernelSum:
    return sum_with_tree(problem, problem.targets.get_valid_mask())


def _can_use_tree(problem: Sum) -> bool:
    size = min(problem.targets.size, problem.dataset.points.size)
    return size >= _MIN_TREE_POINTS and supports_tree(problem)


def _run_selected_branch[T](
    condition: Array,
    if_true: Callable[[T], KernelSum],
    if_false: Callable[[T], KernelSum],
    operand: T,
) -> KernelSum:
    """Like `lax.cond`, but compile only one branch if concrete, and run only one under `vmap`."""
    if not is_traced(condition):
        return (if_true if jax.device_get(condition) else if_false)(operand)
    return control_flow.cond(reduce_all_over_batch(condition), if_true, if_false, operand)
