"""The syntaxes of a call's arguments: one object, or a row of keys and values."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

from promptwire.preprocess._chat.render import arguments_as_dict
from promptwire.preprocess._chat.replies.cursor import Cursor, Marker, Markers, Mismatch, Reading
from promptwire.preprocess._chat.replies.literals import Literals, decode
from promptwire.preprocess._chat.replies.schema import Schema

_MAX_DEPTH = 32


class Call(NamedTuple):
    """A call as the model wrote it. The name and the id are "" if it wrote none."""

    name: str
    arguments: dict[str, object]
    id: str = ""


class ObjectKeys(NamedTuple):
    """The keys of an object that holds a whole call."""

    name: str
    arguments: str
    id: str | None


@dataclasses.dataclass(frozen=True)
class ObjectArguments:
    """Arguments that are one object. With `keys`, they are inside an object that has the name."""

    literals: Literals
    keys: ObjectKeys | None = None

    def read(self, cursor: Cursor, name: str, schemas: Mapping[str, Schema]) -> Reading[Call]:
        value, call_id = (yield from self.literals.read(cursor)), None
        if self.keys and isinstance(value, dict):
            name, call_id = value.pop(self.keys.name, None), value.pop(self.keys.id or "id", None)
            keys = [key for key in (self.keys.arguments, "arguments", "parameters") if key in value]
            # Without such a key the call has no arguments, unless they are beside its name.
            value = value[keys[0]] if keys else None if value.keys() - {"type"} else {}
        return typed_call(name, value, call_id, schemas)


def typed_call(
    name: object, arguments: object, call_id: object, schemas: Mapping[str, Schema]
) -> Call:
    """A call from values that were written with their types, or else `Mismatch`."""
    arguments = arguments_as_dict(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise Mismatch
    schema = schemas.get(name, Schema())
    typed = {key: schema.property(key).from_value(value) for key, value in arguments.items()}
    return Call(name, typed, str(call_id or ""))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairArguments:
    """Arguments that are keys and values in a row, as in `a=1, b=2` or in XML-like tags."""

    key: Marker
    """All that comes before a value, with the group `key`."""
    typed_key: Marker | None = None
    """The same for a value that is not a string, if the format tells the two apart."""
    text_end: Marker
    """The end of a value that is plain text, with what must follow it as `ahead`."""
    next_call: Marker
    """The start of another call. Inside a value, it shows that the value was never closed."""
    padding: tuple[str, str] = ("", "")
    """The whitespace that the template puts before and after plain text."""
    unescape: Callable[[str], str] = str
    literals: Literals | None = None
    """The syntax of values, if strings have quotes. Otherwise every value is plain text."""
    literal_end: Marker | None = None
    text_quote: Marker | None = None
    """The quote of a string that the template prints as plain text, with nothing escaped."""
    item_key: str | None = None
    """The key of an array's items, if arrays and objects are nested pairs."""

    def read(self, cursor: Cursor, name: str, schemas: Mapping[str, Schema]) -> Reading[Call]:
        pairs = yield from self._read_pairs(cursor, schemas.get(name, Schema()), 0)
        if len(dict(pairs)) < len(pairs):
            raise Mismatch
        return Call(name, dict(pairs))

    @cached_property
    def _text_stops(self) -> Markers:
        return Markers(self.text_end, self.next_call)

    def _read_pairs(
        self, cursor: Cursor, parent: Schema, depth: int
    ) -> Reading[list[tuple[str, object]]]:
        pairs = []
        while found := (yield from cursor.accept(self.key, self.typed_key)):
            key = found.groups["key"].strip()
            is_item = depth and key == self.item_key and "object" not in parent.types()
            schema = parent.items() if is_item else parent.property(key)
            if self.typed_key:
                text = yield from self._read_text(cursor, key)
                value = schema.from_value(text if found.marker is self.key else decode(text))
            else:
                value = yield from self._read_value(cursor, key, schema, depth)
            pairs.append((key, value))
        return pairs

    def _read_value(self, cursor: Cursor, key: str, schema: Schema, depth: int) -> Reading[object]:
        if self.literals:
            if (yield from cursor.accept(self.text_quote)):
                return schema.from_value((yield from self._read_text(cursor, key)))
            value = yield from self.literals.read(cursor)
            if self.literal_end:
                yield from cursor.expect(self.literal_end)
            return schema.from_value(value)
        types = schema.types() if self.item_key else set()
        may_nest = self.item_key and "string" not in types and depth < _MAX_DEPTH
        if may_nest and (yield from cursor.peek(self.key)):
            pairs = yield from self._read_pairs(cursor, schema, depth + 1)
            yield from cursor.expect(self.text_end)
            is_array = "object" not in types and all(name == self.item_key for name, _ in pairs)
            return [value for _, value in pairs] if is_array else dict(pairs)
        text = yield from self._read_text(cursor, key)
        if not text and "string" not in types and types & {"array", "object"}:
            return [] if "array" in types else {}
        return schema.from_text(text)

    def _read_text(self, cursor: Cursor, key: str) -> Reading[str]:
        pieces: list[str] = []
        while found := (yield from cursor.until(self._text_stops, pieces.append)):
            if found.marker is self.next_call:
                break
            end = cursor.take(found.length)
            if found.groups.get("key", key).strip() == key:
                before, after = self.padding
                return self.unescape("".join(pieces).removeprefix(before).removesuffix(after))
            pieces.append(end)
        raise Mismatch
