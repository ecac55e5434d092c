"""Derives the syntaxes that a template's arguments may have. The caller checks each of them."""

import html
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from promptwire.preprocess._chat.replies.arguments import ObjectArguments, ObjectKeys, PairArguments
from promptwire.preprocess._chat.replies.cursor import Marker
from promptwire.preprocess._chat.replies.derive.gaps import (
    ID,
    KEY,
    NAME,
    SPACE,
    VALUE,
    WORD,
    Gap,
    split_between,
)
from promptwire.preprocess._chat.replies.derive.probes import (
    LIST_KEY,
    NUMBER,
    NUMBER_KEY,
    ONE_ARGUMENT,
    OTHER_TEXT_KEY,
    TEXT,
    Probes,
)
from promptwire.preprocess._chat.replies.literals import Literals

_QUOTE = r"""\\?["']"""
# The object may itself be the text of a JSON string.
_OBJECT = (
    rf'(?:"(?=\{{\s*\\))?\{{\s*{_QUOTE}{KEY}{_QUOTE}\s*:\s*{_QUOTE}{VALUE}'
    r"""(?:\\"\s*\}"|["']\s*\})"""
)
_CALL_OBJECT = rf"\{{[^{{}}]*{_OBJECT}[^{{}}]*\}}"
_PAIR = rf"{KEY}[^{KEY}{VALUE}]*{VALUE}"


class Layout(NamedTuple):
    """Where a call's arguments are in a rendering, and how to read them."""

    span: str
    """A regex for the arguments in a rendering of calls that have one argument each."""
    margins: tuple[int, int]
    """How many atoms before and after that span also belong to the arguments."""
    start: Gap
    """What the arguments start with."""
    reader: Callable[[Gap, Sequence[Gap]], ObjectArguments | PairArguments]
    """Makes the reader, given a call's opening and the gaps that may follow its arguments."""
    head: Gap = Gap()
    """The part of the span that comes before the arguments proper, and has the tool's name."""

    def gaps_around(self, reply: Gap, probes: Probes) -> list[Gap]:
        """The gaps before, between and after the arguments of a reply's calls."""
        gaps = [probes.gap(text) for text in re.split(self.span, str(reply))]
        before, after = self.margins
        return [
            gap[after if i else 0 : len(gap) - (before if i < len(gaps) - 1 else 0)]
            for i, gap in enumerate(gaps)
        ]


def derive_layouts(probes: Probes) -> Iterator[Layout]:
    """Each syntax that fits the rendering of a simple call, the likeliest first."""
    yield from _object_layouts(probes)
    yield from _pair_layouts(probes)


def _object_layouts(probes: Probes) -> Iterator[Layout]:
    text = str(probes.reply(calls=[ONE_ARGUMENT]))
    if not (arguments := re.search(_OBJECT, text)):
        return
    literals = Literals(probes.controls, is_json="'" not in arguments[0])
    call = re.search(_CALL_OBJECT, text)
    if call and text.count(NAME) == 1:
        name, key, call_id = (_key_of(value, call[0]) for value in (f'"{NAME}"', '"?{', f'"{ID}"'))
        if name and key:
            in_call = ObjectArguments(literals, ObjectKeys(name, key, call_id))
            head = probes.gap(text[call.start() : arguments.start()])
            yield Layout(_CALL_OBJECT, (0, 0), head, lambda *_: in_call, head)
    yield Layout(_OBJECT, (0, 0), probes.gap("{"), lambda *_: ObjectArguments(literals))


def _key_of(value: str, text: str) -> str | None:
    found = re.search(rf'"(\w+)"\s*:\s*{value}', text)
    return found[1] if found else None


