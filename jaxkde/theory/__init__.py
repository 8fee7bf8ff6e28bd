"""The error of kernel estimators and histograms when the true density is known."""

from jaxkde.theory._asymptotic import amise, inefficiency, roughness
from jaxkde.theory._integrated import miae, mise
from jaxkde.theory._ise import ise
from jaxkde.theory._marron_wand import marron_wand
from jaxkde.theory._mixture import NormalMixture
from jaxkde.theory._optimum import optimal_bandwidth
from jaxkde.theory._pointwise import bias, mse, variance

__all__ = [
    "NormalMixture",
    "amise",
    "bias",
    "inefficiency",
    "ise",
    "marron_wand",
    "miae",
    "mise",
    "mse",
    "optimal_bandwidth",
    "roughness",
    "variance",
]
