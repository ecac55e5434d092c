"""Click options for a profile's fields."""

from collections.abc import Mapping

import click
from pydantic.fields import FieldInfo

from promptwire.profiles._layers import value_from_text


def option_for(name: str, field: FieldInfo, default: object) -> click.Option:
    flag = name.replace("_", "-")
    text = field.description or ""
    if default not in (None, (), {}):
        text += f"  [default: {default}]"
    # The default is only shown. As click's own, it would override the environment variables.
    if field.annotation in (bool, bool | None):
        return click.Option([f"--{flag}/--no-{flag}", f"profile_{name}"], default=None, help=text)
    return click.Option([f"--{flag}", f"profile_{name}"], metavar="VALUE", help=text)


def given_values(flags: Mapping[str, object], fields: Mapping[str, FieldInfo]) -> dict[str, object]:
    """The values of the flags that the user gave, by the name of their field."""
    return {
        name: value_from_text(value, field) if isinstance(value, str) else value
        for name, field in fields.items()
        if (value := flags[f"profile_{name}"]) is not None
    }
