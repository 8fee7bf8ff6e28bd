"""The `min_bandwidth` floor, and the constant columns that it or a scalar H allows."""

import dataclasses

import numpy as np

from jaxkde._core.backend import AnyArray, get_namespace, to_device, to_float64_on_host
from jaxkde._core.bandwidth import compute_row_norms
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.numerics import matmul, stop_gradient
from jaxkde._core.statistics import SampleStatistics
from jaxkde._estimators.base import KernelEstimator


@dataclasses.dataclass(frozen=True)
class Floor:
    """Lower bounds on `Bandwidth.h`. Both arrays have shape (d,)."""

    widths: AnyArray
    # The constant columns whose width is the floor itself, since the data do not determine it.
    fixed_mask: AnyArray

    def apply(self, factor: AnyArray) -> AnyArray:
        """Widen the columns of H that are below the floor, keeping its correlations."""
        return self.apply_to_each(factor[None])[0]

    def apply_to_each(self, factors: AnyArray) -> AnyArray:
        """Apply the floor to factors of shape (k, d) or (k, d, d)."""
        xp, d = get_namespace(factors, self.widths, self.fixed_mask), len(self.widths)
        widths, fixed_mask = self.widths[None], self.fixed_mask[None]
        if factors.ndim == 2:
            return xp.where(fixed_mask | (factors <= widths), widths, factors)
        norms = compute_row_norms(factors.reshape(-1, d)).reshape(-1, d)
        is_fixed = fixed_mask[:, :, None] | fixed_mask[:, None, :]
        factors = xp.where(is_fixed, xp.eye(d)[None] * norms[:, :, None], factors)
        norms = compute_row_norms(factors.reshape(-1, d)).reshape(-1, d)
        is_floored = (fixed_mask | (norms <= widths))[:, :, None]
        return xp.where(is_floored, factors / norms[:, :, None] * widths[:, :, None], factors)


def find_constant_columns(estimator: KernelEstimator) -> AnyArray:
    """Return a mask of shape (d,) of the continuous columns that have no spread."""
    return _summarize_columns(estimator)[1]


def _summarize_columns(estimator: KernelEstimator) -> tuple[SampleStatistics, AnyArray]:
    statistics = SampleStatistics.from_dataset(estimator.dataset)
    is_continuous = estimator.continuous_mask
    return statistics, (stop_gradient(statistics.deviations) == 0) & is_continuous


def fill_constant_columns[E: KernelEstimator](
    estimator: E, structure: str, min_widths: AnyArray
) -> tuple[E, Floor | None, AnyArray]:
    """Replace the allowed constant columns by independent normal draws.

    A traced sample cannot drop columns, and no selector is defined for one without spread.

    Returns:
        The estimator, which is the same object if nothing is replaced on the host; the floor, or
        None without `min_widths`; and the number of replaced columns.
    """
    if min_widths is None and structure != "scalar":
        return estimator, None, 0
    statistics, constant_mask = _summarize_columns(estimator)
    widths = np.zeros(len(constant_mask)) if min_widths is None else to_float64_on_host(min_widths)
    xp = get_namespace(widths, constant_mask)
    if structure == "scalar":
        widths = xp.broadcast_to(widths.max(), widths.shape)
        fixed_mask = constant_mask.all() & (widths > 0)
        filled_mask = constant_mask & (fixed_mask | ~constant_mask.all())
    else:
        fixed_mask = filled_mask = constant_mask & (widths > 0)
    floor = None if min_widths is None else Floor(widths, fixed_mask)
    if statistics.xp is np and not constant_mask.any():
        return estimator, floor, 0
    dataset = _fill_with_normal_draws(estimator.dataset, statistics, constant_mask, filled_mask)
    return dataclasses.replace(estimator, dataset=dataset), floor, filled_mask.sum()


def _fill_with_normal_draws(
    dataset: WeightedDataset,
    statistics: SampleStatistics,
    constant_mask: AnyArray,
    filled_mask: AnyArray,
) -> WeightedDataset:
    """Fill the columns in `filled_mask`, at the geometric mean scale of the varying columns."""
    xp, points = get_namespace(statistics.values, filled_mask), dataset.points
    deviations = stop_gradient(statistics.deviations) * statistics.units
    deviations = xp.where(constant_mask | (deviations == 0), 1, deviations)
    scale = xp.exp(xp.log(deviations).sum() / xp.maximum((~constant_mask).sum(), 1))
    # Draws are assigned by each row's rank in a projection, so the row order has no effect.
    generator = np.random.default_rng(0)
    direction = xp.where(constant_mask, 0, generator.uniform(1, 2, points.dimension) / deviations)
    keys = matmul(direction, stop_gradient(points.get_offsets()))
    keys = xp.where(dataset.get_log_weights() == -np.inf, np.inf, keys)
    table = xp.asarray(generator.standard_normal((points.size, points.dimension), np.float32))
    draws = scale * table[xp.argsort(xp.argsort(keys))].T

    def fill(part: AnyArray, values: AnyArray) -> AnyArray:
        if part is None:
            return None
        mask = filled_mask if part.ndim == 1 else filled_mask[:, None]
        return to_device(xp.where(mask, values, part))

    filled_points = dataclasses.replace(
        points,
        origin=fill(points.origin, 0),
        high=fill(points.high, draws),
        low=fill(points.low, 0),
    )
    return dataclasses.replace(dataset, points=filled_points)
