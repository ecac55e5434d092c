"""New weights, sleep and cache resets, as the bridge orders them around requests."""

import asyncio

import pytest
import torch

from promptwire import AsyncBridge, Capabilities, EngineError, InputError, UnsupportedError
from promptwire.testing import ScriptedEngine, ScriptedReply
from support.scripted import scripted, until

PAIRS = {"weight": torch.ones(2, 3)}


class Slow(ScriptedEngine):
    """Its update ends when the test says so."""

    loading = None

    async def check_weights(self, weights):
        if "wrong" in weights.shapes:
            raise InputError("no such weight")

    async def load_weights(self, weights, version):
        self.loading = asyncio.get_running_loop().create_future()
        await self.loading


async def start_update(bridge, engine, version=None):
    engine.loading = None
    task = asyncio.create_task(bridge.update_weights(PAIRS, version))
    await until(lambda: engine.loading)
    return task


async def test_each_id_records_the_version_that_sampled_it(pre):
    async with scripted(pre, lambda _: [70]) as (bridge, engine):
        assert (await bridge.complete("a")).policy_versions is None
        await bridge.update_weights(PAIRS, version="step-3")
        assert (await bridge.complete("a")).policy_versions == ["step-3"] * 2
        await bridge.update_weights(PAIRS.items())
        assert [d.policy_versions async for d in bridge.generate("a")] == [["2"], ["2"]]
    assert engine.updates == [("step-3", {"weight": (2, 3)}), ("2", {"weight": (2, 3)})]


async def test_a_new_request_waits_for_an_update_which_a_cancel_does_not_stop(pre):
    async with AsyncBridge(pre, engine=(engine := Slow(" x"))) as bridge:
        update = await start_update(bridge, engine, "new")
        request = asyncio.create_task(bridge.complete("a"))
        update.cancel()
        await asyncio.sleep(0.05)
        assert not engine.requests
        engine.loading.set_result(None)
        assert (await request).policy_versions == ["new", "new"]


async def test_the_time_of_an_update_does_not_count_towards_a_timeout(pre):
    engine = Slow([ScriptedReply([70], stall_after=0)])
    async with AsyncBridge(pre, engine=engine, timeout=600) as bridge:
        request = asyncio.create_task(bridge.complete("a"))
        await until(lambda: engine.active)
        update = await start_update(bridge, engine)
        [stream] = bridge._lifecycle.runner.control.streams
        assert stream._timer is None
        stream._time_left = 0.01
        engine.loading.set_result(None)
        await update
        with pytest.raises(EngineError, match="timeout of 600 s"):
            await request


async def test_after_a_failed_update_nothing_is_served_until_one_succeeds(pre):
    engine = Slow([ScriptedReply([70], stall_after=0), " x", " y"])
    async with AsyncBridge(pre, engine=engine) as bridge:
        running = asyncio.create_task(bridge.complete("a"))
        await until(lambda: engine.active)
        update = await start_update(bridge, engine, "bad")
        engine.loading.set_exception(OSError("disk gone"))
        for call in (update, running, bridge.complete("a")):
            with pytest.raises(EngineError, match="'bad' failed midway.*disk gone"):
                await call
        update = await start_update(bridge, engine)
        engine.loading.set_result(None)
        await update
        assert (await bridge.complete("a")).text == " x"

        with pytest.raises(InputError, match="no such weight"):
            await bridge.update_weights({"wrong": torch.ones(1)})
        assert (await bridge.complete("a")).text == " y"


async def test_closing_ends_an_update_and_those_who_wait_for_it(pre):
    async with AsyncBridge(pre, engine=(engine := Slow(" x"))) as bridge:
        calls = await start_update(bridge, engine), asyncio.create_task(bridge.complete("a"))
    for call in calls:
        with pytest.raises(EngineError, match="closed"):
            await call


async def test_sleep_lets_running_requests_end_and_refuses_new_ones_until_wake(pre):
    async with scripted(pre, lambda _: ScriptedReply(" a b", delay=0.01)) as (bridge, engine):
        running = asyncio.create_task(bridge.complete("a"))
        await until(lambda: engine.requests)
        await bridge.sleep()
        assert (engine.asleep, engine.active, (await running).text) == (True, [], " a b")
        with pytest.raises(EngineError, match=r"asleep; call wake\(\)"):
            await bridge.complete("a")
        await bridge.update_weights(PAIRS)
        await bridge.wake()
        await bridge.reset_cache()
        assert (await bridge.complete("a")).text == " a b"
    assert (engine.asleep, engine.cache_resets) == (False, 1)


async def test_an_engine_without_the_feature_refuses_each_call(pre):
    async with scripted(pre, "", engine={"capabilities": Capabilities(name="x")}) as (bridge, _):
        for call in (bridge.update_weights(PAIRS), bridge.sleep(), bridge.reset_cache()):
            with pytest.raises(UnsupportedError, match="the x engine cannot"):
                await call
