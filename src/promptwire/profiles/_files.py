"""Reading a profile's settings from YAML, JSON or TOML."""

import codecs
import json
import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from promptwire.inputs._errors import InputError
from promptwire.inputs._values import check_text, describe

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 200_000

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
    return yaml.load(text, _Loader)


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key[:100]!r} is given twice")
        mapping[key] = value
    return mapping


def _check_tree(root: dict[Any, Any], place: str) -> None:
    # A few YAML aliases can stand for a cycle, or for more values than memory holds.
    level: list[Any] = [root]
    count = 0
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for node in level:
            if isinstance(node, str):
                check_text(node, f"a string in {place}")
            elif isinstance(node, dict):
                below += [*node, *node.values()]
            elif isinstance(node, list):
                below += node
            if count + len(below) > MAX_VALUES:
                raise InputError(f"{place} holds more than {MAX_VALUES:,} values")
        if not below:
            return
        level, count = below, count + len(below)
    raise InputError(f"{place} is nested deeper than {MAX_DEPTH} levels")


class _Loader(yaml.BaseLoader):
    """YAML with JSON's types alone.

    YAML 1.1 reads 010 as 8, 1:30 as 90 and `no` as false. Here they stay as they were written,
    and the field's type decides.
    """

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> Any:
        text = super().construct_scalar(node)
        if not isinstance(node, yaml.ScalarNode) or node.style or node.tag == _TEXT_TAG:
            return text
        if text.lower() in _WORDS:
            return _WORDS[text.lower()]
        return json.loads(text) if _JSON_NUMBER.fullmatch(text) else text

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag not in _TAGS:
            problem = f"the tag {node.tag[:100]!r} is not supported"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return super().construct_object(node, deep=True)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        own: dict[str, Any] = {}
        for key, value_node in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in own:
                twice = isinstance(key, yaml.ScalarNode)
                problem = f"{key.value[:100]!r} is given twice" if twice else "a key is not text"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            value = self.construct_object(value_node)
            if key.value == "<<" and isinstance(value, dict):
                merged |= value
            else:
                own[key.value] = value
        return merged | own


_Loader.DEFAULT_SCALAR_TAG = "?"
_TEXT_TAG = "tag:yaml.org,2002:str"
_TAGS = ("?", _TEXT_TAG, _Loader.DEFAULT_SEQUENCE_TAG, _Loader.DEFAULT_MAPPING_TAG)
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
