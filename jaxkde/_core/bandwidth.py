"""The bandwidth H: scalar, diagonal or full."""

from collections.abc import Hashable
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._core.backend import (
    AnyArray,
    get_float_dtype,
    get_namespace,
    is_on_host,
    is_traced,
    pytree,
    static_field,
    to_device,
    to_float64_on_host,
)
from jaxkde._core.containers import get_index, get_labels, has_default_labels
from jaxkde._core.conversion import read_numbers
from jaxkde._core.formatting import format_numbers, get_concrete_values
from jaxkde._core.numerics import floor_power_of_two, matmul, nan_unless, safe_log, stop_gradient
from jaxkde._core.type_aliases import Numbers

# The asymmetry that rounding may leave in a covariance, relative to the standard deviations.
_SYMMETRY_TOLERANCE = 1e-5


@pytree
class Bandwidth:
    """The scale matrix H in K(H⁻¹ (x - xᵢ)) / |H|, as an immutable pytree.

    Construct one with `from_scale`, `from_covariance` or `from_unconstrained`.

    Attributes:
        factor: H, shape (d, d); or its diagonal, shape (d,), if `is_diagonal`.
        rotation_known: False if only H Hᵀ was given and it may be non-diagonal. That leaves the
            rotation of H undetermined, and a product kernel depends on the rotation.
        names: The labels of a series or frame that it was constructed from, or None. A model
            matches them to its column names, and holds H in its own column order without them.

    Example:
        >>> import jaxkde as jk
        >>> jk.Bandwidth.from_covariance([[4.0, 3.0], [3.0, 9.0]])
        Bandwidth(h=[2, 3], correlation=0.50)
    """

    factor: Array
    rotation_known: bool = static_field(default=True)
    names: tuple[Hashable, ...] | None = static_field(default=None)

    def __repr__(self) -> str:
        return f"Bandwidth({self.describe()})"

    def describe(self) -> str:
        """Format the bandwidth for a repr or a progress bar.

        Returns:
            The widths, with the correlation of a 2 × 2 matrix; only the shape if H is traced.

        Example:
            >>> import jaxkde as jk
            >>> jk.Bandwidth.from_scale([2, 3]).describe()
            'h=[2, 3]'
        """
        factor = get_concrete_values(self.factor)
        if factor is None or factor.shape not in (factor.shape[:1], factor.shape[:1] * 2):
            return f"H={format_numbers(self.factor)}"
        if factor.ndim < 2:
            return f"h={format_numbers(factor.squeeze())}"
        with np.errstate(invalid="ignore"):
            h = compute_row_norms(factor)
            correlations = (factor / h[:, None]) @ (factor / h[:, None]).T
        suffix = f"correlation={correlations[0, 1]:.2f}" if len(h) == 2 else "full"
        return f"h={format_numbers(h)}, {suffix}"

    @classmethod
    def from_scale(cls, scale: Numbers) -> Self:
        """Construct a bandwidth from the scale matrix H.

        Args:
            scale: A positive number; the diagonal of H, shape (d,); or H, shape (d, d), which
                must be positive definite, or triangular with a positive diagonal. The labels of
                a series or frame are matched to the column names of the data.

        Returns:
            The bandwidth. It is NaN if `scale` is traced and invalid.

        Raises:
            ValueError: If `scale` is concrete and invalid.

        Example:
            >>> import jaxkde as jk
            >>> jk.Bandwidth.from_scale([[2, 0], [1, 1]]).covariance.tolist()
            [[4.0, 2.0], [2.0, 2.0]]
        """
        scale, names = _read_vector_or_matrix(scale, "the bandwidth")
        xp = get_namespace(scale)
        if scale.ndim == 1:
            factor = validate_factor(scale, xp.all(scale > 0), "the bandwidth must be positive")
            return cls(factor, names=names)
        is_triangular = xp.all(xp.triu(scale, 1) == 0) | xp.all(xp.tril(scale, -1) == 0)
        _, is_definite = _compute_cholesky(stop_gradient(scale + scale.T))
        is_valid = (is_triangular & xp.all(xp.diag(scale) > 0)) | is_definite
        factor = validate_factor(scale, is_valid, "the scale matrix H must be positive definite")
        return cls(factor, names=names)

    @classmethod
    def from_covariance(cls, covariance: Numbers) -> Self:
        """Construct a bandwidth from H Hᵀ, the parametrisation of SciPy and R's ks.

        Args:
            covariance: A positive number; variances, shape (d,); or a symmetric positive
                definite matrix, shape (d, d). The labels of a series or frame are matched to the
                column names of the data.

        Returns:
            The bandwidth whose H is the lower Cholesky factor. It is NaN if `covariance` is
            traced and invalid.

        Raises:
            ValueError: If `covariance` is concrete and invalid.

        Example:
            >>> import jaxkde as jk
            >>> jk.Bandwidth.from_covariance([4, 9])
            Bandwidth(h=[2, 3])
        """
        covariance, names = _read_vector_or_matrix(covariance, "the covariance")
        xp = get_namespace(covariance)
        if covariance.ndim == 1:
            is_positive, message = xp.all(covariance > 0), "the variances must be positive"
            return cls(validate_factor(xp.sqrt(abs(covariance)), is_positive, message), names=names)
        cholesky_factor, is_definite = _compute_cholesky((covariance + covariance.T) / 2)
        deviations = xp.sqrt(abs(xp.diag(covariance)))
        # Only the symmetric part of a traced matrix is used, so a single entry can be perturbed.
        is_symmetric = is_traced(covariance) or xp.all(
            abs(covariance - covariance.T) <= _SYMMETRY_TOLERANCE * xp.outer(deviations, deviations)
        )
        message = "the covariance must be symmetric and positive definite"
        is_diagonal = xp is np and not np.tril(cholesky_factor, -1).any()
        factor = validate_factor(cholesky_factor, is_definite & is_symmetric, message)
        return cls(factor, rotation_known=is_diagonal, names=names)

    @classmethod
    def from_unconstrained(cls, parameters: Numbers) -> Self:
        """Construct a bandwidth from real parameters, for training by gradient descent.

        Args:
            parameters: The log widths, shape (d,). Or a matrix P of shape (d, d), which gives the
                lower triangular H with Hᵢᵢ = exp(Pᵢᵢ) and Hᵢⱼ = Hᵢᵢ Pᵢⱼ for j < i. Entries above
                the diagonal are unused, and have zero gradient.

        Returns:
            A diagonal or full bandwidth. Like `from_covariance`, a full one fixes only H Hᵀ.

        Raises:
            ValueError: If `parameters` are concrete, and not finite or so large that H overflows.

        Example:
            >>> import jaxkde as jk
            >>> jk.Bandwidth.from_unconstrained([[0, 0], [-3, 0]]).scale.tolist()
            [[1.0, 0.0], [-3.0, 1.0]]
        """
        parameters, names = _read_vector_or_matrix(parameters, "the parameters")
        xp, is_full = get_namespace(parameters), parameters.ndim == 2
        with np.errstate(over="ignore", invalid="ignore"):
            widths = xp.exp(get_diagonal(parameters))
            factor = apply_shear(widths, xp.tril(parameters, -1)) if is_full else widths
        message = "the widths exp(parameters) must be positive"
        return cls(validate_factor(factor, xp.all(widths > 0), message), not is_full, names)

    def to_unconstrained(self) -> Array:
        """Convert to the parameters of `from_unconstrained`, in the order of the columns.

        A change of a column's unit only adds a constant to its log width, so a learning rate does
        not depend on the units of the data.

        Returns:
            The log widths, shape (d,), if `is_diagonal`. Otherwise shape (d, d): the log diagonal
            of the Cholesky factor of H Hᵀ, with the dimensionless shears below it and zeros above.

        Example:
            >>> import jaxkde as jk
            >>> jk.Bandwidth.from_scale([[1, 0], [2, 1]]).to_unconstrained().round(4).tolist()
            [[0.0, 0.0], [2.0, 0.0]]
        """
        factor = to_float64_on_host(self.factor)
        xp = get_namespace(factor)
        if self.is_diagonal:
            return to_device(safe_log(factor))
        lower = compute_cholesky_factor(factor)
        widths = get_diagonal(lower)
        # Rescaled, so that the derivative of the quotient overflows at no scale.
        units = stop_gradient(widths)
        shears = (lower / units[:, None]) / (widths / units)[:, None]
        return to_device(xp.tril(shears, -1) + xp.diag(xp.log(widths)))

    @property
    def is_diagonal(self) -> bool:
        """Whether H is stored as its diagonal. False for any (d, d) input, whatever its values."""
        return self.factor.ndim == 1

    @property
    def scale(self) -> Array:
        """H as given, or the lower Cholesky factor of a given covariance; shape (d, d)."""
        return to_matrix(self.factor)

    @property
    def covariance(self) -> Array:
        """H Hᵀ, shape (d, d), which is the covariance of a Gaussian kernel."""
        return matmul(self.scale, self.scale.T)

    @property
    def h(self) -> Array:
        """The width of each column: the square root of the diagonal of H Hᵀ, shape (d,)."""
        if self.is_diagonal:
            return self.factor
        factor = np.asarray(self.factor) if is_on_host(self) else self.factor
        return to_device(compute_row_norms(factor))

    def to_diagonal(self, message: str) -> "Bandwidth":
        """Convert a diagonal H to the storage of shape (d,).

        Args:
            message: The error message for an H that is not diagonal.

        Returns:
            An equal bandwidth for which `is_diagonal` is true.

        Raises:
            ValueError: If H has nonzero off-diagonal entries, or is a traced matrix with d > 1.

        Example:
            >>> import jaxkde as jk
            >>> bandwidth = jk.Bandwidth.from_scale([[2, 0], [0, 3]])
            >>> bandwidth.to_diagonal("H must be diagonal").factor.tolist()
            [2.0, 3.0]
        """
        if self.is_diagonal:
            return self
        if len(self.factor) == 1:
            return Bandwidth(self.factor[0], names=self.names)
        matrix = None if is_traced(self) else np.asarray(self.factor)
        if matrix is None or (matrix != np.diag(np.diag(matrix))).any():
            raise ValueError(message)
        return Bandwidth(to_device(np.diag(matrix)), names=self.names)

    def inverse(self) -> Array:
        """Invert H, with its rows rescaled so that columns of any magnitude are accurate.

        Returns:
            H⁻¹, shape (d, d).

        Example:
            >>> import jaxkde as jk
            >>> jk.Bandwidth.from_scale([2, 4]).inverse().diagonal().tolist()
            [0.5, 0.25]
        """
        row_scales = floor_power_of_two(1 / self.h)
        return jnp.linalg.inv(self.scale * row_scales[:, None]) * row_scales[None]

    def log_volume(self) -> Array | np.float64:
        """Compute the log determinant of H.

        Returns:
            log |H|, a scalar; in NumPy float64 if H is on the host.

        Example:
            >>> import jaxkde as jk
            >>> round(float(jk.Bandwidth.from_scale([2, 4]).log_volume()), 4)
            2.0794
        """
        factor: AnyArray = np.asarray(self.factor, np.float64) if is_on_host(self) else self.factor
        xp = get_namespace(factor)
        if self.is_diagonal:
            return xp.log(factor).sum()
        # JAX expands the determinant of a small matrix into products, which can overflow.
        row_maxima = stop_gradient(abs(factor).max(axis=1))
        return xp.linalg.slogdet(factor * (1 / row_maxima)[:, None])[1] + xp.log(row_maxima).sum()


