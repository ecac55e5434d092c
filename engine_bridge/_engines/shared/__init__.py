"""What more than one engine needs. No engine imports another."""

from promptwire.engine_bridge._engines.shared.bad_words import banned_next
from promptwire.engine_bridge._engines.shared.setup import EngineSetup
from promptwire.engine_bridge._engines.shared.vllm_limits import (
    MAX_TEMPERATURE,
    MIN_TEMPERATURE,
    check_limit,
    check_tables,
)

__all__ = [
    "MAX_TEMPERATURE",
    "MIN_TEMPERATURE",
    "EngineSetup",
    "banned_next",
    "check_limit",
    "check_tables",
]
