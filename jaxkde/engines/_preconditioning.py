"""A change of coordinates that makes an ill-conditioned bandwidth matrix well-conditioned.

H⁻¹ (q - x) loses as many digits as the condition number of H has. It also equals
(P H)⁻¹ (P q - P x) for any invertible P. With P ≈ H⁻¹, and the three products formed once in
extended precision, the sum over the pairs needs only the working precision.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxkde._core import control_flow
from jaxkde._core.backend import AnyArray, get_namespace, is_on_host, to_float64_on_host
from jaxkde._core.bandwidth import Bandwidth, compute_row_norms
from jaxkde._core.extended_precision import two_sum
from jaxkde._core.numerics import floor_power_of_two, matmul, reduce_all_over_batch
from jaxkde._core.points import Points
from jaxkde.engines._base import Sum

# Up to this amplification of rounding errors by H⁻¹, the coordinates are left unchanged.
_MAX_AMPLIFICATION = 16.0


def may_need_preconditioning(problem: Sum) -> bool:
    """Return False if H is known to be well-conditioned, so that nothing need be compiled."""
    if problem.bandwidth.is_diagonal or problem.operation == "cumulative":
        return False
    if not is_on_host(problem.bandwidth):
        return True
    with np.errstate(invalid="ignore"):
        return not _is_well_conditioned(to_float64_on_host(problem.bandwidth.factor))


def precondition(problem: Sum) -> tuple[Sum, Array]:
    """Return `problem` in the coordinates P x, and log |P|. P is I for a well-conditioned H."""
    factor, points = problem.bandwidth.factor, problem.dataset.points
    queries = None if problem.queries is None else problem.queries.with_origin(points.origin)
    point_sets = [points.add_to_low_part(jnp.zeros(())), queries]

    def transform_coordinates() -> tuple[Array, list[Points | None], Array]:
        inverse_unit = floor_power_of_two(1 / compute_row_norms(factor))[:, None]
        scaled = factor * inverse_unit
        # P is triangular for any H, so that its determinant is exact.
        lower = jnp.linalg.qr(lax.stop_gradient(scaled).T, mode="r").T
        lower *= jnp.sign(jnp.diag(lower))[None]
        matrix = solve_triangular(lower, jnp.eye(len(lower), dtype=lower.dtype), lower=True)
        return (
            _multiply_extended(matrix, scaled, jnp.zeros_like(scaled))[0],
            [part and _transform_points(matrix, inverse_unit, part) for part in point_sets],
            (jnp.log(jnp.diag(matrix)) + jnp.log(inverse_unit[:, 0])).sum(),
        )

    new_factor, (new_points, new_queries), log_determinant = control_flow.cond(
        reduce_all_over_batch(_is_well_conditioned(lax.stop_gradient(factor))),
        lambda: (factor, point_sets, jnp.zeros((), factor.dtype)),
        transform_coordinates,
    )
    dataset = dataclasses.replace(problem.dataset, points=new_points)
    return dataclasses.replace(
        problem, bandwidth=Bandwidth(new_factor), dataset=dataset, queries=new_queries
    ), log_determinant


def _is_well_conditioned(factor: AnyArray) -> AnyArray:
    inverse = get_namespace(factor).linalg.inv(factor * (1 / compute_row_norms(factor))[:, None])
    return (inverse**2).sum(axis=1).max() <= _MAX_AMPLIFICATION**2


def _transform_points(matrix: Array, inverse_unit: Array, points: Points) -> Points:
    """Multiply the offsets from the origin. Points that are or become non-finite are skipped."""
    assert points.low is not None
    scaled = points.high * inverse_unit
    high, low = _multiply_extended(matrix, scaled, points.low * inverse_unit)
    is_finite = jnp.isfinite(high).all(axis=0)[None]
    return dataclasses.replace(
        points, high=jnp.where(is_finite, high, scaled), low=jnp.where(is_finite, low, 0)
    )


@jax.custom_jvp
def _multiply_extended(matrix: Array, high: Array, low: Array) -> tuple[Array, Array]:
    """Compute `matrix @ (high + low)` as a `(high, low)` pair, by Ozaki's error-free splitting.

    Both operands are split into slices so short that their matrix products are exact.
    """
    bit_count = (jnp.finfo(high.dtype).nmant + 1 - math.ceil(math.log2(len(matrix)))) // 2
    a1, a2, a3 = (part.T for part in _split_columns(matrix.T, bit_count))
    x1, x2, x3 = _split_columns(high, bit_count)
    partial_sum, first_error = two_sum(matmul(a1, x1), matmul(a1, x2))
    total, second_error = two_sum(partial_sum, matmul(a2, x1))
    remainder = matmul(matrix, x3 + low) + matmul(a2, x2) + matmul(a3, x1 + x2)
    return two_sum(total, remainder + (first_error + second_error))


@_multiply_extended.defjvp
def _multiply_extended_jvp(primals: Any, tangents: Any) -> Any:
    """Differentiate as one plain product, which compiles faster. `matrix` is a constant."""
    tangent = matmul(primals[0], tangents[1] + tangents[2])
    return _multiply_extended(*primals), (tangent, jnp.zeros_like(tangent))


def _split_columns(matrix: Array, bit_count: int) -> list[Array]:
    """Split into two slices of `bit_count` bits on one grid per column, and the remainder."""
    slices, min_magnitude = [], jnp.finfo(matrix.dtype).tiny * 2.0**bit_count
    for _ in range(2):
        magnitude = jnp.maximum(abs(matrix).max(axis=0, keepdims=True), min_magnitude)
        unit = floor_power_of_two(magnitude) * 2.0 ** (1 - bit_count)
        slices.append(jnp.round(matrix / unit) * unit)
        matrix = matrix - slices[-1]
    return [*slices, matrix]
