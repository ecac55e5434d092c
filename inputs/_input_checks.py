"""Processed inputs: their constructors, and the checks of their shape, as a dict can be edited."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

from promptwire.inputs._copying import copy_tree
from promptwire.inputs._embeds_checks import check_embeds
from promptwire.inputs._errors import InputError
from promptwire.inputs._keywords import checks_keywords
from promptwire.inputs._lazy import Array, Tensor
from promptwire.inputs._limits import DEFAULT_LIMITS, Limits
from promptwire.inputs._media_checks import MODALITIES, check_options
from promptwire.inputs._processed import (
    EMBEDDING_ID,
    EmbedsInputs,
    MultiModalEncDecInputs,
    MultiModalInputs,
    PlaceholderRange,
    ProcessorInputs,
    TokenInputs,
)
from promptwire.inputs._prompts import TokenIds
from promptwire.inputs._validation import CheckedPrompt, check_one_salt, checked_prompt
from promptwire.inputs._values import (
    at,
    check_ids,
    check_int,
    check_keys,
    check_list,
    check_mapping,
    check_name,
)

_TYPES: dict[str, Any] = {
    "token": TokenInputs,
    "embeds": EmbedsInputs,
    "multimodal": MultiModalInputs,
}
_ENCODER_TYPES: dict[str, Any] = {"token": TokenInputs, "multimodal": MultiModalEncDecInputs}
_DECODER_TYPES: dict[str, Any] = {"token": TokenInputs, "multimodal": MultiModalInputs}


@checks_keywords
def token_inputs(prompt_token_ids: TokenIds, cache_salt: str | None = None) -> TokenInputs:
    """Processed inputs from ids.

    >>> token_inputs(range(3), cache_salt="a")
    {'type': 'token', 'prompt_token_ids': [0, 1, 2], 'cache_salt': 'a'}
    """
    given = {"type": "token", "prompt_token_ids": prompt_token_ids, "cache_salt": cache_salt}
    return cast(TokenInputs, checked_inputs(given))


@checks_keywords
def embeds_inputs(prompt_embeds: Tensor | Array, cache_salt: str | None = None) -> EmbedsInputs:
    """Processed inputs from embeddings of shape `(length, hidden size)`."""
    given = {"type": "embeds", "prompt_embeds": prompt_embeds, "cache_salt": cache_salt}
    return cast(EmbedsInputs, checked_inputs(given))


def is_processed(value: object) -> bool:
    """Whether a value is meant as processed inputs, and not as a prompt."""
    return isinstance(value, Mapping) and (
        "type" in value or ("encoder" in value and "decoder" in value)
    )


def checked_request(
    value: object, place: str = "", limits: Limits = DEFAULT_LIMITS
) -> CheckedPrompt | ProcessorInputs:
    """A checked copy of a prompt or of processed inputs, whichever `value` is."""
    check = checked_inputs if is_processed(value) else checked_prompt
    return check(value, place, limits)


def checked_inputs(
    value: object, place: str = "", limits: Limits = DEFAULT_LIMITS, *, copy: bool = True
) -> ProcessorInputs:
    """A copy of processed inputs whose shape is right. What needs the model is left unchecked."""
    given = check_mapping(value, place or "the inputs")
    if "type" in given:
        return cast(ProcessorInputs, _side(given, _TYPES, place, limits, copy))
    check_keys(given, ("encoder", "decoder"), place)
    sides = {
        name: _side(given.get(name), types, at(place, name), limits, copy)
        for name, types in (("encoder", _ENCODER_TYPES), ("decoder", _DECODER_TYPES))
    }
    check_one_salt(sides, place)
    for salt in [side["cache_salt"] for side in sides.values() if "cache_salt" in side]:
        sides["encoder"]["cache_salt"] = sides["decoder"]["cache_salt"] = salt
    return cast(ProcessorInputs, sides)


def _side(
    value: object, types: Mapping[str, Any], place: str, limits: Limits, copy: bool
) -> dict[str, Any]:
    given = check_mapping(value, place)
    kind = check_name(given.get("type"), at(place, "type"))
    check_keys([kind], types, place, noun="type")
    check_keys(given, types[kind].__annotations__, place)
    for key in sorted(types[kind].__required_keys__):
        if given.get(key) is None:
            raise InputError(f"{at(place, key)} is missing; {kind} inputs need it")
    side: dict[str, Any] = {
        key: _field(kind, key, item, at(place, key), limits, copy)
        for key, item in given.items()
        if item is not None
    }
    length = len(side["prompt_embeds" if kind == "embeds" else "prompt_token_ids"])
    if not length and "encoder_prompt_token_ids" not in side:
        raise InputError(f"{at(place, 'prompt_token_ids')} is empty; a prompt needs a token")
    for key in ("prompt_token_ids", "token_type_ids"):
        if key in side and len(side[key]) != length:
            raise InputError(
                f"{at(place, key)} has {len(side[key])} entries, "
                f"but the prompt has {length} positions"
            )
    return side


def _field(kind: str, key: str, value: object, place: str, limits: Limits, copy: bool) -> object:
    if key in ("type", "cache_salt"):
        return check_name(value, place)
    if key == "truncated_tokens":
        return check_int(value, place)
    if key.endswith("_ids"):
        return check_ids(value, place, limits, low=EMBEDDING_ID if kind == "embeds" else 0)
    if key == "prompt_embeds":
        return check_embeds(value, place, limits, copy=copy)
    if key == "mm_processor_kwargs":
        return check_options(value, place, limits)
    mapping = check_mapping(value, place)
    if key == "mm_kwargs":
        return copy_tree(mapping, place, limits) if copy else dict(mapping)
    check_keys(mapping, MODALITIES, place, noun="modality")
    count = sum(len(check_list(mapping[name], f"{place}[{name!r}]", "items")) for name in mapping)
    if count > limits.max_media_items:
        raise InputError(
            f"{place} has {count:,} items, but limits.max_media_items is {limits.max_media_items}"
        )
    return {
        modality: [
            _media_entry(key, entry, f"{place}[{modality!r}][{i}]", limits, copy)
            for i, entry in enumerate(entries)
        ]
        for modality, entries in mapping.items()
    }


def _media_entry(key: str, entry: object, place: str, limits: Limits, copy: bool) -> object:
    if key == "mm_hashes":
        return check_name(entry, place)
    if key == "mm_placeholders":
        numbers = check_ids(entry, place)
        if len(numbers) != 2:
            raise InputError(f"{place} must be an offset and a length")
        return PlaceholderRange(*numbers)
    return copy_tree(entry, place, limits) if copy else entry
