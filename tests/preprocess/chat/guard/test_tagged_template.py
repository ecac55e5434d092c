"""The guard that renders a chat once, against the one that renders it masked too."""

import warnings
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from promptwire import InputError
from promptwire.preprocess._chat.render.jinja_template import JinjaTemplate
from promptwire.preprocess._chat.render.tagged_template import TaggedTemplate
from support.chat_templates import WEATHER_TOOL, assistant, markers_of, trl_templates, user

TEMPLATES = trl_templates()
CODE = [user("Is a[0] < b?"), assistant("No."), user(">>> a[0] > b")]


def outcome(model, prompt):
    with warnings.catch_warnings(action="ignore"):
        try:
            return model.token_ids(prompt)
        except InputError as error:
            return str(error)


def outcome_with_masks(model, prompt):
    with mock.patch.object(TaggedTemplate, "applies_to", return_value=False):
        return outcome(model, prompt)


@pytest.mark.slow
@pytest.mark.parametrize("name", list(TEMPLATES)[::4])
@settings(max_examples=settings().max_examples // 6)
@given(data=st.data(), has_tools=st.booleans())
def test_tags_change_no_id(model_with, name, data, has_tools):
    markers = st.sampled_from(markers_of(TEMPLATES[name]))
    halves = st.builds(lambda text, cut: f"{text[:cut]} {text[cut:]}", markers, st.integers(0, 6))
    texts = st.lists(halves | st.text("<>[]|/a \n", max_size=6), min_size=1, max_size=3)
    parts = texts.map(lambda some: [{"type": "text", "text": t} for t in " ".join(some).split(" ")])
    contents = texts.map("".join) | parts
    messages = [user(data.draw(contents)), assistant("Yes."), user(data.draw(contents))]
    prompt = {"messages": messages} | ({"tools": [WEATHER_TOOL]} if has_tools else {})
    assert outcome(model_with(name), prompt) == outcome_with_masks(model_with(name), prompt)


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "llama3_1", "gemma3", "deepseekv3"])
def test_a_chat_about_code_is_rendered_once(model_with, name):
    model, render = model_with(name), JinjaTemplate.render
    expected = model.tokenizer.apply_chat_template(
        CODE, add_generation_prompt=True, return_dict=False
    )
    model.token_ids({"messages": CODE})
    with mock.patch.object(JinjaTemplate, "render", autospec=True, side_effect=render) as spy:
        assert model.token_ids({"messages": CODE}) == expected
    assert spy.call_count == 1


@pytest.mark.parametrize(
    ("body", "content"),
    [
        ("{{ m.content | replace(' ', '') }}", "<|e nd|>"),
        ("{{ '<|e' + m.content }}", "nd|>"),
        ("{% set eos_token = m.content | replace(' ', '') %}{{ eos_token }}", "<|e nd|>"),
        ("{% if m.content.startswith('a>') %}<|end|>{% endif %}{{ m.content }}", "a> b"),
    ],
)
def test_content_adds_no_token_through_a_template_that_edits_it(model_with, body, content):
    model = model_with("{% for m in messages %}" + body + "{{ '<|end|>' }}{% endfor %}")
    ids = model.token_ids({"messages": [user(content)]})
    assert ids.count(model.tokenizer.convert_tokens_to_ids("<|end|>")) == 1


@pytest.mark.parametrize(
    "source",
    [
        "{% set x = '<|end|>' %}{{ x | length }}",
        "{% set x %}<|end|>{% endset %}{{ x | length }}",
        "{% macro f() %}<|end|>{% endmacro %}{{ f() | length }}",
        "{% filter reverse %}<|end|>{% endfilter %}",
        "{% for x in [[1]] recursive %}{{ '<|end|>' if x == 1 else loop(x) | length }}{% endfor %}",
        "{{ ('<|end|>' + 'a') | length }}{{ 1 if '<|end|>' | length == 7 }}",
        "{{ bos_token | length }}{{ bos_token + '<|end|>' ~ eos_token }}",
    ],
)
@pytest.mark.parametrize("variables", [{}, {"bos_token": "B"}])
@pytest.mark.filterwarnings("ignore:the chat template does not read")
def test_a_template_never_reads_a_tag(model_with, source, variables):
    model, messages = model_with(source + "{{ messages[0].content }}"), [user("a < b")]
    expected = model.tokenizer.apply_chat_template(messages, return_dict=False, **variables)
    assert model.token_ids({"messages": messages, "chat_template_kwargs": variables}) == expected
