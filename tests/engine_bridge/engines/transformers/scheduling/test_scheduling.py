"""Batching, fairness, aborts and failures, seen through the calls that the model gets."""

import asyncio
import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from promptwire import EngineError
from support.architectures import Calls, build, generated, greedy, open_bridge, random_ids


def endless(**fields):
    return greedy(1500, ignore_eos=True, **fields)


@contextlib.asynccontextmanager
async def running(bridge, prompt, params):
    async with contextlib.aclosing(bridge.generate(prompt, params)) as stream:
        await anext(stream)
        yield stream


async def test_concurrent_requests_share_their_model_calls():
    model = build("llama")
    calls = Calls(model)
    async with open_bridge(model) as bridge:
        params = greedy(40, ignore_eos=True)
        await asyncio.gather(
            *(bridge.complete(random_ids(8 + i % 3, i), params) for i in range(16))
        )
    assert (16, 1) in calls.shapes
    assert any(rows > 1 and columns > 1 for rows, columns in calls.shapes)


@pytest.mark.parametrize(("model_type", "beams"), [("llama", 1), ("llama", 2), ("mamba", 1)])
async def test_a_short_request_does_not_wait_for_a_long_reply(model_type, beams):
    model = build(model_type)
    expected, calls = generated(model, random_ids(4), 3), Calls(model)
    async with open_bridge(model) as bridge:
        params = endless(extra_args={"num_beams": beams})
        long = asyncio.create_task(bridge.complete(random_ids(9), params))
        while not calls.shapes:
            await asyncio.sleep(0.001)
        assert (await bridge.complete(random_ids(4), greedy(3))).token_ids == expected
        assert not long.done()
        long.cancel()


async def test_a_short_request_does_not_wait_for_a_long_prompt():
    model = build("llama")
    calls = Calls(model)
    async with open_bridge(model) as bridge:
        await bridge.complete_batch([random_ids(2000), random_ids(5)], greedy(1))
    assert max(columns for _, columns in calls.shapes) == 512
    assert calls.shapes[-1] != (1, 5)


async def test_an_aborted_request_frees_its_slot():
    model = build("llama")
    calls = Calls(model)
    async with open_bridge(model, max_num_seqs=1) as bridge:
        async with running(bridge, random_ids(9), endless()):
            pass
        await bridge.complete(random_ids(4), greedy(2))
    assert len(calls.shapes) < 1500


async def test_the_limits_on_running_sequences_hold():
    model = build("llama")
    prompts = [random_ids(30, i) for i in range(5)]
    expected = [generated(model, ids, 4) for ids in prompts]
    for options in ({"max_num_seqs": 2}, {"max_running_tokens": 70}):
        calls = Calls(model)
        async with open_bridge(model, **options) as bridge:
            results = await bridge.complete_batch(prompts, greedy(4))
        assert [result.token_ids for result in results] == expected
        assert max(rows for rows, _ in calls.shapes) == 2


async def test_short_sequences_are_not_padded_to_a_very_long_one():
    model = build("llama")
    cells = []
    model.register_forward_pre_hook(
        lambda _, args, kwargs: cells.append(kwargs["attention_mask"].numel()), with_kwargs=True
    )
    async with open_bridge(model) as bridge:
        prompts = [random_ids(1900), *(random_ids(4, i) for i in range(20))]
        await bridge.complete_batch(prompts, greedy(12, ignore_eos=True))
    assert max(cells) < 4 * 1900


@pytest.mark.parametrize("fault", ["raises", "gives NaN"])
async def test_a_request_that_breaks_the_model_fails_alone(fault):
    model = build("llama")
    prompts = [[token for token in random_ids(7, i) if token != 99] for i in range(4)]
    expected = [generated(model, ids, 30, suppress_tokens=[99]) for ids in prompts]

    def break_on_99(module, args, output):
        if fault == "raises" and (args[0] == 99).any():
            raise RuntimeError("a broken kernel")
        return output.masked_fill(args[0][..., None] == 99, torch.nan)

    model.get_input_embeddings().register_forward_hook(break_on_99)
    good = greedy(30, extra_args={"suppress_tokens": [99]})
    async with open_bridge(model) as bridge:
        in_prompt, in_reply, *results = await asyncio.gather(
            bridge.complete([5, 99, 6, 7, 8, 9], greedy(5)),
            bridge.complete(random_ids(7, 9), greedy(5, logit_bias={99: 100})),
            *(bridge.complete(ids, good) for ids in prompts),
            return_exceptions=True,
        )
        assert (await bridge.complete(prompts[0], good)).token_ids == expected[0]
    assert [result.token_ids for result in results] == expected
    for error in (in_prompt, in_reply):
        assert isinstance(error, EngineError)
        assert ("a broken kernel" if fault == "raises" else "not numbers") in str(error)


async def test_a_batch_that_runs_out_of_memory_goes_on_in_smaller_ones():
    model = build("llama")
    prompts = [random_ids(7, i) for i in range(4)]
    expected = [generated(model, ids, 9) for ids in prompts]

    def run_out(module, args, kwargs):
        if kwargs["attention_mask"].numel() > 30:
            raise torch.OutOfMemoryError("out of memory")

    model.register_forward_pre_hook(run_out, with_kwargs=True)
    async with open_bridge(model) as bridge:
        results = await bridge.complete_batch(prompts, greedy(9))
    assert [result.token_ids for result in results] == expected


_STEM = random_ids(80)
_JOBS = st.tuples(
    st.integers(0, 80),  # ids shared with the others
    st.integers(1, 30),  # ids of its own
    st.integers(1, 6),  # tokens to make
    st.booleans(),  # whether the reader leaves after the first
)


@pytest.mark.parametrize("model_type", ["gemma3_text", "t5"])
@settings(max_examples=6)
@given(lanes=st.lists(st.lists(_JOBS, min_size=1, max_size=3), min_size=2, max_size=4))
async def test_any_mix_of_shared_prefixes_and_aborts_equals_generate(model_type, lanes):
    model, replies = build(model_type), []

    async def run(bridge, lane):
        for shared, own, count, leaves in lane:
            ids = _STEM[:shared] + random_ids(own)
            async with contextlib.aclosing(bridge.generate(ids, greedy(count))) as stream:
                deltas = [await anext(stream)] if leaves else [delta async for delta in stream]
            replies.append((ids, 1 if leaves else count, [t for d in deltas for t in d.token_ids]))

    async with open_bridge(model) as bridge:
        await asyncio.gather(*(run(bridge, lane) for lane in lanes))
    for ids, count, reply in replies:
        assert reply == generated(model, ids, count)
