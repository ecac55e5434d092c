"""Reads a record file back as trajectories."""

import math
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

from promptwire.inputs import InputError, MultiModalInputs
from promptwire.inputs._json import decode, decode_text, parse
from promptwire.inputs._system import Tensor
from promptwire.inputs._values import (
    check_ids,
    check_int,
    check_list,
    check_mapping,
    check_name,
    checks_keywords,
    describe,
)
from promptwire.preprocess import InputPreprocessor, TrainingExample, pipeline_of
from promptwire.server._recording.file import FORMAT, VERSION, is_torn
from promptwire.server._recording.trajectory import Trajectory

_ITEM_KEYS = ("mm_data", "mm_hashes", "mm_placeholders")


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class _Turn:
    """A checked line."""

    parent: "_Turn | None"
    line_number: int
    messages: Sequence[object]
    tools: object
    cache_salt: str | None
    prompt_ids: list[int]
    reply_ids: list[int]
    logprobs: list[float]
    policy_versions: list[str | None]
    message_index: list[int]
    media: object


@checks_keywords
def load_trajectories(
    path: str | os.PathLike[str], preprocessor: InputPreprocessor | None = None
) -> list[Trajectory]:
    """Read the trajectories that `promptwire serve --record` or `serve(record=path)` wrote.

    A last line that is cut short is skipped with a warning, since its turn was never answered.

    Args:
        path: The file. A server may still be writing it.
        preprocessor: That of the recorded model. Only trajectories with media need it, to make
            their tensors.

    Returns:
        A trajectory for each turn that no other continues, in the order in which they began.

    Raises:
        InputError: The file cannot be read, is damaged or of a newer version, or was recorded
            with another tokenizer than the preprocessor's.
    """
    if not isinstance(preprocessor, InputPreprocessor | None):
        raise InputError(f"preprocessor must be an InputPreprocessor, not {describe(preprocessor)}")
    turns = _read_turns(path, preprocessor)
    continued = {turn.parent for turn in turns}
    paths = [_path_to(turn) for turn in turns if turn not in continued]
    paths.sort(key=lambda turns: [turn.line_number for turn in turns])
    return [
        Trajectory(
            [message for turn in turns for message in turn.messages],
            turns[0].tools,
            turns[0].cache_salt,
            partial(_examples, turns, preprocessor),
        )
        for turns in paths
    ]


def _read_turns(path: str | os.PathLike[str], pre: InputPreprocessor | None) -> list[_Turn]:
    name = os.fspath(path)
    try:
        lines = re.split(r"\r\n?|\n", decode_text(Path(path).read_bytes(), name))
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}") from error
    if is_torn(lines[-1]):
        warnings.warn(f"{name}, line {len(lines)} is cut short, and is skipped", stacklevel=4)
        lines.pop()
    turns: dict[str, _Turn] = {}
    for number, text in enumerate(lines, 1):
        if text.strip():
            value = parse(text, name, first_line=number, allow_nan=True)
            try:
                line = _check_line(value, pre)
                if (turn_id := check_name(line.get("id"), "id")) in turns:
                    raise InputError(f"line {turns[turn_id].line_number} has the same id")
                turns[turn_id] = _read_turn(line, number, turns)
            except InputError as error:
                raise InputError(f"{name}, line {number}: {error}") from None
    return list(turns.values())


def _check_line(line: object, pre: InputPreprocessor | None) -> Mapping[str, object]:
    if not isinstance(line, Mapping) or line.get("format") != FORMAT:
        raise InputError(f'this is no recorded turn: its "format" is not "{FORMAT}"')
    if (version := check_int(line.get("version"), "version", 1)) > VERSION:
        raise InputError(
            f"it has format version {version}, but this promptwire reads up to {VERSION}; "
            "upgrade it"
        )
    if "parent" not in line:
        raise InputError("parent is missing")
    is_first = line["parent"] is None
    if pre and is_first and line.get("tokenizer") != pipeline_of(pre).tokenizer.fingerprint:
        raise InputError(
            f"it was recorded with the tokenizer of {str(line.get('model'))[:200]!r}, and that of "
            f"{pre.model.name!r} differs, so its ids would mean other text"
        )
    return line


