"""The `openai-chat` data format: the body of a chat completion request."""

import json
from collections.abc import Mapping
from typing import Any, cast

from promptwire.inputs import (
    ChatPrompt,
    InputError,
    SamplingParams,
    StructuredOutputs,
    UnsupportedError,
)
from promptwire.inputs._checks import check_fields
from promptwire.inputs._json import params_from_fields, parse
from promptwire.inputs._values import (
    check_bool,
    check_int,
    check_keys,
    check_list,
    check_mapping,
    check_name,
    describe,
)
from promptwire.preprocess._chat import arguments_as_text, with_arguments

_PROMPT_FIELDS = frozenset(
    {"messages", "tools", "chat_template_kwargs", "add_generation_prompt"}
    | {"tool_choice", "mm_processor_kwargs", "media_io_kwargs", "cache_salt"}
)
_TEMPLATE_FIELDS = frozenset({"reasoning_effort", "documents", "continue_final_message"})
_SAMPLING_FIELDS = frozenset(
    {"n", "max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop"}
    | {"repetition_penalty", "presence_penalty", "frequency_penalty", "stop_token_ids"}
    | {"ignore_eos", "include_stop_str_in_output", "skip_special_tokens", "bad_words"}
    | {"logit_bias", "prompt_logprobs", "structured_outputs", "allowed_token_ids"}
)
_TRANSLATED_FIELDS = frozenset(
    {"max_completion_tokens", "logprobs", "top_logprobs", "response_format"} | {"model", "stream"}
)
# Unsupported fields, each with the one value that is accepted because it has no effect.
_NO_OP_VALUES: dict[str, object] = {
    "parallel_tool_calls": True,
    "store": False,
    "modalities": ["text"],
    "service_tier": "auto",
    "metadata": {},
    "stream_options": {},
} | dict.fromkeys(
    (
        *("audio", "prediction", "web_search_options", "verbosity", "functions", "function_call"),
        *("user", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"),
    )
)
_SOURCE_KEYS = (
    *("image_url", "audio_url", "video_url"),
    *("image", "image_pil", "audio", "video", "url", "path"),
)
_FIELDS = _PROMPT_FIELDS.union(
    _TEMPLATE_FIELDS, _SAMPLING_FIELDS, _TRANSLATED_FIELDS, _NO_OP_VALUES
)


class OpenAIChatFormat:
    """The plugin that turns a request body into a chat, and a result into a response body."""

    def pre_process(self, data: object) -> ChatPrompt:
        """The chat of a body, which is a dict or JSON text.

        Raises:
            InputError: A field is unknown or invalid.
            UnsupportedError: A field is valid, but cannot be applied.
        """
        body = _read_body(data)
        # The sampling fields are checked even if only the prompt is wanted.
        _with_sampling_fields(body, SamplingParams(max_tokens=None))
        prompt = {key: body[key] for key in _PROMPT_FIELDS.intersection(body)}
        prompt["messages"] = [
            _message(message, f"data.messages[{i}]")
            for i, message in enumerate(check_list(body["messages"], "data.messages", "messages"))
        ]
        if variables := {key: body[key] for key in _TEMPLATE_FIELDS.intersection(body)}:
            given = check_mapping(body.get("chat_template_kwargs", {}), "data.chat_template_kwargs")
            for key in variables.keys() & given.keys():
                raise InputError(f"data has {key!r} both as a field and in chat_template_kwargs")
            prompt["chat_template_kwargs"] = {**given, **variables}
        return cast(ChatPrompt, prompt)

    def sampling_params(self, data: object, params: SamplingParams) -> SamplingParams:
        """`params`, with the fields that the body sets in place of its own."""
        return _with_sampling_fields(_read_body(data), params)

    def post_process(self, result: Any) -> dict[str, object]:
        """The response body for a `Result`, a type that this layer cannot import."""
        prompt_tokens = len(result.prompt_token_ids)
        completion_tokens = sum(len(output.token_ids) for output in result.outputs)
        return {
            "object": "chat.completion",
            "choices": [_choice(output) for output in result.outputs],
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": prompt_tokens + completion_tokens,
                "prompt_tokens_details": {"cached_tokens": result.cached_tokens},
            },
        }


