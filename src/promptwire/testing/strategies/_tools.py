"""Strategies for tools, and for calls that fit them."""

from collections.abc import Mapping
from dataclasses import dataclass

from hypothesis import strategies as st

from promptwire.testing.strategies._text import texts

_INTEGERS = st.integers(-(2**53), 2**53)
_STRINGS = texts((), 20) | st.sampled_from(["", "007", "true", "null", '"a"', "[1]", "a\\b"])
_VALUES: dict[str, st.SearchStrategy[object]] = {
    "string": _STRINGS,
    "integer": _INTEGERS,
    "number": st.floats(allow_nan=False, allow_infinity=False),
    "boolean": st.booleans(),
    "array": st.lists(_INTEGERS, max_size=3),
    "object": st.dictionaries(st.sampled_from(["a", "size", "x_1"]), _STRINGS | _INTEGERS),
}
# Some names start with another, or are keys of a call or of a schema.
_TOOL_NAMES = st.sampled_from(["search", "search_web", "get_time", "Run2", "read-file", "name"])
_PARAMETER_NAMES = st.sampled_from(["query", "q", "max_results", "name", "arguments", "type"])


@dataclass(frozen=True)
class Tool:
    """A tool's name, and the JSON type of each parameter."""

    name: str
    types: Mapping[str, str]

    def schema(self) -> dict[str, object]:
        properties = {
            name: {"type": kind, "description": "A value."}
            | ({"items": {"type": "integer"}} if kind == "array" else {})
            for name, kind in self.types.items()
        }
        parameters = {"type": "object", "properties": properties, "required": []}
        function = {"name": self.name, "description": "A tool.", "parameters": parameters}
        return {"type": "function", "function": function}

    def call(self, number: int, arguments: Mapping[str, object]) -> dict[str, object]:
        # Some templates take only an id of nine letters and digits.
        function = {"name": self.name, "arguments": arguments}
        return {"id": f"call{number:05}", "type": "function", "function": function}

    def arguments(self) -> st.SearchStrategy[dict[str, object]]:
        values = {name: _VALUES[kind] for name, kind in self.types.items()}
        return st.fixed_dictionaries({}, optional=values)


def tool_lists() -> st.SearchStrategy[list[Tool]]:
    types = st.dictionaries(_PARAMETER_NAMES, st.sampled_from(list(_VALUES)), max_size=3)
    tools = st.builds(Tool, _TOOL_NAMES, types)
    return st.lists(tools, min_size=1, max_size=3, unique_by=lambda tool: tool.name)
