"""Checks processed inputs that a caller passes back in, and may have edited."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch

from promptwire.inputs import InputError, MultiModalInputs
from promptwire.inputs._values import join_path
from promptwire.preprocess._media.expand.editing import ordered_ranges
from promptwire.preprocess._media.expand.expander import Expander, Items, Outputs
from promptwire.preprocess._media.expand.speech import check_encoder_inputs
from promptwire.preprocess._media.expand.splicing import Splicer


def recheck_inputs(
    expander: Expander, inputs: MultiModalInputs, path: str, encodes_audio: bool, with_tensors: bool
) -> MultiModalInputs:
    """Derive the ids, ranges, keys and tensors from `mm_data`, and refuse inputs that differ."""
    where = join_path(path, "mm_data")
    modalities = [modality for modality, values in inputs["mm_data"].items() if values]
    if encodes_audio:
        check_encoder_inputs(expander.processor.model, inputs, path)
    elif any(expander.placeholder_modality(name, where) != name for name in modalities):
        raise InputError(f"{where} has video, which this model takes as images")
    items = _reidentify(expander, inputs, path)
    if not encodes_audio:
        counts = {modality: (modality, len(group)) for modality, group in items.items()}
        ids_path = join_path(path, "unexpanded_token_ids")
        expander.check_counts(inputs["unexpanded_token_ids"], counts, ids_path)
    needs_tensors = with_tensors or "mm_kwargs" in inputs
    processed = expander.process(items, needs_tensors, room=len(inputs["prompt_token_ids"]))
    if not encodes_audio:
        _check_ids(expander.splicer, inputs, processed, path)

    checked = inputs.copy()
    checked["mm_data"] = {name: [item.media for item in group] for name, group in items.items()}
    checked["mm_hashes"] = {name: [item.key for item in group] for name, group in items.items()}
    checked["mm_placeholders"] = {name: inputs["mm_placeholders"][name] for name in items}
    tensors = expander.tensors(inputs, items, processed, path) if needs_tensors else {}
    if (given := checked.pop("mm_kwargs", None)) is not None:
        for name in {**given, **tensors}:
            if not _agree(given.get(name), tensors.get(name)):
                raise InputError(
                    f"{join_path(path, 'mm_kwargs')}[{name!r}] is not what the processor makes of "
                    "mm_data here; delete mm_kwargs to have them made again"
                )
    if with_tensors:
        checked["mm_kwargs"] = tensors
    return checked


def _reidentify(expander: Expander, inputs: MultiModalInputs, path: str) -> Items:
    """Decode the items of the inputs, each with a key that matches its content."""
    where = join_path(path, "mm_data")
    given = cast(Mapping[str, Mapping[str, Sequence[object]]], inputs)
    counts = {
        key: {modality: len(group) for modality, group in given[key].items() if group}
        for key in ("mm_data", "mm_hashes", "mm_placeholders")
    }
    total = sum(counts["mm_data"].values())
    if not 0 < total <= expander.limits.max_media_items:
        raise InputError(
            f"{where} has {total} items, but must have from 1 to "
            f"limits.max_media_items ({expander.limits.max_media_items})"
        )
    for key, count in counts.items():
        if count != counts["mm_data"]:
            raise InputError(
                f"{join_path(path, key)} counts {count} items, "
                f"but mm_data counts {counts['mm_data']}"
            )
    scope = expander.scope(inputs.get("cache_salt"), inputs.get("mm_processor_kwargs"), path)
    hashes = inputs["mm_hashes"]
    return {
        modality: [
            expander.store.reidentify(modality, value, key, scope, f"{where}[{modality!r}][{i}]")
            for i, (value, key) in enumerate(zip(values, hashes[modality], strict=True))
        ]
        for modality, values in inputs["mm_data"].items()
        if values
    }


def _check_ids(splicer: Splicer, inputs: MultiModalInputs, processed: Outputs, path: str) -> None:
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

    # A session does not merge the text at the edge of an expansion with the ids of another turn,
    # so the same text and control ids are accepted in another tokenization.
    cores = [list(expansion[splicer.core(expansion)]) for expansion in expansions]
    texts = {splicer.tokenizer.decode(each, skip_special_tokens=False) for each in (ids, expected)}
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
            f"{join_path(path, key)} does not match unexpanded_token_ids with mm_data expanded; "
            "edit the prompt and preprocess it again"
        )


def _agree(given: object, ours: object) -> bool:
    if isinstance(ours, list | tuple) and isinstance(given, list | tuple):
        return len(given) == len(ours) and all(map(_agree, given, ours))
    if not isinstance(ours, torch.Tensor):
        return type(given) is type(ours) and given == ours
    if not isinstance(given, torch.Tensor) or given.layout != ours.layout or given.is_meta:
        return False
    if given.shape != ours.shape or given.dtype != ours.dtype:
        return False
    # Another machine's arithmetic may differ in the last digits.
    return given.cpu().equal(ours) or given.cpu().allclose(ours, rtol=0, atol=1e-4)
