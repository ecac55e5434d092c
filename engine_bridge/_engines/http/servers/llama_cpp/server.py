"""The `Server` for llama.cpp."""

import dataclasses
import random
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import ClassVar, NamedTuple, Self

from promptwire.engine_bridge._engines.http import replies as read
from promptwire.engine_bridge._engines.http.client import Client
from promptwire.engine_bridge._engines.http.errors import MalformedReplyError, RetryableError
from promptwire.engine_bridge._engines.http.local_model import LocalModel
from promptwire.engine_bridge._engines.http.options import ServerOptions
from promptwire.engine_bridge._engines.http.replies import Json
from promptwire.engine_bridge._engines.http.servers.llama_cpp import requests
from promptwire.engine_bridge._engines.http.servers.llama_cpp.probe import probe
from promptwire.engine_bridge._protocol import Capabilities, EngineOutput, EngineRequest
from promptwire.inputs import decoder_side, ids_of

_ROUTE = "/completion"
# A subrequest may have to be repeated while the caller waits, so it is kept short.
_MAX_SUBREQUEST_TOKENS = 128

LLAMA_CPP_SERVER = Capabilities(
    name="llama.cpp server",
    features=frozenset({"cached_tokens"}),
    parameters=frozenset(
        {
            "min_tokens",
            "temperature",
            "top_p",
            "top_k",
            "min_p",
            "seed",
            "repetition_penalty",
            "logit_bias",
            "bad_words",
            "allowed_token_ids",
            "logprobs",
        }
    ),
    extra_args=frozenset({"repeat_last_n"}),
    refusals={
        "cache_salt": "every client shares its cache",
        "logprobs_mode": "it reports none for an id that ends inside a UTF-8 character",
        "presence_penalty": "it would count the prompt as well as the reply",
        "frequency_penalty": "it would count the prompt as well as the reply",
        "structured_outputs": "it takes no regex, and skips parts of a schema without a word",
    },
)


class _Step(NamedTuple):
    """One sampled token."""

    token: int
    logprobs: dict[int, float] | None
    """The logprobs of the token and of the likeliest ones, if the server sent them."""
    cached_tokens: int | None


