"""Reads values that are written as JSON, as Python, or as JSON with other quotes."""

import ast
import json
import re
from contextlib import suppress

from promptwire.inputs import InputError
from promptwire.inputs._json import parse
from promptwire.preprocess._chat.replies.cursor import Cursor, Marker, Markers, Mismatch, Reading

_MAX_DEPTH = 100
_SCALAR = re.compile(r"[\w.+-]*")
_WORD_START = Marker(r"\w", can_grow=False)
_BRACKET = Marker.of_texts("[]{}()")
_ESCAPE = Marker(r"\\.", r"\\", can_grow=False)
_BARE_KEY = re.compile(r"(?<=[{,])([^{}\[\],:]+):")
_CONSTANTS = {"true": True, "false": False, "null": None}


class Literals:
    """One syntax of values.

    Args:
        controls: Matches the control tokens, which no value has outside a string.
        is_json: Whether only JSON is valid. Otherwise Python's literals are, too.
        raw_quote: A further quote, inside which nothing is escaped. With it, keys need no quotes.
    """

    def __init__(self, controls: re.Pattern[str], *, is_json: bool, raw_quote: str = "") -> None:
        self._is_json, self._raw_quote = is_json, raw_quote
        quotes = ['"', raw_quote] if is_json or raw_quote else ['"', "'"]
        self._quote = Marker.of_texts(quotes)
        self._string_ends = {
            quote: Markers(Marker.of_texts([quote]), None if quote == raw_quote else _ESCAPE)
            for quote in filter(None, quotes)
        }
        self._controls = controls
        self._stops = Markers(self._quote, _BRACKET)

    def read(self, cursor: Cursor) -> Reading[object]:
        """Consume one value. Raises `Mismatch` if there is none."""
        yield from cursor.take_all()
        if not (yield from cursor.peek(self._quote, _BRACKET)):
            return decode((yield from cursor.take_all(_SCALAR)), is_json=self._is_json)
        source: list[str] = []
        depth = 0
        while depth or not source:
            outside: list[str] = []
            found = yield from cursor.until(self._stops, outside.append)
            # Failing early keeps the time linear if many calls in a row are broken.
            if not found or depth > _MAX_DEPTH or self._controls.search("".join(outside)):
                raise Mismatch
            between, mark = "".join(outside), cursor.take(found.length)
            if self._raw_quote and source:
                between = _BARE_KEY.sub(_quote_key, source.pop() + between)
            if found.marker is _BRACKET:
                depth += 1 if mark in "[{(" else -1
            else:
                mark = yield from self._read_string(cursor, mark)
            # The last character stays apart, since it shows whether a key follows.
            source += [between + mark[:-1], mark[-1]]
            if depth < 0:
                raise Mismatch
        return decode("".join(source), is_json=self._is_json)

    def _read_string(self, cursor: Cursor, quote: str) -> Reading[str]:
        """Consume the rest of a string, and return it as source text."""
        pieces: list[str] = []
        while found := (yield from cursor.until(self._string_ends[quote], pieces.append)):
            mark = cursor.take(found.length)
            if found.marker is _ESCAPE:
                pieces.append(mark)
            elif (yield from cursor.peek(_WORD_START)):
                break
            elif quote == self._raw_quote:
                return json.dumps("".join(pieces), ensure_ascii=False)
            else:
                text = "".join(pieces)
                return quote + (text if self._is_json else text.replace("\n", "\\n")) + quote
        raise Mismatch


def decode(source: str, *, is_json: bool = False) -> object:
    """The value that a text spells. Raises `Mismatch` if it spells none that JSON could hold."""
    with suppress(InputError):
        return parse(source, "arguments")
    if not is_json:
        # Python warns of an unknown escape, and then keeps its backslash.
        source = re.sub(r"""(\\[\\'"abfnrtvxuU0-7\n])|\\""", lambda m: m[1] or r"\\", source)
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError, InputError):
            value = _evaluate(ast.parse(source.strip(), mode="eval").body)
            return parse(json.dumps(value), "arguments")
    raise Mismatch


def _evaluate(node: ast.expr | None) -> object:
    """Like `ast.literal_eval`, but it knows JSON's constants, and takes only JSON's types."""
    match node:
        case ast.Constant(value=str() | int() | float() | None as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.Name(id=name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_evaluate(item) for item in items]
        case ast.Dict(keys=keys, values=values):
            return {str(_evaluate(k)): _evaluate(v) for k, v in zip(keys, values, strict=True)}
    raise ValueError("not a literal")


def _quote_key(match: re.Match[str]) -> str:
    return json.dumps(match[1].strip()) + ":"
