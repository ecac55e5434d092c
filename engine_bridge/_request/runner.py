"""The steps of a request, on a started bridge."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import ParamSpec, TypeVar

from promptwire.engine_bridge._protocol import Engine, LogprobsMode, SessionEngine
from promptwire.engine_bridge._request.call import Call
from promptwire.engine_bridge._request.capability_check import check_logprobs_mode
from promptwire.engine_bridge._request.control import EngineControl
from promptwire.engine_bridge._request.language_detection import LanguageDetection
from promptwire.engine_bridge._request.plan import Plan, Planner
from promptwire.engine_bridge._request.result import build_result
from promptwire.engine_bridge._request.stream import Stream, engine_error, timeout_error
from promptwire.engine_bridge._results import Delta, Result
from promptwire.inputs import EngineError
from promptwire.inputs._system.concurrency import CLOSED, cancel_and_wait, off_loop
from promptwire.preprocess._prepare import Pipeline

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Runner:
    """Runs requests on an open engine."""

    def __init__(
        self, pipeline: Pipeline, engine: Engine, timeout: float | None, logprobs_mode: LogprobsMode
    ) -> None:
        self.pipeline = pipeline
        self.engine = engine
        self.capabilities = check_logprobs_mode(engine.capabilities, logprobs_mode)
        self.planner = Planner(pipeline, self.capabilities)
        self.control = EngineControl(engine, timeout)
        self._loop = asyncio.get_running_loop()
        self._releases: set[asyncio.Task[None]] = set()

    async def preprocess_and_plan(self, *calls: Call, streaming: bool = False) -> list[Plan]:
        """Both steps block, so they run on a worker thread. One refused call refuses them all."""
        return await off_loop(self.planner.plan_calls, calls, streaming)

    async def stream(self, plan: Plan) -> Stream:
        """Send a plan's requests. The caller must read the stream inside `async with`."""
        if "decoder" in plan.inputs:
            detection = LanguageDetection(self.pipeline, self.planner, plan)
            if detection.tags:
                deltas = await (await self._send(detection.probe())).read_all()
                plan = detection.completed(deltas[0].token_ids)
        return await self._send(plan)

    async def result(self, plan: Plan, deltas: Sequence[Delta]) -> Result:
        if plan.parser is not None or plan.prepared.plugin is not None:
            # Parsing a reply and running a plugin can both take a while.
            return await off_loop(build_result, plan, deltas)
        return build_result(plan, deltas)

    async def call_engine(
        self,
        method: Callable[_P, Coroutine[object, None, _T]],
        *arguments: _P.args,
        **keywords: _P.kwargs,
    ) -> _T:
        """Call a method of the engine that streams nothing, under the timeout."""
        control = self.control
        await control.admit()
        call = asyncio.create_task(method(*arguments, **keywords))
        control.calls.add(call)
        try:
            await asyncio.wait([call], timeout=control.timeout)
            if not call.done() and control.timeout is not None:
                raise timeout_error(control.timeout)
            return call.result()
        except asyncio.CancelledError as error:
            if call.cancelled() and not _is_cancelling():
                raise EngineError(str(error) or CLOSED) from None
            raise
        except Exception as error:
            translated = engine_error(error, self.engine)
            raise translated from translated.__cause__
        finally:
            control.calls.discard(call)
            if not call.done():
                await asyncio.wait([cancel_and_wait({call})])

    async def release(self, session_id: str) -> None:
        """Tell the engine that a session has ended."""
        if not self.control.is_closed and isinstance(self.engine, SessionEngine):
            await self.engine.release(session_id)

    def release_soon(self, session_id: str) -> None:
        """Release a session that was garbage collected unclosed. Any thread may call this."""
        with suppress(RuntimeError):  # The loop is closed, and so is the engine.
            self._loop.call_soon_threadsafe(self._start_release, session_id)

    async def aclose(self) -> None:
        self.control.is_closed = True
        try:
            if asyncio.get_running_loop() is self._loop:
                await self.control.aclose()
                await cancel_and_wait({*self._releases})
        finally:
            await self.engine.aclose()

    async def _send(self, plan: Plan) -> Stream:
        await self.control.admit()
        return Stream(self.control, self.pipeline.tokenizer, plan)

    def _start_release(self, session_id: str) -> None:
        task = self._loop.create_task(self.release(session_id))
        self._releases.add(task)
        task.add_done_callback(self._releases.discard)


def _is_cancelling() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
