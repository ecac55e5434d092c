"""Turns a checked call into the requests that an engine gets."""

import itertools
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from promptwire.engine_bridge._protocol import Capabilities, EngineRequest
from promptwire.engine_bridge._request.call import Call
from promptwire.engine_bridge._request.capability_check import check_support
from promptwire.engine_bridge._request.text import SpecialStops
from promptwire.inputs import (
    ContextLengthError,
    InputError,
    ProcessorInputs,
    SamplingParams,
    UnsupportedError,
    decoder_side,
    ids_of,
    unchecked_copy,
)
from promptwire.inputs._values import check_vocabulary
from promptwire.preprocess._prepare import Pipeline, Prepared

if TYPE_CHECKING:
    from promptwire.preprocess._chat import ChatState, PromptReplyParser

# Up to this many for each id, as OpenAI's API allows, do not count towards the limit.
_FREE_TOP_LOGPROBS = 20
_PROCESS = uuid.uuid4().hex[:12]
_SERIAL = itertools.count()


def new_id() -> str:
    """A name for a request or a session, which no other process uses either."""
    return f"{_PROCESS}-{next(_SERIAL)}"


@dataclass(frozen=True)
class Plan:
    """One checked prompt, ready to send."""

    prepared: Prepared
    inputs: ProcessorInputs
    """What the engine gets. In a session that is the whole context, and `prepared` the chunk."""
    params: SamplingParams
    """As the caller gave them."""
    requests: tuple[EngineRequest, ...]
    """One for each of `n`; none if there is neither a reply to make nor room for a prefill."""
    special_stops: SpecialStops
    parser: "PromptReplyParser | None"
    """For a chat that gets a reply."""
    is_streamed: bool
    """The caller reads the deltas, so a chat's deltas get their content, reasoning and calls."""
    turn: int = 0
    earlier_text: str = ""
    """The start of the reply, where a session resumes one. `inputs` ends with its ids."""


def params_for(prepared: Prepared, call: Call) -> SamplingParams:
    """The call's parameters, with any that a data prompt's own data sets."""
    plugin = prepared.plugin
    return call.params if plugin is None else plugin.sampling_params(call.params)


def least_room(params: SamplingParams) -> int:
    """The positions that must be free after a prompt."""
    # With max_tokens=0 the engine still makes one token, to prefill, and the bridge drops it.
    needs_engine = params.max_tokens != 0 or params.prompt_logprobs is not None
    return max(int(needs_engine), params.min_tokens)


