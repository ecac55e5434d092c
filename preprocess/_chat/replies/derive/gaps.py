"""The text that a template writes between a probe's values, and regexes that match such text.

In a probe's rendering each value is replaced by a slot, a character that stands for it. A gap is
compared and cut in atoms: a control token, a tag, a word, a slot or a punctuation mark.
"""

import re
from collections.abc import Iterable, Sequence

from promptwire.inputs._system import common_prefix_length
from promptwire.preprocess._chat.replies.cursor import Marker

SLOTS = CONTENT, REASONING, NAME, ID, KEY, VALUE, WORD = tuple(map(chr, range(0xE000, 0xE007)))
_ATOM = re.compile(r"(<[^<>\s\ue000-\ue006]{1,40}>|\[/?[A-Z][A-Z_ ]{2,40}\]|\w+|\S)")
# Whitespace in a marker is bounded, so that a stream never holds back much text for one.
SPACE = r"\s{0,32}"
_GROUPS = {NAME: "name", ID: "id", KEY: "key"}
_QUOTED = r'[^\n"<>/|][^\n"<>]{0,127}'
_BARE_NAME = r"[\w.:/-]{1,128}"
_BARE_KEY = r"[\w$@][\w$@. -]{0,127}"


def is_tag(atom: str) -> bool:
    """Whether an atom is a control token or a tag, which ordinary text seldom has."""
    return len(atom) > 1 and not re.fullmatch(r"\w+", atom)


class Gap:
    """A row of atoms. `parts` has them at its odd indexes, with whitespace around each."""

    def __init__(self, parts: Sequence[str] = ("",)) -> None:
        self.parts = list(parts)
        self.atoms = self.parts[1::2]
        # A number is a call's index, so any two are alike.
        self.keys = tuple("0" if atom.isdigit() else atom for atom in self.atoms)

    @classmethod
    def of(cls, text: str, controls: re.Pattern[str]) -> "Gap":
        parts: list[str] = []
        for i, piece in enumerate(controls.split(text)):
            parts += [piece] if i % 2 else _ATOM.split(piece)
        return cls(parts)

    def __str__(self) -> str:
        return "".join(self.parts)

    def __len__(self) -> int:
        return len(self.atoms)

    def __getitem__(self, span: slice) -> "Gap":
        """These atoms, with the whitespace on both sides of them."""
        start, stop, _ = span.indices(len(self))
        return Gap(self.parts[2 * start : 2 * max(start, stop) + 1])

    def __add__(self, other: "Gap") -> "Gap":
        return Gap([*self.parts[:-1], self.parts[-1] or other.parts[0], *other.parts[1:]])

    @property
    def has_tag(self) -> bool:
        return any(map(is_tag, self.atoms))

    def before(self, *atoms: str) -> "Gap":
        """The part before the first of these atoms, or all of it."""
        return self[: next((i for i, atom in enumerate(self.atoms) if atom in atoms), None)]

    def after(self, atom: str) -> "Gap":
        """The part after the first such atom, or nothing."""
        return self[len(self.before(atom)) + 1 :]

    def through_first_tag(self) -> "Gap":
        return self[: next((i + 1 for i, atom in enumerate(self.atoms) if is_tag(atom)), None)]

    def shared_start(self, other: "Gap") -> int:
        return common_prefix_length([*self.keys], [*other.keys])

    def shared_end(self, other: "Gap") -> int:
        return common_prefix_length([*self.keys[::-1]], [*other.keys[::-1]])

    def pieces(self) -> list["Gap"]:
        """The gap, cut before each tag."""
        starts = [i for i, atom in enumerate(self.atoms) if i == 0 or is_tag(atom)]
        return [self[a:b] for a, b in zip(starts, [*starts[1:], len(self)], strict=False)]

    def without_leading(self, pieces: Iterable["Gap"]) -> "Gap":
        """The rest of the gap after a run of these pieces."""
        rest, pieces = self, list(pieces)
        while count := max((len(p) for p in pieces if rest.shared_start(p) == len(p)), default=0):
            rest = rest[count:]
        return rest

    def pattern(self, *, groups: bool = True) -> str:
        """A regex for the atoms with any whitespace between them. Slots become named groups."""
        if not self.atoms:
            return re.escape("\n") if "\n" in str(self) else ""
        patterns = [self._atom_pattern(i, groups) for i in range(len(self))]
        ends_in_word = re.fullmatch(r"\w+", self.atoms[-1])
        return SPACE.join(patterns) + (r"(?![\w-])" if ends_in_word else "")

    def marker(self, ahead: Sequence["Gap"] = ()) -> Marker:
        """A marker for the gap, which must be followed by one of `ahead`, if that has any."""
        pattern = self.pattern()
        if ahead:
            pattern += f"(?P<ahead>{SPACE}(?:{'|'.join(g.pattern(groups=False) for g in ahead)}))"
        first = self.atoms[0] if self.atoms else "\n" if self.pattern() else WORD
        lasts = [gap.atoms[-1] if gap else WORD for gap in ahead or [self]]
        return Marker(
            pattern,
            None if first in SLOTS or first.isdigit() else re.escape(first[0]),
            can_grow=any(last in SLOTS or re.fullmatch(r"\w+", last) for last in lasts),
        )

    def _atom_pattern(self, i: int, groups: bool) -> str:
        atom = self.atoms[i]
        if atom not in _GROUPS:
            return (
                r"\d{1,9}" if atom.isdigit() else r"\w{1,32}" if atom == WORD else re.escape(atom)
            )
        following = "".join(self.parts[2 * i + 2 : 2 * i + 4])[:1]
        is_quoted = i > 0 and following in ('"', ">", "<") and self.atoms[i - 1][-1] in '"<>='
        pattern = _QUOTED if is_quoted else _BARE_KEY if atom == KEY else _BARE_NAME
        return f"(?P<{_GROUPS[atom]}>{pattern})" if groups else pattern


def split_between(between: Gap, before_first: Gap, after_last: Gap) -> tuple[Gap, Gap, Gap]:
    """Cut the gap between two items into the first's closing, a separator and the second's opening.

    The closing also follows the last item, and the opening also comes before the first.
    """
    end, start = between.shared_start(after_last), len(between) - between.shared_end(before_first)
    if start < end:
        # The atoms in the overlap fit both. The likeliest cut is at whitespace, or between tags.
        def rank(cut: int) -> tuple[bool, bool, int]:
            before, after = "".join(between.atoms[:cut]), "".join(between.atoms[cut:])
            has_line_break = "\n" in between.parts[2 * cut]
            return has_line_break, before.endswith(">") and not after.startswith(">"), cut

        end = start = max(range(start, end + 1), key=rank)
    return between[:end], between[end:start], between[start:]
