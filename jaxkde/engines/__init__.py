"""Engines: algorithms that compute the kernel sum on which every estimator is built."""

from jaxkde.engines._auto import Auto
from jaxkde.engines._base import Engine, KernelSum, Sum
from jaxkde.engines._exact import Exact
from jaxkde.engines._grid import Grid
from jaxkde.engines._sharded import Sharded

__all__ = ["Auto", "Engine", "Exact", "Grid", "KernelSum", "Sharded", "Sum"]
