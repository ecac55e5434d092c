"""The type of a message, and small edits of one. No function here changes its argument."""

import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias, TypeVar, cast

from promptwire.inputs import InputError
from promptwire.inputs._checks import CheckedMessage
from promptwire.inputs._json import parse

Message: TypeAlias = CheckedMessage
_Message = TypeVar("_Message", bound=Mapping[str, object])

SENTINEL = f"pw{secrets.token_hex(8)}x"
"""Random text that no real chat contains. Put in a message, it shows where that is rendered."""
SECOND_SENTINEL = SENTINEL[::-1]


def after_sentinel(text: str | None) -> str | None:
    """What follows the last sentinel in a rendering, or `None` if there is none."""
    _, found, after = (text or "").rpartition(SENTINEL)
    return after if found else None


def parts_by_index(messages: Sequence[Message]) -> dict[int, list[dict[str, object]]]:
    """The parts of each message whose content is a list."""
    return {i: parts for i, m in enumerate(messages) if type(parts := m.get("content")) is list}


def text_part(text: str) -> dict[str, object]:
    return {"type": "text", "text": text}


def text_of(message: Message) -> str:
    """The text of a message's content, with nothing between its parts."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(str(p.get("text", "")) for p in content)


def append_text(message: Message, text: str) -> Message:
    """The message with `text` at the end of its content."""
    content = message.get("content")
    if not isinstance(content, list):
        return {**message, "content": (content or "") + text}
    if content and content[-1]["type"] == "text":
        content, text = content[:-1], f"{content[-1]['text']}{text}"
    return {**message, "content": [*content, text_part(text)]}


def with_arguments(message: _Message, convert: Callable[[object], object]) -> _Message:
    """The message with the arguments of each of its tool calls converted."""
    if not isinstance(given := message.get("tool_calls"), list):
        return message
    calls = []
    for call in given:
        function = call.get("function") if isinstance(call, dict) else None
        if isinstance(function, dict) and "arguments" in function:
            call = {**call, "function": {**function, "arguments": convert(function["arguments"])}}
        calls.append(call)
    return cast(_Message, {**message, "tool_calls": calls})


def arguments_as_dict(arguments: object) -> object:
    """A call's arguments as a dict, if they are the text of a JSON object, or else unchanged."""
    if isinstance(arguments, str):
        with suppress(InputError):
            if isinstance(parsed := parse(arguments or "{}", "arguments", allow_nan=True), dict):
                return parsed
    return arguments


def arguments_as_text(arguments: object) -> object:
    """A call's arguments as JSON text, if they are a dict, or else unchanged."""
    if isinstance(arguments, dict):
        return json.dumps(arguments, ensure_ascii=False, skipkeys=True, default=str)
    return arguments
