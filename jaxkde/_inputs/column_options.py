"""Read options with one entry per column, such as bounds, periods and limits."""

from collections.abc import Callable, Mapping
from typing import Any

import narwhals.stable.v2 as nw

from jaxkde._core.backend import to_float64_on_host
from jaxkde._core.containers import (
    get_index,
    get_labels,
    has_default_labels,
    is_missing,
    to_table,
)
from jaxkde._inputs.arrays import encode_column
from jaxkde._inputs.column_types import CategoricalType
from jaxkde._inputs.labels import list_entries, match_labels
from jaxkde._inputs.schema import Schema


def read_ranges(argument: Any, schema: Schema, argument_name: str) -> list[tuple[Any, Any]]:
    """Convert (low, high), or one pair per column, to d numeric pairs with None for open sides."""
    entries = expand_per_column(argument, schema, argument_name, is_pair)
    ranges = []
    for k, entry in enumerate(entries):
        if entry is not None and not is_pair(entry):
            raise ValueError(
                f"{argument_name} must be (low, high), or one such pair per column; "
                f"got {argument!r}"
            )
        description, column_type = (
            f"the {argument_name} of {schema.describe_column(k)}",
            schema.all_types[k],
        )
        if (
            isinstance(column_type, CategoricalType)
            and entry is not None
            and any(limit is not None for limit in entry)
        ):
            raise ValueError(
                f"{schema.describe_column(k)} holds categories, so its {argument_name} must be None"
            )
        limits = (None, None) if entry is None else entry
        low, high = (
            None
            if limit is None
            else to_float64_on_host(encode_column(column_type, limit, description))
            for limit in limits
        )
        ranges.append((low, high))
    return ranges


def expand_per_column(
    argument: Any, schema: Schema, argument_name: str, is_single: Callable[[Any], bool]
) -> list[Any]:
    """Expand a dict, a pandas object, a sequence or one entry to one entry per column.

    An `argument` that satisfies `is_single` applies to every column that is not categorical.
    Columns that a labelled `argument` omits get None.
    """
    argument = _read_labelled_entries(argument, schema, argument_name, is_single)
    if isinstance(argument, Mapping):
        by_index = {schema.get_index(key): entry for key, entry in argument.items()}
        return [by_index.get(k) for k in range(schema.column_count)]
    if argument is None or is_single(argument):
        return [
            None if isinstance(column_type, CategoricalType) else argument
            for column_type in schema.all_types
        ]
    if not is_sequence(argument) or len(argument) != schema.column_count:
        raise ValueError(
            f"{argument_name} must have one entry for each of {schema.column_count} columns, "
            f"or one for all; got {argument!r}"
        )
    return list(argument)


def _read_labelled_entries(
    argument: Any, schema: Schema, argument_name: str, is_single: Callable[[Any], bool]
) -> Any:
    """Convert a series or a frame to a dict if its labels refer to columns, or else to a list."""
    table = to_table(argument)
    if table is None:
        return argument
    labels, names = get_labels(argument), schema.names or ()
    entries = [
        column.to_list() if isinstance(column, nw.Series) else column
        for column in (table.to_list() if labels is None else list_entries(argument))
    ]
    if isinstance(table, nw.DataFrame) and not any(label in names for label in labels or ()):
        index = get_index(argument)
        # A frame may have one row per column, as well as one column per column.
        if index is not None and any(label in names for label in index):
            labels, entries = tuple(index), list(zip(*entries, strict=True))
    entries = [None if not is_sequence(x) and is_missing(x) else x for x in entries]
    if labels is None or (is_single(entries) and (not names or set(names).isdisjoint(labels))):
        return entries
    if names and not has_default_labels(labels):
        return dict(zip(labels, entries, strict=True))
    positions = match_labels(labels, schema, argument_name)
    return entries if positions is None else [entries[k] for k in positions]


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def is_pair(value: Any) -> bool:
    return is_sequence(value) and len(value) == 2 and not any(map(is_sequence, value))
