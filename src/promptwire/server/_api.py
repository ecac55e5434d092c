"""`serve`: OpenAI's routes inside a program. FastAPI is imported only when it is called."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import AsyncExitStack, ExitStack, suppress
from typing import TYPE_CHECKING, Self

from promptwire.engine_bridge import AsyncBridge, Bridge
from promptwire.inputs import EngineError, InputError
from promptwire.inputs._system import needs_extra
from promptwire.inputs._values import check_int, check_name, checks_keywords, describe
from promptwire.server._limits import RequestLimits
from promptwire.server._recording import DEFAULT_RECORD_MEMORY, Recorder, Trajectory

if TYPE_CHECKING:
    from promptwire.server._http import Server


@checks_keywords
def serve(
    bridge: Bridge | AsyncBridge,
    *,
    record: bool | str | os.PathLike[str] = False,
    record_memory: int = DEFAULT_RECORD_MEMORY,
    host: str = "127.0.0.1",
    port: int = 0,
    api_key: str | None = None,
    limits: RequestLimits | None = None,
    adapters: Mapping[str, str] | None = None,
) -> Endpoint:
    """Serve OpenAI's routes for the length of a block, on the bridge's own event loop.

    Use `with` for a `Bridge`, and `async with` for an `AsyncBridge`. No signal handler is
    installed. Leaving the block aborts the requests that still run, and leaves the bridge open.

    Args:
        bridge: Runs the requests. The program may go on using it meanwhile.
        record: Whether to record the chats as trajectories. A path also appends each turn to that
            file, which `load_trajectories` reads.
        record_memory: The most bytes that the trajectories may hold. Beyond it, those that are
            longest idle are dropped from memory.
        host: The address to listen on.
        port: The port. 0 picks a free one.
        api_key: If given, clients must send it.
        limits: The limits on requests.
        adapters: Maps each name that a request may give as its `model` to a LoRA adapter.

    Returns:
        The endpoint, which listens once the block is entered.

    Raises:
        InputError: An argument is wrong. On entering: the port is busy, or the file cannot be used.
        UnsupportedError: The `serve` extra is not installed. On entering: the model has an
            encoder, and so cannot be recorded.
    """
    if not isinstance(bridge, Bridge | AsyncBridge):
        raise InputError(f"bridge must be a Bridge or an AsyncBridge, not {describe(bridge)}")
    if not isinstance(record, bool | str | os.PathLike):
        raise InputError(f"record must be True, False or a file's path, not {describe(record)}")
    with needs_extra("serve", "promptwire.server.serve"):
        from promptwire.server._http import Server

    inner = bridge.async_bridge if isinstance(bridge, Bridge) else bridge
    path = None if isinstance(record, bool) else record
    recorder = None if record is False else Recorder(inner, path, record_memory)
    server = Server(inner, limits or RequestLimits(), api_key)
    add_openai_routes(server, adapters or {}, recorder)
    address = check_name(host, "host"), check_int(port, "port", 0, 65535)
    return Endpoint(server, address, recorder, bridge if isinstance(bridge, Bridge) else None)


def add_openai_routes(
    server: Server, adapters: Mapping[str, str], recorder: Recorder | None = None
) -> None:
    """Add OpenAI's routes to a server, which may have other protocols' routes too."""
    from promptwire.server._routes import Routes

    Routes(server, adapters, recorder)


@checks_keywords
class Endpoint:
    """What `serve` returns: a server that listens inside its block, and its trajectories."""

    def __init__(
        self,
        server: Server,
        address: tuple[str, int],
        recorder: Recorder | None,
        blocking: Bridge | None,
    ) -> None:
        self._server, self._address, self._recorder = server, address, recorder
        self._blocking = blocking
        self._url: str | None = None
        self._files, self._running = ExitStack(), AsyncExitStack()

    @property
    def url(self) -> str:
        """The base URL for an OpenAI client. It ends in `/v1`."""
        if self._url is None:
            raise InputError("the server has not started; use `with serve(bridge) as server`")
        return f"{self._url}/v1"

    @property
    def dropped_trajectories(self) -> int:
        """How many trajectories were dropped from memory to stay within `record_memory`."""
        return 0 if self._recorder is None else self._recorder.tree.dropped

    def trajectories(self, *, clear: bool = False) -> list[Trajectory]:
        """A trajectory for each answered turn that no other continues, in the order they began.

        It may be called from any thread, and also after the block.

        Args:
            clear: Whether to forget them, as between the steps of a training run. A conversation
                that goes on afterwards starts a new trajectory.

        Raises:
            InputError: The server does not record.
        """
        if self._recorder is None:
            raise InputError("this server records nothing; use serve(bridge, record=True)")
        return self._recorder.tree.trajectories(clear=clear)

    def __enter__(self) -> Self:
        if self._blocking is None:
            raise InputError("an AsyncBridge is served with `async with serve(bridge)`")
        self._blocking.run(self._start())
        return self

    def __exit__(self, *exception: object) -> None:
        assert self._blocking is not None
        # Closing the bridge ends its event loop, and so has ended the server.
        with self._files, suppress(EngineError):
            self._blocking.run(self._running.aclose())

    async def __aenter__(self) -> Self:
        if self._blocking is not None:
            raise InputError("a Bridge is served with `with serve(bridge)`, without `async`")
        await self._start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        with self._files:
            await self._running.aclose()

    async def _start(self) -> None:
        from promptwire.server._http import bound_socket, serving, url_of

        if self._url is not None:
            raise InputError("this server has already been started; call serve again")
        with ExitStack() as stack:
            listener = stack.enter_context(bound_socket(*self._address))
            if self._recorder is not None:
                stack.enter_context(self._recorder.opened())
            await self._running.enter_async_context(serving(self._server, listener))
            self._url, self._files = url_of(listener), stack.pop_all()
