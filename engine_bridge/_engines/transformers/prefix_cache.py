"""KV states of past sequences, found by their longest common prefix with a new one."""

import bisect
import dataclasses
import json
from collections import OrderedDict

import numpy as np
import torch
from blake3 import blake3

from promptwire.engine_bridge._engines.transformers.kv import States, cut
from promptwire.inputs import EMBEDDING_ID, DecoderOnlyInputs, ids_of

_WIDTH = 16
"""A key has this many bytes for its scope, and then as many for each position."""
_MAX_WITHOUT_SESSION = 64


def prompt_key(inputs: DecoderOnlyInputs, network: str) -> bytes:
    """Two keys agree as far as the two prompts have the same KV states and may share them."""
    ids = ids_of(inputs)
    key = bytearray(ids_key(ids))
    if inputs["type"] == "embeds":
        rows = inputs["prompt_embeds"].to(torch.float64).numpy()
        for position, token in enumerate(ids):
            if token == EMBEDDING_ID:
                key[position * _WIDTH : (position + 1) * _WIDTH] = _digest(rows[position].tobytes())
    elif inputs["type"] == "multimodal":
        for modality, ranges in inputs["mm_placeholders"].items():
            for (offset, length), item in zip(ranges, inputs["mm_hashes"][modality], strict=True):
                digest = _digest(json.dumps([item, ids[offset : offset + length]]).encode())
                key[offset * _WIDTH : (offset + length) * _WIDTH] = digest * length
    return _digest(json.dumps([inputs.get("cache_salt"), network]).encode()) + key


def ids_key(ids: list[int]) -> bytes:
    return np.array(ids, dtype=np.int64).repeat(_WIDTH // 8).tobytes()


def shared_positions(first: bytes, second: bytes) -> int:
    size = min(len(first), len(second))
    differ = np.frombuffer(first, np.uint8, size) != np.frombuffer(second, np.uint8, size)
    return max(0, (int(differ.argmax()) if differ.any() else size) // _WIDTH - 1)


def _digest(data: bytes) -> bytes:
    return blake3(data).digest(_WIDTH)


@dataclasses.dataclass
class _Entry:
    states: States
    size: int
    sessions: set[str]


class PrefixCache:
    """Least recently used entries go once the bytes pass the bound.

    Entries that no open session uses are bounded in number too, so that a stream of unrelated
    requests takes little memory from the sessions.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.size = 0
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()
        # Sorted, so a key's best match is beside it. No key is a prefix of another.
        self._keys: list[bytes] = []

    def find(self, key: bytes) -> tuple[int, States]:
        """How many leading positions are known, and states that start with theirs."""
        path = bisect.bisect_left(self._keys, key)
        neighbours = self._keys[max(0, path - 1) : path + 1]
        length, best = max(((shared_positions(key, k), k) for k in neighbours), default=(0, b""))
        if not length:
            return 0, {}
        # Sharing a few leading tokens, as all chats do, is no reason to keep an entry.
        if 2 * length * _WIDTH >= len(best):
            self._entries.move_to_end(best)
        return length, self._entries[best].states

    def add(self, key: bytes, states: States, session: str | None) -> None:
        """Keep a copy of one row's states, or of as many leading positions as fit."""
        tensors = [tensor for pair in states.values() for tensor in pair]
        length = tensors[0].shape[2]
        each = sum(tensor.nbytes for tensor in tensors) // length + _WIDTH
        length = min(length, self.max_bytes // each)
        if not length:
            return
        key = key[: (length + 1) * _WIDTH]
        sessions = set() if session is None else {session}
        path = bisect.bisect_left(self._keys, key)
        if path < len(self._keys) and self._keys[path].startswith(key):
            self._entries[self._keys[path]].sessions |= sessions
            self._entries.move_to_end(self._keys[path])
            return
        if path and key.startswith(self._keys[path - 1]):
            sessions |= self._remove(self._keys[path - 1]).sessions
        while self.size + length * each > self.max_bytes:
            self._remove(next(iter(self._entries)))
        copies = {i: (k.clone(), v.clone()) for i, (k, v) in cut(states, 0, 0, length).items()}
        self._entries[key] = _Entry(copies, length * each, sessions)
        self.size += length * each
        bisect.insort(self._keys, key)
        self._trim()

    def release(self, session: str) -> None:
        """The entries stay for now, since a fork may go on from them."""
        for entry in self._entries.values():
            entry.sessions.discard(session)
        self._trim()

    def clear(self) -> None:
        self._entries.clear()
        self._keys.clear()
        self.size = 0

    def _trim(self) -> None:
        unused = [key for key, entry in self._entries.items() if not entry.sessions]
        for key in unused[:-_MAX_WITHOUT_SESSION]:
            self._remove(key)

    def _remove(self, key: bytes) -> _Entry:
        del self._keys[bisect.bisect_left(self._keys, key)]
        entry = self._entries.pop(key)
        self.size -= entry.size
        return entry
