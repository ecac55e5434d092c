"""What is reused between requests, what is kept apart, and how much is kept."""

import gc

import torch

from support.architectures import Calls, build, generated, greedy, open_bridge, random_ids

# Two layers, keys and values, two heads of eight float32 numbers.
BYTES_PER_TOKEN = 2 * 2 * 2 * 8 * 4


async def cached(bridge, prompt):
    return (await bridge.complete(prompt, greedy(1))).cached_tokens


async def test_a_turn_reads_only_what_is_new_and_so_does_a_fork():
    model = build("llama")
    calls = Calls(model)
    async with open_bridge(model) as bridge:
        session = bridge.session()
        await session.complete(random_ids(100), greedy(4))
        context, forks = list(session.token_ids), [session.fork(), session.fork()]
        await session.aclose()
        calls.shapes.clear()
        results = [await f.complete(random_ids(10, i), greedy(1)) for i, f in enumerate(forks)]
    assert calls.shapes == [(1, 11), (1, 10)]
    for i, result in enumerate(results):
        assert result.token_ids == generated(model, context + random_ids(10, i), 1)


async def test_the_n_replies_to_a_prompt_read_it_once():
    model = build("llama")
    expected, calls = generated(model, random_ids(300), 2), Calls(model)
    async with open_bridge(model) as bridge:
        result = await bridge.complete(random_ids(300), greedy(2, n=8))
    assert [output.token_ids for output in result.outputs] == [expected] * 8
    assert calls.tokens == 300 + 7 + 8


async def test_a_salt_keeps_prompts_apart(bridge):
    def salted(salt):
        return {"prompt_token_ids": random_ids(30), "cache_salt": salt}

    assert [await cached(bridge, salted(salt)) for salt in ("a", "b", None, "a")] == [0, 0, 0, 29]


async def test_embeddings_are_shared_only_up_to_the_first_value_that_differs(bridge, llama):
    rows = await bridge.embed(random_ids(20))
    other = rows.clone()
    other[12, 3] = torch.nextafter(other[12, 3], torch.tensor(9.0))
    found = [await cached(bridge, {"prompt_embeds": given}) for given in (rows, rows, other)]
    assert found == [0, 19, 12]


async def test_the_least_recently_used_prompt_goes_at_the_memory_bound(llama):
    first, second, third = ([3 + i, *random_ids(99, i)] for i in range(3))
    async with open_bridge(llama, prefix_cache_bytes=250 * BYTES_PER_TOKEN) as bridge:
        found = [await cached(bridge, ids) for ids in (first, second, first, third, first, second)]
    assert found == [0, 0, 99, 0, 99, 0]


async def test_a_context_past_the_bound_keeps_its_beginning(llama):
    ids = random_ids(100)
    async with open_bridge(llama, prefix_cache_bytes=50 * BYTES_PER_TOKEN) as bridge:
        await cached(bridge, ids)
        result = await bridge.complete(ids, greedy(5))
    assert 40 < result.cached_tokens <= 50
    assert result.token_ids == generated(llama, ids, 5)


async def test_a_bound_of_zero_switches_reuse_off(llama):
    async with open_bridge(llama, prefix_cache_bytes=0) as bridge:
        assert [await cached(bridge, random_ids(50)) for _ in range(2)] == [0, 0]


async def test_memory_levels_off_and_unrelated_requests_spare_an_open_session(llama):
    def tensors():
        gc.collect()
        return sum(type(value) is torch.Tensor for value in gc.get_objects())

    async def churn(bridge, seed):
        await bridge.complete_batch([random_ids(9, (seed, i)) for i in range(80)], greedy(2))
        for i in range(20):
            session = bridge.session()
            await session.complete(random_ids(8, (seed, i)), greedy(1))
            await session.aclose()

    async with open_bridge(llama) as bridge:
        session = bridge.session()
        await session.complete(random_ids(40), greedy(1))
        await churn(bridge, 0)
        before = tensors()
        await churn(bridge, 1)
        assert tensors() <= before + 20  # those of a step that is just ending
        assert (await session.complete([5], greedy(1))).cached_tokens == 40
