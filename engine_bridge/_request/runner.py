"""A started bridge: a preprocessor, an open engine, and the streams that run on it."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from promptwire.engine_bridge._protocol import Engine, SessionEngine
from promptwire.engine_bridge._request.arguments import Call
from promptwire.engine_bridge._request.language_detection import with_language
from promptwire.engine_bridge._request.plan import Plan, Planner
from promptwire.engine_bridge._request.reply import join_deltas
from promptwire.engine_bridge._request.stream import Stream, engine_error, timeout_error
from promptwire.engine_bridge._results import Delta, Output, Result
from promptwire.inputs import (
    EngineError,
    InputError,
    PromptwireError,
    SamplingParams,
    UnsupportedError,
    decoder_side,
    ids_of,
    prompt_side,
)
from promptwire.inputs._system.concurrency import off_loop
from promptwire.preprocess._prepare import Context, Pipeline, Prepared, extend

CLOSED = "the bridge is closed"

_A = TypeVar("_A")
_R = TypeVar("_R")


class Runtime:
    """The `plan` methods block, so they go through `prepare`. The rest belong on the loop."""

    def __init__(self, pipeline: Pipeline, engine: Engine, timeout: float | None) -> None:
        self.pipeline = pipeline
        self.engine = engine
        self.capabilities = engine.capabilities
        self.with_tensors = not self.capabilities.processes_media
        self.planner = Planner(pipeline, self.capabilities)
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._streams: set[Stream] = set()
        self._releases: set[asyncio.Task[None]] = set()
        self._closed = False

    async def prepare(self, function: Callable[[], _R]) -> _R:
        """Run `plan` methods off the loop. If one refuses, no uuid stays bound to its item."""

        def run() -> _R:
            with self.pipeline.rollback_on_error():
                return function()

        return await off_loop(run)

    def plan(self, call: Call) -> Plan:
        self._check_generates()
        max_length = call.max_length
        if max_length is None and call.truncate:
            max_length = self.planner.truncation_limit(call.params)
        prepared = self.pipeline.prepare(
            call.prompt,
            path=call.path,
            max_length=max_length,
            truncate=call.truncate,
            with_tensors=self.with_tensors,
        )
        params = _params_for(prepared, call)
        return self.planner.plan(prepared, prepared.inputs, params, path=call.path)

    def plan_turn(
        self, call: Call, context: Context, session_id: str, *, pin: bool
    ) -> tuple[Plan, Context]:
        """The plan for a session's turn, and the context with the turn's chunk in it."""
        self._check_generates()
        limit = self.planner.context_limit
        if call.truncate and call.max_length is None:
            used = 0 if context.inputs is None else len(ids_of(context.inputs))
            limit = self.planner.truncation_limit(call.params, used)
        context, prepared = extend(
            self.pipeline,
            context,
            call.prompt,
            max_length=call.max_length,
            truncate=call.truncate,
            limit=limit,
            generate=call.params.max_tokens != 0,
            with_tensors=self.with_tensors,
        )
        assert context.inputs is not None
        params = _params_for(prepared, call)
        if params.n > 1:
            raise InputError(f"n is {params.n}, but a turn has one reply; use session.fork()")
        if prepared.is_chat and (params.max_tokens == 0) != (call.params.max_tokens == 0):
            raise InputError("in a session, max_tokens=0 goes in the turn's SamplingParams alone")
        plan = self.planner.plan(prepared, context.inputs, params, session_id=session_id, pin=pin)
        if context.chat is not None:
            plan = dataclasses.replace(plan, tools=context.chat.tools)
        return plan, context

    def stream(self, plan: Plan, turn: int = 0) -> Stream:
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

    async def complete(self, plan: Plan) -> Result:
        plan = await with_language(self, plan)
        async with self.stream(plan) as stream:
            deltas = [delta async for delta in stream]
        return await self.result(plan, deltas)

    async def result(self, plan: Plan, deltas: Sequence[Delta]) -> Result:
        """A finished stream's deltas as a whole."""
        if plan.prepared.is_chat or plan.prepared.plugin is not None:
            # Parsing a reply and a plugin's work can both take a while.
            return await asyncio.to_thread(self._result, plan, deltas)
        return self._result(plan, deltas)

    async def ask(self, method: Callable[[_A], Awaitable[_R]], argument: _A) -> _R:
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

    def release_soon(self, session_id: str) -> None:
        """Release a session that was dropped unclosed. Any thread may call this."""
        with suppress(RuntimeError):  # The loop is closed, and the engine went with it.
            self._loop.call_soon_threadsafe(self._start_release, session_id)

    async def release(self, session_id: str) -> None:
        if not self._closed and isinstance(self.engine, SessionEngine):
            await self.engine.release(session_id)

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

    def _start_release(self, session_id: str) -> None:
        task = self._loop.create_task(self.release(session_id))
        self._releases.add(task)
        task.add_done_callback(self._releases.discard)

    def _check_generates(self) -> None:
        model = self.pipeline.model
        if model.task != "generate":
            advice = "; it is a cross encoder, so use score()" if model.task == "score" else ""
            raise UnsupportedError(f"{model.name or 'this model'} does not generate text{advice}")

    def _result(self, plan: Plan, deltas: Sequence[Delta]) -> Result:
        by_index: list[list[Delta]] = [[] for _ in range(plan.params.n)]
        for delta in deltas:
            by_index[delta.index].append(delta)

        def first(name: str) -> Any:
            values = (getattr(delta, name) for delta in by_index[0])
            return next((value for value in values if value is not None), None)

        inputs, plugin = plan.inputs, plan.prepared.plugin
        result = Result(
            prompt_token_ids=list(ids_of(prompt_side(inputs))),
            decoder_prompt_token_ids=list(ids_of(inputs["decoder"]))
            if "decoder" in inputs
            else None,
            outputs=[self._with_message(plan, join_deltas(own)) for own in by_index],
            cached_tokens=first("cached_tokens") or 0,
            truncated_tokens=prompt_side(plan.prepared.inputs).get("truncated_tokens", 0),
            prompt_logprobs=first("prompt_logprobs"),
            prompt_top_logprobs=first("prompt_top_logprobs"),
        )
        if plugin is None:
            return result
        return dataclasses.replace(result, data=plugin.post_process(result))

    def _with_message(self, plan: Plan, output: Output) -> Output:
        if not plan.prepared.is_chat or plan.params.max_tokens == 0:
            return output
        message = self.pipeline.chat.parse_reply(
            ids_of(decoder_side(plan.inputs)), output.token_ids, output.text, tools=plan.tools
        )
        return dataclasses.replace(output, message=message)


def _params_for(prepared: Prepared, call: Call) -> SamplingParams:
    """The call's parameters, with any that a data prompt's own data sets."""
    plugin = prepared.plugin
    return call.params if plugin is None else plugin.sampling_params(call.params)
