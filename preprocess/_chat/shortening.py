"""A chat with ever fewer of its oldest turns."""

from collections import Counter
from collections.abc import Sequence
from typing import cast, overload

from promptwire.inputs import ChatPrompt
from promptwire.preprocess._chat.parts import MODALITIES

_KEPT_ROLES = ("system", "developer")


class Shortenings(Sequence[ChatPrompt]):
    """Entry `i` is the chat without its `i + 1` oldest turns, and the last has only the last turn.

    A turn is a user message with the replies and tool results that follow it. System messages stay.
    """

    def __init__(self, chat: ChatPrompt) -> None:
        self._chat = chat
        roles = [message["role"] for message in chat["messages"]]
        first = next((i for i, role in enumerate(roles) if role not in _KEPT_ROLES), 0)
        self._starts = [i for i, role in enumerate(roles) if role == "user" and i > first]

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, index: int) -> ChatPrompt: ...
    @overload
    def __getitem__(self, index: slice) -> list[ChatPrompt]: ...
    def __getitem__(self, index: int | slice) -> ChatPrompt | list[ChatPrompt]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        start = self._starts[index]
        messages = self._chat["messages"]
        kept = [message for message in messages[:start] if message["role"] in _KEPT_ROLES]
        shorter = {**self._chat, "messages": [*kept, *messages[start:]]}

        # Items that are listed beside the messages go with the parts that stand for them.
        dropped: set[tuple[str, int]] = set()
        seen: Counter[str] = Counter()
        for message in messages[:start]:
            content = message.get("content")
            for part in content if isinstance(content, list) else ():
                if modality := MODALITIES.get(part["type"]):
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
        return cast(ChatPrompt, shorter)
