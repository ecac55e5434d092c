"""llama.cpp's server, over /completion.

It has no stop ids, `min_tokens` or bad words, and it always stops at its own end tokens. So a reply
is made of legs: each is one request that goes on from all the ids so far, over the prompt cache,
and ends when the ids that must be banned change.
"""

import dataclasses
import hashlib
import json
import random
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import NamedTuple, Self

from promptwire.engine_bridge._engines.http import replies as read
from promptwire.engine_bridge._engines.http.capabilities import LLAMA_CPP_SERVER
from promptwire.engine_bridge._engines.http.client import MAX_REPLY_BYTES, Client
from promptwire.engine_bridge._engines.http.faults import MalformedReplyError, ServerFault
from promptwire.engine_bridge._engines.http.identity import check_tokenizer
from promptwire.engine_bridge._engines.http.local_model import SAMPLE_TEXT, LocalModel
from promptwire.engine_bridge._engines.http.replies import Json
from promptwire.engine_bridge._engines.shared import banned_next
from promptwire.engine_bridge._protocol import EngineOutput, EngineRequest, FinishReason
from promptwire.inputs import EngineError, decoder_side, ids_of
from promptwire.inputs._values import check_int

_ROUTE = "/completion"
_INT32_MAX = 2**31 - 1
# A leg may have to be run twice, and the reader waits for that.
_LONGEST_LEG = 128

_NEUTRAL: Json = {
    # Naming the samplers switches the others off, and puts these in vLLM's order.
    "samplers": ["penalties", "temperature", "min_p", "top_k", "top_p"],
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "dynatemp_range": 0,
    "mirostat": 0,
    "min_keep": 0,
    "grammar": "",
    "ignore_eos": False,
    "backend_sampling": False,
    "post_sampling_probs": False,
    "cache_prompt": True,
    "n_cache_reuse": 0,
    "return_tokens": True,
    "timings_per_token": True,
    # Its default parser of the reply's text fails the request on bytes that are not UTF-8, which a
    # model may well sample. This one reads nothing.
    "chat_parser": json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}),
    "response_fields": [
        "tokens",
        "stop",
        "tokens_predicted",
        "tokens_evaluated",
        "completion_probabilities",
        "timings",
    ],
}


class _Step(NamedTuple):
    token: int
    logprobs: dict[int, float] | None
    """Of the token and the likeliest ones, where the server told them."""
    cached_tokens: int | None


