"""Where a reply ends, what it may ask for, and what its text costs."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptwire import InputError, SamplingParams, UnsupportedError
from promptwire.engine_bridge import Capabilities
from promptwire.engine_bridge._request.stop_strings import StopStrings, _Matcher
from promptwire.preprocess import pipeline_of
from promptwire.preprocess._tokenize import Detokenizer
from support.models import SMOLLM
from support.scripted import scripted

START, END = 1, 2


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop": "<|im_start|>"}, " one"),
        ({"stop": "one<|im_start|> two"}, " "),
        ({"stop": "<|im_start|>", "include_stop_str_in_output": True}, " one<|im_start|>"),
        ({"stop": "<|im_start|>", "skip_special_tokens": False}, " one"),
    ],
)
async def test_a_stop_string_may_spell_a_special_token(pre, fields, text):
    async with scripted(pre, " one<|im_start|> two three") as (bridge, _):
        result = await bridge.complete("a", SamplingParams(**fields))
    assert (result.text, result.stop_reason) == (text, fields["stop"])


async def test_a_special_token_that_completes_no_stop_string_stays_out_of_the_text(pre):
    async with scripted(pre, " one<|im_start|> two") as (bridge, _):
        result = await bridge.complete("a", SamplingParams(stop=["<|im_start|>user", "|"]))
    assert (result.text, result.stop_reason) == (" one two", None)


@given(
    ids=st.lists(st.integers(0, 300) | st.integers(0, 49151), max_size=40),
    params=st.builds(
        SamplingParams,
        max_tokens=st.integers(1, 45),
        logprobs=st.none() | st.integers(0, 2),
        stop_token_ids=st.lists(st.integers(0, 300), max_size=20),
        include_stop_str_in_output=st.booleans(),
        skip_special_tokens=st.booleans(),
    ),
    chunk_size=st.integers(1, 9),
)
def test_a_whole_reply_equals_its_stream(pre, ids, params, chunk_size):
    async def both():
        async with scripted(pre, lambda _: ids, engine={"chunk_size": chunk_size}) as (
            bridge,
            fake,
        ):
            result = await bridge.complete("Hi", params)
            deltas = [delta async for delta in bridge.generate("Hi", params)]
        assert [request.streaming for request in fake.requests] == [False, True]
        return result, deltas

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        result, deltas = runner.run(both())
    assert result.text == "".join(delta.text for delta in deltas)
    assert result.token_ids == [token for delta in deltas for token in delta.token_ids]
    assert (result.logprobs or []) == [value for d in deltas for value in d.logprobs or ()]
    assert result.finish_reason == deltas[-1].finish_reason
    assert result.stop_reason == deltas[-1].stop_reason


@pytest.mark.parametrize("unit", ["\ufffd", "<|im_start|>", "🦜", " ", None])
def test_ten_times_the_reply_decodes_ten_times_the_ids(pre, reference_tokenizer, monkeypatch, unit):
    tokenizer, decoded = pipeline_of(pre).tokenizer, []
    # `None` stands for a byte that starts a character which never ends.
    ids = reference_tokenizer.encode(unit) if unit else reference_tokenizer.encode("🦜")[:1]
    decode = tokenizer.decode
    monkeypatch.setattr(
        tokenizer, "decode", lambda ids, **options: decoded.extend(ids) or decode(ids, **options)
    )

    def work(count):
        decoded.clear()
        reader = Detokenizer(tokenizer, [50], skip_special_tokens=True)
        text = "".join(map(reader.add, ids * count)) + reader.flush()
        assert text == reference_tokenizer.decode(ids * count, skip_special_tokens=True)
        return len(decoded)

    assert work(2000) < 11 * work(200)


def test_stop_strings_that_nearly_match_take_a_few_steps_for_each_character(monkeypatch):
    steps, advance = [], _Matcher._advance
    monkeypatch.setattr(_Matcher, "_advance", lambda *call: steps.append(1) or advance(*call))
    stops = StopStrings(["a" * 7999 + "b", "a" * 4000 + "b" + "a" * 3999], keep_stop=False)
    shown = [stops.add("a", may_stop=True)[0] for _ in range(9000)]
    assert ("".join(shown), stops.add("b", may_stop=True)) == ("a" * 1001, ("", "a" * 7999 + "b"))
    assert len(steps) < 4 * 9001


@pytest.mark.parametrize(
    "fields", [{"prompt_logprobs": 49152}, {"logprobs": 49152}, {"logprobs": 100, "n": 1000}]
)
async def test_top_logprobs_are_counted_before_the_request_is_sent(pre, fields):
    async with scripted(pre, " x") as (bridge, engine):
        with pytest.raises(InputError, match="limits.max_top_logprobs is 2,097,152"):
            await bridge.complete([5] * 200, SamplingParams(**fields))
        await bridge.check([5] * 200, SamplingParams(logprobs=20, n=1000))
    assert not engine.requests


@pytest.mark.parametrize(
    ("fields", "kept"), [({"max_tokens": 0, "prompt_logprobs": 0}, 15), ({"min_tokens": 12}, 4)]
)
async def test_truncation_leaves_the_room_that_the_request_needs(fields, kept):
    async with scripted(SMOLLM, " x", max_model_len=16) as (bridge, _):
        result = await bridge.complete(range(50, 90), SamplingParams(**fields), truncate="left")
    assert result.prompt_token_ids == list(range(90 - kept, 90))


async def test_allowed_token_ids_are_checked_and_need_an_engine_that_declares_them(pre):
    async with scripted(pre, " x") as (bridge, engine):
        with pytest.raises(InputError, match=r"allowed_token_ids\[1\] is 49152"):
            await bridge.complete("a", SamplingParams(allowed_token_ids=[1, 49152]))
        with pytest.raises(InputError, match="can ban every id"):
            await bridge.complete("a", SamplingParams(allowed_token_ids=[END], min_tokens=1))
        await bridge.complete("a", SamplingParams(allowed_token_ids=[7]))
    assert engine.requests[0].params.allowed_token_ids == (7,)
    async with scripted(pre, "", engine={"capabilities": Capabilities(name="old")}) as (bridge, _):
        with pytest.raises(UnsupportedError, match="cannot apply allowed_token_ids"):
            await bridge.complete("a", SamplingParams(allowed_token_ids=[7]))


async def test_an_engines_logprobs_mode_must_match_the_bridges(pre):
    raw, processed = Capabilities(name="x"), Capabilities(name="x", logprobs_mode="processed")
    with pytest.raises(UnsupportedError, match="cannot give processed logprobs"):
        async with scripted(pre, "", engine={"capabilities": raw}, logprobs_mode="processed"):
            pass
    async with scripted(pre, " x", engine={"capabilities": processed}) as (bridge, _):
        assert (await bridge.complete("a")).text == " x"
        with pytest.raises(UnsupportedError, match='logprobs_mode="processed"'):
            await bridge.complete("a", SamplingParams(logprobs=0))
    async with scripted(pre, " x", logprobs_mode="processed") as (bridge, _):
        assert bridge.capabilities.logprobs_mode == "processed"
