"""The exact engine: a tiled sum over all query-source pairs."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxkde._core import control_flow
from jaxkde._core.axes.categorical import CategoricalAxis
from jaxkde._core.axes.periodic import PeriodicAxis
from jaxkde._core.bandwidth import compute_row_norms
from jaxkde._core.boundary import extend_to_ghost_points, find_ghost_points
from jaxkde._core.compilation import is_accelerator_backend, jit_with_cpu_options, limit_vmap_batch
from jaxkde._core.exponential import get_min_exponent
from jaxkde._core.kernels import gaussian
from jaxkde._core.multivariate_kernels import MultivariateKernel, compute_squared_norm
from jaxkde._core.numerics import floor_power_of_two, matmul, reduce_all_over_batch
from jaxkde._core.points import Points
from jaxkde.engines._base import Engine, KernelSum, Sum
from jaxkde.engines._general_tiles import sum_general
from jaxkde.engines._preconditioning import may_need_preconditioning, precondition
from jaxkde.engines._shared_sizes import pad_to_shared_size
from jaxkde.engines._tiles import (
    MAX_UNROLLED_COLUMNS,
    TO_BASE_TWO,
    TileOperand,
    get_moment_indices,
    normalize_totals,
    sum_tile_gaussian,
    sum_tile_gaussian_matmul,
    sum_tile_linear,
    sum_tile_log_domain,
)
from jaxkde.engines._tiling import Tiling, recompute_masked, sum_tiles

# A CPU tile fits in cache. A GPU tile amortizes the kernel launch, and its intermediate arrays fit
# in a few gigabytes.
_CPU_TILING, _ACCELERATOR_TILING = Tiling(5 * 2**19, 2**14, 1), Tiling(2**27, 2**15)
# Beyond this many second moments, plain reverse mode is cheaper than the one-pass derivative.
_MAX_MOMENTS = 80
# Whitening before subtracting gives a query z bandwidths from the centre an error of about z ulps
# in its sum, and z² ulps in its moments. These are the maximum z for (sums, moments).
_MAX_CENTRE_DISTANCE = {"float32": (300.0, 100.0), "float64": (5000.0, 5000.0)}
# From this many columns, a Gaussian is summed by matrix products.
_MIN_MATMUL_COLUMNS = 13
# Expanding |q - x|² gives a query z bandwidths from the centre an error of a few z² ulps. That is
# accepted up to this z², or up to this multiple of the squared distance to the nearest sources.
_MAX_MATMUL_SQUARED_NORM, _MAX_MATMUL_ERROR_RATIO = {"float32": 1e3, "float64": 1e5}, 4.0
# Whitened coordinates are clipped to this magnitude, so that squared norms stay finite.
_MAX_MATMUL_COORDINATE = 1e15
# Below this many pairs, compiling the fast path takes longer than a thousand sums.
_SMALL_PAIR_COUNT = 2**17
# Number of sources in the subsample that estimates the centre.
_CENTRE_SAMPLE_SIZE = 32
# Factor by which the local standard deviation of the values must exceed their rounding error.
_MOMENT_SAFETY_FACTOR = 300.0
# Up to this many copies of a bounded or periodic dataset, ghost points are faster than the general
# tile.
_MAX_COPIES = 9
# If the period is at least this many bandwidths, a Gaussian's more distant periodic copies are
# below the rounding error of the nearest one.
_MIN_GAUSSIAN_PERIOD = {"float32": 6.5, "float64": 10.0}


@dataclasses.dataclass(frozen=True)
class Exact(Engine):
    """Sum over all pairs in O(n m) time and O(n + m) memory, derivatives included.

    Args:
        tile_pairs: Maximum number of query-source pairs per tile; None for the platform default.
        tile_sources: Maximum number of observations per tile; None for the platform default.

    Raises:
        ValueError: If `tile_pairs` or `tile_sources` is less than 1.

    Example:
        >>> import jaxkde as jk
        >>> model = jk.kde([1, 2, 4, 7], 1.0, engine=jk.engines.Exact(tile_pairs=2**20))
        >>> round(float(model.pdf(3)), 5)
        0.13452
    """

    tile_pairs: int | None = None
    tile_sources: int | None = None

    def __post_init__(self) -> None:
        if any(size is not None and size < 1 for size in (self.tile_pairs, self.tile_sources)):
            raise ValueError(f"tile_pairs and tile_sources must be positive or None; got {self}")

    @property
    def tiling(self) -> Tiling:
        """The tile size limits, with the platform defaults in place of None."""
        default = _ACCELERATOR_TILING if is_accelerator_backend() else _CPU_TILING
        sources = self.tile_sources or default.max_source_count
        if self.tile_pairs is None:
            return dataclasses.replace(default, max_source_count=sources)
        return Tiling(self.tile_pairs, sources)

    def __call__(self, problem: Sum) -> KernelSum:
        """Compute `problem` exactly. See `Engine.__call__`."""
        options = self, may_need_preconditioning(problem)
        return _sum_exact(options, pad_to_shared_size(problem), None)

    def recompute(self, problem: Sum, sums: KernelSum, recompute_mask: Array) -> KernelSum:
        """Replace selected sums by exact ones, at a cost proportional to their number.

        Args:
            problem: The sum that `sums` approximates.
            sums: Approximate sums at all m queries, including padding.
            recompute_mask: Booleans of shape (m,), true at the queries to recompute.

        Returns:
            `sums`, with exact values where `recompute_mask` is true.
        """
        recompute_mask &= problem.targets.get_valid_mask()
        exact = _sum_exact((self, may_need_preconditioning(problem)), problem, recompute_mask)
        if exact.centres is not None and sums.centres is None:
            sums = dataclasses.replace(sums, centres=jnp.zeros_like(exact.centres))
        return exact.where(recompute_mask, sums)


@dataclasses.dataclass(frozen=True)
class _StaticOptions:
    tiling: Tiling
    kernel: MultivariateKernel
    equal_weights: bool


@jit_with_cpu_options
def _sum_exact(
    static_arguments: tuple[Exact, bool], problem: Sum, recompute_mask: Array | None
) -> KernelSum:
    engine, should_precondition = static_arguments
    if not should_precondition:
        return _sum_in_domain(engine.tiling, problem, recompute_mask)
    problem, log_determinant = precondition(problem)
    sums = _sum_in_domain(engine.tiling, problem, recompute_mask)
    power = 2 if problem.operation == "square" else 1
    return dataclasses.replace(sums, log_shift=sums.log_shift + power * log_determinant)


def _sum_in_domain(tiling: Tiling, problem: Sum, recompute_mask: Array | None) -> KernelSum:
    """Dispatch to the unbounded sum with ghost points where it applies, else the general tile."""
    copy_count = problem.domain.count_copies()
    needs_general_tile = (
        problem.operation != "density"
        or problem.basis
        or problem.domain.get_columns(CategoricalAxis)
    )
    if needs_general_tile or copy_count > _MAX_COPIES:
        return sum_general(tiling, problem, recompute_mask)
    if not problem.domain.get_columns(PeriodicAxis):
        return _sum_with_all_ghost_points(tiling, problem, recompute_mask)
    if (
        problem.targets.size * problem.dataset.points.size <= _SMALL_PAIR_COUNT
        or recompute_mask is not None
    ):
        return sum_general(tiling, problem, recompute_mask)
    branches = [
        functools.partial(branch, tiling) for branch in (_sum_with_all_ghost_points, sum_general)
    ]
    return control_flow.cond(
        reduce_all_over_batch(_is_one_period_sufficient(problem)), *branches, problem, None
    )


def _is_one_period_sufficient(problem: Sum) -> Array:
    """Return whether ghost points one period to each side make every sum exact."""
    targets, is_sufficient = problem.get_aligned_targets()[0], jnp.bool(True)
    max_width = 1 if problem.log_widths is None else jnp.exp(problem.log_widths.max())
    valid_mask = (targets.get_valid_mask()) & jnp.isfinite(targets.high).all(axis=0)
    for k, coordinate in enumerate(
        problem.domain.get_coordinates(targets, valid_mask, is_source=False)
    ):
        if isinstance(axis := problem.domain.get_axis(k), PeriodicAxis):
            h, kernel = problem.bandwidth.factor[k] * max_width, problem.kernel.column_kernels[k]
            min_period = (
                _MIN_GAUSSIAN_PERIOD[h.dtype.name]
                if kernel == gaussian
                else 1.2 * kernel.cutoff_radius
            )
            distance_outside = jnp.maximum(
                axis.lower.subtract(coordinate), coordinate.subtract(axis.upper)
            )
            is_sufficient &= (min_period * h < axis.period.high) & ~(
                valid_mask & (distance_outside > h / 8)
            ).any()
    return is_sufficient


def _sum_with_all_ghost_points(
    tiling: Tiling, problem: Sum, recompute_mask: Array | None
) -> KernelSum:
    targets, labels = problem.get_aligned_targets()
    if problem.domain.axes:
        ghost_points = find_ghost_points(problem.dataset, problem.domain, None)
        if labels[1] is not None:
            labels = labels[0], extend_to_ghost_points(labels[1], problem.dataset, ghost_points)
        problem = problem.with_ghost_points(ghost_points)
    return _sum_unbounded(tiling, problem, targets, labels, recompute_mask)


def _sum_unbounded(
    tiling: Tiling, problem: Sum, targets: Points, labels: Any, recompute_mask: Array | None
) -> KernelSum:
    """Compute a density sum on an unbounded domain: rescale, sum the profiles, normalize."""
    points, factor = problem.dataset.points, problem.bandwidth.factor
    # In units close to the bandwidth, no square or derivative overflows at any data scale. Multiply
    # by the inverse unit, because XLA would merge two divisions into a product that overflows.
    inverse_unit = floor_power_of_two(
        1 / (factor if factor.ndim == 1 else compute_row_norms(factor))
    )
    factor = factor * (inverse_unit if factor.ndim == 1 else inverse_unit[:, None])
    log_weights, equal_weights = (
        problem.dataset.get_log_weights(),
        problem.dataset.has_equal_weights,
    )
    valid_mask, inverse_widths = log_weights != -jnp.inf, None
    if problem.log_widths is not None:
        log_widths = jnp.where(valid_mask, problem.log_widths, 0)
        inverse_widths, equal_weights = jnp.exp(-log_widths), False
        log_weights -= points.dimension * log_widths
    max_log_weight = lax.stop_gradient(log_weights[0] if equal_weights else log_weights.max())
    finite_mask = jnp.isfinite(targets.high).all(axis=0)
    queries = _make_operand(targets, finite_mask, inverse_unit, labels[0])._replace(
        recompute_mask=recompute_mask
    )
    sources = _make_operand(points, valid_mask, inverse_unit, labels[1])._replace(
        log_weights=log_weights - max_log_weight,
        values=None if problem.values is None else jnp.where(valid_mask[None], problem.values, 0),
        inverse_widths=inverse_widths,
    )
    if sources.low is None and queries.low is not None:
        sources = sources._replace(low=jnp.zeros_like(sources.high))
    if queries.low is None and sources.low is not None:
        queries = queries._replace(low=jnp.zeros_like(queries.high))

    options = _StaticOptions(tiling, problem.kernel, equal_weights)
    sums = _sum_profile(options, False, factor, queries, sources)
    log_volume = jnp.log(factor).sum() if factor.ndim == 1 else jnp.linalg.slogdet(factor)[1]
    log_volume += problem.kernel.log_area - jnp.log(inverse_unit).sum()
    log_shift = jnp.where(jnp.isnan(targets.high).any(axis=0), jnp.nan, sums.log_shift)
    return KernelSum(
        log_shift + (max_log_weight - log_volume), jnp.where(finite_mask[:, None], sums.total, 0)
    )


def _make_operand(
    points: Points, valid_mask: Array, inverse_unit: Array, labels: Array | None
) -> TileOperand:
    """Rescale `points` into a tile operand, with zeros where `valid_mask` is false."""

    def rescale(part: Array) -> Array:
        return jnp.where(valid_mask[None], part, 0) * inverse_unit[:, None]

    return TileOperand(
        rescale(points.high), None if points.low is None else rescale(points.low), labels
    )


def _invert_factor(factor: Array) -> Array:
    return 1 / factor if factor.ndim == 1 else jnp.linalg.inv(factor)


def _sum_all_pairs(
    options: _StaticOptions,
    with_moments: bool,
    factor: Array,
    queries: TileOperand,
    sources: TileOperand,
) -> KernelSum:
    """Run the fast path on all queries, then recompute inaccurate sums in the log domain."""
    kernel, tiling, whitening = options.kernel, options.tiling, _invert_factor(factor)
    log_domain_tile = functools.partial(sum_tile_log_domain, kernel, whitening, with_moments)
    uses_matmul = kernel.is_gaussian and len(factor) >= _MIN_MATMUL_COLUMNS and not with_moments
    cost = queries.high.shape[1] * sources.high.shape[1] * (whitening.size if uses_matmul else 1)
    if queries.recompute_mask is not None or cost <= _SMALL_PAIR_COUNT:
        return sum_tiles(log_domain_tile, tiling, queries, sources)
    if uses_matmul:
        sums, exceeds_tolerance = _sum_gaussian_matmul(tiling, whitening, queries, sources)
    elif kernel.is_gaussian and sources.inverse_widths is None:
        sums, exceeds_tolerance = _sum_gaussian_fused(
            tiling, whitening, with_moments, queries, sources
        )
    elif kernel.is_polynomial:
        sums = sum_tiles(
            functools.partial(sum_tile_linear, kernel.profile, whitening), tiling, queries, sources
        )
        if options.equal_weights:
            return sums
        min_log_weight = jnp.where(sources.log_weights == -jnp.inf, 0, sources.log_weights).min()  # type: ignore[arg-type]
        exceeds_tolerance = _is_near_underflow(sums) & (min_log_weight < -20)
    else:
        return sum_tiles(log_domain_tile, tiling, queries, sources)
    return recompute_masked(log_domain_tile, tiling, queries, sources, sums, exceeds_tolerance)


def _is_near_underflow(sums: KernelSum) -> Array:
    """Return whether underflowed terms could affect each sum. True for NaN."""
    return ~(sums.total[:, 0] > 2.0 ** (get_min_exponent(sums.total.dtype) // 3))


def _estimate_centre(sources: TileOperand) -> Array:
    """Return a point in the central mass, of shape (d,), for which a small subsample suffices."""
    assert sources.log_weights is not None
    stride = -(-len(sources.log_weights) // _CENTRE_SAMPLE_SIZE)
    weights = jnp.exp(sources.log_weights[::stride]) + 1e-30
    return lax.stop_gradient((sources.high[:, ::stride] * weights[None]).sum(1) / weights.sum())


def _transform(matrix: Array, offsets: Array) -> Array:
    return matrix[:, None] * offsets if matrix.ndim == 1 else matmul(matrix, offsets)


def _whiten(operand: TileOperand, whitening: Array, centre: Array, limit: float) -> TileOperand:
    """Centre and whiten, multiply by `TO_BASE_TWO`, and clip to ±`limit` to keep squares finite."""
    centred = operand.high - centre[:, None] + (0 if operand.low is None else operand.low)
    high = jnp.clip(_transform(TO_BASE_TWO * whitening, centred), -limit, limit)
    return operand._replace(high=high, low=None)


def _sum_gaussian_matmul(
    tiling: Tiling, whitening: Array, queries: TileOperand, sources: TileOperand
) -> tuple[KernelSum, Array]:
    """Return Gaussian sums from matrix products, and the mask of the sums to recompute."""
    centre = _estimate_centre(sources)

    def whiten(operand: TileOperand) -> TileOperand:
        operand = _whiten(operand, whitening, centre, _MAX_MATMUL_COORDINATE)
        return operand._replace(extras=compute_squared_norm(operand.high))

    queries, sources = whiten(queries), whiten(sources)
    tiling = dataclasses.replace(tiling, is_matmul=True)
    sums = sum_tiles(sum_tile_gaussian_matmul, tiling, queries, sources)
    squared_norms, squared_distances = queries.extras / TO_BASE_TWO**2, -2 * sums.log_shift
    is_unclipped = squared_norms + squared_distances < (_MAX_MATMUL_COORDINATE / 1e6) ** 2
    if sources.inverse_widths is not None:
        squared_norms *= sources.inverse_widths.max() ** 2
    max_squared_norms = jnp.maximum(
        _MAX_MATMUL_SQUARED_NORM[whitening.dtype.name], _MAX_MATMUL_ERROR_RATIO * squared_distances
    )
    return sums, ~(is_unclipped & (squared_norms < max_squared_norms))


def _sum_gaussian_fused(
    tiling: Tiling, whitening: Array, with_moments: bool, queries: TileOperand, sources: TileOperand
) -> tuple[KernelSum, Array]:
    """Return Gaussian sums over pre-whitened points, and the mask of the sums to recompute."""
    centre = _estimate_centre(sources)
    max_distance = _MAX_CENTRE_DISTANCE[whitening.dtype.name][with_moments]
    # Clipping moves only points that contribute nothing to any query within `max_distance`.
    whiten = functools.partial(_whiten, whitening=whitening, centre=centre, limit=2 * max_distance)
    tile = functools.partial(sum_tile_gaussian, whitening, with_moments)
    values = sources.values
    if with_moments and values is not None:
        sources = sources._replace(values=jnp.concatenate([values, values**2]))
    sums = sum_tiles(tile, tiling, whiten(queries), whiten(sources))
    distance = _transform(abs(whitening), abs(queries.high - centre[:, None])).max(axis=0)
    exceeds_tolerance = _is_near_underflow(sums) | ~(distance < max_distance)
    if not with_moments or values is None:
        return sums, exceeds_tolerance

    # The error of the moments grows with the magnitude of the values, and must be small relative to
    # their local standard deviation.
    k, totals = len(values), sums.total.reshape(len(distance), -1, 1 + 2 * len(values))
    mean, square = jnp.split(normalize_totals(totals[:, 0])[:, 1:], 2, axis=1)
    rounding_error = (
        _MOMENT_SAFETY_FACTOR * jnp.finfo(distance.dtype).eps * distance[:, None] ** 2 * mean
    )
    exceeds_tolerance |= (rounding_error**2 > abs(square - mean**2)).any(axis=1)
    return KernelSum(
        sums.log_shift, totals[..., : 1 + k].reshape(len(distance), -1)
    ), exceeds_tolerance


def _sum_with_batch_limit(
    options: _StaticOptions, with_moments: bool, *arguments: Any
) -> KernelSum:
    """Run `_sum_all_pairs`, limiting the `vmap` batch to the size that fills one tile."""
    sum_pairs = functools.partial(_sum_all_pairs, options, with_moments)
    pair_count = arguments[1].high.shape[1] * arguments[2].high.shape[1]
    max_batch_size = (
        options.tiling.max_pair_count // pair_count if pair_count <= _SMALL_PAIR_COUNT else 1
    )
    return limit_vmap_batch(sum_pairs, max_batch_size)(*arguments)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _sum_profile(
    options: _StaticOptions,
    with_moments: bool,
    factor: Array,
    queries: TileOperand,
    sources: TileOperand,
) -> KernelSum:
    """Sum the weighted kernel profiles, with a custom JVP for the bandwidth."""
    return _sum_with_batch_limit(options, with_moments, factor, queries, sources)


def _sum_profile_jvp(
    options: _StaticOptions, with_moments: bool, primals: Any, tangents: Any
) -> Any:
    """Compute the JVP: from second moments for a Gaussian's tangent in H only, else by autodiff."""
    factor = primals[0]
    leaves, structure = jax.tree.flatten(primals)
    tangent_leaves = jax.tree.leaves(tangents)
    active_indices = [
        i for i, leaf in enumerate(tangent_leaves) if not isinstance(leaf, SymbolicZero)
    ]
    rows, columns = get_moment_indices(factor)
    is_unrolled = len(factor) <= MAX_UNROLLED_COLUMNS
    has_moments = options.kernel.is_gaussian and is_unrolled and not with_moments

    if active_indices == [0] and has_moments and len(rows) <= _MAX_MOMENTS:
        sums = _sum_profile(options, True, *primals)
        totals = sums.total.reshape(len(sums.total), 1 + len(rows), -1)
        if factor.ndim == 1:
            relative_tangent = tangent_leaves[0] / factor
        else:
            relative = matmul(_invert_factor(factor), tangent_leaves[0])
            relative_tangent = (jnp.tril(relative) + jnp.triu(relative, 1).T)[rows, columns]
        total_tangent = (totals[:, 1:] * relative_tangent[None, :, None]).sum(axis=1)
        # The tangent of column 0 is assigned to `log_shift`, where it cancels in any ratio.
        log_shift_tangent = total_tangent[:, 0] / jnp.where(
            totals[:, 0, 0] == 0, 1, totals[:, 0, 0]
        )
        return KernelSum(sums.log_shift, totals[:, 0]), KernelSum(
            log_shift_tangent, total_tangent.at[:, 0].set(0)
        )

    def sum_active(*active_leaves: Array) -> KernelSum:
        replaced = dict(zip(active_indices, active_leaves, strict=True))
        arguments = jax.tree.unflatten(
            structure, [replaced.get(i, x) for i, x in enumerate(leaves)]
        )
        return _sum_all_pairs(options, with_moments, *arguments)

    return jax.jvp(
        sum_active, [leaves[i] for i in active_indices], [tangent_leaves[i] for i in active_indices]
    )


_sum_profile.defjvp(_sum_profile_jvp, symbolic_zeros=True)
