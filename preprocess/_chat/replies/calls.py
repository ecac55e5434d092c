"""Reads one tool call, and finds the end of one that is broken."""

import dataclasses
import re
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from promptwire.preprocess._chat.replies.arguments import Call, ObjectArguments, PairArguments
from promptwire.preprocess._chat.replies.cursor import Cursor, Marker, Markers, Mismatch, Reading
from promptwire.preprocess._chat.replies.schema import Schema
from promptwire.preprocess._parsed import ErrorKind, ParseError


class Section(NamedTuple):
    """What was read from one opening marker on."""

    calls: tuple[Call, ...] = ()
    error: ParseError | None = None
    fields: Mapping[str, object] = {}
    """Further keys of the message, which only a response template gives."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """How a template writes a call. Its markers may have the groups `name` and `id`."""

    openings: tuple[Marker, ...]
    """Each text that can come before the arguments. The first call's may differ from the rest."""
    arguments: ObjectArguments | PairArguments
    closing: Marker | None
    """The text after the arguments."""
    group_closing: Marker | None
    """The text after the last call of a group."""
    closing_tag: Marker | None
    """The part of these two that ends even a broken call."""
    has_own_closing_tag: bool
    """Whether each call has that tag, and not only the last."""
    next_calls: tuple[Marker, ...]
    """What shows, after a broken call, that another has begun."""
    turn_ends: tuple[Marker, ...]

    def read(self, cursor: Cursor, schemas: Mapping[str, Schema]) -> Reading[Section]:
        """Consume the call that opens at the cursor."""
        cursor.mark()
        try:
            call = yield from self._read_call(cursor, schemas)
        except Mismatch:
            cursor.rewind()
            return Section(error=(yield from self._read_broken_call(cursor)))
        cursor.forget_mark()
        return Section((call,))

    def _read_call(self, cursor: Cursor, schemas: Mapping[str, Schema]) -> Reading[Call]:
        groups = (yield from cursor.expect(*self.openings)).groups
        name = groups.get("name") or _name_in_id(groups.get("id", ""), schemas)
        call = yield from self.arguments.read(cursor, name, schemas)
        if self.closing:
            groups |= (yield from cursor.expect(self.closing)).groups
        if not (name := call.name or groups.get("name", "")):
            raise Mismatch
        return Call(name, call.arguments, call.id or groups.get("id", ""))

    @cached_property
    def _broken_call_ends(self) -> Markers:
        return Markers(self.closing_tag, *self.turn_ends, *self.next_calls)

    def _read_broken_call(self, cursor: Cursor) -> Reading[ParseError]:
        opening = yield from cursor.peek(*self.openings, *self.next_calls)
        pieces = [cursor.take(max(opening.length if opening else 0, 1))]
        found = yield from cursor.until(self._broken_call_ends, pieces.append)
        kind: ErrorKind = "unclosed_call"
        if found and found.marker is self.closing_tag:
            kind = "invalid_arguments"
            pieces.append(cursor.take(found.length))
            if self.has_own_closing_tag and self.group_closing:
                pieces.append((yield from cursor.take_all()))
                if found := (yield from cursor.peek(self.group_closing)):
                    pieces.append(cursor.take(found.length))
        elif found:
            is_last = found.marker in self.turn_ends
            if not (self.closing_tag if is_last else self.has_own_closing_tag):
                kind = "invalid_arguments"
        return ParseError(kind, "".join(pieces))


def _name_in_id(call_id: str, schemas: Mapping[str, Schema]) -> str:
    """The tool that an id such as `tools.search:0` names, for formats that write only the id."""
    words = re.split(r"[.:/]", call_id)
    spans = (re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", call_id) for name in schemas)
    offered = max((span[0] for span in spans if span), key=len, default="")
    return offered or (words[-2] if len(words) > 2 else "")
