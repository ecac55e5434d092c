"""The routes over real HTTP, on a scripted engine that can stall and fail at will."""

import asyncio
import threading
from functools import partial

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from promptwire import AsyncBridge, EngineError, InputError
from promptwire.preprocess._tokenize import TextTokenizer
from promptwire.testing import ScriptedEngine, ScriptedReply
from promptwire.tgi import RequestLimits, create_app
from support.models import T5
from support.tgi import HELLO, STALL, events, serve_script


@pytest.fixture
def serving(pre):
    return partial(serve_script, pre)


async def test_each_route_answers_in_its_own_shape(serving):
    async with serving() as (client, _):
        assert (await client.post("/generate", json=HELLO)).json() == {"generated_text": " there"}
        assert (await client.post("/", json=HELLO)).json() == [{"generated_text": " there"}]
        streamed = events(await client.post("/generate_stream", json=HELLO))
        assert [event["generated_text"] for event in streamed] == [None, " there"]
        assert events(await client.post("/", json=HELLO | {"stream": True})) == streamed
        refused = await client.post("/generate", json=HELLO | {"stream": True})
        assert "send this to /generate_stream" in refused.json()["error"]
        for path, status in (("/generate", 405), ("/docs", 404)):
            response = await client.get(path)
            assert (response.status_code, response.json()["error_type"]) == (status, "route")


@pytest.mark.parametrize(
    ("reply", "parameters", "status", "kind"),
    [
        ("Hi", {"top_k": 0}, 422, "validation"),
        ("Hi", {"watermark": True}, 422, "validation"),
        (EngineError("out of memory"), {}, 424, "generation"),
    ],
)
async def test_an_error_is_a_status_or_on_a_stream_an_event(
    serving, reply, parameters, status, kind
):
    request = HELLO | {"parameters": parameters}
    async with serving(reply, reply) as (client, _):
        response = await client.post("/generate", json=request)
        assert (response.status_code, response.json()["error_type"]) == (status, kind)
        assert response.json().keys() == {"error", "error_type"}
        assert events(await client.post("/generate_stream", json=request)) == [response.json()]
        assert (await client.post("/generate", json=HELLO)).status_code == 200


async def test_a_failure_in_the_middle_of_a_stream_follows_its_tokens(serving):
    async with serving(ScriptedReply(" a b c", fail_after=2)) as (client, _):
        *tokens, last = events(await client.post("/generate_stream", json=HELLO))
    assert [event["token"]["text"] for event in tokens] == [" a", " b"]
    assert last["error_type"] == "generation"


async def test_one_failed_sequence_of_best_of_aborts_the_other(serving):
    request = HELLO | {"parameters": {"best_of": 2, "do_sample": True}}
    async with serving(STALL, EngineError("lost")) as (client, engine):
        assert (await client.post("/generate", json=request)).status_code == 424
        assert (len(engine.aborted), engine.active) == (1, [])


async def test_a_path_in_a_prompt_stays_text(serving, tmp_path, reference_tokenizer):
    text = f"![]({tmp_path / 'picture.png'}) What is this?"
    async with serving() as (client, engine):
        await client.post("/generate", json={"inputs": text})
    expected = {"type": "token", "prompt_token_ids": reference_tokenizer.encode(text)}
    assert engine.requests[-1].inputs == expected


async def test_info_and_metrics_tell_the_limits_and_the_traffic(serving, pre):
    async with serving(limits=RequestLimits(max_best_of=5)) as (client, _):
        await client.post("/generate", json=HELLO)
        await client.post("/generate_stream", json=HELLO)
        await client.post("/generate", json={})
        info = (await client.get("/info")).json()
        text = (await client.get("/metrics")).text
    expected = {"model_id": pre.model.name, "max_best_of": 5, "max_concurrent_requests": 128}
    assert info.items() >= (expected | {"max_input_tokens": 8191, "max_total_tokens": 8192}).items()
    values = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert values["tgi_request_count",] == 3
    assert values["tgi_request_success",] == 2
    assert values["tgi_request_failure", "validation"] == 1
    assert values["tgi_request_generated_tokens_sum",] == 4


async def test_tokenize_gives_the_tokenizers_ids_with_their_offsets():
    from transformers import AutoTokenizer

    text = "Où est la tour?"
    expected = AutoTokenizer.from_pretrained(T5)(text, return_offsets_mapping=True)
    async with AsyncBridge(T5, engine=ScriptedEngine("Hi")) as bridge:
        transport = httpx.ASGITransport(create_app(bridge))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            tokens = (await client.post("/tokenize", json={"inputs": text})).json()
            request = {"inputs": text, "parameters": {"truncate": 3}}
            assert (await client.post("/tokenize", json=request)).json() == tokens[-3:]
    assert tokens == [
        {"id": token_id, "text": text[start:stop], "start": start, "stop": stop}
        for token_id, (start, stop) in zip(expected.input_ids, expected.offset_mapping, strict=True)
    ]


async def test_chat_tokenize_gives_the_templates_text_and_ids(serving, reference_tokenizer):
    messages = [{"role": "user", "content": "Héllo 🦜"}]
    async with serving() as (client, _):
        answer = (await client.post("/chat_tokenize", json={"messages": messages})).json()
        chat = (await client.post("/v1/chat/completions", json={"messages": messages})).json()
        refused = await client.post("/chat_tokenize", json={"messages": []})
    render = partial(reference_tokenizer.apply_chat_template, messages, add_generation_prompt=True)
    text, tokens = answer["templated_text"], answer["tokenize_response"]
    assert text == render(tokenize=False)
    assert [token["id"] for token in tokens] == render()["input_ids"]
    assert all(text[token["start"] : token["stop"]] == token["text"] for token in tokens)
    assert chat["usage"]["prompt_tokens"] == len(tokens)
    assert (refused.status_code, refused.json()["error_type"]) == (422, "validation")


async def test_tokenize_bounds_its_answer(serving):
    async with serving() as (client, _):
        body = {"inputs": "1234567890" * 14_000}
        refused = await client.post("/tokenize", json=body)
        last = await client.post("/tokenize", json=body | {"parameters": {"truncate": 2}})
    assert refused.status_code == 422
    assert "140,000 tokens, but /tokenize takes at most 131,072" in refused.json()["error"]
    assert [(t["text"], t["start"]) for t in last.json()] == [("9", 139_998), ("0", 139_999)]


@pytest.mark.parametrize(
    ("path", "key"),
    [("/tokenize", "inputs"), ("/generate", "inputs"), ("/v1/completions", "prompt")],
)
async def test_a_queue_of_large_bodies_does_not_hold_up_a_small_one(
    serving, monkeypatch, path, key
):
    release, encode = threading.Event(), TextTokenizer.encode_compact

    def slow(self, text, **options):
        if len(text) < 100:
            return encode(self, text, **options)
        release.wait(120)
        raise InputError("too long")

    monkeypatch.setattr(TextTokenizer, "encode_compact", slow)
    async with serving() as (client, _):
        waiting = asyncio.gather(*(client.post(path, json={key: "1" * 140_000}) for _ in range(40)))
        try:
            while "tgi_batch_current_size 0" in (await client.get("/metrics")).text:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.3)
            assert (await client.post("/generate", json=HELLO)).status_code == 200
        finally:
            release.set()
        assert all("too long" in response.text for response in await waiting)
