"""How close each selector comes to the best bandwidth: `python -m benchmarks.study`.

A selector's ISE ratio on a density is its mean ISE over the mean of each sample's smallest ISE.
The ISE is computed here, from characteristic functions, without the library.
"""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import jaxkde as jk
from jaxkde import theory

SELECTORS = ("auto", "isj", "sheather_jones", "plugin", "lscv", "mlcv", "bcv", "scv", "silverman")
SIZES = (100, 1_000)
MARRON_WAND = [
    "normal",
    "skewed",
    "strongly skewed",
    "kurtotic",
    "outlier",
    "bimodal",
    "separated bimodal",
    "skewed bimodal",
    "trimodal",
    "claw",
    "double claw",
    "asymmetric claw",
    "asymmetric double claw",
    "smooth comb",
    "discrete comb",
]
CELLS = 2**15
WIDTHS = np.geomspace(0.003, 3, 140)


@dataclass(frozen=True)
class Density:
    """`period` is a length beyond which the density may wrap round with no effect on the ISE."""

    draw: Callable[[np.random.Generator, int], np.ndarray]
    characteristic: Callable[[np.ndarray], np.ndarray]
    roughness: float | None = None
    period: float = 32.0


def make_mixture(weights, means, scales, period=32.0) -> Density:
    weights, means, scales = (np.ravel(part).astype(float) for part in (weights, means, scales))
    weights /= weights.sum()

    def draw(rng, n):
        labels = rng.choice(len(weights), n, p=weights)
        return rng.normal(means[labels], scales[labels])

    def characteristic(t):
        return np.exp(1j * np.outer(t, means) - np.outer(t, scales) ** 2 / 2) @ weights

    return Density(draw, characteristic, period=period)


def marron_wand(k: int) -> Density:
    density = theory.marron_wand(k)
    return make_mixture(density.weights, density.origin + density.offsets, density.factors)


def make_rounded(density: Density, step: float) -> Density:
    return Density(
        lambda rng, n: step * np.round(density.draw(rng, n) / step), density.characteristic
    )


def make_repeated(density: Density) -> Density:
    """Each row one to six times, as in a Markov chain."""

    def draw(rng, n):
        return np.repeat(density.draw(rng, n), rng.integers(1, 7, n))[:n]

    return Density(draw, density.characteristic)


# None of these had a part in fitting the constants of "auto".
HELD_OUT = {
    "Cauchy": Density(lambda r, n: r.standard_cauchy(n), lambda t: np.exp(-t), period=512),
    "Student's t(3)": Density(
        lambda r, n: r.standard_t(3, n),
        lambda t: (1 + 3**0.5 * t) * np.exp(-(3**0.5) * t),
        None,
        128,
    ),
    "Laplace": Density(lambda r, n: r.laplace(size=n), lambda t: 1 / (1 + t * t), 1 / 4),
    "gamma(3)": Density(lambda r, n: r.gamma(3, size=n), lambda t: (1 - 1j * t) ** -3, 3 / 16),
    "exponential": Density(lambda r, n: r.exponential(size=n), lambda t: 1 / (1 - 1j * t), 1 / 2),
    "uniform": Density(lambda r, n: r.uniform(-1, 1, n), lambda t: np.sinc(t / np.pi), 1 / 2),
    "far clusters": make_mixture([2, 1], [0, 10_048], [1, 0.5], period=128),
    "2% far outliers": make_mixture([49, 1], [0, 0], [1, 300], period=512),
    "bimodal, rounded to 0.1": make_rounded(marron_wand(6), 0.1),
    "bimodal, repeated rows": make_repeated(marron_wand(6)),
}


class SpectralError:
    """The ISE of estimates of `density`, from their Fourier coefficients on `CELLS` cells."""

    def __init__(self, density: Density):
        self.period = density.period
        self.frequencies = 2 * np.pi / density.period * np.arange(CELLS // 2)
        self.truth = density.characteristic(self.frequencies).conj()
        self.measure = np.where(self.frequencies > 0, 2, 1) / density.period
        self.roughness = density.roughness or self.measure @ abs(self.truth) ** 2
        self.candidate_filters = self.make_filters(WIDTHS)

    def make_filters(self, widths) -> np.ndarray:
        return np.exp(-np.minimum(np.outer(widths, self.frequencies) ** 2 / 2, 100))

    def compute_coefficients(self, x, weights=None) -> np.ndarray:
        cells = np.rint(np.float64(x) * CELLS / self.period).astype(int) % CELLS
        masses = np.bincount(cells, weights, minlength=CELLS)
        return np.fft.rfft(masses / masses.sum())[:-1]

    def compute_ise(self, coefficients, widths=None) -> np.ndarray:
        """Compute the ISE after Gaussian smoothing with each of `widths`, by default `WIDTHS`."""
        filters = self.candidate_filters if widths is None else self.make_filters(widths)
        power = self.measure * abs(coefficients) ** 2
        overlap = self.measure * (coefficients * self.truth.conj()).real
        return (
            np.einsum("ij,ij,j->i", filters, filters, power)
            - 2 * filters @ overlap
            + self.roughness
        )


def compute_ise_ratios(
    density: Density, n: int, samples: int, rng, selectors=SELECTORS
) -> np.ndarray:
    error, selected, best = SpectralError(density), [], []
    for _ in range(samples):
        x = density.draw(rng, n)
        coefficients = error.compute_coefficients(x)
        widths = [np.asarray(jk.kde(x, name).bandwidth.h) for name in selectors]
        selected.append(error.compute_ise(coefficients, widths))
        best.append(error.compute_ise(coefficients).min())
    return np.mean(selected, axis=0) / np.mean(best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=100, help="for each density and size")
    parser.add_argument("--seed", type=int, default=2024)
    parser.add_argument("--selectors", nargs="+", default=SELECTORS)
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    warnings.simplefilter("ignore", jk.ConvergenceWarning)

    def print_row(name, ratios):
        pairs = [" / ".join(f"{ratio:.2f}" for ratio in column) for column in ratios.T]
        print("|", " | ".join([name, *pairs]), "|", flush=True)

    print("| Density |", " | ".join(f'`"{name}"`' for name in options.selectors), "|")
    print("|---" * (1 + len(options.selectors)) + "|")
    standard = {f"{k}. {name}": marron_wand(k) for k, name in enumerate(MARRON_WAND, 1)}
    for title, densities in (("Marron-Wand", standard), ("the others", HELD_OUT)):
        rows = []
        for name, density in densities.items():
            ratios = [
                compute_ise_ratios(density, n, options.samples, rng, options.selectors)
                for n in SIZES
            ]
            rows.append(np.array(ratios))
            print_row(name, rows[-1])
        print_row(f"**mean of {title}**", np.mean(rows, axis=0))


if __name__ == "__main__":
    main()
