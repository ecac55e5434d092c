"""Truncates, slices and joins multimodal inputs. The arguments are never changed."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import TypeVar

import torch

from promptwire.inputs import (
    ContextLengthError,
    InputError,
    MultiModalInputs,
    PlaceholderRange,
    TokenInputs,
    unexpanded_ids_of,
)
from promptwire.preprocess._media.expand.expander import Expander
from promptwire.preprocess._media.expand.items import Item
from promptwire.preprocess._media.processor import is_token_types

_Value = TypeVar("_Value")


def ordered_ranges(inputs: MultiModalInputs) -> list[PlaceholderRange]:
    return sorted(span for spans in inputs["mm_placeholders"].values() for span in spans)


def truncate(
    expander: Expander, inputs: MultiModalInputs, keep: Sequence[range]
) -> MultiModalInputs:
    """The inputs with only the positions in `keep`, which must include all of every item."""
    ids, unexpanded = inputs["prompt_token_ids"], inputs["unexpanded_token_ids"]
    positions = [position for span in keep for position in span]
    moved = {old: new for new, old in enumerate(positions)}
    for modality, spans in inputs["mm_placeholders"].items():
        for i, (offset, length) in enumerate(spans):
            if not all(position in moved for position in range(offset, offset + length)):
                raise ContextLengthError(
                    f"the prompt has {len(ids)} tokens with its media expanded, and cutting it to "
                    f"{len(positions)} would cut into {modality} {i}, which has positions {offset} "
                    f"to {offset + length - 1}; shorten the text, or leave the item out",
                    len(ids),
                    len(positions),
                )
    stretches = expander.splicer.align(ids, ordered_ranges(inputs), unexpanded)
    assert stretches is not None
    kept = bytearray(b"\x01") * len(unexpanded)
    for stretch, start in stretches:
        kept[start : start + len(stretch)] = bytes(position in moved for position in stretch)

    cut = inputs.copy()
    cut["prompt_token_ids"] = [ids[position] for position in positions]
    cut["unexpanded_token_ids"] = list(compress(unexpanded, kept))
    cut["mm_placeholders"] = {
        modality: [PlaceholderRange(moved[offset], length) for offset, length in spans]
        for modality, spans in inputs["mm_placeholders"].items()
    }
    if "mm_kwargs" in inputs:
        cut["mm_kwargs"] = {
            name: value[:, positions] if is_token_types(name) else value
            for name, value in inputs["mm_kwargs"].items()
        }
    return cut


def slice_inputs(
    expander: Expander, inputs: MultiModalInputs, start: int, stop: int, with_tensors: bool
) -> TokenInputs | MultiModalInputs:
    """The inputs from position `start` up to `stop`, neither of which may be inside an item."""
    ids, unexpanded = inputs["prompt_token_ids"], inputs["unexpanded_token_ids"]
    start, stop, _ = slice(start, stop).indices(len(ids))
    stretches = expander.splicer.align(ids, ordered_ranges(inputs), unexpanded)
    assert stretches is not None
    first, last = (_unexpanded_position(stretches, position) for position in (start, stop))
    kept = {
        modality: indices
        for modality, spans in inputs["mm_placeholders"].items()
        if (indices := [i for i, span in enumerate(spans) if start <= span.offset < stop])
    }
    if not kept:
        tokens: TokenInputs = {"type": "token", "prompt_token_ids": ids[start:stop]}
        if "cache_salt" in inputs:
            tokens["cache_salt"] = inputs["cache_salt"]
        return tokens

    part = inputs.copy()
    part.pop("truncated_tokens", None)
    part.pop("mm_kwargs", None)
    part["prompt_token_ids"] = ids[start:stop]
    part["unexpanded_token_ids"] = unexpanded[first:last]
    part["mm_data"] = _select(inputs["mm_data"], kept)
    part["mm_hashes"] = _select(inputs["mm_hashes"], kept)
    part["mm_placeholders"] = {
        modality: [PlaceholderRange(offset - start, length) for offset, length in spans]
        for modality, spans in _select(inputs["mm_placeholders"], kept).items()
    }
    if with_tensors:
        part["mm_kwargs"] = make_tensors(expander, part)
    return part


def _unexpanded_position(stretches: Sequence[tuple[range, int]], position: int) -> int:
    for stretch, start in stretches:
        if stretch.start <= position <= stretch.stop:
            return start + position - stretch.start
    raise InputError(f"position {position} is inside a media item, which cannot be cut")


def _select(
    groups: Mapping[str, list[_Value]], kept: Mapping[str, list[int]]
) -> dict[str, list[_Value]]:
    return {modality: [groups[modality][i] for i in indices] for modality, indices in kept.items()}


def join(
    expander: Expander,
    first: TokenInputs | MultiModalInputs,
    second: TokenInputs | MultiModalInputs,
    with_tensors: bool,
) -> MultiModalInputs:
    """The inputs of `first` followed by `second`. At least one of them must have media."""
    if first["type"] == "token":
        # While a session had no media, the model may have sampled a placeholder.
        expander.check_counts(first["prompt_token_ids"], {}, "the session")
    shift, added = len(first["prompt_token_ids"]), len(second["prompt_token_ids"])
    sides = [side for side in (first, second) if side["type"] == "multimodal"]
    joined = sides[0].copy()
    joined["prompt_token_ids"] = first["prompt_token_ids"] + second["prompt_token_ids"]
    joined["unexpanded_token_ids"] = unexpanded_ids_of(first) + unexpanded_ids_of(second)
    tensors = joined.pop("mm_kwargs", None)
    if second["type"] == "multimodal":
        shifted = {
            modality: [PlaceholderRange(offset + shift, length) for offset, length in spans]
            for modality, spans in second["mm_placeholders"].items()
        }
        if first["type"] == "multimodal":
            _check_compatible(expander, first, second)
            joined["mm_data"] = _concatenate(first["mm_data"], second["mm_data"])
            joined["mm_hashes"] = _concatenate(first["mm_hashes"], second["mm_hashes"])
            shifted = _concatenate(first["mm_placeholders"], shifted)
            tensors = None
        joined["mm_placeholders"] = shifted

    if with_tensors and tensors is not None:
        padding = (0, added) if first["type"] == "multimodal" else (shift, 0)
        joined["mm_kwargs"] = {
            name: torch.nn.functional.pad(value, padding) if is_token_types(name) else value
            for name, value in tensors.items()
        }
    elif with_tensors:
        joined["mm_kwargs"] = make_tensors(expander, joined)
    return joined


def _concatenate(
    first: Mapping[str, list[_Value]], second: Mapping[str, list[_Value]]
) -> dict[str, list[_Value]]:
    return {name: first.get(name, []) + second.get(name, []) for name in {**first, **second}}


def _check_compatible(
    expander: Expander, first: MultiModalInputs, second: MultiModalInputs
) -> None:
    old = expander.scope(None, first.get("mm_processor_kwargs"), "")
    new = expander.scope(None, second.get("mm_processor_kwargs"), "")
    if old.options_text != new.options_text:
        raise InputError(
            f"the prompt's mm_processor_kwargs are {new.options_text}, but the session's are "
            f"{old.options_text}; they are fixed by its first turn with media"
        )
    count = sum(len(keys) for side in (first, second) for keys in side["mm_hashes"].values())
    if count > expander.limits.max_media_items:
        raise InputError(
            f"the session would have {count} media items, "
            f"but limits.max_media_items is {expander.limits.max_media_items}"
        )


def make_tensors(expander: Expander, inputs: MultiModalInputs) -> dict[str, object]:
    """The `mm_kwargs` of inputs, made from their items or taken from the cache."""
    scope = expander.scope(inputs.get("cache_salt"), inputs.get("mm_processor_kwargs"), "")
    items = {
        modality: [
            Item(modality, media, key, scope, f"{modality} {i}")
            for i, (media, key) in enumerate(zip(group, inputs["mm_hashes"][modality], strict=True))
        ]
        for modality, group in inputs["mm_data"].items()
    }
    processed = expander.process(items, with_tensors=True, in_stats=False)
    return expander.tensors(inputs, items, processed, "")
