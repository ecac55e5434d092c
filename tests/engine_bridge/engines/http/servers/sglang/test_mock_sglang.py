"""What one real server cannot show: other flags, faults, refusals and the exact distribution."""

import math
from contextlib import AsyncExitStack

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from promptwire import AsyncBridge, EngineError, InputError, SamplingParams, UnsupportedError
from promptwire.engine_bridge._engines.http.servers.sglang.filters import filtered
from support.mock_server import MockServer, continuation, status, until
from support.models import SMOLLM

PROMPT = [504, 3575, 282]
FIVE = SamplingParams(max_tokens=5)
RIGHT = continuation(PROMPT, 5)
TOP = [[math.log(p), 10 + i, None] for i, p in enumerate([0.2, 0.1, 0.1 - 1e-6])]


class MockSglang(MockServer):
    def __init__(self, tokenizer, script, scales=True, **info):
        super().__init__(tokenizer, "sglang")
        self.behaviours, self.scales = list(script), scales
        self.info = {"served_model_name": SMOLLM, "model_path": SMOLLM, "device": "cuda"}
        self.info |= {"max_req_input_len": 2042, "weight_version": "default"} | info

    async def _route(self, exchange):
        body = exchange.body
        if body.get("stream"):
            self.streams.append(body)
            behave = self.behaviours.pop(0) if self.behaviours else reply()
            return await behave(exchange, self.info.get("incremental_streaming_output"))
        trial = [-10.0 if self.scales else 0.0, 5, None]
        meta = {"output_token_logprobs": [trial], "output_top_logprobs": [[trial]]}
        answers = {
            "/server_info": lambda: self.info,
            "/model_info": lambda: self.info,
            "/v1/tokenize": lambda: {"tokens": self.tokenizer.encode(body["prompt"])},
            "/v1/detokenize": lambda: {"text": self.tokenizer.decode(body["tokens"])},
            "/generate": lambda: {"output_ids": [5], "meta_info": meta},
        }
        if exchange.path in answers:
            return await exchange.answer(answers[exchange.path]())
        return await self.usual(exchange)


def reply(ids=None, finish="length", details=None, **meta):
    """A stream of these ids, or else of the right ones."""

    async def behave(exchange, streams_deltas):
        prompt, count = exchange.body["input_ids"], exchange.body["sampling_params"]
        sent = continuation(prompt, count["max_new_tokens"]) if ids is None else ids
        await exchange.begin()
        for end in range(bool(sent), len(sent) + 1):
            part = sent[end - 1 if streams_deltas else 0 : end]
            reason = {"type": finish} | (details or {}) if finish and end == len(sent) else None
            fields = {
                "finish_reason": reason,
                "prompt_tokens": len(prompt),
                "completion_tokens": end,
                "cached_tokens": len(prompt) - 1,
                "output_token_logprobs": [
                    TOP[token - 10] if token < 13 else [-1.5, token, None] for token in part
                ],
                "output_top_logprobs": [TOP] * len(part),
            }
            await exchange.event({"output_ids": part, "meta_info": fields | meta})
        await exchange.end()

    return behave


@pytest.fixture
async def sglang(reference_tokenizer):
    async with AsyncExitStack() as stack:

        async def start(*script, **info):
            server = await MockSglang(reference_tokenizer, script, **info).start()
            stack.push_async_callback(server.kill)
            return server

        yield start


def sent(server, field):
    return [body["sampling_params"][field] for body in server.streams]


async def test_it_is_recognised_also_under_the_name_of_an_updates_folder(sglang, connect):
    server = await sglang()
    server.card["id"] = "/checkpoints/step-7"
    capabilities = (await connect(server)).capabilities
    assert (capabilities.name, capabilities.max_model_len) == ("SGLang server", 2042)
    other = await sglang(served_model_name="other", model_path="other")
    other.card["id"] = "other"
    with pytest.raises(EngineError, match="serves 'other'"):
        await connect(other)


@pytest.mark.parametrize("deltas", [False, True], ids=["cumulative", "incremental"])
async def test_a_long_reply_is_whole_in_both_forms_of_stream(sglang, connect, deltas):
    server = await sglang(incremental_streaming_output=deltas)
    params = SamplingParams(max_tokens=260, logprobs=0, seed=2**63 - 1)
    result = await (await connect(server)).complete(PROMPT, params)
    assert (result.token_ids, result.logprobs) == (continuation(PROMPT, 260), [-1.5] * 260)
    assert result.cached_tokens == 2
    assert sent(server, "max_new_tokens") == ([260] if deltas else [256, 4])
    assert set(sent(server, "sampling_seed")) == {2**63 - 1}


async def test_a_server_with_original_logprobs_gives_raw_ones_alone(sglang, connect, pre):
    server = await sglang(scales=False)
    result = await (await connect(server)).complete(PROMPT, FIVE.replace(temperature=2, logprobs=0))
    assert result.logprobs == [-1.5] * 5
    with pytest.raises(UnsupportedError, match="without SGLANG_RETURN_ORIGINAL_LOGPROB"):
        await AsyncBridge(pre, engine=server.url, logprobs_mode="processed").start()


