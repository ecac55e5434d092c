"""Remembers what was found out about a template, for as long as the template lives."""

from collections.abc import Callable, Hashable
from typing import TypeVar, cast
from weakref import WeakKeyDictionary

from promptwire.preprocess._chat.render import ChatTemplate

_MAX_ENTRIES = 512
_Value = TypeVar("_Value")
_known: WeakKeyDictionary[ChatTemplate, dict[Hashable, object]] = WeakKeyDictionary()


def remembered(template: ChatTemplate, key: Hashable, compute: Callable[[], _Value]) -> _Value:
    """The value of `compute`, which must not refer to the template, or that would never die."""
    known = _known.setdefault(template, {})
    if (value := known.get(key)) is None:
        if len(known) >= _MAX_ENTRIES:
            known.clear()
        value = known[key] = compute()
    return cast(_Value, value)
