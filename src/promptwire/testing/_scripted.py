"""An engine that has no weights, and says what it is told to."""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias, get_args

from promptwire.engine_bridge import (
    Capabilities,
    EngineOutput,
    EngineRequest,
    Feature,
    FinishReason,
)
from promptwire.inputs import EMBEDDING_ID, EngineError, InputError, decoder_side, ids_of
from promptwire.inputs._values import check_int

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from promptwire.engine_bridge._engines.shared import EngineSetup
    from promptwire.preprocess._tokenize import TextTokenizer

_CAPABILITIES = Capabilities(
    name="scripted",
    features=frozenset(get_args(Feature)) - {"score", "embed", "cached_tokens"},
    processes_media=True,
)


@dataclass(frozen=True)
class ScriptedReply:
    """A reply, and how it goes wrong."""

    content: str | Sequence[int] = ""
    delay: float = field(default=0.0, kw_only=True)
    """Seconds before each output."""
    fail_after: int | None = field(default=None, kw_only=True)
    """Raise `error` after this many ids."""
    error: Exception | None = field(default=None, kw_only=True)
    stall_after: int | None = field(default=None, kw_only=True)
    """Go silent after this many ids, until the request is aborted."""
    logprob: float = field(default=-1.0, kw_only=True)
    """The logprob of each id."""


_Reply: TypeAlias = str | Sequence[int] | Exception | ScriptedReply


class ScriptedEngine:
    """An engine for tests of streaming code. Everything above it is the real thing.

    Each request gets the next reply, then the end token. It stops at `max_tokens` and at stop
    ids; under `ignore_eos` the reply repeats. Other sampling parameters are only recorded.

    Args:
        replies: Texts, lists of ids, exceptions to raise and `ScriptedReply`s; or a function
            from an `EngineRequest` to one of them. One string is the reply to every request.
        chunk_size: How many ids come in one output.
        capabilities: What it declares, to test how refusals are handled.
        tokenizer: Needed only where no bridge lends it one.
    """

    def __init__(
        self,
        replies: str | Iterable[_Reply] | Callable[[EngineRequest], _Reply],
        *,
        chunk_size: int = 1,
        capabilities: Capabilities = _CAPABILITIES,
        tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> None:
        self.capabilities = capabilities
        self.requests: list[EngineRequest] = []
        """Every request, in order."""
        self.active: list[EngineRequest] = []
        self.aborted: list[EngineRequest] = []
        self.released: list[str] = []
        """The ids of the sessions that have ended."""
        self.closed = False
        if isinstance(replies, str):
            replies = itertools.repeat(replies)
        self._replies = replies if callable(replies) else _in_turn(iter(replies))
        self._chunk_size = check_int(chunk_size, "chunk_size", 1)
        self._given_tokenizer = tokenizer
        self._tokenizer: TextTokenizer | None = None
        self._end_ids: Sequence[int] = ()
        self._death: Exception | None = None
        self._sleepers: set[asyncio.Future[None]] = set()

    def kill(self, error: Exception | None = None) -> None:
        """Fail every open and later request, as an engine that has died. Any thread may call it."""
        self._death = error or EngineError("the scripted engine has died")
        for sleeper in list(self._sleepers):
            with suppress(RuntimeError):  # Its loop is closed.
                sleeper.get_loop().call_soon_threadsafe(sleeper.cancel)

    async def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        self.requests.append(request)
        self.active.append(request)
        finish: FinishReason | None = None
        try:
            await self._sleep(0)
            reply = self._reply_to(request)
            ids = self._ids(reply, request)
            fault = min(n for n in (reply.fail_after, reply.stall_after, len(ids)) if n is not None)
            for start in range(0, fault, self._chunk_size):
                await self._sleep(reply.delay)
                end = min(start + self._chunk_size, fault)
                if end == len(ids):
                    finish = "stop" if ids[-1] in request.params.stop_token_ids else "length"
                yield _output(request, ids[start:end], reply.logprob, finish, is_first=not start)
            if finish is None:
                if fault == reply.stall_after:
                    await self._sleep(None)
                raise reply.error or EngineError(f"the scripted reply failed after {fault} ids")
        except (GeneratorExit, asyncio.CancelledError):
            if finish is None:
                self.aborted.append(request)
            raise
        finally:
            self.active = [other for other in self.active if other is not request]

    async def release(self, session_id: str) -> None:
        self.released.append(session_id)

    async def aclose(self) -> None:
        self.closed = True
        self.kill(EngineError("the scripted engine is closed"))

    def use_setup(self, setup: EngineSetup) -> None:
        from promptwire.preprocess import pipeline_of

        self._tokenizer = pipeline_of(setup.preprocessor).tokenizer
        self._end_ids = setup.preprocessor.model.eos_token_ids

    def _reply_to(self, request: EngineRequest) -> ScriptedReply:
        reply = self._replies(request)
        if isinstance(reply, Exception):
            raise reply
        return reply if isinstance(reply, ScriptedReply) else ScriptedReply(reply)

    def _ids(self, reply: ScriptedReply, request: EngineRequest) -> list[int]:
        tokenizer = self._text_tokenizer()
        content = reply.content
        script = tokenizer.encode_continuation(content) if isinstance(content, str) else [*content]
        script += self._end_ids[:1] or [tokenizer.reference.eos_token_id]
        ids = []
        for token in itertools.islice(itertools.cycle(script), request.max_tokens):
            ids.append(token)
            if token in request.params.stop_token_ids:
                break
        return ids

    def _text_tokenizer(self) -> TextTokenizer:
        if self._tokenizer is None:
            if self._given_tokenizer is None:
                raise InputError("a ScriptedEngine that no bridge has opened needs tokenizer=")
            from promptwire.preprocess._tokenize import TextTokenizer

            self._tokenizer = TextTokenizer(self._given_tokenizer)
        return self._tokenizer

    async def _sleep(self, seconds: float | None) -> None:
        """Wait that long, or for ever, unless the engine dies."""
        if seconds == 0:
            await asyncio.sleep(0)
        else:
            sleeper: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            self._sleepers.add(sleeper)
            try:
                if self._death is None:
                    await asyncio.wait([sleeper], timeout=seconds)
            finally:
                self._sleepers.discard(sleeper)
        if self._death is not None:
            raise self._death


def _in_turn(replies: Iterator[_Reply]) -> Callable[[EngineRequest], _Reply]:
    return lambda _: next(replies, EngineError("the scripted engine has no reply left"))


def _output(
    request: EngineRequest,
    ids: list[int],
    logprob: float,
    finish: FinishReason | None,
    *,
    is_first: bool,
) -> EngineOutput:
    def likeliest(token: int, count: int) -> dict[int, float]:
        others = (other for other in itertools.count() if other != token)
        ranked = itertools.islice(itertools.chain([token], others), count)
        return {other: logprob - rank * math.log(4) for rank, other in enumerate(ranked)}

    fields: dict[str, Any] = {}
    if (count := request.params.logprobs) is not None:
        fields["logprobs"] = [logprob] * len(ids)
        fields["top_logprobs"] = [likeliest(token, count) for token in ids] if count else None
    if is_first and (count := request.params.prompt_logprobs) is not None:
        scored = [EMBEDDING_ID, *ids_of(decoder_side(request.inputs))[1:]]
        fields["prompt_logprobs"] = [None if t == EMBEDDING_ID else logprob for t in scored]
        if count:
            tops = [None if t == EMBEDDING_ID else likeliest(t, count) for t in scored]
            fields["prompt_top_logprobs"] = tops
    return EngineOutput(token_ids=ids, finish_reason=finish, **fields)
