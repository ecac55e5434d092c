"""What a session remembers of its chat besides the ids, and the JSON form of that."""

import dataclasses
import json
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple, Self, cast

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
from promptwire.preprocess._chat.render import Message, Options

_VERSION = 1
_KEYS = frozenset(
    {"version", "template", "now", "tools", "variables", "messages", "replies", "reply"}
    | {"held", "last_id", "first"}
)


class Reply(NamedTuple):
    """An assistant's turn that the session holds as ids, and not as a message."""

    prompt: str = ""
    """The end of the text before it, which may have opened its reasoning."""
    prefill: str = ""
    """Its start, if the caller gave that with `continue_final_message`."""
    ids: tuple[int, ...] = ()

    @property
    def prefix(self) -> str:
        return self.prompt + self.prefill

    @property
    def is_empty(self) -> bool:
        return not (self.ids or self.prefill)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatState:
    """The state of a session's chat. It is immutable, so that forks can share it."""

    template: str
    """The template's digest."""
    options: Options
    messages: tuple[Message, ...] = ()
    """The history without media. Replies are dummy messages: a template may raise on their text."""
    replies: tuple[tuple[int, Reply], ...] = ()
    """Each finished reply, with the index of its dummy message."""
    reply: Reply | None = None
    """The assistant's turn that is still open, if the context ends in one."""
    withheld: str = ""
    """Text left out of the context because it ends the rendering only while no message follows."""
    last_id: int | None = None
    first: bool = True
    """Whether the chat starts the context."""

    @property
    def tools(self) -> list[dict[str, object]] | None:
        return self.options.tools

    def with_reply_ids(self, ids: Sequence[int]) -> "ChatState":
        """The state with these ids added to the assistant's open turn.

        They are sampled ids, or those of a chunk that is not a chat.
        """
        if not ids:
            return self
        prompt, prefill, earlier = self.reply or Reply()
        reply = Reply(prompt, prefill, (*earlier, *ids))
        return dataclasses.replace(self, reply=reply, last_id=ids[-1])

    def to_json(self) -> dict[str, object]:
        """The state as JSON values. Raises `InputError` if the chat has a value of another type."""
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
            "held": self.withheld,
            "last_id": self.last_id,
            "first": self.first,
        }
        try:
            return dict(json.loads(json.dumps(value)))
        except (TypeError, ValueError) as error:
            raise InputError(f"the chat cannot be saved as JSON: {error}") from error

    @classmethod
    def from_json(cls, value: object) -> Self:
        """The state that `to_json` saved. Raises `InputError` if it is damaged or too new."""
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
        history = tuple(_message(item, f"chat.messages[{i}]") for i, item in enumerate(messages))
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
            messages=history,
            replies=replies,
            reply=None if saved["reply"] is None else _reply(saved["reply"], "chat.reply"),
            withheld=check_text(saved["held"], "chat.held"),
            last_id=None if last_id is None else check_int(last_id, "chat.last_id", -1),
            first=check_bool(saved["first"], "chat.first"),
        )


def _dicts(value: object, path: str) -> list[dict[str, object]]:
    items = check_list(value, path, "dicts")
    return [dict(check_mapping(item, f"{path}[{i}]")) for i, item in enumerate(items)]


def _message(message: dict[str, object], path: str) -> Message:
    check_name(message.get("role"), f"{path}.role")
    if message.get("tool_calls") is not None:
        _dicts(message["tool_calls"], f"{path}.tool_calls")
    content = message.get("content")
    if content is not None and not isinstance(content, str):
        for i, part in enumerate(_dicts(content, f"{path}.content")):
            if check_name(part.get("type"), f"{path}.content[{i}].type") == "text":
                check_text(part.get("text"), f"{path}.content[{i}].text")
    return cast(Message, message)


def _reply(value: object, path: str) -> Reply:
    saved = check_mapping(value, path)
    return Reply(
        check_text(saved.get("prompt"), f"{path}.prompt"),
        check_text(saved.get("prefill"), f"{path}.prefill"),
        tuple(check_ids(saved.get("ids"), f"{path}.ids", low=-1)),
    )
