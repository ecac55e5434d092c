"""Binds the socket and runs uvicorn on it, with a graceful shutdown."""

import asyncio
import signal
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager

import uvicorn

from promptwire.inputs import InputError
from promptwire.server._http.app import Server

_BACKLOG = 2048
# How long the requests that shutdown fails get to send their error.
_ERROR_REPLY_SECONDS = 2


@contextmanager
def bound_socket(host: str, port: int) -> Iterator[socket.socket]:
    """Bind an address without listening, so that a busy port is reported before a model loads."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio turns Nagle's delay off only for a socket that names its protocol.
    with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((host, port))
        except (OSError, TypeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(f"cannot listen on {host}, port {port}: {reason}") from error
        yield listener


def url_of(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


@asynccontextmanager
async def serving(server: Server, listener: socket.socket) -> AsyncIterator[None]:
    """Serve during the block. Leaving it closes the connections, and leaves the bridge open."""
    await server.start()
    runner = _DrainingUvicorn(server, 0, fail_requests=None)
    listener.listen(_BACKLOG)
    running = asyncio.create_task(runner.serve([listener]))
    try:
        yield
    finally:
        runner.should_exit = True
        await running


async def serve_until_signal(
    server: Server, listener: socket.socket, drain_seconds: int, on_ready: Callable[[], None]
) -> None:
    """Start the bridge, serve until SIGTERM or SIGINT, drain the requests and close the bridge."""
    runner = _DrainingUvicorn(server, drain_seconds, fail_requests=server.bridge.aclose)
    async with server.lifespan():
        with ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, runner.handle_exit))
            listener.listen(_BACKLOG)
            on_ready()
            await runner.serve([listener])


class _DrainingUvicorn(uvicorn.Server):
    """A uvicorn server whose shutdown ends each request that outlasts the drain.

    `fail_requests` makes them send an error. Without it, their connections are only closed.
    """

    def __init__(
        self,
        server: Server,
        drain_seconds: int,
        *,
        fail_requests: Callable[[], Awaitable[None]] | None,
    ) -> None:
        # uvicorn's own logging setup would close the log handlers of the program around it.
        config = uvicorn.Config(
            server.app, lifespan="off", log_config=None, log_level="warning", backlog=_BACKLOG
        )
        super().__init__(config)
        self._fail_requests = fail_requests
        self._drain_seconds = drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn's own time limit cancels the remaining requests, so their clients get no error.
        draining = asyncio.create_task(super().shutdown(sockets))
        deadline = time.monotonic() + self._drain_seconds
        while not (draining.done() or self.force_exit) and time.monotonic() < deadline:
            await asyncio.wait([draining], timeout=0.1)
        if self._fail_requests is not None:
            await self._fail_requests()
        await asyncio.wait([draining], timeout=_ERROR_REPLY_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.gather(draining, *self.server_state.tasks)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn's version raises the signal again, which ends the process before the engine.
        yield
