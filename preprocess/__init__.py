"""Turns prompts into model-ready inputs. It is synchronous, thread-safe and loads no weights."""

from typing import TYPE_CHECKING

from promptwire.preprocess._model import ModelInfo
from promptwire.preprocess._parsed import ParsedReply, ParseError
from promptwire.preprocess._plugins import IOProcessor
from promptwire.preprocess._preprocessor import InputPreprocessor
from promptwire.preprocess._preprocessor import pipeline_of as pipeline_of
from promptwire.preprocess._training import TrainingExample, collate

if TYPE_CHECKING:
    from promptwire.preprocess._media import MediaCacheStats

__all__ = [
    "IOProcessor",
    "InputPreprocessor",
    "MediaCacheStats",
    "ModelInfo",
    "ParseError",
    "ParsedReply",
    "TrainingExample",
    "collate",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # The media code imports NumPy, which text prompts do not need.
        if name == "MediaCacheStats":
            from promptwire.preprocess._media import MediaCacheStats

            return MediaCacheStats
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
