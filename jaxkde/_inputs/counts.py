"""Read the counts of categories or levels, with their labels."""

import datetime
import itertools
import numbers
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np
from jax import Array

from jaxkde._core.backend import is_traced, to_device
from jaxkde._core.containers import to_table
from jaxkde._core.conversion import read_numbers
from jaxkde._core.numerics import nan_unless

# The squares of counts, and of their reciprocals, must fit in float32.
_MIN_TOTAL, _MAX_TOTAL = 1e-15, 1e15


def read_counts(values: Any, ordered: bool) -> tuple[Array, tuple[Hashable, ...] | None]:
    """Return (k,) counts and their labels, which are dict keys or a pandas index, or None.

    Invalid counts raise, or become NaN when traced.
    """
    labels = ranks = None
    if isinstance(values, Mapping):
        labels = ranks = tuple(values)
        values = list(values.values())
    elif nw.dependencies.is_pandas_like_series(values):
        labels = ranks = tuple(values.index.tolist())
        levels = to_table(values.index.to_series()) if values.index.nlevels == 1 else None
        if levels is not None and levels.dtype == nw.Enum:
            ranks = tuple(map(levels.cat.get_categories().to_list().index, labels))
    counts = read_numbers(values, "counts")
    if counts.ndim != 1 or not counts.size:
        raise ValueError(f"counts must have shape (k,), one per level; got {counts.shape}")
    if ordered and ranks:
        _check_level_order(ranks)

    invalid_masks = {"NaN or missing": counts != counts, "negative": counts < 0}
    with np.errstate(over="ignore", invalid="ignore"):
        total = counts.sum()
    in_range = (total >= _MIN_TOTAL) & (total <= _MAX_TOTAL)
    if is_traced(total):
        return nan_unless(in_range & (counts >= 0).all(), to_device(counts)), labels
    for problem, mask in jax.device_get(invalid_masks).items():
        if mask.any():
            first_index = int(mask.argmax())
            location = repr(labels[first_index]) if labels else f"position {first_index}"
            raise ValueError(
                f"counts must not be {problem}; found {mask.sum()}, first at {location}"
            )
    if total == 0:
        raise ValueError("all counts are zero; at least one must be positive")
    if not in_range:
        raise ValueError(
            f"counts must be finite, with a sum from {_MIN_TOTAL:g} to {_MAX_TOTAL:g}; "
            f"got {float(total):g}"
        )
    return to_device(counts), labels


def _check_level_order(ranks: tuple[Any, ...]) -> None:
    """Raise if levels with a natural order are unsorted, or are unevenly spaced integers.

    `value_counts` and `Counter` neither sort the levels nor list the empty ones.
    """
    pandas = nw.dependencies.get_pandas()
    ordered_types = (numbers.Real, datetime.date, datetime.time, datetime.timedelta, np.datetime64)
    if not all(
        isinstance(rank, ordered_types + ((pandas.Interval, pandas.Period) if pandas else ()))
        for rank in ranks
    ):
        return
    if not all(low < high for low, high in itertools.pairwise(ranks)):
        raise ValueError(
            "the labels of the counts are not in increasing order; sort them, as with .sort_index()"
        )
    if not all(isinstance(rank, numbers.Real) for rank in ranks):
        return
    steps = {float(high) - float(low) for low, high in itertools.pairwise(ranks)}
    if len(steps) > 1 and all(step.is_integer() for step in steps):
        raise ValueError(
            "the labels of the counts skip levels; give those a count of zero, or pass a plain "
            "list if the levels are neighbours"
        )
