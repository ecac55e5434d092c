"""The `Server` for vLLM."""

import asyncio
import dataclasses
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import ClassVar, Self

from promptwire.engine_bridge._engines.http import replies as read
from promptwire.engine_bridge._engines.http.client import Client
from promptwire.engine_bridge._engines.http.errors import (
    MalformedReplyError,
    MissingRouteError,
    RetryableError,
)
from promptwire.engine_bridge._engines.http.local_model import LocalModel
from promptwire.engine_bridge._engines.http.options import ServerOptions
from promptwire.engine_bridge._engines.http.replies import Json
from promptwire.engine_bridge._engines.http.servers.vllm import replies
from promptwire.engine_bridge._engines.http.servers.vllm.dev_routes import DevRoutes
from promptwire.engine_bridge._engines.http.servers.vllm.probe import probe
from promptwire.engine_bridge._engines.http.servers.vllm.requests import (
    check_request,
    encode_request,
)
from promptwire.engine_bridge._engines.shared.grammar import grammar_error
from promptwire.engine_bridge._protocol import Capabilities, EngineOutput, EngineRequest
from promptwire.inputs import EngineError, InputError, decoder_side, ids_of

_MANY_IDS = 20_000
"""From this prompt length, encoding the request would hold up the event loop."""
_FAILED_REQUEST = "error 500: Internal server error"
"""How the server reports a request that its scheduler ended, as it does when a grammar fails."""


@dataclasses.dataclass
class VllmServer(DevRoutes):
    """A running vLLM server. `name` is what it calls the base model."""

    label: ClassVar[str] = "vLLM"
    owned_by: ClassVar[str] = "vllm"

    name: str
    model: LocalModel
    options: ServerOptions
    capabilities: Capabilities
    concurrency: int = 64
    adapters: frozenset[str] = frozenset()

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
        check_request(request, self.capabilities, self.options)
        adapter, grammar = request.params.lora_adapter, request.params.structured_outputs
        # After a refused request, the next for its image fails once, just as a grammar does.
        may_be_cache_miss = decoder_side(request.inputs)["type"] == "multimodal"
        while True:
            try:
                name = await self._model_name(adapter)
                async with aclosing(self._generate(request, name)) as outputs:
                    async for output in outputs:
                        may_be_cache_miss = False
                        yield output
                return
            except MissingRouteError:
                self.adapters = frozenset()
                await self._model_name(adapter)  # Raises if the adapter has been unloaded.
                raise
            except RetryableError as error:
                if grammar is None or not str(error).endswith(_FAILED_REQUEST):
                    raise
                if not may_be_cache_miss:
                    problem = "the server could not compile or follow it; simplify it"
                    raise grammar_error(grammar, problem) from None
                may_be_cache_miss = False

    async def _generate(
        self, request: EngineRequest, name: str
    ) -> AsyncGenerator[EngineOutput, None]:
        first: EngineOutput | None = None
        if request.params.prompt_logprobs is not None:
            # The server does not stream prompt logprobs, so they take a request of their own.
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
        tokens, k = request.max_tokens, request.params.logprobs or 0
        async with aclosing(self.client.stream(route, body, tokens, tokens * k)) as events:
            async for event in events:
                if choices := read.required(event, "choices", list):
                    if last is not None:
                        raise MalformedReplyError("it goes on after its end")
                    if not checked:
                        self._check_prompt(request, event)
                        checked = True
                    output = self._output(request, choices[0])
                    if output.finish_reason is not None:
                        last = output
                    elif output.token_ids:
                        yield output
                elif last is not None:
                    # The count of cached tokens comes in a usage event, after the last token.
                    last = dataclasses.replace(last, cached_tokens=self._cached(request, event))
        if last is not None:
            yield last

    async def _one_token(self, request: EngineRequest, name: str) -> EngineOutput:
        """Generate one token without streaming, and return it with the prompt logprobs."""
        params, prompt = request.params, ids_of(decoder_side(request.inputs))
        k = params.prompt_logprobs or 0
        short = params.replace(min_tokens=min(params.min_tokens, 1))
        request = dataclasses.replace(request, params=short, max_tokens=1)
        route, body = await self._encode(request, name, stream=False)
        reply = await self.client.call(route, body, len(prompt) * (k + 1) + (params.logprobs or 0))
        choice, vocab_size = replies.first_choice(reply), self.model.vocab_size
        self._check_prompt(request, reply)
        rows = replies.prompt_field(reply, "prompt_logprobs")
        chosen, top = await asyncio.to_thread(replies.prompt_logprobs, rows, prompt, k, vocab_size)
        return dataclasses.replace(
            self._output(request, choice),
            cached_tokens=self._cached(request, reply),
            prompt_logprobs=chosen,
            prompt_top_logprobs=top,
        )

    async def _encode(self, request: EngineRequest, name: str, stream: bool) -> tuple[str, bytes]:
        inputs = decoder_side(request.inputs)
        if inputs["type"] == "token" and len(inputs["prompt_token_ids"]) < _MANY_IDS:
            return encode_request(request, self.model, name, stream)
        return await asyncio.to_thread(encode_request, request, self.model, name, stream)

    def _output(self, request: EngineRequest, choice: object) -> EngineOutput:
        reason = read.optional(choice, "finish_reason", str)
        if reason not in (None, "stop", "length"):
            shown = self.client.sanitize(repr(reason))
            raise RetryableError(f"{self.client.url} gave up on the request ({shown})", "failed")
        return replies.output_of(choice, request.params.logprobs, self.model.vocab_size)

    def _cached(self, request: EngineRequest, reply: Json) -> int | None:
        cached = replies.cached_tokens(reply)
        # Prompt logprobs bypass the cache, and the second request hits only what the first stored.
        return 0 if cached and request.params.prompt_logprobs is not None else cached

    def _check_prompt(self, request: EngineRequest, reply: Json) -> None:
        """Check that the prompt ids that the server reports are ours."""
        inputs = decoder_side(request.inputs)
        if inputs["type"] == "embeds":
            return
        ours, theirs = inputs["prompt_token_ids"], replies.prompt_field(reply, "prompt_token_ids")
        if theirs == ours:
            return
        if inputs["type"] == "token":
            raise MalformedReplyError("it is for other prompt ids than were sent")
        raise EngineError(
            f"{self.client.url} expanded the images to other ids than the preprocessor did "
            f"({len(theirs)} against {len(ours)}); its --mm-processor-kwargs must equal "
            "mm_processor_kwargs in the prompt and in engine_options"
        )

    async def _model_name(self, adapter: str | None) -> str:
        """The request's `model` field. The server lists adapters as models, and may gain some."""
        if adapter is None:
            return self.name
        if adapter not in self.adapters:
            cards = read.required(await self.client.query("/v1/models"), "data", list)
            children = (card for card in cards if read.optional(card, "parent", str))
            self.adapters = frozenset(read.required(card, "id", str) for card in children)
        if adapter not in self.adapters:
            served = self.client.sanitize(", ".join(map(repr, sorted(self.adapters))))
            raise InputError(
                f"lora_adapter is {adapter!r}, but {self.client.url} serves "
                + (f"only the adapters {served}" if served else "no adapter")
            )
        return adapter
