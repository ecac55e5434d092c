"""Turns offsets in a rendered chat into positions in its ids.

Not every tokenizer reports offsets, and the fastest does not. But each control token of the text is
one id, which places most offsets. For the others, the text since a known place is tokenized again.
"""

from bisect import bisect_right
from contextlib import suppress
from functools import partial
from itertools import accumulate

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
        controls = chunk.template.controls
        pieces = controls.split(text)
        spelt = list(map(controls.ids.__getitem__, pieces[1::2]))
        positions = _control_positions(chunk, spelt, ids)
        # The runs of plain text, with the control token after each at `_positions`.
        offsets = [0, *accumulate(map(len, pieces))]
        self._run_starts, self._run_stops = offsets[::2], offsets[1::2]
        self._positions = [*positions, len(ids)]
        self._latest = (0, 0)
        """The last offset that was found to be between two ids, and its position."""
        self._headers: dict[tuple[int | None, str], list[int]] = {}

    def locate(self, offset: int) -> tuple[int, bool]:
        """How many ids end at or before the offset, and whether the next one spans it."""
        run = bisect_right(self._run_starts, offset) - 1
        limit, run_stop = self._positions[run], self._run_stops[run]
        if offset >= run_stop:
            return limit, offset > run_stop
        after_control = self._run_starts[run], self._positions[run - 1] + 1 if run else 0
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
        """Where the text of `expected` ends in the ids from `position`, as `locate` tells it."""
        end = position + len(expected)
        if end <= limit and self._ids[position:end] == expected:
            return end, False
        same = common_prefix_length(self._ids[position : min(end, limit)], expected)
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


def _control_positions(chunk: Chunk, spelt: list[int], ids: list[int]) -> list[int]:
    """The position of each control id that the text spells."""
    # The guard ensures that no other text gives a control id, except the one for unknown text.
    is_guarded = not chunk.trusted and chunk.template.tokenizer.reference.unk_token_id not in spelt
    if is_guarded or sum(map(set(spelt).__contains__, ids)) == len(spelt):
        position = -1
        with suppress(ValueError):
            return [position := ids.index(token, position + 1) for token in spelt]
    raise unproved(chunk.path, "the tokenizer does not read its control tokens as written")
