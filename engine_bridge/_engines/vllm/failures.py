"""vLLM's errors, as ours."""

import asyncio
import re
from collections.abc import Awaitable
from typing import TYPE_CHECKING

from promptwire.inputs import EngineError, InputError, PromptwireError

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM

_LIFE_CHECK_SECONDS = 0.5
_MAX_ACCOUNT = 600
_PYDANTIC_NOISE = re.compile(r"\[type=.*?input_type=\w+\]|For further information visit \S+", re.S)


def account(error: BaseException) -> str:
    """One line on what went wrong. Some of vLLM's errors say it only in their cause."""
    while not str(error) and error.__cause__ is not None:
        error = error.__cause__
    text = " ".join(_PYDANTIC_NOISE.sub("", str(error)).split()) or type(error).__name__
    return text if len(text) <= _MAX_ACCOUNT else text[:_MAX_ACCOUNT] + "..."


def engine_died() -> EngineError:
    return EngineError(
        "vLLM's engine process has died, and its log on standard error may say why; "
        "open a new bridge to go on"
    )


async def while_alive(llm: "AsyncLLM", call: Awaitable[object]) -> None:
    """Await a call that is not a request: vLLM leaves those waiting if its process dies."""
    task = asyncio.ensure_future(call)
    try:
        while not task.done() and not llm.errored:
            await asyncio.wait([task], timeout=_LIFE_CHECK_SECONDS)
        if llm.errored:
            raise engine_died()
        task.result()
    finally:
        task.cancel()


def translated(error: Exception) -> PromptwireError:
    """The error to raise for a request that failed in vLLM."""
    from vllm.exceptions import VLLMClientError
    from vllm.v1.engine.exceptions import EngineDeadError

    if isinstance(error, EngineDeadError):
        return engine_died()
    if isinstance(error, VLLMClientError):
        return InputError(f"vLLM refused the request: {account(error)}")
    return EngineError(f"vLLM failed the request: {account(error)}")
