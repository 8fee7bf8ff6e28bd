"""Samples that are hard to bin, and the error tolerances of an approximate engine."""

import numpy as np

SAMPLE_KINDS = ("normal", "cauchy", "lognormal", "outliers", "clusters", "ties", "spike")


def draw_hard_sample(kind, n, d, seed=0):
    """Draw a sample whose central mass has a width of about one; the shape is (n,) when d is 1."""
    rng = np.random.default_rng(seed)
    z, row = rng.normal(size=(n, d)), np.arange(n)[:, None]
    x = {
        "normal": z,
        "cauchy": rng.standard_cauchy((n, d)),
        "lognormal": np.exp(3 * z),
        "outliers": np.where(row < 5, 1e3 * z, z),
        "clusters": z + 500.0 * (row % 3),
        "ties": np.round(z, 1),
        "spike": np.where(row % 2, z, 0.02 * z),
    }[kind]
    return x[:, 0] if d == 1 else x


def draw_weights(n, seed=0, spread=1.0):
    return np.exp(spread * np.random.default_rng([seed, 1]).normal(size=n))


def draw_queries(x, h, seed=0):
    """Draw one query per row, at 0.3 (80%), 3 (15%) or 30 (5%) times `h` from it."""
    rng = np.random.default_rng([seed, 2])
    distances = rng.choice([0.3, 3.0, 30.0], len(x), p=[0.8, 0.15, 0.05])
    return x + h * (rng.normal(size=x.shape).T * distances).T


def draw_responses(x, seed=0):
    first = x.reshape(len(x), -1)[:, 0]
    return np.sin(3 * first) + 0.3 * np.random.default_rng([seed, 3]).normal(size=len(x))


def assert_logs_within_tolerance(actual, exact):
    np.testing.assert_allclose(actual, exact, rtol=1e-4, atol=1e-3)


def assert_grid_within_tolerance(actual, exact):
    assert np.min(actual) >= 0
    np.testing.assert_allclose(actual, exact, rtol=0, atol=1e-3 * np.max(exact))
