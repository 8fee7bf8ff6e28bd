"""Convert a state to the working precision.

A cast would round each part of a multi-float value separately, so those values are joined in
float64 and split again. Any array may have leading batch axes from `vmap`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxkde._core.backend import get_float_dtype
from jaxkde._core.extended_precision import join_pair, split_float, split_pair
from jaxkde._core.points import Points, compute_column_extremes, make_host_points

type State = dict[str, Any]

_RANGE_MESSAGE = "the model has values outside the float32 range; load it with jax_enable_x64"


def convert_precision(state: Any) -> Any:
    """Return `state` with every floating-point array in the working precision."""
    if type(state) is tuple:
        return tuple(map(convert_precision, state))
    if isinstance(state, dict):
        for field_name, convert in _CONVERTERS.get(state["type"], {}).items():
            if _needs_conversion(state[field_name]):
                state = state | convert(state)
        return {name: convert_precision(field) for name, field in state.items()}
    if not _needs_conversion(state):
        return state
    _validate_range(state)
    return state.astype(get_float_dtype())


def _needs_conversion(state: Any) -> bool:
    if isinstance(state, dict | tuple):
        return any(map(_needs_conversion, state.values() if isinstance(state, dict) else state))
    is_float_array = isinstance(state, np.ndarray) and state.dtype.kind == "f"
    return is_float_array and state.dtype != get_float_dtype()


def _validate_range(values: np.ndarray) -> np.ndarray:
    if (np.isfinite(values) & (abs(values) > np.finfo(get_float_dtype()).max)).any():
        raise ValueError(_RANGE_MESSAGE)
    return values


def _join_parts(high: np.ndarray, low: np.ndarray | None) -> np.ndarray:
    return _validate_range(join_pair(high, low, True))


def _convert_dataset(estimator: State) -> State:
    """Choose the origin as for new data, and express the points and the axes relative to it."""
    dataset, domain = estimator["dataset"], estimator["domain"]
    points, log_weights = dataset["points"], dataset["log_weights"]
    old_origin = points["origin"].astype(np.float64)
    positions = _join_parts(points["high"], points["low"]) + old_origin[..., None]
    batch_shape, size = positions.shape[:-2], positions.shape[-1]
    batch, counts = [], np.broadcast_to(points["count"], (*batch_shape, 2))
    for index in np.ndindex(batch_shape):
        stored = Points(points["origin"][index], points["high"][index], None, counts[index])
        rows = positions[index].T[: stored.get_concrete_length()]
        valid_rows = (
            rows if log_weights is None else rows[log_weights[index][: len(rows)] > -np.inf]
        )
        batch.append(make_host_points(rows, compute_column_extremes(valid_rows), size))

    def stack_batch(parts: list[Any]) -> Any:
        return None if parts[0] is None else np.reshape(parts, batch_shape + parts[0].shape)

    points = points | {
        name: stack_batch([getattr(element, name) for element in batch])
        for name in ("origin", "high", "low")
    }
    shifts = old_origin - points["origin"]
    axes = tuple(_convert_axis(axis, shifts[..., k]) for k, axis in enumerate(domain["axes"]))
    return {"dataset": dataset | {"points": points}, "domain": domain | {"axes": axes}}


def _convert_axis(axis: State, shift: np.ndarray) -> State:
    """Add `shift` to the positions of `axis`, and split each coordinate again."""
    converted = dict(axis)
    for name, field in axis.items():
        if not isinstance(field, dict):
            continue
        value, low = _join_parts(field["high"], field["low"]), field["low"]
        if axis["type"] == "bounded_axis" and low.dtype == np.float32:
            # Round outward, so that a float64 query at the original bound stays inside.
            rounding_error = np.where(low == 0, 0, abs(np.spacing(low)) / 2)
            value = value + (rounding_error if name == "upper" else -rounding_error)
        high, low = split_pair(value if name == "period" else value + shift, get_float_dtype())
        converted[name] = field | {"high": high, "low": low}
    return converted


def _convert_response_origin(estimator: State) -> State:
    high, low = estimator["response_origin"]
    parts = split_pair(_join_parts(high, low.reshape(high.shape)), get_float_dtype())
    return {"response_origin": (parts[0], parts[1].reshape(low.shape))}


def _convert_bins(bins: State) -> State:
    return {
        name: split_float(_validate_range(bins[name].sum(axis=-1, dtype=np.float64)))
        for name in bins.keys() & {"origin", "edges", "step"}
    }


def _convert_means(mixture: State) -> State:
    origin, remainder = split_pair(_validate_range(mixture["origin"]), get_float_dtype())
    return {"origin": origin, "offsets": mixture["offsets"] + remainder[..., None, :]}


def _convert_factor(bandwidth: State) -> State:
    """Cast H, and raise if all of it underflows."""
    if 0 < abs(bandwidth["factor"]).max(initial=0) < np.finfo(get_float_dtype()).tiny:
        raise ValueError(_RANGE_MESSAGE)
    return {"factor": convert_precision(bandwidth["factor"])}


# Per stored type: a field, and the function that converts it and the fields that depend on it.
_CONVERTERS: dict[str, dict[str, Callable[[State], State]]] = {
    "density_estimator": {"dataset": _convert_dataset},
    "conditional_estimator": {"dataset": _convert_dataset},
    "regression_estimator": {
        "dataset": _convert_dataset,
        "response_origin": _convert_response_origin,
    },
    "bins": {"origin": _convert_bins},
    "merged_bins": {"edges": _convert_bins},
    "normal_mixture": {"origin": _convert_means},
    "bandwidth": {"factor": _convert_factor},
}
