"""The cdf and the survival function of a density estimate, and its quantiles."""

import dataclasses
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkde._core.axes.bounded import MAX_STRETCH, BoundedAxis
from jaxkde._core.axes.categorical import CategoricalAxis
from jaxkde._core.axes.periodic import PeriodicAxis
from jaxkde._core.axes.unbounded import SplitCoordinate
from jaxkde._core.backend import (
    AnyArray,
    device_put,
    get_namespace,
    is_on_host,
    is_traced,
    to_device,
    unpad,
)
from jaxkde._core.domain import Domain
from jaxkde._core.multivariate_kernels import ProductKernel
from jaxkde._core.numerics import stop_gradient
from jaxkde._core.points import Points, encode_count, make_points
from jaxkde._core.root_finding import find_roots
from jaxkde._core.statistics import SampleStatistics
from jaxkde._core.symbolic_shapes import support_symbolic_query_count
from jaxkde._core.zero_weights import differentiate_zero_weights
from jaxkde._estimators.density import DensityEstimator
from jaxkde._inputs.dataframes import decode_column
from jaxkde._inputs.options import read_probabilities
from jaxkde.engines import KernelSum

# Quantiles above this probability invert the survival function, since the cdf rounds towards 1.
_UPPER_TAIL_PROBABILITY = 0.99


def compute_cdf(estimator: DensityEstimator, x: Any) -> Array:
    """Compute `KDE.cdf`."""
    estimator = _validate_for_cdf(estimator, "cdf")
    queries, shape = estimator.read_queries(x, use_output_range=True)
    return unpad(_compute_normalized_cdf(estimator, queries), shape)


def compute_sf(estimator: DensityEstimator, x: Any) -> Array:
    """Compute `KDE.sf`."""
    estimator = _validate_for_cdf(estimator, "sf")
    queries, shape = estimator.read_queries(x, use_output_range=True)
    return unpad(_compute_normalized_sf(estimator, queries), shape)


def _validate_for_cdf(estimator: DensityEstimator, feature: str) -> DensityEstimator:
    """Check that the kernel has a cdf, and return `estimator` with a diagonal H where required."""
    _require_order(estimator, feature)
    column_count, kernel = estimator.schema.column_count, estimator.kernel
    if column_count > 1 and not (kernel.is_gaussian or isinstance(kernel, ProductKernel)):
        raise ValueError(
            f"{feature} needs a Gaussian or product kernel; "
            f"pass kernel=[{kernel.column_kernels[0].name!r}] * {column_count}"
        )
    if column_count <= (2 if kernel.is_gaussian else 1):
        return estimator
    advice = 'select one with structure="diagonal", or take a marginal() of two columns'
    message = f"{feature} needs a diagonal H, except for a Gaussian in two columns; {advice}"
    return dataclasses.replace(estimator, bandwidth=estimator.bandwidth.to_diagonal(message))


@support_symbolic_query_count
@differentiate_zero_weights
def _compute_normalized_cdf(estimator: DensityEstimator, queries: Points) -> Array:
    return _compute_padded_cdf(estimator, queries, estimator.compute_mixture_weights()[1])


def _compute_normalized_sf(estimator: DensityEstimator, queries: Points) -> Array:
    """Compute P(X > x) as the cdf of -X at -x."""
    return _compute_normalized_cdf(_reflect_estimator(estimator), _negate_points(queries))


def _reflect_estimator(estimator: DensityEstimator) -> DensityEstimator:
    """Return the estimator of -X. H is unchanged, since K(-u) = K(u)."""
    axes = estimator.domain.axes
    axes = jax.device_get(axes) if is_on_host(axes) else axes
    return dataclasses.replace(
        estimator,
        dataset=dataclasses.replace(
            estimator.dataset, points=_negate_points(estimator.dataset.points)
        ),
        domain=device_put(Domain(tuple(axis.reflect() for axis in axes))),
    )


def _negate_points(points: Points) -> Points:
    """Negate `points`; on the host in NumPy, which compiles nothing."""
    parts = points.origin, points.high, points.low
    parts = jax.tree.map(operator.neg, jax.device_get(parts) if is_on_host(parts) else parts)
    origin, high, low = device_put(parts)
    return dataclasses.replace(points, origin=origin, high=high, low=low)


def _compute_padded_cdf(estimator: DensityEstimator, queries: Points, log_area: Any) -> Array:
    problem = dataclasses.replace(estimator.make_sum(queries), operation="cumulative")
    return _normalize_cdf(estimator.engine(problem), log_area, queries)


@jax.jit
def _normalize_cdf(sums: KernelSum, log_area: Any, queries: Points) -> Array:
    """Divide cumulative sums by the area, and clip them to 1, which is exact at +∞."""
    values = jnp.exp(sums.log_shift - log_area) * sums.total[:, 0]
    return jnp.where((queries.high == jnp.inf).all(axis=0) | (values > 1), 1, values)


def _require_order(estimator: DensityEstimator, feature: str) -> None:
    unordered = [
        isinstance(axis, CategoricalAxis) and not axis.ordered for axis in estimator.domain.axes
    ]
    if any(unordered):
        raise ValueError(
            f"{feature} needs an order, and the categories of "
            f"{estimator.schema.describe_columns(unordered)} have none; order them, or take a "
            "marginal() or a conditional() without them"
        )


