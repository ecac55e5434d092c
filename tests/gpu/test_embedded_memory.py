"""The embedded engine when its device's allocator fails, and what an update or a sleep holds."""

from contextlib import contextmanager

import pytest
import torch
from random_models import build_llama, tokenizer
from transformers import Cache

from promptwire import Bridge, EngineError, InputError, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
ROOM = 2048  # tokens of KV cache
PROMPTS = torch.randint(300, 1000, (16, 256), generator=torch.Generator().manual_seed(0)).tolist()
# Half a MiB for each token, so that the KV cache is most of what a request allocates.
LARGE_CACHE = {
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "head_dim": 128,
}


@pytest.fixture
def new_model(device):
    sizes = {"max_position_embeddings": 4 * ROOM, "initializer_range": 0.02}
    return lambda: build_llama(
        device, torch.float32, **sizes, **LARGE_CACHE if device == "cuda" else {}
    )


@pytest.fixture
def model(new_model):
    return new_model()


@pytest.fixture
def bridge(model):
    # With its own budget, the engine would avoid the failure that is tested here.
    options = {"engine": "transformers", "engine_options": {"max_running_tokens": 10**6}}
    with Bridge(model, tokenizer=tokenizer(), **options) as bridge:
        bridge.complete(PROMPTS[0][:2], GREEDY)
        yield bridge


def little_memory(model):
    """A block in which about `ROOM` tokens fit. An allocation must fail in it."""
    return capped_gpu(model) if model.device.type == "cuda" else failing_cpu(model)


@contextmanager
def capped_gpu(model):
    config = model.config
    token_bytes = 2 * 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    torch.cuda.empty_cache()
    failures = torch.cuda.memory_stats()["num_ooms"]
    allowed = torch.cuda.memory_reserved() + ROOM * token_bytes
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failures


@contextmanager
def failing_cpu(model):
    """torch has no cap for a CPU, so a call that is too large asks for an impossible size."""
    failures = []

    def allocate(module, args, kwargs):
        rows, columns = kwargs["input_ids"].shape
        cache = next(value for value in kwargs.values() if isinstance(value, Cache))
        if rows * (cache.get_seq_length() + columns) > ROOM:
            failures.append(rows)
            torch.empty(2**60, dtype=torch.uint8)

    with model.register_forward_pre_hook(allocate, with_kwargs=True):
        yield
    assert failures


@torch.no_grad()
def assert_is_greedy(result, model):
    ids = torch.tensor([result.prompt_token_ids + result.token_ids], device=model.device)
    logprobs = model(input_ids=ids, use_cache=False).logits[0, -5:-1].log_softmax(-1)
    assert result.logprobs == pytest.approx(logprobs[range(4), result.token_ids].tolist(), abs=1e-3)
    assert result.logprobs == pytest.approx(logprobs.max(-1).values.tolist(), abs=2e-3)


def test_requests_that_do_not_fit_together_all_get_their_replies(bridge, model):
    with little_memory(model):
        results = bridge.complete_batch(PROMPTS, GREEDY)
    for result in results:
        assert_is_greedy(result, model)


def test_a_request_that_does_not_fit_alone_fails_and_its_error_holds_no_memory(bridge, model):
    with little_memory(model):
        with pytest.raises(InputError, match="memory") as kept:
            bridge.complete([300] * (3 * ROOM), GREEDY)
        result = bridge.complete(PROMPTS[0], GREEDY)
    assert isinstance(kept.value, EngineError)
    assert_is_greedy(result, model)


def test_weights_that_arrive_during_a_sleep_are_served_after_it(device, new_model, tmp_path):
    new_model().save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    policy = new_model().requires_grad_(False)
    for weight in policy.parameters():
        weight.mul_(1.5)
    with Bridge(str(tmp_path), engine="transformers", device=device, dtype="float32") as bridge:
        bridge.complete(PROMPTS[0], GREEDY)
        awake = torch.cuda.memory_allocated() if device == "cuda" else None
        bridge.sleep()
        if awake is not None:
            assert awake - torch.cuda.memory_allocated() >= 4 * policy.num_parameters()
        bridge.update_weights(policy)
        bridge.wake()
        assert_is_greedy(bridge.complete(PROMPTS[0], GREEDY), policy)
