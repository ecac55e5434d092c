import gc
import inspect
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from promptwire import (
    AsyncBridge,
    AsyncSession,
    Bridge,
    EngineError,
    InputError,
    Session,
    StreamingInput,
)
from promptwire.testing import ScriptedEngine, ScriptedReply

STALL = ScriptedReply(" a b", stall_after=1)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.parametrize(("blocking", "awaiting"), [(Bridge, AsyncBridge), (Session, AsyncSession)])
def test_the_blocking_class_has_every_method_with_the_same_arguments(blocking, awaiting):
    def surface(cls):
        return {
            name.replace("aclose", "close"): callable(member)
            and [(p.name, p.kind, p.default) for p in inspect.signature(member).parameters.values()]
            for name, member in vars(cls).items()
            if not name.startswith("_")
        }

    assert surface(blocking) == surface(awaiting)


async def test_it_works_inside_a_running_loop(pre):
    with Bridge(pre, engine=ScriptedEngine(" x")) as bridge:
        assert bridge.complete("a").text == " x"


def test_a_generator_runs_on_the_callers_thread_and_may_call_the_bridge(pre):
    threads = []
    with Bridge(pre, engine=ScriptedEngine([" x", " y", " z"])) as bridge:

        def turns():
            yield StreamingInput("a")
            threads.append(threading.current_thread())
            yield StreamingInput(bridge.complete("b").text)

        deltas = [(delta.turn, delta.text) for delta in bridge.generate(turns()) if delta.text]
    assert deltas == [(0, " x"), (1, " z")]
    assert threads == [threading.current_thread()]


def test_a_generator_that_raises_at_once_or_yields_nothing_gives_no_output(pre):
    engine = ScriptedEngine(" x")
    with Bridge(pre, engine=engine) as bridge:
        with pytest.raises(KeyError, match="mine"):
            next(bridge.generate({}[key] for key in ["mine"]))
        assert list(bridge.generate(iter([]))) == []
    assert not engine.requests


def test_a_misspelt_option_suggests_the_near_name(pre):
    with Bridge(pre, engine=ScriptedEngine(" x")) as bridge:
        for call in (bridge.complete, bridge.complete_batch, bridge.session().generate):
            with pytest.raises(InputError, match="did you mean 'truncate'"):
                call("a", truncat="left")
        with pytest.raises(InputError, match="did you mean 'cache_salt'"):
            bridge.session(cache_slat="s")


def test_leaving_a_stream_aborts_its_request_and_closes_the_generator(pre):
    engine, chunks = ScriptedEngine([STALL]), (StreamingInput(text) for text in "ab")
    with Bridge(pre, engine=engine) as bridge:
        for _ in bridge.generate(chunks):
            break
        assert len(engine.aborted) == 1
        assert list(chunks) == []


@pytest.mark.parametrize("run", [Bridge.complete, lambda *call: list(Bridge.generate(*call))])
def test_ctrl_c_aborts_the_request_and_the_bridge_goes_on(pre, run):
    engine = ScriptedEngine([STALL, " x"])

    def interrupt():
        wait_for(lambda: engine.active)
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with Bridge(pre, engine=engine) as bridge:
            threading.Thread(target=interrupt).start()
            with pytest.raises(KeyboardInterrupt):
                run(bridge, "a")
            wait_for(lambda: engine.aborted)
            assert bridge.complete("a").text == " x"
    finally:
        signal.signal(signal.SIGINT, previous)


def test_threads_share_a_bridge_and_closing_it_wakes_them(pre):
    engine = ScriptedEngine(lambda _: STALL)
    with ThreadPoolExecutor(3) as pool:
        with Bridge(pre, engine=engine) as bridge:
            unread = bridge.generate("a")
            next(unread)
            calls = [pool.submit(bridge.complete, "a") for _ in range(3)]
            wait_for(lambda: len(engine.active) == 4)
        assert [type(call.exception(60)) for call in calls] == [EngineError] * 3
    for late in (lambda: bridge.complete("a"), lambda: next(unread)):
        with pytest.raises(EngineError, match="closed"):
            late()
    bridge.close()


def test_a_bridge_that_is_dropped_closes_but_not_under_its_stream(pre):
    before, engine = set(threading.enumerate()), ScriptedEngine(" x y")
    stream = Bridge(pre, engine=engine).generate("a")
    gc.collect()
    assert "".join(delta.text for delta in stream) == " x y"
    gc.collect()
    assert engine.closed
    wait_for(lambda: set(threading.enumerate()) <= before)


def test_a_failed_start_closes_the_engine(tmp_path):
    engine = ScriptedEngine("")
    with pytest.raises(InputError):
        Bridge(tmp_path, engine=engine)
    assert engine.closed


def test_async_code_runs_on_a_blocking_bridge(pre):
    async def twice(bridge):
        for prompt in "ab":
            yield (await bridge.complete(prompt)).text

    with Bridge(pre, engine=ScriptedEngine([" x", " y", " z"]), timeout=9) as bridge:
        assert bridge.run(bridge.async_bridge.complete("a")).text == " x"
        assert list(bridge.iterate(twice(bridge.async_bridge))) == [" y", " z"]
        assert (bridge.options["timeout"], bridge.max_model_len) == (9, 8192)
