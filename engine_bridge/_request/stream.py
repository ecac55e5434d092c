"""The life of one prompt's requests: start, deltas, failure and abort."""

import asyncio
import dataclasses
from collections import deque
from collections.abc import AsyncGenerator, Iterable
from typing import Protocol, Self

from promptwire.engine_bridge._protocol import Engine, EngineOutput
from promptwire.engine_bridge._request.plan import Plan
from promptwire.engine_bridge._request.reply import ReplyReader
from promptwire.engine_bridge._results import Delta
from promptwire.inputs import EngineError, PromptwireError
from promptwire.inputs._system.concurrency import cancel_and_wait
from promptwire.preprocess._tokenize import TextTokenizer


def engine_error(error: Exception, engine: Engine) -> PromptwireError:
    """What the caller sees of an engine's exception."""
    if isinstance(error, PromptwireError):
        return error
    translated = EngineError(
        f"the {engine.capabilities.name} engine failed: {type(error).__name__}: {error}"
    )
    translated.__cause__ = error
    return translated


def timeout_error(timeout: float) -> EngineError:
    return EngineError(f"the request took longer than the timeout of {timeout:g} s")


class StreamOwner(Protocol):
    """What a stream needs of the bridge that runs it."""

    engine: Engine
    timeout: float | None
    version: str | None
    streams: "set[Stream]"
    """The streams that the engine is working on. Each adds and removes itself."""


class Stream:
    """The deltas of one prompt, as they come. Leaving its `async with` aborts what is left.

    Each engine generator belongs to one task, which alone reads and closes it. So a stop string
    aborts a request at once however slow the reader is, and anyone may abort at any time.
    """

    def __init__(self, owner: StreamOwner, tokenizer: TextTokenizer, plan: Plan) -> None:
        self.plan = plan
        self._owner = owner
        self._ready: deque[Delta | Exception] = deque()
        self._loop = asyncio.get_running_loop()
        self._reader: asyncio.Future[None] | None = None
        self._unfinished = plan.params.n
        self._timer: asyncio.TimerHandle | None = None
        self._time_left = owner.timeout
        self._stopping: asyncio.Task[None] | None = None
        self._is_aborted = False
        readers = [ReplyReader(request, plan, tokenizer) for request in plan.requests]
        self._tasks = {asyncio.create_task(self._run(reader)) for reader in readers}
        for task in self._tasks:
            task.add_done_callback(self._on_task_done)
        if readers:
            owner.streams.add(self)
            self.start_timer()
        else:
            self._deliver(_empty_delta(plan, index) for index in range(plan.params.n))

    @property
    def is_awaited(self) -> bool:
        """Whether a reader is waiting for the next delta right now."""
        return self._reader is not None

    def start_timer(self) -> None:
        if self._tasks and self._time_left is not None and self._owner.timeout is not None:
            error = timeout_error(self._owner.timeout)
            self._timer = self._loop.call_later(self._time_left, self.abort, error)

    def stop_timer(self) -> None:
        """The time until `start_timer` does not count towards the timeout."""
        if self._timer is not None:
            self._time_left = self._timer.when() - self._loop.time()
            self._timer.cancel()
            self._timer = None

    def abort(self, error: Exception) -> None:
        """Stop every request. The reader gets `error` after the deltas that have already come."""
        if not self._is_aborted:
            self._is_aborted = True
            self._deliver([error])
            if others := self._tasks - {asyncio.current_task()}:
                self._stopping = cancel_and_wait(others)
                self._stopping.add_done_callback(lambda _: self._owner.streams.discard(self))

    def end_with(self, last: Delta | Exception) -> None:
        """Stop every request, and give the reader this in place of what it has not read."""
        self.abort(EngineError("the stream is closed"))
        self._ready.clear()
        self._deliver([last])

    async def read_all(self) -> list[Delta]:
        async with self:
            return [delta async for delta in self]

    async def wait_idle(self) -> None:
        """Wait until the engine has released every request. Cancelling this aborts nothing."""
        while self._tasks and self._stopping is None:
            # The timeout is for an abort that the engine never answers.
            await asyncio.wait(self._tasks, timeout=1)
        if self._stopping is not None:
            await asyncio.wait([self._stopping])

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if not self._unfinished and not self._is_aborted:
            return
        self.abort(EngineError("the stream is closed"))
        await self.wait_idle()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if not self._unfinished:
            raise StopAsyncIteration
        while not self._ready:
            self._reader = self._loop.create_future()
            try:
                await self._reader
            finally:
                self._reader = None
        item = self._ready.popleft()
        if isinstance(item, Exception):
            raise item
        self._unfinished -= item.finish_reason is not None
        return item

    def _deliver(self, items: Iterable[Delta | Exception]) -> None:
        self._ready.extend(items)
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)

    def _on_task_done(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if task.cancelled():
            self.abort(EngineError("the request was cancelled"))
        if not self._tasks:
            self.stop_timer()
            self._owner.streams.discard(self)

    async def _run(self, reader: ReplyReader) -> None:
        try:
            outputs = self._owner.engine.generate(reader.request)
            try:
                last = await self._forward(outputs, reader)
            finally:
                await asyncio.shield(outputs.aclose())
            # Sent only now, so that the engine has released the request when the reader gets it.
            if not self._is_aborted:
                self._deliver([last])
        except Exception as error:
            self.abort(engine_error(error, self._owner.engine))

    async def _forward(
        self, outputs: AsyncGenerator[EngineOutput, None], reader: ReplyReader
    ) -> Delta:
        """Deliver every delta but the last, and return that."""
        owner = self._owner
        async for output in outputs:
            if self._is_aborted:  # A library below the engine has swallowed the cancellation.
                break
            if not (deltas := reader.read(output, owner.version)):
                continue
            if deltas[-1].finish_reason is None:
                self._deliver(deltas)
                continue
            self._deliver(deltas[:-1])
            if reader.ended_by_stop_string:
                return deltas[-1]
            return await _read_to_end(outputs, deltas[-1])
        raise EngineError(f"the {owner.engine.capabilities.name} engine's reply ended unfinished")


async def _read_to_end(outputs: AsyncGenerator[EngineOutput, None], last: Delta) -> Delta:
    """Let an engine end by itself, as closing it would count as an abort."""
    async for output in outputs:
        if output.token_ids:
            break
        if output.cached_tokens is not None:
            last = dataclasses.replace(last, cached_tokens=output.cached_tokens)
    return last


def _empty_delta(plan: Plan, index: int) -> Delta:
    return Delta(
        text="",
        token_ids=[],
        turn=plan.turn,
        index=index,
        logprobs=None if plan.params.logprobs is None else [],
        top_logprobs=[] if plan.params.logprobs else None,
        finish_reason="length",
    )
