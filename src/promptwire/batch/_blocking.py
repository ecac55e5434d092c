"""Running a coroutine to its end from blocking code, also inside a notebook's loop."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from promptwire.inputs import EngineError
from promptwire.inputs._system.concurrency import LoopThread

_T = TypeVar("_T")


def run_on(loop: LoopThread, work: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
    """After Ctrl-C it waits for the work to unwind, so that its files are free for the next run."""
    tasks: list[asyncio.Task[Any] | None] = []

    async def tracked() -> _T:
        tasks.append(asyncio.current_task())
        return await work()

    async def unwound() -> None:
        await asyncio.gather(*filter(None, tasks), return_exceptions=True)

    try:
        return loop.run(tracked())
    except KeyboardInterrupt:
        with suppress(EngineError):
            loop.run(unwound())
        raise


def run_alone(work: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
    """The same, on a loop of its own."""
    loop = LoopThread()
    try:
        return run_on(loop, work)
    finally:
        loop.close(lambda: asyncio.sleep(0))
