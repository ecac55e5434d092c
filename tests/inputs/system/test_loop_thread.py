"""The loop that blocking calls run on: it survives Ctrl-C, and no caller waits on a dead one."""

import asyncio
import gc
import itertools
import multiprocessing
import os
import sys
import threading

import pytest

from promptwire.inputs._errors import EngineError
from promptwire.inputs._system.concurrency.loop_thread import LoopThread

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


async def echo(value=None):
    return value


@pytest.fixture
def loop():
    loop = LoopThread()
    yield loop
    loop.close(echo)


def interrupt_at(point):
    """A profile function that raises at one of the points where Python handles a signal."""
    points = itertools.count()

    def profile(frame, event, argument):
        # Finalizers run here too. Python drops what they raise, so it would reach no caller.
        module = frame.f_globals.get("__name__", "")
        in_the_call = module.startswith(("promptwire", "asyncio", "threading"))
        if in_the_call and event in ("call", "c_return") and next(points) == point:
            raise KeyboardInterrupt

    return profile


def test_the_loop_takes_work_after_ctrl_c_at_each_point_of_a_call(loop):
    for point in itertools.count():
        gc.disable()
        try:
            sys.setprofile(interrupt_at(point))
            loop.run(echo())
        except KeyboardInterrupt:
            assert loop.run(echo(point)) == point
        else:
            break
        finally:
            sys.setprofile(None)
            gc.enable()
    assert point > 10


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_loop_that_a_task_has_ended_refuses_work(loop):
    threads = []

    async def leave():
        threads.append(threading.current_thread())
        asyncio.get_running_loop().call_soon(sys.exit)
        await asyncio.Event().wait()

    for coroutine in (leave, echo):
        with pytest.raises(EngineError, match="the bridge is closed"):
            loop.run(coroutine())
    threads[0].join()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_is_refused_at_once(loop):
    def call():
        with pytest.raises(EngineError, match="the bridge is closed"):
            loop.run(echo())

    child = multiprocessing.get_context("fork").Process(target=call, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert loop.run(echo(1)) == 1
