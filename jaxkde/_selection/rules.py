"""Rules of thumb: multiples of the sample's scale that are optimal for a normal density."""

from collections.abc import Callable

import numpy as np

from jaxkde._core.backend import AnyArray, get_namespace
from jaxkde._core.multivariate_kernels import MultivariateKernel
from jaxkde._core.statistics import SampleStatistics, factor_correlation

# A rule returns Gaussian widths in `statistics.units`, and a function for the correlation matrix.
Rule = Callable[[SampleStatistics], tuple[AnyArray, Callable[[], AnyArray]]]


def _compute_rate(statistics: SampleStatistics) -> AnyArray:
    return statistics.effective_size ** (-1 / (statistics.dimension + 4))


def _compute_normal_factor(statistics: SampleStatistics) -> AnyArray:
    d = statistics.dimension
    return (4 / (d + 2)) ** (1 / (d + 4)) * _compute_rate(statistics)


RULES: dict[str, Rule] = {
    "normal": lambda s: (_compute_normal_factor(s) * s.deviations, lambda: s.correlation),
    "robust": lambda s: (
        _compute_normal_factor(s) * s.compute_robust_deviations(),
        lambda: s.robust_correlation,
    ),
    "silverman": lambda s: (
        0.9 * _compute_rate(s) * s.compute_robust_deviations(1.34),
        lambda: s.robust_correlation,
    ),
    "scott": lambda s: (_compute_rate(s) * s.deviations, lambda: s.correlation),
}


def compute_rule_factor(
    name: str, statistics: SampleStatistics, structure: str, floor: AnyArray
) -> AnyArray:
    """Compute a rule's Gaussian H: a (d, d) Cholesky factor if full, otherwise shape (d,)."""
    xp = statistics.xp
    widths, get_correlation = RULES[name](statistics)
    widths = widths * statistics.units
    if structure == "scalar":
        widths = xp.broadcast_to(xp.exp(xp.log(widths).mean()), widths.shape)
        return xp.maximum(widths, floor.max())
    if structure == "diagonal":
        return xp.maximum(widths, floor)
    root = factor_correlation(get_correlation())
    return floor_diagonal(xp.maximum(widths, floor)[:, None] * root, floor)


def floor_diagonal(factor: AnyArray, floor: AnyArray) -> AnyArray:
    """Clip the diagonal of the lower-triangular `factor` from below at `floor`."""
    xp = get_namespace(factor, floor)
    return xp.tril(factor, -1) + xp.diag(xp.maximum(xp.diag(factor), floor))


def convert_from_gaussian(factor: AnyArray, kernel: MultivariateKernel, structure: str) -> AnyArray:
    """Convert a Gaussian H into the H of another kernel."""
    ratios = kernel.canonical_factors
    if structure == "scalar":
        ratios = np.full_like(ratios, np.exp(np.log(ratios).mean()))
    return factor * (ratios if factor.ndim == 1 else ratios[:, None])
