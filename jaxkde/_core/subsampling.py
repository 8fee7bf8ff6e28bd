"""Weighted subsamples that depend on the rows' values and weights, but not on their order."""

import jax.numpy as jnp
import numpy as np

from jaxkde._core.backend import AnyArray, get_namespace, pad_last_axis
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.numerics import stop_gradient

# Rows are counted in 2^18 buckets, and only the buckets that contain a selected row are sorted.
_BUCKET_BITS = 18
# Rows per chunk, so that the temporaries of the hash stay in cache.
_CHUNK_SIZE = 2**15


def select_row_indices(columns: AnyArray, weights: AnyArray | None, count: int) -> AnyArray:
    """Select `count` rows by systematic sampling, in the order of a hash of their values.

    Args:
        columns: The rows' values, of shape (d, n), in NumPy or JAX.
        weights: Non-negative weights of shape (n,), or None for equal weights.
        count: The static number of indices to return.

    Returns:
        Indices of shape (count,), each of which represents 1 / `count` of the total weight. A row
        with more weight than that recurs, and a row with zero weight is never selected.
    """
    xp = get_namespace(columns, weights)
    fractions = (np.arange(count) + 0.5) / count
    if xp is not np:
        columns = stop_gradient(jnp.asarray(columns))
        order = jnp.lexsort([*columns, hash_rows(columns)])
        weights = jnp.ones(len(order)) if weights is None else stop_gradient(jnp.asarray(weights))
        cumulative = jnp.cumsum(weights[order])
        return order[jnp.searchsorted(cumulative, fractions * cumulative[-1])]

    hashes = hash_rows(columns)
    bucket_bits = min(_BUCKET_BITS, len(hashes).bit_length())
    buckets = (hashes >> np.uint64(64 - bucket_bits)).view(np.int64)
    masses = np.bincount(buckets, weights)
    totals = np.cumsum(masses)
    targets = fractions * totals[-1]
    target_buckets = np.searchsorted(totals, targets)
    bucket_mask = np.zeros(len(masses), bool)
    bucket_mask[target_buckets] = True
    rows = np.flatnonzero(bucket_mask[buckets])
    rows = rows if weights is None else rows[weights[rows] > 0]
    rows = rows[np.argsort(hashes[rows])]
    targets -= np.cumsum(np.where(bucket_mask, 0, masses))[target_buckets]
    row_totals = np.arange(1, len(rows) + 1) if weights is None else np.cumsum(weights[rows])
    return rows[np.searchsorted(row_totals[:-1], targets)]


def subsample_dataset(
    dataset: WeightedDataset, max_row_count: int
) -> tuple[WeightedDataset, np.ndarray]:
    """Reduce a concrete dataset to at most `max_row_count` rows with the same distribution.

    Returns:
        The subsample, and the indices of its rows in `dataset`. A small dataset is returned as is.
    """
    rows, points = dataset.get_valid_indices(), dataset.points
    if len(rows) <= max_row_count:
        return dataset, rows
    length = rows[-1] + 1
    parts = [np.asarray(part)[:, :length] for part in (points.high, points.low) if part is not None]
    weights = None
    if not dataset.has_equal_weights:
        weights = np.exp(np.asarray(dataset.stored_log_weights)[:length], dtype=np.float64)
    rows = select_row_indices(np.concatenate(parts), weights, max_row_count)
    if weights is None:
        return dataset.subsample(rows), rows
    first_indices = np.flatnonzero(np.diff(rows, prepend=-1))
    log_weights = np.log(np.diff(first_indices, append=max_row_count) / max_row_count)
    subsample = dataset.subsample(rows[first_indices])
    log_weights = pad_last_axis(log_weights, subsample.points.size, -np.inf)
    return subsample.with_log_weights(log_weights), rows[first_indices]


def hash_rows(columns: AnyArray) -> AnyArray:
    """Hash each row of (d, n) `columns` to an unsigned integer: 64 bits in NumPy, 32 in JAX."""
    if get_namespace(columns) is not np:
        columns = columns.astype(np.float32)
        bits = jnp.where(columns == 0, 0, columns).view(np.uint32)
        return mix_bits(bits, np.uint32(0x9E3779B1))
    hashes = np.empty(columns.shape[1], np.uint64)
    for start in range(0, len(hashes), _CHUNK_SIZE):
        rows = slice(start, start + _CHUNK_SIZE)
        bits = np.add(columns[:, rows], 0.0, dtype=np.float64).view(np.uint64)  # -0.0 becomes 0.0.
        hashes[rows] = mix_bits(bits, np.uint64(0x9E3779B97F4A7C15))
    return hashes


def mix_bits(bits: AnyArray, multiplier: AnyArray) -> AnyArray:
    """Combine the (d, n) words `bits` into n words, with xor-shift and multiply rounds."""
    hashes, shift = multiplier, multiplier.dtype.type(4 * multiplier.itemsize)
    for word in (*bits, multiplier):
        hashes = hashes ^ word
        hashes ^= hashes >> shift
        hashes *= multiplier
    return hashes
