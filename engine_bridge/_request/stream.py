"""The life of one prompt's requests: start, deltas, failure and abort."""

import asyncio
import dataclasses
from collections.abc import AsyncGenerator, Callable
from typing import Self

from promptwire.engine_bridge._protocol import Engine, EngineOutput, EngineRequest
from promptwire.engine_bridge._request.plan import Plan
from promptwire.engine_bridge._request.reply import ReplyReader
from promptwire.engine_bridge._results import Delta
from promptwire.inputs import EngineError, PromptwireError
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


class Stream:
    """The deltas of one prompt, as they come. Leaving its `async with` aborts what is left.

    Each engine generator belongs to one task, which alone reads and closes it. So a stop string
    aborts a request at once however slow the reader is, and anyone may abort at any time.
    """

    def __init__(
        self,
        engine: Engine,
        tokenizer: TextTokenizer,
        plan: Plan,
        *,
        turn: int,
        timeout: float | None,
        on_idle: Callable[["Stream"], None],
    ) -> None:
        self.plan = plan
        self.is_awaited = False
        """A reader is waiting for the next delta right now."""
        self._engine = engine
        self._on_idle = on_idle
        self._queue: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        self._unread = plan.params.n
        self._aborted = False
        self._tasks = {
            asyncio.create_task(
                self._run(request, ReplyReader(request, plan.params, tokenizer, turn))
            )
            for request in plan.requests
        }
        for task in self._tasks:
            task.add_done_callback(self._on_task_done)
        self._timer: asyncio.TimerHandle | None = None
        if not plan.requests:
            for index in range(plan.params.n):
                self._queue.put_nowait(_empty_delta(plan, turn, index))
        elif timeout is not None:
            self._timer = asyncio.get_running_loop().call_later(
                timeout, self.abort, timeout_error(timeout)
            )

    def abort(self, error: Exception) -> None:
        """Stop every request. The reader gets `error` after the deltas that have already come."""
        if not self._aborted:
            self._aborted = True
            self._queue.put_nowait(error)
            for task in self._tasks - {asyncio.current_task()}:
                task.cancel()

    async def read_all(self) -> list[Delta]:
        async with self:
            return [delta async for delta in self]

    async def wait_idle(self) -> None:
        """Wait until the engine has released every request. Cancelling this does not abort them."""
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.abort(EngineError("the stream is closed"))
        await self.wait_idle()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if not self._unread:
            raise StopAsyncIteration
        self.is_awaited = True
        try:
            item = await self._queue.get()
        finally:
            self.is_awaited = False
        if isinstance(item, Exception):
            raise item
        self._unread -= item.finish_reason is not None
        return item

    def _on_task_done(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if task.cancelled():
            self.abort(EngineError("the request was cancelled"))
        if not self._tasks:
            if self._timer is not None:
                self._timer.cancel()
            self._on_idle(self)

    async def _run(self, request: EngineRequest, reply: ReplyReader) -> None:
        try:
            outputs = self._engine.generate(request)
            try:
                last = await self._forward(outputs, reply)
            finally:
                await asyncio.shield(outputs.aclose())
            # Sent only now, so that the engine has released the request when the reader gets it.
            self._queue.put_nowait(last)
        except Exception as error:
            self.abort(engine_error(error, self._engine))

    async def _forward(
        self, outputs: AsyncGenerator[EngineOutput, None], reply: ReplyReader
    ) -> Delta:
        """Queue every delta but the last, and return that."""
        async for output in outputs:
            for delta in reply.read(output):
                if delta.finish_reason is None:
                    self._queue.put_nowait(delta)
                elif reply.ended_by_stop_string:
                    return delta
                else:
                    return await _read_to_end(outputs, delta)
        raise EngineError(f"the {self._engine.capabilities.name} engine's reply ended unfinished")


async def _read_to_end(outputs: AsyncGenerator[EngineOutput, None], last: Delta) -> Delta:
    """Let an engine end by itself, as closing it would count as an abort."""
    async for output in outputs:
        if output.token_ids:
            break
        if output.cached_tokens is not None:
            last = dataclasses.replace(last, cached_tokens=output.cached_tokens)
    return last


def _empty_delta(plan: Plan, turn: int, index: int) -> Delta:
    return Delta(
        text="",
        token_ids=[],
        turn=turn,
        index=index,
        logprobs=None if plan.params.logprobs is None else [],
        top_logprobs=[] if plan.params.logprobs else None,
        finish_reason="length",
    )
