"""A profile's fields as click options."""

from collections.abc import Callable, Mapping
from typing import Any

import click
from pydantic.fields import FieldInfo

from promptwire._option_groups import Callback, add_group
from promptwire.inputs import PromptwireError
from promptwire.profiles._generation import Generation
from promptwire.profiles._layers import from_text

# These describe the family; no run has a reason to change them.
_WITHOUT_A_FLAG = ("default_id", "model_ids", "url", "generation")


def add_flags(
    command: Callback,
    profile_fields: Mapping[str, FieldInfo],
    defaults: Mapping[str, Any],
    build: Callable[[dict[str, Any]], object],
) -> Callback:
    """Give `command` a flag for each field, and `build(the values given)` as `profile`."""
    fields = {name: field for name, field in profile_fields.items() if name not in _WITHOUT_A_FLAG}
    fields |= Generation.model_fields

    def from_flags(**flags: str | bool | None) -> object:
        given = {name.removeprefix("profile_"): text for name, text in flags.items()}
        values = {
            name: from_text(text, fields[name]) if isinstance(text, str) else text
            for name, text in given.items()
            if text is not None
        }
        try:
            return build(values)
        except PromptwireError as error:
            raise click.UsageError(str(error)) from error

    options = [_option(name, field, defaults.get(name)) for name, field in fields.items()]
    return add_group(command, "profile", options, from_flags)


def _option(name: str, field: FieldInfo, default: object) -> click.Option:
    flag = name.replace("_", "-")
    text = field.description or ""
    if default not in (None, (), {}):
        text += f"  [default: {default}]"
    # No flag has a default of click's, which would win over the variables.
    if field.annotation in (bool, bool | None):
        return click.Option([f"--{flag}/--no-{flag}", f"profile_{name}"], default=None, help=text)
    return click.Option([f"--{flag}", f"profile_{name}"], metavar="VALUE", help=text)
