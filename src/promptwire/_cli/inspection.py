"""What a model will see for a prompt, as plain data."""

import copy
import dataclasses
import difflib
import sys
from collections.abc import Mapping
from typing import Any

from promptwire.inputs import EMBEDDING_ID, SingletonInputs, ids_of, prompt_side
from promptwire.inputs._checks import checked_request
from promptwire.preprocess import InputPreprocessor, pipeline_of
from promptwire.preprocess._prepare import Pipeline, Side
from promptwire.preprocess._tokenize import Detokenizer

VERSION = 1


def inspect_prompt(
    preprocessor: InputPreprocessor, prompt: object, max_length: int | None, truncate: Side | None
) -> dict[str, Any]:
    """The report on a prompt. One that is too long is reported too, unless it is to be cut."""
    pipeline = pipeline_of(preprocessor)
    model = pipeline.model
    limit = min(model.max_model_len, max_length or model.max_model_len)
    checked = checked_request(prompt, "", pipeline.limits)

    unlimited = copy.copy(pipeline)
    unlimited.model = dataclasses.replace(
        model, max_model_len=sys.maxsize, max_decoder_len=sys.maxsize
    )
    whole = inputs = unlimited.prepare(checked, with_tensors=False).inputs
    if truncate is not None:
        inputs = pipeline.prepare(
            checked, max_length=max_length, truncate=truncate, with_tensors=False
        )[0]

    report = {"version": VERSION, "model": model.name}
    report |= _side(pipeline, prompt_side(inputs), prompt_side(whole), limit, truncate)
    if "decoder" in inputs and "decoder" in whole:
        limit = model.max_decoder_len
        report["decoder"] = _side(pipeline, inputs["decoder"], whole["decoder"], limit, truncate)
    return report


def _side(
    pipeline: Pipeline,
    inputs: SingletonInputs,
    whole: SingletonInputs,
    limit: int,
    truncate: Side | None,
) -> dict[str, Any]:
    ids, control_ids = ids_of(inputs), pipeline.chat.control_ids
    given: Mapping[str, Any] = inputs
    media = sorted(
        (
            {"modality": modality, "item": i, "offset": span.offset, "length": span.length}
            for modality, spans in given.get("mm_placeholders", {}).items()
            for i, span in enumerate(spans)
        ),
        key=lambda span: span["offset"],
    )
    kinds = [
        "embedding" if token == EMBEDDING_ID else "control" if token in control_ids else "text"
        for token in ids
    ]
    for span in media:
        kinds[span["offset"] : span["offset"] + span["length"]] = ["media"] * span["length"]

    reader = Detokenizer(pipeline.tokenizer, [], skip_special_tokens=False)
    texts = ["" if token == EMBEDDING_ID else reader.add(token) for token in ids]
    if texts:
        texts[-1] += reader.flush()
    if "encoder_prompt_token_ids" in given and pipeline.media.encodes_audio:
        texts = [""] * len(ids)

    everything = ids_of(whole)
    return {
        "length": len(ids),
        "limit": limit,
        "fits": len(ids) <= limit,
        "truncated_tokens": given.get("truncated_tokens", 0),
        "cut": [
            {
                "offset": offset,
                "length": len(span),
                "text": pipeline.tokenizer.decode(
                    everything[span.start : span.stop], skip_special_tokens=False
                ),
            }
            for offset, span in _cuts(everything, ids, truncate, control_ids)
        ],
        "media": media,
        "tokens": [
            {"id": token, "text": text, "kind": kind}
            for token, text, kind in zip(ids, texts, kinds, strict=True)
        ],
    }


def _cuts(
    whole: list[int], kept: list[int], side: Side | None, control_ids: frozenset[int]
) -> list[tuple[int, range]]:
    """Each stretch of `whole` that is missing from `kept`, with its place in `kept`."""
    if len(whole) <= len(kept):
        return []
    head = _shared(whole, kept)
    tail = _shared(whole[::-1], kept[::-1])
    if head + tail >= len(kept):
        # Repeated tokens leave a choice of places. A chat is cut where a turn starts.
        places = range(len(kept) - tail, head + 1)
        starts = [i for i in places if whole[i] in control_ids and whole[i - 1] not in control_ids]
        offset = starts[-1] if starts else places[-1 if side == "right" else 0]
        return [(offset, range(offset, offset + len(whole) - len(kept)))]
    middle = whole[head : len(whole) - tail], kept[head : len(kept) - tail]
    changes = difflib.SequenceMatcher(None, *middle, autojunk=False).get_opcodes()
    return [
        (head + offset, range(head + start, head + end))
        for change, start, end, offset, _ in changes
        if change in ("delete", "replace")
    ]


def _shared(first: list[int], second: list[int]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
