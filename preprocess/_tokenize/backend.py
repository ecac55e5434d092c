"""Copies of a tokenizer's Rust backend that give the very same ids.

`tokenizers` copies and pickles through JSON, and reads a Unigram model's scores back one bit off.
That changes the ids wherever two splits of a word tie, so the model is carried over by other means.
"""

import copy
import json
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def private_copy(tokenizer: "PreTrainedTokenizerBase") -> "tuple[PreTrainedTokenizerBase, Any]":
    """The tokenizer with a Rust backend of its own, and that backend; or itself, and `None`.

    Each call sets truncation and padding on the backend, so the caller's must not share ours.
    """
    from tokenizers import Tokenizer

    try:
        shared = tokenizer.backend_tokenizer
        backend = Tokenizer.from_str(shared.to_str())
    except Exception:  # It has none, or one with a step in Python, which cannot be copied.
        return tokenizer, None
    if _is_unigram(shared):
        backend.model = shared.model
    own = copy.copy(tokenizer)
    vars(own).update({key: backend for key, value in vars(own).items() if value is shared})
    return own, backend


class ExactPickle:
    """Unpickles as the tokenizer that it was given."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer

    def __reduce__(self) -> tuple[Any, ...]:
        backend: Any = getattr(self._tokenizer, "backend_tokenizer", None)
        model = json.loads(backend.to_str())["model"] if _is_unigram(backend) else None
        return _with_model, (self._tokenizer, model)


def _with_model(tokenizer: Any, model: dict[str, Any] | None) -> Any:
    from tokenizers.models import Unigram

    if model is not None:
        vocabulary = [(piece, score) for piece, score in model["vocab"]]
        exact = Unigram(vocabulary, model["unk_id"], model["byte_fallback"])
        tokenizer.backend_tokenizer.model = exact
    return tokenizer


def _is_unigram(backend: object) -> bool:
    return type(getattr(backend, "model", None)).__name__ == "Unigram"
