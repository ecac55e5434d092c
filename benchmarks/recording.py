"""The time to match a client's history to a recorded turn, among many open trajectories."""

import statistics
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

from benchmarks.contenders import US
from benchmarks.corpus import Corpus
from benchmarks.rows import Row
from benchmarks.worker import Worker

if TYPE_CHECKING:
    from promptwire import AsyncSession
    from promptwire.inputs._checks import CheckedChat
    from promptwire.server._recording.tree import Tree

_TRAJECTORIES = 1000
_TURN = 50
_CASES = {"that differ": False, "that are all the same": True}


def run(repeats: int, seed: int) -> Iterator[Row]:
    with Worker() as worker:
        for case, is_same in _CASES.items():
            times = worker.call("recording.measure", is_same, repeats, seed)
            name = f"Matching turn {_TURN} among {_TRAJECTORIES:,} trajectories {case}"
            yield Row(
                "recording", name, statistics.median(times), "ms", None, 2, samples={US: times}
            )


def measure(is_same: bool, repeats: int, seed: int) -> list[float]:
    """The milliseconds to hash a checked history and to find its turn, for each repeat."""
    from promptwire.server._recording.history import History
    from promptwire.server._recording.tree import Tree

    tree, corpus = Tree(2**62), Corpus([seed])
    texts = [corpus.text(60) for _ in range(_TURN)]
    chats = [_chat(0 if is_same else agent, texts) for agent in range(_TRAJECTORIES)]
    for chat in chats:
        _add_turns(tree, chat)
    times = []
    for repeat in range(repeats):
        start = time.perf_counter()
        found = tree.match(History(chats[repeat * 97 % _TRAJECTORIES], None), None)
        times.append(1000 * (time.perf_counter() - start))
        assert found is not None
        assert found[0].turn_count == _TURN - 1
    return times


def _chat(agent: int, texts: list[str]) -> "CheckedChat":
    """The request for the last turn of an agent that calls a tool at each turn."""
    messages: list[object] = [{"role": "user", "content": f"Task {agent}: {texts[0]}"}]
    for turn, text in enumerate(texts[1:]):
        function = {"name": "search", "arguments": {"query": text[:40], "page": turn}}
        call = {"id": f"call{turn}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": text})
    return cast("CheckedChat", {"messages": messages})


def _add_turns(tree: "Tree", chat: "CheckedChat") -> None:
    """Add a chat's earlier turns directly. Matching reads no session, so they have none."""
    from promptwire.server._recording.history import History, call_ids
    from promptwire.server._recording.tree import Node

    history, node = History(chat, None), None
    for count in range(2, len(history.messages), 2):
        node = Node(
            parent=node,
            key=history.keys[count],
            messages=history.messages[count - 2 : count],
            message_count=count,
            turn_count=count // 2,
            unexpanded_length=0,
            size=0,
            tools=None,
            cache_salt=None,
            connection=None,
            call_ids=call_ids(history.messages[count - 1]),
        )
        tree.add(node, cast("AsyncSession", object()))
