"""Checks JSON against TGI's own types, which huggingface_hub generates from its specification."""

import dataclasses
import json
import types
import typing


def conforms(value, kind, place="response"):
    """Raise unless `value` has every required field of `kind`, no other, and the right types."""
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        if value is not None:
            conforms(value, members[0], place)
    elif origin is typing.Literal:
        assert value in members, place
    elif origin is list:
        assert isinstance(value, list), place
        for i, item in enumerate(value):
            conforms(item, members[0], f"{place}[{i}]")
    elif dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        assert value.keys() <= hints.keys(), place
        for name, hint in hints.items():
            # TGI itself has no logprob for a prompt's first token.
            if not (name == "logprob" and place.endswith("prefill[0]")):
                conforms(value.get(name), hint, f"{place}.{name}")
    else:
        assert type(value) is kind, place
    return value


def events(response):
    """The data of each event in an httpx response that has been read."""
    assert (response.status_code, response.headers["content-type"]) == (200, "text/event-stream")
    assert response.text.endswith("\n\n")
    return [json.loads(event.removeprefix("data:")) for event in response.text.split("\n\n")[:-1]]
