"""A reply's reasoning and tool calls, read by transformers' response parsing."""

import inspect
import logging
from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from blake3 import blake3

from promptwire.preprocess._chat.state import Reply
from promptwire.preprocess._chat.template import Message, arguments_as_dict
from promptwire.preprocess._tokenize import TextTokenizer

_log = logging.getLogger("promptwire")


class ReplyParser:
    def __init__(self, tokenizer: TextTokenizer, config: object) -> None:
        self._tokenizer = tokenizer
        self._config = config

    @cached_property
    def _template(self) -> Any:
        """The tokenizer's own response template, or the one that transformers has for the model."""
        reference = self._tokenizer.reference
        if own := getattr(reference, "response_template", None):
            return own
        try:
            from transformers.cli.serving.utils import get_response_template

            # One version takes a model, and another its config.
            model_type = getattr(self._config, "model_type", None)
            either: Any = SimpleNamespace(config=self._config, model_type=model_type)
            return get_response_template(reference, either)
        except (ImportError, AttributeError, TypeError):
            _log.debug("transformers' table of response templates cannot be read", exc_info=True)
            return None

    def parse(
        self, prompt_ids: Sequence[int], ids: Sequence[int], text: str, tools: list[Message] | None
    ) -> Message:
        """The assistant's message. A reply that cannot be parsed is all content."""
        whole = {"role": "assistant", "content": text}
        if not self._template:
            return whole
        decode = self._tokenizer.decode
        prompt = decode(prompt_ids, skip_special_tokens=False)
        message = self.parse_turn(Reply(prompt, "", tuple(ids)), tools)
        if message is None:
            return whole
        # The ids have the stop string or end token, which `text` lacks and the message must too.
        endings = (decode(ids, skip_special_tokens=skip).lstrip() for skip in (True, False))
        shown = text.lstrip()
        stop = next((full[len(shown) :] for full in endings if full.startswith(shown)), "")
        last = decode(ids[-1:], skip_special_tokens=False)
        key = "content" if message["content"] else "reasoning_content"
        for end in (last if ids and ids[-1] in self._tokenizer.special_ids else "", stop.strip()):
            if end and isinstance(message.get(key), str) and message[key].rstrip().endswith(end):
                message[key] = message[key].rstrip().removesuffix(end).rstrip()
        is_plain = message.keys() == whole.keys() and message["content"].strip() == text.strip()
        return whole if is_plain else message

    def parse_turn(self, reply: Reply, tools: list[Message] | None) -> Message | None:
        """The message, or `None` if the model has no parser or the reply is malformed."""
        if not self._template:
            return None
        reference = self._tokenizer.reference
        ids = [token for token in reply.ids if 0 <= token < self._tokenizer.size]
        options: dict[str, Any] = {"prefix": reply.prompt + reply.prefill}
        if tools and "tools" in inspect.signature(reference.parse_response).parameters:
            options["tools"] = tools
        try:
            parsed: Any = reference.parse_response(ids or "", self._template, **options)
            return _message(parsed, ids)
        except Exception:
            _log.debug("a reply does not fit the response template", exc_info=True)
            return None


def _message(parsed: dict[str, Any], ids: list[int]) -> Message:
    message = {key: value for key, value in parsed.items() if value}
    message = {**message, "role": "assistant", "content": str(parsed.get("content") or "")}
    for key in ("thinking", "reasoning"):
        if key in message:
            message.setdefault("reasoning_content", message.pop(key))
    if "tool_calls" in message:
        calls = message["tool_calls"]
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(call, i, ids) for i, call in enumerate(calls)]
    return message


def _call(call: dict[str, Any], index: int, ids: list[int]) -> Message:
    function = call.get("function", call)
    if not isinstance(function["name"], str):
        raise TypeError("a tool's name is a string")
    arguments = arguments_as_dict(function.get("arguments", function.get("parameters", {})))
    # Mistral's templates take only ids of nine letters and digits. A hash gives the session the
    # same ids when it reads the reply again.
    call_id = call.get("id") or blake3(f"{index} {ids}".encode()).hexdigest()[:9]
    return {
        "id": str(call_id),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }
