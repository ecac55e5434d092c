"""Carries results from the worker thread to the event loop."""

import asyncio
import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

from promptwire.inputs import EngineError, PromptwireError


class Inbox:
    """The results of one request. The worker thread posts them, and the event loop reads them."""

    def __init__(self, pending: list[tuple["Inbox", object]]) -> None:
        self._pending = pending
        self.queue: asyncio.Queue[object] = asyncio.Queue()

    def post(self, item: object) -> None:
        """Add a result or an exception. It is delivered by the mailbox's next `flush`."""
        if isinstance(item, Exception):
            _drop_frames(item)
        if isinstance(item, Exception) and not isinstance(item, PromptwireError):
            cause, item = item, EngineError(f"transformers failed: {type(item).__name__}: {item}")
            item.__cause__ = cause
        self._pending.append((self, item))

    async def get(self) -> Any:
        """Wait for the next result, and raise it if it is an exception."""
        item = await self.queue.get()
        if isinstance(item, Exception):
            raise item
        return item


class Mailbox:
    """The inboxes of all open requests.

    It collects the results of a whole step, so that the event loop is woken once for a batch.
    `open_inbox` is called on the event loop, and the other methods on the worker thread.
    """

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._open: set[Inbox] = set()
        self._pending: list[tuple[Inbox, object]] = []
        self._closed: str | None = None

    @contextlib.contextmanager
    def open_inbox(self) -> Iterator[Inbox]:
        """An inbox for one request. It receives an `EngineError` if the engine ends."""
        self._loop = asyncio.get_running_loop()
        inbox = Inbox(self._pending)
        self._open.add(inbox)  # before the check, so that a `close` in between sees it
        try:
            if self._closed is not None:
                raise EngineError(self._closed)
            yield inbox
        finally:
            self._open.discard(inbox)

    def flush(self) -> None:
        """Deliver everything that has been posted."""
        if self._pending and self._loop is not None:
            with contextlib.suppress(RuntimeError):  # The loop was closed with requests open.
                self._loop.call_soon_threadsafe(_deliver, self._pending.copy())
        self._pending.clear()

    def close(self, failure: BaseException | None) -> None:
        """Fail all open and later requests. `failure` is what ended the worker, if anything."""
        self._closed = f"the engine died: {failure!r}" if failure else "the engine is closed"
        for inbox in self._open.copy():
            error = EngineError(self._closed)
            error.__cause__ = failure
            inbox.post(error)
        self.flush()


def _drop_frames(error: BaseException | None) -> None:
    """Turn the tracebacks of an error and its causes into notes, as their frames hold tensors."""
    pending, seen = [error], set()
    while pending:
        if (error := pending.pop()) is None or id(error) in seen:
            continue
        seen.add(id(error))
        if error.__traceback__ is not None and not isinstance(error, PromptwireError):
            frames = "".join(traceback.format_tb(error.__traceback__))
            error.add_note(f"Raised on the engine's thread:\n{frames.rstrip()}")
        error.__traceback__ = None
        pending += [error.__cause__, error.__context__]


def _deliver(pending: list[tuple[Inbox, object]]) -> None:
    for inbox, item in pending:
        inbox.queue.put_nowait(item)
