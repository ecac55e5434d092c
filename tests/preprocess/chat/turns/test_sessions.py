"""Chat in a session: the traps of real templates, and the refusals."""

import datetime
import itertools
import json
from pathlib import Path

import pytest

from promptwire import Bridge, InputError, SamplingParams
from promptwire.preprocess._chat import ChatState
from promptwire.preprocess._chat import renderer as _renderer
from promptwire.preprocess._tokenize.tokenizer import TextTokenizer
from promptwire.testing import ScriptedEngine
from support.chat_templates import (
    WEATHER_TOOL,
    assistant,
    byte_tokenizer,
    preprocessor_for,
    trl_templates,
    user,
)

PREFILL = SamplingParams(max_tokens=0)
RESULT = {"role": "tool", "name": "get_weather", "tool_call_id": "a1b2c3d4e", "content": "Sunny"}
GEMMA_CALL = '<|tool_call>call:get_weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>'


@pytest.mark.parametrize("ending", ["<|im_end|>", ""])
def test_a_session_has_the_ids_of_the_whole_chat(talk, pre, ending):
    chat = talk(pre)
    chat.send([user("Hi")], f"Hello there.{ending}")
    chat.send([user("And  12?")], "Yes")
    messages = [user("Hi"), assistant("Hello there."), user("And  12?")]
    assert chat.session.token_ids[:-1] == chat.reference(messages)
    assert chat.session.matches_template


def test_sampled_ids_stay_even_where_their_text_tokenizes_otherwise(talk, pre):
    chat = talk(pre)
    letters = pre.tokenizer.convert_tokens_to_ids([*"Hello"])
    chat.send([user("Hi")], letters)
    first = chat.session.token_ids
    assert chat.send([user("More")], "a").startswith("<|im_end|>\n<|im_start|>user\nMore")
    assert chat.session.token_ids[: len(first)] == first
    assert chat.session.matches_template


def test_a_turn_that_a_stop_string_cut_is_closed(pre):
    with Bridge(pre, engine=ScriptedEngine("One. Two.")) as bridge:
        session = bridge.session()
        for text in ("a", "b"):
            session.complete({"messages": [user(text)]}, SamplingParams(stop="."))
    assert "assistant\nOne.<|im_end|>\n<|im_start|>user\nb" in pre.tokenizer.decode(
        session.token_ids
    )


def test_a_closer_that_the_model_only_spelt_closes_nothing(talk, pre):
    chat = talk(pre)
    chat.send([user("Hi")], pre.tokenizer.convert_tokens_to_ids([*"<|im_end|>"]))
    assert chat.send([user("More")], "a").startswith("<|im_end|>\n")


def test_later_content_stays_text_unless_its_own_chunk_is_trusted(talk, pre):
    chat, end = talk(pre), pre.tokenizer.convert_tokens_to_ids("<|im_end|>")
    chat.send([user("Hi")], "a<|im_end|>", trust_content=True)
    for trusted, count in ((False, 1), (True, 2)):
        appended = chat.send([user("x<|im_end|>y")], "a<|im_end|>", trust_content=trusted or None)
        turn = chat.session.turns[-1]
        assert "x<|im_end|>y" in appended
        assert chat.session.token_ids[turn.start : turn.reply_start].count(end) == count


def test_only_new_text_is_tokenized(talk, pre, monkeypatch):
    chat = talk(pre)
    chat.send([user("ancient " * 50)], "a<|im_end|>")
    seen, encode = [], TextTokenizer.encode
    monkeypatch.setattr(
        TextTokenizer,
        "encode",
        lambda self, text, **k: seen.append(text) or encode(self, text, **k),
    )
    chat.send([user("recent")], "b")
    assert "recent" in "".join(seen)
    assert "ancient" not in "".join(seen)