@pytest.mark.parametrize("info", [{"device": "cpu"}, {"speculative_algorithm": "EAGLE"}])
async def test_a_seed_is_refused_where_it_would_fail_or_be_ignored(sglang, connect, info):
    with pytest.raises(UnsupportedError, match="apply seed"):
        await (await connect(await sglang(**info))).complete(PROMPT, FIVE.replace(seed=1))


async def test_a_server_that_watermarks_is_refused(sglang, connect):
    with pytest.raises(EngineError, match="watermarks its replies"):
        await connect(await sglang(watermark_default_enabled=True))


async def test_what_would_mean_something_else_is_refused_by_name(sglang, connect):
    server = await sglang()
    bridge = await connect(server)
    for fields, message in [
        ({"temperature": 1e-7}, "temperature is 1e-07"),
        ({"temperature": 1e39}, "temperature is 1e"),
        ({"repetition_penalty": 1.2}, "would not count the prompt"),
        ({"bad_words": ["no"]}, "apply bad_words"),
        ({"logprobs": 257}, "at most 256"),
        ({"top_p": 0.9, "min_p": 0.1}, "only if top_k is from 1 to 256"),
        ({"top_p": 0.9, "top_k": 20, "presence_penalty": 1}, "together with presence_penalty"),
        ({"min_tokens": 1, "ignore_eos": True, "stop_token_ids": [7]}, "min_tokens"),
    ]:
        with pytest.raises(UnsupportedError, match=message):
            await bridge.complete(PROMPT, FIVE.replace(**fields))
    assert not server.streams


async def test_an_end_token_that_only_the_server_knows_does_not_end_the_reply(sglang, connect):
    server = await sglang(reply(RIGHT[:2], "stop", {"matched": RIGHT[1]}))
    assert (await (await connect(server)).complete(PROMPT, FIVE)).token_ids == RIGHT
    assert sent(server, "ignore_eos") == [False, True]


async def test_an_id_outside_our_top_p_is_drawn_again_with_another_seed(sglang, connect):
    server = await sglang(reply([10, 12]), reply([11]))
    params = SamplingParams(max_tokens=2, top_k=3, top_p=0.6, seed=1)
    assert (await (await connect(server)).complete(PROMPT, params)).token_ids == [10, 11]
    assert server.streams[1]["input_ids"] == [*PROMPT, 10]
    assert len(set(sent(server, "sampling_seed"))) == 2


@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize(("min_p", "top_k", "top_p"), [(0, 9, 0.5), (0.3, 20, 0.9), (0.1, 1, 1)])
def test_the_filters_are_those_of_transformers(min_p, top_k, top_p, is_scaled):
    logits = 3 * torch.randn(1, 200, generator=torch.Generator().manual_seed(0))
    scores = logits / 1.5
    values, ids = (scores if is_scaled else logits)[0].log_softmax(-1).topk(25)
    for warp in (MinPLogitsWarper(min_p), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)):
        scores = warp(None, scores)
    params = SamplingParams(temperature=1.5, min_p=min_p, top_k=top_k, top_p=top_p)
    ours = filtered(dict(zip(ids.tolist(), values.tolist(), strict=True)), params, is_scaled)
    assert list(ours.values()) == pytest.approx(scores[0].log_softmax(-1)[ids].tolist(), abs=1e-5)


@pytest.mark.parametrize(
    "fault",
    [
        lambda exchange, _: status(503)(exchange),
        reply([], "abort", {"status_code": 503, "message": "the queue is full"}),
        reply([], None),
        reply(prompt_tokens=2),
    ],
    ids=["status", "abort", "no end", "truncated prompt"],
)
async def test_a_fault_before_the_first_token_is_retried(sglang, connect, fault):
    server = await sglang(fault)
    assert (await (await connect(server)).complete(PROMPT, FIVE)).token_ids == RIGHT
    assert len(server.streams) == 2


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (reply([], "abort", {"status_code": 400, "message": "too long"}), InputError, "too long"),
        (reply(RIGHT[:3], "abort", {"message": "Aborted"}), EngineError, "broke off.*Aborted"),
        (reply(RIGHT[:3]), EngineError, "cut the reply at 3 of 5"),
        (reply([20, 21], "stop", {"matched": "NaN happened"}), EngineError, "NaN happened"),
        (reply([10**6]), EngineError, "not one of the model's"),
        (reply(completion_tokens=9), EngineError, "count of tokens"),
        (reply(output_token_logprobs=[[-1.0, 7]]), EngineError, "not those of its tokens"),
        (reply(output_token_logprobs=[None]), EngineError, "not a logprob and an id"),
    ],
)
async def test_a_reply_that_is_not_whole_is_an_error(sglang, connect, fault, error, message):
    bridge = await connect(await sglang(fault), max_retries=0)
    with pytest.raises(error, match=message):
        await bridge.complete(PROMPT, FIVE.replace(logprobs=0))


async def test_leaving_early_closes_the_connection(sglang, connect):
    closed = []

    async def stall(exchange, _):
        exchange.end = exchange.until_closed
        await reply(RIGHT[:1], None)(exchange, False)
        closed.append(True)

    stream = (await connect(await sglang(stall))).generate(PROMPT, FIVE)
    await anext(stream)
    await stream.aclose()
    await until(lambda: closed)
