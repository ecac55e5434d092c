"""Wording of vLLM's errors, and detection of a dead engine process."""

import asyncio
import re
from collections.abc import Awaitable
from typing import TYPE_CHECKING

from promptwire.inputs import EngineError

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM

_POLL_SECONDS = 0.5
_MAX_ERROR_CHARS = 600
_PYDANTIC_NOISE = re.compile(r"\[type=.*?input_type=\w+\]|For further information visit \S+", re.S)


def error_text(error: BaseException) -> str:
    """An error's message as one line. Some of vLLM's errors have a message only in their cause."""
    while not str(error) and error.__cause__ is not None:
        error = error.__cause__
    text = " ".join(_PYDANTIC_NOISE.sub("", str(error)).split()) or type(error).__name__
    return text if len(text) <= _MAX_ERROR_CHARS else text[:_MAX_ERROR_CHARS] + "..."


def engine_died() -> EngineError:
    return EngineError(
        "vLLM's engine process has died, and its log on standard error may say why; "
        "open a new bridge to go on"
    )


async def while_alive(llm: "AsyncLLM", call: Awaitable[object]) -> None:
    """Await a call other than a request. If its process dies, vLLM would never complete it."""
    task = asyncio.ensure_future(call)
    try:
        while not task.done() and not llm.errored:
            await asyncio.wait([task], timeout=_POLL_SECONDS)
        if llm.errored:
            raise engine_died()
        task.result()
    finally:
        task.cancel()
