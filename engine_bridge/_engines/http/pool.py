"""The pool of servers: which of them are up, and which one gets each request."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Collection, Mapping, Sequence
from typing import cast

import httpx

from promptwire.engine_bridge._engines.http.client import Client
from promptwire.engine_bridge._engines.http.errors import MalformedReplyError, RetryableError
from promptwire.engine_bridge._engines.http.local_model import LocalModel
from promptwire.engine_bridge._engines.http.options import ServerOptions
from promptwire.engine_bridge._engines.http.retries import wait_or_give_up
from promptwire.engine_bridge._engines.http.servers import Server, WeightsServer, connect
from promptwire.engine_bridge._protocol import Capabilities
from promptwire.inputs import EngineError

logger = logging.getLogger("promptwire")

RECHECK_SECONDS = 5.0


@dataclasses.dataclass(eq=False)
class Member:
    """The state of one URL in the pool.

    `server` is set only while the URL answers. It is checked again after every outage, because the
    server that comes back at an address may run another model.
    """

    client: Client
    server: Server | None = None
    is_stale: bool = False
    """It lacks the latest weights, so it gets no request until an update reaches it."""
    version: str | None = None
    """The version of the ids that its streams deliver."""
    load: int = 0
    last_chosen: int = 0
    error: EngineError | None = None
    failed_at: float = 0.0
    check: asyncio.Task[None] | None = None


class Pool:
    """The servers of one engine, with load balancing and session affinity. Creating it blocks."""

    def __init__(self, urls: Sequence[str], model: LocalModel, options: ServerOptions) -> None:
        try:
            tls = httpx.create_ssl_context()
        except OSError as error:
            raise EngineError(f"the TLS certificates cannot be loaded: {error}") from error
        self.model, self.options = model, options
        self._members = [Member(Client(url, options, tls)) for url in urls]
        self._declared: Capabilities | None = None
        self._by_session: dict[str, Member] = {}
        self._choices = 0
        self.version: str | None = None
        self.label: str | None = None
        """What the servers call the weights of `version`. Both are `None` before any update."""

    async def open(self) -> tuple[Capabilities, int]:
        """Check every URL, and return the common capabilities and total concurrency of those up."""
        retries = 0
        while True:
            await asyncio.wait([self._start_check(member) for member in self._members])
            errors = [member.error for member in self._members if member.error is not None]
            for error in errors:
                if not isinstance(error, RetryableError):
                    raise error
            if servers := self.up().values():
                break
            await wait_or_give_up(self.options, retries, self._none_is_up())
            retries += 1
        self._declared = _intersection([server.capabilities for server in servers])
        for error in errors:
            logger.warning("going on without a server for now: %s", error)
        return self._declared, sum(server.concurrency for server in servers)

    async def choose(
        self, session_id: str | None, avoid: Collection[Member]
    ) -> tuple[Member, Server]:
        """Choose the session's server, or else the least loaded. `avoid` is the last resort."""
        for member in self._not_up():
            if time.monotonic() > member.failed_at + RECHECK_SECONDS:
                self._start_check(member)
        if not self.up():
            checks = {self._start_check(member) for member in self._members}
            while checks and not self.up():
                _, checks = await asyncio.wait(checks, return_when=asyncio.FIRST_COMPLETED)
        if not (up := self.up()):
            raise self._none_is_up()
        preferred = None if session_id is None else self._by_session.get(session_id)
        member = min(up, key=lambda m: (m in avoid, m is not preferred, m.load, m.last_chosen))
        self._choices += 1
        member.last_chosen = self._choices
        if session_id is not None:
            self._by_session[session_id] = member
        return member, up[member]

    def has_other(self, tried: Collection[Member]) -> bool:
        return any(member not in tried for member in self.up())

    def mark_down(self, member: Member, server: Server, error: RetryableError) -> None:
        # The URL may have been checked again since the failed request began.
        if member.server is server:
            member.server, member.error, member.failed_at = None, error, time.monotonic()
            if self.up():
                logger.warning("going on without a server for now: %s", error)

    async def connect_all(self) -> dict[Member, Server]:
        """Check the URLs that are down, and return every server that answers, stale or not."""
        if checks := [self._start_check(member) for member in self._not_up()]:
            await asyncio.wait(checks)
        if servers := {m: m.server for m in self._members if m.server is not None}:
            return servers
        raise EngineError(str(self._none_is_up()))

    def set_weights(self, updated: Mapping[Member, Server], version: str, label: str) -> None:
        """Record an update. Every server that it did not reach is stale."""
        self.version, self.label = version, label
        for member in self._members:
            if member.check is not None:
                member.check.cancel()  # It may have seen the old weights, or the pause.
            member.is_stale = member not in updated
            if member in updated:
                member.server, member.version, member.error = updated[member], version, None

    def stale_message(self, member: Member) -> str:
        return (
            f"{member.client.url} does not have the weights of version {self.version!r}: it has "
            "restarted, missed the update or had another one; call update_weights again"
        )

    def release(self, session_id: str) -> None:
        self._by_session.pop(session_id, None)

    async def aclose(self) -> None:
        checks = [member.check for member in self._members if member.check is not None]
        for check in checks:
            check.cancel()
        await asyncio.gather(*checks, return_exceptions=True)
        await asyncio.gather(*(member.client.aclose() for member in self._members))

    def up(self) -> dict[Member, Server]:
        return {m: m.server for m in self._members if m.server is not None and not m.is_stale}

    def _not_up(self) -> list[Member]:
        return [member for member in self._members if member.server is None or member.is_stale]

    def _start_check(self, member: Member) -> asyncio.Task[None]:
        """Start a check of the URL, unless one is already running."""
        if member.check is None or member.check.done():
            member.check = asyncio.create_task(self._check(member))
        return member.check

    async def _check(self, member: Member) -> None:
        server = None
        try:
            server = await self._connect(member)
            member.is_stale = await self._is_stale(server)
            error = EngineError(self.stale_message(member)) if member.is_stale else None
        except MalformedReplyError as fault:
            server, error = None, RetryableError(f"a reply of {member.client.url} is bad: {fault}")
        except EngineError as fault:
            server, error = None, fault
        if error is None:
            member.version = self.version
        elif self.up() and self._declared and str(error) != str(member.error):
            logger.warning("going on without a server for now: %s", error)
        member.server, member.error, member.failed_at = server, error, time.monotonic()

    async def _connect(self, member: Member) -> Server:
        server = await connect(member.client, self.model, self.options)
        declared = self._declared
        if declared and _intersection([declared, server.capabilities]) != declared:
            raise EngineError(
                f"{member.client.url} can do less than the servers that the bridge was opened "
                "with; start it with their options, or open a new bridge"
            )
        return server

    async def _is_stale(self, server: Server) -> bool:
        if "update_weights" not in server.capabilities.features:
            return False
        label = await cast(WeightsServer, server).weights_label()
        if self.label is None and label is not None:
            self.model.is_checkpoint_outdated = True
        return self.label not in (None, label)

    def _none_is_up(self) -> RetryableError:
        """The error for a pool with no server up. It is raised at once if no retry can help."""
        errors = [member.error for member in self._members if member.error is not None]
        message = "; ".join(map(str, errors))
        if len(self._members) > 1:
            message = f"none of the {len(self._members)} servers is up: {message}"
        if waits := [error.retry_after for error in errors if isinstance(error, RetryableError)]:
            return RetryableError(message, "down", min(waits))
        raise EngineError(message)


def _intersection(each: Sequence[Capabilities]) -> Capabilities:
    """What all the servers can do, since a request may go to any of them."""
    first, *others = each
    for other in others:
        if other.name != first.name:
            raise EngineError(f"the URLs must be of one kind, not {first.name} and {other.name}")
        if other.logprobs_mode != first.logprobs_mode:
            raise EngineError(
                "some of the servers give raw logprobs and some give processed ones; "
                "start them all in one mode"
            )
        first = dataclasses.replace(
            first,
            features=first.features & other.features,
            parameters=first.parameters & other.parameters,
            max_model_len=_lower(first.max_model_len, other.max_model_len),
            max_logprobs=_lower(first.max_logprobs, other.max_logprobs),
            refusals={**other.refusals, **first.refusals},
        )
    return first


def _lower(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)
