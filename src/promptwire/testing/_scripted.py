"""An engine for tests, which has no weights and returns scripted replies."""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import TYPE_CHECKING, TypeAlias, get_args

from promptwire.engine_bridge import (
    Capabilities,
    EngineOutput,
    EngineRequest,
    EngineSetup,
    Feature,
    FinishReason,
    Weights,
)
from promptwire.inputs import (
    EMBEDDING_ID,
    EngineError,
    InputError,
    SamplingParams,
    decoder_side,
    ids_of,
)
from promptwire.inputs._values import check_int
from promptwire.preprocess import pipeline_of
from promptwire.preprocess._tokenize import TextTokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CAPABILITIES = Capabilities(
    name="scripted",
    features=frozenset(get_args(Feature)) - {"score", "embed", "cached_tokens", "loglikelihood"},
    parameters=frozenset(field.name for field in fields(SamplingParams)),
    processes_media=True,
)


@dataclass(frozen=True)
class ScriptedReply:
    """One reply of a `ScriptedEngine`, with optional delays and failures."""

    content: str | Sequence[int] = ""
    """The reply's text or token ids."""
    _: KW_ONLY
    delay: float = 0.0
    """Seconds to wait before each output."""
    fail_after: int | None = None
    """Raise `error` after this many ids."""
    error: Exception | None = None
    """The exception for `fail_after`. The default is an `EngineError`."""
    stall_after: int | None = None
    """Stop sending after this many ids, and wait until the request is aborted."""
    logprob: float = -1.0
    """The logprob of each id."""


_Reply: TypeAlias = str | Sequence[int] | Exception | ScriptedReply


class ScriptedEngine:
    """An engine that returns scripted replies, for testing code that uses a bridge.

    Only the engine is replaced: checks, detokenization, stop strings and sessions are the real
    ones. Each request gets the next reply, followed by the end token. A reply stops at `max_tokens`
    and at stop ids, and repeats under `ignore_eos`. All other sampling parameters are accepted and
    only recorded, as are new weights, sleeping and resetting the cache. It takes either
    `logprobs_mode`, unless `capabilities` is given.

    Args:
        replies: An iterable of texts, lists of ids, exceptions to raise and `ScriptedReply`
            objects, or a function from an `EngineRequest` to one of those. A single string is the
            reply to every request.
        chunk_size: The number of ids in each output.
        capabilities: What the engine declares. Declare less to test how refusals are handled.
        tokenizer: Encodes text replies. It is needed only if the engine is used without a bridge.

    Raises:
        InputError: `chunk_size` is not a positive integer.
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
        """The requests that are still running."""
        self.aborted: list[EngineRequest] = []
        """The requests that the caller abandoned before they finished."""
        self.released: list[str] = []
        """The ids of the sessions that have ended."""
        self.updates: list[tuple[str, dict[str, tuple[int, ...]]]] = []
        """The version of each update of the weights, and its tensors' shapes by name."""
        self.asleep = False
        self.cache_resets = 0
        self.closed = False
        if isinstance(replies, str):
            replies = itertools.repeat(replies)
        self._replies = replies if callable(replies) else iter(replies)
        self._chunk_size = check_int(chunk_size, "chunk_size", 1)
        self._given_tokenizer = tokenizer
        self._tokenizer: TextTokenizer | None = None
        self._end_ids: Sequence[int] = ()
        self._fatal_error: Exception | None = None
        self._sleepers: set[asyncio.Future[None]] = set()

    def kill(self, error: Exception | None = None) -> None:
        """Fail every open and later request, as if the engine had died. Any thread may call this.

        Args:
            error: The exception that the requests raise. The default is an `EngineError`.
        """
        self._fatal_error = error or EngineError("the scripted engine has died")
        for sleeper in list(self._sleepers):
            with suppress(RuntimeError):  # Its loop is closed.
                sleeper.get_loop().call_soon_threadsafe(sleeper.cancel)

    async def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        """Record a request and stream its reply.

        Args:
            request: The request, as the bridge has prepared it.

        Yields:
            Outputs of `chunk_size` ids.

        Raises:
            EngineError: No reply is left or the engine is closed. A scripted exception is raised as
                it is.
            InputError: There is neither a bridge nor a `tokenizer`.
        """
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
        """Record the end of a session in `released`.

        Args:
            session_id: The session's id.
        """
        self.released.append(session_id)

    async def check_weights(self, weights: Weights) -> None:
        """Accept any names and shapes."""

    async def load_weights(self, weights: Weights, version: str) -> None:
        """Record the update in `updates`."""
        self.updates.append((version, dict(weights.shapes)))

    async def sleep(self) -> None:
        """Set `asleep`."""
        self.asleep = True

    async def wake(self) -> None:
        """Clear `asleep`."""
        self.asleep = False

    async def reset_cache(self) -> None:
        """Count the call in `cache_resets`."""
        self.cache_resets += 1

    async def aclose(self) -> None:
        """Set `closed`, and fail every open and later request."""
        self.closed = True
        self.kill(EngineError("the scripted engine is closed"))

    def use_setup(self, setup: EngineSetup) -> None:
        """Take the model's tokenizer and end tokens. A bridge calls this when it starts.

        Args:
            setup: The bridge's setup.
        """
        self._tokenizer = pipeline_of(setup.preprocessor).tokenizer
        self._end_ids = setup.preprocessor.model.eos_token_ids
        if self.capabilities is _CAPABILITIES:
            self.capabilities = replace(_CAPABILITIES, logprobs_mode=setup.logprobs_mode)

    def _reply_to(self, request: EngineRequest) -> ScriptedReply:
        if callable(self._replies):
            reply = self._replies(request)
        else:
            reply = next(self._replies, EngineError("the scripted engine has no reply left"))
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
            self._tokenizer = TextTokenizer(self._given_tokenizer)
        return self._tokenizer

    async def _sleep(self, seconds: float | None) -> None:
        """Wait for `seconds`, or for ever if it is `None`. Raise if the engine is killed."""
        if seconds == 0:
            await asyncio.sleep(0)
        else:
            sleeper: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            self._sleepers.add(sleeper)
            try:
                if self._fatal_error is None:
                    await asyncio.wait([sleeper], timeout=seconds)
            finally:
                self._sleepers.discard(sleeper)
        if self._fatal_error is not None:
            raise self._fatal_error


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

    count, prompt_count = request.params.logprobs, request.params.prompt_logprobs
    output = EngineOutput(
        token_ids=ids,
        finish_reason=finish,
        logprobs=None if count is None else [logprob] * len(ids),
        top_logprobs=[likeliest(token, count) for token in ids] if count else None,
    )
    if not is_first or prompt_count is None:
        return output
    scored = [EMBEDDING_ID, *ids_of(decoder_side(request.inputs))[1:]]
    logprobs = [None if t == EMBEDDING_ID else logprob for t in scored]
    tops = [None if t == EMBEDDING_ID else likeliest(t, prompt_count) for t in scored]
    return replace(
        output, prompt_logprobs=logprobs, prompt_top_logprobs=tops if prompt_count else None
    )
