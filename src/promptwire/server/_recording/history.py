"""A request's messages, with a key for each prefix that survives a client's re-serialising."""

import hashlib
import json
from collections.abc import Mapping
from typing import TypeAlias

from promptwire.inputs._checks import CheckedChat

Message: TypeAlias = Mapping[str, object]

# Requests that differ in one of these never share a trajectory.
_SETTINGS = ("cache_salt", "tools", "mm_processor_kwargs", "media_io_kwargs")
_CANONICAL = json.JSONEncoder(sort_keys=True)


def _number(text: str) -> float:
    # JavaScript writes 2.0 back as 2.
    return int(value) if (value := float(text)).is_integer() else value


_WHOLE_NUMBERS = json.JSONDecoder(parse_float=_number)


class History:
    """A checked chat, and `keys[i]`, the hash of its settings and its first `i` messages."""

    def __init__(self, chat: CheckedChat, adapter: str | None) -> None:
        self.chat = chat
        self.messages = chat["messages"]
        variables = dict(chat.get("chat_template_kwargs", {}))
        self.continues_final = bool(variables.pop("continue_final_message", False))
        settings = [adapter, variables, *(chat.get(name) or None for name in _SETTINGS)]
        self.keys = [_hash(b"", settings)]
        for message in self.messages:
            self.keys.append(key_after(self.keys[-1], message))


def key_after(key: bytes, message: Message) -> bytes:
    """The key of a history that has one more message.

    Of an assistant's message only the text and the calls count. Clients strip its text, replace
    the ids of its calls, drop its reasoning and add fields of their own.
    """
    content = _content(message)
    if message["role"] != "assistant":
        return _hash(key, {**message, "content": content})
    calls = [_name_and_arguments(call) for call in _calls(message)]
    return _hash(key, [content.strip() if isinstance(content, str) else content, calls])


def call_ids(message: Message) -> list[object]:
    return [call.get("id") for call in _calls(message)]


def reasoning_differs(sent: Message, recorded: Message) -> bool:
    """Whether a client sent other reasoning than the recorded one. To drop it is no edit."""
    reasoning, known = sent.get("reasoning_content"), recorded.get("reasoning_content", "")
    return bool(reasoning) and str(reasoning).strip() != str(known).strip()


def _content(message: Message) -> object:
    """The content, without the hints on its text parts, and as a string if it has one part."""
    content = message.get("content") or ""
    if not isinstance(content, list):
        return content
    parts = [part["text"] if part["type"] == "text" else part for part in content]
    return parts[0] if len(parts) == 1 else parts


def _calls(message: Message) -> list[Message]:
    calls = message.get("tool_calls")
    return calls if isinstance(calls, list) else []


def _name_and_arguments(call: Message) -> object:
    function = call.get("function")
    function = function if isinstance(function, dict) else call
    return [function.get("name"), _WHOLE_NUMBERS.decode(json.dumps(function.get("arguments")))]


def _hash(key: bytes, value: object) -> bytes:
    return hashlib.blake2b(key + _CANONICAL.encode(value).encode(), digest_size=16).digest()
