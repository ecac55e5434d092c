"""A value in an envelope that states its format, version and kind."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, get_args, overload

from promptwire.inputs._checks import checked_inputs, checked_prompt, is_processed
from promptwire.inputs._errors import InputError
from promptwire.inputs._json.decoding import decode, params_from_fields
from promptwire.inputs._json.encoding import encode, encode_params
from promptwire.inputs._json.text import dump, parse
from promptwire.inputs._keys import check_keys, describe
from promptwire.inputs._limits import DEFAULT_LIMITS, Limits
from promptwire.inputs._processed import ProcessorInputs
from promptwire.inputs._prompts import Prompt
from promptwire.inputs._sampling import SamplingParams

FORMAT = "promptwire"
VERSION = 1
Kind: TypeAlias = Literal["prompt", "inputs", "sampling_params"]
Value: TypeAlias = Prompt | ProcessorInputs | SamplingParams

_KEYS = ("format", "version", "kind", "value")


def to_json(value: Value, *, limits: Limits = DEFAULT_LIMITS) -> str:
    """A prompt, processed inputs or sampling parameters as one line of JSON.

    A path stays a path; images, bytes and tensors are written inline.

    >>> to_json({"prompt": "Hi"})
    '{"format": "promptwire", "version": 1, "kind": "prompt", "value": {"prompt": "Hi"}}'
    """
    if isinstance(value, SamplingParams):
        kind, tree = "sampling_params", encode_params(value)
    else:
        kind = "inputs" if is_processed(value) else "prompt"
        _check(value, kind, limits)
        tree = encode(value, "", limits)
    return dump({"format": FORMAT, "version": VERSION, "kind": kind, "value": tree})


@overload
def from_json(text: str | bytes, kind: Literal["prompt"], *, limits: Limits = ...) -> Prompt: ...
@overload
def from_json(
    text: str | bytes, kind: Literal["inputs"], *, limits: Limits = ...
) -> ProcessorInputs: ...
@overload
def from_json(
    text: str | bytes, kind: Literal["sampling_params"], *, limits: Limits = ...
) -> SamplingParams: ...
@overload
def from_json(text: str | bytes, kind: None = None, *, limits: Limits = ...) -> Value: ...
def from_json(
    text: str | bytes, kind: Kind | None = None, *, limits: Limits = DEFAULT_LIMITS
) -> Value:
    """The checked value that `to_json` wrote. With `kind`, any other kind is refused.

    No file is opened and nothing is unpickled.
    """
    if kind is not None:
        check_keys([kind], get_args(Kind), noun="kind")
    return open_envelope(parse(text, "the text", limits), kind, limits)


def is_envelope(tree: object) -> bool:
    return isinstance(tree, Mapping) and tree.get("format") == FORMAT


def open_envelope(tree: Any, expected: Kind | None, limits: Limits) -> Value:
    """The checked value in a parsed envelope."""
    if not is_envelope(tree):
        raise InputError(f'the JSON has no "format": "{FORMAT}", so to_json did not write it')
    version = tree.get("version")
    if type(version) is not int or version != VERSION:
        raise InputError(
            f"the JSON's version is {describe(version)}, "
            f"but this release of promptwire reads version {VERSION}"
        )
    check_keys(tree, _KEYS, "the JSON")
    kind = tree.get("kind")
    check_keys([kind], get_args(Kind), "the JSON", noun="kind")
    if expected not in (None, kind):
        raise InputError(f"the JSON's kind is {kind!r}, not {expected!r}")
    if "value" not in tree:
        raise InputError('the JSON has no "value"')
    value: Value = decode(tree["value"], "", limits)
    if kind == "sampling_params":
        return params_from_fields(value, "sampling_params")
    _check(value, kind, limits)
    return value


def _check(value: object, kind: str, limits: Limits) -> None:
    (checked_inputs if kind == "inputs" else checked_prompt)(value, "", limits, copy=False)
