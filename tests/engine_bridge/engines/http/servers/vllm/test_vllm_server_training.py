"""The real vLLM server as a trainer runs it: in dev mode, with processed logprobs."""

import asyncio
import math
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, TopPLogitsWarper

from promptwire import (
    AsyncBridge,
    Bridge,
    EngineError,
    InputError,
    InputPreprocessor,
    SamplingParams,
    UnsupportedError,
)
from support.forward_pass import logits_of, reply_logprobs, with_other_weights

pytestmark = pytest.mark.engines

# It is longer than a block of the prefix cache.
PROMPT = list(range(1000, 1140))
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module")
def server(run_vllm, tiny_model):
    flags = ("--logprobs-mode", "processed_logprobs", "--max-model-len", "1024")
    flags += ("--enable-prompt-embeds", "--enable-prompt-tokens-details")
    with run_vllm(tiny_model, *flags, VLLM_SERVER_DEV_MODE="1") as server:
        yield server


@pytest.fixture(scope="module")
def pre(tiny_model):
    return InputPreprocessor.from_pretrained(tiny_model)


@pytest.fixture(scope="module")
def old(tiny_model):
    return AutoModelForCausalLM.from_pretrained(tiny_model).requires_grad_(False)


@pytest.fixture(scope="module")
def new(old):
    return with_other_weights(old)


@pytest.fixture
def new_folder(new, tmp_path):
    new.save_pretrained(tmp_path / "new", max_shard_size="10MB")
    return tmp_path / "new"


@pytest.fixture
def bridge(server, pre, tiny_model):
    with Bridge(pre, engine=server.url, logprobs_mode="processed") as bridge:
        bridge.update_weights(tiny_model, version="old")
        yield bridge


def assert_replies_as(model, result):
    expected = reply_logprobs(model, PROMPT, result.token_ids)
    assert result.logprobs == pytest.approx(expected, abs=1e-3)


def test_importance_ratios_are_one_with_a_temperature_and_top_p(bridge, old):
    params = GREEDY.replace(temperature=0.7, top_p=0.9, max_tokens=32, n=4, seed=0)
    for output in bridge.complete(PROMPT, params).outputs:
        ids = output.token_ids
        kept = TopPLogitsWarper(0.9)(None, logits_of(old, PROMPT, ids) / 0.7)
        trainers = kept.log_softmax(-1)[range(len(ids)), ids]
        ratios = (trainers - torch.tensor(output.logprobs)).exp()
        assert ratios.tolist() == pytest.approx([1] * 32, abs=1e-3)


def test_a_filtered_id_has_no_probability_and_prompt_logprobs_stay_raw(bridge, old):
    params = GREEDY.replace(temperature=0.5, top_k=1, logprobs=2, prompt_logprobs=0)
    result = bridge.complete(PROMPT, params)
    assert list(result.top_logprobs[0].values()) == [0, -math.inf]
    expected = reply_logprobs(old, PROMPT[:1], PROMPT[1:])
    assert result.prompt_logprobs[1:] == pytest.approx(expected, abs=1e-3)
    (scored,) = bridge.loglikelihood(PROMPT[:-3], [PROMPT[-3:]])
    assert scored.logprob == pytest.approx(sum(expected[-3:]), abs=3e-3)


def test_a_bridge_that_wants_raw_logprobs_gets_none(server, pre):
    with Bridge(pre, engine=server.url) as raw, pytest.raises(UnsupportedError, match="be raw"):
        raw.complete(PROMPT, GREEDY)


def test_no_cached_state_outlives_the_weights(bridge, old, new, new_folder):
    assert_replies_as(old, bridge.complete(PROMPT, GREEDY))
    assert bridge.complete(PROMPT, GREEDY).cached_tokens > 0
    assert torch.equal(bridge.embed([5, 6]), old.model.embed_tokens.weight[5:7])
    bridge.update_weights(new_folder, version="new")
    shutil.rmtree(new_folder)
    result = bridge.complete(PROMPT, GREEDY)
    assert_replies_as(new, result)
    assert result.cached_tokens == 0
    assert torch.equal(bridge.embed([5, 6]), new.model.embed_tokens.weight[5:7])


def test_a_later_bridge_does_not_embed_with_the_first_weights(bridge, server, pre):
    with Bridge(pre, engine=server.url) as later, pytest.raises(UnsupportedError, match="updated"):
        later.embed([5])


@pytest.mark.usefixtures("bridge")
async def test_running_turns_go_on_and_each_id_has_the_version_that_sampled_it(
    server, pre, old, new, new_folder
):
    params = GREEDY.replace(max_tokens=600)
    async with AsyncBridge(pre, engine=server.url, logprobs_mode="processed") as bridge:
        sessions = [bridge.session() for _ in range(3)]
        streams = [one.generate(PROMPT[i:], params) for i, one in enumerate(sessions)]
        firsts = await asyncio.gather(*map(anext, streams))
        await bridge.update_weights(new_folder, version="new")
        for i, (session, stream) in enumerate(zip(sessions, streams, strict=True)):
            deltas = [firsts[i], *[delta async for delta in stream]]
            ids = [token for delta in deltas for token in delta.token_ids]
            versions = session.policy_versions[-600:]
            change = versions.index("new")
            assert change > 0 and versions == [None] * change + ["new"] * (600 - change)
            expected = reply_logprobs(old, PROMPT[i:], ids[:change])
            expected += reply_logprobs(new, PROMPT[i:] + ids[:change], ids[change:])
            logprobs = [value for delta in deltas for value in delta.logprobs]
            assert logprobs == pytest.approx(expected, abs=1e-3)


def test_a_wrong_shape_is_refused_before_anything_changes(bridge, old, new, tmp_path):
    wrong = new.state_dict() | {"model.norm.weight": torch.ones(3)}
    new.save_pretrained(tmp_path, state_dict=wrong)
    with pytest.raises(InputError, match=r"model.norm.weight has the shape \(3,\)"):
        bridge.update_weights(tmp_path)
    with pytest.raises(UnsupportedError, match="only from a folder"):
        bridge.update_weights(new)
    assert_replies_as(old, bridge.complete(PROMPT, GREEDY))


def test_after_a_failed_load_nothing_is_served_until_an_update_succeeds(bridge, new, new_folder):
    engine = bridge.async_bridge._lifecycle.runner.engine
    (served,) = engine._pool.up().values()
    load, empty = served.load_weights, new_folder / "empty"
    empty.mkdir()
    served.load_weights = lambda _, label: load(empty, label)
    with pytest.raises(EngineError, match="failed midway"):
        bridge.update_weights(new_folder)
    with pytest.raises(EngineError, match="serves nothing"):
        bridge.complete(PROMPT, GREEDY)
    served.load_weights = load
    bridge.update_weights(new_folder)
    assert_replies_as(new, bridge.complete(PROMPT, GREEDY))


def test_a_sleeping_server_wakes_with_the_latest_weights(bridge, server, pre, new, new_folder):
    bridge.sleep()
    bridge.update_weights(new_folder)
    with pytest.raises(EngineError, match="is asleep"):
        Bridge(pre, engine=server.url, engine_options={"max_retries": 0})
    bridge.wake()
    assert_replies_as(new, bridge.complete(PROMPT, GREEDY))


def test_a_reset_empties_the_prefix_cache(bridge):
    bridge.complete(PROMPT, GREEDY)
    assert bridge.complete(PROMPT, GREEDY).cached_tokens > 0
    bridge.reset_cache()
    assert bridge.complete(PROMPT, GREEDY).cached_tokens == 0
