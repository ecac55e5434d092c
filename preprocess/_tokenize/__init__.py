"""Tokenizing and detokenizing, with fast paths for long texts and for shared prefixes."""

import sys

from promptwire.preprocess._tokenize import backend
from promptwire.preprocess._tokenize.backend import ExactPickle
from promptwire.preprocess._tokenize.detokenizer import Detokenizer
from promptwire.preprocess._tokenize.tokenizer import (
    LONG_TEXT_CHARS,
    TextTokenizer,
    as_list,
    split_around,
)

__all__ = [
    "LONG_TEXT_CHARS",
    "Detokenizer",
    "ExactPickle",
    "TextTokenizer",
    "as_list",
    "split_around",
]

# Released pickles of a preprocessor name this module.
sys.modules["promptwire.preprocess._backend"] = backend
