"""Derives the text around a call's arguments, and the rules that find a call in a reply."""

import re
from collections.abc import Iterator, Sequence

from promptwire.preprocess._chat.replies.calls import CallSyntax
from promptwire.preprocess._chat.replies.cursor import Marker
from promptwire.preprocess._chat.replies.derive.arguments import Layout
from promptwire.preprocess._chat.replies.derive.gaps import (
    CONTENT,
    NAME,
    REASONING,
    SLOTS,
    SPACE,
    Gap,
    is_tag,
    split_between,
)
from promptwire.preprocess._chat.replies.derive.probes import ANSWER, ONE_ARGUMENT, THOUGHT, Probes
from promptwire.preprocess._chat.replies.format import Action, CallStart, Place, ReplyFormat, Rule


class CallGaps:
    """The gaps around the arguments of calls.

    `known` has the pieces that replies without calls also have. They are no part of a call.
    """

    def __init__(self, probes: Probes, layout: Layout, known: Sequence[Gap]) -> None:
        self._probes, self._layout, self._known = probes, layout, known
        self._single = probes.reply(calls=[ONE_ARGUMENT]) or Gap()
        gaps = layout.gaps_around(self._single, probes)
        after = gaps[-1]
        self.first = gaps[0].without_leading(known)
        """The opening of the first call."""
        cuts = (i for i in range(len(after) + 1) if not after[i:].without_leading(known))
        self.closing, self.group_closing = after[: next(cuts)], Gap()
        self.next: Gap | None = None
        """All that lies between a call's closing and the next call's arguments."""
        gaps = layout.gaps_around(probes.reply(calls=[ONE_ARGUMENT] * 2) or Gap(), probes)
        if len(gaps) == 3:
            after = self.closing
            self.closing, separator, opening = split_between(gaps[1], self.first, after)
            self.group_closing, self.next = after[len(self.closing) :], separator + opening
        elif "[" in self.first.atoms[-1:] and self.closing.atoms[:1] == ["]"]:
            self.closing, self.group_closing, self.next = Gap(), self.closing, probes.gap(",")
        with_text = layout.gaps_around(probes.reply(ANSWER, calls=[ONE_ARGUMENT]) or Gap(), probes)
        self.after_text = with_text[0].after(CONTENT) if CONTENT in with_text[0].atoms else None

    def rules(self, turn_ends: Sequence[Marker]) -> Iterator[Rule]:
        """The rules that find and read calls."""
        places = {self.first.keys: (self.first, Place.BETWEEN_PARTS)}
        if self.after_text is not None:
            opening = self.after_text.without_leading(self._known)
            if len(opening) == len(self.after_text) and (opening + self._layout.head).before(
                *SLOTS
            ):
                places[opening.keys] = (opening, Place.IN_TEXT)
        if self.next is not None:
            opening = self.next.without_leading(self._known)
            places.setdefault(opening.keys, (opening, Place.AFTER_CALL))
        found = [self._trigger(opening, place) for opening, place in places.values()]
        openings = [gap.marker() for gap, _ in sorted(places.values(), key=lambda p: -len(p[0]))]
        variants = list(self._variants())
        syntax = self._syntax(
            [*(opening for _, opening in variants), *openings],
            [rule.marker for rule in found if rule.place is not Place.BETWEEN_PARTS],
            turn_ends,
        )
        if self.group_closing:
            yield Rule(self.group_closing.marker(), Action.SKIP, Place.AFTER_CALL)
        if self.next is not None and self._layout.head and not _is_distinct(self.next):
            # In a list of objects any object is a call, whatever the order of its keys.
            yield Rule((self.next + self._layout.head[:1]).marker(), syntax.read, Place.AFTER_CALL)
        # Each trigger was made with a placeholder for its action, since the syntax needs them all.
        for rule in (*found, *(rule for rule, _ in variants)):
            yield rule._replace(action=syntax.read)
        if header := self._header_fields():
            yield Rule((header[0] + header[1]).marker(), Action.OPEN_CONTENT, Place.BETWEEN_PARTS)

    def start(self, reply_format: ReplyFormat) -> CallStart | None:
        """The text that opens a call after the generation prompt, if it has the tool's name."""
        probes, head = self._probes, self._layout.head
        if NAME not in (self.first + head).atoms:
            return None
        plain = str(self.first + head)
        reasoned = probes.reply("", THOUGHT, [ONE_ARGUMENT]) or Gap()
        closing = reply_format.reasoning.closing_text if reply_format.reasoning else ""
        after_reasoning = closing + plain
        if REASONING in reasoned.atoms:
            after_reasoning = str(
                self._layout.gaps_around(reasoned.after(REASONING), probes)[0] + head
            )
        whole = probes.gap(probes.text(calls=[ONE_ARGUMENT]) or "")
        rendered = str(self._layout.gaps_around(whole, probes)[0] + head)
        if rendered.startswith(probes.prompt):
            exact = rendered[len(probes.prompt) :]
            if not reply_format.opens_reasoning(probes.prompt):
                plain = exact
            elif closing.strip() in exact:
                after_reasoning = exact
        before_name, answer = (self.first + head).before(NAME), probes.reply(ANSWER) or Gap()
        return CallStart(
            plain, after_reasoning, answer.shared_start(before_name) < len(before_name)
        )

    def _trigger(self, opening: Gap, place: Place) -> Rule:
        """A rule with the least of an opening that shows it to be a call's, even a broken one's."""
        if _is_distinct(opening):
            return Rule(opening.before(*SLOTS).through_first_tag().marker(), Action.SKIP)
        if opening.has_tag:
            return Rule(opening.through_first_tag().marker(), Action.SKIP, place)
        starts = [self._layout.start, *([self.closing] if self._layout.margins != (0, 0) else [])]
        marker = opening.marker(starts) if opening else self._layout.start.marker()
        return Rule(marker, Action.SKIP, place, needs_tools=place is not Place.AFTER_CALL)

    def _variants(self) -> Iterator[tuple[Rule, Marker]]:
        """Openings that differ from the template's as models' often do, each with its trigger."""
        if header := self._header_fields():
            field, last = header
            recipient = self.first[: len(self.first.before(NAME)) + 1]
            marker = Marker(
                rf"(?:{field.pattern()}{SPACE})?{recipient.pattern()}(?![\w.:/-])"
                rf"(?:[\w ]|<[^<>\s]{{1,40}}>){{0,60}}?{last.pattern()}"
            )
            yield Rule(marker, Action.SKIP, Place.BETWEEN_PARTS), marker
        elif not self.first and (head := self._layout.head):
            # A bare object may follow a control token, and may use either key for its arguments.
            token = f"(?:{self._probes.controls.pattern}{SPACE})?"
            pattern = re.sub("arguments|parameters", "(?:arguments|parameters)", head.pattern())
            trigger = Rule(Marker(token + pattern), Action.SKIP, Place.BETWEEN_PARTS, True)
            yield trigger, Marker(token + r"(?P<ahead>\{)")

    def _header_fields(self) -> tuple[Gap, Gap] | None:
        """For a call that is a message with a header: its field after the name, and its last tag.

        The two fields may come in either order, and a message with only that field is content.
        """
        rest = self.first.after(NAME)
        is_header = len(rest) > 2 and is_tag(rest.atoms[0]) and is_tag(rest.atoms[-1])
        if not is_header or NAME in rest.atoms or _is_distinct(self.first):
            return None
        return rest[:2], rest[-1:]

    def _syntax(
        self, openings: list[Marker], next_calls: list[Marker], turn_ends: Sequence[Marker]
    ) -> CallSyntax:
        has_own_tag = _has_markup(self.closing)
        # A closing such as ")" is too common to end a call, so what follows it is checked too.
        ahead = []
        if self.next is not None and self.group_closing and not has_own_tag:
            ahead = [self.next + self._layout.head[:1], self.group_closing]
        following = [self.closing + gap for gap in ahead] or [self.closing]
        tagged = self.closing if has_own_tag else self.group_closing or self.closing
        return CallSyntax(
            openings=tuple(openings),
            arguments=self._layout.reader(self.next or self.first, following),
            closing=self.closing.marker(ahead) if self.closing or ahead else None,
            group_closing=self.group_closing.marker() if self.group_closing else None,
            closing_tag=self._closing_tag(tagged) if _has_markup(tagged) else None,
            has_own_closing_tag=has_own_tag,
            next_calls=tuple(next_calls),
            turn_ends=tuple(turn_ends),
        )

    def _closing_tag(self, closing: Gap) -> Marker:
        """The last tag of a closing, or all of it if a call has that tag elsewhere too."""
        last = closing.pieces()[-1]
        is_enough = last.has_tag and self._single.atoms.count(last.atoms[0]) == 1
        return (last if is_enough else closing).marker()


def _is_distinct(opening: Gap) -> bool:
    """Whether an opening shows that it is a call's before it gets to the tool's name."""
    return _has_markup(opening.before(*SLOTS))


def _has_markup(gap: Gap) -> bool:
    return gap.has_tag or "<" in gap.atoms
