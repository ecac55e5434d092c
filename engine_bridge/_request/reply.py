"""Turns one sequence's engine outputs into deltas."""

from collections.abc import Iterator
from typing import TypedDict

from promptwire.engine_bridge._protocol import EngineOutput, EngineRequest, FinishReason
from promptwire.engine_bridge._request.stop_strings import StopStrings
from promptwire.engine_bridge._results import Delta
from promptwire.inputs import EngineError, SamplingParams, decoder_side, ids_of
from promptwire.preprocess._tokenize import Detokenizer, TextTokenizer


class _PromptFields(TypedDict, total=False):
    """The fields of a delta that describe the prompt, and are sent once."""

    cached_tokens: int
    prompt_logprobs: list[float | None]
    prompt_top_logprobs: list[dict[int, float] | None]


class ReplyReader:
    """Reads one sequence's outputs, and decides where its reply ends, alike on every engine.

    It looks at one id at a time, which makes the result the same however an engine groups them.
    """

    def __init__(
        self, request: EngineRequest, params: SamplingParams, tokenizer: TextTokenizer, turn: int
    ) -> None:
        self.finish_reason: FinishReason | None = None
        self.ended_by_stop_string = False
        """The engine does not know of stop strings, so it then has to be aborted."""
        self._request = request
        self._params = params
        self._turn = turn
        self._count = 0
        self._unsent_fields: _PromptFields = {}
        self._stops = StopStrings(params.stop, keep_stop=params.include_stop_str_in_output)
        self._text = Detokenizer(
            tokenizer,
            ids_of(decoder_side(request.inputs)),
            skip_special_tokens=params.skip_special_tokens,
        )

    def read(self, output: EngineOutput) -> Iterator[Delta]:
        """The deltas in one output. Nothing follows the one that has a finish reason."""
        self._check(output)
        if output.cached_tokens is not None:
            self._unsent_fields["cached_tokens"] = output.cached_tokens
        if output.prompt_logprobs is not None:
            self._unsent_fields["prompt_logprobs"] = list(output.prompt_logprobs)
        if output.prompt_top_logprobs is not None:
            self._unsent_fields["prompt_top_logprobs"] = list(output.prompt_top_logprobs)

        if self._params.max_tokens == 0:
            if output.token_ids or output.finish_reason:
                yield self._delta(output, slice(0), "", "length")
            return
        for i in range(len(output.token_ids)):
            is_last = i == len(output.token_ids) - 1
            yield self._step(output, i, output.finish_reason if is_last else None)
            if self.finish_reason:
                return
        if output.finish_reason:
            text, stop = self._text_up_to_stop("", at_end=True)
            yield self._delta(
                output, slice(0), text, "stop" if stop else output.finish_reason, stop
            )

    def _check(self, output: EngineOutput) -> None:
        asked = self._request.params.logprobs
        for name, wanted in (("logprobs", asked is not None), ("top_logprobs", bool(asked))):
            count = len(getattr(output, name) or ())
            if wanted and count != len(output.token_ids):
                raise EngineError(f"the engine gave {count} {name} for {len(output.token_ids)} ids")

    def _step(self, output: EngineOutput, i: int, finish: FinishReason | None) -> Delta:
        token = output.token_ids[i]
        self._count += 1
        is_end_token = token in self._request.params.stop_token_ids
        if is_end_token:
            finish = "stop"
        elif self._count >= self._request.max_tokens:
            finish = finish or "length"
        shown = not is_end_token or self._params.include_stop_str_in_output
        text, stop = self._text_up_to_stop(
            self._text.add(token) if shown else "", at_end=bool(finish)
        )
        if stop is not None:
            self.ended_by_stop_string = finish is None
            return self._delta(output, slice(i, i + 1), text, "stop", stop)
        stop_id = token if token in self._params.stop_token_ids else None
        return self._delta(output, slice(i, i + 1), text, finish, stop_id)

    def _text_up_to_stop(self, new: str, *, at_end: bool) -> tuple[str, str | None]:
        if at_end:
            new += self._text.flush()
        text, stop = self._stops.add(new, may_stop=self._count > self._params.min_tokens)
        return text + self._stops.flush() if at_end else text, stop

    def _delta(
        self,
        output: EngineOutput,
        span: slice,
        text: str,
        finish: FinishReason | None,
        stop_reason: str | int | None = None,
    ) -> Delta:
        self.finish_reason = finish
        fields, self._unsent_fields = self._unsent_fields, {}
        asked = self._request.params.logprobs
        return Delta(
            text=text,
            token_ids=list(output.token_ids[span]),
            turn=self._turn,
            index=self._request.index,
            logprobs=None if asked is None else list((output.logprobs or ())[span]),
            top_logprobs=list((output.top_logprobs or ())[span]) if asked else None,
            finish_reason=finish,
            stop_reason=stop_reason,
            **fields,
        )
