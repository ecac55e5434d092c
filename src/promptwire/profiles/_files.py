"""Reading a profile's settings from YAML, JSON or TOML."""

import codecs
import json
import math
import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from promptwire.inputs import InputError
from promptwire.inputs._values import check_text, describe
from promptwire.profiles._yaml import load_yaml

MAX_BYTES = 2**20
MAX_DEPTH = 32

_FORMATS = {".json": "JSON", ".toml": "TOML", ".yaml": "YAML", ".yml": "YAML"}


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The mapping in a file, whose suffix tells its format. Without one, YAML takes JSON too."""
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    return parse_settings(data, _FORMATS.get(Path(path).suffix.lower(), "YAML"), os.fspath(path))


def parse_settings(data: bytes | str, kind: str, place: str) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise InputError(f"{place} is larger than {MAX_BYTES:,} bytes, the limit for settings")
    text = data.removeprefix("\ufeff") if isinstance(data, str) else _decode(data, place)
    try:
        value = _parse(text, kind)
    except RecursionError:
        raise InputError(f"{place} is nested deeper than {MAX_DEPTH} levels") from None
    except yaml.MarkedYAMLError as error:
        line = "" if error.problem_mark is None else f" (line {error.problem_mark.line + 1})"
        raise InputError(f"{place} is not valid YAML: {error.problem}{line}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{place} is not valid {kind}: {reason}") from None
    if value is None and kind == "YAML":
        return {}
    if not isinstance(value, dict):
        raise InputError(f"{place} must hold names with their values, not {describe(value)}")
    _check_tree(value, place)
    return value


def _decode(data: bytes, place: str) -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{place} is not UTF-8 text (line {line}); save it as UTF-8") from None


def _parse(text: str, kind: str) -> object:
    if kind == "JSON":
        return json.loads(text, object_pairs_hook=_without_repeats)
    if kind == "TOML":
        return tomllib.loads(text)
    return load_yaml(text)


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key[:100]!r} is given twice")
        mapping[key] = value
    return mapping


def _check_tree(root: dict[str, Any], place: str) -> None:
    level: list[Any] = [root]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for node in level:
            if isinstance(node, str):
                check_text(node, f"a string in {place}")
            elif isinstance(node, float) and not math.isfinite(node):
                raise InputError(f"{place} has a number that is not finite")
            elif isinstance(node, dict):
                below += [*node, *node.values()]
            elif isinstance(node, list):
                below += node
        if not below:
            return
        level = below
    raise InputError(f"{place} is nested deeper than {MAX_DEPTH} levels")
