"""The fields that a whole choice and a streamed one have in common."""

from collections.abc import Mapping, Sequence

from promptwire.engine_bridge import Delta, Output, Result
from promptwire.inputs import EngineError
from promptwire.preprocess._tokenize import Detokenizer, TextTokenizer
from promptwire.server._openai.logprobs import LogprobWriter
from promptwire.server._openai.request import OpenAIRequest


class ChoiceWriter:
    """Writes one choice, from its whole output or from one delta after another."""

    def __init__(
        self,
        request: OpenAIRequest,
        tokenizer: TextTokenizer,
        logprobs: LogprobWriter,
        index: int,
        prompt_ids: Sequence[int],
    ) -> None:
        self._request, self._tokenizer, self._logprobs = request, tokenizer, logprobs
        self._index, self._prompt_ids = index, prompt_ids
        self._is_first = True
        self._detokenizer: Detokenizer | None = None
        self._offset = 0

    def write(
        self, part: Output | Delta, prompt: Result | Delta, called: bool
    ) -> dict[str, object]:
        """Every field but a chat's message. `prompt` has the logprobs of the prompt."""
        reason: str | None = part.finish_reason
        choice: dict[str, object] = {
            "index": self._index,
            "finish_reason": "tool_calls" if called and reason == "stop" else reason,
            "stop_reason": part.stop_reason,
            "logprobs": None,
        }
        if self._request.return_token_ids:
            choice["token_ids"] = part.token_ids
        if not self._request.is_chat:
            choice |= self._completion_fields(part, prompt)
        elif part.logprobs is not None:
            ids, tops = part.token_ids, part.top_logprobs
            choice["logprobs"] = self._logprobs.for_chat(ids, part.logprobs, tops)
        self._is_first = False
        return choice

    def _completion_fields(self, part: Output | Delta, prompt: Result | Delta) -> dict[str, object]:
        echoed = list(self._prompt_ids) if self._request.echo and self._is_first else []
        fields: dict[str, object] = {"text": self._echo_text(echoed) + part.text}
        if self._request.return_token_ids and self._is_first:
            fields["prompt_token_ids"] = self._prompt_ids
        if self._request.params.logprobs is None:
            return fields
        logprobs: list[float | None] = []
        tops: list[Mapping[int, float] | None] = []
        if echoed:
            if prompt.prompt_logprobs is None:
                raise EngineError("the engine gave no logprobs for the prompt")
            logprobs += prompt.prompt_logprobs
            tops += prompt.prompt_top_logprobs or [None] * len(echoed)
        logprobs += part.logprobs or ()
        tops += part.top_logprobs or [None] * len(part.token_ids)
        ids = echoed + part.token_ids
        offsets = self._offsets(ids)
        return fields | {"logprobs": self._logprobs.for_completion(ids, logprobs, tops, offsets)}

    def _echo_text(self, ids: Sequence[int]) -> str:
        if not ids:
            return ""
        given = self._request.prompts[self._index // self._request.params.n]
        text = given.get("prompt") if isinstance(given, Mapping) else None
        skip = self._request.params.skip_special_tokens
        return (
            text if isinstance(text, str) else self._tokenizer.decode(ids, skip_special_tokens=skip)
        )

    def _offsets(self, ids: Sequence[int]) -> list[int]:
        """Where each token starts in the choice's text."""
        if self._detokenizer is None:
            before = () if self._request.echo else self._prompt_ids
            skip = self._request.params.skip_special_tokens
            self._detokenizer = Detokenizer(self._tokenizer, before, skip_special_tokens=skip)
        offsets = []
        for token in ids:
            offsets.append(self._offset)
            self._offset += len(self._detokenizer.add(token))
        return offsets
