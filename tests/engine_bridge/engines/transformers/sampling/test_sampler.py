"""Sampling a whole batch at once, and the logprobs of the distribution that was sampled from."""

import asyncio
import json
import math
from pathlib import Path

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from promptwire import AsyncBridge, InputError, SamplingParams
from promptwire.engine_bridge._engines.transformers.sampling.filters import apply_filters
from promptwire.engine_bridge._engines.transformers.scheduling import batch
from support.architectures import (
    EOS,
    VOCAB,
    byte_tokenizer,
    generated,
    greedy,
    logprobs_of,
    open_bridge,
    random_ids,
)

PROMPT = random_ids(9)
RECORDED = Path(__file__).with_name("released_replies.json")


@pytest.fixture(scope="module")
async def processed(llama):
    options = {"tokenizer": byte_tokenizer(), "logprobs_mode": "processed"}
    async with AsyncBridge(llama, engine="transformers", **options) as bridge:
        yield bridge


async def test_a_mixed_batch_gives_the_replies_of_the_first_release(bridge):
    cases = json.loads(RECORDED.read_bytes())
    results = await bridge.complete_batch(
        [case["prompt"] for case in cases], [SamplingParams(**case["params"]) for case in cases]
    )
    for case, result in zip(cases, results, strict=True):
        assert [output.token_ids for output in result.outputs] == case["replies"], case["params"]


