"""Read a `bandwidth` argument and match it to the data columns."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np
from jax import Array

from jaxkde._core.backend import (
    AnyArray,
    get_namespace,
    is_traced,
    to_device,
)
from jaxkde._core.bandwidth import Bandwidth, permute_columns, validate_factor
from jaxkde._core.containers import get_labels, to_table
from jaxkde._core.conversion import read_numbers
from jaxkde._core.discrete_kernels import CategoricalKernel, OrdinalKernel
from jaxkde._core.multivariate_kernels import MultivariateKernel, ProductKernel
from jaxkde._inputs.arrays import read_per_column
from jaxkde._inputs.column_types import CategoricalType
from jaxkde._inputs.labels import match_labels
from jaxkde._inputs.schema import Schema
from jaxkde._inputs.times import convert_durations_to_seconds


def read_bandwidth(bandwidth: Any, schema: Schema, kernel: MultivariateKernel) -> Bandwidth:
    """Convert a number, one number per column, or a `Bandwidth` to one that matches `schema`."""
    if isinstance(bandwidth, str):
        raise ValueError(
            f"bandwidth cannot be a selector name here; use select_bandwidth(model, {bandwidth!r})"
        )
    if isinstance(bandwidth, Bandwidth):
        bandwidth = _match_columns(bandwidth, schema)
    else:
        widths = read_per_column(bandwidth, "the bandwidth", schema)
        if widths.ndim > 1:
            raise ValueError(
                "a bare matrix is ambiguous as a bandwidth; pass Bandwidth.from_scale(H) for the "
                "H in K(H⁻¹x), or Bandwidth.from_covariance(S) for S = H Hᵀ as in SciPy and R's ks"
            )
        widths = _broadcast_to_columns(widths, schema) if widths.ndim == 0 else widths
        if len(widths) != schema.column_count:
            raise _make_size_error(len(widths), schema)
        bandwidth = Bandwidth(_validate_widths(widths, schema))
    if bandwidth.factor.shape == (1,) != (schema.column_count,):
        widths = jnp.broadcast_to(bandwidth.factor, (schema.column_count,))
        bandwidth = dataclasses.replace(bandwidth, factor=widths)
    if len(bandwidth.factor) != schema.column_count:
        raise _make_size_error(len(bandwidth.factor), schema)
    if _get_full_smoothings(schema) is not None and bandwidth.is_diagonal:
        bandwidth = Bandwidth(_validate_widths(read_numbers(bandwidth.factor, ""), schema))
    if (
        isinstance(kernel, ProductKernel)
        and schema.column_count > 1
        and not bandwidth.rotation_known
        and not kernel.is_implied
    ):
        raise ValueError(
            "a covariance does not fix the axes of a product kernel; pass one width per "
            "column, or Bandwidth.from_scale(H)"
        )
    return bandwidth


def read_bandwidth_factors(bandwidths: Any, schema: Schema, kernel: MultivariateKernel) -> Array:
    """Convert k bandwidths to stacked factors of shape (k, d), or (k, d, d) if any is full."""
    if isinstance(bandwidths, Bandwidth):
        if bandwidths.factor.ndim == 1:
            raise ValueError("bandwidths is a single Bandwidth; pass a list of them")
        bandwidths = [dataclasses.replace(bandwidths, factor=entry) for entry in bandwidths.factor]
    if isinstance(bandwidths, list | tuple) and any(
        isinstance(entry, Bandwidth) or get_labels(entry) for entry in bandwidths
    ):
        parsed = [read_bandwidth(entry, schema, kernel) for entry in bandwidths]
        is_diagonal = all(entry.is_diagonal for entry in parsed)
        return jnp.stack([entry.factor if is_diagonal else entry.scale for entry in parsed])
    if isinstance(to_table(bandwidths), nw.Series):
        # The index of a series labels the k bandwidths, and not the columns.
        widths = read_numbers(convert_durations_to_seconds(bandwidths), "the bandwidths")
    else:
        widths = read_per_column(bandwidths, "the bandwidths", schema)
    if widths.size == 0 or widths.shape[1:] not in ((), (schema.column_count,)) or widths.ndim == 0:
        raise ValueError(
            f"the bandwidths must have shape (k,) or (k, {schema.column_count}), or be a list of "
            f"Bandwidth.from_scale(H) or Bandwidth.from_covariance(S); got shape {widths.shape}"
        )
    widths = _broadcast_to_columns(widths, schema) if widths.ndim == 1 else widths
    if is_traced(widths):
        return jax.vmap(lambda row: _validate_widths(row, schema))(widths)
    return _validate_widths(widths, schema)


def _match_columns(bandwidth: Bandwidth, schema: Schema) -> Bandwidth:
    """Put the columns of a labelled `bandwidth` in the order of `schema`, and drop its names."""
    positions = match_labels(bandwidth.names, schema, "the bandwidth")
    bandwidth = dataclasses.replace(bandwidth, names=None)
    if positions is None or positions == list(range(len(bandwidth.factor))):
        return bandwidth
    if len(positions) != len(bandwidth.factor):
        raise _make_size_error(len(bandwidth.factor), schema)
    return permute_columns(bandwidth, positions)


def _get_full_smoothings(schema: Schema) -> np.ndarray | None:
    """Return each column's uniform smoothing (NaN if continuous), or None without categories."""
    smoothings = np.full(schema.column_count, np.nan)
    for k, column_type in enumerate(schema.types):
        if isinstance(column_type, CategoricalType):
            kernel_type = OrdinalKernel if column_type.ordered else CategoricalKernel
            smoothings[k] = kernel_type(np.zeros(()), len(column_type.labels)).max_smoothing  # type: ignore[arg-type]
    return None if np.isnan(smoothings).all() else smoothings


def _broadcast_to_columns(widths: AnyArray, schema: Schema) -> AnyArray:
    """Broadcast widths from (...) to (..., d), capped at full smoothing in categorical columns."""
    xp, full_smoothings = get_namespace(widths), _get_full_smoothings(schema)
    widths = xp.broadcast_to(widths[..., None], (*widths.shape, schema.column_count))
    return (
        widths
        if full_smoothings is None
        else xp.minimum(widths, np.nan_to_num(full_smoothings, nan=np.inf))
    )


def _validate_widths(widths: AnyArray, schema: Schema) -> Array:
    """Check the range of (..., d) widths. Invalid ones raise, or become NaN when traced."""
    xp, full_smoothings = get_namespace(widths), _get_full_smoothings(schema)
    if full_smoothings is None:
        return validate_factor(widths, (widths > 0).all(), "the bandwidth must be positive")
    is_continuous = np.isnan(full_smoothings)
    valid = xp.where(is_continuous, widths > 0, (widths >= 0) & (widths <= 1)).all()
    message = "the bandwidth must be from 0 to 1 for categorical columns, and else positive"
    # A smoothing of 0 is valid, so `validate_factor` sees 1 in the categorical columns.
    validated = validate_factor(xp.where(is_continuous, widths, 1), valid, message)
    return to_device(widths) if xp is np else xp.where(is_continuous, validated, validated * widths)


def _make_size_error(size: int, schema: Schema) -> ValueError:
    return ValueError(
        f"the lengths differ: the bandwidth is for {size} columns, "
        f"but the data have {schema.column_count}"
    )
