"""The result of a bandwidth selection, its status codes and its warning."""

import enum

import jax.numpy as jnp
from jax import Array

from jaxkde._core.backend import device_put, pytree
from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.formatting import format_numbers, get_concrete_values
from jaxkde._estimators.model import Model


class Status(enum.IntEnum):
    """The termination status of a bandwidth selection.

    Attributes:
        CONVERGED: The bandwidth is a local minimum of the criterion, or the result of a rule.
        MAX_STEPS: The optimizer did not reach a minimum within `max_steps` steps.
        AT_BOUND: The criterion still decreases at a bound of the search in at least one column.
            A column of x that a regression or a conditional density smooths away has converged.
        NOT_FINITE: The criterion was not finite at any evaluated bandwidth, or a rule's result was
            not finite. The bandwidth is NaN.

    Example:
        >>> import jaxkde as jk
        >>> fit = jk.select_bandwidth(jk.kde([0, 1, 2, 3, 50]), "mlcv")
        >>> jk.Status(int(fit.status)).name
        'CONVERGED'
    """

    CONVERGED = 0
    MAX_STEPS = 1
    AT_BOUND = 2
    NOT_FINITE = 3


class ConvergenceWarning(UserWarning):
    """The warning for a bandwidth selection whose status is not `Status.CONVERGED`.

    A traced selection, such as one under `jax.jit`, cannot warn: check `Selection.status`.

    Example:
        >>> import warnings
        >>> import jaxkde as jk
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     fit = jk.select_bandwidth(jk.kde([0, 1, 3]), "bcv")
        >>> caught[-1].category is jk.ConvergenceWarning
        True
    """


@pytree
class Selection[M: Model]:
    """The result of `select_bandwidth`. It is a pytree.

    Attributes:
        model: The input model with the selected bandwidth.
        value: The criterion at the selected bandwidth, of shape (). NaN for a rule or a plug-in.
        status: An int32 code of shape (), to compare with the members of `Status`.
        steps: The number of optimizer steps, as int32 of shape (). Zero for a rule or a plug-in.
        history: The criterion at each step, padded with NaN to shape (max_steps,). Empty for a rule
            or a plug-in.
        merged_rows: Whether repeated rows were counted once, as a boolean of shape (). The built-in
            criteria, "auto" and "isj" do so where rounding does not explain the ties.
        used_fallback: Whether a column's width is a fallback and not the criterion's optimum, as a
            boolean of shape (): "auto" for a rounded column, or the oversmoothed width for "bcv".

    Example:
        >>> import jaxkde as jk
        >>> jk.select_bandwidth(jk.kde([0, 1, 2, 3, 50]), "normal")
        Selection(KDE(5 rows × 1, gaussian, h=16.67), by rule)
    """

    model: M
    value: Array
    status: Array
    steps: Array
    history: Array
    merged_rows: Array | bool = False
    used_fallback: Array | bool = False

    def __repr__(self) -> str:
        status, history = get_concrete_values(self.status), get_concrete_values(self.history)
        if status is None or status.ndim or history is None:
            return f"Selection({self.model}, status={format_numbers(self.status)})"
        flags = {"repeated rows merged": self.merged_rows, "fallback bandwidth": self.used_fallback}
        notes = "".join(f", {note}" for note, is_set in flags.items() if is_set)
        if not history.size:
            return f"Selection({self.model}, by rule{notes})"
        outcome = f"{Status(int(status)).name.lower().replace('_', ' ')} after {self.steps} steps"
        return f"Selection({self.model}, value={format_numbers(self.value)}, {outcome}{notes})"

    @property
    def bandwidth(self) -> Bandwidth:
        """The selected bandwidth, `model.bandwidth`."""
        return self.model.bandwidth

    @property
    def converged(self) -> Array:
        """Whether `status` is `Status.CONVERGED`, as a boolean array of shape ()."""
        return self.status == Status.CONVERGED


def make_rule_selection[M: Model](model: M, merged_rows: Array | bool = False) -> Selection[M]:
    """Make the result of a rule or a plug-in, which has no criterion and takes no steps."""
    factor = model.bandwidth.factor
    status = jnp.where(jnp.isfinite(factor).all(), Status.CONVERGED, Status.NOT_FINITE)
    nan = jnp.full((), jnp.nan, factor.dtype)
    flags = device_put(merged_rows), device_put(False)
    return Selection(model, nan, status.astype(jnp.int32), jnp.int32(0), nan[None][:0], *flags)
