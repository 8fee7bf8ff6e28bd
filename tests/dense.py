"""Dense float64 kernels for periodic and discrete columns, and local polynomials."""

import itertools

import numpy as np

from tests import oracle


def compute_continuous_kernel(queries, x, h, kernel="gaussian", period=None):
    """Compute the kernel matrix, of shape (queries, observations)."""
    period_shifts = np.arange(-12, 13) * period if period else np.zeros(1)
    differences = np.subtract.outer(queries, x)
    differences = differences % period if period else differences
    return (
        np.exp(
            oracle.log_kernel((differences[..., None] + period_shifts)[..., None] / h, kernel)
        ).sum(-1)
        / h
    )


def compute_unordered_kernel(query_levels, source_levels, smoothing, size):
    return np.where(
        np.equal.outer(query_levels, source_levels), 1 - smoothing, smoothing / (size - 1)
    )


def compute_ordered_kernel(query_levels, source_levels, smoothing, size):
    table = np.empty((size, size))
    for i, j in itertools.product(range(size), repeat=2):
        table[i, j] = 1 - smoothing if i == j else smoothing / 2 ** (abs(i - j) + (abs(i - j) <= j))
    return (table / table.sum(axis=0))[np.ix_(query_levels, source_levels)]


def mlcv(kernel_matrix, weights):
    loo_weights = weights * (1 - np.eye(len(weights)))
    return -np.average(
        np.log((kernel_matrix * loo_weights).sum(1) / loo_weights.sum(1)), weights=weights
    )


def compute_smoother_matrix(kernel_matrix, differences, degree):
    """Compute the weights on y per query and monomial.

    `differences` is x - query, of shape (m, n, d).
    """
    powers = [
        columns
        for k in range(degree + 1)
        for columns in itertools.combinations_with_replacement(range(differences.shape[2]), k)
    ]
    design = np.stack([differences[..., list(columns)].prod(axis=2) for columns in powers], axis=2)
    sqrt_weights = np.sqrt(kernel_matrix / kernel_matrix.max(axis=1, keepdims=True))
    return np.linalg.pinv(design * sqrt_weights[..., None]) * sqrt_weights[:, None]


def integrate_on_grid(values, axes):
    """Integrate `values` over its leading `axes` by Simpson's rule."""
    from scipy import integrate

    for axis in axes:
        values = integrate.simpson(np.asarray(values, float), x=np.asarray(axis, float), axis=0)
    return values
