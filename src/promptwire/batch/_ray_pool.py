"""Ray actors, each with an engine. A lost actor is replaced, and its lines are run again."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from promptwire.batch._records import Record
from promptwire.batch._runner import Job
from promptwire.batch._source import Line
from promptwire.batch._worker import BridgeWorker, Model
from promptwire.engine_bridge import AsyncBridge, BridgeOptions
from promptwire.inputs import EngineError, PromptwireError
from promptwire.inputs._system.concurrency import cancel_all

_ATTEMPTS = 3
_PATIENCE_SECONDS = 120
_CLOSE_SECONDS = 30

_log = logging.getLogger("promptwire")


class EngineActor:
    """Returns our errors rather than raising them, since Ray would reword them as tracebacks."""

    def __init__(self, model: Model, options: BridgeOptions, job: Job) -> None:
        self._model, self._options, self._job = model, options, job
        self._worker: BridgeWorker | None = None

    async def start(self) -> Mapping[str, Any] | PromptwireError:
        try:
            self._worker = BridgeWorker(AsyncBridge(self._model, **self._options), 1)
            return await self._worker.start(self._job)
        except PromptwireError as error:
            return error

    async def answer(self, line: Line) -> Record | PromptwireError:
        assert self._worker is not None
        try:
            return await self._worker.answer(line, self._job)
        except PromptwireError as error:
            return error

    async def close(self) -> None:
        if self._worker is not None:
            await self._worker.bridge.aclose()


@dataclass
class _Ticket:
    line: Line
    record: asyncio.Future[Record]
    failures: int = 0


class ActorPool:
    """Actors pull lines from one queue, so one that is still waiting for a node holds none."""

    def __init__(
        self,
        model: Model,
        options: BridgeOptions,
        *,
        actors: int,
        concurrency: int,
        actor_options: Mapping[str, Any],
    ) -> None:
        self.capacity = actors * concurrency
        self._model, self._options = model, options
        self._actors, self._concurrency = actors, concurrency
        self._actor_options = {**actor_options, "max_concurrency": concurrency + 1}
        # Earlier lines first, since every later record waits for them.
        self._queue: asyncio.PriorityQueue[int] = asyncio.PriorityQueue()
        self._tickets: dict[int, _Ticket] = {}
        self._slots: list[asyncio.Task[None]] = []
        self._identity: Mapping[str, Any] = {}
        self._settled = asyncio.Event()
        self._failure: Exception | None = None

    async def start(self, job: Job) -> Mapping[str, Any]:
        """Returns once the first actor is ready. The others join as they come up."""
        self._slots = [asyncio.create_task(self._keep_slot(job)) for _ in range(self._actors)]
        with suppress(TimeoutError):
            await asyncio.wait_for(self._settled.wait(), _PATIENCE_SECONDS)
        if not self._settled.is_set():
            _log.warning("no actor is ready yet; `ray status` shows whether the cluster has room")
            await self._settled.wait()
        if self._failure is not None:
            raise self._failure
        return self._identity

    async def answer(self, line: Line, job: Job) -> Record:
        if self._failure is not None:
            raise self._failure
        ticket = _Ticket(line, asyncio.get_running_loop().create_future())
        self._tickets[line.number] = ticket
        self._queue.put_nowait(line.number)
        try:
            return await ticket.record
        finally:
            del self._tickets[line.number]

    async def aclose(self) -> None:
        await cancel_all(self._slots)

    async def _keep_slot(self, job: Job) -> None:
        try:
            failed_starts = 0
            while True:
                actor_class: Any = ray.remote(EngineActor)
                actor = actor_class.options(**self._actor_options).remote(
                    self._model, self._options, job
                )
                started = False
                try:
                    identity = await actor.start.remote()
                    started, failed_starts = True, 0
                    self._admit(identity)
                    _log.warning("replacing a Ray actor: %s", await self._feed(actor))
                except RayError as error:
                    if (failed_starts := failed_starts + 1) == _ATTEMPTS:
                        raise EngineError(f"a Ray actor cannot start: {_account(error)}") from error
                finally:
                    await _retire(actor, started)
        except Exception as error:
            self._fail(error)

    def _admit(self, identity: Mapping[str, Any] | PromptwireError) -> None:
        if isinstance(identity, PromptwireError):
            raise identity
        self._identity = self._identity or identity
        for name, value in identity.items():
            if value != self._identity[name]:
                raise EngineError(
                    f"two Ray actors differ in their {name.removesuffix('_digest')}, "
                    "so their replies cannot go into one file"
                )
        self._settled.set()

    async def _feed(self, actor: Any) -> str:
        """Keep an actor busy until it or its engine fails, and say why it did."""
        pullers = [asyncio.create_task(self._pull(actor)) for _ in range(self._concurrency)]
        try:
            done, _ = await asyncio.wait(pullers, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        finally:
            await cancel_all(pullers)

    async def _pull(self, actor: Any) -> str:
        while True:
            ticket = self._tickets.get(await self._queue.get())
            if ticket is None:
                continue
            try:
                outcome = await actor.answer.remote(ticket.line)
            except RayError as error:
                outcome = EngineError(_account(error))
            except asyncio.CancelledError:
                self._queue.put_nowait(ticket.line.number)
                raise
            if isinstance(outcome, EngineError) and ticket.failures + 1 < _ATTEMPTS:
                ticket.failures += 1
                self._queue.put_nowait(ticket.line.number)
            elif not ticket.record.done():
                if isinstance(outcome, Exception):
                    ticket.record.set_exception(outcome)
                else:
                    ticket.record.set_result(outcome)
            if isinstance(outcome, EngineError):
                return str(outcome)

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        self._settled.set()
        for ticket in self._tickets.values():
            if not ticket.record.done():
                ticket.record.set_exception(error)


async def _retire(actor: Any, started: bool) -> None:
    try:
        # An engine that is closed ends its own child processes.
        with suppress(RayError, TimeoutError):
            if started:
                await asyncio.wait_for(actor.close.remote(), _CLOSE_SECONDS)
    finally:
        ray.kill(actor)


def _account(error: RayError) -> str:
    cause = getattr(error, "cause", None)
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return f"{type(cause).__name__}: {cause}" if isinstance(cause, Exception) else lines[0]
