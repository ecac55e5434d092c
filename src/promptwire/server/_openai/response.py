"""The body of a response that is not streamed, and of an error."""

import time
import uuid
from collections.abc import Mapping, Sequence

from promptwire.engine_bridge import Result
from promptwire.preprocess import InputPreprocessor, pipeline_of
from promptwire.server._openai.choices import ChoiceWriter
from promptwire.server._openai.logprobs import LogprobWriter
from promptwire.server._openai.request import OpenAIRequest

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def response_body(
    request: OpenAIRequest, results: Sequence[Result], preprocessor: InputPreprocessor, model: str
) -> dict[str, object]:
    """The response that has a result for each of the request's prompts. This may block."""
    tokenizer = pipeline_of(preprocessor).tokenizer
    logprobs = LogprobWriter(tokenizer, request.params.logprobs or 0)
    choices: list[object] = []
    for result in results:
        prompt_ids = result.prompt_token_ids
        for output in result.outputs:
            writer = ChoiceWriter(request, tokenizer, logprobs, len(choices), prompt_ids)
            choice = writer.write(output, result, "tool_calls" in (output.message or ()))
            if request.is_chat:
                message = output.message or {"content": output.text}
                choice["message"] = _wire_message(chat_message(request, message))
            choices.append(choice)
    body = header(request, model, is_chunk=False) | {"choices": choices}
    if request.is_chat and request.return_token_ids:
        body["prompt_token_ids"] = results[0].prompt_token_ids
    body["usage"] = usage(
        sum(len(result.prompt_token_ids) for result in results),
        sum(len(output.token_ids) for result in results for output in result.outputs),
        sum(result.cached_tokens for result in results),
    )
    return body


def error_body(status: int, message: str, code: str | None = None) -> dict[str, object]:
    """The body of an error that has this HTTP status."""
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def chat_message(request: OpenAIRequest, parsed: Mapping[str, object]) -> dict[str, object]:
    """What the client is told of a parsed reply, in the normal form of messages."""
    message = {"role": "assistant", **parsed}
    if isinstance(calls := message.get("tool_calls"), list) and not request.parallel_tool_calls:
        message["tool_calls"] = calls[:1]
    return message


def header(request: OpenAIRequest, model: str, *, is_chunk: bool) -> dict[str, object]:
    prefix, kind = "cmpl", "text_completion"
    if request.is_chat:
        prefix, kind = "chatcmpl", "chat.completion.chunk" if is_chunk else "chat.completion"
    return {
        "id": f"{prefix}-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": model,
        "system_fingerprint": "promptwire",
    }


def usage(prompt_tokens: int, completion_tokens: int, cached_tokens: int) -> dict[str, object]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }


def wire_fields(message: Mapping[str, object]) -> dict[str, object]:
    """A message or a part of one, with its arguments as text and its reasoning under both names."""
    from promptwire.preprocess._chat import arguments_as_text, with_arguments

    fields = dict(with_arguments(message, arguments_as_text))
    if "reasoning_content" in fields:
        # vLLM and huggingface_hub use the short name, and most other clients the long one.
        fields["reasoning"] = fields["reasoning_content"]
    return fields


def _wire_message(message: Mapping[str, object]) -> dict[str, object]:
    fields = wire_fields(message)
    if "tool_calls" in fields and not fields.get("content"):
        fields["content"] = None
    return fields
