"""The only text decoder and the only JSON reader, with the matching writer.

Other folders import them from `_json`. They live here because `SamplingParams`, which `_json`
depends on, reads a schema with them.
"""

import json
import math
import re
from typing import Any

from promptwire.inputs._errors import InputError
from promptwire.inputs._keys import describe
from promptwire.inputs._limits import DEFAULT_LIMITS, Limits

_TOKEN = re.compile(r'("(?:[^"\\]++|\\.)*+")(\s*+:)?|[\[\]{}]|-?Infinity|NaN|-?\d[\d.eE+-]*+', re.S)
# Surrogates cannot be written as UTF-8, and `str.splitlines` would break a line at the others.
_UNSAFE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")


def max_value_depth(limits: Limits) -> int:
    """The depth allowed for a whole value. `max_nesting` applies to parts a few levels down."""
    return limits.max_nesting + 8


def dump(tree: object, *, indent: int | None = None, allow_nan: bool = False) -> str:
    """A JSON tree as text that can be written as UTF-8. Without `indent` it is one line."""
    text = json.dumps(tree, ensure_ascii=False, allow_nan=allow_nan, indent=indent)
    return text if text.isascii() else _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def parse(
    source: str | bytes,
    path: str,
    limits: Limits = DEFAULT_LIMITS,
    *,
    first_line: int = 1,
    allow_nan: bool = False,
    lenient: bool = False,
) -> Any:
    """Parse JSON strictly.

    Args:
        source: Text, or bytes that `decode_text` can read.
        path: What an error calls the text, such as a file's name.
        limits: Its `max_nesting` bounds the depth.
        first_line: The number of the first line, if the text is a part of a file.
        allow_nan: Whether to accept `NaN` and `Infinity`.
        lenient: Whether to accept all that `json.loads` does, such as a repeated key.

    Raises:
        InputError: The text is empty, is not JSON, repeats a key or is nested too deeply. The
            message gives the line and the column.
    """
    text = decode_text(source, path)
    # A tagged dict takes three levels of JSON for one of its own.
    max_depth = 3 * max_value_depth(limits) + 8
    try:
        tree = (_LENIENT if lenient else _WITH_NAN if allow_nan else _STRICT).decode(text)
        if text.count("[") + text.count("{") <= max_depth or _is_within(tree, max_depth):
            return tree
    except json.JSONDecodeError as error:
        offset, fault = error.pos, error.msg.removesuffix(" at").removesuffix(" starting")
        fault = fault[0].lower() + fault[1:]
        if not text.strip():
            raise InputError(f"{path} is empty") from None
        raise _error(text, path, first_line, offset, fault) from None
    except (ValueError, RecursionError):
        pass
    raise _error(text, path, first_line, *_locate(text, max_depth, allow_nan))


def decode_text(source: str | bytes, path: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32 as the `json` module does, and drop a byte order mark."""
    if isinstance(source, str):
        return source.removeprefix("\ufeff")
    if not isinstance(source, bytes | bytearray):
        raise InputError(f"{path} must be a string or bytes, not {describe(source)}")
    try:
        return source.decode(json.detect_encoding(source))
    except UnicodeDecodeError as error:
        name = error.encoding.upper().removesuffix("-LE").removesuffix("-BE")
        raise InputError(
            f"{path} is not valid {name} (byte 0x{error.object[error.start]:02X} at offset "
            f"{error.start}); save it as UTF-8"
        ) from None


def _error(text: str, path: str, first_line: int, offset: int, fault: str) -> InputError:
    line = first_line + text.count("\n", 0, offset)
    column = offset - text.rfind("\n", 0, offset)
    return InputError(f"{path} is not valid JSON at line {line}, column {column}: {fault}")


def _to_dict(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members = dict(pairs)
    if len(members) != len(pairs):
        raise ValueError
    return members


def _finite(token: str) -> float:
    number = float(token)
    if not math.isfinite(number):
        raise ValueError
    return number


_STRICT = json.JSONDecoder(object_pairs_hook=_to_dict, parse_float=_finite, parse_constant=_finite)
_LENIENT = json.JSONDecoder()
_WITH_NAN = json.JSONDecoder(object_pairs_hook=_to_dict, parse_float=_finite)


def _is_within(tree: object, max_depth: int) -> bool:
    level = [tree]
    for _ in range(max_depth + 1):
        containers = [node for node in level if isinstance(node, list | dict)]
        if not containers:
            return True
        level = [
            item for node in containers for item in (node.values() if type(node) is dict else node)
        ]
    return False


def _locate(text: str, max_depth: int, allow_nan: bool) -> tuple[int, str]:
    """Find the offset and the cause of a refusal by the decoder's hooks, which know no offset."""
    open_keys: list[set[str]] = []
    for found in _TOKEN.finditer(text):
        token = found[0]
        if token in ("[", "{"):
            open_keys.append(set())
            if len(open_keys) > max_depth:
                return found.start(), "nested deeper than limits.max_nesting allows"
        elif token in ("]", "}"):
            open_keys.pop()
        elif found[2]:
            key = json.loads(found[1])
            if key in open_keys[-1]:
                return found.start(), f"the key {key[:100]!r} appears twice"
            open_keys[-1].add(key)
        elif token in ("NaN", "Infinity", "-Infinity"):
            if not allow_nan:
                return found.start(), f"JSON has no {token}"
        elif not found[1]:
            try:
                _STRICT.raw_decode(token)
            except ValueError:
                return found.start(), "the number is too large"
    return 0, "nested deeper than Python can read"
