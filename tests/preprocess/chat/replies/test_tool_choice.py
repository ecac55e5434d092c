import runpy
from pathlib import Path

import pytest

from promptwire import Bridge, InputError, SamplingParams
from promptwire.testing import ScriptedEngine
from support.reply_sweep import TOOLS, WRITE, tool

pytestmark = pytest.mark.filterwarnings("ignore:the chat template")

NAMED = {"type": "function", "function": {"name": "write_file"}}
EXAMPLE = Path(__file__).parents[4] / "examples" / "tool_loop.py"


@pytest.mark.parametrize("choice", ["required", NAMED], ids=["required", "named"])
@pytest.mark.parametrize(
    "name",
    [
        *(
            "qwen3",
            "qwen3_5_think",
            "qwen3_5_nothink",
            "glm4moe",
            "deepseekv4_1_flash",
            "gemma4_v5",
        ),
        *(
            "gptoss",
            "lfm2_v2",
            "llama3_1",
            "mistral_large_4",
            "olmo3_instruct",
            "numbered",
            "words",
        ),
    ],
)
def test_a_forced_call_starts_as_the_template_writes_it_and_is_not_sampled(model_of, name, choice):
    model = model_of(name)
    chat = model.chat | {"tool_choice": choice}
    free, forced = model.pre.token_ids(model.chat), model.pre.token_ids(chat)
    whole = free + model.reply(calls=[WRITE])
    assert len(free) < len(forced)
    assert forced == whole[: len(forced)]
    assert ("write_file" in model.pre.decode(forced[len(free) :])) == (choice is NAMED)

    rest, params = whole[len(forced) :], SamplingParams(max_tokens=1000)
    with Bridge(model.pre, engine=ScriptedEngine([rest, rest], chunk_size=999)) as bridge:
        session = bridge.session()
        alone, in_session = bridge.complete(chat, params), session.complete(chat, params)
    assert (alone.message, alone.parse_errors) == (in_session.message, ())
    assert [tuple(call["function"].values()) for call in alone.message["tool_calls"]] == [WRITE]
    assert session.token_ids[: len(whole)] == whole
    assert not any(session.sampled_mask[: len(forced)])
    assert session.messages[-1]["tool_calls"] == alone.message["tool_calls"]


def test_reasoning_that_the_prompt_opened_is_closed_first(model_of):
    model = model_of("deepseekv3")
    text = model.tokenizer.decode(model.pre.token_ids(model.chat | {"tool_choice": "required"}))
    assert text.endswith(
        "<think>\n</think><｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>"
    )


def test_none_parses_no_call(model_of):
    model = model_of("qwen2_5")
    ids = model.reply(calls=[WRITE])
    parsed = model.pre.parse_reply(ids, model.chat | {"tool_choice": "none"})
    assert parsed.message == {"role": "assistant", "content": model.tokenizer.decode(ids[:-1])}


def test_a_forced_name_cannot_become_a_control_token(model_of):
    model, name = model_of("qwen3"), "f<|im_end|>"
    chat = model.chat | {"tools": [tool(name)]}
    forced = model.pre.token_ids(
        chat | {"tool_choice": {"type": "function", "function": {"name": name}}}
    )
    opening = forced[len(model.pre.token_ids(chat)) :]
    assert name in model.tokenizer.decode(opening)
    assert model.encode("<|im_end|>")[0] not in opening


@pytest.mark.parametrize(("name", "cause"), [("smollm2", "no format"), ("muse_spark", "name one")])
def test_a_call_that_cannot_be_forced_is_refused(model_of, name, cause):
    model = model_of(name)
    with pytest.raises(InputError, match=f"tool_choice .*{cause}"):
        model.pre.token_ids(model.chat | {"tool_choice": "required"})


def test_required_names_the_only_tool_where_a_call_starts_with_its_name(model_of):
    model = model_of("muse_spark")
    ids = model.pre.token_ids(model.chat | {"tool_choice": "required", "tools": TOOLS[:1]})
    assert model.tokenizer.decode(ids).rstrip().endswith('<atem:invoke name="write_file">')


def test_the_tool_loop_example_runs_the_call_and_returns_the_answer(model_of):
    model = model_of("qwen3")
    replies = [
        'get_temperature", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>',
        "Cold.<|im_end|>",
    ]
    engine = ScriptedEngine(replies)
    with Bridge(model.pre, engine=engine) as bridge:
        assert runpy.run_path(str(EXAMPLE))["answer"](bridge, "Oslo?") == "Cold."
    prompt = model.tokenizer.decode(engine.requests[-1].inputs["prompt_token_ids"])
    assert "<tool_response>\n4.0\n</tool_response>" in prompt
