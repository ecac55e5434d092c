"""OpenAI's bodies, checked against the types of the `openai` package."""

import json
import math

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from promptwire import Bridge, InputError, Limits, Output, Result, SamplingParams, UnsupportedError
from promptwire.server import read_chat_request, read_completion_request, response_body
from promptwire.testing import ScriptedEngine
from support.chat_templates import preprocessor_for
from support.tokenizer_families import reference

HI = {"messages": [{"role": "user", "content": "Hi"}]}


def with_part(part):
    return {"messages": [{"role": "user", "content": [part]}]}


def answer(pre, request, replies):
    with Bridge(pre, engine=ScriptedEngine(replies)) as bridge:
        results = bridge.complete_batch(request.prompts, request.params)
    return json.loads(json.dumps(response_body(request, results, pre, "m"), allow_nan=False))


def test_fields_that_cannot_change_a_reply_are_accepted():
    labels = {"user": "u", "metadata": {"a": "b"}, "store": True, "service_tier": "flex"}
    assert read_chat_request(HI | labels, None, Limits()) == read_chat_request(HI, None, Limits())


def test_the_defaults_are_openais_unless_others_are_given():
    assert read_chat_request(HI, None, Limits()).params == SamplingParams(max_tokens=None)
    assert read_completion_request({"prompt": "a"}, None, Limits()).params.max_tokens == 16
    request = read_chat_request(HI | {"top_p": 0.5}, SamplingParams(max_tokens=7), Limits())
    assert request.params == SamplingParams(max_tokens=7, top_p=0.5)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "^messages is missing"),
        (HI | {"temprature": 1}, "'temprature' in the body; did you mean 'temperature'"),
        (HI | {"temperature": -1}, "^the body: temperature is"),
        (HI | {"lora_adapter": "folder"}, "unknown field 'lora_adapter'"),
        (HI | {"chat_template": "{{ 1 }}"}, "unknown field 'chat_template'"),
        (HI | {"trust_content": True}, "unknown field 'trust_content'"),
        (HI | {"stream": 1}, "stream must be"),
        (HI | {"stream_options": {"usage": True}}, "'usage' in stream_options"),
        (HI | {"structured_outputs": {"json": {"$ref": "a.json"}}}, "may only refer to its own"),
        (HI | {"response_format": {"type": "json", "value": {"$ref": "a"}}}, "only refer"),
        (
            HI
            | {"tool_choice": "required"}
            | {
                "tools": [
                    {"type": "function", "function": {"name": "f", "parameters": {"$ref": "a"}}}
                ]
            },
            "tools has the .ref 'a'",
        ),
        (with_part({"type": "image", "image": {"path": "a.png"}}), "must be a data:"),
        (with_part({"type": "image", "path": "a.png"}), "must be a data:"),
        (with_part({"type": "video", "video": ["a.png"]}), "must be a data:"),
        (with_part({"type": "image_url", "image_url": {"url": "http://127.0.0.1/"}}), "a data:"),
        (with_part({"type": "image_url", "image_url": "data:,a", "uuid": "a"}), "clients share"),
    ],
)
def test_a_bad_chat_is_refused_by_name(body, message):
    with pytest.raises((InputError, UnsupportedError), match=message):
        read_chat_request(body, None, Limits())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": None}, "prompt is missing"),
        ({"prompt": {"prompt": "a"}}, "prompt must be a list"),
        ({"prompt": ["a", {"prompt": "b"}]}, r"prompt\[1\]"),
        ({"suffix": "b"}, "suffix cannot be applied"),
        ({"best_of": 3}, "best_of cannot be applied"),
        ({"extra_args": {}}, "unknown field 'extra_args'"),
    ],
)
def test_a_bad_completion_is_refused_by_name(fields, message):
    with pytest.raises((InputError, UnsupportedError), match=message):
        read_completion_request({"prompt": "a"} | fields, None, Limits())


def test_the_bytes_of_a_replys_tokens_add_up_to_its_text(pre):
    text = "Ünï 🦜 日本語\n"
    request = read_chat_request(HI | {"logprobs": True}, None, Limits())
    (choice,) = ChatCompletion.model_validate(answer(pre, request, text)).choices
    assert any("\ufffd" in entry.token for entry in choice.logprobs.content)
    spelt = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert (choice.message.content, spelt.decode()) == (text, text + "<|im_end|>")


def test_byte_fallback_tokens_have_their_bytes_and_words_their_spaces(tmp_path):
    pre = preprocessor_for(tokenizer := reference("llama2"), tmp_path)
    ids = tokenizer.encode("the 🦜 object", add_special_tokens=False)
    output = Output(text="", token_ids=ids, finish_reason="length", logprobs=[0.0] * len(ids))
    request = read_chat_request(HI | {"logprobs": True}, None, Limits())
    body = response_body(request, [Result(prompt_token_ids=[1], outputs=[output])], pre, "m")
    entries = body["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == " the 🦜 object"


def test_top_logprobs_are_sorted_counted_and_finite(pre):
    request = read_chat_request(HI | {"logprobs": True, "top_logprobs": 2}, None, Limits())
    top = {7: -math.inf, 8: -math.inf, 9: 0.0}
    output = Output(
        text="", token_ids=[9], finish_reason="length", logprobs=[0], top_logprobs=[top]
    )
    body = response_body(request, [Result(prompt_token_ids=[1], outputs=[output])], pre, "m")
    (entry,) = ChatCompletion.model_validate(body).choices[0].logprobs.content
    assert [other.logprob for other in entry.top_logprobs] == [0.0, -9999.0]


def test_each_prompt_of_a_completion_has_n_choices(pre, reference_tokenizer):
    body = {"prompt": ["One two", [10, 11, 12]], "n": 2, "return_token_ids": True}
    made = answer(pre, read_completion_request(body, None, Limits()), " yes")
    completion, ids = Completion.model_validate(made), reference_tokenizer.encode("One two")
    assert [choice.index for choice in completion.choices] == [0, 1, 2, 3]
    assert [c.prompt_token_ids for c in completion.choices] == [ids] * 2 + [[10, 11, 12]] * 2
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (5, 8)


def test_echo_puts_the_prompt_and_its_logprobs_first(pre):
    body = {"prompt": "One two", "echo": True, "logprobs": 1, "max_tokens": 1}
    (choice,) = answer(pre, read_completion_request(body, None, Limits()), " three")["choices"]
    assert choice["text"] == "One two three"
    assert choice["logprobs"]["tokens"] == ["One", " two", " three"]
    assert choice["logprobs"]["text_offset"] == [0, 3, 7]
    assert choice["logprobs"]["token_logprobs"] == [None, -1.0, -1.0]
