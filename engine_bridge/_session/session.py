"""Sessions: a context that only grows, one turn at a time."""

import dataclasses
import os
import weakref
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
)
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Self

from promptwire.engine_bridge._request import (
    Call,
    CallReader,
    Chunks,
    Request,
    Runtime,
    defer_error,
    join_deltas,
    new_id,
    require,
)
from promptwire.engine_bridge._results import Delta, Result
from promptwire.engine_bridge._session.chunks import TurnCalls
from promptwire.engine_bridge._session.transcript import Transcript, Turn
from promptwire.engine_bridge._session.turn import OpenTurn
from promptwire.inputs import (
    DecoderOnlyInputs,
    InputError,
    SamplingParams,
    StreamingInput,
    UnsupportedError,
    unexpanded_ids_of,
)
from promptwire.inputs._values import checks_keywords, copy_tree
from promptwire.preprocess._prepare import Pipeline, Side, append_reply


@dataclasses.dataclass(frozen=True)
class SessionHost:
    """What a session needs of its bridge."""

    reader: CallReader
    runtime: Callable[[], Awaitable[Runtime]]
    pipeline: Callable[[], Pipeline]


def check_session(runtime: Runtime, *, pin: bool) -> None:
    if runtime.pipeline.model.is_encoder_decoder:
        raise UnsupportedError(
            "an encoder-decoder model cannot hold a session, since its reply is no part of "
            "its next prompt; send each prompt by itself"
        )
    if pin:
        require(runtime.capabilities, "pin")


@checks_keywords
class AsyncSession:
    """A context that each turn appends to. Get one from `AsyncBridge.session()`.

    A turn sees every earlier input id and every sampled id, then its own chunk. A turn that
    fails, is cancelled or is left unread leaves the session as it was.
    """

    def __init__(self, host: SessionHost, transcript: Transcript, *, pin: bool) -> None:
        self._host = host
        self._transcript = transcript
        self._pin = pin
        self._id = new_id()
        self._turn: OpenTurn | None = None
        self._release: weakref.finalize[[str], AsyncSession] | None = None
        self._used: Runtime | None = None

    def generate(
        self,
        prompt: Request | StreamingInput | Chunks,
        params: SamplingParams | None = None,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> AsyncGenerator[Delta, None]:
        """Stream one turn, or a turn for each `StreamingInput` of an iterable.

        `max_length` and `truncate` apply to each chunk; what is already there is never cut.
        """
        calls = TurnCalls(self._host.reader, prompt, params, max_length, truncate)
        return self._generate(calls, then_close=False)

    def complete(
        self,
        prompt: Request | StreamingInput,
        params: SamplingParams | None = None,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> Coroutine[Any, Any, Result]:
        """Run one turn, and give its whole reply."""
        read = partial(self._host.reader.read, prompt, params, max_length, truncate)
        return self._complete(defer_error(read))

    @property
    def inputs(self) -> DecoderOnlyInputs | None:
        """A copy of the whole context, with its media and embeddings; `None` before any turn."""
        inputs: DecoderOnlyInputs | None = copy_tree(
            self._transcript.context.inputs, "session.inputs", self._host.reader.limits
        )
        return inputs

    @property
    def token_ids(self) -> list[int]:
        """The id at each position of the context, and -1 for an embedding row."""
        return list(self._transcript.token_ids)

    @property
    def sampled_mask(self) -> list[bool]:
        """For each position, whether the model sampled it."""
        return self._transcript.sampled_mask()

    @property
    def logprobs(self) -> list[float]:
        """For each position: 0.0 if it was not sampled, and NaN if the engine gave no logprob."""
        return self._transcript.logprobs()

    @property
    def turns(self) -> list[Turn]:
        return list(self._transcript.turns)

    @property
    def matches_template(self) -> bool:
        """Whether the context's text is what the chat template renders for the whole chat.

        It is false where the template rewrites history, and for a context that is no chat.
        """
        context = self._transcript.context
        if context.inputs is None or context.chat is None:
            return context.inputs is None
        ids = unexpanded_ids_of(context.inputs)
        return self._host.pipeline().chat.matches_template(context.chat, ids)

    def fork(self) -> "AsyncSession":
        """A session that goes on from the finished turns, and shares their cached prefix."""
        return AsyncSession(self._host, self._transcript, pin=self._pin)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the finished turns to a JSON file, which `load_session` opens on any engine."""
        from promptwire.engine_bridge._session.file import save_transcript

        save_transcript(self._transcript, self._host.pipeline(), path, self._host.reader.limits)

    async def aclose(self) -> None:
        """Abort an open turn, and free what the engine keeps. The session's record stays."""
        if self._turn is not None:
            await self._turn.drop("the session was closed during this turn")
        if self._release is not None and self._used is not None and self._release.detach():
            await self._used.release(self._id)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _generate(self, calls: TurnCalls, *, then_close: bool) -> AsyncGenerator[Delta, None]:
        try:
            async for call in calls:
                async with self._open_turn(call) as turn:
                    async for delta in turn.stream:
                        turn.add(delta)
                        if delta.finish_reason is not None:
                            self._commit(turn)
                        yield _as_asked(delta, turn.plan.params)
        finally:
            try:
                await calls.aclose()
            finally:
                if then_close:
                    await self.aclose()

    async def _complete(self, read: Callable[[], Call]) -> Result:
        call = read()
        async with self._open_turn(call) as turn:
            async for delta in turn.stream:
                turn.add(delta)
            turn.is_working = True
            deltas = [_as_asked(delta, turn.plan.params) for delta in turn.deltas]
            result = await turn.runtime.result(turn.plan, deltas)
            self._commit(turn)
        return result

    @asynccontextmanager
    async def _open_turn(self, call: Call) -> AsyncIterator[OpenTurn]:
        earlier = self._turn
        if earlier is not None and earlier.is_busy:
            raise InputError("this session is in the middle of a turn; await it, or use fork()")
        turn = self._turn = OpenTurn()
        try:
            if earlier is not None:
                # Its reader has walked away, and waiting for that one could be for ever.
                await earlier.drop("this turn was dropped, as the session began another")
            runtime = await self._host.runtime()
            check_session(runtime, pin=self._pin)
            before = self._transcript
            plan, context = await runtime.prepare(
                partial(runtime.plan_turn, call, before.context, self._id, pin=self._pin)
            )
            turn.check_alive()
            self._watch(runtime)
            async with runtime.stream(plan, len(before.turns)) as stream:
                turn.begin(runtime, plan, context, stream)
                yield turn
        finally:
            if self._turn is turn:
                self._turn = None

    def _commit(self, turn: OpenTurn) -> None:
        turn.check_alive()
        reply = join_deltas(turn.deltas)
        context = turn.context
        if turn.plan.params.max_tokens != 0:
            context = append_reply(turn.runtime.pipeline, context, reply.token_ids)
        self._transcript = self._transcript.with_turn(context, reply)
        self._turn = None

    def _watch(self, runtime: Runtime) -> None:
        """See to it that the engine hears of this session's end, closed or not."""
        if self._release is None or not self._release.alive:
            self._used = runtime
            self._release = weakref.finalize(self, runtime.release_soon, self._id)
            self._release.atexit = False


def _as_asked(delta: Delta, params: SamplingParams) -> Delta:
    """The reader's own copy of a delta, without logprobs that only the session wanted."""
    logprobs = None if params.logprobs is None else list(delta.logprobs or ())
    return dataclasses.replace(delta, token_ids=list(delta.token_ids), logprobs=logprobs)
