"""The names and types of the data columns."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jaxkde._core.backend import AnyArray
from jaxkde._inputs.column_types import ColumnType


@dataclasses.dataclass(frozen=True)
class Schema:
    """The layout of the input data, used to parse queries, decode outputs and format errors."""

    column_count: int
    # Whether the data had shape (n,) and not (n, d).
    is_flat: bool = False
    names: tuple[Hashable, ...] | None = None
    # One type per column, or empty if all columns are numeric.
    types: tuple[ColumnType, ...] = ()
    # The data frame library that held the typed columns.
    backend: Any = None
    # Per column, a type whose epoch is a whole number of periods, or None. It may be empty.
    wrapping_types: tuple[ColumnType, ...] = ()
    # Set by `strip_static_metadata`, after which the estimator's `row_count` includes the padding.
    is_stripped: bool = False

    @property
    def all_types(self) -> tuple[ColumnType, ...]:
        """One type per column, with None for a numeric column."""
        return self.types or (None,) * self.column_count

    def with_types(self, types: tuple[ColumnType, ...], backend: Any = None) -> "Schema":
        return dataclasses.replace(self, types=types, backend=backend) if any(types) else self

    def select_columns(self, indices: Sequence[int], flat: bool) -> "Schema":
        """Return the schema of the columns at `indices`, with `is_flat` set to `flat`."""
        untyped = Schema(len(indices), flat, self.names and tuple(self.names[k] for k in indices))
        if self.wrapping_types:
            wrapping_types = tuple(self.wrapping_types[k] for k in indices)
            untyped = dataclasses.replace(untyped, wrapping_types=wrapping_types)
        return untyped.with_types(tuple(self.all_types[k] for k in indices), self.backend)

    def get_index(self, key: Any) -> int:
        """Return the index of a column from its name, or else from its integer position."""
        if self.names and isinstance(key, Hashable) and key in self.names:
            return self.names.index(key)
        if isinstance(key, int | np.integer) and -self.column_count <= key < self.column_count:
            return int(key) % self.column_count
        valid_keys = list(self.names or range(self.column_count))
        raise ValueError(f"the data have no column {key!r}; the columns are {valid_keys}")

    def get_epoch(self, index: int) -> int:
        """Return the number that is subtracted from the values of a column to encode them."""
        return getattr(self.all_types[index], "epoch", 0)

    def describe_columns(self, mask: AnyArray) -> str:
        """Name the columns where the (d,) `mask` is true, for an error message."""
        return " and ".join(self.describe_column(k) for k in np.flatnonzero(mask).tolist())

    def describe_column(self, index: int) -> str:
        return f"column {self.names[index]!r}" if self.names else f"column {index}"
