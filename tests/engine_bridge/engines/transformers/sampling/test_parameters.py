"""Sampling parameters have vLLM's meaning. The expected values come from plain forward passes."""

import collections
import itertools
import math

import pytest
import torch

from promptwire import InputError, SamplingParams
from support.architectures import (
    EOS,
    VOCAB,
    build,
    byte_tokenizer,
    generated,
    greedy,
    logprobs_of,
    open_bridge,
    random_ids,
)

PROMPT = random_ids(40)


def penalised_reply(model, count, *, repetition=1.0, presence=0.0, frequency=0.0, **rules):
    """vLLM's formulas, one token at a time."""
    ids = list(PROMPT)
    for _ in range(count):
        with torch.no_grad():
            logits = model(torch.tensor([ids])).logits[0, -1].tolist()
        for token, bias in rules.get("bias", {}).items():
            logits[token] += bias
        seen = ids[max(0, len(ids) - rules.get("window", len(ids))) :]
        for token in set(seen if rules.get("prompt_counts", True) else ids[len(PROMPT) :]):
            logits[token] *= 1 / repetition if logits[token] > 0 else repetition
        for token, times in collections.Counter(ids[len(PROMPT) :]).items():
            logits[token] -= presence + frequency * times
        ids.append(logits.index(max(logits)))
    return ids[len(PROMPT) :]


@pytest.mark.parametrize(
    ("fields", "rules"),
    [
        ({"repetition_penalty": 1.7}, {"repetition": 1.7}),
        ({"presence_penalty": -1.8}, {"presence": -1.8}),
        ({"frequency_penalty": -1.5}, {"frequency": -1.5}),
        ({"logit_bias": {7: 5.0, 9: 4.5}}, {"bias": {7: 5.0, 9: 4.5}}),
        (
            {"logit_bias": {7: 9.0}, "repetition_penalty": 1.3, "frequency_penalty": 0.9},
            {"bias": {7: 9.0}, "repetition": 1.3, "frequency": 0.9},
        ),
        (
            {"repetition_penalty": 0.5, "extra_args": {"repeat_last_n": 5}},
            {"repetition": 0.5, "window": 5},
        ),
    ],
)
async def test_biases_and_penalties_follow_vllm(bridge, llama, fields, rules):
    result = await bridge.complete(PROMPT, greedy(16, ignore_eos=True, **fields))
    assert result.token_ids == penalised_reply(llama, 16, **rules)
    assert result.token_ids != penalised_reply(llama, 16)


async def test_an_empty_window_penalises_nothing(bridge, llama):
    params = greedy(12, repetition_penalty=0.2, extra_args={"repeat_last_n": 0})
    assert (await bridge.complete(PROMPT, params)).token_ids == generated(llama, PROMPT, 12)


async def test_embedding_rows_are_not_penalised(bridge, llama):
    prompt = {"prompt_embeds": await bridge.embed(PROMPT)}
    result = await bridge.complete(prompt, greedy(8, repetition_penalty=0.6, ignore_eos=True))
    assert result.token_ids == penalised_reply(llama, 8, repetition=0.6, prompt_counts=False)


async def test_min_tokens_holds_back_every_stop_id(bridge):
    params = greedy(9, min_tokens=4, stop_token_ids=[7], logit_bias={7: 100, EOS: 90})
    result = await bridge.complete(PROMPT, params)
    assert result.token_ids[4:] == [7]
    assert not {7, EOS} & set(result.token_ids[:4])


async def test_a_bad_word_counts_only_within_the_reply(bridge):
    a, b = byte_tokenizer().encode("ab")
    params = greedy(3, bad_words=["aa"], logit_bias={a: 100, b: 50})
    assert (await bridge.complete([b, a], params)).token_ids == [a, b, a]


