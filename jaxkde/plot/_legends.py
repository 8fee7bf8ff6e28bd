"""Distinct colors and a legend for the groups of a plot."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

from jaxkde.plot._axes import LITERAL_TEXT

_MAX_GROUP_COUNT = 60
_MAX_LEGEND_ROWS = 10
# The weights of red, green and blue in luma.
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
# Added colors have a luma in this range, so that they are visible on white and on black.
_MIN_LUMA, _MAX_LUMA = 0.15, 0.75


def require_level_count(count: int) -> None:
    if count > _MAX_GROUP_COUNT:
        raise ValueError(
            f"{count} categories exceed the limit of {_MAX_GROUP_COUNT} in one plot; "
            "merge or drop some"
        )


def choose_colors(ax: Axes, count: int) -> list[Any]:
    """Take `count` colors from the cycle of `ax`, and add distinct ones where it would repeat."""
    colors = []
    for _ in range(count):
        (line,) = ax.plot([], [])
        line.remove()
        colors.append(line.get_color())
    colors = list({to_rgb(color): color for color in colors}.values())
    candidates = np.indices((9, 9, 9)).reshape(3, -1).T / 8
    lumas = candidates @ _LUMA_WEIGHTS
    candidates = candidates[(lumas > _MIN_LUMA) & (lumas < _MAX_LUMA)]
    while len(colors) < count:  # Add the candidate that is farthest from all colors so far.
        differences = candidates[:, None] - np.array([to_rgb(color) for color in colors])[None]
        distances = differences**2 @ np.sqrt(_LUMA_WEIGHTS)
        colors.append(tuple(candidates[distances.min(axis=1).argmax()].tolist()))
    return colors


def add_legend(
    ax: Axes, handles: Sequence[Any], labels: Sequence[Hashable], title: Hashable | None
) -> None:
    """Add a legend with one entry per handle, whose texts are not parsed as mathtext."""
    column_count = -(-len(labels) // _MAX_LEGEND_ROWS)
    compact_style: Any = {"fontsize": "x-small", "handlelength": 1, "columnspacing": 1}
    # matplotlib would hide a label that starts with an underscore, so the texts are set later.
    legend = ax.legend(
        handles,
        [" "] * len(labels),
        title=None if title is None else str(title),
        ncols=column_count,
        **(compact_style if column_count > 1 else {}),
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=str(label), **LITERAL_TEXT)
    legend.get_title().set(**LITERAL_TEXT)
