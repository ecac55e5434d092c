"""A saved session: one JSON object with a format name and a version."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from promptwire.engine_bridge._session.options import SessionOptions
from promptwire.engine_bridge._session.transcript import Segment, Transcript, Turn
from promptwire.inputs import InputError, Limits
from promptwire.inputs._checks import checked_inputs
from promptwire.inputs._json import decode, dump, encode, parse
from promptwire.inputs._system import replace_file
from promptwire.inputs._values import (
    check_int,
    check_keys,
    check_list,
    check_mapping,
    check_name,
    check_text,
    describe,
    join_path,
)
from promptwire.preprocess._prepare import Pipeline, check_mark, infer_marks, restore

_FORMAT = "promptwire-session"
_VERSION = 2
_SEGMENT_KEYS = ("inputs", "chat", "carried_ids", "carried_messages")
_KEYS = (
    *("format", "version", "model", "tokenizer", "cache_salt", "seed", "forks", "on_overflow"),
    *(*_SEGMENT_KEYS, "earlier_segments", "turns"),
)
_TURN_KEYS = (*(field.name for field in dataclasses.fields(Turn)), "mark")
# What version 1 lacks, with the values that its sessions had.
_NEW_KEYS = {
    "seed": None,
    "forks": 0,
    "on_overflow": "error",
    "carried_ids": 0,
    "carried_messages": 0,
    "earlier_segments": (),
}
_NEW_TURN_KEYS = {"policy_versions": None, "segment": 0, "mark": None}


def save_session(
    transcript: Transcript,
    options: SessionOptions,
    pipeline: Pipeline,
    path: str | os.PathLike[str],
) -> None:
    *earlier, last = (_segment_json(segment, pipeline.limits) for segment in transcript.segments)
    turns = [
        {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in vars(turn).items()
        }
        | {"mark": mark}
        for turn, mark in zip(transcript.turns, transcript.marks, strict=True)
    ]
    document = {
        "format": _FORMAT,
        "version": _VERSION,
        "model": pipeline.model.name,
        "tokenizer": pipeline.tokenizer.fingerprint,
        "cache_salt": transcript.context.cache_salt,
        "seed": options.seed,
        "forks": options.forks,
        "on_overflow": options.on_overflow,
        **last,
        "earlier_segments": earlier,
        "turns": encode(turns, "turns", pipeline.limits),
    }
    replace_file(Path(path), dump(document) + "\n")


def _segment_json(segment: Segment, limits: Limits) -> dict[str, object]:
    context = segment.context
    # The model's tensors are far larger than the media that they are made from.
    inputs = context.inputs and {k: v for k, v in context.inputs.items() if k != "mm_kwargs"}
    return {
        "inputs": encode(inputs, "inputs", limits),
        "chat": None if context.chat is None else context.chat.to_json(),
        "carried_ids": segment.carried_ids,
        "carried_messages": segment.carried_messages,
    }


def load_session(
    path: str | os.PathLike[str], pipeline: Pipeline, with_tensors: bool
) -> tuple[Transcript, SessionOptions]:
    name = os.fspath(path)
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}") from error
    document = parse(content, name, pipeline.limits)
    try:
        return _read(document, pipeline, with_tensors)
    except InputError as error:
        error.args = (f"{name}: {error}",)
        raise


def _read(
    document: object, pipeline: Pipeline, with_tensors: bool
) -> tuple[Transcript, SessionOptions]:
    if not isinstance(document, Mapping) or document.get("format") != _FORMAT:
        raise InputError(f'this is no saved session: its "format" is not "{_FORMAT}"')
    if (version := check_int(document.get("version"), "version", 1)) > _VERSION:
        raise InputError(
            f"the session has format version {version}, but this promptwire reads up to "
            f"{_VERSION}; upgrade it"
        )
    saved = _with_keys(document, _KEYS, "the session", _NEW_KEYS if version == 1 else {})
    if saved["tokenizer"] != pipeline.tokenizer.fingerprint:
        raise InputError(
            f"the session was saved with the tokenizer of {str(saved['model'])[:200]!r}, and "
            f"that of {pipeline.model.name!r} differs, so its ids would mean other text"
        )
    salt = None if saved["cache_salt"] is None else check_name(saved["cache_salt"], "cache_salt")
    segments = []
    for i, value in enumerate(check_list(saved["earlier_segments"], "earlier_segments", "dicts")):
        path = f"earlier_segments[{i}]"
        segments.append(
            _read_segment(_with_keys(value, _SEGMENT_KEYS, path, {}), path, pipeline, salt, False)
        )
    segments.append(_read_segment(saved, "", pipeline, salt, with_tensors))

    values = check_list(decode(saved["turns"], "turns", pipeline.limits), "turns", "turns")
    defaults = _NEW_TURN_KEYS if version == 1 else {}
    rows = [_with_keys(row, _TURN_KEYS, f"turns[{i}]", defaults) for i, row in enumerate(values)]
    turns = _read_turns(rows, segments)
    if version == 1:
        spans = [(turn.start, turn.reply_start, turn.end) for turn in turns]
        marks = infer_marks(pipeline, segments[0].context, spans)
    else:
        marks = [
            None if row["mark"] is None else check_mark(row["mark"], f"turns[{i}].mark")
            for i, row in enumerate(rows)
        ]
    options = SessionOptions(
        seed=saved["seed"], on_overflow=saved["on_overflow"], forks=saved["forks"]
    )
    return Transcript(tuple(segments), tuple(turns), tuple(marks)), options


def _read_segment(
    saved: Mapping[str, object], path: str, pipeline: Pipeline, salt: str | None, with_tensors: bool
) -> Segment:
    inputs, chat = None, None
    if saved["inputs"] is not None:
        where, limits = join_path(path, "inputs"), pipeline.limits
        inputs = checked_inputs(decode(saved["inputs"], where, limits), where, limits, copy=False)
    if saved["chat"] is not None:
        from promptwire.preprocess._chat import ChatState

        chat = ChatState.from_json(saved["chat"])
    return Segment(
        restore(pipeline, inputs, salt, chat, with_tensors=with_tensors),
        check_int(saved["carried_ids"], join_path(path, "carried_ids")),
        check_int(saved["carried_messages"], join_path(path, "carried_messages")),
    )


def _read_turns(rows: Sequence[Mapping[str, Any]], segments: Sequence[Segment]) -> list[Turn]:
    """The turns, which must cover each segment after its carried ids, in order."""
    ends = [segment.carried_ids for segment in segments]
    turns, segment = [], 0
    for i, row in enumerate(rows):
        segment = check_int(row["segment"], f"turns[{i}].segment", segment, len(segments) - 1)
        turns.append(_read_turn(row, f"turns[{i}]", ends[segment]))
        ends[segment] = turns[-1].end
    for end, length in zip(ends, (segment.context.length for segment in segments), strict=True):
        if end != length:
            raise InputError(f"the turns end at {end}, but there are {length} ids")
    return turns


def _read_turn(row: Mapping[str, Any], path: str, start: int) -> Turn:
    check_int(row["start"], f"{path}.start", start, start)
    reply_start = check_int(row["reply_start"], f"{path}.reply_start", start)
    count = check_int(row["end"], f"{path}.end", reply_start) - reply_start
    check_text(row["text"], f"{path}.text")
    check_keys([row["finish_reason"]], ("stop", "length", "abort"), path, noun="finish_reason")
    if not isinstance(row["stop_reason"], str | int | None):
        raise InputError(f"{path}.stop_reason is {describe(row['stop_reason'])}")
    fields = {key: value for key, value in row.items() if key != "mark"}
    if row["logprobs"] is not None:
        logprobs = check_list(row["logprobs"], f"{path}.logprobs", "numbers")
        if len(logprobs) != count or not all(map(_is_logprob, logprobs)):
            raise InputError(f"{path}.logprobs must be {count} numbers, one for each sampled id")
        fields["logprobs"] = tuple(map(float, row["logprobs"]))
    if row["policy_versions"] is not None:
        versions = tuple(check_list(row["policy_versions"], f"{path}.policy_versions", "strings"))
        if len(versions) != count or not all(isinstance(v, str | None) for v in versions):
            raise InputError(f"{path}.policy_versions must be {count} strings or nulls")
        fields["policy_versions"] = versions
    return Turn(**fields)


def _is_logprob(value: object) -> bool:
    # A tool that rewrites JSON may turn -3.0 into -3.
    return type(value) is float or (type(value) is int and abs(value) < 2**63)


def _with_keys(
    value: object, keys: Sequence[str], path: str, defaults: Mapping[str, object]
) -> dict[str, Any]:
    """A dict that has exactly these keys, once `defaults` are filled in."""
    mapping = {**defaults, **check_mapping(value, path)}
    check_keys(mapping, keys, path)
    for key in keys:
        if key not in mapping:
            raise InputError(f"{path} has no {key!r}")
    return mapping