def to_matrix(factor: AnyArray) -> AnyArray:
    """Expand a diagonal of shape (d,) to shape (d, d), and return a matrix unchanged."""
    return get_namespace(factor).diag(factor) if factor.ndim == 1 else factor


def get_diagonal(factor: AnyArray) -> AnyArray:
    return factor if factor.ndim == 1 else factor.diagonal()


def apply_shear(widths: AnyArray, shears: AnyArray) -> AnyArray:
    """Compute diag(`widths`) (I + `shears`), for strictly lower triangular (d, d) `shears`."""
    return widths[:, None] * (get_namespace(shears).eye(len(widths), dtype=shears.dtype) + shears)


def permute_columns(bandwidth: Bandwidth, order: list[int]) -> Bandwidth:
    """Return the unlabelled bandwidth whose column k is column `order[k]` of `bandwidth`."""
    factor = to_float64_on_host(bandwidth.factor)[np.array(order)]
    if factor.ndim == 2 and bandwidth.rotation_known:
        factor = factor[:, np.array(order)]
    elif factor.ndim == 2:
        factor = compute_cholesky_factor(factor)
    return Bandwidth(to_device(factor), bandwidth.rotation_known)


def compute_cholesky_factor(factor: AnyArray) -> AnyArray:
    """Compute the Cholesky factor of H Hᵀ, without the digits that forming H Hᵀ would lose."""
    xp, h = get_namespace(factor), stop_gradient(compute_row_norms(factor))[:, None]
    lower = xp.linalg.qr((factor / h).T)[1].T
    return h * lower * xp.sign(xp.diag(lower))[None]


