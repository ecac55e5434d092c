"""Checks of keys and keyword arguments, and the parts that error messages are made of."""

import functools
import inspect
import numbers
import reprlib
from collections.abc import Callable, Collection, Iterable
from types import FunctionType, SimpleNamespace
from typing import TypeVar, Unpack, cast, get_args, get_origin, get_type_hints

from promptwire.inputs._errors import InputError

_Target = TypeVar("_Target", bound=Callable[..., object])


def describe(value: object) -> str:
    """A short, printable description of any value, for an error message."""
    if value is None:
        return "None"
    name = type(value).__name__
    if isinstance(value, int) and abs(value) > 2**128:
        return "an int of more than 128 bits"
    if isinstance(value, str | bytes | numbers.Number):
        return f"{name} {reprlib.repr(value)}"
    return f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"


def join_path(path: str, key: str) -> str:
    """The path of `key` in the value at `path`. The path of a whole prompt is empty."""
    return f"{path}.{key}" if path else key


def printable_path(path: str, key: str) -> str:
    """Like `join_path`, for a user's key that may be very long or hold control characters."""
    key = key[:100]
    return join_path(path, key) if key.isprintable() else f"{path}[{key!r}]"


def suggestion(name: object, known: Iterable[str]) -> str:
    """The advice for an unknown name: the closest known name, or else a list of all of them."""
    import difflib

    names = sorted(known)
    if isinstance(name, str) and (near := difflib.get_close_matches(name[:100], names, n=1)):
        return f"did you mean {near[0]!r}?"
    return f"the known ones are {', '.join(names)}" if names else "none is known"


def check_keys(
    keys: Iterable[object], known: Collection[str], path: str = "", *, noun: str = "key"
) -> None:
    """Raise `InputError` for the first of `keys` that is not known, with a suggestion."""
    for key in keys:
        if key not in known:
            shown = repr(key[:100]) if isinstance(key, str) else f"({describe(key)})"
            where = f" in {path}" if path else ""
            raise InputError(f"unknown {noun} {shown}{where}; {suggestion(key, known)}")


def checks_keywords(target: _Target, noun: str = "option") -> _Target:
    """Decorator that turns an unknown keyword argument into an `InputError` with a suggestion.

    On a class it covers `__init__` and the public methods, class methods included. The keys of
    `**options: Unpack[SomeTypedDict]` count as known, so that class must exist at run time. A
    function with any other `**` parameter accepts every keyword, and is left as it is.
    """
    if isinstance(target, FunctionType):
        return cast(_Target, _with_keyword_check(target, noun))
    for name, member in list(vars(target).items()):
        if name.startswith("_") and name != "__init__":
            continue
        if isinstance(member, FunctionType):
            setattr(target, name, _with_keyword_check(member, noun))
        elif isinstance(member, classmethod | staticmethod):
            setattr(target, name, type(member)(checks_keywords(member.__func__, noun)))
    return target


def _known_keywords(function: FunctionType) -> set[str]:
    """The keywords that a function takes. The set is empty if it takes all, or none."""
    known: set[str] = set()
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            # Only this annotation is resolved, since the others may import torch.
            holder = SimpleNamespace(__annotations__={name: parameter.annotation})
            hint = get_type_hints(holder, inspect.unwrap(function).__globals__)[name]
            if get_origin(hint) is not Unpack:
                return set()
            return known.union(get_args(hint)[0].__annotations__)
        if parameter.kind is not parameter.VAR_POSITIONAL and name not in ("self", "cls"):
            known.add(name)
    return known


def _with_keyword_check(function: FunctionType, noun: str) -> Callable[..., object]:
    known = _known_keywords(function)
    if not known:
        return function

    @functools.wraps(function)
    def checked(*arguments: object, **keywords: object) -> object:
        check_keys(keywords, known, noun=noun)
        return function(*arguments, **keywords)

    @functools.wraps(function)
    async def awaited(*arguments: object, **keywords: object) -> object:
        check_keys(keywords, known, noun=noun)
        return await function(*arguments, **keywords)

    return awaited if inspect.iscoroutinefunction(function) else checked
