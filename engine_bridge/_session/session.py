"""`AsyncSession`: a context that only grows, one turn at a time."""

import dataclasses
import warnings
import weakref
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Self, cast

from promptwire.engine_bridge._request import (
    Awaited,
    Call,
    PromptOrInputs,
    Runner,
    new_id,
    raises_when_awaited,
    require,
)
from promptwire.engine_bridge._results import Delta, Result
from promptwire.engine_bridge._session.chunks import Chunks, TurnCalls
from promptwire.engine_bridge._session.options import SessionOptions
from promptwire.engine_bridge._session.planning import TurnPlanner
from promptwire.engine_bridge._session.record import SessionHost, SessionRecord, SessionState
from promptwire.engine_bridge._session.transcript import Transcript
from promptwire.engine_bridge._session.turn import OpenTurn
from promptwire.inputs import (
    InputError,
    ProcessorInputs,
    PromptwireError,
    SamplingParams,
    StreamingInput,
    UnsupportedError,
)
from promptwire.inputs._system.concurrency import off_loop
from promptwire.inputs._values import check_int, checks_keywords, copy_tree
from promptwire.preprocess._prepare import Side


def check_session(runner: Runner, *, pin: bool) -> None:
    if runner.pipeline.model.is_encoder_decoder:
        raise UnsupportedError(
            "an encoder-decoder model cannot hold a session, since its reply is no part of "
            "its next prompt; send each prompt by itself"
        )
    if pin:
        require(runner.capabilities, "pin")


def warn_if_no_logprobs(runner: Runner) -> None:
    capabilities = runner.capabilities
    if "logprobs" not in capabilities.parameters:
        reason = capabilities.refusals.get("logprobs", "it does not declare them")
        warnings.warn(
            f"this session's logprobs will be NaN, as the {capabilities.name} engine cannot give "
            f"them; {reason}",
            stacklevel=5,
        )


