"""Multivariate density functionals ψ_a = Σᵢ Σⱼ wᵢ wⱼ Dᵃφ(zᵢ - zⱼ).

φ is the standard normal density, so the points z, of shape (d, n), must be divided by the pilot
bandwidth. Host arrays are summed in float64. Large samples in two or three dimensions are
binned, which changes the resulting H by less than 1%; `coarse` trades accuracy for speed.
"""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import numpy as np

from jaxkde._core.backend import AnyArray, get_namespace
from jaxkde._core.compilation import use_eager_float64
from jaxkde._core.numerics import matmul
from jaxkde.engines._pair_moments import sum_pair_moments

# By dimension: maximum rows to sum exactly, nodes per axis, and nodes per pilot bandwidth.
_GRID_CONFIGS = {2: (1024, 512, 3.0), 3: (2048, 128, 2.0)}
_COARSE_GRID_CONFIGS = {2: (256, 256, 2.0), 3: (256, 64, 1.5)}
# Points per block of host binning, chosen to fit in cache.
_BLOCK_SIZE = 8192
# From this `points.size`, NumPy takes about a second, so compiling is faster.
_MIN_JIT_SIZE = 16384


def _jit_when_large(function: Callable[..., AnyArray]) -> Callable[..., AnyArray]:
    """Compile `function` for large host arrays, where XLA is several times faster than NumPy."""
    compiled = jax.jit(function)

    @functools.wraps(function)
    def dispatch(points: AnyArray, weights: AnyArray, coarse: bool = False) -> AnyArray:
        skip_compilation = points.size < _MIN_JIT_SIZE or _get_grid_config(points, coarse)
        if skip_compilation or get_namespace(points, weights) is not np:
            return function(points, weights, coarse)
        with use_eager_float64():
            return np.asarray(compiled(points, weights))

    return dispatch


@_jit_when_large
def estimate_fourth_order_functionals(
    points: AnyArray, weights: AnyArray, coarse: bool = False
) -> AnyArray:
    """Estimate ψ_ijkl, of shape (d, d, d, d)."""
    xp, d = get_namespace(points, weights), len(points)
    if grid_config := _get_grid_config(points, coarse):
        return _estimate_on_grid(points, weights, _get_derivative_orders(d, 4), *grid_config)
    # The second moments of (zᵢ zⱼ, 1) hold every even moment of z up to the fourth.
    left, right = np.triu_indices(d)
    sums = sum_pair_moments(points, weights, (left, right), 1)[0] / (2 * math.pi) ** (d / 2)
    pair_index = np.zeros((d, d), np.int32)
    pair_index[left, right] = pair_index[right, left] = np.arange(len(left))
    eye = xp.eye(d, dtype=sums.dtype)
    lower = sums[-1][pair_index] - sums[-1, -1] * eye / 2
    crossed = lower[:, :, None, None] * eye[None, None]
    crossed = crossed + crossed.transpose(2, 3, 0, 1)
    pairings = crossed + crossed.transpose(0, 2, 1, 3) + crossed.transpose(0, 3, 2, 1)
    return sums[pair_index[:, :, None, None], pair_index[None, None]] - pairings


@_jit_when_large
def estimate_sixth_order_functionals(
    points: AnyArray, weights: AnyArray, coarse: bool = False
) -> AnyArray:
    """Estimate Σₖ ψ_iijjkk, of shape (d, d)."""
    xp, d = get_namespace(points, weights), len(points)
    if grid_config := _get_grid_config(points, coarse):
        return _estimate_on_grid(
            points, weights, 2 * _get_derivative_orders(d, 3), *grid_config
        ).sum(axis=2)
    # With He_iijj = P₄ - P₂ + P₀ split by degree, and r = |z|, the Laplacian of He_iijj φ is
    # ((r² - d - 8) P₄ - (r² - d - 6) P₂ + (r² - d - 4) P₀) φ.
    plain, radial = sum_pair_moments(points, weights, np.diag_indices(d), 2)
    fourth, second, zeroth = (radial - (d + shift) * plain for shift in (8, 6, 4))
    squares, eye = second[-1, :-1], xp.eye(d, dtype=plain.dtype)
    total = fourth[:-1, :-1] - (squares[:, None] + squares[None]) * (1 + 2 * eye)
    return (total + zeroth[-1, -1] * (1 + 2 * eye)) / (2 * math.pi) ** (d / 2)


