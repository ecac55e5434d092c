"""Every check of a prompt that needs no model."""

from collections.abc import Mapping, Sequence
from typing import cast

from promptwire.inputs._checks.chat import check_chat
from promptwire.inputs._checks.checked_types import CheckedPair, CheckedPrompt
from promptwire.inputs._checks.embeds import check_embeds, check_mixed
from promptwire.inputs._checks.media import MEDIA_KEYS, check_media
from promptwire.inputs._errors import InputError
from promptwire.inputs._keys import check_keys, checks_keywords, describe, join_path
from promptwire.inputs._limits import DEFAULT_LIMITS, Limits
from promptwire.inputs._prompts import (
    ChatPrompt,
    DataPrompt,
    EmbedsPrompt,
    ExplicitEncoderDecoderPrompt,
    Prompt,
    TextPrompt,
    TokensPrompt,
)
from promptwire.inputs._system import is_array, is_tensor
from promptwire.inputs._values import check_ids, check_list, check_name, check_text, copy_tree

# The allowed keys of each kind of prompt, under the key that identifies the kind. Text comes
# last, because other kinds may have `prompt` as a label.
_KEYS: dict[str, frozenset[str]] = {
    "encoder_prompt": frozenset(ExplicitEncoderDecoderPrompt.__annotations__),
    "messages": frozenset(ChatPrompt.__annotations__),
    "data_format": frozenset(DataPrompt.__annotations__),
    "prompt_embeds": frozenset(EmbedsPrompt.__annotations__),
    "prompt_token_ids": frozenset(TokensPrompt.__annotations__),
    "prompt": frozenset(TextPrompt.__annotations__),
}
PROMPT_KEYS = frozenset[str]().union(*_KEYS.values())


@checks_keywords
def validate_prompt(value: object, *, limits: Limits = DEFAULT_LIMITS) -> Prompt:
    """Run every check of a prompt that needs no model. No media file is opened.

    Args:
        value: The value to check, such as parsed JSON.
        limits: The size limits that the prompt must keep to.

    Returns:
        `value` itself, unchanged, typed as a prompt.

    Raises:
        InputError: The value is not a valid prompt. The message names the key and the cause.

    >>> validate_prompt({"prompt": "Hi", "cache_slat": "a"})
    Traceback (most recent call last):
    promptwire.inputs._errors.InputError: unknown key 'cache_slat'; did you mean 'cache_salt'?
    """
    checked_prompt(value, limits=limits, copy=False)
    return cast(Prompt, value)


def checked_prompt(
    value: object, path: str = "", limits: Limits = DEFAULT_LIMITS, *, copy: bool = True
) -> CheckedPrompt:
    """Check a prompt, and return a copy in the normal form that `checked_types.py` describes.

    The copy shares nothing with `value`. With `copy=False`, it shares media, data and tensors.
    """
    if isinstance(value, str):
        return {"prompt": check_text(value, path or "prompt", limits)}
    if not isinstance(value, Mapping):
        value = {"prompt_token_ids": _bare_ids(value, path)}
    given = _given_keys(value, path)
    kind = _kind(given, path)
    if kind == "encoder_prompt":
        return _check_pair(given, path, limits, copy)

    checked: dict[str, object] = {}
    if "prompt" in given:
        checked["prompt"] = check_text(given["prompt"], join_path(path, "prompt"), limits)
    if "cache_salt" in given:
        checked["cache_salt"] = check_name(given["cache_salt"], join_path(path, "cache_salt"))
    if not MEDIA_KEYS.isdisjoint(given):
        # A chat's parts and a plugin bring items of their own, which are counted later.
        complete = kind not in ("messages", "data_format")
        checked |= check_media(given, path, limits, copy=copy, complete=complete)

    if kind == "prompt_token_ids":
        checked |= _check_tokens(given, path, limits, may_be_empty="multi_modal_data" in checked)
    elif kind == "prompt_embeds":
        if extra := MEDIA_KEYS.intersection(checked):
            raise InputError(
                f"{join_path(path, min(extra))} cannot go with prompt_embeds, which has no "
                "placeholder for an item; give text or ids"
            )
        checked[kind] = rows = check_embeds(given[kind], join_path(path, kind), limits, copy=copy)
        checked |= check_mixed(given, len(rows), path, limits)
    elif kind == "messages":
        checked |= check_chat(given, path, limits, copy=copy)
    elif kind == "data_format":
        if "data" not in value:
            raise InputError(f"{join_path(path, 'data')} is missing; data_format needs it")
        checked[kind] = check_name(given[kind], join_path(path, kind))
        data = value["data"]
        checked["data"] = copy_tree(data, join_path(path, "data"), limits) if copy else data
    return cast(CheckedPrompt, checked)


