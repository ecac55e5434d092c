"""Running coroutines side by side, so that none outlives the call."""

import asyncio
from collections.abc import Collection, Coroutine, Iterable
from typing import TypeVar

_T = TypeVar("_T")


async def all_or_none(coroutines: Iterable[Coroutine[object, None, _T]]) -> list[_T]:
    """Their results, in order. The first error is raised as it is, and cancels the others."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_all(tasks)


async def cancel_all(tasks: Collection[asyncio.Task[_T]]) -> None:
    """Cancel the tasks, and wait until they have unwound."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
