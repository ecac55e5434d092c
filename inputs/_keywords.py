"""Makes a misspelt keyword argument an `InputError` that suggests the near name."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, cast

_Target = TypeVar("_Target", bound=Callable[..., Any])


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
            # That module imports `Limits`, which is decorated.
            from promptwire.inputs._values import check_keys

            check_keys(keywords, known, noun="option")
        return function(*arguments, **keywords)

    @functools.wraps(function)
    async def awaited(*arguments: Any, **keywords: Any) -> Any:
        return await checked(*arguments, **keywords)

    return awaited if inspect.iscoroutinefunction(function) else checked
