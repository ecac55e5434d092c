"""The routes over real HTTP, on a scripted engine that can stall and fail at will."""

from functools import partial

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from promptwire import AsyncBridge, EngineError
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
