"""A saved session: one JSON object with a format name and a version."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path

from promptwire.engine_bridge._session.transcript import Transcript, Turn
from promptwire.inputs import InputError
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
)
from promptwire.preprocess._prepare import Pipeline, restore

_FORMAT = "promptwire-session"
_VERSION = 1
_KEYS = ("format", "version", "model", "tokenizer", "cache_salt", "inputs", "turns", "chat")
_TURN_KEYS = tuple(field.name for field in dataclasses.fields(Turn))


def save_transcript(
    transcript: Transcript, pipeline: Pipeline, path: str | os.PathLike[str]
) -> None:
    context, limits = transcript.context, pipeline.limits
    inputs = context.inputs and {
        # The model's tensors are far larger than the media that they are made from.
        key: value
        for key, value in context.inputs.items()
        if key != "mm_kwargs"
    }
    turns = [
        vars(turn) | {"logprobs": None if turn.logprobs is None else list(turn.logprobs)}
        for turn in transcript.turns
    ]
    document = {
        "format": _FORMAT,
        "version": _VERSION,
        "model": pipeline.model.name,
        "tokenizer": pipeline.tokenizer.fingerprint,
        "cache_salt": context.cache_salt,
        "inputs": encode(inputs, "inputs", limits),
        "turns": encode(turns, "turns", limits),
        "chat": None if context.chat is None else context.chat.to_json(),
    }
    replace_file(Path(path), dump(document) + "\n")


def load_transcript(
    path: str | os.PathLike[str], pipeline: Pipeline, with_tensors: bool
) -> Transcript:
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


def _read(document: object, pipeline: Pipeline, with_tensors: bool) -> Transcript:
    limits = pipeline.limits
    if not isinstance(document, Mapping) or document.get("format") != _FORMAT:
        raise InputError(f'this is no saved session: its "format" is not "{_FORMAT}"')
    if (version := check_int(document.get("version"), "version", 1)) > _VERSION:
        raise InputError(
            f"the session has format version {version}, but this promptwire reads up to "
            f"{_VERSION}; upgrade it"
        )
    _check_exact_keys(document, _KEYS, "the session")
    if document["tokenizer"] != pipeline.tokenizer.fingerprint:
        raise InputError(
            f"the session was saved with the tokenizer of {str(document['model'])[:200]!r}, and "
            f"that of {pipeline.model.name!r} differs, so its ids would mean other text"
        )
    inputs, salt, chat = document["inputs"], document["cache_salt"], document["chat"]
    if inputs is not None:
        inputs = checked_inputs(decode(inputs, "inputs", limits), "inputs", limits, copy=False)
    if chat is not None:
        from promptwire.preprocess._chat import ChatState

        chat = ChatState.from_json(chat)
    salt = None if salt is None else check_name(salt, "cache_salt")
    context = restore(pipeline, inputs, salt, chat, with_tensors=with_tensors)

    turns: list[Turn] = []
    end = 0
    for i, turn in enumerate(
        check_list(decode(document["turns"], "turns", limits), "turns", "turns")
    ):
        turns.append(_read_turn(turn, f"turns[{i}]", end))
        end = turns[-1].end
    transcript = Transcript(context, tuple(turns))
    if end != len(transcript.token_ids):
        raise InputError(f"the turns end at {end}, but there are {len(transcript.token_ids)} ids")
    return transcript


def _read_turn(value: object, path: str, start: int) -> Turn:
    turn = check_mapping(value, path)
    _check_exact_keys(turn, _TURN_KEYS, path)
    check_int(turn["start"], f"{path}.start", start, start)
    reply_start = check_int(turn["reply_start"], f"{path}.reply_start", start)
    count = check_int(turn["end"], f"{path}.end", reply_start) - reply_start
    check_text(turn["text"], f"{path}.text")
    check_keys([turn["finish_reason"]], ("stop", "length"), path, noun="finish_reason")
    if not isinstance(turn["stop_reason"], str | int | None):
        raise InputError(f"{path}.stop_reason is {describe(turn['stop_reason'])}")
    logprobs = turn["logprobs"]
    if logprobs is not None:
        logprobs = check_list(logprobs, f"{path}.logprobs", "numbers")
        if len(logprobs) != count or not all(_is_logprob(number) for number in logprobs):
            raise InputError(f"{path}.logprobs must be {count} numbers, one for each sampled id")
        logprobs = tuple(map(float, logprobs))
    return Turn(**{**turn, "logprobs": logprobs})


def _is_logprob(value: object) -> bool:
    # A tool that rewrites JSON may turn -3.0 into -3.
    return type(value) is float or (type(value) is int and abs(value) < 2**63)


def _check_exact_keys(mapping: Mapping[str, object], keys: tuple[str, ...], path: str) -> None:
    check_keys(mapping, keys, path)
    for key in keys:
        if key not in mapping:
            raise InputError(f"{path} has no {key!r}")
