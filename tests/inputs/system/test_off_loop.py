import asyncio
import threading

import pytest

from promptwire.inputs._system.concurrency import threads
from promptwire.inputs._system.concurrency.threads import off_loop


async def begun(function):
    """A task that has handed its work to a thread, with no later turn of the loop."""
    task = asyncio.create_task(off_loop(function))
    await asyncio.sleep(0)
    return task


async def test_work_waits_for_the_loop_to_have_a_turn(monkeypatch):
    monkeypatch.setattr(threads, "_PATIENCE_SECONDS", 60)
    ran = threading.Event()
    task = await begun(ran.set)
    assert not ran.wait(0.1)
    await task
    assert ran.is_set()


async def test_work_does_not_wait_for_ever_on_a_busy_loop():
    ran = threading.Event()
    task = await begun(ran.set)
    assert ran.wait(60)
    await task


async def test_a_result_or_an_error_comes_back_from_another_thread():
    assert await off_loop(threading.get_ident) != threading.get_ident()
    with pytest.raises(ZeroDivisionError):
        await off_loop(lambda: 1 / 0)
