"""Closed-form errors of the Gaussian kernel for a normal mixture, in any dimension."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxkde._core.numerics import matmul
from jaxkde.theory._mixture import NormalMixture, compute_convolved_pdf, compute_normal_logpdf


@jax.jit
def compute_gaussian_mise(scale: Array, n: Array, mixture: NormalMixture) -> Array:
    """Compute MISE = (R(K) / |H| - wᵀ Ω₂ w) / n + wᵀ (Ω₂ - 2 Ω₁ + Ω₀) w.

    Here (Ωₐ)ₖₗ = N(μₖ - μₗ; 0, Σₖ + Σₗ + a H Hᵀ).
    """
    kernel_covariance, component_count, d = matmul(scale, scale.T), len(mixture.weights), len(scale)
    differences = (mixture.offsets[:, None] - mixture.offsets[None]).reshape(component_count**2, d)
    covariance_sums = (mixture.covariances[:, None] + mixture.covariances[None]).reshape(
        component_count**2, d, d
    )
    squared_mean, squared_bias = matmul(
        jax.vmap(_compute_pair_terms, (0, 0, None), 1)(
            differences, covariance_sums, kernel_covariance
        ),
        jnp.outer(mixture.weights, mixture.weights).ravel(),
    )
    kernel_roughness = jnp.exp(compute_normal_logpdf(jnp.zeros((1, d)), 2 * kernel_covariance)[0])
    return (kernel_roughness - squared_mean) / n + squared_bias


def compute_mixture_roughness(mixture: NormalMixture) -> Array:
    """Compute R(f) = wᵀ Ω₀ w."""
    overlaps = jax.vmap(
        lambda mean, covariance: compute_convolved_pdf(mixture, mean[None], covariance)[0]
    )
    return matmul(mixture.weights, overlaps(mixture.offsets, mixture.covariances))


def _compute_pair_terms(
    difference: Array, covariance_sum: Array, kernel_covariance: Array
) -> Array:
    """Compute Ω₂ and Ω₂ - 2 Ω₁ + Ω₀ for one pair of components.

    The difference cancels for small H. There it is Ω₀ ((eᵃ - 1)² + e²ᵃ (eᵇ - 1)), where a and b,
    the first and second differences of log Ω, have forms that do not cancel.
    """
    omega0, omega1, omega2 = (
        jnp.exp(compute_normal_logpdf(difference[None], covariance_sum + a * kernel_covariance)[0])
        for a in range(3)
    )
    cholesky, identity = jnp.linalg.cholesky(covariance_sum), jnp.eye(len(difference))
    z = solve_triangular(cholesky, difference, lower=True)
    ratio = solve_triangular(
        cholesky, solve_triangular(cholesky, kernel_covariance, lower=True).T, lower=True
    )
    # A wide kernel does not use this branch, and must not get a NaN gradient from it.
    is_narrow = jnp.trace(ratio) * (1 + (z * z).sum()) < 1
    ratio = jnp.where(is_narrow, ratio, 0)
    damped1, damped2 = (jnp.linalg.solve(identity + a * ratio, ratio) for a in (1, 2))
    first = (matmul(z, matmul(damped1, z)) - _log_det_1p(ratio)) / 2
    second = (
        -matmul(matmul(damped1, z), matmul(damped2, z)) - _log_det_1p(-matmul(damped1, damped1)) / 2
    )
    stable = omega0 * (jnp.expm1(first) ** 2 + jnp.exp(2 * first) * jnp.expm1(second))
    return jnp.stack([omega2, jnp.where(is_narrow, stable, omega2 - 2 * omega1 + omega0)])


def _log_det_1p(matrix: Array) -> Array:
    """log |I + M|, by an elimination that never adds a small entry to 1."""
    pivots = []
    for _ in range(len(matrix)):
        pivots.append(matrix[0, 0])
        matrix = matrix[1:, 1:] - jnp.outer(matrix[1:, 0], matrix[0, 1:]) / (1 + matrix[0, 0])
    return jnp.log1p(jnp.stack(pivots)).sum()
