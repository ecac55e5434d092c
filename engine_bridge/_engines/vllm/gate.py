"""Keeps requests with an adapter and requests without one in separate batches.

vLLM's CPU kernels use the index -1 for "no adapter", so in a mixed batch such a request would get
the last adapter.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Gate:
    """A lock that any number of holders of one kind can share. Waiters are served in order."""

    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        self._empty = asyncio.Event()
        self._inside = 0
        self._kind: object = None

    @asynccontextmanager
    async def admit(self, kind: object) -> AsyncIterator[None]:
        async with self._queue:
            if self._inside and kind != self._kind:
                await self._empty.wait()
            self._kind = kind
            self._inside += 1
            self._empty.clear()
        try:
            yield
        finally:
            self._inside -= 1
            if not self._inside:
                self._empty.set()