def _bare_ids(value: object, path: str) -> object:
    """Accept a value that may be a list of ids, and explain the usual mistakes."""
    subject = path or "the prompt"
    if is_array(value) and value.dtype == object and value.ndim == 1:
        value = check_list(value, subject, "integers")
    if is_tensor(value) or is_array(value):
        return value
    if isinstance(value, bytes | bytearray | memoryview) or not isinstance(value, Sequence):
        raise InputError(
            f"{subject} must be a string, a list of ids or a dict, not {describe(value)}"
        )
    first = next(iter(value), None)
    if isinstance(first, Mapping) and "role" in first:
        raise InputError(f'{subject} is a list of messages; pass {{"messages": [...]}}')
    if isinstance(first, str | Mapping):
        raise InputError(
            f"{join_path(path, 'prompt_token_ids')}[0] must be an integer, not {describe(first)}; "
            "several prompts go to preprocess_batch or complete_batch"
        )
    return value


def _given_keys(value: Mapping[str, object], path: str) -> dict[str, object]:
    if not PROMPT_KEYS.issuperset(value):
        if "input_ids" in value:
            raise InputError(
                f"{path or 'the prompt'} is a tokenizer's output; "
                'pass {"prompt_token_ids": output["input_ids"]}'
            )
        check_keys(value, PROMPT_KEYS, path)
    return {key: item for key, item in value.items() if item is not None}


def _kind(given: Mapping[str, object], path: str) -> str:
    kind = next((key for key in _KEYS if key in given), None)
    if kind is None:
        for key, needed in (("data", "data_format"), ("decoder_prompt", "encoder_prompt")):
            if key in given:
                raise InputError(f"{join_path(path, needed)} is missing; {key} needs it")
        raise InputError(
            f"{path or 'the prompt'} has no content; it needs one of prompt, prompt_token_ids, "
            "prompt_embeds, messages, encoder_prompt or data"
        )
    for key in given:
        if key not in _KEYS[kind]:
            raise InputError(f"{join_path(path, key)} cannot go with {kind}{_advice(key, kind)}")
    return kind


def _advice(key: str, kind: str) -> str:
    if kind == "encoder_prompt" and (key in MEDIA_KEYS or key == "cache_salt"):
        return "; put it inside encoder_prompt"
    if key in _KEYS:
        return "; give one of the two"
    owner = next(marker for marker, keys in _KEYS.items() if key in keys)
    return f"; it goes with {owner}"


def _check_tokens(
    given: Mapping[str, object], path: str, limits: Limits, *, may_be_empty: bool
) -> dict[str, list[int]]:
    tokens = {
        key: check_ids(given[key], join_path(path, key), limits)
        for key in ("prompt_token_ids", "token_type_ids")
        if key in given
    }
    length = len(tokens["prompt_token_ids"])
    if not length and not may_be_empty:
        raise InputError(f"{join_path(path, 'prompt_token_ids')} is empty; a prompt needs a token")
    if "token_type_ids" in tokens and len(tokens["token_type_ids"]) != length:
        raise InputError(
            f"{join_path(path, 'token_type_ids')} has {len(tokens['token_type_ids'])} entries, "
            f"but prompt_token_ids has {length}"
        )
    return tokens


def _check_pair(given: Mapping[str, object], path: str, limits: Limits, copy: bool) -> CheckedPair:
    sides: dict[str, Mapping[str, object]] = {}
    for name, side in given.items():
        # Refused before it is read, so that a pair inside itself cannot recurse.
        for kind in ("encoder_prompt", "messages", "data_format", "prompt_embeds"):
            if isinstance(side, Mapping) and side.get(kind) is not None:
                raise InputError(
                    f"{join_path(path, name)} has {kind}, but a side of a pair must be text or ids"
                )
        sides[name] = checked_prompt(side, join_path(path, name), limits, copy=copy)
    if media := MEDIA_KEYS.intersection(sides.get("decoder_prompt", ())):
        raise InputError(
            f"{join_path(path, 'decoder_prompt')} has {min(media)}, "
            "but media goes in encoder_prompt"
        )
    check_one_salt(sides, path)
    return cast(CheckedPair, sides)


def check_one_salt(sides: Mapping[str, Mapping[str, object]], path: str) -> None:
    """Refuse a pair whose sides have different salts. Salts are secret, so neither is shown."""
    if len({side["cache_salt"] for side in sides.values() if "cache_salt" in side}) > 1:
        first, second = (join_path(path, f"{name}.cache_salt") for name in sides)
        raise InputError(f"{first} and {second} differ, but a request has one salt")
