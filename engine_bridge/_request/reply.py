"""Turns one sequence's engine outputs into deltas."""

from collections import deque
from collections.abc import Sequence
from typing import TypedDict

from promptwire.engine_bridge._protocol import EngineOutput, EngineRequest, FinishReason
from promptwire.engine_bridge._request.parts import PartsReader
from promptwire.engine_bridge._request.plan import Plan
from promptwire.engine_bridge._request.text import ReplyText
from promptwire.engine_bridge._results import Delta
from promptwire.inputs import EngineError, decoder_side, ids_of
from promptwire.preprocess._tokenize import TextTokenizer


class _PromptFields(TypedDict, total=False):
    """The fields of a delta that describe the prompt, and are sent once."""

    cached_tokens: int
    prompt_logprobs: list[float | None]
    prompt_top_logprobs: list[dict[int, float] | None]


class ReplyReader:
    """Reads one sequence's outputs, and decides where its reply ends, alike on every engine.

    A streamed request gets a delta for each id, however the engine groups them. Any other gets one
    delta at its end, so that its ids are decoded in one call.
    """

    def __init__(self, request: EngineRequest, plan: Plan, tokenizer: TextTokenizer) -> None:
        self.request = request
        self.ended_by_stop_string = False
        """The engine does not know of stop strings, so it then has to be aborted."""
        self._params = plan.params
        self._blank_fields = vars(Delta(text="", token_ids=[], turn=plan.turn, index=request.index))
        self._stop_ids = frozenset(request.params.stop_token_ids)
        self._wanted_logprobs = request.params.logprobs
        self._count = 0
        self._prompt_fields: _PromptFields = {}
        self._ids: list[int] = []
        self._logprobs: deque[float] = deque()
        self._top_logprobs: deque[dict[int, float]] = deque()
        self._versions: list[str | None] = []
        prompt = ids_of(decoder_side(request.inputs))
        self._text = ReplyText(tokenizer, prompt, plan.params, plan.special_stops)
        self._text.stops.continue_after(plan.earlier_text)
        self._parts = PartsReader(plan.parser) if plan.parser and plan.is_streamed else None

    def read(self, output: EngineOutput, version: str | None) -> Sequence[Delta]:
        """The deltas in one output. Nothing follows the one that has a finish reason.

        `version` is that of the current weights, for an engine that does not report its own.
        """
        ids = output.token_ids
        if self._wanted_logprobs is not None:
            self._check_logprobs(output)
            self._logprobs += output.logprobs or ()
            self._top_logprobs += output.top_logprobs or ()
        if output.cached_tokens is not None:
            self._prompt_fields["cached_tokens"] = output.cached_tokens
        if output.prompt_logprobs is not None:
            self._prompt_fields["prompt_logprobs"] = list(output.prompt_logprobs)
        if output.prompt_top_logprobs is not None:
            self._prompt_fields["prompt_top_logprobs"] = list(output.prompt_top_logprobs)
        if version is not None or output.policy_versions is not None:
            self._versions += [None] * (self._count - len(self._versions))
            self._versions += output.policy_versions or [version] * len(ids)

        if self._params.max_tokens == 0:
            return [self.finish("length")] if ids or output.finish_reason else ()
        if self.request.streaming:
            return self._read_each_id(output)
        self._ids += ids
        self._count += len(ids)
        goes_on = self._count < self.request.max_tokens and self._stop_ids.isdisjoint(ids)
        return (
            ()
            if goes_on and output.finish_reason is None
            else [self._read_all_ids(output.finish_reason)]
        )

    def finish(self, reason: FinishReason) -> Delta:
        """A last delta that has no id, with the text that was held back."""
        text, stop = self._text.end(None, self._count > self._params.min_tokens)
        return self._delta(text, [], "stop" if stop else reason, stop)

    def _read_each_id(self, output: EngineOutput) -> list[Delta]:
        deltas: list[Delta] = []
        engines = output.finish_reason
        last = self._count + len(output.token_ids) if engines else None
        for token in output.token_ids:
            count = self._count = self._count + 1
            if token in self._stop_ids or count == last or count >= self.request.max_tokens:
                return [*deltas, self._read_last_id(token, engines if count == last else None)]
            text, stop = self._text.add(token, count > self._params.min_tokens)
            if stop is not None:
                self.ended_by_stop_string = True
                return [*deltas, self._delta(text, [token], "stop", stop)]
            deltas.append(self._delta(text, [token]))
        return [self.finish(engines)] if engines else deltas

    def _read_last_id(self, token: int, engines: FinishReason | None) -> Delta:
        shown = token if self._shows(token) else None
        text, stop = self._text.end(shown, self._count > self._params.min_tokens)
        if stop is not None:
            return self._delta(text, [token], "stop", stop)
        return self._last_delta(text, [token], engines)

    def _read_all_ids(self, engines: FinishReason | None) -> Delta:
        ids = self._ids
        count = min(len(ids), self.request.max_tokens)
        count = min([count, *(ids.index(token) + 1 for token in self._stop_ids.intersection(ids))])
        finish = engines if count == len(ids) else None
        self._count = count
        del ids[count:]
        if not ids:
            return self.finish(finish or "length")
        detokenizer = self._text.detokenizer
        text = detokenizer.add_all(ids if self._shows(ids[-1]) else ids[:-1]) + detokenizer.flush()
        return self._last_delta(text, ids, finish)

    def _last_delta(self, text: str, ids: list[int], engines: FinishReason | None) -> Delta:
        """The delta of a reply that a stop id, its length or the engine has ended."""
        finish = "stop" if ids[-1] in self._stop_ids else engines or "length"
        reason = ids[-1] if ids[-1] in self._params.stop_token_ids else None
        return self._delta(text, ids, finish, reason)

    def _shows(self, token: int) -> bool:
        return token not in self._stop_ids or self._params.include_stop_str_in_output

    def _check_logprobs(self, output: EngineOutput) -> None:
        for name in ("logprobs", "top_logprobs") if self._wanted_logprobs else ("logprobs",):
            if (count := len(getattr(output, name) or ())) != len(output.token_ids):
                raise EngineError(f"the engine gave {count} {name} for {len(output.token_ids)} ids")

    def _delta(
        self,
        text: str,
        ids: list[int],
        finish: FinishReason | None = None,
        stop_reason: str | int | None = None,
    ) -> Delta:
        fields = self._blank_fields.copy()
        fields["text"], fields["token_ids"] = text, ids
        if finish is not None:
            fields.update(finish_reason=finish, stop_reason=stop_reason)
        if self._wanted_logprobs is not None:
            fields["logprobs"] = [self._logprobs.popleft() for _ in ids]
            if self._wanted_logprobs:
                fields["top_logprobs"] = [self._top_logprobs.popleft() for _ in ids]
        if self._versions and any(versions := self._versions[self._count - len(ids) : self._count]):
            fields["policy_versions"] = versions + [None] * (len(ids) - len(versions))
        if self._prompt_fields:
            fields.update(self._prompt_fields)
            self._prompt_fields = {}
        if self._parts is not None:
            is_held = bool(self._text.stops.held)
            fields.update(self._parts.read(ids, text, is_held=is_held, at_end=bool(finish)))
        # One is made for each id, and a frozen dataclass's own constructor is much slower.
        delta = object.__new__(Delta)
        object.__setattr__(delta, "__dict__", fields)
        return delta


def interrupted_delta(plan: Plan, tokenizer: TextTokenizer, delivered: Sequence[Delta]) -> Delta:
    """The delta that ends a reply as "abort" after the delivered ones, with any text held back.

    The stream's own reader may be further on, so a new one reads the delivered ids again.
    """
    if not plan.requests:
        return Delta(text="", token_ids=[], turn=plan.turn, finish_reason="abort")
    reader = ReplyReader(plan.requests[0], plan, tokenizer)
    for delta in delivered:
        ids, logprobs, top = delta.token_ids, delta.logprobs, delta.top_logprobs
        reader.read(EngineOutput(token_ids=ids, logprobs=logprobs, top_logprobs=top), None)
    return reader.finish("abort")
