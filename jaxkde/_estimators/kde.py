"""The kernel density estimator."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jaxkde._core.backend import fetch_float64, pytree, to_device, unpad
from jaxkde._core.entry_points import adapt_to_context, make_entry_point
from jaxkde._core.type_aliases import ColumnKey, Data, Numbers, Positions, Ranges, Shape
from jaxkde._estimators import (
    conditioning,
    confidence_bands,
    derivatives,
    distribution,
    information,
    level_sets,
    modes,
    moments,
    sampling,
)
from jaxkde._estimators.density import DensityEstimator
from jaxkde._estimators.evaluation_grid import make_evaluation_grid
from jaxkde._estimators.model import Model


@pytree
class KDE(Model):
    """A kernel density estimate, f̂(x) = Σᵢ wᵢ K(H⁻¹ (x - xᵢ)) / |H|.

    Create one with `jaxkde.kde`.

    Attributes:
        data: The n observations, in the shape and the types of the input.
        weights: The normalized weights, of shape (n,).
        bandwidth: The `Bandwidth` H.
        widths: The bandwidth of each row as a multiple of H, of shape (n,).

    Example:
        >>> import jaxkde as jk
        >>> jk.kde([1, 2, 4, 7], 1.5, bounds=(0, None))
        KDE(4 rows × 1, bounded, gaussian, h=1.5)
    """

    _estimator: DensityEstimator
    # Whether a selector chose the bandwidth, which only `plot.corner` reads. It is not part of the
    # pytree, so it affects no compilation, and is false in the result of a transform.
    _is_selected: bool = False

    @property
    @adapt_to_context
    def widths(self) -> Array:
        """The bandwidth of each row as a multiple of H, of shape (n,); 1 unless adaptive."""
        if self._estimator.log_widths is None:
            return jnp.ones(self._estimator.row_count, self.bandwidth.factor.dtype)
        return jnp.exp(unpad(self._estimator.log_widths, (self._estimator.row_count,)))

    @make_entry_point
    def pdf(self, x: Data) -> Array:
        """Evaluate the density f̂(x).

        Args:
            x: Queries of shape (...) for flat data, or (..., d); or a data frame or a dict of
                columns.

        Returns:
            The densities, of shape (...).

        Example:
            >>> import jaxkde as jk
            >>> round(float(jk.kde([350, 10], 10, periods=360).pdf(0)), 6)
            0.024197
        """
        queries, shape = self._estimator.read_queries(x)
        return unpad(self._estimator.compute_padded_pdf(queries), shape)

    @make_entry_point
    def logpdf(self, x: Data) -> Array:
        """Evaluate log f̂(x), which stays finite far beyond where `pdf` underflows.

        Args:
            x: Queries of shape (...) for flat data, or (..., d); or a data frame or a dict of
                columns.

        Returns:
            The log densities, of shape (...).

        Example:
            >>> import jaxkde as jk
            >>> round(float(jk.kde([0, 1], 1.0).logpdf(60)), 1)
            -1742.1
        """
        queries, shape = self._estimator.read_queries(x)
        return unpad(self._estimator.compute_padded_logpdf(queries), shape)

    @make_entry_point
    def loo_logpdf(self) -> Array:
        """Evaluate the leave-one-out log density at each row.

        With `groups`, each row is left out together with its whole group.

        Returns:
            log(Σⱼ wⱼ K_H(xᵢ - xⱼ) / (1 - wᵢ)) over the rows j ≠ i, of shape (n,). A row with a
            missing value gives NaN.

        Example:
            >>> import jaxkde as jk
            >>> round(float(jk.kde([0, 1], 1.0).loo_logpdf()[0]), 4)
            -1.4189
        """
        return unpad(self._estimator.compute_padded_loo_logpdf(), (self._estimator.row_count,))

    @make_entry_point
    def cdf(self, x: Data) -> Array:
        """Evaluate P(X ≤ x in every column) = Σᵢ wᵢ ∫ K up to H⁻¹ (x - xᵢ).

        Several columns require a Gaussian or product kernel, and a diagonal H except for a Gaussian
        kernel in two columns.

        Args:
            x: Queries of shape (...) for flat data, or (..., d); or a data frame or a dict of
                columns.

        Returns:
            The probabilities, of shape (...).

        Example:
            >>> import jaxkde as jk
            >>> round(float(jk.kde([[0, 0]], 1.0).cdf([0, 0])), 4)
            0.25
        """
        return distribution.compute_cdf(self._estimator, x)

    @make_entry_point
    def sf(self, x: Data) -> Array:
        """Evaluate the survival function P(X > x in every column), without cancellation.

        In one column this is 1 - `cdf(x)`. Several columns have the requirements of `cdf`.

        Args:
            x: Queries of shape (...) for flat data, or (..., d); or a data frame or a dict of
                columns.

        Returns:
            The probabilities, of shape (...).

        Example:
            >>> import jaxkde as jk
            >>> f"{jk.kde([0], 1.0).sf(10):.2e}"
            '7.62e-24'
        """
        return distribution.compute_sf(self._estimator, x)

    @make_entry_point
    def quantile(self, p: Numbers) -> Positions:
        """Compute quantiles of a density of one column.

        Args:
            p: Probabilities in [0, 1], of any shape.

        Returns:
            The smallest x with `cdf(x)` ≥ p, with the shape of `p` and the type of the column.

        Example:
            >>> import jaxkde as jk
            >>> round(float(jk.kde([0], 1.0).quantile(0.975)), 2)
            1.96
        """
        return distribution.compute_quantile(self._estimator, p)

    @make_entry_point
    def mean(self) -> Positions:
        """Compute the mean of the estimate, ∫ x f̂(x) dx. No column may be periodic or categorical.

        Without bounds it is the weighted mean of the rows.

        Returns:
            One position, like `sample(key)`: of shape () for flat data, or (d,); or a dict by
            column name if the data have dates.

        Example:
            >>> import jaxkde as jk
            >>> float(jk.kde([0, 1, 5], 2.0, weights=[2, 1, 1]).mean().round(4))
            1.5
        """
        return moments.compute_mean(self._estimator)

    @make_entry_point
    def covariance(self) -> Array:
        """Compute the covariance of the estimate. No column may be periodic or categorical.

        Without bounds it is the weighted covariance of the rows, with no Bessel correction, plus
        the mean covariance of their kernels. Dates and durations count in seconds.

        Returns:
            The variance, of shape (), for flat data; otherwise a matrix of shape (d, d).

        Example:
            >>> import jaxkde as jk
            >>> round(float(jk.kde([-1, 1], 2.0).covariance()), 4)
            5.0
        """
        return moments.compute_covariance(self._estimator)

    @make_entry_point
    def entropy(self) -> Array:
        """Estimate the entropy of the data, -Σᵢ wᵢ log f̂₋ᵢ(xᵢ), from `loo_logpdf`.

        This equals `criteria.mlcv`. Its expectation is at least the true entropy at any fixed H.
        Isolated rows inflate it, so for heavy tails use `adaptive(model).entropy()`.

        Returns:
            The entropy in nats, of shape (). It is infinite if a row has no neighbor within the
            support of a compact kernel.

        Example:
            >>> import jaxkde as jk
            >>> round(float(jk.kde([0, 1], 1.0).entropy()), 4)
            1.4189
        """
        return information.compute_entropy(self._estimator)

    @make_entry_point
    def mutual_information(self, columns: ColumnKey | Sequence[ColumnKey]) -> Array:
        """Estimate the mutual information between `columns` a and the remaining columns b.

        It is Σᵢ wᵢ log(f̂₋ᵢ(aᵢ, bᵢ) / (f̂₋ᵢ(aᵢ) f̂₋ᵢ(bᵢ))), where the subscript -i omits row i. The
        denominators come from `marginal`, so the kernel must be Gaussian or a product. Isolated
        rows distort it, so transform a column with heavy tails first, as by its ranks.

        Args:
            columns: The name or the index of a column, or a list of them.

        Returns:
            The mutual information in nats, of shape (). Sampling error can make it negative, and
            it is -inf if a row has no neighbor within the support of a compact kernel.

        Example:
            >>> import jaxkde as jk
            >>> model = jk.kde([[0, 0], [0, 0], [9, 9], [9, 9]], 1.0)
            >>> round(float(model.mutual_information(0)), 4)
            1.0986
        """
        return information.compute_mutual_information(self._estimator, columns)

    def to_numpyro(self) -> Any:
        """Convert to a NumPyro distribution, such as a prior. This needs the `numpyro` extra.

        The columns must be numbers, and not dates, durations or categories.

        Returns:
            A `numpyro.distributions.Distribution` with `log_prob`, `sample`, `mean` and
            `variance`. Its `support` follows the bounds and one range of each period, and its
            `event_shape` is () for flat data, or (d,).

        Example:
            >>> import jax.numpy as jnp, jaxkde as jk
            >>> prior = jk.kde([[0, 0], [1, 2]], 1.0).to_numpyro()
            >>> prior.event_shape, prior.log_prob(jnp.zeros((3, 2))).shape
            ((2,), (3,))
        """
        from jaxkde._numpyro import KernelDensityDistribution  # NumPyro is optional.

        schema, domain = self._estimator.schema, self._estimator.domain
        if schema.types:
            typed_columns = schema.describe_columns([kind is not None for kind in schema.types])
            raise ValueError(
                f"to_numpyro needs real numbers, but there are dates, durations, categories or "
                f"64-bit integers in {typed_columns}; convert to floats, or take a marginal()"
            )
        origin = self._estimator.dataset.points.origin
        limits: list[Any] = [
            tuple(
                None if end is None else to_device(fetch_float64(origin)[k] + end.to_float())
                for end in domain.get_axis(k).get_limits()
            )
            for k in range(schema.column_count)
        ]
        return KernelDensityDistribution(self, limits, schema.is_flat)

    @make_entry_point
    def sample(self, key: Array, shape: Shape = ()) -> Positions:
        """Draw samples X + H U, where X is a random row and U is drawn from the kernel.

        Args:
            key: A JAX random key.
            shape: The number of samples, or their batch shape.

        Returns:
            An array of shape `shape` for flat data, or `(*shape, d)`. If the data were a frame with
            dates or categories, a frame.

        Example:
            >>> import jax, jaxkde as jk
            >>> jk.kde([[0, 0], [1, 2]], 1.0).sample(jax.random.key(0), 5).shape
            (5, 2)
        """
        return sampling.draw_samples(self._estimator, key, shape)

    @make_entry_point
    def derivative(self, x: Data, order: int = 1) -> Array:
        """Evaluate the derivative ∂ᵏ f̂ / ∂xᵏ.

        Args:
            x: Queries of shape (...) for flat data, or (..., d); or a data frame or a dict of
                columns.
            order: The order k, from 0 to 8. The kernel must be that many times differentiable.

        Returns:
            An array of shape (...) for flat data. Otherwise k more axes index the continuous
            columns.

        Example:
            >>> import jaxkde as jk
            >>> round(float(jk.kde([0], 1.0).derivative(0, order=2)), 4)
            -0.3989
        """
        queries, shape = self._estimator.read_queries(x)
        return unpad(
            derivatives.differentiate_in_queries(
                DensityEstimator.compute_padded_pdf, self._estimator, queries, order
            ),
            shape,
        )

    @make_entry_point
    def grid(
        self, size: int | Sequence[int], limits: Ranges | None = None
    ) -> tuple[tuple[Positions, ...], Array]:
        """Evaluate the density on a regular grid.

        Args:
            size: The number of points per axis, or one number per column; at least 2. A categorical
                column has one point per category.
            limits: (low, high), or one such pair per column. The default covers the data, except
                for far outliers: less than 2% of the mass per side, and at most 5% in total.

        Returns:
            A tuple of one axis per column, and the densities with `ij` indexing, of shape
            `(len(axes[0]), len(axes[1]), ...)`.

        Example:
            >>> import jaxkde as jk
            >>> (x,), density = jk.kde([0, 1, 10], 1.0).grid(7, (-1, 2))
            >>> float(x[3]), round(float(density[3]), 4)
            (0.5, 0.2347)
        """
        axes, nodes = make_evaluation_grid(self._estimator, size, limits)
        shape = tuple(len(axis) for axis in axes)
        return axes, unpad(
            self._estimator.compute_padded_pdf(nodes, is_tolerance_relative_to_peak=True), shape
        )

    @make_entry_point
    def marginal(self, columns: ColumnKey | Sequence[ColumnKey]) -> Self:
        """Integrate f̂ over all other columns.

        Args:
            columns: The name or the index of the column to keep, or a list of them.

        Returns:
            A `KDE` of `columns`, in that order. A single name or index gives a model of flat data.

        Example:
            >>> import jaxkde as jk
            >>> round(float(jk.kde([[0, 5]], [1, 2]).marginal(1).pdf(5)), 4)
            0.1995
        """
        return type(self)(conditioning.marginalize(self._estimator, columns), self._is_selected)

    @make_entry_point
    def conditional(self, given: Mapping[ColumnKey, Data]) -> Self:
        """Condition on values v of some columns: f̂(x, v) / ∫ f̂(x, v) dx.

        Args:
            given: A dict from column names or indices to one value each.

        Returns:
            A `KDE` of the remaining columns.

        Example:
            >>> import jaxkde as jk
            >>> round(float(jk.kde([[0, 0], [9, 5]], 1.0).conditional({0: 9}).quantile(0.5)), 2)
            5.0
        """
        return type(self)(conditioning.condition_on(self._estimator, given))

    @make_entry_point
    def level(self, mass: Numbers) -> Array:
        """Compute the density threshold of the highest-density region with probability `mass`.

        Args:
            mass: Probabilities in [0, 1], of any shape.

        Returns:
            The weighted (1 - mass) quantile of the leave-one-out densities, with the shape of
            `mass`. The copies of a repeated row are left out together.

        Example:
            >>> import jaxkde as jk
            >>> round(float(jk.kde([0, 1], 1.0).level(0.5)), 4)
            0.242
        """
        return level_sets.compute_level(self._estimator, mass)

    @make_entry_point
    def log_level(self, mass: Numbers) -> Array:
        """Compute log `level(mass)`, which stays finite where `level` underflows.

        Args:
            mass: Probabilities in [0, 1], of any shape.

        Returns:
            The thresholds for `logpdf`, with the shape of `mass`.

        Example:
            >>> import jaxkde as jk
            >>> round(float(jk.kde([0, 60], 1.0).log_level(0.5)), 1)
            -1800.9
        """
        return level_sets.compute_log_level(self._estimator, mass)

    @make_entry_point
    def interval(self, mass: Numbers, size: int | None = None) -> Positions:
        """Find the highest-density region {x: log f̂(x) > log_level(mass)} of one column.

        Args:
            mass: One probability in (0, 1).
            size: The number k of intervals to return, padded with NaN. If there are more, they
                are merged across the narrowest gaps, so the result holds at least `mass`. The
                default is all of them, or 8 when traced.

        Returns:
            The lower and upper end of each interval, in increasing order, of shape (k, 2).

        Example:
            >>> import jaxkde as jk
            >>> jk.kde([0, 0.5, 1, 10, 10.5, 11], 0.5).interval(0.9).shape
            (2, 2)
        """
        return level_sets.find_interval(self._estimator, mass, size)

    @make_entry_point
    def modes(self, size: int | None = None, *, include_outliers: bool = False) -> Positions:
        """Find the local maxima of f̂.

        Args:
            size: The number k of highest modes to return, padded with NaN. The default is all of
                them, or 8 when traced.
            include_outliers: Also return the maxima at outliers in the tails: those that are lower
                than both 1% of the highest mode and the peak of 10 coincident rows.

        Returns:
            The modes in order of decreasing density, of shape (k,) for flat data, or (k, d).

        Example:
            >>> import jaxkde as jk
            >>> jk.kde([0, 9, 9], 1.0).modes().round(2).tolist()
            [9.0, 0.0]
        """
        return modes.find_modes(self._estimator, size, include_outliers)

    @make_entry_point
    def band(self, x: Data, level: Numbers = 0.95) -> tuple[Array, Array]:
        """Compute pointwise confidence limits for E f̂(x), the smoothed density.

        The limits solve (f̂ - f)² = z² f V / f̂, with V = Σᵢ wᵢ² (K_H(x - xᵢ) - f̂)² / (1 - Σ wᵢ²).
        They account for neither the smoothing bias nor the selection of H. The copies of a repeated
        row count as one row.

        With `groups`, the variance comes from the groups' totals, and z from Student's t.

        Args:
            x: Queries of shape (...) for flat data, or (..., d); or a data frame or a dict of
                columns.
            level: The confidence level, one number in (0, 1).

        Returns:
            The lower and the upper limits, each of shape (...).

        Example:
            >>> import jaxkde as jk
            >>> model = jk.kde([0, 1, 2, 4], 1.0)
            >>> lower, upper = model.band(1.5)
            >>> bool(0 < lower < model.pdf(1.5) < upper)
            True
        """
        return confidence_bands.compute_density_band(self._estimator, x, level)
