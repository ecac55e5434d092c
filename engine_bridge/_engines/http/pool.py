"""Which servers are up, and which one a request goes to."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Sequence

from promptwire.engine_bridge._engines.http.client import Client
from promptwire.engine_bridge._engines.http.connect import Server
from promptwire.engine_bridge._engines.http.faults import ServerFault
from promptwire.engine_bridge._protocol import Capabilities
from promptwire.inputs import EngineError

logger = logging.getLogger("promptwire")

RECHECK_SECONDS = 5.0


@dataclasses.dataclass(eq=False)
class Member:
    """One URL. It has a `server` only while it is up, and is checked anew before it has one again,
    since what comes back at an address may be another model."""

    client: Client
    server: Server | None = None
    load: int = 0
    last_turn: int = 0
    error: EngineError | None = None
    failed_at: float = 0.0
    check: asyncio.Task[None] | None = None


class Pool:
    def __init__(
        self, clients: Sequence[Client], connect: Callable[[Client], Awaitable[Server]]
    ) -> None:
        self._members = [Member(client) for client in clients]
        self._connect = connect
        self._declared: Capabilities | None = None
        self._homes: dict[str, Member] = {}
        self._turn = 0

    async def open(self) -> tuple[Capabilities, int]:
        """Check every URL. Gives what those that are up can all do, and how much at once."""
        await asyncio.wait([self._checking(member) for member in self._members])
        errors = [member.error for member in self._members if member.error is not None]
        for error in errors:
            if not isinstance(error, ServerFault):
                raise error
        servers = [member.server for member in self._members if member.server is not None]
        if not servers:
            raise self._none_is_up()
        self._declared = shared_capabilities([server.capabilities for server in servers])
        for error in errors:
            logger.warning("going on without a server for now: %s", error)
        return self._declared, sum(server.concurrency for server in servers)

    async def choose(
        self, session_id: str | None, avoid: Collection[Member]
    ) -> tuple[Member, Server]:
        """The session's own server, or else the least loaded. One in `avoid` only if no other."""
        for member in self._members:
            if member.server is None and time.monotonic() > member.failed_at + RECHECK_SECONDS:
                self._checking(member)
        if not self._up():
            checks = {self._checking(member) for member in self._members}
            while checks and not self._up():
                _, checks = await asyncio.wait(checks, return_when=asyncio.FIRST_COMPLETED)
        if not (up := self._up()):
            raise self._none_is_up()
        home = None if session_id is None else self._homes.get(session_id)
        member = min(up, key=lambda one: (one in avoid, one is not home, one.load, one.last_turn))
        self._turn += 1
        member.last_turn = self._turn
        if session_id is not None:
            self._homes[session_id] = member
        return member, up[member]

    def has_other(self, tried: Collection[Member]) -> bool:
        return any(member not in tried for member in self._up())

    def mark_down(self, member: Member, server: Server, fault: ServerFault) -> None:
        # A request may outlive the connection that it began under.
        if member.server is server:
            member.server, member.error, member.failed_at = None, fault, time.monotonic()
            if self._up():
                logger.warning("going on without a server for now: %s", fault)

    def release(self, session_id: str) -> None:
        self._homes.pop(session_id, None)

    async def aclose(self) -> None:
        checks = [member.check for member in self._members if member.check is not None]
        for check in checks:
            check.cancel()
        await asyncio.gather(*checks, return_exceptions=True)
        for member in self._members:
            await member.client.aclose()

    def _up(self) -> dict[Member, Server]:
        return {member: member.server for member in self._members if member.server is not None}

    def _checking(self, member: Member) -> asyncio.Task[None]:
        if member.check is None or member.check.done():
            member.check = asyncio.create_task(self._check(member))
        return member.check

    async def _check(self, member: Member) -> None:
        try:
            server = await self._connect(member.client)
            declared = self._declared
            if declared and shared_capabilities([declared, server.capabilities]) != declared:
                raise EngineError(
                    f"{member.client.url} can do less than the servers that the bridge was opened "
                    "with; start it with their options, or open a new bridge"
                )
            member.server, member.error = server, None
        except EngineError as error:
            if self._up() and self._declared and str(error) != str(member.error):
                logger.warning("going on without a server for now: %s", error)
            member.server, member.error, member.failed_at = None, error, time.monotonic()

    def _none_is_up(self) -> EngineError:
        errors = [member.error for member in self._members]
        message = "; ".join(map(str, errors))
        if len(errors) > 1:
            message = f"none of the {len(errors)} servers is up: {message}"
        waits = [error.retry_after for error in errors if isinstance(error, ServerFault)]
        return ServerFault(message, "gone", min(waits)) if waits else EngineError(message)


def shared_capabilities(each: Sequence[Capabilities]) -> Capabilities:
    """What all of them can do, since any request may go to any of them."""
    first, *others = each
    for other in others:
        if other.name != first.name:
            raise EngineError(f"the URLs must be of one kind, not {first.name} and {other.name}")
        first = dataclasses.replace(
            first,
            features=first.features & other.features,
            parameters=first.parameters & other.parameters,
            max_model_len=_lower(first.max_model_len, other.max_model_len),
            max_logprobs=_lower(first.max_logprobs, other.max_logprobs),
        )
    return first


def _lower(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)
