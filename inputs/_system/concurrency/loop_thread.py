"""An event loop on a thread of its own, for blocking callers, also inside a notebook's loop."""

import asyncio
import os
import queue
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from typing import Generic, TypeVar

from promptwire.inputs._errors import EngineError, UnsupportedError

CLOSED = "the bridge is closed"

_T = TypeVar("_T")
_UNWIND_SECONDS = 60


class _Job(Generic[_T]):
    """A coroutine that another thread waits for.

    Ctrl-C can interrupt the waiter at any line. A `concurrent.futures.Future` could then be left
    locked, which a `SimpleQueue` cannot.
    """

    def __init__(self, coroutine: Coroutine[object, None, _T]) -> None:
        self.ended: queue.SimpleQueue[asyncio.Task[_T] | None] = queue.SimpleQueue()
        self.is_over = False
        self._coroutine = coroutine
        self._task: asyncio.Task[_T] | None = None

    def start(self) -> None:
        self._task = asyncio.create_task(self._coroutine)
        self._task.add_done_callback(self._end)

    def cancel(self) -> None:
        if self._task is None:
            self._coroutine.close()
            self._end(None)
        else:
            self._task.cancel()

    def _end(self, task: asyncio.Task[_T] | None) -> None:
        self.is_over = True
        self.ended.put(task)


class LoopThread:
    """An event loop that runs on its own thread, and that other threads hand coroutines to."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._closed = False
        self._pid = os.getpid()
        # Held from the check that the loop is open until the work is on it. A generator that the
        # garbage collector closes in between takes it again, on the same thread.
        self._lock = threading.RLock()
        self._thread = threading.Thread(target=self._serve, name="promptwire-loop", daemon=True)
        self._thread.start()

    def run(self, coroutine: Coroutine[object, None, _T]) -> _T:
        """Wait for a coroutine. Ctrl-C cancels it, and waits until it has unwound."""
        if threading.current_thread() is self._thread:
            coroutine.close()
            raise UnsupportedError(
                "a blocking Bridge cannot be called from its own loop; "
                "drive it with a plain generator, or use AsyncBridge"
            )
        job = _Job(coroutine)
        try:
            self._submit(job)
            task = job.ended.get()
        except BaseException:
            # Ctrl-C can come before the job has reached the loop, and `cancel` allows for that.
            with suppress(RuntimeError, queue.Empty):  # The loop has closed, or the job hangs.
                if not job.is_over:
                    self._loop.call_soon_threadsafe(job.cancel)
                    job.ended.get(timeout=_UNWIND_SECONDS)
            raise
        if task is None or task.cancelled():
            raise EngineError(CLOSED)
        return task.result()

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
                self._refuse_work()
                # After this task has ended, so that its caller gets its outcome.
                self._loop.call_soon(self._stopping.set)

        with suppress(EngineError):
            self._run_or_leave(finish())

    def _run_or_leave(self, coroutine: Coroutine[object, None, None]) -> None:
        # The garbage collector may ask for a clean-up on the loop's own thread, which cannot wait.
        if threading.current_thread() is self._thread:
            self._submit(_Job(coroutine))
        else:
            self.run(coroutine)

    def _submit(self, job: _Job[_T]) -> None:
        # A forked process has no loop thread, and may have a lock that nobody will release.
        # `Thread.is_alive` is not asked: before Python 3.13, Ctrl-C in it marks the thread ended.
        if os.getpid() == self._pid:
            with self._lock:
                if not self._closed:
                    self._loop.call_soon_threadsafe(job.start)
                    return
        job.cancel()
        raise EngineError(CLOSED)

    def _refuse_work(self) -> None:
        with self._lock:
            self._closed = True

    def _serve(self) -> None:
        # On leaving, the runner cancels what still runs, so that no caller waits for ever.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            try:
                runner.run(self._stopping.wait())
            finally:
                self._refuse_work()
