"""vLLM's server. /v1/completions carries ids and embeddings, but drops images without a word;
/inference/v1/generate carries images, but drops embeddings."""

import asyncio
import dataclasses
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Self

from promptwire.engine_bridge._engines.http import replies as read
from promptwire.engine_bridge._engines.http.client import MAX_REPLY_BYTES, Client
from promptwire.engine_bridge._engines.http.faults import MalformedReplyError, ServerFault
from promptwire.engine_bridge._engines.http.local_model import LocalModel
from promptwire.engine_bridge._engines.http.options import ServerOptions
from promptwire.engine_bridge._engines.http.replies import Json
from promptwire.engine_bridge._engines.http.vllm_probe import probe
from promptwire.engine_bridge._engines.http.vllm_replies import (
    cached_tokens,
    output_of,
    prompt_logprobs,
)
from promptwire.engine_bridge._engines.http.vllm_requests import check_request, encode_request
from promptwire.engine_bridge._protocol import Capabilities, EngineOutput, EngineRequest
from promptwire.inputs import EngineError, InputError, decoder_side, ids_of

_MANY_IDS = 20_000


class VllmServer:
    concurrency = 64

    def __init__(
        self,
        client: Client,
        name: str,
        model: LocalModel,
        options: ServerOptions,
        capabilities: Capabilities,
    ) -> None:
        self._client = client
        self._name = name
        self._model = model
        self._vocab_size = model.vocab_size
        self._options = options
        self._adapters: set[str] = set()
        self.capabilities = capabilities

    @classmethod
    async def connect(
        cls, client: Client, card: Json, model: LocalModel, options: ServerOptions
    ) -> Self:
        if card.get("parent") is not None:
            raise EngineError(
                f"served_model_name names an adapter at {client.url}; give the base model's name "
                "there, and the adapter's as lora_adapter in the sampling parameters"
            )
        return cls(client, card["id"], model, options, await probe(client, card, model))

    async def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        check_request(request, self.capabilities, self._options)
        name = await self._model_name(request.params.lora_adapter)
        first: EngineOutput | None = None
        if request.params.prompt_logprobs is not None:
            # They never come on a stream. This request also fills the cache for the next.
            first = await self._one_token(request, name)
            if request.max_tokens == 1:
                yield first
                return
        async with aclosing(self._stream(request, name)) as outputs:
            async for output in outputs:
                if first is not None:
                    output = dataclasses.replace(
                        output,
                        prompt_logprobs=first.prompt_logprobs,
                        prompt_top_logprobs=first.prompt_top_logprobs,
                    )
                    first = None
                yield output

    async def _stream(
        self, request: EngineRequest, name: str
    ) -> AsyncGenerator[EngineOutput, None]:
        last: EngineOutput | None = None
        checked = False
        route, body = await self._encode(request, name, stream=True)
        async with aclosing(self._client.stream(route, body)) as events:
            async for event in events:
                if choices := read.required(event, "choices", list):
                    if last is not None:
                        raise MalformedReplyError("it goes on after its end")
                    if not checked:
                        self._check_prompt(request, event, choices[0])
                        checked = True
                    output = self._output(request, choices[0])
                    if output.finish_reason is not None:
                        last = output
                    elif output.token_ids:
                        yield output
                elif last is not None:
                    # The usage follows the last token, and only it tells what the cache held.
                    last = dataclasses.replace(last, cached_tokens=self._cached(request, event))
        if last is not None:
            yield last

    async def _one_token(self, request: EngineRequest, name: str) -> EngineOutput:
        params, prompt = request.params, ids_of(decoder_side(request.inputs))
        k = params.prompt_logprobs or 0
        short = params.replace(min_tokens=min(params.min_tokens, 1))
        request = dataclasses.replace(request, params=short, max_tokens=1)
        route, body = await self._encode(request, name, stream=False)
        reply = await self._client.call(route, body, MAX_REPLY_BYTES + 256 * len(prompt) * (k + 1))
        if not (choices := read.required(reply, "choices", list)):
            raise MalformedReplyError("it has no choices")
        self._check_prompt(request, reply, choices[0])
        rows = read.required(
            reply if "prompt_logprobs" in reply else choices[0], "prompt_logprobs", list
        )
        chosen, top = await asyncio.to_thread(prompt_logprobs, rows, prompt, k, self._vocab_size)
        return dataclasses.replace(
            self._output(request, choices[0]),
            cached_tokens=self._cached(request, reply),
            prompt_logprobs=chosen,
            prompt_top_logprobs=top,
        )

    async def _encode(
        self, request: EngineRequest, name: str, *, stream: bool
    ) -> tuple[str, bytes]:
        inputs = decoder_side(request.inputs)
        if inputs["type"] == "token" and len(inputs["prompt_token_ids"]) < _MANY_IDS:
            return encode_request(request, self._model, name, stream)
        return await asyncio.to_thread(encode_request, request, self._model, name, stream)

    def _output(self, request: EngineRequest, choice: object) -> EngineOutput:
        reason = read.optional(choice, "finish_reason", str)
        if reason not in (None, "stop", "length"):
            shown = self._client.quote(repr(reason))
            raise ServerFault(f"{self._client.url} gave up on the request ({shown})", "failed")
        return output_of(choice, request.params.logprobs, self._vocab_size)

    def _cached(self, request: EngineRequest, reply: Json) -> int | None:
        cached = cached_tokens(reply)
        # Prompt logprobs are computed without the cache, and what follows finds only their work.
        return 0 if cached and request.params.prompt_logprobs is not None else cached

    def _check_prompt(self, request: EngineRequest, reply: Json, choice: object) -> None:
        """The server says which ids the model saw, and they must be ours."""
        inputs = decoder_side(request.inputs)
        if inputs["type"] == "embeds":
            return
        theirs = read.required(
            reply if "prompt_token_ids" in reply else choice, "prompt_token_ids", list
        )
        ours = inputs["prompt_token_ids"]
        if theirs == ours:
            return
        if inputs["type"] == "token":
            raise MalformedReplyError("it is for other prompt ids than were sent")
        raise EngineError(
            f"{self._client.url} expanded the images to other ids than the preprocessor did "
            f"({len(theirs)} against {len(ours)}); its --mm-processor-kwargs must equal "
            "mm_processor_kwargs in the prompt and in engine_options"
        )

    async def _model_name(self, adapter: str | None) -> str:
        """An adapter is asked for as a model. Adapters can be loaded while the server runs."""
        if adapter is None:
            return self._name
        if adapter not in self._adapters:
            cards = read.required(await self._client.ask("/v1/models"), "data", list)
            self._adapters = {
                read.required(card, "id", str)
                for card in cards
                if read.optional(card, "parent", str)
            }
        if adapter not in self._adapters:
            served = self._client.quote(", ".join(map(repr, sorted(self._adapters))))
            raise InputError(
                f"lora_adapter is {adapter!r}, but {self._client.url} serves "
                + (f"only the adapters {served}" if served else "no adapter")
            )
        return adapter
