"""Gaussian kernel sums in plain float64 NumPy, against which every answer is checked.

Samples are `(n, d)`. `scale` is a matrix H, with H Hᵀ the kernel's covariance, and `h` holds one
bandwidth per column.
"""

from collections.abc import Iterator

import numpy as np

BLOCK_ELEMENTS = 2**18


def compute_relative_error(output: np.ndarray, expected: np.ndarray) -> float:
    """The largest error, absolute for small values and relative for large ones."""
    return float(np.max(np.abs(output - expected) / (1 + np.abs(expected))))


def compute_scaled_log_error(output: np.ndarray, expected: np.ndarray) -> float:
    """The largest error of log densities, scaled so that 1e-3 means 1e-3 + 1e-4·|expected|."""
    return float(np.max(np.abs(output - expected) / (1 + 0.1 * np.abs(expected))))


def logpdf(data: np.ndarray, queries: np.ndarray, scale: np.ndarray) -> np.ndarray:
    sums = np.concatenate([log_sum for _, _, log_sum in _iterate_blocks(data, queries, scale)])
    return sums - _log_normalizer(len(data), scale)


def compute_logpdf_gradients(
    data: np.ndarray, queries: np.ndarray, h: np.ndarray
) -> dict[str, np.ndarray]:
    """The gradients of the queries' total log density with respect to `h` and to the data."""
    h_gradient, data_gradient = np.zeros_like(h), np.zeros_like(data)
    for offsets, normalized_weights, _ in _iterate_blocks(data, queries, np.diag(h)):
        h_gradient += np.sum(normalized_weights * (offsets**2 - 1), axis=(1, 2))
        data_gradient += np.sum(normalized_weights * offsets, axis=1).T
    return {"bandwidth": h_gradient / h, "data": data_gradient / h}


def mlcv(data: np.ndarray, scale: np.ndarray) -> float:
    """Minus the mean leave-one-out log density."""
    sums = np.concatenate([log_sum for _, _, log_sum in _iterate_blocks(data, None, scale)])
    return _log_normalizer(len(data) - 1, scale) - float(sums.mean())


def compute_mlcv_newton_step(data: np.ndarray, h: np.ndarray) -> float:
    """The largest component of Newton's step in log `h`: infinite away from any minimum."""
    n, d = data.shape
    h = np.asarray(h, np.float64)
    if not np.all(np.isfinite(h) & (h > 0)):
        return np.inf
    mean, covariance = np.zeros(d), np.zeros((d, d))
    for offsets, normalized_weights, _ in _iterate_blocks(data, None, np.diag(h)):
        squares = offsets**2
        weighted = normalized_weights * squares
        means = weighted.sum(axis=2)
        mean += means.sum(axis=1) / n
        covariance += (weighted.reshape(d, -1) @ squares.reshape(d, -1).T - means @ means.T) / n
    gradient, hessian = 1 - mean, 2 * np.diag(mean) - covariance
    if not np.all(np.isfinite(hessian)) or np.linalg.eigvalsh(hessian)[0] <= 0:
        return np.inf
    return float(np.max(np.abs(np.linalg.solve(hessian, gradient))))


def compute_lscv_newton_step(x: np.ndarray, y: np.ndarray, h: np.ndarray) -> float:
    """Newton's step in log `h` for Nadaraya-Watson on one column: infinite away from a minimum."""
    h, step = np.asarray(h, np.float64).item(), 0.01
    if not (np.isfinite(h) and h > 0):
        return np.inf
    below, at, above = (_lscv(x, y, h * np.exp(shift)) for shift in (-step, 0, step))
    curvature = below - 2 * at + above
    return step * abs(above - below) / (2 * curvature) if curvature > 0 else np.inf


def compute_cdf_distance(
    draws: np.ndarray, data: np.ndarray, weights: np.ndarray | None, covariance: np.ndarray
) -> float:
    """The largest gap between the draws' cdf and the estimate's, at five points per column."""
    from scipy.special import ndtr

    differences = []
    for drawn_column, column, h in zip(draws.T, data.T, np.sqrt(np.diag(covariance)), strict=True):
        for point in np.quantile(column, [0.02, 0.2, 0.5, 0.8, 0.98]):
            expected = np.average(ndtr((point - column) / h), weights=weights)
            differences.append(abs(np.mean(drawn_column <= point) - expected))
    return float(np.max(differences))


def _lscv(x: np.ndarray, y: np.ndarray, h: float) -> float:
    means = np.concatenate(
        [
            normalized_weights @ y
            for _, normalized_weights, _ in _iterate_blocks(x, None, h * np.eye(1))
        ]
    )
    return float(np.mean((y - means) ** 2))


def _log_normalizer(count: int, scale: np.ndarray) -> float:
    return float(np.log(count) + np.linalg.slogdet(np.sqrt(2 * np.pi) * scale)[1])


def _iterate_blocks(
    data: np.ndarray, queries: np.ndarray | None, scale: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield whitened offsets `(d, b, n)`, the terms normalized by their sum, and the log sums.

    Without queries, the sums are at the data and leave one out.
    """
    sources = np.linalg.solve(scale, data.T)
    targets = sources if queries is None else np.linalg.solve(scale, queries.T)
    size = max(1, BLOCK_ELEMENTS // data.size)
    for start in range(0, targets.shape[1], size):
        offsets = targets[:, start : start + size, None] - sources[:, None, :]
        exponents = -0.5 * np.einsum("kij,kij->ij", offsets, offsets)
        if queries is None:
            np.fill_diagonal(exponents[:, start:], -np.inf)
        peak = exponents.max(axis=1, keepdims=True)
        # The floor changes no sum in float64, and avoids slow subnormal numbers.
        terms = np.exp(np.maximum(exponents - peak, -200))
        total = terms.sum(axis=1, keepdims=True)
        yield offsets, terms / total, (peak + np.log(total)).ravel()
