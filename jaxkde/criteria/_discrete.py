"""Cross-validation criteria of smoothed counts.

With n observations a criterion varies by as little as 1 / n² from zero smoothing to its optimum.
Each therefore has a search objective: an increasing affine function of it, free of cancellation.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._core.discrete_kernels import sum_other_counts
from jaxkde._core.numerics import nan_unless
from jaxkde._estimators.discrete import Discrete, make_kernel

MIN_OBSERVATIONS = 2
# Below this, each term of the series for log(1 + x) - x adds one decimal digit.
_MAX_SERIES_ARGUMENT = 0.1
# Below this, the second derivative of the logarithm, -1 / x², is close to overflow in float32.
_MIN_LINEAR_COUNT = 1e-15


@jax.jit
def mlcv(model: Discrete) -> Array:
    """-Σⱼ (nⱼ / n) log p̂₋ⱼ, where p̂₋ⱼ is level j's probability without one of its observations."""
    counts, total = model.counts, _sum_counts(model)
    log_pmf = _compute_log_loo_counts(model) - jnp.log(total - _get_held_out_counts(model))
    return -(counts * log_pmf).sum() / total


@jax.jit
def lscv(model: Discrete) -> Array:
    """Σⱼ p̂ⱼ² - 2 Σⱼ (nⱼ / n) p̂₋ⱼ."""
    counts, total = model.counts, _sum_counts(model)
    loo_pmf = _compute_loo_counts(model) / (total - _get_held_out_counts(model))
    return (model.pmf**2).sum() - 2 * (counts * loo_pmf).sum() / total


def compute_mlcv_objective(model: Discrete) -> Array:
    """Compute n · `mlcv` + Σⱼ (n p̂ⱼ - nⱼ), up to a constant.

    The added sum is zero, but level by level it cancels the first-order term of the logarithm.
    """
    kernel, counts = make_kernel(model), model.counts
    held_out, changes = _get_held_out_counts(model), _compute_count_changes(model)
    divisor = jnp.where(counts > 0, counts, 1)
    relative_changes = (changes - held_out * kernel.diagonal) / divisor
    is_small = (counts > 0) & (abs(relative_changes) < _MAX_SERIES_ARGUMENT)
    series = counts * _log1p_remainder(jnp.where(is_small, relative_changes, 0))
    direct = counts * (_compute_log_loo_counts(model) - jnp.log(divisor)) - changes + held_out
    return -jnp.where(is_small, series + held_out * kernel.off_diagonal_mass, direct).sum()


def compute_lscv_objective(model: Discrete) -> Array:
    """Compute n² / 2 times the difference between `lscv` and its value at zero smoothing."""
    kernel, counts, held_out = make_kernel(model), model.counts, _get_held_out_counts(model)
    cross = kernel.sum_off_diagonal(counts) + kernel.off_diagonal_mass * sum_other_counts(counts)
    weights = counts * held_out / (counts.sum() - held_out)
    return (_compute_count_changes(model) ** 2 / 2 - weights * cross).sum()


def _sum_counts(model: Discrete) -> Array:
    """Return n, or NaN if it is too small for cross-validation."""
    total = model.counts.sum()
    return nan_unless(total >= MIN_OBSERVATIONS, total)


def _get_held_out_counts(model: Discrete) -> Array:
    """Return min(nⱼ, 1), the count that is left out of each level."""
    return jnp.where(model.counts < 1, model.counts, 1)


def _compute_count_changes(model: Discrete) -> Array:
    """Compute n p̂ⱼ - nⱼ."""
    kernel = make_kernel(model)
    return kernel.sum_off_diagonal(model.counts) - model.counts * kernel.off_diagonal_mass


def _compute_loo_counts(model: Discrete) -> Array:
    """Compute each level's smoothed count with one of its observations left out."""
    kernel, remaining = make_kernel(model), model.counts - _get_held_out_counts(model)
    return remaining * kernel.diagonal + kernel.sum_off_diagonal(model.counts)


def _compute_log_loo_counts(model: Discrete) -> Array:
    """Compute log `_compute_loo_counts`, finite for an isolated observation at any distance."""
    loo_counts = _compute_loo_counts(model)
    near_underflow = (model.counts <= 1) & (loo_counts < _MIN_LINEAR_COUNT)
    log_counts = jnp.where(
        near_underflow,
        make_kernel(model).log_sum_off_diagonal(model.counts),
        # Not `safe_log`: the search needs the infinite derivative at a count of zero.
        jnp.log(jnp.where(near_underflow, 1, loo_counts)),
    )
    return jnp.where((model.counts == 0) & (log_counts == -jnp.inf), 0, log_counts)


def _log1p_remainder(x: Array) -> Array:
    """log(1 + x) - x for |x| < `_MAX_SERIES_ARGUMENT`."""
    max_power = jnp.finfo(x.dtype).precision + 2
    series = jnp.zeros_like(x)
    for power in range(max_power, 1, -1):
        series = 1 / power - x * series
    return -(x**2) * series
