"""The one thread that touches the model."""

import atexit
import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import TypeAlias

import torch

from promptwire.engine_bridge._engines.transformers.scheduler import Scheduler

Task: TypeAlias = Callable[[], None]

# An idle worker waits while requests keep arriving, so that a burst of them starts as one batch.
# A lone request waits only the first gap; the second covers a switch or two of the GIL.
_FIRST_GAP = 0.002
_BURST_GAP = 0.012
_BURST_LIMIT = 0.05


class Worker:
    """Runs tasks and the scheduler's rounds until it is stopped, at the latest at exit."""

    def __init__(
        self,
        scheduler: Scheduler,
        evaluating: Callable[[], contextlib.AbstractContextManager[None]],
        after_step: Task,
        on_end: Callable[[BaseException | None], None],
    ) -> None:
        self._scheduler = scheduler
        self._evaluating = evaluating
        self._after_step = after_step
        self._on_end = on_end
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._stopped = False
        # Python joins other threads before it runs exit handlers, so this one must be a daemon.
        # But a daemon that is inside torch when the interpreter ends aborts the process.
        self._thread = threading.Thread(target=self._run, name="promptwire-engine", daemon=True)
        atexit.register(self.join)
        self._thread.start()

    def submit(self, task: Task) -> None:
        """`task` must not raise."""
        self._tasks.put(task)

    def stop(self) -> None:
        """Safe to call from a finalizer."""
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
            self._scheduler.clear()
            self._on_end(failure)
            atexit.unregister(self.join)

    def _run_tasks(self) -> None:
        if self._scheduler.busy:
            tasks = [self._tasks.get() for _ in range(self._tasks.qsize())]
        else:
            tasks = self._next_burst()
        for task in filter(None, tasks):
            if not self._stopped:
                task()
        self._after_step()

    def _run_round(self) -> None:
        for step in self._scheduler.round():
            if self._stopped:
                return
            # The model is back in its own mode before a caller hears of the step.
            with self._evaluating():
                step()
            self._after_step()
        self._after_step()

    def _next_burst(self) -> list[Task | None]:
        tasks = [self._tasks.get()]
        limit = time.monotonic() + _BURST_LIMIT
        with contextlib.suppress(queue.Empty):
            while time.monotonic() < limit:
                gap = _FIRST_GAP if len(tasks) == 1 else _BURST_GAP
                tasks.append(self._tasks.get(timeout=gap))
        return tasks
