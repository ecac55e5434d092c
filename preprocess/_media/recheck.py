"""Processed inputs that come back. They may have been edited, so all is derived again."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch

from promptwire.inputs import InputError, MultiModalInputs
from promptwire.inputs._values import join_path
from promptwire.preprocess._media.editing import ordered_ranges
from promptwire.preprocess._media.expansion import Expander
from promptwire.preprocess._media.identity import Scope
from promptwire.preprocess._media.items import Item
from promptwire.preprocess._media.processor import Processed
from promptwire.preprocess._media.splicing import Splicer

_ADVICE = "edit the prompt and preprocess it again"


def recheck(
    expander: Expander, inputs: MultiModalInputs, path: str, with_tensors: bool
) -> MultiModalInputs:
    for modality, values in inputs["mm_data"].items():
        if values and expander.slot(modality, join_path(path, "mm_data")) != modality:
            raise InputError(
                f"{join_path(path, 'mm_data')} has video, which this model takes as images"
            )
    scope, items = reidentify(expander, inputs, path)
    counts = {modality: (modality, len(some)) for modality, some in items.items()}
    expander.check_counts(
        inputs["unexpanded_token_ids"], counts, join_path(path, "unexpanded_token_ids")
    )

    needs_tensors = with_tensors or "mm_kwargs" in inputs
    processed = expander.process(items, scope, needs_tensors)
    _check_ids(expander.splicer, inputs, processed, path)
    tensors = expander.tensors(inputs, items, processed, scope, path) if needs_tensors else None
    return renewed(inputs, items, tensors, path, with_tensors)


def reidentify(
    expander: Expander, inputs: MultiModalInputs, path: str
) -> tuple[Scope, dict[str, list[Item]]]:
    """The items of the inputs, each under a key that truly stands for it."""
    given = cast(Mapping[str, Mapping[str, list[Any]]], inputs)
    counts = {
        key: {modality: len(some) for modality, some in given[key].items() if some}
        for key in ("mm_data", "mm_hashes", "mm_placeholders")
    }
    total = sum(counts["mm_data"].values())
    if not 0 < total <= expander.limits.max_media_items:
        raise InputError(
            f"{join_path(path, 'mm_data')} has {total} items, but must have from 1 to "
            f"limits.max_media_items ({expander.limits.max_media_items})"
        )
    for key, count in counts.items():
        if count != counts["mm_data"]:
            raise InputError(
                f"{join_path(path, key)} counts {count} items, but mm_data counts {counts['mm_data']}"
            )
    scope = expander.scope(inputs.get("cache_salt"), inputs.get("mm_processor_kwargs"), path)
    return scope, {
        modality: [
            expander.store.reidentify(
                modality, value, key, scope, f"{join_path(path, 'mm_data')}[{modality!r}][{i}]"
            )
            for i, (value, key) in enumerate(
                zip(values, inputs["mm_hashes"][modality], strict=True)
            )
        ]
        for modality, values in inputs["mm_data"].items()
        if values
    }


def renewed(
    inputs: MultiModalInputs,
    items: Mapping[str, Sequence[Item]],
    tensors: dict[str, Any] | None,
    path: str,
    with_tensors: bool,
) -> MultiModalInputs:
    """The inputs with what was derived. Given tensors that differ from ours are refused."""
    checked = inputs.copy()
    checked["mm_data"] = {name: [item.media for item in some] for name, some in items.items()}
    checked["mm_hashes"] = {name: [item.key for item in some] for name, some in items.items()}
    checked["mm_placeholders"] = {name: inputs["mm_placeholders"][name] for name in items}
    given = checked.pop("mm_kwargs", None)
    if given is not None and tensors is not None:
        for name in {**given, **tensors}:
            if not _agree(given.get(name), tensors.get(name)):
                raise InputError(
                    f"{join_path(path, 'mm_kwargs')}[{name!r}] is not what the processor makes of "
                    "mm_data here; delete mm_kwargs to have them made again"
                )
    if with_tensors and tensors is not None:
        checked["mm_kwargs"] = tensors
    return checked


def _check_ids(
    splicer: Splicer,
    inputs: MultiModalInputs,
    processed: Mapping[str, Sequence[Processed]],
    path: str,
) -> None:
    ids, unexpanded = inputs["prompt_token_ids"], inputs["unexpanded_token_ids"]
    found = splicer.find(unexpanded)
    queues = {
        modality: zip(results, inputs["mm_placeholders"][modality], strict=True)
        for modality, results in processed.items()
    }
    pairs = [next(queues[modality]) for _, modality in found]
    expansions, ranges = [result.ids for result, _ in pairs], [span for _, span in pairs]
    expected, expected_ranges = splicer.splice(unexpanded, found, expansions)
    if ids == expected and ranges == expected_ranges:
        return

    # A session never merges an item's first or last text with the ids of another turn.
    cores = [list(expansion[splicer.core(expansion)]) for expansion in expansions]
    texts = {splicer.tokenizer.decode(some, skip_special_tokens=False) for some in (ids, expected)}
    spans = [ids[offset : offset + length] for offset, length in ranges]
    control = splicer.processor.control_ids
    if not (
        any(len(core) < len(whole) for core, whole in zip(cores, expansions, strict=True))
        and len(texts) == 1
        and [i for i in ids if i in control] == [i for i in expected if i in control]
        and ranges == ordered_ranges(inputs)
        and [span[splicer.core(span)] for span in spans] == cores
        and splicer.align(ids, ranges, unexpanded)
    ):
        key = "mm_placeholders" if ids == expected else "prompt_token_ids"
        raise InputError(
            f"{join_path(path, key)} does not match unexpanded_token_ids with mm_data expanded; {_ADVICE}"
        )


def _agree(given: object, ours: object) -> bool:
    if isinstance(ours, list | tuple):
        return (
            isinstance(given, list | tuple)
            and len(given) == len(ours)
            and all(map(_agree, given, ours))
        )
    if not isinstance(ours, torch.Tensor):
        return type(given) is type(ours) and given == ours
    if not isinstance(given, torch.Tensor) or given.layout != ours.layout or given.is_meta:
        return False
    if given.shape != ours.shape or given.dtype != ours.dtype:
        return False
    # Another machine's arithmetic may differ in the last digits.
    return given.cpu().equal(ours) or given.cpu().allclose(ours, rtol=0, atol=1e-4)
