"""The public `save` and `load`."""

import os
import secrets
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.multivariate_kernels import KernelLike
from jaxkde._estimators.discrete import Discrete
from jaxkde._estimators.histogram import Histogram
from jaxkde._estimators.model import Model
from jaxkde._selection.result import Selection
from jaxkde._serialization.custom_kernels import KernelResolver
from jaxkde._serialization.npz import encode_model, read_npz
from jaxkde._serialization.unpickling import read_pickle
from jaxkde.theory import NormalMixture

type Storable = Model | Histogram | Discrete | NormalMixture | Bandwidth | Selection

_ZIP_SIGNATURE = b"PK"


def save(path: str | os.PathLike[str], model: Storable) -> None:
    """Write a model to a versioned `.npz` file, which `numpy.load` opens without pickle.

    The file includes the model's data. If the call fails, an existing file is unchanged.

    Args:
        path: The file to create or replace. No suffix is added.
        model: Any model, a `Bandwidth` or a `Selection`, or a batch of them from `jax.vmap`.

    Raises:
        TypeError: If `model` has another type or is traced, or if it has a custom engine or a
            column name or label of an unsupported type.

    Example:
        >>> import tempfile
        >>> import jaxkde as jk
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     jk.save(f"{directory}/model.npz", jk.kde([1, 2, 4, 7], 0.5))
        ...     jk.load(f"{directory}/model.npz")
        KDE(4 rows × 1, gaussian, h=0.5)
    """
    members = encode_model(model)
    # Replace the target of a symbolic link, not the link.
    target = Path(path).resolve()
    temporary_path = target.with_name(f".jaxkde-{secrets.token_hex(8)}.tmp")
    try:
        with temporary_path.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            np.savez(file, allow_pickle=False, **members)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, target)
    finally:
        temporary_path.unlink(missing_ok=True)


def load(
    path: str | os.PathLike[str], *, kernel: KernelLike | Sequence[KernelLike] | None = None
) -> Any:
    """Read a file that `save` wrote, or a pickle of jaxkde objects from any release.

    Args:
        path: The file to read.
        kernel: The model's custom kernel, whose function no file stores. For several, a list in
            column order, such as the one that was passed to `kde`.

    Returns:
        The stored object, with its arrays on the default device in the working precision.

    Raises:
        ValueError: If the file is damaged, is not a jaxkde file or has a newer format, or if
            `kernel` is missing or does not match the file.

    Example:
        >>> import tempfile
        >>> import jax.numpy as jnp, jaxkde as jk
        >>> triangle = jk.kernels.custom(lambda u: jnp.maximum(1 - u, 0))
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     jk.save(f"{directory}/model.npz", jk.kde([1, 2, 4, 7], 2.0, kernel=triangle))
        ...     model = jk.load(f"{directory}/model.npz", kernel=triangle)
        >>> round(float(model.pdf(3)), 4)
        0.125
    """
    resolver = KernelResolver(kernel)
    with Path(path).open("rb") as file:
        read_file = read_npz if file.peek().startswith(_ZIP_SIGNATURE) else read_pickle
        try:
            model = read_file(file, resolver)
            resolver.validate_all_used()
        except ImportError:
            raise
        except Exception as error:  # zipfile and pickle raise many types for malformed input.
            reason = (
                str(error)
                if type(error) is ValueError
                else f"it is damaged or is not a jaxkde file ({type(error).__name__}: {error})"
            )
            raise ValueError(f"cannot load {os.fspath(path)!r}: {reason}") from error
    return model
