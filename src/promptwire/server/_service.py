"""Answers OpenAI's requests with a bridge, within a server's limits and independently of HTTP."""

import dataclasses
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Protocol

from promptwire.engine_bridge import AsyncBridge, Delta, Result
from promptwire.inputs import (
    ContextLengthError,
    InputError,
    ProcessorInputs,
    Prompt,
    SamplingParams,
    ids_of,
    prompt_side,
)
from promptwire.inputs._system.concurrency import off_loop
from promptwire.inputs._values import check_keys
from promptwire.server._limits import RequestLimits, TokenLimits, without_truncation_advice
from promptwire.server._openai import OpenAIRequest, read_chat_request, read_completion_request
from promptwire.server._recording import Recorder

# TGI's and huggingface_hub's clients send these when their caller names no model.
_NO_MODEL = (None, "tgi", "dummy")
# Echoing costs the engine one step, so nothing else bounds the size of such a response.
_MAX_ECHOED_LOGPROBS = 2**18


class Call(Protocol):
    """One checked prompt of a request, which is run once."""

    @property
    def inputs(self) -> ProcessorInputs: ...

    async def complete(self) -> Result: ...

    def generate(self) -> AsyncGenerator[Delta, None]: ...


@dataclasses.dataclass(frozen=True)
class _PlainCall:
    bridge: AsyncBridge
    prompt: Prompt | ProcessorInputs
    params: SamplingParams
    inputs: ProcessorInputs

    async def complete(self) -> Result:
        return await self.bridge.complete(self.prompt, self.params)

    def generate(self) -> AsyncGenerator[Delta, None]:
        return self.bridge.generate(self.prompt, self.params)


def prompt_ids(calls: Sequence[Call]) -> list[list[int]]:
    return [ids_of(prompt_side(call.inputs)) for call in calls]


class Service:
    """OpenAI's requests on a started bridge."""

    def __init__(
        self,
        bridge: AsyncBridge,
        limits: RequestLimits,
        adapters: Mapping[str, str],
        recorder: Recorder | None,
    ) -> None:
        self._bridge, self._limits, self._recorder = bridge, limits, recorder
        self._adapters = dict(adapters)
        self.token_limits = TokenLimits(bridge, limits)
        self.models = [bridge.preprocessor.model.name or "model", *adapters]
        """The model's name, and then its adapters' names."""

    def model_of(self, request: OpenAIRequest) -> str:
        return request.model if request.model in self._adapters else self.models[0]

    async def read(self, body: object, *, is_chat: bool) -> OpenAIRequest:
        read = read_chat_request if is_chat else read_completion_request
        bridge = self._bridge
        request = await off_loop(read, body, bridge.sampling_params, bridge.preprocessor.limits)
        self._check_limits(request)
        if request.model in self._adapters:
            # A request may only name a configured adapter, so its text is never used as a path.
            params = request.params.replace(lora_adapter=self._adapters[request.model])
            return dataclasses.replace(request, params=params)
        if self._adapters and request.model not in _NO_MODEL:
            # The base model must not answer for an adapter whose name is misspelt.
            check_keys([request.model], self.models, noun="model")
        return request

    @asynccontextmanager
    async def calls(self, request: OpenAIRequest, connection: object) -> AsyncIterator[list[Call]]:
        """Check each prompt of a request against the model and the limits, and send none yet."""
        with without_truncation_advice():
            if self._recorder and request.is_chat and request.params.max_tokens != 0:
                fit = partial(self._fit, request)
                async with self._recorder.call(request, connection, fit) as call:
                    yield [call]
            else:
                calls = [await self._plain_call(request, prompt) for prompt in request.prompts]
                _check_echo(request, calls)
                yield calls

    async def _plain_call(self, request: OpenAIRequest, prompt: Prompt) -> Call:
        inputs = await self._bridge.check(prompt, request.params)
        # Only a prompt that is given as a chat has its reply parsed.
        sent = prompt if request.is_chat else inputs
        return _PlainCall(self._bridge, sent, self._fit(request, inputs), inputs)

    def _check_limits(self, request: OpenAIRequest) -> None:
        params, limits = request.params, self._limits
        for what, count, name in (
            ("choices", len(request.prompts) * params.n, "max_choices"),
            ("stop sequences", len(params.stop), "max_stop_sequences"),
            ("top logprobs", params.logprobs or 0, "max_top_n_tokens"),
        ):
            if count > (most := getattr(limits, name)):
                raise InputError(
                    f"the request has {count} {what}, but the server's {name} is {most}"
                )

    def _fit(self, request: OpenAIRequest, inputs: ProcessorInputs) -> SamplingParams:
        """The request's parameters, with a `max_tokens` that fits after these inputs."""
        length, limits = len(ids_of(prompt_side(inputs))), self.token_limits
        if length > (longest := limits.max_input_tokens):
            message = f"the prompt has {length} tokens, but may have at most {longest}"
            raise ContextLengthError(message, length, longest)
        room, wanted = limits.max_new_tokens(inputs), request.params.max_tokens
        if wanted is not None and wanted <= room:
            return request.params
        if wanted is not None and request.sets_max_tokens:
            raise ContextLengthError(
                f"max_tokens is {wanted}, but the prompt has {length} tokens, which leaves room "
                f"for {room} (max_total_tokens is {limits.max_total_tokens})",
                length + wanted,
                length + room,
            )
        return request.params.replace(max_tokens=room)


def _check_echo(request: OpenAIRequest, calls: Sequence[Call]) -> None:
    if (top := request.params.prompt_logprobs) is not None:
        count = request.params.n * (top + 1) * sum(map(len, prompt_ids(calls)))
        if count > _MAX_ECHOED_LOGPROBS:
            raise InputError(
                f"echo and logprobs ask for {count:,} logprobs of prompts, but a response may have "
                f"{_MAX_ECHOED_LOGPROBS:,}; send fewer prompts, or lower n or logprobs"
            )