def _read_turn(line: Mapping[str, object], number: int, earlier: Mapping[str, _Turn]) -> _Turn:
    parent = None
    if line["parent"] is not None:
        parent = earlier.get(check_name(line["parent"], "parent"))
        if parent is None:
            raise InputError("the turn that it continues is on no earlier line")
    prompt_ids = check_ids(line.get("prompt_token_ids"), "prompt_token_ids")
    reply_ids = check_ids(line.get("token_ids"), "token_ids")

    def entries(key: str, count: int) -> Sequence[object]:
        values = check_list(line.get(key), key, "values")
        if len(values) != count:
            raise InputError(f"{key} has {len(values)} entries, but must have {count}")
        return values

    count, salt = len(reply_ids), line.get("cache_salt")
    versions = entries("policy_versions", count) if line.get("policy_versions") else [None] * count
    messages = check_list(line.get("messages"), "messages", "messages")
    indexes = entries("message_index", len(prompt_ids) + count)
    return _Turn(
        parent=parent,
        line_number=number,
        messages=[check_mapping(message, f"messages[{i}]") for i, message in enumerate(messages)],
        tools=line.get("tools"),
        cache_salt=None if salt is None else check_name(salt, "cache_salt"),
        prompt_ids=prompt_ids,
        reply_ids=reply_ids,
        logprobs=[_logprob(value) for value in entries("logprobs", count)],
        policy_versions=[None if v is None else check_name(v, "a version") for v in versions],
        message_index=[check_int(index, "a message's index", -1) for index in indexes],
        media=line.get("media"),
    )


def _logprob(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | None):
        raise InputError(f"a logprob must be a number or null, not {describe(value)}")
    return math.nan if value is None else float(value)


def _path_to(last: _Turn) -> list[_Turn]:
    turns = [last]
    while (parent := turns[-1].parent) is not None:
        turns.append(parent)
    return turns[::-1]


def _examples(turns: Sequence[_Turn], pre: InputPreprocessor | None) -> list[TrainingExample]:
    ids: list[int] = []
    mask: list[bool] = []
    logprobs: list[float] = []
    versions: list[str | None] = []
    for turn in turns:
        given = len(turn.prompt_ids)
        ids += turn.prompt_ids + turn.reply_ids
        mask += [False] * given + [True] * len(turn.reply_ids)
        logprobs += [0.0] * given + turn.logprobs
        versions += [None] * given + turn.policy_versions
    example = TrainingExample(
        token_ids=ids,
        loss_mask=mask,
        message_index=[index for turn in turns for index in turn.message_index],
        mm_kwargs=_tensors(turns, ids, pre) if any(turn.media for turn in turns) else {},
        logprobs=logprobs,
        policy_versions=versions,
    )
    return [example]


def _tensors(
    turns: Sequence[_Turn], ids: list[int], pre: InputPreprocessor | None
) -> dict[str, Tensor]:
    """Join the turns' media into processed inputs, for which the preprocessor makes tensors."""
    if pre is None:
        raise InputError(
            "this trajectory has media, and their tensors are not in the file; "
            "pass the model's preprocessor to load_trajectories"
        )
    unexpanded: list[int] = []
    items: dict[str, dict[str, list[object]]] = {key: {} for key in _ITEM_KEYS}
    options = None
    for turn in turns:
        path = f"line {turn.line_number}: media"
        media = check_mapping(decode(turn.media or {}, path, pre.limits), path)
        unexpanded += check_ids(media.get("unexpanded_token_ids", turn.prompt_ids), path)
        unexpanded += turn.reply_ids
        options = media.get("mm_processor_kwargs", options)
        for key, by_modality in items.items():
            for modality, new in check_mapping(media.get(key, {}), f"{path}.{key}").items():
                by_modality.setdefault(modality, []).extend(check_list(new, path, "items"))
    inputs = {
        "type": "multimodal",
        "prompt_token_ids": ids,
        "unexpanded_token_ids": unexpanded,
        "mm_processor_kwargs": options,
        "cache_salt": turns[0].cache_salt,
        **items,
    }
    return cast(MultiModalInputs, pre.preprocess(cast(MultiModalInputs, inputs)))["mm_kwargs"]
