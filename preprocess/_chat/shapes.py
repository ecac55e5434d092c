"""Content in the shape that a template can print: a string, or a list of parts."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from promptwire.inputs import InputError
from promptwire.inputs._values import join_path
from promptwire.preprocess._chat.template import ANCHOR, Message, Options, Template, prepared

PROBE_TOOL = {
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
PROBE_CALL_ID = "probe0000"

_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
# Clients send these as a matter of course, and many templates have no use for them.
_QUIET_KEYS = frozenset(
    {"role", "content", "name", "tool_call_id", "reasoning", "reasoning_content", "thinking"}
)
_SECOND = ANCHOR[::-1]


class _Shape(NamedTuple):
    """What a template does with one role's content."""

    string: bool
    one_part: bool = False
    many_parts: bool = False
    dropped: bool = False
    """It takes the message, and prints nothing of it."""


class Shapes:
    """Finds by trial which shapes a template prints, and fits messages to them."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._shapes: dict[str, _Shape] = {}
        self._string_roles: set[str] = set()

    def fit(self, messages: Sequence[Message], path: str) -> list[Message]:
        """The messages as the template will read them. The given ones are not changed."""
        plain = self._string_roles
        return [
            message
            if len(message) == 2
            and message["role"] in plain
            and type(message.get("content")) is str
            else self._fit(message, f"{join_path(path, 'messages')}[{i}]")
            for i, message in enumerate(messages)
        ]

    def message(self, role: str, text: str, **fields: Any) -> Message:
        """A message of our own making."""
        shape = self._shape(role)
        content = text if shape.string or not shape.one_part else [_text_part(text)]
        return prepared({"role": role, "content": content, **fields})

    def calling(self, calls: Sequence[tuple[str, str]], text: str, value: str) -> Message:
        """An assistant's message that makes these calls, each given as its id and name."""
        tool_calls = [
            {
                **({"id": id_} if id_ else {}),
                "type": "function",
                "function": {"name": name, "arguments": {"value": value}},
            }
            for id_, name in calls
        ]
        return self.message("assistant", text, tool_calls=tool_calls)

    def _fit(self, message: Message, path: str) -> Message:
        role, content = message["role"], message.get("content")
        shape = self._shape(role)
        if shape.dropped:
            warnings.warn(f"the chat template leaves out {role} messages", stacklevel=1)
        for key in message.keys() - _QUIET_KEYS:
            is_empty = isinstance(message[key], str | list | dict) and not message[key]
            if not is_empty and key not in self._template.source:
                warnings.warn(f"the chat template leaves out {key[:100]}", stacklevel=1)

        if isinstance(content, list) and not shape.many_parts:
            if all(part["type"] == "text" for part in content):
                if len(content) != 1 or not shape.one_part:
                    content = "".join(part["text"] for part in content)
            elif not shape.one_part:
                raise InputError(
                    f"{path} has media, but the chat template prints only text in {role} messages"
                )
        if isinstance(content, str) and shape.one_part and not shape.string:
            content = [_text_part(content)]
        if content is None and "content" in message and not self._takes_none(message):
            content = "" if shape.string else [_text_part("")]
        return prepared(message if content is None else {**message, "content": content})

    def _takes_none(self, message: Message) -> bool:
        """Whether the template takes this message with the `None` that OpenAI's clients send."""
        chat = [self.message("user", "a"), prepared(message)]
        return self._template.probe(chat, Options(), generation=False) is not None

    def _shape(self, role: str) -> _Shape:
        shape = self._shapes.get(role)
        if shape is None:
            shape = self._try_shapes(role)
            # Callers choose role names, so only so many are remembered.
            if role in _USUAL_ROLES or len(self._shapes) < 64:
                self._shapes[role] = shape
                if shape.string:
                    self._string_roles.add(role)
        return shape

    def _try_shapes(self, role: str) -> _Shape:
        string = self._render_with(role, ANCHOR)
        # A template that prints the list itself, and not its text, also prints the extra key.
        one = self._render_with(role, [_text_part(ANCHOR) | {"extra": _SECOND}])
        many = self._render_with(role, [_text_part(ANCHOR), _text_part(_SECOND)])
        prints_string = string is not None and ANCHOR in string
        prints_part = one is not None and ANCHOR in one and _SECOND not in one
        if not (prints_string or prints_part):
            # Nothing is known, so the message goes to the template as it is.
            return _Shape(False, False, True, dropped=string is not None)
        return _Shape(prints_string, prints_part, prints_part and _SECOND in (many or ""))

    def _render_with(self, role: str, content: object) -> str | None:
        message: Message = {"role": role, "content": content}
        options = Options()
        if role == "user":
            chat = [message]
        elif role in ("system", "developer"):
            chat = [message, self.message("user", "a")]
        elif role == "assistant":
            chat = [self.message("user", "a"), message]
        else:
            message |= {"tool_call_id": PROBE_CALL_ID, "name": "probe"}
            call = self.calling([(PROBE_CALL_ID, "probe")], "", "b")
            chat = [self.message("user", "a"), call, message]
            options = Options(tools=[PROBE_TOOL])
        return self._template.probe(chat, options, generation=False)


def anchored(message: Message, anchor: str = ANCHOR) -> Message:
    """The message with the anchor at the end of its content."""
    content = message.get("content")
    if not isinstance(content, list):
        return {**message, "content": (content or "") + anchor}
    if content and content[-1]["type"] == "text":
        return {**message, "content": [*content[:-1], _text_part(content[-1]["text"] + anchor)]}
    return {**message, "content": [*content, _text_part(anchor)]}


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
