"""Reads a JSON Schema that comes from an untrusted request."""

from collections.abc import Mapping

from promptwire.inputs import InputError, StructuredOutputs
from promptwire.inputs._json import parse
from promptwire.inputs._values import check_mapping


def read_schema(value: object, path: str) -> StructuredOutputs:
    """The structured output for a schema, given as an object or as its JSON text."""
    schema = check_mapping(parse(value, path) if isinstance(value, str) else value, path)
    try:
        structured = StructuredOutputs(json=schema)
    except InputError as error:
        raise InputError(str(error).replace("structured_outputs.json", path)) from None
    check_references(schema, path)
    return structured


def check_references(schema: object, path: str) -> None:
    """Refuse a reference to a file or a URL, which an engine's schema compiler might follow."""
    nodes = [schema]
    while nodes:
        node = nodes.pop()
        if isinstance(node, Mapping):
            for key in ("$ref", "$dynamicRef", "$recursiveRef"):
                if isinstance(target := node.get(key), str) and not target.startswith("#"):
                    raise InputError(
                        f"{path} has the {key} {target[:100]!r}, but may only refer to its own "
                        "parts, as in '#/$defs/Name'"
                    )
            nodes += node.values()
        elif isinstance(node, list | tuple):
            nodes += node
