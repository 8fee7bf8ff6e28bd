"""The built-in kernels, the `Kernel` base class, and `custom` for user-defined profiles."""

from jaxkde._core.kernels import (
    Kernel,
    biweight,
    custom,
    epanechnikov,
    gaussian,
    triweight,
    uniform,
)

__all__ = ["Kernel", "biweight", "custom", "epanechnikov", "gaussian", "triweight", "uniform"]
