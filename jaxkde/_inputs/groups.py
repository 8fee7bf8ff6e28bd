"""Convert group labels of any type to group indices."""

from typing import Any

import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np
from jax import Array

from jaxkde._core.backend import AnyArray, get_float_dtype, get_namespace, is_traced
from jaxkde._core.containers import is_missing, to_table
from jaxkde._core.conversion import to_array
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.groups import label_runs
from jaxkde._core.numerics import require_valid
from jaxkde._inputs.labels import require_equal_indexes


def read_groups(
    groups: Any, data: Any, row_count: int, weights: AnyArray | None, nan_policy: Any
) -> tuple[AnyArray, AnyArray | None]:
    """Number the groups from 0 in the order of their labels, and apply `nan_policy`.

    Returns:
        The group indices, of shape (row_count,), and `weights` with zero for an omitted row.
    """
    if isinstance(groups, str):
        raise ValueError(f"groups must hold one label per row; got {groups!r}, so pass that column")
    table = to_table(groups)
    if isinstance(table, nw.DataFrame) and len(table.columns) == 1:
        table = next(table.iter_columns())
    labels = table if isinstance(table, nw.Series) else to_array(groups, "groups")
    if labels.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(
            f"the lengths differ: the data have {row_count} rows, but groups has shape "
            f"{labels.shape}; pass one label per row"
        )
    require_equal_indexes({"the data": data, "groups": groups})
    if isinstance(labels, Array):
        indices, missing_mask = _factorize_on_device(labels.reshape(row_count))
    else:
        indices, missing_mask = _factorize_on_host(labels)
    if missing_mask is not None and (is_traced(missing_mask) or missing_mask.any()):
        weights = _exclude_unlabelled_rows(missing_mask, weights, nan_policy)
    return indices, weights


def require_two_groups(dataset: WeightedDataset) -> None:
    """Raise `ValueError` if all concrete rows with a nonzero weight have the same label."""
    if not dataset.has_groups or is_traced(dataset):
        return
    with jax.core.eval_context():
        groups, valid_mask = dataset.get_groups(), dataset.get_log_weights() != -np.inf
        is_single = jax.device_get(((groups == groups[valid_mask.argmax()]) | ~valid_mask).all())
    if is_single:
        raise ValueError(
            "groups has one distinct label, so no row has an independent one to be compared with; "
            "pass at least two labels, such as blocks of a chain, or omit groups"
        )


@jax.jit
def _factorize_on_device(labels: Array) -> tuple[Array, Array | None]:
    order = jnp.argsort(labels)
    ranks = label_runs(labels[order][1:] != labels[order][:-1])
    missing_mask = jnp.isnan(labels) if jnp.issubdtype(labels.dtype, jnp.inexact) else None
    return jnp.zeros_like(ranks).at[order].set(ranks), missing_mask


def _factorize_on_host(labels: nw.Series | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the group indices, with 0 for a missing label, and the mask of the missing labels."""
    if isinstance(labels, nw.Series):
        # With nulls, `to_numpy` would round integer labels to floats.
        missing_mask = np.array(labels.is_null().to_numpy(), bool)
        values = labels.drop_nulls().to_numpy()
    else:
        missing_mask, values = np.zeros(len(labels), bool), labels.reshape(-1)
    is_object = values.dtype == object
    is_nan = np.fromiter(map(is_missing, values), bool) if is_object else values != values
    missing_mask[~missing_mask], values = is_nan, values[~is_nan]
    indices = np.zeros(len(labels), np.int32)
    if is_object:  # Labels of mixed types have no order of their own.
        codes = {label: k for k, label in enumerate(sorted(set(values), key=repr))}
        indices[~missing_mask] = [codes[label] for label in values]
    else:
        indices[~missing_mask] = np.unique(values, return_inverse=True)[1]
    return indices, missing_mask


def _exclude_unlabelled_rows(
    missing_mask: AnyArray, weights: AnyArray | None, nan_policy: Any
) -> AnyArray:
    if weights is None:
        weights = get_namespace(missing_mask).ones(len(missing_mask), get_float_dtype())
    remaining_weights = get_namespace(missing_mask, weights).where(missing_mask, 0, weights)
    if nan_policy == "omit":
        return remaining_weights
    return require_valid(
        ~(missing_mask & (weights != 0)).any(),
        remaining_weights,
        'groups has NaN or missing labels; drop those rows or pass nan_policy="omit"',
    )
