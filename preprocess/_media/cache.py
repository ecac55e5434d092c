"""A least-recently-used cache that is bounded in bytes."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


@dataclass(frozen=True, kw_only=True)
class MediaCacheStats:
    """The state of a preprocessor's cache of media items."""

    hits: int
    """Items of prompts that needed no processing."""
    misses: int
    items: int
    bytes: int
    max_bytes: int


class ByteCache(Generic[_Value]):
    """Thread-safe. Its values must never be changed."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: OrderedDict[str, tuple[_Value, int]] = OrderedDict()
        self._bytes = self._hits = self._misses = 0
        self._lock = threading.Lock()
        self._thread = threading.local()

    def get(self, key: str) -> _Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: str, value: _Value, size: int) -> None:
        """Keep a value, unless it is larger than the whole cache."""
        if size > self._max_bytes:
            return
        with self._lock:
            self._remove(key)
            self._entries[key] = value, size
            self._bytes += size
            while self._bytes > self._max_bytes:
                self._bytes -= self._entries.popitem(last=False)[1][1]

    @contextmanager
    def rollback_on_error(self) -> Iterator[None]:
        """If the block raises, remove the entries that this thread marked as tentative in it."""
        keys: list[str] = []
        outer, self._thread.keys = getattr(self._thread, "keys", None), keys
        try:
            yield
        except BaseException:
            with self._lock:
                for key in keys:
                    self._remove(key)
            raise
        finally:
            self._thread.keys = outer
        if outer is not None:
            outer += keys

    def mark_tentative(self, key: str) -> None:
        if (keys := getattr(self._thread, "keys", None)) is not None:
            keys.append(key)

    def count(self, *, hit: bool) -> None:
        with self._lock:
            self._hits += hit
            self._misses += not hit

    def stats(self) -> MediaCacheStats:
        with self._lock:
            return MediaCacheStats(
                hits=self._hits,
                misses=self._misses,
                items=len(self._entries),
                bytes=self._bytes,
                max_bytes=self._max_bytes,
            )

    def _remove(self, key: str) -> None:
        if key in self._entries:
            self._bytes -= self._entries.pop(key)[1]
