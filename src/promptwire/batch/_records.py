"""The records of an output file, and the totals over them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from promptwire.engine_bridge import Output, Result
from promptwire.inputs._json import dump, encode

VERSION = 1
OPENAI_ID_PREFIX = "batch_req_"
_MAX_KEPT_ERRORS = 100


class LineError(NamedTuple):
    """The error of one input line: its number, counted from 1, and the message."""

    line: int
    message: str


class Record(NamedTuple):
    """One line of output, and the fields of it that the summary needs."""

    json: str
    line: int
    error: str | None = None
    prompt_tokens: int = 0
    generated_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class BatchSummary:
    """The totals over a whole file, including the rows that earlier runs wrote."""

    rows: int = 0
    """The number of input lines that are not blank."""
    failed: int = 0
    """Rows that have an error in place of a reply."""
    resumed: int = 0
    """Rows that an earlier run had already written."""
    prompt_tokens: int = 0
    longest_prompt: int = 0
    """The number of tokens in the longest prompt."""
    generated_tokens: int = 0
    errors: tuple[LineError, ...] = ()
    """The first 100 errors."""


def add_record(summary: BatchSummary, record: Record) -> BatchSummary:
    """The summary with one more record counted."""
    errors = summary.errors
    if record.error is not None and len(errors) < _MAX_KEPT_ERRORS:
        errors += (LineError(record.line, record.error),)
    return replace(
        summary,
        rows=summary.rows + 1,
        failed=summary.failed + (record.error is not None),
        prompt_tokens=summary.prompt_tokens + record.prompt_tokens,
        longest_prompt=max(summary.longest_prompt, record.prompt_tokens),
        generated_tokens=summary.generated_tokens + record.generated_tokens,
        errors=errors,
    )


def result_record(line: int, label: Mapping[str, object], result: Result) -> Record:
    """The record of a reply. `label` holds the line's `id` and `columns`, if it has them."""
    outputs = [_output_fields(output) for output in result.outputs]
    prompt_tokens = len(result.prompt_token_ids)
    generated_tokens = sum(len(output.token_ids) for output in result.outputs)
    fields = outputs[0] | _without_none(
        outputs=outputs if len(outputs) > 1 else None,
        prompt_tokens=prompt_tokens,
        generated_tokens=generated_tokens,
        truncated_tokens=result.truncated_tokens or None,
        prompt_logprobs=result.prompt_logprobs,
        prompt_top_logprobs=_with_text_keys(result.prompt_top_logprobs),
        data=result.data,
    )
    text = dump({"version": VERSION, "line": line, **label, **encode(fields)})
    return Record(text, line, None, prompt_tokens, generated_tokens)


def error_record(line: int, label: Mapping[str, object], error: Exception) -> Record:
    """The record of a bad line."""
    raise_if_library_is_missing(error)
    fields = {"error": {"type": type(error).__name__, "message": str(error)}}
    return Record(dump({"version": VERSION, "line": line, **label, **fields}), line, str(error))


def raise_if_library_is_missing(error: Exception) -> None:
    """Such a line is valid, and must run when the user has installed the library and resumes."""
    if isinstance(error.__cause__, ModuleNotFoundError):
        raise error


def read_record(tree: object) -> Record | None:
    """The record in a parsed line of output, without its JSON. None if the line is no record."""
    if isinstance(tree, dict) and tree.get("version") == VERSION:
        match tree:
            case {"line": int(line), "error": {"message": message}}:
                return Record("", line, str(message))
            case {"line": int(line), "prompt_tokens": int(prompt), "generated_tokens": int(reply)}:
                return None if "error" in tree else Record("", line, None, prompt, reply)
    return _read_openai_record(tree)


def _read_openai_record(tree: object) -> Record | None:
    match tree:
        case {"id": str(name), "response": {"body": body}}:
            if not (number := name.removeprefix(OPENAI_ID_PREFIX)).isdecimal():
                return None
            match body:
                case {"error": {"message": message}}:
                    return Record("", int(number), str(message))
                case {"usage": {"prompt_tokens": int(prompt), "completion_tokens": int(reply)}}:
                    return Record("", int(number), None, prompt, reply)
    return None


def _output_fields(output: Output) -> dict[str, object]:
    return _without_none(
        text=output.text,
        finish_reason=output.finish_reason,
        stop_reason=output.stop_reason,
        message=output.message,
        parse_errors=[{"kind": e.kind, "text": e.text} for e in output.parse_errors] or None,
        token_ids=output.token_ids,
        policy_versions=output.policy_versions,
        logprobs=output.logprobs,
        top_logprobs=_with_text_keys(output.top_logprobs),
    )


def _without_none(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


def _with_text_keys(tables: Sequence[Mapping[int, float] | None] | None) -> object:
    return tables and [
        None if table is None else {str(token): value for token, value in table.items()}
        for table in tables
    ]
