"""The ASGI app, and the state that all of its routes share."""

import asyncio
import hmac
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from promptwire.engine_bridge import AsyncBridge
from promptwire.inputs._json import parse
from promptwire.inputs._system.concurrency import off_loop
from promptwire.inputs._values import check_mapping, check_name
from promptwire.server._http.health import Health
from promptwire.server._http.metrics import Metrics
from promptwire.server._http.responses import HttpError, json_response
from promptwire.server._limits import RequestLimits
from promptwire.server._openai import error_body

_SMALL_BODY_BYTES = 2**16
# asyncio has four threads more than there are cores, up to 32.
_LARGE_BODIES_AT_ONCE = min(16, os.cpu_count() or 1)


class Server:
    """A bridge behind a FastAPI app, with one API key, one set of limits, health and metrics.

    It has only `/health` and `/metrics`. A protocol adds its routes to `app`, and may add to
    `startup_checks`. A route that generates calls `read_body`, works inside `slot`, and reports
    to `metrics`, `health` and `record_failure`.
    """

    def __init__(self, bridge: AsyncBridge, limits: RequestLimits, api_key: str | None) -> None:
        self.bridge = bridge
        self.limits = limits
        self.health = Health(bridge)
        self.metrics = Metrics()
        self.startup_checks: list[Callable[[], Awaitable[None]]] = []
        self._api_key = None if api_key is None else check_name(api_key, "the API key").encode()
        self._running = 0
        self._large_bodies = asyncio.Semaphore(_LARGE_BODIES_AT_ONCE)
        self.metrics.running.set_function(lambda: self._running)
        self.app = FastAPI(
            lifespan=self.lifespan, openapi_url=None, exception_handlers={HTTPException: _no_route}
        )
        self.app.add_api_route("/health", self.health.response)
        self.app.add_api_route("/metrics", self.metrics.response)

    @asynccontextmanager
    async def lifespan(self, app: FastAPI | None = None) -> AsyncIterator[None]:
        """Start the bridge and run the startup checks. Close the bridge on exit."""
        async with self.bridge:
            await self.start()
            yield

    async def start(self) -> None:
        """Start the bridge, unless that is done, and run the startup checks."""
        await self.bridge.start()
        for check in self.startup_checks:
            await check()

    def check_key(self, request: Request) -> None:
        if self._api_key is not None:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            # Starlette reads a header's bytes as Latin-1.
            matches = hmac.compare_digest(key.strip().encode("latin-1"), self._api_key)
            if not (matches and scheme.lower() == "bearer"):
                message = "Send the API key as Authorization: Bearer KEY"
                raise HttpError(401, "unauthorized", message)

    async def read_body(self, request: Request) -> Mapping[str, object]:
        """Check a request's API key, and read the JSON object in its body."""
        self.check_key(request)
        body = await _read_bytes(request, self.limits.payload_limit)
        request.state.is_large = len(body) > _SMALL_BODY_BYTES
        if not request.state.is_large:
            return parse_body(body)
        async with self.preparing(request):
            return await off_loop(parse_body, body)

    def preparing(self, request: Request) -> AbstractAsyncContextManager[None]:
        """The block in which to check and tokenize a body that `read_body` has read.

        Few large bodies are in it at once, so that they leave the other requests their threads.
        """
        return self._large_bodies if request.state.is_large else nullcontext()

    @contextmanager
    def slot(self) -> Iterator[None]:
        """Count a request as running, or refuse it if `max_concurrent_requests` already are."""
        if self._running >= self.limits.max_concurrent_requests:
            raise HttpError(429, "overloaded", "Model is overloaded")
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1

    def record_failure(self, error: Exception) -> HttpError:
        """Count a failed generation request, and return the error to send."""
        failure = HttpError.from_exception(error)
        self.metrics.failures.labels(failure.kind).inc()
        if failure.kind == "generation":
            self.health.saw_failure()
        return failure


def parse_body(body: bytes) -> Mapping[str, object]:
    return check_mapping(parse(body, "the body"), "the body")


async def _read_bytes(request: Request, limit: int) -> bytes:
    """Read a body, and stop as soon as it is known to be over the limit."""
    too_large = HttpError(413, "validation", f"the body is over {limit} bytes")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and (len(declared) > 20 or int(declared) > limit):
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)


async def _no_route(request: Request, error: HTTPException) -> Response:
    if "/v1/" in request.url.path:
        body = error_body(error.status_code, error.detail)
        return json_response(body, error.status_code, error.headers)
    return HttpError(error.status_code, "route", error.detail).response(error.headers)
