"""HTTP responses: errors, JSON and event streams, and noticing that a client has hung up."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping, Sequence
from contextlib import aclosing
from typing import TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from promptwire.inputs import EngineError, InputError, UnsupportedError
from promptwire.inputs._json import dump
from promptwire.inputs._system.concurrency import cancel_all

_T = TypeVar("_T")
_logger = logging.getLogger("promptwire.tgi")
_MESSAGE_PREFIXES = {
    "validation": "Input validation error: ",
    "generation": "Request failed during generation: ",
}


class HttpError(Exception):
    """A failed request: its HTTP status, the kind of failure, and a message.

    `body` has TGI's shape, which the server's own routes also use. A protocol with another shape
    builds it from `status`, `kind` and `str(error)`.
    """

    def __init__(self, status: int, kind: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.kind = kind
        self.body = {"error": _MESSAGE_PREFIXES.get(kind, "") + message, "error_type": kind}

    @staticmethod
    def from_exception(error: Exception) -> "HttpError":
        """Classify an exception. An unexpected one is logged, and the client gets no details."""
        if isinstance(error, HttpError):
            return error
        if isinstance(error, ClientDisconnect):
            # No client receives this. 499 is the status that proxies log for a hang-up.
            return HttpError(499, "cancelled", "The client hung up")
        if isinstance(error, InputError | UnsupportedError):
            return HttpError(422, "validation", str(error))
        if isinstance(error, EngineError):
            return HttpError(424, "generation", str(error))
        _logger.error("a request failed", exc_info=error)
        return HttpError(500, "incomplete_generation", "Incomplete generation")

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        return json_response(self.body, self.status, headers)


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(dump(value), status, headers, media_type="application/json")


async def unless_hung_up(receive: Receive, work: Coroutine[object, None, _T]) -> _T:
    """Await `work`, or cancel it and raise `ClientDisconnect` if the client leaves first."""

    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(hang_up())
    try:
        await asyncio.wait((working, watching), return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_all((working, watching))
    if working.cancelled():
        raise ClientDisconnect
    return working.result()


class EventStream(Response):
    """A response of server-sent JSON events. `error_event` turns a failure into the last one.

    Starlette's `StreamingResponse` may notice a hang-up only at its next write, so it would not
    abort a request that is still queued.

    `first` are events that were already taken from `events`, and `last` is the text of a closing
    event that is no JSON.
    """

    def __init__(
        self,
        events: AsyncGenerator[object, None],
        error_event: Callable[[Exception], object],
        *,
        first: Sequence[object] = (),
        last: str | None = None,
    ) -> None:
        super().__init__()
        self._events = events
        self._error_event = error_event
        self._first = first
        self._ending = b"" if last is None else f"data: {last}\n\n".encode()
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
                await send(
                    {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
                )
                for event in self._first:
                    await write(event)
                async for event in events:
                    await write(event)

        try:
            await unless_hung_up(receive, write_all())
        except Exception as error:
            event = self._error_event(error)
            if isinstance(error, ClientDisconnect):
                return
            await write(event)
        await send({"type": "http.response.body", "body": self._ending})
