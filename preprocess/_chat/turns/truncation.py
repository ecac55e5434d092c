"""Dropping the oldest turns of a chat that is too long.

A turn is a user message with the replies and tool results that follow it. System and developer
messages are never dropped, and neither is the last turn.
"""

from collections import Counter
from typing import cast

from promptwire.inputs._checks import CheckedChat
from promptwire.preprocess._chat.render import MODALITIES

_KEPT_ROLES = ("system", "developer")


def count_droppable_turns(chat: CheckedChat) -> int:
    """The number of turns before the last one."""
    return len(_later_turn_starts(chat))


def drop_oldest_turns(chat: CheckedChat, count: int) -> CheckedChat:
    """The chat without its `count` oldest turns and their media. `count` is at least 1."""
    start, messages = _later_turn_starts(chat)[count - 1], chat["messages"]
    kept = [message for message in messages[:start] if message["role"] in _KEPT_ROLES]
    shorter = {**chat, "messages": [*kept, *messages[start:]]}

    # An item of `multi_modal_data` is dropped with the part that refers to it.
    dropped: set[tuple[str, int]] = set()
    seen: Counter[str] = Counter()
    for message in messages[:start]:
        content = message.get("content")
        for part in content if isinstance(content, list) else ():
            if modality := MODALITIES.get(str(part["type"])):
                if message["role"] not in _KEPT_ROLES:
                    dropped.add((modality, seen[modality]))
                seen[modality] += 1
    for key in ("multi_modal_data", "multi_modal_uuids"):
        listed = cast(dict[str, list[object]], shorter.pop(key, {}))
        left = {
            modality: [item for i, item in enumerate(items) if (modality, i) not in dropped]
            for modality, items in listed.items()
        }
        if left := {modality: items for modality, items in left.items() if items}:
            shorter[key] = left
    return cast(CheckedChat, shorter)


def _later_turn_starts(chat: CheckedChat) -> list[int]:
    """The index of the first message of each turn but the first."""
    roles = [message["role"] for message in chat["messages"]]
    first = next((i for i, role in enumerate(roles) if role not in _KEPT_ROLES), 0)
    return [i for i, role in enumerate(roles) if role == "user" and i > first]
