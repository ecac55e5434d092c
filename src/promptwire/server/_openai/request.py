"""Reads the body of a chat completion or of a completion, with every check that needs no model."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import cast

from promptwire.inputs import (
    ChatPrompt,
    InputError,
    Limits,
    Prompt,
    SamplingParams,
    UnsupportedError,
)
from promptwire.inputs._checks import CheckedChat, checked_prompt
from promptwire.inputs._values import (
    check_bool,
    check_ids,
    check_int,
    check_keys,
    check_list,
    check_mapping,
    check_name,
    check_text,
)
from promptwire.server._openai.inline import check_chat_is_inline
from promptwire.server._schemas import read_schema

# These label a request, or tell a provider how to store, bill or speed it up. None changes a reply.
_IGNORED_FIELDS = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "prediction"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
)
_RESPONSE_FIELDS = frozenset({"model", "stream", "stream_options", "return_token_ids"})
_STREAM_OPTIONS = ("include_usage", "include_obfuscation")
_COMPLETION_FIELDS = frozenset({"prompt", "echo", "logprobs", "best_of", "suffix", "cache_salt"})
_COMPLETION_SAMPLING_FIELDS = frozenset(
    {field.name for field in dataclasses.fields(SamplingParams)} | {"response_format"}
) - {"logprobs", "prompt_logprobs", "lora_adapter", "extra_args"}
_CHAT_DEFAULTS = SamplingParams(max_tokens=None)
_COMPLETION_DEFAULTS = SamplingParams(max_tokens=16)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OpenAIRequest:
    """A checked request: what to run, and what its response must hold."""

    prompts: list[Prompt]
    """A chat has one, in normal form. A completion may have several, each with `n` choices."""
    params: SamplingParams
    is_chat: bool
    model: str | None
    sets_max_tokens: bool
    """Whether `params.max_tokens` comes from the body, and not from the defaults."""
    stream: bool
    include_usage: bool
    return_token_ids: bool
    echo: bool = False
    parallel_tool_calls: bool = True


def read_chat_request(
    body: object, defaults: SamplingParams | None, limits: Limits
) -> OpenAIRequest:
    """Read the body of `/v1/chat/completions`. Its sampling fields replace those of `defaults`."""
    from promptwire.preprocess._plugins import OpenAIChatFormat

    given = _given_fields(body)
    if "prompt_logprobs" in given:
        raise UnsupportedError("a chat has no prompt_logprobs; use echo in /v1/completions")
    fields = {key: given[key] for key in given if key not in _RESPONSE_FIELDS}
    parallel = check_bool(fields.pop("parallel_tool_calls", True), "parallel_tool_calls")
    with _naming_the_body():
        made = OpenAIChatFormat().pre_process(_with_openai_format(fields))
    chat = cast(CheckedChat, checked_prompt(made, "", limits, copy=False))
    check_chat_is_inline(chat)
    params = _sampling_params(fields, defaults or _CHAT_DEFAULTS)
    request = _request(given, [cast(ChatPrompt, chat)], params, is_chat=True)
    return dataclasses.replace(request, parallel_tool_calls=parallel)


def read_completion_request(
    body: object, defaults: SamplingParams | None, limits: Limits
) -> OpenAIRequest:
    """Read the body of `/v1/completions`. Its sampling fields replace those of `defaults`."""
    given = _given_fields(body)
    known = _RESPONSE_FIELDS | _COMPLETION_FIELDS | _COMPLETION_SAMPLING_FIELDS
    check_keys(given, known, "the body", noun="field")
    if given.get("suffix", "") != "":
        raise UnsupportedError("suffix cannot be applied; put the model's own markers in prompt")
    fields = {key: given[key] for key in _COMPLETION_SAMPLING_FIELDS.intersection(given)}
    params = _sampling_params(fields, defaults or _COMPLETION_DEFAULTS)
    if check_int(given.get("best_of", 1), "best_of", 1) not in (1, params.n):
        raise UnsupportedError("best_of cannot be applied; ask for n choices with their logprobs")
    echo = check_bool(given.get("echo", False), "echo")
    logprobs = check_int(given["logprobs"], "logprobs") if "logprobs" in given else None
    params = params.replace(logprobs=logprobs, prompt_logprobs=logprobs if echo else None)
    request = _request(given, _completion_prompts(given, limits), params, is_chat=False)
    return dataclasses.replace(request, echo=echo)


def _given_fields(body: object) -> dict[str, object]:
    fields = check_mapping(body, "the body").items()
    return {key: value for key, value in fields if value is not None and key not in _IGNORED_FIELDS}


def _request(
    given: Mapping[str, object], prompts: list[Prompt], params: SamplingParams, *, is_chat: bool
) -> OpenAIRequest:
    options = check_mapping(given.get("stream_options", {}), "stream_options")
    options = {key: value for key, value in options.items() if value is not None}
    check_keys(options, _STREAM_OPTIONS, "stream_options")
    model = given.get("model", "")
    return OpenAIRequest(
        prompts=prompts,
        params=params,
        is_chat=is_chat,
        model=None if model == "" else check_name(model, "model"),
        sets_max_tokens="max_tokens" in given or "max_completion_tokens" in given,
        stream=check_bool(given.get("stream", False), "stream"),
        include_usage=check_bool(
            options.get("include_usage", False), "stream_options.include_usage"
        ),
        return_token_ids=check_bool(given.get("return_token_ids", False), "return_token_ids"),
    )


def _sampling_params(fields: Mapping[str, object], defaults: SamplingParams) -> SamplingParams:
    from promptwire.preprocess._plugins import OpenAIChatFormat

    # A completion's sampling fields are those of a chat, so the chat's plugin reads both.
    body = {**_with_openai_format(fields), "messages": []}
    with _naming_the_body():
        params = OpenAIChatFormat().sampling_params(body, defaults)
    if params.structured_outputs and params.structured_outputs.json:
        read_schema(params.structured_outputs.json, "the schema")
    return params


def _with_openai_format(fields: Mapping[str, object]) -> Mapping[str, object]:
    """Translate TGI's `response_format`, which huggingface_hub's client makes of OpenAI's."""
    form = fields.get("response_format")
    if not isinstance(form, Mapping) or "value" not in form or "structured_outputs" in fields:
        return fields
    check_keys(form, ("type", "value"), "response_format")
    kind = check_name(form.get("type"), "response_format.type")
    check_keys([kind], ("json", "json_object", "regex"), "response_format", noun="type")
    structured = {"regex" if kind == "regex" else "json": form["value"]}
    return {**fields, "response_format": None, "structured_outputs": structured}


