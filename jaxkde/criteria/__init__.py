"""Criteria for `select_bandwidth` and `scan_bandwidth`. Each maps a model to a scalar loss."""

import dataclasses
from typing import Any

from jax import Array

from jaxkde._core.statistics import SampleStatistics
from jaxkde._estimators.conditional_density import ConditionalEstimator
from jaxkde._estimators.conditional_kde import ConditionalKDE
from jaxkde._estimators.density import DensityEstimator
from jaxkde._estimators.discrete import Discrete
from jaxkde._estimators.group_variance import estimate_residual_design_effect
from jaxkde._estimators.kde import KDE
from jaxkde._estimators.local_polynomial import RegressionEstimator
from jaxkde._estimators.model import Model
from jaxkde._estimators.regression import Regression
from jaxkde._estimators.wrapping import get_estimator
from jaxkde.criteria import _binned, _discrete, _pairwise, _rowwise
from jaxkde.criteria._holdout import make_holdout
from jaxkde.criteria._registry import (
    CRITERIA,
    Criterion,
    check_applicable,
    register_criterion,
    requires_gaussian_equivalent,
)


@register_criterion(DensityEstimator, ConditionalEstimator, binned={DensityEstimator: _binned.mlcv})
def mlcv(model: KDE | ConditionalKDE | Discrete) -> Array:
    """Compute the likelihood cross-validation loss, -Σᵢ wᵢ log f̂₋ᵢ(xᵢ).

    f̂₋ᵢ is the estimate without row i and its group, and the weights wᵢ sum to 1. For a conditional
    density the terms are log f̂₋ᵢ(yᵢ | xᵢ).

    Args:
        model: A density estimate with at least two rows, or a discrete model.

    Returns:
        The loss, of shape (). It is infinite if a row has no neighbor within the support of a
        compact kernel.

    Example:
        >>> import jaxkde as jk
        >>> round(float(jk.criteria.mlcv(jk.kde([0, 1, 2, 3, 50], 1.0))), 2)
        223.2
    """
    if isinstance(model, Discrete):
        return _discrete.mlcv(model)
    estimator = _get_checked_estimator(mlcv, model)
    log_densities = estimator.compute_padded_loo_logpdf()
    if isinstance(estimator, ConditionalEstimator):
        return _rowwise.compute_conditional_log_loss(
            log_densities, estimator.bandwidth, estimator.dataset
        )
    return _rowwise.compute_mean_log_loss(log_densities, estimator.dataset)


@register_criterion(
    DensityEstimator,
    RegressionEstimator,
    binned={RegressionEstimator: _binned.regression_lscv},
    pairwise=_pairwise.lscv,
)
def lscv(model: KDE | Regression | Discrete) -> Array:
    """Compute the least-squares cross-validation loss.

    For a density it is ∫ f̂² - 2 Σᵢ wᵢ f̂₋ᵢ(xᵢ), and for a regression Σᵢ wᵢ (yᵢ - m̂₋ᵢ(xᵢ))². The
    subscript -i omits row i, and the weights wᵢ sum to 1. For y of shape (n, k) it is the mean
    over the responses of that sum divided by the response's variance, which has no units.

    Args:
        model: A density estimate without adaptive widths, a regression, or a discrete model.

    Returns:
        The loss, of shape (). For a regression it is infinite if a row has no neighbor within the
        support of a compact kernel.

    Example:
        >>> import jaxkde as jk
        >>> round(float(jk.criteria.lscv(jk.regression([0, 1], [1, 4], 1.0))), 4)
        9.0
    """
    if isinstance(model, Discrete):
        return _discrete.lscv(model)
    if not isinstance(model, Regression):
        return _pairwise.lscv(_make_pair_sums(lscv, model))
    estimator = get_estimator(model)
    unit, estimator = estimator.error_unit, estimator.with_unit_responses()
    arguments = estimator.responses, unit, estimator.bandwidth, estimator.dataset
    return _rowwise.compute_mean_squared_error(estimator.compute_padded_loo_means(), *arguments)


