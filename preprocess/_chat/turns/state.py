"""What a session remembers of its chat besides the ids, and the JSON form of that."""

import dataclasses
import json
from collections.abc import Sequence
from datetime import datetime
from typing import Self

from promptwire.inputs import InputError
from promptwire.inputs._values import (
    check_bool,
    check_int,
    check_keys,
    check_mapping,
    check_name,
    check_text,
)
from promptwire.preprocess._chat.render import Message, Options
from promptwire.preprocess._chat.turns.entry import Entry, Reply
from promptwire.preprocess._chat.turns.state_json import (
    entry_to_json,
    read_dicts,
    read_entries,
    read_history_v1,
    read_options,
    read_reply,
)
from promptwire.preprocess._chat.turns.window import Window

_WHOLE_HISTORY = Window()
_VERSION = 2
_SHARED_KEYS = ("version", "template", "now", "reply", "held", "last_id", "first")
_KEYS = {
    1: (*_SHARED_KEYS, "tools", "variables", "messages", "replies"),
    2: (*_SHARED_KEYS, "options", "history", "preamble"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatState:
    """The state of a session's chat. It is immutable, so that forks can share it."""

    template: str
    """The template's digest."""
    all_options: tuple[Options, ...]
    """The options of the first turn, and then each change of them."""
    history: tuple[Entry, ...] = ()
    reply: Reply | None = None
    """The assistant's turn that is still open, if the context ends in one."""
    preamble: tuple[Entry, ...] = ()
    """System messages that outlasted all turns. They are rendered with the first chunk, since
    many templates cannot render them alone."""
    withheld: str = ""
    """Text left out of the context because it ends the rendering only while no message follows."""
    last_id: int | None = None
    first: bool = True
    """Whether the chat starts the context."""
    window: Window = dataclasses.field(default=_WHOLE_HISTORY, compare=False)
    """What continuations are rendered with. It only saves time, so it is not saved."""

    @property
    def options(self) -> Options:
        return self.all_options[-1]

    @property
    def tools(self) -> list[dict[str, object]] | None:
        return self.options.tools

    @property
    def messages(self) -> list[Message]:
        """The history as the template reads it."""
        return [entry.message for entry in self.history]

    @property
    def replies(self) -> list[tuple[int, Reply]]:
        """Each finished reply, with its index in the history."""
        return [(i, entry.reply) for i, entry in enumerate(self.history) if entry.reply]

    @property
    def has_begun(self) -> bool:
        """Whether any of the chat has been rendered."""
        return bool(self.history) or self.reply is not None

    @property
    def entries(self) -> list[Entry]:
        """The whole conversation, with an entry for the open reply."""
        if not self.has_begun:
            return list(self.preamble)
        if self.reply is None:
            return list(self.history)
        index = len(self.all_options) - 1
        return [*self.history, Entry({"role": "assistant"}, reply=self.reply, options=index)]

    def first_entries(self, count: int) -> "ChatState":
        """The state with only the first entries of its history, and no open reply."""
        window = self.window if count == len(self.history) else _WHOLE_HISTORY
        return dataclasses.replace(
            self, history=self.history[:count], reply=None, withheld="", window=window
        )

    def with_reply_ids(self, ids: Sequence[int]) -> "ChatState":
        """The state with these ids added to the assistant's open turn.

        They are sampled ids, or those of a chunk that is not a chat.
        """
        if not ids:
            return self
        reply = self.reply or Reply()
        reply = reply._replace(ids=(*reply.ids, *ids))
        return dataclasses.replace(self, reply=reply, last_id=ids[-1])

    def to_json(self) -> dict[str, object]:
        """The state as JSON values. Raises `InputError` if the chat has a value of another type."""
        now = self.options.now
        value = {
            "version": _VERSION,
            "template": self.template,
            "now": now and now.isoformat(),
            "options": [{"tools": o.tools, "variables": o.variables} for o in self.all_options],
            "history": [entry_to_json(entry) for entry in self.history],
            "preamble": [entry_to_json(entry) for entry in self.preamble],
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
        """A saved state of any version. Raises `InputError` if it is damaged or too new."""
        saved = check_mapping(value, "chat")
        if (version := check_int(saved.get("version"), "chat.version")) not in _KEYS:
            raise InputError(
                f"chat.version is {version}, but this promptwire reads up to {_VERSION}"
            )
        check_keys(saved, _KEYS[version], "chat")
        if missing := set(_KEYS[version]).difference(saved):
            raise InputError(f"chat.{min(missing)} is missing")
        stamp = check_name(saved["now"], "chat.now")
        try:
            now = datetime.fromisoformat(stamp)
        except ValueError:
            raise InputError("chat.now is not a date and time") from None

        if version == 1:
            options, history, preamble = (
                [read_options(saved, "chat", now)],
                read_history_v1(saved),
                [],
            )
        else:
            listed = read_dicts(saved["options"], "chat.options")
            options = [
                read_options(item, f"chat.options[{i}]", now) for i, item in enumerate(listed)
            ]
            if not options:
                raise InputError("chat.options is empty")
            history = read_entries(saved["history"], "chat.history", len(options))
            preamble = read_entries(saved["preamble"], "chat.preamble", len(options))
        last_id = saved["last_id"]
        return cls(
            template=check_name(saved["template"], "chat.template"),
            all_options=tuple(options),
            history=tuple(history),
            preamble=tuple(preamble),
            reply=read_reply(saved["reply"], "chat.reply"),
            withheld=check_text(saved["held"], "chat.held"),
            last_id=None if last_id is None else check_int(last_id, "chat.last_id", -1),
            first=check_bool(saved["first"], "chat.first"),
        )
