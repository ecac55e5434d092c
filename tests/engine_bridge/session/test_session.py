import asyncio
import gc
import math

import pytest
import torch

from promptwire import (
    Capabilities,
    ContextLengthError,
    EngineError,
    InputError,
    SamplingParams,
    StreamingInput,
    UnsupportedError,
)
from promptwire.testing import ScriptedReply
from support.models import SMOLLM, T5
from support.scripted import scripted, until

END = 2
STALL = ScriptedReply([70, 71], stall_after=1)


def record(session):
    return session.token_ids, session.sampled_mask, session.logprobs, session.turns


async def test_a_turn_sees_every_earlier_input_and_sampled_id(pre):
    replies = [ScriptedReply([70, 71], logprob=-2.0), [72, 73]]
    async with scripted(pre, replies) as (bridge, engine):
        session = bridge.session()
        first = await session.complete([50, 51])
        second = await session.complete([52], SamplingParams(max_tokens=1))
    assert engine.requests[1].inputs["prompt_token_ids"] == [50, 51, 70, 71, END, 52]
    assert second.prompt_token_ids == [50, 51, 70, 71, END, 52]
    assert session.token_ids == [50, 51, 70, 71, END, 52, 72]
    assert session.sampled_mask == [False, False, True, True, True, False, True]
    assert session.logprobs == [0, 0, -2, -2, -2, 0, -1]
    assert first.logprobs is None
    assert [(t.start, t.reply_start, t.end, t.text, t.finish_reason) for t in session.turns] == [
        (0, 2, 5, first.text, "stop"),
        (5, 6, 7, second.text, "length"),
    ]


async def test_sampled_ids_stay_although_their_text_would_tokenize_differently(
    pre, reference_tokenizer
):
    letters = [reference_tokenizer.encode(letter)[0] for letter in "the"]
    assert reference_tokenizer.encode("the") != letters
    async with scripted(pre, [letters]) as (bridge, _):
        session = bridge.session()
        assert (await session.complete([50])).text == "the"
    assert session.token_ids == [50, *letters, END]


async def test_a_stop_strings_ids_stay_in_the_context(pre, reference_tokenizer):
    async with scripted(pre, " one two three", engine={"chunk_size": 9}) as (bridge, _):
        session = bridge.session()
        assert (await session.complete("a", SamplingParams(stop="tw"))).text == " one "
    assert session.token_ids == reference_tokenizer.encode("a one two")


async def test_the_next_chunk_is_pulled_once_the_reader_has_the_last_delta(pre):
    events = []

    async def turns():
        for count in (1, 2):
            events.append("pull")
            yield StreamingInput("a", SamplingParams(max_tokens=count))
        events.append("pull")
        yield StreamingInput("b")

    async with scripted(pre, " x y z") as (bridge, engine):
        async for delta in bridge.generate(turns(), SamplingParams(stop=" y")):
            await asyncio.sleep(0.005)
            events.append((delta.turn, delta.text, delta.finish_reason))
        assert engine.released == [engine.requests[0].session_id]
    assert events == [
        *("pull", (0, " x", "length")),
        *("pull", (1, " x", None), (1, " y", "length")),
        *("pull", (2, " x", None), (2, "", "stop")),
    ]


async def test_each_turn_has_its_own_stops(pre, reference_tokenizer):
    [z] = reference_tokenizer.encode(" z")
    fields = [{"stop": " y"}, {"stop_token_ids": [z]}, {}]
    async with scripted(pre, " x y z") as (bridge, _):
        session = bridge.session()
        chunks = [StreamingInput("a", SamplingParams(**own)) for own in fields]
        async for _ in session.generate(chunks, SamplingParams(stop=" x")):
            pass
    ends = [(turn.text, turn.stop_reason) for turn in session.turns]
    assert ends == [(" x", " y"), (" x y", z), (" x y z", None)]


