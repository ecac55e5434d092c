"""Divides the text of one reply into reasoning, content and tool calls, as it arrives."""

import json
import re
import sys
from collections.abc import Mapping

from blake3 import blake3

from promptwire.preprocess._chat.replies.calls import Section
from promptwire.preprocess._chat.replies.cursor import Cursor, Found, Reading
from promptwire.preprocess._chat.replies.format import Action, Place, ReplyFormat
from promptwire.preprocess._chat.replies.schema import Schema
from promptwire.preprocess._parsed import ParsedReply, ParseError, ReplyParts


class _Text:
    """Text that grows. Whitespace is held back until more follows, so that it can be dropped."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.spaces: list[str] = []
        self._sent = 0

    def write(self, text: str) -> None:
        if body := text.rstrip():
            self.pieces.append("".join(self.spaces) + body)
            self.spaces = []
        if len(body) < len(text):
            self.spaces.append(text[len(body) :])

    def take_new(self) -> str:
        new, self._sent = self.pieces[self._sent :], len(self.pieces)
        return "".join(new)

    def __str__(self) -> str:
        return "".join(self.pieces)


class Scanner:
    """Parses the text of one reply.

    Args:
        reply_format: The template's format.
        schemas: The schema of each tool that the chat offers.
        calls: Whether to parse calls.
        in_reasoning: Whether the prompt has opened the reasoning.
    """

    def __init__(
        self,
        reply_format: ReplyFormat,
        schemas: Mapping[str, Schema],
        *,
        calls: bool = True,
        in_reasoning: bool = False,
    ) -> None:
        self.cursor = Cursor(reply_format.controls)
        self.visible_length = sys.maxsize
        """Where a stop string cut the text. Markers and calls still count beyond it."""
        self.last_token_start = sys.maxsize
        """Where the last token starts, if it is special. It ended the reply, so it is no text."""
        self.errors: list[ParseError] = []
        self._format, self._schemas, self._parses_calls = reply_format, schemas, calls
        self._rules = reply_format.rules_for(calls=calls, has_tools=bool(schemas))
        self._content, self._reasoning = _Text(), _Text()
        self._calls: list[dict[str, object]] = []
        self._calls_sent = 0
        self._call_hash = blake3()
        self._fields = dict(reply_format.default_fields)
        self._has_parts = in_reasoning
        self._steps = self._scan(in_reasoning)

    def feed_text(self, text: str) -> None:
        """Add text that a template wrote, so that every control token in it is real."""
        self.cursor.feed(text, [token.start() for token in self._format.controls.finditer(text)])

    def advance(self, *, at_end: bool = False) -> ReplyParts:
        """Parse what the cursor has been fed, and return what is new."""
        self.cursor.has_ended = at_end
        next(self._steps, None)
        calls, self._calls_sent = self._calls[self._calls_sent :], len(self._calls)
        return ReplyParts(self._content.take_new(), self._reasoning.take_new(), tuple(calls))

    def result(self) -> ParsedReply:
        """The whole reply, once it has ended."""
        message = self._fields | {"role": "assistant", "content": str(self._content)}
        if reasoning := str(self._reasoning):
            message["reasoning_content"] = reasoning
        if self._calls:
            message["tool_calls"] = self._calls
        return ParsedReply(message, tuple(self.errors))

    def write_reasoning(self, text: str) -> None:
        self._reasoning.write(text if self._reasoning.pieces else text.lstrip())

    def _scan(self, in_reasoning: bool) -> Reading[None]:
        cursor, rules, reasoning = self.cursor, self._rules, self._format.reasoning
        if in_reasoning:
            yield from self._read_reasoning()
        elif reasoning and not reasoning.opening:
            yield from self._read_unopened_reasoning()
        place = Place.BETWEEN_PARTS
        while True:
            found = None
            if place is not Place.IN_TEXT:
                self._on_content((yield from cursor.take_all()))
                found = yield from cursor.peek(*rules.at[place])
            found = found or (yield from cursor.until(rules.in_text, self._on_content))
            if found is None:
                break
            place = yield from self._follow(found)
        self._finish_content()

    def _follow(self, found: Found) -> Reading[Place]:
        """Consume a marker and the part that it opens."""
        cursor, action = self.cursor, self._rules.actions[found.marker]
        if not isinstance(action, Action):
            self._add_section((yield from action(cursor, self._schemas)))
            return Place.AFTER_CALL
        cursor.take(found.length)
        if action is Action.END_TURN:
            spaces = yield from cursor.take_all()
            if (yield from cursor.has_more()):
                self._on_content(spaces)
            return Place.BETWEEN_PARTS
        self._has_parts = True
        if action is Action.OPEN_REASONING:
            yield from self._read_reasoning()
        return Place.IN_TEXT if action is Action.OPEN_CONTENT else Place.BETWEEN_PARTS

    def _read_reasoning(self) -> Reading[None]:
        cursor, rules, start = self.cursor, self._rules, len(self._reasoning.pieces)
        # A model that has nothing to think about may go straight on to another part.
        self._on_reasoning((yield from cursor.take_all()))
        first = yield from cursor.peek(*rules.at[Place.BETWEEN_PARTS])
        if first and first.marker is not self._format.turn_end:
            return
        found = yield from cursor.until(rules.in_reasoning, self._on_reasoning)
        if found and found.marker is rules.in_reasoning.markers[0]:
            cursor.take(found.length)
        else:
            text = "".join(self._reasoning.pieces[start:])
            self.errors.append(ParseError("unclosed_reasoning", text))

    def _read_unopened_reasoning(self) -> Reading[None]:
        """Hold the text back until a closing marker shows that it was reasoning."""
        cursor, stops = self.cursor, self._rules.in_reasoning
        cursor.mark()
        found = yield from cursor.until(stops, len)
        cursor.rewind()
        if found and found.marker is stops.markers[0]:
            self._has_parts = True
            yield from self._read_reasoning()

    def _add_section(self, section: Section) -> None:
        if section.error:
            self.errors.append(section.error)
            self._write_content(self._cut(section.error.text, self.visible_length))
            return
        self._has_parts = True
        for key, value in section.fields.items():
            earlier = self._fields.get(key)
            is_repeated = isinstance(earlier, list) and isinstance(value, list)
            self._fields[key] = [*earlier, *value] if is_repeated else value  # type: ignore[misc]
        for name, arguments, call_id in section.calls:
            # A hash gives a session the same ids when it parses the reply again. Some templates
            # take only ids of nine letters and digits.
            earlier_text = "" if self._calls else str(self._reasoning)
            self._call_hash.update(json.dumps([earlier_text, name, arguments]).encode())
            call_id = call_id or self._call_hash.hexdigest()[:9]
            function = {"name": name, "arguments": arguments}
            self._calls.append({"id": call_id, "type": "function", "function": function})

    def _cut(self, text: str, end: int) -> str:
        """The part of the text just consumed that lies before this offset."""
        hidden = self.cursor.offset - end
        return text if hidden <= 0 else text[: max(len(text) - hidden, 0)]

    def _on_reasoning(self, text: str) -> None:
        self.write_reasoning(self._cut(text, min(self.visible_length, self.last_token_start)))

    def _on_content(self, text: str) -> None:
        self._write_content(self._cut(text, min(self.visible_length, self.last_token_start)))

    def _write_content(self, text: str) -> None:
        content = self._content
        if not content.pieces and text.strip():
            text, content.spaces = "".join(content.spaces) + text, []
            text = text.lstrip() if self._has_parts else text.removeprefix(self._format.padding[0])
        content.write(text)

    def _finish_content(self) -> None:
        if not self._has_parts:
            spaces = "".join(self._content.spaces)
            self._content.pieces.append(spaces.removesuffix(self._format.padding[1]))
        if self._format.has_unknown_reasoning or self._may_hold_unknown_call():
            self.errors.append(ParseError("unknown_format", str(self._content)))

    def _may_hold_unknown_call(self) -> bool:
        if self._format.call_rules or not self._parses_calls:
            return False
        text, tag = str(self._content), self._format.unknown_call_tag
        names = (re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text) for name in self._schemas)
        return bool(tag and tag in text) or any(names)