def _pair_layouts(probes: Probes) -> Iterator[Layout]:
    texts = str(probes.reply(calls=[{**ONE_ARGUMENT, OTHER_TEXT_KEY: TEXT}]))
    number = re.search(_PAIR, str(probes.reply(calls=[{NUMBER_KEY: NUMBER}])))
    gaps = [probes.gap(text) for text in re.split(_PAIR, texts)]
    if len(gaps) != 3 or not number:
        return
    closing, separator, opening = split_between(gaps[1], gaps[0], gaps[2])
    if KEY in closing.atoms:
        # A closing tag that repeats the key ends right after it.
        end = len(closing.before(KEY)) + 2
        closing, separator, opening = gaps[1][:end], Gap(), gaps[1][end:]
    key = opening + probes.gap(re.findall(_PAIR, texts)[0][:-1])
    pairs = _Pairs(probes, key, opening + probes.gap(number[0][:-1]), closing, separator)
    margins = len(opening), len(closing)
    if pairs.quote:
        for is_escaped in (True, False):
            yield Layout(_PAIR, margins, key[:-1], pairs.literal_reader(is_escaped))
    else:
        for unescape in (str, _unwrap_cdata, html.unescape):
            yield Layout(_PAIR, margins, key, pairs.text_reader(unescape))


class _Pairs(NamedTuple):
    """The gaps of arguments that are keys and values."""

    probes: Probes
    key: Gap
    """All that comes before a string."""
    number_key: Gap
    closing: Gap
    """All that comes after a string."""
    separator: Gap

    @property
    def quote(self) -> str:
        """The atom on both sides of a string, if that is a quote."""
        last = self.key.atoms[-1]
        is_quote = last in "\"'" or len(self.number_key) == len(self.key) - 1
        return last if is_quote and self.closing.atoms[:1] == [last] else ""

    def literal_reader(self, is_escaped: bool) -> Callable[[Gap, Sequence[Gap]], PairArguments]:
        key, quote = self.key[:-1], self.quote
        raw_quote = "" if quote in "\"'" else quote
        return lambda opening, following: PairArguments(
            key=self._key_marker(key),
            text_end=self.closing.marker([self.separator + key, *following]),
            next_call=(opening + key).marker(),
            literals=Literals(self.probes.controls, is_json=False, raw_quote=raw_quote),
            literal_end=self.closing[1:].marker() if self.closing[1:] else None,
            text_quote=None if is_escaped else Marker.of_texts([quote]),
        )

    def text_reader(
        self, unescape: Callable[[str], str]
    ) -> Callable[[Gap, Sequence[Gap]], PairArguments]:
        repeats_key, typed_key = KEY in self.closing.atoms, self._typed_key()
        next_keys = [self.separator + key for key in (self.key, typed_key) if key]
        return lambda opening, following: PairArguments(
            key=self._key_marker(self.key),
            typed_key=self._key_marker(typed_key) if typed_key else None,
            text_end=self.closing.marker([] if repeats_key else [*next_keys, *following]),
            next_call=(opening + self.key).marker(),
            padding=(self.key.parts[-1], self.closing.parts[0] if self.closing else ""),
            unescape=unescape,
            item_key=self._item_key() if repeats_key else None,
        )

    def _key_marker(self, key: Gap) -> Marker:
        marker = key.marker()
        separator = f"(?:{self.separator.pattern()}{SPACE})?" if self.separator else ""
        return Marker(separator + marker.pattern, can_grow=marker.can_grow)

    def _typed_key(self) -> Gap | None:
        """What comes before a value that is not a string, with any word for the value's type."""
        if self.number_key.keys == self.key.keys:
            return None
        words = set(self.number_key.atoms) - set(self.key.atoms)
        parts = self.number_key.parts
        return Gap([WORD if part in words and part.isalnum() else part for part in parts])

    def _item_key(self) -> str | None:
        """The key that the template gives an array's items, if it writes them as nested pairs."""
        text = self.probes.reply_text(calls=[{LIST_KEY: [NUMBER]}]) or ""
        before, after = (
            re.escape(str(g).strip()) for g in (self.key.before(KEY), self.key.after(KEY))
        )
        found = re.search(rf"{before}(\w+){after}\s*{NUMBER}", text)
        return found[1] if found else None


def _unwrap_cdata(text: str) -> str:
    section = re.fullmatch(r"\s*<!\[CDATA\[(.*)\]\]>\s*", text, re.DOTALL)
    return section[1].replace("]]]]><![CDATA[>", "]]>") if section else text
