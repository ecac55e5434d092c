"""A model's configs and tokenizer, and the facts that follow from them."""

from promptwire.preprocess._model.info import ModelInfo, mentions_media
from promptwire.preprocess._model.loading import load_model

__all__ = ["ModelInfo", "load_model", "mentions_media"]
