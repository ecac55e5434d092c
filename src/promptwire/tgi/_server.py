"""Runs the routes on uvicorn, until a signal says to drain and stop."""

import asyncio
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from promptwire.inputs._errors import InputError

_BACKLOG = 2048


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
    app: FastAPI, listener: socket.socket, drain_seconds: int, on_ready: Callable[[], None]
) -> None:
    """Serve until SIGTERM or SIGINT, and then finish the requests that have begun."""
    server = _Server(
        uvicorn.Config(
            app,
            lifespan="off",
            log_level="warning",
            access_log=False,
            backlog=_BACKLOG,
            timeout_graceful_shutdown=drain_seconds,
        )
    )
    with server.listening_for_signals():
        listener.listen(_BACKLOG)
        on_ready()
        await server.serve([listener])
    # uvicorn cancels what outlasts the drain, but does not wait for it.
    await asyncio.gather(*server.server_state.tasks, return_exceptions=True)


class _Server(uvicorn.Server):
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
