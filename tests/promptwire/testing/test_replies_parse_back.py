"""Parsing a drawn assistant's message, as transformers renders it, gives that message back."""

import functools

import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st

from promptwire.testing import strategies as pw
from support.chat_templates import trl_templates
from support.reply_sweep import Model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# One for each kind of format: JSON, XML-like, tagged values, channels, and quotes of its own.
SLOW = ("qwen3_6", "glm4moe", "gptoss", "gemma4")
TEMPLATES = ["qwen3", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]


@pytest.fixture(scope="module")
def model_with(tmp_path_factory):
    return functools.cache(lambda name: Model(trl_templates()[name], tmp_path_factory.mktemp(name)))


def replies_of(chat):
    return [message for message in chat["messages"] if message["role"] == "assistant"]


def test_chats_reach_two_calls_with_reasoning_and_their_results(model_with):
    def has_all(chat):
        return any(
            len(reply.get("tool_calls", ())) == 2 and "reasoning_content" in reply
            for reply in replies_of(chat)
        )

    chats = pw.chat_prompts(preprocessor=model_with("qwen3").pre)
    chat = find(chats, has_all, settings=settings(max_examples=2000, phases=["generate"]))
    ids = [call["id"] for reply in replies_of(chat) for call in reply.get("tool_calls", ())]
    assert [m["tool_call_id"] for m in chat["messages"] if m["role"] == "tool"] == ids
    assert len(set(ids)) == len(ids)


@pytest.mark.parametrize("name", TEMPLATES)
@given(data=st.data())
def test_a_rendered_reply_parses_back_whole_and_streamed(model_with, name, data):
    model = model_with(name)
    chat = data.draw(pw.chat_prompts(preprocessor=model.pre))
    model.chat["tools"] = chat.get("tools", model.chat["tools"])
    for reply in replies_of(chat):
        calls = [
            (c["function"]["name"], c["function"]["arguments"]) for c in reply.get("tool_calls", ())
        ]
        # The parser drops the whitespace around these two.
        content, reasoning = reply["content"].strip(), reply.get("reasoning_content", "").strip()
        # A model that writes one of these ends its reply or opens a part of it.
        spells_a_token = any(token in repr(reply) for token in model.tokenizer.get_added_vocab())
        if (content or calls) and not spells_a_token:
            assert model.comes_back(content, reasoning, calls) is not False, reply
