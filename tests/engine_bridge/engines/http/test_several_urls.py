"""Requests over several servers, some of which die."""

import asyncio

import pytest

from promptwire import EngineError, SamplingParams
from promptwire.engine_bridge._engines.http import pool as _pool
from support.mock_server import continuation, cut, stall, status, until

PROMPT = [504, 3575, 282]
THREE = SamplingParams(max_tokens=3)
RIGHT = continuation(PROMPT, 3)


@pytest.fixture
def quick_recheck(monkeypatch):
    monkeypatch.setattr(_pool, "RECHECK_SECONDS", 0)


def counts(*servers):
    return [len(server.streams) for server in servers]


async def test_requests_take_turns(serve, connect, kind):
    servers = [await serve(kind) for _ in range(3)]
    bridge = await connect(*servers)
    for _ in range(6):
        await bridge.complete(PROMPT, THREE)
    assert counts(*servers) == [2, 2, 2]


async def test_requests_avoid_the_server_that_is_loaded(serve, connect):
    slow, free = await serve("vllm", stall(after=1)), await serve()
    bridge = await connect(slow, free)
    stream = bridge.generate(PROMPT, THREE)
    await anext(stream)
    for _ in range(3):
        await bridge.complete(PROMPT, THREE)
    await stream.aclose()
    assert counts(slow, free) == [1, 3]


async def test_each_session_stays_on_one_server(serve, connect, kind):
    servers = [await serve(kind), await serve(kind)]
    bridge = await connect(*servers)
    sessions = {100: bridge.session(), 200: bridge.session()}
    for token in (100, 200, 200, 200, 100, 100):
        await sessions[token].complete([token], THREE)
    assert [[body["prompt"][0] for body in one.streams] for one in servers] == [
        [100] * 3,
        [200] * 3,
    ]


async def test_a_session_moves_with_the_same_ids_and_does_not_move_back(
    serve, connect, kind, quick_recheck
):
    home, other = await serve(kind), await serve(kind)
    bridge = await connect(home, other, max_retries=0)
    session = bridge.session()
    await session.complete(PROMPT, THREE)
    await home.kill()
    second = await session.complete([77], THREE)
    context = [*PROMPT, *RIGHT, 77]
    assert (other.streams[0]["prompt"], second.token_ids) == (context, continuation(context, 3))

    await home.start()
    async with asyncio.timeout(30):
        while counts(home) == [1]:
            await bridge.complete(PROMPT, THREE)
    await session.complete([78], THREE)
    await session.complete([79], THREE)
    assert counts(home) == [2]


async def test_a_turn_that_breaks_off_can_be_sent_again_to_another_server(serve, connect, kind):
    home, other = await serve(kind, cut(after=1)), await serve(kind)
    session = (await connect(home, other)).session()
    with pytest.raises(EngineError, match="broke off"):
        await session.complete(PROMPT, THREE)
    await session.complete(PROMPT, THREE)
    assert (session.token_ids, counts(home, other)) == (PROMPT + RIGHT, [1, 1])


async def test_a_busy_server_keeps_its_sessions_and_sheds_other_requests(serve, connect):
    busy, free = await serve("vllm", status(429)), await serve()
    await (await connect(busy, free)).session().complete(PROMPT, THREE)
    assert counts(busy, free) == [2, 0]
    busy.script.append(status(429))
    await (await connect(busy, free, max_retries=0)).complete(PROMPT, THREE)
    assert counts(busy, free) == [3, 1]


async def test_more_servers_may_die_than_there_are_retries(serve, connect):
    servers = [await serve() for _ in range(4)]
    bridge = await connect(*servers, max_retries=0)
    for server in servers[:3]:
        await server.kill()
    results = await bridge.complete_batch([PROMPT] * 10, THREE)
    assert [result.token_ids for result in results] == [RIGHT] * 10


async def test_a_request_that_every_server_fails_ends(serve, connect):
    servers = [await serve("vllm", *[status(500)] * 9) for _ in range(2)]
    with pytest.raises(EngineError, match="error 500"):
        await (await connect(*servers, max_retries=1)).complete(PROMPT, THREE)
    assert counts(*servers) == [2, 2]


async def test_when_all_are_dead_each_is_named_and_the_first_back_serves(serve, connect):
    one, two = await serve(), await serve()
    bridge = await connect(one, two)
    await one.kill()
    await two.kill()
    with pytest.raises(EngineError, match=f"none of the 2 servers is up.*{one.url}.*{two.url}"):
        await bridge.complete(PROMPT, THREE)
    await two.start()
    assert (await bridge.complete(PROMPT, THREE)).token_ids == RIGHT


async def test_a_server_that_is_down_at_first_is_reported_and_joins_later(
    serve, connect, caplog, quick_recheck
):
    late, early = await serve(), await serve()
    await late.kill()
    bridge = await connect(late, early)
    assert f"going on without a server for now: the connection to {late.url}" in caplog.text
    await late.start()
    async with asyncio.timeout(30):
        while not late.streams:
            assert (await bridge.complete(PROMPT, THREE)).token_ids == RIGHT


@pytest.mark.parametrize(
    ("change", "message"),
    [({"id": "another-model"}, "serves 'another-model'"), ({"max_model_len": 64}, "can do less")],
)
async def test_a_server_that_comes_back_changed_gets_no_request(serve, connect, change, message):
    server = await serve("vllm", cut(after=0))
    bridge = await connect(server)
    server.card |= change
    with pytest.raises(EngineError, match=message):
        await bridge.complete(PROMPT, THREE)
    assert counts(server) == [1]


async def test_the_bridge_declares_what_all_of_them_can_do(serve, connect):
    bridge = await connect(await serve(max_model_len=900), await serve(max_model_len=300))
    assert bridge.capabilities.max_model_len == 300


async def test_one_wrong_server_among_right_ones_is_refused(serve, connect):
    with pytest.raises(EngineError, match="serves 'another-model'"):
        await connect(await serve(), await serve(id="another-model"))
    with pytest.raises(EngineError, match="must be of one kind"):
        await connect(await serve("vllm"), await serve("llamacpp"))


async def test_an_ended_session_is_forgotten(serve, connect, monkeypatch):
    pools = []
    original = _pool.Pool.open
    monkeypatch.setattr(_pool.Pool, "open", lambda pool: pools.append(pool) or original(pool))
    session = (await connect(await serve())).session()
    await session.complete(PROMPT, THREE)
    assert len(pools[0]._by_session) == 1
    await session.aclose()
    await until(lambda: not pools[0]._by_session)
