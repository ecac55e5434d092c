"""Copies and pickles a tokenizer's Rust backend so that its ids stay exactly the same.

`tokenizers` copies and pickles through JSON, and reads a Unigram model's scores back with an error
in the last bit. That changes the ids wherever two splits of a word have equal scores, so a copy
shares the original Unigram model, and a pickle rebuilds it from exact scores.
"""

import copy
import json
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase


def private_copy(
    tokenizer: "PreTrainedTokenizerBase",
) -> "tuple[PreTrainedTokenizerBase, Tokenizer | None]":
    """Return a copy of the tokenizer with its own Rust backend, and that backend.

    Calling a transformers tokenizer sets truncation and padding on its backend, so we must not
    share a backend with the caller. If there is no backend to copy, return `(tokenizer, None)`.
    """
    from tokenizers import Tokenizer

    try:
        shared = tokenizer.backend_tokenizer
        backend = Tokenizer.from_str(shared.to_str())
    except Exception:  # There is no backend, or it has a Python step and cannot be serialized.
        return tokenizer, None
    if model_kind(shared) == "Unigram":
        backend.model = shared.model
    own = copy.copy(tokenizer)
    vars(own).update({key: backend for key, value in vars(own).items() if value is shared})
    return own, backend


class ExactPickle:
    """A wrapper to pickle in place of a tokenizer. It unpickles as an exact copy of it."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer

    def __reduce__(self) -> tuple[object, ...]:
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        if backend is not None and model_kind(backend) == "Unigram":
            return _with_model, (self._tokenizer, json.loads(backend.to_str())["model"])
        return _with_model, (self._tokenizer, None)


def _with_model(tokenizer: "PreTrainedTokenizerBase", model: dict[str, Any] | None) -> object:
    """Stored pickles call this function by name, so its name and arguments must not change."""
    from tokenizers.models import Unigram

    if model is not None:
        vocabulary = [(piece, score) for piece, score in model["vocab"]]
        exact = Unigram(vocabulary, model["unk_id"], model["byte_fallback"])
        tokenizer.backend_tokenizer.model = exact
    return tokenizer


def model_kind(backend: "Tokenizer | None") -> str | None:
    """The backend's algorithm, such as "BPE", "WordPiece" or "Unigram"."""
    return None if backend is None else type(backend.model).__name__