@register_criterion(RegressionEstimator, binned={RegressionEstimator: _binned.regression_aicc})
def aicc(model: Regression) -> Array:
    """Compute the corrected AIC of Hurvich, Simonoff and Tsai.

    It is log σ̂² + (1 + t / n) / (1 - (t + 2) / n), where σ̂² is the mean squared residual, t the
    trace of the smoother matrix and n the effective sample size. For y of shape (n, k), σ̂² is the
    mean over the responses of the mean squared residual divided by the response's variance.
    With `groups`, n is divided by the design effect of the residuals.

    Args:
        model: A regression.

    Returns:
        The loss, of shape (). It is infinite if t + 2 ≥ n.

    Example:
        >>> import jaxkde as jk
        >>> round(float(jk.criteria.aicc(jk.regression([0, 1, 2, 3], [0, 2, 0, 2], 1000.0))), 2)
        5.0
    """
    estimator = _get_checked_estimator(aicc, model)
    unit, estimator = estimator.error_unit, estimator.with_unit_responses()
    arguments = estimator.responses, unit, estimator.dataset
    design_effect = (
        estimate_residual_design_effect(estimator) if estimator.dataset.has_groups else 1
    )
    return _rowwise.compute_aicc(*estimator.compute_padded_fit(), *arguments, design_effect)


@register_criterion(DensityEstimator, pairwise=_pairwise.bcv, is_gaussian_only=True)
def bcv(model: KDE) -> Array:
    """Compute the biased cross-validation loss, R(K) / (n h) + h⁴ R(f̂'') / 4.

    R(g) is ∫ g², and R(f̂'') sums over distinct pairs of rows. The loss tends to zero as h grows,
    so `select_bandwidth` takes its first local minimum. A non-Gaussian kernel is replaced by the
    equivalent Gaussian.

    Args:
        model: A density estimate without bounds, categorical columns or adaptive widths.

    Returns:
        The loss, of shape ().

    Example:
        >>> import jaxkde as jk
        >>> round(float(jk.criteria.bcv(jk.kde([0, 1], 1.0))), 4)
        0.1428
    """
    return _pairwise.bcv(_make_pair_sums(bcv, model))


@register_criterion(DensityEstimator, pairwise=_pairwise.scv, is_gaussian_only=True)
def scv(model: KDE) -> Array:
    """Compute the smoothed cross-validation loss, R(K) / (n h) + ∫ (K_h ∗ f̃ - f̃)².

    R(K) is ∫ K², and f̃ is a pilot estimate with a normal-reference bandwidth. A non-Gaussian
    kernel is replaced by the equivalent Gaussian.

    Args:
        model: A density estimate without bounds, categorical columns or adaptive widths.

    Returns:
        The loss, of shape ().

    Example:
        >>> import jaxkde as jk
        >>> round(float(jk.criteria.scv(jk.kde([0, 1], 0.1))), 2)
        1.41
    """
    sums = _make_pair_sums(scv, model)
    pilot = _pairwise.compute_normal_pilot(
        SampleStatistics.from_dataset(sums.source.dataset), sums.source.domain
    )
    return _pairwise.scv(dataclasses.replace(sums, pilot=pilot))


def _get_checked_estimator(criterion: Criterion, model: Model | Discrete) -> Any:
    if not isinstance(model, Model):
        raise TypeError(f"{criterion.__name__} cannot score a {type(model).__name__}")
    check_applicable(criterion.__name__, get_estimator(model))
    return get_estimator(model)


def _make_pair_sums(criterion: Criterion, model: KDE) -> _pairwise.PairSums:
    estimator = _get_checked_estimator(criterion, model)
    if requires_gaussian_equivalent(criterion, estimator):
        estimator = _pairwise.to_gaussian_equivalent(estimator)
    return _pairwise.PairSums.from_estimator(estimator)


__all__ = sorted([*CRITERIA, make_holdout.__name__])
