"""`to_json` and `from_json`: a value inside an envelope with its format, version and kind."""

from collections.abc import Mapping
from typing import Literal, TypeAlias, TypeGuard, get_args, overload

from promptwire.inputs._checks import checked_inputs, checked_prompt, is_processed
from promptwire.inputs._errors import InputError
from promptwire.inputs._json.decoding import decode, params_from_fields
from promptwire.inputs._json.encoding import encode, encode_params
from promptwire.inputs._keys import check_keys, describe
from promptwire.inputs._limits import DEFAULT_LIMITS, Limits
from promptwire.inputs._processed import ProcessorInputs
from promptwire.inputs._prompts import Prompt
from promptwire.inputs._sampling import SamplingParams
from promptwire.inputs._values import dump, parse

FORMAT = "promptwire"
VERSION = 1
Kind: TypeAlias = Literal["prompt", "inputs", "sampling_params"]
Value: TypeAlias = Prompt | ProcessorInputs | SamplingParams


def to_json(value: Value, *, limits: Limits = DEFAULT_LIMITS) -> str:
    """Check a value, and write it as JSON.

    Args:
        value: A prompt, processed inputs or sampling parameters. A media path stays a path, and
            images, bytes and tensors are written inline.
        limits: The size limits that the value must keep to.

    Returns:
        One line of JSON, which `from_json` reads.

    Raises:
        InputError: The value is invalid, or holds something that has no JSON form.

    >>> to_json({"prompt": "Hi"})
    '{"format": "promptwire", "version": 1, "kind": "prompt", "value": {"prompt": "Hi"}}'
    """
    if isinstance(value, SamplingParams):
        kind, tree = "sampling_params", encode_params(value)
    elif is_processed(value):
        _check(value, "inputs", limits)
        kind, tree = "inputs", encode(value, "", limits)
    else:
        kind, tree = "prompt", _encode_prompt(value, limits)
    return dump({"format": FORMAT, "version": VERSION, "kind": kind, "value": tree})


def _encode_prompt(prompt: object, limits: Limits) -> object:
    checked = checked_prompt(prompt, "", limits, copy=False)
    try:
        return encode(prompt, "", limits)
    except InputError:
        if "messages" not in checked:
            raise
        # Functions and message objects have no JSON form, and the normal form has neither.
        return encode(checked, "", limits)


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
    """Read and check a value that `to_json` wrote. No file is opened and nothing is unpickled.

    Args:
        text: The JSON, as text or as bytes in UTF-8, UTF-16 or UTF-32.
        kind: The kind of value to expect, which narrows the return type. `None` accepts any.
        limits: The size limits that the value must keep to.

    Returns:
        The prompt, processed inputs or sampling parameters.

    Raises:
        InputError: The text is not valid JSON, has another version or kind, or holds an invalid
            value.
    """
    if kind is not None:
        check_keys([kind], get_args(Kind), noun="kind")
    return open_envelope(parse(text, "the text", limits), kind, limits)


def is_envelope(tree: object) -> TypeGuard[Mapping[str, object]]:
    """Whether parsed JSON says that `to_json` wrote it."""
    return isinstance(tree, Mapping) and tree.get("format") == FORMAT


def open_envelope(tree: object, expected: Kind | None, limits: Limits) -> Value:
    """The checked value in a parsed envelope."""
    if not is_envelope(tree):
        raise InputError(f'the JSON has no "format": "{FORMAT}", so to_json did not write it')
    version = tree.get("version")
    if type(version) is not int or version != VERSION:
        raise InputError(
            f"the JSON's version is {describe(version)}, "
            f"but this release of promptwire reads version {VERSION}"
        )
    check_keys(tree, ("format", "version", "kind", "value"), "the JSON")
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


def _check(value: object, kind: object, limits: Limits) -> None:
    check = checked_inputs if kind == "inputs" else checked_prompt
    check(value, "", limits, copy=False)
