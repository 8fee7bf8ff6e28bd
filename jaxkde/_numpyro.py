"""A NumPyro distribution that wraps a density estimate. See `KDE.to_numpyro`."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxkde._core.optional_dependencies import require_extra

with require_extra("numpyro"):
    from numpyro.distributions import Distribution, constraints
    from numpyro.distributions.util import validate_sample

# The lower and the upper limit of a column, with None for an open side.
type Limits = tuple[Array | None, Array | None]


class KernelDensityDistribution(Distribution):
    """The distribution of a `KDE` of numeric columns, with one entry of `limits` per column."""

    pytree_data_fields = ("model", "limits")
    # A sample is not differentiable in the weights, which choose its row.
    has_rsample = False

    def __init__(self, model: Any, limits: list[Limits], is_flat: bool) -> None:
        self.model, self.limits = model, limits
        super().__init__(event_shape=() if is_flat else (len(limits),))

    @property
    def support(self) -> constraints.Constraint:
        by_column = [_make_constraint(*pair) for pair in self.limits]
        if not self.event_shape:
            return by_column[0]
        if all(constraint is constraints.real for constraint in by_column):
            return constraints.real_vector
        return constraints.independent(constraints.cat(by_column, dim=-1), 1)

    @validate_sample
    def log_prob(self, value: Array) -> Array:
        return self.model.logpdf(value)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.asarray(self.model.sample(key, sample_shape))

    @property
    def mean(self) -> Array:
        return jnp.asarray(self.model.mean())

    @property
    def variance(self) -> Array:
        covariance = self.model.covariance()
        return covariance.diagonal() if self.event_shape else covariance


def _make_constraint(lower: Array | None, upper: Array | None) -> constraints.Constraint:
    if lower is None:
        return constraints.real if upper is None else constraints.less_than_eq(upper)
    if upper is None:
        return constraints.greater_than_eq(lower)
    return constraints.interval(lower, upper)
