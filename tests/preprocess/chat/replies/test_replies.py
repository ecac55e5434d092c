import pytest
from transformers import Qwen3Config

from promptwire import Bridge, SamplingParams
from promptwire.testing import ScriptedEngine
from support.chat_templates import (
    WEATHER_TOOL,
    byte_tokenizer,
    preprocessor_for,
    trl_templates,
    user,
)

QWEN_CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
ASK = {"messages": [user("Weather?")], "tools": [WEATHER_TOOL]}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    tokenizer = byte_tokenizer(trl_templates()["qwen3"], special=False)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    return preprocessor_for(tokenizer, tmp_path_factory.mktemp("qwen"), Qwen3Config)


def reply_to(model, prompt, text, **params):
    with Bridge(model, engine=ScriptedEngine(text, chunk_size=999)) as bridge:
        return bridge.complete(prompt, SamplingParams(**params))


def test_reasoning_and_calls_are_parsed_for_a_model_that_transformers_knows(qwen):
    text = f"<think>\nLook it up.\n</think>\n\nOne moment.\n{QWEN_CALL}\n{QWEN_CALL}<|im_end|>"
    message = reply_to(qwen, ASK, text).message
    assert len({call.pop("id") for call in message["tool_calls"]}) == 2
    function = {"name": "get_weather", "arguments": {"city": "Oslo"}}
    assert message == {
        "role": "assistant",
        "content": "One moment.",
        "reasoning_content": "Look it up.",
        "tool_calls": [{"type": "function", "function": function}] * 2,
    }


def test_reasoning_that_the_prompt_opened_is_parsed(tmp_path):
    tokenizer = byte_tokenizer(trl_templates()["qwen3_thinking_2507"])
    model = preprocessor_for(tokenizer, tmp_path, Qwen3Config)
    message = reply_to(model, ASK, "Hmm.\n</think>\n\nRain.<|im_end|>").message
    assert message == {"role": "assistant", "reasoning_content": "Hmm.", "content": "Rain."}


def test_the_tokenizers_own_response_template_is_used(tmp_path):
    tokenizer = byte_tokenizer(trl_templates()["smollm2"])
    tokenizer.response_template = {
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {
            "thinking": {"open": "((", "close": "))", "content": "text"},
            "content": {"close": "<|im_end|>", "content": "text"},
        },
    }
    model = preprocessor_for(tokenizer, tmp_path)
    message = reply_to(model, {"messages": [user("a")]}, "((why))Yes<|im_end|>").message
    assert message == {"role": "assistant", "reasoning_content": "why", "content": "Yes"}


@pytest.mark.parametrize("text", ['<tool_call>\n{"name": ', "<tool_call>[1]</tool_call>", ""])
def test_a_malformed_reply_is_all_content(qwen, text):
    assert reply_to(qwen, ASK, text + "<|im_end|>").message == {
        "role": "assistant",
        "content": text,
    }


def test_a_model_with_no_parser_gives_its_text(pre):
    result = reply_to(pre, {"messages": [user("a")]}, "<think>a</think> b")
    assert result.message == {"role": "assistant", "content": "<think>a</think> b"}


@pytest.mark.parametrize("reasoning", ["", "<think>\nSo\n</think>\n\n"])
def test_a_stop_string_is_no_part_of_the_content(qwen, reasoning):
    result = reply_to(qwen, ASK, f"{reasoning}One STOP two", stop=" STOP")
    assert result.message["content"] == "One"


def test_a_special_stop_token_is_no_part_of_the_content(qwen):
    stop = qwen.tokenizer.convert_tokens_to_ids("<|im_start|>")
    result = reply_to(qwen, ASK, "<think>a</think>One<|im_start|>two", stop_token_ids=[stop])
    assert result.message["content"] == "One"


def test_a_parsed_message_can_be_sent_back(qwen):
    result = reply_to(qwen, ASK, f"<think>\nLook.\n</think>\n\n{QWEN_CALL}<|im_end|>")
    again = qwen.token_ids(
        ASK | {"messages": [*ASK["messages"], result.message], "add_generation_prompt": False}
    )
    assert again[:-1] == result.prompt_token_ids + result.token_ids


def test_a_result_needs_only_the_id_of_a_parsed_call(tmp_path):
    model = preprocessor_for(byte_tokenizer(trl_templates()["gemma4"]), tmp_path)
    # The real config would call for a processor, and only its name matters here.
    model.model.config.model_type = "gemma4"
    call = '<|tool_call>call:{}{{city:<|"|>Oslo<|"|>}}<tool_call|>'
    calls = call.format("get_weather") + call.format("get_time") + "<|tool_response>"
    with Bridge(model, engine=ScriptedEngine([calls, "Fine<turn|>"], chunk_size=999)) as bridge:
        session = bridge.session()
        weather, time = session.complete(ASK).message["tool_calls"]
        assert session.matches_template
        results = [
            {"role": "tool", "tool_call_id": time["id"], "content": "Noon"},
            {"role": "tool", "tool_call_id": weather["id"], "content": "Rain"},
        ]
        session.complete({"messages": results})
        assert session.matches_template
    text = model.decode(session.token_ids)
    assert "response:get_time{value:Noon}response:get_weather{value:Rain}Fine" in text
