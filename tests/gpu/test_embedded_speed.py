"""The embedded engine beside `generate`. A tiny model on a CPU is only measured, with no target."""

import pytest
import torch
from random_models import tokenizer
from timing import REPLY_TOKENS, speedup, through, timed_model
from torch.overrides import TorchFunctionMode

from promptwire import Bridge
from promptwire.engine_bridge._engines.transformers.scheduling import batch

SAMPLED = {"temperature": 0.7, "top_p": 0.9}


@pytest.fixture(scope="module")
def model(device):
    return timed_model(device)


@pytest.fixture(scope="module")
def bridge(model):
    with Bridge(model, tokenizer=tokenizer(), engine="transformers") as bridge:
        yield bridge


@pytest.mark.parametrize(
    ("kind", "requests", "target"), [("sampled", 64, 1.2), ("greedy", 16, 0.9)]
)
def test_it_keeps_up_with_generate(bridge, model, device, report, kind, requests, target):
    def generate(prompts):
        ids = torch.tensor(prompts, device=device)
        options = {"min_new_tokens": REPLY_TOKENS, "max_new_tokens": REPLY_TOKENS}
        if kind == "sampled":
            options |= {"do_sample": True, "top_k": 0, **SAMPLED}
        replies = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return replies[:, ids.shape[1] :].tolist()

    ours = through(bridge, **SAMPLED if kind == "sampled" else {"temperature": 0})
    ratio = speedup(ours, generate, requests, rounds=5 if device == "cuda" else 1)
    report(
        f"{requests} {kind} requests, {model.num_parameters():,} parameters: {ratio:.2f}x generate"
    )
    assert device == "cpu" or ratio >= target


class CallNames(TorchFunctionMode):
    def __init__(self):
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **kwargs or {})


def test_a_step_of_64_sampled_rows_reads_from_the_device_at_most_twice(bridge, monkeypatch, report):
    reading = ("tolist", "item", "numpy", "cpu", "__bool__", "__int__", "__float__")
    reads, sample = [], batch.sample

    def counting(sequences, logits):
        with CallNames() as calls:
            sample(sequences, logits)
        if len(sequences) == 64:
            reads.append(sum(name in reading for name in calls.names))

    monkeypatch.setattr(batch, "sample", counting)
    through(bridge, **SAMPLED)([[300 + i] * 4 for i in range(64)])
    report(f"Reads from the device in a step of 64 sampled rows: {max(reads)}")
    assert 1 <= max(reads) <= 2
