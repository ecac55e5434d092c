"""New weights in a running engine. The reference is a forward pass of the new model."""

import asyncio
import dataclasses
import threading
import weakref

import peft
import pytest
import torch

from promptwire import AsyncBridge, EngineError, InputError, SamplingParams, UnsupportedError
from promptwire.engine_bridge._engines.transformers import engine
from promptwire.engine_bridge._engines.transformers.model import weights as engine_weights
from promptwire.engine_bridge._engines.transformers.scheduling import Worker
from support.architectures import (
    EOS,
    build,
    byte_tokenizer,
    generated,
    greedy,
    open_bridge,
    random_ids,
)

PROMPT = random_ids(20)


def trained(model_type="llama", **changes):
    model, generator = build(model_type, **changes), torch.Generator().manual_seed(1)
    for weight in model.parameters():
        weight.data += torch.randn(weight.shape, generator=generator) / 3
    return model


async def reply(bridge, **fields):
    return (await bridge.complete(PROMPT, greedy(8, **fields))).token_ids


@pytest.fixture
def update_during(monkeypatch):
    """Runs some work, and updates the weights straight after the model's fifth call."""

    async def run(bridge, model, source, work):
        reached, queued, calls = threading.Event(), threading.Event(), []
        load_weights = Worker.load_weights

        async def load_and_go_on(*args):
            asyncio.get_running_loop().call_soon(queued.set)
            await load_weights(*args)

        def hold(*_):
            calls.append(None)
            if len(calls) == 5:
                reached.set()
                queued.wait(60)

        monkeypatch.setattr(Worker, "load_weights", load_and_go_on)
        model.register_forward_hook(hold)
        task = asyncio.ensure_future(work)
        await asyncio.to_thread(reached.wait, 60)
        await bridge.update_weights(source, version="new")
        return await task

    return run


@pytest.mark.parametrize("kind", ["module", "pairs", "folder"])
async def test_replies_come_from_the_new_weights_and_from_no_old_state(kind, tmp_path):
    old, new = (make("llama", tie_word_embeddings=True) for make in (build, trained))
    old.save_pretrained(tmp_path / "old")
    new.save_pretrained(tmp_path / "new")
    byte_tokenizer().save_pretrained(tmp_path / "old")
    source = {"module": new, "pairs": new.named_parameters(), "folder": tmp_path / "new"}[kind]
    async with AsyncBridge(tmp_path / "old", engine="transformers", device="cpu") as bridge:
        before = await reply(bridge)
        await bridge.update_weights(source)
        result = await bridge.complete(PROMPT, greedy(8))
        assert torch.equal(await bridge.embed([5]), new.get_input_embeddings().weight[5:6])
    assert result.token_ids == generated(new, PROMPT, 8) != before
    assert result.cached_tokens == 0


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
async def test_a_running_reply_continues_on_the_new_weights(model_type, update_during):
    model, old, new = build(model_type), build(model_type), trained(model_type)
    async with open_bridge(model) as bridge:
        session = bridge.session()
        turn = session.complete(PROMPT, greedy(12, repetition_penalty=1.5))
        result = await update_during(bridge, model, new, turn)
    first = generated(old, PROMPT, 5, repetition_penalty=1.5)
    assert result.token_ids == first + generated(new, PROMPT + first, 7, repetition_penalty=1.5)
    assert session.policy_versions == [None] * 25 + ["new"] * 7


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("llama", {"n": 3, "structured_outputs": {"regex": "[a-f]{4}[0-9]{8}"}}),
        ("llama", {"frequency_penalty": 1, "logprobs": 1, "prompt_logprobs": 0}),
        ("llama", {"n": 2, "extra_args": {"num_beams": 3}}),
        ("t5", {"n": 2}),
        ("bart", {"extra_args": {"num_beams": 2}}),
        ("mamba", {}),
    ],
)
async def test_a_pause_keeps_the_grammar_the_penalties_and_the_random_state(
    model_type, fields, update_during
):
    model = build(model_type)
    params = SamplingParams(max_tokens=12, temperature=3, seed=5, logit_bias={EOS: -100}, **fields)
    async with open_bridge(model) as bridge:
        expected = await bridge.complete(PROMPT, params)
        work = bridge.complete(PROMPT, params)
        result = await update_during(bridge, model, build(model_type), work)
    assert [o.token_ids for o in result.outputs] == [o.token_ids for o in expected.outputs]
    assert result.prompt_logprobs == expected.prompt_logprobs


