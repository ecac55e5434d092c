"""Tokenizes a long text piece by piece, since a tokenizer takes 150 bytes for each character."""

import re
from array import array
from collections.abc import Callable, Iterator
from itertools import islice

from promptwire.preprocess._encoders import Encoder

PIECE_CHARS = 2**15
_PIECES_AT_ONCE = 8
_MARGIN = 256
_TRIES = 4

# A cut comes after a letter or digit: runs of spaces and of signs are split by their length.
_WORD_END = re.compile(r"(?<=[^\W_]) ")
_ANY_END = re.compile(r"(?<=[^\W_])[\W_]|(?<=[^\W\d_])\d")


def encode_in_pieces(
    text: str, encoder: Encoder, *, is_bpe: bool, piece_chars: int = PIECE_CHARS
) -> "array[int]":
    """The ids that `encoder` gives for the whole text.

    A cut is made at the end of a word, and only where the ids on both sides show that it changes
    nothing. A stretch that has no such place is tokenized whole.
    """

    def is_clean(cut: int) -> bool:
        before, after = text[max(cut - _MARGIN, 0) : cut], text[cut : cut + _MARGIN]
        left, right, whole = encoder.encode_batch([before, after, before + after])
        return left + right == whole

    # Unigram scores a whole word at once, so it is never cut inside one.
    patterns = (_WORD_END, _ANY_END) if is_bpe else (_WORD_END,)
    pieces = _pieces(text, patterns, is_clean, piece_chars)
    ids = array("I")
    while batch := list(islice(pieces, _PIECES_AT_ONCE)):
        ids += encoder.encode_joined(batch)
    return ids


def _pieces(
    text: str, patterns: tuple[re.Pattern[str], ...], is_clean: Callable[[int], bool], size: int
) -> Iterator[str]:
    start = 0
    for position in range(size, len(text), size):
        candidates = (
            match.start()
            for pattern in patterns
            for match in islice(pattern.finditer(text, position, position + size), _TRIES)
        )
        if cut := next(filter(is_clean, candidates), None):
            yield text[start:cut]
            start = cut
    yield text[start:]
