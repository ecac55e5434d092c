"""Parses one line of input into a prompt and its sampling parameters."""

from collections.abc import Mapping
from typing import NamedTuple, cast

from promptwire.batch._input import MAX_LINE_CHARS, Line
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
from promptwire.inputs._json import decode, is_envelope, open_envelope, params_from_fields, parse
from promptwire.inputs._values import check_keys


class Row(NamedTuple):
    """A parsed line. The bridge has yet to check its prompt."""

    line: int
    label: Mapping[str, object]
    """`{"id": ...}` as the line had it, or empty."""
    prompt: Prompt | ProcessorInputs
    params: SamplingParams


def read_row(line: Line, job: Job, limits: Limits) -> Row | Record:
    """The row in a line, or the error record of a line that is malformed or skipped."""
    label: dict[str, object] = {}
    params = None
    try:
        tree = parse(_valid_text(line), "the line", limits, first_line=line.number)
        if isinstance(tree, dict):
            label = {"id": tree.pop("id")} if "id" in tree else {}
            params = tree.pop("sampling_params", None)
        if line.number in job.skip_lines:
            raise InputError("the line was skipped on request")
        return Row(line.number, label, _prompt(tree, limits), _params(params, job.params, limits))
    except (InputError, UnsupportedError) as error:
        return error_record(line.number, label, error)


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


def _prompt(tree: object, limits: Limits) -> Prompt | ProcessorInputs:
    if is_envelope(tree):
        value = open_envelope(tree, None, limits)
        if isinstance(value, SamplingParams):
            raise InputError("the line has sampling parameters, but no prompt")
        return value
    if isinstance(tree, dict) and "type" not in tree and not PROMPT_KEYS.isdisjoint(tree):
        # The bridge would refuse these keys too, but could not suggest the keys of a batch line.
        for key in tree:
            if key in SamplingParams.__dataclass_fields__:
                raise InputError(f'{key} goes inside "sampling_params": {{"{key}": ...}}')
        check_keys(tree, (*PROMPT_KEYS, "id", "sampling_params"))
    return cast(Prompt, decode(tree, "", limits))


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
