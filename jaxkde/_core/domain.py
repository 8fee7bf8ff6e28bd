"""The domain of the data, and the kernel between pairs of its points."""

import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxkde._core.axes.bounded import BoundedAxis
from jaxkde._core.axes.categorical import CategoricalAxis
from jaxkde._core.axes.periodic import MAX_WRAPS, PeriodicAxis, wrap_periodic
from jaxkde._core.axes.unbounded import SplitCoordinate, UnboundedAxis
from jaxkde._core.backend import (
    AnyArray,
    device_put,
    fetch_float64,
    get_namespace,
    is_on_host,
    is_readable,
    is_traced,
    pytree,
    to_namespace,
)
from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.conversion import read_numbers
from jaxkde._core.extended_precision import subtract_pairs
from jaxkde._core.kernels import gaussian
from jaxkde._core.multivariate_kernels import MultivariateKernel
from jaxkde._core.numerics import nan_unless
from jaxkde._core.points import Points

# A bound on the relative error of a float32 `high + low` pair.
_SPLIT_RELATIVE_ERROR = 2.0**-44


@pytree
class Domain:
    """One axis per column, or no axes if every column is unbounded.

    If there are axes, the kernel is a product kernel and H is diagonal.
    """

    axes: tuple[UnboundedAxis, ...] = ()

    @classmethod
    def from_axes(cls, axes: Sequence[UnboundedAxis]) -> Self:
        return cls(() if all(type(axis) is UnboundedAxis for axis in axes) else tuple(axes))

    def get_axis(self, column: int) -> UnboundedAxis:
        return self.axes[column] if self.axes else UnboundedAxis()

    def get_columns(self, axis_type: type) -> list[int]:
        """Return the indices of the columns whose axis is an instance of `axis_type`."""
        return [k for k, axis in enumerate(self.axes) if isinstance(axis, axis_type)]

    def count_copies(self) -> int:
        """Count a row and its ghost points, with one ghost point per boundary and corner."""
        return math.prod(1 + len(axis.get_boundaries()) for axis in self.axes)

    def get_continuous_columns(self, dimension: int) -> list[int]:
        return [k for k in range(dimension) if not isinstance(self.get_axis(k), CategoricalAxis)]

    def take(self, rows: AnyArray) -> Self:
        """Select `rows` from the per-row state of each axis."""
        if self.axes and isinstance(rows, np.ndarray) and is_on_host(self):
            return device_put(
                type(self)(tuple(axis.take(rows) for axis in jax.device_get(self.axes)))
            )
        return type(self)(tuple(axis.take(rows) for axis in self.axes))

    def get_coordinates(
        self, points: Points, valid_mask: Any, is_source: bool
    ) -> list[SplitCoordinate]:
        """Prepare one coordinate array per column, with zeros where `valid_mask` is false.

        `points` must have the same origin as the dataset.
        """
        high = jnp.where(valid_mask, points.high, 0)
        low = jnp.zeros_like(high) if points.low is None else jnp.where(valid_mask, points.low, 0)
        return [
            self.get_axis(k).prepare_coordinates(SplitCoordinate(high[k], low[k]), is_source)
            for k in range(len(high))
        ]

    def wrap_positions(
        self, rows: AnyArray, origin: AnyArray, use_output_range: bool = False
    ) -> AnyArray:
        """Wrap the periodic columns of the (m, d) `rows` into the axis's [`lower`, `upper`).

        With `use_output_range`, wrap into the user's range [`start`, `end`] instead.
        """
        if not self.get_columns(PeriodicAxis):
            return rows
        xp = np if isinstance(rows, np.ndarray) and is_readable(self, origin) else jnp
        origin = fetch_float64(origin)
        columns = list(xp.asarray(rows).T)
        for k, axis in enumerate(self.axes):
            if isinstance(axis, PeriodicAxis):
                start = origin[k] + (axis.start if use_output_range else axis.lower).to_float()
                period = axis.period.to_float()
                wrapped = wrap_periodic(columns[k], start, period)
                # The range is closed, so a value at `end` must not wrap to `start`.
                if use_output_range:
                    tolerance = 1e-6 * period
                    is_inside = (columns[k] >= start - tolerance) & (
                        columns[k] <= start + period + tolerance
                    )
                    wrapped = xp.where(is_inside, columns[k], wrapped)
                columns[k] = wrapped
        return xp.stack(columns).T

    def project_to_domain(
        self, positions: AnyArray, origin: AnyArray, wrap_periods: bool = True
    ) -> AnyArray:
        """Wrap (..., d) `positions` into the user's ranges, and clip rounding errors to bounds."""
        if not self.axes:
            return positions
        xp = np if isinstance(positions, np.ndarray) and is_readable(self, origin) else jnp
        origin = fetch_float64(origin)
        columns = list(xp.moveaxis(positions, -1, 0))
        for k, axis in enumerate(self.axes):
            low, high = (
                None if end is None else origin[k] + end.to_float() for end in axis.get_limits()
            )
            if wrap_periods and isinstance(axis, PeriodicAxis):
                columns[k] = wrap_periodic(columns[k], low, axis.period.to_float())
            columns[k] = columns[k] if low is high is None else xp.clip(columns[k], low, high)
        return xp.stack(columns, axis=-1)

    def validate_bandwidth(
        self, bandwidth: Bandwidth, kernel: MultivariateKernel, max_multiple: AnyArray = 1.0
    ) -> Bandwidth:
        """Check `bandwidth` times `max_multiple` against the axes. Raise, or give NaN if traced."""
        if not self.axes:
            return bandwidth
        bandwidth = bandwidth.to_diagonal(
            "bounds, periods and categories need a diagonal H; pass one number per column, or "
            'select with structure="diagonal"'
        )
        max_widths = self.get_max_widths(kernel)
        if isinstance(max_widths, np.ndarray) and np.isinf(max_widths).all():
            return bandwidth
        max_widths = max_widths / max_multiple
        is_valid = (read_numbers(bandwidth.factor, "the bandwidth") <= 1.0001 * max_widths).all()
        if is_traced(is_valid):
            return Bandwidth(nan_unless(is_valid, bandwidth.factor))
        if not is_valid:
            raise ValueError(
                f"a non-Gaussian kernel may wrap at most {MAX_WRAPS} periods to each side, so the "
                f'bandwidth must not exceed {max_widths}; use a smaller one, or kernel="gaussian"'
            )
        return bandwidth

    def get_max_widths(self, kernel: MultivariateKernel) -> AnyArray:
        """Return the largest supported width per column, shape (d,); infinite if unlimited."""
        limits = [
            MAX_WRAPS * axis.period.to_float() / column_kernel.cutoff_radius
            if isinstance(axis := self.get_axis(k), PeriodicAxis) and column_kernel != gaussian
            else np.inf
            for k, column_kernel in enumerate(kernel.column_kernels)
        ]
        return get_namespace(*limits).array(limits)

    def log_volume(self, bandwidth: Bandwidth) -> AnyArray:
        """Compute log |H| over the continuous columns."""
        if not self.get_columns(CategoricalAxis):
            return bandwidth.log_volume()
        widths = read_numbers(bandwidth.factor, "the bandwidth")
        return (
            get_namespace(widths)
            .log(widths[np.array(self.get_continuous_columns(len(widths)), int)])
            .sum()
        )

    def is_out_of_bounds(self, points: Points, origin: AnyArray) -> AnyArray:
        """Flag points outside the bounds by more than rounding error; shape (bounded, size).

        `origin` is the dataset's origin, from which the bounds are measured.
        """
        xp = np if is_on_host(self, points, origin) else jnp
        points_origin, high, low, origin, axes = to_namespace(
            xp, (points.origin, points.high, points.low, origin, self.axes)
        )
        relative_error = xp.finfo(high.dtype).eps * 2 if low is None else _SPLIT_RELATIVE_ERROR
        masks = []
        for k in self.get_columns(BoundedAxis):
            outside = False
            for position, inward in axes[k].get_boundaries():
                shift = xp.asarray(origin[k], float) - points_origin[k]
                # Near a bound this difference is exact, and far from it only its sign matters.
                bound_high = (shift + position.high).astype(high.dtype)
                bound_low = ((shift - bound_high) + position.high + position.low).astype(high.dtype)
                distance = subtract_pairs(
                    (high[k], 0 if low is None else low[k]), (bound_high, bound_low)
                )
                tolerance = relative_error * abs(
                    points_origin[k] + bound_high
                ) + _SPLIT_RELATIVE_ERROR * abs(origin[k])
                outside |= distance < -tolerance if inward > 0 else distance > tolerance
            masks.append(outside)
        return xp.stack(masks)
