"""Constructors and checks of processed inputs. Users can edit them, so they are checked again."""

from __future__ import annotations

from collections.abc import Mapping, Sized
from typing import cast

from typing_extensions import TypeIs

from promptwire.inputs._checks.checked_types import CheckedRequest
from promptwire.inputs._checks.embeds import check_embeds
from promptwire.inputs._checks.media import MODALITIES
from promptwire.inputs._checks.prompts import check_one_salt, checked_prompt
from promptwire.inputs._errors import InputError
from promptwire.inputs._keys import check_keys, checks_keywords, join_path
from promptwire.inputs._limits import DEFAULT_LIMITS, Limits, over_limit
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
from promptwire.inputs._system import Array, Tensor
from promptwire.inputs._values import (
    check_ids,
    check_int,
    check_list,
    check_mapping,
    check_name,
    check_options,
    copy_tree,
)

_TYPES = {"token": TokenInputs, "embeds": EmbedsInputs, "multimodal": MultiModalInputs}
_ENCODER_TYPES = {"token": TokenInputs, "multimodal": MultiModalEncDecInputs}
_DECODER_TYPES = {"token": TokenInputs, "multimodal": MultiModalInputs}


@checks_keywords
def token_inputs(prompt_token_ids: TokenIds, cache_salt: str | None = None) -> TokenInputs:
    """Build processed inputs from token ids, without a preprocessor.

    Args:
        prompt_token_ids: A flat sequence, array or tensor of ids. It is copied.
        cache_salt: A string that keeps cached work apart from that of other salts.

    Returns:
        Inputs that a bridge takes in place of a prompt.

    Raises:
        InputError: There is no id, an id is not an integer from 0 up, or the salt is empty.

    >>> token_inputs(range(3), cache_salt="a")
    {'type': 'token', 'prompt_token_ids': [0, 1, 2], 'cache_salt': 'a'}
    """
    given = {"type": "token", "prompt_token_ids": prompt_token_ids, "cache_salt": cache_salt}
    return cast(TokenInputs, checked_inputs(given))


@checks_keywords
def embeds_inputs(prompt_embeds: Tensor | Array, cache_salt: str | None = None) -> EmbedsInputs:
    """Build processed inputs from embeddings, without a preprocessor.

    Args:
        prompt_embeds: Floats of shape `(length, hidden size)` or `(1, length, hidden size)`. They
            are copied to the CPU.
        cache_salt: A string that keeps cached work apart from that of other salts.

    Returns:
        Inputs that a bridge takes in place of a prompt.

    Raises:
        InputError: The shape or dtype is wrong, a value is not finite, or the salt is empty.
    """
    given = {"type": "embeds", "prompt_embeds": prompt_embeds, "cache_salt": cache_salt}
    return cast(EmbedsInputs, checked_inputs(given))


def is_processed(value: object) -> TypeIs[ProcessorInputs]:
    """Whether a value is meant as processed inputs, and not as a prompt."""
    return isinstance(value, Mapping) and (
        "type" in value or ("encoder" in value and "decoder" in value)
    )


def checked_request(
    value: object, path: str = "", limits: Limits = DEFAULT_LIMITS
) -> CheckedRequest:
    """A checked copy of a prompt or of processed inputs, whichever `value` is."""
    check = checked_inputs if is_processed(value) else checked_prompt
    return check(value, path, limits)


def checked_inputs(
    value: object, path: str = "", limits: Limits = DEFAULT_LIMITS, *, copy: bool = True
) -> ProcessorInputs:
    """Check the structure of processed inputs, and return a copy. No check needs the model."""
    given = check_mapping(value, path or "the inputs")
    if "type" in given:
        return cast(ProcessorInputs, _check_side(given, _TYPES, path, limits, copy))
    check_keys(given, ("encoder", "decoder"), path)
    sides = {
        name: _check_side(given.get(name), types, join_path(path, name), limits, copy)
        for name, types in (("encoder", _ENCODER_TYPES), ("decoder", _DECODER_TYPES))
    }
    check_one_salt(sides, path)
    for salt in [side["cache_salt"] for side in sides.values() if "cache_salt" in side]:
        sides["encoder"]["cache_salt"] = sides["decoder"]["cache_salt"] = salt
    return cast(ProcessorInputs, sides)


def _check_side(
    value: object, types: Mapping[str, object], path: str, limits: Limits, copy: bool
) -> dict[str, object]:
    given = check_mapping(value, path)
    kind = check_name(given.get("type"), join_path(path, "type"))
    check_keys([kind], types, path, noun="type")
    check_keys(given, types[kind].__annotations__, path)
    for key in sorted(vars(types[kind])["__required_keys__"]):
        if given.get(key) is None:
            raise InputError(f"{join_path(path, key)} is missing; {kind} inputs need it")
    side = {
        key: _check_field(kind, key, item, join_path(path, key), limits, copy)
        for key, item in given.items()
        if item is not None
    }
    lengths = {key: len(item) for key, item in side.items() if isinstance(item, Sized)}
    length = lengths["prompt_embeds" if kind == "embeds" else "prompt_token_ids"]
    if not length and "encoder_prompt_token_ids" not in side:
        raise InputError(f"{join_path(path, 'prompt_token_ids')} is empty; a prompt needs a token")
    for key in ("prompt_token_ids", "token_type_ids"):
        if lengths.get(key, length) != length:
            raise InputError(
                f"{join_path(path, key)} has {lengths[key]} entries, "
                f"but the prompt has {length} positions"
            )
    return side


def _check_field(
    kind: str, key: str, value: object, path: str, limits: Limits, copy: bool
) -> object:
    if key in ("type", "cache_salt"):
        return check_name(value, path)
    if key == "truncated_tokens":
        return check_int(value, path)
    if key.endswith("_ids"):
        return check_ids(value, path, limits, low=EMBEDDING_ID if kind == "embeds" else 0)
    if key == "prompt_embeds":
        return check_embeds(value, path, limits, copy=copy)
    if key == "mm_processor_kwargs":
        return check_options(value, path, limits)
    mapping = check_mapping(value, path)
    if key == "mm_kwargs":
        return copy_tree(mapping, path, limits) if copy else dict(mapping)
    check_keys(mapping, MODALITIES, path, noun="modality")
    count = sum(len(check_list(mapping[name], f"{path}[{name!r}]", "items")) for name in mapping)
    if count > limits.max_media_items:
        raise over_limit(f"{path} has {count:,} items", limits, "max_media_items")
    return {
        modality: [
            _check_entry(key, entry, f"{path}[{modality!r}][{i}]", limits, copy)
            for i, entry in enumerate(entries)
        ]
        for modality, entries in mapping.items()
    }


def _check_entry(key: str, entry: object, path: str, limits: Limits, copy: bool) -> object:
    if key == "mm_hashes":
        return check_name(entry, path)
    if key == "mm_placeholders":
        numbers = check_ids(entry, path)
        if len(numbers) != 2:
            raise InputError(f"{path} must be an offset and a length")
        return PlaceholderRange(*numbers)
    return copy_tree(entry, path, limits) if copy else entry
