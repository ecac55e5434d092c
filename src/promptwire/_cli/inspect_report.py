"""Builds the report of `promptwire inspect`: the tokens of a prompt, and what truncation cut."""

import copy
import dataclasses
import difflib
import sys
from collections.abc import Mapping
from typing import Any, cast

from promptwire._cli.inspect_view import Cut, MediaSpan, Report, SideReport
from promptwire.inputs import EMBEDDING_ID, SingletonInputs, ids_of, prompt_side
from promptwire.inputs._checks import checked_request
from promptwire.inputs._system import common_prefix_length
from promptwire.preprocess import InputPreprocessor, pipeline_of
from promptwire.preprocess._prepare import Pipeline, Side
from promptwire.preprocess._tokenize import Detokenizer
from promptwire.preprocess._training import TrainOn, chat_example, finished_chat

VERSION = 1


def inspect_prompt(
    preprocessor: InputPreprocessor,
    prompt: object,
    max_length: int | None,
    truncate: Side | None,
    train_on: TrainOn | None = None,
) -> Report:
    """Report on a prompt. One that is too long is reported whole, unless `truncate` is given."""
    pipeline = pipeline_of(preprocessor)
    model = pipeline.model
    limit = min(model.max_model_len, max_length or model.max_model_len)
    checked = checked_request(prompt, "", pipeline.limits)
    if train_on is not None:
        checked = finished_chat(pipeline, checked)

    unlimited = copy.copy(pipeline)
    unlimited.model = dataclasses.replace(
        model, max_model_len=sys.maxsize, max_decoder_len=sys.maxsize
    )
    whole = inputs = unlimited.prepare(checked, with_tensors=False).inputs
    if truncate is not None:
        inputs = pipeline.prepare(
            checked, max_length=max_length, truncate=truncate, with_tensors=False
        ).inputs

    side = _side(pipeline, prompt_side(inputs), prompt_side(whole), limit, truncate)
    if train_on is not None:
        if truncate is None:
            example = chat_example(unlimited, checked, train_on, None, None)
        else:
            example = chat_example(pipeline, checked, train_on, max_length, truncate)
        labels = zip(side["tokens"], example.loss_mask, example.message_index, strict=True)
        for token, is_trained, index in labels:
            token["loss_mask"], token["message_index"] = is_trained, index
    report = cast(Report, {"version": VERSION, "model": model.name, **side})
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
) -> SideReport:
    """Report on one side of a prompt. `whole` is what `inputs` were before truncation."""
    ids, control_ids = ids_of(inputs), pipeline.chat.control_ids
    given: Mapping[str, Any] = inputs
    media = [
        MediaSpan(modality=modality, item=i, offset=span.offset, length=span.length)
        for modality, spans in given.get("mm_placeholders", {}).items()
        for i, span in enumerate(spans)
    ]
    media.sort(key=lambda span: span["offset"])
    kinds = [
        "embedding" if token == EMBEDDING_ID else "control" if token in control_ids else "text"
        for token in ids
    ]
    for span in media:
        kinds[span["offset"] : span["offset"] + span["length"]] = ["media"] * span["length"]

    detokenizer = Detokenizer(pipeline.tokenizer, [], skip_special_tokens=False)
    texts = ["" if token == EMBEDDING_ID else detokenizer.add(token) for token in ids]
    if texts:
        texts[-1] += detokenizer.flush()
    if "encoder_prompt_token_ids" in given and pipeline.media.encodes_audio:
        texts = [""] * len(ids)

    cuts = []
    for offset, removed in _cuts(ids_of(whole), ids, truncate, control_ids):
        text = pipeline.tokenizer.decode(removed, skip_special_tokens=False)
        cuts.append(Cut(offset=offset, length=len(removed), text=text))
    return {
        "length": len(ids),
        "limit": limit,
        "fits": len(ids) <= limit,
        "truncated_tokens": given.get("truncated_tokens", 0),
        "cut": cuts,
        "media": media,
        "tokens": [
            {"id": token, "text": text, "kind": kind}
            for token, text, kind in zip(ids, texts, kinds, strict=True)
        ],
    }


def _cuts(
    whole: list[int], kept: list[int], side: Side | None, control_ids: frozenset[int]
) -> list[tuple[int, list[int]]]:
    """Each run of ids that truncation removed from `whole`, with its offset in `kept`."""
    if len(whole) <= len(kept):
        return []
    head = common_prefix_length(whole, kept)
    tail = common_prefix_length(whole[::-1], kept[::-1])
    if head + tail >= len(kept):
        # With repeated tokens, several offsets fit. Prefer one where a turn of a chat starts.
        offsets = range(len(kept) - tail, head + 1)
        starts = [i for i in offsets if whole[i] in control_ids and whole[i - 1] not in control_ids]
        offset = starts[-1] if starts else offsets[-1 if side == "right" else 0]
        return [(offset, whole[offset : offset + len(whole) - len(kept)])]
    middle = whole[head : len(whole) - tail], kept[head : len(kept) - tail]
    changes = difflib.SequenceMatcher(None, *middle, autojunk=False).get_opcodes()
    return [
        (head + offset, whole[head + start : head + end])
        for change, start, end, offset, _ in changes
        if change in ("delete", "replace")
    ]
