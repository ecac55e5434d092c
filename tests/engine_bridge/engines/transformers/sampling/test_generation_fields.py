"""transformers' own generation fields, passed in `extra_args`, give the ids of `generate`."""

import pytest
import torch
from transformers import WatermarkingConfig

from promptwire import InputError, SamplingParams, UnsupportedError
from promptwire.engine_bridge._engines.transformers.capabilities import EXTRA_ARGS
from support.architectures import (
    EOS,
    VOCAB,
    Calls,
    build,
    generated,
    generated_all,
    greedy,
    logprobs_of,
    open_bridge,
    random_ids,
)

PROMPT = random_ids(60)
# With this many stop ids a random model's beams end at different lengths.
STOPS = (EOS, *range(10, 30))


def greedy_cases(reply):
    return [
        {"no_repeat_ngram_size": 1},
        {"encoder_no_repeat_ngram_size": 1},
        {"encoder_repetition_penalty": 1.8},
        {"bad_words_ids": [[reply[2], reply[3]], [EOS]]},
        {"suppress_tokens": reply[1:3]},
        {"begin_suppress_tokens": reply[:1]},
        {"forced_eos_token_id": 5},
        {"exponential_decay_length_penalty": (2, 3.0)},
    ]


@pytest.mark.parametrize("model_type", ["llama", "t5"])
@pytest.mark.parametrize("beams", [1, 2])
async def test_fields_that_change_the_scores(model_type, beams):
    model = build(model_type)
    plain = generated(model, PROMPT, 14, num_beams=beams)
    cases = [fields | {"num_beams": beams} for fields in greedy_cases(plain)]
    async with open_bridge(model) as bridge:
        results = await bridge.complete_batch(
            [PROMPT] * len(cases), [greedy(14, extra_args=fields) for fields in cases]
        )
    for fields, result in zip(cases, results, strict=True):
        assert result.token_ids == generated(model, PROMPT, 14, **fields), fields
        assert result.token_ids != plain or (model_type, beams) != ("llama", 1), fields


@pytest.mark.parametrize(
    "fields", [{"typical_p": 0.3}, {"epsilon_cutoff": 0.03}, {"eta_cutoff": 0.9}]
)
async def test_fields_that_cut_the_distribution(bridge, llama, fields):
    params = SamplingParams(max_tokens=12, seed=3, temperature=1.5, extra_args=fields)
    reply = (await bridge.complete(PROMPT, params)).token_ids
    assert reply == generated(llama, PROMPT, 12, seed=3, temperature=1.5, **fields)
    assert reply != generated(llama, PROMPT, 12, seed=3, temperature=1.5)


@pytest.mark.parametrize("settings", [True, {"bias": 6.0, "hashing_key": 7, "context_width": 2}])
async def test_a_watermark_is_that_of_transformers(bridge, llama, settings):
    params = SamplingParams(max_tokens=12, seed=3, extra_args={"watermark": settings})
    reply = (await bridge.complete(PROMPT, params)).token_ids
    config = WatermarkingConfig(**{} if settings is True else settings)
    assert reply == generated(llama, PROMPT, 12, seed=3, watermarking_config=config)
    assert reply != generated(llama, PROMPT, 12, seed=3)


async def test_min_length_counts_the_prompt(bridge, llama):
    params = greedy(9, logit_bias={EOS: 100}, extra_args={"min_length": len(PROMPT) + 3})
    reply = (await bridge.complete(PROMPT, params)).token_ids
    assert reply == [*generated(llama, PROMPT, 3), EOS]


@pytest.mark.parametrize(
    "fields",
    [
        {"forced_bos_token_id": 9},
        {"forced_bos_token_id": 9, "begin_suppress_tokens": list(range(3, 250))},
        {"decoder_start_token_id": 11},
    ],
)
async def test_fields_that_start_a_decoder(fields):
    model = build("bart")
    async with open_bridge(model) as bridge:
        reply = (await bridge.complete(PROMPT, greedy(6, extra_args=fields))).token_ids
    assert reply == generated(model, PROMPT, 6, **fields) != generated(model, PROMPT, 6)


async def test_invalid_values_can_be_removed():
    model = build("llama")
    model.lm_head.weight.data[5] = torch.nan
    fields = {"remove_invalid_values": True}
    async with open_bridge(model) as bridge:
        reply = (await bridge.complete(PROMPT, greedy(6, extra_args=fields))).token_ids
    assert reply == generated(model, PROMPT, 6, **fields)


