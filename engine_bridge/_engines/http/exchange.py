"""One HTTP request and its response, in a form that asyncio can cancel at any moment.

httpx runs on anyio, which cancels its own waits with `Task.cancel`, for example while it connects.
asyncio merges two cancellations that meet, and anyio may then swallow ours as its own. httpcore
also shields its cleanup only from anyio's cancellation. So httpx runs in a task that asyncio never
cancels, and that is ended through an anyio cancel scope.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping
from typing import Self, cast

import anyio
import httpx
from httpcore import AsyncNetworkStream


class Exchange:
    """Entering sends the request and waits for the headers. Leaving ends it. Both raise httpx's
    errors, as does reading."""

    status: int
    headers: httpx.Headers

    def __init__(self, http: httpx.AsyncClient, request: httpx.Request) -> None:
        self._http, self._request = http, request
        self._scope = anyio.CancelScope()
        self._chunks: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._wants_more = asyncio.Event()
        self._unused_connection: AsyncNetworkStream | None = None

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(self._on_end)
        try:
            await self._next_chunk()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        if not self._task.done():
            self._scope.cancel()
            await asyncio.wait([self._task])

    async def chunks(self) -> AsyncIterator[bytes]:
        """The body. Nothing more is read from the network until the next chunk is asked for."""
        while True:
            self._wants_more.set()
            if (chunk := await self._next_chunk()) is None:
                return
            yield chunk

    async def _next_chunk(self) -> bytes | None:
        if (chunk := await self._chunks.get()) is None:
            self._task.result()
        return chunk

    async def _run(self) -> None:
        self._request.extensions["trace"] = self._trace
        response = None
        try:
            with self._scope:
                response = await self._http.send(self._request, stream=True)
                self.status, self.headers = response.status_code, response.headers
                await self._hand_over(b"")
                async for chunk in response.aiter_raw():
                    await self._hand_over(chunk)
        finally:
            if response is not None:
                await response.aclose()
            if self._unused_connection is not None:
                await self._unused_connection.aclose()

    async def _hand_over(self, chunk: bytes) -> None:
        self._wants_more.clear()
        self._chunks.put_nowait(chunk)
        await self._wants_more.wait()

    async def _trace(self, step: str, details: Mapping[str, object]) -> None:
        """httpcore leaves a new connection open if it is cancelled before it writes to it."""
        if step.endswith(("connect_tcp.complete", "start_tls.complete")):
            self._unused_connection = cast(AsyncNetworkStream, details["return_value"])
        elif step.endswith("send_request_headers.started"):
            self._unused_connection = None

    def _on_end(self, task: asyncio.Task[None]) -> None:
        self._chunks.put_nowait(None)
        if not task.cancelled():
            task.exception()  # Or asyncio would log the error if the caller has stopped reading.
