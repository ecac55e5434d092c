"""A reply as its template renders it parses back, and a stream equals the whole."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.chat_templates import trl_templates
from support.cpu_time import cpu_time
from support.reply_sweep import CASES, OWN_TEMPLATES, parts_of, streamed, sweep

pytestmark = pytest.mark.filterwarnings("ignore:the chat template")

# One template for each way to write a call.
FAMILIES = [
    *("qwen3", "qwen3_5_think", "glm4moe", "deepseekv3_v5", "deepseekv4_1_flash", "gemma4_v5"),
    *("gptoss", "inkling", "lfm2_2_5_v4", "llama3_1", "mistral_large_4", "muse_spark"),
    "olmo3_instruct",
]
AWKWARD = [
    "</parameter>",
    "</tool_call>",
    "<think>",
    '"}',
    "')",
    "\\",
    "\n",
    "  ",
    "null",
    "1",
    "é🙂",
]
TEXTS = st.lists(
    st.sampled_from(AWKWARD) | st.text("ab \"'<>{}[](),:=&\t", max_size=4), max_size=4
).map("".join)
NUMBERS = st.integers(-(10**20), 10**20) | st.floats(allow_nan=False, allow_infinity=False)
KEYS = st.sampled_from(["a", "b_c", "name", "arguments"])
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)
WRITE = {"path": TEXTS, "text": TEXTS, "mode": st.integers(), "append": st.booleans()}
PLOT = {
    "points": st.lists(VALUES, max_size=3),
    "style": st.dictionaries(KEYS, VALUES, max_size=2),
    "scale": NUMBERS,
}
CALLS = st.lists(
    st.tuples(st.just("write_file"), st.fixed_dictionaries({}, optional=WRITE))
    | st.tuples(st.just("plot"), st.fixed_dictionaries({}, optional=PLOT)),
    min_size=1,
    max_size=3,
)


def mostly_slow(names):
    return [*names[:2], *(pytest.param(name, marks=pytest.mark.slow) for name in names[2:])]


@pytest.mark.parametrize("special", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [*FAMILIES, *OWN_TEMPLATES])
def test_each_kind_of_reply_parses_back(model_of, name, special):
    outcomes = sweep(model_of(name, special))
    assert "call" in outcomes
    assert [case for case, is_right in outcomes.items() if not is_right] == []


@pytest.mark.slow
def test_every_template_of_trl_parses_back(model_of):
    outcomes = {name: sweep(model_of(name)) for name in trl_templates()}
    assert [name for name, cases in outcomes.items() if not all(cases.values())] == []
    # The manual's figures: the templates that write a call, or reasoning, in any of the cases.
    written = [" ".join(cases) for cases in outcomes.values()]
    assert [sum(kind in cases for cases in written) for kind in ("call", "reasoning")] == [76, 48]


@pytest.mark.parametrize("name", mostly_slow([*FAMILIES, "list", "escaped xml"]))
@settings(max_examples=20, deadline=None)
@given(calls=CALLS, reasoning=st.sampled_from(["", "So: a < b.\n\nYes."]))
def test_any_calls_parse_back(model_of, name, calls, reasoning):
    model = model_of(name)
    # Some templates write no reasoning, and some only one call.
    reasoning = reasoning if model.reply(**CASES["reasoning and call"]) else ""
    calls = calls if model.reply(**CASES["two calls"]) else calls[:1]
    ids = model.reply(reasoning=reasoning, calls=calls)
    parsed = model.parser().parse(ids)
    made = [tuple(call["function"].values()) for call in parts_of(parsed.message)[2]]
    assert json.dumps(made, sort_keys=True) == json.dumps(calls, sort_keys=True)
    assert (*parts_of(parsed.message)[:2], parsed.errors) == ("", reasoning, ())


@pytest.mark.parametrize("name", mostly_slow([*FAMILIES, *OWN_TEMPLATES]))
@settings(max_examples=20, deadline=None)
@given(data=st.data())
def test_a_damaged_reply_streams_as_it_parses_and_loses_no_text(model_of, name, data):
    model = model_of(name)
    cases = st.sampled_from(list(CASES.values()))
    first, second = (model.reply(**data.draw(cases)) or [] for _ in range(2))
    head = first[: data.draw(st.integers(0, len(first)))]
    ids = head + model.encode("¤") + second[data.draw(st.integers(0, len(second))) :]
    cuts = sorted(data.draw(st.lists(st.integers(0, len(ids)), max_size=30)))
    parser = model.parser()
    whole = parser.parse(ids)
    for starts in ([0, *cuts], range(len(ids))):
        groups = [ids[a:b] for a, b in zip(starts, [*starts[1:], len(ids)], strict=True)]
        assert streamed(parser, groups) == (parts_of(whole.message), whole.errors)
    assert "¤" in json.dumps(whole.message, ensure_ascii=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("qwen3", "", "word "),
        ("qwen3", "a", " "),
        ("qwen3", "<think>", "a < b "),
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"a": "', "}</tool_call>"),
        ("qwen3", "", '<tool_call>{"a": "'),
        ("glm4moe", "", "<tool_call>f<arg_key>a</arg_key><arg_value>"),
        ("olmo3_instruct", "<function_calls>", "f(a=["),
    ],
)
def test_streaming_takes_linear_time(model_of, name, start, repeated):
    model = model_of(name)
    parser, unit = model.parser(), model.encode(repeated)
    seconds = {2000: [], 16000: []}
    for length in [2000, 16000] * 2:
        groups = [[token] for token in model.encode(start) + unit * (length // len(unit))]
        with cpu_time(seconds[length]):
            streamed(parser, groups)
    assert min(seconds[16000]) < 24 * min(seconds[2000]) + 0.1
