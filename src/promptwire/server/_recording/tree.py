"""The answered turns as a tree: each continues its parent, and each leaf ends a trajectory."""

import itertools
import logging
import threading
import uuid
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from promptwire.engine_bridge import AsyncSession
from promptwire.server._recording.history import History, Message, call_ids, reasoning_differs
from promptwire.server._recording.trajectory import Trajectory

_logger = logging.getLogger("promptwire.server")
_SERIAL = itertools.count()


@dataclass(eq=False, repr=False, kw_only=True, slots=True)
class Node:
    """One answered turn."""

    parent: "Node | None"
    key: bytes
    """That of the history which ends with this turn's reply."""
    messages: Sequence[Message]
    """The turn's new messages, and last its reply."""
    message_count: int
    """The number of messages up to here. The next three fields also count from the first turn."""
    turn_count: int
    unexpanded_length: int
    size: int
    """An estimate of the bytes that the trajectory holds."""
    tools: object
    cache_salt: str | None
    connection: object
    call_ids: list[object]
    children: "dict[Node, None]" = field(default_factory=dict)
    running: int = 0
    """How many requests in progress continue this turn."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    serial: int = field(default_factory=_SERIAL.__next__)

    def lineage(self) -> Iterator["Node"]:
        """This turn, and each earlier one back to the first."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent


class Tree:
    """The turns in memory. Beyond `max_bytes`, the trajectories that are longest idle are dropped.

    The event loop changes it while other threads may read its trajectories, hence the lock.
    """

    def __init__(self, max_bytes: int) -> None:
        self.dropped = 0
        self._max_bytes, self._bytes = max_bytes, 0
        self._by_key: dict[bytes, dict[Node, None]] = {}
        # Only a leaf has a session. A context for each turn would take quadratic memory.
        self._leaves: OrderedDict[Node, AsyncSession] = OrderedDict()
        self._lock = threading.Lock()

    def match(self, history: History, connection: object) -> tuple[Node, AsyncSession] | None:
        """The last recorded turn in a history, and a session that starts with its context."""
        with self._lock:
            # At least one message must be left to append.
            for count in reversed(range(1, len(history.messages))):
                if candidates := self._by_key.get(history.keys[count]):
                    for node in _by_preference(candidates, history.messages[count - 1], connection):
                        if not _has_edited_reasoning(history, node):
                            return node, self._session_below(node)
        return None

    def add(self, leaf: Node, session: AsyncSession) -> None:
        """Add an answered turn. Earlier turns that were dropped while it ran come back with it."""
        if leaf.size > self._max_bytes:
            # It would push out every other trajectory, and then itself.
            self._count_dropped()
            return
        with self._lock:
            for node in leaf.lineage():
                if node in self._by_key.get(node.key, ()):
                    break
                self._by_key.setdefault(node.key, {})[node] = None
                if node.parent is not None:
                    node.parent.children[node] = None
            if leaf.parent is not None and self._leaves.pop(leaf.parent, None) is not None:
                self._bytes -= leaf.parent.size
            self._leaves[leaf] = session
            self._bytes += leaf.size
            while self._bytes > self._max_bytes:
                self._count_dropped()
                self._remove(next(iter(self._leaves)))

    def trajectories(self, *, clear: bool) -> list[Trajectory]:
        """One for each leaf, in the order in which they began, and branches after each other."""
        with self._lock:
            leaves = dict(self._leaves)
            while clear and self._leaves:
                self._remove(next(iter(self._leaves)))
        paths = [[*leaf.lineage()][::-1] for leaf in leaves]
        paths.sort(key=lambda path: [node.serial for node in path])
        return [
            Trajectory(
                [message for node in path for message in node.messages],
                path[0].tools,
                path[0].cache_salt,
                leaves[path[-1]].training_examples,
            )
            for path in paths
        ]

    def _session_below(self, node: Node) -> AsyncSession:
        while node.children:
            node = next(iter(node.children))
        return self._leaves[node]

    def _count_dropped(self) -> None:
        if not self.dropped:
            _logger.warning(
                "the recorded trajectories take more than record_memory (%s bytes), so those that "
                "are longest idle are dropped from memory from now on",
                f"{self._max_bytes:,}",
            )
        self.dropped += 1

    def _remove(self, leaf: Node) -> None:
        """Remove a leaf, and the turns that no other trajectory has."""
        del self._leaves[leaf]
        self._bytes -= leaf.size
        for node in leaf.lineage():
            if node.children:
                break
            del self._by_key[node.key][node]
            if not self._by_key[node.key]:
                del self._by_key[node.key]
            if node.parent is not None:
                del node.parent.children[node]


def _by_preference(candidates: dict[Node, None], reply: Message, connection: object) -> list[Node]:
    """Turns that a client cannot tell apart by their text, the likeliest to be its own first.

    Taking a turn that nobody has continued is what keeps agents with one opening and one reply
    apart. Among equals the newest comes first, since a client that retried has the last answer.
    """
    ids = call_ids(reply)

    def rank(node: Node) -> tuple[bool, bool, bool, int]:
        is_continued = bool(node.children or node.running)
        return node.call_ids != ids, is_continued, node.connection != connection, -node.serial

    return sorted(candidates, key=rank)


def _has_edited_reasoning(history: History, last: Node) -> bool:
    return any(
        reasoning_differs(history.messages[index], recorded)
        for node in last.lineage()
        for index, recorded in enumerate(node.messages, node.message_count - len(node.messages))
    )
