"""Cuts the assistant's replies out of the text between the other messages."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate

from promptwire.inputs import InputError
from promptwire.preprocess._chat.render import Chunk, text_of
from promptwire.preprocess._training.spans.anchors import Span, unproved
from promptwire.preprocess._training.spans.frames import Frames, Opening

_SYSTEM_ROLES = ("system", "developer")
# The line breaks of an empty reasoning block are one token, which the generation prompt begins.
_EMPTY_REASONING = re.compile(r"(?<=>\n)\n+(?=</)")


def find_replies(chunk: Chunk, text: str, anchors: list[Span], unmarked: set[int]) -> list[Span]:
    """The span of each assistant's message in a chat's masked text, from header to end token."""
    roles = [message["role"] for message in chunk.messages]
    replies = [i for i, role in enumerate(roles) if role == "assistant"]
    earlier = [0, *accumulate([role == "assistant" for role in roles])]
    cutter, spans = _Cutter(chunk, text), []
    for start, stop, before, after, following in _gaps(roles, anchors, len(text)):
        first, last = earlier[before + 1], earlier[after]
        if last < first:
            raise unproved(f"{chunk.path}[{after}]", "it prints this message out of order")
        role, late = roles[before] if before >= 0 else "user", None
        if role == "tool" and first and (first < last or following != "tool"):
            late = cutter.late_content(start, stop, replies[first - 1])
            spans += [late] if late else []
        if first == last:
            continue
        indexes = replies[first:last]
        if unmarked and (empty := unmarked.intersection(range(indexes[0], after))):
            raise unproved(f"{chunk.path}[{min(empty)}]", "this message has no text to find")
        start = late[1] if late else cutter.after_header(start, stop, role, indexes[0])
        spans += cutter.cut(start, cutter.end(start, stop, following, indexes[-1]), role, indexes)
    return spans


def _gaps(
    roles: Sequence[str], anchors: list[Span], length: int
) -> Iterator[tuple[int, int, int, int, str | None]]:
    """The text after each anchor: its start and stop, the messages on its sides, and the next role.

    Many templates move system messages. One that is out of order ends a gap, but starts none.
    """
    upcoming, nexts = len(roles), []
    for _, _, index in reversed(anchors):
        nexts.append(upcoming)
        if roles[index] not in _SYSTEM_ROLES:
            upcoming = index
    start, before = 0, -1
    end: tuple[int, str | None] | None = None
    for (first, last, index), upcoming in zip(anchors, reversed(nexts), strict=True):
        end = end or (first, roles[index])
        if roles[index] not in _SYSTEM_ROLES or _is_in_place(roles, before, index, upcoming):
            yield start, end[0], before, index, end[1]
            start, before, end = last, index, None
    end = end or (length, None)
    yield start, end[0], before, len(roles), end[1]


def _is_in_place(roles: Sequence[str], before: int, index: int, upcoming: int) -> bool:
    """Whether a system message lies between its own neighbours, and was not moved to the top."""
    return before <= index < upcoming and (before >= 0 or "assistant" not in roles[:index])


class _Cutter:
    """Removes the template's own text from both sides of the replies in a gap.

    `role` is that of the message before the gap, and `following` that of the one after it.
    """

    def __init__(self, chunk: Chunk, text: str) -> None:
        self._chunk, self._text = chunk, text
        self._frames = frames = Frames(chunk)
        self._end_pattern = frames.end_pattern
        self._opening, self._endings = cache(frames.opening), cache(frames.endings)

    def after_header(self, start: int, stop: int, role: str, index: int) -> int:
        for cue in self._opening(role).cues:
            if (found := self._text.find(cue, start, stop)) >= 0:
                if found > start and self._is_printed_before(index, start, found, stop):
                    break
                return found + len(cue)
        raise self._unproved(index, "it does not start this reply as its generation prompt does")

    def end(self, start: int, stop: int, following: str | None, index: int) -> int:
        text, endings = self._text, self._endings(following)
        if following is None and self._chunk.continue_final:
            return stop
        for ending, length in endings:
            if text.endswith(ending, start, stop):
                cut = stop - len(ending)
                # The token that opens the results ends only a call that has no end of its own.
                has_ended = following == "tool" and self._frames.last_end(text, start, cut) == cut
                return cut if has_ended else cut + length
        # The next header may hold a name or the tools, which the made-up chats cannot know.
        if (end := self._frames.last_end(text, start, stop)) is not None:
            return end
        for ending, length in endings:
            for known in (ending.rstrip(), ending[:length]):
                if known.strip() and (found := text.rfind(known, start, stop)) >= 0:
                    return found + length
        raise self._unproved(index, "it writes nothing that shows where this reply ends")

    def cut(self, start: int, stop: int, role: str, indexes: list[int]) -> list[Span]:
        """The spans of consecutive replies, from after the first's header to the last's end."""
        opening, spans = self._opening(role), []
        if role == "tool" and self._frames.delays_content():
            # Such a template may go on in the same turn, or open a new one.
            header = self._opening("user").header
            start += len(header) if self._text.startswith(header, start, stop) else 0
        if len(indexes) > 1:
            separators = self._separators(start, stop, indexes)
            for index, (end, next_start) in zip(indexes, separators, strict=False):
                spans.append((self._after_prefill(opening, start, end), end, index))
                start, opening = next_start, self._opening("user")
        spans.append((self._after_prefill(opening, start, stop), stop, indexes[-1]))
        return spans

    def late_content(self, start: int, stop: int, index: int) -> Span | None:
        """The content of a message with calls, if the template prints it after their results."""
        message, text = self._chunk.messages[index], self._text
        content = text_of(message).strip()
        if not (content and message.get("tool_calls") and self._frames.delays_content()):
            return None
        for token in self._chunk.template.controls.pattern.finditer(text, start, stop):
            if text.startswith(content, token.end(), stop):
                end = self._end_pattern.match(text, token.end() + len(content), stop)
                return token.end(), end.end() if end else token.end() + len(content), index
        raise self._unproved(index, "it moves and changes the content of this reply")

    def _is_printed_before(self, index: int, start: int, header: int, stop: int) -> bool:
        """Whether a reply's content, or a call's name, comes only before the supposed header."""
        message = self._chunk.messages[index]
        functions = [call.get("function") for call in message.get("tool_calls") or ()]
        names = [str(function.get("name")) for function in functions if isinstance(function, dict)]
        before, after = self._text[start:header], self._text[header:stop]
        return any(own in before and own not in after for own in [text_of(message).strip(), *names])

    def _after_prefill(self, opening: Opening, start: int, stop: int) -> int:
        """Skip what the generation prompt would have written, or ruled out, after the header."""
        text = self._text
        if text.startswith(opening.prefill, start, stop):
            start += len(opening.prefill)
            empty = _EMPTY_REASONING.match(text, start, stop)
            return empty.end() if empty else start
        if opening.emptied and text.startswith(opening.emptied, start, stop):
            return start + len(opening.emptied)
        found = text.find(opening.closed, start, stop) if opening.closed else -1
        return start if found < 0 else found + len(opening.closed)

    def _separators(self, start: int, stop: int, indexes: list[int]) -> list[tuple[int, int]]:
        """Where each of several replies ends, and where the next starts after its header."""
        end, header = self._end_pattern.pattern, re.escape(self._opening("user").header)
        for separator in (rf"({end})\s*?{header}", f"(){header}", f"({end})"):
            matches = re.compile(separator).finditer(self._text, start, stop)
            found = [(match.end(1), match.end()) for match in matches if match.end() < stop]
            if len(found) == len(indexes) - 1:
                return found
            if found:
                break
        raise self._unproved(indexes[1], "it does not part this reply from the one before")

    def _unproved(self, index: int, reason: str) -> InputError:
        return unproved(f"{self._chunk.path}[{index}]", reason)
