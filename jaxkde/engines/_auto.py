"""The default engine: inspects concrete input, and approximates only within the tolerance."""

import dataclasses
import math

import jax
import numpy as np

from jaxkde._core.backend import get_padded_size, is_on_host, is_traced
from jaxkde._core.compilation import is_accelerator_backend
from jaxkde.engines._approximate import can_approximate, sum_approximately
from jaxkde.engines._base import Engine, KernelSum, Sum
from jaxkde.engines._convolution import supports_binning
from jaxkde.engines._exact import Exact
from jaxkde.engines._ghost_points import compute_ghost_radii, sum_with_ghost_points
from jaxkde.engines._grid import Grid, check_grid_dimension
from jaxkde.engines._grouped_sum import supports_grids
from jaxkde.engines._host_sum import sum_binned_on_host
from jaxkde.engines._host_tree import supports_host_tree
from jaxkde.engines._merged_univariate import sum_merged_univariate, supports_merging

# By default, the most pairs that are summed exactly, on a CPU and on an accelerator. Either takes
# some tens of milliseconds, against seconds to compile an approximation.
_EXACT_PAIRS = (2 * 10**8, 2 * 10**10)
# The same for a local polynomial on the host, whose pairs cost about twenty times as much.
_EXACT_POLYNOMIAL_PAIRS = 10**7
# With `is_tolerance_relative_to_peak`, `exact_pairs` is capped at the first value on the host,
# and divided by the second elsewhere.
_TRIVIAL_PAIRS, _PEAK_DIVISOR = 2**22, 10
# Multiplies `exact_pairs` if no grid applies: a tree alone amortizes its compilation more slowly.
_TREE_MULTIPLE = 25
# With fewer queries or sources than this, an exact sum is faster than binning the others.
_MIN_BINNED_POINTS = 256
# Per dimension: {nodes per axis: maximum row count}.
_GRID_SIZES = (
    {2**16: 2**22, 2**18: math.inf},
    {512: 2**17, 1024: 2**22, 2048: math.inf},
    {128: 2**17, 192: 2**19, 256: math.inf},
)


@dataclasses.dataclass(frozen=True)
class Auto(Engine):
    """Sum exactly for small problems, and within the error tolerance for large ones.

    Args:
        exact_pairs: Maximum number of query-source pairs that is always summed exactly. None means
            2e8 on a CPU and 2e10 on an accelerator. `grid`, and an eager local polynomial on a
            CPU, are approximated from fewer pairs.
        exact_rows: Maximum number of rows for which bandwidth selection is always exact.
        traced: The engine for traced input. None applies the same thresholds to it.

    Example:
        >>> import jaxkde as jk
        >>> model = jk.kde([1, 2, 4, 7], 1.0, engine=jk.engines.Auto(exact_rows=20_000))
        >>> round(float(model.pdf(3)), 5)
        0.13452
    """

    exact_pairs: int | None = None
    exact_rows: int = 5000
    traced: Engine | None = None

    def __call__(self, problem: Sum) -> KernelSum:
        """Compute `problem` with the algorithm that suits its size. See `Engine.__call__`."""
        if isinstance(self.traced, Grid):
            check_grid_dimension(problem)
        if self.traced is not None and is_traced(problem):
            return self.traced(problem)
        if is_on_host(problem):
            return self._sum_on_host(problem)
        pair_count = problem.dataset.points.size * problem.targets.size
        if self._exceeds_exact_pairs(
            problem, pair_count if is_traced(problem) else problem.count_pairs()
        ):
            return sum_approximately(problem, _choose_grid_shape(problem))
        return Exact()(problem)

    def should_bin_criteria(self, problem: Sum, evaluations: int | None) -> bool:
        """Return whether a host sample is binnable and exceeds `exact_rows`.

        A scan must also exceed `exact_pairs` in total. See `Engine.should_bin_criteria`.
        """
        if not is_on_host(problem) or not (
            supports_binning(problem) and supports_host_tree(problem.kernel)
        ):
            return False
        if evaluations is not None and problem.domain.axes and compute_ghost_radii(problem) is None:
            return False
        pair_count = problem.count_pairs()
        is_small = evaluations is not None and evaluations * pair_count <= self._get_exact_pairs()
        return pair_count > self.exact_rows**2 and not is_small

    def get_search_engine(self, problem: Sum) -> Engine:
        """Return `Exact` for up to `exact_rows` rows, else this engine. See `Engine`."""
        is_small = problem.dataset.points.size <= get_padded_size(self.exact_rows)
        return Exact() if is_small and self.exact_rows and self.traced is None else self

    def is_approximate(self, problem: Sum) -> bool:
        """Return whether a traced sum of this shape exceeds `exact_pairs`. See `Engine`."""
        if self.traced is not None:
            return self.traced.is_approximate(problem)
        pair_count = problem.dataset.points.size * problem.targets.size
        return self._exceeds_exact_pairs(problem, pair_count) and can_approximate(problem)

    def _exceeds_exact_pairs(self, problem: Sum, pair_count: int) -> bool:
        limit = self._get_exact_pairs()
        if not supports_grids(problem):
            limit *= _TREE_MULTIPLE
        elif problem.is_tolerance_relative_to_peak:
            limit //= _PEAK_DIVISOR
        is_narrow = min(problem.dataset.points.size, problem.targets.size) < _MIN_BINNED_POINTS
        return pair_count > limit and not (limit and is_narrow)

    def _get_exact_pairs(self) -> int:
        default = _EXACT_PAIRS[is_accelerator_backend()]
        return default if self.exact_pairs is None else self.exact_pairs

    def _sum_on_host(self, problem: Sum) -> KernelSum:
        """Size the grids to the data, and convolve in float64."""
        limit = self._get_exact_pairs()
        if problem.is_tolerance_relative_to_peak:
            limit = min(limit, _TRIVIAL_PAIRS)
        elif problem.basis is not None and self.exact_pairs is None:
            limit = _EXACT_POLYNOMIAL_PAIRS
        if problem.count_pairs() <= limit:
            return Exact()(problem)
        with jax.core.eval_context():
            if not supports_binning(problem):
                if supports_merging(problem):
                    return sum_merged_univariate(problem)
                # One sum between groups amortizes the compilation of its grids as slowly as a tree.
                pair_count = problem.count_pairs() // (
                    _TREE_MULTIPLE if supports_grids(problem) else 1
                )
                if not self._exceeds_exact_pairs(problem, pair_count):
                    return Exact()(problem)
                return sum_approximately(problem, _choose_grid_shape(problem))
            if not problem.domain.axes:
                return sum_binned_on_host(problem)
            if (radii := compute_ghost_radii(problem)) is None:
                return Exact()(problem)
            sums, pending_mask = sum_with_ghost_points(
                problem,
                lambda one: (sum_binned_on_host(one), np.zeros(one.targets.size, bool)),
                radii,
            )
            if not np.asarray(pending_mask).any():
                return sums
            return Exact().recompute(problem, sums, pending_mask)


def _choose_grid_shape(problem: Sum) -> tuple[int, ...] | None:
    """Choose the grid shape from the number of rows alone; None if no grid applies."""
    if not supports_grids(problem):
        return None
    points = problem.dataset.points
    sizes = _GRID_SIZES[points.dimension - 1].items()
    size = next(size for size, rows in sizes if points.size <= rows)
    # Relative to the peak, a Gaussian tolerates about twice the spacing.
    is_coarse = problem.is_tolerance_relative_to_peak and problem.kernel.is_gaussian
    return (size // 2 if is_coarse and points.dimension == 2 else size,) * points.dimension
