"""Convert between an object and its state.

The state of an object in `table` is `{"type": stored name, stored field name: state, ...}`. An
array becomes a NumPy array, a tuple is converted by element, and any other value is its own state.
"""

from typing import Any

import jax
import numpy as np

from jaxkde._core.backend import device_put, get_float_dtype, is_readable
from jaxkde._core.entry_points import narrow_to_working_precision
from jaxkde._serialization.precision import convert_precision
from jaxkde._serialization.table import MODEL_TYPES, TYPES_BY_CLASS, TYPES_BY_NAME

FORMAT_VERSION = 1
_UPGRADE_HINT = "if a newer jaxkde wrote it, upgrade jaxkde"


def get_state(value: Any) -> Any:
    """Return the state of `value`."""
    if stored_type := TYPES_BY_CLASS.get(type(value)):
        fields = stored_type.fields.items()
        state = {name: get_state(getattr(value, attribute)) for name, attribute in fields}
        return {"type": stored_type.name, **state}
    if type(value) is tuple:
        return tuple(map(get_state, value))
    if isinstance(value, jax.core.Tracer):
        raise TypeError("cannot store a traced model; return it from jit, grad or vmap first")
    if isinstance(value, jax.sharding.Mesh):
        return None  # Devices belong to one process. For `Sharded`, None means all devices.
    return np.asarray(value) if isinstance(value, jax.Array) else value


def validate_version(version: Any) -> None:
    """Raise `ValueError` unless this release reads states of format `version`."""
    if version != FORMAT_VERSION:
        raise ValueError(
            f"format {version!r} is not supported, only format {FORMAT_VERSION}; {_UPGRADE_HINT}"
        )


def restore_state(state: Any) -> Any:
    """Invert `get_state`, with arrays on the default device in the working precision."""
    return _construct_object(convert_precision(state))


def register_narrowing() -> None:
    """Let public functions convert a model that was built with x64 on, as `load` would."""
    for stored_type in MODEL_TYPES:
        narrow_to_working_precision.register(stored_type.cls, _narrow_model)


def _narrow_model(model: Any) -> Any:
    has_float64 = get_float_dtype() == np.float32 and any(
        isinstance(leaf, jax.Array) and leaf.dtype == np.float64 for leaf in jax.tree.leaves(model)
    )
    return restore_state(get_state(model)) if has_float64 and is_readable(model) else model


def _construct_object(state: Any) -> Any:
    if type(state) is tuple:
        return tuple(map(_construct_object, state))
    if isinstance(state, np.ndarray):
        # Copy, since the array may be a view of a memory map or of the caller's pickle buffer.
        return device_put(np.array(state))
    if not isinstance(state, dict):
        return state
    fields = dict(state)
    stored_type = TYPES_BY_NAME.get(fields.pop("type"))
    if stored_type is None:
        raise ValueError(f"the type {state['type']!r} is unknown; {_UPGRADE_HINT}")
    if unknown_names := sorted(fields.keys() - stored_type.fields.keys()):
        raise ValueError(f"{stored_type.name!r} has no fields {unknown_names}; {_UPGRADE_HINT}")
    return stored_type.construct(
        **{stored_type.fields[name]: _construct_object(field) for name, field in fields.items()}
    )
