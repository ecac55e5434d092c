"""Finds safe cuts: positions where a text can be split in two without changing its ids."""

import re
from itertools import islice

from promptwire.preprocess._tokenize.encoders import Encoder

MARGIN = 256
"""How many characters on each side of a cut are tokenized to test it."""

_TRIES = 3
# A tokenizer may drop characters, such as zero-width spaces. A margin with fewer ids than this may
# be mostly those, and then the text beyond it can still join the word at the cut.
_FEWEST_MARGIN_IDS = 8
# Cut only after a word, or one punctuation mark later: a longer run splits by its whole length.
_BEFORE_SPACE = (re.compile(r"(?<=[^\W_]) "), re.compile(r"(?:(?<=[^\W_])|(?<=[^\W_]\S))\s"))
_BEFORE_PUNCTUATION = re.compile(r"(?<=[^\W_])[^\w\s]")


class CutFinder:
    """A search for safe cuts. It tests word ends by tokenizing the text around each one."""

    def __init__(self, encoder: Encoder, model_kind: str | None) -> None:
        self._encoder = encoder
        # Unigram scores everything between two spaces as a whole. An unknown kind might too.
        is_local = model_kind in ("BPE", "WordPiece")
        self._patterns = (*_BEFORE_SPACE, _BEFORE_PUNCTUATION) if is_local else _BEFORE_SPACE

    def find(self, text: str, start: int, stop: int) -> int | None:
        """A safe cut between `start` and `stop`, or `None` if the first few candidates fail."""
        for pattern in self._patterns:
            for match in islice(pattern.finditer(text, start, stop), _TRIES):
                cut = match.start()
                before, after = text[max(cut - MARGIN, 0) : cut], text[cut : cut + MARGIN]
                left, right, whole = map(self._encoder.encode, (before, after, before + after))
                if left + right == whole and min(len(left), len(right)) >= _FEWEST_MARGIN_IDS:
                    return cut
        return None
