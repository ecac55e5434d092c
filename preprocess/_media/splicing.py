"""Puts each item's ids in its placeholder's place, as tokenizing the expanded text would.

An expansion may start or end with plain text, which merges with the text beside it, and a
processor may replace a placeholder's neighbours too. Either way the item's range takes in the
ids that changed. So the ids between two ranges are always a slice of the unexpanded ids between
the two placeholders, less at most `_REACH` at each end.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from promptwire.inputs import PlaceholderRange
from promptwire.preprocess._media.processor import ItemProcessor
from promptwire.preprocess._tokenize import TextTokenizer

_WINDOW = 8
_REACH = _WINDOW + 1


@dataclass(frozen=True)
class Splicer:
    processor: ItemProcessor
    tokenizer: TextTokenizer

    def find(self, ids: Sequence[int]) -> list[tuple[int, str]]:
        """The position and modality of each placeholder."""
        modalities = {token: name for name, (_, token) in self.processor.placeholders.items()}
        return [(i, modalities[token]) for i, token in enumerate(ids) if token in modalities]

    def core(self, item_ids: Sequence[int]) -> slice:
        """The part of an expansion that no neighbour changes: from control id to control id."""
        plain = self._plain_length
        return slice(plain(item_ids), len(item_ids) - plain(item_ids[::-1]))

    def splice(
        self, ids: list[int], found: Sequence[tuple[int, str]], expansions: Sequence[Sequence[int]]
    ) -> tuple[list[int], list[PlaceholderRange]]:
        """The expanded ids, and the range of each placeholder that was `found`."""
        gaps = _gaps(ids, [PlaceholderRange(position, 1) for position, _ in found])
        pieces: list[list[int]] = []
        tail: list[int] = []
        for i, ((_, modality), expansion) in enumerate(zip(found, expansions, strict=True)):
            before, after = gaps[i], gaps[i + 1]
            if before and after and self.processor.drops_wrapper(modality, before[-1], after[0]):
                del before[-1], after[0]
            core = self.core(expansion)
            tail, gaps[i], head = self._seam(tail, before, list(expansion[: core.start]))
            if pieces:
                pieces[-1] += tail
            pieces.append(head + list(expansion[core]))
            tail = list(expansion[core.stop :])
        tail, gaps[-1], _ = self._seam(tail, gaps[-1], [])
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
            at_start = _REACH if i > 0 else 0
            at_end = _REACH if i < len(ranges) else 0
            starts = range(max(lost - at_end, 0), min(lost, at_start) + 1)
            for start in (theirs.start + skipped for skipped in starts):
                if unexpanded[start : start + len(text)] == text:
                    stretches.append((ours, start))
                    break
            else:
                return None
        return stretches

    def _seam(
        self, tail: list[int], gap: list[int], head: list[int]
    ) -> tuple[list[int], list[int], list[int]]:
        """One item's last text, the ids between, and the next item's first text, once merged."""
        if tail and gap:
            window = self._window(gap[:_WINDOW], 1)
            merged = self._merge(tail, window)
            same = _common_length(merged[::-1], window[::-1])
            tail, gap = merged[: len(merged) - same], gap[len(window) - same :]
        if head and gap:
            start = len(gap) - len(self._window(gap[-_WINDOW:], -1))
            merged = self._merge(gap[start:], head)
            same = _common_length(merged, gap[start:])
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
        """The most ids from one end that are plain text, and that their text gives back."""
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


def _gaps(ids: list[int], ranges: Sequence[PlaceholderRange]) -> list[list[int]]:
    return [ids[span.start : span.stop] for span in _between(ranges, len(ids))]


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(
        1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    )
