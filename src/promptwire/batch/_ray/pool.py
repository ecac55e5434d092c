"""A pool of Ray actors, each with an engine. A dead actor is replaced and its lines run again."""

import asyncio
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import ray
from ray.exceptions import RayError

from promptwire.batch._input import Line
from promptwire.batch._records import Record
from promptwire.batch._runner import Job
from promptwire.batch._worker import BridgeWorker
from promptwire.engine_bridge import AsyncBridge, BridgeOptions
from promptwire.inputs import EngineError, PromptwireError
from promptwire.inputs._system.concurrency import cancel_all

if TYPE_CHECKING:
    import torch

    from promptwire.preprocess import InputPreprocessor

Model: TypeAlias = "str | os.PathLike[str] | torch.nn.Module | InputPreprocessor"
"""What a bridge can be opened on."""

_ATTEMPTS = 3
_WARN_AFTER_SECONDS = 120
_CLOSE_SECONDS = 30

_log = logging.getLogger("promptwire")


class EngineActor:
    """The Ray actor that holds one engine.

    It returns promptwire's errors instead of raising them, because Ray would replace their
    messages with tracebacks.
    """

    def __init__(self, model: Model, options: BridgeOptions, job: Job) -> None:
        self._worker = BridgeWorker(AsyncBridge(model, **options), 1)
        self._job = job

    async def start(self) -> Mapping[str, object] | PromptwireError:
        try:
            return await self._worker.start(self._job)
        except PromptwireError as error:
            return error

    async def answer(self, line: Line) -> Record | PromptwireError:
        try:
            return await self._worker.answer(line, self._job)
        except PromptwireError as error:
            return error

    async def close(self) -> None:
        await self._worker.bridge.aclose()


@dataclass
class _PendingLine:
    """A line that is queued or running, and the future for its record."""

    line: Line
    record: asyncio.Future[Record]
    failures: int = 0


class ActorPool:
    """A `Worker` made of Ray actors.

    The actors pull lines from one queue, so an actor that still waits for a node delays no line.
    """

    def __init__(
        self,
        model: Model,
        options: BridgeOptions,
        actors: int,
        concurrency: int,
        actor_options: Mapping[str, object],
    ) -> None:
        self.capacity = actors * concurrency
        self._model, self._options = model, options
        self._actors, self._concurrency = actors, concurrency
        remote: Any = ray.remote(EngineActor)  # Ray's types do not cover async actors.
        self._actor_class = remote.options(**{**actor_options, "max_concurrency": concurrency + 1})
        # Earlier lines first, since every later record waits for them.
        self._queue: asyncio.PriorityQueue[int] = asyncio.PriorityQueue()
        self._pending: dict[int, _PendingLine] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._identity: Mapping[str, object] = {}
        self._ready_or_failed = asyncio.Event()
        self._failure: Exception | None = None

    async def start(self, job: Job) -> Mapping[str, object]:
        """Return once the first actor is ready. The others join when they have started."""
        self._tasks = [asyncio.create_task(self._supervise(job)) for _ in range(self._actors)]
        with suppress(TimeoutError):
            await asyncio.wait_for(self._ready_or_failed.wait(), _WARN_AFTER_SECONDS)
        if not self._ready_or_failed.is_set():
            _log.warning("no actor is ready yet; `ray status` shows whether the cluster has room")
            await self._ready_or_failed.wait()
        if self._failure is not None:
            raise self._failure
        return self._identity

    async def answer(self, line: Line, job: Job) -> Record:
        if self._failure is not None:
            raise self._failure
        pending = _PendingLine(line, asyncio.get_running_loop().create_future())
        self._pending[line.number] = pending
        self._queue.put_nowait(line.number)
        try:
            return await pending.record
        finally:
            del self._pending[line.number]

    async def aclose(self) -> None:
        await cancel_all(self._tasks)

    async def _supervise(self, job: Job) -> None:
        """Keep one actor running, and replace it whenever it fails."""
        try:
            failed_starts = 0
            while True:
                actor = self._actor_class.remote(self._model, self._options, job)
                started = False
                try:
                    identity = await actor.start.remote()
                    started, failed_starts = True, 0
                    self._check_identity(identity)
                    _log.warning("replacing a Ray actor: %s", await self._feed(actor))
                except RayError as error:
                    if (failed_starts := failed_starts + 1) == _ATTEMPTS:
                        raise EngineError(f"a Ray actor cannot start: {_reason(error)}") from error
                finally:
                    await _stop_actor(actor, started)
        except Exception as error:
            self._fail(error)

    def _check_identity(self, identity: Mapping[str, object] | PromptwireError) -> None:
        if isinstance(identity, PromptwireError):
            raise identity
        self._identity = self._identity or identity
        for name, value in identity.items():
            if value != self._identity[name]:
                raise EngineError(
                    f"two Ray actors differ in their {name.removesuffix('_digest')}, "
                    "so their replies cannot go into one file"
                )
        self._ready_or_failed.set()

    async def _feed(self, actor: Any) -> str:
        """Send lines to an actor until it or its engine fails, and return the reason."""
        pullers = [asyncio.create_task(self._pull(actor)) for _ in range(self._concurrency)]
        try:
            done, _ = await asyncio.wait(pullers, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        finally:
            await cancel_all(pullers)

    async def _pull(self, actor: Any) -> str:
        while True:
            pending = self._pending.get(await self._queue.get())
            if pending is None:
                continue
            try:
                outcome = await actor.answer.remote(pending.line)
            except RayError as error:
                outcome = EngineError(_reason(error))
            except asyncio.CancelledError:
                self._queue.put_nowait(pending.line.number)
                raise
            if isinstance(outcome, EngineError) and pending.failures + 1 < _ATTEMPTS:
                pending.failures += 1
                self._queue.put_nowait(pending.line.number)
            elif not pending.record.done():
                if isinstance(outcome, Exception):
                    pending.record.set_exception(outcome)
                else:
                    pending.record.set_result(outcome)
            if isinstance(outcome, EngineError):
                return str(outcome)

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        self._ready_or_failed.set()
        for pending in self._pending.values():
            if not pending.record.done():
                pending.record.set_exception(error)


async def _stop_actor(actor: Any, started: bool) -> None:
    try:
        # Close the engine first, so that it ends its own child processes.
        with suppress(RayError, TimeoutError):
            if started:
                await asyncio.wait_for(actor.close.remote(), _CLOSE_SECONDS)
    finally:
        ray.kill(actor)


def _reason(error: RayError) -> str:
    cause = getattr(error, "cause", None)
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return f"{type(cause).__name__}: {cause}" if isinstance(cause, Exception) else lines[0]
