"""Masks of unmarked templates, against those of trl's variants with `{% generation %}` markers."""

import importlib.util
import itertools
import re
from pathlib import Path

import pytest
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from promptwire import InputError
from support.chat_templates import (
    WEATHER_TOOL,
    assistant,
    byte_tokenizer,
    preprocessor_for,
    trl_templates,
    user,
)

pytestmark = pytest.mark.filterwarnings("ignore:the chat template")

FOLDER = Path(importlib.util.find_spec("trl").submodule_search_locations[0]) / "chat_templates"
TEMPLATES = trl_templates()
QUICK = ("qwen3", "qwen3_5_nothink", "llama3_1", "gptoss", "gemma4", "phi3", "mistral", "inkling")
MARKED = [name for name in TEMPLATES if (FOLDER / f"{name}_training.jinja").exists()]


def call(number):
    function = {"name": "get_weather", "arguments": {"city": f"CITY{number}"}}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(number):
    fields = {"tool_call_id": f"call0000{number}", "name": "get_weather"}
    return {"role": "tool", "content": f"RESULT{number}", **fields}


def reasoned(content):
    return assistant(content, reasoning_content="REASON", thinking="REASON")


SYSTEM = {"role": "system", "content": "RULES"}
CHATS = [
    [user("ASK1"), assistant("ANSWER1"), user("ASK2"), assistant("ANSWER2")],
    [SYSTEM, user(" ASK1 \n"), assistant("ANSWER1")],
    [user("ASK1"), reasoned("ANSWER1"), user("ASK1"), reasoned("ANSWER2")],
    [user("ASK1"), assistant("<think>\nREASON\n</think>\n\nANSWER1")],
    [user("ASK1"), assistant("", tool_calls=[call(1)]), result(1), reasoned("ANSWER1")],
    [
        *(SYSTEM, user("ASK1"), assistant("ANSWER1", tool_calls=[call(1), call(2)])),
        *(result(1), result(2), assistant("ANSWER2"), user("ASK2"), assistant("ANSWER3")),
    ],
]


def marked_by_trl(name, chat, tools):
    """The text of trl's variant with brackets around its mask, or `None` if it raises."""
    try:
        (text,), (spans,) = render_jinja_template(
            [chat],
            tools=tools,
            chat_template=(FOLDER / f"{name}_training.jinja").read_text(encoding="utf-8"),
            return_assistant_tokens_mask=True,
            bos_token="<s>",
            eos_token="</s>",
        )
    except (TemplateError, TypeError):
        return None
    for start, stop in reversed(spans):
        text = f"{text[:start]}⟦{text[start:stop]}⟧{text[stop:]}"
    return text.replace("⟦⟧", "").replace("⟧⟦", "")


def marked_by_us(tokenizer, example):
    pairs = zip(example.loss_mask, example.token_ids, strict=True)
    return "".join(
        ("⟦{}⟧" if is_trained else "{}").format(tokenizer.decode([token for _, token in group]))
        for is_trained, group in itertools.groupby(pairs, lambda pair: pair[0])
    )


def compare(name, folder):
    """Check every chat, and count those for which both templates render the same text."""
    tokenizer, count = byte_tokenizer(TEMPLATES[name]), 0
    pre = preprocessor_for(tokenizer, folder)
    for chat in CHATS:
        tools = [WEATHER_TOOL] if any("tool_calls" in message for message in chat) else None
        prompt = {"messages": chat, "tools": tools}
        try:
            ids = pre.token_ids(prompt | {"add_generation_prompt": False})
        except InputError:
            continue
        example = pre.training_example(prompt)
        assert example.token_ids == ids
        ours, theirs = marked_by_us(tokenizer, example), marked_by_trl(name, chat, tools)
        assert not re.search("ASK|RESULT\\d|RULES", "".join(re.findall("(?s)⟦.*?⟧", ours)))
        assert not re.search("ANSWER\\d|CITY", re.sub("(?s)⟦.*?⟧", "", ours))
        if theirs is not None and re.sub("[⟦⟧]", "", theirs) == tokenizer.decode(ids):
            assert ours == theirs
            count += 1
    return count


@pytest.mark.parametrize("name", QUICK)
def test_the_mask_equals_trls(name, tmp_path):
    assert compare(name, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in MARKED if name not in QUICK])
def test_every_marked_template_agrees_where_the_text_is_the_same(name, tmp_path):
    compare(name, tmp_path)
