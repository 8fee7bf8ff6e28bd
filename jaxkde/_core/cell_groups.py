"""Group the rows of a concrete dataset by grid cell, and merge each group into one row."""

from typing import Any, NamedTuple, Self

import numpy as np

from jaxkde._core.backend import AnyArray, pad_last_axis
from jaxkde._core.dataset import WeightedDataset

# Hash multipliers: odd and unrelated, so that collisions between cells are improbable.
KEY_STRIDES = np.array([1, 0x1E3779B97F4A7C15, 0x42B2AE3D27D4EB4F])
# Just above float64 underflow, so that every cell has a positive total weight.
_MIN_LOG_WEIGHT = -700


class CellGroups(NamedTuple):
    """The occupied cells, sorted by key."""

    # The dot product of a cell's coordinates with `KEY_STRIDES`.
    keys: np.ndarray
    # The indices of the valid rows, and each one's index into `keys`.
    members: np.ndarray
    cells: np.ndarray

    @classmethod
    def from_coordinates(cls, members: np.ndarray, coordinates: np.ndarray) -> Self:
        """Group `members`, shape (n,), by their (d, n) `coordinates` in cell units, for d ≤ 3."""
        # The clip keeps the cast within the range of int64.
        cell_indices = np.floor(coordinates.clip(-1e18, 1e18)).astype(np.int64)
        keys = np.einsum("k,kn->n", KEY_STRIDES[: len(cell_indices)], cell_indices)
        # `sort` is several times as fast as the `argsort` in `np.unique(return_inverse=True)`.
        unique_keys = np.sort(keys)
        unique_keys = unique_keys[np.diff(unique_keys, prepend=unique_keys[0] - 1) != 0]
        return cls(unique_keys, members, np.searchsorted(unique_keys, keys))

    def get_representatives(self) -> np.ndarray:
        """Return the index of one row per cell."""
        representatives = np.empty(len(self.keys), np.intp)
        representatives[self.cells] = self.members
        return representatives

    def merge(
        self, dataset: WeightedDataset, log_widths: AnyArray | None
    ) -> tuple[WeightedDataset, Any]:
        """Return one row per cell, with the total weight, mean position and mean log width."""
        weights = np.exp(np.maximum(dataset.get_log_weights()[self.members], _MIN_LOG_WEIGHT))
        cell_weights, representatives = np.bincount(self.cells, weights), self.get_representatives()

        def compute_cell_means(row_values: np.ndarray) -> np.ndarray:
            deviations = row_values[self.members] - row_values[representatives][self.cells]
            return (
                row_values[representatives]
                + np.bincount(self.cells, weights * deviations) / cell_weights
            )

        points = dataset.points.with_offsets(
            np.stack([compute_cell_means(column) for column in dataset.points.get_offsets()])
        )
        merged = WeightedDataset(points, None).with_log_weights(
            pad_last_axis(np.log(cell_weights), points.size, -np.inf)
        )
        if log_widths is not None:
            log_widths = pad_last_axis(compute_cell_means(np.asarray(log_widths)), points.size)
            log_widths = log_widths.astype(points.high.dtype)
        return merged, log_widths
