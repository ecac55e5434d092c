"""What every protocol shares, tested over real HTTP through TGI's routes."""

import asyncio
import signal
from functools import partial

import httpx
import pytest
from fastapi import Request

from promptwire import AsyncBridge, InputError
from promptwire.server._http import (
    HttpError,
    Server,
    bound_socket,
    json_response,
    serve_until_signal,
)
from promptwire.testing import ScriptedEngine
from promptwire.tgi import RequestLimits, add_routes, create_app
from support.tgi import HELLO, STALL, events, serve_script, until


@pytest.fixture
def serving(pre):
    return partial(serve_script, pre)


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
    # The first request is the server's own, at its start.
    engine = ScriptedEngine(["Hi", STALL, STALL])
    server = Server(AsyncBridge(pre, engine=engine), RequestLimits(), None)
    add_routes(server, {})
    ready = asyncio.Event()
    with bound_socket("127.0.0.1", 0) as listener:
        host, port = listener.getsockname()
        running = asyncio.create_task(serve_until_signal(server, listener, 0, ready.set))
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


async def test_health_follows_the_engine(serving):
    async with serving() as (client, engine):
        assert (await client.get("/health")).status_code == 200
        engine.kill()
        assert (await client.post("/generate", json=HELLO)).status_code == 424
        response = await client.get("/health")
    assert response.status_code == 503
    assert response.json() == {"error": "unhealthy", "error_type": "healthcheck"}


async def test_two_protocols_on_one_server_share_its_key_and_its_slots(pre):
    engine = ScriptedEngine([STALL])
    async with AsyncBridge(pre, engine=engine) as bridge:
        server = Server(bridge, RequestLimits(max_concurrent_requests=1), "sesame")
        add_routes(server, {})

        @server.app.post("/other")
        async def other(request: Request):
            try:
                body = await server.read_body(request)
                with server.slot():
                    return json_response(body)
            except HttpError as error:
                return json_response({"reason": error.kind}, error.status)

        transport = httpx.ASGITransport(server.app)
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            assert (await client.post("/other", json=HELLO)).json() == {"reason": "unauthorized"}
            client.headers["authorization"] = "Bearer sesame"
            assert (await client.post("/other", json=HELLO)).json() == HELLO
            waiting = asyncio.create_task(client.post("/generate", json=HELLO))
            await until(lambda: engine.active)
            assert (await client.post("/other", json=HELLO)).json() == {"reason": "overloaded"}
            waiting.cancel()
            await asyncio.wait([waiting])
