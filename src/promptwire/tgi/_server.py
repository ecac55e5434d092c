"""Runs the routes on uvicorn, until a signal says to drain and stop."""

import asyncio
import signal
import socket
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from promptwire.inputs import InputError

_BACKLOG = 2048
_LAST_WORD_SECONDS = 2


@contextmanager
def bound_socket(host: str, port: int) -> Iterator[socket.socket]:
    """Take the address before the model loads. It refuses connections until `serve`."""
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


async def serve(
    app: FastAPI,
    listener: socket.socket,
    *,
    drain_seconds: int,
    on_ready: Callable[[], None],
    fail_requests: Callable[[], Awaitable[None]],
) -> None:
    """Serve until SIGTERM or SIGINT, and then give the requests that have begun time to finish."""
    config = uvicorn.Config(
        app, lifespan="off", log_level="warning", access_log=False, backlog=_BACKLOG
    )
    server = _Server(config, drain_seconds, fail_requests)
    with server.listening_for_signals():
        listener.listen(_BACKLOG)
        on_ready()
        await server.serve([listener])


class _Server(uvicorn.Server):
    def __init__(
        self,
        config: uvicorn.Config,
        drain_seconds: int,
        fail_requests: Callable[[], Awaitable[None]],
    ) -> None:
        super().__init__(config)
        self._drain_seconds = drain_seconds
        self._fail_requests = fail_requests

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn's own time limit cancels what is left, which tells its clients nothing.
        draining = asyncio.create_task(super().shutdown(sockets))
        deadline = time.monotonic() + self._drain_seconds
        while not (draining.done() or self.force_exit) and time.monotonic() < deadline:
            await asyncio.wait([draining], timeout=0.1)
        await self._fail_requests()
        await asyncio.wait([draining], timeout=_LAST_WORD_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.gather(draining, *self.server_state.tasks)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn's own raises the signal again, which would end the process before the engine.
        yield

    @contextmanager
    def listening_for_signals(self) -> Iterator[None]:
        signals = (signal.SIGINT, signal.SIGTERM)
        before = {number: signal.signal(number, self.handle_exit) for number in signals}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
