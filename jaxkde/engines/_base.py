"""The engine interface: the problem (`Sum`), the result (`KernelSum`) and `Engine`."""

import abc
import dataclasses
from typing import Literal, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkde._core.backend import AnyArray, pytree, static_field
from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.boundary import GhostPoints, append_ghost_points, extend_to_ghost_points
from jaxkde._core.dataset import WeightedDataset
from jaxkde._core.domain import Domain
from jaxkde._core.multivariate_kernels import MultivariateKernel
from jaxkde._core.numerics import safe_log
from jaxkde._core.points import Points
from jaxkde._core.polynomials import Monomial, PolynomialBasis


@pytree
class Sum:
    """Specification of the kernel sum Σⱼ wⱼ vⱼ K(H⁻¹ (qᵢ - xⱼ)) / |H| at each query qᵢ.

    Models and `kernel_sum` build a `Sum` and pass it to an `Engine`. Below, n and m are the
    numbers of sources and queries including padding, and d is the number of columns.

    Attributes:
        kernel: The kernel K.
        bandwidth: The bandwidth matrix H.
        dataset: The sources xⱼ and their weights wⱼ.
        queries: The queries qᵢ, or None for leave-one-out sums at the sources.
        values: Signed factors vⱼ of shape (k, n), or None. The sum with vⱼ = 1 is always computed,
            and is column 0 of the result.
        labels: Integer labels of shapes (m,) and (n,), or None. A query and a source with equal
            labels are excluded from the sum.
        log_widths: log λⱼ of shape (n,), where source j has the bandwidth λⱼ H; or None.
        domain: The axis type of each column: unbounded, bounded, periodic or categorical.
        operation: The function to sum: "density" for K, "cumulative" for its integral up to the
            query, "square" for K², or "overlap" for the integral of the product of two sources'
            kernels, over all pairs of sources. "cumulative" needs `queries`, and ignores
            `values`, `labels` and `basis`.
        basis: A polynomial basis, or None. Each of its `terms` multiplies the kernel by a monomial
            of H⁻¹ (qᵢ - xⱼ) - cᵢ.
        centres: The centres cᵢ of shape (m, d), or None to let the engine choose them.
        is_tolerance_relative_to_peak: Whether the error tolerance is relative to the largest sum,
            which suffices for a plot, instead of to each sum.

    Example:
        >>> import jaxkde as jk
        >>> class CountingEngine(jk.engines.Engine):
        ...     def __call__(self, problem: jk.engines.Sum):
        ...         print(problem.operation, problem.count_pairs())
        ...         return jk.engines.Exact()(problem)
        >>> sums = jk.kernel_sum([0.0, 1.0], [1, 2, 4], 1.0, engine=CountingEngine())
        density 6
    """

    kernel: MultivariateKernel = static_field()
    bandwidth: Bandwidth
    dataset: WeightedDataset
    queries: Points | None = None
    values: Array | None = None
    labels: tuple[Array, Array] | None = None
    log_widths: Array | None = None
    domain: Domain = Domain()
    operation: Literal["density", "cumulative", "square", "overlap"] = static_field(
        default="density"
    )
    basis: PolynomialBasis | None = static_field(default=None)
    centres: Array | None = None
    is_tolerance_relative_to_peak: bool = static_field(default=False)

    @property
    def targets(self) -> Points:
        """The evaluation points: `queries`, or the sources if `queries` is None."""
        return self.dataset.points if self.queries is None else self.queries

    @property
    def terms(self) -> list[tuple[Monomial, int]]:
        """The (monomial, value row) of each column of `KernelSum.total`.

        Rows of `values` are counted from 1; row 0 stands for vⱼ = 1.
        """
        return (self.basis or PolynomialBasis((), 0)).list_terms(
            0 if self.values is None else len(self.values)
        )

    def get_aligned_targets(self) -> tuple[Points, tuple[Array | None, Array | None]]:
        """Return the evaluation points in the sources' frame, with the exclusion labels.

        Returns:
            `targets` relative to the origin of the sources, and the labels of the queries and of
            the sources. The labels are (None, None) if no pair is excluded.
        """
        points = self.dataset.points
        if self.queries is not None:
            return self.queries.with_origin(points.origin), self.labels or (None, None)
        indices = None if self.operation == "overlap" else jnp.arange(points.size, dtype=jnp.int32)
        return points, self.labels or (indices, indices)

    def with_ghost_points(self, ghost_points: GhostPoints) -> Self:
        """Convert to a sum on an unbounded domain by appending ghost points to the sources.

        Args:
            ghost_points: Reflected or periodically shifted copies of the sources.

        Returns:
            The equivalent `Sum`, up to a common factor in all weights.
        """
        values, log_widths = (
            None if part is None else extend_to_ghost_points(part, self.dataset, ghost_points)
            for part in (self.values, self.log_widths)
        )
        dataset = append_ghost_points(self.dataset, ghost_points)
        return dataclasses.replace(
            self, dataset=dataset, values=values, log_widths=log_widths, domain=Domain()
        )

    def count_pairs(self) -> int:
        """Count the query-source pairs. The points must not be traced.

        Returns:
            The number of queries times the number of sources, excluding padding.
        """
        return self.dataset.points.get_concrete_length() * self.targets.get_concrete_length()

    def compute_log_scale(self) -> AnyArray:
        """Compute the log of the factor that normalizes a sum of unnormalized kernel profiles.

        Returns:
            The scalar log(max wⱼ / (|H| ∫ profile)), for weights relative to the largest.
        """
        return (
            self.dataset.get_max_log_weight() - self.kernel.log_area - self.bandwidth.log_volume()
        )