def _read_body(data: object) -> dict[str, object]:
    if isinstance(data, str | bytes):
        data = parse(data, "data")
    given = check_mapping(data, "data")
    check_keys(given, _FIELDS, "data", noun="field")
    body = {key: value for key, value in given.items() if value is not None}
    if "messages" not in body:
        raise InputError("data.messages is missing")
    for key, no_op in _NO_OP_VALUES.items():
        if key in body and (type(body[key]) is not type(no_op) or body[key] != no_op):
            other = "" if no_op is None else f", or set it to {json.dumps(no_op)}"
            raise UnsupportedError(f"data.{key} cannot be applied here; take it out{other}")
    if "model" in body:
        check_name(body["model"], "data.model")
    check_bool(body.get("stream", False), "data.stream")
    return body


def _message(value: object, path: str) -> dict[str, object]:
    message = dict(check_fields(value, path))
    content = message.get("content")
    if content is not None and not isinstance(content, str):
        for i, part in enumerate(check_list(content, f"{path}.content", "parts, or a string")):
            if not isinstance(part, str):
                where = f"{path}.content[{i}]"
                _refuse_files(check_fields(part, where), where)
    return message


def _refuse_files(part: Mapping[str, object], path: str) -> None:
    """Refuse a local path: a body often comes from an untrusted client."""
    for key in _SOURCE_KEYS:
        source = part.get(key)
        if key.endswith("_url") and isinstance(source, Mapping):
            source = source.get("url")
        is_url = isinstance(source, str) and source.startswith(("data:", "http://", "https://"))
        if source is not None and not is_url:
            raise InputError(
                f"{path}.{key} must be a data: or http(s) URL, not {describe(source)}; to read a "
                "file, use a ChatPrompt"
            )


def _with_sampling_fields(body: dict[str, object], params: SamplingParams) -> SamplingParams:
    changes = {key: body[key] for key in _SAMPLING_FIELDS.intersection(body)}
    if "max_completion_tokens" in body:
        limit = check_int(body["max_completion_tokens"], "data.max_completion_tokens")
        if changes.setdefault("max_tokens", limit) != limit:
            raise InputError("data.max_tokens and data.max_completion_tokens differ; give one")
    top = check_int(body.get("top_logprobs", 0), "data.top_logprobs")
    wanted = check_bool(body.get("logprobs", False), "data.logprobs")
    if top and not wanted:
        raise InputError("data.top_logprobs needs data.logprobs to be true")
    if "logprobs" in body:
        changes["logprobs"] = top if wanted else None
    if "response_format" in body:
        if "structured_outputs" in body:
            raise InputError("data has both response_format and structured_outputs; give one")
        changes["structured_outputs"] = _response_format(body["response_format"])
    return params_from_fields(changes, "data", params)


def _response_format(value: object) -> StructuredOutputs | None:
    path = "data.response_format"
    form = check_mapping(value, path)
    kind = check_name(form.get("type"), f"{path}.type")
    check_keys([kind], ("text", "json_object", "json_schema"), path, noun="type")
    check_keys(form, ("type", "json_schema") if kind == "json_schema" else ("type",), path)
    if kind != "json_schema":
        return StructuredOutputs(json={"type": "object"}) if kind == "json_object" else None
    path += ".json_schema"
    wrapper = check_mapping(form.get("json_schema"), path)
    check_keys(wrapper, ("name", "description", "schema", "strict"), path)
    return StructuredOutputs(json=check_mapping(wrapper.get("schema"), f"{path}.schema"))


def _choice(output: Any) -> dict[str, object]:
    message = output.message or {"role": "assistant", "content": output.text}
    called = "tool_calls" in message and output.finish_reason == "stop"
    logprobs = None
    if output.logprobs is not None:
        tops = output.top_logprobs or [{}] * len(output.logprobs)
        entries = [
            {
                "token": f"token_id:{token}",
                "logprob": logprob,
                "top_logprobs": [{"token": f"token_id:{t}", "logprob": p} for t, p in top.items()],
            }
            for token, logprob, top in zip(output.token_ids, output.logprobs, tops, strict=True)
        ]
        logprobs = {"content": entries}
    return {
        "index": output.index,
        "message": with_arguments(message, arguments_as_text),
        "finish_reason": "tool_calls" if called else output.finish_reason,
        "logprobs": logprobs,
    }
