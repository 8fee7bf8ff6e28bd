"""The Gaussian H that minimizes the AMISE, given the density's curvature."""

import math
from collections.abc import Callable

from jaxkde._core.backend import AnyArray, get_namespace
from jaxkde._core.loops import repeat_step
from jaxkde._core.numerics import matmul, stop_gradient
from jaxkde._selection.rules import floor_diagonal

# Each fixed-point step at least halves the error in the shape of H.
_FIXED_POINT_STEPS = 30


def minimize_amise(
    curvature: Callable[[AnyArray], AnyArray],
    effective_size: AnyArray,
    base_factor: AnyArray,
    structure: str,
) -> AnyArray:
    """Compute the Cholesky factor of V that minimizes (4π)^(-d/2) / (n √|V|) + tr(V Ψ(V)) / 4.

    `curvature` is Ψ(V)_ij = Σ ψ_ijkl V_kl for data whitened by the lower-triangular `base_factor`.
    The result has shape (d, d) and is in the data's units.
    """
    xp, d = get_namespace(effective_size, base_factor), len(base_factor)
    eye = xp.eye(d, dtype=base_factor.dtype)

    def bias(root: AnyArray) -> AnyArray:
        """Compute rootᵀ Ψ(V) root, which is a multiple of the identity at the optimal shape."""
        return matmul(root.T, matmul(curvature(matmul(root, root.T)), root))

    def update_shape(root: AnyArray) -> AnyArray:
        bias_matrix = bias(root) if structure == "full" else bias(root) * eye
        return matmul(
            root, xp.linalg.cholesky(xp.linalg.inv(eye + d * bias_matrix / bias_matrix.trace()) * 2)
        )

    root = eye
    if structure != "full":
        widths = xp.diag(base_factor)
        root = xp.linalg.inv(base_factor / widths[:, None])
        root = (
            root * (stop_gradient(widths.min()) / widths)[None] if structure == "scalar" else root
        )
    if structure != "scalar":
        root = repeat_step(xp, update_shape, root, _FIXED_POINT_STEPS)
    log_variance = math.log(d * (4 * math.pi) ** (-d / 2)) - xp.log(xp.diag(root)).sum()
    log_width = (log_variance - xp.log(effective_size) - xp.log(bias(root).trace())) / (d + 4)
    return matmul(base_factor, root) * xp.exp(log_width)


def apply_floor(factor: AnyArray, structure: str, floor: AnyArray) -> AnyArray:
    """Clip the diagonal of `factor` at `floor`. Return shape (d, d) if full, otherwise (d,)."""
    xp = get_namespace(factor, floor)
    if structure == "full":
        return floor_diagonal(factor, floor)
    widths = xp.maximum(xp.diag(factor), floor)
    return widths if structure == "diagonal" else xp.broadcast_to(widths.max(), widths.shape)
