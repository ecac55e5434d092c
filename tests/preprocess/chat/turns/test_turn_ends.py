"""Where a turn ends and what follows it, on small templates with the shapes of real ones."""

import pytest
import torch

from promptwire import InputError, SamplingParams
from support.chat_templates import WEATHER_TOOL, user

pytestmark = pytest.mark.filterwarnings("ignore:the chat template")

RESULT = {"role": "tool", "name": "get_weather", "tool_call_id": "a1b2c3d4e", "content": "Sunny"}
TOOLS = {"tools": [WEATHER_TOOL]}
CALL = '<call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</call>'
CALLS = (
    '{% for c in m.tool_calls or [] %}<call>{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}EXTRA}</call>{% endfor %}'
)


def template(turn, prompt="<|start|>assistant\n", before="", extra="", always=False):
    """A template that writes `turn` for each message `m`. CALLS in it stands for its calls."""
    turn = turn.replace("CALLS", CALLS.replace("EXTRA", extra))
    condition = "true" if always else "add_generation_prompt"
    loop = f"{{% for m in messages %}}{turn}{{% endfor %}}"
    return f"{before}{loop}{{% if {condition} %}}{{{{ {prompt!r} }}}}{{% endif %}}"


PLAIN = "<|start|>{{ m.role }}\n{{ m.content }}CALLS<|end|>"
SHARED_TAGS = template(
    "<|open|>{{ m.role }}<|sep|>{% if m.role == 'assistant' %}<|open|>think<|sep|>"
    "{{ m.reasoning_content }}<|close|>think<|sep|><|open|>say<|sep|>{{ m.content }}"
    "<|close|>say<|sep|>{% else %}{{ m.content }}{% endif %}<|close|>turn<|sep|><|done|>",
    "<|open|>assistant<|sep|><|open|>think<|sep|>",
)
TWO_CLOSERS = template("<|start|>{{ m.role }}\n<|text|>{{ m.content }}<|untext|><|end|>")
LATE_CLOSER = template(
    "<|start|>{{ m.role }}\n{{ m.content }}{% set is_last = loop.last %}CALLS"
    "{% if m.role == 'assistant' and not is_last %}<|end|>{% endif %}",
    extra='{% if not is_last %}, "id": "{{ c.id }}"{% endif %}',
)


@pytest.mark.parametrize(
    ("source", "reply"),
    [
        (
            SHARED_TAGS,
            "Hm<|close|>think<|sep|><|open|>say<|sep|>Hi<|close|>say<|sep|><|close|>turn<|sep|><|done|>",
        ),
        (TWO_CLOSERS, "<|text|>Hi<|untext|><|end|>"),
        (template(PLAIN, always=True), "Hi<|end|>"),
        (TWO_CLOSERS.replace("add_generation_prompt", "true"), "<|text|>Hi<|untext|><|end|>"),
        (LATE_CLOSER, "Hi<|end|>"),
    ],
    ids=["shared tags", "two closers", "header always", "both", "closed late"],
)
def test_only_the_end_of_a_turn_stops_a_reply(talk, source, reply):
    chat = talk(source)
    assert chat.stops_at([user("a")], reply) == reply
    appended = chat.send([user("b")], "c")
    assert appended.startswith(("<|start|>user", "<|open|>user"))


def test_a_reply_cut_after_a_tag_that_also_closes_turns_is_closed_whole(talk):
    chat = talk(SHARED_TAGS)
    chat.send([user("a")], "Hm<|close|>think<|sep|><|open|>say<|sep|>")
    assert chat.send([user("b")], "c").startswith("<|close|>say<|sep|><|close|>turn<|sep|><|done|>")


@pytest.mark.parametrize(
    ("source", "keys", "start"),
    [
        (template(PLAIN, always=True), {}, ""),
        (template(PLAIN + "{{ '\\n' }}", before="{% for t in tools %}{% endfor %}"), {}, "\n"),
        (
            template(PLAIN, before="{{ 'Today: ' + today }}", always=True),
            {"chat_template_kwargs": {"today": "Monday"}},
            "",
        ),
        (
            template(
                "{% set is_last = loop.last %}" + PLAIN,
                extra='{% if not is_last %}, "id": "{{ c.id }}"{% endif %}',
            ),
            {},
            "",
        ),
        (LATE_CLOSER, {}, ""),
        (
            template(
                "{% if m.role == 'assistant' and m.reasoning_content is undefined %}"
                "{{ raise_exception('no reasoning') }}{% endif %}" + PLAIN
            ),
            {},
            "",
        ),
    ],
    ids=[
        "header always",
        "needs tools",
        "needs a variable",
        "late id",
        "closed late",
        "needs reasoning",
    ],
)
@pytest.mark.parametrize("end", ["<|end|>", ""])
def test_a_result_follows_a_call_with_nothing_added_or_lost(talk, source, keys, start, end):
    chat = talk(source)
    chat.send([user("a")], CALL + end, **TOOLS, **keys)
    closer = "" if end else "<|end|>"
    assert chat.send([RESULT], "b<|end|>").startswith(f"{closer}{start}<|start|>tool\nSunny")
    assert chat.send([user("c")], "d").startswith(f"{start}<|start|>user\nc")


