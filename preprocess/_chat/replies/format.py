"""A reply format: the markers that divide a reply into reasoning, content and tool calls."""

import dataclasses
import enum
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple, TypeAlias

import regex

from promptwire.preprocess._chat.replies.calls import Section
from promptwire.preprocess._chat.replies.cursor import Cursor, Marker, Markers, Reading
from promptwire.preprocess._chat.replies.schema import Schema

SectionReader: TypeAlias = Callable[[Cursor, Mapping[str, Schema]], Reading[Section]]


class Place(enum.IntEnum):
    """Where a reply has got to. A rule for one place also holds in those with higher values."""

    IN_TEXT = 0
    BETWEEN_PARTS = 1
    """At the start, or after a marker, with only whitespace since."""
    AFTER_CALL = 2


class Action(enum.Enum):
    SKIP = enum.auto()
    OPEN_CONTENT = enum.auto()
    OPEN_REASONING = enum.auto()
    END_TURN = enum.auto()


class Rule(NamedTuple):
    """What a marker means, and where."""

    marker: Marker
    action: Action | SectionReader
    place: Place = Place.IN_TEXT
    needs_tools: bool = False
    """The marker could be ordinary text, so it counts only if the chat offers tools."""
    is_fallback: bool = False
    """The rule counts only where no other matches."""


class Reasoning(NamedTuple):
    """The markers of reasoning. With no opening, it is whatever comes before the closing."""

    opening: Marker | None
    closing: Marker
    place: Place = Place.IN_TEXT
    closing_text: str = ""


class CallStart(NamedTuple):
    """The text after a generation prompt that makes the model write a call, up to its arguments.

    It has a slot for the tool's name, and may have one for the call's id.
    """

    plain: str
    after_reasoning: str
    """The same, for a prompt that has opened the reasoning."""
    forces_call: bool
    """Whether the text before the name already rules out an answer."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """How one template writes replies. Of two rules that match, the first counts."""

    controls: re.Pattern[str]
    turn_end: Marker
    reasoning: Reasoning | None = None
    rules: tuple[Rule, ...] = ()
    """The rules for all but reasoning and calls."""
    call_rules: tuple[Rule, ...] = ()
    call_start: CallStart | None = None
    padding: tuple[str, str] = ("", "")
    """The whitespace that the template puts before and after a plain answer."""
    default_fields: Mapping[str, object] = dataclasses.field(default_factory=dict)
    has_unknown_reasoning: bool = False
    """The template prints reasoning, in a way that could not be derived."""
    unknown_call_tag: str = ""
    """A tag that the template prints only for calls, if their format could not be derived."""

    @property
    def is_plain(self) -> bool:
        """Whether a reply is all content."""
        return not (self.reasoning or self.rules or self.call_rules)

    def opens_reasoning(self, prompt: str) -> bool:
        """Whether a reply starts inside reasoning. Only the end of the prompt is read."""
        return bool(self._open_reasoning and self._open_reasoning.search(prompt[-200:]))

    @cached_property
    def _open_reasoning(self) -> regex.Pattern | None:
        opening = self.reasoning and self.reasoning.opening
        return regex.compile(rf"(?:{opening.pattern})\s*\Z") if opening else None

    def rules_for(self, *, calls: bool, has_tools: bool) -> "Rules":
        """The rules that hold for one prompt."""
        if (calls, has_tools) not in self._rule_sets:
            rules = [Rule(self.turn_end, Action.END_TURN)]
            if self.reasoning and self.reasoning.opening:
                rules.append(
                    Rule(self.reasoning.opening, Action.OPEN_REASONING, self.reasoning.place)
                )
            rules += self.rules
            rules += [r for r in self.call_rules if calls and (has_tools or not r.needs_tools)]
            rules.sort(key=lambda rule: rule.is_fallback)
            self._rule_sets[calls, has_tools] = Rules(rules, self)
        return self._rule_sets[calls, has_tools]

    @cached_property
    def _rule_sets(self) -> dict[tuple[bool, bool], "Rules"]:
        return {}


class Rules:
    """Rules, arranged for scanning. Their regexes are compiled here, and not while streaming."""

    def __init__(self, rules: list[Rule], reply_format: ReplyFormat) -> None:
        self.actions = {rule.marker: rule.action for rule in rules}
        self.at = {place: [r.marker for r in rules if r.place <= place] for place in Place}
        self.in_text = Markers(*self.at[Place.IN_TEXT])
        reasoning = reply_format.reasoning
        self.in_reasoning = Markers(reasoning and reasoning.closing, reply_format.turn_end)
        for marker in self.actions:
            _ = marker.compiled