@dataclasses.dataclass
class LlamaCppServer:
    """A running llama.cpp server. `name` is what it calls the model."""

    label: ClassVar[str] = "llama.cpp"
    owned_by: ClassVar[str] = "llamacpp"

    client: Client
    name: str
    model: LocalModel
    capabilities: Capabilities
    concurrency: int
    vocab_size: int
    """The GGUF file's. Ids that the model lacks are banned, and left out of top logprobs."""

    @classmethod
    async def connect(
        cls, client: Client, card: Json, model: LocalModel, options: ServerOptions
    ) -> Self:
        settings = await probe(client, card, model)
        capabilities = dataclasses.replace(LLAMA_CPP_SERVER, max_model_len=settings.context)
        return cls(client, card["id"], model, capabilities, settings.slots, settings.vocab_size)

    async def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        params = request.params
        prompt = ids_of(decoder_side(request.inputs))
        seed = random.getrandbits(63) if params.seed is None else params.seed
        excluded = requests.excluded_ids(request, self.model.vocab_size, self.vocab_size)
        reply: list[int] = []
        while True:
            banned = requests.banned_ids(request, reply)
            end = params.min_tokens if len(reply) < params.min_tokens else request.max_tokens
            context = self.capabilities.max_model_len
            body = requests.sampling_fields(params, [*banned, *excluded], context) | {
                "model": self.name,
                "prompt": prompt + reply,
                "n_predict": min(end - len(reply), _MAX_SUBREQUEST_TOKENS),
                "seed": requests.seed_at(seed, len(reply)),
            }
            async with aclosing(self._subrequest(body)) as steps:
                async for step in steps:
                    output = await self._output(request, prompt, reply, step)
                    reply.append(step.token)
                    yield output
                    if output.finish_reason is not None:
                        return
                    if requests.banned_ids(request, reply) != banned:
                        break

    async def _subrequest(self, body: Json) -> AsyncGenerator[_Step, None]:
        """Yield every id of one subrequest in order. There is at least one."""
        seen: list[int] = []
        tokens = body["n_predict"]
        stream = self.client.stream(
            _ROUTE, body | {"stream": True}, tokens, tokens * body["n_probs"]
        )
        async with aclosing(stream) as events:
            async for event in events:
                if read.count(event, "tokens_evaluated") != len(body["prompt"]):
                    raise MalformedReplyError("it is for a prompt of another length")
                ids = read.token_ids(event, "tokens", self.model.vocab_size)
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
                raise RetryableError(
                    f"{self.client.url} ended the stream before the end of the reply"
                )
        for token in await self._omitted_ids(body, seen, predicted):
            yield _Step(token, None, cached)

    async def _omitted_ids(self, body: Json, seen: list[int], predicted: int) -> list[int]:
        """Fetch the ids that the stream omitted because they end inside a UTF-8 character.

        An unstreamed reply has them, so the subrequest is repeated with the same seed. Sampling
        again would make such ids rarer than they should be. That is only the fallback for a repeat
        that differs, as it can because the server's rounding depends on its batch.
        """
        again = body | {"n_predict": predicted, "n_probs": 0}
        ids = await self._unstreamed_ids(again)
        if len(ids) > len(seen) and ids[: len(seen)] == seen:
            return ids[len(seen) :]
        rest = {"prompt": body["prompt"] + seen, "n_predict": predicted - len(seen)}
        return await self._unstreamed_ids(again | rest)

    async def _unstreamed_ids(self, body: Json) -> list[int]:
        reply = await self.client.call(_ROUTE, body)
        if not (ids := read.token_ids(reply, "tokens", self.model.vocab_size)):
            raise MalformedReplyError("it has no tokens")
        return ids

    async def _output(
        self, request: EngineRequest, prompt: list[int], reply: list[int], step: _Step
    ) -> EngineOutput:
        stopped = step.token in request.params.stop_token_ids
        is_last = len(reply) + 1 == request.max_tokens
        output = EngineOutput(
            token_ids=[step.token],
            finish_reason="stop" if stopped else "length" if is_last else None,
            cached_tokens=None if reply else step.cached_tokens,
        )
        if (k := request.params.logprobs) is None:
            return output
        known, k = step.logprobs, min(k, self.vocab_size)
        if known is None or step.token not in known or len(known) < k:
            known = await self._look_up_logprobs(prompt + reply, step.token, k)
        top = [read.likeliest(known, k)] if k else None
        return dataclasses.replace(output, logprobs=[known[step.token]], top_logprobs=top)

    async def _look_up_logprobs(self, context: list[int], token: int, k: int) -> dict[int, float]:
        """Fetch the logprob of an id that ends inside a character, which no reply includes.

        A plain word is forced at the same position, and the id is found in its raw top logprobs.
        """
        body = requests.FIXED_FIELDS | {
            "model": self.name,
            "prompt": context,
            "n_predict": 1,
            "temperature": 0,
            "logit_bias": [[self.model.sample_text_ids[1], 1e4]],
        }
        for width in (max(k, 32), max(k, 2048), self.vocab_size):
            known = self._logprobs(await self.client.call(_ROUTE, body | {"n_probs": width}, width))
            if known is not None and token in known and len(known) >= k:
                return known
        raise MalformedReplyError("it has no logprob for a sampled token")

    def _logprobs(self, reply: Json) -> dict[int, float] | None:
        if not (entries := read.optional(reply, "completion_probabilities", list)):
            return None
        both = [*read.required(entries[0], "top_logprobs", list), entries[0]]
        known = read.logprobs_by_id(both, "id", self.vocab_size)
        return {token: value for token, value in known.items() if token < self.model.vocab_size}
