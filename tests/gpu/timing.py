"""The workload of the speed tests: requests of 24 tokens, with replies of 32."""

import statistics
import time

import torch
from random_models import BILLION, build_llama

from promptwire import SamplingParams

REPLY_TOKENS = 32


def timed_model(device):
    if device == "cuda":
        return build_llama(device, torch.bfloat16, **BILLION)
    # As on a GPU, the model has more ids than the tokenizer.
    return build_llama(device, torch.float32, vocab_size=2048)


def through(bridge, **sampling):
    params = SamplingParams(max_tokens=REPLY_TOKENS, min_tokens=REPLY_TOKENS, **sampling)
    return lambda prompts: [result.token_ids for result in bridge.complete_batch(prompts, params)]


def speedup(ours, theirs, requests, rounds):
    """How many times as fast `ours` is, by the medians. A first round warms both up."""
    times = {ours: [], theirs: []}
    for _ in range(1 + rounds):
        # New prompts for each round, so that no cache holds them.
        prompts = torch.randint(300, 1000, (requests, 24)).tolist()
        for generate, seconds in times.items():
            start = time.perf_counter()
            replies = generate(prompts)
            seconds.append(time.perf_counter() - start)
            assert [len(reply) for reply in replies] == [REPLY_TOKENS] * requests
    return statistics.median(times[theirs][1:]) / statistics.median(times[ours][1:])
