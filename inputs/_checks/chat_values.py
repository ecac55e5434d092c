"""Copies the values of a chat as plain data, within the limits on a chat's size."""

import dataclasses
import math
from collections.abc import Mapping

from promptwire.inputs._limits import Limits, over_limit, too_deep
from promptwire.inputs._system import is_array, is_numpy_scalar, is_tensor
from promptwire.inputs._values import RepeatCounter, check_mapping, check_text


class ChatValues:
    """Copies the values of one chat, and counts its characters and items against the limits."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._repeats = RepeatCounter()
        self._characters = 0
        self._items = 0

    def copy(self, value: object, path: str, depth: int = 0) -> object:
        """A copy of a value that a template may print, with each string in it checked."""
        if isinstance(value, str):
            self.count_characters(len(value), path)
            return check_text(value, path, self.limits)
        # Any other value is printed as at least one character.
        self.count_characters(1, path)
        if value is None or type(value) in (int, float, bool):
            return value
        if is_numpy_scalar(value):
            return value.item()
        fields = _fields(value)
        if is_array(value) or is_tensor(value):
            # transformers would show a template only the name of its type.
            self.count_characters(math.prod(max(size, 1) for size in value.shape), path)
            fields = value.tolist()
            if not value.ndim and not is_array(fields):
                return self.copy(fields, path, depth)
        if not isinstance(fields, Mapping | list | tuple):
            return value
        if depth >= self.limits.max_nesting:
            raise too_deep(path[:80], self.limits)
        if fields:
            self._repeats.visit(value, len(fields), path)
        if not isinstance(fields, Mapping):
            return [self.copy(item, f"{path}[{i}]", depth + 1) for i, item in enumerate(fields)]
        return {
            self._key(key, path): self.copy(item, f"{path}.{key}", depth + 1)
            for key, item in fields.items()
        }

    def _key(self, key: object, path: str) -> object:
        return self.copy(key, f"a key of {path}") if isinstance(key, str) else key

    def copy_dict(self, value: object, path: str) -> dict[str, object]:
        """Like `copy`, for a value that must be a dict or an object that stands for one."""
        return dict(check_mapping(self.copy(check_fields(value, path), path), path))

    def count_characters(self, count: int, path: str) -> None:
        self._characters += count
        if self._characters > self.limits.max_text_chars:
            finding = f"the chat has {self._characters:,} characters up to {path[:80]}"
            raise over_limit(finding, self.limits, "max_text_chars")

    def count_item(self, path: str) -> None:
        self._items += 1
        if self._items > self.limits.max_media_items:
            raise over_limit(f"{path} is media item {self._items}", self.limits, "max_media_items")


def check_fields(value: object, path: str) -> Mapping[str, object]:
    """A dict, or the fields of a pydantic model or a dataclass."""
    return check_mapping(_fields(value), path)


def without_nulls(fields: Mapping[str, object]) -> dict[str, object]:
    return {key: item for key, item in fields.items() if item is not None}


def _fields(value: object) -> object:
    if isinstance(value, dict | list | type):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    dump = getattr(value, "model_dump", None)
    return dump() if callable(dump) else value
