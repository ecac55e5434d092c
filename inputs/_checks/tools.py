"""Checks a chat's `tools` and `tool_choice`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeAlias

from promptwire.inputs._checks.chat_values import ChatValues, check_fields, without_nulls
from promptwire.inputs._errors import InputError, UnsupportedError
from promptwire.inputs._keys import check_keys, describe
from promptwire.inputs._messages import NamedToolChoice
from promptwire.inputs._system import is_array
from promptwire.inputs._values import check_list, check_name

CheckedToolChoice: TypeAlias = Literal["auto", "none", "required"] | NamedToolChoice

# The keywords of a JSON schema whose value is data, and so may be null or hold a null.
_DATA_KEYWORDS = frozenset({"default", "const", "enum", "example", "examples"})
_MAY_BE_NULL = frozenset({"default", "const", "example"})
# The keywords whose value maps names, which are not keywords, to schemas.
_NAME_KEYWORDS = frozenset({"properties", "patternProperties", "$defs", "definitions"})


def check_tools(value: object, path: str, values: ChatValues) -> list[object]:
    """The tools as dicts, without the nulls that Arrow adds for the keys of other tools."""
    tools = []
    for i, tool in enumerate(check_list(value, path, "dicts or functions")):
        where = f"{path}[{i}]"
        is_function = inspect.isfunction(tool) or inspect.ismethod(tool)
        tools.append(values.copy_dict(_schema_of(tool, where) if is_function else tool, where))
    padded = is_array(value) or _has_null_property(tools)
    return [_without_padding(tool, padded) for tool in tools]


def check_tool_choice(value: object, path: str) -> CheckedToolChoice:
    """A `tool_choice` in normal form, from that of OpenAI's Chat Completions or Responses API."""
    if isinstance(value, str):
        for word in ("auto", "none", "required"):
            if value == word:
                return word
        raise InputError(
            f"{path} must be 'auto', 'none', 'required' or "
            f'{{"type": "function", "function": {{"name": ...}}}}, not {describe(value)}'
        )
    choice = without_nulls(check_fields(value, path))
    kind = check_name(choice.pop("type", "function"), f"{path}.type")
    if kind in ("allowed_tools", "custom"):
        raise UnsupportedError(f"{path} cannot have the type {kind!r}; name one function")
    check_keys([kind], ("function",), path, noun="type")
    if "function" in choice:
        check_keys(choice, ("function",), path)
        path += ".function"
        choice = dict(check_fields(choice["function"], path))
    check_keys(choice, ("name",), path)
    name = check_name(choice.get("name"), f"{path}.name")
    return {"type": "function", "function": {"name": name}}


def check_choice_has_tool(
    choice: CheckedToolChoice, tools: Sequence[object] | None, path: str
) -> None:
    """Refuse a `tool_choice`, at `path`, that asks for a call which `tools` does not offer."""
    if choice in ("auto", "none"):
        return
    if not tools:
        raise InputError(f"{path} asks for a call, but the chat has no tools")
    if not isinstance(choice, str):
        check_keys([choice["function"]["name"]], tool_names(tools), path, noun="tool")


def tool_names(tools: Sequence[object]) -> list[str]:
    """The names of the tools, with or without OpenAI's `function` around each."""
    functions = [tool.get("function", tool) for tool in tools if isinstance(tool, Mapping)]
    return [str(f["name"]) for f in functions if isinstance(f, Mapping) and "name" in f]


def _schema_of(function: Callable[..., object], path: str) -> object:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:
        # Reading type hints runs the caller's own annotations, which may raise anything.
        raise InputError(
            f"{path} needs type hints and a Google-style docstring that describes each "
            f"argument: {error}"
        ) from error


def _has_null_property(value: object) -> bool:
    """Whether a schema has null in place of a property's schema, which only padding explains."""
    if isinstance(value, dict):
        properties = value.get("properties")
        if isinstance(properties, dict) and any(item is None for item in properties.values()):
            return True
        value = [item for key, item in value.items() if key not in _DATA_KEYWORDS]
    return isinstance(value, list) and any(map(_has_null_property, value))


def _without_padding(value: object, padded: bool) -> object:
    """A schema without the nulls that mean nothing in one.

    `"default": null` means something. It goes only if the tools are known to be `padded`, and
    the schema does not allow a null.
    """
    if isinstance(value, list):
        return [_without_padding(item, padded) for item in value]
    if not isinstance(value, dict):
        return value
    schema: dict[object, object] = {}
    for key, item in value.items():
        if item is None:
            if key in _MAY_BE_NULL and (not padded or _allows_null(value)):
                schema[key] = None
        elif key in _NAME_KEYWORDS and isinstance(item, dict):
            named = without_nulls(item).items()
            schema[key] = {name: _without_padding(part, padded) for name, part in named}
        else:
            schema[key] = item if key in _DATA_KEYWORDS else _without_padding(item, padded)
    return schema


def _allows_null(schema: object) -> bool:
    if not isinstance(schema, dict):
        return False
    kind, options = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
    return (
        schema.get("nullable") is True
        or "null" in (kind if isinstance(kind, list) else [kind])
        or (isinstance(options, list) and any(map(_allows_null, options)))
    )
