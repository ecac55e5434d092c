"""Runs a coroutine from blocking code that has no bridge, also inside a notebook's event loop."""

import asyncio
from collections.abc import Coroutine
from typing import TypeVar

from promptwire.inputs._system.concurrency import LoopThread

_T = TypeVar("_T")


def run_on_new_loop(coroutine: Coroutine[object, None, _T]) -> _T:
    """After Ctrl-C this waits for the work to unwind, so that its files are free for a next run."""
    loop = LoopThread()
    try:
        return loop.run(coroutine)
    finally:
        loop.close(lambda: asyncio.sleep(0))