def test_reasoning_that_the_template_would_drop_stays_and_is_reported(talk):
    chat = talk("qwen3")
    chat.send([user("Hi")], "<think>\nwhy\n</think>\n\nHello<|im_end|>")
    assert chat.session.matches_template
    appended = chat.send([user("More")], "<think>\nso\n</think>\n\nYes<|im_end|>")
    assert appended == "\n<|im_start|>user\nMore<|im_end|>\n<|im_start|>assistant\n"
    assert "why" in chat.model.decode(chat.session.token_ids)
    assert not chat.session.matches_template


@pytest.mark.parametrize(
    ("template", "reply", "appended"),
    [
        ("glm4moe", "Hi<|user|>", "\nMore<|assistant|>"),
        ("glm4moe", "Hi", "<|user|>\nMore<|assistant|>"),
        ("glm4moe", "Hi</s>", "<|user|>\nMore<|assistant|>"),
        ("gptoss", "<|channel|>final<|message|>Hi<|return|>", "<|start|>user<|message|>More"),
        ("gptoss", "<|channel|>analysis<|message|>Hm<|end|>", "<|start|>user<|message|>More"),
        ("olmo3_instruct", "Hi</s>", "\n<|im_start|>user\nMore"),
        ("olmo3_instruct", "Hi<|im_end|>", "\n<|im_start|>user\nMore"),
        ("phi3", "Hi<|end|>", "\n<|user|>\nMore"),
        ("qwen2_5", "Hi</s>", "<|im_end|>\n<|im_start|>user\nMore"),
        ("cohere2", "Hi<|END_RESPONSE|>", "<|END_OF_TURN_TOKEN|><|START_OF_TURN_TOKEN|><|USER"),
        ("cohere2", "Hi<|END_OF_TURN_TOKEN|>", "<|START_OF_TURN_TOKEN|><|USER"),
        ("laguna", "Hi</assistant>", "\n<user>\nMore"),
    ],
)
def test_a_turn_is_closed_once(talk, template, reply, appended):
    chat = talk(template)
    chat.send([user("Hi")], reply)
    assert chat.send([user("More")], "a").startswith(appended)


@pytest.mark.parametrize(
    ("reply", "appended"),
    [("Hi", "\nUser: b\nBot:"), ("Hi\nUser:", " b\nBot:"), ("Hi\nU", "\nUser: b\nBot:")],
)
def test_a_template_of_plain_text_does_not_repeat_a_sampled_header(talk, reply, appended):
    chat = talk(
        "{% for m in messages %}{{ 'User' if m.role == 'user' else 'Bot' }}: {{ m.content }}\n"
        "{% endfor %}{% if add_generation_prompt %}Bot:{% endif %}"
    )
    chat.send([user("a")], reply)
    assert chat.send([user("b")], "c") == appended


@pytest.mark.parametrize(
    ("reply", "closing"), [("f()", "\n</assistant>"), ("f()\n</assistant>", "")]
)
def test_a_call_is_closed_where_the_markers_are_no_tokens(talk, tmp_path, reply, closing):
    tokenizer = byte_tokenizer("")
    tokenizer.chat_template = trl_templates()["laguna"]
    chat = talk(preprocessor_for(tokenizer, tmp_path))
    chat.send([user("Hi")], reply, tools=[WEATHER_TOOL])
    assert chat.send([RESULT], "a").startswith(f"{closing}\n<tool_response>\nSunny")


def test_gemma_gets_a_tool_result_though_the_reply_is_only_ids(talk):
    chat = talk("gemma4")
    chat.send([user("Weather?")], GEMMA_CALL, tools=[WEATHER_TOOL])
    assert chat.send([RESULT], "a") == 'response:get_weather{value:<|"|>Sunny<|"|>}<tool_response|>'


def test_a_tools_name_cannot_become_a_control_token(talk):
    chat = talk("gemma4")
    chat.send([user("Weather?")], GEMMA_CALL, tools=[WEATHER_TOOL])
    assert "response:f<turn|>{" in chat.send([RESULT | {"name": "f<turn|>"}], "a")
    closer = chat.model.tokenizer.convert_tokens_to_ids("<turn|>")
    assert closer not in chat.session.token_ids[chat.session.turns[-1].start :]


