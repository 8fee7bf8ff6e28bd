"""Read pickles of format 0 or 1 without importing or calling the names in them.

Only the globals in `_ALLOWED_GLOBALS` are imported. Any other becomes a `_Placeholder`, which is
then converted to a current object or rejected.
"""

import importlib
import pickle
import zoneinfo
from typing import Any, BinaryIO, Self

import numpy as np

from jaxkde._core.backend import device_put
from jaxkde._core.kernels import Kernel
from jaxkde._serialization.custom_kernels import KernelResolver
from jaxkde._serialization.format0 import FORMAT0_CLASSES, migrate_object
from jaxkde._serialization.pickling import restore_object
from jaxkde._serialization.state import restore_state, validate_version

_RESTORE_FUNCTION = f"{restore_object.__module__}.{restore_object.__name__}"
_JAX_ARRAY_FUNCTION = "jax._src.array._reconstruct_array"
_SKLEARN_MODULE = "jaxkde.sklearn"
# Protocols up to 2 use the module names of Python 2.
_MODULE_ALIASES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
# The constructors of NumPy arrays, column names and labels.
_ALLOWED_GLOBALS = {
    "builtins": "complex",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "numpy": "dtype",
    "numpy._core.multiarray": "scalar",
    "numpy._core.numeric": "_frombuffer",
    "pandas": "Interval NA Period",
    "pandas._libs.tslibs.nattype": "_nat_unpickle",
    "pandas._libs.tslibs.offsets": "Day Hour Minute MonthEnd QuarterEnd Second Week YearEnd",
    "pandas._libs.tslibs.timedeltas": "_timedelta_unpickle",
    "pandas._libs.tslibs.timestamps": "_unpickle_timestamp",
    "zoneinfo": "ZoneInfo",
}


class _Placeholder:
    """Records how a pickle constructs an object. Each global gets its own subclass."""

    global_name: str
    arguments: tuple[Any, ...]
    attributes: Any = None

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        placeholder = super().__new__(cls)
        placeholder.arguments = arguments
        return placeholder

    def __setstate__(self, attributes: Any) -> None:
        self.attributes = attributes


def _get_attribute(owner: Any, name: str) -> Any:
    """Replace `getattr`, which pickles use for the `ZoneInfo` constructor and for methods."""
    if owner is zoneinfo.ZoneInfo and name == "_unpickle":
        return lambda key, from_cache: zoneinfo.ZoneInfo(key)
    return type(name, (_Placeholder,), {"global_name": f"builtins.getattr(..., {name!r})"})


_REPLACED_GLOBALS = {
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),
    "builtins.bytes": lambda: b"",
    "builtins.getattr": _get_attribute,
    "copyreg._reconstructor": lambda cls, base, arguments: cls(*(arguments or ())),
    "numpy._core.multiarray._reconstruct": lambda cls, shape, dtype: np.empty(0, np.int8),
}


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.placeholder_types: dict[str, type] = {}

    def find_class(self, module: str, name: str) -> Any:
        module = _MODULE_ALIASES.get(module, module)
        global_name = f"{module}.{name}"
        if name in _ALLOWED_GLOBALS.get(module, "").split():
            return getattr(importlib.import_module(module), name)
        if global_name in _REPLACED_GLOBALS:
            return _REPLACED_GLOBALS[global_name]
        placeholder_type = type(name, (_Placeholder,), {"global_name": global_name})
        return self.placeholder_types.setdefault(global_name, placeholder_type)


def read_pickle(file: BinaryIO, resolver: KernelResolver) -> Any:
    """Read the pickle in `file`: a jaxkde object, or lists, tuples and dicts that hold some."""
    unpickler = _RestrictedUnpickler(file)
    content = unpickler.load()
    if not any(name.startswith("jaxkde.") for name in unpickler.placeholder_types):
        raise ValueError("the pickle holds no jaxkde object")
    return _convert_to_object(content, resolver)


def _convert_to_object(value: Any, resolver: KernelResolver, field_name: Any = None) -> Any:
    """Replace the placeholders in `value`, which lies outside any stored object."""
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(_convert_to_object(item, resolver, field_name) for item in value)
    if isinstance(value, dict):
        return {
            _convert_to_object(key, resolver): _convert_to_object(item, resolver)
            for key, item in value.items()
        }
    if isinstance(value, np.ndarray):
        if value.dtype == object:
            for index in np.ndindex(value.shape):
                value[index] = _convert_to_object(value[index], resolver)
        return value
    if isinstance(value, _Placeholder):
        module, _, name = value.global_name.rpartition(".")
        if value.global_name == _JAX_ARRAY_FUNCTION:
            return device_put(_convert_to_state(value, resolver))
        if module == _SKLEARN_MODULE and name in importlib.import_module(module).__all__:
            # The constructor supplies the default of any parameter that the pickle lacks.
            estimator = getattr(importlib.import_module(module), name)()
            for key, item in value.attributes.items():
                vars(estimator)[key] = _convert_to_object(item, resolver, key)
            return estimator
    return restore_state(_convert_to_state(value, resolver, field_name))


def _convert_to_state(value: Any, resolver: KernelResolver, field_name: Any = None) -> Any:
    """Replace the placeholders in `value`, a stored object or its field `field_name`."""
    if type(value) in (tuple, frozenset):
        return type(value)(_convert_to_state(item, resolver, field_name) for item in value)
    if isinstance(value, dict):
        if value["type"] == "custom_kernel":
            return _resolve_kernel(value["function"], value["is_log"], resolver)
        return {key: _convert_to_state(item, resolver, key) for key, item in value.items()}
    if isinstance(value, _Placeholder):
        if value.global_name == _RESTORE_FUNCTION:
            version, state = value.arguments
            validate_version(version)
            return _convert_to_state(state, resolver)
        if value.global_name in FORMAT0_CLASSES:
            fields = dict(enumerate(value.arguments)) | (value.attributes or {})
            return _convert_to_state(migrate_object(value.global_name, fields), resolver)
        if value.global_name == _JAX_ARRAY_FUNCTION:
            array = np.empty(0, np.int8)
            array.__setstate__(value.arguments[2])
            return array
    elif not (isinstance(value, type) and issubclass(value, _Placeholder)):
        return value
    # The caller's `Kernel` subclass, or a profile function as a scikit-learn parameter.
    if field_name in ("kernel", "factors"):
        return _resolve_kernel(value, False, resolver)
    raise ValueError(f"the pickle refers to {value.global_name}, which load does not import")


def _resolve_kernel(placeholder: Any, is_log: bool, resolver: KernelResolver) -> Kernel:
    name = getattr(placeholder, "__name__", "custom")
    return resolver.resolve_kernel((id(placeholder), is_log), name)
