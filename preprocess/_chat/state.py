"""What a session remembers of its chat, besides the ids."""

import dataclasses
import json
from datetime import datetime
from typing import Any, NamedTuple, Self

from promptwire.inputs import InputError
from promptwire.inputs._values import (
    check_bool,
    check_ids,
    check_int,
    check_keys,
    check_list,
    check_mapping,
    check_name,
    check_text,
)
from promptwire.preprocess._chat.template import Message, Options

_VERSION = 1
_KEYS = frozenset(
    {"version", "template", "now", "tools", "variables", "messages", "replies", "reply"}
    | {"held", "last_id", "first"}
)


class Reply(NamedTuple):
    """An assistant's turn that exists as ids."""

    prompt: str = ""
    """The end of the text before it, which may have opened its reasoning."""
    prefill: str = ""
    """Its start, where the caller wrote that as a message."""
    ids: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatState:
    """Never changed in place, so that forks share it."""

    template: str
    """The template's digest."""
    options: Options
    messages: tuple[Message, ...] = ()
    """Without media, and with a stand-in for each reply: a template may refuse a model's text."""
    replies: tuple[tuple[int, Reply], ...] = ()
    """Each closed reply, with the index of its stand-in."""
    reply: Reply | None = None
    """The turn that the context ends in, if that is the model's."""
    held: str = ""
    """Text that ends the rendering only while no message follows, and so is not in the context."""
    last_id: int | None = None
    first: bool = True
    """Whether the chat starts the context."""

    @property
    def tools(self) -> list[Message] | None:
        return self.options.tools

    def to_json(self) -> dict[str, Any]:
        now = self.options.now
        value = {
            "version": _VERSION,
            "template": self.template,
            "now": now and now.isoformat(),
            "tools": self.tools,
            "variables": self.options.variables,
            "messages": self.messages,
            "replies": [{"index": index, **reply._asdict()} for index, reply in self.replies],
            "reply": self.reply and self.reply._asdict(),
            "held": self.held,
            "last_id": self.last_id,
            "first": self.first,
        }
        try:
            plain: dict[str, Any] = json.loads(json.dumps(value))
        except (TypeError, ValueError) as error:
            raise InputError(f"the chat cannot be saved as JSON: {error}") from error
        return plain

    @classmethod
    def from_json(cls, value: object) -> Self:
        saved = check_mapping(value, "chat")
        if (version := check_int(saved.get("version"), "chat.version")) != _VERSION:
            raise InputError(f"chat.version is {version}, but this promptwire reads {_VERSION}")
        check_keys(saved, _KEYS, "chat")
        if missing := _KEYS.difference(saved):
            raise InputError(f"chat.{min(missing)} is missing")

        stamp = check_name(saved["now"], "chat.now")
        try:
            now = datetime.fromisoformat(stamp)
        except ValueError:
            raise InputError("chat.now is not a date and time") from None
        tools = None if saved["tools"] is None else _dicts(saved["tools"], "chat.tools")
        variables = dict(check_mapping(saved["variables"], "chat.variables"))

        messages = _dicts(saved["messages"], "chat.messages")
        if not messages:
            raise InputError("chat.messages is empty")
        for i, message in enumerate(messages):
            _check_message(message, f"chat.messages[{i}]")
        replies = tuple(
            (
                check_int(reply.get("index"), f"chat.replies[{i}].index", 0, len(messages) - 1),
                _reply(reply, f"chat.replies[{i}]"),
            )
            for i, reply in enumerate(_dicts(saved["replies"], "chat.replies"))
        )
        last_id = saved["last_id"]
        return cls(
            template=check_name(saved["template"], "chat.template"),
            options=Options(tools, variables, now),
            messages=tuple(messages),
            replies=replies,
            reply=None if saved["reply"] is None else _reply(saved["reply"], "chat.reply"),
            held=check_text(saved["held"], "chat.held"),
            last_id=None if last_id is None else check_int(last_id, "chat.last_id", -1),
            first=check_bool(saved["first"], "chat.first"),
        )


def _dicts(value: object, path: str) -> list[Message]:
    items = check_list(value, path, "dicts")
    return [dict(check_mapping(item, f"{path}[{i}]")) for i, item in enumerate(items)]


def _check_message(message: Message, path: str) -> None:
    check_name(message.get("role"), f"{path}.role")
    if message.get("tool_calls") is not None:
        _dicts(message["tool_calls"], f"{path}.tool_calls")
    content = message.get("content")
    if content is not None and not isinstance(content, str):
        for i, part in enumerate(_dicts(content, f"{path}.content")):
            if check_name(part.get("type"), f"{path}.content[{i}].type") == "text":
                check_text(part.get("text"), f"{path}.content[{i}].text")


def _reply(value: object, path: str) -> Reply:
    saved = check_mapping(value, path)
    return Reply(
        check_text(saved.get("prompt"), f"{path}.prompt"),
        check_text(saved.get("prefill"), f"{path}.prefill"),
        tuple(check_ids(saved.get("ids"), f"{path}.ids", low=-1)),
    )
