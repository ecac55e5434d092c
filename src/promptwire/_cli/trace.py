"""A run's timeline, in the trace format that Perfetto and Chrome open."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import click


class Trace:
    """Steps that follow one another: each lasts from the end of the one before."""

    def __init__(self) -> None:
        self.events: list[dict[str, object]] = []
        self._start = self._last = time.perf_counter()

    def step_done(self, name: str, **facts: object) -> None:
        now = time.perf_counter()
        span = {"ts": (self._last - self._start) * 1e6, "dur": (now - self._last) * 1e6}
        self.events.append(
            {"name": name, "ph": "X", "pid": os.getpid(), "tid": 0, **span, "args": facts}
        )
        self._last = now


@contextmanager
def tracing(*, save: bool) -> Iterator[Trace]:
    """With `save`, the trace goes to a new file in this folder, also if the run is cut short."""
    trace = Trace()
    if not save:
        yield trace
        return
    with open(f"trace-{time.time_ns() // 1000}.json", "x", encoding="utf-8") as file:
        try:
            yield trace
        finally:
            json.dump({"traceEvents": trace.events}, file)
    click.echo(f"note: the trace is in {file.name}", err=True)
