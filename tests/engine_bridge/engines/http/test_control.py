"""New weights, sleep and cache resets on a pool, some of whose servers fail."""

import asyncio
import shutil

import pytest

from promptwire import (
    AsyncBridge,
    EngineError,
    InputError,
    InputPreprocessor,
    SamplingParams,
    UnsupportedError,
)
from promptwire.engine_bridge._engines.http import pool as _pool
from support.mock_server import continuation, status, until
from support.tiny import save_tiny_llama

PROMPT = [504, 3575, 282]
FOUR = SamplingParams(max_tokens=4)
RIGHT = continuation(PROMPT, 4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def pre(folder):
    return InputPreprocessor.from_pretrained(folder)


@pytest.fixture
def dev_server(serve, folder, monkeypatch):
    monkeypatch.setattr(_pool, "RECHECK_SECONDS", 0)
    return lambda *script, **options: serve("vllm", *script, id=folder, dev_mode=True, **options)


async def requests_by_server(bridge, *servers):
    """Send some requests, and count how many each server got."""
    before = [len(server.streams) for server in servers]
    for _ in range(4):
        assert (await bridge.complete(PROMPT, FOUR)).token_ids == RIGHT
        await asyncio.sleep(0.02)
    return [len(server.streams) - count for server, count in zip(servers, before, strict=True)]


async def test_every_server_is_paused_before_any_loads(dev_server, connect, folder):
    async def load(exchange):
        paused.append([server.is_paused for server in servers])
        await exchange.answer({})

    paused, servers = [], [await dev_server(routes={"/collective_rpc": load}) for _ in "ab"]
    await (await connect(*servers)).update_weights(folder)
    assert paused == [[True, True]] * 2
    assert not any(server.is_paused for server in servers)


async def test_one_server_without_the_routes_refuses_the_update_for_all(
    dev_server, serve, connect, folder
):
    able = await dev_server()
    bridge = await connect(able, await serve(id=folder))
    with pytest.raises(UnsupportedError, match="VLLM_SERVER_DEV_MODE=1"):
        await bridge.update_weights(folder)
    assert able.label == "default"


async def test_a_folder_with_the_index_of_an_earlier_save_is_refused(
    dev_server, connect, folder, tmp_path
):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors.index.json").write_text("{}")
    server = await dev_server()
    with pytest.raises(InputError, match="index.json beside model.safetensors"):
        await (await connect(server)).update_weights(tmp_path)
    assert server.label == "default"


async def test_a_paused_request_does_not_time_out_and_unread_ids_keep_their_version(
    dev_server, connect, folder
):
    async def pauses(exchange):
        await exchange.tokens(1)
        await until(lambda: server.is_paused)
        await exchange.event(exchange.events()[1])  # It was sampled just before the pause.
        await until(lambda: not server.is_paused)
        for event in exchange.events()[2:]:
            await exchange.event(event)
        await exchange.end()

    async def slowly(exchange):
        await asyncio.sleep(0.8)
        await server.usual(exchange)

    slow = dict.fromkeys(["/collective_rpc", "/update_weight_version"], slowly)
    server = await dev_server(pauses)
    bridge = await connect(server, timeout=2, max_retries=0)
    await bridge.update_weights(folder, version="one")
    server.routes |= slow
    session = bridge.session()
    turn = session.generate(PROMPT, FOUR)
    await anext(turn)
    await bridge.update_weights(folder, version="two")
    async for _ in turn:
        pass
    assert session.policy_versions[3:] == ["one", "one", "two", "two"]


async def test_a_server_that_missed_an_update_serves_only_after_the_next(
    dev_server, connect, folder
):
    steady, flaky = await dev_server(), await dev_server()
    bridge = await connect(steady, flaky)
    await bridge.update_weights(folder, version="same")
    await flaky.kill()
    await bridge.update_weights(folder, version="same")
    await flaky.start()
    assert await requests_by_server(bridge, steady, flaky) == [4, 0]
    await bridge.update_weights(folder)
    assert await requests_by_server(bridge, steady, flaky) == [2, 2]


async def test_a_restart_that_failed_no_request_is_noticed(dev_server, connect, folder):
    steady, restarted = await dev_server(), await dev_server()
    bridge = await connect(steady, restarted)
    await bridge.update_weights(folder, version="one")
    restarted.label = "default"
    assert await requests_by_server(bridge, steady, restarted) == [4, 0]
    steady.label = "default"
    with pytest.raises(EngineError, match="weights of version 'one'.*update_weights again"):
        await bridge.complete(PROMPT, FOUR)
    await bridge.update_weights(folder)
    assert await requests_by_server(bridge, steady, restarted) == [2, 2]


async def test_a_server_that_comes_back_with_the_latest_weights_rejoins(
    dev_server, connect, folder
):
    steady, flaky = await dev_server(), await dev_server()
    bridge = await connect(steady, flaky)
    await bridge.update_weights(folder, version="one")
    await flaky.kill()
    await requests_by_server(bridge)
    await flaky.start()
    async with asyncio.timeout(30):
        while not flaky.streams:
            session = bridge.session()
            await session.complete(PROMPT, FOUR)
    assert session.policy_versions[3:] == ["one"] * 4


async def test_an_update_with_no_server_up_changes_nothing(dev_server, connect, folder):
    server = await dev_server()
    bridge = await connect(server)
    await server.kill()
    with pytest.raises(EngineError, match="connection to"):
        await bridge.update_weights(folder)
    await server.start()
    assert await requests_by_server(bridge, server) == [4]


async def test_a_failure_on_one_server_leaves_all_paused_until_an_update_succeeds(
    dev_server, connect, folder
):
    good, bad = await dev_server(), await dev_server(routes={"/collective_rpc": status(500)})
    bridge = await connect(good, bad)
    with pytest.raises(EngineError, match=f"failed midway.*{bad.url}"):
        await bridge.update_weights(folder)
    assert good.is_paused and bad.is_paused
    bad.routes.clear()
    await bridge.update_weights(folder)
    assert await requests_by_server(bridge, good, bad) == [2, 2]


async def test_if_one_server_cannot_sleep_all_stay_awake(dev_server, connect):
    config = {"device_config": {"device": "cuda"}, "model_config": {}}
    routes = {"/server_info": lambda exchange: exchange.answer({"vllm_config": config})}
    able, unable = await dev_server(), await dev_server(routes=routes)
    bridge = await connect(able, unable)
    with pytest.raises(UnsupportedError, match="--enable-sleep-mode"):
        await bridge.sleep()
    assert not able.is_paused
    assert await requests_by_server(bridge, able, unable) == [2, 2]


async def test_the_admin_key_goes_to_the_control_routes_alone_and_is_hidden(dev_server, connect):
    server = await dev_server(routes={"/reset_prefix_cache": status(403, "not sk-admin")})
    bridge = await connect(server, api_key="sk-user", admin_key="sk-admin")
    await bridge.complete(PROMPT, FOUR)
    with pytest.raises(EngineError, match=r"not \[hidden\]; check api_key and admin_key"):
        await bridge.reset_cache()
    keys = {exchange.path: exchange.headers["authorization"] for exchange in server.seen}
    assert keys["/v1/completions"] == "Bearer sk-user"
    assert keys["/reset_prefix_cache"] == "Bearer sk-admin"


@pytest.mark.parametrize(
    ("version", "device", "is_taken"),
    [("0.32.0+cpu", "cpu", False), ("0.32.0", "cuda", True), ("0.35.0", "cpu", True)],
)
async def test_a_server_that_would_keep_an_old_tied_head_takes_no_update(
    serve, tmp_path, version, device, is_taken
):
    tied = save_tiny_llama(tmp_path, tie_word_embeddings=True)
    config = {"vllm_config": {"device_config": {"device": device}}}
    server = await serve(
        "vllm",
        id=tied,
        dev_mode=True,
        routes={
            "/version": lambda exchange: exchange.answer({"version": version}),
            "/server_info": lambda exchange: exchange.answer(config),
        },
    )
    async with AsyncBridge(tied, engine=server.url) as bridge:
        assert ("update_weights" in bridge.capabilities.features) == is_taken
