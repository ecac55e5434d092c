"""A position in text that is still arriving.

Whatever reads from a cursor is a generator, which yields when it needs more text. So one piece of
code parses both a whole reply and a stream, and it never starts over when more text arrives.
"""

import re
from collections.abc import Callable, Generator, Iterable
from functools import cached_property
from typing import NamedTuple, TypeAlias, TypeVar

import regex

_T = TypeVar("_T")
Reading: TypeAlias = Generator[None, None, _T]
_SPACES = re.compile(r"\s*")


class Mismatch(Exception):
    """The text does not follow the format."""


class Marker:
    """A regex for a piece of a format's own text, such as the tag that opens a call.

    A group named `ahead` must match, but is not consumed.

    Args:
        pattern: The regex.
        start: A simpler regex that matches wherever `pattern` does, to search with.
        can_grow: Whether more text could change a match that reaches the end of the text so far.
    """

    def __init__(self, pattern: str, start: str | None = None, *, can_grow: bool = True) -> None:
        self.pattern = pattern
        self.start = start or pattern
        self.can_grow = can_grow

    @classmethod
    def of_texts(cls, texts: Iterable[str]) -> "Marker":
        """A marker for any of these texts."""
        ordered = sorted(set(filter(None, texts)), key=lambda text: (-len(text), text))
        can_grow = any(a != b and a.startswith(b) for a in ordered for b in ordered)
        start = "|".join({re.escape(text[0]) for text in ordered})
        return cls("|".join(map(re.escape, ordered)) or "(?!)", start, can_grow=can_grow)

    @cached_property
    def compiled(self) -> regex.Pattern:
        # Unlike `re`, `regex` can tell that the end of a text is the beginning of a match.
        return regex.compile(self.pattern, regex.DOTALL)


class Markers:
    """Markers to search for together. Of two that match at one position, the first counts."""

    def __init__(self, *markers: Marker | None) -> None:
        self.markers = [marker for marker in markers if marker]
        starts = dict.fromkeys(f"(?:{marker.start})" for marker in self.markers)
        self.start = regex.compile("|".join(starts) or "(?!)", regex.DOTALL)


class Found(NamedTuple):
    """A marker's match at the cursor."""

    marker: Marker
    length: int
    groups: dict[str, str]


class Cursor:
    """Reads text as it arrives. `controls` matches the text of each control token.

    A marker matches only if every control token in it was sampled as that token. One that was
    spelled in ordinary ids is text.
    """

    def __init__(self, controls: re.Pattern[str]) -> None:
        self.controls = controls
        self.has_ended = False
        """Whether all of the text has arrived."""
        self._text = ""
        self._position = 0
        self._dropped = 0  # The length of the text before `_text`.
        self._token_offsets: set[int] = set()
        self._mark: int | None = None
        self._kept: list[str] = []  # The dropped text since the mark.

    @property
    def offset(self) -> int:
        """The length of the text that has been consumed."""
        return self._dropped + self._position

    @property
    def length(self) -> int:
        """The length of the text that has arrived."""
        return self._dropped + len(self._text)

    def feed(self, text: str, token_starts: Iterable[int] = ()) -> None:
        """Add text, in which a control token starts at each of these indexes."""
        for start in token_starts:
            self._token_offsets.add(self.length + start)
        if self._mark is not None:
            self._kept.append(self._text[max(self._mark - self._dropped, 0) : self._position])
        self._dropped += self._position
        self._text, self._position = self._text[self._position :] + text, 0

    def mark(self) -> None:
        """Remember this position, for `rewind`."""
        self._mark, self._kept = self.offset, []

    def rewind(self) -> None:
        """Go back to the mark, and forget it."""
        assert self._mark is not None
        kept = "".join(self._kept)
        self._text, self._dropped = kept + self._text, self._dropped - len(kept)
        self._position = self._mark - self._dropped
        self.forget_mark()

    def forget_mark(self) -> None:
        self._mark, self._kept = None, []

    def take(self, length: int) -> str:
        """Consume this many characters, or as many as have arrived."""
        text = self._text[self._position : self._position + length]
        self._position += len(text)
        return text

    def has_more(self) -> Reading[bool]:
        """Whether any text follows."""
        while self._position == len(self._text) and not self.has_ended:
            yield
        return self._position < len(self._text)

    def take_all(self, characters: re.Pattern[str] = _SPACES) -> Reading[str]:
        """Consume a run of these characters, which are whitespace by default."""
        taken = []
        while (yield from self.has_more()):
            run = characters.match(self._text, self._position)
            taken.append(self.take(len(run[0]) if run else 0))
            if self._position < len(self._text):
                break
        return "".join(taken)

    def peek(self, *markers: Marker | None) -> Reading[Found | None]:
        """The first of the markers that matches here. Nothing is consumed."""
        for marker in filter(None, markers):
            while True:
                is_open = not self.has_ended
                match = marker.compiled.match(self._text, self._position, partial=is_open)
                at_end = match is not None and match.end() == len(self._text)
                if not (is_open and match and at_end and (match.partial or marker.can_grow)):
                    break
                yield
            if match and self._has_sampled_tokens(match.end()):
                groups = {key: text for key, text in match.groupdict().items() if text is not None}
                end = match.start("ahead") if "ahead" in groups else match.end()
                return Found(marker, end - self._position, groups)
        return None

    def accept(self, *markers: Marker | None) -> Reading[Found | None]:
        """Consume any whitespace, and then the first of the markers that matches."""
        yield from self.take_all()
        if found := (yield from self.peek(*markers)):
            self.take(found.length)
        return found

    def expect(self, *markers: Marker | None) -> Reading[Found]:
        """Like `accept`, but raises `Mismatch` if no marker matches."""
        if found := (yield from self.accept(*markers)):
            return found
        raise Mismatch

    def until(self, stops: Markers, write: Callable[[str], object]) -> Reading[Found | None]:
        """Consume and write the text before the next marker. `None` means that the text ended."""
        while True:
            start = stops.start.search(self._text, self._position, partial=not self.has_ended)
            if text := self.take((start.start() if start else len(self._text)) - self._position):
                write(text)
            if self._position == len(self._text) and not self.has_ended:
                yield
            elif found := (yield from self.peek(*stops.markers)):
                return found
            elif text := self.take(1):
                write(text)
            else:
                return None

    def _has_sampled_tokens(self, end: int) -> bool:
        spelled = self.controls.finditer(self._text, self._position, end)
        return all(self._dropped + token.start() in self._token_offsets for token in spelled)