class Planner:
    """Makes every check that needs both the model and the engine. Its methods block."""

    def __init__(self, pipeline: Pipeline, capabilities: Capabilities) -> None:
        self._pipeline = pipeline
        self._capabilities = capabilities
        model = pipeline.model
        self.context_limit = min(
            model.max_decoder_len, capabilities.max_model_len or model.max_decoder_len
        )
        self.with_tensors = not capabilities.processes_media
        """Whether the engine needs the media's tensors."""

    def plan_calls(self, calls: Sequence[Call], streaming: bool) -> list[Plan]:
        """Preprocess and plan each call. If one is refused, no uuid stays bound to its item."""
        with self._pipeline.rollback_on_error():
            return [self._plan_call(call, streaming) for call in calls]

    def _plan_call(self, call: Call, streaming: bool) -> Plan:
        self.check_generates()
        max_length = call.max_length
        if max_length is None and call.truncate:
            max_length = self.truncation_limit(call.params)
        prepared = self._pipeline.prepare(
            call.prompt,
            path=call.path,
            max_length=max_length,
            truncate=call.truncate,
            with_tensors=self.with_tensors,
        )
        return self.plan(
            prepared,
            prepared.inputs,
            params_for(prepared, call),
            path=call.path,
            streaming=streaming,
        )

    def check_generates(self) -> None:
        model = self._pipeline.model
        if model.task != "generate":
            advice = "; it is a cross encoder, so use score()" if model.task == "score" else ""
            raise UnsupportedError(f"{model.name or 'this model'} does not generate text{advice}")

    def truncation_limit(self, params: SamplingParams, used: int = 0) -> int:
        """The length to cut a context to: the reply gets its room, up to half of what is free."""
        if self._pipeline.model.is_encoder_decoder:
            return self._pipeline.model.max_model_len
        reply = 1 if params.max_tokens is None else params.max_tokens
        reply = min(reply, max(1, (self.context_limit - used) // 2))
        return self.context_limit - max(reply, least_room(params))

    def plan(
        self,
        prepared: Prepared,
        inputs: ProcessorInputs,
        params: SamplingParams,
        *,
        path: str = "",
        session_id: str | None = None,
        pin: bool = False,
        streaming: bool = False,
        chat_state: "ChatState | None" = None,
    ) -> Plan:
        self._check_against_model(params)
        check_support(self._capabilities, inputs, params)
        length = len(ids_of(decoder_side(inputs)))
        max_tokens = self._max_reply_tokens(length, params, path)
        self._check_top_logprobs(params, length, max_tokens)
        stop_ids = self._stop_ids(params, prepared, chat_state)
        bad_words_ids = self._bad_words_ids(params)
        self._check_some_id_is_allowed(params, stop_ids, bad_words_ids)
        logprobs = params.logprobs
        if logprobs is None and session_id and "logprobs" in self._capabilities.parameters:
            logprobs = 0
        requests = tuple(
            EngineRequest(
                request_id=new_id(),
                inputs=inputs,
                params=unchecked_copy(
                    params,
                    n=1,
                    max_tokens=max_tokens,
                    seed=None if params.seed is None else (params.seed + index) % 2**63,
                    stop=(),
                    stop_token_ids=tuple(stop_ids),
                    logprobs=logprobs,
                ),
                max_tokens=max_tokens,
                bad_words_ids=bad_words_ids,
                index=index,
                count=params.n,
                session_id=session_id,
                pin=pin,
                streaming=streaming or bool(params.stop or session_id),
            )
            for index in range(params.n if max_tokens else 0)
        )
        parser = None
        if prepared.is_chat and params.max_tokens != 0:
            prompt_ids = ids_of(decoder_side(inputs))
            parser = self._pipeline.chat.reply_parser(
                prompt_ids,
                prepared.chat_prompt,
                chat_state,
                skip_special_tokens=params.skip_special_tokens,
            )
        special_stops = SpecialStops(self._special_texts if params.stop else {}, params)
        return Plan(prepared, inputs, params, requests, special_stops, parser, streaming)

    @cached_property
    def _special_texts(self) -> dict[int, str]:
        """The spelling of each token that `skip_special_tokens` leaves out."""
        tokenizer = self._pipeline.tokenizer
        skipped = (token for token in tokenizer.special_ids if not tokenizer.decode([token]))
        texts = {token: tokenizer.decode([token], skip_special_tokens=False) for token in skipped}
        return {token: text for token, text in texts.items() if text}

    def _check_against_model(self, params: SamplingParams) -> None:
        size = self._pipeline.model.vocab_size
        check_vocabulary(params.stop_token_ids, "stop_token_ids", size)
        if (allowed := params.allowed_token_ids) is not None:
            check_vocabulary(allowed, "allowed_token_ids", size)
            if params.structured_outputs:
                raise InputError("allowed_token_ids cannot be combined with structured_outputs")
        for token in params.logit_bias:
            if token >= size:
                raise InputError(
                    f"logit_bias has the id {token}, but this model's ids run from 0 to {size - 1}"
                )
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(params, name) or 0) > size:
                raise InputError(f"{name} is {count}, but this model has only {size} ids")
        if params.structured_outputs and (params.ignore_eos or params.min_tokens):
            raise InputError(
                "structured_outputs cannot go with ignore_eos or min_tokens: "
                "the reply has to end once its form is complete"
            )

    def _check_some_id_is_allowed(
        self, params: SamplingParams, stop_ids: list[int], bad_words: Sequence[tuple[int, ...]]
    ) -> None:
        """An engine that has no id left samples from NaN, and some do not survive that."""
        if params.allowed_token_ids is not None:
            banned = {word[-1] for word in bad_words}.union(stop_ids if params.min_tokens else ())
            if banned.issuperset(params.allowed_token_ids):
                raise InputError("bad_words and min_tokens can ban every id of allowed_token_ids")

    def _check_top_logprobs(self, params: SamplingParams, length: int, max_tokens: int) -> None:
        """Each entry takes about 140 bytes, and a short request can ask for billions."""
        sizes = (params.prompt_logprobs or 0, length), (params.logprobs or 0, max_tokens)
        entries = params.n * sum(count * ids for count, ids in sizes if count > _FREE_TOP_LOGPROBS)
        if entries > (limit := self._pipeline.limits.max_top_logprobs):
            raise InputError(
                f"logprobs and prompt_logprobs ask for up to {entries:,} entries, but "
                f"limits.max_top_logprobs is {limit:,}; ask for fewer, or lower max_tokens or n"
            )

    def _max_reply_tokens(self, length: int, params: SamplingParams, path: str) -> int:
        room = self.context_limit - length
        needed = least_room(params)
        if room < needed:
            reply = f", and the reply needs at least {needed} more" if needed else ""
            raise ContextLengthError(
                f"{path or 'the prompt'} has {length:,} tokens{reply}, "
                f"but the context holds {self.context_limit:,}",
                length,
                self.context_limit,
            )
        return room if params.max_tokens is None else min(room, max(1, params.max_tokens))

    def _stop_ids(
        self, params: SamplingParams, prepared: Prepared, state: "ChatState | None"
    ) -> list[int]:
        stop_ids = set(params.stop_token_ids)
        if not params.ignore_eos:
            stop_ids.update(self._pipeline.model.eos_token_ids)
            if (chat := prepared.chat_prompt) is not None:
                has_tools = bool(chat.get("tools") if state is None else state.tools)
                stop_ids.update(self._pipeline.chat.stop_ids(has_tools))
        return sorted(token for token in stop_ids if token < self._pipeline.model.vocab_size)

    def _bad_words_ids(self, params: SamplingParams) -> tuple[tuple[int, ...], ...]:
        """Each word as it is spelt at the start of a line, and after a space."""
        spellings: dict[tuple[int, ...], None] = {}
        for i, word in enumerate(params.bad_words):
            bare = word.lstrip()
            for text in (bare, f" {bare}") if bare else (word,):
                ids = self._pipeline.tokenizer.encode_continuation(text)
                if not ids:
                    raise InputError(f"bad_words[{i}] is {word!r}, which has no tokens")
                check_vocabulary(ids, f"bad_words[{i}]", self._pipeline.model.vocab_size)
                spellings[tuple(ids)] = None
        return tuple(spellings)
