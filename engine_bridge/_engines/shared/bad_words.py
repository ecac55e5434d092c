"""`bad_words`, for the engines that have to apply it themselves."""

from collections.abc import Iterable, Sequence


def banned_next(words: Iterable[tuple[int, ...]], reply: Sequence[int]) -> list[int]:
    """The ids that would complete a word. A word that began in the prompt does not count.

    >>> banned_next([(1,), (2, 3), (4, 2, 5), (6, 4, 2, 7)], [4, 2])
    [1, 3, 5]
    """
    return [
        word[-1] for word in words if len(word) == 1 or tuple(reply[1 - len(word) :]) == word[:-1]
    ]
