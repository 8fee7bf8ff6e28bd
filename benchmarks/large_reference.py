"""Float64 checks that take seconds on a million rows. They share no code with jaxkde."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import fft, sparse
from scipy.spatial import cKDTree

# Lengths are in bandwidths. Beyond `CUTOFF_RADIUS` a Gaussian is below 1e-13 of its peak.
CUTOFF_RADIUS = 8.0
SPACING = 0.2
TILE_NODES = 512
TILE_SIDE = SPACING * (TILE_NODES - 6) - 2 * CUTOFF_RADIUS
# A tile with fewer rows is quicker to sum exactly.
MIN_TILE_ROWS = 256


def compute_grid_error(data: np.ndarray, h: float, output: tuple[Sequence, np.ndarray]) -> float:
    """The largest error, as a fraction of the peak, at up to 80 nodes of the answer's own grid.

    `data` is sorted by its first column. The nodes are the highest, the most curved, the corners,
    the nearest to some rows, and some at random.
    """
    axes, values = [np.asarray(axis, np.float64) for axis in output[0]], output[1]
    if not np.isfinite(values).all():
        return np.inf
    rng = np.random.default_rng(0)
    curvatures = abs(np.gradient(np.gradient(values, axis=0), axis=0))
    rows = data[rng.integers(len(data), size=32)]
    at_rows = [np.searchsorted(axis, column) for axis, column in zip(axes, rows.T, strict=True)]
    selected = [
        np.argsort(values, axis=None)[-8:],
        np.argsort(curvatures, axis=None)[-8:],
        [0, values.size - 1],
        np.ravel_multi_index(at_rows, values.shape, mode="clip"),
        rng.integers(values.size, size=30),
    ]
    indices = np.unravel_index(np.unique(np.concatenate(selected)), values.shape)
    nodes = np.transpose([axis[index] for axis, index in zip(axes, indices, strict=True)])
    first, sums = data[:, 0].copy(), []
    for node in nodes:
        low, high = np.searchsorted(
            first, [node[0] - CUTOFF_RADIUS * h, node[0] + CUTOFF_RADIUS * h]
        )
        offsets = (data[low:high] - node) / h
        sums.append(np.exp(-0.5 * np.minimum(np.einsum("ij,ij->i", offsets, offsets), 400)).sum())
    expected = np.array(sums) / (len(data) * (np.sqrt(2 * np.pi) * h) ** len(axes))
    return float(np.max(abs(values[indices] - expected)) / expected.max())


def compute_mlcv_newton_step(data: np.ndarray, scale: np.ndarray) -> float:
    """Newton's step in log bandwidth along the worst direction: infinite away from any minimum.

    The kernel exp(-uᵀ (I + Σ θₖ Bₖ) u / 2) on whitened offsets u is differentiated at θ = 0, which
    takes each row's leave-one-out means of fₖ = uᵀ Bₖ u / 2 and of fₖ fₗ. Where a row's neighbours
    outweigh the row itself, those come from cubic binning at a fifth of a bandwidth; elsewhere
    from exact sums.

    Sharpness: on 4,000 rows, light- or heavy-tailed, the step is within 0.001 of that from exact
    sums, a tenth of the tolerance. Binning errs by a fraction of the kernel, whatever the number of
    rows. The check is local: it cannot see a better optimum elsewhere.
    """
    if not np.isfinite(scale).all():
        return np.inf
    n, d = data.shape
    points = np.linalg.solve(scale, (data - np.median(data, axis=0)).T).T
    basis = _make_symmetric_basis(d)
    count = len(basis)
    upper = np.triu_indices(count)
    mean, covariance = np.zeros(count), np.zeros((count, count))
    for sums in _compute_loo_sums(points):
        first, second = np.split(sums[1:] / sums[0], [count])
        mean += first.sum(axis=1) / n
        covariance[upper] += (second.sum(axis=1) - (first @ first.T)[upper]) / n
    covariance += np.triu(covariance, 1).T
    gradient = mean - np.einsum("kii->k", basis) / 2
    hessian = np.einsum("kij,lji->kl", basis, basis) / 2 - covariance
    if not np.isfinite(hessian).all() or np.linalg.eigvalsh(hessian)[0] <= 0:
        return np.inf
    step = np.tensordot(np.linalg.solve(hessian, gradient), basis, 1)
    return float(abs(np.linalg.eigvalsh(step)).max() / 2)


def compute_mlcv_gradient(data: np.ndarray, h: np.ndarray) -> np.ndarray:
    """The gradient of `mlcv` in log `h`: one minus the mean squared offset along each column."""
    n, d = data.shape
    # The basis holds each column's square among the products, in this order.
    is_square = np.array([a == b for a, b in itertools.combinations_with_replacement(range(d), 2)])
    total = np.zeros(len(is_square))
    for sums in _compute_loo_sums((data - np.median(data, axis=0)) / h):
        total += (sums[1 : 1 + len(total)] / sums[0]).sum(axis=1)
    return 1 - total[is_square] / n


@functools.cache
def _make_symmetric_basis(d: int) -> np.ndarray:
    pairs = itertools.combinations_with_replacement(np.eye(d), 2)
    return np.array([np.outer(a, b) + np.outer(b, a) for a, b in pairs])


def _compute_terms(offsets: np.ndarray) -> np.ndarray:
    """The kernel times 1, each fₖ and each fₖ fₗ, relative to its largest value: `(terms, m)`."""
    squares = np.sum(offsets**2, axis=1)
    kernel = np.exp(-0.5 * np.minimum(squares - squares.min(), 400))
    features = np.sum((offsets @ _make_symmetric_basis(offsets.shape[1])) * offsets, axis=2) / 2
    products = [a * b for a, b in itertools.combinations_with_replacement(features, 2)]
    return kernel * np.array([np.ones_like(kernel), *features, *products])


def _compute_loo_sums(points: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the sums of `_compute_terms` at every row, in batches of shape `(terms, rows)`."""
    n, d = points.shape
    shape = (TILE_NODES,) * d
    lags = np.meshgrid(*[SPACING * fft.fftfreq(TILE_NODES, 1 / TILE_NODES)] * d, indexing="ij")
    kernels = _compute_terms(np.reshape(lags, (d, -1)).T)
    spectra = [fft.rfftn(kernel.reshape(shape)) for kernel in kernels]

    tiles = np.rint(points / TILE_SIDE).astype(np.int64)
    corner, extent = tiles.min(axis=0), np.ptp(tiles, axis=0) + 1
    labels = np.ravel_multi_index((tiles - corner).T, extent)
    tile_ids, counts = np.unique(labels, return_counts=True)
    order = np.argsort(points[:, 0])
    points, labels = points[order], labels[order]
    first, binned = points[:, 0].copy(), np.zeros(n, bool)
    half = TILE_SIDE / 2 + CUTOFF_RADIUS
    for tile_id in tile_ids[counts >= MIN_TILE_ROWS]:
        centre = TILE_SIDE * (corner + np.unravel_index(tile_id, extent))
        low, high = np.searchsorted(first, [centre[0] - half, centre[0] + half])
        rows = low + np.flatnonzero((abs(points[low:high] - centre) <= half).all(axis=1))
        interpolation = _make_interpolation_matrix(
            (points[rows] - centre) / SPACING + TILE_NODES / 2
        )
        masses = fft.rfftn((interpolation.T @ np.ones(len(rows))).reshape(shape))
        sums = np.array(
            [interpolation @ fft.irfftn(masses * spectrum, shape).ravel() for spectrum in spectra]
        )
        sums[0] -= 1
        valid_mask = (labels[rows] == tile_id) & (sums[0] >= 1)
        binned[rows[valid_mask]] = True
        yield sums[:, valid_mask]

    tree = cKDTree(points, balanced_tree=False, compact_nodes=False)
    for row in np.flatnonzero(~binned):
        nearest = tree.query(points[row], 2)[0][1]
        others = np.array(tree.query_ball_point(points[row], np.hypot(nearest, CUTOFF_RADIUS)))
        yield _compute_terms(points[others[others != row]] - points[row]).sum(axis=1, keepdims=True)


def _make_interpolation_matrix(positions: np.ndarray) -> sparse.csr_array:
    """The matrix that interpolates from a tile's nodes to `positions`, given in nodes."""
    n, d = positions.shape
    weights, nodes = np.ones((n, 1)), np.zeros((n, 1), np.int32)
    for column in positions.T:
        below = column.astype(np.int32)
        a, b, c, e = (column - below - node for node in range(-1, 3))
        taps = np.stack([-b * c * e / 6, a * c * e / 2, -a * b * e / 2, a * b * c / 6], axis=1)
        near = below[:, None] + np.arange(-1, 3, dtype=np.int32)
        weights = (weights[:, :, None] * taps[:, None]).reshape(n, -1)
        nodes = (TILE_NODES * nodes[:, :, None] + near[:, None]).reshape(n, -1)
    starts = 4**d * np.arange(n + 1, dtype=np.int32)
    return sparse.csr_array((weights.ravel(), nodes.ravel(), starts), (n, TILE_NODES**d))
