"""Replaces each placeholder by its item's ids, as tokenizing the expanded text would.

An expansion may start or end with plain text, which merges with the text beside it, and a
processor may replace a placeholder's neighbours too. In both cases the item's range grows to
include the ids that changed. So the ids between two ranges are always a slice of the unexpanded
ids between the two placeholders, with at most `_MAX_LOST` ids missing at each end.
"""

from collections.abc import Sequence
from itertools import takewhile

from promptwire.inputs import PlaceholderRange
from promptwire.inputs._system import common_prefix_length
from promptwire.preprocess._media.processor import ItemProcessor

# How many ids beside an expansion are tokenized again with it.
_WINDOW = 8
_MAX_LOST = _WINDOW + 1


class Splicer:
    """The conversions between unexpanded and expanded ids, for one model."""

    def __init__(self, processor: ItemProcessor) -> None:
        self.processor, self.tokenizer = processor, processor.tokenizer

    def find(self, ids: Sequence[int]) -> list[tuple[int, str]]:
        """The position and modality of each placeholder."""
        modalities = {token: name for name, (_, token) in self.processor.placeholders.items()}
        return [(i, modalities[token]) for i, token in enumerate(ids) if token in modalities]

    def core(self, item_ids: Sequence[int]) -> slice:
        """The span from an expansion's first control id to its last, which merges with no text."""
        plain = self._plain_length
        return slice(plain(item_ids), len(item_ids) - plain(item_ids[::-1]))

    def splice(
        self, ids: list[int], found: Sequence[tuple[int, str]], expansions: Sequence[Sequence[int]]
    ) -> tuple[list[int], list[PlaceholderRange]]:
        """The expanded ids, and the range of each placeholder that was `found`."""
        slots = [PlaceholderRange(position, 1) for position, _ in found]
        gaps = [ids[span.start : span.stop] for span in _between(slots, len(ids))]
        pieces: list[list[int]] = []
        tail: list[int] = []
        for i, ((_, modality), expansion) in enumerate(zip(found, expansions, strict=True)):
            before, after = gaps[i], gaps[i + 1]
            if (
                before
                and after
                and self.processor.replaces_neighbours(modality, before[-1], after[0])
            ):
                del before[-1], after[0]
            core = self.core(expansion)
            tail, gaps[i], head = self._merge_gap(tail, before, list(expansion[: core.start]))
            if pieces:
                pieces[-1] += tail
            pieces.append(head + list(expansion[core]))
            tail = list(expansion[core.stop :])
        tail, gaps[-1], _ = self._merge_gap(tail, gaps[-1], [])
        pieces[-1] += tail

        expanded, ranges = gaps[0], []
        for piece, gap in zip(pieces, gaps[1:], strict=True):
            ranges.append(PlaceholderRange(len(expanded), len(piece)))
            expanded += piece + gap
        return expanded, ranges

    def align(
        self, expanded: list[int], ranges: Sequence[PlaceholderRange], unexpanded: list[int]
    ) -> list[tuple[range, int]] | None:
        """Each stretch of expanded ids between items, with its start in the unexpanded ids.

        `None` if the two lists do not hold the same text.
        """
        slots = [PlaceholderRange(position, 1) for position, _ in self.find(unexpanded)]
        if len(slots) != len(ranges):
            return None
        stretches = []
        pairs = zip(_between(ranges, len(expanded)), _between(slots, len(unexpanded)), strict=True)
        for i, (ours, theirs) in enumerate(pairs):
            text, lost = expanded[ours.start : ours.stop], len(theirs) - len(ours)
            at_start = _MAX_LOST if i > 0 else 0
            at_end = _MAX_LOST if i < len(ranges) else 0
            starts = range(max(lost - at_end, 0), min(lost, at_start) + 1)
            for start in (theirs.start + skipped for skipped in starts):
                if unexpanded[start : start + len(text)] == text:
                    stretches.append((ours, start))
                    break
            else:
                return None
        return stretches

    def _merge_gap(
        self, tail: list[int], gap: list[int], head: list[int]
    ) -> tuple[list[int], list[int], list[int]]:
        """Merge the ids between two items with the text that ends one and starts the next."""
        if tail and gap:
            window = self._window(gap[:_WINDOW], 1)
            merged = self._merge(tail, window)
            same = common_prefix_length(merged[::-1], window[::-1])
            tail, gap = merged[: len(merged) - same], gap[len(window) - same :]
        if head and gap:
            start = len(gap) - len(self._window(gap[-_WINDOW:], -1))
            merged = self._merge(gap[start:], head)
            same = common_prefix_length(merged, gap[start:])
            gap, head = gap[: start + same], merged[same:]
        if tail and head and not gap:
            tail, head = self._merge(tail, head), []
        return tail, gap, head

    def _merge(self, left: list[int], right: list[int]) -> list[int]:
        if not left or not right or self._window(left, 1) != left:
            return left + right
        merged = self.tokenizer.encode_continuation(self.tokenizer.decode(left + right))
        # Text must never become a control id.
        return merged if self.processor.control_ids.isdisjoint(merged) else left + right

    def _window(self, ids: list[int], step: int) -> list[int]:
        """The longest run of plain ids that decoding and encoding leaves unchanged.

        It is taken from the start if `step` is 1, and from the end if it is -1.
        """
        for count in range(self._plain_length(ids[::step]), 0, -1):
            window = ids[::step][:count][::step]
            if self.tokenizer.encode_continuation(self.tokenizer.decode(window)) == window:
                return window
        return []

    def _plain_length(self, ids: Sequence[int]) -> int:
        control = self.processor.control_ids
        return sum(1 for _ in takewhile(lambda token: token not in control, ids))


def _between(ranges: Sequence[PlaceholderRange], length: int) -> list[range]:
    starts = [0, *(offset + size for offset, size in ranges)]
    return list(map(range, starts, [*(offset for offset, _ in ranges), length]))
