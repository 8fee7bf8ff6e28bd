"""The search space of a bandwidth selection: candidates to scan, and bounds."""

import dataclasses
from typing import Self

import jax
import numpy as np

from jaxkde._core.backend import AnyArray, get_namespace, pytree, static_field
from jaxkde._core.bandwidth import get_diagonal
from jaxkde._core.multivariate_kernels import MultivariateKernel
from jaxkde._core.numerics import matmul, stop_gradient
from jaxkde._core.spacing import Spacing
from jaxkde._core.statistics import SampleStatistics
from jaxkde._selection.floor import Floor
from jaxkde._selection.rules import compute_rule_factor, convert_from_gaussian

WIDE_CANDIDATE_COUNT = 3
_MAX_MULTIPLE = 3.0
# The scan extends down to the rounding step if that is at least this multiple of the rule.
_MIN_TIE_MULTIPLE = 1 / 128
# A kernel this many times wider than the data is flat across them.
_MAX_EXTENT_MULTIPLE = 1000.0
_MIN_ROWS_PER_KERNEL = 8.0
_FIRST_MINIMUM_RANGE = (0.12, 4.0)


@pytree
class SearchSpace:
    """Candidates and bounds for a search.

    `candidates` has shape (k, d) or (k, d, d): increasing multiples of the robust rule, then
    `WIDE_CANDIDATE_COUNT` multiples of the normal rule. The normal rule is sensitive to outliers,
    and its last multiple puts every pair of rows within a compact kernel's support.
    """

    candidates: AnyArray
    # Bounds on the diagonal of H.
    lower_bounds: AnyArray
    upper_bounds: AnyArray
    # Whether the first candidate is at the rounding step, where ties can cause a spurious minimum.
    starts_on_ties: AnyArray = None
    # An upper bound on each column's range, of shape (d,).
    extent: AnyArray = None
    # Widths of shape (k, d) to try in one column while the others are fixed, or None.
    coordinate_grid: AnyArray = None
    # A mask of the categorical columns, whose smoothing may converge at a bound, or None.
    categorical_mask: AnyArray = None
    # Select the local minimum with the smallest bandwidth instead of the global minimum.
    use_first_local_minimum: bool = static_field(default=False)

    @property
    def widest_robust_candidate(self) -> AnyArray:
        return self.candidates[-WIDE_CANDIDATE_COUNT - 1]

    @property
    def normal_candidate(self) -> AnyArray:
        return self.candidates[-WIDE_CANDIDATE_COUNT]

    def scale_widths(self, factor: AnyArray, multiples: AnyArray) -> AnyArray:
        """Scale the continuous columns of `factor` by each of `multiples`, along a new axis 0."""
        scaled = scale_factor(factor, multiples)
        if self.categorical_mask is None:
            return scaled
        return get_namespace(scaled, self.categorical_mask).where(
            self.categorical_mask[None], factor[None], scaled
        )

    def divide_lengths(self, divisor: AnyArray) -> Self:
        """Divide every candidate, bound and extent by the scalar `divisor`."""
        return jax.tree.map(lambda leaf: leaf if leaf.dtype == bool else leaf / divisor, self)

    def get_active_bounds(self, factor: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Return masks of the columns where H is at its lower bound, and at its upper bound."""
        widths = get_diagonal(factor)
        return widths <= 1.001 * self.lower_bounds, widths >= 0.999 * self.upper_bounds


def _get_scan_size(row_count: int) -> int:
    """Return the number of scan points. Small samples have more local minima and cost less."""
    return 32 if row_count <= 1024 else 16 if row_count <= 3072 else 8


def make_search_space(
    statistics: SampleStatistics,
    spacing: Spacing,
    kernel: MultivariateKernel,
    structure: str,
    row_count: int,
    scan_to_row_spacing: bool,
) -> SearchSpace:
    """Make the search space for continuous columns.

    `scan_to_row_spacing` extends the scan down to the spacing of the rows, so that a regression
    finds a high-frequency signal.
    """
    xp = statistics.xp
    # Without ties, only a strong correlation can put an optimum below the smallest gap.
    floor_multiple = xp.where(spacing.has_ties, 1, 1e-3) if structure == "full" else 1
    floor = spacing.smallest_gap / 2 * floor_multiple
    robust, normal = (
        stop_gradient(
            convert_from_gaussian(
                compute_rule_factor(rule, statistics, structure, floor), kernel, structure
            )
        )
        for rule in ("robust", "normal")
    )
    lower_bounds = convert_from_gaussian(floor, kernel, structure)
    if structure == "scalar":
        lower_bounds = xp.broadcast_to(lower_bounds.max(), lower_bounds.shape)

    lower_bound_multiple = (lower_bounds / get_diagonal(robust)).max()
    on_ties = spacing.has_ties.any() & (lower_bound_multiple > _MIN_TIE_MULTIPLE)
    d = len(floor)
    default_multiple = 1 / 16 if d == 1 else 1 / 6
    min_widths = xp.maximum(
        lower_bounds,
        convert_from_gaussian(_MIN_ROWS_PER_KERNEL * spacing.typical_gap, kernel, structure),
    )
    if scan_to_row_spacing:  # The multiple that covers about `_MIN_ROWS_PER_KERNEL` rows.
        size, relative_widths = (
            stop_gradient(statistics.effective_size),
            min_widths / get_diagonal(robust),
        )
        default_multiple = xp.minimum(
            default_multiple, relative_widths.min() * (size / _MIN_ROWS_PER_KERNEL) ** (1 - 1 / d)
        )
    first_multiple = xp.where(
        on_ties, lower_bound_multiple, xp.maximum(lower_bound_multiple, default_multiple)
    )
    # The second point gives the sign of the criterion's derivative at the first.
    fractions = np.concatenate([[0, 0.005], np.linspace(0, 1, _get_scan_size(row_count) - 1)[1:]])
    multiples = first_multiple * (_MAX_MULTIPLE / first_multiple) ** fractions
    extent = 2 * statistics.units
    wide_multiples = compute_covering_multiple(normal, extent) ** (
        np.linspace(0, 1, WIDE_CANDIDATE_COUNT) ** 2
    )
    candidates = xp.concatenate(
        [scale_factor(robust, multiples), scale_factor(normal, wide_multiples)]
    )
    upper_bounds = xp.maximum(_MAX_EXTENT_MULTIPLE * extent, get_diagonal(candidates[-1]))
    coordinate_grid = None
    if scan_to_row_spacing and d > 1 and structure == "diagonal":
        coordinate_grid = (
            min_widths[None]
            * (extent / min_widths)[None] ** np.linspace(0, 1, len(candidates))[:, None]
        )
    return SearchSpace(candidates, lower_bounds, upper_bounds, on_ties, extent, coordinate_grid)


def make_first_minimum_space(space: SearchSpace) -> SearchSpace:
    """Make a fine scan up to a few times the normal rule, for a criterion whose infimum is at ∞."""
    xp, candidates = get_namespace(space.candidates), space.candidates
    robust = candidates[-WIDE_CANDIDATE_COUNT - 1] / _MAX_MULTIPLE
    normal = get_diagonal(candidates[-WIDE_CANDIDATE_COUNT]) / get_diagonal(robust)
    first_multiple = xp.maximum(
        (space.lower_bounds / get_diagonal(robust)).max(), _FIRST_MINIMUM_RANGE[0]
    )
    last_multiple = _FIRST_MINIMUM_RANGE[1] * xp.minimum(normal.max(), 3)
    scan_factors = scale_factor(
        robust, first_multiple * (last_multiple / first_multiple) ** np.linspace(0, 1, 48)
    )
    return SearchSpace(
        scan_factors,
        space.lower_bounds,
        get_diagonal(scan_factors[-1]),
        space.starts_on_ties,
        use_first_local_minimum=True,
    )


def restrict_to_floor(space: SearchSpace, floor: Floor) -> SearchSpace:
    """Raise the candidates and the bounds of `space` to `floor`.

    The bounds of a full H limit conditional widths, so only its fixed columns take the floor there.
    """
    xp = get_namespace(space.candidates, floor.widths, floor.fixed_mask)
    is_full, grid = space.candidates.ndim == 3, space.coordinate_grid
    lower_bounds = space.lower_bounds if is_full else xp.maximum(space.lower_bounds, floor.widths)
    return jax.tree.map(
        stop_gradient,
        dataclasses.replace(
            space,
            candidates=floor.apply_to_each(space.candidates),
            lower_bounds=xp.where(floor.fixed_mask, floor.widths, lower_bounds),
            upper_bounds=xp.maximum(space.upper_bounds, floor.widths),
            coordinate_grid=None if grid is None else floor.apply_to_each(grid),
        ),
    )


def scale_factor(factor: AnyArray, multiples: AnyArray) -> AnyArray:
    """Multiply `factor` by each of the k `multiples`. Return shape (k, *factor.shape)."""
    return multiples.reshape(-1, *[1] * factor.ndim) * factor[None]


def compute_covering_multiple(factor: AnyArray, extent: AnyArray) -> AnyArray:
    """Compute a multiple of H whose unit ball contains every difference within `extent`."""
    xp = get_namespace(factor, extent)
    if factor.ndim == 1:
        relative_extent = extent / factor
    else:
        relative_extent = matmul(abs(xp.linalg.inv(factor / extent[:, None])), xp.ones_like(extent))
    return xp.maximum(1.1 * xp.sqrt((relative_extent**2).sum()), 2)
