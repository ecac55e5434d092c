"""Inputs to an engine and text back: bridges, sessions and the engine protocol."""

from promptwire.engine_bridge._bridge import AsyncBridge, Bridge, BridgeOptions, Session
from promptwire.engine_bridge._engines import auto_engine
from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._protocol import (
    CachingEngine,
    Capabilities,
    EmbeddingEngine,
    Engine,
    EngineOutput,
    EngineRequest,
    Feature,
    FinishReason,
    Likelihood,
    LikelihoodEngine,
    LogprobsMode,
    ScoringEngine,
    SessionEngine,
    SleepingEngine,
    WeightsEngine,
)
from promptwire.engine_bridge._results import Delta, Output, Result
from promptwire.engine_bridge._session import AsyncSession, Turn
from promptwire.engine_bridge._weights import Weights

__all__ = [
    "AsyncBridge",
    "AsyncSession",
    "Bridge",
    "BridgeOptions",
    "CachingEngine",
    "Capabilities",
    "Delta",
    "EmbeddingEngine",
    "Engine",
    "EngineOutput",
    "EngineRequest",
    "EngineSetup",
    "Feature",
    "FinishReason",
    "Likelihood",
    "LikelihoodEngine",
    "LogprobsMode",
    "Output",
    "Result",
    "ScoringEngine",
    "Session",
    "SessionEngine",
    "SleepingEngine",
    "Turn",
    "Weights",
    "WeightsEngine",
    "auto_engine",
]