def compute_relative_widths(base: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """Compute the singular values of `base`⁻¹ `factor`: the principal width ratios, shape (d,)."""
    base, factor = to_matrix(base), to_matrix(factor)
    row_maxima = abs(base).max(axis=1, keepdims=True)
    return np.linalg.svd(np.linalg.solve(base / row_maxima, factor / row_maxima), compute_uv=False)


def compute_row_norms(matrix: AnyArray) -> AnyArray:
    """Compute the Euclidean norm of each row, rescaled so that no square overflows."""
    row_maxima = stop_gradient(abs(matrix).max(axis=1))
    return row_maxima * get_namespace(matrix).sqrt(
        ((matrix / row_maxima[:, None]) ** 2).sum(axis=1)
    )


def _read_vector_or_matrix(
    values: Numbers, label: str
) -> tuple[AnyArray, tuple[Hashable, ...] | None]:
    """Return `values` and their labels. The rows of a frame are put in the order of its columns."""
    array = read_numbers(values, label)
    if array.ndim > 2 or array.size == 0 or (array.ndim == 2 and len(set(array.shape)) > 1):
        raise ValueError(
            f"{label} must be a number, a vector or a square matrix; got shape {array.shape}"
        )
    array = array.reshape(1) if array.ndim == 0 else array
    names, index = get_labels(values), get_index(values)
    if names and index is not None and array.ndim == 2:
        row_names = tuple(index)
        if set(row_names) == set(names):
            array = array[[row_names.index(name) for name in names]]
        elif has_default_labels(names):
            names = row_names
        elif not has_default_labels(row_names):
            raise ValueError(
                f"{label} must have the same labels on its rows and columns; got {list(row_names)} "
                f"and {list(names)}"
            )
    return array.astype(np.float64) if isinstance(array, np.ndarray) else array, names


def _compute_cholesky(matrix: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return the lower Cholesky factor, and whether `matrix` is positive definite."""
    xp = get_namespace(matrix)
    try:
        cholesky_factor = xp.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return matrix, np.False_
    # Rounding can leave a singular matrix with a pivot just above zero.
    return cholesky_factor, xp.all(
        xp.diag(cholesky_factor) ** 2 > 4 * xp.finfo(cholesky_factor.dtype).eps * xp.diag(matrix)
    )


def validate_factor(factor: AnyArray, is_valid: AnyArray, message: str) -> Array:
    """Convert H to the working precision. If it is invalid, raise; or return NaN if traced."""
    xp, limits = get_namespace(factor), np.finfo(get_float_dtype())
    is_valid = is_valid & xp.all(xp.isfinite(factor))
    if is_traced(is_valid):
        return nan_unless(is_valid, to_device(factor))
    if not is_valid:
        raise ValueError(f"{message} and finite")
    widths = abs(stop_gradient(factor)).reshape(len(factor), -1).max(axis=1)
    if not is_traced(widths) and not xp.all((widths >= limits.tiny) & (widths <= limits.max / 4)):
        raise ValueError(
            f"{limits.dtype} cannot represent a bandwidth of {widths}; rescale the data or set "
            "jax_enable_x64"
        )
    return to_device(factor)