class LlamaCppServer:
    def __init__(
        self, client: Client, name: str, model: LocalModel, context: int, slots: int
    ) -> None:
        self._client = client
        self._name = name
        self._model = model
        self.capabilities = dataclasses.replace(LLAMA_CPP_SERVER, max_model_len=context)
        self.concurrency = slots

    @classmethod
    async def connect(cls, client: Client, card: Json, model: LocalModel) -> Self:
        name, meta = card["id"], read.required(card, "meta", dict)
        for key, noun, ours in (
            ("n_vocab", "vocabulary size", model.vocab_size),
            ("n_embd", "hidden size", model.hidden_size),
        ):
            if (theirs := read.count(meta, key)) != ours:
                raise EngineError(
                    f"the model at {client.url} has a {noun} of {theirs}, "
                    f"but {model.name!r} has {ours}"
                )
        props = await client.ask("/props")
        encoded = await client.ask("/tokenize", {"content": SAMPLE_TEXT, "add_special": False})
        decoded = await client.ask("/detokenize", {"tokens": list(model.pieces)})
        ids, text = read.required(encoded, "tokens", list), read.required(decoded, "content", str)
        check_tokenizer(client, model, ids, text)
        context = read.count(read.required(props, "default_generation_settings", dict), "n_ctx", 1)
        return cls(client, name, model, context, read.count(props, "total_slots", 1))

    async def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        params = request.params
        prompt = ids_of(decoder_side(request.inputs))
        seed = random.getrandbits(63) if params.seed is None else params.seed
        reply: list[int] = []
        while True:
            banned = _banned(request, reply)
            end = params.min_tokens if len(reply) < params.min_tokens else request.max_tokens
            body = self._sampling(request, banned) | {
                "prompt": prompt + reply,
                "n_predict": min(end - len(reply), _LONGEST_LEG),
                "seed": _leg_seed(seed, len(reply)),
            }
            async with aclosing(self._leg(body)) as steps:
                async for step in steps:
                    output = await self._output(request, prompt, reply, step)
                    reply.append(step.token)
                    yield output
                    if output.finish_reason is not None:
                        return
                    if _banned(request, reply) != banned:
                        break

    def _sampling(self, request: EngineRequest, banned: frozenset[int]) -> Json:
        params = request.params
        window = params.extra_args.get("repeat_last_n")
        if window is not None:
            window = check_int(window, "extra_args['repeat_last_n']", -1)
        context = self.capabilities.max_model_len or _INT32_MAX
        return _NEUTRAL | {
            "model": self._name,
            "temperature": params.temperature,
            "top_k": min(params.top_k, _INT32_MAX),
            "top_p": params.top_p,
            "min_p": params.min_p,
            "repeat_penalty": params.repetition_penalty,
            "repeat_last_n": context if window in (None, -1) else min(window or 0, context),
            "logit_bias": [*params.logit_bias.items(), *((token, False) for token in banned)],
            "n_probs": 0 if params.logprobs is None else max(1, params.logprobs),
        }

    async def _leg(self, body: Json) -> AsyncGenerator[_Step, None]:
        """At least one step, and every id in order."""
        seen: list[int] = []
        async with aclosing(self._client.stream(_ROUTE, body | {"stream": True})) as events:
            async for event in events:
                if read.count(event, "tokens_evaluated") != len(body["prompt"]):
                    raise MalformedReplyError("it is for a prompt of another length")
                ids = read.token_ids(event, "tokens", self._model.vocab_size)
                predicted = read.count(event, "tokens_predicted", 1)
                timings = read.optional(event, "timings", dict) or {}
                cached = read.count(timings, "cache_n") if "cache_n" in timings else None
                if not len(seen) + len(ids) <= predicted <= body["n_predict"] or len(ids) > 1:
                    raise MalformedReplyError("its count of tokens is wrong")
                if predicted > len(seen) + len(ids):
                    break
                for token in ids:
                    seen.append(token)
                    yield _Step(token, self._logprobs(event), cached)
                if read.required(event, "stop", bool):
                    return
            else:
                raise ServerFault(
                    f"{self._client.url} ended the stream before the end of the reply"
                )
        for token in await self._withheld(body, seen, predicted):
            yield _Step(token, None, cached)

    async def _withheld(self, body: Json, seen: list[int], predicted: int) -> list[int]:
        """A stream leaves out each id that ends inside a character, but a whole reply has them.

        The leg is run again with its seed: to sample afresh would make such ids rarer than they
        are. That is left for when the server's arithmetic, which varies with its batch, differs.
        """
        again = body | {"n_predict": predicted, "n_probs": 0}
        ids = await self._whole(again)
        if len(ids) > len(seen) and ids[: len(seen)] == seen:
            return ids[len(seen) :]
        return await self._whole(
            again | {"prompt": body["prompt"] + seen, "n_predict": predicted - len(seen)}
        )

    async def _whole(self, body: Json) -> list[int]:
        reply = await self._client.call(_ROUTE, body)
        if not (ids := read.token_ids(reply, "tokens", self._model.vocab_size)):
            raise MalformedReplyError("it has no tokens")
        return ids

    async def _output(
        self, request: EngineRequest, prompt: list[int], reply: list[int], step: _Step
    ) -> EngineOutput:
        finish: FinishReason | None = None
        if step.token in request.params.stop_token_ids:
            finish = "stop"
        elif len(reply) + 1 == request.max_tokens:
            finish = "length"
        output = EngineOutput(
            token_ids=[step.token],
            finish_reason=finish,
            cached_tokens=None if reply else step.cached_tokens,
        )
        if (k := request.params.logprobs) is None:
            return output
        known = step.logprobs
        if known is None or step.token not in known:
            known = await self._look_up(prompt + reply, step.token, k)
        top = [read.likeliest(known.items(), min(k, self._model.vocab_size))] if k else None
        return dataclasses.replace(output, logprobs=[known[step.token]], top_logprobs=top)

    async def _look_up(self, context: list[int], token: int, k: int) -> dict[int, float]:
        """No reply has the logprob of an id that ends inside a character. It is found among the
        raw top logprobs of the same position, with a plain word forced there."""
        body = _NEUTRAL | {
            "model": self._name,
            "prompt": context,
            "n_predict": 1,
            "temperature": 0,
            "logit_bias": [[self._model.sample_text_ids[1], 1e4]],
        }
        for width in (max(k, 32), max(k, 2048), self._model.vocab_size):
            limit = MAX_REPLY_BYTES + 256 * width
            known = self._logprobs(
                await self._client.call(_ROUTE, body | {"n_probs": width}, limit)
            )
            if known is not None and token in known:
                return known
        raise MalformedReplyError("it has no logprob for a sampled token")

    def _logprobs(self, reply: Json) -> dict[int, float] | None:
        if not (entries := read.optional(reply, "completion_probabilities", list)):
            return None
        both = [*read.required(entries[0], "top_logprobs", list), entries[0]]
        return dict(read.entry(item, "id", self._model.vocab_size) for item in both)


def _banned(request: EngineRequest, reply: Sequence[int]) -> frozenset[int]:
    """The ids that must not come next."""
    banned = set(banned_next(request.bad_words_ids, reply))
    if len(reply) < request.params.min_tokens:
        banned.update(request.params.stop_token_ids)
    return frozenset(banned)


def _leg_seed(seed: int, position: int) -> int:
    """The server's seeds have 32 bits, and the highest one means "at random"."""
    digest = hashlib.sha256(f"{seed} {position}".encode()).digest()
    return int.from_bytes(digest) % (2**32 - 1)
