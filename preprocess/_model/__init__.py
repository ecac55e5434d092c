"""Loading a model's configs and tokenizer, facts about it, and transformers' private names."""

from promptwire.preprocess._model.info import ModelInfo, mentions_media
from promptwire.preprocess._model.loading import chat_tokenizer, load_model
from promptwire.preprocess._model.transformers_private import (
    builtin_response_template,
    image_token_counter,
    normalize_message,
    optional_file,
    plain_template_data,
    template_environment,
)

__all__ = [
    "ModelInfo",
    "builtin_response_template",
    "chat_tokenizer",
    "image_token_counter",
    "load_model",
    "mentions_media",
    "normalize_message",
    "optional_file",
    "plain_template_data",
    "template_environment",
]
