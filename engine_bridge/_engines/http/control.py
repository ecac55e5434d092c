"""Changes to all the servers of a pool: new weights, sleep, and emptying the caches."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import cast

from promptwire.engine_bridge._engines.http.errors import MalformedReplyError, RetryableError
from promptwire.engine_bridge._engines.http.pause import Pause
from promptwire.engine_bridge._engines.http.pool import Member, Pool
from promptwire.engine_bridge._engines.http.servers import (
    CachingServer,
    Server,
    SleepingServer,
    WeightsServer,
)
from promptwire.engine_bridge._weights import Weights
from promptwire.inputs import EngineError, InputError, UnsupportedError

_QUIET_SECONDS = 0.1
_MAX_DRAIN_SECONDS = 10.0


class PoolControl:
    """Applies each change to every server that can be reached. One change runs at a time."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.pause = Pause()
        self._targets: dict[Member, Server] = {}
        """The servers that `check_weights` found ready for the update."""
        self._sleepers: dict[Member, Server] = {}

    async def wait_until_ready(self, member: Member, server: Server) -> None:
        """Wait for a running update, and check that the server has the latest weights.

        A server can restart between two requests without failing either, so each one asks.
        """
        while True:
            await self.pause.wait()
            if (label := self._pool.label) is None:
                return
            found = await cast(WeightsServer, server).weights_label()
            if not self.pause.is_on and label == self._pool.label:
                break
        if found != label:
            raise RetryableError(self._pool.stale_message(member))

    async def check_weights(self, weights: Weights) -> None:
        if weights.folder is None:
            raise UnsupportedError(
                "a server loads weights only from a folder that it can read; "
                "call save_pretrained, and pass that folder"
            )
        await asyncio.to_thread(_check_one_checkpoint, weights.folder)
        await asyncio.to_thread(self._pool.model.check_weights, weights)
        await _on_all(self._check_member(*pair) for pair in self._pool.up().items())
        self._targets = await self._pool.connect_all()

    async def load_weights(self, weights: Weights, version: str) -> None:
        """After a failure the servers stay paused, since their weights may be partly new."""
        pool, folder = self._pool, weights.folder
        assert folder is not None
        servers = [cast(WeightsServer, server) for server in self._targets.values()]
        was_asleep = bool(self._sleepers)
        # A caller may use a version twice, but a server that missed an update must be told apart.
        label = f"{version} ({secrets.token_hex(4)})"
        self.pause.begin()
        try:
            table = await asyncio.to_thread(pool.model.read_table, folder)
            await self.wake()
            await _on_all(server.pause() for server in servers)
            await _on_all(server.load_weights(folder, label) for server in servers)
            await _read_to_the_pause(list(self._targets))
            pool.model.table = table
            pool.set_weights(self._targets, version, label)
            await _on_all(server.resume() for server in servers)
            if was_asleep:
                await self.sleep()
        finally:
            self.pause.end()

    async def sleep(self) -> None:
        async def sleep(member: Member, server: Server) -> None:
            self._sleepers[member] = server  # First, because a sleep that fails may still pause it.
            await cast(SleepingServer, server).sleep()

        try:
            await self._on_reachable(await self._pool.connect_all(), sleep)
        except Exception:
            with suppress(EngineError):
                await self.wake()
            self._sleepers.clear()
            raise

    async def wake(self) -> None:
        await self._on_reachable(self._sleepers, lambda _, one: cast(SleepingServer, one).wake())
        self._sleepers.clear()

    async def reset_cache(self) -> None:
        if not self._sleepers:  # A sleeping server has no cache.
            servers = await self._pool.connect_all()
            await self._on_reachable(servers, lambda _, one: cast(CachingServer, one).reset_cache())

    async def _check_member(self, member: Member, server: Server) -> None:
        """Mark a server down if it has stopped, or has restarted and must be checked again."""
        try:
            label = await cast(WeightsServer, server).weights_label()
            if label is None and self._pool.label is not None:
                raise RetryableError(self._pool.stale_message(member))
        except RetryableError as error:
            self._pool.mark_down(member, server, error)

    async def _on_reachable(
        self, servers: Mapping[Member, Server], call: Callable[[Member, Server], Awaitable[None]]
    ) -> None:
        """Call each server. One that has stopped is marked down, unless it is the last."""

        async def attempt(member: Member, server: Server) -> None:
            try:
                await call(member, server)
            except RetryableError as error:
                if error.kind != "down" or not self._pool.has_other([member]):
                    raise
                self._pool.mark_down(member, server, error)

        await _on_all(attempt(*pair) for pair in servers.items())


def _check_one_checkpoint(folder: Path) -> None:
    """Only model.safetensors is checked if it exists, but a server reads the other files too."""
    files = {path.name for path in folder.glob("*.safetensors")}
    files |= {path.name for path in folder.glob("*.safetensors.index.json")}
    if "model.safetensors" in files and (others := sorted(files - {"model.safetensors"})):
        raise InputError(
            f"{folder} has {others[0]} beside model.safetensors, and a server may load either; "
            "save the model to an empty folder"
        )


async def _on_all(calls: Iterable[Awaitable[None]]) -> None:
    """Run every call to its end, since a server goes on with an abandoned one. Then raise."""
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(outcome, MalformedReplyError):
            raise EngineError(f"a server's reply is malformed: {outcome}") from None
        if isinstance(outcome, RetryableError):
            raise EngineError(str(outcome)) from None
        if outcome is not None:
            raise outcome


async def _read_to_the_pause(members: list[Member]) -> None:
    """Wait until the streams are quiet, so that ids of the old weights get the old version."""
    deadline = time.monotonic() + _MAX_DRAIN_SECONDS
    before = None
    while any(member.load for member in members) and time.monotonic() < deadline:
        if (events := sum(member.client.events_read for member in members)) == before:
            return
        before = events
        # In several steps, so that the readers get their turns even if the loop was held up.
        for _ in range(10):
            await asyncio.sleep(_QUIET_SECONDS / 10)
