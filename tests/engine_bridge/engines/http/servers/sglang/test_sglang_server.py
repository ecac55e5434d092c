"""The real SGLang server with a tiny model, and transformers as the reference. It starts once."""

import asyncio
import math
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from promptwire import (
    AsyncBridge,
    Bridge,
    EngineError,
    InputPreprocessor,
    SamplingParams,
    UnsupportedError,
)
from promptwire.engine_bridge._engines.http.servers.sglang.requests import sampling_fields
from promptwire.engine_bridge._engines.http.servers.sglang.server import SGLANG_SERVER
from promptwire.testing.conformance import EngineConformance
from support.forward_pass import logits_of, logprobs_at, reply_logprobs, with_other_weights
from support.models import GPT2

pytestmark = pytest.mark.engines

SGLANG = Path(__file__).parents[6] / ".engines/sglang"
OPTIONS = {"admin_key": "sk-sglang-admin-key"}
PROMPT = list(range(1000, 1040))
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module")
def server(run_server, tiny_model, tmp_path_factory):
    import psutil

    assert (SGLANG / "stamp").exists(), "run scripts/build-sglang first"
    with run_server(
        [
            *(sys.executable, "-m", "sglang.launch_server", "--model-path", tiny_model),
            *("--device", "cpu", "--dtype", "float32", "--attention-backend", "torch_native"),
            *("--sampling-backend", "pytorch", "--grammar-backend", "none"),
            *("--disable-overlap-schedule", "--skip-server-warmup", "--sleep-on-idle"),
            *("--max-total-tokens", "4096", "--context-length", "1024"),
            *("--served-model-name", "an-alias", "--admin-api-key", OPTIONS["admin_key"]),
            # Defaults that would change every reply, if a request left any field out.
            *("--preferred-sampling-params", '{"top_k": 1, "repetition_penalty": 2, "stop": "e"}'),
            # This port is never opened. Without one, SGLang tries ports on every interface.
            *("--nccl-port", "1"),
        ],
        PYTHONPATH=str(SGLANG),
        SGLANG_USE_CPU_ENGINE="1",
        SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION="0",
        TORCHDYNAMO_DISABLE="1",
        OMP_NUM_THREADS="1",
        # These keep it on loopback. It would find its address by a route to a public host, and
        # torch's TCP store would listen on every interface.
        SGLANG_HOST_IP="127.0.0.1",
        SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=(
            tmp_path_factory.mktemp("gloo") / "store"
        ).as_uri(),
        GLOO_SOCKET_IFNAME="lo",
        HF_HUB_OFFLINE="1",
        no_proxy="127.0.0.1",
    ) as server:
        yield server
        # Its own shutdown takes longer than `run_server` waits.
        parent = psutil.Process(server.process.pid)
        for process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.fixture(scope="module")
def pre(tiny_model):
    return InputPreprocessor.from_pretrained(tiny_model)


@pytest.fixture(scope="module")
def bridge(server, pre):
    with Bridge(pre, engine=server.url, engine_options=OPTIONS) as bridge:
        yield bridge


@pytest.fixture(scope="module")
def processed(server, pre):
    with Bridge(pre, engine=server.url, logprobs_mode="processed") as bridge:
        yield bridge


@pytest.fixture(scope="module")
def old(tiny_model):
    return AutoModelForCausalLM.from_pretrained(tiny_model).requires_grad_(False)


def assert_raw(logprobs, model, prompt, reply):
    assert logprobs == pytest.approx(reply_logprobs(model, prompt, reply), abs=1e-3)


class TestConformance(EngineConformance):
    pass


def test_the_server_is_recognised_and_listens_on_loopback_alone(bridge, server):
    import psutil

    assert bridge.capabilities.features == SGLANG_SERVER.features
    assert bridge.capabilities.parameters == SGLANG_SERVER.parameters - {"seed"}
    parent = psutil.Process(server.process.pid)
    sockets = [s for p in (parent, *parent.children(recursive=True)) for s in p.net_connections()]
    assert {address.ip for s in sockets for address in (s.laddr, s.raddr) if address} == {
        "127.0.0.1"
    }


def test_another_model_is_refused_at_connection(server):
    with pytest.raises(EngineError, match=r"serves 'an-alias'.* not 'openai-community/gpt2'"):
        Bridge(GPT2, engine=server.url).start()
    with pytest.raises(EngineError, match=r"tokenizer.*is not that of"):
        Bridge(GPT2, engine=server.url, engine_options={"served_model_name": "an-alias"}).start()


