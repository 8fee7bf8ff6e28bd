"""Solve an equation for the bandwidth of one column, even if it is far below the column's scale.

Each iteration bins the sample and finds a root. If the root spans too few cells, the next iteration
rebins with smaller cells.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkde._core.backend import AnyArray, get_namespace
from jaxkde._core.numerics import stop_gradient
from jaxkde._core.root_finding import Bracket, make_differentiable_root, refine_bracket
from jaxkde._selection.sorted_sample import SortedSample
from jaxkde.engines._spectrum import Spectrum

# Maps log bandwidths, in cells, to values that are positive where the bandwidth is too small.
Residual = Callable[[AnyArray], AnyArray]

# The upper bound of the search, as a multiple of the reference bandwidth s̃ n^(-1/5).
_MAX_REFERENCE_MULTIPLE = 2.0
# Terrell's bound: no density of the same scale has a larger asymptotic optimum.
_OVERSMOOTHED_MULTIPLE = 1.144
# Every kernel of an equation is negligible beyond this multiple of the largest bandwidth.
_CUTOFF_RADIUS = 8.0
_GRID_SIZE = 28
# Two steps of five points and a final secant step give the root to about 1e-6.
_REFINEMENT_STEPS, _REFINEMENT_POINTS = 2, 5
# In cells: the smallest bandwidth that is evaluated, and the smallest that is accepted.
_MIN_EVALUATED_WIDTH, _MIN_ACCEPTED_WIDTH = 1.5, 3.0
_MAX_REBIN_COUNT = 40


@dataclasses.dataclass(frozen=True)
class Equation:
    """An equation for the bandwidth. It is hashable, so that it can be a static argument."""

    # Builds the residual from the sample, its spectrum and the `parameters` of `solve_equation`.
    residual: Callable[[SortedSample, Spectrum, Any], Residual]
    # Select the smallest root. Otherwise select the root that maximizes the residual's integral.
    use_smallest_root: bool = False


class _SearchState(NamedTuple):
    """The bounds and the result of one iteration, in the sample's units."""

    max_width: AnyArray
    max_cell_size: AnyArray
    width: AnyArray
    cell_size: AnyArray
    is_root: AnyArray
    rebin_count: AnyArray


def solve_equation(equation: Equation, sample: SortedSample, parameters: Any = None) -> AnyArray:
    """Return the Gaussian bandwidth in the sample's units. NumPy input compiles nothing."""
    if get_namespace(sample.gaps, sample.weights) is not np:
        return _solve_traced(equation, sample, parameters)
    state = _start_search(equation, sample, parameters)
    while _needs_rebinning(sample, state):
        state = _rebin_and_search(equation, sample, parameters, state)
    return state.width


@functools.partial(jax.jit, static_argnums=0)
def _solve_traced(equation: Equation, sample: SortedSample, parameters: Any) -> Array:
    fixed_sample, fixed_parameters = lax.stop_gradient((sample, parameters))
    state = lax.while_loop(
        functools.partial(_needs_rebinning, fixed_sample),
        functools.partial(_rebin_and_search, equation, fixed_sample, fixed_parameters),
        _start_search(equation, fixed_sample, fixed_parameters),
    )

    def residual(log_factor: Array) -> Array:
        spectrum = sample.compute_spectrum(_CUTOFF_RADIUS * state.max_width, state.max_cell_size)
        log_width = jnp.log(state.width / spectrum.cell) + log_factor
        at_root = equation.residual(sample, spectrum, parameters)(log_width[None])[0]
        # Without a root, h is a multiple of the reference, or the caller's lower bound replaces it.
        without_root = jnp.log(_compute_reference_width(sample)) - log_factor
        return jnp.where(state.is_root, at_root, without_root)

    return state.width * jnp.exp(make_differentiable_root(residual, jnp.zeros_like(state.width)))


def _compute_reference_width(sample: SortedSample) -> AnyArray:
    return sample.scale * sample.size**-0.2


def _start_search(equation: Equation, sample: SortedSample, parameters: Any) -> _SearchState:
    xp = get_namespace(sample.gaps, sample.weights)
    max_width = xp.maximum(_MAX_REFERENCE_MULTIPLE * _compute_reference_width(sample), sample.step)
    rebin_count = xp.zeros((), np.int32)
    return _search_grid(equation, sample, parameters, max_width, max_width / 8, rebin_count)


def _needs_rebinning(sample: SortedSample, state: _SearchState) -> AnyArray:
    """Test whether the bandwidth is under-resolved and smaller cells could reduce it."""
    is_under_resolved = state.width < _MIN_ACCEPTED_WIDTH * state.cell_size
    can_decrease = _MIN_EVALUATED_WIDTH * state.cell_size > sample.step / 2
    return is_under_resolved & can_decrease & (state.rebin_count < _MAX_REBIN_COUNT)


def _rebin_and_search(
    equation: Equation, sample: SortedSample, parameters: Any, state: _SearchState
) -> _SearchState:
    max_width = get_namespace(state.width).minimum(4 * state.width, state.max_width)
    rebin_count = state.rebin_count + 1
    return _search_grid(equation, sample, parameters, max_width, state.width / 5, rebin_count)


def _search_grid(
    equation: Equation,
    sample: SortedSample,
    parameters: Any,
    max_width: AnyArray,
    max_cell_size: AnyArray,
    rebin_count: AnyArray,
) -> _SearchState:
    """Bin the sample, bracket a root on a grid of log bandwidths, and refine it."""
    xp = get_namespace(sample.gaps, sample.weights)
    spectrum = sample.compute_spectrum(_CUTOFF_RADIUS * max_width, max_cell_size)
    residual, cell_size = equation.residual(sample, spectrum, parameters), spectrum.cell
    # Just below the caller's lower bound of step / 2, so that the caller's bound is the active one.
    low = xp.log(xp.maximum(_MIN_EVALUATED_WIDTH, 0.499 * sample.step / cell_size))
    grid = low + (xp.log(max_width / cell_size) - low) * np.linspace(0, 1, _GRID_SIZE)
    values = residual(grid)

    # Interval i is between grid points i - 1 and i; the first and last are the bounds themselves.
    scores = xp.concatenate([values <= 0, xp.ones(1, bool)])
    if not equation.use_smallest_root:
        zero = xp.zeros(1, values.dtype)
        integrals = xp.cumsum(xp.concatenate([zero, values[1:] + values[:-1], zero]))
        is_local_maximum = scores & xp.concatenate([xp.ones(1, bool), values > 0])
        scores = xp.where(is_local_maximum, integrals, -np.inf)
    index = xp.argmax(scores)
    left, right = xp.maximum(index - 1, 0), xp.minimum(index, _GRID_SIZE - 1)
    bracket = Bracket(grid[left], grid[right], values[left], values[right])
    bracket = refine_bracket(residual, bracket, _REFINEMENT_STEPS, _REFINEMENT_POINTS)
    width = cell_size * xp.exp(bracket.interpolate_root())
    if equation.use_smallest_root:
        oversmoothed = _OVERSMOOTHED_MULTIPLE * _compute_reference_width(sample)
        width = xp.where(index == _GRID_SIZE, xp.minimum(width, oversmoothed), width)
    is_root = stop_gradient((index > 0) & (index < _GRID_SIZE))
    return _SearchState(max_width, max_cell_size, width, cell_size, is_root, rebin_count)
