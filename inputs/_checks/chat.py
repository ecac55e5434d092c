"""The checks of a chat that need no template."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import filterfalse
from operator import itemgetter

from promptwire.inputs._errors import InputError
from promptwire.inputs._keys import check_keys, describe, join_path
from promptwire.inputs._limits import Limits, over_limit, too_deep
from promptwire.inputs._system import is_array, is_tensor
from promptwire.inputs._values import (
    check_bool,
    check_list,
    check_mapping,
    check_name,
    check_options,
    check_text,
    copy_tree,
)

_ROLES = frozenset({"system", "developer", "user", "assistant", "tool"})
_MESSAGE_KEYS = frozenset(
    {"role", "content", "name", "tool_calls", "tool_call_id", "reasoning", "reasoning_content"}
)
_MEDIA_PARTS = frozenset(
    {"image", "image_url", "audio", "audio_url", "input_audio", "video", "video_url"}
)
_PARTS = _MEDIA_PARTS | {"text"}
_ROLE, _CONTENT = itemgetter("role"), itemgetter("content")


def check_chat(
    given: Mapping[str, object], path: str, limits: Limits, *, copy: bool
) -> dict[str, object]:
    """Check the chat keys of a prompt, and return them as plain lists and dicts."""
    reader = _ChatReader(limits, copy)
    checked = {"messages": reader.messages(given["messages"], join_path(path, "messages"))}
    if "tools" in given:
        checked["tools"] = reader.records(given["tools"], join_path(path, "tools"))
    if "chat_template_kwargs" in given:
        where = join_path(path, "chat_template_kwargs")
        options = check_options(given["chat_template_kwargs"], where, limits)
        checked["chat_template_kwargs"] = reader.tree(options, where)
    for key in ("add_generation_prompt", "trust_content"):
        if key in given:
            checked[key] = check_bool(given[key], join_path(path, key))
    return checked


class _ChatReader:
    """Copies a chat, and counts its characters and items against the limits on the way."""

    def __init__(self, limits: Limits, copy_media: bool) -> None:
        self._limits = limits
        self._copy_media = copy_media
        self._characters = 0
        self._items = 0

    def messages(self, value: object, path: str) -> object:
        messages = check_list(value, path, "messages")
        if not messages:
            raise InputError(f"{path} is empty; a chat needs a message")
        if len(messages) > self._limits.max_messages:
            raise over_limit(f"{path} has {len(messages):,} entries", self._limits, "max_messages")
        if (characters := _plain_length(messages)) is not None:
            self._count(characters, path)
            return list(map(dict.copy, messages))
        return [self._message(message, f"{path}[{i}]") for i, message in enumerate(messages)]

    def records(self, value: object, path: str) -> list[object]:
        """A checked copy of a list of dicts, such as tools or tool calls."""
        return [
            self.tree(check_mapping(record, f"{path}[{i}]"), f"{path}[{i}]")
            for i, record in enumerate(check_list(value, path, "dicts"))
        ]

    def tree(self, value: object, path: str, depth: int = 0) -> object:
        """A copy of a value that a template may print, with each string in it checked."""
        if isinstance(value, str):
            self._count(len(value), path)
            return check_text(value, path, self._limits)
        # Each node counts as a character, to limit a tree that refers to one part many times.
        self._count(1, path)
        if is_array(value) or is_tensor(value):
            # transformers would show a template only the name of its type.
            self._count(math.prod(max(size, 1) for size in value.shape), path)
            return self.tree(value.tolist(), path, depth)
        if not isinstance(value, Mapping | list | tuple):
            return value
        if depth >= self._limits.max_nesting:
            raise too_deep(path[:80], self._limits)
        if isinstance(value, Mapping):
            return {
                self._key(key, path): self.tree(item, f"{path}.{key}", depth + 1)
                for key, item in value.items()
            }
        return [self.tree(item, f"{path}[{i}]", depth + 1) for i, item in enumerate(value)]

    def _key(self, key: object, path: str) -> object:
        return self.tree(key, f"a key of {path}") if isinstance(key, str) else key

    def _count(self, characters: int, path: str) -> None:
        self._characters += characters
        if self._characters > self._limits.max_text_chars:
            finding = f"the chat has {self._characters:,} characters up to {path[:80]}"
            raise over_limit(finding, self._limits, "max_text_chars")

    def _message(self, value: object, path: str) -> dict[str, object]:
        message = check_mapping(value, path)
        for key in message:
            # Templates read keys of their own, so only a likely typo of a usual key is refused.
            _refuse_typo(check_name(key, f"a key of {path}"), _MESSAGE_KEYS, path, "key")
        _check_role(message.get("role"), path)
        if message.get("content") is None and message["role"] in _ROLES - {"assistant"}:
            raise InputError(f"{path}.content is missing; a {message['role']} message needs it")
        checked: dict[str, object] = {}
        for key, item in message.items():
            if key == "content" and not (item is None or isinstance(item, str)):
                parts = check_list(item, f"{path}.content", "parts, or a string")
                checked[key] = [
                    self._part(part, f"{path}.content[{i}]") for i, part in enumerate(parts)
                ]
            elif key == "tool_calls" and item is not None:
                checked[key] = self.records(item, f"{path}.tool_calls")
            elif item is not None or key == "content":
                checked[key] = self.tree(item, f"{path}.{key}")
        return checked

    def _part(self, value: object, path: str) -> object:
        part = check_mapping(value, path)
        kind = check_name(part.get("type"), f"{path}.type")
        check_keys([kind], _PARTS, path, noun="part type")
        if kind == "text":
            check_text(part.get("text"), f"{path}.text", self._limits)
            return self.tree(part, path)
        self._items += 1
        if self._items > self._limits.max_media_items:
            raise over_limit(f"{path} is media item {self._items}", self._limits, "max_media_items")
        return dict(copy_tree(part, path, self._limits) if self._copy_media else part)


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
