"""Turns a `response_template`, transformers' description of replies, into a reply format."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

from promptwire.preprocess._chat.replies.arguments import Call, typed_call
from promptwire.preprocess._chat.replies.calls import Section
from promptwire.preprocess._chat.replies.cursor import Cursor, Marker, Markers, Mismatch, Reading
from promptwire.preprocess._chat.replies.format import Action, Reasoning, ReplyFormat, Rule
from promptwire.preprocess._chat.replies.schema import Schema
from promptwire.preprocess._parsed import ParseError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_log = logging.getLogger("promptwire")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_Field = Mapping[str, object]


def with_response_template(
    derived: ReplyFormat,
    template: Mapping[str, object],
    tokenizer: "PreTrainedTokenizerBase",
    *,
    comes_first: bool,
) -> ReplyFormat:
    """A derived format, combined with a response template.

    Reasoning and calls each follow the one that comes first, or the other if that has none.
    """
    reasoning = None
    rules: list[Rule] = []
    call_rules: list[Rule] = []
    for name, field in cast(Mapping[str, _Field], template.get("fields", {})).items():
        opening, closing = _marker(field, "open"), _marker(field, "close")
        if name in _REASONING_FIELDS and closing:
            text = field.get("close")
            reasoning = Reasoning(
                opening, closing, closing_text=text if isinstance(text, str) else ""
            )
        elif name == "content":
            rules += [Rule(opening, Action.OPEN_CONTENT)] if opening else []
            rules += [Rule(closing, Action.END_TURN)] if closing else []
        elif opening:
            reader = _FieldReader(tokenizer, name, field, opening, closing, derived.turn_end)
            (call_rules if name == "tool_calls" else rules).append(Rule(opening, reader.read))
    if not comes_first:
        return dataclasses.replace(
            derived,
            reasoning=derived.reasoning or reasoning,
            rules=(*derived.rules, *rules),
            call_rules=derived.call_rules or tuple(call_rules),
        )
    defaults = cast(_Field, template.get("defaults", {}))
    # The derived rules skip text that may be a part of the response template's markers.
    derived_rules = [rule._replace(is_fallback=True) for rule in derived.rules]
    return dataclasses.replace(
        derived,
        reasoning=reasoning or derived.reasoning,
        rules=(*rules, *derived_rules) if call_rules else (*rules, *derived.rules),
        call_rules=tuple(call_rules) or derived.call_rules,
        default_fields={key: value for key, value in defaults.items() if value},
        has_unknown_reasoning=derived.has_unknown_reasoning and not reasoning,
    )


def _marker(field: _Field, key: str) -> Marker | None:
    """A field's opening or closing. The scanner handles the whitespace around it."""
    if isinstance(pattern := field.get(f"{key}_pattern"), str):
        marker = Marker(pattern.removeprefix(r"\s*"))
        # A marker that matches no text would match for ever.
        return None if marker.compiled.match("") else marker
    texts = field.get(key) or []
    texts = cast(list[str], [texts] if isinstance(texts, str) else texts)
    return Marker.of_texts(text.strip() or text for text in texts) if texts else None


class _FieldReader:
    """Finds the end of one field of a reply, and has transformers parse the field's text."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        name: str,
        field: _Field,
        opening: Marker,
        closing: Marker | None,
        turn_end: Marker,
    ) -> None:
        self._tokenizer, self._name = tokenizer, name
        self._opening, self._closing = opening, closing
        self._stops = Markers(closing, turn_end, opening)
        markers = {"open_pattern": opening.pattern, "close_pattern": closing and closing.pattern}
        own = {key: value for key, value in field.items() if key not in ("open", "close")}
        own = {key: value for key, value in (own | markers).items() if value is not None}
        self._template = {"start_anchor": "\0", "fields": {name: own}}
        self._has_quotes = field.get("content") in ("json", "python-call-list")

    def read(self, cursor: Cursor, schemas: Mapping[str, Schema]) -> Reading[Section]:
        opening = yield from cursor.peek(self._opening)
        pieces = [cursor.take(opening.length if opening else 1)]
        found = yield from cursor.until(self._stops, pieces.append)
        if found and found.marker is self._closing:
            pieces.append(cursor.take(found.length))
        elif self._closing:
            return Section(error=ParseError("unclosed_call", "".join(pieces)))
        text = "".join(pieces)
        try:
            parsed = self._tokenizer.parse_response(text, self._template, prefix="")
            value = cast(_Field, parsed).get(self._name)
            if self._name != "tool_calls":
                return Section(fields={self._name: value} if value else {})
            return Section(tuple(self._calls(value, schemas)))
        except Exception:
            # A response template's parsers may raise any error.
            _log.debug("a reply does not fit the response template", exc_info=True)
            return Section(error=ParseError("invalid_arguments", text))

    def _calls(self, value: object, schemas: Mapping[str, Schema]) -> list[Call]:
        if isinstance(value, list) and value:
            return [call for item in value for call in self._calls(item, schemas)]
        if not isinstance(value, dict):
            raise Mismatch
        function = value.get("function", value)
        arguments = function.get("arguments", function.get("parameters", {}))
        call = typed_call(function["name"], arguments, value.get("id"), schemas)
        if not self._has_quotes:
            schema = schemas.get(call.name, Schema())
            for key, text in call.arguments.items():
                if isinstance(text, str):
                    call.arguments[key] = schema.property(key).from_text(text)
        return [call]
