"""A template cannot reach what Jinja's sandbox forbids."""

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from promptwire import InputError
from promptwire.preprocess._chat.render.jinja_template import JinjaTemplate, Options
from support.chat_templates import WEATHER_TOOL, user


@pytest.mark.parametrize(
    "expression",
    [
        "m.__class__.__mro__",
        "m.role.__class__.__name__",
        "m['__class__']['__name__']",
        "(m | attr('__class__')).__name__",
        "loop._iterator.x",
        "strftime_now.__call__.__self__",
        "raise_exception.__globals__.keys()",
        "m.pop('content')",
        "m.update(role='system')",
        "tools.clear()",
    ],
)
def test_a_template_cannot_read_internals_or_change_its_inputs(model_with, expression):
    model = model_with("{% for m in messages %}{{ " + expression + " }}{% endfor %}{{ tools }}")
    with pytest.raises(InputError, match="raised SecurityError"):
        model.token_ids({"messages": [user("a")], "tools": [WEATHER_TOOL]})


def test_every_attribute_lookup_goes_through_the_sandbox(monkeypatch):
    seen, original = [], ImmutableSandboxedEnvironment.getattr
    monkeypatch.setattr(
        ImmutableSandboxedEnvironment,
        "getattr",
        lambda self, value, name: seen.append(name) or original(self, value, name),
    )
    template = JinjaTemplate("{% for m in messages %}{{ loop.index }}{{ m.role }}{% endfor %}", {})
    assert template.render([user("a")], Options()) == "1user"
    assert seen == ["index", "role"]


@pytest.mark.parametrize(
    "template",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r if 0 %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n else '' }}{% endmacro %}{{ f(60) }}",
        "{% for i in range(99999) %}{{ 'x' * 99999 }}{% endfor %}",
        "{% set n = namespace(s='x') %}{% for i in range(99) %}{% set n.s=n.s~n.s %}{% endfor %}",
        "{{ 'x' * 10 ** 12 }}",
        "{{ 9 ** (9 ** 12) }}",
    ],
)
def test_a_template_cannot_loop_or_print_without_end(template):
    with pytest.raises(InputError, match="the chat template (takes|makes|computes)"):
        JinjaTemplate(template, {}).render([user("a")], Options())


def test_the_limits_on_a_template_grow_with_the_chat():
    pairs = "{% for a in messages %}{% for b in messages %}{% endfor %}{{ a.content }}{% endfor %}"
    text = JinjaTemplate(pairs, {}).render([user("a" * 5000)] * 1100, Options())
    assert len(text) == 5_500_000