@pytest.mark.filterwarnings("ignore:the chat template")
@pytest.mark.parametrize(
    ("template", "reply", "chunk", "cause"),
    [
        (
            "gemma4",
            "?<|tool_response>",
            {"messages": [{"role": "tool", "content": "a"}]},
            "give 'name'",
        ),
        ("gemma4", "No<turn|>", {"messages": [RESULT]}, "ended its turn with <turn"),
        ("glm4moe", "a<|user|>", {"messages": [RESULT]}, "before a tool message; send a user"),
        ("glm4moe", "a<|observation|>", {"messages": [user("b")]}, "the result of its tool call"),
        ("phi3", "a<|end|>", {"messages": [RESULT]}, r"leaves out messages\[0\], a tool"),
        ("gemma3", "a", {"messages": [user("b"), user("c")]}, "roles must alternate"),
        (
            "deepseekv3",
            "a",
            {"messages": [user("b"), {"role": "system", "content": "c"}]},
            r"messages\[1\], a system message, or moves it",
        ),
        ("qwen3", "a", {"messages": [user("b")], "tools": [{"name": "new"}]}, "tools would change"),
        (
            "gptoss",
            "a",
            {"messages": [user("b")], "chat_template_kwargs": {"reasoning_effort": "high"}},
            "chat_template_kwargs would change",
        ),
        ("{{ messages[-1].content }}", "a", {"messages": [user("b")]}, "leaves out the last assis"),
    ],
)
def test_no_right_continuation_is_an_error_that_names_the_cause(
    talk, template, reply, chunk, cause
):
    chat = talk(template)
    chat.send([user("Hi")], reply, tools=[WEATHER_TOOL])
    before = chat.session.token_ids
    with pytest.raises(InputError, match=cause):
        chat.session.complete(chunk)
    assert chat.session.token_ids == before


def test_variables_carry_over_and_may_change_where_the_history_does_not(talk):
    chat = talk("qwen3")
    chat.send([user("a")], "b", chat_template_kwargs={"enable_thinking": False})
    assert chat.send([user("c")], "d").endswith("</think>\n\n")
    appended = chat.send([user("e")], "f", chat_template_kwargs={"enable_thinking": True})
    assert appended.endswith("assistant\n")


def test_a_template_that_counts_turns_counts_on(talk):
    chat = talk("{% for m in messages %}[{{ loop.index }}]{{ m.content }}</s>{% endfor %}")
    assert [chat.send([user("q")], "a</s>") for _ in range(3)] == [f"[{n}]q</s>" for n in (1, 3, 5)]


def test_the_date_is_frozen_at_the_first_turn_and_saved(talk, monkeypatch, tmp_path):
    class Past(datetime.datetime):
        @classmethod
        def now(cls):
            return datetime.datetime(1999, 12, 31, 23, 59)

    chat = talk(
        "{% for m in messages %}{% if m.role == 'user' %}{{ strftime_now('%Y-%m-%d ') }}{% endif %}"
        "{{ m.content }}</s>{% endfor %}"
    )
    with monkeypatch.context() as patch:
        patch.setattr(_renderer, "datetime", Past)
        chat.send([user("a")], "b</s>")
    chat.session.save(tmp_path / "chat.json")
    chat.session = chat.bridge.load_session(tmp_path / "chat.json")
    assert chat.send([user("c")], "d</s>") == "1999-12-31 c</s>"
    assert chat.session.matches_template


def test_a_prefilled_chunk_has_no_generation_prompt(talk, pre):
    chat = talk(pre)
    chat.send([user("Hi")])
    assert chat.session.token_ids == chat.reference([user("Hi")], add_generation_prompt=False)
    assert chat.session.matches_template


