"""A cancel, a timeout or a close always ends its request, wherever it lands."""

import asyncio
import gc
import signal
from contextlib import suppress

import pytest

from promptwire import AsyncBridge, Bridge, EngineError, EngineOutput, StreamingInput
from promptwire.inputs._system.concurrency import tasks
from promptwire.testing import ScriptedEngine, ScriptedReply
from support.scripted import scripted, until

STALL = ScriptedReply([70, 71], stall_after=1)


async def read_stream(bridge, session):
    async for _ in session.generate("a"):
        pass


@pytest.mark.parametrize(
    "run",
    [
        lambda bridge, session: bridge.complete("a"),
        lambda bridge, session: bridge.complete_batch(["a", "b"]),
        lambda bridge, session: session.complete("a"),
        read_stream,
    ],
    ids=["complete", "batch", "turn", "streamed turn"],
)
async def test_a_cancel_at_each_turn_of_the_loop_ends_the_request(pre, run):
    async with scripted(pre, lambda _: STALL) as (bridge, engine):
        session = bridge.session()
        for turns in range(1, 40):
            task = asyncio.create_task(run(bridge, session))
            for _ in range(turns):
                await asyncio.sleep(0.0002)
            task.cancel()
            await asyncio.wait([task], timeout=60)
            assert (task.cancelled(), engine.active, session.turns) == (True, [], [])
        assert engine.aborted


class Stubborn(ScriptedEngine):
    """Swallows some cancellations, as an HTTP library may."""

    def __init__(self, times):
        super().__init__("")
        self.times, self.started = times, False

    async def generate(self, request):
        self.started = True
        while self.times:
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
            self.times -= 1
        await asyncio.Event().wait()
        yield EngineOutput()


@pytest.mark.parametrize("times", [1, 4])
@pytest.mark.parametrize("end", ["cancel", "timeout", "close"])
async def test_an_engine_that_swallows_a_cancel_holds_up_nobody(pre, monkeypatch, end, times):
    monkeypatch.setattr(tasks, "_SECONDS_BETWEEN_CANCELS", (0.01, 0.01))
    engine, before = Stubborn(times), asyncio.all_tasks()
    bridge = AsyncBridge(pre, engine=engine, timeout=0.2 if end == "timeout" else None)
    task = asyncio.create_task(bridge.complete("a"))
    await until(lambda: engine.started)
    if end == "cancel":
        task.cancel()
    elif end == "close":
        await bridge.aclose()
    await asyncio.wait([task], timeout=60)
    assert task.cancelled() if end == "cancel" else isinstance(task.exception(), EngineError)
    await asyncio.wait_for(bridge.aclose(), 60)
    while left := asyncio.all_tasks() - before:
        await tasks.cancel_all(left)


async def test_closing_the_bridge_ends_the_wait_for_a_sessions_next_chunk(pre):
    events = []

    async def turns():
        try:
            yield StreamingInput("a")
            events.append("waiting")
            await asyncio.Event().wait()
        finally:
            events.append("closed")

    async with scripted(pre, " x") as (bridge, _):
        reader = asyncio.ensure_future(
            anext(delta async for delta in bridge.generate(turns()) if delta.turn)
        )
        await until(lambda: events)
    with pytest.raises(EngineError, match="the bridge is closed"):
        await asyncio.wait_for(reader, 60)
    assert events == ["waiting", "closed"]


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.timeout(0)  # The test needs the alarm signal itself.
def test_ctrl_c_at_the_start_of_a_blocking_call_leaves_the_session_as_it_was(pre):
    def reply(request):
        return STALL if request.inputs["prompt_token_ids"] == [50] else []

    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with Bridge(pre, engine=ScriptedEngine(reply), timeout=20) as bridge:
            # Python drops an interrupt that lands in a finalizer, so no session is freed here.
            sessions = [bridge.session() for _ in range(200)]
            gc.disable()
            for i, session in enumerate(sessions, 1):
                with pytest.raises(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_REAL, i * 1e-5)
                    session.complete([50])
                assert session.complete([51]).prompt_token_ids == [51]
    finally:
        gc.enable()
        signal.signal(signal.SIGALRM, previous)
