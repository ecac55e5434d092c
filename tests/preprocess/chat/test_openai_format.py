import json
from types import MappingProxyType

import pytest
from transformers import Qwen3Config

from promptwire import Bridge, InputError, SamplingParams, UnsupportedError
from promptwire.testing import ScriptedEngine
from support.chat_templates import (
    WEATHER_TOOL,
    assistant,
    byte_tokenizer,
    preprocessor_for,
    trl_templates,
    user,
)

HELLO = {"model": "any", "messages": [user("Hi")]}


def request(body):
    return {"data": body, "data_format": "openai-chat"}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    tokenizer = byte_tokenizer(trl_templates()["qwen2_5"])
    return preprocessor_for(tokenizer, tmp_path_factory.mktemp("qwen"), Qwen3Config)


@pytest.mark.parametrize("form", [dict, json.dumps, lambda body: json.dumps(body).encode()])
def test_a_body_has_the_ids_of_its_messages(pre, form):
    body = HELLO | {"temperature": 0.5, "stream": False, "user": None, "cache_salt": "s"}
    expected = pre.tokenizer.apply_chat_template(
        [user("Hi")], add_generation_prompt=True, return_dict=False
    )
    inputs = pre.preprocess(request(form(body)))
    assert (inputs["prompt_token_ids"], inputs["cache_salt"]) == (expected, "s")


def test_arguments_on_the_wire_are_parsed_for_the_template(qwen):
    function = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
    call = assistant(None, tool_calls=[{"id": "1", "type": "function", "function": function}])
    body = {"messages": [user("Hi"), call], "tools": [WEATHER_TOOL]}
    assert '"arguments": {"city": "Oslo"}}' in qwen.decode(qwen.token_ids(request(body)))


def test_tool_choice_none_hides_the_tools(qwen):
    body = HELLO | {"tools": [WEATHER_TOOL]}
    assert "get_weather" in qwen.decode(qwen.token_ids(request(body | {"tool_choice": "auto"})))
    assert "get_weather" not in qwen.decode(qwen.token_ids(request(body | {"tool_choice": "none"})))


def test_reasoning_effort_reaches_the_template(model_with):
    model = model_with("gptoss")
    ids = model.token_ids(request(HELLO | {"reasoning_effort": "high"}))
    assert "Reasoning: high" in model.decode(ids)


@pytest.mark.parametrize("in_session", [False, True])
def test_sampling_fields_reach_the_engine_over_the_callers_own(pre, in_session):
    schema = {"type": "integer"}
    body = HELLO | {
        "temperature": 0.25,
        "max_completion_tokens": 2,
        "seed": 7,
        "logit_bias": {"42": -100},
        "logprobs": True,
        "top_logprobs": 2,
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}},
    }
    engine = ScriptedEngine("one two three")
    with Bridge(pre, engine=engine) as bridge:
        target = bridge.session() if in_session else bridge
        result = target.complete(request(body), SamplingParams(temperature=0.9, top_p=0.5))
    sent = engine.requests[0].params
    assert (sent.temperature, sent.top_p, sent.seed, dict(sent.logit_bias)) == (
        0.25,
        0.5,
        7,
        {42: -100},
    )
    assert json.loads(sent.structured_outputs.json) == schema
    (choice,) = result.data["choices"]
    assert choice["message"] == {"role": "assistant", "content": "one two"}
    assert choice["finish_reason"] == "length"
    assert [len(entry["top_logprobs"]) for entry in choice["logprobs"]["content"]] == [2, 2]
    assert result.data["usage"]["total_tokens"] == len(result.prompt_token_ids) + 2


@pytest.mark.parametrize("biases", [{42: 1}, {"042": 1}, MappingProxyType({"42": 1})])
def test_a_number_may_be_spelt_as_other_clients_write_it(pre, biases):
    engine = ScriptedEngine("one")
    with Bridge(pre, engine=engine) as bridge:
        bridge.complete(request(HELLO | {"logit_bias": biases, "max_tokens": 2.0}))
    sent = engine.requests[0].params
    assert (dict(sent.logit_bias), sent.max_tokens) == ({42: 1}, 2)


def test_a_call_comes_back_in_the_wire_format(qwen):
    text = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    with Bridge(qwen, engine=ScriptedEngine(text + "<|im_end|>")) as bridge:
        response = bridge.complete(request(HELLO | {"tools": [WEATHER_TOOL], "n": 2})).data
    assert [choice["finish_reason"] for choice in response["choices"]] == ["tool_calls"] * 2
    (call,) = json.loads(json.dumps(response))["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "get_weather", "arguments": '{"city": "Oslo"}'}


@pytest.mark.parametrize(
    "fields",
    [
        {"parallel_tool_calls": False},
        {"store": True},
        {"modalities": ["text", "audio"]},
        {"prediction": {"type": "content", "content": "a"}},
        {"functions": [{"name": "f"}]},
        {"user": "someone"},
    ],
)
def test_a_field_that_cannot_be_applied_is_refused_by_name(pre, fields):
    with pytest.raises(UnsupportedError, match=f"data.{next(iter(fields))}"):
        pre.preprocess(request(HELLO | fields))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (HELLO | {"temprature": 1}, "did you mean 'temperature'"),
        (HELLO | {"temperature": -1}, "temperature is -1"),
        (HELLO | {"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        (HELLO | {"logit_bias": {"7": 1, "07": 2}}, "data.logit_bias has the id 7 twice"),
        (HELLO | {"logit_bias": [7]}, "logit_bias must be a dict"),
        (HELLO | {"top_logprobs": 2}, "needs data.logprobs"),
        (HELLO | {"response_format": {"type": "yaml"}}, "unknown type 'yaml'"),
        (HELLO | {"trust_content": True}, "unknown field 'trust_content'"),
        ({"model": "any"}, "messages is missing"),
        ({"messages": [1]}, r"messages\[0\] must be a dict"),
        ("{", "not valid JSON"),
        ([], "must be a dict"),
    ],
)
def test_a_wrong_body_is_an_input_error(pre, body, message):
    with pytest.raises(InputError, match=message):
        pre.preprocess(request(body))


def test_a_body_cannot_name_a_local_file(pre, tmp_path):
    part = {"type": "image_url", "image_url": {"url": str(tmp_path / "private.png")}}
    with pytest.raises(InputError, match=r"content\[0\].image_url must be a data: or http"):
        pre.preprocess(request({"messages": [user([part])]}))


@pytest.mark.parametrize("kind", ["image", "image_pil", "audio", "video"])
@pytest.mark.parametrize("source", [{"path": "a.png"}, {"path": "a.png", "url": "data:,"}])
def test_a_body_cannot_name_a_file_in_the_form_of_a_dataset(pre, kind, source):
    body = {"messages": [{"role": "user", "content": [{"type": kind, kind: source}]}]}
    with pytest.raises(InputError, match="must be a data: or http"):
        pre.preprocess(request(body))
