"""Real vLLM as a trainer uses it: processed logprobs, new weights and sleep, on a tiny Llama."""

import asyncio
import copy
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, TopPLogitsWarper

from promptwire import EngineError, InputError, SamplingParams
from promptwire.testing.conformance import save_lora_adapter
from support.forward_pass import logits_of, reply_logprobs
from support.real_vllm import open_requests, save_tiny_vllm_llama, vllm_bridge

pytestmark = pytest.mark.engines

# Longer than a block of the prefix cache.
PROMPT = list(range(1000, 1200))
SHORT = SamplingParams(max_tokens=4, logprobs=0, ignore_eos=True)
LONG = SHORT.replace(max_tokens=300)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_vllm_llama(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def bridge(folder):
    options = {"enable_lora": True, "max_num_seqs": 8}
    with vllm_bridge(folder, options, logprobs_mode="processed") as bridge:
        yield bridge


@pytest.fixture(scope="module")
def model(folder):
    """The trainer's model. Each test leaves it with the same weights as vLLM."""
    return AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


def train(model, only=""):
    """Change weights far beyond any tolerance, and return the changed ones."""
    changed = [(name, weight) for name, weight in model.named_parameters() if only in name]
    for _, weight in changed:
        weight += torch.randn_like(weight) * 0.05
    return changed


def assert_is_from(model, result):
    expected = reply_logprobs(model, result.prompt_token_ids, result.token_ids)
    assert result.logprobs == pytest.approx(expected, abs=1e-3)


def test_importance_ratios_are_one_with_a_temperature_and_top_p(bridge, model):
    params = SHORT.replace(n=8, max_tokens=16, temperature=0.7, top_p=0.9, seed=0)
    for output in bridge.complete(PROMPT, params).outputs:
        ids = output.token_ids
        logits = TopPLogitsWarper(0.9)(None, logits_of(model, PROMPT, ids) / 0.7)
        trainers = logits.log_softmax(-1)[range(len(ids)), ids]
        ratios = (trainers - torch.tensor(output.logprobs)).exp()
        assert ratios.tolist() == pytest.approx([1] * 16, abs=1e-3)


def test_prompt_logprobs_and_likelihoods_stay_raw(bridge, model):
    params = SHORT.replace(temperature=0.5, top_k=2, prompt_logprobs=0)
    expected = reply_logprobs(model, PROMPT[:1], PROMPT[1:])
    assert bridge.complete(PROMPT, params).prompt_logprobs[1:] == pytest.approx(expected, abs=1e-3)
    (likelihood,) = bridge.loglikelihood(PROMPT[:-2], [PROMPT[-2:]])
    assert likelihood.logprob == pytest.approx(sum(expected[-2:]), abs=1e-3)


@pytest.mark.parametrize("only", ["layers.0.self_attn.k_proj", "layers.1.mlp.up_proj", "embed"])
def test_pairs_for_a_part_of_a_fused_or_tied_layer_leave_the_rest_as_it_was(bridge, model, only):
    bridge.update_weights(train(model, only))
    assert_is_from(model, bridge.complete(PROMPT, SHORT))


@pytest.mark.parametrize("kind", ["module", "generator", "folder"])
def test_no_cache_outlives_the_weights(bridge, model, kind, tmp_path):
    bridge.embed(PROMPT)
    with bridge.session(pin=True) as session:
        session.complete(PROMPT, SHORT)
        train(model)
        model.save_pretrained(tmp_path / "step")
        pairs = ((name, weight.clone()) for name, weight in model.named_parameters())
        source = {"module": model, "generator": pairs, "folder": tmp_path / "step"}[kind]
        bridge.update_weights(source, version=kind)
        shutil.rmtree(tmp_path / "step")
        result = session.complete([5], SHORT)
        assert (result.cached_tokens, result.policy_versions) == (0, [kind] * 4)
        assert_is_from(model, result)
        again = session.complete([5], SHORT)
        assert (again.cached_tokens, again.policy_versions) == (208, [kind] * 4)
    assert torch.equal(bridge.embed(PROMPT), model.get_input_embeddings().weight[PROMPT])


def test_running_requests_go_on_and_each_id_has_the_version_that_sampled_it(bridge, model):
    bridge.update_weights(model, version="old")
    models = {"old": copy.deepcopy(model), "new": model}
    train(model)

    async def run(bridge):
        async with bridge.session(pin=True) as session:
            await session.complete(PROMPT, SHORT)
            whole = [bridge.complete(PROMPT, LONG), session.complete([5], LONG)]
            tasks, deltas = list(map(asyncio.create_task, whole)), []
            async for delta in bridge.generate(PROMPT, LONG):
                deltas.append(delta)
                if len(deltas) == 5:
                    await bridge.update_weights(model, version="new")
            return await asyncio.gather(*tasks), deltas

    results, deltas = bridge.run(run(bridge.async_bridge))
    fields = ("token_ids", "logprobs", "policy_versions")
    replies = [(r.prompt_token_ids, *(getattr(r, name) for name in fields)) for r in results]
    replies.append((PROMPT, *([x for d in deltas for x in getattr(d, name)] for name in fields)))
    for prompt, ids, logprobs, versions in replies:
        assert (len(ids), versions[0], versions[-1]) == (300, "old", "new")
        by_version = {name: reply_logprobs(each, prompt, ids) for name, each in models.items()}
        expected = [by_version[version][i] for i, version in enumerate(versions)]
        assert logprobs == pytest.approx(expected, abs=2e-3)


def test_pinned_turns_that_begin_and_end_around_updates_never_fail(bridge, model):
    async def talk(bridge, updates):
        async with bridge.session(pin=True) as session:
            while not updates.done() and len(session.token_ids) < 1900:
                await session.complete([5], SHORT.replace(max_tokens=2))

    async def update(bridge):
        for _ in range(4):
            await asyncio.sleep(0.1)
            await bridge.update_weights(model)

    async def run(bridge):
        updates = asyncio.create_task(update(bridge))
        await asyncio.gather(updates, *(talk(bridge, updates) for _ in range(4)))

    bridge.run(run(bridge.async_bridge))
    assert_is_from(model, bridge.complete(PROMPT, SHORT))
    assert open_requests(bridge) == 0


@pytest.mark.parametrize(
    ("name", "message"), [("model.nrom.weight", "no tensor"), ("model.norm.weight", "shape")]
)
def test_wrong_weights_are_refused_before_anything_changes(bridge, model, name, message):
    good = ("model.layers.0.input_layernorm.weight", torch.zeros(64))
    with pytest.raises(InputError, match=message):
        bridge.update_weights([good, (name, torch.zeros(3))])
    assert_is_from(model, bridge.complete(PROMPT, SHORT))


def test_an_adapter_applies_to_the_new_weights(bridge, model, folder, tmp_path):
    from peft import PeftModel

    params = SHORT.replace(lora_adapter=save_lora_adapter(folder, tmp_path))
    bridge.complete(PROMPT, params)
    bridge.update_weights(train(model))
    tuned = PeftModel.from_pretrained(copy.deepcopy(model), tmp_path).requires_grad_(False)
    assert_is_from(tuned, bridge.complete(PROMPT, params))


def test_after_a_failure_inside_vllm_nothing_is_served_until_an_update_succeeds(bridge, model):
    from promptwire.engine_bridge._engines.vllm.weights.staging import StagedCheckpoint

    write = StagedCheckpoint.write

    def write_a_misfit(self, weights):
        write(self, weights)
        for file in self.folder.glob("*.safetensors"):
            if "model.layers.1.self_attn.v_proj.weight" in (tensors := load_file(file)):
                save_file(dict.fromkeys(tensors, torch.zeros(3, 3)), file)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StagedCheckpoint, "write", write_a_misfit)
        with pytest.raises(EngineError, match="failed midway"):
            bridge.update_weights(train(model))
    with pytest.raises(EngineError, match="serves nothing"):
        bridge.complete(PROMPT, SHORT)
    bridge.update_weights(train(model))
    assert_is_from(model, bridge.complete(PROMPT, SHORT))


def test_weights_that_come_during_sleep_are_there_on_waking(bridge, model):
    with bridge.session(pin=True) as session:
        session.complete(PROMPT, SHORT)
        bridge.sleep()
        bridge.update_weights(train(model, "layers.0"))
        bridge.update_weights(train(model, "layers.1"), version="asleep")
        bridge.reset_cache()
        bridge.wake()
        result = session.complete([5], SHORT)
    assert (result.cached_tokens, result.policy_versions) == (0, ["asleep"] * 4)
    assert_is_from(model, result)


def test_reset_cache_forgets_prefixes_and_pinned_sessions(bridge):
    with bridge.session(pin=True) as session:
        session.complete(PROMPT, SHORT)
        assert bridge.complete(PROMPT, SHORT).cached_tokens > 0
        bridge.reset_cache()
        assert session.complete([5], SHORT).cached_tokens == 0
