"""Public functions of fitted density estimates."""

from jax import Array
from jax.typing import ArrayLike

from jaxkde._core.backend import to_device
from jaxkde._core.conversion import read_numbers
from jaxkde._core.entry_points import make_entry_point
from jaxkde._core.numerics import require_valid
from jaxkde._estimators.density import DensityEstimator
from jaxkde._estimators.information import compute_kl_divergence
from jaxkde._estimators.kde import KDE
from jaxkde._estimators.sharpening import sharpen_data
from jaxkde._estimators.wrapping import get_estimator


@make_entry_point
def adaptive(pilot: KDE, *, alpha: ArrayLike = 0.5, normalize: bool = True) -> KDE:
    """Build a density with one bandwidth per row: Hᵢ = H (G / f̃(xᵢ))^alpha, for a pilot f̃.

    Args:
        pilot: A fixed-bandwidth estimate, whose data, kernel and H are kept.
        alpha: A scalar from 0, which changes nothing, to 1. Abramson's square-root law is 0.5.
        normalize: If true, G is the geometric mean of the f̃(xᵢ). Otherwise G is 1, and the
            result depends on the units of the data.

    Returns:
        A `KDE` whose `widths`, of shape (n,), hold the per-row factors.

    Example:
        >>> import jaxkde as jk
        >>> widths = jk.adaptive(jk.kde([0, 0.1, 0.2, 5], 1.0)).widths
        >>> bool(widths[3] > 1 > widths[0])
        True
    """
    estimator = _get_density_estimator(pilot, "pilot")
    exponent = read_numbers(alpha, "alpha")
    if exponent.shape != ():
        raise ValueError(f"alpha must be one number; got shape {exponent.shape}")
    valid = (exponent >= 0) & (exponent <= 1)
    exponent = to_device(
        require_valid(valid, exponent, f"alpha must lie between 0 and 1; got {alpha}")
    )
    return KDE(estimator.with_adapted_widths(exponent, normalize))


@make_entry_point
def debias(pilot: KDE) -> KDE:
    """Build a density with less bias, by data sharpening and a wider bandwidth.

    H is the pilot's, times a factor from 1 to 2 that grows with the number of rows per kernel.
    Each row moves by Σ ∇log f̂ / 2, where Σ is the covariance of the wider kernel and f̂ is the
    Gaussian estimate with that covariance. The gain is largest for smooth densities and large n.

    The moved rows depend on each other, so take `band`, `entropy`, `loo_logpdf` and any bandwidth
    selection from the pilot. `level`, `interval` and contours account for the displacement.

    Args:
        pilot: An estimate with one bandwidth for all rows, which should be near the best one for
            a plain estimate, as "auto" is. Its kernel, bounds, periods and engine are kept.

    Returns:
        A `KDE` whose `data` are the moved rows. Categories do not move. Rows stay within the
        bounds, and the `weights` near a bound change to account for the mass that would cross it.

    Example:
        >>> import jaxkde as jk
        >>> model = jk.debias(jk.kde([0, 1, 2], 1.0))
        >>> model.bandwidth, [round(float(x), 2) for x in model.data]
        (Bandwidth(h=1.055), [0.27, 1.0, 1.73])
    """
    return KDE(sharpen_data(_get_density_estimator(pilot, "pilot")))


@make_entry_point
def kl_divergence(p: KDE, q: KDE) -> Array:
    """Estimate the Kullback-Leibler divergence, Σᵢ wᵢ log(p̂₋ᵢ(xᵢ) / q̂(xᵢ)) over the rows of `p`.

    p̂₋ᵢ is the estimate without row i. The rows of `q` must be independent of those of `p`.

    Args:
        p: A density estimate with at least two rows.
        q: A density estimate of the same columns. They are matched by name if both have names.

    Returns:
        KL(p ‖ q) in nats, of shape (). Sampling error can make it negative. It is infinite if q̂ is
        zero at a row of `p`, and not finite if a row has no neighbor within a compact kernel.

    Example:
        >>> import jaxkde as jk
        >>> round(float(jk.kl_divergence(jk.kde([0, 1], 1.0), jk.kde([3], 1.0))), 4)
        2.75
    """
    return compute_kl_divergence(_get_density_estimator(p, "p"), _get_density_estimator(q, "q"))


def _get_density_estimator(model: KDE, argument_name: str) -> DensityEstimator:
    if not isinstance(model, KDE):
        raise TypeError(
            f"{argument_name} must be a model made by kde(); got {type(model).__name__}"
        )
    return get_estimator(model)
