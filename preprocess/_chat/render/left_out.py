"""Warns of the caller's text that a template leaves out of a rendering.

Usually each text is found in the rendering, in order, which takes one pass. If one is not, the
template may only have escaped or moved it. The chat is then rendered again with a tag in each text.
"""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import cast

from promptwire.preprocess._chat.render.messages import SENTINEL, Message

_TAG = SENTINEL[4:14]
_MARKUP = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]")
_WORDS = re.compile(r"\w(?:.*\w)?", re.S)
_SHORTEST_TELLING = 4
"""A shorter text is likely to be in any rendering by chance."""


def warn_of_left_out(
    messages: Sequence[Message], text: str, render: Callable[[list[Message]], str | None]
) -> None:
    """Give one warning for each kind of text in `messages` that their rendering `text` lacks.

    `render` renders other messages in their place, and gives `None` if the template raises.
    """
    if _has_all_in_order(messages, text):
        return
    places: list[tuple[str, int]] = []

    def tagged(index: int, message: Message) -> Message:
        def add_tags(kind: str, text: str) -> str:
            places.append((kind, index))
            return _with_tags(text, f"{_TAG}{len(places) - 1}")

        return _edit_texts(message, add_tags)

    if (rendered := render([tagged(*entry) for entry in enumerate(messages)])) is None:
        return
    shown = set(re.findall(rf"{_TAG}(\d+[xy])", rendered.lower()))
    first: dict[str, int] = {}
    for number, (kind, index) in enumerate(places):
        if not {f"{number}x", f"{number}y"} <= shown:
            first.setdefault(kind, index)
    for kind, index in first.items():
        warnings.warn(
            f"the chat template leaves out {kind}, in whole or in part, first at messages[{index}]",
            stacklevel=1,
        )


def _has_all_in_order(messages: Sequence[Message], rendering: str) -> bool:
    if (texts := _telling_texts(messages)) is None:
        return False
    position, find, has_at = 0, rendering.find, rendering.startswith
    for text in map(str.strip, texts):
        # Setting up a search takes longer for a longer text, so its start is searched for first.
        position = find(text[:8], position)
        if position < 0 or not (has_at(text, position) or (position := find(text, position)) >= 0):
            return False
        position += len(text)
    return True


def _telling_texts(messages: Sequence[Message]) -> list[str] | None:
    """The texts of the messages, or `None` if finding them in a rendering proves too little."""
    texts: list[str] = []

    def collect(_: str, text: str) -> str:
        texts.append(text)
        return text

    for message in messages:
        content = message.get("content")
        # Templates seldom drop a plain question or answer, so a short one is taken on trust.
        if len(message) == 2 and type(content) is str and message["role"] in ("user", "assistant"):
            texts.append(content)
            continue
        count = len(texts)
        _edit_texts(message, collect)
        if any(len(text.strip()) < _SHORTEST_TELLING for text in texts[count:]):
            return None
    return texts


def _with_tags(text: str, tag: str) -> str:
    """The text with a tag before its first word and one after its last.

    Markup such as `<think>` stays where it is, since a template may look for it at either end.
    """
    words = _WORDS.search(_MARKUP.sub(lambda found: " " * len(found[0]), text))
    start, end = words.span() if words else (len(text), len(text))
    return f"{text[:start]}{tag}x{text[start:end]}{tag}y{text[end:]}"


def _edit_texts(message: Message, edit: Callable[[str, str], str]) -> Message:
    """The message with `edit(kind, text)` in place of each text, in the usual order of printing."""

    def edited(kind: str, value: object) -> object:
        return edit(kind, value) if isinstance(value, str) and value.strip() else value

    def with_edited(kind: str, fields: dict[str, object], key: str) -> dict[str, object]:
        return fields | {key: edited(kind, fields[key])} if key in fields else fields

    def edited_call(call: dict[str, object]) -> dict[str, object]:
        if isinstance(function := call.get("function"), dict):
            return call | {"function": with_edited("tool_calls", function, "name")}
        return with_edited("tool_calls", call, "name")

    fields, role = dict(message), message["role"]
    # The name in a tool's result repeats that of its call.
    if role not in ("tool", "function", "ipython"):
        fields = with_edited("the name of a message's author", fields, "name")
    if reasoning := message.get("reasoning_content"):
        # The adapter has put the same text wherever the template may read it.
        given, reasoning = reasoning, cast(str, edited("reasoning", reasoning))
        copies = [key for key, value in fields.items() if value == given and key != "content"]
        for key in {"thinking", "reasoning"}.difference(copies):
            fields = with_edited("reasoning", fields, key)
        fields |= dict.fromkeys(copies, reasoning)
    if isinstance(content := message.get("content"), list):
        fields["content"] = [
            part | {"thinking": reasoning}
            if part["type"] == "thinking"
            else with_edited(f"{role} messages", part, "text")
            for part in content
        ]
    else:
        fields = with_edited(f"{role} messages", fields, "content")
    if calls := message.get("tool_calls"):
        fields["tool_calls"] = list(map(edited_call, calls))
    return cast(Message, fields)
