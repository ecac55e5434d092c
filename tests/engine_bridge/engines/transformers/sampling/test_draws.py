"""Replies without a seed follow the model's distribution. Those with one equal `generate`."""

import asyncio
import math
from collections import Counter

import pytest
import torch

from promptwire import EngineError, SamplingParams
from promptwire.engine_bridge._engines.transformers.sampling.draws import _draw
from support.architectures import build, generated, greedy, logprobs_of, open_bridge, random_ids

PROMPT = random_ids(9)


def assert_frequencies(tokens, probabilities):
    """Each count is within six standard deviations, which is zero for an impossible id."""
    counts = Counter(tokens)
    assert set(counts) <= set(probabilities)
    for token, p in probabilities.items():
        assert abs(counts[token] - len(tokens) * p) <= 6 * math.sqrt(len(tokens) * p * (1 - p))


@pytest.mark.parametrize(
    "row", [[0, 0.5, 0, 0.001, 0.499, 0], [0.2, 0.3, 0.5], [1.0, 0, 0], [0, 0, 1.0], [1.0]]
)
def test_ids_are_drawn_as_often_as_their_probabilities_say(row):
    tokens = _draw(torch.tensor(row).repeat(200_000, 1), torch.Generator().manual_seed(0))
    assert_frequencies(tokens.tolist(), dict(enumerate(row)))


async def test_replies_without_a_seed_follow_the_model(bridge, llama):
    bias = {20: 0.0, 30: 1.0, 40: 2.0}
    params = SamplingParams(
        max_tokens=1, temperature=0.7, n=50, allowed_token_ids=list(bias), logit_bias=bias
    )
    state = torch.get_rng_state()
    results = await bridge.complete_batch([PROMPT] * 20, params)
    assert torch.equal(torch.get_rng_state(), state)
    scores = logprobs_of(llama, PROMPT)[-1, list(bias)] + torch.tensor(list(bias.values()))
    assert_frequencies(
        [output.token_ids[0] for result in results for output in result.outputs],
        dict(zip(bias, (scores / 0.7).softmax(-1).tolist(), strict=True)),
    )


async def test_rows_without_a_seed_change_no_other_row(bridge, llama):
    unseeded = greedy(8).replace(temperature=1.0)
    params = [unseeded, unseeded.replace(seed=3), greedy(8), unseeded]
    first, seeded, best, last = await bridge.complete_batch([PROMPT] * 4, params)
    assert seeded.token_ids == generated(llama, PROMPT, 8, seed=3)
    assert best.token_ids == generated(llama, PROMPT, 8)
    assert first.token_ids != last.token_ids


async def test_a_row_of_nans_without_a_seed_fails_alone():
    model = build("llama")
    model.get_input_embeddings().register_forward_hook(
        lambda _, args, output: output.masked_fill(args[0][..., None] == 99, torch.nan)
    )
    params = greedy(4, logprobs=0, allowed_token_ids=[20, 30]).replace(temperature=1.0)
    async with open_bridge(model) as bridge:
        requests = (bridge.complete(ids, params) for ids in ([10, 99], [10, 11]))
        bad, good = await asyncio.gather(*requests, return_exceptions=True)
    assert isinstance(bad, EngineError)
    assert len(good.token_ids) == 4
    assert set(good.token_ids) <= {20, 30}
