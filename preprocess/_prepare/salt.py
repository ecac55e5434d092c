"""Copies a request's cache salt onto its inputs."""

from typing import TypeVar

from promptwire.inputs import DecoderOnlyInputs

_Inputs = TypeVar("_Inputs", bound=DecoderOnlyInputs)


def with_salt(inputs: _Inputs, salt: str | None) -> _Inputs:
    """Set the salt in place, if there is one, and return the same dict."""
    if salt is not None:
        inputs["cache_salt"] = salt
    return inputs
