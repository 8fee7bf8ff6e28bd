"""Resolution of the `engine` argument to an `Engine`."""

from typing import Any

from jaxkde.engines._auto import Auto
from jaxkde.engines._base import Engine
from jaxkde.engines._exact import Exact
from jaxkde.engines._grid import Grid

_ENGINES_BY_NAME: dict[str, Engine] = {"auto": Auto(), "exact": Exact(), "grid": Auto(0, 0, Grid())}


def read_engine(engine: Any) -> Engine:
    """Return `engine` if it is an `Engine`, else the engine with that name."""
    if isinstance(engine, Engine):
        return engine
    if not isinstance(engine, str) or engine not in _ENGINES_BY_NAME:
        raise ValueError(
            f"unknown engine {engine!r}; use one of {', '.join(_ENGINES_BY_NAME)}, or an Engine"
        )
    return _ENGINES_BY_NAME[engine]
