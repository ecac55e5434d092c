"""Turns messages in normal form into the forms that one template reads."""

import warnings
from collections.abc import Sequence
from typing import cast

from promptwire.inputs import InputError
from promptwire.preprocess._chat.render.forms import TemplateForms
from promptwire.preprocess._chat.render.jinja_template import JinjaTemplate
from promptwire.preprocess._chat.render.messages import (
    Message,
    arguments_as_text,
    text_of,
    text_part,
    with_arguments,
)
from promptwire.preprocess._model import normalize_message

# OpenAI's other name for a role, and the usual one.
_USUAL_ROLE = {"developer": "system", "function": "tool"}
# `left_out.py` looks for the text of these keys in the rendering. An id is not text for the model.
_USUAL_KEYS = frozenset(
    {"role", "content", "name", "tool_calls", "reasoning_content", "tool_call_id"}
)


class MessageAdapter:
    """Adapts a caller's messages to a template, and builds the messages of probes."""

    def __init__(self, jinja: JinjaTemplate) -> None:
        self._jinja = jinja
        self._forms = TemplateForms(jinja)
        self._unchanged_roles: set[str] = set()

    def adapt(self, messages: Sequence[Message], path: str) -> list[Message]:
        """Each message as the template will read it. `path` is that of the list."""
        unchanged = self._unchanged_roles
        # The test of `_is_plain` is spelt out, as a call for each message would slow a long chat.
        return [
            message
            if len(message) == 2
            and type(message.get("content")) is str
            and message["role"] in unchanged
            else self._adapt_given(message, f"{path}[{i}]")
            for i, message in enumerate(messages)
        ]

    def message(self, role: str, text: str = "a", /, **fields: object) -> Message:
        """A made-up message, in a form that the template prints."""
        return self._adapt(cast(Message, {"role": role, "content": text, **fields}), "a probe")

    def call_message(self, calls: Sequence[tuple[str, str]], text: str, argument: str) -> Message:
        """A made-up assistant's message with tool calls, each given as its id and name."""
        tool_calls = [
            {
                **({"id": call_id} if call_id else {}),
                "type": "function",
                "function": {"name": name, "arguments": {"value": argument}},
            }
            for call_id, name in calls
        ]
        return self.message("assistant", text, tool_calls=tool_calls)

    def _adapt_given(self, message: Message, path: str) -> Message:
        for key, value in message.items():
            is_empty = isinstance(value, str | list | dict) and not value
            if key not in _USUAL_KEYS and not is_empty and key not in self._jinja.source:
                warnings.warn(f"the chat template leaves out {key[:100]}", stacklevel=1)
        adapted = self._adapt(with_arguments(message, self._without_broken_text), path)
        if _is_plain(message) and adapted == message and len(self._unchanged_roles) < 64:
            self._unchanged_roles.add(message["role"])
        return adapted

    def _without_broken_text(self, arguments: object) -> object:
        if not isinstance(arguments, str) or self._forms.prints_broken_arguments:
            return arguments
        # An error would also fail every later turn of a chat whose model once wrote a bad call.
        warnings.warn(
            "the chat template leaves out a call's arguments that are not a JSON object",
            stacklevel=1,
        )
        return {}

    def _adapt(self, given: Message, path: str) -> Message:
        message, forms = given.copy(), self._forms
        if message["role"] in _USUAL_ROLE and not forms.has_role(message["role"]):
            message["role"] = _USUAL_ROLE[message["role"]]
        if message.get("content") is not None:
            message["content"] = self._content(message, path)
        if message["role"] == "assistant":
            message = self._with_reasoning(message)
        if _is_plain(message):
            return message
        message = normalize_message(message)
        if message.get("tool_calls"):
            if forms.call.text_arguments:
                message = with_arguments(message, arguments_as_text)
            if forms.call.null_content and not text_of(message):
                message["content"] = None
        return message

    def _content(self, message: Message, path: str) -> str | list[dict[str, object]]:
        role, content = message["role"], message.get("content") or ""
        forms = self._forms.content(role)
        if isinstance(content, list):
            content = [self._part(part) for part in content]
            if forms.many_parts:
                return content
            if all(part["type"] == "text" for part in content):
                if len(content) != 1 or not forms.one_part:
                    content = text_of({"role": role, "content": content})
            elif not forms.one_part and "tool_reference" not in (p["type"] for p in content):
                raise InputError(
                    f"{path} has media, but the chat template prints only text in {role} messages"
                )
        if isinstance(content, str) and forms.one_part and not forms.string:
            return [text_part(content)]
        return content

    def _part(self, part: dict[str, object]) -> dict[str, object]:
        if part["type"] == "tool_reference" and "tool_reference" not in self._jinja.source:
            return text_part(str(part["name"]))
        return part

    def _with_reasoning(self, message: Message) -> Message:
        forms, reasoning = self._forms, message.get("reasoning_content")
        if reasoning is None:
            return message | {"reasoning_content": ""} if forms.needs_reasoning else message
        if reasoning and forms.has_thinking_part:
            content = message.get("content") or []
            parts = [text_part(content)] if isinstance(content, str) else content
            return message | {"content": [{"type": "thinking", "thinking": reasoning}, *parts]}
        return cast(Message, {**dict.fromkeys(forms.reasoning_keys, reasoning), **message})


def _is_plain(message: Message) -> bool:
    """Whether a message is only a role and a string, as most are."""
    return len(message) == 2 and type(message.get("content")) is str
