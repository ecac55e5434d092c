"""Reads settings from YAML, JSON or TOML, with limits on size and nesting."""

import math
import os
import tomllib
from pathlib import Path

import yaml

from promptwire._config.settings.yaml_loader import load_yaml
from promptwire.inputs import InputError
from promptwire.inputs._json import decode_text, parse
from promptwire.inputs._values import check_text, describe

MAX_BYTES = 2**20
MAX_DEPTH = 32

_FORMATS = {".json": "JSON", ".toml": "TOML"}


def read_settings(path: str | os.PathLike[str]) -> dict[str, object]:
    """Read the mapping in a file. It is YAML, unless its suffix is .json or .toml."""
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    return parse_settings(data, _FORMATS.get(Path(path).suffix.lower(), "YAML"), os.fspath(path))


def parse_settings(data: bytes | str, kind: str, source: str) -> dict[str, object]:
    """Parse a mapping of `kind` "YAML", "JSON" or "TOML". Errors name it as `source`."""
    if len(data) > MAX_BYTES:
        raise InputError(f"{source} is larger than {MAX_BYTES:,} bytes, the limit for settings")
    text = decode_text(data, source)
    try:
        if kind == "JSON":
            value = parse(text, source, allow_nan=True)  # _check_tree refuses NaN in any format.
        else:
            value = tomllib.loads(text) if kind == "TOML" else load_yaml(text)
    except InputError:
        raise
    except RecursionError:
        raise InputError(f"{source} is nested deeper than {MAX_DEPTH} levels") from None
    except yaml.MarkedYAMLError as error:
        line = "" if error.problem_mark is None else f" (line {error.problem_mark.line + 1})"
        raise InputError(f"{source} is not valid YAML: {error.problem}{line}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{source} is not valid {kind}: {reason}") from None
    if value is None and kind == "YAML":
        return {}
    if not isinstance(value, dict):
        raise InputError(f"{source} must hold names with their values, not {describe(value)}")
    _check_tree(value, source)
    return value


def _check_tree(root: dict[str, object], source: str) -> None:
    level: list[object] = [root]
    for _ in range(MAX_DEPTH + 1):
        below: list[object] = []
        for node in level:
            if isinstance(node, str):
                check_text(node, f"a string in {source}")
            elif isinstance(node, float) and not math.isfinite(node):
                raise InputError(f"{source} has a number that is not finite")
            elif isinstance(node, dict):
                below += [*node, *node.values()]
            elif isinstance(node, list):
                below += node
        if not below:
            return
        level = below
    raise InputError(f"{source} is nested deeper than {MAX_DEPTH} levels")
