"""Tokenizes a batch so that a long opening which several texts share is tokenized once."""

from bisect import bisect_left
from collections import defaultdict

from promptwire.preprocess._tokenize.cuts import MARGIN, CutFinder
from promptwire.preprocess._tokenize.encoders import Encoder

SHARED_CHARS = 4 * MARGIN
"""The shortest opening that is worth it."""
_SMALLEST_GROUP = 4


def encode_sharing_prefixes(texts: list[str], encoder: Encoder, cuts: CutFinder) -> list[list[int]]:
    """The same ids as `encoder.encode_batch`."""
    groups = defaultdict(list)
    for index, text in enumerate(texts):
        if len(text) >= SHARED_CHARS:
            groups[text[:SHARED_CHARS]].append(index)

    rests = texts.copy()
    shared = []
    for group in groups.values():
        if len(group) < _SMALLEST_GROUP:
            continue
        prefix = _common_prefix([texts[index] for index in group])
        # All that a cut depends on lies inside the prefix, so it is clean in every text.
        if cut := cuts.find(prefix, len(prefix) - MARGIN * 5 // 4, len(prefix) - MARGIN):
            shared.append((encoder.encode(prefix[:cut]), group))
            for index in group:
                rests[index] = texts[index][cut:]

    batch = encoder.encode_batch(rests)
    for prefix_ids, group in shared:
        for index in group:
            # In place: a new list would be walked, id by id, at the collector's next pass.
            batch[index][:0] = prefix_ids
    return batch


def _common_prefix(texts: list[str]) -> str:
    prefix = texts[0]
    for text in texts:
        if not text.startswith(prefix):
            prefix = prefix[: _shared_length(prefix, text)]
    return prefix


def _shared_length(first: str, second: str) -> int:
    return bisect_left(range(len(first)), True, key=lambda n: not second.startswith(first[: n + 1]))
