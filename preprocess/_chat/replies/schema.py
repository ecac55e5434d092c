"""Gives a call's arguments the types that the tool's JSON schema declares."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from promptwire.preprocess._chat.replies.cursor import Mismatch
from promptwire.preprocess._chat.replies.literals import decode

_MAX_ALTERNATIVES = 64
_TYPE_NAMES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


class Schema:
    """The schema of one value. `node` is `None` if the tool does not declare the value."""

    def __init__(self, node: object = None, root: object = None) -> None:
        self._node = node
        self._root = node if root is None else root

    def property(self, key: str) -> "Schema":
        """The schema of an object's value for this key."""
        for node in self._alternatives():
            child = _get(node.get("properties"), key)
            if child is None:
                child = node.get("additionalProperties") or None
            if child is not None:
                return Schema(child, self._root)
        return Schema({} if self._node is not None and self._node is not self._root else None)

    def items(self) -> "Schema":
        """The schema of an array's items."""
        return Schema(
            next((n["items"] for n in self._alternatives() if "items" in n), {}), self._root
        )

    def types(self) -> set[str]:
        """The names of the types that the value may have."""
        names: set[str] = set()
        for node in self._alternatives():
            declared = node.get("type")
            names.update(name for name in _as_list(declared) if isinstance(name, str))
            values = _as_list(node.get("enum")) + ([node["const"]] if "const" in node else [])
            names.update(_TYPE_NAMES.get(type(value), "string") for value in values)
            if node.get("nullable"):
                names.add("null")
        return names

    def from_text(self, text: str) -> object:
        """The value of text that has no quotes. It stays a string if it fits no other type."""
        types = self.types()
        if self._node is None or types == {"string"}:
            return text
        if "boolean" in types and text.strip().lower() in ("true", "false"):
            return text.strip().lower() == "true"
        with suppress(Mismatch):
            value = decode(text)
            name = _TYPE_NAMES[type(value)]
            if name != "string" and (name in types or not types):
                return value
            if name == "integer" and "number" in types:
                return value
            if isinstance(value, float) and value.is_integer() and "integer" in types:
                return int(value)
            if name == "integer" and value in (0, 1) and types == {"boolean"}:
                return bool(value)
            if value is None and "string" not in types:
                return None
        return text

    def from_value(self, value: object) -> object:
        """A value that was written with its type. A string is converted if none is allowed."""
        if isinstance(value, str) and (types := self.types()) and "string" not in types:
            return self.from_text(value)
        return value

    def _alternatives(self) -> Iterator[Mapping[str, object]]:
        """This schema, and those that it refers to or combines. References may form a cycle."""
        nodes = [self._node]
        for node in nodes:
            if isinstance(node, Mapping) and len(nodes) <= _MAX_ALTERNATIVES:
                yield node
                for key in ("anyOf", "oneOf", "allOf"):
                    nodes += _as_list(node.get(key))
                if isinstance(reference := node.get("$ref"), str):
                    target = self._root
                    for step in reference.split("/")[1:]:
                        target = _get(target, step)
                    nodes.append(target)


def schemas_of(tools: Sequence[Mapping[str, object]] | None) -> dict[str, Schema]:
    """The schema of each tool's arguments, by the tool's name."""
    functions = (tool.get("function", tool) for tool in tools or ())
    return {
        name: Schema(_get(function, "parameters") or _get(function, "input_schema"))
        for function in functions
        if isinstance(name := _get(function, "name"), str)
    }


def _get(node: object, key: str) -> object:
    return node.get(key) if isinstance(node, Mapping) else None


def _as_list(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
