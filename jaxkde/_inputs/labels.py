"""Match labelled input to the data: columns by name, and rows by pandas index."""

from collections.abc import Hashable, Mapping
from typing import Any

import narwhals.stable.v2 as nw

from jaxkde._core.containers import get_index, get_labels, has_default_labels, to_table
from jaxkde._inputs.schema import Schema


def match_labels(
    labels: tuple[Hashable, ...] | None, schema: Schema, argument_name: str
) -> list[int] | None:
    """Return the position in `labels` of each data column, or None to read by position.

    Input is read by position only if it is unlabelled, or if the data have no column names.
    """
    if labels is None:
        return None
    names = schema.names or tuple(range(schema.column_count))
    missing_names = [name for name in names if name not in labels]
    if not schema.names and set(labels) != set(names):
        return None
    if has_default_labels(labels) and set(labels).isdisjoint(names):
        return None
    if missing_names:
        raise ValueError(
            f"{argument_name} lacks the columns {missing_names}; it has {list(labels[:20])}"
        )
    if repeated_names := [name for name in names if labels.count(name) > 1]:
        raise ValueError(f"{argument_name} has more than one entry for {repeated_names}")
    return [labels.index(name) for name in names]


def list_entries(values: Any) -> list[Any]:
    """List the entries of a labelled container, in the order of `get_labels`."""
    if isinstance(values, Mapping):
        return list(values.values())
    table = to_table(values)
    return list(table.iter_columns() if isinstance(table, nw.DataFrame) else values)


def select_by_label(values: Any, schema: Schema, argument_name: str) -> list[Any]:
    """Return the entry of a labelled container for each data column, and drop other entries."""
    if isinstance(values, Mapping):
        require_equal_indexes({f"{key!r} of {argument_name}": values[key] for key in values})
        names = schema.names or tuple(range(schema.column_count))
        if missing_names := [name for name in names if name not in values]:
            raise ValueError(
                f"{argument_name} lacks the columns {missing_names}; it has {list(values)}"
            )
        return [values[name] for name in names]
    labels, entries = get_labels(values), list_entries(values)
    # A series with the default index is more likely a column than a row of a wider frame.
    if isinstance(to_table(values), nw.Series) and has_default_labels(labels or ()):
        labels = labels if len(entries) == schema.column_count else None
    positions = match_labels(labels, schema, argument_name)
    return entries if positions is None else [entries[k] for k in positions]


def sort_records(values: Any, schema: Schema, argument_name: str) -> Any:
    """Put the fields of a named tuple, or of each labelled row of a list, in column order.

    Any other container is returned unchanged.
    """
    if not schema.names or schema.is_flat or not isinstance(values, list | tuple) or not values:
        return values
    if set(schema.names) <= set(getattr(values, "_fields", ())):
        return [getattr(values, name) for name in schema.names]  # type: ignore[call-overload]
    if hasattr(values[0], "_fields"):
        return [sort_records(row, schema, argument_name) for row in values]
    if get_labels(values[0]) and all(map(get_labels, values)):
        return [select_by_label(row, schema, argument_name) for row in values]
    return values


def require_equal_indexes(containers: Mapping[str, Any]) -> None:
    """Raise if any two of `containers`, keyed by description, have different pandas indexes.

    A dict of columns has the index of its pandas columns.
    """
    indexes = [
        (description, index)
        for description, container in containers.items()
        for column in (container.values() if isinstance(container, Mapping) else [container])
        if (index := get_index(column)) is not None
    ]
    for description, index in indexes[1:]:
        if not index.equals(indexes[0][1]):
            raise ValueError(
                f"{indexes[0][0]} and {description} have different pandas indexes; "
                "align them, or pass .to_numpy() to match by position"
            )