async def test_a_turn_is_in_the_session_when_its_last_delta_arrives(pre):
    async with scripted(pre, [[70], [71]]) as (bridge, _):
        session = bridge.session()
        async for delta in session.generate([50]):
            if delta.finish_reason:
                assert session.token_ids == [50, 70, END]
                await session.complete([51])
    assert session.token_ids == [50, 70, END, 51, 71, END]


async def test_text_ids_and_embeddings_mix_in_one_context(pre, reference_tokenizer):
    rows = torch.rand(2, 576)
    chunks = [StreamingInput(chunk) for chunk in ("Hi", {"prompt_embeds": rows}, [50])]
    async with scripted(pre, [[70], [71], [72]]) as (bridge, _):
        session = bridge.session()
        assert [d.turn async for d in session.generate(chunks)] == [0, 0, 1, 1, 2, 2]
    hi = reference_tokenizer.encode("Hi")
    assert session.token_ids == [*hi, 70, END, -1, -1, 71, END, 50, 72, END]
    assert torch.equal(session.inputs["prompt_embeds"][len(hi) + 2 :][:2], rows)


async def test_a_generators_own_exception_reaches_the_caller(pre):
    async def turns():
        yield StreamingInput("a")
        raise KeyError("mine")

    async with scripted(pre, " x") as (bridge, _):
        session = bridge.session()
        with pytest.raises(KeyError, match="mine"):
            async for _ in session.generate(turns()):
                pass
    assert len(session.turns) == 1


async def test_a_generator_that_yields_nothing_gives_no_output(pre):
    async with scripted(pre, " x") as (bridge, engine):
        assert [delta async for delta in bridge.generate(iter([]))] == []
        assert not engine.requests


async def test_a_chunk_that_is_no_streaming_input_is_named(pre):
    async with scripted(pre, " x") as (bridge, _):
        with pytest.raises(InputError, match="chunk 1 must be a StreamingInput, not str 'b'"):
            async for _ in bridge.generate(iter([StreamingInput("a"), "b"])):
                pass


async def one_turn(closed):
    try:
        yield StreamingInput([51])
    finally:
        closed.append(True)


@pytest.mark.parametrize("how", ["close", "cancel", "fail"])
async def test_a_turn_that_ends_early_is_aborted_closes_the_generator_and_leaves_no_trace(pre, how):
    closed = []
    second = ScriptedReply([70, 71], fail_after=1) if how == "fail" else STALL
    async with scripted(pre, [[70], second, [72]]) as (bridge, engine):
        session = bridge.session()
        await session.complete([50])
        before, chunks = record(session), one_turn(closed)
        stream = session.generate(chunks)
        await anext(stream)
        if how == "close":
            await stream.aclose()
        elif how == "cancel":
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(stream), 0.01)
        else:
            with pytest.raises(EngineError):
                await anext(stream)
        assert (closed, record(session), engine.active) == ([True], before, [])
        assert (await session.complete([52])).prompt_token_ids == [50, 70, END, 52]


async def test_an_engine_that_dies_in_a_turn_gives_an_error_and_closes_the_generator(pre):
    closed = []
    async with scripted(pre, [STALL]) as (bridge, engine):
        stream = bridge.generate(one_turn(closed))
        await anext(stream)
        engine.kill()
        with pytest.raises(EngineError, match="has died"):
            await asyncio.wait_for(anext(stream), 60)
        assert closed == [True]


async def test_a_new_turn_drops_one_whose_reader_has_walked_away(pre):
    async with scripted(pre, [[70, 71], [72]]) as (bridge, _):
        session = bridge.session()
        forgotten = session.generate([50])
        await anext(forgotten)
        await session.complete([51])
        with pytest.raises(InputError, match="dropped"):
            await anext(forgotten)
    assert session.token_ids == [51, 72, END]


async def test_two_turns_at_once_are_refused(pre):
    async with scripted(pre, [[70]]) as (bridge, _):
        session = bridge.session()
        calls = session.complete([50]), session.complete([51])
        _, second = await asyncio.gather(*calls, return_exceptions=True)
    assert "fork()" in str(second)
    assert session.token_ids == [50, 70, END]


