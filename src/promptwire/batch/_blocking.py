"""Runs a coroutine from blocking code, even where an event loop is running, as in a notebook."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import TypeVar

from promptwire.engine_bridge import Bridge
from promptwire.inputs import EngineError
from promptwire.inputs._system.concurrency import LoopThread

_T = TypeVar("_T")


def run_on(loop: Bridge | LoopThread, coroutine: Coroutine[object, None, _T]) -> _T:
    """`loop.run`, but after Ctrl-C it waits until the coroutine has closed its files."""
    idle = asyncio.Lock()

    async def work() -> _T:
        async with idle:
            return await coroutine

    try:
        return loop.run(work())
    except KeyboardInterrupt:
        with suppress(EngineError):
            loop.run(idle.acquire())
        raise


def run_on_new_loop(coroutine: Coroutine[object, None, _T]) -> _T:
    """`run_on` with an event loop that is made for this call."""
    loop = LoopThread()
    try:
        return run_on(loop, coroutine)
    finally:
        loop.close(lambda: asyncio.sleep(0))
