"""Split the data of a plot into groups by `hue`."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from jaxkde._core.containers import to_table
from jaxkde._estimators.model import Model
from jaxkde._inputs.dataframes import decode_column, read_data
from jaxkde._inputs.labels import require_equal_indexes
from jaxkde._inputs.schema import Schema
from jaxkde.plot._axes import get_weighted_rows, reject_kde_options, unwrap_selection
from jaxkde.plot._legends import require_level_count
from jaxkde.plot._sources import DensitySource, read_source


class HueLevels(NamedTuple):
    """The groups of a plot. Without `hue` there is one group, and `labels` is None."""

    pooled: DensitySource
    sources: list[DensitySource]
    # Each group's fraction of the total weight.
    fractions: list[float]
    labels: list[Hashable] | None = None
    title: Hashable | None = None

    def get_weighted_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of all groups, and their weights within the total."""
        parts = [get_weighted_rows(source.estimator) for source in self.sources]
        weights = [part[1] * fraction for part, fraction in zip(parts, self.fractions, strict=True)]
        return np.concatenate([part[0] for part in parts]), np.concatenate(weights)


def read_hue_levels(data: Any, hue: Any, options: dict[str, Any], adjust: Any) -> HueLevels:
    """Read a model or data, as `read_source` does, with one source per label of `hue`."""
    if hue is None:
        source = read_source(data, options, adjust)
        return HueLevels(source, [source], [1.0])
    if isinstance(unwrap_selection(data), Model):
        reject_kde_options({"hue": hue}, "pass the data in place of the model")
    data, hue, title = _split_hue_column(data, hue)
    pooled = read_source(data, options, adjust)
    weights = np.exp(np.asarray(pooled.estimator.dataset.get_log_weights(), np.float64))
    weights = weights[: pooled.estimator.row_count]
    require_equal_indexes({"the data": data, "weights": options.get("weights"), "hue": hue})
    codes, schema = _encode_labels(hue, len(weights))
    if options.get("nan_policy") != "omit" and weights[np.isnan(codes)].any():
        raise ValueError('hue has NaN or missing labels; drop those rows or pass nan_policy="omit"')
    weights = np.where(np.isnan(codes), 0, weights)
    unique_codes = np.unique(codes[weights > 0])
    if not len(unique_codes):
        raise ValueError("no rows are left: every label of hue is missing")
    require_level_count(len(unique_codes))
    sources, fractions = [], []
    for code in unique_codes:
        # Reading the data again fits the boundary correction and the branch cut to this group.
        group_weights = np.where(codes == code, weights, 0)
        source = read_source(data, options | {"weights": group_weights}, adjust)
        sources.append(_drop_other_rows(source))
        fractions.append(group_weights.sum() / weights.sum())
    labels = [
        int(label) if isinstance(label, float) and label.is_integer() else label
        for label in decode_column(unique_codes, schema, 0)
    ]
    return HueLevels(pooled, sources, fractions, labels, title)


def _split_hue_column(data: Any, hue: Any) -> tuple[Any, Any, Hashable | None]:
    """Return the data without a column that `hue` names, the labels, and their name."""
    table = to_table(data)
    names = table.columns if isinstance(table, nw.DataFrame) else []
    names = list(data) if isinstance(data, Mapping) else names
    is_scalar = np.isscalar(hue)
    if (is_scalar or isinstance(hue, tuple)) and hue in names:
        if isinstance(data, Mapping):
            return {name: data[name] for name in names if name != hue}, data[hue], hue
        return table.drop([hue]), table.get_column(hue), hue
    if is_scalar:
        raise ValueError(
            f"hue must be one label per row, or one of the column names {names}; got {hue!r}"
        )
    return data, hue, getattr(hue, "name", None) or None


def _encode_labels(hue: Any, row_count: int) -> tuple[np.ndarray, Schema]:
    """Encode `hue` as (n,) numbers that sort in the order of the labels, with NaN if missing."""
    codes, schema = read_data({"hue": hue}, "hue")
    if len(codes) != row_count:
        raise ValueError(
            f"the lengths differ: the data have {row_count} rows, but hue has {len(codes)}; "
            "pass one label per row"
        )
    return np.asarray(codes, np.float64)[:, 0], schema


def _drop_other_rows(source: DensitySource) -> DensitySource:
    estimator = source.estimator.subsample(source.estimator.dataset.get_valid_indices())
    return dataclasses.replace(source, estimator=estimator)
