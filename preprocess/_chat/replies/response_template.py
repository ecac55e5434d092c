"""Reads a reply's reasoning and tool calls with transformers' response parsing."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, cast

from blake3 import blake3

from promptwire.preprocess._chat.render import arguments_as_dict
from promptwire.preprocess._model import builtin_response_template
from promptwire.preprocess._parsed import ParsedCall, ParsedMessage
from promptwire.preprocess._tokenize import TextTokenizer

_log = logging.getLogger("promptwire")
_Tools = Sequence[Mapping[str, object]] | None


class ReplyParser:
    """Parses one model's replies, by the tokenizer's response template or transformers' own."""

    def __init__(self, tokenizer: TextTokenizer, config: object) -> None:
        self._tokenizer = tokenizer
        self._config = config

    @cached_property
    def _response_template(self) -> dict[str, object] | None:
        reference = self._tokenizer.reference
        own = getattr(reference, "response_template", None)
        return own or builtin_response_template(reference, self._config)

    def parse(
        self, prompt_ids: Sequence[int], ids: Sequence[int], text: str, tools: _Tools
    ) -> ParsedMessage:
        """The message for a reply's ids and text. A reply that cannot be parsed is all content."""
        unparsed = ParsedMessage(role="assistant", content=text)
        if not self._response_template:
            return unparsed
        decode = self._tokenizer.decode
        message = self.try_parse(decode(prompt_ids, skip_special_tokens=False), ids, tools)
        if message is None:
            return unparsed
        # The ids include the stop string or end token. `text` does not, and the message must not.
        decodings = (decode(ids, skip_special_tokens=skip).lstrip() for skip in (True, False))
        shown = text.lstrip()
        stop = next((full[len(shown) :] for full in decodings if full.startswith(shown)), "")
        last = decode(ids[-1:], skip_special_tokens=False)
        key: Literal["content", "reasoning_content"] = (
            "content" if message["content"] else "reasoning_content"
        )
        for end in (last if ids and ids[-1] in self._tokenizer.special_ids else "", stop.strip()):
            if end and isinstance(message.get(key), str) and message[key].rstrip().endswith(end):
                message[key] = message[key].rstrip().removesuffix(end).rstrip()
        is_plain = message.keys() == unparsed.keys() and message["content"].strip() == text.strip()
        return unparsed if is_plain else message

    def try_parse(self, prefix: str, ids: Sequence[int], tools: _Tools) -> ParsedMessage | None:
        """The message, or `None` if the model has no parser or the reply is malformed.

        `prefix` is the text before the ids, which may have opened the reasoning.
        """
        if not self._response_template:
            return None
        ids = [token for token in ids if 0 <= token < self._tokenizer.size]
        try:
            parsed = self._tokenizer.reference.parse_response(
                ids or "", self._response_template, prefix=prefix, tools=cast(Any, tools or None)
            )
            return _message(cast(dict[str, object], parsed), ids)
        except Exception:
            _log.debug("a reply does not fit the response template", exc_info=True)
            return None


def _message(parsed: dict[str, object], ids: list[int]) -> ParsedMessage:
    message = {key: value for key, value in parsed.items() if value}
    message |= {"role": "assistant", "content": str(parsed.get("content") or "")}
    for key in ("thinking", "reasoning"):
        if key in message:
            message.setdefault("reasoning_content", message.pop(key))
    if calls := message.get("tool_calls"):
        listed = cast(list[dict[str, Any]], calls if isinstance(calls, list) else [calls])
        message["tool_calls"] = [_call(call, i, ids) for i, call in enumerate(listed)]
    return cast(ParsedMessage, message)


def _call(call: dict[str, Any], index: int, ids: list[int]) -> ParsedCall:
    function = call.get("function", call)
    if not isinstance(name := function["name"], str):
        raise TypeError("a tool's name is a string")
    arguments = arguments_as_dict(function.get("arguments", function.get("parameters", {})))
    # Mistral's templates take only ids of nine letters and digits. A hash gives the session the
    # same ids when it parses the reply again.
    call_id = str(call.get("id") or blake3(f"{index} {ids}".encode()).hexdigest()[:9])
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