@checks_keywords
class AsyncSession(SessionRecord):
    """A context that each turn appends to. Get one from `AsyncBridge.session()`.

    A turn sees every earlier input id and every sampled id, then its own chunk. A turn that
    fails, is cancelled or is left unread leaves the session as it was.
    """

    def __init__(self, host: SessionHost, transcript: Transcript, options: SessionOptions) -> None:
        self._state = SessionState(host, transcript, options)
        self._id = new_id()
        self._turn: OpenTurn | None = None
        self._release: weakref.finalize[[str], AsyncSession] | None = None
        self._runner: Runner | None = None

    @raises_when_awaited
    def complete(
        self,
        prompt: PromptOrInputs | StreamingInput,
        params: SamplingParams | None = None,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> Awaited[Result]:
        """Run one turn, and return its whole reply.

        The arguments and errors are those of `AsyncBridge.complete`. `max_length` and `truncate`
        apply to the new chunk; what is already in the context is never cut.
        """
        return self._complete(self._state.host.checker.check(prompt, params, max_length, truncate))

    @raises_when_awaited
    def check(
        self,
        prompt: PromptOrInputs,
        params: SamplingParams | None = None,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> Awaited[ProcessorInputs]:
        """Make the checks of a turn, and return the whole context that the engine would get.

        Nothing is sent, and the session does not change.
        """
        state = self._state
        call = state.host.checker.check(prompt, params, max_length, truncate)

        async def run() -> ProcessorInputs:
            planner = await self._planner(streaming=False)
            inputs = (await off_loop(planner.plan_turn, call)).plan.inputs
            return cast(
                ProcessorInputs, copy_tree(inputs, "the context", state.host.checker.limits)
            )

        return run()

    @raises_when_awaited
    def resume(self, params: SamplingParams | None = None) -> Awaited[Result]:
        """Continue the last reply after it was interrupted or cut, or sample it after a prefill.

        The last turn grows, and no turn is added. The result has the new ids and their text, and
        for a chat the whole message. `max_tokens`, `min_tokens` and the presence and frequency
        penalties count only the new ids.

        Raises:
            InputError: The last reply is complete, or `structured_outputs` would start midway.
        """
        return self._complete(self._state.host.checker.check_params(params))

    def interrupt(self) -> None:
        """End the running turn as `"abort"`, and keep it with the ids delivered so far.

        Its reader gets a last delta, or its result. Without a running turn, this does nothing.
        """
        turn = self._turn
        if turn is None or turn.is_finished:
            return
        turn.is_interrupted = True
        if turn.has_begun:
            turn.interrupt()
            try:
                self._commit(turn)
            except PromptwireError as error:
                turn.stream.end_with(error)

    def generate(
        self,
        prompt: PromptOrInputs | StreamingInput | Chunks,
        params: SamplingParams | None = None,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> AsyncGenerator[Delta, None]:
        """Stream one turn, or a turn for each `StreamingInput` of an iterable.

        The arguments and errors are those of `complete`.
        """
        calls = TurnCalls(self._state.host, prompt, params, max_length, truncate)
        return self._generate(calls, then_close=False)

    def fork(self, turns: int | None = None) -> "AsyncSession":
        """A session that continues from this one's finished turns, and shares their cached prefix.

        Args:
            turns: How many of the first turns it has. The default is all of them.

        Raises:
            InputError: The session has fewer turns.
        """
        state = self._state
        transcript, count = state.transcript, len(state.transcript.turns)
        if turns is not None and check_int(turns, "turns", 0, count) < count:
            transcript = transcript.first_turns(state.host.pipeline(), int(turns))
        state.options, options = state.options.split()
        return AsyncSession(state.host, transcript, options)

    async def aclose(self) -> None:
        """Abort an open turn, and free what the engine keeps. The session's record stays."""
        if self._turn is not None:
            await self._turn.drop("the session was closed during this turn")
        await self._release_now()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _complete(self, request: Call | SamplingParams) -> Result:
        async with self._open_turn(request, streaming=False) as turn:
            async for delta in turn.stream:
                turn.add(delta)
            turn.is_working = True
            result = await turn.runner.result(turn.stream.plan, turn.deltas)
            self._commit(turn)
        if turn.stream.plan.params.logprobs is None:
            outputs = [dataclasses.replace(result.outputs[0], logprobs=None)]
            return dataclasses.replace(result, outputs=outputs)
        return result

    async def _generate(self, calls: TurnCalls, *, then_close: bool) -> AsyncGenerator[Delta, None]:
        try:
            async for call in calls:
                async with self._open_turn(call, streaming=True) as turn:
                    async for delta in turn.stream:
                        turn.add(delta)
                        if delta.finish_reason is not None:
                            self._commit(turn)
                        yield _as_asked(delta, turn.stream.plan.params)
        finally:
            try:
                await calls.aclose()
            finally:
                if then_close:
                    await self.aclose()

    @asynccontextmanager
    async def _open_turn(
        self, request: Call | SamplingParams, *, streaming: bool
    ) -> AsyncIterator[OpenTurn]:
        """A turn's life: claim the session, extend its context, plan, and stream.

        The body reads the stream and commits the turn. Without a commit, nothing changes.
        Parameters with no prompt resume the last turn.
        """
        earlier = self._turn
        if earlier is not None and earlier.is_busy:
            raise InputError("this session is in the middle of a turn; await it, or use fork()")
        turn = self._turn = OpenTurn()
        try:
            if earlier is not None:
                # Nobody is reading that turn, so it may never end by itself.
                await earlier.drop("this turn was dropped, as the session began another")
            planner = await self._planner(streaming=streaming)
            runner = planner.runner
            if isinstance(request, Call):
                planned = await off_loop(planner.plan_turn, request)
            else:
                planned = await off_loop(planner.plan_resume, request)
            turn.check_alive()
            await self._use_id(runner, planned.session_id)
            async with await runner.stream(planned.plan) as stream:
                turn.check_alive()
                turn.begin(runner, planned, stream)
                if turn.is_interrupted:
                    self.interrupt()
                yield turn
        finally:
            if self._turn is turn:
                self._turn = None

    async def _planner(self, *, streaming: bool) -> TurnPlanner:
        state = self._state
        runner = await state.host.start()
        check_session(runner, pin=state.options.pin)
        if state.warns_at_start:
            state.warns_at_start = False
            warn_if_no_logprobs(runner)
        return TurnPlanner(runner, state.transcript, state.options, self._id, streaming)

    def _commit(self, turn: OpenTurn) -> None:
        turn.check_alive()
        if self._turn is turn:  # An interrupted turn is already in.
            self._state.transcript = turn.transcript()
            self._turn = None

    async def _use_id(self, runner: Runner, session_id: str) -> None:
        """Make sure that the engine hears of this id's end, even if the session is never closed."""
        if session_id != self._id:
            await self._release_now()
            self._id = session_id
        if self._release is None or not self._release.alive:
            self._runner = runner
            self._release = weakref.finalize(self, runner.release_soon, self._id)
            self._release.atexit = False

    async def _release_now(self) -> None:
        if self._release is not None and self._runner is not None and self._release.detach():
            await self._runner.release(self._id)


def _as_asked(delta: Delta, params: SamplingParams) -> Delta:
    """The reader's own copy of a delta, without logprobs that only the session wanted."""
    logprobs = None if params.logprobs is None else list(delta.logprobs or ())
    versions = delta.policy_versions and list(delta.policy_versions)
    return dataclasses.replace(
        delta, token_ids=list(delta.token_ids), logprobs=logprobs, policy_versions=versions
    )