def compute_quantile(estimator: DensityEstimator, p: Any) -> Any:
    """Compute `KDE.quantile`."""
    estimator.require_one_column("quantile")
    _require_order(estimator, "quantile")
    estimator = estimator.normalize_widths()
    p = read_probabilities(p, "p", closed=True)
    probabilities, axis = p.reshape(-1), estimator.domain.get_axis(0)
    xp, is_upper = get_namespace(probabilities), probabilities > _UPPER_TAIL_PROBABILITY
    if isinstance(axis, CategoricalAxis):
        levels = make_points(np.arange(axis.size - 1.0)[:, None])
        cdf, sf = (
            compute(estimator, levels)[: axis.size - 1, None]
            for compute in (_compute_normalized_cdf, _compute_normalized_sf)
        )
        is_below = jnp.where(
            is_upper[None], sf > 1 - probabilities[None], cdf < probabilities[None]
        )
        codes = is_below.sum(axis=0) + 0 * probabilities
        return decode_column(codes.reshape(p.shape), estimator.schema, 0)
    parts = _find_quantiles(estimator, xp.where(is_upper, 0.5, probabilities))
    if is_traced(is_upper) or is_upper.any():
        upper_parts = _find_quantiles(
            _reflect_estimator(estimator), xp.where(is_upper, 1 - probabilities, 0.5)
        )
        xp = np if is_on_host(parts, is_upper) else jnp
        parts = jax.tree.map(
            lambda lower, upper: to_device(xp.where(is_upper[:, None], -xp.asarray(upper), lower)),
            parts,
            upper_parts,
        )
    positions = estimator.to_output_positions(*parts, wrap_periods=False)
    return decode_column(positions.reshape(p.shape), estimator.schema, 0)


def _find_quantiles(estimator: DensityEstimator, probabilities: AnyArray) -> tuple[Array, Array]:
    """Return the `high` and `low` offsets of the quantiles at m `probabilities`, each (m, 1)."""
    mixture, log_area = estimator.compute_mixture_weights()
    if mixture.points.needs_host_precision and not is_traced(mixture):
        mixture = jax.device_get(mixture)
    rows = _bracket_sample_quantiles(
        SampleStatistics.from_dataset(mixture), stop_gradient(probabilities)
    )
    return _invert_cdf(estimator.strip_static_metadata(), log_area, to_device(probabilities), rows)


def _bracket_sample_quantiles(
    statistics: SampleStatistics, probabilities: AnyArray
) -> SplitCoordinate:
    """Return the sample quantiles just below and above m `probabilities`, of shape (2, m)."""
    values, weights = (stop_gradient(part[0]) for part in statistics.sorted_columns)
    xp, tolerance = get_namespace(values, weights, probabilities), 1e-6
    targets = xp.stack([probabilities * (1 - tolerance), probabilities * (1 + tolerance)])
    index = xp.minimum(
        xp.searchsorted(xp.cumsum(weights), targets), statistics.valid_mask.sum() - 1
    )
    return SplitCoordinate.from_offset(
        stop_gradient(statistics.centre[0] + statistics.units[0] * xp.asarray(values)[index])
    )


@jax.jit
def _invert_cdf(
    estimator: DensityEstimator, log_area: Any, probabilities: Array, rows: SplitCoordinate
) -> tuple[Array, Array]:
    """Solve cdf(x) = `probabilities`, and return the `high` and `low` offsets of x, each (m, 1).

    Smoothing moves mass by at most the kernel's cutoff radius, so the sample quantiles `rows`,
    widened by that radius, bracket each root.
    """
    axis, column_kernel, h = (
        estimator.domain.get_axis(0),
        estimator.kernel.column_kernels[0],
        estimator.bandwidth.h[0],
    )
    max_width = h * estimator.compute_max_width()
    stretch = MAX_STRETCH if isinstance(axis, BoundedAxis) else 1
    start, cutoff_radius = (
        SplitCoordinate(rows.high[0], rows.low[0]),
        stretch * min(column_kernel.support, 2 * column_kernel.cutoff_radius),
    )
    low = jnp.broadcast_to(-cutoff_radius * max_width, probabilities.shape)
    high = SplitCoordinate(rows.high[1], rows.low[1]).subtract(start) + cutoff_radius * max_width
    support_ends = [
        bound if np.isfinite(column_kernel.support) else bound * np.inf for bound in (low, high)
    ]
    lower, upper = axis.get_limits()
    if lower is not None:
        support_ends[0] = low = (
            lower.subtract(start)
            if isinstance(axis, PeriodicAxis)
            else jnp.maximum(low, lower.subtract(start))
        )
    if upper is not None:
        support_ends[1] = high = (
            upper.subtract(start)
            if isinstance(axis, PeriodicAxis)
            else jnp.minimum(high, upper.subtract(start))
        )
    count, origin = jnp.asarray(encode_count(len(probabilities))), estimator.dataset.points.origin

    def residual(step: Array) -> Array:
        queries = Points(origin, start.high[None], (start.low + step)[None], count)
        return _compute_padded_cdf(estimator, queries, log_area) - probabilities

    step = find_roots(residual, low, high, h)
    for probability, end, limit in zip((0, 1), support_ends, (lower, upper), strict=True):
        end = end if limit is None or np.isfinite(column_kernel.support) else limit.subtract(start)
        step = jnp.where(probabilities == probability, lax.stop_gradient(end), step)
    return start.high[:, None], (start.low + step)[:, None]
