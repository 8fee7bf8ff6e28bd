"""A kernel sum on as many FFT grids as save time, each placed on the densest remaining queries."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxkde._core import control_flow
from jaxkde._core.compilation import jit_with_cpu_options, limit_vmap_batch
from jaxkde._core.dynamic_sum import Batch, loop_over_range, sum_batches
from jaxkde._core.numerics import matmul
from jaxkde.engines._base import KernelSum, Sum
from jaxkde.engines._binning import BinningGrid
from jaxkde.engines._convolution import TOLERANCE, BinningConfig, convolve
from jaxkde.engines._probes import select_probes

MAX_GRID_COUNT = 64
QUERY_PROBE_COUNT, _SOURCE_PROBE_COUNT = 256, 512
# Costs in nanoseconds on two x86 cores; only their ratios matter. They are per grid node, per
# stencil node of a point, per query in the tree, and per neighbour of such a query.
_NODE_COST, _STENCIL_COST, _TREE_QUERY_COST, TREE_PAIR_COST = 40, 2, 6000, 8
# The tree visits the sources within about this fraction of the kernel's cutoff radius.
_NEIGHBOUR_RADIUS = 0.8


@dataclasses.dataclass(frozen=True)
class GridLayout:
    """The static part of a grid sum."""

    shape: tuple[int, ...]
    config: BinningConfig

    @property
    def usable_cells(self) -> list[int]:
        """Cells per axis, without those that only complete a stencil."""
        return [size - 2 * (self.config.interpolation_order // 2 + 3) for size in self.shape]

    def estimate_cost(self, problem: Sum) -> float:
        """Estimate the time of one grid, in the unit of `TREE_PAIR_COST`."""
        stencil_size = self.config.binning_order ** len(self.shape)
        point_count = problem.dataset.points.size + problem.targets.size
        return float(
            _NODE_COST * math.prod(self.shape) + _STENCIL_COST * stencil_size * point_count
        )


class Placement(NamedTuple):
    """A grid's centre in the data's units, and its spacing per axis in bandwidths."""

    centre: Array
    spacing: Array


class _State(NamedTuple):
    total: Array
    # Per query: the index of the grid whose error is within the tolerance, or -1; and whether
    # no grid covers it.
    grid_indices: Array
    uncovered_mask: Array
    peak: Array
    grid_count: Array
    # The placements so far, and the next one.
    placements: Placement
    saves_time: Array


@jit_with_cpu_options
def sum_on_grids(layout: GridLayout, problem: Sum, query_mask: Array) -> tuple[KernelSum, Array]:
    """Sum at the queries in `query_mask`, on an unbounded domain.

    Also returns the mask of those whose error exceeds the tolerance on every grid; they get zero.
    """
    if problem.queries is not None:
        aligned = problem.queries.with_origin(problem.dataset.points.origin)
        problem = dataclasses.replace(problem, queries=aligned)
    run_grids = limit_vmap_batch(functools.partial(_run_grids, layout), 1)
    state = run_grids(lax.stop_gradient(problem), query_mask)
    used_indices = jnp.where(state.total[:, 0] > 0, state.grid_indices, -1)
    inputs = [((problem, *lax.stop_gradient((state.placements, used_indices))), None)]
    term = functools.partial(_sum_one_grid, layout)
    total = sum_batches(loop_over_range, state.grid_count, term, inputs, state.total, None)
    log_shift = jnp.broadcast_to(problem.compute_log_scale(), query_mask.shape)
    return KernelSum(log_shift, total), query_mask & (state.grid_indices < 0)


def make_grid(shape: tuple[int, ...], problem: Sum, placement: Placement) -> BinningGrid:
    """Make the grid whose axes are those of the bandwidth. It does not move with the bandwidth."""
    bandwidth, spacing = lax.stop_gradient(problem.bandwidth), placement.spacing
    basis, inverse = bandwidth.scale * spacing[None], bandwidth.inverse() / spacing[:, None]
    return BinningGrid(placement.centre, basis, inverse, shape)


def _convolve_at(layout: GridLayout, problem: Sum, placements: Placement, index: Array) -> Any:
    grid = make_grid(layout.shape, problem, Placement(*(part[index] for part in placements)))
    return convolve(layout.config, problem, grid, problem.bandwidth.inverse())


def _sum_one_grid(layout: GridLayout, batch: Batch, inputs: Any) -> Array:
    (index,), (problem, placements, grid_indices) = batch, inputs
    total = _convolve_at(layout, problem, placements, index).total
    return jnp.where((grid_indices == index)[:, None], total, 0)


def _run_grids(layout: GridLayout, problem: Sum, query_mask: Array) -> _State:
    dtype, dimension = problem.targets.high.dtype, len(layout.shape)

    def add_grid(state: _State) -> _State:
        index = state.grid_count
        total, error = _convolve_at(layout, problem, state.placements, index)
        mass, peak = total[:, 0], state.peak
        if problem.is_tolerance_relative_to_peak:
            peak = jnp.maximum(peak, jnp.where(state.uncovered_mask, mass - error, 0).max())
        reference = peak if problem.is_tolerance_relative_to_peak else mass
        within_tolerance = state.uncovered_mask & (error <= TOLERANCE * reference)
        return state._replace(
            total=jnp.where((within_tolerance & (mass > 0))[:, None], total, state.total),
            grid_indices=jnp.where(within_tolerance, index, state.grid_indices),
            uncovered_mask=state.uncovered_mask & (error == jnp.inf),
            peak=peak,
            grid_count=index + 1,
        )

    def try_grid(state: _State) -> _State:
        placement, saving = place_grid(layout, problem, state.uncovered_mask)
        index = state.grid_count
        state = state._replace(
            placements=Placement(
                *(
                    old.at[index].set(new)
                    for old, new in zip(state.placements, placement, strict=True)
                )
            ),
            saves_time=(saving > 0) | (index == 0),
        )
        return control_flow.cond(state.saves_time, add_grid, lambda state: state, state)

    def should_continue(state: _State) -> Array:
        return state.saves_time & state.uncovered_mask.any() & (state.grid_count < MAX_GRID_COUNT)

    empty = jnp.zeros((MAX_GRID_COUNT, dimension), dtype)
    first = _State(
        jnp.zeros((len(query_mask), len(problem.terms)), dtype),
        jnp.full(len(query_mask), -1, jnp.int32),
        query_mask & jnp.isfinite(problem.targets.high).all(axis=0),
        jnp.zeros((), dtype),
        jnp.int32(0),
        Placement(empty, empty),
        jnp.bool(True),
    )
    return control_flow.while_loop(should_continue, try_grid, first)


def place_grid(layout: GridLayout, problem: Sum, query_mask: Array) -> tuple[Placement, Array]:
    """Place a grid on the queries in `query_mask` that cost most in a tree; and return the saving.

    The choice rests on a few probes. It affects only the speed, since every query is checked.
    """
    config, targets, dataset = layout.config, problem.targets, problem.dataset
    whitening, radius = problem.bandwidth.inverse(), config.cutoff_radius
    source_mask = jnp.asarray(dataset.get_log_weights()) != -jnp.inf
    probe_indices, probe_counts = select_probes(query_mask, QUERY_PROBE_COUNT)
    source_indices, source_counts = select_probes(source_mask, _SOURCE_PROBE_COUNT)
    probes, sources = targets.high[:, probe_indices], dataset.points.high[:, source_indices]

    def compute_distances(others: Array) -> list[Any]:
        differences = [a[:, None] - b[None] for a, b in zip(probes, others, strict=True)]
        return [abs(sum(row[j] * d for j, d in enumerate(differences))) for row in whitening]

    distances = functools.reduce(jnp.maximum, compute_distances(sources))
    is_neighbour = (distances > 0) & (distances < _NEIGHBOUR_RADIUS * radius)
    neighbour_counts = (
        jnp.where(is_neighbour, source_counts[None], 0).sum(axis=1).astype(distances.dtype)
    )
    costs = probe_counts.astype(distances.dtype) * (
        _TREE_QUERY_COST + TREE_PAIR_COST * neighbour_counts
    )
    usable_cells = jnp.array(layout.usable_cells, whitening.dtype)
    max_half_widths = jnp.maximum(usable_cells * config.spacing / 2 - radius, 0)
    is_covered = functools.reduce(
        jnp.logical_and,
        [d <= half for d, half in zip(compute_distances(probes), max_half_widths, strict=True)],
        (probe_counts > 0)[None],
    )
    savings = jnp.where(is_covered & (probe_counts > 0)[:, None], costs[None], 0).sum(axis=1)
    anchor, members = probes[:, savings.argmax()], is_covered[savings.argmax()]

    # Twice the range of the covered probes, clipped to the bounding box of the queries.
    probe_lower, probe_upper = _get_range(whitening, probes - anchor[:, None], members)
    lower, upper = _get_range(whitening, targets.high - anchor[:, None], query_mask)
    margin = (probe_upper - probe_lower) / 2 + radius
    lower, upper = (
        jnp.maximum(lower, probe_lower - margin),
        jnp.minimum(upper, probe_upper + margin),
    )
    spacing = jnp.minimum((upper - lower + 2.2 * radius) / usable_cells, config.spacing)
    half_widths = jnp.minimum((upper - lower) / 2, max_half_widths)
    centre = jnp.clip((probe_lower + probe_upper) / 2, lower + half_widths, upper - half_widths)

    saving = savings.max() - layout.estimate_cost(problem)
    return Placement(anchor + matmul(problem.bandwidth.scale, centre), spacing), saving


def _get_range(whitening: Array, offsets: Array, mask: Array) -> tuple[Array, Array]:
    """Return the bounding box of the whitened `offsets` in `mask`."""
    rows = [sum(row[j] * offset for j, offset in enumerate(offsets)) for row in whitening]
    lower = jnp.stack([jnp.where(mask, row, jnp.inf).min() for row in rows])
    return lower, jnp.stack([jnp.where(mask, row, -jnp.inf).max() for row in rows])
