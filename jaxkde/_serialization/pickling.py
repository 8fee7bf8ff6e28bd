"""Make `pickle` store the state of an object rather than its class and attributes."""

import copy
import copyreg
from typing import Any

from jaxkde._serialization.state import FORMAT_VERSION, get_state, restore_state, validate_version
from jaxkde._serialization.table import STORED_TYPES


def restore_object(version: int, state: Any) -> Any:
    """Unpickle an object. Pickles hold this function's module and name, so neither may change."""
    validate_version(version)
    return restore_state(state)


def register_reducers() -> None:
    """Register the package's stored classes with `pickle`."""
    for stored_type in STORED_TYPES:
        cls: Any = stored_type.cls
        if not cls.__module__.startswith("jaxkde.") or issubclass(cls, tuple):
            continue
        copyreg.pickle(cls, _reduce_object)
        # `copy` would use the reducer too, which rejects tracers and discards device placement.
        if not hasattr(cls, "__deepcopy__"):
            cls.__copy__, cls.__deepcopy__ = _copy_object, _copy_object


def _reduce_object(value: Any) -> tuple[Any, ...]:
    return restore_object, (FORMAT_VERSION, get_state(value))


def _copy_object(value: Any, memo: dict[int, Any] | None = None) -> Any:
    """Copy the attributes of `value`, recursively if `deepcopy` passes its `memo`."""
    duplicate = object.__new__(type(value))
    vars(duplicate).update(vars(value) if memo is None else copy.deepcopy(vars(value), memo))
    return duplicate
