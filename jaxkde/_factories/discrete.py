"""Build smoothed estimates from counts."""

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxkde._core.backend import is_traced, to_device
from jaxkde._core.conversion import read_numbers
from jaxkde._core.numerics import require_valid
from jaxkde._core.type_aliases import Data
from jaxkde._estimators.categorical import Categorical
from jaxkde._estimators.discrete import Discrete
from jaxkde._estimators.ordinal import Ordinal
from jaxkde._inputs.counts import read_counts
from jaxkde._selection.discrete import (
    OBJECTIVES,
    compute_pearson_smoothing,
    cross_validate_smoothing,
)
from jaxkde.criteria._discrete import MIN_OBSERVATIONS


def categorical(counts: Data, smoothing: ArrayLike | str = "pearson") -> Categorical:
    """Estimate the probabilities of k unordered categories: p̂ⱼ = (nⱼ + a) / (n + a k).

    An observation assigns λ = 1 - smoothing to its own category, and divides the remainder equally
    among the other categories.

    Args:
        counts: One count per category, as a list, array, series or dict. Zeros are allowed.
        smoothing: A number from 0 to 1, or a selector: "pearson" for a = 1 / max(z, 1), "mlcv"
            for likelihood cross-validation, or "lscv" for least-squares cross-validation.

    Returns:
        A `Categorical` whose `pmf` has shape (k,).

    Example:
        >>> import jaxkde as jk
        >>> [round(p, 4) for p in jk.categorical([20, 18, 7, 5, 0]).pmf.tolist()]
        [0.3967, 0.3574, 0.141, 0.1017, 0.0033]
    """
    return _build_model(Categorical, counts, smoothing)


def ordinal(counts: Data, smoothing: ArrayLike | str = "mlcv") -> Ordinal:
    """Estimate the probabilities of k ordered levels, numbered from 0.

    An observation at level j assigns the weight λ = 1 - smoothing to j. A level at distance d gets
    (1 - λ) / 2^(d+1), or twice that if d > j. The weights are then divided by their sum.

    Args:
        counts: One count per level, lowest level first, as a list, array, series or dict. Include
            a zero for each empty level.
        smoothing: A number from 0 to 1, or a selector: "mlcv" for likelihood cross-validation, or
            "lscv" for least-squares cross-validation.

    Returns:
        An `Ordinal` whose `pmf` has shape (k,).

    Example:
        >>> import jaxkde as jk
        >>> [round(p, 4) for p in jk.ordinal([4, 0, 0], 0.5).pmf.tolist()]
        [0.5714, 0.2857, 0.1429]
    """
    return _build_model(Ordinal, counts, smoothing)


def _build_model[Model: Discrete](
    model_type: type[Model], counts: Data, smoothing: ArrayLike | str
) -> Model:
    values, labels = read_counts(counts, ordered=model_type is Ordinal)
    if isinstance(smoothing, str):
        unsmoothed = model_type(values, to_device(0), None)
        return model_type(values, _select_smoothing(unsmoothed, smoothing), labels)
    return model_type(values, _read_smoothing(smoothing), labels)


def _select_smoothing(model: Discrete, name: str) -> Array:
    """Validate the selector `name` and apply it to the counts of `model`."""
    if name == "pearson" and isinstance(model, Categorical):
        return compute_pearson_smoothing(model)
    if name not in OBJECTIVES:
        names = [*OBJECTIVES, *(["pearson"] if isinstance(model, Categorical) else [])]
        raise ValueError(f"smoothing must be a number or one of {names}; got {name!r}")
    if len(model.counts) > 1 and not is_traced(model):
        total = read_numbers(model.counts, "counts").sum()
        if not is_traced(total) and total < MIN_OBSERVATIONS:
            raise ValueError(
                f"cross-validation needs at least two observations, but the counts sum to "
                f"{float(total):g}; pass counts rather than proportions, or a number for smoothing"
            )
    return cross_validate_smoothing(name, model)


def _read_smoothing(value: ArrayLike) -> Array:
    """Validate a scalar smoothing in [0, 1]. An invalid traced value becomes NaN."""
    smoothing = read_numbers(value, "smoothing")
    if np.ndim(smoothing):
        raise ValueError(
            f"smoothing must be one number; got shape {smoothing.shape}. Use jax.vmap for several"
        )
    valid = (smoothing >= 0) & (smoothing <= 1)
    return to_device(require_valid(valid, smoothing, f"smoothing must be from 0 to 1; got {value}"))
