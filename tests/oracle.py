"""The method's formulas as dense float64 NumPy, sharing no code with the library.

`scale` is the scale matrix H, its diagonal, or one number. `kernel` is a name for the radial
kernel, or a list of names for the product kernel. `widths` multiplies H, one number per row.
"""

import numpy as np
from scipy import integrate, optimize, special, stats

# Each compact kernel is proportional to (1 - u'u) ** power on the closed unit ball.
POWERS = {"uniform": 0, "epanechnikov": 1, "biweight": 2, "triweight": 3}


def log_kernel(u, kernel="gaussian"):
    """Return log K_d(u) for u of shape (..., d)."""
    if not isinstance(kernel, str):
        return sum(log_kernel(u[..., [k]], name) for k, name in enumerate(kernel))
    d, squared_radius = u.shape[-1], np.sum(u**2, axis=-1)
    if kernel == "gaussian":
        return -squared_radius / 2 - d / 2 * np.log(2 * np.pi)
    p = POWERS[kernel]
    log_volume = d / 2 * np.log(np.pi) + special.gammaln(p + 1) - special.gammaln(p + 1 + d / 2)
    return (
        np.where(squared_radius <= 1, special.xlogy(p, np.maximum(1 - squared_radius, 0)), -np.inf)
        - log_volume
    )


def _to_matrix(x):
    x = np.asarray(x, float)
    return x.reshape(len(x), -1)


def _normalize_weights(weights, n):
    weights = np.ones(n) if weights is None else np.asarray(weights, float)
    return weights / weights.sum()


def compute_log_kernel_matrix(data, queries, scale, kernel, widths=None):
    data, queries, scale = _to_matrix(data), _to_matrix(queries), np.asarray(scale, float)
    if scale.ndim < 2:
        scale = np.eye(data.shape[1]) * scale
    widths = np.ones(len(data)) if widths is None else np.asarray(widths, float)
    u = (queries[:, None] - data[None]) @ np.linalg.inv(scale).T / widths[:, None]
    log_volumes = np.linalg.slogdet(scale).logabsdet + data.shape[1] * np.log(widths)
    return log_kernel(u, kernel) - log_volumes


def logpdf(data, queries, scale, kernel="gaussian", weights=None, widths=None):
    with np.errstate(divide="ignore"):
        log_weights = np.log(_normalize_weights(weights, len(data)))
        log_pairs = compute_log_kernel_matrix(data, queries, scale, kernel, widths)
        return special.logsumexp(log_pairs + log_weights, axis=1)


def pdf(data, queries, scale, kernel="gaussian", weights=None, widths=None):
    return np.exp(logpdf(data, queries, scale, kernel, weights, widths))


def loo_logpdf(data, scale, kernel="gaussian", weights=None, widths=None):
    loo_weights = _normalize_weights(weights, len(data)) * (1 - np.eye(len(data)))
    with np.errstate(divide="ignore"):
        log_weights = np.log(loo_weights / loo_weights.sum(axis=1, keepdims=True))
        log_pairs = compute_log_kernel_matrix(data, data, scale, kernel, widths)
        return special.logsumexp(log_pairs + log_weights, axis=1)


def cdf(data, queries, h, kernel="gaussian", weights=None, widths=1.0):
    u = (np.asarray(queries, float)[:, None] - np.asarray(data, float)) / (h * widths)
    if kernel == "gaussian":
        return special.ndtr(u) @ _normalize_weights(weights, len(data))
    shape = POWERS[kernel] + 1
    return stats.beta.cdf(u, shape, shape, loc=-1, scale=2) @ _normalize_weights(weights, len(data))


def compute_adaptive_factors(
    data, scale, kernel="gaussian", weights=None, alpha=0.5, normalize=True
):
    """Return (G / pilot) ** alpha, with G the pilot's weighted geometric mean, or else 1."""
    pilot = pdf(data, data, scale, kernel, weights)
    return ((stats.gmean(pilot, weights=weights) if normalize else 1) / pilot) ** alpha


def draw_from_kernel(rng, count, d, kernel="gaussian"):
    """Draw from K_d, by rejection from the cube where it is compact."""
    if not isinstance(kernel, str):
        return np.hstack([draw_from_kernel(rng, count, 1, name) for name in kernel])
    if kernel == "gaussian":
        return rng.normal(size=(count, d))
    accepted = np.empty((0, d))
    while len(accepted) < count:
        u = rng.uniform(-1, 1, (count, d))
        acceptance_probability = np.exp(log_kernel(u, kernel) - log_kernel(np.zeros(d), kernel))
        accepted = np.vstack([accepted, u[rng.random(count) < acceptance_probability]])
    return accepted[:count]


