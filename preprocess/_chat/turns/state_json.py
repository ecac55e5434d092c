"""Reads and writes the parts of a chat's state in a saved session."""

from collections.abc import Mapping
from datetime import datetime
from typing import cast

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
from promptwire.preprocess._chat.turns.entry import Entry, Reply


def entry_to_json(entry: Entry) -> dict[str, object]:
    return {**entry._asdict(), "reply": entry.reply and entry.reply._asdict()}


def read_history_v1(saved: Mapping[str, object]) -> list[Entry]:
    """Version 1 has a list of messages, and a list of replies with the index of each."""
    messages = read_dicts(saved["messages"], "chat.messages")
    history = [Entry(_message(item, f"chat.messages[{i}]")) for i, item in enumerate(messages)]
    for i, reply in enumerate(read_dicts(saved["replies"], "chat.replies")):
        index = check_int(reply.get("index"), f"chat.replies[{i}].index", 0, len(history) - 1)
        history[index] = history[index]._replace(reply=read_reply(reply, f"chat.replies[{i}]"))
    return history


def read_entries(value: object, path: str, option_count: int) -> list[Entry]:
    entries = []
    for i, saved in enumerate(read_dicts(value, path)):
        where = f"{path}[{i}]"
        check_keys(saved, Entry._fields, where)
        entries.append(
            Entry(
                _message(saved.get("message"), f"{where}.message"),
                _optional_message(saved.get("given"), f"{where}.given"),
                read_reply(saved.get("reply"), f"{where}.reply"),
                check_bool(saved.get("trusted"), f"{where}.trusted"),
                check_int(saved.get("options"), f"{where}.options", 0, option_count - 1),
                _optional_message(saved.get("parsed"), f"{where}.parsed"),
            )
        )
    return entries


def read_options(saved: Mapping[str, object], path: str, now: datetime) -> Options:
    tools = None if saved.get("tools") is None else read_dicts(saved["tools"], f"{path}.tools")
    return Options(tools, dict(check_mapping(saved.get("variables"), f"{path}.variables")), now)


def _optional_message(value: object, path: str) -> Message | None:
    return None if value is None else _message(value, path)


def _message(value: object, path: str) -> Message:
    message = dict(check_mapping(value, path))
    check_name(message.get("role"), f"{path}.role")
    if message.get("tool_calls") is not None:
        read_dicts(message["tool_calls"], f"{path}.tool_calls")
    content = message.get("content")
    if content is not None and not isinstance(content, str):
        for i, part in enumerate(read_dicts(content, f"{path}.content")):
            if check_name(part.get("type"), f"{path}.content[{i}].type") == "text":
                check_text(part.get("text"), f"{path}.content[{i}].text")
            if "rows" in part:
                check_int(part["rows"], f"{path}.content[{i}].rows", 1)
    return cast(Message, message)


def read_reply(value: object, path: str) -> Reply | None:
    if value is None:
        return None
    saved = check_mapping(value, path)
    prefill = check_text(saved.get("prefill"), f"{path}.prefill")
    # In version 1, only `continue_final_message` gave a prefill.
    default = {"role": "assistant", "content": prefill} if prefill else None
    continued = saved.get("continued", default)
    return Reply(
        check_text(saved.get("prompt"), f"{path}.prompt"),
        prefill,
        tuple(check_ids(saved.get("ids"), f"{path}.ids", low=-1)),
        _optional_message(continued, f"{path}.continued"),
        saved.get("tool_choice"),
    )


def read_dicts(value: object, path: str) -> list[dict[str, object]]:
    items = check_list(value, path, "dicts")
    return [dict(check_mapping(item, f"{path}[{i}]")) for i, item in enumerate(items)]
