"""A cancel or a timeout ends its request and closes its connection, wherever it lands."""

import asyncio

import pytest

from promptwire import EngineError, SamplingParams
from promptwire.engine_bridge._protocol import EngineRequest
from support.mock_server import continuation, stall, until

PROMPT = [504, 3575, 282]
FIVE = SamplingParams(max_tokens=5)


@pytest.fixture
def read_from_engine(pre):
    """Reads without the bridge, which would cancel a second time."""
    request = EngineRequest(
        request_id="a", inputs=pre.preprocess(PROMPT), params=FIVE, max_tokens=5
    )

    async def read(bridge):
        return [output async for output in bridge._lifecycle.runner.engine.generate(request)]

    return read


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
@pytest.mark.parametrize("stalls", [True, False], ids=["stalls", "answers"])
async def test_one_cancel_at_any_turn_ends_the_request(
    serve, connect, read_from_engine, host, stalls
):
    server = await serve("vllm", *[stall(after=1)] * (80 * stalls))
    bridge = await connect(f"http://{host}:{server.port}", max_concurrency=1)
    for count in range(80):
        task = asyncio.create_task(read_from_engine(bridge))
        await turns(count)
        task.cancel()
        _, pending = await asyncio.wait([task], timeout=20)
        assert not pending, f"a cancel after {count} turns was lost"
    assert server.streams
    await until(lambda: server.open_connections == 0)
    server.script.clear()
    assert (await bridge.complete(PROMPT, FIVE)).token_ids == continuation(PROMPT, 5)


async def test_calls_that_are_cancelled_side_by_side_all_end(serve, connect, read_from_engine):
    server = await serve("vllm", *[stall(after=0)] * 300)
    bridge = await connect(server, max_concurrency=300)

    async def cancel_after(count):
        task = asyncio.create_task(read_from_engine(bridge))
        await turns(count)
        task.cancel()
        await asyncio.wait([task])

    async with asyncio.timeout(60):
        await asyncio.gather(*(cancel_after(i % 30) for i in range(300)))
        await until(lambda: server.open_connections == 0)
        await bridge.aclose()


async def test_a_timeout_that_lands_while_connecting_holds(serve, connect):
    server = await serve("vllm", *[stall(after=0)] * 100)
    bridge = await connect(server, timeout=0.05, max_retries=0, max_concurrency=100)

    async def call(count):
        await turns(count)
        with pytest.raises(EngineError, match="timeout"):
            await bridge.complete(PROMPT, FIVE)

    async with asyncio.timeout(60):
        await asyncio.gather(*map(call, range(100)))
