import copy
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptwire import Bridge, ContextLengthError, InputError
from promptwire.testing import ScriptedEngine
from support.chat_templates import WEATHER_TOOL, assistant, byte_tokenizer, preprocessor_for, user

SYSTEM = {"role": "system", "content": "Be brief."}


def reference(model, messages, generation=True, **options):
    return model.tokenizer.apply_chat_template(
        messages, add_generation_prompt=generation, return_dict=False, **options
    )


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def tool_chat(arguments, content=""):
    function = {"name": "get_weather", "arguments": arguments}
    return [
        SYSTEM,
        user("Weather in Zürich?"),
        assistant(
            content, tool_calls=[{"id": "a1b2c3d4e", "type": "function", "function": function}]
        ),
        {"role": "tool", "tool_call_id": "a1b2c3d4e", "name": "get_weather", "content": "3 < 5"},
        assistant("Cold.", reasoning_content="It is 3."),
        user("Thanks"),
    ]


@pytest.mark.parametrize("generation", [None, True, False])
def test_a_chat_has_the_ids_of_apply_chat_template(pre, generation):
    messages = [SYSTEM, user("Héllo  1 2\n"), assistant(" Hi"), user("")]
    prompt = {"messages": messages, "add_generation_prompt": generation, "cache_salt": "s"}
    assert pre.preprocess(prompt) == {
        "type": "token",
        "prompt_token_ids": reference(pre, messages, generation is not False),
        "cache_salt": "s",
    }


@pytest.mark.parametrize(
    "name", ["qwen3", "gemma4", "glm4moe", "llama3_1", "gptoss", "mistral_large_4"]
)
def test_tools_calls_and_reasoning_are_rendered_as_the_reference_does(model_with, name):
    model, messages = model_with(name), tool_chat({"city": "Zürich"})
    prompt = {"messages": messages, "tools": [WEATHER_TOOL]}
    before = copy.deepcopy(prompt)
    assert model.token_ids(prompt) == reference(model, messages, tools=[WEATHER_TOOL])
    assert prompt == before


@pytest.mark.filterwarnings("ignore:the chat template has no place")
@pytest.mark.parametrize(
    ("name", "given", "taken"),
    [
        ("glm4moe", '{"city": "Oslo"}', {"city": "Oslo"}),
        ("deepseekv3_v2", {"city": "Oslo"}, '{"city": "Oslo"}'),
    ],
)
def test_arguments_are_converted_where_the_template_refuses_their_form(
    model_with, name, given, taken
):
    model = model_with(name)
    ids = model.token_ids({"messages": tool_chat(given), "tools": [WEATHER_TOOL]})
    assert ids == reference(model, tool_chat(taken), tools=[WEATHER_TOOL])


def test_a_calls_content_may_be_none(model_with):
    model = model_with("gptoss")
    ids = model.token_ids({"messages": tool_chat({}, None), "tools": [WEATHER_TOOL]})
    assert ids == reference(model, tool_chat({}, ""), tools=[WEATHER_TOOL])


@pytest.mark.parametrize(
    ("name", "given", "taken"),
    [
        ("smollm2", parts("One ", "two"), "One two"),  # the reference raises
        ("qwen3", parts("One ", "two"), "One two"),  # it drops the text
        ("llama3", parts("One ", "two"), "One two"),  # it prints the list
        ("idefics3", "One two", parts("One two")),  # it drops the text
        ("gemma3", parts("One ", "two"), parts("One ", "two")),
    ],
)
def test_content_is_given_the_shape_that_the_template_prints(model_with, name, given, taken):
    model = model_with(name)
    assert model.token_ids({"messages": [user(given)]}) == reference(model, [user(taken)])


def test_parts_are_joined_where_the_template_prints_only_the_first(model_with):
    model = model_with("gemma3")
    messages = [{"role": "system", "content": parts("One ", "two")}, user("Hi")]
    assert "One two" in model.decode(model.token_ids({"messages": messages}))


def test_template_variables_reach_the_template(model_with):
    model, messages = model_with("qwen3"), [user("Hi")]
    ids = model.token_ids(
        {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}}
    )
    assert ids == reference(model, messages, enable_thinking=False) != reference(model, messages)


def test_an_array_or_tensor_reaches_the_template_as_a_list(model_with):
    import numpy as np
    import torch

    def tool(values):
        parameters = {"type": "object", "properties": {"n": {"type": "integer", "enum": values}}}
        return {"type": "function", "function": {"name": "pick", "parameters": parameters}}

    model, messages = model_with("qwen3"), [user("Hi")]
    expected = reference(model, messages, tools=[tool([1, 2])])
    for values in (np.array([1, 2]), torch.tensor([1, 2])):
        assert model.token_ids({"messages": messages, "tools": [tool(values)]}) == expected
    with pytest.raises(InputError, match="max_text_chars"):
        model.token_ids({"messages": messages, "tools": [tool(np.broadcast_to(1, 10**10))]})


@pytest.mark.parametrize("name", ["smollm2", "llama3", "idefics3"])
def test_continue_final_message_stops_inside_the_last_message(model_with, name):
    model = model_with(name)
    content = (lambda text: parts(text)) if name == "idefics3" else str
    messages = [user(content("Hi")), assistant(content("Well, "))]
    prompt = {"messages": messages, "chat_template_kwargs": {"continue_final_message": True}}
    assert model.token_ids(prompt) == reference(model, messages, False, continue_final_message=True)
    with pytest.raises(InputError, match="cannot go with add_generation_prompt"):
        model.token_ids(prompt | {"add_generation_prompt": True})


