"""The lines of an OpenAI batch file, and their results in that API's form."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from promptwire.batch._records import OPENAI_ID_PREFIX, Record, raise_if_library_is_missing
from promptwire.engine_bridge import Result
from promptwire.inputs import InputError, Limits, SamplingParams
from promptwire.inputs._json import dump
from promptwire.inputs._values import check_keys
from promptwire.preprocess import InputPreprocessor
from promptwire.server import (
    OpenAIRequest,
    error_body,
    read_chat_request,
    read_completion_request,
    response_body,
)

_READERS = {"/v1/chat/completions": read_chat_request, "/v1/completions": read_completion_request}


class OpenAIRow(NamedTuple):
    """A parsed line of an OpenAI batch file."""

    line: int
    custom_id: object
    request: OpenAIRequest


def is_openai_line(tree: Mapping[str, object]) -> bool:
    return "custom_id" in tree and ("body" in tree or "url" in tree)


def read_openai_row(
    line: int, tree: Mapping[str, object], defaults: SamplingParams, limits: Limits
) -> OpenAIRow:
    check_keys(tree, ("custom_id", "method", "url", "body"))
    check_keys([tree.get("method", "POST")], ["POST"], noun="method")
    check_keys([url := tree.get("url")], list(_READERS), noun="url")
    request = _READERS[str(url)](tree.get("body"), defaults, limits)
    if request.stream:
        raise InputError("a line of a batch cannot have stream=true")
    return OpenAIRow(line, tree["custom_id"], request)


def openai_record(
    row: OpenAIRow, results: Sequence[Result], preprocessor: InputPreprocessor
) -> Record:
    """The record of a line's replies. This may block."""
    model = row.request.model or preprocessor.model.name
    body = response_body(row.request, results, preprocessor, model)
    prompt_tokens = sum(len(result.prompt_token_ids) for result in results)
    generated = sum(len(output.token_ids) for result in results for output in result.outputs)
    return Record(
        _json(row.line, row.custom_id, 200, body, None), row.line, None, prompt_tokens, generated
    )


def openai_error_record(line: int, custom_id: object, error: Exception) -> Record:
    raise_if_library_is_missing(error)
    fields = {"code": type(error).__name__, "message": str(error)}
    return Record(
        _json(line, custom_id, 400, error_body(400, str(error)), fields), line, str(error)
    )


def _json(line: int, custom_id: object, status: int, body: object, error: object) -> str:
    # This form has no field for the line's number, which a resumed run needs, so the id holds it.
    name = f"{OPENAI_ID_PREFIX}{line}"
    response = {"status_code": status, "request_id": name, "body": body}
    return dump({"id": name, "custom_id": custom_id, "response": response, "error": error})
