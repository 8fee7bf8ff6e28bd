"""Selectors for one column that estimate the unknown part of the error from the data.

R_s(g) = |Σᵢⱼ wᵢ wⱼ φ_g⁽²ˢ⁾(xᵢ - xⱼ)|, over all pairs, estimates the roughness R(f⁽ˢ⁾).
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxkde._core.backend import AnyArray, cache_arrays, get_namespace
from jaxkde._core.numerics import matmul
from jaxkde._core.statistics import SampleStatistics
from jaxkde._selection.bandwidth_equations import Equation, Residual, solve_equation
from jaxkde._selection.sorted_sample import SortedSample
from jaxkde.engines._spectrum import Spectrum

_LOG_GAUSSIAN_ROUGHNESS = -math.log(2 * math.sqrt(math.pi))
_ISJ_STAGES = 7

# The default's constants, fitted to the Marron-Wand densities at n = 30, 100 and 1,000.
# The width of a window in log frequency.
_WINDOW_WIDTH = 0.3
# Excess power over the reference is weighted by a logistic function of its z-score, with this
# midpoint and scale.
_LOGISTIC_MIDPOINT, _LOGISTIC_SCALE = 6.0, 3.0
# Most densities are rougher than the normal, so the reference's deviation is reduced by this
# fraction times n^(-1/5).
_REFERENCE_SHRINKAGE = 0.35
# The fraction of the noise that is kept in the power, like a plug-in's diagonal terms.
_RETAINED_NOISE_FRACTION = 0.35


def select_direct_plugin(sample: SortedSample) -> AnyArray:
    """Compute Wand and Jones's two-stage plug-in, h = (2 √π n R₂)^(-1/5)."""
    log_size = get_namespace(sample.size).log(sample.size)
    log_width = (_LOG_GAUSSIAN_ROUGHNESS - log_size - estimate_log_roughness(sample, 2)) / 5
    return sample.scale * get_namespace(log_width).exp(log_width)


def estimate_log_roughness(sample: SortedSample, order: int) -> AnyArray:
    """Estimate log R(f⁽ˢ⁾) in units of the scale, with pilots that cancel the leading biases."""
    max_order = order + 2
    log_roughness = math.log(_compute_derivative_at_zero(max_order)) - (max_order + 0.5) * math.log(
        2
    )
    for stage in (order + 1, order):
        xp = get_namespace(sample.size, log_roughness)
        log_pilot = (
            xp.log(2 * _compute_derivative_at_zero(stage) / sample.size) - log_roughness
        ) / (2 * stage + 3)
        (log_roughness,) = _estimate_log_roughnesses(sample, {stage: xp.exp(log_pilot)})
    return log_roughness


def select_sheather_jones(sample: SortedSample) -> AnyArray:
    """Solve h = (2 √π n R₂(g(h)))^(-1/5), with the pilots and divisor n (n - 1) of R's `bw.SJ`."""
    pilots = {2: 1.24 * sample.size ** (-1 / 7), 3: 1.23 * sample.size ** (-1 / 9)}
    second, third = _estimate_log_roughnesses(sample, pilots)
    return solve_equation(Equation(_make_sheather_jones_residual), sample, second - third)


def select_improved_sheather_jones(sample: SortedSample) -> AnyArray:
    """Find the smallest fixed point of Botev, Grotowski and Kroese's sequence of pilots."""
    return solve_equation(Equation(_make_isj_residual, use_smallest_root=True), sample)


def select_shrunk_spectrum(sample: SortedSample) -> AnyArray:
    """Minimize the exact MISE for a power spectrum shrunk towards that of a normal density.

    Cross-validation uses the empirical power at every frequency, and the normal rule at none. This
    selector weights it by its significance over the noise at nearby frequencies.
    """
    return solve_equation(Equation(_make_shrunk_residual), sample)


def _compute_derivative_at_zero(order: int) -> float:
    """|φ⁽²ˢ⁾(0)|."""
    return math.prod(range(1, 2 * order, 2)) / math.sqrt(2 * math.pi)


def _estimate_log_roughnesses(sample: SortedSample, pilots: dict[int, AnyArray]) -> list[AnyArray]:
    """Estimate log R_s(g) for `pilots` {s: g} of similar size, all in units of the scale."""
    xp, width = get_namespace(sample.gaps, sample.weights), pilots[max(pilots)] * sample.scale
    spectrum = sample.compute_spectrum(9 * width, width / 4)
    log_scale = xp.log(sample.scale / spectrum.cell)
    return [
        spectrum.log_roughness(order, (xp.log(pilot) + log_scale)[None])[0]
        + (2 * order + 1) * log_scale
        for order, pilot in pilots.items()
    ]


def _make_sheather_jones_residual(
    sample: SortedSample, spectrum: Spectrum, log_ratio: AnyArray
) -> Residual:
    xp = get_namespace(spectrum.power)
    log_factor = math.log(1.357) + (log_ratio + 2 * xp.log(sample.scale / spectrum.cell)) / 7
    log_size = 2 * xp.log(sample.size) - xp.log(_count_pairs_per_row(sample))

    def residual(log_widths: AnyArray) -> AnyArray:
        log_roughness = spectrum.log_roughness(2, log_factor + 5 / 7 * log_widths)
        return (_LOG_GAUSSIAN_ROUGHNESS - log_size - log_roughness) / 5 - log_widths

    return residual


