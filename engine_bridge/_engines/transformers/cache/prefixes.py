"""The prefix cache: KV states of earlier sequences, found by longest common prefix."""

import bisect
import dataclasses
import json
from collections import OrderedDict

import numpy as np
import torch
from blake3 import blake3

from promptwire.engine_bridge._engines.transformers.cache.kv import States, slice_row
from promptwire.inputs import EMBEDDING_ID, DecoderOnlyInputs, ids_of
from promptwire.inputs._system import common_prefix_length

_WIDTH = 16
"""A key has this many bytes for the salt and adapter, and then as many for each position."""
_MAX_WITHOUT_SESSION = 64


def prompt_key(inputs: DecoderOnlyInputs, network: str) -> bytes:
    """The cache key of a prompt. Two prompts can share KV states as far as their keys agree."""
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
    """The number of leading positions that two keys have in common."""
    return max(0, common_prefix_length(first, second) // _WIDTH - 1)


def _digest(data: bytes) -> bytes:
    return blake3(data).digest(_WIDTH)


@dataclasses.dataclass
class _Entry:
    states: States
    size: int
    sessions: set[str]


class PrefixCache:
    """An LRU cache of KV states, limited to `max_bytes`.

    The number of entries that no open session uses is limited too, so that a stream of unrelated
    requests takes little memory from the sessions.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.size = 0
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()
        # Sorted, so that a key's best match is a neighbour. No key is a prefix of another.
        self._keys: list[bytes] = []

    def find(self, key: bytes) -> tuple[int, States]:
        """The number of leading positions that are cached, and states that start with them."""
        index = bisect.bisect_left(self._keys, key)
        neighbours = self._keys[max(0, index - 1) : index + 1]
        length, best = max(((shared_positions(key, k), k) for k in neighbours), default=(0, b""))
        if not length:
            return 0, {}
        # All chats share a few leading tokens, so a short match does not count as a use.
        if 2 * length * _WIDTH >= len(best):
            self._entries.move_to_end(best)
        return length, self._entries[best].states

    def add(self, key: bytes, states: States, session: str | None) -> None:
        """Keep a copy of one row's states, or of as many leading positions as fit."""
        tensors = [tensor for pair in states.values() for tensor in pair]
        length = tensors[0].shape[2]
        position_size = sum(tensor.nbytes for tensor in tensors) // length + _WIDTH
        length = min(length, self.max_bytes // position_size)
        if not length:
            return
        key = key[: (length + 1) * _WIDTH]
        sessions = set() if session is None else {session}
        index = bisect.bisect_left(self._keys, key)
        if index < len(self._keys) and self._keys[index].startswith(key):
            self._entries[self._keys[index]].sessions |= sessions
            self._entries.move_to_end(self._keys[index])
            return
        if index and key.startswith(self._keys[index - 1]):
            sessions |= self._remove(self._keys[index - 1]).sessions
        while self.size + length * position_size > self.max_bytes:
            self._remove(next(iter(self._entries)))
        kept = slice_row(states, 0, 0, length)
        copies = {i: (keys.clone(), values.clone()) for i, (keys, values) in kept.items()}
        self._entries[key] = _Entry(copies, length * position_size, sessions)
        self.size += length * position_size
        bisect.insort(self._keys, key)
        self._trim()

    def release(self, session: str) -> None:
        """Unlink a session from its entries. They stay cached, since a fork may still use them."""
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
