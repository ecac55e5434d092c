"""The HTTP client for one server. It raises promptwire's errors, with secrets removed."""

import asyncio
import json
import re
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from urllib.parse import quote

import httpx

from promptwire.engine_bridge._engines.http.errors import (
    MalformedReplyError,
    MissingRouteError,
    RetryableError,
)
from promptwire.engine_bridge._engines.http.events import EventParser
from promptwire.engine_bridge._engines.http.exchange import Exchange
from promptwire.engine_bridge._engines.http.options import API_KEY_VARIABLE, ServerOptions
from promptwire.engine_bridge._engines.http.replies import Json, parse_object
from promptwire.inputs import EngineError, InputError, PromptwireError

MAX_REPLY_BYTES = 32 * 2**20
"""The size limit of a reply or an event, before the allowances below."""
_BYTES_PER_LOGPROB = 256
_BYTES_PER_STREAMED_TOKEN = 4096

_MAX_ERROR_BYTES = 2**20
_MAX_QUOTED_CHARS = 500
# Servers drop an idle connection after five seconds. Dropping it sooner avoids a race with that.
_KEEP_ALIVE_SECONDS = 2.0


class Client:
    """A connection pool for one server. Creating it may block.

    A request body is a JSON object, or the bytes of one that is already encoded.
    """

    def __init__(self, url: str, options: ServerOptions, tls: ssl.SSLContext) -> None:
        self.url = url
        self.events_read = 0
        self._options = options
        self._secrets = _secret_pattern(options)
        headers = httpx.Headers({"Content-Type": "application/json"})
        if options.api_key is not None:
            headers["Authorization"] = f"Bearer {options.api_key}"
        headers.update(options.headers)
        # A compressed reply could grow past any limit in one step.
        headers["Accept-Encoding"] = "identity"
        self._http = httpx.AsyncClient(
            headers=headers,
            verify=tls,
            timeout=httpx.Timeout(None, connect=options.connect_timeout),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=_KEEP_ALIVE_SECONDS),
        )

    async def query(self, path: str, body: Json | None = None) -> Json:
        """A `call` that runs no model, so `connect_timeout` limits its whole duration."""
        async with self._time_limit(path, self._options.connect_timeout, "connect_timeout"):
            return await self.call(path, body)

    async def command(self, path: str, body: Json | None = None) -> Json:
        """POST to a route that controls the server, with `admin_key` and within `timeout`.

        Returns the JSON reply, or an empty object if the route answers with something else.
        """
        return await self._as_admin(path, body or {})

    async def ask(self, path: str) -> Json:
        """A `command` that is a GET."""
        return await self._as_admin(path, None)

    async def call(self, path: str, body: Json | bytes | None, logprobs: int = 0) -> Json:
        """Send a GET, or a POST if there is a body, and return the JSON reply.

        `logprobs` is how many the request asks for. Each raises the size limit.
        """
        limit = MAX_REPLY_BYTES + _BYTES_PER_LOGPROB * logprobs
        async with self._response(path, body) as response:
            data = await _read(response, limit)
        if data is None:
            raise MalformedReplyError(f"it is larger than {limit:,} bytes")
        return self._checked(parse_object(data), path)

    async def stream(
        self, path: str, body: Json | bytes, tokens: int, logprobs: int = 0
    ) -> AsyncGenerator[Json, None]:
        """Yield the reply's events. Closing the generator aborts the request on the server.

        `tokens` and `logprobs` are how many the request asks for in all. They set the size limits.
        """
        event_limit = MAX_REPLY_BYTES + _BYTES_PER_LOGPROB * logprobs
        limit, size = 2 * event_limit + _BYTES_PER_STREAMED_TOKEN * tokens, 0
        parser = EventParser(event_limit)
        async with self._response(path, body) as response:
            if not response.headers.get("content-type", "").startswith("text/event-stream"):
                data = await _read(response, _MAX_ERROR_BYTES) or b""
                self._checked(parse_object(data), path)
                raise MalformedReplyError("it is not an event stream")
            async for chunk in response.chunks():
                if (size := size + len(chunk)) > limit:
                    raise MalformedReplyError(f"the stream is larger than {limit:,} bytes")
                for event in parser.feed(chunk):
                    self.events_read += 1
                    if event != b"[DONE]":
                        yield self._checked(parse_object(event), path)

    async def aclose(self) -> None:
        await self._http.aclose()

    def sanitize(self, text: str) -> str:
        """Make text from a server safe for an error: one short printable line without secrets."""
        if self._secrets is not None:
            text = self._secrets.sub("[hidden]", text)
        line = " ".join(text.split())
        shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line[:_MAX_QUOTED_CHARS])
        return shown + ("..." if len(line) > _MAX_QUOTED_CHARS else "")

    async def _as_admin(self, path: str, body: Json | None) -> Json:
        async with (
            self._time_limit(path, self._options.timeout, "timeout"),
            self._response(path, body, self._options.admin_key) as response,
        ):
            data = await _read(response, MAX_REPLY_BYTES) or b""
        with suppress(MalformedReplyError):
            return self._checked(parse_object(data), path)
        return {}

    @asynccontextmanager
    async def _time_limit(self, path: str, seconds: float, option: str) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            message = f"{self.url} did not answer {path} in {seconds:g} s ({option})"
            raise RetryableError(message) from None

    @asynccontextmanager
    async def _response(
        self, path: str, body: Json | bytes | None, key: str | None = None
    ) -> AsyncIterator[Exchange]:
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        method = "GET" if body is None else "POST"
        headers = {} if key is None else {"Authorization": f"Bearer {key}"}
        try:
            url = self.url + path
            request = self._http.build_request(method, url, content=content, headers=headers)
            async with Exchange(self._http, request) as response:
                if response.status != 200:
                    raise await self._status_error(response, path)
                yield response
            return
        except (httpx.HTTPError, httpx.InvalidURL, ssl.SSLError) as error:
            cause = self.sanitize(f"{type(error).__name__}: {error}".removesuffix(": "))
        # httpx's error holds the request and its headers, so it must not be chained.
        raise RetryableError(f"the connection to {self.url} failed ({cause})") from None

    async def _status_error(self, response: Exchange, path: str) -> PromptwireError:
        data = await _read(response, _MAX_ERROR_BYTES) or b""
        try:
            reason = _reason(parse_object(data))
        except MalformedReplyError:
            reason = data.decode(errors="replace")
        wait = _retry_after(response.headers.get("retry-after", ""))
        return self._error(response.status, reason, path, wait)

    def _checked(self, reply: Json, path: str) -> Json:
        """Return the reply, unless it is an error that was sent with HTTP status 200."""
        error = reply if reply.get("object") == "error" else reply.get("error")
        if error is None:
            return reply
        code = error.get("code") if isinstance(error, dict) else None
        status = code if isinstance(code, int) and 400 <= code < 600 else 500
        raise self._error(status, _reason(reply), path)

    def _error(self, status: int, reason: str, path: str, wait: float = 0.0) -> PromptwireError:
        message = f"{self.url} answered {path} with error {status}"
        if quoted := self.sanitize(reason):
            message += f": {quoted}"
        if status in (400, 413, 422):
            return InputError(message)
        if status in (401, 403):
            advice = f"check api_key and admin_key in engine_options, or {API_KEY_VARIABLE}"
            return EngineError(f"{message}; {advice}")
        if status in (404, 405):
            return MissingRouteError(message)
        if status == 429:
            return RetryableError(message, "busy", wait)
        if status == 408 or status >= 500:
            return RetryableError(message, "down" if status in (502, 504) else "failed", wait)
        if 300 <= status < 400:
            return EngineError(f"{message}; redirects are not followed, so give the final URL")
        return EngineError(message)


