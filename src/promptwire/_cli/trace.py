"""A run's timeline, in the trace format that Perfetto and Chrome open."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from promptwire._cli.streams import report


class Trace:
    """A record of consecutive steps. Each step starts when the previous one ended."""

    def __init__(self) -> None:
        self.events: list[dict[str, object]] = []
        self._start = self._last = time.perf_counter()

    def step_done(self, name: str, **details: object) -> None:
        now = time.perf_counter()
        span = {"ts": (self._last - self._start) * 1e6, "dur": (now - self._last) * 1e6}
        self.events.append(
            {"name": name, "ph": "X", "pid": os.getpid(), "tid": 0, **span, "args": details}
        )
        self._last = now


@contextmanager
def tracing(*, save: bool) -> Iterator[Trace]:
    """Yield a trace. With `save`, write it to a new file at the end, even after an error."""
    trace = Trace()
    if not save:
        yield trace
        return
    with open(f"trace-{time.time_ns() // 1000}.json", "x", encoding="utf-8") as file:
        try:
            yield trace
        finally:
            json.dump({"traceEvents": trace.events}, file)
    report(f"note: the trace is in {file.name}")
