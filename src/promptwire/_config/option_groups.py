"""Groups of click options that are passed to a command as one object."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import click

Callback: TypeAlias = Callable[..., object]


def add_group(
    command: Callback, argument: str, options: Sequence[click.Option], build: Callback
) -> Callback:
    """Add `options` to a command, and pass it `build(**their values)` as the keyword `argument`."""

    @functools.wraps(command)
    def grouped(*args: object, **values: object) -> object:
        group = {option.name: values.pop(option.name) for option in options if option.name}
        return command(*args, **values, **{argument: build(**group)})

    # click collects options in this attribute, in reverse order.
    vars(grouped)["__click_params__"] = [*getattr(command, "__click_params__", ()), *options[::-1]]
    return grouped
