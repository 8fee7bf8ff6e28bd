"""Format 1: a `.npz` archive with one member per array and a JSON `description` of the state."""

import json
from typing import Any, BinaryIO

import numpy as np

from jaxkde._core.kernels import Kernel
from jaxkde._serialization.custom_kernels import KernelResolver, compute_fingerprint
from jaxkde._serialization.scalars import decode_scalar, encode_scalar
from jaxkde._serialization.state import FORMAT_VERSION, get_state, restore_state, validate_version
from jaxkde._serialization.table import MODEL_TYPES


def encode_model(model: Any) -> dict[str, np.ndarray]:
    """Return the members of the archive for `model`."""
    if all(type(model) is not stored_type.cls for stored_type in MODEL_TYPES):
        names = ", ".join(stored_type.cls.__name__ for stored_type in MODEL_TYPES)
        raise TypeError(f"model must be one of {names}; got {type(model).__name__}")
    arrays: dict[str, np.ndarray] = {}
    kernels: list[Kernel] = []

    def encode_state(state: Any, path: str) -> Any:
        if isinstance(state, dict) and state["type"] == "custom_kernel":
            state = restore_state(state)
        if isinstance(state, Kernel):
            if state not in kernels:
                kernels.append(state)
            return {"custom_kernel": kernels.index(state)}
        if isinstance(state, dict):
            return {name: encode_state(field, f"{path}.{name}") for name, field in state.items()}
        if type(state) is tuple:
            return [encode_state(item, f"{path}.{index}") for index, item in enumerate(state)]
        if isinstance(state, np.ndarray):
            arrays[path] = state
            return {"array": path}
        try:
            return encode_scalar(state)
        except TypeError as error:
            raise TypeError(f"cannot save {path}: {error}") from None

    description = {
        "library": "jaxkde",
        "format": FORMAT_VERSION,
        "model": encode_state(get_state(model), "model"),
        "custom_kernels": [
            {"name": kernel.name, "fingerprint": compute_fingerprint(kernel)} for kernel in kernels
        ],
    }
    return {"description": np.array(json.dumps(description).encode()), **arrays}


def read_npz(file: BinaryIO, resolver: KernelResolver) -> Any:
    """Read the model in the archive `file`."""
    with np.load(file, allow_pickle=False) as archive:
        description = json.loads(archive["description"].item()) if "description" in archive else {}
        if description.get("library") != "jaxkde":
            raise ValueError("the archive has no jaxkde description")
        validate_version(description["format"])

        def decode_state(encoded: Any) -> Any:
            match encoded:
                case list():
                    return tuple(map(decode_state, encoded))
                case {"type": _}:
                    return {name: decode_state(field) for name, field in encoded.items()}
                case {"array": member_name}:
                    return archive[member_name]
                case {"custom_kernel": index}:
                    return resolver.resolve_kernel(index, **description["custom_kernels"][index])
            return decode_scalar(encoded)

        return restore_state(decode_state(description["model"]))
