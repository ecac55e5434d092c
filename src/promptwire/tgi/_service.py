"""Answers TGI's requests with a bridge, independently of HTTP."""

from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import NamedTuple

from promptwire.engine_bridge import AsyncBridge
from promptwire.inputs import (
    ContextLengthError,
    InputError,
    ProcessorInputs,
    SamplingParams,
    decoder_side,
    ids_of,
    prompt_side,
)
from promptwire.inputs._system.concurrency import all_or_none
from promptwire.preprocess import pipeline_of
from promptwire.server import RequestLimits, TokenLimits
from promptwire.tgi._request import GenerateRequest
from promptwire.tgi._sampling import TGI_DEFAULTS, sequence_params
from promptwire.tgi._sequence import GeneratedSequence
from promptwire.tgi._shapes import (
    BestOfSequence,
    Details,
    GenerateResponse,
    StreamDetails,
    StreamResponse,
    Token,
)


class PreparedCall(NamedTuple):
    """A checked request, with its tokenized prompt and the parameters of each sequence."""

    request: GenerateRequest
    inputs: ProcessorInputs
    input_length: int
    sequences: list[SamplingParams]


class Service:
    """TGI's generation on a started bridge. `on_token` is called for each generated token."""

    def __init__(
        self,
        bridge: AsyncBridge,
        limits: RequestLimits,
        adapters: Mapping[str, str],
        on_token: Callable[[], None] = lambda: None,
    ) -> None:
        self._bridge = bridge
        self._adapters = dict(adapters)
        self._on_token = on_token
        pipeline = pipeline_of(bridge.preprocessor)
        self.tokenizer, self.model = pipeline.tokenizer, pipeline.model
        self.token_limits = TokenLimits(bridge, limits)

    async def prepare(self, request: GenerateRequest) -> PreparedCall:
        """Tokenize a request, and make the checks that need the model and the engine."""
        truncate, longest = request.parameters.truncate, self.token_limits.max_input_tokens
        if truncate is not None and truncate > longest:
            raise InputError(f"truncate is {truncate}, but must be at most {longest}")
        try:
            inputs = await self._bridge.preprocess(
                request.inputs,
                max_length=truncate or longest,
                truncate="left" if truncate else None,
            )
        except ContextLengthError as error:
            if truncate or error.length is None:
                raise
            raise ContextLengthError(
                f"inputs has {error.length} tokens, but may have at most {longest}; "
                "shorten it, or set truncate",
                error.length,
                longest,
            ) from None
        length = len(ids_of(prompt_side(inputs)))
        room = self.token_limits.max_new_tokens(inputs)
        wanted = request.parameters.max_new_tokens
        if wanted is not None and wanted > room:
            raise ContextLengthError(
                f"max_new_tokens is {wanted}, but inputs has {length} tokens, which leaves room "
                f"for {room} (max_total_tokens is {self.token_limits.max_total_tokens})",
                length + wanted,
                length + room,
            )
        defaults = self._bridge.sampling_params or TGI_DEFAULTS
        sequences = sequence_params(
            request,
            defaults,
            self._bridge.capabilities,
            self._adapters,
            max_tokens=wanted or min(room, defaults.max_tokens or room),
        )
        return PreparedCall(request, inputs, length, sequences)

    async def complete(self, call: PreparedCall) -> tuple[GenerateResponse, int]:
        """Generate every sequence. Returns the response, and the length of the best sequence."""
        replies = await all_or_none(self._generate(call, params) for params in call.sequences)
        best, *others = sorted(replies, key=GeneratedSequence.mean_logprob, reverse=True)
        response = GenerateResponse(generated_text=_text(call, best))
        if call.request.parameters.details:
            rest = [BestOfSequence(generated_text=_text(call, r), **r.details()) for r in others]
            response["details"] = details = Details(**best.details(), best_of_sequences=rest)
            if not rest:
                del details["best_of_sequences"]
        return response, len(best.tokens)

    async def stream(self, call: PreparedCall) -> AsyncGenerator[StreamResponse, None]:
        (params,) = call.sequences
        reply = self._new_sequence(call, params)
        # TGI's events always have a token, so a delta that only ends the reply gets an empty one.
        end = Token(id=next(iter(self.model.eos_token_ids), 0), text="", logprob=None, special=True)
        index = 0
        async with aclosing(self._bridge.generate(call.inputs, params)) as deltas:
            async for delta in deltas:
                self._on_token()
                index += 1
                token = reply.add(delta)
                event = StreamResponse(
                    index=index, token=token or end, generated_text=None, details=None
                )
                if token and reply.top_tokens:
                    event["top_tokens"] = reply.top_tokens[-1]
                if reply.finish_reason:
                    event["generated_text"] = _text(call, reply)
                    if call.request.parameters.details:
                        event["details"] = StreamDetails(
                            finish_reason=reply.finish_reason,
                            generated_tokens=len(reply.tokens),
                            input_length=call.input_length,
                            seed=reply.seed,
                        )
                yield event

    async def _generate(self, call: PreparedCall, params: SamplingParams) -> GeneratedSequence:
        reply = self._new_sequence(call, params)
        async with aclosing(self._bridge.generate(call.inputs, params)) as deltas:
            async for delta in deltas:
                self._on_token()
                reply.add(delta)
        return reply

    def _new_sequence(self, call: PreparedCall, params: SamplingParams) -> GeneratedSequence:
        return GeneratedSequence(self.tokenizer, ids_of(decoder_side(call.inputs)), params.seed)


def _text(call: PreparedCall, reply: GeneratedSequence) -> str:
    full = call.request.parameters.return_full_text
    return call.request.inputs + reply.text if full else reply.text
