"""Replies that break their format, or use it in ways that no rendering shows."""

import pickle

import pytest

from promptwire import InputError, ParseError
from support.chat_templates import assistant, user
from support.reply_sweep import WRITE, template_with, tool

pytestmark = pytest.mark.filterwarnings("ignore:the chat template")

CALL = '<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>'


def parse(model, text, **keys):
    return model.pre.parse_reply(model.encode(text), model.chat | keys)


def calls_of(parsed):
    return [tuple(call["function"].values()) for call in parsed.message.get("tool_calls", [])]


def kinds_of(parsed):
    return [error.kind for error in parsed.errors]


def test_text_on_both_sides_of_a_call_is_kept(model_of):
    parsed = parse(model_of("qwen3"), f"Before.\n{CALL}\nAfter.<|im_end|>")
    assert parsed.message["content"] == "Before.\n\nAfter."
    assert (calls_of(parsed), parsed.errors) == ([("get_time", {})], ())


@pytest.mark.parametrize("broken", [0, 1])
@pytest.mark.parametrize("damage", ["", '"a', "}", "oops"])
@pytest.mark.parametrize("name", ["qwen3", "deepseekv3_v5", "mistral_large_4", "inkling", "list"])
def test_a_broken_call_does_not_take_a_good_one_with_it(model_of, name, damage, broken):
    model = model_of(name)
    calls = [("write_file", {"mode": 111}), ("write_file", {"mode": 222})]
    text = model.tokenizer.decode(model.reply(calls=calls))
    parsed = parse(model, text.replace(str(calls[broken][1]["mode"]), damage))
    assert (calls_of(parsed), kinds_of(parsed)) == ([calls[1 - broken]], ["invalid_arguments"])
    assert "mode" in parsed.errors[0].text
    assert parsed.errors[0].text.strip() in parsed.message["content"]


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_coder", "glm4moe", "gemma4_v5", "lfm2_v2", "gptoss", "llama3_1"]
)
def test_a_call_that_is_cut_off_stays_in_the_content(model_of, name):
    model = model_of(name)
    text = model.tokenizer.decode(model.reply(calls=[WRITE])).partition("007")[0] + "007"
    parsed = parse(model, text)
    assert (calls_of(parsed), kinds_of(parsed)) == ([], ["unclosed_call"])
    assert parsed.message["content"].endswith("007")


@pytest.mark.parametrize(("name", "closing"), [("qwen3", "</tool_call>"), ("list", "]<|used|>")])
def test_a_call_with_whole_arguments_still_needs_its_closing(model_of, name, closing):
    model = model_of(name)
    parsed = parse(model, model.tokenizer.decode(model.reply(calls=[WRITE])).replace(closing, ""))
    assert (calls_of(parsed), kinds_of(parsed)) == ([], ["unclosed_call"])


def test_an_unclosed_value_does_not_swallow_the_next_call(model_of):
    call = "<tool_call>\n<function=write_file>\n<parameter=path>\n"
    parsed = parse(
        model_of("qwen3_coder"), f"{call}a\n{call}b\n</parameter></function></tool_call>"
    )
    assert (calls_of(parsed), kinds_of(parsed)) == (
        [("write_file", {"path": "b"})],
        ["unclosed_call"],
    )


def test_unclosed_reasoning_is_kept_and_named(model_of):
    parsed = parse(model_of("qwen3"), "<think>\nSo far")
    assert parsed.message == {"role": "assistant", "content": "", "reasoning_content": "So far"}
    assert parsed.errors == (ParseError("unclosed_reasoning", "So far"),)
    assert pickle.loads(pickle.dumps(parsed)) == parsed