@pytest.mark.parametrize(
    ("variable", "message"),
    [
        ("enable_thinkng", "did you mean 'enable_thinking'"),
        ("add_generation_prompt", "key of the prompt itself"),
        ("tokenize", "not a variable"),
    ],
)
def test_a_misspelt_or_misplaced_variable_is_refused(model_with, variable, message):
    with pytest.raises(InputError, match=message):
        model_with("qwen3").token_ids(
            {"messages": [user("a")], "chat_template_kwargs": {variable: 1}}
        )


@pytest.mark.parametrize(
    ("extra", "warning"),
    [
        ({"tools": [WEATHER_TOOL]}, "no place for tools"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "does not read 'enable_thinking'"),
        ({"messages": [user("a"), {"role": "tool", "content": "b"}]}, "leaves out tool messages"),
        ({"messages": tool_chat({})[:3]}, "leaves out tool_calls"),
        ({"messages": [user("a") | {"remarks": "b"}]}, "leaves out remarks"),
    ],
)
def test_what_the_template_leaves_out_is_warned_of(model_with, extra, warning):
    with pytest.warns(UserWarning, match=warning):
        model_with("phi3").token_ids({"messages": [user("a")]} | extra)


def test_a_model_with_no_template_says_so_and_takes_one(tmp_path):
    tokenizer = byte_tokenizer("")
    tokenizer.chat_template = None
    with pytest.raises(InputError, match="has no chat template; pass one as chat_template="):
        preprocessor_for(tokenizer, tmp_path).token_ids({"messages": [user("a")]})
    model = preprocessor_for(tokenizer, tmp_path, chat_template="Q: {{ messages[0].content }}")
    assert model.decode(model.token_ids({"messages": [user("a")]})) == "Q: a"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("gemma", r"prompts\[0\]\.messages: the chat template raised.*roles must alternate"),
        ("{{ 1 / 0 }}", "raised ZeroDivisionError"),
        ("{{ messages.append(1) }}", "raised SecurityError"),
        ("{% for %}", "not valid Jinja"),
    ],
)
def test_a_template_that_raises_gives_an_error_that_says_so(model_with, template, message):
    with pytest.raises(InputError, match=message):
        model_with(template).preprocess_batch([{"messages": [user("a"), user("b")]}])


def test_a_chat_that_renders_to_no_tokens_is_refused(model_with):
    model = model_with("{% for m in messages %}{{ m.content }}{% endfor %}")
    empty, engine = {"messages": [user("")]}, ScriptedEngine("x")
    with Bridge(model, engine=engine) as bridge:
        for call in (model.preprocess, bridge.complete, bridge.session().complete):
            with pytest.raises(InputError, match="the prompt has no tokens"):
                call(empty)
    assert not engine.requests
    longer = {"messages": [user("abc"), assistant("d"), user("")]}
    with pytest.raises(ContextLengthError, match="without its oldest turns it has no tokens"):
        model.preprocess(longer, max_length=2, truncate="left")


def test_content_is_never_run_as_a_template(pre):
    text = "{{ 7 * 7 }} {% if %}"
    assert text in pre.decode(pre.token_ids({"messages": [user(text)]}))


def test_named_templates_are_chosen_as_the_reference_does(tmp_path):
    tokenizer = byte_tokenizer("")
    body = "{{ messages[0].content }}"
    tokenizer.chat_template = {"default": f"A{body}", "tool_use": "B{{ tools | length }}", "c": "C"}
    model = preprocessor_for(tokenizer, tmp_path)
    assert model.decode(model.token_ids({"messages": [user("x")]})) == "Ax"
    with pytest.warns(UserWarning, match="leaves out user"):
        assert model.decode(model.token_ids({"messages": [user("x")], "tools": [{}]})) == "B1"
        named = preprocessor_for(tokenizer, tmp_path, chat_template="c")
        assert named.decode(named.token_ids({"messages": [user("x")]})) == "C"


@pytest.mark.parametrize("side", ["left", "right"])
@given(room=st.integers(0, 150))
def test_truncation_drops_the_oldest_whole_turns(pre, side, room):
    turns = [
        [user("One " * 9), assistant("a")],
        [user("Two"), assistant("Looking"), {"role": "tool", "content": "b"}, assistant("c " * 20)],
        [user("Three"), assistant("d")],
        [user("Last")],
    ]
    options = [reference(pre, [SYSTEM, *(m for turn in turns[n:] for m in turn)]) for n in range(4)]
    prompt = {"messages": [SYSTEM, *(message for turn in turns for message in turn)]}
    limit = len(options[-1]) + room
    inputs = pre.preprocess(prompt, max_length=limit, truncate=side)
    assert inputs["prompt_token_ids"] == next(ids for ids in options if len(ids) <= limit)
    assert inputs.get("truncated_tokens", 0) == len(options[0]) - len(inputs["prompt_token_ids"])


def test_the_system_message_and_the_last_turn_are_never_cut(pre):
    prompt = {"messages": [SYSTEM, user("Old"), assistant("a"), user("word " * 50)]}
    with pytest.raises(ContextLengthError, match="system message and last turn"):
        pre.preprocess(prompt, max_length=40, truncate="left")


def test_threads_share_a_preprocessor(pre):
    def grow(seed):
        messages = []
        for turn in range(12):
            messages += [user(json.dumps([seed % 2, turn]) * 30), assistant(f"{seed}")]
            yield list(messages)

    chats = [chat for seed in range(4) for chat in grow(seed)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda chat: pre.token_ids({"messages": chat}), chats))
    assert results == [reference(pre, chat) for chat in chats]
