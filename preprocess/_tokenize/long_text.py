"""Tokenizes a long text in pieces, because a tokenizer needs 150 bytes for each character."""

from array import array
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeVar

from promptwire.preprocess._tokenize.cuts import CutFinder
from promptwire.preprocess._tokenize.encoders import Encoder

PIECE_CHARS = 2**15
_PIECES_AT_ONCE = 8
_OVERLAP_IDS = 32

Ids = TypeVar("Ids", list[int], "array[int]")
Encode = Callable[[str], list[int]]
Decode = Callable[[list[int]], str]


def encode_in_pieces(
    text: str,
    ids: Ids,
    encoder: Encoder,
    cuts: CutFinder,
    encode_uncut: "Callable[[str], array[int] | None]",
    size: int = PIECE_CHARS,
) -> Ids:
    """Append the text's ids to `ids`, and return it. They equal those of tokenizing it whole.

    A long piece with no safe cut goes to `encode_uncut`. If that returns `None`, the piece is
    tokenized in one call.
    """
    pieces = _pieces(text, cuts, size)
    while batch := list(islice(pieces, _PIECES_AT_ONCE)):
        if max(map(len, batch)) > 4 * size:
            for piece in batch:
                ids += encode_uncut(piece) or encoder.encode_joined([piece])
        elif isinstance(ids, list):
            # fastokens' lists reuse one int object for each id. An array would allocate new ones.
            for part in encoder.encode_batch(batch):
                ids += part
        else:
            ids += encoder.encode_joined(batch)
    return ids


def encode_in_windows(
    text: str, first: Encode, later: Encode, decode: Decode, size: int = PIECE_CHARS
) -> "array[int] | None":
    """Tokenize a text that has no safe cut in overlapping windows. Only for BPE tokenizers.

    Each window starts at a token boundary near the end of the previous one, and both must give
    the same tokens where they overlap. BPE's result is the only sequence in which the text of any
    two adjacent tokens tokenizes to those two tokens, so windows that agree join into the result
    for the whole text. If they disagree, return `None`.

    `first` tokenizes the first window, and `later` the others, which get no leading space.
    """
    ids = array("I")
    start = 0
    expected: list[int] = []
    while True:
        window = text[start : start + size]
        found = later(window) if start else first(window)
        if found[: len(expected)] != expected:
            return None
        if start + size >= len(text):
            ids.fromlist(found)
            return ids
        overlap = _find_overlap(window, found, later, decode)
        if overlap is None:
            return None
        count, chars = overlap
        # The last tokens of a window may differ once more text follows, so skip comparing them.
        expected = found[-count:][:_OVERLAP_IDS]
        ids.fromlist(found[:-count])
        start += size - chars


def _find_overlap(
    window: str, ids: list[int], encode: Encode, decode: Decode
) -> tuple[int, int] | None:
    """Find a suffix of the window that tokenizes to a suffix of `ids`. Return (ids, characters)."""
    for count in range(2 * _OVERLAP_IDS, min(3 * _OVERLAP_IDS, len(ids) // 2)):
        decoded = decode(ids[-count:])
        # A decoder may drop a leading space.
        for tail in (decoded, " " + decoded):
            if len(tail) < len(window) and window.endswith(tail) and encode(tail) == ids[-count:]:
                return count, len(tail)
    return None


def _pieces(text: str, cuts: CutFinder, size: int) -> Iterator[str]:
    start = 0
    for position in range(size, len(text), size):
        if cut := cuts.find(text, position, position + size):
            yield text[start:cut]
            start = cut
    yield text[start:]
