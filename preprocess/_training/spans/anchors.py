"""Finds the text of each message that is not the assistant's, by rendering it between marks."""

import dataclasses
import re
import secrets
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from promptwire.inputs import InputError
from promptwire.preprocess._chat.render import MODALITIES, Chunk, Message

Span: TypeAlias = tuple[int, int, int]
"""A start, a stop, and the index of a message. There are too many for a named tuple's cost."""
_Marked: TypeAlias = tuple[int, str, str]
"""A marked text: the index of its message, and what it has before and after the marks."""

# Digits pass through escaping and changes of case. The only 8 is the first one, so that digits
# beside a mark cannot be read as a part of it. The guard's masks start with a 9.
_MARK = "8" + "".join(secrets.choice("01234567") for _ in range(15))
_NUMBER_DIGITS = 7
_CLOSE = _MARK + "0" * _NUMBER_DIGITS
# Templates look for tags and switches, such as /no_think, at the edges of a message.
_LEADING_SWITCHES = re.compile(r"\s*(?:(?:<[^<>\s]+>|/\w+)\s*)*")
_TRAILING_SWITCHES_REVERSED = re.compile(r"\s*(?:(?:>[^<>\s]+<|\w+/)\s*)*")


class Anchors(NamedTuple):
    """Where the messages that are not the assistant's are in a chat's text."""

    proved: list[Span]
    """The marked texts and the media placeholders, in the order of the text."""
    printed: list[Span]
    """The same, each with the text that its marks left out, if the template printed that."""
    unmarked: set[int]
    """The messages that had nothing to mark. Any other without a span was not printed."""


class _Marker:
    """Puts numbered marks around the texts of messages.

    A `cautious` marker keeps switches outside the marks, and keeps equal messages equal.
    """

    def __init__(self, *, cautious: bool, marks_blanks: bool) -> None:
        self._cautious, self._marks_blanks = cautious, marks_blanks
        self._numbers: dict[str, int] = {}
        self.texts: list[list[_Marked]] = [[]]
        """The texts that have each number. Number 0 closes a text."""

    def message(self, message: Message, index: int) -> Message:
        content = message.get("content")
        if isinstance(content, str):
            return {**message, "content": self._text(content, index)}
        if not content:
            return message
        parts = [
            {**part, "text": self._text(str(part["text"]), index)} if "text" in part else part
            for part in content
        ]
        return {**message, "content": parts}

    def _text(self, text: str, index: int) -> str:
        number = len(self.texts)
        # Whitespace stays outside, so that the template can still trim it.
        start, stop = len(text) - len(text.lstrip()), len(text.rstrip())
        if self._cautious:
            start = _match_length(_LEADING_SWITCHES, text)
            stop = len(text) - _match_length(_TRAILING_SWITCHES_REVERSED, text[::-1])
        if start >= stop:
            if not self._marks_blanks:
                return text
            start = stop = 0
        if self._cautious:
            number = self._numbers.setdefault(text, number)
        if number == len(self.texts):
            self.texts.append([])
        before, after = text[:start], text[stop:]
        self.texts[number].append((index, before, after))
        return (
            f"{before}{_MARK}{str(number).zfill(_NUMBER_DIGITS)}{text[start:stop]}{_CLOSE}{after}"
        )


def find_anchors(chunk: Chunk, text: str, media: Sequence[Span]) -> Anchors:
    """The anchors in a chat's masked text, given the spans of its media placeholders.

    They hold only if the marked rendering, without its marks, is that very text.
    """
    messages = chunk.messages
    others = [i for i, message in enumerate(messages) if message["role"] != "assistant"]
    for cautious, marks_blanks in ((False, True), (True, True), (True, False)):
        marker, marked = _Marker(cautious=cautious, marks_blanks=marks_blanks), list(messages)
        for i in others:
            marked[i] = marker.message(messages[i], i)
        # A template may raise on marked content, and not on the real one.
        with suppress(InputError):
            rendered = _render(chunk, marked)
            if (found := _read_marks(rendered, text, marker.texts)) is not None:
                own = [span for span in media if messages[span[2]]["role"] != "assistant"]
                unmarked = set(others).difference(
                    [index for texts in marker.texts for index, _, _ in texts],
                    [index for _, _, index in own],
                )
                return Anchors(sorted(found[0] + own), found[1] + own, unmarked)
    raise unproved(chunk.path, "what it writes depends on the exact content of the messages")


def media_spans(chunk: Chunk, text: str, placeholders: Collection[str]) -> list[Span]:
    """The span of each media placeholder, with the message that has its part."""
    if "multi_modal_data" not in chunk.prompt_keys:
        return []
    owners = [
        i
        for i, message in enumerate(chunk.messages)
        if isinstance(content := message.get("content"), list)
        for part in content
        if part["type"] in MODALITIES
    ]
    found = [m for m in chunk.template.controls.pattern.finditer(text) if m[0] in placeholders]
    if len(found) != len(owners):
        # The caller spelt placeholders in text, so they are within that text's span.
        return []
    return [(match.start(), match.end(), i) for match, i in zip(found, owners, strict=True)]


def unproved(path: str, reason: str) -> InputError:
    return InputError(
        f"{path}: cannot prove which tokens are the assistant's with this chat template, since "
        f"{reason}; change the chat, or pass another chat_template="
    )


def _render(chunk: Chunk, messages: list[Message]) -> str:
    """The masked text of other messages. `Chunk.render` would repeat its checks and warnings."""
    if chunk.continue_final:
        return dataclasses.replace(chunk, messages=messages).render()
    if chunk.trusted:
        return chunk.template.jinja.render(messages, chunk.options)
    return chunk.template.render_guarded(messages, chunk.options, False, str)


def _read_marks(
    rendered: str, text: str, texts: list[list[_Marked]]
) -> tuple[list[Span], list[Span]] | None:
    """`Anchors.proved` and `Anchors.printed`, or `None` if the marks changed the text."""
    first, *pieces = rendered.split(_MARK)
    if len(pieces) % 2 or first + "".join([piece[_NUMBER_DIGITS:] for piece in pieces]) != text:
        return None
    proved, printed, position = [], [], len(first)
    seen = [0] * len(texts)
    for inside, following in zip(pieces[::2], pieces[1::2], strict=True):
        number = int(inside[:_NUMBER_DIGITS])
        if not number or int(following[:_NUMBER_DIGITS]):
            return None
        index, before, after = texts[number][seen[number] % len(texts[number])]
        seen[number] += 1
        start, stop = position, position + len(inside) - _NUMBER_DIGITS
        position = stop + len(following) - _NUMBER_DIGITS
        proved.append((start, stop, index))
        if before and text.endswith(before, 0, start):
            start -= len(before)
        if after and text.startswith(after, stop):
            stop += len(after)
        printed.append((start, stop, index))
    # Equal texts can be told apart only if each of them is printed once.
    counts = zip(seen, map(len, texts), strict=True)
    return (proved, printed) if all(n < 2 or found in (0, n) for found, n in counts) else None


def _match_length(pattern: re.Pattern[str], text: str) -> int:
    match = pattern.match(text)
    return match.end() if match else 0