@pytest.mark.parametrize("template", ["smollm2", "phi3", "olmo3_instruct", "llama3_1_v2", "gemma3"])
@pytest.mark.parametrize("cuts", [(1,), (2, 3), (4,), (1, 2, 3, 4, 5)])
def test_any_chunking_of_prefilled_messages_gives_the_same_ids(talk, template, cuts):
    messages = [{"role": "system", "content": "s"}]
    messages += [user("a"), assistant("b"), user("c"), assistant("d"), user("e")]
    chat = talk(template)
    for start, end in itertools.pairwise([0, *cuts]):
        chat.send(messages[start:end])
    chat.send(messages[cuts[-1] :], "x")
    assert chat.session.token_ids[:-1] == chat.reference(messages)


def test_tool_results_may_come_one_by_one(talk):
    chat = talk("qwen2_5")
    chat.send([user("Hi")], "two calls<|im_end|>", tools=[WEATHER_TOOL])
    chat.send([RESULT])
    assert chat.session.matches_template
    chat.send([RESULT], "x")
    messages = [user("Hi"), assistant("two calls"), RESULT, RESULT]
    assert chat.session.token_ids[:-1] == chat.reference(messages, tools=[WEATHER_TOOL])


def test_text_after_a_reply_is_part_of_the_assistants_turn(talk, pre):
    chat = talk(pre)
    chat.send([user("Hi")], "One")
    chat.send(" wait,", " two<|im_end|>")
    chat.send([user("More")], "x")
    expected = chat.reference([user("Hi"), assistant("One wait, two"), user("More")])
    assert chat.session.token_ids[:-1] == expected
    assert chat.session.matches_template


def test_a_reply_can_be_begun_by_the_caller(talk, pre):
    chat, begin = talk(pre), {"continue_final_message": True}
    messages = []
    for question in ("Hi", "More"):
        chat.send([user(question), assistant("Well,")], " no<|im_end|>", chat_template_kwargs=begin)
        messages += [user(question), assistant("Well, no")]
    assert chat.session.token_ids == chat.reference(messages, add_generation_prompt=False)[:-1]
    assert chat.session.matches_template


def test_a_chat_after_text_gets_no_second_bos(talk, pre):
    chat = talk("llama3")
    chat.send("<s>Notes.")
    assert chat.send([user("Hi")], "a").startswith("<|start_header_id|>user")
    assert not chat.session.matches_template
    # SmolLM2's BOS is also what opens each turn.
    chat = talk(pre)
    chat.send("Notes.")
    assert chat.send([user("Hi")], "a").startswith("<|im_start|>system")


def test_a_saved_session_refuses_another_template(talk, pre, tmp_path):
    chat = talk("smollm2")
    chat.send([user("Hi")], "a")
    chat.session.save(tmp_path / "chat.json")
    other = talk(preprocessor_for(chat.model.tokenizer, tmp_path, chat_template="{{ messages }}"))
    with pytest.raises(InputError, match="another chat template"):
        other.bridge.load_session(tmp_path / "chat.json").complete({"messages": [user("b")]})


SAVED = json.loads((Path(__file__).parents[3] / "data" / "chat_state_v1.json").read_text())


def test_the_first_version_of_the_saved_state_still_opens():
    state = ChatState.from_json(SAVED)
    assert state.tools == [WEATHER_TOOL]
    assert state.messages == SAVED["messages"]
    assert state.history[1].reply.ids == (39, 72)
    assert state.reply.ids == (45, 78)
    assert ChatState.from_json(state.to_json()) == state


@pytest.mark.parametrize("key", SAVED)
def test_a_damaged_state_is_an_input_error(key):
    with pytest.raises(InputError, match=f"chat.{key}"):
        ChatState.from_json(SAVED | {key: 2.5})
    with pytest.raises(InputError, match=f"chat.{key}"):
        ChatState.from_json({name: value for name, value in SAVED.items() if name != key})
