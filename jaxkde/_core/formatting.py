"""Formatting for reprs, including those of tracers and of `vmap` batches."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

_MAX_ITEMS = 6


def get_concrete_values(array: Any) -> np.ndarray | None:
    """Return `array` in NumPy, or None for a tracer or any other non-array pytree leaf."""
    is_concrete = isinstance(array, jax.Array | np.ndarray) and not isinstance(
        array, jax.core.Tracer
    )
    return np.asarray(jax.device_get(array)) if is_concrete else None


def format_list(items: Sequence[Any], format_item: Callable[[Any], str] = repr) -> str:
    """Format `items` as a list, truncated after `_MAX_ITEMS`."""
    ellipsis = ", ..." if len(items) > _MAX_ITEMS else ""
    return f"[{', '.join(map(format_item, items[:_MAX_ITEMS]))}{ellipsis}]"


def format_numbers(array: Any) -> str:
    """Format a scalar or vector to four significant digits, and any other array as its shape."""
    values = get_concrete_values(array)
    if values is None or values.ndim > 1:
        return f"<shape {tuple(array.shape)}>" if hasattr(array, "shape") else repr(array)
    return format_list(values.tolist(), "{:.4g}".format) if values.ndim else f"{values:.4g}"
