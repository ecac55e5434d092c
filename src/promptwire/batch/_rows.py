"""Parses one line of input into a prompt and its sampling parameters."""

from collections.abc import Mapping
from typing import NamedTuple, cast

from promptwire.batch._input import MAX_LINE_CHARS, Line
from promptwire.batch._openai import OpenAIRow, is_openai_line, openai_error_record, read_openai_row
from promptwire.batch._records import Record, error_record
from promptwire.batch._runner import Job
from promptwire.inputs import (
    InputError,
    Limits,
    ProcessorInputs,
    Prompt,
    SamplingParams,
    UnsupportedError,
)
from promptwire.inputs._checks import PROMPT_KEYS
from promptwire.inputs._json import (
    TAG,
    decode,
    is_envelope,
    open_envelope,
    params_from_fields,
    parse,
)
from promptwire.inputs._values import check_keys, describe, suggestion
from promptwire.preprocess._prepare import row_prompt, without_nulls

_PROCESSED_TYPES = ("token", "embeds", "multimodal")
_CHAT_COLUMNS = ("tools", "chat_template_kwargs")
_COLUMN_ADVICE = " (for a dataset's rows, name the prompt's column with --prompt-column)"


class Row(NamedTuple):
    """A parsed line. The bridge has yet to check its prompt."""

    line: int
    label: Mapping[str, object]
    """What is copied to the result: the line's `id`, and its other `columns`."""
    prompt: Prompt | ProcessorInputs
    params: SamplingParams


def read_row(line: Line, job: Job, limits: Limits) -> Row | OpenAIRow | Record:
    """The row in a line, or the error record of a line that is malformed or skipped."""
    label: dict[str, object] = {}
    params, openai = None, None
    try:
        tree = parse(_valid_text(line), "the line", limits, first_line=line.number)
        if isinstance(tree, dict) and is_openai_line(tree) and job.prompt_column is None:
            openai = without_nulls(tree) if line.is_table_row else tree
        elif isinstance(tree, dict):
            label = {"id": tree.pop("id")} if "id" in tree else {}
            params = tree.pop("sampling_params", None)
            if job.prompt_column is not None:
                label["columns"] = {key: tree[key] for key in tree if key != job.prompt_column}
        if line.number in job.skip_lines:
            raise InputError("the line was skipped on request")
        if openai is not None:
            return read_openai_row(line.number, openai, job.params, limits)
        if job.prompt_column is not None:
            tree = _prompt_in_column(tree, job.prompt_column)
        if line.is_table_row:
            tree, params = without_nulls(tree), without_nulls(params or {})
        return Row(
            line.number, label, _prompt(tree, limits, line), _params(params, job.params, limits)
        )
    except (InputError, UnsupportedError) as error:
        if openai is not None:
            return openai_error_record(line.number, openai.get("custom_id"), error)
        return error_record(line.number, label, error)


def _prompt_in_column(tree: object, column: str) -> object:
    """A column holds a text, ids, messages or a whole prompt. A few other columns go with it."""
    if not isinstance(tree, dict):
        raise InputError(f"the line is {describe(tree)}, so it has no column {column!r}")
    if column not in tree:
        raise InputError(f"the line has no column {column!r}; {suggestion(column, tree)}")
    value, salt = tree[column], {"cache_salt": tree["cache_salt"]} if tree.get("cache_salt") else {}
    match value:
        case str():
            return {"prompt": value, **salt}
        case [dict(), *_]:
            return {"messages": value, **salt, **{k: tree[k] for k in _CHAT_COLUMNS if tree.get(k)}}
        case list():
            return {"prompt_token_ids": value, **salt}
        case dict():
            return {**salt, **value}
    raise InputError(f"the column {column!r} must hold a prompt, not {describe(value)}")


def _valid_text(line: Line) -> str:
    if line.text is None:
        raise InputError(f"the line has more than {MAX_LINE_CHARS:,} characters")
    try:
        # The file's reader turned each invalid byte into a surrogate, which cannot be encoded.
        line.text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"the line is not valid UTF-8 at column {error.start + 1}; save the file as UTF-8"
        ) from None
    return line.text


def _prompt(tree: object, limits: Limits, line: Line) -> Prompt | ProcessorInputs:
    if is_envelope(tree):
        value = open_envelope(tree, None, limits)
        if isinstance(value, SamplingParams):
            raise InputError("the line has sampling parameters, but no prompt")
        return value
    if (
        isinstance(tree, dict)
        and tree.get("type") not in _PROCESSED_TYPES
        and TAG not in tree
        and tree.keys() != {"encoder", "decoder"}
    ):
        # The bridge would refuse these keys too, but could not suggest what a batch line can have.
        for key in tree:
            if key in SamplingParams.__dataclass_fields__:
                raise InputError(f'{key} goes inside "sampling_params": {{"{key}": ...}}')
        try:
            check_keys(tree, (*PROMPT_KEYS, "id", "sampling_params"))
        except InputError as error:
            raise InputError(f"{error}{_COLUMN_ADVICE}") from None
    prompt = decode(tree, "", limits)
    return cast(Prompt, row_prompt(prompt, "") if line.is_table_row else prompt)


def _params(tree: object, defaults: SamplingParams, limits: Limits) -> SamplingParams:
    if tree is None:
        return defaults
    if is_envelope(tree):
        return cast(SamplingParams, open_envelope(tree, "sampling_params", limits))
    fields = decode(tree, "sampling_params", limits)
    if isinstance(fields, SamplingParams):
        return fields
    if isinstance(fields, dict):
        # pandas and Arrow write null for each field that only other rows have.
        fields = {name: value for name, value in fields.items() if value is not None}
    return params_from_fields(fields, "sampling_params", defaults)
