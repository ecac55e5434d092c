"""`AsyncSession`: a context that only grows, one turn at a time."""

import dataclasses
import weakref
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from promptwire.engine_bridge._request import (
    Awaited,
    Call,
    PromptOrInputs,
    Runner,
    join_deltas,
    new_id,
    raises_when_awaited,
    require,
)
from promptwire.engine_bridge._results import Delta, Result
from promptwire.engine_bridge._session.chunks import Chunks, TurnCalls
from promptwire.engine_bridge._session.record import SessionHost, SessionRecord, SessionState
from promptwire.engine_bridge._session.transcript import Transcript
from promptwire.engine_bridge._session.turn import OpenTurn, plan_turn
from promptwire.inputs import InputError, SamplingParams, StreamingInput, UnsupportedError
from promptwire.inputs._system.concurrency import off_loop
from promptwire.inputs._values import checks_keywords
from promptwire.preprocess._prepare import Side, append_reply


def check_session(runner: Runner, *, pin: bool) -> None:
    if runner.pipeline.model.is_encoder_decoder:
        raise UnsupportedError(
            "an encoder-decoder model cannot hold a session, since its reply is no part of "
            "its next prompt; send each prompt by itself"
        )
    if pin:
        require(runner.capabilities, "pin")


@checks_keywords
class AsyncSession(SessionRecord):
    """A context that each turn appends to. Get one from `AsyncBridge.session()`.

    A turn sees every earlier input id and every sampled id, then its own chunk. A turn that
    fails, is cancelled or is left unread leaves the session as it was.
    """

    def __init__(self, host: SessionHost, transcript: Transcript, *, pin: bool) -> None:
        self._state = SessionState(host, transcript)
        self._pin = pin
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
        call = self._state.host.checker.check(prompt, params, max_length, truncate)

        async def run() -> Result:
            async with self._open_turn(call, streaming=False) as turn:
                async for delta in turn.stream:
                    turn.add(delta)
                turn.is_working = True
                deltas = [_as_asked(delta, turn.stream.plan.params) for delta in turn.deltas]
                result = await turn.runner.result(turn.stream.plan, deltas)
                self._commit(turn)
            return result

        return run()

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

    def fork(self) -> "AsyncSession":
        """A session that continues from the finished turns, and shares their cached prefix."""
        return AsyncSession(self._state.host, self._state.transcript, pin=self._pin)

    async def aclose(self) -> None:
        """Abort an open turn, and free what the engine keeps. The session's record stays."""
        if self._turn is not None:
            await self._turn.drop("the session was closed during this turn")
        if self._release is not None and self._runner is not None and self._release.detach():
            await self._runner.release(self._id)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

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
    async def _open_turn(self, call: Call, *, streaming: bool) -> AsyncIterator[OpenTurn]:
        """A turn's life: claim the session, extend its context, plan, and stream.

        The body reads the stream and commits the turn. Without a commit, nothing changes.
        """
        earlier = self._turn
        if earlier is not None and earlier.is_busy:
            raise InputError("this session is in the middle of a turn; await it, or use fork()")
        turn = self._turn = OpenTurn()
        try:
            if earlier is not None:
                # Nobody is reading that turn, so it may never end by itself.
                await earlier.drop("this turn was dropped, as the session began another")
            runner = await self._state.host.start()
            check_session(runner, pin=self._pin)
            before = self._state.transcript
            plan, context = await off_loop(
                plan_turn, runner, call, before.context, self._id, self._pin, streaming
            )
            turn.check_alive()
            self._release_when_collected(runner)
            async with await runner.stream(
                dataclasses.replace(plan, turn=len(before.turns))
            ) as stream:
                turn.begin(runner, context, stream)
                yield turn
        finally:
            if self._turn is turn:
                self._turn = None

    def _commit(self, turn: OpenTurn) -> None:
        turn.check_alive()
        reply = join_deltas(turn.deltas)
        context = turn.context
        if turn.stream.plan.params.max_tokens != 0:
            context = append_reply(turn.runner.pipeline, context, reply.token_ids)
        self._state.transcript = self._state.transcript.with_turn(context, reply)
        self._turn = None

    def _release_when_collected(self, runner: Runner) -> None:
        """Make sure that the engine hears of this session's end, even if it is never closed."""
        if self._release is None or not self._release.alive:
            self._runner = runner
            self._release = weakref.finalize(self, runner.release_soon, self._id)
            self._release.atexit = False


def _as_asked(delta: Delta, params: SamplingParams) -> Delta:
    """The reader's own copy of a delta, without logprobs that only the session wanted."""
    logprobs = None if params.logprobs is None else list(delta.logprobs or ())
    return dataclasses.replace(delta, token_ids=list(delta.token_ids), logprobs=logprobs)