def _get_grid_config(points: AnyArray, coarse: bool) -> tuple[int, float] | None:
    """Return (nodes per axis, nodes per pilot bandwidth), or None to sum exactly."""
    d, n = points.shape
    max_exact_rows, size, resolution = (_COARSE_GRID_CONFIGS if coarse else _GRID_CONFIGS).get(
        d, (n, 0, 0.0)
    )
    return (size, resolution) if n > max_exact_rows else None


def _get_derivative_orders(d: int, count: int) -> np.ndarray:
    """Count how often each axis occurs in each tuple of `count` axes; shape (d,) * (count + 1)."""
    return np.stack([(np.indices((d,) * count) == axis).sum(axis=0) for axis in range(d)])


def _estimate_on_grid(
    points: AnyArray, weights: AnyArray, orders: np.ndarray, size: int, resolution: float
) -> AnyArray:
    """Compute ψ_a = ∫ (iω)ᵃ exp(-ω²/2) |Σ wⱼ exp(iωzⱼ)|² dω / (2π)ᵈ on a periodic grid.

    Distant points wrap around, so heavy tails cost no resolution. They keep their neighbours,
    and are too few to bias the cells that they alias to.
    """
    xp, d = get_namespace(points, weights), len(points)
    spectrum = xp.fft.rfftn(_bin_points(points * resolution, weights, size))
    table = spectrum.real**2 + spectrum.imag**2
    for axis in range(d):
        is_rfft_axis = axis == d - 1
        cycles = np.fft.rfftfreq(size) if is_rfft_axis else np.fft.fftfreq(size)
        angular = 2 * np.pi * resolution * cycles
        gain = np.exp(-(angular**2) / 2) / np.sinc(cycles) ** 6 * resolution / size
        gain = gain * np.where(is_rfft_axis & (cycles > 0), 2, 1)
        powers = xp.asarray(gain[:, None] * np.vander(angular, 7, increasing=True), table.dtype)
        table = matmul(xp.moveaxis(table, 0, -1), powers)
    return table[tuple(orders)] * (-1) ** (int(orders.sum(axis=0).max()) // 2)


def _bin_points(coordinates: AnyArray, weights: AnyArray, size: int) -> AnyArray:
    """Bin with quadratic B-splines, whose variance is independent of the position in the cell."""
    xp, (d, n) = get_namespace(coordinates, weights), coordinates.shape
    field = xp.zeros(size**d, coordinates.dtype)
    chunk = _BLOCK_SIZE if xp is np else n
    for start in range(0, n, chunk):
        stencils = [
            _compute_stencil(row[start : start + chunk], size, size ** (d - 1 - axis))
            for axis, row in enumerate(coordinates)
        ]
        stencils[0] = [(node, mass * weights[start : start + chunk]) for node, mass in stencils[0]]
        for corner in itertools.product(*stencils):
            nodes, masses = zip(*corner, strict=True)
            node, mass = functools.reduce(xp.add, nodes), functools.reduce(xp.multiply, masses)
            if xp is np:
                np.add.at(field, node, mass)
            else:
                field = field.at[node].add(mass)
    return field.reshape((size,) * d)


def _compute_stencil(
    coordinates: AnyArray, size: int, stride: int
) -> list[tuple[AnyArray, AnyArray]]:
    """Return the flat node index and the weight of each of the three nodes along one axis."""
    xp = get_namespace(coordinates)
    nearest = xp.round(coordinates)
    t = coordinates - nearest
    node = (nearest - size * xp.floor(nearest / size)).astype(np.intp if xp is np else np.int32)
    masses = ((0.5 - t) ** 2 / 2, 0.75 - t * t, (0.5 + t) ** 2 / 2)
    return [(((node + k) & (size - 1)) * stride, mass) for k, mass in enumerate(masses)]
