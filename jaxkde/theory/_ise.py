"""The integrated squared error of one fitted model."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._core.axes.periodic import PeriodicAxis
from jaxkde._core.backend import AnyArray, to_device
from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.compilation import is_transforming
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.multivariate_kernels import MultivariateKernel
from jaxkde._estimators.density import DensityEstimator
from jaxkde._estimators.histogram import Histogram, get_encoded_edges, get_schema
from jaxkde._estimators.kde import KDE
from jaxkde._estimators.wrapping import get_estimator
from jaxkde._inputs.epochs import subtract_epoch
from jaxkde.engines import Exact, Sum
from jaxkde.theory._closed_forms import compute_mixture_roughness
from jaxkde.theory._inputs import Density, read_univariate_density
from jaxkde.theory._mixture import NormalMixture, compute_convolved_pdf
from jaxkde.theory._moments import get_kernel_knots
from jaxkde.theory._univariate_density import make_gauss_legendre_rule

# With more breakpoints than this, each is too small a kink to need its own panel edge.
_MAX_BREAKPOINTS = 8192
# With more rows than this, quadrature is faster than the closed form, which sums over all pairs.
_MAX_CLOSED_FORM_ROWS = 2**15


def ise(model: KDE | Histogram, density: Density) -> Array:
    """Compute the integrated squared error ∫ (f̂ - f)² of one fitted model.

    A Gaussian kernel with a fixed bandwidth and a `NormalMixture` have a closed form in any
    dimension. Every other case integrates `model.pdf` numerically, in one dimension only.

    Args:
        model: A `KDE` of continuous, non-periodic columns, or a `Histogram`.
        density: The true density: a `NormalMixture`, or a JAX function of one scalar.

    Returns:
        A scalar.

    Example:
        >>> import jaxkde as jk
        >>> from jaxkde import theory
        >>> round(float(theory.ise(jk.kde([1.0], 1.0), theory.marron_wand(1))), 4)
        0.1248
    """
    if not isinstance(model, KDE):
        if not isinstance(model, Histogram):
            raise ValueError(f"ise needs a KDE or a Histogram; got {type(model).__name__}")
        return _integrate_squared_error(model, density)
    estimator = get_estimator(model)
    dimension = density.schema.column_count if isinstance(density, NormalMixture) else 1
    if estimator.schema.column_count != dimension:
        raise ValueError(
            f"the model has {estimator.schema.column_count} columns, but density has {dimension}"
        )
    estimator.require_continuous("ise")
    if estimator.domain.get_columns(PeriodicAxis):
        raise ValueError("ise does not support periodic columns; sum the error over grid() instead")
    is_fixed = estimator.log_widths is None and not estimator.domain.axes
    if not estimator.kernel.is_gaussian:
        # The binning error of such a kernel could be as large as the estimation error.
        return _integrate_squared_error(
            KDE(dataclasses.replace(estimator, engine=Exact())), density
        )
    is_large = (
        dimension == 1 and estimator.row_count > _MAX_CLOSED_FORM_ROWS and not is_transforming()
    )
    if isinstance(density, NormalMixture) and is_fixed and not is_large:
        epochs = tuple(map(estimator.schema.get_epoch, range(dimension)))
        return _compute_closed_form_ise(
            estimator.kernel, epochs, estimator.bandwidth, estimator.dataset, density
        )
    return _integrate_squared_error(model, density)


@jax.jit(static_argnums=(0, 1))
def _compute_closed_form_ise(
    kernel: MultivariateKernel,
    epochs: tuple[int, ...],
    bandwidth: Bandwidth,
    dataset: WeightedDataset,
    mixture: NormalMixture,
) -> Array:
    """Compute R(f̂) - 2 ∫ f̂ f + R(f), where R(f̂) is a kernel sum with the bandwidth √2 H."""
    convolved_bandwidth = dataclasses.replace(bandwidth, factor=math.sqrt(2) * bandwidth.factor)
    self_overlaps = Exact()(Sum(kernel, convolved_bandwidth, dataset, dataset.points)).value[:, 0]
    weights = jnp.exp(dataset.get_log_weights())
    origin = jnp.stack([subtract_epoch(mixture.origin[k], epoch) for k, epoch in enumerate(epochs)])
    offsets = jnp.where(
        weights[:, None] == 0, 0, dataset.points.with_origin(origin).get_offsets().T
    )
    terms = (
        self_overlaps
        - 2 * compute_convolved_pdf(mixture, offsets, bandwidth.covariance)
        + compute_mixture_roughness(mixture)
    )
    return (weights * jnp.where(weights == 0, 0, terms)).sum()


def _integrate_squared_error(model: KDE | Histogram, density: Density) -> Array:
    """Integrate (f̂ - f)² by quadrature on panels where both densities are smooth."""
    target = read_univariate_density(density)
    # NumPy float64 resolves the positions of data that are far from zero.
    xp: Any = jnp if is_transforming() else np
    origin, unit, knots = (
        xp.asarray(part, float) for part in (target.origin, target.unit, target.knots)
    )
    if isinstance(model, KDE):
        schema, breakpoints = (
            get_estimator(model).schema,
            _find_breakpoints(get_estimator(model), xp),
        )
    else:
        schema, breakpoints = get_schema(model), xp.asarray(get_encoded_edges(model), float)
    breakpoints = breakpoints + float(schema.get_epoch(0))
    nodes, weights = make_gauss_legendre_rule(
        xp.sort(xp.append(knots, (breakpoints - origin) / unit))
    )
    errors = model.pdf(origin + unit * nodes) * target.unit - target.pdf(to_device(nodes))
    return (to_device(weights) * errors**2).sum() / target.unit


def _find_breakpoints(estimator: DensityEstimator, xp: Any) -> AnyArray:
    """Return unsorted edges of panels on which the estimate is smooth."""
    centers = xp.asarray(estimator.dataset.points.get_positions(), float)
    centers = xp.where(xp.isfinite(centers), centers, 0)
    widths = xp.asarray(estimator.bandwidth.h, float)[None]
    if (log_widths := getattr(estimator, "log_widths", None)) is not None:
        widths = widths * xp.exp(xp.asarray(log_widths, float))[:, None]
    breakpoints = (centers + widths * get_kernel_knots(estimator.kernel.column_kernels[0])[None])[
        : estimator.row_count
    ].ravel()
    if xp is np and breakpoints.size > _MAX_BREAKPOINTS:
        step = widths[: estimator.row_count].min() / 64
        breakpoints = np.unique(np.round(breakpoints / step)) * step
    origin = xp.asarray(estimator.dataset.points.origin, float)
    bounds = [
        origin + limit.to_float()
        for limit in estimator.domain.get_axis(0).get_limits()
        if limit is not None
    ]
    return xp.concatenate([breakpoints, *bounds])
