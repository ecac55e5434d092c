"""Finds stop strings in streamed text."""

from collections.abc import Sequence


class StopStrings:
    """Finds the first stop string, and holds back text that may yet become one."""

    def __init__(self, stops: Sequence[str], *, keep_stop: bool) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""

    def add(self, new: str, *, may_stop: bool) -> tuple[str, str | None]:
        """The text that is now safe to show, and the stop string if one has just been completed."""
        if not self._stops or not new:
            return new, None
        text = self._held + new
        if may_stop:
            found = [
                (start, len(stop), stop)
                for stop in self._stops
                if (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
            ]
            if found:
                start, length, stop = min(found)
                self._held = ""
                return text[: start + length if self._keep_stop else start], stop
        safe = min(_unfinished_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        """The held-back text, once the reply has ended."""
        held, self._held = self._held, ""
        return held


def _unfinished_start(text: str, stop: str) -> int:
    """Where the longest end of `text` begins that could grow into `stop`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
