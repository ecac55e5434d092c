"""The built-in engines, and the registry that finds an engine by name."""

from promptwire.engine_bridge._engines.registry import (
    EngineChoice,
    auto_engine,
    check_engine,
    open_engine,
)

__all__ = ["EngineChoice", "auto_engine", "check_engine", "open_engine"]
