"""The worker thread, which is the only thread that runs the model."""

import atexit
import contextlib
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TypeAlias, TypeVar, TypeVarTuple

import torch

from promptwire.engine_bridge._engines.transformers.model import BorrowedModel, Network, Options
from promptwire.engine_bridge._engines.transformers.sampling import Sequence
from promptwire.engine_bridge._engines.transformers.scheduling.mailbox import Inbox, Mailbox
from promptwire.engine_bridge._engines.transformers.scheduling.scheduler import Scheduler
from promptwire.inputs import EngineError

_T = TypeVar("_T")
_Args = TypeVarTuple("_Args")
_Task: TypeAlias = Callable[[], None]

# An idle worker waits while requests keep arriving, so that a burst of them starts as one batch.
# A single request waits only the first gap. The second allows for a GIL switch or two.
_FIRST_GAP = 0.002
_BURST_GAP = 0.012
_BURST_LIMIT = 0.05


class Worker:
    """A thread that alternates between queued tasks and rounds of the scheduler.

    Other threads reach the scheduler only through the task queue, so it needs no locks. The thread
    runs until it is stopped, at the latest when the process exits.
    """

    def __init__(self, options: Options, network: Network, borrowed: BorrowedModel) -> None:
        self.mailbox = Mailbox()
        self._scheduler = Scheduler(options, network, borrowed)
        self._borrowed = borrowed
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._stopped = False
        # Python joins other threads before it runs exit handlers, so this one must be a daemon.
        # But a daemon that is inside torch when the interpreter ends aborts the process.
        self._thread = threading.Thread(target=self._run, name="promptwire-engine", daemon=True)
        atexit.register(self.join)
        self._thread.start()

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence. Its outputs and errors go to its own inbox."""
        self._tasks.put(partial(self._scheduler.add, sequence))

    def release(self, session_id: str) -> None:
        self._tasks.put(partial(self._scheduler.prefixes.release, session_id))

    async def call(self, function: Callable[[*_Args], _T], *args: *_Args) -> _T:
        """Run `function` on the worker thread, between two model calls, and return its result."""
        with self.mailbox.open_inbox() as inbox:
            self._tasks.put(partial(self._run_call, inbox, function, *args))
            result: _T = await inbox.get()
        return result

    async def drop_states(self) -> None:
        await self.call(self._scheduler.drop_states)

    async def load_weights(self, load: Callable[[], None], version: str) -> None:
        await self.call(self._scheduler.load_weights, load, version)

    async def aclose(self) -> None:
        """Stop the thread and wait for it, without blocking the event loop."""
        # Wait on an inbox, because at exit no thread can be started to wait on `join`.
        with contextlib.suppress(EngineError), self.mailbox.open_inbox() as inbox:
            self.stop()
            await inbox.get()
        self.join()

    def stop(self) -> None:
        """Ask the thread to end. This does not wait, so a finalizer may call it."""
        self._stopped = True
        self._tasks.put(None)

    def join(self) -> None:
        """Stop, and wait for the model call that is under way."""
        self.stop()
        self._thread.join()

    def _run(self) -> None:
        failure = None
        try:
            with torch.inference_mode():
                while not self._stopped:
                    self._run_tasks()
                    self._run_round()
        except BaseException as error:
            failure = error
        finally:
            # Whatever happens here, the mailbox must close, or `aclose` would never return.
            with contextlib.suppress(Exception):
                self._scheduler.clear()
            self.mailbox.close(failure)
            atexit.unregister(self.join)

    def _run_tasks(self) -> None:
        tasks = self._queued() if self._scheduler.busy else self._next_burst()
        for task in filter(None, tasks):
            if not self._stopped:
                task()
        self.mailbox.flush()

    def _run_call(self, inbox: Inbox, function: Callable[[*_Args], object], *args: *_Args) -> None:
        try:
            with self._borrowed.evaluating():
                inbox.post(function(*args))
        except Exception as error:
            inbox.post(error)

    def _run_round(self) -> None:
        for run in self._scheduler.round():
            if self._stopped:
                return
            # Restore the model's training mode before the caller sees the step's tokens.
            with self._borrowed.evaluating():
                self._scheduler.step(run)
            self.mailbox.flush()
        self.mailbox.flush()

    def _queued(self) -> list[_Task | None]:
        return [self._tasks.get() for _ in range(self._tasks.qsize())]

    def _next_burst(self) -> list[_Task | None]:
        """Wait for a task, and then for those that closely follow it."""
        tasks = [self._tasks.get()]
        start = latest = time.monotonic()
        # This polls, because `SimpleQueue.get` can wait for ever if its timeout passes while the
        # thread is not scheduled.
        while True:
            time.sleep(_FIRST_GAP)
            now = time.monotonic()
            if queued := self._queued():
                tasks, latest = tasks + queued, now
            if len(tasks) == 1 or now > min(latest + _BURST_GAP, start + _BURST_LIMIT):
                return tasks