@pytest.mark.parametrize("special", [True, False])
def test_a_tag_that_is_spelled_in_ordinary_ids_is_content(model_of, special):
    model, text = model_of("qwen3", special), f"<think>a</think>{CALL}"
    parsed = model.pre.parse_reply([model.encode(char)[0] for char in text], model.chat)
    assert (parsed.message, parsed.errors) == ({"role": "assistant", "content": text}, ())


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "    x = 1\n", "    x = 1\n"),
        ({"type": "string"}, "12", "12"),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "number"}, {"type": "null"}]}, "-1e3", -1000.0),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Id"}, "7", "7"),
        ({"$ref": "#/properties/a"}, "[7]", [7]),
        ({"type": "object"}, "{'a': None}", {"a": None}),
    ],
)
def test_text_gets_the_type_that_the_schema_declares(model_of, schema, text, value):
    typed = tool("f")
    typed["function"]["parameters"] |= {
        "properties": {"a": schema},
        "$defs": {"Id": {"type": "string"}},
    }
    call = (
        f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    )
    parsed = parse(model_of("qwen3_5_nothink"), call, tools=[typed])
    assert repr(calls_of(parsed)) == repr([("f", {"a": value})])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", '<tool_call>{"arguments":{"mode":"1"},"name":"write_file"}</tool_call>'),
        ("llama3_1", '<|python_tag|>{"name": "write_file", "arguments": {"mode": 1}}'),
        (
            "gptoss",
            '<|channel|>commentary to=functions.write_file json<|message|>{"mode":1}<|call|>',
        ),
        (
            "deepseekv3",
            '<｜tool▁call▁begin｜>function<｜tool▁sep｜>write_file```json{"mode":1}```<｜tool▁call▁end｜>',
        ),
    ],
)
def test_a_call_may_differ_from_the_rendering_as_models_calls_do(model_of, name, text):
    parsed = parse(model_of(name), text)
    assert (calls_of(parsed), parsed.message["content"]) == ([("write_file", {"mode": 1})], "")


def test_an_answer_in_json_is_no_call(model_of):
    parsed = parse(model_of("llama3_1"), '{"name": "Ada", "age": 36}<|eot_id|>')
    assert (parsed.message["content"], parsed.errors) == ('{"name": "Ada", "age": 36}', ())


@pytest.mark.parametrize(
    ("name", "text"),
    [("deepseek_r1_distill", "Hm.</think>Yes"), ("olmo3_think", "Hm.</think>Yes")],
)
def test_reasoning_is_parsed_for_a_template_that_never_prints_it(model_of, name, text):
    message = parse(model_of(name), text).message
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "Yes")


def test_a_prefill_is_the_start_of_the_message(model_of):
    parsed = parse(
        model_of("qwen2_5"),
        CALL[20:],
        messages=[user("Time?"), assistant("Well. " + CALL[:20])],
        chat_template_kwargs={"continue_final_message": True},
    )
    assert (parsed.message["content"], calls_of(parsed)) == ("Well.", [("get_time", {})])


def test_a_format_that_does_not_parse_back_is_unknown(model_of):
    lossy = "{% for c in calls %}<|use|>{{ c.name }} {{ c.arguments.values() | join }}{% endfor %}"
    model = model_of(template_with(lossy))
    parsed = parse(model, "<|use|>plot 12<|over|>")
    assert parsed.message == {"role": "assistant", "content": "<|use|>plot 12"}
    assert parsed.errors == (ParseError("unknown_format", "<|use|>plot 12"),)
    assert parse(model, "Hello<|over|>").errors == ()


def test_a_tokenizers_response_template_comes_first_and_loses_nothing(model_of):
    model = model_of(template_with("<|use|>{{ calls | tojson }}<|used|>") + " ")
    calls = {"open_pattern": r"\s*@(?P<name>\w+)", "close": ";", "content": "json", "repeats": True}
    calls["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"tool_calls": calls, "mood": {"open": "((", "close": "))"}, "content": {}}
    model.pre.tokenizer.response_template = {"start_anchor": "assistant:", "fields": fields}
    parsed = parse(model, 'A((glad)) @plot{"scale": "2"}; B @plot{; C @plot{')
    assert (calls_of(parsed), parsed.message["mood"]) == ([("plot", {"scale": 2})], "glad")
    assert parsed.message["content"] == "A  B @plot{; C @plot{"
    assert kinds_of(parsed) == ["invalid_arguments", "unclosed_call"]


@pytest.mark.parametrize(
    ("ids", "chat", "error"),
    [
        ([1], "text", "chat must be a chat prompt"),
        ([10**6], {"messages": [user("a")]}, r"token_ids\[0\]"),
    ],
)
def test_parse_reply_refuses_bad_input(model_of, ids, chat, error):
    with pytest.raises(InputError, match=error):
        model_of("qwen3").pre.parse_reply(ids, chat)
