"""Keeps apart the requests that vLLM's LoRA kernels for CPUs cannot run in one batch."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from promptwire.engine_bridge._protocol import EngineRequest


def batch_kind(request: EngineRequest) -> object:
    """Requests may share a batch if this is equal."""
    if request.params.prompt_logprobs is not None:
        # The head looks up one adapter for each request, and not for each position. With two
        # requests that kills vLLM 0.32. A new object equals nothing.
        return object()
    # The index -1 stands for "no adapter", so in a mixed batch it would select the last one.
    return request.params.lora_adapter is None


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