def test_the_server_takes_our_largest_seed(server):
    """A greedy request draws nothing, so it does not need the kernel that is missing here."""
    import httpx

    def status(seed):
        sampling = sampling_fields(GREEDY.replace(seed=seed), 1, ignore_eos=True)
        body = {"input_ids": PROMPT, "sampling_params": sampling}
        return httpx.post(f"{server.url}/generate", json=body, timeout=60).status_code

    assert (status(2**63 - 1), status(2**63)) == (200, 400)


def test_the_longest_reply_is_whole_and_has_raw_logprobs(bridge, old):
    prompt = list(range(1000, 1000 + bridge.capabilities.max_model_len - 270))
    result = bridge.complete(prompt, GREEDY.replace(max_tokens=None, temperature=0.7))
    assert len(result.token_ids) == 270
    assert_raw(result.logprobs, old, prompt, result.token_ids)


def test_a_stop_id_ends_a_reply_that_ignores_the_end_token(bridge, pre):
    (end, *_), stop = pre.model.eos_token_ids, 1234
    params = GREEDY.replace(max_tokens=50, stop_token_ids=[stop], presence_penalty=2)
    result = bridge.complete(PROMPT, params.replace(logit_bias={end: 100, stop: 100}))
    assert (result.token_ids[-1], result.finish_reason) == (stop, "stop")
    forced = bridge.complete(PROMPT, GREEDY.replace(min_tokens=3, logit_bias={end: 100}))
    assert forced.token_ids == [end] * 6


def test_top_p_is_taken_of_what_top_k_left(bridge, old):
    # The server alone would keep all eight, since together they have far less than top_p.
    params = SamplingParams(n=24, max_tokens=1, temperature=3, top_k=8, top_p=0.3)
    kept = TopPLogitsWarper(0.3)(None, TopKLogitsWarper(8)(None, logits_of(old, PROMPT, [0]) / 3))
    counts = Counter(output.token_ids[0] for output in bridge.complete(PROMPT, params).outputs)
    assert len(counts) > 1 and set(counts) <= set(kept[0].isfinite().nonzero()[:, 0].tolist())


@pytest.mark.parametrize("filters", [{}, {"min_p": 0.2, "top_k": 12, "top_p": 0.8}])
def test_processed_logprobs_are_those_of_the_sampled_distribution(processed, old, filters):
    params = GREEDY.replace(temperature=0.7, logit_bias={77: 3}, logprobs=14, **filters)
    result = processed.complete(PROMPT, params.replace(prompt_logprobs=0))
    scores = logits_of(old, PROMPT, result.token_ids)
    scores[:, 77] += 3
    scores /= 0.7
    for warp in (MinPLogitsWarper(0.2), TopKLogitsWarper(12), TopPLogitsWarper(0.8)) * bool(
        filters
    ):
        scores = warp(None, scores)
    assert result.logprobs == pytest.approx(logprobs_at(scores, result.token_ids), abs=1e-3)
    best = scores[0].log_softmax(-1).topk(14).values.tolist()
    assert list(result.top_logprobs[0].values()) == pytest.approx(best, abs=1e-3)
    assert_raw(result.prompt_logprobs[1:], old, PROMPT[:1], PROMPT[1:])


def test_likelihoods_are_those_of_transformers(bridge, old):
    best = bridge.complete(PROMPT, GREEDY.replace(max_tokens=2)).token_ids
    continuations = [best, [5], [best[0], 6, 7]]
    scored = bridge.loglikelihood(PROMPT, continuations)
    expected = [sum(reply_logprobs(old, PROMPT, ids)) for ids in continuations]
    assert [one.logprob for one in scored] == pytest.approx(expected, abs=3e-3)
    assert [one.is_greedy for one in scored] == [True, False, False]


def test_extreme_requests_in_one_batch_leave_the_server_running(bridge, processed, pre):
    end = pre.model.eos_token_ids[0]
    each = [
        {"temperature": 1e-6, "logit_bias": {5: 100, 6: -100}, "logprobs": 3},
        {"temperature": 1e6, "min_tokens": 3, "logit_bias": {end: 100}},
        {"top_p": 1e-300},
        {"min_p": 1, "top_k": 2**40},
        {"top_k": 256, "top_p": 1e-300, "logprobs": 256},
        {"temperature": 0, "prompt_logprobs": 256, "logprobs": 0},
        {"presence_penalty": -2, "frequency_penalty": 2, "prompt_logprobs": 0},
    ]
    params = [SamplingParams(max_tokens=3, **fields) for fields in each]
    for one, prompt in ((bridge, PROMPT[:5]), (processed, PROMPT[:1])):
        results = one.complete_batch([prompt] * len(params), params)
        assert [len(result.token_ids) for result in results] == [3] * len(params)
        assert all(value > -math.inf for result in results for value in result.logprobs or ())
    with pytest.raises(UnsupportedError, match="a seed needs a CUDA server"):
        bridge.complete(PROMPT, SamplingParams(seed=1))


