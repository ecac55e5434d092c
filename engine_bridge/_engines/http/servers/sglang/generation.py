"""Generates one reply, through as many requests to the server as it takes."""

import asyncio
import dataclasses
import math
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Literal, TypeAlias

from promptwire.engine_bridge._engines.http import replies as read
from promptwire.engine_bridge._engines.http.client import Client
from promptwire.engine_bridge._engines.http.errors import MalformedReplyError, RetryableError
from promptwire.engine_bridge._engines.http.local_model import LocalModel
from promptwire.engine_bridge._engines.http.servers.sglang import replies, requests
from promptwire.engine_bridge._engines.http.servers.sglang.filters import filtered
from promptwire.engine_bridge._engines.http.servers.sglang.plan import ServerTraits, plan_request
from promptwire.engine_bridge._engines.http.servers.sglang.replies import Token
from promptwire.engine_bridge._protocol import (
    EngineOutput,
    EngineRequest,
    FinishReason,
    LogprobsMode,
)
from promptwire.inputs import decoder_side, ids_of

_Ending: TypeAlias = FinishReason | Literal["restart"] | None

_IDS_PER_SCORING = 16
_IDS_PER_CUMULATIVE_STREAM = 256
"""A stream that repeats the reply in each event grows with the square of its length."""
_SEED_STEP = 0x5DEECE66D


