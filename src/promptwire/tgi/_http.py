"""TGI's side of HTTP: bodies, errors, event streams and clients that hang up."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from contextlib import aclosing
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from promptwire.inputs import EngineError, InputError, UnsupportedError
from promptwire.inputs._json import dump

_T = TypeVar("_T")
_logger = logging.getLogger("promptwire.tgi")


class Refusal(Exception):
    """An error as TGI reports it."""

    def __init__(self, status: int, kind: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.kind = kind
        self.body = {"error": message, "error_type": kind}

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        return json_response(self.body, self.status, headers)


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ClientDisconnect):
        # Nobody reads this one; the status is the one that proxies log for a hang-up.
        return Refusal(499, "cancelled", "The client hung up")
    if isinstance(error, InputError | UnsupportedError):
        return Refusal(422, "validation", f"Input validation error: {error}")
    if isinstance(error, EngineError):
        return Refusal(424, "generation", f"Request failed during generation: {error}")
    _logger.error("a request failed", exc_info=error)
    return Refusal(500, "incomplete_generation", "Incomplete generation")


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(dump(value), status, headers, media_type="application/json")


async def read_bytes(request: Request, limit: int) -> bytes:
    """The body, which is refused as soon as it is known to be too large."""
    too_large = Refusal(
        413, "validation", f"Input validation error: the body is over {limit} bytes"
    )
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and (len(declared) > 20 or int(declared) > limit):
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)


async def unless_hung_up(receive: Receive, work: Coroutine[Any, Any, _T]) -> _T:
    """Await `work`, or cancel it and raise `ClientDisconnect` if the client leaves first."""

    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(hang_up())
    try:
        await asyncio.wait((working, watching), return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        watching.cancel()
        await asyncio.gather(working, watching, return_exceptions=True)
    if working.cancelled():
        raise ClientDisconnect
    return working.result()


class EventStream(Response):
    """Server-sent events, where an error is an event too.

    Starlette's own stream may notice a hang-up only at its next write, which a request that is
    still in a queue would not reach.
    """

    def __init__(
        self, events: AsyncGenerator[Any, None], on_error: Callable[[Exception], Refusal]
    ) -> None:
        super().__init__()
        self._events = events
        self._on_error = on_error
        self.raw_headers = [
            (b"content-type", b"text/event-stream"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(value: object) -> None:
            body = f"data: {dump(value)}\n\n".encode()
            try:
                await send({"type": "http.response.body", "body": body, "more_body": True})
            except OSError:
                raise ClientDisconnect from None

        async def write_all() -> None:
            async with aclosing(self._events) as events:
                async for event in events:
                    await write(event)

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        try:
            await unless_hung_up(receive, write_all())
        except Exception as error:
            refusal = self._on_error(error)
            if isinstance(error, ClientDisconnect):
                return
            await write(refusal.body)
        await send({"type": "http.response.body", "body": b""})
