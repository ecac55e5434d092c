"""The common prefix of two sequences."""

from collections.abc import Sequence
from typing import TypeVar

_Items = TypeVar("_Items", bound=Sequence[object])


def common_prefix_length(first: _Items, second: _Items) -> int:
    """How many leading items two strings, byte strings or lists have in common.

    It bisects on slices, which Python compares much faster than it loops over items.

    >>> common_prefix_length("prompt", "proper"), common_prefix_length([1, 2], [1, 2, 3])
    (3, 2)
    """
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