def _completion_prompts(given: Mapping[str, object], limits: Limits) -> list[Prompt]:
    """`prompt` is a text, a list of ids, or a list of either."""
    if "prompt" not in given:
        raise InputError("prompt is missing")
    value = given["prompt"]
    items: Sequence[object] = [value]
    if not isinstance(value, str):
        listed = check_list(value, "prompt", "texts or ids, or a string")
        items = listed if listed and isinstance(listed[0], str | list) else items
    salt = {}
    if "cache_salt" in given:
        salt["cache_salt"] = check_name(given["cache_salt"], "cache_salt")
    prompts = []
    for i, item in enumerate(items):
        path = "prompt" if item is value else f"prompt[{i}]"
        if isinstance(item, str):
            prompts.append(cast(Prompt, {"prompt": check_text(item, path, limits), **salt}))
        else:
            ids = check_ids(item, path, limits)
            prompts.append(cast(Prompt, {"prompt_token_ids": ids, **salt}))
    return prompts


@contextmanager
def _naming_the_body() -> Iterator[None]:
    """The plugin's errors call the body `data`, a name that an HTTP client has never used."""
    try:
        yield
    except (InputError, UnsupportedError) as error:
        message = re.sub(r"(?<!\S)data\.(?=\w)", "", str(error))
        error.args = (re.sub(r"(^|(?<= in ))data\b", "the body", message),)
        raise
