"""Read the model or the data of a density plot, and choose the bandwidth that it draws."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxkde._core.axes.bounded import BoundedAxis
from jaxkde._core.backend import to_device
from jaxkde._core.conversion import read_numbers
from jaxkde._estimators.conditioning import marginalize
from jaxkde._estimators.density import DensityEstimator
from jaxkde._estimators.kde import KDE
from jaxkde._estimators.model import Model
from jaxkde._estimators.wrapping import get_estimator
from jaxkde._factories.selection import apply_bandwidth, read_min_widths
from jaxkde._selection.boundary_gradients import fit_boundary_gradients
from jaxkde.plot._axes import get_weighted_rows, to_density, unwrap_selection

# `kde` needs a bandwidth to read data. This one is valid for every column, and is discarded.
_UNUSED_BANDWIDTH = 1e-37
# Two columns count as collinear if 1 - |correlation| is below this.
_COLLINEARITY_TOLERANCE = 1e-9


@dataclasses.dataclass(frozen=True)
class DensitySource:
    """The rows of a plot. With a `selector`, the bandwidth of `estimator` is still to be chosen."""

    estimator: DensityEstimator
    adjust: float
    selector: str | None = None
    structure: Any = None
    # The user's floor for the selector, of shape (d,).
    min_widths: np.ndarray | None = None

    def select_columns(self, columns: Sequence[int]) -> Self:
        """Return the source of the marginal density of `columns`."""
        if self.selector is None:
            keys = self.estimator.schema.names or range(self.estimator.schema.column_count)
            marginal = marginalize(self.estimator, [keys[k] for k in columns])
            return dataclasses.replace(self, estimator=marginal)
        estimator = self.estimator.select_columns(columns)
        if estimator.domain.get_columns(BoundedAxis):
            domain = fit_boundary_gradients(estimator.dataset, estimator.domain)
            estimator = dataclasses.replace(estimator, domain=domain)
        elif estimator.kernel.is_gaussian and not estimator.domain.axes:
            estimator = dataclasses.replace(estimator, kernel=estimator.kernel.to_gaussian())
        min_widths = None if self.min_widths is None else self.min_widths[list(columns)]
        return dataclasses.replace(self, estimator=estimator, min_widths=min_widths)

    def make_model(self, resolutions: np.ndarray, widening: float = 1.0) -> KDE:
        """Return the model to draw.

        Args:
            resolutions: The smallest standard deviation of a selected kernel, of shape (d,).
            widening: A multiplier of a selected bandwidth, applied before `resolutions`.
        """
        estimator = self.estimator
        if self.selector is not None:
            estimator = self._select_bandwidth(resolutions).normalize_widths()
            estimator = _scale_bandwidth(estimator, widening)
            estimator = smooth_to_resolution(estimator, resolutions)
        return KDE(_scale_bandwidth(estimator, self.adjust))

    def _select_bandwidth(self, resolutions: np.ndarray) -> DensityEstimator:
        """Run the selector. A constant column gets its resolution as its width."""
        estimator, structure, min_widths = self.estimator, self.structure, self.min_widths
        rows, weights = get_weighted_rows(estimator)
        constant_mask = (np.ptp(rows, axis=0) == 0) & (resolutions > 0)
        if constant_mask.any():
            min_widths = np.maximum(
                constant_mask * resolutions, 0 if min_widths is None else min_widths
            )
            if constant_mask[estimator.continuous_columns].all():
                return estimator.with_bandwidth(min_widths)
        elif structure is None and _is_collinear_pair(rows, weights):
            structure = "diagonal"
        return apply_bandwidth(estimator, self.selector, structure, min_widths)


def read_source(model: Any, options: dict[str, Any], adjust: Any) -> DensitySource:
    """Read a model, which keeps its bandwidth, or data with the `options` of `kde`."""
    selector = options.get("bandwidth", "auto")
    if isinstance(unwrap_selection(model), Model) or not isinstance(selector, str):
        estimator = get_estimator(to_density(model, options)).normalize_widths()
        return DensitySource(estimator, _read_adjust(adjust, estimator))
    options = options | {"bandwidth": _UNUSED_BANDWIDTH}
    structure, min_bandwidth = (options.pop(name, None) for name in ("structure", "min_bandwidth"))
    estimator = get_estimator(to_density(model, options))
    source = DensitySource(estimator, _read_adjust(adjust, estimator))
    return with_selector(source, selector, structure, min_bandwidth)


def with_selector(
    source: DensitySource, selector: str, structure: Any, min_bandwidth: Any
) -> DensitySource:
    """Discard the bandwidth of `source`, so that `selector` chooses one."""
    estimator = dataclasses.replace(source.estimator, bandwidth=None)  # type: ignore[arg-type]
    min_widths = read_min_widths(min_bandwidth, estimator)
    min_widths = None if min_widths is None else np.asarray(min_widths, np.float64)
    return DensitySource(estimator, source.adjust, selector, structure, min_widths)


def smooth_to_resolution(estimator: DensityEstimator, resolutions: np.ndarray) -> DensityEstimator:
    """Widen the kernel along each direction in which it is finer than the (d,) `resolutions`."""
    min_widths = resolutions / np.sqrt([k.variance for k in estimator.kernel.column_kernels])
    factor = np.asarray(estimator.bandwidth.factor, np.float64)
    if factor.ndim == 1:
        is_resolved = (factor >= min_widths).all()
        return estimator if is_resolved else _with_factor(estimator, factor.clip(min_widths))
    if not min_widths.all():
        return estimator
    directions, widths, rotation = np.linalg.svd(factor / min_widths[:, None])
    if widths.min() >= 1:
        return estimator
    factor = min_widths[:, None] * (directions * widths.clip(1)) @ rotation
    return _with_factor(estimator, factor)


def _scale_bandwidth(estimator: DensityEstimator, multiplier: float) -> DensityEstimator:
    """Multiply the widths of the continuous columns by `multiplier`."""
    if multiplier == 1:
        return estimator
    factor = np.array(estimator.bandwidth.factor, np.float64)
    factor[estimator.continuous_columns] *= multiplier
    return _with_factor(estimator, factor)


def _with_factor(estimator: DensityEstimator, factor: np.ndarray) -> DensityEstimator:
    if factor.ndim == 1:
        return estimator.with_bandwidth(factor)
    bandwidth = dataclasses.replace(estimator.bandwidth, factor=to_device(factor))
    return dataclasses.replace(estimator, bandwidth=bandwidth)


def _read_adjust(adjust: Any, estimator: DensityEstimator) -> float:
    value = read_numbers(adjust, "adjust")
    if value.shape or not 0 < value < np.inf:
        raise ValueError(f"adjust must be one positive, finite number; got {adjust!r}")
    if value != 1 and not estimator.continuous_columns:
        raise ValueError("adjust has no effect, because every column is categorical; omit adjust")
    return float(value)


def _is_collinear_pair(rows: np.ndarray, weights: np.ndarray) -> bool:
    """Return whether (n, 2) `rows` lie on a line, for which no full H can be selected."""
    if rows.shape[1] != 2 or not (spans := np.ptp(rows, axis=0)).all():
        return False
    columns = (rows - np.average(rows, 0, weights)).T / spans[:, None]
    (first, cross), (_, second) = np.einsum("in,jn->ij", columns * weights, columns)
    return bool(abs(cross) >= (1 - _COLLINEARITY_TOLERANCE) * np.sqrt(first * second))