def _make_isj_residual(sample: SortedSample, spectrum: Spectrum, _: Any) -> Residual:
    spectrum = spectrum.flatten_above_nyquist(sample.step, 1 / sample.size).aggregate_bands()
    log_size = get_namespace(sample.size).log(sample.size)
    # The roughness of an estimate of width g is a sum over pairs at width √2 g.
    log_sqrt2 = math.log(2) / 2

    def residual(log_widths: AnyArray) -> AnyArray:
        log_roughness = spectrum.log_roughness(_ISJ_STAGES, log_widths + log_sqrt2)
        for order in range(_ISJ_STAGES - 1, 1, -1):
            log_factor = math.log(
                2 / 3 * (1 + 2 ** (-order - 0.5)) * _compute_derivative_at_zero(order)
            )
            log_pilots = (log_factor - log_size - log_roughness) / (2 * order + 3)
            log_roughness = spectrum.log_roughness(order, log_pilots + log_sqrt2)
        return (_LOG_GAUSSIAN_ROUGHNESS - log_size - log_roughness) / 5 - log_widths

    return residual


def _make_shrunk_residual(sample: SortedSample, spectrum: Spectrum, _: Any) -> Residual:
    spectrum = spectrum.flatten_above_nyquist(sample.step, 1 / sample.size).aggregate_bands()
    xp, measure, size = get_namespace(spectrum.power), spectrum.measure, sample.size
    noise = measure / size
    log_deviation = xp.log(
        (1 - _REFERENCE_SHRINKAGE * size**-0.2) * sample.deviation / spectrum.cell
    )
    reference = measure * xp.exp(-spectrum.compute_squared_frequencies(log_deviation[None])[0])
    excess_power = (spectrum.power - noise) * size / _count_pairs_per_row(sample) - reference

    # Noise alone gives the sum over a window G the variance 2 R(f) ∫ G² / n².
    windows, low_passes = _make_windows(
        len(measure), float(np.diff(spectrum.log_frequencies[:2])[0])
    )
    roughness = matmul(low_passes, spectrum.power) + 1 / spectrum.period
    errors = xp.sqrt(2 * roughness * ((windows * windows) @ measure)) / size
    scores = matmul(windows, excess_power) / errors
    empirical_weight = (1 + xp.tanh((scores - _LOGISTIC_MIDPOINT) / (2 * _LOGISTIC_SCALE))) / 2
    signal = reference + empirical_weight * (excess_power + _RETAINED_NOISE_FRACTION * noise)

    def residual(log_widths: AnyArray) -> AnyArray:
        """Minus half the derivative in log h of MISE = ∫ S (1 - K̂)² + (1 - S) K̂² / n."""
        squares = spectrum.compute_squared_frequencies(log_widths)
        attenuation = -xp.expm1(-squares / 2)
        variance, bias = (
            (1 - attenuation) * (noise - signal / size)[None],
            attenuation * signal[None],
        )
        return (squares * (1 - attenuation) * (variance - bias)).sum(axis=1)

    return residual


def _count_pairs_per_row(sample: SortedSample) -> AnyArray:
    """Return n - 1, at least 0.5: one dominant weight would otherwise make it zero."""
    return get_namespace(sample.size).maximum(sample.size - 1, 0.5)


@cache_arrays
def _make_windows(band_count: int, spacing: float) -> tuple[np.ndarray, np.ndarray]:
    """Make two (band_count, band_count) matrices: a Gaussian window and a low-pass per band."""
    distances = spacing * (np.arange(band_count)[None] - np.arange(band_count)[:, None])
    exponents = (distances / _WINDOW_WIDTH) ** 2 / 2, np.exp(2 * distances)
    # Truncate, since arithmetic on subnormal numbers is slow.
    nearby, below = (np.where(exponent < 20, np.exp(-exponent), 0) for exponent in exponents)
    return nearby, below


def _make_statistics_selector(
    selector: Callable[[SortedSample], AnyArray],
    make_sample: Callable[[SampleStatistics, AnyArray], SortedSample],
) -> Callable[[SampleStatistics, AnyArray], AnyArray]:
    def select_widths(statistics: SampleStatistics, floor: AnyArray) -> AnyArray:
        return selector(make_sample(statistics, 2 * floor[0]))[None]

    return select_widths


# These resolve fine structure, so repeated rows must be discounted or h collapses to zero.
SPECTRAL_SELECTORS = {"isj": select_improved_sheather_jones, "auto": select_shrunk_spectrum}

# Each maps the statistics and half the rounding step (in data units) to h in `statistics.units`.
PLUGINS = {
    "sheather_jones": _make_statistics_selector(
        select_sheather_jones, SortedSample.from_statistics
    ),
    "plugin": _make_statistics_selector(select_direct_plugin, SortedSample.from_statistics),
    **{
        name: _make_statistics_selector(selector, SortedSample.from_discounted_statistics)
        for name, selector in SPECTRAL_SELECTORS.items()
    },
}
