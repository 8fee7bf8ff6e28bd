"""Plots with matplotlib. Each function draws on `ax`, or on the current axes, and returns it."""

from jaxkde._core.optional_dependencies import require_extra

with require_extra("plot"):
    from jaxkde.plot._corner import corner
    from jaxkde.plot._curves import categories, density, regression
    from jaxkde.plot._diagnostics import criterion, history, tradeoff
    from jaxkde.plot._surfaces import contour, heatmap

__all__ = [
    "categories",
    "contour",
    "corner",
    "criterion",
    "density",
    "heatmap",
    "history",
    "regression",
    "tradeoff",
]
