"""The embedded engine gives the ids of `model.generate`, whatever the architecture."""

import asyncio

import pytest
import torch

from promptwire import SamplingParams
from support.architectures import (
    DECODERS,
    ENCODER_DECODERS,
    build,
    generated,
    greedy,
    logprobs_of,
    open_bridge,
    random_ids,
)

RECURRENT = ("mamba", "lfm2")
every = pytest.mark.parametrize("model_type", [*DECODERS, *ENCODER_DECODERS])
decoders = pytest.mark.parametrize("model_type", DECODERS)


@every
async def test_requests_that_come_and_go_each_get_the_reply_of_generate(model_type):
    model = build(model_type)
    shapes = [(9, 20), (1, 6), (12, 3), (9, 9), (30, 12), (5, 14), (14, 2), (3, 8)]
    jobs = [(random_ids(length, i), count, i % 2 * i) for i, (length, count) in enumerate(shapes)]

    def params(count, seed):
        return SamplingParams(max_tokens=count, seed=seed, temperature=1.5 * bool(seed))

    async with open_bridge(model) as bridge:

        async def in_turn(part):
            return [(await bridge.complete(ids, params(n, s))).token_ids for ids, n, s in part]

        lanes = await asyncio.gather(*map(in_turn, (jobs[:1], jobs[1:3], jobs[3:5], jobs[5:])))

    sampled = {"temperature": 1.5}
    assert [reply for lane in lanes for reply in lane] == [
        generated(model, ids, count, **(sampled | {"seed": seed} if seed else {}))
        for ids, count, seed in jobs
    ]


@every
async def test_beams_are_those_of_generate(model_type):
    model, ids = build(model_type), random_ids(9)
    async with open_bridge(model) as bridge:
        result = await bridge.complete(ids, greedy(8, extra_args={"num_beams": 3}))
    assert result.token_ids == generated(model, ids, 8, num_beams=3)


@decoders
async def test_a_session_equals_generate_on_its_context(model_type):
    model = build(model_type)
    async with open_bridge(model) as bridge:
        session, context = bridge.session(), []
        for turn in range(3):
            known = max(0, len(context) - 1)
            context += random_ids(11, turn)
            result = await session.complete(random_ids(11, turn), greedy(5))
            assert result.token_ids == generated(model, context, 5)
            assert result.cached_tokens == (0 if model_type in RECURRENT else known)
            context += result.token_ids


@decoders
async def test_embeddings_alone_or_between_ids_give_the_reply_of_the_ids(model_type):
    model, ids = build(model_type), random_ids(15)
    async with open_bridge(model) as bridge:
        rows = await bridge.embed(ids)
        alone = await bridge.complete({"prompt_embeds": rows}, greedy(6))
        session = bridge.session()
        await session.complete(ids[:4], greedy(0))
        await session.complete({"prompt_embeds": rows[4:10]}, greedy(0))
        mixed = await session.complete(ids[10:], greedy(6))
    assert alone.token_ids == mixed.token_ids == generated(model, ids, 6)


@decoders
async def test_logprobs_are_those_of_one_forward_pass(model_type):
    # Longer than one call reads, but for the state-space model, whose CPU path is slow.
    model, ids = build(model_type), random_ids(20 if model_type == "mamba" else 600)
    params = SamplingParams(max_tokens=4, temperature=2, seed=1, logprobs=3, prompt_logprobs=2)
    async with open_bridge(model) as bridge:
        result = await bridge.complete(ids, params)
    whole = ids + result.token_ids
    expected = logprobs_of(model, whole)
    chosen = [float(expected[i, token]) for i, token in enumerate(whole[1:])]
    assert result.prompt_logprobs[0] is None
    assert result.prompt_logprobs[1:] + result.logprobs == pytest.approx(chosen, abs=2e-3)
    assert list(result.top_logprobs[0]) == expected[len(ids) - 1].topk(3).indices.tolist()
    assert list(result.prompt_top_logprobs[5]) == expected[4].topk(2).indices.tolist()


@pytest.mark.parametrize("model_type", ENCODER_DECODERS)
async def test_decoder_prompts_of_different_lengths_run_together(model_type):
    model = build(model_type)
    start = model.config.decoder_start_token_id
    pairs = [(random_ids(4 + 3 * i), [start, *random_ids(i % 3, 1)]) for i in range(5)]
    async with open_bridge(model) as bridge:
        results = await bridge.complete_batch(
            [{"encoder_prompt": source, "decoder_prompt": target} for source, target in pairs],
            [greedy(10 - i, prompt_logprobs=0 if i == 2 else None) for i in range(5)],
        )
    assert [result.token_ids for result in results] == [
        generated(model, source, 10 - i, decoder_input_ids=torch.tensor([target]))
        for i, (source, target) in enumerate(pairs)
    ]
    source, target = pairs[2]
    logits = model(torch.tensor([source]), decoder_input_ids=torch.tensor([target])).logits
    expected = [logits[0, i].log_softmax(-1)[token].item() for i, token in enumerate(target[1:])]
    assert results[2].prompt_logprobs[1:] == pytest.approx(expected, abs=1e-3)


async def test_token_type_ids_reach_a_model_that_generates():
    model, ids, types = build("gpt2"), random_ids(6), [0, 0, 0, 1, 1, 1]
    async with open_bridge(model) as bridge:
        result = await bridge.complete(
            {"prompt_token_ids": ids, "token_type_ids": types}, greedy(8)
        )
    assert result.token_ids == generated(model, ids, 8, token_type_ids=torch.tensor([types]))
    assert result.token_ids != generated(model, ids, 8)


async def test_frequencies_that_depend_on_length_are_not_set_by_a_neighbour():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32}
    factors = {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "factor": 64.0}
    model = build("llama", rope_parameters=rope | factors)
    prompts = [random_ids(8), random_ids(40)]
    async with open_bridge(model) as bridge:
        results = await bridge.complete_batch(prompts, greedy(8))
    assert [r.token_ids for r in results] == [generated(model, ids, 8) for ids in prompts]


async def test_dynamic_rope_is_not_scaled_by_a_neighbour_or_an_earlier_request():
    def fresh():
        rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 8.0}
        return build("llama", rope_parameters=rope, max_position_embeddings=32)

    prompts, model = [random_ids(length) for length in (8, 28, 40, 150)], fresh()
    async with open_bridge(model) as bridge:
        results = await bridge.complete_batch(prompts, greedy(8))
        (scored,) = await bridge.loglikelihood(prompts[1], [prompts[0]])
    assert [r.token_ids for r in results] == [generated(fresh(), ids, 8) for ids in prompts]
    expected = logprobs_of(fresh(), prompts[1] + prompts[0][:-1])[range(27, 35), prompts[0]]
    assert scored.logprob == pytest.approx(float(expected.sum()), abs=1e-2)
    assert torch.equal(model.model.rotary_emb.inv_freq, fresh().model.rotary_emb.inv_freq)


@pytest.mark.parametrize(
    ("model_type", "features"), [("llama", {"embeds"}), ("t5", {"encoder_decoder"})]
)
async def test_only_the_features_that_fit_the_model_are_listed(model_type, features):
    by_model = {"embeds", "encoder_decoder", "image", "audio", "video", "score"}
    async with open_bridge(build(model_type)) as bridge:
        assert bridge.capabilities.features & by_model == features