async def _read(response: Exchange, limit: int) -> bytes | None:
    """The body, or `None` if it is over the limit."""
    if int(response.headers.get("content-length", 0)) > limit:
        return None
    data = bytearray()
    async for chunk in response.chunks():
        if len(data) + len(chunk) > limit:
            return None
        data += chunk
    return bytes(data)


def _reason(reply: Json) -> str:
    error = reply.get("error", reply)
    if isinstance(error, dict):
        error = error.get("message") or error.get("detail")
    return error if isinstance(error, str) else ""


def _retry_after(header: str) -> float:
    if header.isdecimal():
        return float(header)
    try:
        return (parsedate_to_datetime(header) - datetime.now(UTC)).total_seconds()
    except (ValueError, TypeError, OverflowError):
        return 0.0


def _secret_pattern(options: ServerOptions) -> re.Pattern[str] | None:
    """A pattern for each secret, also as a server might echo it: escaped or without "Bearer"."""
    values = [options.api_key or "", options.admin_key or "", *options.headers.values()]
    secrets = {part for value in values for part in (value, value.rpartition(" ")[2]) if part}
    forms = {
        form
        for secret in secrets
        for form in (secret, json.dumps(secret)[1:-1], repr(secret)[1:-1], quote(secret, safe=""))
    }
    longest_first = sorted(forms, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first))) if forms else None