def test_a_call_that_its_result_follows_in_the_same_turn_stops_at_its_own_end(talk):
    chat = talk(
        "{% for m in messages %}{% if m.role == 'user' %}{% if not loop.first %}<|end|>{% endif %}"
        "<|user|>{{ m.content }}<|assistant|>{% elif m.role == 'tool' %}[{{ m.content }}]"
        "{% else %}{{ m.content }}" + CALLS.replace("EXTRA", "") + "{% endif %}{% endfor %}"
    )
    assert chat.stops_at([user("a")], CALL, **TOOLS) == CALL
    assert chat.send([RESULT], "b") == "[Sunny]"


@pytest.mark.parametrize("one_by_one", [False, True])
def test_results_in_another_order_get_the_numbers_of_their_calls(talk, one_by_one):
    chat = talk(
        template(
            "{% if m.role == 'tool' %}{% for c in ns.calls %}{% if c.id == m.tool_call_id %}"
            "#{{ loop.index }}{% endif %}{% endfor %}{% endif %}"
            "{% set ns.calls = ns.calls + (m.tool_calls or []) %}" + PLAIN,
            before="{% set ns = namespace(calls=[]) %}",
        )
    )
    time = RESULT | {"name": "get_time", "tool_call_id": "other", "content": "Noon"}
    chat.send([user("a")], CALL + CALL.replace("weather", "time") + "<|end|>", **TOOLS)
    appended = chat.send([time]) if one_by_one else ""
    appended += chat.send([RESULT] if one_by_one else [time, RESULT], "b")
    assert appended.startswith("#2<|start|>tool\nNoon<|end|>#1<|start|>tool\nSunny")


@pytest.mark.parametrize(
    "mark",
    [
        "{% if loop.previtem and '?' in loop.previtem.content %}(answer) {% endif %}",
        "{% if m.role == 'user' %}"
        "{{ messages[:-1] | map(attribute='content') | join | length }}{% endif %}",
    ],
)
def test_text_that_depends_on_a_reply_is_refused_and_not_guessed(talk, mark):
    chat = talk(template(mark + PLAIN))
    chat.send([user("a")], "Which one?<|end|>")
    before = chat.session.token_ids
    with pytest.raises(InputError, match="depends on what the model replied"):
        chat.send([user("b")], "c")
    assert chat.session.token_ids == before


@pytest.mark.parametrize("kind", ["inputs", "text", "embeddings", "system"])
def test_messages_after_a_chat_that_came_in_another_form_are_refused(talk, pre, kind):
    first, second = talk(pre), talk(pre)
    if kind == "system":
        first.send([{"role": "system", "content": "Be brief."}])
    else:
        first.send([user("Hi")], "Hello")
    chunk = {
        "text": pre.tokenizer.decode(first.session.token_ids),
        "embeddings": {"prompt_embeds": torch.ones(3, pre.model.hidden_size)},
    }.get(kind, first.session.inputs)
    second._script = [70]
    second.session.complete(chunk, SamplingParams(max_tokens=1))
    with pytest.raises(InputError, match="cannot tell how to go on with messages"):
        second.send([user("More")], "a")


QWEN_CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
COMPACT = QWEN_CALL.replace(": ", ":").replace(", ", ",")
THOUGHT = "<think>\nwhy\n</think>\n\n"


@pytest.mark.parametrize(
    ("name", "reply", "following", "status"),
    [
        ("qwen2_5", QWEN_CALL, RESULT, "matches"),
        ("qwen2_5", COMPACT, RESULT, "differs"),
        ("qwen3", f"{THOUGHT}Hello", user("b"), "rewrites_history"),
        ("qwen3", THOUGHT + COMPACT, RESULT, "differs"),
        ("qwen3", "<think>why</think>Hello", user("b"), "differs"),
    ],
)
def test_a_rewritten_history_is_told_from_a_different_text(talk, name, reply, following, status):
    chat = talk(name)
    chat.send([user("a")], f"{reply}<|im_end|>", **TOOLS)
    chat.send([following], f"{THOUGHT * (name == 'qwen3')}Yes<|im_end|>")
    assert chat.status() == status
    assert chat.session.matches_template == (status == "matches")


def test_a_generation_prompt_that_history_lacks_counts_as_a_rewrite(talk):
    chat = talk(template(PLAIN, prompt="<|start|>assistant\n(thinking)\n"))
    chat.send([user("a")], "b<|end|>")
    assert chat.status() == "rewrites_history"


def test_a_call_ends_as_an_answer_does_where_only_a_single_call_is_left_open(talk):
    closer = "{% if (m.tool_calls or []) | length != 1 %}<|end|>{% endif %}"
    chat = talk(template(PLAIN.replace("<|end|>", closer)))
    assert chat.stops_at([user("a")], f"{CALL}<|end|>", **TOOLS) == f"{CALL}<|end|>"
    assert chat.send([RESULT], "b").startswith("<|start|>tool\nSunny")


def test_with_tools_an_end_token_that_comes_before_every_call_does_not_stop(talk):
    chat = talk(template(PLAIN.replace("CALLS", "{{ '<|end|>' if m.tool_calls }}CALLS")))
    assert chat.stops_at([user("a")], f"<|end|>{CALL}</s>", **TOOLS) == f"<|end|>{CALL}</s>"
