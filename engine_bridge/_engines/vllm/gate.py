"""Keeps requests with an adapter and requests without one out of each other's batches.

vLLM's CPU kernels index the adapters with -1 for "none", which gives such a request the last one.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Gate:
    """Lets any number of one kind in at once. The kinds take turns, in the order of arrival."""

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
