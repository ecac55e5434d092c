"""KV states: those of a running batch, and those kept for later requests."""

from promptwire.engine_bridge._engines.transformers.cache.kv import BatchCache, States, slice_row
from promptwire.engine_bridge._engines.transformers.cache.prefixes import (
    PrefixCache,
    ids_key,
    prompt_key,
    shared_positions,
)

__all__ = [
    "BatchCache",
    "PrefixCache",
    "States",
    "ids_key",
    "prompt_key",
    "shared_positions",
    "slice_row",
]
