"""Adapts each message's content to a form that the template prints: a string, or parts."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple, cast

from promptwire.inputs import InputError
from promptwire.preprocess._chat.render.jinja_template import JinjaTemplate, Options
from promptwire.preprocess._chat.render.messages import (
    SECOND_SENTINEL,
    SENTINEL,
    Message,
    text_of,
    text_part,
)
from promptwire.preprocess._model import normalize_message

_PROBE_TOOL: dict[str, object] = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "A probe.",
        "parameters": {
            "type": "object",
            "properties": {"value": {"type": "string", "description": "A value."}},
            "required": ["value"],
        },
    },
}
PROBE_OPTIONS = Options(tools=[_PROBE_TOOL])
PROBE_CALL = ("probe0000", "probe")
"""The id and the name of the tool call in a probe."""

_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
# Clients always send these keys and many templates ignore them, so that gives no warning.
_OPTIONAL_KEYS = frozenset(
    {"role", "content", "name", "tool_call_id", "reasoning", "reasoning_content", "thinking"}
)


class _ContentForms(NamedTuple):
    """The forms of content that a template prints for one role."""

    string: bool
    one_part: bool
    many_parts: bool
    dropped: bool = False
    """The template accepts the message, but prints none of its content."""


class MessageAdapter:
    """Adapts a caller's messages to a template, and builds the messages of probes.

    A probe is a small made-up chat that is rendered to find out how the template behaves.
    """

    def __init__(self, jinja: JinjaTemplate) -> None:
        self._jinja = jinja
        self._forms: dict[str, _ContentForms] = {}
        self._string_roles: set[str] = set()

    def adapt(self, messages: Sequence[Message], path: str) -> list[Message]:
        """The messages as the template will read them. `path` is that of the list."""
        return [
            message
            if is_plain(message) and message["role"] in self._string_roles
            else self._adapt(message, f"{path}[{i}]")
            for i, message in enumerate(messages)
        ]

    def message(self, role: str, text: str = "a", /, **fields: object) -> Message:
        """A made-up message, in a form that the template prints."""
        forms = self._forms_of(role)
        content = text if forms.string or not forms.one_part else [text_part(text)]
        return _normalized(cast(Message, {"role": role, "content": content, **fields}))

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

    def _adapt(self, message: Message, path: str) -> Message:
        role, content = message["role"], message.get("content")
        forms = self._forms_of(role)
        if forms.dropped:
            warnings.warn(f"the chat template leaves out {role} messages", stacklevel=1)
        for key, value in message.items():
            is_empty = isinstance(value, str | list | dict) and not value
            if key not in _OPTIONAL_KEYS and not is_empty and key not in self._jinja.source:
                warnings.warn(f"the chat template leaves out {key[:100]}", stacklevel=1)

        if isinstance(content, list) and not forms.many_parts:
            if all(part["type"] == "text" for part in content):
                if len(content) != 1 or not forms.one_part:
                    content = text_of(message)
            elif not forms.one_part:
                raise InputError(
                    f"{path} has media, but the chat template prints only text in {role} messages"
                )
        if isinstance(content, str) and forms.one_part and not forms.string:
            content = [text_part(content)]
        # OpenAI's clients send `content=None` with a tool call, and some templates raise on it.
        if content is None and "content" in message:
            chat = [self.message("user"), _normalized(message)]
            if self._jinja.try_render(chat) is None:
                content = "" if forms.string else [text_part("")]
        return _normalized(message if content is None else {**message, "content": content})

    def _forms_of(self, role: str) -> _ContentForms:
        if (forms := self._forms.get(role)) is None:
            forms = self._probe_forms(role)
            # Callers can invent roles, so the cache needs a bound.
            if role in _USUAL_ROLES or len(self._forms) < 64:
                self._forms[role] = forms
                if forms.string:
                    self._string_roles.add(role)
        return forms

    def _probe_forms(self, role: str) -> _ContentForms:
        string = self._probe(role, SENTINEL)
        # A template that prints the list itself, and not its text, also prints the extra key.
        one = self._probe(role, [text_part(SENTINEL) | {"extra": SECOND_SENTINEL}]) or ""
        many = self._probe(role, [text_part(SENTINEL), text_part(SECOND_SENTINEL)]) or ""
        prints_string = SENTINEL in (string or "")
        prints_part = SENTINEL in one and SECOND_SENTINEL not in one
        if not (prints_string or prints_part):
            # No form is known to work, so the message goes to the template as it is.
            return _ContentForms(False, False, True, dropped=string is not None)
        return _ContentForms(prints_string, prints_part, prints_part and SECOND_SENTINEL in many)

    def _probe(self, role: str, content: str | list[dict[str, object]]) -> str | None:
        """The rendering of the shortest valid chat that has such a message."""
        message: Message = {"role": role, "content": content}
        if role == "user":
            return self._jinja.try_render([message])
        question = self.message("user")
        if role in ("system", "developer"):
            return self._jinja.try_render([message, question])
        if role == "assistant":
            return self._jinja.try_render([question, message])
        result = cast(Message, {**message, "tool_call_id": PROBE_CALL[0], "name": PROBE_CALL[1]})
        call = self.call_message([PROBE_CALL], "", "b")
        return self._jinja.try_render([question, call, result], PROBE_OPTIONS)


def is_plain(message: Message) -> bool:
    """Whether a message is only a role and a string, as most are."""
    return len(message) == 2 and type(message.get("content")) is str


def _normalized(message: Message) -> Message:
    return message if is_plain(message) else normalize_message(message)
