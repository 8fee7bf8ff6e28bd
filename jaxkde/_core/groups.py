"""Sums over groups of rows, in NumPy or JAX."""

import jax.numpy as jnp
import numpy as np

from jaxkde._core.backend import AnyArray, get_namespace
from jaxkde._core.numerics import log_sum_exp


def sum_by_group(groups: AnyArray, amounts: AnyArray, count: int | None = None) -> AnyArray:
    """Sum `amounts` by their indices `groups`. Traced sums default to one entry per row."""
    if get_namespace(groups, amounts) is np:
        return np.bincount(groups, amounts, count or 0)
    return jnp.bincount(groups, amounts, length=count or len(groups))


def compute_log_group_complements(groups: AnyArray, log_weights: AnyArray) -> AnyArray:
    """Compute per row the log of the total weight outside its group, for weights that sum to 1."""
    xp = get_namespace(groups, log_weights)
    totals = sum_by_group(groups, xp.exp(log_weights), len(groups))
    # The weights outside a dominant group may be too small for their exponentials.
    is_largest = groups == totals.argmax()
    log_rest = log_sum_exp(xp.where(is_largest, -np.inf, log_weights))
    return xp.where(is_largest, log_rest, xp.log1p(-xp.where(is_largest, 0, totals[groups])))


def label_runs(boundary_mask: AnyArray) -> AnyArray:
    """Number the runs of n rows from 0, given the (n - 1,) mask of where a new run starts."""
    xp = get_namespace(boundary_mask)
    return xp.cumsum(xp.concatenate([xp.zeros(1, bool), boundary_mask]))
