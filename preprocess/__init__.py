"""Prompts to model-ready inputs. Synchronous, thread-safe, and it loads no weights."""

from promptwire.preprocess._model import ModelInfo
from promptwire.preprocess._preprocessor import InputPreprocessor

__all__ = ["InputPreprocessor", "ModelInfo"]
