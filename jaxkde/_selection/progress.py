"""The progress bar of a search whose loops run in Python."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxkde._core.bandwidth import Bandwidth
from jaxkde._core.optional_dependencies import require_extra

# Receives the current H and the number of evaluations since its last call.
type ProgressCallback = Callable[[Any, int], None]

_EXPECTED_EVALUATIONS = 30


def ignore_progress(factor: Any, evaluation_count: int) -> None:
    """Display nothing. A search with a callback runs in Python, where Ctrl-C can stop it."""


@contextlib.contextmanager
def show_progress_bar() -> Iterator[ProgressCallback]:
    """Open a bar, and yield the callback that advances it and displays H."""
    with require_extra("progress"):
        from tqdm.auto import tqdm

    def advance_bar(factor: Any, evaluation_count: int) -> None:
        bar.total = max(bar.total, int(1.2 * (bar.n + evaluation_count)))
        bar.set_postfix_str(Bandwidth(np.asarray(factor)).describe(), refresh=False)  # type: ignore[arg-type]
        bar.update(evaluation_count)

    with tqdm(desc="selecting", total=_EXPECTED_EVALUATIONS) as bar:
        yield advance_bar
        bar.total = bar.n
