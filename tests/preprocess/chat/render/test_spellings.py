"""Each spelling of a chat gives the ids that transformers gives for the usual one."""

import json
import warnings

import numpy as np
import pytest

from promptwire import InputError, UnsupportedError, from_json, to_json, validate_prompt
from support.chat_templates import WEATHER_TOOL, assistant, user

pytestmark = pytest.mark.filterwarnings("error:the chat template")

ROLES = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
RESULT = {"role": "tool", "tool_call_id": "a1b2c3d4e", "content": "3 degrees"}


def reference(model, messages, **options):
    return model.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, **options
    )


def call(arguments, name="get_weather"):
    function = {"name": name, "arguments": arguments}
    return {"id": "a1b2c3d4e", "type": "function", "function": function}


def tool_chat(arguments, content=""):
    return [user("Weather?"), assistant(content, tool_calls=[call(arguments)]), RESULT]


def text_of(model, prompt):
    return model.decode(model.token_ids(prompt), skip_special_tokens=False)


def get_weather(city: str):
    """The weather in a city.

    Args:
        city: The city.
    """


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "glm4moe", "qwen3_coder", "gptoss"])
def test_a_message_from_openais_client_is_rendered_as_the_plain_one_by_every_route(
    model_with, name
):
    from openai.types.chat import ChatCompletionMessage

    model = model_with(name)
    expected = reference(model, tool_chat({"city": "Oslo"}), tools=[WEATHER_TOOL])
    reply = ChatCompletionMessage(
        role="assistant", annotations=[], tool_calls=[call('{"city":"Oslo"}')]
    )
    for message in (reply, reply.model_dump(), assistant(None, tool_calls=reply.tool_calls)):
        chat = {"messages": [user("Weather?"), message, RESULT], "tools": [get_weather]}
        for prompt in (
            chat,
            from_json(to_json(chat)),
            {"data_format": "openai-chat", "data": chat},
        ):
            assert model.token_ids(prompt) == expected


@pytest.mark.parametrize("arguments", ["", " ", None])
def test_no_arguments_are_an_empty_object(model_with, arguments):
    model = model_with("qwen2_5")
    assert model.token_ids({"messages": tool_chat(arguments)}) == reference(model, tool_chat({}))


def test_of_a_repeated_key_in_arguments_the_last_value_counts(model_with):
    model = model_with("qwen3_coder")
    ids = model.token_ids({"messages": tool_chat('{"city": "Rome", "city": "Oslo"}')})
    assert ids == reference(model, tool_chat({"city": "Oslo"}))


def test_broken_arguments_are_printed_or_warned_of(model_with):
    assert "{oops" in text_of(model_with("qwen2_5"), {"messages": tool_chat("{oops")})
    model = model_with("qwen3_coder")
    with pytest.warns(UserWarning, match="arguments that are not a JSON object"):
        assert model.token_ids({"messages": tool_chat("{oops")}) == reference(model, tool_chat({}))


@pytest.mark.parametrize("content", ["", None, []])
def test_a_call_is_printed_by_a_template_that_wants_no_content_and_text(model_with, content):
    prompt = {"messages": tool_chat({"city": "Oslo"}, content)}
    assert '```json\n{"city": "Oslo"}' in text_of(model_with("deepseek_r1_distill"), prompt)


def test_arguments_never_appear_in_pythons_syntax(model_with):
    model = model_with(
        "{% for m in messages %}{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}"
        "{% endfor %}"
    )
    assert '{"ok": true}' in text_of(model, {"messages": tool_chat({"ok": True})})


def test_the_older_function_call_is_a_tool_call(model_with):
    model, function = model_with("qwen2_5"), {"name": "get_weather", "arguments": "{}"}
    result = {"role": "function", "name": "get_weather", "content": "3 degrees"}
    messages = [user("Weather?"), assistant(None, function_call=function), result]
    assert model.token_ids({"messages": messages}) == reference(model, tool_chat({}))


