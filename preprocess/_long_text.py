"""Tokenizes a long text piece by piece, since a tokenizer takes 150 bytes for each character."""

from array import array
from collections.abc import Callable, Iterator
from itertools import islice

from promptwire.preprocess._cuts import CutFinder
from promptwire.preprocess._encoders import Encoder

PIECE_CHARS = 2**15
_PIECES_AT_ONCE = 8
_OVERLAP_IDS = 32

Encode = Callable[[str], list[int]]
Decode = Callable[[list[int]], str]


def encode_in_pieces(
    text: str,
    encoder: Encoder,
    cuts: CutFinder,
    encode_stretch: "Callable[[str], array[int] | None]",
    size: int = PIECE_CHARS,
) -> "array[int]":
    """The ids that `encoder` gives for the whole text.

    A long stretch with no clean cut goes to `encode_stretch`, or failing that is tokenized whole.
    """
    pieces = _pieces(text, cuts, size)
    ids = array("I")
    while batch := list(islice(pieces, _PIECES_AT_ONCE)):
        if max(map(len, batch)) <= 4 * size:
            ids += encoder.encode_joined(batch)
            continue
        for piece in batch:
            ids += encode_stretch(piece) or encoder.encode_joined([piece])
    return ids


def encode_in_windows(
    text: str, first: Encode, later: Encode, decode: Decode, size: int = PIECE_CHARS
) -> "array[int] | None":
    """A BPE tokenizer's ids for a text with no spaces, or `None` if the windows disagree.

    Each window starts at a token near the end of the last one, and must repeat the tokens that
    follow it there. BPE's result is the one sequence in which every two neighbours are what their
    own text becomes, so sequences that overlap in this way join into the result for the whole.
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
        # The last tokens of a window may differ once more text follows, so they prove nothing.
        for count in range(2 * _OVERLAP_IDS, min(3 * _OVERLAP_IDS, len(found) // 2)):
            tail = decode(found[-count:])
            expected = found[-count:][:_OVERLAP_IDS]
            if tail and window.endswith(tail) and later(tail)[:_OVERLAP_IDS] == expected:
                break
        else:
            return None
        ids.fromlist(found[:-count])
        start += size - len(tail)


def _pieces(text: str, cuts: CutFinder, size: int) -> Iterator[str]:
    start = 0
    for position in range(size, len(text), size):
        if cut := cuts.find(text, position, position + size):
            yield text[start:cut]
            start = cut
    yield text[start:]
