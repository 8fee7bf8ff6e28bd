"""The error of `debias`, beside its pilot's and getdist's: `python -m benchmarks.study_debias`.

The first table has the ISE ratios of `benchmarks.study`. The others have the mean ISE over that of
the "auto" pilot. The constants of `debias` were fitted with the seeds 1 and 2.
"""

import argparse
import contextlib
import io

import numpy as np

import jaxkde as jk
from benchmarks import study, study_matrix

SIZES = (1_000, 10_000)
MATRIX_CASES = [(d, n) for d in (2, 3, 5, 8) for n in (200, 1_500)]
OTHER_DENSITIES = ("Student's t(3)", "Laplace", "gamma(3)", "exponential", "far clusters")
NODE_COUNT = 1024
# Exact sums over 10,000 rows would take most of the time, and give the same ratios.
ENGINE = jk.engines.Auto(exact_pairs=10**7)
# Per name: a sampler, an unnormalized density, bounds or None if periodic, and the upper limit.
RESTRICTED_DENSITIES = {
    "exponential": (lambda r, n: r.exponential(size=n), lambda x: np.exp(-x), (0, None), 12),
    "half-normal": (lambda r, n: abs(r.normal(size=n)), lambda x: np.exp(-x * x / 2), (0, None), 6),
    "gamma(2)": (lambda r, n: r.gamma(2, size=n), lambda x: x * np.exp(-x), (0, None), 15),
    "uniform": (lambda r, n: r.random(n), np.ones_like, (0, 1), 1),
    "beta(1, 3)": (lambda r, n: r.beta(1, 3, n), lambda x: (1 - x) ** 2, (0, 1), 1),
    "beta(2, 5)": (lambda r, n: r.beta(2, 5, n), lambda x: x * (1 - x) ** 4, (0, 1), 1),
    "von Mises(2)": (
        lambda r, n: r.vonmises(0, 2, n),
        lambda x: np.exp(2 * np.cos(x)),
        None,
        2 * np.pi,
    ),
}


def compute_getdist_ise(error: study.SpectralError, x: np.ndarray) -> float:
    import getdist

    with contextlib.redirect_stdout(io.StringIO()):
        estimate = getdist.MCSamples(samples=x[:, None], names=["x"]).get1DDensity("x")
    step = error.period / study.CELLS
    nodes = step * np.arange(np.ceil(estimate.x[0] / step), np.floor(estimate.x[-1] / step))
    return error.compute_ise(error.compute_coefficients(nodes, estimate.Prob(nodes)), [0])[0]


def compute_ise_ratios(density: study.Density, n: int, samples: int, rng, with_getdist: bool):
    """Compute the ISE ratios of `debias`, its pilot and getdist; the last is NaN if omitted."""
    error, rows = study.SpectralError(density), []
    for _ in range(samples):
        x = density.draw(rng, n)
        pilot, coefficients = jk.kde(x, engine=ENGINE), error.compute_coefficients(x)
        model = jk.debias(pilot)
        rows.append(
            [
                error.compute_ise(error.compute_coefficients(model.data), model.bandwidth.h)[0],
                error.compute_ise(coefficients, pilot.bandwidth.h)[0],
                compute_getdist_ise(error, x) if with_getdist else np.nan,
                error.compute_ise(coefficients).min(),
            ]
        )
    means = np.mean(rows, axis=0)
    return means[:-1] / means[-1]


def compute_mixture_ratio(rng, d: int, n: int, samples: int) -> float:
    """Compute the mean ISE of `debias` over the pilot's, for one random normal mixture."""
    mixture, errors = study_matrix.draw_mixture(rng, d), np.zeros(2)
    for _ in range(samples):
        pilot = jk.kde(study_matrix.draw_sample(rng, mixture, n))
        for index, model in enumerate([jk.debias(pilot), pilot]):
            rows, covariance = np.float64(model.data), np.float64(model.bandwidth.covariance)
            errors[index] += study_matrix.compute_ise(rows, covariance, mixture)
    return errors[0] / errors[1]


def compute_restricted_ratio(rng, name: str, n: int, samples: int) -> float:
    """Compute the mean ISE of `debias` over the pilot's, on a bounded or periodic column."""
    draw, compute_density, bounds, end = RESTRICTED_DENSITIES[name]
    nodes, errors = (np.arange(NODE_COUNT) + 0.5) * end / NODE_COUNT, np.zeros(2)
    truth = compute_density(nodes) / (end * compute_density(nodes).mean())
    for _ in range(samples):
        pilot = jk.kde(draw(rng, n), bounds=bounds, periods=None if bounds else end)
        errors += [np.mean((model.pdf(nodes) - truth) ** 2) for model in (jk.debias(pilot), pilot)]
    return errors[0] / errors[1]


def print_univariate_table(rng, samples: int) -> None:
    def print_row(name, ratios):
        cells = [" / ".join(f"{ratio:.2f}" for ratio in column) for column in ratios.T]
        print("|", " | ".join([name, *cells]).replace("nan / nan", ""), "|", flush=True)

    def measure_density(name, density, with_getdist):
        ratios = np.array(
            [compute_ise_ratios(density, n, samples, rng, with_getdist) for n in SIZES]
        )
        print_row(name, ratios)
        return ratios

    print('| Density, n = 1,000 / 10,000 | `debias` | `"auto"` | getdist |\n|---|---|---|---|')
    rows = [
        measure_density(f"{k}. {name}", study.marron_wand(k), True)
        for k, name in enumerate(study.MARRON_WAND, 1)
    ]
    print_row("**mean of Marron-Wand**", np.mean(rows, axis=0))
    for name in OTHER_DENSITIES:
        measure_density(name, study.HELD_OUT[name], False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=50, help="for each density and size")
    parser.add_argument("--mixtures", type=int, default=16, help="with two samples of each")
    parser.add_argument("--seed", type=int, default=2024)
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    print_univariate_table(rng, options.samples)

    print("\n| d | n | geometric mean | worst mixture |\n|---|---|---|---|")
    for d, n in MATRIX_CASES:
        ratios = [compute_mixture_ratio(rng, d, n, 2) for _ in range(options.mixtures)]
        print(
            f"| {d} | {n:,} | {np.exp(np.log(ratios).mean()):.2f} | {max(ratios):.2f} |", flush=True
        )

    print("\n| Bounded or periodic density | n = 1,000 |\n|---|---|")
    for name in RESTRICTED_DENSITIES:
        ratio = compute_restricted_ratio(rng, name, 1_000, options.samples)
        print(f"| {name} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