class Generation:
    """The state of one reply. Creating it may raise `UnsupportedError`."""

    def __init__(
        self,
        request: EngineRequest,
        client: Client,
        model: LocalModel,
        mode: LogprobsMode,
        traits: ServerTraits,
    ) -> None:
        self._request, self._client, self._mode, self._traits = request, client, mode, traits
        self._params = request.params
        self._vocab_size = model.vocab_size
        self._plan = plan_request(request.params, model, mode, traits)
        self._prompt = ids_of(decoder_side(request.inputs))
        self._reply: list[int] = []
        self._seed = request.params.seed
        self._first = EngineOutput()
        """What is known about the prompt, which goes out with the first ids."""

    async def outputs(self) -> AsyncGenerator[EngineOutput, None]:
        if self._params.prompt_logprobs is not None:
            await self._score_prompt(self._params.prompt_logprobs)
        while True:
            async with aclosing(self._continue()) as outputs:
                async for output in outputs:
                    yield output
                    if output.finish_reason is not None:
                        return

    async def _continue(self) -> AsyncGenerator[EngineOutput, None]:
        """Send one request for the rest of the reply. It may end without finishing the reply."""
        pending: list[Token] = []
        async with aclosing(self._stream()) as events:
            async for tokens, ending in events:
                kept, ending = self._accept(tokens, ending, len(self._reply) + len(pending))
                pending += kept
                if self._plan.rescores and pending:
                    if ending is None and len(pending) < _IDS_PER_SCORING:
                        continue
                    if not (pending := await self._rescore(pending)):
                        return
                finish = None if ending == "restart" else ending
                if pending or finish:
                    yield self._output(pending, finish)
                    pending = []
                if ending is not None:
                    return
        raise RetryableError(f"{self._client.url} ended the stream before the end of the reply")

    async def _stream(self) -> AsyncGenerator[tuple[list[Token], _Ending], None]:
        """The new tokens of each event, and why the server stopped."""
        params, plan, done = self._params, self._plan, len(self._reply)
        count = self._request.max_tokens - done
        is_cumulative = not self._traits.streams_deltas
        if is_cumulative and plan.can_restart:
            count = min(count, _IDS_PER_CUMULATIVE_STREAM)
        top = None if plan.rescores else params.logprobs
        if plan.filters:
            top = max(top or 0, params.top_k)
        rest = params.replace(min_tokens=max(0, params.min_tokens - done), seed=self._seed)
        sampling = requests.sampling_fields(rest, count, plan.ignore_eos)
        body = requests.stream_body(self._request, self._reply, sampling, top)

        logprobs, seen = count * (top or 0), 0
        repeats = count * (2 * count + logprobs) // 64 if is_cumulative else 0
        stream = self._client.stream(requests.GENERATE, body, count + repeats, logprobs)
        async with aclosing(stream) as events:
            async for event in events:
                ending: _Ending = replies.finish_reason(event, self._client)
                meta = replies.meta_of(event, len(self._prompt) + done)
                if not done and self._first.cached_tokens is None:
                    self._first = EngineOutput(cached_tokens=read.count(meta, "cached_tokens"))
                total = read.count(meta, "completion_tokens", seen)
                part = slice(seen, total) if is_cumulative else slice(None)
                tokens = replies.sampled_tokens(event, part, top, self._vocab_size)
                if (seen := seen + len(tokens)) != total or total > count:
                    raise MalformedReplyError("its count of tokens is wrong")
                yield tokens, "restart" if ending == "length" and seen == count else ending

    def _accept(
        self, tokens: list[Token], ending: _Ending, before: int
    ) -> tuple[list[Token], _Ending]:
        """The tokens that belong to the reply by our rules, and what follows them."""
        for i, token in enumerate(tokens):
            if self._plan.filters and not self._passes_filters(token):
                return tokens[:i], "restart"
            if token.id in self._params.stop_token_ids:
                return tokens[: i + 1], "stop"
        if before + len(tokens) == self._request.max_tokens:
            return tokens, "length"
        if ending == "stop" and self._plan.can_restart and not self._plan.ignore_eos:
            # The server adds end tokens of its own for some tokenizers.
            self._plan = dataclasses.replace(self._plan, ignore_eos=True)
            return tokens, "restart"
        return tokens, ending

    def _passes_filters(self, token: Token) -> bool:
        """The server's filters keep more ids than ours. Drawing again until ours keep the id too
        gives exactly our distribution."""
        row = filtered(token.row, self._params, self._traits.scales_logprobs)
        if self._mode == "processed":
            token.row = row
        if row[token.id] > -math.inf:
            return True
        if not self._plan.can_restart:
            raise RetryableError(
                f"{self._client.url} sampled an id that its filters drop", "failed"
            )
        if self._seed is not None:  # The same seed would draw the same id here.
            self._seed = (self._seed + _SEED_STEP) % 2**63
        return False

    async def _rescore(self, tokens: list[Token]) -> list[Token]:
        """The tokens with raw logprobs, or none if the weights that sampled them are gone."""
        start = len(self._prompt) + len(self._reply) - 1
        ids = [token.id for token in tokens]
        scored = await self._score([*self._reply, *ids], start, self._params.logprobs or 0)
        if scored[0].weights == tokens[0].weights:
            return scored
        if self._plan.can_restart:
            return []
        raise RetryableError(
            f"{self._client.url} got new weights before the raw logprobs of a penalised reply "
            'were computed; logprobs_mode="processed" has no such limit',
            "failed",
        )

    async def _score_prompt(self, k: int) -> None:
        tokens = await self._score([], 0, k) if len(self._prompt) > 1 else []
        self._first = EngineOutput(
            # Scoring bypasses the cache, and the stream then hits what it stored.
            cached_tokens=0,
            prompt_logprobs=[None, *_logprobs(tokens)],
            prompt_top_logprobs=[None, *_likeliest(tokens, k)] if k else None,
        )

    async def _score(self, reply: Sequence[int], start: int, k: int) -> list[Token]:
        """The tokens after position `start` of the prompt and `reply`, with raw logprobs."""
        body = requests.score_body(self._request, reply, start, k)
        ids = body["input_ids"][start + 1 :]
        answer = await self._client.call(requests.GENERATE, body, len(ids) * (k + 1))
        replies.finish_reason(answer, self._client)
        meta = replies.meta_of(answer, len(body["input_ids"]))
        return await asyncio.to_thread(replies.scored_tokens, meta, ids, k, self._vocab_size)

    def _output(self, tokens: list[Token], finish: FinishReason | None) -> EngineOutput:
        k, ids = self._params.logprobs, [token.id for token in tokens]
        about_prompt = EngineOutput() if self._reply else self._first
        self._reply += ids
        return dataclasses.replace(
            about_prompt,
            token_ids=ids,
            logprobs=None if k is None else _logprobs(tokens),
            top_logprobs=_likeliest(tokens, k) if k else None,
            finish_reason=finish,
        )


def _logprobs(tokens: list[Token]) -> list[float]:
    return [token.row[token.id] for token in tokens]


def _likeliest(tokens: list[Token], k: int) -> list[dict[int, float]]:
    return [read.likeliest(token.row, k) for token in tokens]
