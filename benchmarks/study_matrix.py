"""The default H beside the others, on random normal mixtures: `python -m benchmarks.study_matrix`.

Each cell is a selector's mean ISE over that of "plugin", as a geometric mean over the mixtures,
and for "auto" also the worst mixture. The ISE is in closed form, without the library.
"""

import argparse

import numpy as np

import jaxkde as jk

SELECTORS = ("plugin", "auto", "normal")
CASES = [(2, 100), (2, 1000), (3, 100), (3, 1000), (5, 400), (10, 400)]


def draw_mixture(rng, d):
    """One to four components, from overlapping to well apart, of unequal sizes and shapes."""
    k = rng.integers(1, 5)
    roots = (np.eye(d) + rng.normal(size=(k, d, d)) * 0.6 / d**0.5) * rng.uniform(0.5, 1, (k, 1, 1))
    means = rng.normal(size=(k, d)) * rng.uniform(1, 4) / d**0.5
    return rng.dirichlet(np.full(k, 4)), means, roots


def compute_mean_normal_pdf(first, second, covariance):
    """The mean of N(a - b; 0, covariance) over all pairs of rows."""
    root = np.linalg.cholesky(covariance)
    a, b = (np.linalg.solve(root, np.atleast_2d(rows).T).T for rows in (first, second))
    squares = (a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1) - 2 * a @ b.T
    return np.exp(-np.minimum(squares, 200) / 2).mean() / np.prod(
        np.diag(root) * (2 * np.pi) ** 0.5
    )


def compute_ise(x, covariance, mixture):
    parts = [(w, mean, root @ root.T) for w, mean, root in zip(*mixture, strict=True)]
    truth = sum(
        v * w * compute_mean_normal_pdf(a, b, s + t) for v, a, s in parts for w, b, t in parts
    )
    overlap = sum(w * compute_mean_normal_pdf(x, mean, covariance + s) for w, mean, s in parts)
    return compute_mean_normal_pdf(x, x, 2 * covariance) - 2 * overlap + truth


def draw_sample(rng, mixture, n):
    weights, means, roots = mixture
    labels = rng.choice(len(weights), n, p=weights)
    noise = rng.normal(size=(n, means.shape[1]))
    return means[labels] + np.einsum("nij,nj->ni", roots[labels], noise)


def compute_ise_ratios(rng, d, n, mixtures, samples, selectors=SELECTORS):
    """Compute mean ISE relative to the first selector, of shape (mixtures, selectors)."""
    rows = []
    for mixture in [draw_mixture(rng, d) for _ in range(mixtures)]:
        errors = [
            [
                compute_ise(x, np.float64(jk.kde(x, name).bandwidth.covariance), mixture)
                for name in selectors
            ]
            for x in [draw_sample(rng, mixture, n) for _ in range(samples)]
        ]
        rows.append(np.mean(errors, axis=0))
    return np.array(rows) / np.array(rows)[:, :1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mixtures", type=int, default=16)
    parser.add_argument("--samples", type=int, default=4, help="of each mixture")
    parser.add_argument("--seed", type=int, default=2024)
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    print('| d | n | `"auto"` | its worst | `"normal"` |\n|---|---|---|---|---|')
    for d, n in CASES:
        ratios = compute_ise_ratios(rng, d, n, options.mixtures, options.samples)
        _, auto, normal = np.exp(np.log(ratios).mean(axis=0))
        print(f"| {d} | {n:,} | {auto:.2f} | {ratios[:, 1].max():.2f} | {normal:.2f} |", flush=True)


if __name__ == "__main__":
    main()
