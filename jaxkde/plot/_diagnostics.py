"""Plots that diagnose bandwidth selection."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter, MaxNLocator

from jaxkde import theory
from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.conversion import read_numbers
from jaxkde._core.multivariate_kernels import KernelLike
from jaxkde._core.type_aliases import Data, Numbers
from jaxkde._estimators.model import Model
from jaxkde._estimators.wrapping import get_estimator
from jaxkde._factories.selection import scan_bandwidth, select_bandwidth
from jaxkde._selection.result import Selection
from jaxkde.criteria._registry import Criterion
from jaxkde.plot._axes import (
    LITERAL_TEXT,
    get_axes,
    pop_kde_options,
    reject_kde_options,
    to_density,
    unwrap_selection,
)
from jaxkde.theory._inputs import Density

# The default bandwidths, as multiples of the optimum.
_MULTIPLES = np.geomspace(1 / 4, 4, 41)


def criterion(
    model: Model | Selection | Data,
    bandwidths: Numbers | None = None,
    criterion: str | Criterion | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Plot a criterion against the bandwidth, with a marker at the `select_bandwidth` optimum.

    Args:
        model: A `KDE`, a `Regression`, a `Selection`, or data.
        bandwidths: Widths h of shape (k,), each meaning H = h·I. The default is multiples of the
            selected H from 1/4 to 4.
        criterion: A name or a function, as for `scan_bandwidth`.
        ax: The axes to draw on. The default is the current axes.
        **style: With data, the arguments of `kde`. All others are passed to matplotlib's `plot`.

    Returns:
        The axes.

    Example:
        >>> import jaxkde as jk
        >>> jk.plot.criterion(jk.kde([0, 1, 2, 3, 50]), criterion="mlcv").get_ylabel()
        'mlcv'
    """
    model = unwrap_selection(model)
    options = pop_kde_options(style)
    if isinstance(model, Model):
        reject_kde_options(options)
    else:
        model = to_density(model, options)
    estimator = get_estimator(model)
    is_relative = bandwidths is None and estimator.schema.column_count > 1
    optimal_bandwidth = select_bandwidth(
        model, criterion, structure=None if bandwidths is None else "scalar"
    ).bandwidth
    factor = np.asarray(optimal_bandwidth.factor, np.float64)
    optimum = 1.0 if is_relative else factor[0]
    if bandwidths is None:
        # Only continuous widths are scaled, unless all columns are categorical.
        is_scaled = estimator.continuous_mask | (not estimator.continuous_columns)
        max_widths = np.asarray(
            estimator.domain.get_max_widths(estimator.kernel)
            if estimator.continuous_columns
            else 1.0
        )
        multiples = _MULTIPLES[(max_widths / np.asarray(optimal_bandwidth.h)).min() >= _MULTIPLES]
        positions = optimum * np.append(multiples, 1)
        scanned_bandwidths: Any = [
            Bandwidth(np.where(is_scaled, k, 1) * factor) for k in (*multiples, 1)
        ]
    else:
        positions = scanned_bandwidths = np.append(_read_widths(bandwidths), optimum)
    # The last entry is the optimum.
    values = np.asarray(scan_bandwidth(model, scanned_bandwidths, criterion))

    ax = get_axes(ax)
    (line,) = ax.plot(positions[:-1], values[:-1], **style)
    ax.plot(positions[-1], values[-1], "o", color=line.get_color())
    _set_log_x_axis(ax).set_xlabel("multiple of the selected H" if is_relative else "bandwidth h")
    default_name = "lscv" if hasattr(model, "predict") else "mlcv"
    ax.set_ylabel(str(getattr(criterion, "__name__", criterion or default_name)), **LITERAL_TEXT)
    return ax


def history(selection: Selection, ax: Axes | None = None, **style: Any) -> Axes:
    """Plot the criterion at each optimiser step of a selection.

    Args:
        selection: One result of `select_bandwidth` with a criterion, not a closed-form selector.
        ax: The axes to draw on. The default is the current axes.
        **style: Passed to matplotlib's `plot`.

    Returns:
        The axes.

    Example:
        >>> import jaxkde as jk
        >>> jk.plot.history(jk.select_bandwidth(jk.kde([0, 1, 2, 3, 50]))).get_xlabel()
        'step'
    """
    if not isinstance(selection, Selection) or selection.history.ndim != 1:
        raise TypeError("selection must be one unbatched result of select_bandwidth()")
    if not selection.history.size:
        raise ValueError(
            'a closed-form selector takes no steps; select by a criterion, such as "mlcv"'
        )
    ax, values = get_axes(ax), np.asarray(selection.history)[: int(selection.steps)]
    ax.plot(np.arange(1, len(values) + 1), values, **({"marker": "."} | style))  # type: ignore[arg-type]
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="step", ylabel="criterion")
    return ax


def tradeoff(
    n: int,
    density: Density,
    bandwidths: Numbers | None = None,
    ax: Axes | None = None,
    *,
    kernel: KernelLike = "gaussian",
) -> Axes:
    """Plot MISE = ∫ bias² + ∫ variance and its two terms against h, with a marker at the optimum.

    Args:
        n: The sample size.
        density: The true univariate density, as for `theory.mise`.
        bandwidths: Widths h of shape (k,). The default is multiples of the optimum from 1/4 to 4.
        ax: The axes to draw on. The default is the current axes.
        kernel: A kernel or its name, as for `kde`.

    Returns:
        The axes.

    Example:
        >>> import jaxkde as jk
        >>> ax = jk.plot.tradeoff(100, jk.theory.marron_wand(6))
    """
    optimal_bandwidth = float(theory.optimal_bandwidth(n, density, exact=True, kernel=kernel))
    widths = np.append(
        optimal_bandwidth * _MULTIPLES if bandwidths is None else _read_widths(bandwidths),
        optimal_bandwidth,
    )
    # The bias is independent of n and the variance scales as 1 / n, so the MISE at a huge n and
    # at n = 1 separates the two.
    sample_sizes = np.array([[1e20], [1]])
    squared_bias, single_sample_mise = np.asarray(
        theory.mise(widths[None], sample_sizes, density, kernel=kernel), np.float64
    )
    variance = (single_sample_mise - squared_bias) / n

    ax = get_axes(ax)
    ax.plot(widths[:-1], squared_bias[:-1], "--", label="∫ bias²")
    ax.plot(widths[:-1], variance[:-1], ":", label="∫ variance")
    (line,) = ax.plot(widths[:-1], (squared_bias + variance)[:-1], label="MISE")
    ax.plot(
        optimal_bandwidth, min_mise := (squared_bias + variance)[-1], "o", color=line.get_color()
    )
    _set_log_x_axis(ax).set(xlabel="bandwidth h", ylabel="integrated error", ylim=(0, 4 * min_mise))
    ax.legend()
    return ax


def _read_widths(bandwidths: Numbers) -> np.ndarray:
    widths = np.asarray(read_numbers(bandwidths, "the bandwidths"))
    if widths.ndim != 1:
        raise ValueError(f"bandwidths must have shape (k,); got {widths.shape}")
    return np.sort(widths)


def _set_log_x_axis(ax: Axes) -> Axes:
    ax.set_xscale("log", subs=[2, 5])
    ax.xaxis.set_major_formatter("{x:g}")
    low, high = ax.get_xlim()
    ax.xaxis.set_minor_formatter("{x:g}" if high < 300 * low else LogFormatter())
    return ax
