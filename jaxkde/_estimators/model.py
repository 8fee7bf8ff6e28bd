"""The public interface that `KDE` and `Regression` share.

A model holds one `KernelEstimator`, which is internal and works on padded arrays.
"""

import dataclasses
from typing import Any, Self

import jax
from jax import Array, P

from jaxkde._core.backend import device_put, is_on_host, is_traced, pytree
from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.entry_points import adapt_to_context, make_entry_point
from jaxkde._core.points import Points, encode_count
from jaxkde._core.type_aliases import Numbers, Positions
from jaxkde._estimators.base import KernelEstimator


@pytree
class Model:
    """A fitted kernel estimator, as an immutable pytree."""

    _estimator: KernelEstimator

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self._estimator.list_repr_fields())})"

    def _flatten(self) -> tuple[list[tuple[Any, Any]], None]:
        """Omit `Points.count`, which an optimizer would update like any floating-point leaf.

        Internal functions need it as a leaf, to share compiled code between row counts. A field
        that a subclass adds is reset to its default.
        """
        estimator = self._estimator
        if _has_static_count(estimator):
            estimator = _replace_count(estimator, None)
        return [(jax.tree_util.GetAttrKey("_estimator"), estimator)], None

    @classmethod
    def _unflatten(cls, _: None, children: Any) -> Self:
        (estimator,) = children
        if _has_static_count(estimator):
            estimator = _replace_count(estimator, _make_count(estimator))
        return cls(estimator)

    @property
    @adapt_to_context
    def data(self) -> Positions:
        """The observations, in the shape and the types of the input."""
        return self._estimator.data

    @property
    @adapt_to_context
    def weights(self) -> Array:
        """One weight per row, of shape (n,). They sum to 1, and an omitted row has 0."""
        return self._estimator.weights

    @property
    def bandwidth(self) -> Bandwidth:
        """The bandwidth H."""
        return self._estimator.bandwidth

    @make_entry_point
    def with_bandwidth(self, bandwidth: Bandwidth | Numbers) -> Self:
        """Return a copy of the model with another bandwidth.

        Args:
            bandwidth: A number, one number per column, or a `Bandwidth`.

        Returns:
            A model of the same type, with the same data and kernel.

        Example:
            >>> import jaxkde as jk
            >>> jk.kde([1, 2, 4, 7]).with_bandwidth(0.5).bandwidth
            Bandwidth(h=0.5)
        """
        return type(self)(self._estimator.with_bandwidth(bandwidth))


def _has_static_count(estimator: Any) -> bool:
    """Return whether `row_count` gives `Points.count`. JAX may substitute any object for a node."""
    points = getattr(getattr(estimator, "dataset", None), "points", None)
    return isinstance(points, Points) and not estimator.schema.is_stripped


def _replace_count(estimator: KernelEstimator, count: Any) -> KernelEstimator:
    points = dataclasses.replace(estimator.dataset.points, count=count)
    dataset = dataclasses.replace(estimator.dataset, points=points)
    return dataclasses.replace(estimator, dataset=dataset)


def _make_count(estimator: KernelEstimator) -> Any:
    """Encode `row_count` on the devices of the points, or in NumPy if they are not on a device."""
    count, origin = encode_count(estimator.row_count), estimator.dataset.points.origin
    if not isinstance(origin, Array) or is_traced(origin) or is_on_host(origin):
        return count
    sharding = origin.sharding if origin.committed else None
    is_on_mesh = isinstance(sharding, jax.NamedSharding)
    return device_put(count, sharding.update(spec=P()) if is_on_mesh else sharding)  # type: ignore[union-attr]
