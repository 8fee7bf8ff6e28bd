"""Held-out log density of the selectors in many columns: `python -m benchmarks.study_likelihood`.

A cell is the mean held-out log density less that of one cross-validated width on standardised
columns, in nats. For heavy tails it is the median, less that of "robust". The densities and the
baseline are computed in NumPy, without the library.
"""

import argparse
import warnings

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp
from sklearn import datasets

import jaxkde as jk

TEST_ROW_COUNT = 1000
# The baseline scores this many left-out rows against all others.
MAX_QUERY_COUNT = 1000
# "mlcv" costs n² pairs per step, so it is skipped for larger samples.
MAX_MLCV_ROWS = 2000
TABLES = ("iris", "wine", "wine, one class", "diabetes", "breast_cancer", "digits")
CASES = [
    ("normal", 40, 5),
    ("normal", 40, 100),
    ("normal", 1000, 20),
    ("normal", 100_000, 30),
    ("correlated", 60, 10),
    ("correlated", 1000, 50),
    ("clusters", 100, 8),
    ("clusters", 1000, 5),
    ("clusters", 1000, 100),
    ("clusters", 100_000, 12),
    ("curve", 1000, 10),
    ("curve", 30_000, 20),
    ("log-normal", 1000, 5),
    ("log-normal", 100_000, 10),
    ("Student's t(3)", 1000, 30),
    ("Cauchy", 1000, 10),
]
HEAVY_TAILS = ("log-normal", "Student's t(3)", "Cauchy")


def draw_rows(rng, name, n, d):
    """Draw (n, d) rows from the distribution `name` of `CASES`."""
    noise = rng.normal(size=(n, d))
    match name:
        case "normal":
            return noise
        case "correlated":
            return noise + 2 * rng.normal(size=(n, 3)) @ rng.normal(size=(3, d))
        case "clusters":
            labels = rng.integers(8, size=n)
            return (
                4 * rng.normal(size=(8, d))[labels] + rng.uniform(0.5, 1.5, (8, 1))[labels] * noise
            )
        case "curve":
            phases = rng.uniform(size=(n, 1)) * rng.uniform(3, 20, d) + rng.uniform(0, 6, d)
            return np.sin(phases) + 0.03 * noise
        case "log-normal":
            return np.exp(1.5 * noise)
    return rng.standard_t({"Student's t(3)": 3, "Cauchy": 1}[name], (n, d))


def split_table(rng, name):
    """Split one of scikit-learn's tables 2:1, without the columns that are constant in training."""
    x, labels = getattr(datasets, f"load_{name.split(',')[0]}")(return_X_y=True)
    x = rng.permutation(x[labels == 0] if name.endswith("one class") else x)
    count = -(-2 * len(x) // 3)
    x = x[:, np.ptp(x[:count], axis=0) > 0]
    return x[:count], x[count:]


def compute_squared_distances(queries, rows):
    return (queries**2).sum(axis=1)[:, None] + (rows**2).sum(axis=1) - 2 * queries @ rows.T


def compute_logpdf(train, test, covariance):
    """Compute the log density at `test` of the Gaussian estimate with H = `covariance`."""
    root = np.linalg.cholesky(covariance)
    test, train = (np.linalg.solve(root, (x - np.median(train, 0)).T).T for x in (test, train))
    sums = [
        logsumexp(-compute_squared_distances(queries, train) / 2, axis=1)
        for queries in np.array_split(test, -(-len(test) // 50))
    ]
    return (
        np.concatenate(sums) - np.log(len(train)) - np.log(np.diag(root) * (2 * np.pi) ** 0.5).sum()
    )


def select_single_width(train):
    """Compute the H of the leave-one-out optimal width on standardised columns."""
    z = (train - train.mean(axis=0)) / train.std(axis=0)
    nearest = []
    for indices in np.array_split(np.arange(min(len(z), MAX_QUERY_COUNT)), 20):
        distances = compute_squared_distances(z[indices], z)
        distances[np.arange(len(indices)), indices] = np.inf
        count = min(len(z) - 1, 2000)  # Rows beyond these neighbours have negligible weight.
        nearest.append(np.partition(distances, count, axis=1)[:, :count])
    distances = np.concatenate(nearest)

    def compute_loss(log_width):
        exponents = -distances / (2 * np.exp(2 * log_width))
        return z.shape[1] * log_width - logsumexp(exponents, axis=1).mean()

    result = minimize_scalar(compute_loss, bounds=(-5, 1), options={"xatol": 0.005})
    return np.diag(train.var(axis=0)) * np.exp(2 * result.x)


def select_covariance(train, selector):
    return np.float64(jk.kde(train, selector).bandwidth.covariance)


def compute_gains(train, test, selectors, has_heavy_tails=False):
    """Compute each selector's held-out log density relative to the baseline."""
    summarise = np.median if has_heavy_tails else np.mean
    baseline = select_covariance(train, "robust") if has_heavy_tails else select_single_width(train)
    covariances = [baseline, *(select_covariance(train, selector) for selector in selectors)]
    scores = np.array([summarise(compute_logpdf(train, test, each)) for each in covariances])
    return scores[1:] - scores[0]


def print_row(name, splits, selectors):
    n, d = splits[0][0].shape
    has_heavy_tails = name in HEAVY_TAILS
    skip_mlcv = n > MAX_MLCV_ROWS or has_heavy_tails
    used = [selector for selector in selectors if selector != "mlcv" or not skip_mlcv]
    gains = np.mean([compute_gains(*split, used, has_heavy_tails) for split in splits], axis=0)
    cells = {selector: f"{gain:+.2f}" for selector, gain in zip(used, gains, strict=True)}
    columns = " | ".join(cells.get(selector, "") for selector in selectors)
    print(f"| {name.replace('_', ' ')} | {n:,} | {d} | {columns} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=3, help="per case of up to 2,000 rows")
    parser.add_argument("--seed", type=int, default=2024)
    parser.add_argument("--selectors", nargs="+", default=["auto", "mlcv"])
    options = parser.parse_args()
    warnings.simplefilter("ignore", jk.ConvergenceWarning)
    rng, selectors = np.random.default_rng(options.seed), options.selectors
    print("| Data | n | d | " + " | ".join(f'`"{selector}"`' for selector in selectors) + " |")
    print("|---" * (3 + len(selectors)) + "|")
    for name in TABLES:
        print_row(name, [split_table(rng, name) for _ in range(options.samples)], selectors)
    for name, n, d in CASES:
        count = options.samples if n <= MAX_MLCV_ROWS else 1
        samples = [draw_rows(rng, name, n + TEST_ROW_COUNT, d) for _ in range(count)]
        print_row(name, [(x[:n], x[n:]) for x in samples], selectors)


if __name__ == "__main__":
    main()
