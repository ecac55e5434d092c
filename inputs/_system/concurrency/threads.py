"""Runs a request's blocking work on a thread, so that the event loop keeps its turns."""

import asyncio
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")
# A loop that takes longer is busy with work of its own.
_PATIENCE_SECONDS = 0.005


async def off_loop(function: Callable[_P, _T], *arguments: _P.args, **keywords: _P.kwargs) -> _T:
    """`asyncio.to_thread`, but the thread first lets the loop have a turn.

    A tokenizer drops the GIL for moments too short for the loop to take it, and each of them
    restarts the wait after which Python would force a switch. A queue of short jobs would thus
    stall the loop until the last of them is done.
    """
    loop = asyncio.get_running_loop()

    def run() -> _T:
        had_turn = threading.Event()
        loop.call_soon_threadsafe(had_turn.set)
        had_turn.wait(_PATIENCE_SECONDS)
        return function(*arguments, **keywords)

    return await asyncio.to_thread(run)
