"""Turns offsets in a rendered chat into positions in its ids.

Not every tokenizer reports offsets, and the fastest does not. But each control token of the text is
one id, which places most offsets. For the others, the text since a known place is tokenized again.
"""

from bisect import bisect_right
from functools import partial
from itertools import compress, count

from promptwire.inputs._system import common_prefix_length
from promptwire.preprocess._chat.render import Chunk
from promptwire.preprocess._training.spans.anchors import unproved
from promptwire.preprocess._training.spans.memo import remembered

_MAX_HEADER_CHARS = 48
# A text's last ids may differ from those that it has within a longer text, but only this many.
_MAX_CHANGED_IDS = 64


class TokenLocator:
    """The positions of offsets in a chat's masked text. It is fastest if they come in order."""

    def __init__(self, chunk: Chunk, text: str, ids: list[int]) -> None:
        self._chunk, self._text, self._ids = chunk, text, ids
        template = chunk.template
        controls = template.controls
        found = list(controls.pattern.finditer(text))
        spelt = [controls.ids[match[0]] for match in found]
        # Only these are looked for: a character that the vocabulary lacks gives a control id too.
        positions = list(compress(count(), map(set(spelt).__contains__, ids)))
        if [ids[position] for position in positions] != spelt:
            raise unproved(chunk.path, "the tokenizer does not read its control tokens as written")
        self._starts = [*(match.start() for match in found), len(text)]
        self._ends = [0, *(match.end() for match in found)]
        self._positions = [*positions, len(ids)]
        self._latest = (0, 0)
        """The last offset that was found to be between two ids, and its position."""
        self._headers: dict[tuple[int | None, str], list[int]] = {}

    def covering(self, start: int, stop: int) -> tuple[int, int]:
        """The positions of the ids that hold any of the text from `start` to `stop`."""
        return self._locate(start)[0], sum(self._locate(stop))

    def _locate(self, offset: int) -> tuple[int, bool]:
        """How many ids end at or before the offset, and whether the next one spans it."""
        run = bisect_right(self._ends, offset) - 1
        limit = self._positions[run]
        if offset >= self._starts[run]:
            return limit, offset > self._starts[run]
        after_control = self._ends[run], self._positions[run - 1] + 1 if run else 0
        if offset == after_control[0]:
            return after_control[1], False
        # Starting from the latest place keeps the cost linear in a text without control tokens.
        is_near = after_control[0] < self._latest[0] <= offset
        for start, position in (self._latest, after_control) if is_near else (after_control,):
            expected = self._encode(self._ids[position - 1] if position else None, start, offset)
            if found := self._align(expected, position, limit):
                if not found[1]:
                    self._latest = offset, found[0]
                return found
        raise unproved(self._chunk.path, "the ids of a text depend on what follows it")

    def _encode(self, previous: int | None, start: int, stop: int) -> list[int]:
        chunk, text = self._chunk, self._text[start:stop]
        key = previous, text
        if (ids := self._headers.get(key)) is not None:
            return ids
        encoder = chunk.template.encoder
        method = partial(encoder.encode_after, previous) if start else encoder.encode
        encode = partial(method, text, trusted=chunk.trusted)
        if len(text) > _MAX_HEADER_CHARS:
            return encode()
        scope = chunk.trusted, chunk.prompt_keys.get("cache_salt")
        ids = self._headers[key] = remembered(chunk.template, (key, scope), encode)
        return ids

    def _align(self, expected: list[int], position: int, limit: int) -> tuple[int, bool] | None:
        """Where the text of `expected` ends in the ids from `position`, as `_locate` tells it."""
        actual = self._ids[position : min(position + len(expected), limit)]
        if actual == expected:
            return position + len(expected), False
        same = common_prefix_length(actual, expected)
        if len(expected) - same > _MAX_CHANGED_IDS:
            return None
        decode = partial(self._chunk.template.tokenizer.decode, skip_special_tokens=False)
        first, rest = position + same, decode(expected[same:])
        for stop in range(first + 1, limit + 1):
            covered = decode(self._ids[first:stop])
            if covered == rest:
                return stop, False
            # An id that ends inside a character decodes as U+FFFD.
            if not rest.startswith(covered.rstrip("\ufffd")):
                return stop - 1, True
        return limit, False