async def test_a_total_past_the_context_fails_that_turn_alone():
    async with scripted(SMOLLM, lambda _: [70], max_model_len=12) as (bridge, _):
        session = bridge.session()
        await session.complete([50] * 6)
        before = record(session)
        with pytest.raises(ContextLengthError) as raised:
            await session.complete([51] * 6)
        assert (raised.value.length, raised.value.limit, record(session)) == (14, 12, before)
        result = await session.complete(range(51, 57), truncate="left")
    assert result.truncated_tokens == 4
    assert session.token_ids == [*before[0], 55, 56, 70, END]


async def test_max_tokens_zero_adds_a_chunk_and_prefills_it(pre):
    async with scripted(pre, " x") as (bridge, engine):
        session = bridge.session()
        [delta] = [d async for d in session.generate([50], SamplingParams(max_tokens=0))]
    assert (delta.text, delta.token_ids, delta.finish_reason) == ("", [], "length")
    assert (session.token_ids, len(engine.requests)) == ([50], 1)


async def test_the_first_turn_fixes_the_salt(pre):
    async with scripted(pre, " x") as (bridge, engine):
        session = bridge.session()
        await session.complete({"prompt": "a", "cache_salt": "mine"})
        await session.complete("b")
        with pytest.raises(InputError, match="salt"):
            await session.complete({"prompt": "c", "cache_salt": "other"})
        await bridge.session("mine").complete("d")
    assert [request.inputs["cache_salt"] for request in engine.requests] == ["mine"] * 3


async def test_forks_go_their_own_ways(pre):
    async with scripted(pre, lambda _: [70]) as (bridge, engine):
        root = bridge.session()
        await root.complete([50])
        with pytest.raises(InputError, match="fork"):
            await root.complete([51], SamplingParams(n=2))
        forks = root.fork(), root.fork()
        await asyncio.gather(forks[0].complete([51]), forks[1].complete([52]))
    assert [s.token_ids[3:] for s in (root, *forks)] == [[], [51, 70, END], [52, 70, END]]
    assert len({request.session_id for request in engine.requests}) == 3


async def test_editing_what_a_session_gave_out_does_not_change_it(pre):
    async with scripted(pre, lambda _: [70]) as (bridge, _):
        session = bridge.session()
        async for delta in session.generate([50], SamplingParams(logprobs=0)):
            delta.token_ids.clear(), delta.logprobs.clear()
        result = await session.complete([51])
    for given in (*record(session), session.inputs["prompt_token_ids"], result.prompt_token_ids):
        given.clear()
    assert session.token_ids == [50, 70, END, 51, 70, END]
    assert session.logprobs == [0, -1, -1, 0, -1, -1]


async def test_an_engine_without_logprobs_leaves_them_unknown(pre):
    plain = Capabilities(name="plain", parameters=frozenset())
    async with scripted(pre, [[70]], engine={"capabilities": plain}) as (bridge, _):
        with pytest.raises(UnsupportedError, match="cannot pin"):
            bridge.session(pin=True)
        with pytest.warns(UserWarning, match="NaN"):
            session = bridge.session()
        await session.complete([50])
    assert [math.isnan(value) for value in session.logprobs] == [False, True, True]


async def test_the_engine_hears_once_of_a_session_that_is_closed_or_dropped(pre):
    async with scripted(pre, " x") as (bridge, engine):
        async with bridge.session(pin=True) as session:
            await session.complete("a")
        session = bridge.session()
        await session.complete("a")
        del session
        gc.collect()
        await until(lambda: len(engine.released) > 1)
    assert engine.released == [request.session_id for request in engine.requests]
    assert [request.pin for request in engine.requests] == [True, False]


async def test_an_encoder_decoder_model_refuses_a_session():
    async with scripted(T5, " x") as (bridge, _):
        with pytest.raises(UnsupportedError, match="encoder-decoder"):
            bridge.session()
        with pytest.raises(UnsupportedError, match="encoder-decoder"):
            await anext(bridge.generate([StreamingInput("a")]))
