"""Each fast path against the plain one."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from promptwire import InputError
from promptwire.inputs._checks.prompts import checked_prompt
from promptwire.preprocess import pipeline_of
from promptwire.preprocess._chat.render.jinja_template import JinjaTemplate
from promptwire.preprocess._tokenize.tokenizer import TextTokenizer
from support.chat_templates import assistant, user

TEXTS = st.text(max_size=30) | st.text("ab 1\n<|>", max_size=200) | st.just("word " * 60)


@given(
    texts=st.lists(TEXTS | st.just("<|im_end|> x"), min_size=1, max_size=6),
    steps=st.lists(st.tuples(st.integers(1, 6), st.sampled_from(["", " ", "x"])), max_size=8),
)
def test_a_chat_that_grows_shrinks_or_is_edited_keeps_the_references_ids(pre, texts, steps):
    for count, edit in steps:
        messages = [assistant(t) if i % 2 else user(t) for i, t in enumerate(texts[:count])]
        messages[-1]["content"] += edit
        ids = pre.token_ids({"messages": messages, "trust_content": True})
        assert ids == pre.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )
        ids[:] = [0] * len(ids)


def test_a_grown_chat_has_only_its_new_text_tokenized_and_only_under_the_same_salt(
    pre, monkeypatch
):
    messages = [user("ancient " * 50)]
    pre.preprocess({"messages": messages, "cache_salt": "one"})
    seen, encode = [], TextTokenizer.encode
    monkeypatch.setattr(
        TextTokenizer,
        "encode",
        lambda self, text, **k: seen.append(text) or encode(self, text, **k),
    )
    messages += [assistant("Yes"), user("recent")]
    pre.preprocess({"messages": messages, "cache_salt": "one"})
    assert "recent" in "".join(seen) and "ancient" not in "".join(seen)
    pre.preprocess({"messages": messages, "cache_salt": "two"})
    assert "ancient" in "".join(seen)


@pytest.mark.parametrize("name", ["smollm2", "qwen2", "phi3", "phi4_mini"])
@given(
    turns=st.lists(st.tuples(st.sampled_from(["user", "system"]), TEXTS, st.booleans()), max_size=6)
)
@example(turns=[("user", f"turn {i}", i % 5 != 4) for i in range(40)])
def test_leaving_out_the_middle_of_a_chat_changes_no_appended_id(model_with, name, turns):
    chat = pipeline_of(model_with(name)).chat
    template = chat._templates.get(has_tools=False).jinja

    def run():
        state, chunks = None, []
        for role, text, generate in turns:
            prompt = {"messages": [{"role": role, "content": text}]}
            ids, state = chat.extend(state, prompt, generate=generate, first=True)
            state = state.with_reply_ids([70, 71] if generate else [])
            chunks.append(ids)
        return chunks

    assert template.has_independent_messages
    quick = run()
    template.has_independent_messages = False
    try:
        assert quick == run()
    finally:
        del template.has_independent_messages


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{{ loop.index }}{% endfor %}",
        "{% for m in messages %}{{ loop.previtem }}{% endfor %}",
        "{% for m in messages %}{{ messages | length }}{% endfor %}",
        "{% for m in messages %}{{ messages[1] }}{% endfor %}",
        "{% for m in messages if m.content %}{{ loop.first }}{% endfor %}",
        "{% for m in messages %}{% if m.name %}{% break %}{% endif %}{% endfor %}",
        "{% set c = cycler(1, 2) %}{% for m in messages %}{{ c.next() }}{% endfor %}",
        "{% set n = namespace(a=0) %}{% for m in messages %}{% set n.a = m %}{% endfor %}",
        "{% for m in messages %}{% endfor %}{% for m in messages %}{% endfor %}",
        "{% set messages = [1] %}{% for m in messages %}{% endfor %}",
    ],
)
def test_a_template_that_can_look_back_is_rendered_whole(source):
    assert not JinjaTemplate(source, {}).has_independent_messages


@given(
    st.lists(
        st.dictionaries(
            st.sampled_from(["role", "content", "name"]),
            st.sampled_from(["user", "assistant", "usr", "é", "\ud800", None, 1, []]),
            min_size=2,
        )
        | st.builds(user, st.text()),
        min_size=1,
        max_size=3,
    )
)
def test_plain_messages_are_checked_as_any_others(messages):
    class Other(dict):
        """Any type but dict itself takes the slow path."""

    def outcome(messages):
        try:
            return checked_prompt({"messages": messages})
        except InputError as error:
            return str(error)

    assert outcome(messages) == outcome([Other(message) for message in messages])
