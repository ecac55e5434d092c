"""Fresh English text and photo-like images from a seed, the same in every process."""

import functools
import io
import random
import re
from collections import defaultdict
from itertools import pairwise
from pydoc_data.topics import topics

_WORD = re.compile(r"[A-Za-z][a-z]*(?:[-’'][a-z]+)?[,.;:]?|\d{1,4}")


@functools.cache
def _all_words() -> list[str]:
    return [word for name in sorted(topics) for word in topics[name].split()]


@functools.cache
def _prose() -> tuple[list[str], dict[str, list[str]]]:
    """The words of the prose in Python's own manual, and the words that follow each."""
    words = [word for word in _all_words() if _WORD.fullmatch(word)]
    following = defaultdict(list)
    for word, after in pairwise([*words, words[0]]):
        following[word].append(after)
    return words, dict(following)


class Corpus:
    """A random walk over pairs of words, so that no sentence repeats and a cache cannot know it."""

    def __init__(self, seed: object) -> None:
        self._random = random.Random(str(seed))

    def text(self, length: int) -> str:
        words, following = _prose()
        draw = self._random.random
        word = self._random.choice(words)
        walk = []
        for _ in range(length):
            options = following[word]
            word = options[int(draw() * len(options))]
            walk.append(word)
        return " ".join(walk)

    def passage(self, length: int) -> str:
        """Words in a row from the manual, as they are written there."""
        words = _all_words()
        start = self._random.randrange(len(words) - length)
        return " ".join(words[start : start + length])

    def texts(self, count: int, length: int) -> list[str]:
        return [self.text(length) for _ in range(count)]

    def photo(self, scale: int = 1) -> bytes:
        """A JPEG of smooth colours with grain, with `scale` times 1280x960 pixels."""
        import numpy as np
        from PIL import Image

        size = round(1280 * scale**0.5), round(960 * scale**0.5)
        rng = np.random.default_rng(self._random.getrandbits(64))
        coarse = Image.fromarray(rng.integers(16, 240, (12, 16, 3), dtype=np.uint8))
        smooth = np.asarray(coarse.resize(size, Image.Resampling.BICUBIC))
        pixels = smooth.clip(0, 243) + rng.integers(0, 12, smooth.shape, dtype=np.uint8)
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG", quality=90)
        return file.getvalue()
