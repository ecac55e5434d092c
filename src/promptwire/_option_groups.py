"""A group of click options that reaches its command as one object."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import click

Callback: TypeAlias = Callable[..., Any]


def add_group(
    command: Callback, argument: str, options: Sequence[click.Option], build: Callback
) -> Callback:
    """Add `options` to a command, which gets `build(**their values)` as `argument`."""

    @functools.wraps(command)
    def grouped(*args: Any, **values: Any) -> Any:
        group = {option.name: values.pop(option.name) for option in options if option.name}
        return command(*args, **values, **{argument: build(**group)})

    # click collects options in this attribute, last first.
    vars(grouped)["__click_params__"] = [*getattr(command, "__click_params__", ()), *options[::-1]]
    return grouped
