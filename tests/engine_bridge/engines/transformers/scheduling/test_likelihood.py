"""`loglikelihood`. The reference is one forward pass over the context and the continuation."""

import pytest
import torch

from promptwire import InputError
from support.architectures import (
    DECODERS,
    ENCODER_DECODERS,
    Calls,
    build,
    generated,
    logprobs_of,
    open_bridge,
    random_ids,
)

CONTEXT = random_ids(20)


def expected_logprob(model, context, ids):
    if model.config.is_encoder_decoder:
        logits = model(torch.tensor([context]), labels=torch.tensor([ids])).logits
        logprobs = logits[0].detach().log_softmax(-1)
    else:
        logprobs = logprobs_of(model, context + ids[:-1])[-len(ids) :]
    return pytest.approx(float(logprobs[range(len(ids)), ids].sum()), rel=1e-4, abs=1e-3)


@pytest.mark.parametrize("model_type", [*DECODERS, *ENCODER_DECODERS])
async def test_likelihoods_are_those_of_a_forward_pass(model_type):
    model = build(model_type)
    best = generated(model, CONTEXT, 4, stop_ids=())
    choices = [best, best[:1], [*best[:3], 3 + best[3] % 9], *map(random_ids, (1, 2, 40))]
    async with open_bridge(model) as bridge:
        found = await bridge.loglikelihood(CONTEXT, choices)
    assert [f.logprob for f in found] == [expected_logprob(model, CONTEXT, c) for c in choices]
    assert [f.is_greedy for f in found] == [True, True, False, False, False, False]


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
async def test_a_context_may_be_embeddings(model_type):
    model, choices = build(model_type), [random_ids(3), random_ids(40)]
    async with open_bridge(model) as bridge:
        found = await bridge.loglikelihood({"prompt_embeds": await bridge.embed(CONTEXT)}, choices)
    assert [f.logprob for f in found] == [expected_logprob(model, CONTEXT, c) for c in choices]


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
async def test_the_context_is_computed_once_even_without_a_prefix_cache(model_type):
    model = build(model_type)
    calls = Calls(model)
    async with open_bridge(model, prefix_cache_bytes=0) as bridge:
        await bridge.loglikelihood(random_ids(1000), [random_ids(5, i) for i in range(4)])
    assert calls.tokens == 1000 + 4 * 4


async def test_a_later_call_reuses_the_context():
    model = build("llama")
    expected, calls = expected_logprob(model, CONTEXT, [7, 8]), Calls(model)
    async with open_bridge(model) as bridge:
        await bridge.loglikelihood(CONTEXT, [[5]])
        assert (await bridge.loglikelihood(CONTEXT, [[7, 8]]))[0].logprob == expected
    assert calls.tokens == len(CONTEXT) + 2


@pytest.mark.parametrize("length", [1, 1000, 1024])
async def test_a_window_may_be_one_longer_than_the_context(length):
    model, ids = build("gpt2"), random_ids(1025)
    async with open_bridge(model) as bridge:
        (found,) = await bridge.loglikelihood(ids[:length], [ids[length:]])
    assert found.logprob == expected_logprob(model, ids[:length], ids[length:])


async def test_embeddings_that_overflow_are_an_input_error(bridge):
    with pytest.raises(InputError, match="prompt_embeds"):
        rows = torch.full((3, 32), 1e300, dtype=torch.float64)
        await bridge.loglikelihood({"prompt_embeds": rows}, [[5, 6]])