_ROW = st.builds(
    SamplingParams,
    temperature=st.sampled_from([0.0, 0.3, 0.7, 1.0, 5.0]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
    top_k=st.sampled_from([0, 1, 7, 1000]),
    top_p=st.sampled_from([1e-9, 0.3, 0.9, 0.999, 1.0]),
)


@given(st.lists(_ROW, min_size=1, max_size=6), st.integers(0, 99), st.integers(1, 3), st.booleans())
def test_the_filters_equal_the_warpers_of_transformers_on_each_row(rows, seed, keep, with_ties):
    scores = 2 * torch.randn(len(rows), 100, generator=torch.Generator().manual_seed(seed))
    scores = scores.round() if with_ties else scores
    scores[:, :10] = -math.inf
    found = scores.clone()
    apply_filters(found, rows, keep)
    for params, expected, row in zip(rows, scores.split(1), found.split(1), strict=True):
        if params.temperature:
            expected = hf.TemperatureLogitsWarper(params.temperature)(None, expected)
            for warper, value in (
                (hf.MinPLogitsWarper, params.min_p),
                (hf.TopKLogitsWarper, params.top_k),
                (hf.TopPLogitsWarper, params.top_p % 1),
            ):
                if value:
                    expected = warper(value, min_tokens_to_keep=keep)(None, expected)
        assert torch.equal(row, expected)


class Reads(TorchFunctionMode):
    """Counts the calls that give Python a tensor's values."""

    NAMES = frozenset({"tolist", "item", "numpy", "cpu", "__bool__", "__int__", "__float__"})
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in self.NAMES
        return function(*args, **kwargs or {})


async def test_sampling_64_rows_reads_from_the_device_at_most_twice(bridge, monkeypatch):
    counts, sample = [], batch.sample

    def counted(sequences, logits):
        with Reads() as reads:
            sample(sequences, logits)
        counts.append((len(sequences), reads.count))

    monkeypatch.setattr(batch, "sample", counted)
    fields = {"max_tokens": 40, "min_tokens": 40, "repetition_penalty": 1.1, "bad_words": ["ab"]}
    params = [
        SamplingParams(temperature=0.7, top_p=0.5 + i / 200, top_k=i, logprobs=i % 3, **fields)
        for i in range(64)
    ]
    await bridge.complete_batch([random_ids(4, i) for i in range(64)], params)
    assert max(rows for rows, _ in counts) == 64
    assert {reads for _, reads in counts} <= {1, 2}


@pytest.mark.parametrize("beams", [1, 3])
async def test_only_allowed_ids_are_sampled(bridge, llama, beams):
    allowed = [20, 30, 40, 50, 60, 70, 80]
    others = [token for token in range(VOCAB) if token not in allowed]
    params = greedy(8, allowed_token_ids=allowed, logprobs=0, extra_args={"num_beams": beams})
    result = await bridge.complete(PROMPT, params)
    assert result.token_ids == generated(llama, PROMPT, 8, suppress_tokens=others, num_beams=beams)
    raw = logprobs_of(llama, PROMPT)[-1, result.token_ids[0]]
    assert result.logprobs[0] == pytest.approx(float(raw), abs=1e-3)


@pytest.mark.parametrize(
    "fields",
    [
        {"allowed_token_ids": [EOS], "min_tokens": 2},
        {"ignore_eos": True, "stop_token_ids": [5], "min_tokens": 8}
        | {"extra_args": {"exponential_decay_length_penalty": (0, 1e300)}},
    ],
)
async def test_parameters_that_cannot_be_applied_fail_their_request_alone(bridge, llama, fields):
    requests = (bridge.complete(PROMPT, params) for params in (greedy(8, **fields), greedy(8)))
    bad, good = await asyncio.gather(*requests, return_exceptions=True)
    assert isinstance(bad, InputError)
    assert good.token_ids == generated(llama, PROMPT, 8)


@pytest.mark.parametrize("temperature", [0.7, 0])
async def test_importance_ratios_of_processed_logprobs_are_one(processed, llama, temperature):
    fields = {"top_p": 0.9, "repetition_penalty": 1.3, "logit_bias": {7: 6.0}, "ignore_eos": True}
    params = SamplingParams(
        max_tokens=24, temperature=temperature, seed=1, logprobs=0, prompt_logprobs=0, **fields
    )
    result = await processed.complete(PROMPT, params)
    ids = torch.tensor([PROMPT + result.token_ids])
    with torch.no_grad():
        logits = llama(ids).logits
    for end, own in enumerate(result.logprobs, len(PROMPT)):
        scores = logits[:, end - 1].clone()
        scores[0, 7] += 6
        scores = hf.RepetitionPenaltyLogitsProcessor(1.3)(ids[:, :end], scores)
        if temperature:
            scores = hf.TopPLogitsWarper(0.9)(None, scores / temperature)
        ratio = math.exp(scores.log_softmax(-1)[0, ids[0, end]] - own)
        assert ratio == pytest.approx(1, abs=1e-3)
    raw = logprobs_of(llama, PROMPT)[0, PROMPT[1]]
    assert result.prompt_logprobs[1] == pytest.approx(float(raw), abs=1e-3)


async def test_processed_logprobs_follow_the_grammar_and_list_removed_ids(processed, llama):
    letters = byte_tokenizer().convert_tokens_to_ids(["a", "b"])
    params = SamplingParams(seed=0, logprobs=3, structured_outputs={"choice": ["a", "b"]})
    result = await processed.complete(PROMPT, params)
    expected = logprobs_of(llama, PROMPT)[-1, letters].log_softmax(-1).tolist()
    top = result.top_logprobs[0]
    assert [top[token] for token in letters] == pytest.approx(expected, abs=1e-3)
    assert list(top.values())[2] == -math.inf
    assert result.logprobs[1] == 0


async def test_processed_logprobs_of_beams_are_among_the_allowed_ids(processed, llama):
    params = greedy(1, logprobs=0, allowed_token_ids=[8, 9], extra_args={"num_beams": 2})
    result = await processed.complete(PROMPT, params)
    expected = logprobs_of(llama, PROMPT)[-1, [8, 9]].log_softmax(-1).max()
    assert result.logprobs == pytest.approx([float(expected)], abs=1e-3)


async def test_a_reply_that_nobody_streams_is_sent_once(llama, monkeypatch):
    from promptwire.engine_bridge._engines.transformers.scheduling import Inbox

    posted, post = [], Inbox.post
    monkeypatch.setattr(Inbox, "post", lambda inbox, item: (posted.append(item), post(inbox, item)))
    async with open_bridge(llama) as bridge:
        result = await bridge.complete(PROMPT, greedy(8))
        assert len(posted) == 1
    assert result.token_ids == generated(llama, PROMPT, 8)