@pytree
class KernelSum:
    """Kernel sums, represented as `exp(log_shift) * total` to prevent underflow.

    Attributes:
        log_shift: The log scale factor of each query, of shape (...).
        total: The scaled sums, of shape (..., k), with one column per value or term.
        centres: The origins of the monomials of `Sum.basis`, of shape (..., d). None if there is
            no basis, or if the origins are the queries.

    Example:
        >>> import jaxkde as jk
        >>> left, right = (jk.kernel_sum(0.0, [x], 1.0) for x in (-100.0, 100.0))
        >>> sums = left.merge(right)
        >>> float(sums.value[0]), round(float(sums.log[0]), 1)
        (0.0, -5000.2)
    """

    log_shift: Array
    total: Array
    centres: Array | None = None

    @property
    def value(self) -> Array:
        """The sums, of shape (..., k). They may underflow to zero; see `log`."""
        return jnp.exp(self.log_shift)[..., None] * self.total

    @property
    def log(self) -> Array:
        """The logarithms of the sums, of shape (..., k). Defined for non-negative sums only."""
        return self.log_shift[..., None] + safe_log(self.total)

    def where(self, mask: Array, other: Self) -> Self:
        """Select between two results for the same queries.

        Args:
            mask: Booleans with the shape of `log_shift`.
            other: Sums with the same shapes as `self`.

        Returns:
            The sums of `self` where `mask` is true, and those of `other` elsewhere.
        """
        return jax.tree.map(
            lambda if_true, if_false: jnp.where(mask, if_true.T, if_false.T).T, self, other
        )

    def merge(self, other: Self) -> Self:
        """Add the sums of another set of sources at the same queries, without underflow.

        Args:
            other: Sums with the same shapes as `self`.

        Returns:
            Sums whose `value` is `self.value + other.value`. Weights are not renormalized.
        """
        shift = lax.stop_gradient(jnp.maximum(self.log_shift, other.log_shift))
        self_scale, other_scale = (
            jnp.exp(part.log_shift - shift)[..., None] for part in (self, other)
        )
        return type(self)(shift, self_scale * self.total + other_scale * other.total)


class Engine(abc.ABC):
    """Abstract base class of the algorithms that compute a `Sum`.

    A subclass implements `__call__`. It must be hashable, because the engine is static metadata
    of a model's pytree.

    Example:
        >>> import dataclasses
        >>> import jaxkde as jk
        >>> @dataclasses.dataclass(frozen=True)
        ... class SmallTiles(jk.engines.Engine):
        ...     def __call__(self, problem):
        ...         return jk.engines.Exact(tile_pairs=1024)(problem)
        >>> round(float(jk.kde([1, 2, 4, 7], 1.0, engine=SmallTiles()).pdf(3)), 5)
        0.13452
    """

    @abc.abstractmethod
    def __call__(self, problem: Sum) -> KernelSum:
        """Compute a kernel sum.

        Args:
            problem: The sum to compute.

        Returns:
            Sums with `total` of shape (m, len(problem.terms)), where m includes padding queries.
        """

    def should_bin_criteria(self, problem: Sum, evaluations: int | None) -> bool:
        """Decide whether bandwidth criteria are evaluated on a sample that is binned once.

        Args:
            problem: The concrete leave-one-out sum of the model.
            evaluations: The number of bandwidths in a scan, or None for bandwidth selection.

        Returns:
            True to bin the sample, or False (the default) to call the engine per bandwidth.
        """
        return False

    def get_search_engine(self, problem: Sum) -> "Engine":
        """Return the engine for a compiled bandwidth search.

        Args:
            problem: The leave-one-out sum of the model, which may be traced.

        Returns:
            An engine that accepts traced input; by default, `self`.
        """
        return self

    def is_approximate(self, problem: Sum) -> bool:
        """Decide whether a traced sum of this shape may err by more than rounding.

        Args:
            problem: A sum, of which only the shapes and the static fields count.

        Returns:
            True if a search should stop at a coarser tolerance; by default, False.
        """
        return False
