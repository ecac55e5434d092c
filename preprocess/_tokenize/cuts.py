"""Finds places where a text can be cut in two without changing its ids."""

import re
from itertools import islice

from promptwire.preprocess._tokenize.encoders import Encoder

MARGIN = 256
"""How many characters on each side of a cut are looked at."""

_TRIES = 3
# A cut follows a word, or one sign after it: how a run of signs splits depends on its length.
_BEFORE_SPACE = (re.compile(r"(?<=[^\W_]) "), re.compile(r"(?:(?<=[^\W_])|(?<=[^\W_]\S))\s"))
_BEFORE_SIGN = re.compile(r"(?<=[^\W_])[^\w\s]")


class CutFinder:
    """Tries the ends of words, and takes the first where the ids around it stay the same."""

    def __init__(self, encoder: Encoder, model_kind: str | None) -> None:
        self._encoder = encoder
        # Unigram scores all that lies between two spaces at once, and so may an unknown kind.
        is_local = model_kind in ("BPE", "WordPiece")
        self._patterns = (*_BEFORE_SPACE, _BEFORE_SIGN) if is_local else _BEFORE_SPACE

    def find(self, text: str, start: int, stop: int) -> int | None:
        """A clean cut from `start` up to `stop`, if there is one among the first few tried."""
        for pattern in self._patterns:
            for match in islice(pattern.finditer(text, start, stop), _TRIES):
                cut = match.start()
                before, after = text[max(cut - MARGIN, 0) : cut], text[cut : cut + MARGIN]
                left, right, whole = map(self._encoder.encode, (before, after, before + after))
                if left + right == whole:
                    return cut
        return None
