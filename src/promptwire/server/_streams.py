"""Reads several streams at once."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import TypeVar

from promptwire.inputs._system.concurrency import cancel_all

_T = TypeVar("_T")


async def merged(
    streams: Sequence[AsyncGenerator[_T, None]],
) -> AsyncGenerator[tuple[int, _T], None]:
    """Each item as it arrives, with its stream's index. The first error closes all the streams."""
    arrivals: asyncio.Queue[tuple[int, _T] | Exception | None] = asyncio.Queue(len(streams))

    async def read(index: int) -> None:
        try:
            async with aclosing(streams[index]) as items:
                async for item in items:
                    await arrivals.put((index, item))
        except Exception as error:
            await arrivals.put(error)
        else:
            await arrivals.put(None)

    readers = [asyncio.create_task(read(index)) for index in range(len(streams))]
    try:
        for _ in readers:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival
    finally:
        await cancel_all(readers)
