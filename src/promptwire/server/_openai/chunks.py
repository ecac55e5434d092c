"""The chunks of a streamed response."""

from collections import Counter
from collections.abc import Iterator, Sequence

from promptwire.engine_bridge import Delta
from promptwire.preprocess import InputPreprocessor, pipeline_of
from promptwire.server._openai.choices import ChoiceWriter
from promptwire.server._openai.logprobs import LogprobWriter
from promptwire.server._openai.request import OpenAIRequest
from promptwire.server._openai.response import header, usage, wire_fields


class ChunkWriter:
    """Turns the deltas of one request into chunks. `prompt_ids` has the ids of each prompt."""

    def __init__(
        self,
        request: OpenAIRequest,
        prompt_ids: Sequence[Sequence[int]],
        preprocessor: InputPreprocessor,
        model: str,
    ) -> None:
        self.completion_tokens = 0
        self._request, self._prompt_ids = request, prompt_ids
        self._tokenizer = pipeline_of(preprocessor).tokenizer
        self._logprobs = LogprobWriter(self._tokenizer, request.params.logprobs or 0)
        self._header = header(request, model, is_chunk=True)
        self._choices: dict[int, ChoiceWriter] = {}
        self._calls: Counter[int] = Counter()
        self._cached_tokens = 0

    def chunks(self, prompt: int, delta: Delta) -> Iterator[dict[str, object]]:
        """The chunks for a delta of the prompt that has this index."""
        request = self._request
        index = prompt * request.params.n + delta.index
        self.completion_tokens += len(delta.token_ids)
        if delta.index == 0:
            self._cached_tokens += delta.cached_tokens or 0
        if index not in self._choices:
            if request.is_chat:
                yield self._opening(index)
            ids = self._prompt_ids[prompt]
            self._choices[index] = ChoiceWriter(
                request, self._tokenizer, self._logprobs, index, ids
            )
        message = self._message_part(index, delta)
        choice = self._choices[index].write(delta, delta, self._calls[index] > 0)
        if request.is_chat:
            choice["delta"] = message
        has_ids = request.return_token_ids or request.params.logprobs is not None
        if message or choice.get("text") or delta.finish_reason or has_ids:
            yield self._chunk([choice])

    def usage_chunk(self) -> dict[str, object]:
        prompt_tokens = sum(map(len, self._prompt_ids))
        counts = usage(prompt_tokens, self.completion_tokens, self._cached_tokens)
        return self._chunk([]) | {"usage": counts}

    def _opening(self, index: int) -> dict[str, object]:
        role = {"role": "assistant", "content": ""}
        choice = {"index": index, "delta": role, "finish_reason": None, "logprobs": None}
        chunk = self._chunk([choice])
        if self._request.return_token_ids and not self._choices:
            chunk["prompt_token_ids"] = self._prompt_ids[0]
        return chunk

    def _message_part(self, index: int, delta: Delta) -> dict[str, object]:
        calls = []
        for call in delta.tool_calls:
            if self._request.parallel_tool_calls or not self._calls[index]:
                calls.append({"index": self._calls[index], **call})
                self._calls[index] += 1
        part = {"content": delta.content, "reasoning_content": delta.reasoning, "tool_calls": calls}
        return wire_fields({key: value for key, value in part.items() if value})

    def _chunk(self, choices: Sequence[object]) -> dict[str, object]:
        chunk = self._header | {"choices": choices}
        return chunk | {"usage": None} if self._request.include_usage else chunk
