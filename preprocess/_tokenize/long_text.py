"""Tokenizes a long text piece by piece, since a tokenizer takes 150 bytes for each character."""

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
    encode_stretch: "Callable[[str], array[int] | None]",
    size: int = PIECE_CHARS,
) -> Ids:
    """`ids`, extended by those that `encoder` gives for the whole text.

    A long stretch with no clean cut goes to `encode_stretch`, or failing that is tokenized whole.
    """
    pieces = _pieces(text, cuts, size)
    while batch := list(islice(pieces, _PIECES_AT_ONCE)):
        if max(map(len, batch)) > 4 * size:
            for piece in batch:
                ids += encode_stretch(piece) or encoder.encode_joined([piece])
        elif isinstance(ids, list):
            # fastokens' lists share one object for each id, where an array would make new ones.
            for part in encoder.encode_batch(batch):
                ids += part
        else:
            ids += encoder.encode_joined(batch)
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
        overlap = _find_overlap(window, found, later, decode)
        if overlap is None:
            return None
        count, chars = overlap
        # The last tokens of a window may differ once more text follows, so they prove nothing.
        expected = found[-count:][:_OVERLAP_IDS]
        ids.fromlist(found[:-count])
        start += size - chars


def _find_overlap(
    window: str, ids: list[int], encode: Encode, decode: Decode
) -> tuple[int, int] | None:
    """How many of the window's last ids, and of its last characters, are each other's."""
    for count in range(2 * _OVERLAP_IDS, min(3 * _OVERLAP_IDS, len(ids) // 2)):
        decoded = decode(ids[-count:])
        # A decoder may take a space off the start.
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
