"""Refuses unknown keys and keyword arguments, and suggests the nearest known name."""

import functools
import inspect
import numbers
import reprlib
from collections.abc import Callable, Collection, Iterable
from types import FunctionType
from typing import Any, TypeVar, cast

from promptwire.inputs._errors import InputError

_Target = TypeVar("_Target", bound=Callable[..., Any])


def describe(value: object) -> str:
    """A short, printable account of any value, for an error."""
    if value is None:
        return "None"
    name = type(value).__name__
    if isinstance(value, int) and abs(value) > 2**128:
        return "an int of more than 128 bits"
    if isinstance(value, str | bytes | numbers.Number):
        return f"{name} {reprlib.repr(value)}"
    return f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"


def join_path(path: str, key: str) -> str:
    """The place of `key` inside `path`, which is empty for a whole prompt."""
    return f"{path}.{key}" if path else key


def suggestion(name: object, known: Iterable[str]) -> str:
    """The end of an error about an unknown name: the near name, or else all of them."""
    import difflib

    names = sorted(known)
    if isinstance(name, str) and (near := difflib.get_close_matches(name[:100], names, n=1)):
        return f"did you mean {near[0]!r}?"
    return f"the known ones are {', '.join(names)}" if names else "none is known"


def check_keys(
    keys: Iterable[object], known: Collection[str], path: str = "", *, noun: str = "key"
) -> None:
    """Refuse the first of `keys` that is not known, and suggest the near name."""
    for key in keys:
        if key not in known:
            shown = repr(key[:100]) if isinstance(key, str) else f"({describe(key)})"
            where = f" in {path}" if path else ""
            raise InputError(f"unknown {noun} {shown}{where}; {suggestion(key, known)}")


def checks_keywords(target: _Target) -> _Target:
    """Decorates a function, or a class for its `__init__` and its public methods."""
    if isinstance(target, FunctionType):
        return cast(_Target, _checking(target))
    for name, member in list(vars(target).items()):
        if isinstance(member, FunctionType) and (name == "__init__" or name[0] != "_"):
            setattr(target, name, _checking(member))
    return target


def _checking(function: FunctionType) -> Callable[..., Any]:
    code = function.__code__
    known = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - {"self"}
    if not known or code.co_flags & inspect.CO_VARKEYWORDS:
        return function

    @functools.wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        if not known.issuperset(keywords):
            check_keys(keywords, known, noun="option")
        return function(*arguments, **keywords)

    @functools.wraps(function)
    async def awaited(*arguments: Any, **keywords: Any) -> Any:
        return await checked(*arguments, **keywords)

    return awaited if inspect.iscoroutinefunction(function) else checked
