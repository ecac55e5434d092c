"""Running coroutines side by side, so that none outlives the call."""

import asyncio
from collections.abc import Collection, Coroutine, Iterable
from typing import TypeVar

_T = TypeVar("_T")
_SECONDS_BETWEEN_CANCELS = (1, 2, 2)


async def all_or_none(coroutines: Iterable[Coroutine[object, None, _T]]) -> list[_T]:
    """Their results, in order. The first error is raised as it is, and cancels the others."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_all(tasks)


async def cancel_all(tasks: Collection[asyncio.Task[_T]]) -> None:
    """Cancel the tasks, and wait until they have unwound."""
    await asyncio.wait([cancel_and_wait(tasks)])


def cancel_and_wait(tasks: Collection[asyncio.Task[_T]]) -> asyncio.Task[None]:
    """Cancel the tasks now. The task that is returned ends when they have, or after a few seconds.

    A library may swallow a cancellation, as anyio does while it connects. So a task that goes on
    is cancelled again, and in the end it is left behind, so that its caller can return.
    """
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
        # Reading the outcome keeps asyncio from logging it as never retrieved.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def wait() -> None:
        for seconds in _SECONDS_BETWEEN_CANCELS if tasks else ():
            _, pending = await asyncio.wait(tasks, timeout=seconds)
            if not pending:
                return
            for task in pending:
                task.cancel()

    return asyncio.create_task(wait())
