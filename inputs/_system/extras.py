"""Imports of optional libraries, with the install command when one is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from promptwire.inputs._errors import UnsupportedError


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import in the block into an error that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f"{purpose} needs {error.name}, which is not installed; "
            f'in a clone of promptwire, run: pip install ".[{extra}]"'
        ) from error
