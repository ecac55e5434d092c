"""Checks a chat's messages, and brings each spelling of one to the form of `CheckedMessage`."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import filterfalse
from operator import itemgetter

from promptwire.inputs._checks.chat_values import ChatValues, check_fields, without_nulls
from promptwire.inputs._checks.content_parts import check_part
from promptwire.inputs._errors import InputError
from promptwire.inputs._keys import describe
from promptwire.inputs._limits import over_limit
from promptwire.inputs._values import check_list, check_name, parse

_ROLES = frozenset({"system", "developer", "user", "assistant", "tool"})
_KEYS = frozenset(
    {"role", "content", "name", "tool_calls", "tool_call_id", "reasoning", "reasoning_content"}
)
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLE, _CONTENT = itemgetter("role"), itemgetter("content")


def check_messages(value: object, path: str, values: ChatValues, *, copy: bool) -> Sequence[object]:
    """The messages in normal form. With `copy=False` they share media and tensors with `value`."""
    given = check_list(value, path, "messages")
    if not given:
        raise InputError(f"{path} is empty; a chat needs a message")
    if len(given) > values.limits.max_messages:
        raise over_limit(f"{path} has {len(given):,} entries", values.limits, "max_messages")
    if (characters := _plain_length(given)) is not None:
        values.count_characters(characters, path)
        return list(map(dict.copy, given))
    messages = [check_fields(message, f"{path}[{i}]") for i, message in enumerate(given)]
    padded = _is_padded(messages)
    return [
        _normalized(_checked(message, f"{path}[{i}]", values, copy), f"{path}[{i}]", values, padded)
        for i, message in enumerate(messages)
    ]


def _plain_length(messages: Sequence[Mapping[str, str]]) -> int | None:
    """The total length of the text, if each message is just a standard role and a valid string.

    This is the fast path for the usual chat, which is checked again at each turn, so it avoids
    loops in Python. For any other chat the result is `None`, and the full checks apply.
    """
    if set(map(type, messages)) != {dict} or set(map(len, messages)) != {2}:
        return None
    try:
        roles, texts = set(map(_ROLE, messages)), list(map(_CONTENT, messages))
        if not roles <= _ROLES or {*map(type, roles), *map(type, texts)} != {str}:
            return None
        for text in filterfalse(str.isascii, texts):
            text.encode()
    except (KeyError, TypeError, UnicodeEncodeError):
        return None
    return sum(map(len, texts))


def _is_padded(messages: Sequence[Mapping[str, object]]) -> bool:
    """Whether the messages went through Arrow, which gives each dict the keys of all the others.

    It pads the arguments of calls with nulls too, and only this tells those from a caller's nulls.
    """
    first = messages[0].keys()
    return all(message.keys() == first for message in messages) and any(
        message.get("tool_calls", ()) is None for message in messages
    )


def _checked(
    message: Mapping[str, object], path: str, values: ChatValues, copy: bool
) -> dict[str, object]:
    """A checked copy of a message, without its nulls."""
    for key in message:
        # Templates read keys of their own, so only a likely typo of a usual key is refused.
        _refuse_typo(check_name(key, f"a key of {path}"), _KEYS, path, "key")
    _check_role(message.get("role"), path)
    if message.get("content") is None and message["role"] in _ROLES - {"assistant"}:
        raise InputError(f"{path}.content is missing; a {message['role']} message needs it")
    checked: dict[str, object] = {}
    for key, item in without_nulls(message).items():
        where = f"{path}.{key}"
        if key == "content" and not isinstance(item, str):
            parts = enumerate(check_list(item, where, "parts, or a string"))
            checked[key] = [check_part(p, f"{where}[{i}]", values, copy=copy) for i, p in parts]
        elif key == "tool_calls":
            calls = enumerate(check_list(item, where, "dicts"))
            checked[key] = [values.copy_dict(call, f"{where}[{i}]") for i, call in calls]
        elif key in _REASONING_KEYS and _is_embeddings_part(item):
            raise InputError(f"{where} must be text; embeddings go in a part of the content")
        else:
            checked[key] = values.copy(item, where)
    return checked


def _is_embeddings_part(value: object) -> bool:
    return isinstance(value, Mapping) and value.get("type") == "prompt_embeds"


def _normalized(
    message: dict[str, object], path: str, values: ChatValues, padded: bool
) -> dict[str, object]:
    """Edit a checked copy of a message into the normal form."""
    calls = message.get("tool_calls")
    if not calls and isinstance(message.get("function_call"), dict):
        calls = [{"function": message.pop("function_call")}]
    if calls and isinstance(calls, list):
        message["tool_calls"] = [
            _call(call, f"{path}.tool_calls[{i}]", values, padded) for i, call in enumerate(calls)
        ]
    else:
        message.pop("tool_calls", None)
    if message["role"] != "assistant":
        return message

    if not message.get("content"):
        message["content"] = message.pop("refusal") if type(message.get("refusal")) is str else ""
    # OpenAI's client adds these to a reply. They describe its content, and are no part of it.
    message.pop("annotations", None)
    message.pop("parsed", None)
    if given := [key for key in _REASONING_KEYS if key in message]:
        reasoning = next((message[key] for key in given if message[key]), message[given[0]])
        for key in given:
            # A second, different text stays under its own name, for a template that reads both.
            if not message[key] or message[key] == reasoning:
                del message[key]
        message["reasoning_content"] = reasoning
    return message


def _call(given: dict[str, object], path: str, values: ChatValues, padded: bool) -> object:
    call = without_nulls(given)
    if isinstance(function := call.get("function"), dict):
        function = _function(without_nulls(function), f"{path}.function", values, padded)
        return call | {"type": call.get("type", "function"), "function": function}
    # Some templates also take the name and the arguments in the call itself.
    return _function(call, path, values, padded) if "name" in call else call


def _function(
    function: dict[str, object], path: str, values: ChatValues, padded: bool
) -> dict[str, object]:
    function.pop("parsed_arguments", None)
    arguments = function.pop("arguments", "")
    if isinstance(arguments, str):
        # Text that is no JSON object stays as it is: a model wrote it, and the chat must go on.
        with suppress(InputError):
            parsed = parse(arguments.strip() or "{}", path, values.limits, lenient=True)
            if isinstance(parsed, dict):
                # An escape may stand for a lone surrogate. The text itself is counted already.
                arguments = ChatValues(values.limits).copy(parsed, path)
    elif padded:
        arguments = _without_padding(arguments)
    # Some templates print the whole function, so the order of its keys is part of the form.
    name = {"name": function.pop("name")} if "name" in function else {}
    return {**name, "arguments": arguments, **function}


def _without_padding(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in without_nulls(value).items()}
    return [_without_padding(item) for item in value] if isinstance(value, list) else value


def _check_role(role: object, path: str) -> None:
    # A template prints the role between control tokens, so it has to be a plain word.
    if not isinstance(role, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", role):
        raise InputError(f"{path}.role must be a word such as 'user', not {describe(role)}")
    _refuse_typo(role, _ROLES, path, "role")


def _refuse_typo(name: str, usual: frozenset[str], path: str, noun: str) -> None:
    if name not in usual:
        import difflib

        for near in difflib.get_close_matches(name[:100].lower(), usual, n=1, cutoff=0.85):
            raise InputError(f"unknown {noun} {name!r} in {path}; did you mean {near!r}?")
