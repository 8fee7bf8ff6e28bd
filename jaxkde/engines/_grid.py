"""The engine whose grid size the user fixes."""

import dataclasses
import math
import numbers
from typing import Any

from jaxkde.engines._approximate import can_approximate, sum_approximately
from jaxkde.engines._base import Engine, KernelSum, Sum
from jaxkde.engines._convolution import MAX_DIMENSION
from jaxkde.engines._grouped_sum import supports_grids

MAX_CELLS = 2**25
_DEFAULT_SIZES = (16384, 512, 128)


@dataclasses.dataclass(frozen=True)
class Grid(Engine):
    """Bin onto grids of a fixed size and convolve by FFT, in 1 to 3 dimensions.

    It works under `jit` and `vmap`, and meets the tolerance of `Auto` at any `size`: a query whose
    error bound exceeds the tolerance is summed over its neighbours instead.

    Args:
        size: Nodes per axis, as one integer or one per column; at least 16 each, and at most 2²⁵
            in total. None selects 16384, 512 or 128 in 1, 2 or 3 dimensions.

    Example:
        >>> import jaxkde as jk
        >>> model = jk.kde([1, 2, 4, 7], 1.0, engine=jk.engines.Grid(1024))
        >>> round(float(model.pdf(3)), 4)
        0.1345
    """

    size: int | tuple[int, ...] | None = None

    def __call__(self, problem: Sum) -> KernelSum:
        """Compute `problem` within the tolerance. See `Engine`."""
        check_grid_dimension(problem)
        is_binnable = supports_grids(problem)
        shape = self.shape(problem.dataset.points.dimension) if is_binnable else None
        return sum_approximately(problem, shape)

    def is_approximate(self, problem: Sum) -> bool:
        """Return whether a grid or a tree applies to `problem`. See `Engine`."""
        return can_approximate(problem)

    def shape(self, dimension: int) -> tuple[int, ...]:
        """Return the grid shape for data with `dimension` columns.

        Args:
            dimension: The number of columns, from 1 to 3.

        Returns:
            The number of nodes along each axis.

        Raises:
            ValueError: If `size` has the wrong length or is out of range.

        Example:
            >>> import jaxkde as jk
            >>> jk.engines.Grid(64).shape(2)
            (64, 64)
        """
        size: Any = _DEFAULT_SIZES[dimension - 1] if self.size is None else self.size
        shape = (int(size),) * dimension if isinstance(size, numbers.Integral) else tuple(size)
        if len(shape) != dimension or min(shape) < 16 or math.prod(shape) > MAX_CELLS:
            raise ValueError(
                f"Grid size must have one entry per column, each at least 16, and at most "
                f"{MAX_CELLS:,} nodes in total; got size={shape} for {dimension} columns"
            )
        return shape


def check_grid_dimension(problem: Sum) -> None:
    """Raise `ValueError` if `problem` has more than `MAX_DIMENSION` continuous columns."""
    if (
        dimension := len(problem.domain.get_continuous_columns(problem.dataset.points.dimension))
    ) > MAX_DIMENSION:
        raise ValueError(
            f"the grid engine supports at most {MAX_DIMENSION} columns, and the data have "
            f'{dimension}; use engine="exact"'
        )
