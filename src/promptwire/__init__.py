"""Typed LLM inputs: checked once, the same tokens on every engine, never silently changed."""

import importlib
from typing import TYPE_CHECKING

from promptwire.inputs import *  # noqa: F403

if TYPE_CHECKING:
    from promptwire.engine_bridge import (
        AsyncBridge,
        AsyncSession,
        Bridge,
        Capabilities,
        Delta,
        EmbeddingEngine,
        Engine,
        EngineOutput,
        EngineRequest,
        EngineSetup,
        Likelihood,
        Output,
        Result,
        ScoringEngine,
        Session,
        SessionEngine,
        Turn,
    )
    from promptwire.preprocess import (
        InputPreprocessor,
        IOProcessor,
        MediaCacheStats,
        ModelInfo,
        ParsedReply,
        ParseError,
        TrainingExample,
        collate,
    )
else:
    # Only the types are imported up front, so that checking a prompt stays light.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'promptwire' has no attribute {name!r}")
        part = importlib.import_module("promptwire.preprocess")
        if name not in part.__all__:
            part = importlib.import_module("promptwire.engine_bridge")
        globals()[name] = getattr(part, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "AsyncBridge",
    "AsyncSession",
    "Bridge",
    "Capabilities",
    "ChatMessage",
    "ChatPrompt",
    "ContentPart",
    "ContextLengthError",
    "DataPrompt",
    "DecoderInputs",
    "DecoderOnlyInputs",
    "DecoderOnlyPrompt",
    "DecoderPrompt",
    "Delta",
    "EmbeddingEngine",
    "EmbedsInputs",
    "EmbedsPrompt",
    "EncoderDecoderInputs",
    "EncoderDecoderPrompt",
    "EncoderInputs",
    "EncoderPrompt",
    "Engine",
    "EngineError",
    "EngineOutput",
    "EngineRequest",
    "EngineSetup",
    "ExplicitEncoderDecoderPrompt",
    "IOProcessor",
    "InputError",
    "InputPreprocessor",
    "Likelihood",
    "Limits",
    "MediaCacheStats",
    "ModelInfo",
    "MultiModalDataDict",
    "MultiModalEncDecInputs",
    "MultiModalInputs",
    "MultiModalUUIDDict",
    "Output",
    "ParseError",
    "ParsedReply",
    "PlaceholderRange",
    "ProcessorInputs",
    "Prompt",
    "PromptType",
    "PromptwireError",
    "Result",
    "SamplingParams",
    "ScoringEngine",
    "Session",
    "SessionEngine",
    "SingletonInputs",
    "SingletonPrompt",
    "StreamingInput",
    "StructuredOutputs",
    "TextPrompt",
    "TokenInputs",
    "TokensPrompt",
    "ToolCall",
    "TrainingExample",
    "Turn",
    "UnsupportedError",
    "collate",
    "embeds_inputs",
    "from_json",
    "json_schema",
    "to_json",
    "token_inputs",
    "validate_prompt",
]