def test_the_cache_can_be_reset(bridge):
    bridge.complete(PROMPT, GREEDY)
    assert bridge.complete(PROMPT, GREEDY).cached_tokens > 0
    bridge.reset_cache()
    assert bridge.complete(PROMPT, GREEDY).cached_tokens == 0


def test_a_session_is_saved_for_the_next_engine(bridge, hand_over_session):
    hand_over_session(bridge)


def test_an_agent_is_recorded_behind_our_openai_routes(bridge, old):
    from openai import OpenAI

    from promptwire.server import serve

    messages, replies = [], []
    with serve(bridge, record=True) as ours, OpenAI(base_url=ours.url, api_key="unused") as client:
        for question in ("Hello", "And then?"):
            messages.append({"role": "user", "content": question})
            reply = client.chat.completions.create(
                model="any", messages=messages, max_tokens=4, temperature=0.7
            )
            replies.append(reply.usage.completion_tokens)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        (trajectory,) = ours.trajectories()
    (example,) = trajectory.training_examples()
    ids, sampled = example.token_ids, torch.tensor(example.loss_mask[1:])
    expected = torch.tensor(reply_logprobs(old, ids[:1], ids[1:])) * sampled
    assert sampled.sum() == sum(replies) == 8
    assert example.logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.fixture(scope="module")
def new(old):
    return with_other_weights(old)


@pytest.fixture(scope="module")
def new_folder(new, tmp_path_factory):
    folder = tmp_path_factory.mktemp("step")
    new.save_pretrained(folder)
    return folder


@pytest.fixture
async def trainer(server, pre, tiny_model):
    async with AsyncBridge(pre, engine=server.url, engine_options=OPTIONS) as bridge:
        yield bridge
        await bridge.update_weights(tiny_model)


async def test_no_cached_state_outlives_the_weights(trainer, server, pre, new, new_folder):
    await trainer.complete(PROMPT, GREEDY)
    await trainer.update_weights(new_folder, version="new")
    result = await trainer.complete(PROMPT, GREEDY)
    assert result.cached_tokens == 0
    assert_raw(result.logprobs, new, PROMPT, result.token_ids)
    # The server now lists its model under the folder's name.
    async with AsyncBridge(pre, engine=server.url) as later:
        assert (await later.complete(PROMPT, GREEDY)).token_ids == result.token_ids


async def test_running_turns_go_on_and_each_id_has_the_version_that_sampled_it(
    trainer, old, new, new_folder
):
    count = 250
    sessions = [trainer.session() for _ in range(2)]
    # The second reply gets its raw logprobs from requests of their own.
    streams = [
        session.generate(PROMPT, GREEDY.replace(max_tokens=count, temperature=temperature))
        for session, temperature in zip(sessions, (1, 0.7), strict=True)
    ]
    await asyncio.gather(*map(anext, streams))
    await trainer.update_weights(new_folder, version="new")
    for session, stream in zip(sessions, streams, strict=True):
        async for _ in stream:
            pass
        ids, logprobs = session.token_ids[-count:], session.logprobs[-count:]
        versions = session.policy_versions[-count:]
        change = versions.index("new")
        assert change > 0 and versions == [None] * change + ["new"] * (count - change)
        assert_raw(logprobs[:change], old, PROMPT, ids[:change])
        assert_raw(logprobs[change:], new, PROMPT + ids[:change], ids[change:])


async def test_after_a_failed_load_nothing_is_served_until_an_update_succeeds(
    trainer, new, new_folder, tmp_path, monkeypatch
):
    (served,) = trainer._lifecycle.runner.engine._pool.up().values()
    load = served.load_weights
    with monkeypatch.context() as patch:
        patch.setattr(served, "load_weights", lambda _, label: load(tmp_path, label))
        with pytest.raises(EngineError, match="failed midway"):
            await trainer.update_weights(new_folder)
    with pytest.raises(EngineError, match="serves nothing"):
        await trainer.complete(PROMPT, GREEDY)
    await trainer.update_weights(new_folder)
    result = await trainer.complete(PROMPT, GREEDY)
    assert_raw(result.logprobs, new, PROMPT, result.token_ids)
