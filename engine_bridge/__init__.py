"""Inputs to an engine and text back: bridges, sessions and the engine protocol."""

from promptwire.engine_bridge._async_bridge import AsyncBridge
from promptwire.engine_bridge._blocking import Bridge, Session
from promptwire.engine_bridge._protocol import (
    Capabilities,
    EmbeddingEngine,
    Engine,
    EngineOutput,
    EngineRequest,
    ScoringEngine,
    SessionEngine,
)
from promptwire.engine_bridge._results import Delta, Output, Result
from promptwire.engine_bridge._session import AsyncSession
from promptwire.engine_bridge._transcript import Turn

__all__ = [
    "AsyncBridge",
    "AsyncSession",
    "Bridge",
    "Capabilities",
    "Delta",
    "EmbeddingEngine",
    "Engine",
    "EngineOutput",
    "EngineRequest",
    "Output",
    "Result",
    "ScoringEngine",
    "Session",
    "SessionEngine",
    "Turn",
]
