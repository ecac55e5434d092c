"""The lines of an output file, and the totals over them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from promptwire.engine_bridge import Output, Result
from promptwire.inputs._json import dump, encode

VERSION = 1


class LineError(NamedTuple):
    """Why a line of the input has no reply."""

    line: int
    message: str


class Record(NamedTuple):
    """One line of output, with what the totals need of it."""

    json: str
    line: int
    error: str | None = None
    prompt_tokens: int = 0
    generated_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class BatchSummary:
    """The totals over a whole file, the rows of earlier runs included."""

    rows: int
    failed: int
    """Rows that have an error in place of a reply."""
    resumed: int
    """Rows that an earlier run had already written."""
    prompt_tokens: int
    longest_prompt: int
    generated_tokens: int
    errors: tuple[LineError, ...]
    """The first 100 errors."""


class Tally:
    """Adds records up, in constant memory."""

    def __init__(self) -> None:
        self.rows = self.failed = self.resumed = 0
        self._prompt_tokens = self._longest_prompt = self._generated_tokens = 0
        self._errors: list[LineError] = []

    def add(self, record: Record) -> None:
        self.rows += 1
        self._prompt_tokens += record.prompt_tokens
        self._longest_prompt = max(self._longest_prompt, record.prompt_tokens)
        self._generated_tokens += record.generated_tokens
        if record.error is not None:
            self.failed += 1
            if len(self._errors) < 100:
                self._errors.append(LineError(record.line, record.error))

    def summary(self) -> BatchSummary:
        return BatchSummary(
            rows=self.rows,
            failed=self.failed,
            resumed=self.resumed,
            prompt_tokens=self._prompt_tokens,
            longest_prompt=self._longest_prompt,
            generated_tokens=self._generated_tokens,
            errors=tuple(self._errors),
        )


def result_record(line: int, label: dict[str, Any], result: Result) -> Record:
    fields = _output_fields(result.outputs[0]) | _present(
        outputs=[_output_fields(output) for output in result.outputs]
        if result.outputs[1:]
        else None,
        prompt_tokens=len(result.prompt_token_ids),
        generated_tokens=sum(len(output.token_ids) for output in result.outputs),
        truncated_tokens=result.truncated_tokens or None,
        prompt_logprobs=result.prompt_logprobs,
        prompt_top_logprobs=_with_text_keys(result.prompt_top_logprobs),
        data=result.data,
    )
    return _record(line, label, encode(fields))


def error_record(line: int, label: dict[str, Any], error: Exception) -> Record:
    return _record(line, label, {"error": {"type": type(error).__name__, "message": str(error)}})


def record_of(tree: dict[str, Any], text: str = "") -> Record:
    """The record that a line of output holds. A line that is none raises a built-in error."""
    if tree["version"] != VERSION:
        raise ValueError
    if "error" in tree:
        return Record(text, tree["line"], str(tree["error"]["message"]))
    return Record(
        text, tree["line"], None, int(tree["prompt_tokens"]), int(tree["generated_tokens"])
    )


def _record(line: int, label: dict[str, Any], fields: dict[str, Any]) -> Record:
    tree = {"version": VERSION, "line": line, **label, **fields}
    return record_of(tree, dump(tree))


def _output_fields(output: Output) -> dict[str, Any]:
    return _present(
        text=output.text,
        finish_reason=output.finish_reason,
        stop_reason=output.stop_reason,
        message=output.message,
        token_ids=output.token_ids,
        logprobs=output.logprobs,
        top_logprobs=_with_text_keys(output.top_logprobs),
    )


def _present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _with_text_keys(tables: list[Any] | None) -> list[Any] | None:
    return tables and [
        table and {str(token): value for token, value in table.items()} for table in tables
    ]