@pytest.mark.parametrize("beams", [1, 2])
async def test_max_time_ends_a_reply(bridge, beams):
    params = greedy(500, extra_args={"max_time": 0, "num_beams": beams})
    result = await bridge.complete(PROMPT, params)
    assert (len(result.token_ids), result.finish_reason) == (1, "length")


async def test_without_use_cache_each_step_reads_everything():
    model = build("llama")
    expected, calls = generated(model, PROMPT, 3), Calls(model)
    async with open_bridge(model) as bridge:
        result = await bridge.complete(PROMPT, greedy(3, extra_args={"use_cache": False}))
    assert result.token_ids == expected
    assert calls.shapes == [(1, 60), (1, 61), (1, 62)]


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
@pytest.mark.parametrize("length_penalty", [-1.0, 0.0, 1.0, 2.5])
async def test_n_takes_the_best_beams_in_order(bridge, llama, early_stopping, length_penalty):
    fields = {"num_beams": 4, "early_stopping": early_stopping, "length_penalty": length_penalty}
    result = await bridge.complete(PROMPT, greedy(14, n=3, stop_token_ids=STOPS, extra_args=fields))
    expected = generated_all(llama, PROMPT, 14, stop_ids=STOPS, num_return_sequences=3, **fields)
    assert [output.token_ids for output in result.outputs] == expected
    assert [output.finish_reason for output in result.outputs] == [
        "stop" if reply[-1] in STOPS else "length" for reply in expected
    ]


@pytest.mark.parametrize("renormalize", [False, True])
async def test_sampled_beams_are_those_of_generate(bridge, llama, renormalize):
    fields = {"num_beams": 3, "renormalize_logits": renormalize}
    sampling = {"seed": 4, "temperature": 1.4, "top_k": 30, "repetition_penalty": 1.5}
    params = SamplingParams(n=2, max_tokens=8, extra_args=fields, **sampling)
    result = await bridge.complete(PROMPT, params)
    assert [output.token_ids for output in result.outputs] == generated_all(
        llama, PROMPT, 8, num_return_sequences=2, **sampling, **fields
    )


async def test_the_replies_of_one_search_share_it_and_have_raw_logprobs():
    model = build("llama")
    calls = Calls(model)
    params = greedy(20, n=3, logprobs=2, ignore_eos=True, extra_args={"num_beams": 3})
    async with open_bridge(model) as bridge:
        result = await bridge.complete(PROMPT, params)
    assert len(calls.shapes) == 20
    for output in result.outputs:
        rows = logprobs_of(model, PROMPT + output.token_ids)[len(PROMPT) - 1 : -1]
        expected = [float(row[token]) for row, token in zip(rows, output.token_ids, strict=True)]
        assert output.logprobs == pytest.approx(expected, abs=1e-3)
        assert [list(top) for top in output.top_logprobs] == rows.topk(2).indices.tolist()


@pytest.mark.parametrize(
    "name",
    [
        "num_beam_groups",
        "diversity_penalty",
        "penalty_alpha",
        "constraints",
        "force_words_ids",
        "forced_decoder_ids",
    ],
)
async def test_a_field_that_transformers_dropped_is_refused_with_that_reason(bridge, name):
    with pytest.raises(UnsupportedError, match=f"{name}.*transformers 5 dropped"):
        await bridge.complete(PROMPT, greedy(2, extra_args={name: 2}))


@pytest.mark.parametrize("name", sorted(EXTRA_ARGS))
async def test_a_value_of_the_wrong_type_is_named(bridge, name):
    with pytest.raises(InputError, match=f"extra_args.{name}"):
        await bridge.complete(PROMPT, greedy(2, extra_args={name: "many"}))


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"extra_args": {"suppress_tokens": [3, VOCAB]}}, InputError, r"suppress_tokens\[1\]"),
        ({"extra_args": {"bad_words_ids": [[]]}}, InputError, r"bad_words_ids\[0\] must not be"),
        ({"extra_args": {"watermark": {"bais": 1}}}, InputError, "did you mean 'bias'"),
        ({"extra_args": {"num_beams": 2}, "n": 3}, InputError, "n is 3"),
        ({"extra_args": {"decoder_start_token_id": 1}}, UnsupportedError, "encoder-decoder"),
        (
            {"extra_args": {"num_beams": 2}, "structured_outputs": {"regex": "a"}},
            UnsupportedError,
            "cannot be combined",
        ),
    ],
)
async def test_what_cannot_be_applied_is_refused(bridge, fields, error, message):
    with pytest.raises(error, match=message):
        await bridge.complete(PROMPT, greedy(2, **fields))
