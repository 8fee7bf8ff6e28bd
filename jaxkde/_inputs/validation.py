"""Validate rows and weights, and build a `WeightedDataset` from them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._core.backend import (
    AnyArray,
    get_float_dtype,
    get_namespace,
    is_on_host,
    is_traced,
    pad_last_axis,
    to_device,
)
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.numerics import (
    log_sum_exp,
    nan_unless,
    safe_log,
    stop_gradient,
)
from jaxkde._core.points import compute_column_extremes, make_points
from jaxkde._inputs.schema import Schema


def make_dataset(
    rows: AnyArray,
    weights: AnyArray | None,
    schema: Schema,
    nan_policy: Any,
    responses: AnyArray | None = None,
) -> WeightedDataset:
    """Validate (n, d) rows and (n,) weights, and build a dataset.

    `responses` of shape (n,) or (n, k) are validated like further columns. Invalid values raise,
    or make the weights NaN when traced.
    """
    if nan_policy not in ("raise", "omit"):
        raise ValueError(f'nan_policy must be "raise" or "omit"; got {nan_policy!r}')
    arrays = [rows] if responses is None else [rows, responses.reshape(len(rows), -1)]
    # Unweighted input that is all in range skips the per-column error counts.
    if get_namespace(*arrays) is np and weights is None:
        extremes, *response_extremes = (compute_column_extremes(array) for array in arrays)
        if is_representable(np.concatenate([extremes, *response_extremes], axis=1)).all():
            return WeightedDataset(make_points(rows, extremes), None)
    points, is_on_device = make_points(rows), not is_traced(arrays) and not is_on_host(arrays)
    if is_on_device and weights is None and jax.device_get(_are_all_representable(arrays)):
        return WeightedDataset(points, None)
    inspect_rows = (
        _inspect_rows_on_device
        if is_on_device and not isinstance(weights, np.ndarray)
        else _inspect_rows
    )
    with np.errstate(invalid="ignore"):
        log_weights, error_counts = inspect_rows(arrays, weights, nan_policy == "omit", points.size)
    if not is_traced(error_counts):
        _raise_first_error(jax.device_get(error_counts), schema)
    zero_weights = _make_zero_weights(arrays, weights, log_weights) if is_traced(weights) else None
    return WeightedDataset(points, to_device(log_weights), zero_weights)


def is_representable(values: AnyArray) -> AnyArray:
    """Test elementwise that values are finite, and that their differences cannot overflow."""
    return abs(values) <= float(np.finfo(get_float_dtype()).max) / 2


@jax.jit
def _are_all_representable(arrays: list[Array]) -> Array:
    return jnp.stack([is_representable(array).all() for array in arrays]).all()


def _make_zero_weights(arrays: list[AnyArray], weights: AnyArray, log_weights: Array) -> Array:
    """Compute `WeightedDataset.zero_weights`, from raw `weights` and normalized `log_weights`."""
    zero_mask = weights == 0
    for array in arrays:
        zero_mask &= is_representable(array).all(axis=1)
    # 1 / Σ w, in a form that cannot overflow.
    max_weight = jnp.where(log_weights[: len(weights)] == -jnp.inf, 0, weights).max()
    inverse_total = stop_gradient(jnp.exp(log_weights.max()) / max_weight)
    normalized = jnp.where(zero_mask, weights * inverse_total, 1)
    return to_device(pad_last_axis(normalized, len(log_weights), 1))


def _inspect_rows(
    arrays: list[AnyArray], weights: AnyArray | None, omit_missing: bool, padded_size: int
) -> tuple[AnyArray, dict[str, AnyArray]]:
    """Return the normalized, padded log weights and the count of each kind of invalid value."""
    rows = arrays[0] if len(arrays) == 1 else get_namespace(*arrays).concatenate(arrays, axis=1)
    if weights is None:
        weights = get_namespace(rows).ones(len(rows))
    xp = get_namespace(rows, weights)
    # Host weights stay in float64 until after the logarithm, since they may overflow float32.
    weights_xp = get_namespace(weights)
    if weights_xp is np:
        weights = weights.astype(np.float64, copy=False)
    missing_weight = weights_xp.isnan(weights)
    valid_mask = (weights > 0) & (weights < np.inf)
    log_weights = safe_log(weights_xp.where(valid_mask, weights, 0))

    rows_xp = get_namespace(rows)
    missing = rows_xp.isnan(rows)
    if omit_missing:
        valid_mask = valid_mask & ~missing.any(axis=1)
    error_counts = {
        "missing": (missing & valid_mask[:, None]).sum(axis=0),
        "infinite": (rows_xp.isinf(rows) & valid_mask[:, None]).sum(axis=0),
        "too large": (~is_representable(rows) & valid_mask[:, None]).sum(axis=0),
        "negative": (weights < 0).sum(),
        "not finite": weights_xp.isinf(weights).sum()
        + (0 if omit_missing else missing_weight.sum()),
        "no valid rows": ~valid_mask.any(),
    }
    if weights_xp is np and (log_weights > -np.inf).any():
        log_weights = log_weights - log_weights.max()
    log_weights = xp.where(valid_mask, log_weights, -np.inf)
    log_weights = log_weights - log_sum_exp(log_weights)
    if is_traced(error_counts):
        # The "too large" values include the missing and infinite ones, whose counts go unused.
        errors = ("too large", "negative", "not finite", "no valid rows")
        log_weights = nan_unless(sum(jnp.sum(error_counts[e]) for e in errors) == 0, log_weights)
    return pad_last_axis(log_weights, padded_size, -np.inf), error_counts


_inspect_rows_on_device = jax.jit(_inspect_rows, static_argnums=(2, 3))


def _raise_first_error(error_counts: dict[str, np.ndarray], schema: Schema) -> None:
    """Raise `ValueError` for the first nonzero entry of `error_counts`, if there is one."""
    messages = {
        "missing": ("NaN or missing", 'drop those rows or pass nan_policy="omit"'),
        "infinite": ("infinite", "drop those rows"),
        "too large": (f"too large for {get_float_dtype()}", "rescale it or set jax_enable_x64"),
    }

    def describe_column(index: int) -> str:
        if index < schema.column_count:
            return schema.describe_column(index)
        has_one_response = len(error_counts["missing"]) == schema.column_count + 1
        return "y" if has_one_response else f"column {index - schema.column_count} of y"

    for error, (problem, remedy) in messages.items():
        if error_counts[error].any():
            counts = [
                f"{count} value{'s' if count > 1 else ''} in {describe_column(k)}"
                for k, count in enumerate(error_counts[error])
                if count
            ]
            verb = "is" if error_counts[error].sum() == 1 else "are"
            raise ValueError(f"{' and '.join(counts)} {verb} {problem}; {remedy}")
    if error_counts["negative"]:
        raise ValueError(f"weights must not be negative; got {error_counts['negative']} below 0")
    if error_counts["not finite"]:
        raise ValueError(
            f"weights must be finite; {error_counts['not finite']} are NaN or infinite"
        )
    if error_counts["no valid rows"]:
        raise ValueError("no rows are left: all weights are zero, or all rows have missing values")
