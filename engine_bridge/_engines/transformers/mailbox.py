"""Results on their way from the worker's thread to the event loop."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

from promptwire.inputs import EngineError, PromptwireError


class Mailbox:
    """Holds a step's results, so that the loop is woken once for a whole batch."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._open: set[asyncio.Queue[Any]] = set()
        self._pending: list[tuple[asyncio.Queue[Any], object]] = []
        self._closed: str | None = None

    @contextlib.contextmanager
    def address(self) -> Iterator[asyncio.Queue[Any]]:
        """On the loop: a queue for one request, which gets an error if the engine ends."""
        self._loop = asyncio.get_running_loop()
        inbox: asyncio.Queue[Any] = asyncio.Queue()
        self._open.add(inbox)  # before the check, so that a `close` in between sees it
        try:
            if self._closed is not None:
                raise EngineError(self._closed)
            yield inbox
        finally:
            self._open.discard(inbox)

    def post(self, inbox: asyncio.Queue[Any], item: object) -> None:
        """On the worker's thread, like `flush` and `close`."""
        self._pending.append((inbox, _translated(item) if isinstance(item, Exception) else item))

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        if pending and self._loop is not None:
            with contextlib.suppress(RuntimeError):  # The loop was closed with requests open.
                self._loop.call_soon_threadsafe(_deliver, pending)

    def close(self, failure: BaseException | None) -> None:
        self._closed = (
            "the engine is closed" if failure is None else f"the engine died: {failure!r}"
        )
        for inbox in self._open.copy():
            error = EngineError(self._closed)
            error.__cause__ = failure
            self.post(inbox, error)
        self.flush()


def _deliver(pending: list[tuple[asyncio.Queue[Any], object]]) -> None:
    for inbox, item in pending:
        inbox.put_nowait(item)


def _translated(error: Exception) -> Exception:
    if isinstance(error, PromptwireError):
        return error
    translated = EngineError(f"transformers failed: {type(error).__name__}: {error}")
    translated.__cause__ = error
    return translated
