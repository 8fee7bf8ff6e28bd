"""Optional dependencies."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Re-raise a failed import with the command that installs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f'{error.name} is missing; run: pip install "jaxkde[{extra}]"'
        raise ModuleNotFoundError(message, name=error.name) from error
