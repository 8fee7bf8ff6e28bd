"""Select one multiple of a fixed H, where the rows do not support all of its parameters."""

import numpy as np

from jaxkde._core.backend import AnyArray, get_namespace, to_float64_on_host
from jaxkde._core.bandwidth import get_diagonal
from jaxkde._core.numerics import stop_gradient
from jaxkde._core.statistics import SampleStatistics
from jaxkde._estimators.base import KernelEstimator
from jaxkde._selection.closed_form import select_closed_form
from jaxkde._selection.rules import compute_rule_factor, convert_from_gaussian
from jaxkde._selection.search_space import SearchSpace, compute_covering_multiple, scale_factor

# Up to this many columns, H has too few parameters to overfit by much.
MAX_FREE_COLUMNS = 4
_MIN_ROWS_PER_PARAMETER = 20
_MULTIPLES = np.geomspace(1 / 8, 4, 6)


def get_required_row_count(column_count: int, structure: str) -> int:
    """Return the number of distinct rows from which every parameter of H is selected."""
    is_full = structure == "full"
    return _MIN_ROWS_PER_PARAMETER * column_count * (column_count + 1 if is_full else 2) // 2


def compute_base_factors(
    estimator: KernelEstimator, statistics: SampleStatistics, structure: str
) -> list[AnyArray]:
    """Compute the factors to scale: "auto", and one width on standardized columns."""
    widths = compute_rule_factor("normal", statistics, "diagonal", np.zeros(statistics.dimension))
    widths = convert_from_gaussian(widths, estimator.kernel, "diagonal")
    auto_factor = select_closed_form(estimator, "auto", structure)
    return [auto_factor, statistics.xp.diag(widths) if structure == "full" else widths]


def make_scale_space(space: SearchSpace, base_factor: AnyArray) -> SearchSpace:
    """Restrict `space` to multiples of `base_factor`, until all columns reach their lower bounds.

    The other columns keep a rounded one from collapsing, so one column's bound does not limit H.
    """
    base_factor = to_float64_on_host(stop_gradient(base_factor))
    xp, widths = get_namespace(base_factor, space.extent), get_diagonal(base_factor)
    min_multiple = (space.lower_bounds / widths).min()
    max_multiple = (space.upper_bounds / widths).max()
    multiples = xp.append(_MULTIPLES, compute_covering_multiple(base_factor, space.extent))
    multiples = multiples.clip(min_multiple, max_multiple)
    return SearchSpace(
        scale_factor(base_factor, multiples),
        min_multiple * widths,
        max_multiple * widths,
        extent=space.extent,
    )