def test_an_empty_list_of_calls_is_no_call(model_with):
    model = model_with("llama3_1")
    ids = model.token_ids({"messages": [user("a"), assistant("b", tool_calls=[]), user("c")]})
    assert ids == reference(model, [user("a"), assistant("b"), user("c")])


@pytest.mark.parametrize("read", ["reasoning_content", "thinking", "reasoning", "tool_plan"])
@pytest.mark.parametrize("given", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_reaches_the_key_that_the_template_reads(model_with, given, read):
    model = model_with(ROLES.replace("{{ m.content }}", f"({{{{ m.{read} }}}}){{{{ m.content }}}}"))
    messages = [user("a"), assistant("b", **{given: "Let me see"})]
    assert text_of(model, {"messages": messages}) == "<user>()a<assistant>(Let me see)b"


def test_reasoning_becomes_a_part_where_the_template_reads_only_that(model_with):
    model = model_with(
        "{% for m in messages %}{% for p in m.content %}"
        "{{ '(' ~ p.thinking ~ ')' if p.type == 'thinking' else p.text }}{% endfor %}{% endfor %}"
    )
    messages = [user("a"), assistant("b", reasoning="Let me see")]
    assert text_of(model, {"messages": messages}) == "a(Let me see)b"


@pytest.mark.parametrize(
    ("name", "role"),
    [("smollm2", "system"), ("qwen2_5", "system"), ("gemma3", "system"), ("gptoss", "developer")],
)
def test_a_developer_message_is_a_system_message_where_there_is_no_such_role(
    model_with, name, role
):
    model = model_with(name)
    for _ in range(2):
        ids = model.token_ids({"messages": [{"role": "developer", "content": "Rhyme."}, user("a")]})
        assert ids == reference(model, [{"role": role, "content": "Rhyme."}, user("a")])


@pytest.mark.parametrize(
    "message",
    [
        assistant(["No", " way"]),
        assistant([{"type": "input_text", "text": "No way"}]),
        assistant([{"type": "output_text", "text": "No way", "annotations": []}]),
        assistant([{"type": "thinking", "thinking": "No way", "closed": True}]),
        assistant([{"type": "refusal", "refusal": "No way"}]),
        assistant([{"type": "tool_reference", "name": "No way"}]),
        assistant(None, refusal="No way"),
    ],
)
def test_each_kind_of_text_part_is_text(pre, message):
    expected = reference(pre, [user("a"), assistant("No way")])
    assert pre.token_ids({"messages": [user("a"), message]}) == expected


@pytest.mark.parametrize(
    ("message", "error"),
    [
        (user([{"type": "file", "file": {}}]), r"content\[0\] has the part type 'file'"),
        (user([{"image_embeds": "AAAA"}]), "give the media itself"),
        (user([{"type": "refusal"}]), r"content\[0\].refusal must be a string"),
        (user([{"type": "prompt_embeds", "data": "AAAA"}]), "data must be a tensor"),
        (assistant("", tool_calls=["f"]), r"tool_calls\[0\] must be a dict"),
    ],
)
def test_a_bad_part_is_refused_with_its_place(message, error):
    with pytest.raises(InputError, match=error):
        validate_prompt({"messages": [message]})


def test_a_function_without_a_description_is_refused_with_its_place():
    with pytest.raises(InputError, match=r"tools\[1\] needs type hints and a Google-style"):
        validate_prompt({"messages": [user("a")], "tools": [get_weather, lambda city: city]})


@pytest.mark.parametrize(
    ("extra", "error"),
    [
        ({"tool_choice": "any"}, "tool_choice must be 'auto', 'none', 'required' or"),
        ({"tool_choice": {"type": "function", "name": "get_wether"}}, "mean 'get_weather'"),
        ({"tool_choice": {"type": "function", "function": {}}}, "function.name must be a string"),
        ({"tool_choice": "required", "tools": None}, "has no tools"),
        ({"tool_choice": "required", "add_generation_prompt": False}, "generation prompt"),
        ({"tool_choice": {"type": "allowed_tools"}}, "name one function"),
    ],
)
def test_a_tool_choice_that_cannot_be_met_is_refused(model_with, extra, error):
    with pytest.raises((InputError, UnsupportedError), match=error):
        model_with("qwen3").token_ids({"messages": [user("a")], "tools": [WEATHER_TOOL]} | extra)


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


@pytest.mark.parametrize("through_pandas", [False, True])
def test_a_row_that_went_through_arrow_has_the_ids_of_the_row_before(model_with, through_pandas):
    import pyarrow

    text, optional = {"type": "string"}, {"type": "string", "nullable": True, "default": None}
    tools = [tool("f", a=text | {"default": "x"}), tool("g", a=text, b=optional)]
    calls = [call({"a": "1"}, "f"), call({"b": "2"}, "g")]
    row = {"messages": [user("Go"), assistant("", tool_calls=calls), RESULT], "tools": tools}
    table = pyarrow.Table.from_pylist([row])
    after = table.to_pandas().iloc[0].to_dict() if through_pandas else table.to_pylist()[0]
    model = model_with("qwen2_5")
    expected = reference(model, row["messages"], tools=tools)
    assert model.token_ids(after) == model.token_ids(from_json(to_json(after))) == expected


def test_a_null_that_the_caller_meant_is_kept(model_with):
    model, messages = model_with("qwen2_5"), tool_chat({"city": None})
    tools = [tool("get_weather", city={"type": "string", "default": None, "enum": ["a", None]})]
    ids = model.token_ids({"messages": messages, "tools": tools})
    assert ids == reference(model, messages, tools=tools)


def test_numpys_scalars_are_pythons(model_with):
    model = model_with("qwen2_5")
    given = tool_chat({"n": np.int64(1), "ok": np.True_, "s": np.str_("a")})
    prompt = {"messages": np.array(given, dtype=object), "add_generation_prompt": np.True_}
    assert model.token_ids(prompt) == reference(model, tool_chat({"n": 1, "ok": True, "s": "a"}))


def system(text):
    return {"role": "system", "content": text}


@pytest.mark.parametrize(
    ("name", "messages", "kind", "index"),
    [
        ("gptoss", [system("Be brief."), system("Rhyme."), user("Hi")], "system messages", 1),
        ("qwen3_vl", [system("Rhyme."), user("Hi"), system("Rhyme.")], "system messages", 2),
        ("qwen3_vl", [user("Hi"), system("a"), user("a")], "system messages", 1),
        ("llama3_1", tool_chat({}, "Let me look."), "assistant messages", 1),
        ("smollm2", [user("Hi") | {"name": "Ann"}], "the name of a message's author", 0),
        ("qwen3", [user("a"), assistant("b", reasoning="Hmm.")] * 3, "reasoning", 1),
        ("qwen3", [user("a"), assistant("<think>Hmm.</think>b"), user("c")], "assistant", 1),
        ("{{ messages[-1].content }}", [user("One"), assistant("b"), user("Two")], "user", 0),
        ("{{ messages[0].content[:30] }}", [user("word " * 9)], "user messages", 0),
    ],
)
def test_text_that_the_template_leaves_out_gives_one_warning_for_its_kind(
    model_with, name, messages, kind, index
):
    with pytest.warns(UserWarning) as caught:
        model_with(name).token_ids({"messages": messages})
    found = [str(entry.message) for entry in caught if f"leaves out {kind}" in str(entry.message)]
    assert len(found) == 1
    assert found[0].endswith(f"messages[{index}]")


@pytest.mark.parametrize("name", ["llama3_1", "qwen3", "gptoss", "glm4moe", "mistral_large_4"])
def test_text_that_is_only_trimmed_escaped_or_masked_gives_no_warning(model_with, name):
    result = RESULT | {"content": json.dumps({"say": 'é "<s>"\n'}), "name": "get_weather"}
    messages = [system(" ! "), user(" <s> Hi\n"), tool_chat({})[1], result]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model_with(name).token_ids({"messages": messages, "tools": [WEATHER_TOOL]})
    assert not [str(entry.message) for entry in caught]
