"""Read scalar options: counts and probabilities."""

import math
import numbers
from typing import Any

from jaxkde._core.backend import (
    AnyArray,
    is_traced,
)
from jaxkde._core.conversion import read_numbers
from jaxkde._core.numerics import nan_unless


def read_positive_integer(value: Any, argument_name: str, max_value: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(
            f"{argument_name} must be a positive integer, static under jit; got {value!r}"
        )
    if int(value) > max_value:
        raise ValueError(f"{argument_name} must be at most {max_value:,}; got {value:,}")
    return int(value)


def read_probabilities(values: Any, name: str, closed: bool) -> AnyArray:
    """Validate `values` in [0, 1] if `closed`, else in (0, 1).

    An invalid value raises a `ValueError` that mentions `name`, or becomes NaN when traced.
    """
    probabilities = read_numbers(values, name)
    invalid = (
        (probabilities < 0) | (probabilities > 1)
        if closed
        else ~((probabilities > 0) & (probabilities < 1))
    )
    if is_traced(probabilities):
        return nan_unless(~invalid, probabilities)
    if invalid.any():
        raise ValueError(
            f"{name} must lie between 0 and 1; got {probabilities[invalid].reshape(-1)[0]}"
        )
    return probabilities
