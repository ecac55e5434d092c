"""Inputs to an engine and text back: bridges, sessions and the engine protocol."""

from promptwire.engine_bridge._bridge import AsyncBridge, Bridge, BridgeOptions, Session
from promptwire.engine_bridge._engines import auto_engine
from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._protocol import (
    Capabilities,
    EmbeddingEngine,
    Engine,
    EngineOutput,
    EngineRequest,
    Feature,
    FinishReason,
    ScoringEngine,
    SessionEngine,
)
from promptwire.engine_bridge._results import Delta, Output, Result
from promptwire.engine_bridge._session import AsyncSession, Turn

__all__ = [
    "AsyncBridge",
    "AsyncSession",
    "Bridge",
    "BridgeOptions",
    "Capabilities",
    "Delta",
    "EmbeddingEngine",
    "Engine",
    "EngineOutput",
    "EngineRequest",
    "EngineSetup",
    "Feature",
    "FinishReason",
    "Output",
    "Result",
    "ScoringEngine",
    "Session",
    "SessionEngine",
    "Turn",
    "auto_engine",
]
