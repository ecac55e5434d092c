"""An event loop on a thread of its own, for blocking callers, also inside a notebook's loop."""

import asyncio
import concurrent.futures
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from typing import TypeVar

from promptwire.inputs._errors import EngineError, UnsupportedError

CLOSED = "the bridge is closed"

_T = TypeVar("_T")


class LoopThread:
    """An event loop that runs on its own thread, and that other threads hand coroutines to."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._closed = False
        # Held from the check that the loop is open until the work is on it. A generator that the
        # garbage collector closes in between takes it again, on the same thread.
        self._lock = threading.RLock()
        self._thread = threading.Thread(target=self._serve, name="promptwire-loop", daemon=True)
        self._thread.start()

    def run(self, coroutine: Coroutine[object, None, _T]) -> _T:
        """Wait for a coroutine. Ctrl-C cancels it."""
        if threading.current_thread() is self._thread:
            coroutine.close()
            raise UnsupportedError(
                "a blocking Bridge cannot be called from its own loop; "
                "drive it with a plain generator, or use AsyncBridge"
            )
        future = self._submit(coroutine)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise EngineError(CLOSED) from None
        finally:
            with suppress(RuntimeError):  # The loop has just closed.
                future.cancel()

    def iterate(self, items: AsyncGenerator[_T, None]) -> Generator[_T, None, None]:
        """Read an async generator. Closing the plain one closes it."""
        # After Ctrl-C the cancelled step may still be unwinding when the close arrives.
        one_at_a_time = asyncio.Lock()

        async def step() -> list[_T]:
            async with one_at_a_time:
                async for item in items:
                    return [item]
                return []

        async def close() -> None:
            async with one_at_a_time:
                await items.aclose()

        try:
            while stepped := self.run(step()):
                yield stepped[0]
        finally:
            with suppress(EngineError):  # A closed loop has closed its generators.
                self._run_or_leave(close())

    def close(self, last: Callable[[], Awaitable[None]]) -> None:
        """Run a last coroutine, then end the loop. A second call does nothing."""

        async def finish() -> None:
            try:
                await last()
            finally:
                with self._lock:
                    self._closed = True
                # After this task has ended, so that its caller gets its outcome.
                self._loop.call_soon(self._stopping.set)

        with suppress(EngineError):
            self._run_or_leave(finish())

    def _run_or_leave(self, coroutine: Coroutine[object, None, None]) -> None:
        # The garbage collector may ask for a clean-up on the loop's own thread, which cannot wait.
        if threading.current_thread() is self._thread:
            self._submit(coroutine)
        else:
            self.run(coroutine)

    def _submit(self, coroutine: Coroutine[object, None, _T]) -> "concurrent.futures.Future[_T]":
        with self._lock:
            if self._closed or not self._thread.is_alive():
                coroutine.close()
                raise EngineError(CLOSED)
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def _serve(self) -> None:
        # On leaving, the runner cancels what still runs, so that no caller waits for ever.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopping.wait())