async def test_the_borrowed_model_itself_changes_only_the_caches_and_the_version():
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(build("llama"), config).eval()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    async with open_bridge(model) as bridge:
        await reply(bridge)
        await bridge.update_weights(model, version="step-1")
        session = bridge.session()
        result = await session.complete(PROMPT, greedy(8))
        with pytest.raises(UnsupportedError, match="has adapters"):
            await bridge.update_weights(trained())
    assert (result.token_ids, result.cached_tokens) == (generated(model, PROMPT, 8), 0)
    assert session.policy_versions[-1] == "step-1"
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())


async def test_a_borrowed_model_takes_other_weights_in_place_and_can_still_be_trained():
    model, new = build("llama"), trained()
    async with open_bridge(model) as bridge:
        await bridge.update_weights(new)
    assert generated(model, PROMPT, 8) == generated(new, PROMPT, 8)
    model(torch.tensor([PROMPT])).logits.sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert not torch.equal(model.lm_head.weight, new.lm_head.weight)


async def test_an_adapter_runs_on_the_new_weights(tmp_path):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    tuned = peft.get_peft_model(trained(), config).eval()
    tuned.save_pretrained(tmp_path)
    async with open_bridge(build("llama")) as bridge:
        before = await reply(bridge, lora_adapter=str(tmp_path))
        await bridge.update_weights(trained())
        after = await reply(bridge, lora_adapter=str(tmp_path))
    assert after == generated(tuned, PROMPT, 8) != before


async def test_wrong_weights_change_nothing(bridge, llama):
    expected = generated(llama, PROMPT, 8)
    with pytest.raises(InputError, match="model.norm.weight has the shape"):
        await bridge.update_weights(trained().state_dict() | {"model.norm.weight": torch.ones(3)})
    assert await reply(bridge) == expected


def read_through(monkeypatch, wrapper):
    def prepare(model, weights):
        wrapped = dataclasses.replace(weights, read=lambda name: wrapper(name, weights.read(name)))
        return engine_weights.prepare_update(model, wrapped)

    monkeypatch.setattr(engine, "prepare_update", prepare)


async def test_one_new_tensor_is_in_memory_at_a_time(monkeypatch, tmp_path):
    trained().save_pretrained(tmp_path)
    earlier, alive = [], []

    def watch(name, tensor):
        alive.append(sum(reference() is not None for reference in earlier))
        earlier.append(weakref.ref(tensor))
        return tensor

    read_through(monkeypatch, watch)
    async with open_bridge(build("llama")) as bridge:
        await bridge.update_weights(tmp_path)
    assert alive == [0] * len(trained().state_dict())


async def test_nothing_is_sampled_from_half_an_update(monkeypatch, update_during):
    def break_midway(name, tensor):
        if "layers.1" in name:
            raise OSError("the disk is gone")
        return tensor

    model = build("llama")
    async with open_bridge(model) as bridge:
        with monkeypatch.context() as patch:
            read_through(patch, break_midway)
            running = asyncio.ensure_future(reply(bridge))
            with pytest.raises(EngineError, match="the disk is gone"):
                await update_during(bridge, model, trained(), running)
        for request in (running, reply(bridge)):
            with pytest.raises(EngineError, match="failed midway"):
                await request
        await bridge.update_weights(trained())
        assert await reply(bridge) == generated(trained(), PROMPT, 8)


async def test_sleep_and_reset_cache_drop_the_cache_and_keep_the_latest_weights():
    async with open_bridge(build("llama")) as bridge:
        await reply(bridge)
        await bridge.reset_cache()
        assert (await bridge.complete(PROMPT, greedy(1))).cached_tokens == 0
        await bridge.sleep()
        await bridge.wake()
        assert (await bridge.complete(PROMPT, greedy(1))).cached_tokens == 0
        await bridge.sleep()
        await bridge.update_weights(trained())
        await bridge.wake()
        assert await reply(bridge) == generated(trained(), PROMPT, 8)
