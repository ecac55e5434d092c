"""Answers TGI's requests from a bridge. Nothing here knows of HTTP."""

import dataclasses
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing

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
from promptwire.tgi._limits import RequestLimits
from promptwire.tgi._request import Request
from promptwire.tgi._sampling import TGI_DEFAULTS, sequence_params
from promptwire.tgi._shapes import (
    BestOfSequence,
    Details,
    GenerateResponse,
    StreamDetails,
    StreamResponse,
    Token,
)
from promptwire.tgi._transcript import Transcript


@dataclasses.dataclass(frozen=True)
class Job:
    """A request that has passed every check."""

    request: Request
    inputs: ProcessorInputs
    input_length: int
    sequences: list[SamplingParams]


class Service:
    """A started bridge behind TGI's rules."""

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
        self._decoder_limit = bridge.max_model_len
        total = longest = self._decoder_limit
        if self.model.is_encoder_decoder:
            longest = self.model.max_model_len
            total += longest - len(self.model.decoder_start_ids)
        self.max_total_tokens = _within(limits.max_total_tokens, total, "max_total_tokens")
        longest = min(longest, self.max_total_tokens - 1)
        self.max_input_tokens = _within(limits.max_input_tokens, longest, "max_input_tokens")

    async def prepare(self, request: Request) -> Job:
        """Tokenize a request, and make the checks that need the model and the engine."""
        truncate = request.parameters.truncate
        if truncate is not None and truncate > self.max_input_tokens:
            raise InputError(f"truncate is {truncate}, but must be at most {self.max_input_tokens}")
        try:
            inputs = await self._bridge.preprocess(
                request.inputs,
                max_length=truncate or self.max_input_tokens,
                truncate="left" if truncate else None,
            )
        except ContextLengthError as error:
            if truncate or error.length is None:
                raise
            raise ContextLengthError(
                f"inputs has {error.length} tokens, but may have at most {self.max_input_tokens}; "
                "shorten it, or set truncate",
                error.length,
                self.max_input_tokens,
            ) from None
        length = len(ids_of(prompt_side(inputs)))
        room = min(
            self.max_total_tokens - length, self._decoder_limit - len(ids_of(decoder_side(inputs)))
        )
        wanted = request.parameters.max_new_tokens
        if wanted is not None and wanted > room:
            raise ContextLengthError(
                f"max_new_tokens is {wanted}, but inputs has {length} tokens, which leaves room "
                f"for {room} (max_total_tokens is {self.max_total_tokens})",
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
        return Job(request, inputs, length, sequences)

    async def complete(self, job: Job) -> tuple[GenerateResponse, int]:
        """The response, and how many tokens its reply has."""
        transcripts = await all_or_none(self._whole(job, params) for params in job.sequences)
        best, *others = sorted(transcripts, key=Transcript.mean_logprob, reverse=True)
        response = GenerateResponse(generated_text=_text(job, best))
        if job.request.parameters.details:
            rest = [BestOfSequence(generated_text=_text(job, t), **t.details()) for t in others]
            response["details"] = details = Details(**best.details(), best_of_sequences=rest)
            if not rest:
                del details["best_of_sequences"]
        return response, len(best.tokens)

    async def stream(self, job: Job) -> AsyncGenerator[StreamResponse, None]:
        (params,) = job.sequences
        transcript = self._transcript(job, params)
        index = 0
        async with aclosing(self._bridge.generate(job.inputs, params)) as deltas:
            async for delta in deltas:
                self._on_token()
                index += 1
                token = transcript.add(delta)
                event = StreamResponse(
                    index=index, token=token or self._no_token(), generated_text=None, details=None
                )
                if token and transcript.top_tokens:
                    event["top_tokens"] = transcript.top_tokens[-1]
                if transcript.finish_reason:
                    event["generated_text"] = _text(job, transcript)
                    if job.request.parameters.details:
                        event["details"] = StreamDetails(
                            finish_reason=transcript.finish_reason,
                            generated_tokens=len(transcript.tokens),
                            input_length=job.input_length,
                            seed=transcript.seed,
                        )
                yield event

    async def _whole(self, job: Job, params: SamplingParams) -> Transcript:
        transcript = self._transcript(job, params)
        async with aclosing(self._bridge.generate(job.inputs, params)) as deltas:
            async for delta in deltas:
                self._on_token()
                transcript.add(delta)
        return transcript

    def _transcript(self, job: Job, params: SamplingParams) -> Transcript:
        return Transcript(self.tokenizer, ids_of(decoder_side(job.inputs)), params.seed)

    def _no_token(self) -> Token:
        """Every event needs a token, also where an engine ends a reply after its last one."""
        return Token(
            id=next(iter(self.model.eos_token_ids), 0), text="", logprob=None, special=True
        )


def _text(job: Job, transcript: Transcript) -> str:
    full = job.request.parameters.return_full_text
    return job.request.inputs + transcript.text if full else transcript.text


def _within(limit: int | None, most: int, name: str) -> int:
    if limit is not None and limit > most:
        raise InputError(f"{name} is {limit}, but there is room for only {most}")
    return most if limit is None else limit
