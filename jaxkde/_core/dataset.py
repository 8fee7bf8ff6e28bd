"""Weighted observations."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._core.backend import (
    AnyArray,
    device_put,
    get_namespace,
    is_on_host,
    pad_last_axis,
    pytree,
    to_device,
)
from jaxkde._core.groups import compute_log_group_complements
from jaxkde._core.numerics import (
    compute_log_complements,
    log_sum_exp,
    stop_gradient,
)
from jaxkde._core.points import Points
from jaxkde._core.random_draws import draw_indices


@pytree
class WeightedDataset:
    """Points with weights that sum to 1. Padding and deleted rows have weight zero.

    `stored_log_weights` has shape (size,), or is None if all rows but the padding have equal
    weight.
    """

    points: Points
    stored_log_weights: Array | None
    # For traced weights only, shape (size,): 0 at the usable rows whose weight is zero, and 1
    # elsewhere. It carries the tangent of those weights; see `zero_weights`.
    zero_weights: Array | None = None
    # The indices of `get_groups`, or None if the rows are independent.
    stored_groups: Array | None = None

    @property
    def has_equal_weights(self) -> bool:
        return self.stored_log_weights is None

    @property
    def has_groups(self) -> bool:
        return self.stored_groups is not None

    def get_groups(self) -> AnyArray:
        """Return each row's group as an int32 index below size, shape (size,); or None."""
        groups = self.stored_groups
        return np.asarray(groups) if groups is not None and is_on_host(groups) else groups

    def with_groups(self, groups: AnyArray | None) -> Self:
        """Return a copy with the group indices `groups`, which may omit the padding."""
        if groups is None:
            return dataclasses.replace(self, stored_groups=None)
        padded = pad_last_axis(groups.astype(np.int32), self.points.size)
        return dataclasses.replace(self, stored_groups=device_put(padded))

    def draw_row_indices(self, key: Array, count: int) -> Array:
        """Draw `count` row indices with replacement, in proportion to the weights."""
        if self.stored_log_weights is None:
            return jax.random.randint(key, (count,), 0, self.points.get_length(), jnp.int32)
        return draw_indices(key, jnp.exp(self.stored_log_weights), count)

    def get_valid_indices(self) -> np.ndarray:
        """Return the indices of the rows with nonzero weight. The dataset must be concrete."""
        if self.stored_log_weights is None:
            return np.arange(int(self.points.get_length()))
        return np.flatnonzero(np.asarray(self.stored_log_weights) != -np.inf)

    def get_usable_mask(self) -> AnyArray:
        """Flag the rows that have a positive weight, or a zero weight with a derivative."""
        valid_mask = self.get_log_weights() != -np.inf
        return valid_mask if self.zero_weights is None else valid_mask | (self.zero_weights == 0)

    def subsample(self, rows: np.ndarray | slice) -> Self:
        """Select `rows` of a concrete dataset and renormalise their weights."""
        subset = type(self)(self.points.select_rows(rows), None)
        if self.has_groups:
            groups = np.asarray(self.get_groups())[rows]
            subset = subset.with_groups(np.unique(groups, return_inverse=True)[1])
        if self.stored_log_weights is None:
            return subset
        log_weights = np.asarray(self.stored_log_weights, np.float64)[rows]
        return subset.with_log_weights(
            pad_last_axis(log_weights - log_sum_exp(log_weights), subset.points.size, -np.inf)
        )

    def get_max_log_weight(self) -> AnyArray:
        if self.stored_log_weights is None:
            length = self.points.get_length()
            return -get_namespace(length).log(length.astype(self.points.high.dtype))
        stored = self.stored_log_weights
        return np.asarray(stored).max() if is_on_host(stored) else stop_gradient(stored).max()

    def get_relative_weights(self, dtype: np.dtype) -> Array:
        """Return the weights divided by their maximum, shape (size,)."""
        if self.stored_log_weights is None:
            return (self.points.get_valid_mask()).astype(self.points.high.dtype)
        return jnp.exp(self.stored_log_weights.astype(dtype) - self.get_max_log_weight())

    def get_log_weights(self) -> AnyArray:
        """Return the log weights, shape (size,), in NumPy float64 for a dataset on the host."""
        xp = np if is_on_host(self) else jnp
        dtype = np.float64 if xp is np else self.points.high.dtype
        if self.stored_log_weights is not None:
            return xp.asarray(self.stored_log_weights, dtype)
        count = xp.asarray(self.points.get_length())
        valid_mask = xp.arange(self.points.size) < count
        return xp.where(valid_mask, -xp.log(count.astype(dtype)), -xp.inf)

    def get_log_complements(self) -> AnyArray:
        """Return the log of the total weight without each row and its group, shape (size,)."""
        log_weights = self.get_log_weights()
        if self.has_groups:
            return compute_log_group_complements(self.get_groups(), log_weights)
        xp = get_namespace(log_weights)
        return (
            xp.log1p(-xp.exp(log_weights))
            if self.has_equal_weights
            else compute_log_complements(log_weights)
        )

    def compute_mean(self, row_values: Array) -> Array:
        """Compute the weighted mean. An infinite value propagates even if its weight underflows."""
        log_weights = self.get_log_weights()
        valid_values = jnp.where(log_weights == -jnp.inf, 0, row_values)
        is_infinite = jnp.isinf(valid_values)
        terms = jnp.exp(log_weights) * jnp.where(is_infinite, 0, valid_values)
        return jnp.where(is_infinite, valid_values, terms).sum()

    def exclude_zero_weight_rows(self, mask: AnyArray) -> Self:
        """Give the zero weights at the (size,) `mask` the derivative 0."""
        if self.zero_weights is None:
            return self
        return dataclasses.replace(self, zero_weights=jnp.where(mask, 1, self.zero_weights))

    def with_log_weights(self, log_weights: AnyArray) -> Self:
        return type(self)(self.points, to_device(log_weights), stored_groups=self.stored_groups)
