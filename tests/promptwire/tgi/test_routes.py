"""The routes over real HTTP, on a scripted engine that can stall and fail at will."""

import asyncio
import signal
from contextlib import asynccontextmanager

import httpx
import pytest
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from promptwire import AsyncBridge, EngineError, InputError
from promptwire.testing import ScriptedEngine, ScriptedReply
from promptwire.tgi import RequestLimits, create_app
from promptwire.tgi._server import bound_socket, serve
from support.models import T5
from support.tgi import events

HELLO = {"inputs": "Hello"}
STALL = ScriptedReply("Hi", stall_after=0)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.fixture
def serving(pre):
    @asynccontextmanager
    async def serving(*replies, **options):
        """A client and the engine, which gives `replies` in turn and then always " there"."""
        # The first request is the server's own, at its start.
        script = iter(["Hi", *replies])
        engine = ScriptedEngine(lambda _: next(script, " there"))
        app = create_app(AsyncBridge(pre, engine=engine), **options)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None))
        with bound_socket("127.0.0.1", 0) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            running = asyncio.create_task(server.serve([listener]))
            await until(lambda: server.started or running.done())
            try:
                async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as client:
                    yield client, engine
            finally:
                server.should_exit = True
                await running
        assert engine.closed

    return serving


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


async def test_a_large_or_deep_body_is_refused(serving):
    async def chunks():
        for _ in range(3):
            yield b" " * 1_000_000

    async with serving() as (client, _):
        for content, status in (
            (b'{"inputs": "Hello"}'.ljust(2_000_000), 200),
            (b'{"inputs": "Hello"}'.ljust(2_000_001), 413),
            (chunks(), 413),
            (b"[" * 100_000, 422),
        ):
            response = await client.post("/generate", content=content)
            assert response.status_code == status
            assert status == 200 or response.json()["error_type"] == "validation"


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
async def test_a_full_server_says_so_and_a_hang_up_aborts_and_frees_the_slot(serving, path):
    async with serving(STALL, limits=RequestLimits(max_concurrent_requests=1)) as (client, engine):
        waiting = asyncio.create_task(client.post(path, json=HELLO))
        await until(lambda: engine.active)
        overloaded = {"error": "Model is overloaded", "error_type": "overloaded"}
        response = await client.post("/generate", json=HELLO)
        assert (response.status_code, response.json()) == (429, overloaded)
        assert events(await client.post("/generate_stream", json=HELLO)) == [overloaded]

        waiting.cancel()
        await until(lambda: engine.aborted)
        while "tgi_batch_current_size 0" not in (await client.get("/metrics")).text:
            await asyncio.sleep(0.005)
        assert (await client.post("/generate", json=HELLO)).status_code == 200


async def test_what_outlasts_the_drain_gets_an_error_and_a_stuck_upload_is_dropped(pre):
    bridge = AsyncBridge(pre, engine=(engine := ScriptedEngine([STALL, STALL])))
    ready = asyncio.Event()
    options = {"drain_seconds": 0, "on_ready": ready.set, "fail_requests": bridge.aclose}
    with bound_socket("127.0.0.1", 0) as listener:
        host, port = listener.getsockname()
        running = asyncio.create_task(serve(create_app(bridge), listener, **options))
        await ready.wait()
        _, upload = await asyncio.open_connection(host, port)
        upload.write(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{")
        url = f"http://{host}:{port}"
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as client:
            waiting = asyncio.gather(
                client.post("/generate", json=HELLO), client.post("/generate_stream", json=HELLO)
            )
            await until(lambda: len(engine.active) == 2)
            signal.raise_signal(signal.SIGTERM)
            whole, streamed = await waiting
        await running
        upload.close()
    assert whole.status_code == 424
    assert events(streamed) == [whole.json()]


async def test_one_failed_sequence_of_best_of_aborts_the_other(serving):
    request = HELLO | {"parameters": {"best_of": 2, "do_sample": True}}
    async with serving(STALL, EngineError("lost")) as (client, engine):
        assert (await client.post("/generate", json=request)).status_code == 424
        assert (len(engine.aborted), engine.active) == (1, [])


async def test_an_api_key_guards_the_routes_that_do_work(serving, pre):
    async with serving(api_key="sesame") as (client, _):
        for path in ("/", "/generate", "/generate_stream", "/tokenize"):
            for header, status in (
                (None, 401),
                (b"Bearer wrong\xe9", 401),
                (b"Basic sesame", 401),
                (b"bearer sesame", 200),
            ):
                headers = {b"authorization": header} if header else {}
                assert (await client.post(path, json=HELLO, headers=headers)).status_code == status
        for path in ("/health", "/info", "/metrics"):
            assert (await client.get(path)).status_code == 200
    with pytest.raises(InputError, match="the API key must not be empty"):
        create_app(AsyncBridge(pre, engine=ScriptedEngine("Hi")), api_key="")


async def test_a_path_in_a_prompt_stays_text(serving, tmp_path, reference_tokenizer):
    text = f"![]({tmp_path / 'picture.png'}) What is this?"
    async with serving() as (client, engine):
        await client.post("/generate", json={"inputs": text})
    expected = {"type": "token", "prompt_token_ids": reference_tokenizer.encode(text)}
    assert engine.requests[-1].inputs == expected


async def test_health_follows_the_engine(serving):
    async with serving() as (client, engine):
        assert (await client.get("/health")).status_code == 200
        engine.kill()
        assert (await client.post("/generate", json=HELLO)).status_code == 424
        response = await client.get("/health")
    assert response.status_code == 503
    assert response.json() == {"error": "unhealthy", "error_type": "healthcheck"}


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


async def test_tokenize_gives_the_tokenizers_ids_with_their_places():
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
