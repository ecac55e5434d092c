"""Finds stop strings in streamed text, in time that is linear in the text."""

from collections.abc import Sequence


class StopStrings:
    """Finds the first stop string, and holds back text that may be the start of one."""

    def __init__(self, stops: Sequence[str], *, keep_stop: bool) -> None:
        self.held = ""
        self._matchers = [_Matcher(stop) for stop in stops]
        self._first_characters = frozenset(stop[0] for stop in stops)
        self._keep_stop = keep_stop
        self._shown = 0  # This much of `held` was part of an earlier reply's text.

    def continue_after(self, text: str) -> None:
        """Let a stop string begin in text that the caller already has."""
        self.add(text, may_stop=False)
        self._shown = len(self.held)

    def ignores(self, new: str) -> bool:
        """Whether the text can neither start nor continue a stop string, as is usual."""
        return not self.held and self._first_characters.isdisjoint(new)

    def add(self, new: str, *, may_stop: bool) -> tuple[str, str | None]:
        """The text that is now safe to show, and the stop string if one has just been completed."""
        found, longest = [], 0
        for matcher in self._matchers:
            if matcher.matched or matcher.first in new:
                if (end := matcher.feed(new)) and may_stop:
                    found.append((end - len(matcher.stop), end, matcher.stop))
                longest = max(longest, matcher.matched)
        text = self.held + new
        if not found:
            return self._release(text, len(text) - longest), None
        start, end, stop = min(found)
        shown = self._release(text, len(self.held) + (end if self._keep_stop else start))
        self.held = ""
        return shown, stop

    def flush(self) -> str:
        """The held-back text, once the reply has ended."""
        return self._release(self.held, len(self.held))

    def _release(self, text: str, count: int) -> str:
        start, self._shown = self._shown, max(0, self._shown - count)
        self.held = text[count:]
        return text[start:count]


class _Matcher:
    """Knuth-Morris-Pratt for one stop string. Its table grows only as far as a match gets."""

    def __init__(self, stop: str) -> None:
        self.stop, self.first = stop, stop[0]
        self.matched = 0
        """How many characters of the stop string the text ends with."""
        self._fallbacks = [0, 0]

    def feed(self, text: str) -> int:
        """Where in this text the first match ends, or 0 if none does."""
        first_end = 0
        for end, character in enumerate(text, 1):
            self.matched = self._advance(self.matched, character)
            if self.matched == len(self._fallbacks):
                last = self.stop[self.matched - 1]
                self._fallbacks.append(self._advance(self._fallbacks[-1], last))
            if self.matched == len(self.stop):
                first_end = first_end or end
                self.matched = self._fallbacks[self.matched]
        return first_end

    def _advance(self, matched: int, character: str) -> int:
        while matched and self.stop[matched] != character:
            matched = self._fallbacks[matched]
        return matched + (self.stop[matched] == character)