async def test_min_p_cuts_before_top_k_and_top_p(bridge, llama):
    probabilities, tokens = (logprobs_of(llama, PROMPT)[-1] / 3).softmax(-1).sort(descending=True)
    kept = probabilities[probabilities >= 0.5 * probabilities[0]][:30].tolist()
    before = [0, *itertools.accumulate(p / sum(kept) for p in kept)]
    allowed = {int(tokens[i]) for i in range(len(kept)) if before[i] < 0.6}
    params = SamplingParams(
        n=150, seed=0, max_tokens=1, temperature=3, min_p=0.5, top_k=30, top_p=0.6
    )
    result = await bridge.complete(PROMPT, params)
    assert 1 < len(allowed) < len(kept)
    assert {output.token_ids[0] for output in result.outputs} == allowed


async def test_a_seed_gives_the_ids_of_generate_and_leaves_the_global_state_alone(bridge, llama):
    state = torch.get_rng_state()
    params = SamplingParams(n=3, seed=5, max_tokens=10, temperature=1.3, top_k=20, top_p=0.9)
    result = await bridge.complete(PROMPT, params)
    assert torch.equal(torch.get_rng_state(), state)
    assert [output.token_ids for output in result.outputs] == [
        generated(llama, PROMPT, 10, seed=seed, temperature=1.3, top_k=20, top_p=0.9)
        for seed in (5, 6, 7)
    ]


async def test_replies_without_a_seed_differ(bridge):
    result = await bridge.complete(PROMPT, SamplingParams(n=2, temperature=5, max_tokens=12))
    assert result.outputs[0].token_ids != result.outputs[1].token_ids


async def test_logprobs_are_raw(bridge, llama):
    params = SamplingParams(max_tokens=1, temperature=0.3, logit_bias={7: 100}, logprobs=0)
    result = await bridge.complete(PROMPT, params)
    assert result.logprobs == pytest.approx([float(logprobs_of(llama, PROMPT)[-1, 7])], abs=1e-4)


async def test_an_embedding_row_has_no_prompt_logprob(bridge, llama):
    session = bridge.session()
    await session.complete({"prompt_embeds": await bridge.embed(PROMPT[:3])}, greedy(0))
    result = await session.complete(PROMPT[3:5], greedy(1, prompt_logprobs=0))
    expected = logprobs_of(llama, PROMPT)
    assert result.prompt_logprobs[:3] == [None] * 3
    assert result.prompt_logprobs[3:] == pytest.approx(
        [float(expected[i - 1, PROMPT[i]]) for i in (3, 4)], abs=1e-4
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-300},
        {"temperature": 1e300, "top_k": 1},
        {"repetition_penalty": 1e-30},
        {"repetition_penalty": 1e-300, "top_p": 0.5, "min_p": 0.1},
        {"repetition_penalty": 1e300},
        {"top_p": 1e-300},
        {"top_k": 2**62},
        {"min_p": 1},
        {"logprobs": VOCAB},
        {"seed": 2**64 - 1},
    ],
)
async def test_extreme_values_still_give_a_reply(bridge, fields):
    params = SamplingParams(**{"max_tokens": 3, "ignore_eos": True, "logprobs": 0} | fields)
    result = await bridge.complete(PROMPT, params)
    assert len(result.token_ids) == 3
    assert all(map(math.isfinite, result.logprobs))


async def test_banning_every_token_is_an_error(bridge):
    with pytest.raises(InputError, match="leave no token"):
        await bridge.complete(PROMPT, greedy(2, extra_args={"suppress_tokens": range(VOCAB)}))


@pytest.mark.parametrize("model_type", ["llama", "mamba"])
async def test_the_generation_config_of_the_model_changes_nothing(model_type):
    model = build(model_type)
    plain, beams = generated(model, PROMPT, 6), generated(model, PROMPT, 6, num_beams=2)
    model.generation_config.update(
        do_sample=True,
        temperature=9.0,
        num_beams=4,
        repetition_penalty=3.0,
        suppress_tokens=[plain[0], beams[0]],
        use_cache=False,
        max_length=3,
    )
    async with open_bridge(model) as bridge:
        assert (await bridge.complete(PROMPT, greedy(6))).token_ids == plain
        result = await bridge.complete(PROMPT, greedy(6, extra_args={"num_beams": 2}))
    assert result.token_ids == beams
