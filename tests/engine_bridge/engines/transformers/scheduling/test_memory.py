"""The token budget, running out of memory, and the limits on what one request may allocate."""

import asyncio
import gc
import weakref

import pytest
import torch

from promptwire import EngineError, InputError
from promptwire.engine_bridge._engines.transformers.cache import kv
from promptwire.engine_bridge._engines.transformers.model import Network, free_bytes
from promptwire.engine_bridge._engines.transformers.scheduling import budget
from support.architectures import Calls, build, generated, greedy, open_bridge, random_ids

TOKEN_BYTES = 2 * 2 * 2 * 8 * 4  # key and value, layers, heads, width, float32


class Device:
    """A memory limit on the positions in all KV caches that are alive."""

    def __init__(self, model, positions):
        self.limit, self.peak, self.failures = positions, 0, 0
        self.caches = weakref.WeakKeyDictionary()
        model.register_forward_pre_hook(self._allocate, with_kwargs=True)

    def _allocate(self, module, args, kwargs):
        cache = kwargs.get("past_key_values", kwargs.get("cache"))
        rows, columns = kwargs["input_ids"].shape
        self.caches[cache] = rows * (cache.get_seq_length() + columns)
        if (used := sum(self.caches.values())) > self.limit:
            self.failures += 1
            raise torch.OutOfMemoryError("CUDA out of memory")
        self.peak = max(self.peak, used)


@pytest.fixture
def no_garbage_collection():
    gc.disable()
    yield
    gc.enable()


def test_the_size_of_a_token_is_that_of_its_kv_states(llama):
    network = Network(llama)
    cache = kv.BatchCache(network.new_cache())
    llama(torch.tensor([[5]]), **{network.cache_name: cache.cache})
    states = [tensor for pair in cache.states().values() for tensor in pair]
    assert network.kv_bytes_per_token == sum(tensor.nbytes for tensor in states) == TOKEN_BYTES
    assert free_bytes(network.device) > 2**20


@pytest.mark.parametrize("beams", [1, 2])
async def test_the_budget_comes_from_free_memory_and_counts_replies_and_beams(monkeypatch, beams):
    monkeypatch.setattr(budget, "free_bytes", lambda device: 2 * 100 * TOKEN_BYTES)
    model = build("llama")
    device = Device(model, 10**9)
    params = greedy(20, ignore_eos=True, extra_args={"num_beams": beams})
    async with open_bridge(model) as bridge:
        await bridge.complete_batch([random_ids(4, i) for i in range(8)], params)
    assert 50 < device.peak <= 100


async def test_replies_that_outgrow_the_budget_take_turns(monkeypatch):
    monkeypatch.setattr(budget, "_REPLY_RESERVE", 2)
    model, prompts = build("llama"), [random_ids(5, i) for i in range(4)]
    expected = [generated(model, ids, 30, seed=1, stop_ids=()) for ids in prompts]
    device, calls = Device(model, 10**9), Calls(model)
    params = greedy(30, ignore_eos=True).replace(temperature=1, seed=1)
    async with open_bridge(model, max_running_tokens=80) as bridge:
        results = await bridge.complete_batch(prompts, params)
    assert [result.token_ids for result in results] == expected
    assert max(rows for rows, _ in calls.shapes) > 2
    assert device.peak <= 100  # with padding


@pytest.mark.parametrize(("model_type", "beams"), [("llama", 1), ("llama", 2), ("lfm2", 1)])
async def test_only_a_request_that_does_not_fit_alone_fails(
    model_type, beams, no_garbage_collection
):
    model, prompts = build(model_type), [random_ids(10, i) for i in range(16)]
    expected = [generated(model, ids, 6, num_beams=beams) for ids in prompts]
    device = Device(model, 100)
    params = greedy(6, extra_args={"num_beams": beams})
    async with open_bridge(model) as bridge:
        requests = [*prompts[:8], random_ids(120), *prompts[8:]]
        results = await asyncio.gather(
            *(bridge.complete(ids, params) for ids in requests), return_exceptions=True
        )
        error = results.pop(8)
        await bridge.reset_cache()
        assert not device.caches, "the error or the engine still holds a KV cache"
    assert [result.token_ids for result in results] == expected
    assert isinstance(error, InputError)
    assert isinstance(error, EngineError)
    assert "even alone" in str(error)
    assert device.peak > 50


async def test_continuations_that_do_not_fit_together_are_scored_in_smaller_groups(bridge):
    model, choices = build("llama"), [random_ids(3, i) for i in range(8)]
    expected = await bridge.loglikelihood(random_ids(20), choices)
    device = Device(model, 50)
    async with open_bridge(model) as small:
        found = await small.loglikelihood(random_ids(20), choices)
    assert device.failures
    assert [f.logprob for f in found] == pytest.approx([e.logprob for e in expected], abs=1e-3)


@pytest.mark.parametrize(
    ("params", "limit"),
    [
        (greedy(2, extra_args={"num_beams": 256}), "max_beam_tokens"),
        (greedy(2, prompt_logprobs=0, extra_args={"num_beams": 4}), "max_logits_bytes"),
        (greedy(1000, logprobs=200, extra_args={"num_beams": 64}), "max_top_logprobs"),
    ],
)
async def test_a_request_over_a_limit_is_refused_before_the_model_runs(params, limit):
    model = build("llama")
    calls = Calls(model)
    async with open_bridge(model, max_logits_bytes=10**6) as bridge:
        with pytest.raises(InputError, match=limit):
            await bridge.complete(random_ids(300), params)
    assert not calls.shapes


async def test_beams_that_grow_past_the_limit_are_stopped():
    async with open_bridge(build("llama"), max_beam_tokens=40) as bridge:
        params = greedy(50, ignore_eos=True, extra_args={"num_beams": 4})
        with pytest.raises(InputError, match="4 beams would hold 44 tokens"):
            await bridge.complete(random_ids(5), params)
