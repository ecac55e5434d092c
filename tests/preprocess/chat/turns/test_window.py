"""A long session renders only a part of its history, and still appends the template's text."""

import pytest

from promptwire.preprocess._chat.render.jinja_template import JinjaTemplate
from support.chat_templates import WEATHER_TOOL, assistant, user

pytestmark = pytest.mark.filterwarnings("ignore:the chat template")

CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


@pytest.mark.parametrize("is_tool_loop", [False, True])
def test_the_messages_rendered_for_a_turn_do_not_grow(talk, monkeypatch, is_tool_loop):
    chat, lengths, render = talk("qwen3"), [], JinjaTemplate.render
    monkeypatch.setattr(
        JinjaTemplate,
        "render",
        lambda self, messages, *rest: (
            lengths.append(len(messages)) or render(self, messages, *rest)
        ),
    )
    message = {"role": "tool", "content": "Sunny"} if is_tool_loop else user("More")
    for chunk in [user("Hi"), *[message] * 30]:
        chat.send([chunk], f"{CALL if is_tool_loop else 'Yes'}<|im_end|>", tools=[WEATHER_TOOL])
    assert max(lengths) < 24


@pytest.mark.parametrize(
    "mark",
    [
        "{{ loop.index }}",
        "{% if loop.index % 13 == 0 %}(rest){% endif %}",
        "{% if loop.index > 35 %}(long){% endif %}",
        "{% set most = 20 %}{% set ns.n = ns.n + 1 %}{% if ns.n > most %}(long){% endif %}",
        "{% if 'loud' in m.content %}{% set ns.on = true %}{% endif %}{{ '!' if ns.on }}",
        "{% if m.role == 'system' %}{% set ns.n = ns.n + 1 %}{{ ns.n }}{% endif %}",
    ],
    ids=["counter", "period", "threshold", "named threshold", "switch", "rare role"],
)
def test_a_template_that_looks_far_back_still_gets_what_it_needs(talk, mark):
    chat = talk(
        "{% set ns = namespace(on=false, n=0) %}{% for m in messages %}"
        "{% if m.role != 'assistant' %}" + mark + "{% endif %}{{ m.content }}</s>{% endfor %}"
    )
    messages = []
    for i in range(24):
        chunk = [{"role": "system", "content": "s"}] * (i in (4, 22)) + [
            user("loud" * (i == 3) + "q")
        ]
        chat.send(chunk, "a</s>")
        messages += [*chunk, assistant("a")]
    assert chat.session.token_ids == chat.reference(messages)
