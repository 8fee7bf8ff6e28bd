"""Sums over all pairs of univariate points, computed from their power spectrum.

Σᵢⱼ wᵢ wⱼ k(xᵢ - xⱼ) = ∫₀^∞ |Σᵢ wᵢ exp(iωxᵢ)|² k̂(ω) dω / π, so one FFT covers all kernel widths.
"""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from jaxkde._core.backend import AnyArray, cache_arrays, get_namespace
from jaxkde._core.numerics import stop_gradient

_MIN_CELLS = 2**10
_MAX_CELLS = 2**16
# On the host the required cell count is known, so a larger maximum is affordable.
_MIN_HOST_CELLS = 2**11
_MAX_HOST_CELLS = 2**19
_BANDS_PER_E_FOLD = 12
# At this x, exp(-x / 2) times any power of x in use is negligible, but not subnormal in float32.
_MAX_SQUARE = 150.0


@dataclasses.dataclass(frozen=True)
class Spectrum:
    """A quadrature rule over the positive frequencies. Lengths are in multiples of `cell`."""

    cell: AnyArray
    period: int
    log_frequencies: np.ndarray
    # dω / π at each frequency, and that times the power there.
    measure: np.ndarray
    power: AnyArray

    @classmethod
    def from_gaps(
        cls, gaps: AnyArray, weights: AnyArray, cutoff_radius: AnyArray, max_cell_size: AnyArray
    ) -> "Spectrum":
        """Build from the gaps between sorted points, for kernels that vanish beyond
        `cutoff_radius`.

        Longer gaps are clipped to `cutoff_radius`, so outliers need few cells. Points that still
        do not fit wrap around, which adds a little noise where coarser cells would add bias.
        """
        xp = get_namespace(gaps, weights)
        offsets = xp.cumsum(
            xp.concatenate([xp.zeros(1, gaps.dtype), xp.minimum(gaps, cutoff_radius)])
        )
        length = stop_gradient(offsets[-1] + cutoff_radius)
        if xp is np:
            required_size = max(length / max_cell_size, min(len(weights), _MAX_CELLS))
            period = _round_up_power_of_two(required_size, _MIN_HOST_CELLS, _MAX_HOST_CELLS)
        else:
            period = _round_up_power_of_two(2 * len(weights), _MIN_CELLS, _MAX_CELLS)
        cell = stop_gradient(xp.minimum(length / period, max_cell_size))
        transform = xp.fft.rfft(_bin_cubic_spline(offsets / cell, weights, period))[1:]
        log_frequencies, measure, deconvolution = _get_frequencies(period)
        power = (transform.real**2 + transform.imag**2) * deconvolution
        return cls(cell, period, log_frequencies, measure, power)

    def flatten_above_nyquist(self, step: AnyArray, level: AnyArray) -> "Spectrum":
        """Set the power to `level` above the Nyquist frequency of data rounded to `step`."""
        is_alias = np.exp(self.log_frequencies) * (step / self.cell) > math.pi
        power = get_namespace(self.power).where(is_alias, level * self.measure, self.power)
        return dataclasses.replace(self, power=power)

    def aggregate_bands(self) -> "Spectrum":
        """Aggregate to about 100 log-spaced frequencies, with a relative error of about 0.2%."""
        coordinates, log_frequencies, measure = _get_bands(self.period)
        power = _bin_cubic_spline(coordinates, self.power, len(measure))
        return Spectrum(self.cell, self.period, log_frequencies, measure, power)

    def compute_squared_frequencies(self, log_widths: AnyArray) -> AnyArray:
        """Return (ω g)² for each width g, with the frequencies on a new last axis."""
        xp = get_namespace(log_widths, self.power)
        products = xp.exp(log_widths)[:, None] * np.exp(self.log_frequencies)[None]
        return xp.minimum(products * products, _MAX_SQUARE)

    def log_roughness(self, order: int, log_widths: AnyArray) -> AnyArray:
        """Return log |Σᵢⱼ wᵢ wⱼ φ_g⁽²ˢ⁾(xᵢ - xⱼ)| for each g, which estimates log R(f⁽ˢ⁾)."""
        xp, squares = (
            get_namespace(log_widths, self.power),
            self.compute_squared_frequencies(log_widths),
        )
        terms = xp.exp(-squares / 2) * self.power[None]
        for _ in range(order):
            terms = terms * squares
        return xp.log(terms.sum(axis=1)) - 2 * order * log_widths


def _round_up_power_of_two(required_size: float, min_size: int, max_size: int) -> int:
    return 1 << math.ceil(math.log2(min(max(required_size, min_size), max_size)))


def _bin_cubic_spline(coordinates: AnyArray, values: AnyArray, size: int) -> AnyArray:
    """Bin `values` onto a periodic grid, with cubic B-splines centred on `coordinates` + 1."""
    xp = get_namespace(coordinates)
    floor = xp.floor(stop_gradient(coordinates))
    fraction, first = coordinates - floor, floor.astype(np.intp if xp is np else np.int32) % size
    complement = 1 - fraction
    outer = [complement * complement * complement / 6, fraction * fraction * fraction / 6]
    inner = [
        2 / 3 - fraction * fraction + 3 * outer[1],
        2 / 3 - complement * complement + 3 * outer[0],
    ]
    contributions = [weight * values for weight in (outer[0], *inner, outer[1])]
    if get_namespace(coordinates, values) is np:
        totals: list[AnyArray] = [np.bincount(first, weight, size) for weight in contributions]
    else:  # One scatter of rows is faster than four scatters of scalars.
        rows = jnp.stack(contributions, axis=1)
        totals = list(jnp.zeros((size, 4), rows.dtype).at[first].add(rows).T)
    concatenate = get_namespace(totals[0]).concatenate
    return sum(concatenate([part[size - k :], part[: size - k]]) for k, part in enumerate(totals))


@cache_arrays
def _get_frequencies(period: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the log frequencies, their measure, and the measure divided by the spline's power."""
    cycles = np.arange(1, period // 2 + 1) / period
    measure = np.full(len(cycles), 2 / period)
    return np.log(2 * math.pi * cycles), measure, measure / np.sinc(cycles) ** 8


@cache_arrays
def _get_bands(period: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each frequency's band coordinate, and the bands' log frequencies and measure."""
    log_frequencies, measure, _ = _get_frequencies(period)
    coordinates = (log_frequencies - log_frequencies[0]) * _BANDS_PER_E_FOLD
    size = int(coordinates[-1]) + 4
    centres = log_frequencies[0] + (np.arange(size) - 1) / _BANDS_PER_E_FOLD
    return coordinates, centres, _bin_cubic_spline(coordinates, measure, size)
