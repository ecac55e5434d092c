"""A least-recently-used cache with a size limit in bytes."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


@dataclass(frozen=True, kw_only=True)
class MediaCacheStats:
    """A snapshot of a preprocessor's media cache.

    Attributes:
        hits: How many items of prompts were served from the cache.
        misses: How many items of prompts had to be processed.
        items: How many items the cache holds.
        bytes: The memory that those items take.
        max_bytes: The cache's size limit, which `media_cache_bytes` sets.
    """

    hits: int
    misses: int
    items: int
    bytes: int
    max_bytes: int


class ByteCache(Generic[_Value]):
    """A thread-safe LRU cache. Threads share its values, so they must never be changed."""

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

    def put(self, key: str, value: _Value, size: int, *, tentative: bool = False) -> None:
        """Store a value, unless it is larger than the whole cache.

        A tentative value is removed again if the enclosing `rollback_on_error` block raises.
        """
        if tentative and (keys := getattr(self._thread, "keys", None)) is not None:
            keys.append(key)
        if size > self._max_bytes:
            return
        with self._lock:
            self._remove(key)
            self._entries[key] = value, size
            self._bytes += size
            while self._bytes > self._max_bytes:
                self._remove(next(iter(self._entries)))

    @contextmanager
    def rollback_on_error(self) -> Iterator[None]:
        """If the block raises, remove the entries that this thread stored as tentative in it."""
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
