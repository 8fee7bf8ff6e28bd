"""Match the custom kernels that a file refers to with those passed to `load`."""

from collections.abc import Hashable, Sequence

import jax.numpy as jnp
import numpy as np

from jaxkde._core.kernels import KERNELS_BY_NAME, Kernel
from jaxkde._core.multivariate_kernels import KernelLike, read_kernel

# Part of format 1. No radius is a round number, where a profile may be discontinuous.
_FINGERPRINT_RADII = 0.0137 * 1.5 ** np.arange(18)
_FINGERPRINT_TOLERANCE = 1e-4


def compute_fingerprint(kernel: Kernel) -> list[float]:
    """Evaluate the profile at fixed radii, relative to its maximum over them."""
    log_profile = np.asarray(kernel.log_profile(jnp.asarray(_FINGERPRINT_RADII**2)), np.float64)
    return np.exp(log_profile - np.nan_to_num(log_profile.max())).tolist()


class KernelResolver:
    """Assigns the distinct custom kernels in `kernel` to stored ones, in order of appearance."""

    def __init__(self, kernel: KernelLike | Sequence[KernelLike] | None) -> None:
        self._kernels: list[Kernel] = []
        self._assigned: dict[Hashable, Kernel] = {}
        if kernel is None:
            return
        for item in map(read_kernel, kernel if isinstance(kernel, list | tuple) else [kernel]):
            if item not in (*KERNELS_BY_NAME.values(), *self._kernels):
                self._kernels.append(item)
        if not self._kernels:
            raise ValueError(f"kernel is only for custom kernels; got {kernel!r}")

    def resolve_kernel(
        self, key: Hashable, name: str, fingerprint: list[float] | None = None
    ) -> Kernel:
        """Return the kernel for the stored kernel `name`, which `key` identifies in its file."""
        if key in self._assigned:
            return self._assigned[key]
        if len(self._assigned) == len(self._kernels):
            raise ValueError(
                f"the custom kernel {name!r} is not stored in the file; pass it again, as in "
                "load(path, kernel=jaxkde.kernels.custom(...)), or pass a list if there are several"
            )
        kernel = self._kernels[len(self._assigned)]
        if fingerprint is None:
            is_match = kernel.name == name or all(other.name != name for other in self._kernels)
        else:
            is_match = np.allclose(
                compute_fingerprint(kernel), fingerprint, 0, _FINGERPRINT_TOLERANCE
            )
        if not is_match:
            raise ValueError(f"kernel {kernel.name!r} differs from the saved kernel {name!r}")
        return self._assigned.setdefault(key, kernel)

    def validate_all_used(self) -> None:
        if unused := self._kernels[len(self._assigned) :]:
            raise ValueError(f"kernel includes {unused}, which the file does not use")