def predict(x, y, queries, scale, kernel="gaussian", weights=None):
    """Return the Nadaraya-Watson estimate, which is NaN where every kernel value is zero."""
    return _compute_local_means(compute_log_kernel_matrix(x, queries, scale, kernel), y, weights)


def loo_predict(x, y, scale, kernel="gaussian", weights=None):
    log_pairs = compute_log_kernel_matrix(x, x, scale, kernel)
    np.fill_diagonal(log_pairs, -np.inf)
    return _compute_local_means(log_pairs, y, weights)


def regression_lscv(x, y, scale, kernel="gaussian", weights=None):
    """Return the weighted mean squared leave-one-out error, infinite for an isolated row."""
    errors = y - loo_predict(x, y, scale, kernel, weights)
    return _normalize_weights(weights, len(y)) @ np.where(np.isnan(errors), np.inf, errors**2)


def _compute_local_means(log_pairs, y, weights):
    with np.errstate(divide="ignore", invalid="ignore"):
        return special.softmax(log_pairs + np.log(_normalize_weights(weights, len(y))), axis=1) @ y


def mlcv(data, scale, kernel="gaussian", weights=None):
    """Return minus the weighted mean leave-one-out log density."""
    w = _normalize_weights(weights, len(data))
    return -w[w > 0] @ loo_logpdf(data, scale, kernel, weights)[w > 0]


def select_mlcv_covariance(data, structure="full", weights=None):
    """Return the Gaussian kernel covariance that minimises `mlcv`, by the EM fixed point."""
    data = _to_matrix(data)
    n, d = data.shape
    w, differences = _normalize_weights(weights, n), data[:, None] - data[None]
    covariance = np.atleast_2d(np.cov(data.T)) * (4 / (n * (d + 2))) ** (2 / (d + 4))
    for _ in range(5000):
        logits = compute_log_kernel_matrix(
            data, data, np.linalg.cholesky(covariance), "gaussian"
        ) + np.log(w)
        np.fill_diagonal(logits, -np.inf)
        responsibilities = w[:, None] * special.softmax(logits, axis=1)
        full = np.einsum("ij,ijk,ijl->kl", responsibilities, differences, differences)
        previous = covariance
        covariance = {
            "scalar": np.trace(full) / d * np.eye(d),
            "diagonal": np.diag(np.diag(full)),
            "full": full,
        }[structure]
        if np.allclose(covariance, previous, rtol=1e-13, atol=0):
            return covariance
    raise RuntimeError("the fixed point was not reached")


def select_mlcv_bandwidth(data, weights=None):
    """Return the Gaussian h that minimises `mlcv` in one dimension."""
    return np.sqrt(select_mlcv_covariance(data, weights=weights).item())


def minimize_on_grid(criterion, low, high, size=600):
    """Return the best point of a dense geometric grid, and the criterion there."""
    grid = np.geomspace(low, high, size)
    values = [criterion(h) for h in grid]
    return grid[np.argmin(values)], np.min(values)


def minimize_locally(criterion, start):
    """Return the lowest value that a derivative-free search finds from `start`."""
    return optimize.minimize(criterion, start, method="Nelder-Mead").fun


def integrate_radially(function, d, max_radius=np.inf):
    """Integrate a function of the radius over d dimensions."""
    surface = 2 * np.pi ** (d / 2) / special.gamma(d / 2)
    return surface * integrate.quad(lambda r: function(r) * r ** (d - 1), 0, max_radius)[0]


def compute_canonical_factor(kernel, d, product=False):
    """Return the ratio of this kernel's AMISE-optimal bandwidth to the Gaussian's."""
    k, max_radius = 1 if product else d, np.inf if kernel == "gaussian" else 1.0

    def density(r):
        return np.exp(log_kernel(r * np.eye(k)[0], kernel))

    roughness = integrate_radially(lambda r: density(r) ** 2, k, max_radius) ** (d / k)
    variance = integrate_radially(lambda r: r**2 * density(r), k, max_radius) / k
    return ((4 * np.pi) ** (d / 2) * roughness / variance**2) ** (1 / (d + 4))


def compute_directional_derivative(function, x, direction, step=1e-5):
    """Return the directional derivative, by central differences."""
    return (function(x + step * direction) - function(x - step * direction)) / (2 * step)


def gradient(function, x, step=1e-5):
    """Return the gradient or Jacobian, by central differences; the axes of x come first."""
    x = np.asarray(x, float)
    derivatives = np.array(
        [
            compute_directional_derivative(function, x, e.reshape(x.shape), step)
            for e in np.eye(x.size)
        ]
    )
    return derivatives.reshape(x.shape + derivatives.shape[1:])


def hessian(function, x, step=2e-4):
    return gradient(lambda y: gradient(function, y, step), x, step)
