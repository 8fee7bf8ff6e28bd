"""A histogram's bin width h = (6 / (n R(f')))^(1/3), by rule, plug-in or cross-validation."""

import math
from collections.abc import Callable

import numpy as np
from jax import lax

from jaxkde._core.backend import AnyArray, get_namespace
from jaxkde._core.numerics import stop_gradient
from jaxkde._core.statistics import SampleStatistics
from jaxkde._selection.plugin_univariate import estimate_log_roughness
from jaxkde._selection.scale_estimates import ScaleEstimates
from jaxkde._selection.sorted_sample import SortedSample

_NORMAL_FACTOR = (24 * math.sqrt(math.pi)) ** (1 / 3)
# Widths below this many rounding steps are snapped to a multiple of the step. Otherwise the bins
# would visibly alternate in how many distinct values they contain.
_RULE_SNAP_STEPS = 4

# Cross-validation scans down from Terrell's bound, in multiples of σ n^(-1/3).
_OVERSMOOTHED_FACTOR, _MIN_WIDTH_FACTOR = 3.729, 0.05
_CANDIDATE_COUNT = 128
# The deviation counts as at most this multiple of the robust scale, since an outlier inflates it.
_MAX_DEVIATION_RATIO = 4
# The criterion sums over the bins of this many quantiles. Other bins have negligible mass.
_MAX_PROBE_COUNT = 2**15
_LSCV_SNAP_STEPS = 256
# A value within this fraction of a bin below an edge counts as on the edge.
_EDGE_TOLERANCE = 1e-4

BIN_SELECTORS = ("plugin", "lscv")

BIN_RULES: dict[str, Callable[[ScaleEstimates], AnyArray]] = {
    "normal": lambda s: s.deviation,
    "iqr": lambda s: s.quartile_deviation,
    "robust": lambda s: get_namespace(s.deviation).minimum(s.deviation, s.quartile_deviation),
}
BIN_RULES["auto"] = BIN_RULES["robust"]


def compute_rule_width(name: str, scales: ScaleEstimates) -> tuple[AnyArray, AnyArray]:
    """Compute a rule's bin width, and the distance from the first edge to the smallest value."""
    width = _NORMAL_FACTOR * BIN_RULES[name](scales) * scales.effective_size ** (-1 / 3)
    return _snap_width(width, scales)


def select_bin_width(
    name: str,
    statistics: SampleStatistics,
    origin_offset: AnyArray | None,
) -> tuple[AnyArray, AnyArray]:
    """Like `compute_rule_width`, for "plugin" or "lscv". `origin_offset` fixes the first edge."""
    scales = ScaleEstimates.from_statistics(statistics)
    if name == "lscv":
        return _select_lscv_width(statistics, scales, origin_offset)
    sample = SortedSample.from_statistics(statistics, scales.rounding_step)
    roughness = statistics.xp.exp(estimate_log_roughness(sample, 1))
    width = (6 / (sample.size * roughness)) ** (1 / 3) * sample.scale * statistics.units[0]
    return _snap_width(width, scales)


def _select_lscv_width(
    statistics: SampleStatistics,
    scales: ScaleEstimates,
    origin_offset: AnyArray | None,
) -> tuple[AnyArray, AnyArray]:
    """Minimize (2 - (n + 1) Σ p²) / ((n - 1) h) by grid search, since it is discontinuous in h."""
    xp, unit = statistics.xp, statistics.units[0]
    sample = SortedSample.from_discounted_statistics(statistics, scales.rounding_step)
    rate = sample.size ** (-1 / 3) * unit
    deviation = xp.minimum(sample.deviation, _MAX_DEVIATION_RATIO * sample.scale)
    max_width = _OVERSMOOTHED_FACTOR * deviation * rate
    min_width = _MIN_WIDTH_FACTOR * sample.scale * rate
    widths = min_width * (max_width / min_width) ** np.linspace(1, 0, _CANDIDATE_COUNT)
    # Bins that span unequal numbers of rounding steps would be mistaken for density structure.
    widths, origin_offsets = _snap_width(widths, scales, snap_steps=_LSCV_SNAP_STEPS)

    values = stop_gradient(statistics.sorted_columns[0][0])
    cumulative_weights = xp.concatenate(
        [xp.zeros(1, values.dtype), xp.cumsum(stop_gradient(sample.weights))]
    )

    indices = xp.arange(len(values))
    if len(values) > _MAX_PROBE_COUNT:
        fractions = (np.arange(_MAX_PROBE_COUNT) + 0.5) / _MAX_PROBE_COUNT
        indices = xp.searchsorted(cumulative_weights[1:], fractions)
    probes = values[xp.minimum(indices, statistics.row_count - 1)]

    def criterion(candidate: AnyArray) -> AnyArray:
        width = candidate[0]
        start = (values[0] - candidate[1]) % width - _EDGE_TOLERANCE * width
        bins = xp.floor((probes - start) / width)
        is_new = xp.append(True, bins[1:] > bins[:-1])

        def sum_weights_below(edges: AnyArray) -> AnyArray:
            return cumulative_weights[xp.searchsorted(values, start + width * edges)]

        if xp is np:  # Most bins end where the next one starts, which saves half the searches.
            bins = bins[is_new]
            lower, is_last = sum_weights_below(bins), np.diff(bins, append=np.inf) > 1
            upper = np.roll(lower, -1)
            upper[is_last] = sum_weights_below(bins[is_last] + 1)
            masses = upper - lower
        else:
            masses = is_new * (sum_weights_below(bins + 1) - sum_weights_below(bins))
        return (2 - (sample.size + 1) * (masses**2).sum()) / width

    starts = origin_offsets if origin_offset is None else origin_offset % widths
    candidates = stop_gradient(xp.stack([widths, starts], axis=1) / unit)
    scores = np.array([*map(criterion, candidates)]) if xp is np else lax.map(criterion, candidates)
    best = xp.argmin(scores)
    return widths[best], origin_offsets[best]


def _snap_width(
    width: AnyArray,
    scales: ScaleEstimates,
    snap_steps: int = _RULE_SNAP_STEPS,
) -> tuple[AnyArray, AnyArray]:
    """Snap `width` to a multiple of the rounding step. Also return the origin offset."""
    xp = get_namespace(width, scales.rounding_step)
    is_coarse = width < snap_steps * scales.rounding_step
    step = stop_gradient(xp.where(is_coarse, scales.rounding_step, width))
    step_count = stop_gradient(xp.maximum(xp.round(width / step), 1))
    width = xp.where(is_coarse, step_count * step, width)
    # Edges go halfway between rounded values.
    return width, xp.where(is_coarse, (xp.ceil(step_count / 2) - 0.5) * step, width / 2)
