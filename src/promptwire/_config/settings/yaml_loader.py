"""A YAML loader that produces only the types that JSON has.

PyYAML reads 010 as 8, 1:30 as 90 and `no` as false, and keeps the last of two equal keys. Here
such values stay as they were written, so that the field's type decides, and a repeat is an error.
"""

import itertools
import re

import yaml

# A few nested aliases can expand to more values than fit in memory.
MAX_VALUES = 200_000

_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_KINDS = ("null", "bool", "int", "float", "str", "timestamp", "value", "merge", "seq", "map")
_TAGS = {f"tag:yaml.org,2002:{kind}": kind for kind in _KINDS}


def load_yaml(text: str) -> object:
    """Load one document. Invalid YAML raises `yaml.YAMLError`, and a cycle `RecursionError`."""
    counter = itertools.count(1)

    def build(node: yaml.Node) -> object:
        if next(counter) > MAX_VALUES:
            raise _error(f"it stands for more than {MAX_VALUES:,} values", node)
        if node.tag not in _TAGS:
            raise _error(f"the tag {node.tag[:100]!r} is not supported", node)
        if isinstance(node, yaml.SequenceNode):
            return [build(item) for item in node.value]
        if isinstance(node, yaml.ScalarNode):
            return _scalar(_TAGS[node.tag], node.value)
        merged: dict[str, object] = {}
        own: dict[str, object] = {}
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _error("a key is not text", key)
            if key.value in own:
                raise _error(f"{key.value[:100]!r} is given twice", key)
            value = build(item)
            if _TAGS.get(key.tag) != "merge":
                own[key.value] = value
                continue
            for part in value if isinstance(value, list) else [value]:
                if not isinstance(part, dict):
                    raise _error("<< takes only mappings", key)
                merged = part | merged
        return merged | own

    root = yaml.compose(text, yaml.SafeLoader)
    return None if root is None else build(root)


def _scalar(kind: str, text: str) -> object:
    if kind == "null":
        return None
    if kind == "bool":
        return {"true": True, "false": False}.get(text.lower(), text)
    if kind in ("int", "float") and _JSON_NUMBER.fullmatch(text):
        return int(text) if text.lstrip("-").isdigit() else float(text)
    return text


def _error(problem: str, node: yaml.Node) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
