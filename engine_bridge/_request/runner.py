"""The steps of a request, on a started bridge."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from promptwire.engine_bridge._protocol import Engine, SessionEngine
from promptwire.engine_bridge._request.call import Call
from promptwire.engine_bridge._request.language_detection import LanguageDetection
from promptwire.engine_bridge._request.plan import Plan, Planner
from promptwire.engine_bridge._request.result import build_result
from promptwire.engine_bridge._request.stream import Stream, engine_error, timeout_error
from promptwire.engine_bridge._results import Delta, Result
from promptwire.inputs import EngineError, PromptwireError
from promptwire.inputs._system.concurrency import CLOSED, off_loop
from promptwire.preprocess._prepare import Pipeline

_A = TypeVar("_A")
_R = TypeVar("_R")


class Runner:
    """Runs requests on an open engine, and keeps track of them so that closing can end them."""

    def __init__(self, pipeline: Pipeline, engine: Engine, timeout: float | None) -> None:
        self.pipeline = pipeline
        self.engine = engine
        self.capabilities = engine.capabilities
        self.planner = Planner(pipeline, self.capabilities)
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._streams: set[Stream] = set()
        self._releases: set[asyncio.Task[None]] = set()
        self._closed = False

    async def preprocess_and_plan(self, *calls: Call) -> list[Plan]:
        """Both steps block, so they run on a worker thread. One refused call refuses them all."""
        return await off_loop(self.planner.plan_calls, calls)

    async def stream(self, plan: Plan, turn: int = 0) -> Stream:
        """Send a plan's requests. The caller must read the stream inside `async with`."""
        self.check_open()
        detection = LanguageDetection(self.pipeline, self.planner, plan)
        if detection.tags:
            deltas = await self._send(detection.probe(), turn).read_all()
            plan = detection.completed([token for delta in deltas for token in delta.token_ids])
        return self._send(plan, turn)

    async def result(self, plan: Plan, deltas: Sequence[Delta]) -> Result:
        if plan.prepared.is_chat or plan.prepared.plugin is not None:
            # Parsing a reply and running a plugin can both take a while.
            return await off_loop(build_result, self.pipeline, plan, deltas)
        return build_result(self.pipeline, plan, deltas)

    async def call_engine(self, method: Callable[[_A], Awaitable[_R]], argument: _A) -> _R:
        """Call a method of the engine that streams nothing, under the timeout."""
        self.check_open()
        deadline = asyncio.timeout(self._timeout)
        try:
            async with deadline:
                return await method(argument)
        except Exception as error:
            if deadline.expired() and self._timeout is not None:
                raise timeout_error(self._timeout) from None
            if isinstance(error, PromptwireError):
                raise
            raise engine_error(error, self.engine) from error

    async def release(self, session_id: str) -> None:
        """Tell the engine that a session has ended."""
        if not self._closed and isinstance(self.engine, SessionEngine):
            await self.engine.release(session_id)

    def release_soon(self, session_id: str) -> None:
        """Release a session that was garbage collected unclosed. Any thread may call this."""
        with suppress(RuntimeError):  # The loop is closed, and so is the engine.
            self._loop.call_soon_threadsafe(self._start_release, session_id)

    def check_open(self) -> None:
        if self._closed:
            raise EngineError(CLOSED)

    async def aclose(self) -> None:
        self._closed = True
        streams = list(self._streams)
        for stream in streams:
            stream.abort(EngineError(CLOSED))
        try:
            if asyncio.get_running_loop() is self._loop:
                waits = [stream.wait_idle() for stream in streams]
                await asyncio.gather(*waits, *self._releases, return_exceptions=True)
        finally:
            await self.engine.aclose()

    def _send(self, plan: Plan, turn: int) -> Stream:
        self.check_open()
        stream = Stream(
            self.engine,
            self.pipeline.tokenizer,
            plan,
            turn=turn,
            timeout=self._timeout,
            on_idle=self._streams.discard,
        )
        if plan.requests:
            self._streams.add(stream)
        return stream

    def _start_release(self, session_id: str) -> None:
        task = self._loop.create_task(self.release(session_id))
        self._releases.add(task)
        task.add_done_callback(self._releases.discard)
