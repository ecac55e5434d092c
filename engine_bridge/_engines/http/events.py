"""A parser of server-sent events. Unlike httpx's line reader, it limits how much it buffers."""

import codecs
import re
from collections.abc import Iterator

from promptwire.engine_bridge._engines.http.errors import MalformedReplyError

_LINE_END = re.compile(rb"\r\n?|\n")


class EventParser:
    """An incremental parser that yields the data of each complete event.

    Chunks may be split anywhere. `limit` is the largest event, in bytes.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._line = bytearray()
        self._data = bytearray()
        self._at_start = True
        self._after_carriage_return = False

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        if not chunk:
            return
        # A CRLF may be split between two chunks.
        start = 1 if self._after_carriage_return and chunk.startswith(b"\n") else 0
        self._after_carriage_return = chunk.endswith(b"\r")
        for end in _LINE_END.finditer(chunk, start):
            self._extend(chunk[start : end.start()])
            start = end.end()
            if (event := self._end_line()) is not None:
                yield event
        self._extend(chunk[start:])

    def _extend(self, piece: bytes) -> None:
        if len(self._data) + len(self._line) + len(piece) > self._limit:
            raise MalformedReplyError(f"an event is larger than {self._limit:,} bytes")
        self._line += piece

    def _end_line(self) -> bytes | None:
        line = bytes(self._line)
        self._line.clear()
        if self._at_start:
            line = line.removeprefix(codecs.BOM_UTF8)
            self._at_start = False
        if not line:
            event = bytes(self._data[:-1])
            self._data.clear()
            return event or None
        field, _, value = line.partition(b":")
        if field == b"data":
            self._data += value.removeprefix(b" ") + b"\n"
        return None
