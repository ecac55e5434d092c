"""Tokenizes a batch so that a long prefix that several texts share is tokenized only once."""

from collections import defaultdict

from promptwire.inputs._system import common_prefix_length
from promptwire.preprocess._tokenize.cuts import MARGIN, CutFinder
from promptwire.preprocess._tokenize.encoders import Encoder

SHARED_CHARS = 4 * MARGIN
"""The shortest prefix that is worth tokenizing separately."""
_SMALLEST_GROUP = 4


def encode_sharing_prefixes(texts: list[str], encoder: Encoder, cuts: CutFinder) -> list[list[int]]:
    """Return the same ids as `encoder.encode_batch(texts)`."""
    groups = defaultdict(list)
    for index, text in enumerate(texts):
        if len(text) >= SHARED_CHARS:
            groups[text[:SHARED_CHARS]].append(index)

    rests = texts.copy()
    shared = []
    for group in groups.values():
        if len(group) < _SMALLEST_GROUP:
            continue
        # The first and last texts in sorted order share only what all of the texts share.
        first, last = min(texts[index] for index in group), max(texts[index] for index in group)
        prefix = first[: common_prefix_length(first, last)]
        # The cut's margins lie inside the prefix, so the cut is safe in every text of the group.
        if cut := cuts.find(prefix, len(prefix) - MARGIN * 5 // 4, len(prefix) - MARGIN):
            shared.append((encoder.encode(prefix[:cut]), group))
            for index in group:
                rests[index] = texts[index][cut:]

    batch = encoder.encode_batch(rests)
    for prefix_ids, group in shared:
        for index in group:
            # Insert in place, because the garbage collector would scan every id of a new list.
            batch[index][:0] = prefix_ids
    return batch
